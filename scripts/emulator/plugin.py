"""Runs one of Apple's kernels on NumPy arrays, by playing TensorFlow's side of the kernel API."""

from __future__ import annotations

import functools
import struct
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from emulator import metal
from emulator.machine import MEGABYTE, Crash
from emulator.registration import TYPES, Registration, register_kernels
from emulator.system import NEWEST_MACOS, System

_INVALID_ARGUMENT = 3
# Large tensors last for one call, or training would fill the memory. A kernel may keep a small one as state.
_LARGE_TENSOR = 1 << 16
_SCRATCH_SIZE = 2048 * MEGABYTE
_NUMBER_CODES = {"Bool": "?", "Float": "f", "Int32": "i", "Int64": "q", "Type": "i"}
_WITH_NO_WORK = (
    *("TF_DeleteTensor", "TF_DeleteStatus", "TF_MaybeLockVariableInputMutexesInOrder"),
    *("TF_ReleaseVariableInputLockHolder", "TF_OpKernelContext_ForwardRefInputToRefOutput"),
)


class Refusal(Exception):
    """The kernel failed as TensorFlow expects it to, with a message."""


class NoKernel(Exception):
    """The plugin registers nothing for this op and these types."""


@dataclass
class Tensor:
    """TF_Tensor."""

    dtype: Any
    shape: tuple[int, ...]
    buffer: metal.Buffer
    on_host: bool

    @property
    def values(self) -> Any:
        return self.buffer.view(self.shape, self.dtype.as_numpy_dtype)


@dataclass(frozen=True)
class Argument:
    """An input or output of a node. The value of a variable's handle is that of the variable."""

    name: str
    dtype: Any
    value: Any = None
    is_variable: bool = False


@dataclass(frozen=True)
class Kernel:
    registration: Registration
    instance: int
    attributes: dict[str, Any]


def _int32(register: int) -> int:
    return int(struct.unpack("<i", struct.pack("<I", register & 0xFFFFFFFF))[0])


class Plugin:
    def __init__(self, images: Path, release: str, macos: tuple[int, int] = NEWEST_MACOS) -> None:
        self._system = System(images, release, macos)
        self._registrations = register_kernels(self._system)
        self._runtime, self._stream = metal.start(self._system)
        self._statuses: dict[int, tuple[int, str]] = {}
        self._tensors: dict[int, Tensor] = {}
        self._failure: str | None = None
        self._attributes: dict[str, Any] = {}
        self._host_memory: list[str] = []
        self._inputs: list[tuple[Argument, Tensor]] = []
        self._output_arguments: list[Argument] = []
        self._outputs: dict[int, Tensor] = {}
        self._scratch = self._system.map(_SCRATCH_SIZE)
        self._scratch_used = 0

        stubs = self._system.stubs
        stubs.update(dict.fromkeys(_WITH_NO_WORK, lambda *_: 0))
        stubs.update({name: getattr(self, name) for name in dir(self) if name.startswith("TF_")})
        for kind, code in _NUMBER_CODES.items():
            stubs[f"TF_OpKernelConstruction_GetAttr{kind}"] = functools.partial(self._get_number, code)
            stubs[f"TF_OpKernelConstruction_GetAttr{kind}List"] = functools.partial(self._get_numbers, code)

    def trace(self) -> None:
        """From now on, print each message that goes to MPSGraph."""
        self._runtime.trace = functools.partial(print, file=sys.stderr)

    def create(self, op: str, attributes: dict[str, Any]) -> Kernel:
        """Types among the attributes are TensorFlow's DTypes."""
        for registration in self._registrations:
            constraints = registration.types.items()
            if registration.op == op and all(attributes.get(a) == TYPES.index(t) for a, t in constraints):
                self._attributes = attributes
                return Kernel(registration, self._call(registration.create, 0), attributes)
        raise NoKernel(op)

    def compute(self, kernel: Kernel, inputs: list[Argument], outputs: list[Argument]) -> list[Any]:
        """The outputs, with None for one that is not set, and then the values of the variables."""
        self._host_memory = kernel.registration.host_memory
        self._scratch_used = 0
        self._inputs = []
        for argument in inputs:
            on_host = argument.name in self._host_memory and not argument.is_variable
            tensor = self._allocate(argument.dtype, np.shape(argument.value), on_host)
            tensor.values[...] = argument.value
            self._inputs.append((argument, tensor))
        self._output_arguments = outputs
        self._outputs = {}
        self._call(kernel.registration.compute, kernel.instance, 0)

        results = [self._outputs.get(index) for index in range(len(outputs))]
        results += [tensor for argument, tensor in self._inputs if argument.is_variable]
        return [None if tensor is None else tensor.values.copy() for tensor in results]

    def _call(self, function: int, *arguments: int) -> int:
        self._failure = None
        try:
            result = self._system.call(function, *arguments)
        except Crash as crash:
            raise Crash(f"{crash} {self._failure or ''}".strip()) from None
        if self._failure is not None:
            raise Refusal(self._failure)
        return result

    def _allocate(self, dtype: Any, shape: Any, on_host: bool) -> Tensor:
        size = int(np.prod(shape)) * dtype.size
        if size < _LARGE_TENSOR:
            address = self._system.keep(bytes(size))
        else:
            address = self._scratch + self._scratch_used
            self._scratch_used += size // 64 * 64 + 64
            if self._scratch_used > _SCRATCH_SIZE:
                raise NotImplementedError("The emulator has too little memory for this call.")
        return Tensor(dtype, tuple(shape), metal.Buffer(address, size), on_host)

    def _handle(self, tensor: Tensor) -> int:
        handle = self._system.keep(b"")
        self._tensors[handle] = tensor
        return handle

    def _shape(self, dims: int, rank: int) -> tuple[int, ...]:
        return tuple(self._system.words(dims, _int32(rank)))

    # ---- Statuses ----

    def TF_NewStatus(self, *_: int) -> int:
        return self._system.keep(b"")

    def TF_SetStatus(self, status: int, code: int, message: int, *_: int) -> None:
        self._statuses[status] = (_int32(code), self._system.text(message) if message else "")

    def TF_GetCode(self, status: int, *_: int) -> int:
        return self._statuses.get(status, (0, ""))[0]

    def TF_Message(self, status: int, *_: int) -> int:
        return self._system.keep(self._statuses.get(status, (0, ""))[1].encode())

    def TF_OpKernelContext_Failure(self, context: int, status: int, *_: int) -> None:
        code, message = self._statuses.get(status, (0, ""))
        if code and self._failure is None:
            self._failure = message

    TF_OpKernelConstruction_Failure = TF_OpKernelContext_Failure

    # ---- Attributes ----

    def _attribute(self, name: int, status: int) -> Any:
        text = self._system.text(name)
        missing = (_INVALID_ARGUMENT, f"No attr named '{text}' in NodeDef")
        self._statuses[status] = (0, "") if text in self._attributes else missing
        value = self._attributes.get(text)
        return value.as_datatype_enum if isinstance(value, tf.DType) else value

    def _get_number(self, code: str, context: int, name: int, out: int, status: int, *_: int) -> None:
        value = self._attribute(name, status)
        if value is not None:
            self._system.write(out, struct.pack(f"<{code}", value))

    def _get_numbers(
        self, code: str, context: int, name: int, out: int, most: int, status: int, *_: int
    ) -> None:
        values = (self._attribute(name, status) or [])[: _int32(most)]
        self._system.write(out, struct.pack(f"<{len(values)}{code}", *values))

    def TF_OpKernelConstruction_HasAttr(self, context: int, name: int, *_: int) -> bool:
        return self._system.text(name) in self._attributes

    def TF_OpKernelConstruction_GetAttrSize(
        self, context: int, name: int, list_size: int, total_size: int, status: int, *_: int
    ) -> None:
        value = self._attribute(name, status)
        items = value if isinstance(value, list) else [value]
        self._system.write(list_size, struct.pack("<i", len(value) if isinstance(value, list) else -1))
        total = sum(len(item) for item in items if isinstance(item, (str, tuple)))  # a tuple is a shape
        self._system.write(total_size, struct.pack("<i", total))

    def TF_OpKernelConstruction_GetAttrTensorShape(
        self, context: int, name: int, out: int, rank: int, status: int, *_: int
    ) -> None:
        self._system.put(out, *self._attribute(name, status)[:rank])

    def TF_OpKernelConstruction_GetAttrString(
        self, context: int, name: int, out: int, most: int, status: int, *_: int
    ) -> None:
        self._system.write(out, (self._attribute(name, status) or "").encode()[:most])

    def TF_OpKernelConstruction_GetAttrStringList(
        self, context: int, name: int, out: int, lengths: int, most: int, storage: int, size: int, status: int
    ) -> None:
        values = self._attribute(name, status) or []
        self._system.put(out, *[self._system.keep(value.encode()) for value in values])
        self._system.put(lengths, *map(len, values))

    # ---- Inputs and outputs ----

    def TF_GetStream(self, *_: int) -> int:
        return self._runtime.address_of(self._stream)

    def TF_NumInputs(self, *_: int) -> int:
        return len(self._inputs)

    def TF_NumOutputs(self, *_: int) -> int:
        return len(self._output_arguments)

    def TF_GetInput(self, context: int, index: int, out: int, status: int, *_: int) -> None:
        if not 0 <= _int32(index) < len(self._inputs):
            self._statuses[status] = (_INVALID_ARGUMENT, "input index out of range")
            return
        argument, tensor = self._inputs[_int32(index)]
        if argument.is_variable:
            tensor = replace(tensor, dtype=tf.resource, shape=(), on_host=True)
        self._system.put(out, self._handle(tensor))

    def TF_GetInputByName(self, context: int, name: int, out: int, status: int, *_: int) -> None:
        names = [argument.name for argument, _ in self._inputs]
        text = self._system.text(name)
        self.TF_GetInput(context, names.index(text) if text in names else -1, out, status)

    def TF_GetInputTensorFromVariable(
        self,
        context: int,
        index: int,
        locked: int,
        variant: int,
        sparse: int,
        copy: int,
        out: int,
        status: int,
    ) -> None:
        self._system.put(out, self._handle(self._inputs[_int32(index)][1]))

    def TF_AssignUpdateVariable(
        self,
        context: int,
        index: int,
        value: int,
        operation: int,
        variant: int,
        copy: int,
        update: int,
        *_: int,
    ) -> int:
        """Ends in the plugin's update(context, variable, value, operation). The last is already in place."""
        variable_and_value = [self._handle(self._inputs[_int32(each)][1]) for each in (index, value)]
        self._system.jump(update, *variable_and_value)
        return context

    def TF_ExpectedOutputDataType(self, context: int, index: int, *_: int) -> int:
        return int(self._output_arguments[_int32(index)].dtype.as_datatype_enum)

    def TF_AllocateOutput(self, context: int, index: int, dtype: int, dims: int, rank: int, *_: int) -> int:
        argument = self._output_arguments[_int32(index)]
        tensor = self._allocate(argument.dtype, self._shape(dims, rank), argument.name in self._host_memory)
        self._outputs[_int32(index)] = tensor
        return self._handle(tensor)

    def TF_ForwardInputOrAllocateOutput(
        self,
        context: int,
        candidates: int,
        count: int,
        index: int,
        dims: int,
        rank: int,
        forwarded: int,
        *_: int,
    ) -> int:
        if forwarded:
            self._system.write(forwarded, struct.pack("<i", -1))
        return self.TF_AllocateOutput(context, index, 0, dims, rank)

    def TF_SetOutput(self, context: int, index: int, tensor: int, *_: int) -> None:
        self._outputs[_int32(index)] = self._tensors[tensor]

    # ---- Tensors ----

    def TF_AllocateTensor(self, dtype: int, dims: int, rank: int, *_: int) -> int:
        return self._handle(self._allocate(tf.as_dtype(_int32(dtype)), self._shape(dims, rank), True))

    def TF_AllocateTemp(
        self, context: int, dtype: int, dims: int, rank: int, attributes: int, *_: int
    ) -> int:
        on_host = bool(attributes and self._system.read(attributes + 8, 1)[0])
        return self._handle(self._allocate(tf.as_dtype(_int32(dtype)), self._shape(dims, rank), on_host))

    def TF_TensorBitcastFrom(
        self, source: int, dtype: int, target: int, dims: int, rank: int, *_: int
    ) -> None:
        shape = self._shape(dims, rank)
        self._tensors[target] = replace(self._tensors[source], dtype=tf.as_dtype(_int32(dtype)), shape=shape)

    def TF_DataTypeSize(self, dtype: int, *_: int) -> int:
        return int(tf.as_dtype(_int32(dtype)).size)

    def TF_TensorType(self, tensor: int, *_: int) -> int:
        return int(self._tensors[tensor].dtype.as_datatype_enum)

    def TF_NumDims(self, tensor: int, *_: int) -> int:
        return len(self._tensors[tensor].shape)

    def TF_Dim(self, tensor: int, axis: int, *_: int) -> int:
        return self._tensors[tensor].shape[_int32(axis)]

    def TF_TensorElementCount(self, tensor: int, *_: int) -> int:
        return int(np.prod(self._tensors[tensor].shape))

    def TF_TensorData(self, handle: int, *_: int) -> int:
        """The address of a tensor on the device is that of its MTLBuffer."""
        tensor = self._tensors[handle]
        if not tensor.buffer.bytes.size:
            return 0
        return tensor.buffer.address if tensor.on_host else self._runtime.address_of(tensor.buffer)
