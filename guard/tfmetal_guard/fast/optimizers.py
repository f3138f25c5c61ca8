"""An optimizer's update of a variable as one kernel. Keras 2 and Keras 3 name the state alike."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterable, Sequence

import numpy as np
import tensorflow as tf

from . import packing
from .context import are_numbers, in_keras_step, is_plain_variable, may_fuse, scratch_like
from .kernels import is_on

# A kernel takes 1 - decay in float32, where Keras takes it in float64. This is how far apart the two may be:
# 0.999 is within it, and 0.9999 is not.
_DECAY_TOLERANCE = 5e-5
# Adagrad's kernel adds epsilon outside the root, and Keras inside. Up to this share of the accumulator, the
# two agree to float32's rounding.
_NEGLIGIBLE_EPSILON = 2e-6


class Rule:
    """One step of one optimizer. The scalars are made once, since every variable shares them."""

    def __init__(self, optimizer: Any, rate: tf.Tensor) -> None:
        self.optimizer = optimizer
        self.rate = rate

    @staticmethod
    def kernel(optimizer: Any) -> str | None:
        """The kernel that computes what Keras does with these settings, if there is one."""
        raise NotImplementedError

    def update(self, variable: Any, gradient: tf.Tensor, index: int) -> None:
        """`index` is the variable's place in the optimizer's lists of state."""
        raise NotImplementedError

    def update_rows(self, variable: Any, gradient: tf.IndexedSlices, index: int) -> bool:
        """Apply a sparse gradient as Keras 3 does. False leaves it to Keras."""
        return False

    def decays_every_row(self) -> bool:
        """Whether Keras 2 treats a sparse gradient as it would a dense one with zeros in the other rows."""
        return False


class Adam(Rule):
    """Also AdamW, whose weight decay is a step of its own."""

    @staticmethod
    def kernel(optimizer: Any) -> str | None:
        if not are_numbers(optimizer.epsilon) or not _decays_alike(optimizer.beta_1, optimizer.beta_2):
            return None
        return "amsgrad" if optimizer.amsgrad else "adam"

    def __init__(self, optimizer: Any, rate: tf.Tensor) -> None:
        super().__init__(optimizer, rate)
        step = tf.cast(optimizer.iterations, tf.float32) + 1  # the plugin cannot add integers
        beta1, beta2 = scalar(optimizer.beta_1), scalar(optimizer.beta_2)
        beta2_power = tf.pow(beta2, step)
        epsilon = scalar(optimizer.epsilon)
        if getattr(optimizer, "adaptive_epsilon", False):  # tf-keras only
            epsilon *= tf.sqrt(1 - beta2_power)
        self.settings = {
            "lr": rate,
            "beta1": beta1,
            "beta2": beta2,
            "beta1_power": tf.pow(beta1, step),
            "beta2_power": beta2_power,
            "epsilon": epsilon,
        }

    def update(self, variable: Any, gradient: tf.Tensor, index: int) -> None:
        optimizer = self.optimizer
        state = {"m": optimizer._momentums[index], "v": optimizer._velocities[index]}
        op = tf.raw_ops.ResourceApplyAdam
        if optimizer.amsgrad:
            state["vhat"] = optimizer._velocity_hats[index]
            op = tf.raw_ops.ResourceApplyAdamWithAmsgrad
        run(op, {"var": variable, **state}, grad=gradient, **self.settings)

    def decays_every_row(self) -> bool:
        return True


class SGD(Rule):
    @staticmethod
    def kernel(optimizer: Any) -> str | None:
        if not are_numbers(optimizer.momentum):
            return None
        if not _keeps_momentum(optimizer):
            return "sgd" if optimizer.momentum == 0 else None
        return "momentum"

    def __init__(self, optimizer: Any, rate: tf.Tensor) -> None:
        super().__init__(optimizer, rate)
        self.momentum = scalar(optimizer.momentum)

    def update(self, variable: Any, gradient: tf.Tensor, index: int) -> None:
        if not _keeps_momentum(self.optimizer):
            run(tf.raw_ops.ResourceApplyGradientDescent, {"var": variable}, alpha=self.rate, delta=gradient)
            return
        # Unlike ResourceApplyMomentum, this kernel keeps the learning rate inside the momentum.
        run(
            tf.raw_ops.ResourceApplyKerasMomentum,
            {"var": variable, "accum": self.optimizer.momentums[index]},
            lr=self.rate,
            grad=gradient,
            momentum=self.momentum,
            use_nesterov=bool(self.optimizer.nesterov),
        )


class RMSprop(Rule):
    """Keras and the kernels agree that epsilon sits inside the root."""

    @staticmethod
    def kernel(optimizer: Any) -> str | None:
        if not are_numbers(optimizer.momentum, optimizer.epsilon) or not _decays_alike(optimizer.rho):
            return None
        if optimizer.momentum <= 0 and not in_keras_step():  # the kernel would need a scratch variable
            return None
        return "centered-rmsprop" if optimizer.centered else "rmsprop"

    def __init__(self, optimizer: Any, rate: tf.Tensor) -> None:
        super().__init__(optimizer, rate)
        self.settings = {
            "lr": rate,
            "rho": scalar(optimizer.rho),
            "momentum": scalar(optimizer.momentum),
            "epsilon": scalar(optimizer.epsilon),
        }

    def update(self, variable: Any, gradient: tf.Tensor, index: int) -> None:
        optimizer = self.optimizer
        if optimizer.momentum > 0:
            momentum = optimizer._momentums[index]
        else:
            momentum = scratch_like(variable)
            momentum.assign(tf.zeros_like(gradient), read_value=False)  # or one NaN would stay for ever
        state = {"ms": optimizer._velocities[index], "mom": momentum}
        op = tf.raw_ops.ResourceApplyRMSProp
        if optimizer.centered:
            state["mg"] = optimizer._average_gradients[index]
            op = tf.raw_ops.ResourceApplyCenteredRMSProp
        run(op, {"var": variable, **state}, grad=gradient, **self.settings)

    def update_rows(self, variable: Any, gradient: tf.IndexedSlices, index: int) -> bool:
        """Keras's sparse division copies a mask of the whole table to the host. A dense one is the same."""
        optimizer = self.optimizer
        if optimizer.centered or optimizer.momentum > 0:
            return False
        # A row that is used twice adds its two squares, not the square of its sum.
        rows = variable.shape[0]
        squares = tf.math.unsorted_segment_sum(tf.square(gradient.values), gradient.indices, rows)
        sums = tf.math.unsorted_segment_sum(gradient.values, gradient.indices, rows)
        velocity = optimizer._velocities[index]
        mean_squares = optimizer.rho * velocity.value + (1 - optimizer.rho) * squares
        velocity.assign(mean_squares)
        variable.assign_sub(self.rate * sums / tf.sqrt(mean_squares + optimizer.epsilon), read_value=False)
        return True

    def decays_every_row(self) -> bool:
        return bool(
            self.optimizer.epsilon > 0 and self.optimizer.momentum <= 0 and not self.optimizer.centered
        )


class Adagrad(Rule):
    @staticmethod
    def kernel(optimizer: Any) -> str | None:
        start = optimizer.initial_accumulator_value  # the accumulator only grows from here
        if not are_numbers(optimizer.epsilon, start) or start <= 0:
            return None
        return "adagrad" if 0 <= optimizer.epsilon <= _NEGLIGIBLE_EPSILON * start else None

    def __init__(self, optimizer: Any, rate: tf.Tensor) -> None:
        super().__init__(optimizer, rate)
        # sqrt(a + e) is sqrt(a) + e / (2 sqrt(a)), to first order.
        self.epsilon = scalar(optimizer.epsilon / (2 * math.sqrt(optimizer.initial_accumulator_value)))

    def update(self, variable: Any, gradient: tf.Tensor, index: int) -> None:
        state = {"var": variable, "accum": self.optimizer._accumulators[index]}
        run(tf.raw_ops.ResourceApplyAdagradV2, state, lr=self.rate, epsilon=self.epsilon, grad=gradient)


RULES: dict[str, type[Rule]] = {
    "Adam": Adam,
    "AdamW": Adam,
    "SGD": SGD,
    "RMSprop": RMSprop,
    "Adagrad": Adagrad,
}


def scalar(value: float) -> tf.Tensor:
    constant = tf.constant(value, tf.float32)
    # The identity copies an eager constant to the GPU once, and not for each variable.
    return tf.identity(constant) if tf.executing_eagerly() else constant


def run(op: Callable[..., Any], variables: dict[str, Any], **inputs: Any) -> None:
    """Call a kernel that updates variables, with locking as Keras's legacy optimizers do."""
    handles = {name: variable.handle for name, variable in variables.items()}
    op(**handles, **inputs, use_locking=True)


def _decays_alike(*decays: Any) -> bool:
    if not are_numbers(*decays):
        return False
    return all(abs(float(np.float32(decay)) - decay) <= _DECAY_TOLERANCE * (1 - decay) for decay in decays)


def _keeps_momentum(optimizer: Any) -> bool:
    """Keras 2 keeps the last step as its momentum even when the setting is 0. Keras 3 does not."""
    is_keras_3 = hasattr(optimizer, "_backend_update_step")
    return bool(optimizer.momentums) and (optimizer.momentum != 0 or not is_keras_3)


def is_scalar(setting: Any) -> bool:
    """A schedule may give its rate any shape, which Keras broadcasts and a kernel refuses."""
    return bool(tf.TensorShape(getattr(setting, "shape", ())).rank == 0)


def find_rule(optimizer: Any, known: Iterable[tuple[Any, type[Rule]]]) -> type[Rule] | None:
    """The rule to use now. `known` pairs each rule with the methods of Keras that it stands in for."""
    if not may_fuse() or optimizer._distribution_strategy is not tf.distribute.get_strategy():
        return None
    for methods, rule in known:
        if methods.are_used_by(optimizer):
            kernel = rule.kernel(optimizer)
            return rule if kernel and is_on(kernel) else None
    return None


def fits(gradient: Any, variable: Any) -> bool:
    """A sparse gradient has its own arithmetic, and Keras would broadcast one of another shape."""
    is_dense = isinstance(gradient, tf.Tensor)
    return is_dense and is_plain_variable(variable) and variable.shape.is_compatible_with(gradient.shape)


def fits_rows(gradient: Any, variable: Any) -> bool:
    """A table that the program keeps on the CPU would be copied whole."""
    is_sparse = isinstance(gradient, tf.IndexedSlices) and gradient.dtype == tf.float32
    return is_sparse and is_plain_variable(variable) and "CPU" not in variable.device


def decay_weights(optimizer: Any, variables: Sequence[Any]) -> None:
    """Keras's weight decay, with the rate worked out once and not for each variable."""
    rate = tf.cast(optimizer.weight_decay, tf.float32) * tf.cast(optimizer.learning_rate, tf.float32)
    decayed = [variable for variable in variables if optimizer._use_weight_decay(variable)]
    losses = {}
    for pack in packing.pack(decayed) if is_on("clipping") else ():  # whose proof has the largest pack
        losses.update(pack.unpack(pack.values * rate))
    for index, variable in enumerate(decayed):
        variable.assign_sub(losses[index] if index in losses else variable * rate, read_value=False)
