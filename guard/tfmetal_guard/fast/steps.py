"""Edit the graph of a step once it has been traced, to have fewer kernels and fewer copies.

A step is a function of Keras's `fit`, `evaluate` or `predict`, or one of the program's own that applies an
optimizer. Nothing differentiates such a function, or explains it, so its ops are ours to choose.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.framework import func_graph

from .. import seams
from . import bias, context, editing, host, simplify
from .kernels import is_on
from .substitutes import SUBSTITUTES


def install() -> None:
    @seams.wraps(func_graph, "func_graph_from_py_func")
    def trace(original: Any, *args: Any, **kwargs: Any) -> Any:
        with context.tracing():
            graph = original(*args, **kwargs)
        if context.is_step(graph):
            with graph.as_default():
                _edit(graph)
        return graph


def _edit(graph: Any) -> None:
    if not context.may_fuse():
        return
    # A function of the program's own may be exported, so it keeps the ops that it can.
    is_keras_step = context.is_keras_step(graph)
    operations = editing.live_operations(graph)
    if is_keras_step:
        simplify.simplify(operations)
    for op in operations:
        if op.type in SUBSTITUTES and "CPU" not in op.device:
            _substitute(op)
    if is_keras_step and is_on("bias"):
        bias.fuse(graph)
    if is_on("host-arithmetic"):
        host.keep_on_host(graph)


def _substitute(op: tf.Operation) -> None:
    substitute = SUBSTITUTES[op.type]
    if op.inputs[0].dtype not in (tf.float32, tf.bool) or not is_on(substitute.kernel):
        return
    with editing.in_place_of(op):
        new = substitute.build(op)
    if new is not None:
        editing.replace(op, new)
