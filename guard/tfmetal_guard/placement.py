"""Where ops run: how a pin to the CPU is marked, what follows it there, and what the GPU has."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Iterator

import tensorflow as tf
from tensorflow.python.ops import control_flow_util_v2

from . import graphs, registry, seams

CPU = "/device:CPU:0"
# The same device, spelled as no program spells it, so that a pin can be told from the program's own choice
# and left out of a saved model. An attribute on the op would do that too, but converters such as tf2onnx
# copy attributes that they do not know into their output.
PINNED = "/replica:0/device:CPU:0"
COLOCATION = "_class"  # the attribute that ties an op to the device of others

LOOPS = ("While", "StatelessWhile")
_LOWERING = "_lower_using_switch_merge"


class _ThreadState(threading.local):
    pins_everything = False


_thread = _ThreadState()


@contextlib.contextmanager
def on_cpu() -> Iterator[None]:
    """Like `tf.device("CPU")`, but it covers the gradient of a loop too, and a saved model forgets it."""
    if tf.executing_eagerly():
        with tf.device(CPU):
            yield
        return
    before = _thread.pins_everything
    _thread.pins_everything = True
    try:
        yield
    finally:
        _thread.pins_everything = before


def is_on_cpu() -> bool:
    """Whether a graph is being traced inside `on_cpu`."""
    return _thread.pins_everything


def gpu_is_visible() -> bool:
    """False once the program has hidden the GPU with `tf.config.set_visible_devices`."""
    return bool(tf.config.get_visible_devices("GPU"))


def gpu_kernels(op_type: str) -> list[Any]:
    """The KernelDefs that can serve the GPU: the plugin's, then those that TensorFlow has for any device."""
    return registry.kernels_of(op_type, "GPU", "DEFAULT")


@functools.lru_cache(maxsize=None)
def has_gpu_kernel(op_type: str, dtype: tf.DType) -> bool:
    """Whether the op can run on the GPU for values of this type. That depends on the plugin and on macOS."""
    for kernel in gpu_kernels(op_type):
        constraints = [each for each in kernel.constraint if each.name in ("T", "dtype")]
        if all(dtype.as_datatype_enum in each.allowed_values.list.type for each in constraints):
            return True
    return False


def follows_to_cpu(op: tf.Operation) -> bool:
    """Whether an op of any type belongs on the CPU, for where it is built or for what it reads."""
    if _thread.pins_everything:
        # A function's arguments are wherever its caller has them, and an op on a variable follows it.
        return op.type != "Placeholder" and all(tensor.dtype != tf.resource for tensor in op.inputs)
    # The gradient of a loop reads and makes lists, which would be copied one time step at a time.
    is_on_lists = op.type.startswith("TensorList") or (
        op.type == "ZerosLike" and op.inputs[0].dtype == tf.variant
    )
    return is_on_lists and any(tensor.device == PINNED for tensor in op.inputs)


def touches_variable(op: tf.Operation) -> bool:
    types = [*op._input_types, *(tensor.dtype for tensor in op.outputs)]
    return any(dtype == tf.resource or dtype._is_ref_dtype for dtype in types)


def move_to_cpu(op: tf.Operation) -> None:
    device = tf.DeviceSpec.from_string(op.device)
    if device.device_type == "CPU":
        return
    if device.job in (None, "localhost"):
        op._set_device_from_string(PINNED)
    else:  # stay on the same machine of the cluster
        op._set_device(device.replace(device_type="CPU", device_index=0))


def pin_node(node: Any) -> None:
    """Pin a NodeDef of a graph that is being loaded, unless the program chose its device."""
    if node.device:
        return
    node.device = PINNED
    if node.op in LOOPS:
        node.attr[_LOWERING].b = False


def install() -> None:
    """Keep a pinned loop on the CPU, forward and backward, and keep pins out of saved models."""

    # Lowered to Switch and Merge, a loop has its variables on the GPU, and copies them at every step.
    @seams.wraps(control_flow_util_v2, "maybe_set_lowering_attr")
    def keep_whole(original: Any, op: Any, *args: Any, **kwargs: Any) -> None:
        if op.type in LOOPS and op.device == PINNED:
            original(op, False)
        else:
            original(op, *args, **kwargs)

    # The backward loop is built later, outside any scope.
    def differentiate(original: Any, op: Any, *gradients: Any) -> Any:
        loop = op.outputs[0].op  # under a GradientTape, `op` is an imitation
        if loop.device != PINNED:
            return original(op, *gradients)
        for gradient in gradients:
            if isinstance(gradient, tf.Tensor) and gradient.op.type == "TensorListFromTensor":
                move_to_cpu(gradient.op)  # or the list would come down one time step at a time
        with on_cpu():
            return original(op, *gradients)

    for op_type in LOOPS:
        seams.wraps_gradient(op_type)(differentiate)
    graphs.on_save(_remove_pins, last=True)


def _remove_pins(graph: Any) -> None:
    for node in graphs.all_nodes(graph):
        if node.device != PINNED:
            continue
        node.ClearField("device")
        if node.op in LOOPS:
            node.attr[_LOWERING].b = True
