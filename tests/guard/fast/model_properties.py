"""Whole models, whose steps are simplified, against stock Keras. properties.py runs these."""

# ruff: noqa: B905  (zip has no `strict` before Python 3.10)

import random

import numpy as np
import tensorflow as tf
from harness import (
    KERAS_3,
    OPTIMIZERS,
    arrays,
    assert_same,
    described,
    in_mode,
    keras,
    layers,
    values,
    watching,
)
from standin_metal import traffic
from step_properties import EXTREMES, assert_alike, run_both, with_derivatives

from tfmetal_guard import fast
from tfmetal_guard.fast.editing import live_operations


def train(build, batches, optimizer="Adam", settings=(), **compiling):
    """Compare the weights, metrics and predictions. The batches have different sizes."""

    def program():
        keras.utils.set_random_seed(0)
        model = build()
        model.set_weights([values(each.shape, seed) / 4 for seed, each in enumerate(model.weights)])
        model.compile(getattr(OPTIMIZERS, optimizer)(0.01, epsilon=0.01, **dict(settings)), **compiling)

        def spec_of(*examples):
            shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*map(np.shape, examples))]
            return tf.TensorSpec(shape, examples[0].dtype)

        specs = tf.nest.map_structure(spec_of, *batches)
        data = tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=specs)
        data = data.apply(tf.data.experimental.assert_cardinality(len(batches)))
        history = model.fit(data, verbose=0, shuffle=False).history
        predicted = model.predict_on_batch(batches[0][0])
        return [*model.get_weights(), *map(np.float32, history.values()), predicted]

    return assert_same(program, 1e-4)


def integers(shape, limit):
    return np.random.RandomState(0).randint(0, limit, shape).astype("int32")


def a_text_model_agrees_for_sequences_of_any_length():
    def build():
        tokens = keras.Input((None,), dtype="int32")
        x = layers.Dropout(0.2, seed=1)(layers.Embedding(9, 4)(tokens))
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 3)(x, x))
        branches = [layers.Conv1D(3, size, padding="same", activation="relu")(x) for size in (2, 3)]
        return keras.Model(tokens, layers.Dense(5, "softmax")(layers.concatenate(branches)))

    batches = [(integers(shape, 9), integers(shape, 5)) for shape in ((3, 4), (1, 6), (2, 1))]
    options = {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}
    train(build, batches, "AdamW", {"weight_decay": 0.5, "clipnorm": 0.05}, **options)
    assert {"_FusedMatMul", "_FusedConv2D"} <= train(build, batches, "RMSprop", **options)


def a_weighted_binary_model_with_dilations_agrees():
    def build():
        body = [layers.Conv1D(3, 2, padding=each, dilation_rate=3) for each in ("causal", "same", "valid")]
        body += [layers.Reshape((2, 4, 3)), layers.Conv2D(2, 2, padding="same", dilation_rate=(1, 2))]
        body += [layers.GlobalAveragePooling2D(), layers.Dense(1, "sigmoid")]
        return keras.Sequential([keras.Input((11, 2)), *body])

    batches = [(values((n, 11, 2), n), integers((n, 1), 2), abs(values((n,), 0))) for n in (4, 1, 3)]
    options = {"loss": "binary_crossentropy", "metrics": ["accuracy"], "weighted_metrics": ["mae"]}
    train(build, batches, "Adam", {"global_clipnorm": 0.01}, **options)


def a_batch_of_one_is_still_broadcast():
    """Two sizes that are both unknown need not be the same."""

    def build():
        inputs = [keras.Input((3,)), keras.Input((3,))]
        return keras.Model(inputs, layers.Dense(2)(inputs[0]) * layers.Dense(2)(inputs[1]))

    sizes = ((3, 1, 3), (1, 4, 4), (2, 2, 1))
    batches = [((values((a, 3), 0), values((b, 3), 1)), abs(values((c, 2), 2)) / 2) for a, b, c in sizes]
    for loss in ("mse", keras.losses.BinaryCrossentropy(from_logits=True))[: 2 if KERAS_3 else 1]:

        def program(loss=loss):
            model = build()
            model.set_weights([values(each.shape, seed) for seed, each in enumerate(model.weights)])

            def step(inputs, targets):
                with tf.GradientTape() as tape:
                    value = tf.reduce_mean(keras.losses.get(loss)(targets, model(inputs)))
                return [value, *tape.gradient(value, model.trainable_weights)]

            specs = [(tf.TensorSpec((None, 3)),) * 2, tf.TensorSpec((None, 2))]
            run = in_mode(step, "step", specs)
            return arrays([each for batch in batches for each in run(*batch)])

        assert_same(program)


def the_binary_cross_entropy_agrees_at_the_extremes():
    x = np.concatenate([EXTREMES, np.linspace(-20, 20, 41, dtype="float32")])
    for label in (0.0, 0.3, 1.0):

        def loss(x, label=label):
            return tf.nn.sigmoid_cross_entropy_with_logits(labels=tf.ones_like(x) * label, logits=x)

        def with_gradient(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = loss(x)
            return y, tape.gradient(y, x)

        assert_alike(*run_both(with_gradient, x)[:2], atol=2e-7)
        # Stock's second derivative is 0 at 0 alone, where its formula switches.
        assert_alike(*run_both(with_derivatives(loss), x[abs(abs(x) - 10) < 9.5])[:2], atol=1e-5)


def a_write_between_a_read_and_its_sum_is_kept():
    def program():
        total = tf.Variable(1.0)

        def step():
            before = total.read_value()
            total.assign(10.0)
            total.assign(before + 2)
            total.assign(total + 4)
            return before, total.read_value()

        return arrays([*in_mode(step, "step")(), total])

    assert "AssignAddVariableOp" in assert_same(program)


def predict_works_under_a_tape_and_on_the_cpu():
    """Under a tape, TensorFlow differentiates whatever function is called."""
    body = [layers.Conv2D(2, 2, activation="relu"), layers.Flatten(), layers.Dense(2)]
    model, x = keras.Sequential([keras.Input((3, 3, 1)), *body]), tf.constant(values((2, 3, 3, 1), 0))

    def program():
        predict = in_mode(lambda x: model(x), "step")
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(predict(x))
        with tf.device("CPU"):
            on_cpu = predict(x)
        return arrays([on_cpu, *tape.gradient(y, [x, *model.trainable_weights])])

    assert "_FusedConv2D" in assert_same(program)


def recurrent_layers_agree_on_the_kernel():
    chance = random.Random(5)
    masks = np.array([[1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1]], bool)
    for number in range(8):
        name, mask = [("GRU", None), ("LSTM", masks), ("GRU", masks), ("LSTM", masks)][number % 4]
        settings = {"return_sequences": number < 4, "go_backwards": bool((number + number // 4) % 2)}
        settings.update(zero_output_for_mask=chance.random() < 0.5, dropout=chance.choice([0, 0.3]))

        def program(name=name, mask=mask, settings=settings):
            keras.utils.set_random_seed(0)
            layer = getattr(layers, name)(3, **settings)
            layer.build((None, None, 2))
            layer.set_weights([values(each.shape, seed) / 2 for seed, each in enumerate(layer.weights)])

            def step(x):
                with tf.GradientTape() as tape:
                    tape.watch(x)
                    y = layer(x, mask=None if mask is None else tf.constant(mask), training=True)
                    loss = tf.sin(y + 1)
                return [y, *tape.gradient(loss, [x, *layer.trainable_weights])]

            run = in_mode(step, "step", [tf.TensorSpec((None, None, 2))])
            return arrays([*run(values((5, 4, 2), 0)), *run(values((5, 4, 2), 1))])

        with described(name, mask, settings):
            assert "CudnnRNNBackpropV3" in assert_same(program)


def a_gradient_penalty_through_a_recurrent_layer_agrees():
    for name in ("GRU", "LSTM"):

        def program(name=name):
            layer = getattr(layers, name)(2)
            layer.build((None, 3, 2))
            layer.set_weights([values(each.shape, seed) / 2 for seed, each in enumerate(layer.weights)])
            call = lambda x: layer(x, mask=tf.constant(np.eye(3) == 0), training=True)  # noqa: E731
            return arrays(in_mode(with_derivatives(call), "step")(tf.constant(values((3, 3, 2), 0))))

        with described(name):
            assert "CudnnRNNV3" in assert_same(program)


def a_recurrent_call_that_the_kernel_gets_wrong_stays_on_the_cpu():
    x, mask = tf.constant(values((3, 3, 2), 0)), tf.constant(np.eye(3) == 0)
    state = tf.ones((3, 2))
    for layer, arguments in (
        (layers.GRU(2), {"training": False}),
        (layers.GRU(2), {"training": True, "initial_state": [state]}),
        (layers.LSTM(2, return_state=True), {"training": True, "mask": mask}),
    ):
        layer.build(x.shape)
        step = in_mode(lambda: layer(x, **arguments), "step")  # noqa: B023
        assert "CudnnRNNV3" not in {op.type for op in live_operations(step.get_concrete_function().graph)}

    layer = layers.GRU(2)
    layer.build(x.shape)

    def as_the_program_chose():
        with tf.device("CPU"):
            return layer(x, training=True)

    graph = in_mode(as_the_program_chose, "step").get_concrete_function().graph
    assert "CudnnRNNV3" not in {op.type for op in live_operations(graph)}


def a_step_copies_only_its_batch_its_metrics_and_its_count():
    model = keras.Sequential([keras.Input((4, 3)), layers.GRU(2), layers.Dense(3, "softmax")])
    model.compile(OPTIMIZERS.Adam(), "sparse_categorical_crossentropy", metrics=["accuracy"])
    x, y = values((9, 4, 3), 0), integers(9, 3)
    counts = []

    class Counter(keras.callbacks.Callback):
        def on_train_batch_begin(self, step, logs=None):
            self.block = traffic.counting()
            counts.append(self.block.__enter__())

        def on_train_batch_end(self, step, logs=None):
            self.block.__exit__(None, None, None)

    model.fit(x, y, batch_size=4, callbacks=[Counter()], verbose=0)
    assert counts[1].bytes - x[:4].nbytes - y[:4].nbytes < 30
    assert counts[1].copies <= (8 if KERAS_3 else 6)


def the_optimizers_state_is_made_outside_the_step_with_its_own_names():
    def state_after_a_step():
        model = keras.Sequential([keras.Input((2,)), layers.Dense(1, name="dense")], name="model")
        model.compile(OPTIMIZERS.Adam(name="adam"), "mse")
        with watching() as ops:
            model.train_on_batch(values((2, 2), 0), values((2, 1), 1))
        return [(each.path, each.value.device) for each in model.optimizer.variables], ops

    if KERAS_3:
        ours, our_ops = state_after_a_step()
        with fast.suspended():
            theirs, their_ops = state_after_a_step()
        assert ours == theirs
        assert "VarIsInitializedOp" not in our_ops
        assert "VarIsInitializedOp" in their_ops or keras.__version__.startswith("3.16.")  # it does the same


PROPERTIES = (
    the_optimizers_state_is_made_outside_the_step_with_its_own_names,
    a_text_model_agrees_for_sequences_of_any_length,
    a_weighted_binary_model_with_dilations_agrees,
    a_batch_of_one_is_still_broadcast,
    the_binary_cross_entropy_agrees_at_the_extremes,
    a_write_between_a_read_and_its_sum_is_kept,
    predict_works_under_a_tape_and_on_the_cpu,
    recurrent_layers_agree_on_the_kernel,
    a_gradient_penalty_through_a_recurrent_layer_agrees,
    a_recurrent_call_that_the_kernel_gets_wrong_stays_on_the_cpu,
    a_step_copies_only_its_batch_its_metrics_and_its_count,
)
