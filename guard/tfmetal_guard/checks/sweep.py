"""Run each op of the plugin as a program would, under the guard, and compare it with the CPU's kernel."""

from __future__ import annotations

import functools
import inspect
import traceback
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from .. import registry
from . import cases
from .cases.case import Case, Variable
from .compare import TOLERANCE, difference
from .outcome import Fault, Skip, cause, report, step
from .randomness import expect_random
from .values import Array

CPU = "/device:CPU:0"
GPU = "/device:GPU:0"


def compare_with_cpu(check_id: str) -> str:
    """Report the first wrong case of each op, and go on, so that one run names every op to move."""
    if not tf.config.list_logical_devices("GPU"):
        raise Skip("no GPU is in use")
    with tf.device(CPU):
        chosen = [case for case in cases.of(check_id) if registry.kernels_of(case.op, "GPU")]
    if not chosen:
        raise Skip("the plugin has none of these ops")

    wrong_ops: set[str] = set()
    last_draws: dict[str, Array] = {}
    for case in chosen:
        if case.op in wrong_ops:
            continue
        step([case.op])
        try:
            _judge(case, last_draws)
        except Fault as fault:
            wrong_ops.add(case.op)
            report(Fault(str(fault), [case.op], is_eager=True, may_be_chance=fault.may_be_chance))

    ops = {case.op for case in chosen}
    subject = ops.pop() if len(ops) == 1 else f"{len(ops)} ops"
    verdict = "fresh and rightly spread" if last_draws else "as on the CPU"
    return f"{verdict}: {subject}, in {len(chosen)} {'call' if len(chosen) == 1 else 'calls'}"


def _judge(case: Case, last_draws: dict[str, Array]) -> None:
    what = f"{case.op} ({case.label})"
    try:
        results = _run(case, GPU)
    except Exception as error:
        # Once the guard has moved an op, it refuses what the CPU refuses. That is no fault of the GPU.
        if not _runs_on_cpu(case):
            return
        traceback.print_exc()
        raise Fault(f"{what} raises {cause(error)}") from error

    if case.moments:
        ((_name, draw),) = results
        earlier_draw = last_draws.get(case.op)
        last_draws[case.op] = draw
        expect_random(what, draw, earlier_draw, case.moments)
        return

    try:
        with tf.device(CPU):
            all_expected = case.expected() if case.expected else [value for _name, value in _run(case, CPU)]
    except tf.errors.NotFoundError:  # an old TensorFlow lacks some types, such as TruncateDiv's float32
        return
    for (name, actual), expected in zip(results, all_expected):
        wrong = "" if name in case.ignored else difference(actual, expected, tolerance_for(actual))
        if wrong:
            raise Fault(f"{what} {wrong}" if len(results) == 1 else f"{name} of {what} {wrong}")


def tolerance_for(values: Array) -> float:
    return 5 * TOLERANCE if values.dtype.itemsize == 2 else TOLERANCE  # half precision


def _runs_on_cpu(case: Case) -> bool:
    try:
        _run(case, CPU)
    except tf.errors.OpError:
        return False
    return True


def _run(case: Case, device: str) -> list[tuple[str, Array]]:
    """The op's outputs, and then the values of its variables, each with its name."""
    definition = op_def_registry.get(case.op)
    arguments = dict(case.arguments)
    variables = {}
    inputs = {}
    with tf.device(device):
        for argument, parameter in zip(definition.input_arg, _parameters(case.op)):
            value = arguments.pop(argument.name)
            if isinstance(value, Variable):
                variables[argument.name] = tf.Variable(value.initial)
                inputs[parameter] = variables[argument.name].handle
            elif argument.number_attr:
                inputs[parameter] = [tf.constant(each) for each in value]
            else:
                inputs[parameter] = tf.constant(value, argument.type or None)
        outputs: Any = getattr(tf.raw_ops, case.op)(**inputs, **arguments)

    names = [argument.name for argument in definition.output_arg]
    tensors = tf.nest.flatten(outputs) if names else []
    if len(tensors) > len(names):  # one output that is a list, as of Split
        names *= len(tensors)
    return [(name, value.numpy()) for name, value in (*zip(names, tensors), *variables.items())]


@functools.lru_cache(maxsize=None)
def _parameters(op: str) -> list[str]:
    """The op's function takes its inputs first, some under other names than its definition gives them."""
    return list(inspect.signature(getattr(tf.raw_ops, op)).parameters)
