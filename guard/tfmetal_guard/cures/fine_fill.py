"""A `tf.fill` whose value has over six decimals runs on the CPU."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from .. import ops

NAME = "cpu:fine-fill"
CHECKS = ("fill",)


def apply() -> None:
    ops.pin(["Fill"], when=_may_have_more_decimals)


def _may_have_more_decimals(call: ops.Call) -> bool:
    """The plugin keeps a Fill by its value to six decimals, so 1e-7 and 0 get whichever came first."""
    value = call.inputs[1]
    if isinstance(value, (tf.Tensor, tf.Variable)):
        if value.dtype != tf.float32:  # the only type that the plugin fills
            return False
        value = ops.value_of(value)
    if value is None:  # it is computed as the graph runs
        return True
    number = np.asarray(value)
    if number.dtype.kind != "f" or number.size != 1:
        return False
    with np.errstate(over="ignore"):
        return bool(np.float32(round(number.item(), 6)) != np.float32(number))
