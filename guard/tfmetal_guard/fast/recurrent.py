"""A masked LSTM and a GRU on the plugin's fused kernel, by asking it only for what it gets right.

The kernel ignores a mask, misplaces a GRU's biases, and has wrong gradients for some states. So it gets no
mask, no GRU bias and no state of the program's, and only its sequence of outputs is read. Any call that does
not fit goes to the cure, which runs it on the CPU.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from .. import placement
from ..cures import cudnn_rnn, recurrent
from .context import in_keras_step, is_plain_input, may_fuse
from .kernels import is_on

_SHUT = 40.0  # its sigmoid is exactly 1


def fits(kind: str, layer: Any, inputs: Any, mask: Any, training: Any) -> bool:
    """For a layer whose settings suit the kernel, and a call with no initial state."""
    if not in_keras_step() or not may_fuse() or layer.stateful or layer.return_state:
        return False
    if not is_plain_input(inputs) or inputs.shape.rank != 3 or inputs.shape[-1] is None:
        return False
    if inputs.dtype != tf.float32 or layer.cell.compute_dtype != "float32":
        return False
    if mask is not None and not (isinstance(mask, tf.Tensor) and mask.shape.rank == 2):
        return False
    if "CPU" in layer.cell.kernel.handle.device or "CPU" in tf.constant(0).device:  # the program's choice
        return False
    if kind == "lstm":  # without a mask, Keras uses the kernel by itself
        return mask is not None and not recurrent.is_always_on_cpu("lstm") and is_on("recurrent-mask")
    # An infinite input would make the added unit NaN. In training it does that to Keras's weights too.
    if training is not True or not is_on("gru"):
        return False
    return (mask is None and not layer.go_backwards) or is_on("recurrent-mask")


def run(kind: str, layer: Any, inputs: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """The layer's output. The inputs have had their dropout."""
    cell = layer.cell
    weights = [tf.convert_to_tensor(each) for each in (cell.kernel, cell.recurrent_kernel, cell.bias)]
    unmasked = _lstm if kind == "lstm" else _gru
    if mask is None and not layer.go_backwards:
        outputs = unmasked(inputs, *weights)
        if layer.return_sequences:
            return tf.slice(outputs, [0, 0, 0], [-1, -1, cell.units])
        return outputs[:, -1, : cell.units]

    sources, results = _plan_steps(layer, inputs, mask)
    shape = tf.shape(inputs)
    moved = _take_steps(inputs, sources)
    outputs = unmasked(tf.reshape(moved, [shape[0], shape[1], inputs.shape[-1]]), *weights)
    # Before its first step, a sequence has the output 0.
    outputs = _take_steps(tf.pad(outputs, [[0, 0], [1, 0], [0, 0]]), results)
    if kind == "gru":
        outputs = tf.slice(outputs, [0, 0], [-1, cell.units])
    leading_axes = 2 if layer.return_sequences else 1
    outputs = tf.reshape(outputs, [*(shape[axis] for axis in range(leading_axes)), cell.units])
    outputs.set_shape([*inputs.shape[:leading_axes], cell.units])
    return outputs


def _plan_steps(layer: Any, inputs: tf.Tensor, mask: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
    """Each sequence's real steps move to its front, where the padding after them cannot affect them.

    Returns which step of the batch goes to each place, and at which place each of the layer's outputs is.
    """
    batch, length = tf.shape(inputs)[0], tf.shape(inputs)[1]
    with placement.on_cpu():
        if mask is None:
            is_real = tf.ones([batch, length], tf.int32)
        else:
            is_real = tf.broadcast_to(tf.cast(tf.cast(mask, tf.bool), tf.int32), [batch, length])
        if layer.go_backwards:
            is_real = tf.reverse(is_real, [1])
        order = tf.math.top_k(is_real, length).indices  # it keeps equal values in their order
        if layer.go_backwards:
            order = length - 1 - order

        places = tf.cumsum(is_real, 1)
        if layer.zero_output_for_mask:
            places *= is_real
        if not layer.return_sequences:
            places = places[:, -1:]
        sequence = tf.range(batch)[:, None]
        return tf.reshape(order + sequence * length, [-1]), tf.reshape(places + sequence * (length + 1), [-1])


def _take_steps(sequences: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    def gather(rows: tf.Tensor) -> Any:
        """TensorFlow's own gradient is sparse, and it warns as it makes that dense."""
        count = tf.shape(rows)[0]
        return tf.gather(rows, indices), lambda slope: tf.math.unsorted_segment_sum(slope, indices, count)

    return tf.custom_gradient(gather)(tf.reshape(sequences, [-1, sequences.shape[-1]]))


def _lstm(inputs: tf.Tensor, kernel: tf.Tensor, recurrent_kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    state = tf.zeros([tf.shape(inputs)[0], 1, recurrent_kernel.shape[0]])
    return _kernel("lstm", inputs, state, [kernel, recurrent_kernel], [tf.zeros(bias.shape), bias])


def _gru(inputs: tf.Tensor, kernel: tf.Tensor, recurrent_kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    """The biases become the weights of one more input and one more unit, which are always 1.

    That unit starts at 1, and its update gate is shut. It is the last of each output.
    """
    width, units = kernel.shape[0], recurrent_kernel.shape[0]
    input_bias, recurrent_bias = tf.split(bias, 2)
    by_gate = tf.reshape(tf.concat([kernel, input_bias, recurrent_kernel, recurrent_bias], 0), [-1, 3, units])
    into_new_unit = np.zeros([width + units + 2, 3, 1], "float32")
    into_new_unit[width, 0] = _SHUT
    widened = tf.reshape(tf.concat([by_gate, into_new_unit], 2), [-1, 3 * (units + 1)])

    inputs = tf.pad(inputs, [[0, 0], [0, 0], [0, 1]], constant_values=1.0)
    state = tf.tile([[[0.0] * units + [1.0]]], [tf.shape(inputs)[0], 1, 1])
    matrices = tf.split(widened, [width + 1, units + 1])
    return _kernel("gru", inputs, state, matrices, [tf.zeros([6 * (units + 1)])])


def _kernel(
    kind: str, inputs: tf.Tensor, state: tf.Tensor, matrices: list[tf.Tensor], biases: list[tf.Tensor]
) -> tf.Tensor:
    parameters = tf.concat([*(tf.reshape(tf.transpose(each), [-1]) for each in matrices), *biases], 0)
    shape = tf.shape(inputs)
    with cudnn_rnn.allowing_kernel():
        outputs = tf.raw_ops.CudnnRNNV3(
            input=inputs,
            input_h=state,
            input_c=state if kind == "lstm" else 0.0,
            params=parameters,
            sequence_lengths=tf.fill(shape[:1], shape[1]),
            rnn_mode=kind,
            time_major=False,
        ).output
    outputs.set_shape([*inputs.shape[:2], state.shape[-1]])
    return outputs
