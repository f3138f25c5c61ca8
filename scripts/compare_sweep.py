"""Audit `compare` on real architectures: no false alarm under rounding, and every injected fault placed.

It runs in a twin that has the stand-in and the guard:

    PYTHONPATH=tests python -m standin build/sweep --guard
    TFMETAL_GUARD=0 build/sweep/bin/python scripts/compare_sweep.py [MODEL ...]

The guard only supplies `compare`. Left on, it would cure the faults that are injected.
"""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

keras = tf.keras
layers = keras.layers

BATCH = 8
CLASSES = 10
ROUNDED_OPS = (
    *("MatMul", "BatchMatMulV2", "BiasAdd", "BiasAddGrad", "AddV2", "Mul", "Mean", "Sum", "Rsqrt", "Sigmoid"),
    *("Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter", "DepthwiseConv2dNative", "Softmax", "Tanh"),
    *("FusedBatchNormV3", "FusedBatchNormGradV3", "CudnnRNNV3", "CudnnRNNBackpropV3"),
)
ROUNDING = ",".join(f"round:{op}" for op in ROUNDED_OPS)

# For each model: a fault, which comes on top of the rounding, and the layer and pass that must be named.
# A forward fault starts at the first layer with that op, and a backward one at the last.
FAULTS = {
    "ResNet50": [("skew:Conv2DBackpropFilter", "conv5_block3_3_conv", "backward")],
    "ResNet50V2": [("skew:MaxPool", "pool1_pool", "forward")],
    "MobileNet": [("skew:DepthwiseConv2dNativeBackpropInput", "conv_dw_13", "backward")],
    "MobileNetV2": [("skew:DepthwiseConv2dNative", "expanded_conv_depthwise", "forward")],
    "MobileNetV3Small": [("nan:Conv2D", "conv", "forward")],
    "EfficientNetB0": [("skew:Sigmoid", "stem_activation", "forward")],
    "EfficientNetV2B0": [("zero:Conv2DBackpropInput", "top_conv", "backward")],
    "DenseNet121": [("skew:AvgPool", "pool2_pool", "forward")],
    "Xception": [("skew:ReluGrad", "block14_sepconv2_act", "backward")],
    "VGG16": [("fused-relu", "fc1", "forward")],
    "transformer": [
        ("skew:Softmax", "attention_0/softmax", "forward"),
        ("fused-relu", "pooled", "forward"),
        ("skew:BiasAddGrad", "head", "backward"),
    ],
    "rnn": [
        ("skew:CudnnRNNV3", "lstm", "forward"),
        ("skew:CudnnRNNBackpropV3", "gru", "backward"),
    ],
}
SIZES = {"Xception": 71}  # the others take 32


def transformer() -> Any:
    tokens = keras.Input((16,), dtype="int32")
    x = layers.Embedding(100, 32)(tokens)
    for block in range(2):
        attention = layers.MultiHeadAttention(2, 16, dropout=0.1, name=f"attention_{block}")
        x = layers.LayerNormalization()(x + attention(x, x, use_causal_mask=True))
        hidden = layers.Dense(64, "relu", name=f"expand_{block}")(x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(layers.Dense(32)(hidden)))
    pooled = layers.Dense(32, "relu", name="pooled")(x[:, -1])
    return keras.Model(tokens, layers.Dense(CLASSES, "softmax", name="head")(pooled))


def rnn() -> Any:
    return keras.Sequential(
        [
            keras.Input((16,), dtype="int32"),
            layers.Embedding(100, 16),
            layers.LSTM(16, return_sequences=True, name="lstm"),
            layers.GRU(16, name="gru"),
            layers.Dense(16, "relu"),
            layers.Dense(CLASSES, "softmax"),
        ]
    )


OWN_MODELS: dict[str, Callable[[], Any]] = {"transformer": transformer, "rnn": rnn}


def build(name: str) -> tuple[Any, Any]:
    """A compiled model and a batch."""
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    if name in OWN_MODELS:
        model = OWN_MODELS[name]()
        inputs = random.integers(0, 100, (BATCH, 16), dtype="int32")
    else:
        size = SIZES.get(name, 32)
        model = getattr(keras.applications, name)(weights=None, input_shape=(size, size, 3), classes=CLASSES)
        inputs = random.uniform(0, 255, (BATCH, size, size, 3))
    # Adam's graph is the largest part of a big model's step, and says little about the architecture.
    optimizer = "adam" if name in OWN_MODELS else "sgd"
    model.compile(optimizer, "sparse_categorical_crossentropy", jit_compile=False)
    return model, (inputs, random.integers(0, CLASSES, BATCH))


def main() -> int:
    from tfmetal_guard.compare import compare

    failures = 0
    for name in sys.argv[1:] or FAULTS:
        model, batch = build(name)
        for fault, *expected in [("",), *FAULTS[name]]:
            os.environ["STANDIN_FAULTS"] = f"{ROUNDING},{fault}"
            start = time.process_time()
            result = compare(model, batch)
            difference = result.first_difference
            if fault:
                is_right = difference is not None and [difference.layer, difference.pass_] == expected
            else:
                is_right = result.agrees is not False
            failures += not is_right
            seconds = time.process_time() - start
            print("pass" if is_right else "FAIL", name, fault or "sound", f"{seconds:.0f} s:", result.agrees)
            print("    ", result.reason, flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
