"""Every attribute of TensorFlow and Keras that the guard replaces, and the only code that replaces one.

Most are private, so each row says which releases of TensorFlow, with their Keras, it is tested on.
tests/guard/test_guard_cures.py fails on a patch that is not here, and on a row that never fires.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from typing import Any, Callable, Iterator

Replacement = Callable[..., Any]  # its first argument is the original

_ALL = ">=2.9,<2.23"
_KERAS_2 = ">=2.9,<2.16"  # and tf-keras
_KERAS_3 = ">=2.16,<2.23"

# By the last part of the owner's name and the attribute. "gradient" is the registry of gradient functions.
SEAMS = {
    # Leaving the plugin out: startup.py
    "load_library.load_library": _ALL,
    "load_library.load_pluggable_device_library": _ALL,
    # The op hook: ops.py
    "pywrap_tfe.TFE_Py_FastPathExecute": _ALL,
    "pywrap_tfe.TFE_Py_Execute": _ALL,
    "op_def_library._apply_op_helper": _ALL,
    "Graph._apply_device_functions": _ALL,
    "Graph._create_op_helper": _ALL,
    # Loops on the CPU: placement.py
    "control_flow_util_v2.maybe_set_lowering_attr": _ALL,
    "gradient.While": _ALL,
    "gradient.StatelessWhile": _ALL,
    # Loading and saving: graphs.py
    "function_deserialization.load_function_def_library": _ALL,
    "importer._import_graph_def_internal": _ALL,
    "save._build_meta_graph": _ALL,
    # The plugin's graph pass: cures/fusion_off.py
    "Context.config": ">=2.12,<2.23",
    "BaseSession.__init__": ">=2.12,<2.23",
    # XLA: cures/xla_off.py and cures/convolution.py
    "Function._jit_compile": _ALL,
    "Function.experimental_get_compiler_ir": _ALL,
    "Context._optimizer_jit": _ALL,
    "nn_ops.convolution_internal": _ALL,
    "gradient.Conv2D": _ALL,
    "nn._cpu_only": _KERAS_3,
    # cures/variable_updates.py
    "function_deserialization.fix_node_def": _ALL,
    # cures/ctc.py
    "ctc_ops.ctc_loss_dense": _ALL,
    "ctc_ops._ctc_loss_op_cudnn": _ALL,
    # Recurrent layers: cures/recurrent.py and cures/cudnn_rnn.py
    "GRU.call": _ALL,
    "LSTM.call": _ALL,
    "GRU.inner_loop": _KERAS_3,
    "LSTM.inner_loop": _KERAS_3,
    "gru.gru_with_backend_selection": _KERAS_2,
    "lstm.lstm_with_backend_selection": _KERAS_2,
    "recurrent_v2.gru_with_backend_selection": "==2.9.*",
    "recurrent_v2.lstm_with_backend_selection": "==2.9.*",
    "gradient.CudnnRNN": _KERAS_2,
    "gradient.CudnnRNNV3": _ALL,
    "gradient.CudnnRNNBackprop": ">=2.11,<2.16",
    "gradient.CudnnRNNBackpropV3": _KERAS_3,
    # Fused kernels: fast/
    "func_graph.func_graph_from_py_func": ">=2.11,<2.23",
    "BatchNormalization.call": ">=2.11,<2.23",
    "LayerNormalization.call": ">=2.11,<2.23",
    "nn_impl.sigmoid_cross_entropy_with_logits": ">=2.11,<2.23",
    "TFOptimizer._backend_update_step": _KERAS_3,
    "TFOptimizer.add_variable_from_reference": _KERAS_3,
    "TFOptimizer._apply_weight_decay": _KERAS_3,
    "TFOptimizer._clip_gradients": _KERAS_3,
    "Optimizer._clip_gradients": ">=2.11,<2.16",
    "Optimizer._update_step": ">=2.11,<2.16",
    "Optimizer._internal_apply_gradients": ">=2.11,<2.16",
    "Optimizer._apply_weight_decay": ">=2.11,<2.16",
}

fired: set[str] = set()  # the seams that this process has passed through


def wraps(owner: Any, attribute: str) -> Callable[[Replacement], None]:
    """Put the decorated function in place of a function, a method or a property's getter."""
    name = _listed(owner.__name__, attribute)
    original = getattr(owner, attribute)

    def install(replacement: Replacement) -> None:
        if isinstance(original, property):
            setattr(owner, attribute, property(_wrapper(name, original.fget, replacement)))
        else:
            setattr(owner, attribute, _wrapper(name, original, replacement))

    return install


def wraps_gradient(op_type: str) -> Callable[[Replacement], None]:
    """Put the decorated function in place of an op's gradient function. The original may be None."""
    name = _listed("gradient", op_type)
    registry = sys.modules["tensorflow.python.framework.ops"]._gradient_registry

    def install(replacement: Replacement) -> None:
        if op_type not in registry._registry:
            registry.register(None, op_type)
        entry = registry._registry[op_type]
        entry["type"] = _wrapper(name, entry["type"], replacement)

    return install


def filters(owner: Any, attribute: str) -> Callable[[Callable[[Any, Any], Any]], None]:
    """Have an instance attribute read as the decorated function of the instance and the stored value."""
    name = _listed(owner.__name__, attribute)
    if attribute not in owner.__init__.__code__.co_names:
        raise AttributeError(f"{owner.__name__} no longer has {attribute}")

    def install(read: Callable[[Any, Any], Any]) -> None:
        def get(instance: object) -> Any:
            fired.add(name)
            return read(instance, vars(instance).get(attribute))

        def store(instance: object, value: object) -> None:
            vars(instance)[attribute] = value  # as it was given, so that copies and pickles keep it

        setattr(owner, attribute, property(get, store))

    return install


@contextlib.contextmanager
def borrowed(owner: Any, attribute: str, replacement: Replacement) -> Iterator[None]:
    """Replace a method for the length of a block. `compare` finds its owners as the program runs."""
    own = vars(owner).get(attribute)
    setattr(owner, attribute, _wrapper(attribute, getattr(owner, attribute), replacement))
    try:
        yield
    finally:
        if own is None:  # it was inherited
            delattr(owner, attribute)
        else:
            setattr(owner, attribute, own)


def _listed(owner_name: str, attribute: str) -> str:
    name = f"{owner_name.rpartition('.')[2]}.{attribute}"
    if name not in SEAMS:
        raise LookupError(f"{name} is not in the guard's table of seams")
    return name


def _wrapper(name: str, original: Any, replacement: Replacement) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        fired.add(name)
        return replacement(original, *args, **kwargs)

    if inspect.isfunction(original):
        functools.update_wrapper(wrapper, original)
        # Keras 2 reads a method's parameters without following `__wrapped__`.
        vars(wrapper)["__signature__"] = inspect.signature(original)
    return wrapper
