"""Threads take turns at eager ops that pass a shape or an axis to the GPU.

From 2.10, TensorFlow runs an eager op as a function. Where the kernel takes an argument in the CPU's memory,
that argument goes through a channel that all threads share, and one thread can get another's.
"""

from __future__ import annotations

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from .. import ops, placement

NAME = "eager-lock"
CHECKS = ("threads",)


def apply() -> None:
    ops.take_turns(when=_has_host_argument)


def _has_host_argument(op_type: str) -> bool:
    """An op that may wait for another thread never holds the lock: one on a resource, or on a function."""
    definition = op_def_registry.get(op_type)
    if definition is None or any("func" in attribute.type for attribute in definition.attr):
        return False
    arguments = (*definition.input_arg, *definition.output_arg)
    numbers = {each.name for each in arguments if each.type not in (tf.resource, tf.variant, tf.string)}
    return any(numbers.intersection(kernel.host_memory_arg) for kernel in placement.gpu_kernels(op_type))
