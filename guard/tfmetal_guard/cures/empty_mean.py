"""The mean of no numbers is made NaN, as on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model import save_context

from .. import graphs, nodes, ops, placement

NAME = "empty-mean"
CHECKS = ("empty-mean",)


def apply() -> None:
    ops.rewrite(["Mean"], _mean_or_nan)
    graphs.on_load(lambda graph: nodes.rewrite(graph, ["Mean"], _choose_for_stored))


def _mean_or_nan(op_type: str, arguments: dict[str, Any]) -> Any:
    """The plugin gives 0. Where only the run can tell, this costs two small kernels and no copy."""
    numbers, axes = arguments["input"], arguments["reduction_indices"]
    if save_context.in_save_context():  # the model keeps the op, and is cured where it is loaded
        return NotImplemented
    if not placement.has_gpu_kernel(op_type, numbers.dtype) or not numbers.dtype.is_floating:
        return NotImplemented
    if not _may_be_empty(numbers.shape, ops.value_of(axes)):
        return NotImplemented

    mean = tf.raw_ops.Mean(input=numbers, axis=axes, keep_dims=arguments["keep_dims"])
    shape = tf.shape(numbers)
    # The addend is picked by a slice, whose bounds stay in the host's memory. A select would copy its
    # condition to the GPU.
    with placement.on_cpu():
        has_numbers = tf.minimum(tf.reduce_min(shape), 1)
        start = tf.reshape(has_numbers, [1])
        end = start + 1
    addends = tf.constant([np.nan, -0.0], numbers.dtype)  # adding -0.0 changes nothing, not even a zero
    return mean + tf.strided_slice(addends, start, end, shrink_axis_mask=1)


def _may_be_empty(shape: tf.TensorShape, axes: Any) -> bool:
    """Whether an axis that is reduced has no length, or an unknown one. `axes` may be unknown too."""
    if shape.rank is None:
        return True
    reduced = np.ravel(axes) % max(shape.rank, 1) if axes is not None else range(shape.rank)
    return any(not length for axis, length in enumerate(shape.as_list()) if axis in reduced)


def _choose_for_stored(mean: Any, body: nodes.Body) -> nodes.Rewrite | None:
    numbers, axes = mean.input[:2]
    return _mean_or_nan if _may_be_empty(body.shape_of(numbers), body.value_of(axes)) else None
