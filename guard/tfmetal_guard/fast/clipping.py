"""An optimizer's clipping in a few kernels for all its small gradients. Keras takes up to eight for each."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Sequence

import tensorflow as tf

from . import packing
from .context import are_numbers, is_plain_input, may_fuse, note_optimizer
from .kernels import is_on
from .sizes import Sizes, UnknownError, numbers

_ROW = 128


def clip_gradients(original: Callable[..., Any], optimizer: Any, gradients: Sequence[Any]) -> Any:
    """Stands in for `_clip_gradients`, which Keras 2 and Keras 3 both call in every update."""
    note_optimizer()
    limit = optimizer.clipnorm or optimizer.global_clipnorm
    if not are_numbers(limit) or not 0 < limit < float("inf") or not may_fuse() or not is_on("clipping"):
        return original(optimizer, gradients)

    if not tf.executing_eagerly():
        _complete_shapes(gradients)
    clip = _clip_each if optimizer.clipnorm else _clip_together
    clipped = clip(lambda some: original(optimizer, some), dict(enumerate(gradients)), limit)
    return [clipped[index] for index in range(len(gradients))]


def _complete_shapes(gradients: Sequence[Any]) -> None:
    """TensorFlow loses a size in the gradient of a dense layer on a sequence."""
    sizes = Sizes()
    for gradient in filter(_is_dense, gradients):
        with contextlib.suppress(UnknownError):
            gradient.set_shape(numbers(sizes.shape(gradient)))


def _clip_together(keras_clip: Callable[..., Any], gradients: dict[int, Any], limit: float) -> dict[int, Any]:
    """A global norm is the same however the values are grouped."""
    packs = packing.pack(list(gradients.values()))
    rest = {index: each for index, each in gradients.items() if not any(index in p.shapes for p in packs)}
    results = keras_clip([*(pack.values for pack in packs), *rest.values()])
    clipped = dict(zip(rest, results[len(packs) :]))
    for pack, values in zip(packs, results):
        clipped.update(pack.unpack(values))
    return clipped


def _clip_each(keras_clip: Callable[..., Any], gradients: dict[int, Any], limit: float) -> dict[int, Any]:
    def scales_for(squared_norms: tf.Tensor) -> tf.Tensor:
        return limit / tf.maximum(tf.sqrt(squared_norms), limit)

    clipped = {}
    for pack in packing.pack(list(gradients.values()), _ROW):
        rows = tf.reshape(pack.values, [-1, _ROW])
        owners = tf.constant(pack.owners, tf.int64)  # an int32 constant would be copied in every step
        squares = tf.math.unsorted_segment_sum(tf.reduce_sum(tf.square(rows), 1), owners, len(pack.shapes))
        clipped.update(pack.unpack(rows * tf.reshape(tf.gather(scales_for(squares), owners), [-1, 1])))

    # The norms of the large ones share a vector, so that the arithmetic on them is done once.
    large = {index: each for index, each in gradients.items() if index not in clipped and _is_dense(each)}
    if len(large) > 1:
        half_squares = tf.concat([tf.reshape(tf.nn.l2_loss(each), [1]) for each in large.values()], 0)
        for index, scale in zip(large, tf.split(scales_for(half_squares * 2), len(large))):
            clipped[index] = large[index] * tf.reshape(scale, [])

    rest = [index for index in gradients if index not in clipped]
    return {**clipped, **dict(zip(rest, keras_clip([gradients[index] for index in rest])))}


def _is_dense(gradient: Any) -> bool:
    return is_plain_input(gradient) and gradient.dtype == tf.float32
