"""Give Keras the fused kernels that Apple's plugin has and Keras does not call.

Metal has no compiler to merge ops, so each op is a kernel of its own, and Keras writes an optimizer's step
or a normalisation as dozens of them. The swaps here compute the same numbers with one or two, and spare a
step its copies between the GPU and the host. Each is on only where this machine has proved it, and whatever
a kernel cannot express takes Keras's own path.

TFMETAL_FUSE=0 turns them off.
"""

from __future__ import annotations

import importlib
from typing import Any

from ..importing import after_import
from .kernels import is_switched_off, suspended

__all__ = ["apply", "suspended"]

# The swaps reach into Keras's private parts, so they apply only to releases that they were tested against.
KERAS_RELEASES = {
    "keras": ("2.11.0", "2.12.0", "2.13.1", "2.14.0", "2.15.0", "3.10.0", "3.12.4", "3.15.1", "3.16.0"),
    "tf_keras": ("2.15.1", "2.16.0", "2.17.0", "2.18.0", "2.19.0"),
}

swapped: set[str] = set()  # the packages that have the swaps


def apply() -> None:
    """Swap the fused kernels into each Keras, once the program has imported it."""
    if is_switched_off():
        return
    for package in KERAS_RELEASES:
        after_import(package, _swap, optional=True)


def _swap(keras: Any) -> None:
    package = keras.__name__
    if package in swapped or getattr(keras, "__version__", None) not in KERAS_RELEASES[package]:
        return
    is_keras_3 = keras.__version__.startswith("3.")
    if is_keras_3 and keras.backend.backend() != "tensorflow":
        return
    swaps = importlib.import_module(".keras3" if is_keras_3 else ".keras2", __name__)
    if not swapped:
        _hook_tensorflow()
    swaps.install(keras)
    swapped.add(package)


def _hook_tensorflow() -> None:
    from .. import ops
    from . import bias, counters, einsum, losses, slices, steps

    steps.install()
    bias.install()
    losses.install()
    ops.rewrite(["AssignVariableOp"], counters.rewrite)
    ops.rewrite(["Einsum"], einsum.rewrite)
    ops.rewrite(["BatchMatMulV2"], einsum.rewrite_batched)
    ops.rewrite(["StridedSliceGrad"], slices.rewrite)
