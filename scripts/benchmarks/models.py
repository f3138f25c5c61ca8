"""Ordinary models, each compiled as people train it. This runs in a twin, on Keras 2 or Keras 3.

They are small, because the number of kernels and of copies does not depend on a layer's width.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

keras = tf.keras
layers = keras.layers
optimizers = keras.optimizers

BATCH, TIME_STEPS, CLASSES, WORDS = 16, 50, 10, 8000
# The last batch is smaller, as it is for most data. Keras then traces for any batch size.
EXAMPLES = 4 * BATCH + 1
SPARSE_LOSS = "sparse_categorical_crossentropy"


class Task(NamedTuple):
    model: Any
    inputs: Any
    targets: Any


def floats(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal((EXAMPLES, *shape), "float32")


def integers(limit: int, *shape: int) -> Any:
    return np.random.default_rng(1).integers(0, limit, (EXAMPLES, *shape), "int32")


def sentences() -> Any:
    tokens = 1 + integers(WORDS - 1, TIME_STEPS)
    tokens[::2, TIME_STEPS // 2 :] = 0  # padding
    return tokens


def token_input() -> Any:
    return keras.Input((TIME_STEPS,), dtype="int32")


def text_lstm() -> Task:
    model = keras.Sequential(
        [
            token_input(),
            layers.Embedding(WORDS, 32, mask_zero=True),
            layers.Bidirectional(layers.LSTM(32)),
            layers.Dropout(0.5),
            layers.Dense(1, "sigmoid"),
        ]
    )
    model.compile(optimizers.Adam(), "binary_crossentropy", metrics=["accuracy"])
    return Task(model, sentences(), integers(2, 1))


def forecast_gru() -> Task:
    model = keras.Sequential(
        [
            keras.Input((TIME_STEPS, 8)),
            layers.GRU(64, return_sequences=True),
            layers.Dropout(0.2),
            layers.GRU(64),
            layers.Dense(1),
        ]
    )
    model.compile(optimizers.Adam(clipnorm=1.0), "mse", metrics=["mae"])
    return Task(model, floats(TIME_STEPS, 8), floats(1))


def language_model() -> Task:
    tokens = token_input()
    x = layers.Embedding(WORDS, 32)(tokens)
    for _ in range(2):
        attended = layers.MultiHeadAttention(2, 16, dropout=0.1)(x, x, use_causal_mask=True)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
        widened = layers.Dense(64, "gelu")(x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(layers.Dense(32)(widened)))
    model = keras.Model(tokens, layers.Dense(WORDS)(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizers.AdamW(global_clipnorm=1.0), loss, metrics=["accuracy"])
    return Task(model, sentences(), integers(WORDS, TIME_STEPS))


class SlicedAttention(tf.keras.layers.Layer):  # type: ignore[misc]
    """Attention as people write it themselves, with one projection that is sliced into Q, K and V."""

    def __init__(self) -> None:
        super().__init__()
        self.project = layers.Dense(96)

    def call(self, x: Any) -> Any:
        projected = self.project(x)
        query, key, value = projected[..., :32], projected[..., 32:64], projected[..., 64:]
        return tf.nn.softmax(tf.matmul(query, key, transpose_b=True) / 32**0.5) @ value


def series_transformer() -> Task:
    series = keras.Input((TIME_STEPS, 8))
    x = layers.Dense(32)(series)
    for _ in range(2):
        x += layers.Dropout(0.1)(SlicedAttention()(layers.LayerNormalization()(x)))
        x += layers.Dense(32)(layers.Dense(64, "swish")(layers.LayerNormalization()(x)))
    model = keras.Model(series, layers.Dense(CLASSES, "softmax")(x[:, -1]))
    model.compile(optimizers.Adam(clipnorm=1.0), SPARSE_LOSS, metrics=["accuracy"])
    return Task(model, floats(TIME_STEPS, 8), integers(CLASSES))


def unet() -> Task:
    def block(x: Any) -> Any:
        return layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(16, 3, padding="same")(x)))

    images = keras.Input((32, 32, 3))
    full = block(images)
    half = block(layers.MaxPool2D()(full))
    x = layers.Dropout(0.3)(block(layers.MaxPool2D()(half)))
    x = block(layers.concatenate([layers.UpSampling2D()(x), half]))
    x = block(layers.concatenate([layers.UpSampling2D(interpolation="bilinear")(x), full]))
    model = keras.Model(images, layers.Conv2D(CLASSES, 1, activation="softmax")(layers.Cropping2D(2)(x)))
    model.compile(optimizers.Adam(), SPARSE_LOSS, metrics=["accuracy"])
    return Task(model, floats(32, 32, 3), integers(CLASSES, 28, 28))


def tabular() -> Task:
    model = keras.Sequential([keras.Input((30,))])
    for _ in range(3):
        model.add(layers.Dense(256, "elu"))
        model.add(layers.BatchNormalization())
        model.add(layers.Dropout(0.2))
    model.add(layers.Dense(1, "sigmoid"))
    model.compile(optimizers.Adam(), "binary_crossentropy", metrics=["accuracy"])
    return Task(model, floats(30), integers(2, 1))


def augmented_cnn() -> Task:
    augmentation = [layers.RandomFlip("horizontal"), layers.RandomRotation(0.1), layers.RandomZoom(0.1)]
    model = keras.Sequential([keras.Input((32, 32, 3)), *augmentation, layers.Rescaling(1 / 255)])
    for filters in (16, 32, 64):
        model.add(layers.Conv2D(filters, 3, padding="same", activation="relu"))
        model.add(layers.MaxPool2D())
    model.add(layers.Dropout(0.2))
    model.add(layers.Flatten())
    model.add(layers.Dense(CLASSES, "softmax"))
    model.compile(optimizers.Adam(), SPARSE_LOSS, metrics=["accuracy"])
    return Task(model, floats(32, 32, 3), integers(CLASSES))


def text_cnn() -> Task:
    tokens = token_input()
    x = layers.SpatialDropout1D(0.2)(layers.Embedding(WORDS, 32)(tokens))
    pooled = [layers.GlobalMaxPool1D()(layers.Conv1D(32, size, activation="relu")(x)) for size in (3, 4, 5)]
    x = layers.Dropout(0.5)(layers.concatenate(pooled))
    model = keras.Model(tokens, layers.Dense(CLASSES, "softmax")(x))
    model.compile(optimizers.RMSprop(), SPARSE_LOSS, metrics=["accuracy"])
    return Task(model, sentences(), integers(CLASSES))


def causal_convolutions() -> Task:
    series = keras.Input((TIME_STEPS, 8))
    x = layers.Conv1D(32, 1)(series)
    for rate in (1, 2, 4):
        convolved = layers.Conv1D(32, 3, padding="causal", dilation_rate=rate, activation="selu")(x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(convolved))
    model = keras.Model(series, layers.Dense(1, "softplus")(x[:, -1]))
    model.compile(optimizers.Adam(global_clipnorm=1.0), "huber", metrics=["mae"])
    return Task(model, floats(TIME_STEPS, 8), abs(floats(1)))


def vision_transformer() -> Task:
    images = keras.Input((32, 32, 3))
    x = layers.RandomContrast(0.2)(layers.RandomTranslation(0.1, 0.1)(images))
    x = layers.Reshape((64, 32))(layers.Conv2D(32, 4, strides=4)(x))
    for _ in range(2):
        normalized = layers.LayerNormalization(epsilon=1e-6)(x)
        x += layers.MultiHeadAttention(2, 16, dropout=0.1)(normalized, normalized)
        widened = layers.Dense(64, "gelu")(layers.LayerNormalization(epsilon=1e-6)(x))
        x += layers.Dropout(0.1)(layers.Dense(32)(widened))
    model = keras.Model(images, layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x)))
    loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)
    model.compile(optimizers.AdamW(), loss, metrics=["accuracy"])
    return Task(model, floats(32, 32, 3), np.eye(CLASSES, dtype="float32")[integers(CLASSES)])


def resnet50() -> Task:
    model = keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=CLASSES)
    model.compile(optimizers.Adam(), SPARSE_LOSS)
    return Task(model, floats(32, 32, 3), integers(CLASSES))


# ---- Written once the speed-ups were finished. Tune nothing to them. ----


def recommender() -> Task:
    pairs = keras.Input((2,), dtype="int32")
    users, items = (layers.Embedding(1000, 16)(pairs[:, column]) for column in range(2))
    x = layers.Dropout(0.2)(layers.Dense(64, "relu")(layers.concatenate([users, items])))
    x = layers.concatenate([layers.Dense(32, "relu")(x), users * items])
    model = keras.Model(pairs, layers.Dense(1, "sigmoid")(x))
    model.compile(optimizers.Adam(), "binary_crossentropy", metrics=["accuracy"])
    return Task(model, integers(1000, 2), integers(2, 1))


def autoencoder() -> Task:
    model = keras.Sequential([keras.Input((28, 28, 1)), layers.GaussianNoise(0.2)])
    for filters in (16, 32):
        model.add(layers.Conv2D(filters, 3, strides=2, padding="same", activation="relu"))
    for filters in (32, 16):
        model.add(layers.Conv2DTranspose(filters, 3, strides=2, padding="same", activation="relu"))
    model.add(layers.Conv2D(1, 3, padding="same"))
    model.compile(optimizers.Adam(), "mse", metrics=["mae"])
    return Task(model, floats(28, 28, 1), floats(28, 28, 1))


def keyword_spotter() -> Task:
    model = keras.Sequential([keras.Input((TIME_STEPS, 10, 1)), layers.Conv2D(32, 3, strides=2)])
    for _ in range(3):
        model.add(layers.SeparableConv2D(32, 3, padding="same", use_bias=False))
        model.add(layers.BatchNormalization())
        model.add(layers.ReLU())
    model.add(layers.GlobalAveragePooling2D())
    model.add(layers.Dropout(0.2))
    model.add(layers.Dense(CLASSES, "softmax"))
    model.compile(optimizers.SGD(momentum=0.9), SPARSE_LOSS, metrics=["accuracy"])
    return Task(model, floats(TIME_STEPS, 10, 1), integers(CLASSES))
