"""One hook by op type: `pin` runs an op on the CPU, and `rewrite` builds it from other ops.

Both hold under any device scope, eagerly and in graphs.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Callable, ContextManager, Iterable, NamedTuple, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.framework import op_def_library, op_def_registry
from tensorflow.python.framework import ops as tf_ops

from . import graphs, nodes, placement, seams
from .nodes import Rewrite


class Call(NamedTuple):
    """One use of an op. `attribute` gives None for one that an eager call leaves at its default."""

    inputs: Sequence[Any]
    attribute: Callable[[str], Any]


Condition = Callable[[Call], bool]

_conditions: dict[str, list[Condition]] = {}  # by op type
_eager_conditions: dict[str, list[Condition]] = {}
_rewrites: dict[str, list[Rewrite]] = {}
_turn_conditions: list[Callable[[str], bool]] = []
_turn = threading.RLock()


class _ThreadState(threading.local):
    running: tuple[Rewrite, ...] = ()


_thread = _ThreadState()


def pin(op_types: Iterable[str], when: Condition = lambda call: True, *, eagerly: bool = True) -> None:
    """Run these ops on the CPU, in each call for which `when` is true. Loaded graphs are covered."""
    install()
    for op_type in op_types:
        _conditions.setdefault(op_type, []).append(when)
        if eagerly:
            _eager_conditions.setdefault(op_type, []).append(when)


def rewrite(op_types: Iterable[str], function: Rewrite, *, on_load: bool = False) -> None:
    """Build these ops with `function`; with `on_load`, in loaded graphs too.

    The ops that it builds are pinned and rewritten in turn, but not by `function` itself.
    """
    install()
    op_types = frozenset(op_types)
    for op_type in op_types:
        _rewrites.setdefault(op_type, []).append(function)
    if on_load:
        build = functools.partial(_run_rewrite, function)
        graphs.on_load(lambda graph: nodes.rewrite(graph, op_types, lambda node, body: build))


def take_turns(when: Callable[[str], bool]) -> None:
    """Of the eager ops for whose type `when` is true, run one at a time."""
    install()
    _turn_conditions.append(when)
    _turn_of.cache_clear()


@functools.lru_cache(maxsize=None)
def install() -> None:
    """Hook into TensorFlow, once however many cures ask."""
    _hook_eager_ops()
    _hook_graph_ops()
    placement.install()
    graphs.on_import(lambda graph: nodes.pin_in_functions(graph, _conditions))


# ---- Pinning ----


def _hook_graph_ops() -> None:
    # Every op passes through here, whether it is traced or loaded.
    @seams.wraps(tf.Graph, "_apply_device_functions")
    def place(original: Any, graph: Any, op: Any) -> None:
        original(graph, op)
        # Keras finds the current device by passing an imitation op.
        if isinstance(op, tf.Operation) and _is_pinned(op):
            placement.move_to_cpu(op)

    # Colocation is applied later. It would take a pinned op back to the GPU, and old-style optimizers tie
    # every op of an update to the variable, although some have no GPU kernel.
    @seams.wraps(tf.Graph, "_create_op_helper")
    def finish_op(original: Any, graph: Any, op: Any, *args: Any, **kwargs: Any) -> None:
        original(graph, op, *args, **kwargs)
        if not graph._colocation_stack:
            return
        is_pinned = _is_pinned(op)
        if is_pinned or not placement.touches_variable(op):
            op._clear_attr(placement.COLOCATION)
        if is_pinned:
            placement.move_to_cpu(op)

    @seams.wraps(op_def_library, "_apply_op_helper")
    def build_op(original: Any, op_type_name: str, name: Any = None, **arguments: Any) -> Any:
        if op_type_name in _rewrites:
            graph = tf_ops._get_graph_from_inputs(tf.nest.flatten(list(arguments.values())))
            with graph.as_default():
                result = _rewritten(op_type_name, name, arguments)
            if isinstance(result, tf.Operation):
                return None, True, result, []
            if result is not NotImplemented:
                return None, True, _NoOp(), tf.nest.flatten(result)
        return original(op_type_name, name, **arguments)


def _is_pinned(op: tf.Operation) -> bool:
    if placement.follows_to_cpu(op):
        return True
    conditions = _conditions.get(op.type, ())
    return any(condition(Call(op.inputs, op.get_attr)) for condition in conditions)


def _hook_eager_ops() -> None:
    """An op's function tries the fast path first, and the slow one if its inputs need converting."""

    @seams.wraps(pywrap_tfe, "TFE_Py_FastPathExecute")
    def execute_fast(original: Any, *args: Any) -> Any:
        op_type = args[1]
        if op_type not in _eager_conditions and op_type not in _rewrites:  # nearly every op
            with _turn_of(op_type):
                return original(*args)

        context, _, name, *rest = args
        names = input_names(op_type)
        inputs, attributes = rest[: len(names)], _by_name(rest[len(names) :])
        if op_type in _rewrites:
            result = _rewritten(op_type, name, {**dict(zip(names, inputs)), **attributes})
            if result is not NotImplemented:
                return result
        is_pinned = _is_pinned_eagerly(op_type, Call(inputs, attributes.get))
        with context.device(placement.CPU) if is_pinned else _turn_of(op_type):
            return original(*args)

    @seams.wraps(pywrap_tfe, "TFE_Py_Execute")
    def execute(
        original: Any, context: Any, device: str, op: Any, inputs: Any, attrs: Any, *rest: Any
    ) -> Any:
        op_type = tf.compat.as_str(op)
        if op_type in _eager_conditions and _is_pinned_eagerly(op_type, Call(inputs, _by_name(attrs).get)):
            device = placement.CPU
        with _turn_of(op_type):
            return original(context, device, op, inputs, attrs, *rest)


@functools.lru_cache(maxsize=4096)  # a function's name comes here as an op's type does
def _turn_of(op_type: str) -> ContextManager[object]:
    return _turn if any(when(op_type) for when in _turn_conditions) else contextlib.nullcontext()


def _is_pinned_eagerly(op_type: str, call: Call) -> bool:
    return any(condition(call) for condition in _eager_conditions.get(op_type, ()))


@functools.lru_cache(maxsize=None)
def input_names(op_type: str) -> list[str]:
    return [each.name for each in op_def_registry.get(op_type).input_arg]


def shape_of(value: Any) -> tf.TensorShape:
    """Of an input in a Call. An eager op may be given an array or nested lists in place of a tensor."""
    return tf.TensorShape(value.shape if hasattr(value, "shape") else np.shape(value))


def value_of(value: Any) -> Any:
    """Of an input, or None if only the run can tell."""
    if not tf.is_tensor(value):
        return value
    # A Session may feed any tensor, even a constant, and `get_static_value` would forbid that.
    if not tf.executing_eagerly() and not tf.inside_function():
        return None
    return tf.get_static_value(value)


def _by_name(names_and_values: Sequence[Any] | None) -> dict[str, Any]:
    listed = names_and_values or ()
    return dict(zip(listed[::2], listed[1::2]))


# ---- Rewriting ----


class _NoOp:
    """What an op's function records on a GradientTape. With no inputs, the ops built for it are used."""

    inputs = ()

    def get_attr(self, name: str) -> None:
        return None

    _get_attr_type = _get_attr_int = _get_attr_bool = get_attr


def _rewritten(op_type: str, name: str | None, arguments: dict[str, Any]) -> Any:
    functions = [function for function in _rewrites[op_type] if function not in _thread.running]
    if not functions:
        return NotImplemented
    try:
        arguments = nodes.complete_arguments(op_type, arguments)
    except (TypeError, ValueError):  # the op has the better error, or hands such inputs to Keras
        return NotImplemented
    with _name_scope(name):
        for function in functions:
            result = _run_rewrite(function, op_type, arguments)
            if result is not NotImplemented:
                return result
    return NotImplemented


def _name_scope(name: str | None) -> Any:
    """The op's own name stays free, in case every rewrite declines."""
    if name is None or tf.executing_eagerly():
        return contextlib.nullcontext()
    return tf_ops.name_scope(f"{name.rstrip('/')}_rewritten{'/' * name.endswith('/')}")


def _run_rewrite(function: Rewrite, op_type: str, arguments: dict[str, Any]) -> Any:
    before = _thread.running
    _thread.running = (*before, function)
    try:
        return function(op_type, arguments)
    finally:
        _thread.running = before
