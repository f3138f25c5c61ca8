"""What keeps a step on the GPU, against TensorFlow's own ops. properties.py runs these."""

# ruff: noqa: B905  (zip has no `strict` before Python 3.10)

import itertools
import random
import tempfile

import numpy as np
import tensorflow as tf
from harness import OPTIMIZERS, arrays, described, in_mode, keras, layers, state_of, values
from standin_metal import traffic

from tfmetal_guard import fast

EXTREMES = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1e-20, -1e-20, 3e38, -3e38, 88, 89, -80], "float32")


def run_both(function, *inputs, mode="step"):
    """The results and the copies of a call, with the guard's speed-ups and then without."""
    inputs = [tf.identity(each) for each in inputs]  # on the GPU

    def run():
        specs = [tf.TensorSpec((None, *each.shape[1:]), each.dtype) for each in inputs]
        # The product makes it a value that the GPU has computed. A step takes its arguments for the host's.
        one = tf.Variable(1.0)
        call = in_mode(lambda *tensors: function(*[each * one for each in tensors]), mode, specs)
        call(*inputs)
        with traffic.counting() as counted:
            results = call(*inputs)
        return arrays(tf.nest.flatten(results)), counted

    ours, our_traffic = run()
    with fast.suspended():
        theirs, their_traffic = run()
    return ours, theirs, our_traffic, their_traffic


def assert_alike(ours, theirs, rtol=2e-5, atol=0):
    """Infinities, NaN and the signs of zeros must be the same."""
    assert len(ours) == len(theirs) > 0
    for actual, expected in zip(ours, theirs):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)
        zeros = (expected == 0) & (actual == 0)
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


def with_derivatives(function):
    """The value, its gradient, and the gradient of that."""

    def compute(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = function(x)
                square = y * y
            first = inner.gradient(square, x)
        return y, first, outer.gradient(first, x)

    return compute


def activations_agree_at_the_extremes_and_are_not_copied():
    x = np.concatenate([EXTREMES, np.linspace(-30, 30, 2001, dtype="float32")])
    for activation in (tf.nn.elu, tf.nn.selu):
        with described(activation):
            ours, theirs, counted, stock = run_both(with_derivatives(activation), x)
            assert_alike(ours[:1], theirs[:1], rtol=2e-7, atol=2e-7)
            assert_alike(ours[1:], theirs[1:], atol=1e-6)
            assert counted.bytes < x.nbytes < stock.bytes


def argmax_agrees_on_zeros_and_ties_and_is_not_copied():
    rows = np.array(
        list(itertools.product([0.0, -0.0, -1, 1e-40, np.inf, -np.inf, np.nan], repeat=3)), "float32"
    )
    functions = [tf.argmax, *([keras.ops.argmax, keras.ops.argmin] if hasattr(keras, "ops") else [])]
    for function in functions:
        with described(function):
            ours, theirs, counted, stock = run_both(lambda x: function(x, axis=-1), rows)  # noqa: B023
            assert_alike(ours, theirs)
            assert counted.bytes < rows.nbytes
            assert stock.bytes >= rows.nbytes or function.__name__ == "argmin"  # Keras 3.10's takes no bit


def upsampling_agrees_and_is_not_copied():
    for method, factor, size in itertools.product(("bilinear", "nearest"), (2, 3, 4), ((1, 1), (3, 5))):
        images = values((2, *size, 2), 0)
        weights = values((2, size[0] * factor, size[1] * factor, 2), 1)
        weights[0, -1, 0, 0], weights[1, 1, 1, 1] = np.inf, np.nan

        def resize(x, weights, method=method):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = tf.image.resize(x, weights.shape[1:3], method)
            return y, tape.gradient(y, x, weights)

        with described(method, factor, size):
            ours, theirs, counted, stock = run_both(resize, images, weights)
            assert_alike(ours, theirs, atol=1e-5)
            assert stock.bytes > weights.nbytes
            assert (counted.bytes < weights.nbytes) == (factor != 3)


def dilated_convolutions_agree_and_are_not_copied():
    def convolve(x, rates, padding):
        filters = tf.constant(values((*[2] * len(rates), 3, 3), 1))
        undilated = lambda x, num_spatial_dims, padding: tf.nn.convolution(x, filters, 1, padding)  # noqa: E731
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.nn.with_space_to_batch(x, rates, padding, undilated, filters.shape[:-2])
        return y, tape.gradient(y, x, y)

    for rates, padding in (([2], "VALID"), ([4], "SAME"), ([2, 3], "SAME"), ([1, 2], "VALID")):
        x = values((3, *(8, 7)[: len(rates)], 3), 0)
        with described(rates, padding):
            ours, theirs, counted, stock = run_both(lambda x: convolve(x, rates, padding), x)  # noqa: B023
            assert_alike(ours, theirs, atol=1e-5)
            assert counted.bytes < x.nbytes < stock.bytes


def draw_slice(chance, shape):
    def entry(size):
        bound = lambda: chance.choice([None, chance.randint(-size - 2, size + 2)])  # noqa: E731
        step = chance.choice([None] * 8 + [2, -1])
        return chance.choice([slice(bound(), bound(), step)] * 2 + [chance.randrange(-size, size)])

    entries = [entry(size) for size in shape]
    start = chance.randint(0, len(shape))
    end = chance.randint(start, len(shape))
    whole = [*entries[:start], ..., *entries[end:]]
    return tuple(chance.choice([entries, entries[: start + 1], whole, whole, [None, *entries]]))


def the_gradient_of_any_slice_agrees():
    chance = random.Random(4)
    for number in range(60):
        x = values([chance.randint(1, 4) for _ in range(1 + number % 5)], number)
        x.flat[0] = chance.choice(EXTREMES)
        index = draw_slice(chance, x.shape)
        mode = "function" if number % 6 == 0 else "eager"
        with described(x.shape, index, mode):
            ours, theirs, *_ = run_both(with_derivatives(lambda x: x[index]), x, mode=mode)  # noqa: B023
            assert_alike(ours, theirs, rtol=0)


def the_gradient_of_a_slice_is_not_copied_even_in_a_loop():
    def in_a_loop(x):
        body = lambda t, total: (t + 1, total * x[:, t, 1:] + x[:, -1 - t, :-1])  # noqa: E731
        return tf.while_loop(lambda t, _: t < 4, body, (0, x[:, 0, 1:]))[1]

    x = values((3, 4, 500), 0)
    for function, mode in ((in_a_loop, "function"), (lambda x: x[..., 2:-1], "eager")):

        def gradient(x, function=function):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = function(x)
            return tape.gradient(y, x)

        ours, theirs, counted, stock = run_both(gradient, x, mode=mode)
        assert_alike(ours, theirs, atol=1e-6)
        assert counted.bytes < x.nbytes / 10 < stock.bytes, (mode, counted, stock)


def clipping_agrees_at_the_extremes_and_makes_no_copy_for_each_gradient():
    ordinary = [values((3, 2), seed) * scale for seed, scale in enumerate([0, 0.01, 1, 100] * 3)]
    spoilt = [np.array([value, -1, -0.0], "float32") for value in (np.inf, np.nan, 1e30)]
    for setting, extra in itertools.product(
        ("clipnorm", "global_clipnorm"), (ordinary[:1], spoilt, spoilt[2:])
    ):
        optimizer = OPTIMIZERS.SGD(**{setting: 0.5})
        with described(setting, extra):
            clip = lambda *gradients: optimizer._clip_gradients(list(gradients))  # noqa: B023, E731
            ours, theirs, counted, _ = run_both(clip, *ordinary, *extra)
            assert_alike(ours, theirs)
            assert counted.copies < 3


def augmented_model():
    keras.utils.set_random_seed(0)
    body = [
        layers.RandomFlip(seed=1),
        layers.RandomRotation(0.2, seed=2),
        layers.Conv2D(4, 3, activation="elu"),
    ]
    body += [layers.Dropout(0.5, seed=3), layers.Flatten(), layers.Dense(3)]
    model = keras.Sequential([keras.Input((8, 8, 3)), *body])
    rate = keras.optimizers.schedules.CosineDecay(0.01, 10)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(OPTIMIZERS.Adam(rate, epsilon=0.01, global_clipnorm=0.5), loss, metrics=["accuracy"])
    return model


def fit_draws_the_same_random_numbers_with_a_third_of_the_copies():
    x, y = values((10, 8, 8, 3), 0), np.arange(10) % 3

    def train():
        model = augmented_model()
        history = model.fit(x, y, batch_size=4, shuffle=False, verbose=0).history
        with traffic.counting() as counted:
            model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
        return [*model.get_weights(), np.array([*history["loss"], *history["accuracy"]])], counted

    ours, counted = train()
    with fast.suspended():
        theirs, stock = train()
    assert_alike(ours, theirs, atol=1e-5)
    augments_in_a_loop = tf.__version__.startswith(("2.11.", "2.12."))  # whose body is left as it is
    assert counted.copies * (1 if augments_in_a_loop else 3) < stock.copies, (counted, stock)


def a_training_loop_of_the_programs_own_stays_on_the_gpu_and_exports():
    module = tf.Module()
    module.weights = [tf.Variable(values((6, 6), seed)) for seed in range(2)]
    optimizer = OPTIMIZERS.SGD(0.1, momentum=0.5)
    optimizer.build(module.weights)
    module.state = [
        getattr(each, "_value", each) for each in (*state_of(optimizer), optimizer._learning_rate)
    ]

    @tf.function(input_signature=[tf.TensorSpec((None, 50, 6))])
    def train(x):
        with tf.GradientTape() as tape:
            hidden = tf.nn.elu(tf.einsum("btc,cd->btd", x, module.weights[0]))
            loss = tf.reduce_mean(tf.tensordot(hidden, module.weights[1], 1) ** 2)
        gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, module.weights), 1.0)
        optimizer.apply_gradients(zip(gradients, module.weights))
        return loss

    x = tf.identity(values((4, 50, 6), 0))
    train(x)
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder, signatures=train.get_concrete_function())
        loaded = tf.saved_model.load(folder).signatures["serving_default"]
        with open(f"{folder}/saved_model.pb", "rb") as file:
            assert b"/replica:0/device:CPU:0" not in file.read()
    for _ in range(2):
        with traffic.counting() as counted:
            loss = train(x)
        assert counted.bytes < 100
        np.testing.assert_allclose(loaded(x)["output_0"], loss, rtol=1e-5)


def a_device_that_the_program_chose_is_kept():
    def step(x):
        with tf.device("CPU"):
            y = tf.nn.elu(x)
        with tf.device("GPU"):
            return tf.sin(y * 2)

    graph = in_mode(step, "step").get_concrete_function(tf.TensorSpec([3])).graph
    devices = {op.type: op.device for op in graph.get_operations()}
    assert "Exp" not in devices
    assert "GPU" in devices["Mul"]


PROPERTIES = (
    activations_agree_at_the_extremes_and_are_not_copied,
    argmax_agrees_on_zeros_and_ties_and_is_not_copied,
    upsampling_agrees_and_is_not_copied,
    dilated_convolutions_agree_and_are_not_copied,
    the_gradient_of_any_slice_agrees,
    the_gradient_of_a_slice_is_not_copied_even_in_a_loop,
    clipping_agrees_at_the_extremes_and_makes_no_copy_for_each_gradient,
    fit_draws_the_same_random_numbers_with_a_third_of_the_copies,
    a_training_loop_of_the_programs_own_stays_on_the_gpu_and_exports,
    a_device_that_the_program_chose_is_kept,
)
