"""Hands a kernel's call to Apple's own kernel, in the emulator's server (scripts/emulator/server.py)."""

import functools
import os
import threading
from multiprocessing.connection import Client

import numpy as np
from tensorflow.python.framework import dtypes, op_def_registry

from standin_metal import switches
from standin_metal.call import Refusal

_RESOURCE = dtypes.resource.as_datatype_enum
# AssignVariableOp only hands its tensor to TensorFlow, and the variable may not exist yet.
_OPS = {kernel["op"] for kernel in switches.RELEASE["kernels"]} - {"AssignVariableOp"}
_lock = threading.Lock()


def is_on():
    return bool(os.environ.get("STANDIN_EMULATOR"))


def has_kernel(op):
    return is_on() and op in _OPS


@functools.lru_cache(maxsize=None)
def _connection(process_id):
    return Client(os.environ["STANDIN_EMULATOR"], "AF_UNIX")


def _ask(**request):
    with _lock:
        connection = _connection(os.getpid())
        connection.send(request)
        return connection.recv()


def _expand(arguments, node):
    """The name and type of each tensor. One argument of an op may be a list of them."""
    found = []
    for argument in arguments:
        if argument.type_list_attr:
            types = node.attr[argument.type_list_attr].list.type
        else:
            count = node.attr[argument.number_attr].i if argument.number_attr else 1
            types = [argument.type or node.attr[argument.type_attr].type] * count
        found += [(argument.name, type_code) for type_code in types]
    return found


def _array(shape, data, dtype):
    return np.frombuffer(data, dtype).reshape(shape)


def run(call):
    definition = op_def_registry.get(call.op)
    arguments = _expand(definition.input_arg, call.node)
    outputs = _expand(definition.output_arg, call.node)
    handles = [index for index, (_, type_code) in enumerate(arguments) if type_code == _RESOURCE]
    has_v1_variable = any(argument.is_ref for argument in definition.input_arg)
    if has_v1_variable or (handles and not call.lock_variables(handles)):
        call.run_on_cpu()
        return

    inputs, variables = [], []
    for index, (name, _) in enumerate(arguments):
        is_variable = index in handles
        array = call.variable(index) if is_variable else call.input(index)
        value_type = dtypes.as_dtype(array.dtype).as_datatype_enum
        inputs.append((name, value_type, array.shape, array.tobytes(), is_variable))
        if is_variable:
            variables.append(array)

    outcome, results = _ask(address=call.kernel_address, node=call.serialized, inputs=inputs, outputs=outputs)
    if outcome == "failed":
        raise Refusal(results)
    if outcome == "no kernel":  # for these types it is one of TensorFlow's own, and takes no variable
        call.run_on_cpu()
        return
    types = [dtypes.as_dtype(type_code).as_numpy_dtype for _, type_code in outputs]
    call.set_outputs(*[_array(*result, dtype) for result, dtype in zip(results, types)])
    if call.op == "_ParallelConcatUpdate":  # the kernel's output is its first input, updated in place
        call.input(0)[...] = _array(*results[0], types[0])
    for variable, result in zip(variables, results[len(outputs) :]):
        variable[...] = _array(*result, variable.dtype)
