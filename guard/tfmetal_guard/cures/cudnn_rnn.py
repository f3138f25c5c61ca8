"""The CudnnRNN ops as a loop on the CPU, which has no kernel for them.

This serves whatever reaches the op other than through a Keras layer: Sonnet, the old CuDNN layers, and
models that were saved on a GPU.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from typing import Any, Iterator

import tensorflow as tf

from .. import graphs, nodes, ops, placement, seams

_FORWARD = ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
_BACKWARD = ("CudnnRNNBackprop", "CudnnRNNBackpropV2", "CudnnRNNBackpropV3")
_DIFFERENTIABLE = ("input", "input_h", "input_c", "params")
_OUTPUT_GRADIENTS = ("output_backprop", "output_h_backprop", "output_c_backprop")
_SUPPORTED = {"direction": "unidirectional", "input_mode": "linear_input", "dropout": 0, "num_proj": 0}

_kernel_is_allowed = contextvars.ContextVar("kernel_is_allowed", default=False)


@contextlib.contextmanager
def allowing_kernel(is_allowed: bool = True) -> Iterator[None]:
    """Within this block the op is known to be right on the GPU."""
    token = _kernel_is_allowed.set(is_allowed)
    try:
        yield
    finally:
        _kernel_is_allowed.reset(token)


def kernel_is_allowed() -> bool:
    return _kernel_is_allowed.get()


@functools.lru_cache(maxsize=None)
def install() -> None:
    def unless_allowed(op_type: str, arguments: dict[str, Any]) -> Any:
        return NotImplemented if kernel_is_allowed() else _build(op_type, arguments)

    def rewrite_stored(graph: Any) -> None:
        # Keras 2 saves a fused version of a layer beside a standard one, and marks both like this.
        versions = [function for function in graph.library.function if "go_backwards" in function.attr]
        spare = graphs.reachable(graph, versions)
        nodes.rewrite(graph, _FORWARD + _BACKWARD, functools.partial(_choose_for_node, spare))

    ops.rewrite(_FORWARD + _BACKWARD, unless_allowed)
    graphs.on_load(rewrite_stored)
    graphs.on_save(rewrite_stored)  # or no machine without a GPU could run the model

    # Only the two ops that Keras uses are ever allowed.
    for version in ("", "V3"):
        seams.wraps_gradient(f"CudnnRNN{version}")(_differentiate_with_kernel)
        seams.wraps_gradient(f"CudnnRNNBackprop{version}")(_differentiate_twice)


def _differentiate_with_kernel(original: Any, op: Any, *gradients: Any) -> Any:
    with allowing_kernel():
        return original(op, *gradients)


def _differentiate_twice(original: None, op: Any, *gradients: Any) -> list[Any]:
    """The kernel's gradient has no gradient, as a gradient penalty needs. The loop's has."""
    arguments = nodes.arguments_of(op)
    names = (*_DIFFERENTIABLE, *_OUTPUT_GRADIENTS)
    # Two arguments may be one tensor, and each needs its own gradient.
    sources = {name: tf.identity(arguments[name]) for name in names}
    with tf.GradientTape() as tape:
        tape.watch(sources)
        results = _backward({**arguments, **sources}, update_gate_first=True)
    found = tape.gradient(results, sources, output_gradients=list(gradients))
    return [found.get(name) for name in ops.input_names(op.type)]


def _build(op_type: str, arguments: dict[str, Any], update_gate_first: bool = False) -> list[tf.Tensor]:
    _require_supported(arguments)
    if op_type in _BACKWARD:
        return _backward(arguments, update_gate_first)
    reserved = [tf.zeros([0], arguments["input"].dtype), tf.zeros([0], tf.int8)]  # for the kernel's gradient
    return _forward(arguments, update_gate_first) + reserved[: 1 if op_type == "CudnnRNN" else 2]


def _require_supported(arguments: dict[str, Any]) -> None:
    settings = {name: arguments.get(name, value) for name, value in _SUPPORTED.items()}
    settings = {
        name: value.decode() if isinstance(value, bytes) else value for name, value in settings.items()
    }
    if settings != _SUPPORTED or _mode(arguments) not in ("lstm", "gru"):
        raise ValueError(
            "tfmetal guard: this CudnnRNN op is not a plain LSTM or GRU in one direction, and neither "
            "Apple's plugin nor the CPU can compute it. Build the layer from keras.layers.LSTM, GRU or "
            "SimpleRNN, with keras.layers.Bidirectional for two directions."
        )


def _mode(arguments: dict[str, Any]) -> str:
    return str(tf.compat.as_str(arguments["rnn_mode"]))


def _forward(arguments: dict[str, Any], update_gate_first: bool) -> list[tf.Tensor]:
    """The outputs, the last h and the last c."""
    is_lstm = _mode(arguments) == "lstm"
    is_time_major = arguments.get("time_major", True)
    with placement.on_cpu():
        x = tf.ensure_shape(arguments["input"], [None, None, None])
        if not is_time_major:
            x = tf.transpose(x, [1, 0, 2])
        steps, batch, width = tf.unstack(tf.shape(x))
        state_shape = tf.shape(arguments["input_h"])
        units = state_shape[-1]
        h = tf.reshape(arguments["input_h"], [batch, units])  # this fails for more than one layer
        c = tf.reshape(arguments["input_c"], [batch, units]) if is_lstm else tf.zeros_like(h)

        rows = units * (4 if is_lstm else 3)
        parts = tf.split(tf.reshape(arguments["params"], [-1]), [rows * width, rows * units, rows, rows])
        kernel, recurrent_kernel = tf.reshape(parts[0], [rows, width]), tf.reshape(parts[1], [rows, units])
        from_inputs = tf.matmul(x, kernel, transpose_b=True) + parts[2]
        lengths = arguments.get("sequence_lengths", tf.fill([batch], steps))
        is_running = tf.range(steps)[:, None, None] < tf.reshape(lengths, [1, batch, 1])

        def step(state: Any, inputs: Any) -> Any:
            from_input, is_active = inputs
            from_state = tf.matmul(state[0], recurrent_kernel, transpose_b=True) + parts[3]
            if is_lstm:
                new_state = _lstm_step(from_input + from_state, state[1])
            else:
                new_state = (_gru_step(from_input, from_state, state[0], update_gate_first), state[1])
            kept = [tf.where(is_active, new, old) for new, old in zip(new_state, state)]
            return tuple(tf.ensure_shape(new, old.shape) for new, old in zip(kept, state))

        all_h, all_c = tf.scan(step, (from_inputs, is_running), (h, c))
        outputs = tf.where(is_running, all_h, tf.zeros_like(all_h))
        if not is_time_major:
            outputs = tf.transpose(outputs, [1, 0, 2])
        last_c = tf.reshape(all_c[-1], state_shape) if is_lstm else tf.zeros([], x.dtype)
        return [outputs, tf.reshape(all_h[-1], state_shape), last_c]


def _lstm_step(gates: tf.Tensor, c: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    input_gate, forget_gate, candidate, output_gate = tf.split(gates, 4, axis=1)
    c = tf.sigmoid(forget_gate) * c + tf.sigmoid(input_gate) * tf.tanh(candidate)
    return tf.sigmoid(output_gate) * tf.tanh(c), c


def _gru_step(
    from_input: tf.Tensor, from_state: tf.Tensor, h: tf.Tensor, update_gate_first: bool
) -> tf.Tensor:
    inputs, states = tf.split(from_input, 3, axis=1), tf.split(from_state, 3, axis=1)
    first, second = tf.sigmoid(inputs[0] + states[0]), tf.sigmoid(inputs[1] + states[1])
    update, reset = (first, second) if update_gate_first else (second, first)
    return update * h + (1 - update) * tf.tanh(inputs[2] + reset * states[2])


def _backward(arguments: dict[str, Any], update_gate_first: bool) -> list[tf.Tensor]:
    """The gradients of the input, the first h, the first c and the parameters."""
    sources = {name: tf.identity(arguments[name]) for name in _DIFFERENTIABLE}
    count = 3 if _mode(arguments) == "lstm" else 2  # a GRU has no c
    with tf.GradientTape() as tape:
        tape.watch(sources)
        outputs = _forward({**arguments, **sources}, update_gate_first)[:count]
    output_gradients = [arguments[name] for name in _OUTPUT_GRADIENTS[:count]]
    found = tape.gradient(outputs, sources, output_gradients, unconnected_gradients="zero")
    return [found[name] for name in _DIFFERENTIABLE]


_BUILDS = {order: functools.partial(_build, update_gate_first=order) for order in (False, True)}


def _choose_for_node(spare: set[str], node: Any, body: nodes.Body) -> Any:
    if body.function is not None and body.function.signature.name in spare:
        return None
    if "rnn_mode" not in node.attr or node.attr["rnn_mode"].s != b"gru":
        return _BUILDS[False]
    return _BUILDS[_has_update_gate_first(node, body)]


def _has_update_gate_first(gru: Any, body: nodes.Body) -> bool:
    """cuDNN has the reset gate first. Keras swaps its own order to that only in a build for CUDA."""
    source = gru.input[3]  # the parameters, joined from the pieces of Keras's kernel
    node = body.producer(source)
    while node is not None and node.op in ("ConcatV2", "Identity", "Reshape", "Transpose"):
        source = node.input[0]
        node = body.producer(source)
    if node is None or node.op != "Split":
        raise ValueError(
            "tfmetal guard: this model has a GRU that was exported for a GPU alone, and its graph does not "
            "show the order of its gates. Load the model's .keras or .h5 file instead, or export it again "
            "from that file, here or on a CPU."
        )
    return not source.endswith(":1")
