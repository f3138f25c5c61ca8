"""Updates that the plugin lacks or gets wrong run on a CPU copy. Variables that are not floats live there.

TensorFlow runs an op on the CPU if the GPU lacks it, but not an op that takes a variable on the GPU.
"""

from __future__ import annotations

import functools
import uuid
from typing import Any, Sequence

import tensorflow as tf
from tensorflow.python.framework import op_def_registry
from tensorflow.python.framework import ops as tf_ops
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.saved_model import function_deserialization, save_context

from .. import ops, placement, seams

NAME = "variable-updates"
CHECKS = ("embedding", "slice-assignment", "update-kernels")

# How the names of the ops that update or read part of a variable begin.
OPS = (
    "AssignAddVariableOp",
    "AssignSubVariableOp",
    "ResourceApply",
    "ResourceGather",
    "ResourceScatter",
    "ResourceSparseApply",
    "ResourceStridedSliceAssign",
)
# The argument that tells the variable's type, by the kind of update.
_VALUE_ARGUMENTS = ("value", "updates", "grad", "delta")
# Variables of other types are better off on the CPU, where their ops are.
_GPU_TYPES = (tf.float32, tf.float16)
_LOCK = "tfmetal_guard_updates"

_avoided: set[str] = set()  # ops that have a kernel on the GPU, and must not use it


def avoid_kernel(op_type: str) -> None:
    """What "cpu:<OpType>" means for an op that cannot simply leave its variable."""
    apply()
    _avoided.add(op_type)


@functools.lru_cache(maxsize=None)
def apply() -> None:
    ops.pin(["VarHandleOp"], when=lambda call: tf.as_dtype(call.attribute("dtype")) not in _GPU_TYPES)
    ops.rewrite(["ResourceStridedSliceAssign"], _scatter_into_slice, on_load=True)
    ops.rewrite(["ResourceGather", "ResourceGatherNd"], _gather_from_value, on_load=True)
    updates = [name for name in dir(tf.raw_ops) if name.startswith(OPS) and "Gather" not in name]
    ops.rewrite(updates, _update_a_copy, on_load=True)

    # Loading gives each resource a name of its own, but live code may update the model's variables too.
    @seams.wraps(function_deserialization, "fix_node_def")
    def keep_one_lock(original: Any, node: Any, *args: Any, **kwargs: Any) -> None:
        original(node, *args, **kwargs)
        if node.op == "MutexV2" and node.attr["shared_name"].s.startswith(_LOCK.encode()):
            node.attr["shared_name"].s = _LOCK.encode()


def _needs_cure(op_type: str, arguments: dict[str, Any]) -> bool:
    dtype = _value_type(arguments)
    if placement.has_gpu_kernel(op_type, dtype) and not _kernel_is_wrong(op_type, arguments):
        return False
    if dtype not in _GPU_TYPES or not placement.gpu_is_visible():
        return False
    if save_context.in_save_context():  # the model keeps the op, and is cured where it is loaded
        return False
    return not all("CPU" in arguments[name].device for name in _variable_names(op_type))


def _value_type(arguments: dict[str, Any]) -> tf.DType:
    for name in _VALUE_ARGUMENTS:
        if name in arguments:
            return arguments[name].dtype
    return tf.as_dtype(arguments["dtype"])


def _kernel_is_wrong(op_type: str, arguments: dict[str, Any]) -> bool:
    if op_type in _avoided:
        return True
    if op_type == "ResourceGather":
        return bool(arguments["batch_dims"])  # which aborts the process
    if op_type.startswith("ResourceScatter") and "Nd" not in op_type:
        return bool((arguments["indices"].shape.rank or 0) > 1)  # the plugin takes a list of indices
    # The plugin's Adam never reads `use_nesterov`, nor its Adagrad `update_slots`.
    if op_type == "ResourceApplyAdam":
        return bool(arguments["use_nesterov"])
    return not arguments.get("update_slots", True)


def _variable_names(op_type: str) -> list[str]:
    return [each.name for each in op_def_registry.get(op_type).input_arg if each.type == tf.resource]


def _gather_from_value(op_type: str, arguments: dict[str, Any]) -> Any:
    if not _needs_cure(op_type, arguments):
        return NotImplemented
    value = tf.raw_ops.ReadVariableOp(resource=arguments["resource"], dtype=arguments["dtype"])
    if op_type == "ResourceGatherNd":
        return tf.gather_nd(value, arguments["indices"])
    batch_dims = arguments["batch_dims"]
    return tf.raw_ops.GatherV2(
        params=value, indices=arguments["indices"], axis=batch_dims, batch_dims=batch_dims
    )


def _scatter_into_slice(op_type: str, arguments: dict[str, Any]) -> Any:
    """`v[i].assign(row)` as a scatter, which leaves the rest of the variable alone and on the GPU."""
    value, variable = arguments["value"], arguments["ref"]
    if value.dtype != tf.float32 or not _needs_cure(op_type, arguments):
        return NotImplemented
    shape = _shape_of_variable(variable, value.dtype)
    slicing = {name: each for name, each in arguments.items() if name not in ("ref", "value")}
    with placement.on_cpu():
        # The axes after the last that the slice names are taken whole, so they need no indices.
        named_axes = tf.size(arguments["begin"]) - bin(arguments["new_axis_mask"]).count("1")
        if arguments["ellipsis_mask"]:
            named_axes = tf.size(shape)
        outer, inner = shape[:named_axes], shape[named_axes:]
        numbered = tf.reshape(tf.range(tf.reduce_prod(outer)), outer)
        picked = tf.raw_ops.StridedSlice(input=numbered, **slicing)
        indices = tf.reshape(picked, [-1, 1]) // tf.math.cumprod(outer, exclusive=True, reverse=True) % outer
        slice_shape = tf.concat([tf.shape(picked, tf.int64), inner], 0)
        updates_shape = tf.concat([[tf.size(picked, tf.int64)], inner], 0)
    if 0 in indices.shape.as_list():  # an empty slice, or one that names no axis
        return NotImplemented
    updates = tf.reshape(tf.broadcast_to(value, slice_shape), updates_shape)
    return tf.raw_ops.ResourceScatterNdUpdate(ref=variable, indices=indices, updates=updates)


def _shape_of_variable(variable: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    for known in resource_variable_ops.get_eager_safe_handle_data(variable).shape_and_type:
        if tf.TensorShape(known.shape).is_fully_defined():
            return tf.constant(tf.TensorShape(known.shape).as_list(), tf.int64)
    return tf.shape(tf.raw_ops.ReadVariableOp(resource=variable, dtype=dtype), tf.int64)


def _update_a_copy(op_type: str, arguments: dict[str, Any]) -> Any:
    if not _needs_cure(op_type, arguments):
        return NotImplemented
    tensors = [arguments[name] for name in ops.input_names(op_type)]
    options = {name: value for name, value in arguments.items() if name not in ops.input_names(op_type)}
    update = _locked_update(op_type, tuple(tensor.dtype for tensor in tensors), tuple(options.items()))
    done = update(*tensors)
    return None if tf.executing_eagerly() else done.op


@functools.lru_cache(maxsize=None)
def _locked_update(op_type: str, dtypes: Sequence[tf.DType], options: Sequence[tuple[str, Any]]) -> Any:
    """A function that updates a copy under a lock, or two threads would undo each other's updates.

    As a function it starts only after what it must follow, so it never holds the lock while it waits.
    """

    def update(*tensors: tf.Tensor) -> tf.Tensor:
        arguments = {**dict(zip(ops.input_names(op_type), tensors)), **dict(options)}
        with tf_ops.colocate_with(None, ignore_existing=True):
            with placement.on_cpu(), tf.control_dependencies(tensors):
                lock = tf.raw_ops.MutexLock(mutex=tf.raw_ops.MutexV2(shared_name=_LOCK))
            with tf.control_dependencies([lock]):
                writes = _read_update_and_write(op_type, arguments)
            with placement.on_cpu(), tf.control_dependencies(writes):
                release = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
            with placement.on_cpu(), tf.control_dependencies([release]):
                return tf.constant(True)

    update.__name__ = f"{op_type}_{uuid.uuid4().hex[:8]}"  # so that no loaded model has the same name
    return tf.function(
        update, input_signature=[tf.TensorSpec(None, each) for each in dtypes], autograph=False
    )


def _read_update_and_write(op_type: str, arguments: dict[str, Any]) -> list[tf.Operation]:
    dtype = _value_type(arguments)
    variables = {name: arguments[name] for name in _variable_names(op_type)}
    is_sparse = op_type.startswith("ResourceSparseApply") and dtype == tf.float32
    if not is_sparse or "ResourceScatterUpdate" in _avoided:
        values = {
            name: tf.raw_ops.ReadVariableOp(resource=each, dtype=dtype) for name, each in variables.items()
        }
        updated = _update_on_cpu(op_type, arguments, values)
        return [
            tf.raw_ops.AssignVariableOp(resource=variables[name], value=updated[name]) for name in updated
        ]

    # Copy only the rows that the update touches: an embedding's table may be very large.
    rows, positions = tf.unique(arguments["indices"])
    values = {}
    for name, variable in variables.items():
        values[name] = tf.raw_ops.ResourceGather(resource=variable, indices=rows, dtype=dtype)
    updated = _update_on_cpu(op_type, {**arguments, "indices": positions}, values)
    writes = []
    for name, variable in variables.items():
        writes.append(
            tf.raw_ops.ResourceScatterUpdate(resource=variable, indices=rows, updates=updated[name])
        )
    return writes


def _update_on_cpu(op_type: str, arguments: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """What the update makes of variables that have these values."""
    with placement.on_cpu():
        copies = {}
        for name, value in values.items():
            # Not anonymous variables: loading a SavedModel would give them all one name.
            unique = f"tfmetal_guard_{uuid.uuid4().hex}"
            copies[name] = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=None, shared_name=unique)
            tf.raw_ops.AssignVariableOp(resource=copies[name], value=value)
        getattr(tf.raw_ops, op_type)(**{**arguments, **copies})
        return {
            name: tf.raw_ops.ReadVariableOp(resource=copies[name], dtype=values[name].dtype)
            for name in values
        }
