"""A matrix product or a convolution and its bias in one kernel, as the plugin's own graph pass would have it.

That pass is off because the plugin's fused product drops a ReLU. So only a convolution takes its ReLU along.
"""

from __future__ import annotations

import functools
from typing import Any, Collection

import tensorflow as tf
from tensorflow.python.framework import op_def_library, op_def_registry

from . import editing

_SHAPES = ("Shape", "ShapeN", "Size")
_SETTINGS = {
    "MatMul": ("transpose_a", "transpose_b"),
    "Conv2D": ("strides", "padding", "dilations", "data_format"),
}


def fuse(graph: Any) -> None:
    operations = editing.live_operations(graph)
    live = set(operations)
    for op in operations:
        if op.type in _SETTINGS and _fits(op):
            _fuse(op, live)


def _fits(op: tf.Operation) -> bool:
    weights = op.inputs[1].shape
    if op.outputs[0].dtype != tf.float32 or "CPU" in op.device:
        return False
    if not weights.is_fully_defined() or not weights.num_elements():
        return False
    if op.type == "MatMul":
        return not op.get_attr("transpose_a") and not op.get_attr("transpose_b")
    is_ungrouped = bool(op.inputs[0].shape[-1] == weights[-2])
    return is_ungrouped and op.get_attr("data_format") == b"NHWC" and op.get_attr("padding") != b"EXPLICIT"


def _only_reader(op: tf.Operation, live: Collection[tf.Operation]) -> tf.Operation | None:
    """The one op that needs these values, past any that reshape them."""
    readers = [each for each in op.outputs[0].consumers() if each in live and each.type not in _SHAPES]
    if len(readers) != 1 or "CPU" in readers[0].device:
        return None
    return _only_reader(readers[0], live) if readers[0].type in editing.RESHAPES else readers[0]


def _fuse(op: tf.Operation, live: Collection[tf.Operation]) -> None:
    add = _only_reader(op, live)
    if add is None or not _adds_bias(add, columns=op.inputs[1].shape[-1]):
        return
    absorbed, fused_ops = [add], ["BiasAdd"]
    activation = _only_reader(add, live)
    if op.type == "Conv2D" and activation is not None and activation.type == "Relu":
        absorbed, fused_ops = [add, activation], ["BiasAdd", "Relu"]

    with editing.in_place_of(op):
        bias = add.inputs[1] if add.inputs[1].shape.rank == 1 else tf.reshape(add.inputs[1], [-1])
        editing.replace(op, _build(op, bias, fused_ops))
    for each in absorbed:
        editing.replace(each, each.inputs[0])


def _adds_bias(op: tf.Operation, columns: int) -> bool:
    """Attention's bias has an axis for the heads, and is added once the product has it too."""
    if op.type != "AddV2" and (op.type != "BiasAdd" or op.get_attr("data_format") != b"NHWC"):
        return False
    values, bias = op.inputs
    is_weight = editing.source_of(bias).op.type == "ReadVariableOp"
    if not is_weight or bias.shape.num_elements() != columns or not bias.shape.rank:
        return False
    return (
        values.shape.rank is not None and values.shape.as_list()[-bias.shape.rank :] == bias.shape.as_list()
    )


def _build(op: tf.Operation, bias: tf.Tensor, fused_ops: list[str]) -> tf.Tensor:
    definition = op_def_registry.get(f"_Fused{op.type}")
    first, second, *lists = (each.name for each in definition.input_arg)
    arguments: dict[str, Any] = {
        each.name: None for each in definition.attr if each.HasField("default_value")
    }
    arguments.update({name: op.get_attr(name) for name in _SETTINGS[op.type]})
    arguments.update({first: op.inputs[0], second: op.inputs[1], "args": [bias], "fused_ops": fused_ops})
    if "host_args" in lists:  # newer releases no longer infer the count
        arguments.update(host_args=[], num_args=1)
        del arguments["num_host_args"]
    return op_def_library.apply_op(definition.name, name="Fused", **arguments)


def install() -> None:
    """TensorFlow differentiates any function that is called under a tape, even that of `predict`."""
    for op_type in _SETTINGS:
        tf.RegisterGradient(f"_Fused{op_type}")(functools.partial(_differentiate, op_type))


def _differentiate(op_type: str, op: Any, gradient: tf.Tensor) -> Any:
    if b"Relu" in op.get_attr("fused_ops"):
        gradient = tf.raw_ops.ReluGrad(gradients=gradient, features=op.outputs[0])
    values, weights, _ = op.inputs
    settings = {name: op.get_attr(name) for name in _SETTINGS[op_type]}
    if op_type == "MatMul":
        products = [tf.matmul(gradient, weights, False, True), tf.matmul(values, gradient, True, False)]
    else:
        settings["out_backprop"] = gradient
        products = [
            tf.raw_ops.Conv2DBackpropInput(input_sizes=tf.shape(values), filter=weights, **settings),
            tf.raw_ops.Conv2DBackpropFilter(input=values, filter_sizes=tf.shape(weights), **settings),
        ]
    return [*products, tf.raw_ops.BiasAddGrad(out_backprop=gradient)]
