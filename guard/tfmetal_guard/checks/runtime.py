"""What TensorFlow's runtime asks of a device besides its kernels: copies, events, callbacks and threads."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from .compare import GRAPH, difference, expect, modes
from .outcome import Fault
from .values import Array, signed

_THREADS = 8


def check_copies() -> str:
    """A graph's copies are asynchronous. If an event fires early, a device reads memory that is not ready."""
    rounds = 6
    device = "GPU" if tf.config.list_logical_devices("GPU") else "CPU"

    def back_and_forth(x: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        for _ in range(rounds):
            with tf.device(device):
                x = tf.matmul(x, weights)
            with tf.device("CPU"):
                x = tf.reverse(x, [0])
        return x

    # Each product only moves the columns along, so the result is exact and every round shows in it.
    weights = tf.constant(np.roll(np.eye(256, dtype="float32"), 1, axis=1))
    batches = [signed(512, 256) for _ in range(3)]
    for mode, run in modes(back_and_forth).items():
        results = [run(tf.constant(batch), weights) for batch in batches]  # none is waited for
        for result, batch in zip(results, batches):
            expect("a tensor that crosses between devices", result, np.roll(batch, rounds, axis=1), mode)
    return "tensors arrive whole and in order between the devices, eagerly and in graph mode"


def check_parallel_stack() -> str:
    """TensorFlow splits this op into two of the plugin's, which write into one buffer."""
    groups = [list(signed(3, 2, 4)), list(signed(2, 5))]
    stack_each = modes(lambda groups: [tf.parallel_stack(group) for group in groups])[GRAPH]
    for stacked, group in zip(stack_each(tf.nest.map_structure(tf.constant, groups)), groups):
        wrong = difference(stacked, np.stack(group))
        if wrong:
            raise Fault(f"tf.parallel_stack {wrong}", ["ParallelConcat"])
    return "tf.parallel_stack agrees with NumPy"


def check_py_function() -> str:
    """A graph calls back into Python, which runs ops of its own, and waits for their results."""

    def square(x: tf.Tensor) -> tf.Tensor:
        return x * x

    def value_and_gradient(x: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(x)
            squares = tf.py_function(square, [2 * x], tf.float32)
        return [squares, tape.gradient(squares, x), tf.numpy_function(np.negative, [squares], tf.float32) + x]

    x = signed(4, 8)
    squares, gradient, negated = modes(value_and_gradient)[GRAPH](tf.constant(x))
    expect("tf.py_function", squares, 4 * x**2, GRAPH)
    expect("the gradient of tf.py_function", gradient, 8 * x, GRAPH)
    expect("tf.numpy_function", negated, x - 4 * x**2, GRAPH)
    return "tf.py_function, its gradient and tf.numpy_function are right inside a graph"


def check_threads() -> str:
    """The threads share the kernels, and the plugin's caches of them, as a server's requests do."""
    weights = signed(16, 8)
    one = tf.constant(1.0)
    calls = 5
    batches = [signed(4, 16) for _ in range(_THREADS)]

    def layer(x: tf.Tensor) -> tf.Tensor:
        return tf.tanh(tf.matmul(x, weights) / 8)

    def serve(number: int, batch: Array) -> None:
        # TensorFlow can hand one thread's shape to another's op.
        shape = tf.constant([number])
        for _ in range(10 * calls):
            if tf.fill(shape, one).shape != [number]:
                raise Fault(f"tf.fill in one of {_THREADS} threads has another's shape", is_eager=True)
        expected = np.tanh(batch.astype("float64") @ weights / 8)
        for _ in range(calls):
            for mode, run in runs.items():
                expect(f"one of {_THREADS} threads", run(tf.constant(batch)), expected, mode)

    runs = modes(layer)
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(serve, range(1, _THREADS + 1), batches))
    return f"{_THREADS} threads at once each get their own results, eagerly and in graph mode"
