"""The same values from fewer ops, in a step of Keras's whose gradients are in its graph already.

Each rule takes an op and returns what stands in for it. It declines with None or with UnknownError.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Sequence

import numpy as np
import tensorflow as tf

from . import editing
from .editing import first_producers, source_of
from .kernels import is_on
from .sizes import ONE, Size, Sizes, UnknownError, numbers, product

_EXACT_IN_FLOAT32 = 2**24
_PHILOX = ([Size(1)], [Size(3)])  # by name, and as the choice of the device


def simplify(operations: Sequence[tf.Operation]) -> None:
    """`operations` are those of a step, each after its inputs."""
    sizes = Sizes()
    for op in operations:
        if op.type == "SparseSoftmaxCrossEntropyWithLogits" and all(each.shape.rank for each in op.inputs):
            sizes.equate(*(sizes.shape(each)[0] for each in op.inputs))

    for op in operations:
        for kernel, rule in _RULES.get(op.type, ()):
            if "CPU" in op.device or not is_on(kernel):
                continue
            with contextlib.suppress(UnknownError), editing.in_place_of(op):
                new = rule(op, sizes)
                if new is not None:
                    editing.replace(op, new)
                    break


def _reshape(tensor: tf.Tensor, shape: list[Size], sizes: Sizes) -> tf.Tensor:
    if sum(bool(size.unknowns) for size in shape) > 1 or Size(0) in shape:
        return tf.reshape(tensor, [sizes.as_tensor(size) for size in shape])
    return tf.reshape(tensor, tf.constant([-1 if size.unknowns else size.factor for size in shape], tf.int32))


def _result_shape(op: tf.Operation, sizes: Sizes) -> list[Size]:
    """Raises UnknownError if only the op itself can tell."""
    shape = sizes.shape(op.outputs[0])
    if any(sizes.unknowns[index][0].op is op for size in shape for index in size.unknowns):
        raise UnknownError
    return shape


# ---- Shapes ----


def _sum_of_broadcast(op: tf.Operation, sizes: Sizes) -> tf.Tensor | None:
    """The gradient of `x + y` is summed over the axes that were broadcast, which are mostly none."""
    total = op.inputs[0].op
    if total.type != "Sum" or total.inputs[1].op.type != "BroadcastGradientArgs":
        return None
    gradient, axes = total.inputs
    shapes = [sizes.values(each) for each in axes.op.inputs]
    whole = sizes.broadcast(*shapes)
    own = shapes[axes.value_index]
    own = [ONE] * (len(whole) - len(own)) + own
    return tf.reshape(gradient, op.inputs[1]) if own == whole else None


def _constant_shape(op: tf.Operation, sizes: Sizes) -> tf.Tensor | None:
    """A dense layer on a sequence works out three shapes in each step."""
    if op.inputs[1].op.type not in ("Pack", "ConcatV2"):
        return None
    shape = _result_shape(op, sizes)
    is_right = product(shape) == product(sizes.shape(op.inputs[0]))  # or the op has an error to raise
    return _reshape(op.inputs[0], shape, sizes) if is_right else None


def _shape_without_values(op: tf.Operation, sizes: Sizes) -> tf.Tensor | None:
    """A convolution that has been replaced would still run for the sake of its shape."""
    if op.inputs[0].op.type != "Conv2D" or op.outputs[0].dtype != tf.int32:
        return None
    return tf.stack([sizes.as_tensor(size) for size in _result_shape(op.inputs[0].op, sizes)])


def _shared_fill(op: tf.Operation, sizes: Sizes) -> tf.Tensor | None:
    """Once their shapes are computed alike, TensorFlow merges those that hold the same value."""
    shape = sizes.values(op.inputs[0])
    if op.outputs[0].dtype != tf.float32 or not any(size.unknowns for size in shape):
        return None
    return tf.fill([sizes.as_tensor(size) for size in shape], op.inputs[1])


def _count(op: tf.Operation, sizes: Sizes) -> tf.Tensor | None:
    """The losses and metrics each copy the batch's size to the GPU. It can count that once by itself."""
    if op.outputs[0].dtype != tf.float32 or op.outputs[0].shape.rank != 0:
        return None
    (size,) = sizes.values(op.inputs[0])
    if not size.unknowns:
        return tf.constant(size.factor, tf.float32)
    batch = Size(1, size.unknowns)
    if batch not in sizes.batches:  # another size could be too large to count
        return None
    count = tf.reduce_sum(tf.fill([sizes.as_tensor(batch)], 1.0))
    return count if size.factor == 1 else count * size.factor


def _reduction_of_one(op: tf.Operation, sizes: Sizes) -> tf.Tensor | None:
    """As in the loss of a model with one output."""
    shape = sizes.shape(op.inputs[0])
    if any(shape[axis] != ONE for axis in sizes.axes(op.inputs[1], len(shape))):
        return None
    return _reshape(op.inputs[0], _result_shape(op, sizes), sizes)


def _before_broadcast(tensor: tf.Tensor) -> tf.Tensor:
    source = source_of(tensor, (*editing.RESHAPES, "Tile", "BroadcastTo"))
    if source.shape.num_elements() == 1 and tensor.shape.num_elements() != 1:
        return tf.reshape(source, [])
    return source_of(tensor, ["BroadcastTo"])


def _late_broadcast(op: tf.Operation, sizes: Sizes) -> tf.Tensor | None:
    """The gradient of a mean repeats a value, for an op that would have broadcast it anyway."""
    if not any(source_of(each).op.type in ("Tile", "BroadcastTo") for each in op.inputs):
        return None
    shape = _result_shape(op, sizes)
    x, y = map(_before_broadcast, op.inputs)
    if x is op.inputs[0] and y is op.inputs[1]:
        return None
    result = getattr(tf.raw_ops, op.type)(x=x, y=y)
    if sizes.shape(result) == shape:
        return result
    return tf.broadcast_to(result, [sizes.as_tensor(size) for size in shape])


def _one_split(op: tf.Operation, sizes: Sizes) -> tf.Tensor | None:
    """The gradient of a concatenation takes a slice for each part. TensorFlow merges the equal splits."""
    gradient, offset, _ = op.inputs
    if offset.op.type != "ConcatOffset" or gradient.dtype != tf.float32:
        return None
    axis_tensor, *shapes = offset.op.inputs
    (axis,) = sizes.axes(axis_tensor, len(sizes.shape(gradient)))
    lengths = numbers([sizes.values(shape)[axis] for shape in shapes])
    if 0 in lengths or op.inputs[2] is not shapes[offset.value_index]:
        return None
    return tf.split(gradient, lengths, axis)[offset.value_index]


# ---- Integers ----
# TensorFlow reshapes int32 values on the host, so each shape of them is copied to the GPU. One will do.


def _flat(tensor: tf.Tensor) -> tf.Tensor:
    source = source_of(tensor)
    return source if source.shape.rank == 1 else tf.reshape(source, [-1])


def _flat_cast(op: tf.Operation, sizes: Sizes) -> tf.Tensor | None:
    (integers,) = op.inputs
    if integers.dtype != tf.int32 or op.outputs[0].dtype != tf.float32 or not integers.shape.rank:
        return None
    if source_of(integers).op.type != "IteratorGetNext":
        return None
    return _reshape(tf.cast(_flat(integers), tf.float32), sizes.shape(integers), sizes)


def _flat_labels(op: tf.Operation, sizes: Sizes) -> list[tf.Tensor] | None:
    """The cross-entropy takes its labels as they are, where Keras casts them to int64."""
    cast = source_of(op.inputs[1]).op
    if cast.type == "Cast" and cast.inputs[0].dtype == tf.int32:
        loss, gradient = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(
            features=op.inputs[0], labels=_flat(cast.inputs[0])
        )
        return [loss, gradient]
    return None


def _flat_lookup(op: tf.Operation, sizes: Sizes) -> tf.Tensor | None:
    """An embedding's gradient has the indices in a row."""
    table, indices = op.inputs[:2]
    if indices.dtype != tf.int32 or (indices.shape.rank or 0) < 2 or op.get_attr("batch_dims"):
        return None
    if op.outputs[0].dtype != tf.float32 or not any(each.type == "Reshape" for each in indices.consumers()):
        return None
    shape = _result_shape(op, sizes)
    if op.type == "ResourceGather":
        rows = tf.raw_ops.ResourceGather(resource=table, indices=_flat(indices), dtype=tf.float32)
    elif sizes.values(op.inputs[2]) == [Size(0)]:
        rows = tf.gather(table, _flat(indices))
    else:
        return None
    return _reshape(rows, shape, sizes)


def _sum_by_row(op: tf.Operation, sizes: Sizes) -> tf.Tensor | None:
    """Keras 2 first sums the gradients of each row that was used, which it finds on the host."""
    values, rows, count = op.inputs
    if rows.op.type == "Unique" and values.op.type == "UnsortedSegmentSum" and rows.value_index == 0:
        if values.op.inputs[1] is not rows.op.outputs[1]:
            return None
        values, rows = values.op.inputs[0], rows.op.inputs[0]
    if rows.op.type != "Reshape" or rows.shape.rank != 1 or rows.op.device:
        return None
    return tf.math.unsorted_segment_sum(values, _flat(rows), count)


def _equal_as_floats(op: tf.Operation, sizes: Sizes) -> tf.Tensor | None:
    """An accuracy may compare its predictions as integers, which the plugin cannot."""
    if op.inputs[0].dtype not in (tf.int32, tf.int64) or not op.get_attr("incompatible_shape_error"):
        return None

    def small_source(tensor: tf.Tensor) -> tf.Tensor | None:
        source = tensor.op.inputs[0] if tensor.op.type == "Cast" else tensor
        if source.op.type == "ArgMax":
            shape = sizes.shape(source.op.inputs[0])
            (classes,) = numbers([shape[axis] for axis in sizes.axes(source.op.inputs[1], len(shape))])
            return source if classes < _EXACT_IN_FLOAT32 else None
        return source if source.dtype == tf.bool else None

    sources = [small_source(each) for each in op.inputs]
    if all(source is None for source in sources):
        return None
    operands = [each if source is None else source for each, source in zip(op.inputs, sources)]
    return tf.equal(*(tf.cast(each, tf.float32) for each in operands))


# ---- Random numbers ----


def _draw_from_seed(op: tf.Operation, sizes: Sizes) -> tf.Tensor | None:
    """The older op turns the seed into a key and a counter by itself, and takes it as Keras 3 keeps it."""
    shape, key, counter, algorithm = op.inputs
    if key.op.type != "StatelessRandomGetKeyCounter" or counter.op is not key.op:
        return None
    if op.outputs[0].dtype != tf.float32 or sizes.values(algorithm) not in _PHILOX:
        return None
    (seed,) = key.op.inputs
    if first_producers(seed, "Cast", "FloorMod") and seed.op.inputs[0].dtype == tf.int64:
        (modulus, *others) = numbers(sizes.values(seed.op.inputs[0].op.inputs[1]))
        if not others and 0 < modulus <= tf.int32.max:
            seed = seed.op.inputs[0]
    return tf.raw_ops.StatelessRandomUniform(shape=shape, seed=seed)


# ---- Convolutions ----


def _dilated_convolution(op: tf.Operation, sizes: Sizes) -> tf.Tensor | None:
    """TensorFlow moves the pixels to the batch and back, for the sake of a gradient on the CPU."""
    is_1d = op.inputs[0].op.type == "Squeeze"
    path = ["Squeeze", "Conv2D", "ExpandDims", "SpaceToBatchND"] if is_1d else ["Conv2D", "SpaceToBatchND"]
    producers = first_producers(op.inputs[0], *path)
    if producers is None or op.outputs[0].dtype != tf.float32:
        return None
    convolution, to_batch = producers[is_1d], producers[-1]
    plain = {"padding": b"VALID", "data_format": b"NHWC", "strides": [1] * 4, "dilations": [1] * 4}
    if "CPU" in convolution.device or any(convolution.get_attr(name) != plain[name] for name in plain):
        return None
    rates = numbers(sizes.values(to_batch.inputs[1]))
    paddings, crops = tf.get_static_value(to_batch.inputs[2]), tf.get_static_value(op.inputs[2])
    if paddings is None or crops is None or rates != numbers(sizes.values(op.inputs[1])):
        return None
    margins = paddings - crops  # what the convolution itself pads
    if len(rates) != (1 if is_1d else 2) or (margins < 0).any():
        return None
    if is_1d and sizes.axes(producers[2].inputs[1], 4) != [1]:
        return None
    if is_1d and [axis % 4 for axis in producers[0].get_attr("squeeze_dims")] != [1]:
        return None

    images = to_batch.inputs[0]
    if np.any(margins):
        images = tf.pad(images, [[0, 0], *margins.tolist(), [0, 0]])
    convolve = functools.partial(tf.nn.conv2d, filters=convolution.inputs[1], strides=1, padding="VALID")
    if is_1d:
        return tf.squeeze(convolve(tf.expand_dims(images, 1), dilations=[1, *rates]), 1)
    return convolve(images, dilations=rates)


Rule = Callable[[Any, Sizes], Any]

# For each type of op, the rules to try in turn, with their names in KERNELS.
_RULES: dict[str, list[tuple[str, Rule]]] = {
    "Reshape": [("simplify", _sum_of_broadcast), ("simplify", _constant_shape)],
    "Shape": [("dilation", _shape_without_values)],
    "Fill": [("simplify", _shared_fill)],
    "Cast": [("simplify", _count), ("simplify", _flat_cast)],
    "Mean": [("simplify", _reduction_of_one)],
    "Mul": [("simplify", _late_broadcast)],
    "RealDiv": [("simplify", _late_broadcast)],
    "Slice": [("simplify", _one_split)],
    "SparseSoftmaxCrossEntropyWithLogits": [("simplify", _flat_labels)],
    "GatherV2": [("simplify", _flat_lookup)],
    "ResourceGather": [("simplify", _flat_lookup)],
    "UnsortedSegmentSum": [("simplify", _sum_by_row)],
    "Equal": [("simplify", _equal_as_floats)],
    "StatelessRandomUniformV2": [("seeds", _draw_from_seed)],
    "BatchToSpaceND": [("dilation", _dilated_convolution)],
}
