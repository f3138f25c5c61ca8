"""The same values from other ops, where the plugin has no kernel and a tensor would be copied to the host.

Each substitute takes an op of a finished graph, and returns what stands in for its output, or None. The
gradients are in the graph by then, so the derivatives of every order are still TensorFlow's own formulas.

Softplus has none: Metal has no log1p, and log(1 + exp(x)) would round a small variance to 0.
"""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple

import numpy as np
import tensorflow as tf

from . import einsum
from .editing import first_producers, source_of

_SELU_SCALE = 1.0507009873554805
_SELU_SCALE_ALPHA = 1.7580993408473766
UPSAMPLING_FACTORS = (2, 4)


def _expm1(x: tf.Tensor) -> tf.Tensor:
    """TensorFlow's optimiser would turn a subtraction into Expm1, which the plugin lacks too."""
    return tf.exp(x) + -1.0


def _elu(op: tf.Operation) -> tf.Tensor:
    (x,) = op.inputs
    return tf.where(x < 0, _expm1(x), x)


def _elu_gradient(op: tf.Operation) -> tf.Tensor:
    gradient, y = op.inputs
    return tf.where(y < 0, (y + 1) * gradient, gradient)


def _selu(op: tf.Operation) -> tf.Tensor:
    (x,) = op.inputs
    return tf.where(x < 0, _SELU_SCALE_ALPHA * _expm1(x), _SELU_SCALE * x)


def _selu_gradient(op: tf.Operation) -> tf.Tensor:
    gradient, y = op.inputs
    return gradient * tf.where(y < 0, y + _SELU_SCALE_ALPHA, _SELU_SCALE)


def _is_nan(op: tf.Operation) -> tf.Tensor:
    """Losses that skip missing targets ask for it, and so does Selu's gradient in TensorFlow 2.22."""
    (x,) = op.inputs
    return tf.not_equal(x, x)


def _argmax(op: tf.Operation) -> tf.Tensor | None:
    """Keras 2's accuracy asks for int64 indices, and the plugin gives only int32."""
    values, axis = op.inputs
    static_axis = tf.get_static_value(axis)
    if static_axis is None or values.shape.rank is None:
        return None
    size = values.shape[int(static_axis)]
    if size is None or not 0 < size <= tf.int32.max:
        return None
    indices = tf.argmax(values, int(static_axis), output_type=tf.int32)
    return tf.cast(indices, op.get_attr("output_type"))


def _without_negative_zeros(op: tf.Operation) -> tf.Tensor | None:
    """Keras 3's argmax replaces `x == 0 and signbit(x)`, and takes the bit with ops that the plugin lacks."""
    condition, replacement, x = op.inputs
    if condition.op.type != "LogicalAnd" or x.dtype != tf.float32:
        return None
    is_zero, has_sign = condition.op.inputs
    producers = first_producers(has_sign, "Less", "BitwiseAnd", "Bitcast")
    if is_zero.op.type != "Equal" or producers is None:
        return None
    less, bitwise_and, bitcast = producers
    if bitcast.inputs[0] is not x or is_zero.op.inputs[0] is not x or bitcast.outputs[0].dtype != tf.int32:
        return None
    constants = [tf.get_static_value(each.inputs[1]) for each in (is_zero.op, less, bitwise_and)]
    if not all(np.array_equal(*pair) for pair in zip(constants, (0, 0, tf.int32.min))):
        return None
    if source_of(x).op.type == "Softmax" and replacement.shape.rank == 0:
        return x
    return tf.where(tf.math.reciprocal(x) < tf.float32.min, replacement, x)


def _sum_of_scalars(op: tf.Operation) -> tf.Tensor | None:
    """A global norm stacks one number for each gradient, and on macOS a stack is in the host's memory."""
    stack = op.inputs[0].op
    if stack.type != "Pack" or op.inputs[0].shape.rank != 1 or op.outputs[0].shape.rank != 0:
        return None

    terms, half_squares = [], []
    for term in stack.inputs:
        producers = first_producers(term, "Sum", "Square")
        if producers:  # one kernel in place of two
            half_squares.append(tf.nn.l2_loss(producers[1].inputs[0]))
        else:
            terms.append(term)
    if half_squares:
        terms.append(tf.add_n(half_squares) * 2)
    return tf.add_n(terms)


def _upsampling_factor(small: tf.Tensor, large: tf.Tensor) -> int | None:
    """How many times as high and as wide the large images are, if that is a factor with a substitute."""
    if not (small.shape[1:].is_fully_defined() and large.shape[1:].is_fully_defined()):
        return None
    for factor in UPSAMPLING_FACTORS:
        if large.shape[1:3] == [factor * size for size in small.shape[1:3]]:
            return factor
    return None


def _bilinear_gradient(op: tf.Operation) -> tf.Tensor | None:
    """Each pixel gathers its share from a tent of pixels around it. Mirroring gives the edges theirs."""
    gradient, images = op.inputs
    factor = _upsampling_factor(images, gradient)
    if factor is None or images.dtype != tf.float32 or not op.get_attr("half_pixel_centers"):
        return None
    tent = 1 - abs(np.arange(2 * factor) + 0.5 - factor) / factor
    weights = np.tile(np.outer(tent, tent)[..., None, None], [1, 1, images.shape[3], 1])
    margin = [factor // 2] * 2
    padded = tf.pad(gradient, [[0, 0], margin, margin, [0, 0]], "SYMMETRIC")
    return tf.nn.depthwise_conv2d(padded, weights.astype("float32"), [1, factor, factor, 1], "VALID")


def _nearest(op: tf.Operation) -> tf.Tensor | None:
    """Keras 2's UpSampling2D: each pixel repeated, and then each row."""
    images, resized = op.inputs[0], op.outputs[0]
    factor = _upsampling_factor(images, resized)
    if factor is None or op.get_attr("align_corners"):
        return None
    _, height, width, channels = resized.shape
    pixels = tf.tile(images, [1, 1, 1, factor])
    rows = tf.tile(tf.reshape(pixels, [-1, width * channels]), [1, factor])
    return tf.reshape(rows, [-1, height, width, channels])


def _nearest_gradient(op: tf.Operation) -> tf.Tensor | None:
    gradient = op.inputs[0]
    factor = _upsampling_factor(op.outputs[0], gradient)
    if factor is None or op.get_attr("align_corners"):
        return None
    return tf.nn.avg_pool2d(gradient, factor, factor, "VALID") * factor**2


def _blocks_and_margins(op: tf.Operation) -> tuple[list[int], list[list[int]]] | None:
    """A dilated convolution's rates, and its paddings or crops for every axis, if every size is known."""
    x = op.inputs[0]
    blocks, margins = (tf.get_static_value(each) for each in op.inputs[1:])
    if blocks is None or margins is None or x.shape.rank not in (3, 4):
        return None
    if not all(tensor.shape[1:].is_fully_defined() for tensor in (x, op.outputs[0])):
        return None
    if 0 in x.shape[1:].as_list():
        return None
    whole_axes = [[0, 0]] * (x.shape.rank - 1 - len(blocks))
    return blocks.tolist(), [[0, 0], *margins.tolist(), *whole_axes]


def _space_to_batch(op: tf.Operation) -> tf.Tensor | None:
    """One axis at a time, the position within each block moves to the front of the batch."""
    known = _blocks_and_margins(op)
    if known is None:
        return None
    blocks, paddings = known
    x = tf.pad(op.inputs[0], paddings) if np.any(paddings) else op.inputs[0]
    sizes = x.shape[1:].as_list()
    for axis, block in reversed(list(enumerate(blocks))):
        x = tf.transpose(tf.reshape(x, [-1, block, math.prod(sizes[axis + 1 :])]), [1, 0, 2])
        sizes[axis] //= block
    return tf.reshape(x, [-1, *sizes])


def _batch_to_space(op: tf.Operation) -> tf.Tensor | None:
    known = _blocks_and_margins(op)
    if known is None:
        return None
    blocks, crops = known
    x = op.inputs[0]
    sizes = x.shape[1:].as_list()
    for axis, block in enumerate(blocks):
        x = tf.transpose(tf.reshape(x, [block, -1, math.prod(sizes[axis + 1 :])]), [1, 0, 2])
        sizes[axis] *= block
    x = tf.reshape(x, [-1, *sizes])
    if not np.any(crops):
        return x
    return tf.slice(x, [before for before, _ in crops], [-1, *op.outputs[0].shape[1:]])


class Substitute(NamedTuple):
    kernel: str  # its name in KERNELS
    build: Callable[[Any], Any]


SUBSTITUTES = {
    "Einsum": Substitute("einsum", einsum.substitute),
    "Elu": Substitute("elementwise", _elu),
    "EluGrad": Substitute("elementwise", _elu_gradient),
    "Selu": Substitute("elementwise", _selu),
    "SeluGrad": Substitute("elementwise", _selu_gradient),
    "IsNan": Substitute("elementwise", _is_nan),
    "ArgMax": Substitute("argmax", _argmax),
    "SelectV2": Substitute("argmax", _without_negative_zeros),
    "Sum": Substitute("clipping", _sum_of_scalars),
    "SpaceToBatchND": Substitute("dilation", _space_to_batch),
    "BatchToSpaceND": Substitute("dilation", _batch_to_space),
    "ResizeBilinearGrad": Substitute("upsampling", _bilinear_gradient),
    "ResizeNearestNeighbor": Substitute("upsampling", _nearest),
    "ResizeNearestNeighborGrad": Substitute("upsampling", _nearest_gradient),
}
