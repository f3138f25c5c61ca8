"""Prove a fused kernel on this machine: on the GPU it must give what Keras's own code gives on the CPU."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np
import tensorflow as tf

from ..placement import gpu_is_visible, gpu_kernels
from . import swapped
from .cases import Array, Case, case_of
from .context import KERAS_3_STEP
from .editing import live_operations
from .host import gpu_kernel
from .kernels import KERNELS, suspended, using

# Of a value plus the largest value beside it. A lost Bessel's correction or epsilon is 50 times this.
TOLERANCE = 0.001


class Disproved(Exception):
    """The kernel is missing or gives other numbers."""


class NotNeeded(Exception):
    """The kernel would never be used here."""


def prove(name: str) -> None:
    """Return if the kernel may be used. Otherwise raise, crash or hang."""
    case = _case(name)
    needed = {name, "batch-norm"} if name == "moving-average" else {name}
    with using(needed):
        step, variables = case.build()
        actual = _results(case, _trace(step, case, KERNELS[name]), variables)
    with suspended(), tf.device("/CPU:0"):
        if variables:  # the step has changed them
            step, variables = case.build()
        expected = _results(case, step, variables)
    for ours, theirs in zip(actual, expected):
        _compare(ours, theirs)


def _results(case: Case, step: Callable[..., Any], variables: Sequence[Any]) -> list[Array]:
    results = []
    for inputs in case.steps:
        results += step(*map(tf.constant, inputs))
    return [result.numpy() for result in (*results, *variables)]


def _trace(step: Callable[..., Any], case: Case, ops: Sequence[str]) -> Any:
    """The step as Keras would trace it, for inputs of any batch size. It must have `ops` on the GPU."""
    specs = []
    for position, first in enumerate(case.steps[0]):
        varies = any(inputs[position].shape != first.shape for inputs in case.steps)
        specs.append(tf.TensorSpec((None, *first.shape[1:]) if varies else first.shape))
    step.__name__ = KERAS_3_STEP
    function = tf.function(step, autograph=False).get_concrete_function(*specs)
    on_gpu = {op.type: op for op in live_operations(function.graph) if "CPU" not in op.device}
    for op_type in ops:
        if op_type not in on_gpu:
            raise Disproved(f"{op_type} does not run on the GPU")
        if gpu_kernel(on_gpu[op_type]) is None:
            raise Disproved(f"the plugin has no {op_type}")
    return function


def _compare(actual: Array, expected: Array) -> None:
    if actual.shape != expected.shape:
        raise Disproved(f"gives shape {actual.shape} where Keras gives {expected.shape}")
    # The floor is for results that are 0 but for rounding, such as the gradient of a batch of one.
    largest = abs(expected[np.isfinite(expected)]).max(initial=0.1)
    is_wrong = ~np.isclose(actual, expected, rtol=TOLERANCE, atol=TOLERANCE * largest, equal_nan=True)
    if is_wrong.any():
        first = is_wrong.argmax()
        raise Disproved(f"gives {actual.flat[first]:.5g} where Keras gives {expected.flat[first]:.5g}")


def _case(name: str) -> Case:
    is_keras_3 = hasattr(tf.keras, "ops")  # this imports Keras, and so applies the swaps
    if not gpu_is_visible():
        raise NotNeeded("there is no GPU")
    if "keras" not in swapped:
        raise NotNeeded("this Keras release is not one that the fused kernels were tested against")
    if name in ("sgd", "seeds") and not is_keras_3:
        raise NotNeeded("Keras 2 has no use for it")
    if name == "bias" and not gpu_kernels("_FusedMatMul"):
        raise NotNeeded("plugins before 0.8 have no such kernel")

    return case_of(name, is_keras_3)
