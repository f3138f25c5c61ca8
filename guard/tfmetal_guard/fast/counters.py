"""Keras 3 reads, adds to and writes each metric, counter and seed. One kernel does all three."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from .context import in_keras_step, may_fuse
from .editing import source_of
from .kernels import is_on


def rewrite(op_type: str, arguments: dict[str, Any]) -> Any:
    """For the op hook. A write cannot be replaced later: TensorFlow may run it though nothing needs it."""
    value = arguments["value"]
    if not in_keras_step() or not hasattr(value, "op") or value.op.type != "AddV2":
        return NotImplemented
    old, change = value.op.inputs
    if (
        value.dtype not in (tf.float32, tf.int64)
        or not old.shape.is_fully_defined()
        or old.shape != change.shape
    ):
        return NotImplemented

    read = source_of(old, ["Identity"]).op
    variable = tf.convert_to_tensor(arguments["resource"])  # as the function has captured it
    if read.type != "ReadVariableOp" or read.inputs[0] is not variable:
        return NotImplemented
    may_have_changed = any(op._id > read._id and op.type != "ReadVariableOp" for op in variable.consumers())
    if may_have_changed or not may_fuse() or not is_on("simplify"):
        return NotImplemented
    return tf.raw_ops.AssignAddVariableOp(resource=variable, value=change)
