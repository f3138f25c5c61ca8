"""The swaps for Keras 2.11 to 2.15 and tf-keras.

Its legacy optimizers and its batch normalisation at rank 4 are fused already.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from .. import seams
from . import clipping, normalization, optimizers, recurrent
from .context import Methods, in_keras_step, is_plain_input, is_plain_variable, may_fuse_layer

_UPDATE_METHODS = ("update_step", "_update_step", "_distributed_apply_gradients_fn")
_MOMENT_METHODS = (
    *("_moments", "_calculate_mean_and_var", "_no_sync_calculate_mean_and_var"),
    "_assign_moving_average",
)


def install(keras: Any) -> None:
    _swap_optimizers(optimizer_classes(keras))
    _swap_batch_normalization(keras.layers.BatchNormalization)
    _swap_layer_normalization(keras.layers.LayerNormalization)
    _swap_recurrent("gru", keras.layers.GRU, gate_count=3)
    _swap_recurrent("lstm", keras.layers.LSTM, gate_count=4)


def optimizer_classes(keras: Any) -> dict[str, Any]:
    """The optimizers that are not the legacy ones. Before 2.13, `keras.optimizers` lacks their names."""
    if keras.__version__.startswith(("2.11.", "2.12.")):
        namespace = tf.keras.optimizers.experimental
    else:
        namespace = keras.optimizers.experimental
    return {name: getattr(namespace, name) for name in optimizers.RULES}


def _swap_optimizers(classes: dict[str, Any]) -> None:
    """Constraints and EMA happen around these methods, and stay Keras's."""
    base = classes["Adam"].__base__

    seams.wraps(base, "_clip_gradients")(clipping.clip_gradients)

    @seams.wraps(base, "_update_step")
    def skip_what_is_done(original: Any, self: Any, gradient: Any, variable: Any) -> Any:
        return None if gradient is None else original(self, gradient, variable)

    known = [(Methods(classes[name], _UPDATE_METHODS), rule) for name, rule in optimizers.RULES.items()]

    def find_rule(optimizer: Any) -> Any:
        is_sharded = getattr(optimizer, "_mesh", None) or getattr(optimizer, "_run_with_dtensor", False)
        return None if is_sharded else optimizers.find_rule(optimizer, known)

    @seams.wraps(base, "_internal_apply_gradients")
    def update(original: Any, self: Any, grads_and_vars: Any) -> Any:
        rule = find_rule(self)
        if rule is None or not optimizers.is_scalar(self.learning_rate):
            return original(self, grads_and_vars)

        step = rule(self, tf.cast(self.learning_rate, tf.float32))
        remaining = []
        for gradient, variable in grads_and_vars:
            if optimizers.fits_rows(gradient, variable) and step.decays_every_row():
                rows = variable.shape[0]
                gradient = tf.math.unsorted_segment_sum(gradient.values, gradient.indices, rows)
            fits = optimizers.fits(gradient, variable) and gradient.dtype == tf.float32
            if fits and self._var_key(variable) in self._index_dict:
                step.update(variable, gradient, self._index_dict[self._var_key(variable)])
                remaining.append((None, variable))  # Keras still needs the variable, for its EMA
            else:
                remaining.append((gradient, variable))
        return original(self, remaining)

    @seams.wraps(base, "_apply_weight_decay")
    def decay(original: Any, self: Any, variables: Any) -> None:
        if self.weight_decay is not None and find_rule(self) and all(map(is_plain_variable, variables)):
            optimizers.decay_weights(self, variables)
        else:
            original(self, variables)


def _swap_batch_normalization(layer_class: Any) -> None:
    methods = Methods(layer_class, _MOMENT_METHODS)

    def is_ordinary(layer: Any) -> bool:
        is_special = layer.renorm or layer.adjustment or layer.virtual_batch_size is not None
        if is_special or getattr(layer, "synchronized", False):
            return False
        return layer.built and len(layer.axis) == 1 and methods.are_used_by(layer)

    @seams.wraps(layer_class, "call")
    def call(original: Any, self: Any, inputs: Any, training: Any = None, *args: Any, **kwargs: Any) -> Any:
        has_mask = any(mask is not None for mask in (*args, *kwargs.values()))  # Keras 2.11 takes none
        is_unfused = is_plain_input(inputs) and inputs.shape.rank < 4 and not self.fused
        mode = self._get_training_value(training)  # which can be a tensor
        fits = is_unfused and not has_mask and isinstance(mode, bool) and is_ordinary(self)
        if fits and may_fuse_layer(mode):
            weights = [self.gamma, self.beta, self.moving_mean, self.moving_variance]
            inputs = tf.cast(inputs, self.compute_dtype)
            outputs = normalization.batch_normalize(self, inputs, self.axis[0], weights, mode)
            if outputs is not None:
                return tf.cast(outputs, self.compute_dtype)
        return original(self, inputs, training, *args, **kwargs)


def _swap_layer_normalization(layer_class: Any) -> None:
    @seams.wraps(layer_class, "call")
    def call(original: Any, self: Any, inputs: Any) -> Any:
        if in_keras_step() and is_plain_input(inputs) and inputs.dtype == tf.float32 and may_fuse_layer(True):
            outputs = normalization.layer_normalize(self, inputs, [self.gamma, self.beta])
            if outputs is not None:
                return outputs
        return original(self, inputs)


def _swap_recurrent(kind: str, layer_class: Any, gate_count: int) -> None:
    @seams.wraps(layer_class, "call")
    def call(
        original: Any,
        self: Any,
        inputs: Any,
        mask: Any = None,
        training: Any = None,
        initial_state: Any = None,
    ) -> Any:
        is_ordinary = self._could_use_gpu_kernel and not self.time_major
        if (
            initial_state is not None
            or not is_ordinary
            or not recurrent.fits(kind, self, inputs, mask, training)
        ):
            return original(self, inputs, mask, training, initial_state)
        self.reset_dropout_mask()
        kept = self.get_dropout_mask_for_cell(inputs, training, count=gate_count)
        return recurrent.run(kind, self, inputs if kept is None else inputs * kept[0], mask)
