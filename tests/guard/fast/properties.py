"""Runs in a guarded twin that has the stand-in: the fused kernels against Keras's own code.

Usage: python properties.py EXAMPLES [NAME ...]. Set TF_USE_LEGACY_KERAS=1 for tf-keras.
The last line printed is JSON: each property's error, or null.
"""

# ruff: noqa: B905  (zip has no `strict` before Python 3.10)

import functools
import json
import os
import random
import sys
import tempfile
import traceback
import warnings
from unittest import mock

import model_properties
import numpy as np
import step_properties
import tensorflow as tf
from harness import (
    KERAS_3,
    MODES,
    OPTIMIZERS,
    arrays,
    assert_same,
    described,
    in_mode,
    is_fused,
    keras,
    layers,
    state_of,
    values,
    watching,
)

from tfmetal_guard import fast as fused
from tfmetal_guard.cures import second_epsilon

EXAMPLES = 1


def descend(
    make_optimizer, mode, shapes=((3, 2), ()), dtype="float32", constraint=None, sparse=False, steps=4
):
    def program():
        owner = layers.Layer()
        weights = []
        for number, shape in enumerate(shapes):
            weights.append(
                owner.add_weight(name=f"w{number}", shape=shape, dtype=dtype, constraint=constraint)
            )
            weights[-1].assign(values(shape, number, dtype))
        optimizer = make_optimizer()
        optimizer.build(weights)

        def step(gradients):
            if sparse:  # a row that is used twice
                rows = tf.IndexedSlices(gradients[0], tf.constant([2, 0, 2]), tf.constant(shapes[0]))
                gradients = [rows, *gradients[1:]]
            optimizer.apply_gradients(zip(gradients, weights))

        run = in_mode(step, mode)
        for number in range(steps):
            run([tf.constant(values(shape, 10 + number, dtype)) / (1 + number) for shape in shapes])
        return arrays([*weights, *state_of(optimizer)])

    return assert_same(program)


def draw_optimizer_settings(chance, name):
    pick = chance.choice
    adam = {"beta_1": pick([0.0, 0.5, 0.9]), "beta_2": pick([0.8, 0.999]), "amsgrad": pick([False, True])}
    settings = {
        "Adam": {**adam, "epsilon": pick([1e-7, 0.1])},
        "AdamW": {**adam, "epsilon": pick([1e-7, 0.1])},
        "SGD": {"momentum": pick([0.0, 0.5, 0.9]), "nesterov": pick([False, True])},
        "RMSprop": {
            "rho": pick([0.5, 0.9]),
            "momentum": pick([0.0, 0.7]),
            "epsilon": pick([1e-7, 0.1]),
            "centered": pick([False, True]),
        },
        "Adagrad": {"initial_accumulator_value": pick([0.1, 2.0])},
    }[name]
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
    settings["learning_rate"] = pick([0.1, schedule])
    settings.update(pick([{}, {"weight_decay": 0.3}]))
    settings.update(pick([{}, {"clipnorm": 0.5}, {"clipvalue": 0.5}, {"global_clipnorm": 0.5}]))
    ema = {"use_ema": True, "ema_momentum": 0.5}
    settings.update(pick([{}, {}, ema, {**ema, "ema_overwrite_frequency": 2}]))
    if KERAS_3:
        settings.update(pick([{}, {}, {"loss_scale_factor": 8.0}, {"gradient_accumulation_steps": 2}]))
    if name == "Adam" and "adaptive_epsilon" in OPTIMIZERS.Adam().get_config():
        settings["adaptive_epsilon"] = pick([False, True])
    return settings


def optimizers_agree_whatever_their_settings():
    chance = random.Random(0)
    for number in range(5 * EXAMPLES):
        name = ("Adam", "AdamW", "SGD", "RMSprop", "Adagrad")[number % 5]
        settings = draw_optimizer_settings(chance, name)
        mode = chance.choice(MODES)
        options = {"constraint": chance.choice([None, keras.constraints.NonNeg()])}
        # Keras itself cannot accumulate or unscale a sparse gradient.
        may_be_sparse = settings.keys().isdisjoint({"gradient_accumulation_steps", "loss_scale_factor"})
        options["sparse"] = chance.random() < 0.25 and may_be_sparse
        with described(name, settings, mode, options):
            ops = descend(lambda: getattr(OPTIMIZERS, name)(**settings), mode, **options)  # noqa: B023
            in_plain_step = mode == "step" and "gradient_accumulation_steps" not in settings
            assert is_fused(ops) == (name != "RMSprop" or settings["momentum"] > 0 or in_plain_step)


def optimizers_that_no_kernel_fits_stay_stock():
    class Doubled(OPTIMIZERS.SGD):
        def update_step(self, gradient, *rest):
            super().update_step(2 * gradient, *rest)

    def with_variable_beta():
        optimizer = OPTIMIZERS.Adam(0.1)
        optimizer.beta_1 = tf.constant(0.5)
        return optimizer

    for make in (
        Doubled,
        with_variable_beta,
        lambda: OPTIMIZERS.Adam(0.1, beta_2=0.99999),
        lambda: OPTIMIZERS.Adagrad(0.1, epsilon=0.1),
        lambda: OPTIMIZERS.Adagrad(0.1, initial_accumulator_value=0.0),
        lambda: OPTIMIZERS.Nadam(0.1, weight_decay=0.1),
    ):
        assert not is_fused(descend(make, "eager", steps=2))
    with tf.device("CPU"):  # the plugin has no float64 kernels at all
        assert not is_fused(descend(lambda: OPTIMIZERS.AdamW(0.1), "eager", dtype="float64", steps=2))
    with tf.distribute.OneDeviceStrategy("GPU:0").scope():
        optimizer = OPTIMIZERS.Adam()
    assert (
        fused.optimizers.find_rule(optimizer, [(fused.context.Methods(object, []), fused.optimizers.Adam)])
        is None
    )


def a_subclass_that_keeps_the_update_is_fused():
    class Renamed(OPTIMIZERS.Adam):
        pass

    assert is_fused(descend(Renamed, "eager"))


def rmsprop_updates_an_embedding_without_a_trip_to_the_host():
    make = lambda: OPTIMIZERS.RMSprop(0.1, rho=0.5, epsilon=0.1)  # noqa: E731
    assert "Any" not in descend(make, "step", sparse=True)


def a_nan_does_not_outlive_a_restore():
    """RMSprop's scratch variable is in no checkpoint."""

    def program():
        weights = [tf.Variable([1.0, 2.0]), tf.Variable([3.0, 4.0])]
        optimizer = OPTIMIZERS.RMSprop(0.1)
        optimizer.build(weights)
        run = in_mode(lambda gradients: optimizer.apply_gradients(zip(gradients, weights)), "step")
        run([tf.constant([np.nan, 1.0]), tf.constant([1.0, 1.0])])
        for variable in (weights[0], *state_of(optimizer)[2 if KERAS_3 else 1 :]):
            variable.assign(tf.ones(variable.shape))
        run([tf.constant([1.0, 1.0]), tf.constant([1.0, 1.0])])
        assert np.isfinite(arrays(weights)).all()
        return arrays(weights)

    assert is_fused(assert_same(program))


def normalize(make_layer, shape, mode, batches=(3, 1), tolerance=5e-5, dtype="float32", **arguments):
    """The outputs, the gradients and the weights afterwards."""

    def program():
        layer = make_layer()
        layer.build((None, *shape))
        layer.built = True
        layer.set_weights([1.5 + values(weight.shape, seed) / 2 for seed, weight in enumerate(layer.weights)])

        def step(inputs):
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                outputs = layer(inputs, **arguments)
                loss = tf.sin(tf.cast(outputs, inputs.dtype) + inputs)
            assert outputs.shape[1:] == shape
            return [outputs, *tape.gradient(loss, [inputs, *layer.trainable_weights])]

        run = in_mode(step, mode, [tf.TensorSpec((None, *shape), dtype)])
        results = []
        for batch in batches:
            results += run(tf.constant(1 + values((batch, *shape), batch, dtype)))
        return arrays([*results, *layer.weights])

    return assert_same(program, tolerance)


def draw_layer_settings(chance):
    return {
        "epsilon": chance.choice([1e-3, 0.3]),
        "center": chance.random() < 0.7,
        "scale": chance.random() < 0.7,
        "trainable": chance.random() < 0.8,
        "dtype": chance.choice(["float32", "float32", "float32", "mixed_float16"]),
    }


def batch_normalization_agrees_whatever_its_settings():
    chance = random.Random(1)
    for number in range(4 * EXAMPLES):
        shape = [(4,), (2, 3), (2, 3, 4), (2, 2, 3, 2)][number % 4]
        rank = len(shape) + 1
        axis = chance.choice([-1, -1, 1, rank - 1, 2 if rank > 2 else 1])
        settings = {**draw_layer_settings(chance), "axis": axis, "momentum": chance.choice([0.0, 0.6, 0.99])}
        mode, training = chance.choice(MODES), chance.choice([True, True, False, None])
        tolerance = 2e-4 if settings["dtype"] == "float32" else 2e-2
        with described(shape, settings, mode, training):
            make = lambda: layers.BatchNormalization(**settings)  # noqa: B023, E731
            ops = normalize(make, shape, mode, tolerance=tolerance, training=training)
            if KERAS_3 or rank < 4:  # Keras 2 fuses the higher ranks itself
                may_fuse = mode == "step" or bool(training and (KERAS_3 or settings["trainable"]))
                assert is_fused(ops) == (may_fuse and rank < 5 and axis in (-1, 1, rank - 1))


def a_small_epsilon_is_kept():
    def program():
        return arrays(
            [layers.BatchNormalization(epsilon=1e-9)(tf.constant(values((4, 3), 0) / 1000), training=True)]
        )

    assert is_fused(assert_same(program))


def a_second_epsilon_for_a_shape_is_not_lost():
    """Apple's kernel keeps the first epsilon that it is given for a shape."""

    def program():
        results = []
        for layer_class in (layers.BatchNormalization, layers.LayerNormalization)[: 2 if KERAS_3 else 1]:
            for epsilon, mode in ((0.5, "step"), (2.0, "eager"), (4.0, "step")):
                layer, inputs = layer_class(epsilon=epsilon), tf.constant(values((5, 7), 0))
                layer.build(inputs.shape)
                call = in_mode(lambda x: layer(x, training=True), mode, [tf.TensorSpec((None, 7))])  # noqa: B023
                results.append(call(inputs))
        return arrays(results)

    with mock.patch.dict(os.environ, STANDIN_FAULTS="stale-epsilon"):
        assert is_fused(assert_same(program))


def batch_normalization_that_no_kernel_fits_stays_stock():
    class Shifted(layers.BatchNormalization):
        def _moments(self, *arguments, **options):
            mean, variance = super()._moments(*arguments, **options)
            return mean + 1, variance

    assert not is_fused(normalize(Shifted, (3,), "eager", training=True))
    with tf.device("CPU"):
        make = lambda: layers.BatchNormalization(dtype="float64")  # noqa: E731
        assert not is_fused(normalize(make, (3,), "eager", dtype="float64", training=True))
    if "synchronized" in layers.BatchNormalization.__init__.__code__.co_varnames:  # Keras 2.11 has neither
        assert not is_fused(normalize(lambda: layers.BatchNormalization(synchronized=True), (3,), "eager"))
        mask = tf.constant([[True, False], [True, True], [False, True]])
        assert not is_fused(
            normalize(layers.BatchNormalization, (2, 3), "eager", [3], training=True, mask=mask)
        )
    if "renorm" in layers.BatchNormalization.__init__.__code__.co_varnames or not KERAS_3:
        assert not is_fused(
            normalize(lambda: layers.BatchNormalization(renorm=True), (3,), "eager", training=True)
        )


def a_stateless_call_changes_no_variable():
    if KERAS_3:
        layer = layers.BatchNormalization()
        layer.build((None, 3))
        variables = layer.trainable_variables, layer.non_trainable_variables
        _, (mean, _) = layer.stateless_call(*variables, tf.ones((2, 3)), training=True)
        np.testing.assert_allclose(mean, [0.01] * 3, rtol=1e-5)
        assert not layer.moving_mean.numpy().any()


def layer_normalization_agrees_whatever_its_settings():
    chance = random.Random(2)
    for number in range(3 * EXAMPLES if KERAS_3 else 0):  # Keras 2 fuses it itself
        shape = [(5,), (2, 3), (2, 3, 4)][number % 3]
        axis, fits = chance.choice([(-1, True), ([-2, -1], True), (1, len(shape) == 1)])
        if axis == [-2, -1] and len(shape) == 1:
            axis = 1
        settings = {**draw_layer_settings(chance), "axis": axis}
        mode = chance.choice(MODES)
        tolerance = 2e-4 if settings["dtype"] == "float32" else 2e-2
        with described(shape, settings, mode):
            make = lambda: layers.LayerNormalization(**settings)  # noqa: B023, E731
            assert is_fused(normalize(make, shape, mode, tolerance=tolerance, training=True)) == fits


def higher_derivatives_agree():
    """A gradient penalty, a Jacobian and forward mode, in training and frozen."""
    cases = [
        (layers.BatchNormalization, {"training": True}),
        (layers.BatchNormalization, {"training": False}),
    ]
    cases += [(layers.LayerNormalization, {"training": True})] if KERAS_3 else []
    for layer_class, arguments in cases:

        def program(layer_class=layer_class, arguments=arguments):
            layer, inputs = layer_class(epsilon=0.1), tf.constant(values((3, 2, 3), 0))
            layer(inputs)
            layer.set_weights([1.5 + values((3,), seed) / 2 for seed, _ in enumerate(layer.weights)])
            with tf.GradientTape() as outer:
                outer.watch(inputs)
                with tf.GradientTape() as inner:
                    inner.watch(inputs)
                    outputs = tf.sin(layer(inputs, **arguments))
                penalty = tf.square(inner.gradient(outputs, inputs))
            results = outer.gradient(penalty, [inputs, *layer.trainable_weights])
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                outputs = layer(inputs, **arguments)
            results += tape.jacobian(outputs, [inputs, *layer.trainable_weights])
            with tf.autodiff.ForwardAccumulator(inputs, tf.constant(values((3, 2, 3), 1))) as forward:
                outputs = layer(inputs, **arguments)
            return arrays([*results, forward.jvp(outputs)])

        with described(layer_class, arguments):
            assert is_fused(assert_same(program, 2e-4))


def einsum_agrees_whatever_its_equation():
    chance = random.Random(3)
    sizes = dict(zip("abcde", (2, 3, 4, 1, 5)))
    products = 0
    for number in range(12 * EXAMPLES):
        left, right = (chance.sample("abcde", chance.randint(1, 4)) for _ in range(2))
        labels = sorted({*left, *right})
        kept = [
            label for label in labels if chance.random() < (0.4 if label in left and label in right else 0.9)
        ]
        equation = f"{''.join(left)},{''.join(right)}->{''.join(chance.sample(kept, len(kept)))}"
        operands = [tf.constant(values([sizes[label] for label in term], 0)) for term in (left, right)]

        def step(*operands, equation=equation):
            with tf.GradientTape() as tape:
                tape.watch(operands)
                product = tf.einsum(equation, *operands)
                loss = tf.sin(product)
            return [product, *tape.gradient(loss, operands)]

        unknown = [tf.TensorSpec([None] * operand.shape.rank) for operand in operands]
        mode = "step" if number % 4 == 0 else "eager"
        with described(equation, mode):
            ops = assert_same(lambda: arrays(in_mode(step, mode, unknown)(*operands)))  # noqa: B023
        products += "Einsum" not in ops
    assert products >= 2 * EXAMPLES


def small_model():
    inputs = keras.Input((4, 6))
    x = layers.BatchNormalization(momentum=0.5)(inputs)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 3, use_bias=False)(x, x))
    model = keras.Model(inputs, layers.Dense(1)(layers.Flatten()(x)))
    model.set_weights([0.6 + values(weight.shape, seed) / 4 for seed, weight in enumerate(model.weights)])
    return model


def fit_agrees_and_keeps_attention_on_the_gpu():
    x, y = values((10, 4, 6), 0), values((10, 1), 1)

    def program():
        model = small_model()
        model.compile(OPTIMIZERS.AdamW(0.01, epsilon=0.01), "mse")
        model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
        return [*model.get_weights(), *arrays(state_of(model.optimizer))]

    ops = assert_same(program, 2e-4)
    assert {"ResourceApplyAdam", "ResourceApplyKerasMomentum", "FusedBatchNormGradV3"} <= ops


def loss_scaling_skips_a_step_that_overflows():
    def program():
        weight = layers.Layer().add_weight(name="w", shape=(2,), initializer="ones")
        optimizer = keras.mixed_precision.LossScaleOptimizer(OPTIMIZERS.Adam(0.1))
        (optimizer if KERAS_3 else optimizer.inner_optimizer).build([weight])
        run = in_mode(lambda gradient: (optimizer.apply_gradients([(gradient, weight)]), None)[1], "step")
        for gradient in ([100.0, -50.0], [np.inf, 1.0], [30.0, 20.0]):
            run(tf.constant(gradient))
        assert np.isfinite(weight.numpy()).all()
        return arrays([weight])

    assert is_fused(assert_same(program))


def exports_are_stock():
    """SavedModel and TFLite get the graph that they would get without the guard."""
    model, x = small_model(), values((1, 4, 6), 0)
    expected = model(x).numpy()

    def export(folder):
        with watching() as ops:
            model.export(folder) if KERAS_3 else tf.saved_model.save(model, folder)
        return ops

    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        fused_ops = export(ours)
        model = small_model()
        with fused.suspended():
            stock_ops = export(theirs)
        telling = {"FusedBatchNormV3", "Einsum", "Rsqrt", "BatchMatMulV2"}
        assert fused_ops & telling == stock_ops & telling
        (served,) = tf.saved_model.load(ours).signatures["serving_default"](tf.constant(x)).values()
        np.testing.assert_allclose(served, expected, rtol=1e-4)
        if not tf.__version__.startswith("2.16."):  # whose converter aborts with Keras 3, guard or none
            converter = tf.lite.TFLiteConverter.from_saved_model(ours)
            converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
            interpreter = tf.lite.Interpreter(model_content=converter.convert())
            interpreter.allocate_tensors()
            interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
            interpreter.invoke()
            result = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
            np.testing.assert_allclose(result, expected, rtol=1e-4)


def an_exported_training_function_needs_nothing_of_the_guard():
    module = tf.Module()
    module.layer, module.optimizer = layers.BatchNormalization(), OPTIMIZERS.RMSprop()
    module.layer(tf.ones((2, 3)))
    module.optimizer.build(module.layer.trainable_weights)
    module.kept = [
        getattr(variable, "_value", variable)
        for variable in (*module.layer.weights, *state_of(module.optimizer))
    ]

    @tf.function(input_signature=[tf.TensorSpec((None, 3))])
    def train_function(inputs):  # as Keras 2 names its own
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(module.layer(inputs, training=True)))
        weights = module.layer.trainable_weights
        module.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return loss

    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder, signatures={"train": train_function.get_concrete_function()})
        loaded = tf.saved_model.load(folder)
    inputs = tf.constant(values((4, 3), 0))
    for _ in range(2):
        np.testing.assert_allclose(
            loaded.signatures["train"](inputs)["output_0"], train_function(inputs), rtol=1e-5
        )


def keras_sees_the_layers_own_parameters():
    """Keras passes `training` and `mask` only to a `call` that names them."""
    model = keras.Sequential([keras.Input((3,)), layers.BatchNormalization(momentum=0.5)])
    model(tf.ones((2, 3)), training=True)
    np.testing.assert_allclose(model.layers[0].moving_mean.numpy(), [0.5] * 3)


def what_a_tool_reads_has_keras_s_own_ops():
    """SHAP differentiates a call for inference op by op, and a converter takes a function as traced."""
    model, x = small_model(), tf.constant(values((1, 4, 6), 0))

    def explain(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        return tape.gradient(y, x)

    def traced_under_a_tape():
        forward = tf.function(lambda x: model(x, training=True))
        with tf.GradientTape():
            return forward.get_concrete_function(x)

    def op_types(trace):
        return [op.type for op in trace().graph.get_operations()]

    for trace in (lambda: tf.function(explain).get_concrete_function(x), traced_under_a_tape):
        ours = op_types(trace)
        with fused.suspended():
            assert ours == op_types(trace)
        assert "Einsum" in ours


def a_rate_of_any_shape_is_broadcast():
    class Decay(keras.optimizers.schedules.LearningRateSchedule):
        def __init__(self, start):
            self.start = start

        def __call__(self, step):
            return tf.constant(self.start) / (1 + tf.cast(step, tf.float32))

    for name in fused.optimizers.RULES:
        for start, mode in (([0.1], "eager"), ([0.1, 0.2], "step")):
            with described(name, start):
                descend(lambda: getattr(OPTIMIZERS, name)(Decay(start)), mode, [(3, 2)], steps=2)  # noqa: B023


def the_moving_statistics_have_gradients():
    def program():
        layer, x = layers.BatchNormalization(), tf.constant(values((4, 3), 0))
        layer(x)
        statistics = [getattr(each, "_value", each) for each in (layer.moving_mean, layer.moving_variance)]

        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(statistics)
                y = layer(x)
            return tape.gradient(y, statistics)

        return arrays([gradient for mode in MODES for gradient in in_mode(step, mode)(x)])

    assert_same(program)


def a_gradient_penalty_agrees_with_float64():
    """Keras's own layers hold the mean constant inside the variance, which spoils a second derivative."""

    def penalty_gradient(normalize, dtype):
        x, first, second = (tf.constant(values(shape, 0), dtype) for shape in ((4, 4), (4, 5), (5, 1)))
        with tf.GradientTape() as outer:
            outer.watch(first)
            with tf.GradientTape() as inner:
                inner.watch(x)
                score = tf.tanh(normalize(x @ first)) @ second
            penalty = tf.reduce_mean((tf.norm(inner.gradient(score, x), axis=1) - 1) ** 2)
        return outer.gradient(penalty, first).numpy()

    for layer, axis in ((layers.BatchNormalization(), 0), (layers.LayerNormalization(), 1)):

        def exactly(h, axis=axis):
            centred = h - tf.reduce_mean(h, axis, keepdims=True)
            return centred * tf.math.rsqrt(tf.reduce_mean(centred**2, axis, keepdims=True) + 1e-3)

        second_epsilon._claims.clear()
        expected = penalty_gradient(exactly, tf.float64)
        actual = penalty_gradient(functools.partial(layer, training=True), tf.float32)
        np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())


def einsum_knows_the_sizes_that_the_op_knows():
    def step(left, right):
        product = tf.einsum("bij,bj->bi", left, right)
        assert product.op.type != "Einsum"
        assert product.shape.as_list() == [4, None]

    in_mode(step, "step").get_concrete_function(tf.TensorSpec([None, None, 3]), tf.TensorSpec([4, 3]))


PROPERTIES = (
    optimizers_agree_whatever_their_settings,
    optimizers_that_no_kernel_fits_stay_stock,
    a_subclass_that_keeps_the_update_is_fused,
    rmsprop_updates_an_embedding_without_a_trip_to_the_host,
    a_nan_does_not_outlive_a_restore,
    loss_scaling_skips_a_step_that_overflows,
    batch_normalization_agrees_whatever_its_settings,
    a_small_epsilon_is_kept,
    a_second_epsilon_for_a_shape_is_not_lost,
    batch_normalization_that_no_kernel_fits_stays_stock,
    a_stateless_call_changes_no_variable,
    keras_sees_the_layers_own_parameters,
    layer_normalization_agrees_whatever_its_settings,
    higher_derivatives_agree,
    einsum_agrees_whatever_its_equation,
    fit_agrees_and_keeps_attention_on_the_gpu,
    exports_are_stock,
    an_exported_training_function_needs_nothing_of_the_guard,
    what_a_tool_reads_has_keras_s_own_ops,
    a_rate_of_any_shape_is_broadcast,
    the_moving_statistics_have_gradients,
    a_gradient_penalty_agrees_with_float64,
    einsum_knows_the_sizes_that_the_op_knows,
    *step_properties.PROPERTIES,
    *model_properties.PROPERTIES,
)

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    EXAMPLES, names = int(sys.argv[1]), sys.argv[2:]
    errors = {}
    for check in PROPERTIES:
        if names and check.__name__ not in names:
            continue
        try:
            check()
            errors[check.__name__] = None
        except Exception:
            errors[check.__name__] = traceback.format_exc()
    print("\n" + json.dumps(errors))
