"""The kernels that this process has. Those of the GPU depend on the plugin's release, and on macOS."""

from __future__ import annotations

import functools
from typing import Any

from tensorflow.python.framework import kernels


@functools.lru_cache(maxsize=None)
def kernels_of(op_type: str, *device_types: str) -> list[Any]:
    """The op's KernelDefs, in the order of the device types. "DEFAULT" has those that serve any device."""
    # An op of a library that the program has loaded since is not in the table.
    registered = _kernels_by_op().get(op_type) or kernels.get_registered_kernels_for_op(op_type).kernel
    return [kernel for device in device_types for kernel in registered if kernel.device_type == device]


@functools.lru_cache(maxsize=None)
def _kernels_by_op() -> dict[str, list[Any]]:
    """Asking for one op's kernels searches them all, and a model has a hundred types of op."""
    by_op: dict[str, list[Any]] = {}
    for kernel in kernels.get_all_registered_kernels().kernel:
        by_op.setdefault(kernel.op, []).append(kernel)
    return by_op
