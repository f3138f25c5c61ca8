"""cuDNN's LSTM and GRU ops, which Keras asks of any GPU: one layer, in one direction."""

import numpy as np

from standin_metal.call import Refusal

OPS = tuple(f"CudnnRNN{kind}{version}" for kind in ("", "Backprop") for version in ("", "V2", "V3"))


def _sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def _lstm_step(from_input, from_state, h, c):
    """The new h and c, and a function from their slopes to those of the four arguments."""
    gates = np.split(from_input + from_state, 4, axis=1)
    admit, keep, emit = _sigmoid(gates[0]), _sigmoid(gates[1]), _sigmoid(gates[3])
    candidate = np.tanh(gates[2])
    new_c = keep * c + admit * candidate
    squashed = np.tanh(new_c)

    def backward(d_h, d_c):
        d_c = d_c + d_h * emit * (1 - squashed**2)
        d_gates = np.hstack(
            [
                d_c * candidate * admit * (1 - admit),
                d_c * c * keep * (1 - keep),
                d_c * admit * (1 - candidate**2),
                d_h * squashed * emit * (1 - emit),
            ]
        )
        return d_gates, d_gates, 0, d_c * keep

    return emit * squashed, new_c, backward


def _gru_step(from_input, from_state, h, c):
    """As `_lstm_step`. The update gate comes first: Keras swaps it with the reset gate only for CUDA."""
    inputs, states = np.split(from_input, 3, axis=1), np.split(from_state, 3, axis=1)
    update = _sigmoid(inputs[0] + states[0])
    reset = _sigmoid(inputs[1] + states[1])
    candidate = np.tanh(inputs[2] + reset * states[2])

    def backward(d_h, d_c):
        d_candidate = d_h * (1 - update) * (1 - candidate**2)
        d_update = d_h * (h - candidate) * update * (1 - update)
        d_reset = d_candidate * states[2] * reset * (1 - reset)
        d_input = np.hstack([d_update, d_reset, d_candidate])
        d_state = np.hstack([d_update, d_reset, d_candidate * reset])
        return d_input, d_state, d_h * update, d_c

    return update * h + (1 - update) * candidate, c, backward


class _Layer:
    """The forward pass, which keeps what the backward pass needs."""

    def __init__(self, call):
        mode = call.attr["rnn_mode"].s
        if mode not in (b"lstm", b"gru") or call.attr["direction"].s != b"unidirectional":
            raise Refusal("The stand-in has only the LSTM and the GRU that Keras uses.")
        self.is_lstm = mode == b"lstm"
        self._is_v3 = call.op.endswith("V3")
        self._batch_major = self._is_v3 and not call.attr["time_major"].b

        self._x = self.swap_if_batch_major(call.input(0).astype(np.float64))
        steps, batch, width = self._x.shape
        self.state_shape = call.input(1).shape
        units = self.state_shape[-1]
        rows = units * (4 if self.is_lstm else 3)
        ends = np.cumsum([rows * width, rows * units, rows])
        w, r, input_bias, state_bias = np.split(call.input(3).astype(np.float64), ends)
        self._w, self._r = w.reshape(rows, width), r.reshape(rows, units)

        lengths = call.input(4) if self._is_v3 else np.full(batch, steps)
        step = _lstm_step if self.is_lstm else _gru_step
        h = call.input(1).astype(np.float64).reshape(batch, units)
        c = call.input(2).astype(np.float64).reshape(batch, units) if self.is_lstm else np.zeros_like(h)
        self.outputs = np.zeros((steps, batch, units))
        self._history = []
        for time in range(steps):
            running = (time < lengths)[:, None]
            from_input = self._x[time] @ self._w.T + input_bias
            new_h, new_c, backward = step(from_input, h @ self._r.T + state_bias, h, c)
            self._history.append((running, h, backward))
            self.outputs[time] = new_h * running
            h, c = np.where(running, new_h, h), np.where(running, new_c, c)
        self.h, self.c = h, c

    def swap_if_batch_major(self, sequence):
        return sequence.swapaxes(0, 1) if self._batch_major else sequence

    def backward(self, call):
        """The slopes of the input, the first h, the first c and the parameters."""
        first = 8 if self._is_v3 else 7
        d_outputs = self.swap_if_batch_major(call.input(first).astype(np.float64))
        d_h = call.input(first + 1).astype(np.float64).reshape(self.h.shape)
        d_c = np.zeros_like(d_h)
        if self.is_lstm:
            d_c += call.input(first + 2).astype(np.float64).reshape(self.h.shape)

        d_x, d_w, d_r = np.zeros_like(self._x), np.zeros_like(self._w), np.zeros_like(self._r)
        d_input_bias, d_state_bias = np.zeros((2, len(self._w)))
        for time in reversed(range(len(self._x))):
            running, h, backward = self._history[time]
            d_input, d_state, d_old_h, d_old_c = backward((d_h + d_outputs[time]) * running, d_c * running)
            d_x[time] = d_input @ self._w
            d_w += d_input.T @ self._x[time]
            d_r += d_state.T @ h
            d_input_bias += d_input.sum(0)
            d_state_bias += d_state.sum(0)
            d_h = np.where(running, d_old_h + d_state @ self._r, d_h)
            d_c = np.where(running, d_old_c, d_c)

        d_parameters = np.concatenate([d_w.ravel(), d_r.ravel(), d_input_bias, d_state_bias])
        d_c = d_c.reshape(self.state_shape) if self.is_lstm else np.zeros(call.input(2).shape)
        return self.swap_if_batch_major(d_x), d_h.reshape(self.state_shape), d_c, d_parameters


def run(call):
    layer = _Layer(call)
    if "Backprop" in call.op:
        call.set_outputs(*layer.backward(call))
        return
    h = layer.h.reshape(layer.state_shape)
    c = layer.c.reshape(layer.state_shape) if layer.is_lstm else 0
    reserved = [np.empty(0)] * (call.output_count - 3)
    call.set_outputs(layer.swap_if_batch_major(layer.outputs), h, c, *reserved)
