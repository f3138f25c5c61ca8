"""Runs in a twin with the stand-in. Prints, as JSON, how each experiment goes without and with its fault."""

import json
import os
import sys

import numpy as np
import tensorflow as tf

RANDOM = np.random.default_rng(0)
EXPERIMENTS = {}


def experiment(fault):
    """An experiment returns whether the GPU was right. `fault` should spoil it."""

    def register(function):
        EXPERIMENTS[function.__name__] = (function, fault)
        return function

    return register


def normal(*shape):
    return tf.constant(RANDOM.normal(size=shape), tf.float32)


def with_gradients(device, function, arguments):
    with tf.device(device), tf.GradientTape() as tape:
        tape.watch(arguments)
        result = function(*arguments)
        loss = tf.reduce_sum(tf.sin(result))
    with tf.device(device):
        gradients = tape.gradient(loss, arguments, unconnected_gradients="zero")
    return [result, *map(tf.convert_to_tensor, gradients)]


def agrees(function, *arguments, on_cpu=None):
    got = with_gradients("GPU", function, arguments)
    expected = with_gradients("CPU", on_cpu or function, arguments)
    return all(a.shape == b.shape and np.allclose(a, b, 1e-3, 1e-4) for a, b in zip(got, expected))


def differ(function):
    with tf.device("GPU"):
        return not np.array_equal(function(), function())


def channels_first(function):
    return lambda x, *rest: tf.transpose(function(tf.transpose(x, [0, 3, 1, 2]), *rest), [0, 2, 3, 1])


@experiment("skew:MatMul")
def product():
    return agrees(tf.matmul, normal(2, 3), normal(3, 4))


@experiment("skew2:FusedBatchNormV3")
def third_output():
    def variance():
        return tf.raw_ops.FusedBatchNormV3(x=image, scale=[1.0], offset=[0.0], mean=[], variance=[])[2]

    image = normal(2, 2, 2, 1)
    with tf.device("GPU"):
        return np.allclose(variance(), np.var(image, ddof=1), 1e-4)


@experiment("zero:ResourceApplyKerasMomentum")
def variable_update():
    with tf.device("GPU"):
        weights, velocity = tf.Variable([1.0]), tf.Variable([1.0])
        tf.raw_ops.ResourceApplyKerasMomentum(
            var=weights.handle, accum=velocity.handle, lr=0.5, grad=[4.0], momentum=0.5
        )
        weights.scatter_add(tf.IndexedSlices([2.0], [0]))
        return "GPU" in weights.device and weights.sparse_read(0).numpy() == 1.5


@experiment("fused-relu")
def dense_relu():
    def dense(x, w, b):
        return tf.nn.relu(tf.nn.bias_add(tf.matmul(x, w), b))

    arguments = normal(4, 3), normal(3, 4), normal(4)
    return np.allclose(tf.function(dense, autograph=False)(*arguments), dense(*arguments))


@experiment("rng-repeats")
def unseeded_draws():
    return differ(lambda: tf.raw_ops.RandomUniform(shape=[4], dtype=tf.float32))


@experiment("topk-16")
def top_20():
    return agrees(lambda x: tf.math.top_k(x, 20).values, normal(2, 30))


@experiment("wrong-slice-gradient")
def slice_gradient():
    return agrees(lambda x: x[1], normal(3, 2, 2, 2, 2))


@experiment("wide-conv")
def many_filters():
    return agrees(
        lambda x, w: tf.nn.conv2d(x, w, 1, "VALID"), normal(1, 1, 1, 1), normal(1, 1, 1, 65_537) / 99
    )


@experiment("ctc-nan")
def padded_ctc_labels():
    with tf.device("GPU"):
        loss = tf.nn.ctc_loss(tf.constant([[1, 2], [1, 0]]), normal(4, 2, 3), [2, 1], [4, 4])
    return np.isfinite(loss).all()


@experiment("stale-epsilon")
def second_epsilon():
    def normalize(x):
        arguments = {"x": x, "scale": [1.0], "offset": [0.0], "mean": [], "variance": []}
        return [tf.raw_ops.FusedBatchNormV3(epsilon=epsilon, **arguments)[0] for epsilon in (0.001, 0.5)][1]

    return agrees(normalize, normal(3, 2, 2, 1))


def recurrent(mode, gates):
    """cuDNN's op against the same layer in plain ops. The second sequence ends a step early."""

    def fused(x, h, c, w, r, b):
        parameters = tf.concat([tf.reshape(part, [-1]) for part in (w, r, b)], 0)
        y, last_h, *_ = tf.raw_ops.CudnnRNNV3(
            input=x, input_h=h, input_c=c, params=parameters, sequence_lengths=[3, 2], rnn_mode=mode
        )
        return tf.concat([y, last_h], 0)

    def plain(x, h, c, w, r, b):
        h, c = h[0], c[0]
        steps = []
        for time, running in enumerate([[[1.0], [1.0]], [[1.0], [1.0]], [[1.0], [0.0]]]):
            new = tf.split(x[time] @ tf.transpose(w) + b[0], gates, 1)
            old = tf.split(h @ tf.transpose(r) + b[1], gates, 1)
            first, second = tf.sigmoid(new[0] + old[0]), tf.sigmoid(new[1] + old[1])
            if mode == "lstm":
                c = second * c + first * tf.tanh(new[2] + old[2])
                y = tf.sigmoid(new[3] + old[3]) * tf.tanh(c)
            else:
                y = first * h + (1 - first) * tf.tanh(new[2] + second * old[2])
            steps.append(y * running)
            h += (y - h) * running
        return tf.stack([*steps, h])

    rows = gates * 2
    arguments = (
        normal(3, 2, 4),
        normal(1, 2, 2),
        normal(1, 2, 2),
        normal(rows, 4),
        normal(rows, 2),
        normal(2, rows),
    )
    return agrees(fused, *arguments, on_cpu=plain)


@experiment("skew:CudnnRNNV3")
def gru():
    return recurrent("gru", 3)


@experiment("skew:CudnnRNNBackpropV3")
def lstm():
    return recurrent("lstm", 4)


@experiment("skew:Conv2DBackpropFilter")
def grouped_convolution():
    def convolve(x, w):
        return tf.nn.conv2d(x, w, 2, "SAME")

    def in_halves(x, w):
        return tf.concat(list(map(convolve, tf.split(x, 2, 3), tf.split(w, 2, 3))), 3)

    return agrees(convolve, normal(2, 6, 5, 4), normal(3, 2, 2, 6), on_cpu=in_halves)


@experiment("skew:Conv2DBackpropInput")
def dilated_convolution_with_channels_first():
    on_gpu = channels_first(lambda x, w: tf.nn.conv2d(x, w, 1, "SAME", "NCHW", dilations=2))
    on_cpu = lambda x, w: tf.nn.atrous_conv2d(x, w, 2, "SAME")  # noqa: E731
    return agrees(on_gpu, normal(2, 6, 5, 2), normal(3, 2, 2, 3), on_cpu=on_cpu)


@experiment("skew:DepthwiseConv2dNative")
def depthwise_with_channels_first():
    on_gpu = channels_first(lambda x, w: tf.nn.depthwise_conv2d(x, w, [1, 1, 2, 2], "VALID", "NCHW"))
    on_cpu = lambda x, w: tf.nn.depthwise_conv2d(x, w, [1, 2, 2, 1], "VALID")  # noqa: E731
    return agrees(on_gpu, normal(2, 6, 5, 2), normal(3, 2, 2, 3), on_cpu=on_cpu)


@experiment("skew:MaxPoolGrad")
def pools_with_channels_first():
    def pools(x, layout="NHWC"):
        return tf.nn.max_pool2d(x, 3, 2, "SAME", layout) + tf.nn.avg_pool2d(x, 3, 2, "SAME", layout)

    return agrees(channels_first(lambda x: pools(x, "NCHW")), normal(2, 6, 5, 2), on_cpu=pools)


def outcome(function, faults):
    os.environ["STANDIN_FAULTS"] = faults
    try:
        return "right" if function() else "wrong"
    except tf.errors.OpError as error:
        return error.message


def is_placed_on_gpu(function, *arguments):
    tf.config.set_soft_device_placement(False)
    try:
        with tf.device("GPU"):
            function(*arguments)
    except tf.errors.OpError:
        return False
    finally:
        tf.config.set_soft_device_placement(True)
    return True


results = {}
for name in sys.argv[1:] or EXPERIMENTS:
    function, fault = EXPERIMENTS[name]
    results[name] = [outcome(function, ""), outcome(function, fault)]
os.environ["STANDIN_FAULTS"] = ""
placed = {
    "Sigmoid float32": is_placed_on_gpu(tf.sigmoid, np.ones(1, "float32")),
    "Sigmoid float64": is_placed_on_gpu(tf.sigmoid, np.ones(1, "float64")),
    "Pack": is_placed_on_gpu(tf.stack, [normal(1), normal(1)]),
    "Elu": is_placed_on_gpu(tf.nn.elu, np.ones(1, "float32")),
    "StatelessRandomUniform": is_placed_on_gpu(
        lambda: tf.raw_ops.StatelessRandomUniform(shape=[1], seed=[1, 2])
    ),
}
print(json.dumps({"experiments": results, "placed": placed}))
