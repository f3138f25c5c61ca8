"""Keep Keras's GRU and LSTM layers off the plugin's fused kernel, which they choose whenever there is a GPU.

The layer then runs the loop that it runs on any CPU, and runs it on the CPU, because on the GPU a loop of
small ops is reported to be eight times slower.
"""

from __future__ import annotations

import functools
import importlib
import traceback
from types import ModuleType
from typing import Any, Callable

import tensorflow as tf
from tensorflow.python.saved_model import save_context

from .. import graphs, placement, seams
from ..importing import after_import
from . import cudnn_rnn

# Where each Keras keeps its code: up to 2.12, from 2.13, and the two that install beside it.
KERAS_SOURCES = ("keras", "keras.src", "tf_keras.src", "keras_core.src")

# Whether a call may use the kernel, from the layer, its inputs, its mask and its initial state.
Condition = Callable[[Any, Any, Any, Any], bool]

_conditions: dict[str, list[Condition]] = {}  # for "gru" and for "lstm"


def cure(kind: str, may_use_kernel: Condition) -> None:
    if kind not in _conditions:
        _conditions[kind] = []
        _install(kind)
    _conditions[kind].append(may_use_kernel)


def never(layer: Any, inputs: Any, mask: Any, initial_state: Any) -> bool:
    return False


def is_always_on_cpu(kind: str) -> bool:
    return never in _conditions.get(kind, ())


def _install(kind: str) -> None:
    def may_fuse(*call: Any) -> bool:
        return all(condition(*call) for condition in _conditions[kind])

    def cure_layer(module: ModuleType) -> None:
        layer_class = getattr(module, kind.upper())
        if hasattr(layer_class, "inner_loop"):
            _cure_keras_3(layer_class, may_fuse)
        else:
            _cure_keras_2(layer_class, module, kind, may_fuse)

    for source in KERAS_SOURCES:
        after_import(f"{source}.layers.rnn.{kind}", cure_layer)
    after_import("tensorflow.python.keras.layers.recurrent_v2", cure_layer)  # an old copy inside TensorFlow
    cudnn_rnn.install()
    graphs.on_load(functools.partial(_choose_standard_version, kind))
    graphs.on_load(functools.partial(_pin_exported_loops, kind))


def _cure_keras_2(layer_class: Any, module: ModuleType, kind: str, may_fuse: Condition) -> None:
    standard_loop = getattr(module, f"standard_{kind}")

    @seams.wraps(layer_class, "call")
    def call(
        original: Any,
        self: Any,
        inputs: Any,
        mask: Any = None,
        training: Any = None,
        initial_state: Any = None,
    ) -> Any:
        # A saved model gets both versions, as on any machine, and chooses where it is loaded.
        has_kernel = self._could_use_gpu_kernel and not save_context.in_save_context()
        if not has_kernel or may_fuse(self, inputs, mask, initial_state):
            with cudnn_rnn.allowing_kernel():
                return original(self, inputs, mask, training, initial_state)
        with placement.on_cpu():  # eagerly, the layer chooses by the device scope
            return original(self, inputs, mask, training, initial_state)

    @seams.wraps(module, f"{kind}_with_backend_selection")
    def choose_in_a_graph(original: Any, **arguments: Any) -> Any:
        return standard_loop(**arguments) if placement.is_on_cpu() else original(**arguments)


def _cure_keras_3(layer_class: Any, may_fuse: Condition) -> None:
    source = layer_class.__module__.partition(".layers.")[0]
    backend = importlib.import_module(f"{source}.backend")
    if backend.backend() != "tensorflow":
        return
    scopes = importlib.import_module(f"{source}.backend.common.stateless_scope")
    standard_loop = layer_class.__base__.inner_loop

    # Only `call` can tell whether the initial state was given.
    @seams.wraps(layer_class, "call")
    def call(
        original: Any,
        layer: Any,
        sequences: Any,
        initial_state: Any = None,
        mask: Any = None,
        training: Any = False,
    ) -> Any:
        with cudnn_rnn.allowing_kernel(
            may_fuse(layer, sequences, mask, initial_state) and not _is_being_saved()
        ):
            return original(layer, sequences, initial_state=initial_state, mask=mask, training=training)

    @seams.wraps(layer_class, "inner_loop")
    def inner_loop(
        original: Any, layer: Any, sequences: Any, initial_state: Any, mask: Any, training: bool = False
    ) -> Any:
        if cudnn_rnn.kernel_is_allowed() or not would_fuse(layer, backend):
            return original(layer, sequences, initial_state, mask, training=training)
        mask = tf.nest.flatten(mask)[0]
        # Read the weights once. Otherwise every time step would copy them from the GPU.
        weights = [(weight, tf.convert_to_tensor(weight)) for weight in layer.cell.weights]
        with scopes.StatelessScope(weights, initialize_variables=False), placement.on_cpu():
            return standard_loop(layer, sequences, initial_state, mask=mask, training=training)


def would_fuse(layer: Any, backend: Any) -> bool:
    """Whether Keras 3 would choose the kernel for a layer with these settings."""
    cell = layer.cell
    if getattr(layer, "use_cudnn", "auto") is False or cell.recurrent_dropout:
        return False
    cudnn_ok = importlib.import_module(f"{backend.__name__}.tensorflow.rnn").cudnn_ok
    reset_after = getattr(cell, "reset_after", None)
    return bool(
        cudnn_ok(cell.activation, cell.recurrent_activation, layer.unroll, cell.use_bias, reset_after)
    )


def _is_being_saved() -> bool:
    """An export gets Keras's own loop, which TFLite and the other converters know.

    It traces a model for export before TensorFlow's saving begins, by ways that differ between releases.
    """
    if tf.executing_eagerly():
        return False
    callers = (frame.f_globals.get("__name__", "") for frame, _line in traceback.walk_stack(None))
    return save_context.in_save_context() or any(name.startswith("keras.src.export.") for name in callers)


def _choose_standard_version(kind: str, graph: Any) -> None:
    """Keras 2 saves a standard and a fused version of a layer, which TensorFlow swaps by these attributes."""
    for function in graph.library.function:
        attributes = function.attr
        if "api_implements" not in attributes or not attributes["api_implements"].s.startswith(kind.encode()):
            continue
        if attributes["api_preferred_device"].s == b"CPU":
            for node in function.node_def:
                placement.pin_node(node)
        del attributes["api_implements"]
        del attributes["api_preferred_device"]


def _pin_exported_loops(kind: str, graph: Any) -> None:
    """Keras 3 exports a layer as a loop, whose body names the layer's cell."""
    cell_bodies = set()
    for function in graph.library.function:
        if any(f"{kind}_cell" in node.name for node in function.node_def):
            cell_bodies.add(function.signature.name)

    for function in graph.library.function:
        for loop in function.node_def:
            if loop.op not in placement.LOOPS or loop.attr["body"].func.name not in cell_bodies:
                continue
            if tf.resource.as_datatype_enum in loop.attr["T"].list.type:  # it stays with its variables
                continue
            placement.pin_node(loop)
            sources = {name.partition(":")[0] for name in loop.input}
            for node in function.node_def:
                if node.name in sources and node.op.startswith("TensorList"):
                    placement.pin_node(node)
