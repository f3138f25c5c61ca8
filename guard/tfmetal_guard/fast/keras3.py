"""The swaps for Keras 3."""

from __future__ import annotations

import contextlib
from typing import Any

import tensorflow as tf
from keras.src import backend
from keras.src.backend import Variable
from keras.src.backend.common import global_state
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.tensorflow.optimizer import TFOptimizer

from .. import seams
from ..cures.recurrent import would_fuse
from . import clipping, normalization, optimizers, recurrent
from .context import Methods, in_keras_step, is_plain_input, is_plain_variable, may_fuse, may_fuse_layer
from .kernels import is_on

_UPDATE_METHODS = (
    *("update_step", "assign", "assign_add", "assign_sub"),
    *("_distributed_tf_update_step", "_all_reduce_sum_gradients"),
)


def install(keras: Any) -> None:
    _swap_optimizers(keras)
    _swap_batch_normalization(keras.layers.BatchNormalization)
    _swap_layer_normalization(keras.layers.LayerNormalization)
    _swap_recurrent("gru", keras.layers.GRU)
    _swap_recurrent("lstm", keras.layers.LSTM)


def _unwrap(variable: Any) -> Any:
    """The TensorFlow variable inside one of Keras's. An optimizer is given either kind."""
    return variable.value if isinstance(variable, Variable) else variable


def _swap_optimizers(keras: Any) -> None:
    """Loss scaling, accumulation, constraints and EMA happen around these, and stay Keras's."""
    known = [
        (Methods(getattr(keras.optimizers, name), _UPDATE_METHODS), rule)
        for name, rule in optimizers.RULES.items()
    ]

    def find_rule(optimizer: Any) -> Any:
        return None if in_stateless_scope() else optimizers.find_rule(optimizer, known)

    seams.wraps(TFOptimizer, "_clip_gradients")(clipping.clip_gradients)

    # Made inside the step, each variable has a branch traced to initialise it. Keras 2 makes them outside.
    @seams.wraps(TFOptimizer, "add_variable_from_reference")
    def add_state_outside_step(
        original: Any, self: Any, reference_variable: Any, name: Any = None, initializer: Any = "zeros"
    ) -> Any:
        is_zeros = isinstance(initializer, str) and initializer == "zeros"
        is_liftable = is_zeros and in_keras_step() and may_fuse() and is_on("simplify")
        with tf.init_scope() if is_liftable else contextlib.nullcontext():
            return original(self, reference_variable, name=name, initializer=initializer)

    @seams.wraps(TFOptimizer, "_backend_update_step")
    def update(original: Any, self: Any, grads: Any, trainable_variables: Any, learning_rate: Any) -> None:
        rule = find_rule(self)
        if rule is None or not optimizers.is_scalar(learning_rate):
            original(self, grads, trainable_variables, learning_rate)
            return

        step = rule(self, tf.cast(learning_rate, tf.float32))
        other_gradients, other_variables = [], []
        for gradient, variable in zip(grads, trainable_variables):
            value, index = _unwrap(variable), self._get_variable_index(variable)
            if optimizers.fits(gradient, value):
                step.update(value, tf.cast(gradient, tf.float32), index)
            elif not (optimizers.fits_rows(gradient, value) and step.update_rows(value, gradient, index)):
                other_gradients.append(gradient)
                other_variables.append(variable)
        if other_variables:
            original(self, other_gradients, other_variables, learning_rate)

    @seams.wraps(TFOptimizer, "_apply_weight_decay")
    def decay(original: Any, self: Any, variables: Any) -> None:
        if self.weight_decay is not None and find_rule(self):
            unwrapped = [_unwrap(variable) for variable in variables]
            if all(map(is_plain_variable, unwrapped)):
                optimizers.decay_weights(self, unwrapped)
                return
        original(self, variables)


def _may_fuse(inputs: Any, training: Any) -> bool:
    """In a stateless scope, Keras keeps the variables' values apart from the variables."""
    return not in_stateless_scope() and is_plain_input(inputs) and may_fuse_layer(training is True)


def _training_of_caller() -> Any:
    """The `training` that Keras hands down to the layers of a call, also past those that do not take it."""
    return getattr(global_state.get_global_attribute("current_call_ctx"), "training", None)


def _swap_batch_normalization(layer_class: type) -> None:
    methods = Methods(layer_class, ["_moments"])

    @seams.wraps(layer_class, "call")
    def call(original: Any, self: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        is_special = mask is not None or self.synchronized or getattr(self, "renorm", False)
        is_ordinary = (
            not is_special and isinstance(training, (bool, type(None))) and methods.are_used_by(self)
        )
        if is_ordinary and self.moving_mean is not None and _may_fuse(inputs, training):
            gamma = self.gamma if self.scale else None
            beta = self.beta if self.center else None
            weights = [_unwrap(weight) for weight in (gamma, beta, self.moving_mean, self.moving_variance)]
            is_training = bool(training and self.trainable)
            outputs = normalization.batch_normalize(self, inputs, self.axis, weights, is_training)
            if outputs is not None:
                return tf.cast(outputs, self.compute_dtype)
        return original(self, inputs, training, mask)


def _swap_layer_normalization(layer_class: type) -> None:
    @seams.wraps(layer_class, "call")
    def call(original: Any, self: Any, inputs: Any) -> Any:
        is_ordinary = isinstance(self.axis, list) and not self.rms_scaling
        fits = is_ordinary and _may_fuse(inputs, _training_of_caller())
        if fits and inputs.dtype in (tf.float32, self.compute_dtype):
            outputs = normalization.layer_normalize(self, inputs, [_unwrap(self.gamma), _unwrap(self.beta)])
            if outputs is not None:
                return tf.cast(outputs, self.compute_dtype)
        return original(self, inputs)


def _swap_recurrent(kind: str, layer_class: type) -> None:
    methods = Methods(layer_class, ["inner_loop", "get_initial_state"])

    @seams.wraps(layer_class, "call")
    def call(
        original: Any,
        self: Any,
        sequences: Any,
        initial_state: Any = None,
        mask: Any = None,
        training: Any = False,
    ) -> Any:
        cell = self.cell
        is_ordinary = initial_state is None and cell.implementation == 2 and methods.are_used_by(self)
        fits = is_ordinary and recurrent.fits(kind, self, sequences, mask, training)
        if not fits or not would_fuse(self, backend):
            return original(self, sequences, initial_state=initial_state, mask=mask, training=training)
        if cell.dropout:
            kept = cell.get_dropout_mask(sequences[:, 0, :])  # Keras draws it in inference too
            cell.reset_dropout_mask()
            if training and cell.dropout < 1:
                sequences *= tf.expand_dims(kept, 1)
        return recurrent.run(kind, self, sequences, mask)
