"""A convolution with over 65,536 filters runs on the CPU."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from .. import ops

NAME = "cpu:wide-convolution"
CHECKS = ("wide-convolution",)

# Metal counts a convolution's output channels in 16 bits. Those of a gradient are the input's.
_MOST_CHANNELS = 2**16  # https://github.com/tensorflow/tensorflow/issues/71577


def apply() -> None:
    for op_type in ("Conv2D", "DepthwiseConv2dNative"):
        ops.pin([op_type, f"{op_type}BackpropInput"], when=_has_wide_filter)
        ops.pin([f"{op_type}BackpropFilter"], when=_makes_wide_filter)


def _has_wide_filter(call: ops.Call) -> bool:
    return any(_may_be_wide(call.inputs[1], axis) for axis in (2, 3))


def _makes_wide_filter(call: ops.Call) -> bool:
    images, filter_sizes, gradient = call.inputs
    known_sizes = ops.value_of(filter_sizes)
    if known_sizes is not None:
        return any(size > _MOST_CHANNELS for size in known_sizes)
    axis = 1 if tf.compat.as_str(call.attribute("data_format") or "") == "NCHW" else 3
    return _may_be_wide(images, axis) or _may_be_wide(gradient, axis)


def _may_be_wide(value: Any, axis: int) -> bool:
    """A size that the graph does not know yet may be any."""
    shape = ops.shape_of(value)
    if shape.rank not in (None, 4):  # the op has the better error
        return False
    return shape[axis] is None or bool(shape[axis] > _MOST_CHANNELS)
