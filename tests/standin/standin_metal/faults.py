"""Imitations of faults. Each function gets the call and the sound kernel."""

import os
import sys

import numpy as np

from standin_metal import emulated, kernels, switches

_FAULTS = {}  # by op: [(name, function)]


def for_op(op):
    """Those that are on. Apple's own kernels need no imitation of themselves."""
    needless = switches.RELEASE["emulated_faults"] if emulated.is_on() else ()
    return [
        function for name, function in _FAULTS.get(op, []) if switches.is_on(name) and name not in needless
    ]


def _fault(name, *ops):
    def register(function):
        for op in ops:
            _FAULTS.setdefault(op, []).append((name, function))
        return function

    return register


@_fault("fused-relu", "_FusedMatMul", "_FusedBatchMatMulV2")
def _drop_relu(call, sound):
    call.set_outputs(kernels.product_plus_bias(call))


@_fault("rng-repeats", "RandomUniform")
def _repeat_always(call, sound):
    seed = [call.attr["seed"].i, call.attr["seed2"].i]
    if not any(seed):
        seed = [os.getpid(), call.kernel_address]
    random = np.random.default_rng([number % 2**64 for number in seed])
    call.set_outputs(random.random(tuple(call.input(0)), np.float32))


@_fault("topk-16", "TopKV2")
def _stop_at_16(call, sound):
    k = int(call.input(1))
    values = call.input(0)
    sound(call)
    for index in range(2):
        output = call.output(index)
        if k > 16 and not np.may_share_memory(output, values):
            output.reshape(-1, k)[:, 16:] = 0


_FIRST_EPSILONS = {}  # as in the plugin's cache of graphs, which lasts as long as the process


@_fault("stale-epsilon", "FusedBatchNormV3")
def _normalize_with_first_epsilon(call, sound):
    x, scale, offset = call.input(0), call.input(1), call.input(2)
    is_training, layout = call.attr["is_training"].b, call.attr["data_format"].s
    key = (x.shape, x.dtype, is_training, layout, f"{call.attr['exponential_avg_factor'].f:f}")
    epsilon = _FIRST_EPSILONS.setdefault(key, call.attr["epsilon"].f)
    sound(call)
    if epsilon == call.attr["epsilon"].f or not call.output(0).size:
        return
    mean, variance = (call.output(3), call.output(4)) if is_training else (call.input(3), call.input(4))
    channels = layout.index(b"C")
    y = np.moveaxis(call.output(0).reshape(x.shape), channels, -1)
    y[...] = (np.moveaxis(x, channels, -1) - mean) / np.sqrt(variance + epsilon) * scale + offset


@_fault("wrong-slice-gradient", "StridedSliceGrad")
def _copy_into_every_row(call, sound):
    shape = tuple(call.input(0))
    sound(call)
    gradient = call.output(0)
    if not gradient.size or call.attr["ellipsis_mask"].i or call.attr["new_axis_mask"].i:
        return
    indexed = tuple(axis for axis in range(len(shape)) if call.attr["shrink_axis_mask"].i >> axis & 1)
    gradient = gradient.reshape(shape)
    gradient[...] = gradient.sum(indexed, keepdims=True)


@_fault("wide-conv", "Conv2D")
def _wrap_filter_index(call, sound):
    limit = 2**16
    filters = call.input(1).shape[-1]
    sound(call)
    if filters > limit and call.attr["data_format"].s == b"NHWC":
        output = call.output(0).reshape(-1, filters)
        for start in range(limit, filters, limit):
            beyond = output[:, start : start + limit]
            output[:, : beyond.shape[1]] = beyond
            beyond[...] = 0


def _is_in_ctc_loss(call):
    """In a graph the node's name tells. An eager op is called from TensorFlow's ctc_ops.py."""
    if "ctc" in call.node.name.lower():
        return True
    for frame in sys._current_frames().values():
        while frame:
            if frame.f_code.co_name == "ctc_state_log_probs":
                return True
            frame = frame.f_back
    return False


@_fault("ctc-nan", "OneHot")
def _spoil_padded_labels(call, sound):
    """The report names no kernel. This one is chosen as it sees the labels' lengths, in ctc_loss."""
    sound(call)
    if call.attr["axis"].i == 0 and _is_in_ctc_loss(call):
        lengths = call.input(0)
        longest = int(call.input(1)) - 1
        call.output(0).reshape(-1, lengths.size)[:, lengths.ravel() < longest] = np.nan


# Apple's plugin is not known to have the two faults below. They test the checks, and no cure.

_HAS_CONVOLVED = []


@_fault("late", "Conv2D")
def _note_convolution(call, sound):
    _HAS_CONVOLVED.append(True)
    sound(call)


@_fault("late", "MaxPool")
def _double_after_convolution(call, sound):
    sound(call)
    if _HAS_CONVOLVED:
        call.output(0)[...] *= 2


@_fault("one-shape", "Tanh")
def _double_one_shape(call, sound):
    shape = call.input(0).shape
    sound(call)
    if shape == (6, 8):
        call.output(0)[...] *= 2
