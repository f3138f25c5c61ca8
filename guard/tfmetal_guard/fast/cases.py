"""What each fused kernel is proved on.

The settings are far from the defaults, so that a kernel which ignores one, or reads it otherwise, shows.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Dict, List, NamedTuple, Sequence, Tuple

import numpy as np
import tensorflow as tf

from .kernels import is_on
from .packing import MAX_ELEMENTS, MAX_TENSORS
from .substitutes import UPSAMPLING_FACTORS

Array = Any
# A step to call with each list of inputs, and the variables that it changes.
Subject = Tuple[Callable[..., List[tf.Tensor]], Sequence[Any]]
# A layer's settings, the shape of its input, and the sizes of its two batches.
Example = Tuple[Dict[str, Any], Sequence[int], Sequence[int]]


class Case(NamedTuple):
    build: Callable[[], Subject]
    steps: Sequence[Sequence[Array]]


def _values(shape: Sequence[int], seed: int, spread: float = 2, centre: float = 0) -> Array:
    return np.asarray(centre + spread * np.random.default_rng(seed).uniform(-1, 1, shape), "float32")


def _sixteenths(shape: Sequence[int], seed: int) -> Array:
    """Values that are exact even where a GPU multiplies in 16 bits."""
    return np.round(_values(shape, seed) * 16) / 16


def _optimizer_case(name: str, settings: dict[str, Any], then: dict[str, Any] | None = None) -> Case:
    """Two steps. The second has another rate and smaller gradients, which tells AMSGrad from Adam.

    With `then`, each step updates again with those settings, in case the plugin keeps the first.
    """
    shapes = [(2, 1, 2, 3, 2), ()]

    def build() -> Subject:
        variables = [tf.Variable(_values(shape, 0, spread=0.5)) for shape in shapes]
        optimizer = getattr(tf.keras.optimizers, name)(0.5, **settings)
        optimizer.jit_compile = False  # Keras 2.11 would ask for XLA
        optimizer.build(variables)

        def step(rate: tf.Tensor, *gradients: tf.Tensor) -> list[tf.Tensor]:
            optimizer.learning_rate = rate
            for each in [settings, then] if then else [settings]:
                vars(optimizer).update(each)
                optimizer.apply_gradients(zip(gradients, variables))
            return []

        state = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
        return step, [*variables, *state]

    steps = []
    for number in (1, 2):
        gradients = [_values(shape, number, spread=4 / number**3) for shape in shapes]
        steps.append([np.float32(0.25 * number), *gradients])
    return Case(build, steps)


def _layers_case(name: str, training: bool, *examples: Example) -> Case:
    """The outputs, every gradient and the moving statistics."""
    options = {"training": training} if name == "BatchNormalization" else {}

    def build() -> Subject:
        layers = []
        for settings, shape, _ in examples:
            layer = getattr(tf.keras.layers, name)(**settings)
            layer.build((None, *shape))
            layer.set_weights([_values(each.shape, seed, 1, 1.5) for seed, each in enumerate(layer.weights)])
            layers.append(layer)

        def step(*tensors: tf.Tensor) -> list[tf.Tensor]:
            inputs, output_gradients = list(tensors[::2]), list(tensors[1::2])
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                outputs = [layer.call(each, **options) for layer, each in zip(layers, inputs)]
            weights = [weight for layer in layers for weight in layer.trainable_weights]
            return [*outputs, *tape.gradient(outputs, [*inputs, *weights], output_gradients)]

        return step, [each for layer in layers for each in layer.non_trainable_weights if training]

    steps: list[list[Array]] = [[], []]
    for _, shape, batches in examples:
        for inputs, batch in zip(steps, batches):
            inputs += [_values((batch, *shape), 1, centre=3), _values((batch, *shape), 2)]
    return Case(build, steps)


def _attention(query: tf.Tensor, key: tf.Tensor) -> list[tf.Tensor]:
    """Its two products, and their gradients."""
    with tf.GradientTape() as tape:
        tape.watch([query, key])
        scores = tf.einsum("btnh,bsnh->bnts", query, key)
        attended = tf.einsum("bnts,bsnh->btnh", scores, key)
    return [scores, attended, *tape.gradient(attended, [query, key], query)]


def _function_case(function: Callable[..., list[tf.Tensor]], *inputs: Array) -> Case:
    def build() -> Subject:
        # A step's arguments are the host's. After a product with a variable they are the GPU's.
        one = tf.Variable(1.0)
        return (lambda *tensors: function(*[tensor * one for tensor in tensors])), []

    return Case(build, [[np.asarray(each, "float32") for each in inputs]])


def _with_gradient(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> list[tf.Tensor]:
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return [y, tape.gradient(y, x, y)]


def _elementwise(x: tf.Tensor) -> list[tf.Tensor]:
    is_nan = tf.cast(tf.math.is_nan(x), tf.float32)
    return [*_with_gradient(tf.nn.elu, x), *_with_gradient(tf.nn.selu, x), is_nan]


def _argmax(x: tf.Tensor) -> list[tf.Tensor]:
    keras_3_argmax = [tf.keras.ops.argmax(x, 1)] if hasattr(tf.keras, "ops") else []
    return [tf.argmax(x, 1), *keras_3_argmax]


def _upsampling(images: tf.Tensor) -> list[tf.Tensor]:
    results = []
    for method in ("bilinear", "nearest"):
        for factor in UPSAMPLING_FACTORS:
            size = [factor * length for length in images.shape[1:3]]
            results += _with_gradient(functools.partial(tf.image.resize, size=size, method=method), images)
    return results


def _dilation(images: tf.Tensor) -> list[tf.Tensor]:
    """The gradient is the opposite op. The two convolutions differ in nothing but their rates."""
    filters = _sixteenths((2, 2, 2, 3), 1)
    convolved = [tf.nn.atrous_conv2d(images, filters, rate, "VALID") for rate in (2, 3)]
    moved = _with_gradient(lambda x: tf.space_to_batch_nd(x, [2, 3], [[0, 0], [0, 2]]), images)
    return [*convolved, *moved]


def _slices(x: tf.Tensor) -> list[tf.Tensor]:
    """The first two pad one shape at different ends, in case the plugin keeps a call's paddings."""
    functions = (lambda x: x[:, :1], lambda x: x[:, -1], lambda x: x[1:, ..., 1:-1], lambda x: x[:, 5:])
    return [_with_gradient(function, x)[1] for function in functions]


def _clipping_case() -> Case:
    """A full pack of small gradients, and two that are too large for one."""
    optimizers = getattr(tf.keras.optimizers, "experimental", tf.keras.optimizers)
    optimizer = optimizers.SGD(clipnorm=2.0)

    def clip(large: tf.Tensor, *small: tf.Tensor) -> list[tf.Tensor]:
        many = [*[small[0]] * (MAX_TENSORS - len(small)), *small]
        # Keras's own code is slow, so it clips each only once.
        clipped = optimizer._clip_gradients([large, -large, *(many if is_on("clipping") else small)])
        return [*clipped[:2], *clipped[-len(small) :], tf.linalg.global_norm([large, *small])]

    small = [_values([256], 3), _values((3, 50), 0), _values((), 1), np.zeros(2)]
    return _function_case(clip, _values([MAX_ELEMENTS + 1], 2), *small)


def _bias_case() -> Case:
    """The convolutions have the same shapes, in case the plugin keeps one's settings."""

    def build() -> Subject:
        bias, filters = tf.Variable(_sixteenths([3], 1)), tf.constant(_sixteenths((2, 2, 3, 3), 2))

        def step(x: tf.Tensor) -> list[tf.Tensor]:
            def convolve(strides: int = 1, padding: str = "VALID", dilations: int = 1) -> tf.Tensor:
                return tf.nn.bias_add(tf.nn.conv2d(x, filters, strides, padding, dilations=dilations), bias)

            product = tf.nn.bias_add(tf.reshape(x, [-1, 3]) @ filters[0, 0], bias)
            others = [convolve(strides=2), convolve(padding="SAME"), convolve(dilations=2)]
            return [product, tf.nn.relu(convolve()), convolve(), *others]

        return step, []

    return Case(build, [[_sixteenths((2, 4, 4, 3), 0)]])


def _simplify_case() -> Case:
    """A small classifier's loss and metrics, for two sizes of batch."""

    def build() -> Subject:
        table, total = tf.Variable(_values((4, 2), 0)), tf.Variable(0.5)

        def step(x: tf.Tensor) -> list[tf.Tensor]:
            labels = tf.cast(x[:, 0] > 0, tf.int32)
            with tf.GradientTape() as tape:
                tape.watch(x)
                logits = tf.concat([x, tf.gather(table, labels)], 1)
                loss, _ = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(
                    features=logits, labels=tf.cast(labels, tf.int64)
                )
            total.assign(total + tf.cast(tf.size(x), tf.float32))
            is_right = tf.argmax(logits, 1, tf.int32) == labels
            return [loss, tf.cast(is_right, tf.float32), tape.gradient(logits, x, logits)]

        return step, [total]

    return Case(build, [[_values((batch, 3), batch)] for batch in (5, 2)])


def _seeds(numbers: tf.Tensor) -> list[tf.Tensor]:
    """The GPU's stream is not the CPU's. So each draw is set against the op that TensorFlow would use."""
    differences = []
    for number in tf.unstack(numbers):
        seed = tf.cast(tf.cast([7, number], tf.int64) % (tf.int32.max - 1), tf.int32)
        key, counter = map(tf.identity, tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed))
        usual = tf.raw_ops.StatelessRandomUniformV2(shape=[9], key=key, counter=counter, alg=1)
        differences.append(tf.random.stateless_uniform([9], seed) - usual)
    return differences


def _recurrent_case(name: str, mask: Array | None) -> Case:
    """The outputs and every gradient."""

    def build() -> Subject:
        layer = getattr(tf.keras.layers, name)(
            4, return_sequences=True, kernel_initializer="zeros", recurrent_initializer="zeros"
        )
        layer.build((3, 3, 2))
        layer.set_weights([_values(weight.shape, seed, 1) for seed, weight in enumerate(layer.weights)])

        def step(inputs: tf.Tensor, output_gradient: tf.Tensor) -> list[tf.Tensor]:
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                outputs = layer.call(inputs, mask=None if mask is None else tf.constant(mask), training=True)
            return [outputs, *tape.gradient(outputs, [inputs, *layer.trainable_weights], output_gradient)]

        return step, []

    return Case(build, [[_values((3, 3, 2), 3), _values((3, 3, 4), 4)]])


def _host_arithmetic(x: tf.Tensor) -> list[tf.Tensor]:
    return [tf.reduce_sum(tf.tensordot(x, x, [[2], [2]]), 0) + tf.sin(tf.cast(tf.size(x), tf.float32) / 2)]


def case_of(name: str, is_keras_3: bool) -> Case:
    extremes = [-np.inf, -20, -9, -4, -0.5, -0.0, 0, 0.5, 3, 20, np.inf, np.nan]
    ties = [[-0.0, 0, -1], [0, -0.0, 0], [-1, 2, 2], [-np.inf] * 3, [1, np.inf, 2], [1, np.nan, 2]]
    functions = {
        "elementwise": _function_case(_elementwise, extremes),
        "argmax": _function_case(_argmax, ties),
        # Small whole numbers, so that the first product is exact in 16 bits too.
        "einsum": _function_case(_attention, *(np.round(_values((2, n, 4, 5), n)) for n in (3, 6))),
        "upsampling": _function_case(_upsampling, _values((2, 3, 2, 3), 0)),
        "dilation": _function_case(_dilation, _sixteenths((2, 4, 4, 2), 0)),
        "slice-gradient": _function_case(_slices, _values((2, 3, 2, 4), 0)),
        "seeds": _function_case(_seeds, [3, 5]),
        "host-arithmetic": _function_case(_host_arithmetic, _sixteenths((2, 3, 4), 0)),
    }
    if name in functions:
        return functions[name]
    others = {"clipping": _clipping_case, "bias": _bias_case, "simplify": _simplify_case}
    if name in others:
        return others[name]()
    if name == "gru":
        return _recurrent_case("GRU", mask=None)
    if name == "recurrent-mask":  # with padding at the start, in the middle and at the end
        return _recurrent_case("LSTM", mask=np.eye(3) == 0)

    if name in ("adam", "amsgrad"):
        first = {"beta_1": 0.5, "beta_2": 0.75, "epsilon": 0.25, "amsgrad": name == "amsgrad"}
        return _optimizer_case("Adam", first, then={"beta_1": 0.75, "beta_2": 0.875, "epsilon": 1e-7})
    if name == "momentum":
        first = {"momentum": 0.5, "nesterov": False}
        return _optimizer_case("SGD", first, then={"momentum": 0.75, "nesterov": True})
    if name in ("rmsprop", "centered-rmsprop"):
        first = {"rho": 0.75, "momentum": 0.5, "epsilon": 0.25, "centered": name == "centered-rmsprop"}
        return _optimizer_case("RMSprop", first, then={"rho": 0.9, "momentum": 0.0, "epsilon": 1e-7})
    if name in ("sgd", "adagrad"):
        return _optimizer_case("SGD" if name == "sgd" else "Adagrad", {})
    if name == "layer-norm":  # one of the plugin's kernels goes wrong past 65,536 channels
        return _layers_case("LayerNormalization", True, ({"epsilon": 0.25}, (3, 4), [2, 22_000]))

    examples: list[Example] = [
        ({"momentum": 0.5, "epsilon": 0.25}, (2, 3, 4) if is_keras_3 else (2, 4), [3, 2]),
        ({"momentum": 0.5, "epsilon": 1e-6, "axis": 1}, (3, 2), [2, 2]),
    ]
    if name == "batch-norm":  # a batch of one has no variance
        examples.append(({"momentum": 0.5, "epsilon": 0.5}, (4,), [3, 1]))
    return _layers_case("BatchNormalization", name != "frozen-batch-norm", *examples)
