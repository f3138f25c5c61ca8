"""The gradient of a slice as a Pad. The plugin's own kernel is wrong, and on the CPU it costs two copies."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from .. import ops, placement
from .context import may_fuse
from .kernels import is_on

_MAX_RANK = 4


def rewrite(op_type: str, arguments: dict[str, Any]) -> Any:
    """For the op hook. The bounds may be computed as the graph runs, as they are in a loop."""
    dy, shape, begin = arguments["dy"], arguments["shape"], arguments["begin"]
    steps = ops.value_of(arguments["strides"])
    if steps is None or (steps != 1).any() or arguments["new_axis_mask"]:
        return NotImplemented
    if dy.dtype != tf.float32 or dy.shape.rank is None or shape.dtype != tf.int32:
        return NotImplemented
    rank = shape.shape.num_elements()
    if not rank or rank > _MAX_RANK or placement.is_on_cpu() or not may_fuse() or not is_on("slice-gradient"):
        return NotImplemented

    # For each axis of the result, the index of its entry in `begin`, or None if it is taken whole.
    entries: list[int | None] = []
    for index in range(len(steps)):
        if arguments["ellipsis_mask"] >> index & 1:
            entries += [None] * (rank - len(steps) + 1)
        else:
            entries.append(index)
    entries += [None] * (rank - len(entries))

    starts = []
    for axis, entry in enumerate(entries):
        if entry is not None and arguments["shrink_axis_mask"] >> entry & 1:
            dy = tf.expand_dims(dy, axis)
            starts.append(begin[entry])
        elif entry is None or arguments["begin_mask"] >> entry & 1:
            starts.append(0)
        else:
            starts.append(begin[entry])
    # A negative start counts from the end. One past the end leaves `dy` empty, so any place will do for it.
    before = tf.maximum(tf.stack(starts), -shape) % tf.maximum(shape, 1)
    after = shape - before - tf.shape(dy)
    return tf.pad(dy, tf.stack([before, after], axis=1))
