"""The calls that only the hunt tries. The rest are the sweep's, in guard/tfmetal_guard/checks/cases.

The guard keeps programs away from these kernels, or the call is one that no program is known to make and
that could cost a sound op its place on the GPU.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tfmetal_guard.checks import values
from tfmetal_guard.checks.cases.case import Case, Variable, case
from tfmetal_guard.checks.values import signed

from emulator.operations import gradients_of


@dataclass(frozen=True)
class Earlier:
    """An output of the plugin's kernel in the case before."""

    name: str


def _slopes(function: Callable[..., Any], arguments: list[Any], slope: Any) -> list[Any]:
    return [gradient.numpy() for gradient in gradients_of(function, arguments, slope)]


# ---- LSTM and GRU ----


def _keras_layer(
    mode: str, lengths: list[int], time_major: bool, x: Any, h: Any, c: Any, params: Any
) -> list[Any]:
    """What Keras means by cuDNN's op on a build without CUDA: the outputs, the last h and the last c."""
    gates, units = 4 if mode == "lstm" else 3, h.shape[-1]
    rows = gates * units
    w, r, input_bias, state_bias = tf.split(params, [rows * x.shape[-1], rows * units, rows, rows])
    outputs = []
    for time, step in enumerate(tf.unstack(x, axis=0 if time_major else 1)):
        new = tf.split(step @ tf.transpose(tf.reshape(w, [rows, -1])) + input_bias, gates, -1)
        old = tf.split(
            tf.reshape(h, [-1, units]) @ tf.transpose(tf.reshape(r, [rows, -1])) + state_bias, gates, -1
        )
        first, second = tf.sigmoid(new[0] + old[0]), tf.sigmoid(new[1] + old[1])
        running = tf.constant([[float(time < length)] for length in lengths])
        flat_h, flat_c = tf.reshape(h, [-1, units]), tf.reshape(c, [-1, units])
        if mode == "lstm":
            cell = second * flat_c + first * tf.tanh(new[2] + old[2])
            output = tf.sigmoid(new[3] + old[3]) * tf.tanh(cell)
            c += tf.reshape((cell - flat_c) * running, c.shape)
        else:
            output = first * flat_h + (1 - first) * tf.tanh(new[2] + second * old[2])
        h += tf.reshape((output - flat_h) * running, h.shape)
        outputs.append(output * running)
    return [tf.stack(outputs, 0 if time_major else 1), h, c]


def _recurrent_layer(mode: str, label: str, changes: dict[str, Any]) -> Iterator[Case]:
    lengths, time_major = changes.get("lengths"), changes.get("time_major", True)
    steps, batch, width, units = 3, 2, 4, 2
    rows = units * (4 if mode == "lstm" else 3)
    biases = [signed(rows) * changes.get(name, 0) for name in ("input_bias", "state_bias")]
    params = np.concatenate([signed(rows * (width + units)), *biases])
    state_shape = (1, batch, units) if time_major else (batch, 1, units)
    h, c = signed(2, *state_shape) * changes.get("state", 0)
    x = signed(steps, batch, width) if time_major else signed(batch, steps, width)

    layer = functools.partial(_keras_layer, mode, lengths or [steps] * batch, time_major)
    inputs = [x, h, c, params]
    arguments = {"input": x, "input_h": h, "input_c": c if mode == "lstm" else 0.0, "params": params}
    arguments["rnn_mode"] = mode
    version = "V3" if lengths else ""
    if lengths:
        arguments.update(sequence_lengths=lengths, time_major=time_major)
    results = [result.numpy() for result in layer(*map(tf.constant, inputs))]
    ignored = () if mode == "lstm" else ("output_c", "input_c_backprop")
    yield Case(f"CudnnRNN{version}", f"{mode}, {label}", arguments, lambda: results, ignored)

    # The backward kernel takes over what the forward kernel has put out.
    slopes = [signed(*result.shape) for result in results]
    slopes[1] *= changes.get("state_slope", 0)
    slopes[2] *= changes.get("state_slope", 0) * (mode == "lstm")
    arguments = {
        **arguments,
        **dict(zip(("output_backprop", "output_h_backprop", "output_c_backprop"), slopes)),
    }
    handed_on = ["output", "output_h", "output_c", "reserve_space"]
    arguments.update(
        {name: Earlier(name) for name in ([*handed_on, "host_reserved"] if lengths else handed_on)}
    )
    expected = functools.partial(_slopes, layer, inputs, slopes)
    yield Case(f"CudnnRNNBackprop{version}", f"{mode}, {label}", arguments, expected, ignored)


def _recurrent() -> Iterator[Case]:
    variants: dict[str, dict[str, Any]] = {
        "no bias": {},
        "an input bias": {"input_bias": 1},
        "a recurrent bias": {"state_bias": 1},
        "an initial state": {"state": 1},
        "a slope for the last state": {"state_slope": 1},
        "whole sequences": {"lengths": [3, 3]},
        "whole sequences, batch first": {"lengths": [3, 3], "time_major": False},
        "a masked step": {"lengths": [3, 2]},
        "a masked step, batch first": {"lengths": [3, 2], "time_major": False},
    }
    for mode, (label, changes) in itertools.product(("lstm", "gru"), variants.items()):
        yield from _recurrent_layer(mode, label, changes)


# ---- Fused ops, which the plugin's graph pass makes ----


def _fused() -> Iterator[Case]:
    convolution = {"strides": [1] * 4, "padding": "VALID", "host_args": []}
    for activation in ("", "Relu", "Relu6"):
        x, weights, bias = signed(2, 3) * 9, signed(3, 4), signed(4)
        limits = {"": (-np.inf, np.inf), "Relu": (0, np.inf), "Relu6": (0, 6)}[activation]
        result = np.clip(x @ weights + bias, *limits)
        fused = {"args": [bias], "fused_ops": ["BiasAdd", activation] if activation else ["BiasAdd"]}
        label = "+".join(fused["fused_ops"])
        yield Case("_FusedMatMul", label, {"a": x, "b": weights, **fused}, functools.partial(list, [result]))
        arguments = {"input": x[None, None], "filter": weights[None, None], **convolution, **fused}
        yield Case("_FusedConv2D", label, arguments, functools.partial(list, [result[None, None]]))


# ---- Corners ----


def _corners() -> Iterator[Case]:
    table = Variable(signed(4, 3))
    yield case("RngReadAndSkip", resource=Variable(np.array([5, 6, 7])), alg=1, delta=np.uint64(4))
    yield case(
        "ResourceGather", "batch_dims", resource=table, indices=[[2]] * 4, dtype=tf.float32, batch_dims=1
    )
    pairs = [[0, 1], [3, 2]]
    yield case(
        "ResourceScatterAdd", "a matrix of rows", resource=table, indices=pairs, updates=signed(2, 2, 3)
    )
    yield case("BiasAdd", "NCHW, rank 2", value=signed(2, 2), bias=signed(2), data_format="NCHW")
    yield case("BiasAddGrad", "NCHW, rank 2", out_backprop=signed(2, 2), data_format="NCHW")
    yield case("MatMul", "no inner dimension", a=signed(2, 0), b=signed(0, 2))
    yield case("L2Loss", "no rows", t=signed(0, 3))
    yield case("Max", "no rows", input=signed(0, 3), reduction_indices=[0])


def every() -> Iterator[Case]:
    values.restart()
    for group in (_recurrent, _fused, _corners):
        yield from group()
