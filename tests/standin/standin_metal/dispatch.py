"""Chooses what runs for a node: a faulty kernel, a NumPy kernel where the CPU has none, or the CPU's."""

import functools
import os
import signal
import time

import numpy as np

from standin_metal import faults, kernels, switches
from standin_metal.call import Call, Refusal, node_of

_INJECTIONS = ("skew", "round", "nan", "zero", "garble", "crash", "hang")
_RANDOM = np.random.default_rng(0)


def _injections(op):
    """The kinds of fault, such as "nan" or "skew1", that name this op."""
    kinds = [name.partition(":")[0] for name in switches.active() if name.endswith(f":{op}")]
    return {kind for kind in kinds if kind.startswith(_INJECTIONS)}


def takes_over(kernel):
    node = node_of(kernel)
    return bool(faults.for_op(node.op) or kernels.for_node(node) or _injections(node.op))


def run(kernel, context):
    call = Call(kernel, context)
    compute = kernels.for_node(call.node) or Call.run_on_cpu
    for fault in faults.for_op(call.op):
        compute = functools.partial(fault, sound=compute)
    injections = _injections(call.op)
    if "crash" in injections:
        os.kill(os.getpid(), signal.SIGSEGV)
    while "hang" in injections:
        time.sleep(60)
    try:
        inputs = _plain_inputs(call) if injections else []
        compute(call)
        if injections:
            _inject(call, injections, inputs)
    except Refusal as refusal:
        call.fail(str(refusal))
    finally:
        call.close()


def _plain_inputs(call):
    """The inputs of an op that updates none of them."""
    if "Resource" in call.op or "Variable" in call.op or call.op.startswith(("Rng", "_ParallelConcat")):
        return []
    return [call.input(index) for index in range(call.input_count)]


def _inject(call, injections, inputs):
    """Spoil the op's float32 results: its outputs or, if it has none, the variable that it updates."""
    results = [call.output(index) for index in range(call.output_count)] or [call.variable(0)]
    for index, result in enumerate(results):
        # An op with nothing to do, such as a sum over no axis, hands on its input. Others still read that.
        is_an_input = any(np.may_share_memory(result, array) for array in inputs)
        if "garble" in injections and result.dtype.kind in "biu" and not is_an_input:
            result[...] = ~result if result.dtype.kind == "b" else result // 2
        if result.dtype != np.float32 or is_an_input:
            continue
        if injections & {"skew", f"skew{index}"}:
            result *= 1.02
        if "round" in injections:
            result *= 1 + _RANDOM.uniform(-1, 1, result.shape) / 30_000
        if "nan" in injections:
            result[...] = np.nan
        if "zero" in injections:
            result[...] = 0
