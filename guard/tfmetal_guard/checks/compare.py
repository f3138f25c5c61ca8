"""Compare TensorFlow's values and gradients with a NumPy reference in float64."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from .outcome import Fault
from .values import Array, signed

Function = Callable[..., Any]

# Of a value plus the largest value beside it: thousands of float32 roundings, and well under one percent.
TOLERANCE = 0.002
EAGER = "eagerly"
GRAPH = "in graph mode"


class Case(NamedTuple):
    """One computation, written twice."""

    name: str
    actual: Function
    reference: Function
    inputs: Sequence[Array]
    with_gradient: bool = True
    is_loop: bool = False  # slow to trace and never fused, so one run gives the value and the gradient


class _Trial(NamedTuple):
    """A case's value or its gradients. `run` gives a list of tensors, to compare with `expected`."""

    name: str
    run: Function
    arguments: list[tf.Tensor]
    expected: list[Array]


def modes(function: Function) -> dict[str, Function]:
    """The two ways to run a function, by the words that a message has for them."""
    return {EAGER: function, GRAPH: tf.function(function, autograph=False)}


def difference(actual: Array, expected: Array, tolerance: float = TOLERANCE, floor: float = 0) -> str:
    """The worst value, in words. Empty if `actual` is close to `expected` everywhere, or within `floor`."""
    actual = np.asarray(actual)
    expected = np.asarray(expected)
    if actual.shape != expected.shape:
        return f"has shape {actual.shape} instead of {expected.shape}"
    is_equal = (actual == expected) | ((actual != actual) & (expected != expected))  # or both are NaN
    if is_equal.all():
        return ""
    if actual.dtype.kind in "biu":
        worst = is_equal.argmin()
        return f"gives {actual.flat[worst]} instead of {expected.flat[worst]}"

    actual = actual.astype("float64")
    expected = expected.astype("float64")
    size = np.where(np.isfinite(expected), abs(expected), 0)
    with np.errstate(invalid="ignore"):  # infinity less infinity
        excess = np.where(is_equal, 0, abs(actual - expected) - tolerance * (size + size.max()) - floor)
    worst = excess.argmax()  # a NaN, if there is one
    if excess.flat[worst] <= 0:
        return ""
    return f"gives {actual.flat[worst]:.5g} instead of {expected.flat[worst]:.5g}"


def expect(what: str, actual: Array, expected: Array, mode: str = "", tolerance: float = TOLERANCE) -> None:
    """Raise a Fault unless `actual` is close to `expected` everywhere. `mode` is one of `modes`."""
    wrong = difference(actual, expected, tolerance)
    if wrong:
        raise Fault(" ".join(filter(None, [what, mode, wrong])), is_eager=mode == EAGER)


def compare(*cases: Case) -> str:
    """Run every case eagerly, and then in graph mode."""
    trials = [trial for case in cases for trial in _trials(case)]
    for trial in trials:
        _judge(trial, trial.run(*trial.arguments), EAGER)
    for trial, results in zip(trials, _run_in_one_graph(trials)):
        _judge(trial, results, GRAPH)
    names = ", ".join(case.name for case in cases) if len(cases) < 3 else f"{len(cases)} cases"
    return f"agrees with NumPy, eagerly and in graph mode: {names}"


def _trials(case: Case) -> list[_Trial]:
    def value(*inputs: tf.Tensor) -> list[tf.Tensor]:
        return [case.actual(*inputs)]

    def gradients(weights: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            result = case.actual(*inputs)
        found = tape.gradient(result, inputs, output_gradients=weights)
        dense = [tf.convert_to_tensor(gradient) for gradient in found]
        return [*dense, result] if case.is_loop else dense

    tensors = [tf.constant(x) for x in case.inputs]
    exact = [x.astype("float64") for x in case.inputs]
    expected = case.reference(*exact)
    forward = _Trial(case.name, value, tensors, [expected])
    if not case.with_gradient:
        return [forward]

    weights = signed(*expected.shape)
    slopes = [_slope(case.reference, exact, index, weights) for index in range(len(exact))]
    arguments = [tf.constant(weights), *tensors]
    if case.is_loop:
        return [_Trial(f"{case.name} with its gradient", gradients, arguments, [*slopes, expected])]
    return [forward, _Trial(f"the gradient of {case.name}", gradients, arguments, slopes)]


def _slope(function: Function, inputs: Sequence[Array], index: int, weights: Array) -> Array:
    """The gradient of `sum(function(*inputs) * weights)` for `inputs[index]`, by central differences."""
    step = 1e-6
    varied = inputs[index]
    slope = np.empty_like(varied)
    for position, value in enumerate(varied.flatten()):
        varied.flat[position] = value + step
        above = np.vdot(function(*inputs), weights)
        varied.flat[position] = value - step
        below = np.vdot(function(*inputs), weights)
        varied.flat[position] = value
        slope.flat[position] = (above - below) / (2 * step)
    return slope


def _run_in_one_graph(trials: Sequence[_Trial]) -> Any:
    """One graph costs far less than one each. The trials share no tensor, so each is fused as if alone."""

    def run_all(all_arguments: list[list[tf.Tensor]]) -> list[Any]:
        return [trial.run(*arguments) for trial, arguments in zip(trials, all_arguments)]

    # Inputs go in as arguments, because a graph's constants are folded on the CPU.
    return modes(run_all)[GRAPH]([trial.arguments for trial in trials])


def _judge(trial: _Trial, results: Sequence[tf.Tensor], mode: str) -> None:
    for actual, expected in zip(results, trial.expected):
        expect(trial.name, actual, expected, mode)
