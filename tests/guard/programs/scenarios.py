"""Things that users' programs do. Each gives the same numbers on a plain CPU and under the guard.

Usage: python scenarios.py SIDE NAME ... Its last line is JSON: the result of each, or the error's text.
What a scenario saves goes into the folder SIDE, and what it loads comes from the folder "cpu".
"""

import copy
import functools
import gc
import json
import pickle
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.eager import context
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tfmetal_guard import fast

keras = tf.keras
layers = keras.layers
IS_KERAS_3 = hasattr(keras, "ops")
SIDE = sys.argv[1]


def values(*shape, seed=0):
    return np.random.RandomState(seed).uniform(-1, 1, shape).astype("float32")


def graph(function, **options):
    return tf.function(function, autograph=False, **options)


def both_modes(function, *inputs):
    tensors = [tf.constant(x) for x in inputs]
    return [function(*tensors), graph(function)(*tensors)]


def build(layer, *inputs):
    layer(*map(tf.constant, inputs))
    layer.set_weights([values(*weight.shape, seed=i) / 2 for i, weight in enumerate(layer.weights)])
    return layer


def with_gradients(function, weights=()):
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            result = function(x)
            loss = tf.reduce_sum(tf.sin(result))
        return result, tape.gradient(loss, [x, *weights])

    return run


def through(layer, x):
    build(layer, x)
    return both_modes(with_gradients(layer, layer.trainable_weights), x)


def differ(draw):
    return not np.array_equal(draw(), draw())


# ---- The dropped ReLU. Ten ones through a kernel and a bias of -1: 0 with it, and -11 without. ----

DENSE_INPUTS = [np.ones((1, 10), "float32"), -np.ones((10, 2), "float32"), -np.ones(2, "float32")]


def dense(x, kernel, bias):
    return tf.nn.relu(tf.nn.bias_add(tf.matmul(x, kernel), bias))


def call_dense(function):
    return function(*map(tf.constant, DENSE_INPUTS))


def export(model, folder):
    """Returns the saved model's function."""
    if hasattr(model, "export"):
        model.export(folder)
    else:
        module = tf.Module()
        module.weights = model.weights
        module.serve = graph(lambda x: model(x), input_signature=[tf.TensorSpec(model.input_shape)])
        tf.saved_model.save(module, folder)
    return load_function(folder)


@functools.lru_cache(maxsize=None)
def load(folder):
    """Kept, because a loaded function does not keep its variables alive."""
    return tf.saved_model.load(folder)


def load_function(folder):
    return load(folder).serve


def dense_relu():
    minus_one = keras.initializers.Constant(-1.0)
    layer = layers.Dense(4, "relu", kernel_initializer=minus_one, bias_initializer=minus_one)
    model = keras.Sequential([keras.Input((10,)), layer])
    x = np.ones((2, 10), "float32")
    model.compile("sgd", "mae", jit_compile=False)
    predicted = model.predict(x, verbose=0)
    loaded = export(model, f"{SIDE}/dense")(x)
    return predicted, loaded, model.fit(x, np.zeros((2, 4)), verbose=0).history["loss"]


# ---- XLA ----


class Compiled(tf.Module):
    @tf.function(jit_compile=True, autograph=False)
    def inner(self, x, kernel, bias):
        return dense(x, kernel, bias)

    @tf.function(input_signature=[tf.TensorSpec(x.shape) for x in DENSE_INPUTS], autograph=False)
    def outer(self, x, kernel, bias):
        return self.inner(x, kernel, bias)


def xla_functions():
    module = Compiled()
    function = graph(dense, jit_compile=True)
    ways = [
        module.inner,
        module.outer,
        function,
        copy.copy(function),
        graph(dense, experimental_compile=True),
    ]
    return [call_dense(way) for way in ways]


def xla_saved():
    tf.saved_model.save(Compiled(), f"{SIDE}/compiled")
    loaded = tf.saved_model.load("cpu/compiled")
    tf.saved_model.save(loaded, f"{SIDE}/compiled-again")
    again = tf.saved_model.load(f"{SIDE}/compiled")
    x, kernel, bias = map(tf.constant, DENSE_INPUTS)
    gradients = with_gradients(lambda x: loaded.inner(x, kernel, bias))(x)
    return call_dense(loaded.inner), call_dense(loaded.outer), call_dense(again.outer), gradients


def xla_fit():
    model = keras.Sequential([layers.Dense(1, kernel_initializer="ones")])
    model.compile("adam", "mse", jit_compile=True)
    model.fit(DENSE_INPUTS[0], np.zeros(1), verbose=0)
    return model.get_weights()


def xla_clustering():
    tf.config.optimizer.set_jit("autoclustering")
    try:
        assert bool(tf.config.optimizer.get_jit()) == (SIDE == "cpu")
        return call_dense(graph(dense))
    finally:
        tf.config.optimizer.set_jit(False)


def compiler_ir():
    function = graph(dense, jit_compile=True)
    text = function.experimental_get_compiler_ir(*map(tf.constant, DENSE_INPUTS))(stage="hlo")
    return "maximum" in text, call_dense(function)


def slice_update():
    return both_modes(lambda x, new: keras.ops.slice_update(x, [1, 2], new), values(4, 6), values(2, 3))


def grouped_convolutions():
    return [
        through(layers.Conv2D(4, 3, groups=4, padding="same"), values(1, 4, 4, 4)),
        through(layers.Conv2D(8, 2, groups=4, strides=(2, 1)), values(1, 4, 4, 4)),
        through(layers.Conv2D(6, 2, groups=2, dilation_rate=2), values(1, 4, 4, 4)),
        through(layers.Conv1D(8, 2, groups=4, strides=2), values(1, 5, 4)),
    ]


def grouped_convolution_saved():
    x = values(1, 4, 4, 4)
    model = build(keras.Sequential([keras.Input((4, 4, 4)), layers.Conv2D(4, 2, groups=2)]), x)
    own = export(model, f"{SIDE}/grouped")
    return [with_gradients(function)(tf.constant(x)) for function in (own, load_function("cpu/grouped"))]


def channels_first_3d():
    return through(layers.Conv3D(2, 2, data_format="channels_first"), values(1, 2, 3, 3, 3))


def channels_first_in_float64():
    layer = layers.DepthwiseConv2D(2, data_format="channels_first", dtype="float64")
    return through(layer, values(1, 2, 3, 3).astype("float64"))


# ---- Random numbers and sorting ----


def seeded_draws():
    dropout = layers.Dropout(0.5, seed=1)
    draws = [tf.random.uniform, tf.random.normal, tf.random.truncated_normal]

    def draw():
        return [draw([4], seed=1) for draw in draws]

    def drop():
        return dropout(tf.ones(64), training=True)

    in_graph = graph(draw)
    return draw(), draw(), in_graph(), in_graph(), differ(drop), differ(graph(drop))


def unseeded_draws():
    def draw():
        return tf.random.uniform([8])

    return differ(draw), differ(graph(draw))


def next_state(generator):
    """What the next draw starts from. The draw itself is the GPU's own, and need not be the CPU's."""
    generator.normal([4])
    return generator.skip(1)


def generator():
    module = tf.Module()
    module.generator = tf.random.Generator.from_seed(1)
    module.draw = graph(lambda: next_state(module.generator), input_signature=[])
    tf.saved_model.save(module, f"{SIDE}/generator")
    loaded = tf.saved_model.load("cpu/generator")
    return next_state(module.generator), module.draw(), loaded.draw(), loaded.draw()


def generator_copies():
    original = tf.random.Generator.from_seed(1)
    given_state = tf.random.Generator(state=tf.Variable(original.state.numpy()), alg="philox")
    copies = [copy.deepcopy(original), pickle.loads(pickle.dumps(original)), given_state]
    strategy = tf.distribute.MirroredStrategy()
    with strategy.scope():
        mirrored = tf.random.Generator.from_seed(1)
    return [next_state(each) for each in copies], strategy.run(lambda: next_state(mirrored))


def augmentation():
    rotate = layers.RandomRotation(0.4)
    images = values(4, 8, 8, 3)
    model = keras.Sequential([layers.RandomRotation(0.4), layers.Flatten(), layers.Dense(2)])
    model.compile("sgd", "mse", steps_per_execution=2)
    loss = model.fit(images, np.ones((4, 2)), batch_size=2, verbose=0).history["loss"][0]
    return differ(lambda: rotate(images, training=True)), np.isfinite(loss)


def bounded_integers():
    return both_modes(lambda seed: tf.random.stateless_uniform([8], seed, 0, 10, tf.int32), [1, 2])


def sorting():
    x = values(40)

    def in_loop(x):
        return tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, tf.sort(x)), (0, x))[1]

    module = tf.Module()
    module.serve = graph(lambda x: tf.sort(x), input_signature=[tf.TensorSpec([40])])
    tf.saved_model.save(module, f"{SIDE}/sort")
    with tf.device("GPU"):
        in_scope = tf.sort(x)
    slow_path = tf.raw_ops.TopKV2(input=list(x), k=40)[0]
    return both_modes(tf.sort, x), graph(in_loop)(x), in_scope, slow_path, load_function("cpu/sort")(x)


# ---- Sequences ----


def gru():
    return through(layers.Bidirectional(layers.GRU(3, return_sequences=True)), values(2, 3, 2))


def gru_saved():
    x = values(2, 3, 2)
    model = build(keras.Sequential([keras.Input((3, 2)), layers.GRU(3)]), x)
    model.save(f"{SIDE}/gru.keras")
    reloaded = keras.models.load_model(f"{SIDE}/gru.keras")
    return export(model, f"{SIDE}/gru")(x), load_function("cpu/gru")(x), reloaded(x)


def lstm():
    return through(layers.LSTM(3), values(2, 3, 2))


def lstm_masked():
    layer = build(layers.LSTM(3, return_sequences=True), values(2, 3, 2))
    run = graph(lambda x, mask: layer(x, mask=mask))
    padded_on_the_right = tf.constant([[True, False, False], [True, True, False]])
    padded_on_the_left = tf.reverse(padded_on_the_right, [1])
    x = tf.constant(values(2, 3, 2))
    return run(x, padded_on_the_right), run(x, padded_on_the_left), layer(x, mask=padded_on_the_right)


def lstm_initial_state():
    x = tf.constant(values(2, 3, 2))
    layer = build(layers.LSTM(3), x)
    return both_modes(with_gradients(lambda state: layer(x, initial_state=[state, 2 * state])), values(2, 3))


def lstm_saved():
    x = values(2, 3, 2)
    model = build(keras.Sequential([keras.Input((3, 2)), layers.LSTM(3)]), x)
    return export(model, f"{SIDE}/lstm")(x)


def lstm_signature():
    """Traced before the save begins, so with the fused kernel."""
    x = values(2, 3, 2)
    model = build(keras.Sequential([keras.Input((3, 2)), layers.LSTM(3)]), x)
    module = tf.Module()
    module.weights = [getattr(weight, "_value", weight) for weight in model.weights]
    serve = graph(lambda x: model(x)).get_concrete_function(tf.TensorSpec([None, 3, 2]))
    tf.saved_model.save(module, f"signatures/{SIDE}", signatures=serve)
    return run_signature(SIDE)


def run_signature(side):
    return list(
        load(f"signatures/{side}").signatures["serving_default"](tf.constant(values(2, 3, 2))).values()
    )


def lstm_gradient_penalty():
    def penalty_gradient(x):
        with tf.GradientTape() as outer:
            penalty = with_gradients(layer)(x)[1][0] ** 2
        return outer.gradient(penalty, layer.trainable_weights)

    x = tf.constant(values(2, 3, 2))
    layer = build(layers.LSTM(3), x)
    return both_modes(penalty_gradient, x) if IS_KERAS_3 else penalty_gradient(x)


def through_cudnn_op(layer, x, order):
    """The layer's sequence from the op, with its gates in this order."""
    kernel, recurrent_kernel, bias = layer.weights
    biases = tf.unstack(bias) if len(order) == 3 else [bias, tf.zeros_like(bias)]
    pieces = []
    for weight in (kernel, recurrent_kernel, *biases):
        gates = tf.split(weight, len(order), axis=-1)
        pieces += [tf.reshape(tf.transpose(gates[index]), [-1]) for index in order]
    state = tf.zeros((2, 1, 3))
    outputs = tf.raw_ops.CudnnRNNV3(
        input=x,
        input_h=state,
        input_c=state,
        params=tf.concat(pieces, 0),
        sequence_lengths=[3, 3],
        rnn_mode="gru" if len(order) == 3 else "lstm",
        time_major=False,
    )
    return outputs[0]


def cudnn_ops():
    """As Sonnet calls them. cuDNN has the GRU's reset gate first."""
    x = values(2, 3, 2)
    results = []
    for layer_class, order in ((layers.LSTM, [0, 1, 2, 3]), (layers.GRU, [1, 0, 2])):
        layer = build(layer_class(3, return_sequences=True), x)
        call = layer if SIDE == "cpu" else functools.partial(through_cudnn_op, layer, order=order)
        results.append(both_modes(with_gradients(call, layer.trainable_weights), x))
    return results


def export_for_a_gpu(layer, order, path):
    """What Keras 3 writes when it has a GPU and no guard."""
    module = tf.Module()
    module.weights = [getattr(weight, "_value", weight) for weight in layer.weights]
    signature = [tf.TensorSpec([2, 3, 2])]
    module.serve = graph(lambda x: through_cudnn_op(layer, x, order), input_signature=signature)
    tf.saved_model.save(module, path)
    frozen = convert_variables_to_constants_v2(module.serve.get_concrete_function())
    tf.io.write_graph(frozen.graph, path, "frozen.pb", as_text=False)


def exported_for_a_gpu():
    """A build for CUDA swaps the GRU's first two gates, and a build for a Mac does not."""

    def run_frozen(path):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            tf.import_graph_def(
                tf.compat.v1.GraphDef.FromString(Path(path, "frozen.pb").read_bytes()), name=""
            )
            return session.run("Identity:0", {"x:0": x})

    x = values(2, 3, 2)
    results = []
    for name, order in {"lstm": [0, 1, 2, 3], "gru-cuda": [1, 0, 2], "gru-mac": [0, 1, 2]}.items():
        path = f"for-a-gpu/{name}"
        if SIDE == "cpu":  # which cannot run the op, so the layer gives the right numbers
            layer = build((layers.LSTM if name == "lstm" else layers.GRU)(3, return_sequences=True), x)
            export_for_a_gpu(layer, order, path)
            results += [with_gradients(layer)(tf.constant(x)), layer(x)]
        else:
            results += [with_gradients(load_function(path))(tf.constant(x)), run_frozen(path)]
    return results


def masked_lstm_saved():
    x = values(2, 3, 2)
    x[:, -1] = 0
    model = build(keras.Sequential([keras.Input((3, 2)), layers.Masking(), layers.LSTM(3)]), x)
    return export(model, f"{SIDE}/masked")(x), load_function("cpu/masked")(x)


def loaded_into_a_session():
    def serve(x):
        return graph(tf.nn.leaky_relu, jit_compile=True)(layer(x), alpha=2.0)

    x = values(2, 3, 2)
    layer = build(layers.GRU(3), x)
    module = tf.Module()
    module.weights = [getattr(weight, "_value", weight) for weight in layer.weights]
    module.serve = graph(serve, input_signature=[tf.TensorSpec(x.shape)])
    tf.saved_model.save(module, f"sessions/{SIDE}")

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], "sessions/cpu")
        signature = meta_graph.signature_def["serving_default"]
        return session.run(signature.outputs["output_0"].name, {signature.inputs["x"].name: x})


def imported_graphs():
    """The model that `loaded_into_a_session` saved, by the other ways in. The last imports an import."""
    v1 = tf.compat.v1
    saved = saved_model_pb2.SavedModel.FromString(Path("sessions/cpu/saved_model.pb").read_bytes())
    (meta_graph,) = saved.meta_graphs
    Path(f"sessions/{SIDE}.meta").write_bytes(meta_graph.SerializeToString())
    signature = meta_graph.signature_def["serving_default"]
    graphs = []

    def run(bring_in):
        with tf.Graph().as_default(), v1.Session() as session:
            bring_in()
            graphs.append(session.graph.as_graph_def())
            v1.train.Saver(saver_def=meta_graph.saver_def).restore(
                session, "sessions/cpu/variables/variables"
            )
            inputs = {signature.inputs["x"].name: values(2, 3, 2)}
            return session.run(signature.outputs["output_0"].name, inputs)

    return [
        run(lambda: v1.train.import_meta_graph(f"sessions/{SIDE}.meta")),
        run(lambda: v1.train.import_meta_graph(meta_graph)),
        run(lambda: tf.import_graph_def(meta_graph.graph_def, name="")),
        run(lambda: v1.graph_util.import_graph_def(graphs[-1], name="")),
    ]


def ctc_dense_labels():
    def loss(logits):
        return tf.nn.ctc_loss(tf.constant([[1, 2], [2, 0]]), logits, [2, 1], [4, 3], logits_time_major=False)

    return both_modes(with_gradients(loss), values(2, 4, 3))


def ctc_saved():
    def loss(logits, labels):
        return tf.nn.ctc_loss(labels, logits, [2, 1], [4, 3], logits_time_major=False, name="mine")

    module = tf.Module()
    module.serve = graph(loss, input_signature=[tf.TensorSpec([2, 4, 3]), tf.TensorSpec([2, 2], tf.int32)])
    tf.saved_model.save(module, f"{SIDE}/ctc")
    return load_function("cpu/ctc")(values(2, 4, 3), [[1, 2], [2, 0]])


def ctc_sparse_labels():
    labels = tf.sparse.from_dense([[1, 2], [2, 0]])
    return tf.nn.ctc_loss(labels, values(4, 2, 3), None, [4, 3], blank_index=0)


# ---- Single ops ----


def slice_gradient():
    x = values(3, 2, 2)
    with tf.Graph().as_default(), tf.device("GPU"):
        placeholder = tf.compat.v1.placeholder("float32", x.shape)
        gradient = tf.compat.v1.gradients(placeholder[1], placeholder, colocate_gradients_with_ops=True)
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
    with tf.compat.v1.Session(graph=placeholder.graph, config=config) as session:
        colocated = session.run(gradient, {placeholder: x})
    return both_modes(with_gradients(lambda x: x[1]), x), colocated


def wide_convolution():
    def convolve(x, filters):
        result = tf.nn.conv1d(x, filters, 1, "SAME")
        return result[..., :2], result[..., -2:]

    return both_modes(convolve, values(1, 1, 2), values(1, 2, 2**16 + 1))


def wide_convolution_imported():
    """The convolution is inside a function, where an import builds no ops."""
    with tf.Graph().as_default() as source:
        x = tf.compat.v1.placeholder("float32", (1, 1, 1, 2), name="x")
        filters = tf.compat.v1.placeholder("float32", (1, 1, 2, 2**16 + 1), name="filters")
        with tf.device("GPU"):
            result = graph(lambda x, filters: tf.nn.conv2d(x, filters, 1, "SAME"))(x, filters)
        tf.identity(result[..., -2:], name="result")
    graph_def = source.as_graph_def()
    for node in (*graph_def.node, *graph_def.library.function[0].node_def):
        node.ClearField("device")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(graph_def, name="")
        return session.run("result:0", {"x:0": values(*x.shape), "filters:0": values(*filters.shape)})


def batch_norm_3d():
    def normalize(x):
        return tf.compat.v1.nn.fused_batch_norm(x, values(2), values(2), data_format="NDHWC")[0]

    layer = layers.BatchNormalization()
    x = values(2, 2, 2, 2, 2)
    return both_modes(with_gradients(normalize), x), both_modes(lambda x: layer(x, training=True), x)


def two_epsilons():
    def normalize(epsilon):
        return lambda x: tf.compat.v1.nn.fused_batch_norm(x, values(2), values(2), epsilon=epsilon)[0]

    return [both_modes(with_gradients(normalize(epsilon)), values(2, 2, 2, 2)) for epsilon in (0.001, 0.5)]


def fine_fill():
    def fill(shape, value):
        return tf.zeros(shape), 1e7 * tf.fill(shape, 1e-7), 1e7 * tf.fill(shape, value)

    return both_modes(fill, [2, 3], 2e-7)


def odd_fills():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        largest = tf.fill([2], np.finfo("float64").max)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        value = tf.constant(0.5)
        filled = tf.fill([2, 2], value)
        fed = [1e7 * session.run(filled, {value: number}) for number in (0.0, 1e-7)]
    return np.isfinite(largest), fed


def simplified_arithmetic():
    """TensorFlow's graph optimizer replaces these with other ops, after it has chosen their device."""

    def formulas(x):
        return tf.exp(x) - 1, tf.math.log(1 + x), x**2, x**0.5, x**-0.5, x**-1, x * x, 2 / tf.sqrt(x)

    inputs = [tf.cast(abs(values(3)) + 0.5, dtype) for dtype in (tf.float32, tf.float16, tf.bfloat16)]
    return [tf.cast(graph(formulas)(x), tf.float32) for x in inputs]


def empty_mean():
    """A mask may keep nothing, and only the run can tell."""

    def masked_mean(x, limit):
        return tf.reduce_mean(tf.boolean_mask(x, x > limit))

    module = tf.Module()
    module.serve = graph(masked_mean, input_signature=[tf.TensorSpec([4]), tf.TensorSpec([])])
    tf.saved_model.save(module, f"{SIDE}/mean")
    results = []
    for function in (masked_mean, module.serve, load_function("cpu/mean")):
        for limit in map(tf.constant, (0.15, 9.0)):
            results.append(with_gradients(lambda x: function(x, limit))(tf.constant(values(4))))  # noqa: B023
    results.append(both_modes(lambda x: tf.reduce_mean(x, axis=-1), values(2, 0)))
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:  # which may feed a constant
        axis = tf.constant(0)
        mean = tf.reduce_mean(tf.compat.v1.placeholder_with_default(values(2, 0), [2, None]), axis)
        results.append(session.run(mean, {axis: 1}))
    return [np.nan_to_num(each, nan=-7) for each in tf.nest.flatten(results)]


def steep_leaky_relu():
    return both_modes(with_gradients(lambda x: tf.nn.leaky_relu(x, 2)), values(8))


# ---- Variables ----


def slice_assignment():
    variable = tf.Variable(values(3, 4))
    return both_modes(lambda row: tf.identity(variable[1].assign(variable[1] + row)), values(4))


def slices_of_every_form():
    slices = [
        np.s_[-1],
        np.s_[1:, ::-2],
        np.s_[..., 1],
        np.s_[None, 0, 1:3],
        np.s_[1, 2, 0],
        np.s_[:0],
        np.s_[None],
    ]
    variable = tf.Variable(values(3, 4, 2))

    def assign(where, seed):
        new = values(*variable.numpy()[where].shape, seed=seed)
        return both_modes(lambda new: tf.identity(variable[where].assign(new)), new)

    return [assign(where, seed) for seed, where in enumerate(slices, 1)]


def in_four_threads(work):
    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def concurrent_updates():
    """No update is lost, whether it becomes a scatter or goes through a copy."""

    def write_rows(first):
        for row in range(first, 40, 4):
            table[row].assign(tf.ones(500))
            halves[row].assign(tf.ones(500, tf.float16))
            tf.raw_ops.ResourceApplyProximalGradientDescent(
                var=counter.handle, alpha=1.0, l1=0.0, l2=0.0, delta=-tf.ones(5000), use_locking=True
            )

    table, halves = (tf.Variable(tf.zeros([40, 500], dtype)) for dtype in (tf.float32, tf.float16))
    counter = tf.Variable(tf.zeros(5000))
    in_four_threads(write_rows)

    in_session = []
    for dtype in (tf.float32, tf.float16):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            pair = tf.Variable(tf.zeros(2, dtype))
            session.run(pair.initializer)
            session.run([pair[0].assign(tf.cast(1, dtype)), pair[1].assign(tf.cast(2, dtype))])
            in_session.append(session.run(pair))
    return table.numpy()[:, 0], halves.numpy()[:, 0], counter.numpy()[:2], in_session


def concurrent_updates_saved():
    """A loaded function and live code update one variable."""

    def descend(variable):
        tf.raw_ops.ResourceApplyProximalGradientDescent(
            var=variable.handle, alpha=1.0, l1=0.0, l2=0.0, delta=-tf.ones(5000), use_locking=True
        )

    def work(number):
        for _ in range(25):
            loaded.serve() if number % 2 else descend(loaded.counter)

    module = tf.Module()
    module.counter = tf.Variable(tf.zeros(5000))
    module.serve = graph(lambda: descend(module.counter), input_signature=[])
    tf.saved_model.save(module, f"{SIDE}/counter")
    loaded = tf.saved_model.load("cpu/counter")
    in_four_threads(work)
    return loaded.counter.numpy()[:2]


def eager_threads():
    def work(number):
        for _ in range(100):
            wrong.append(tf.fill([number + 1], 1.0).shape != [number + 1])
            wrong.append(tf.reduce_sum(cube, axis=number).shape[0] != (3 if number == 0 else 2))

    wrong = []
    cube = tf.ones((2, 3, 2, 2))
    in_four_threads(work)
    return any(wrong), len(wrong)


def updates_saved():
    def train(gradient):
        weights, accumulator, linear = (each.handle for each in module.state)
        tf.raw_ops.ResourceApplyFtrl(
            var=weights,
            accum=accumulator,
            linear=linear,
            grad=gradient,
            lr=0.5,
            l1=0.0,
            l2=0.0,
            lr_power=-0.5,
        )
        module.state[0][1].assign(gradient[0])
        return tf.gather_nd(module.state[0], [[0], [1]])

    module = tf.Module()
    module.state = [tf.Variable(tf.ones(3)) for _ in range(3)]
    module.serve = graph(train, input_signature=[tf.TensorSpec([3])])
    tf.saved_model.save(module, f"{SIDE}/updates")
    return [load_function("cpu/updates")(values(3)) for _ in range(2)]


def variables_of_other_types():
    results = []
    for dtype in (tf.float64, tf.float16, tf.bfloat16, tf.int64, tf.int32):
        variable = tf.Variable(tf.ones(3, dtype))
        variable.assign_add(tf.ones(3, dtype))
        graph(variable.scatter_nd_add)([[1]], tf.ones(1, dtype))
        results.append(tf.cast(variable, tf.float32))
    return results


def matrix_of_indices():
    def use(rows):
        variable.scatter_add(tf.IndexedSlices(tf.constant(values(2, 2, 4)), rows))
        return tf.raw_ops.ResourceGather(
            resource=variable.handle, indices=rows, dtype=tf.float32, batch_dims=1
        )

    variable = tf.Variable(values(2, 4))
    return both_modes(use, [[0, 1], [1, 1]])


def gather_nd_from_variable():
    variable = tf.Variable(values(3, 4))
    return both_modes(lambda indices: tf.gather_nd(variable, indices), [[0, 1], [2, 3]])


def nesterov_adam():
    def step(gradient):
        handles = {"var": weight.handle, "m": mean.handle, "v": square.handle}
        settings = {"beta1": 0.5, "beta2": 0.5, "beta1_power": 0.5, "beta2_power": 0.5, "epsilon": 0.0}
        tf.raw_ops.ResourceApplyAdam(**handles, **settings, lr=0.5, grad=gradient, use_nesterov=True)

    weight, mean, square = (tf.Variable(tf.zeros(4)) for _ in range(3))
    both_modes(step, values(4))
    return weight


def old_style_optimizers():
    def train(optimizer):
        table = tf.Variable(values(5, 2))
        scale = tf.Variable(values(2), constraint=tf.sin)  # an op that the plugin lacks

        def step(rows):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(tf.nn.embedding_lookup(table, rows) * scale))
            optimizer.apply_gradients(zip(tape.gradient(loss, [table, scale]), [table, scale]))

        both_modes(step, [1, 3, 1])
        return table, scale

    optimizers = [tf.compat.v1.train.AdagradOptimizer(0.5), tf.compat.v1.train.FtrlOptimizer(0.5)]
    if not IS_KERAS_3:
        legacy = keras.optimizers.legacy
        optimizers += [legacy.Adam(0.5), legacy.Adamax(0.5), legacy.RMSprop(0.5, momentum=0.5)]
    return [train(optimizer) for optimizer in optimizers]


# ---- What the guard does, which has no like on the CPU ----


def placed(function, x):
    """The kinds of device that each type of op runs on."""
    context.enable_run_metadata()
    graph(function)(tf.constant(x))
    metadata = context.export_run_metadata()
    context.disable_run_metadata()
    devices = {}
    for function_graph in metadata.function_graphs:
        for partition in function_graph.partition_graphs:
            for node in partition.node:
                kind = tf.DeviceSpec.from_string(node.device).device_type
                devices[node.op] = sorted({kind, *devices.get(node.op, ())})
    return devices


def placement():
    images = values(2, 4, 4, 4)
    sequences = values(2, 3, 2)
    stack = [layers.Conv2D(4, 2), layers.Conv2D(4, 2, groups=4), layers.Flatten(), layers.Dropout(0.5)]
    model = build(keras.Sequential([*stack, layers.Dense(4, "relu")]), images)
    gru_layer = build(layers.GRU(3), sequences)
    return {
        "model": placed(with_gradients(lambda x: model(x, training=True)), images),
        "gru": placed(with_gradients(gru_layer, gru_layer.weights), sequences),
        "lstm": placed(build(layers.LSTM(3), sequences), sequences),
    }


def refusals():
    """A recurrent op that nothing can compute says what to use instead."""
    one = tf.ones((1, 1, 1))
    try:
        tf.raw_ops.CudnnRNN(input=one, input_h=one, input_c=one, params=tf.ones(4), rnn_mode="rnn_relu")
    except ValueError as error:
        return {"message": str(error)}
    return {"message": "accepted"}


def copies():
    """Copies between the devices, for a short and a long sequence or table."""
    from standin_metal import traffic

    def count(function, *inputs):
        function(*inputs)
        with traffic.counting() as counted:
            function(*inputs)
        return counted

    counts = {}
    masked = keras.Sequential([layers.Masking(), layers.LSTM(3, return_sequences=True)])
    for name, layer in {"gru": layers.GRU(3, return_sequences=True), "masked lstm": masked}.items():
        build(layer, values(2, 3, 2))
        step = graph(
            with_gradients(layer, layer.trainable_weights), input_signature=[tf.TensorSpec([2, None, 2])]
        )
        counts[name] = [count(step, tf.constant(values(2, steps, 2))).copies for steps in (3, 30)]
    model = keras.Sequential([keras.Input((None, 2)), layers.GRU(3, return_sequences=True)])
    loaded = export(model, f"counted/{SIDE}")
    counts["loaded"] = [count(loaded, tf.constant(values(2, steps, 2))).copies for steps in (3, 30)]
    tables = [tf.Variable(tf.zeros((rows, 4))) for rows in (3, 3000)]
    counts["bytes for a row"] = [
        count(lambda table: table[1].assign(tf.ones(4)), each).bytes for each in tables
    ]
    return counts


def fused_seams():
    """Train a little of everything that is fused."""
    inputs = keras.Input((2, 4))
    attended = layers.MultiHeadAttention(1, 2)(inputs, inputs)
    model = keras.Model(inputs, layers.LayerNormalization()(layers.BatchNormalization()(attended)))
    options = {} if tf.__version__.startswith("2.9.") else {"weight_decay": 0.1, "global_clipnorm": 1.0}
    model.compile(keras.optimizers.Adam(**options), keras.losses.BinaryCrossentropy(from_logits=True))
    return np.isfinite(model.fit(values(2, 2, 4), values(2, 2, 4), verbose=0).history["loss"])


def patches():
    """Each attribute of TensorFlow or Keras that holds code of the guard, and the seams that have fired."""
    from tensorflow.python.framework.ops import _gradient_registry

    from tfmetal_guard import seams

    owners = {"gradient": {op: entry["type"] for op, entry in _gradient_registry._registry.items()}}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("tensorflow", "keras") and module is not None:
            owners[name] = vars(module)
            classes = [each for each in vars(module).values() if type in type(each).__mro__]
            owners.update({f"{each.__module__}.{each.__name__}": vars(each) for each in classes})

    found = {}
    for owner, attributes in owners.items():
        for name, value in list(attributes.items()):
            function = value.fget if type(value) is property else value
            file = function.__code__.co_filename if type(function) is type(patches) else ""
            if "tfmetal_guard" in file:
                found.setdefault(id(function), []).append(f"{owner.rpartition('.')[2]}.{name}")
    return {"patched": list(found.values()), "fired": sorted(seams.fired)}


def stateful_loop():
    """A loop that draws random numbers is another op than one that does not."""

    def body(step, x):
        return step + 1, x * tf.random.uniform([], 2, 2)

    def doubled(x):
        return tf.while_loop(lambda step, x: step < 2, body, (0, x))[1]

    return graph(with_gradients(doubled))(tf.constant(values(2)))


def old_keras_copy():
    """TensorFlow keeps a Keras of its own, with its own recurrent layers."""
    from tensorflow.python.keras.layers import recurrent_v2

    return [through(kind(3), values(2, 3, 2)) for kind in (recurrent_v2.GRU, recurrent_v2.LSTM)]


def half_precision():
    return tf.matmul(tf.ones((1, 1), tf.float16), tf.ones((1, 1), tf.float16))


def patches_can_be_pickled():
    patched = [tf.Graph._apply_device_functions, tf.compat.v1.Session.__mro__[1].__init__]
    return [pickle.loads(pickle.dumps(function)) is function for function in patched]


def saved_graphs():
    """For each model that this side has saved: its devices, its ops, and how often it asks for XLA."""
    found = {}
    for path in Path(SIDE).glob("*/saved_model.pb"):
        (meta_graph,) = saved_model_pb2.SavedModel.FromString(path.read_bytes()).meta_graphs
        functions = meta_graph.graph_def.library.function
        nodes = list(meta_graph.graph_def.node)
        for function in functions:
            nodes += function.node_def
        asking = [part for part in (*functions, *nodes) if "_XlaMustCompile" in part.attr]
        # A call has its function's name for an op, and some of those names end in a checksum.
        function_names = {function.signature.name for function in functions}
        ops = {"call" if node.op in function_names else node.op for node in nodes}
        found[path.parent.name] = {
            "devices": sorted({node.device for node in nodes}),
            "ops": sorted({op.replace("StatelessWhile", "While") for op in ops}),
            "xla": [part.attr["_XlaMustCompile"].b for part in asking],
        }
    return found


def models_saved_under_the_guard():
    """The twin of `own_models`, for a machine that has no guard and no GPU."""
    return run_saved_models("guard")


def own_models():
    return run_saved_models("cpu")


def run_saved_models(folder):
    sequences = values(2, 3, 2)
    return [
        call_dense(load(f"{folder}/compiled").outer),
        load(f"{folder}/generator").draw(),
        load_function(f"{folder}/sort")(values(40)),
        load_function(f"{folder}/gru")(sequences),
        load_function(f"{folder}/lstm")(sequences),
        run_signature(folder),
        keras.models.load_model(f"{folder}/gru.keras")(sequences),
        with_gradients(load_function(f"{folder}/grouped"))(tf.constant(values(1, 4, 4, 4))),
    ]


def outcome(name):
    try:
        result = globals()[name]()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    if isinstance(result, dict):
        return result
    return np.concatenate(
        [np.ravel(np.asarray(part, "float64")) for part in tf.nest.flatten(result)]
    ).tolist()


gc.disable()  # tracing makes many objects, and frees few
Path(SIDE).mkdir(exist_ok=True)
with fast.suspended():  # tests/guard/fast has the fused kernels
    results = {name: outcome(name) for name in sys.argv[2:]}
print("\n" + json.dumps(results))
