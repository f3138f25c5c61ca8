"""Kernels in NumPy, for what Apple's plugin can run and TensorFlow's CPU cannot."""

import numpy as np

from standin_metal import convolution, emulated, recurrent


def for_node(node):
    """The function that runs the node, or None if the CPU's kernel will do."""
    if emulated.has_kernel(node.op):
        return emulated.run
    channels_first = "data_format" in node.attr and node.attr["data_format"].s == b"NCHW"
    if node.op in recurrent.OPS:
        return recurrent.run
    if node.op in ("_FusedMatMul", "_FusedBatchMatMulV2"):
        return _fused_product
    if channels_first and node.op == "_FusedConv2D":
        return _fused_convolution
    if node.op in ("Conv2DBackpropInput", "Conv2DBackpropFilter"):
        return convolution.convolve
    if channels_first and node.op in convolution.CONVOLUTIONS:
        return convolution.convolve
    if channels_first and node.op in convolution.POOLS:
        return convolution.pool
    return None


def _activate(call, values):
    fused = call.attr["fused_ops"].list.s
    if b"Relu" in fused:
        return np.maximum(values, 0)
    if b"Relu6" in fused:
        return np.clip(values, 0, 6)
    return values


def product_plus_bias(call):
    flags = ("transpose_a", "transpose_b") if call.op == "_FusedMatMul" else ("adj_x", "adj_y")
    factors = []
    for index, flag in enumerate(flags):
        factor = call.input(index)
        factors.append(factor.swapaxes(-1, -2) if call.attr[flag].b else factor)
    return factors[0] @ factors[1] + call.input(2)


def _fused_product(call):
    call.set_outputs(_activate(call, product_plus_bias(call)))


def _fused_convolution(call):
    windows = convolution.Windows(call)
    output = windows.forward(windows.to_channels_last(call.input(0)), call.input(1)) + call.input(2)
    call.set_outputs(windows.to_own_layout(_activate(call, output)))
