"""The gradient of the binary cross-entropy in three kernels. Derived op by op, it takes seventeen."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.ops import nn_impl

from .. import seams
from .context import in_keras_step, is_plain_input, may_fuse
from .kernels import is_on


def install() -> None:
    @seams.wraps(nn_impl, "sigmoid_cross_entropy_with_logits")
    def cross_entropy(original: Any, *args: Any, **kwargs: Any) -> Any:
        operands: list[Any] = [kwargs.get("labels"), kwargs.get("logits")]
        fits = not args and all(is_plain_input(each) and each.dtype == tf.float32 for each in operands)
        if not (fits and in_keras_step() and may_fuse() and is_on("simplify")):
            return original(*args, **kwargs)

        def with_gradient(labels: tf.Tensor, logits: tf.Tensor) -> Any:
            def differentiate(slope: tf.Tensor) -> list[tf.Tensor]:
                gradients = [slope * -logits, slope * (tf.sigmoid(logits) - labels)]
                return [_sum_to_shape(*pair) for pair in zip(gradients, (labels, logits))]

            return original(labels=labels, logits=logits, name=kwargs.get("name")), differentiate

        return tf.custom_gradient(with_gradient)(*operands)


def _sum_to_shape(gradient: tf.Tensor, operand: tf.Tensor) -> tf.Tensor:
    """A size that the graph does not know may turn out to be 1, and be broadcast."""
    axes, _ = tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(operand), s1=tf.shape(gradient))
    return tf.reshape(tf.reduce_sum(gradient, axes), tf.shape(operand))
