"""Whole models, through Keras as a user's script drives it."""

from __future__ import annotations

import zlib
from typing import Sequence

import numpy as np
import tensorflow as tf

from .compare import expect
from .outcome import Fault
from .values import Array, signed


def train(model: tf.keras.Model, inputs: Array, callbacks: Sequence[object] = ()) -> float:
    """Fit for two steps. The loss and the weights must stay finite, and every kernel must move."""
    model.compile(optimizer="adam", loss="sparse_categorical_crossentropy")
    # Variables made during `fit` would have it traced twice.
    if _is_legacy(model.optimizer):
        model.optimizer._create_all_weights(model.trainable_variables)
    else:
        model.optimizer.build(model.trainable_variables)
    before = [zlib.crc32(_values(weight)) for weight in model.trainable_weights]

    labels = np.arange(len(inputs)) % model.output_shape[-1]
    history = model.fit(inputs, labels, batch_size=len(inputs) // 2, verbose=0, callbacks=list(callbacks))

    loss = float(history.history["loss"][-1])
    if not np.isfinite(loss):
        raise Fault(f"the loss is {loss}")
    for weight, checksum in zip(model.trainable_weights, before):
        new = _values(weight)
        name = getattr(weight, "path", weight.name)  # Keras 3's name is only "kernel"
        if not np.isfinite(new).all():
            raise Fault(f"training made {name} infinite or NaN")
        if new.ndim > 1 and zlib.crc32(new) == checksum:
            raise Fault(f"training did not change {name}")
    return loss


def _values(weight: tf.Variable) -> Array:
    """Without the second copy that `numpy()` makes. ResNet50 has 100 MB of weights."""
    return np.asarray(memoryview(tf.convert_to_tensor(weight)))


def _is_legacy(optimizer: tf.keras.optimizers.Optimizer) -> bool:
    """Keras 2.9 and 2.10 use the legacy optimizers, and so do 2.12 to 2.15 on Apple silicon."""
    return not hasattr(optimizer, "build")


def _state(optimizer: tf.keras.optimizers.Optimizer) -> list[Array]:
    variables = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    return [variable.numpy() for variable in variables]


def small_model(dtype: str = "float32") -> tf.keras.Model:
    hidden = tf.keras.layers.Dense(16, activation="relu", dtype=dtype)
    return tf.keras.Sequential([tf.keras.Input((8,)), hidden, tf.keras.layers.Dense(4, "softmax")])


def check_resnet50() -> str:
    model = tf.keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=100)
    loss = train(model, signed(16, 32, 32, 3))
    return f"trained through model.fit to a loss of {loss:.2f}"


def check_save_load() -> str:
    model = small_model()
    inputs = signed(16, 8)
    train(model, inputs)

    # Keras 2 restores a legacy optimizer only from HDF5.
    is_legacy = _is_legacy(model.optimizer)
    model.save("model.keras")
    loaded = tf.keras.models.load_model("model.keras", compile=not is_legacy)
    expect("the loaded model", loaded.predict(inputs, verbose=0), model.predict(inputs, verbose=0))
    if is_legacy:
        model.save("model.h5")
        loaded = tf.keras.models.load_model("model.h5")

    saved_state, loaded_state = _state(model.optimizer), _state(loaded.optimizer)
    if len(loaded_state) != len(saved_state):
        raise Fault(f"the loaded optimizer has {len(loaded_state)} of its {len(saved_state)} variables")
    for restored, saved in zip(loaded_state, saved_state):
        expect("the loaded optimizer's state", restored, saved)
    return "a trained model keeps its predictions and its optimizer's state through a save and a load"
