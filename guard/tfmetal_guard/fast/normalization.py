"""Batch and layer normalisation through FusedBatchNormV3, and its gradient through one kernel more."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..cures import second_epsilon
from .context import are_numbers, in_keras_step, is_differentiated, is_plain_variable, scratch_like
from .kernels import is_on
from .optimizers import run, scalar

# The plugin's kernel takes rank 4 alone. These are the axes of size 1 that bring each rank up to that.
_ADDED_AXES = {2: [1, 2], 3: [2], 4: []}
# Keras's default, so that a shape is seldom claimed with another epsilon than a real layer needs.
_USUAL_EPSILON = 1e-3


def batch_normalize(
    layer: Any, inputs: tf.Tensor, axis: int, weights: list[Any], training: bool
) -> tf.Tensor | None:
    """The layer's output in float32, or None if the kernel does not fit.

    `weights` are gamma, beta, the moving mean and the moving variance.
    """
    rank = inputs.shape.rank
    if rank not in _ADDED_AXES or axis % rank not in (1, rank - 1):
        return None
    if not all(weight is None or is_plain_variable(weight) for weight in weights):
        return None
    if not are_numbers(layer.momentum, layer.epsilon):
        return None
    gamma, beta, moving_mean, moving_variance = weights
    if not training and is_differentiated(moving_mean, moving_variance):  # the op has no gradient for them
        return None
    if not is_on("batch-norm" if training else "frozen-batch-norm"):
        return None

    added_axes = _ADDED_AXES[rank]
    images = tf.cast(inputs, tf.float32)
    for added in added_axes:
        images = tf.expand_dims(images, added)
    if not second_epsilon.claim(images.shape, training, layer.epsilon):
        return None

    channels_last = axis % rank == rank - 1
    # The raw op, because tf.compat.v1.nn.fused_batch_norm raises a small epsilon to cuDNN's least.
    result = tf.raw_ops.FusedBatchNormV3(
        x=images,
        scale=tf.ones(moving_mean.shape) if gamma is None else gamma,
        offset=tf.zeros(moving_mean.shape) if beta is None else beta,
        mean=_nothing() if training else moving_mean,
        variance=_nothing() if training else moving_variance,
        epsilon=layer.epsilon,
        data_format="NHWC" if channels_last else "NCHW",
        is_training=training,
    )

    # The op's `batch_variance` has Bessel's correction, which Keras does not apply here. What the op saves
    # for its gradient has none. But CUDA saves something else there, so no exported graph may rely on it.
    if training and in_keras_step() and is_on("moving-average"):
        _move_in_one_kernel(moving_mean, result.reserve_space_1, layer.momentum)
        _move_in_one_kernel(moving_variance, result.reserve_space_2, layer.momentum)
    elif training:
        mean, variance = tf.nn.moments(tf.stop_gradient(images), [0, 1, 2] if channels_last else [0, 2, 3])
        _move(moving_mean, mean, layer.momentum)
        _move(moving_variance, variance, layer.momentum)
    return tf.squeeze(result.y, added_axes) if added_axes else result.y


def _nothing() -> tf.Tensor:
    return tf.constant([], tf.float32)


def _move(average: Any, value: tf.Tensor, momentum: float) -> None:
    average.assign_sub((average - value) * (1 - momentum), read_value=False)


def _move_in_one_kernel(average: Any, value: tf.Tensor, momentum: float) -> None:
    """SGD's momentum is a moving average: accum = accum * momentum - lr * grad. Its step goes to scratch."""
    run(
        tf.raw_ops.ResourceApplyKerasMomentum,
        {"var": scratch_like(average), "accum": average},
        lr=scalar(momentum - 1),
        grad=value,
        momentum=scalar(momentum),
    )


def layer_normalize(layer: Any, inputs: tf.Tensor, weights: list[Any]) -> tf.Tensor | None:
    """The layer's output in float32, or None if the kernel does not fit. `weights` are gamma and beta."""
    # The axes must be the last ones, so that the values to normalise together lie in one row.
    rank, count = inputs.shape.rank, len(layer.axis)
    if not 0 < count < rank or [axis % rank for axis in layer.axis] != list(range(rank - count, rank)):
        return None
    row_shape = inputs.shape[-count:]
    if not row_shape.is_fully_defined():
        return None
    if not all(
        weight is None or (is_plain_variable(weight) and weight.shape == row_shape) for weight in weights
    ):
        return None
    if not are_numbers(layer.epsilon) or not is_on("layer-norm"):
        return None

    # As in Keras 2, each row is a channel of a batch of one.
    width = row_shape.num_elements()
    channels = tf.reshape(tf.cast(inputs, tf.float32), [1, -1, width, 1])
    if not second_epsilon.claim(channels.shape, True, layer.epsilon):
        return None
    row_count = tf.shape(channels)[1:2]
    result = tf.raw_ops.FusedBatchNormV3(
        x=channels,
        scale=tf.ones(row_count),
        offset=tf.zeros(row_count),
        mean=_nothing(),
        variance=_nothing(),
        epsilon=layer.epsilon,
        data_format="NCHW",
    )

    outputs = tf.reshape(_scale_and_shift(result.y, width, *weights), tf.shape(inputs))
    outputs.set_shape(inputs.shape)
    return outputs


def _scale_and_shift(values: tf.Tensor, width: int, gamma: Any, beta: Any) -> tf.Tensor:
    """A frozen batch normalisation that divides by 1 does both, and its gradient is one kernel too."""
    rows = tf.reshape(values, [1, 1, -1, width])
    if gamma is None and beta is None:
        return rows
    scale = tf.ones([width]) if gamma is None else tf.reshape(gamma, [width])
    offset = tf.zeros([width]) if beta is None else tf.reshape(beta, [width])
    if not second_epsilon.claim(rows.shape, False, _USUAL_EPSILON):
        return rows * scale + offset
    return tf.raw_ops.FusedBatchNormV3(
        x=rows,
        scale=scale,
        offset=offset,
        mean=tf.constant(0.0, shape=[width]),
        variance=tf.constant(1 - _USUAL_EPSILON, shape=[width]),
        epsilon=_USUAL_EPSILON,
        is_training=False,
    ).y
