"""Keep on the host what would go to the GPU only to come back.

TensorFlow puts an op on the GPU whenever it has a kernel there. So arithmetic on a shape, on a seed or on a
batch that is being augmented is copied there and back, and each copy makes one side wait for the other.
"""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import tensorflow as tf

from .. import placement
from .context import is_keras_step
from .editing import live_operations

# Ops that take the CPU about as long as a copy of their operands would. No other op is moved.
_LIGHT_OPS = {
    *("Const", "Identity", "StopGradient", "EnsureShape", "Reshape", "ExpandDims", "Squeeze", "Cast"),
    *("Fill", "ZerosLike", "OnesLike", "Range", "Tile", "BroadcastTo", "Transpose", "ConcatV2", "Pad"),
    *("GatherV2", "Slice", "StridedSlice", "Split", "Select", "SelectV2"),
    *("Sum", "Prod", "Min", "Max", "Mean"),
    *("AddV2", "Sub", "Mul", "RealDiv", "Neg", "Abs", "Sign", "Floor", "Square", "Minimum", "Maximum"),
    *("Exp", "Log1p", "Sigmoid", "Reciprocal", "Sqrt"),
    *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"),
    *("LogicalAnd", "LogicalOr", "LogicalNot"),
    "StatelessRandomUniform",
    *("StatelessRandomUniformV2", "StatelessRandomUniformIntV2", "StatelessRandomUniformFullIntV2"),
}

_chosen_kernels: dict[tuple[Any, ...], Any] = {}  # by an op's type, and the types of its tensors


def keep_on_host(graph: Any) -> None:
    """Pin each light op whose inputs are all on the host, and whose result is needed there."""
    operations = live_operations(graph)

    on_host = _arguments_on_host(graph)  # the names of the tensors that need no GPU
    needed_on_host: set[str] = set()
    movable = []
    for op in operations:
        if op.type == "Placeholder":
            continue
        kernel = gpu_kernel(op)
        follows_variable = any(each.dtype == tf.resource and each.name in on_host for each in op.inputs)
        if kernel is None or follows_variable or "CPU" in op.device or op.type == "IteratorGetNext":
            needed_on_host.update(tensor.name for tensor in op.inputs)
            on_host.update(tensor.name for tensor in op.outputs)
            continue

        needed_on_host.update(_in_host_memory(op, kernel, op.op_def.input_arg, op.inputs))
        host_outputs = list(_in_host_memory(op, kernel, op.op_def.output_arg, op.outputs))
        on_host.update(host_outputs)
        is_free_to_move = op.type in _LIGHT_OPS and not op.device and not _is_colocated(op)
        if is_free_to_move and not host_outputs and all(tensor.name in on_host for tensor in op.inputs):
            on_host.update(tensor.name for tensor in op.outputs)
            movable.append(op)

    for op in reversed(movable):
        if _is_shape_arithmetic(op) or any(tensor.name in needed_on_host for tensor in op.outputs):
            placement.move_to_cpu(op)
            needed_on_host.update(tensor.name for tensor in op.inputs)


def gpu_kernel(op: tf.Operation) -> Any:
    """The KernelDef that TensorFlow would choose for the op on the GPU, or None if there is none."""
    key = (op.type, *op._input_types, *op._output_types)
    if key not in _chosen_kernels:
        kernels = placement.gpu_kernels(op.type)
        fitting = (each for each in kernels if all(_meets(op, constraint) for constraint in each.constraint))
        _chosen_kernels[key] = next(fitting, None)
    return _chosen_kernels[key]


def _meets(op: tf.Operation, constraint: Any) -> bool:
    allowed = constraint.allowed_values.list.type
    return all(dtype in allowed for dtype in _type_numbers(op.get_attr(constraint.name)))


def _type_numbers(attribute: Any) -> list[int]:
    return [dtype.as_datatype_enum for dtype in tf.nest.flatten(attribute) if isinstance(dtype, tf.DType)]


def _in_host_memory(
    op: tf.Operation, kernel: Any, arguments: Sequence[Any], tensors: Sequence[tf.Tensor]
) -> Iterator[str]:
    """The names of those tensors that the kernel has in the host's memory. An argument can be a list."""
    if not kernel.host_memory_arg:
        return
    start = 0
    for argument in arguments:
        count = 1
        if argument.number_attr:
            count = op.get_attr(argument.number_attr)
        elif argument.type_list_attr:
            count = len(op.get_attr(argument.type_list_attr))
        if argument.name in kernel.host_memory_arg:
            # A handle is always in the host's memory, wherever its variable is.
            yield from (each.name for each in tensors[start : start + count] if each.dtype != tf.resource)
        start += count


def _arguments_on_host(graph: Any) -> set[str]:
    """Keras's batch comes from the host. What a function captured is where it was made."""
    names = set()
    if is_keras_step(graph):
        names = {placeholder.name for placeholder in graph.inputs if placeholder.dtype != tf.resource}
    for captured, placeholder in graph.captures:
        if "CPU" in captured.device:
            names.add(placeholder.name)
        else:
            names.discard(placeholder.name)
    return names


def _is_shape_arithmetic(op: tf.Operation) -> bool:
    """Even if the GPU needs the result, that is one copy in place of one for each operand."""
    return all(each.dtype == tf.int32 and each.shape.rank in (0, 1) for each in (*op.inputs, *op.outputs))


def _is_colocated(op: tf.Operation) -> bool:
    return placement.COLOCATION in op.node_def.attr
