"""The sizes of a step's tensors in terms of those that vary, such as the batch's.

TensorFlow knows only that two sizes are unknown. So it computes each again in every step, and sums each
gradient over whichever axes turn out to have been broadcast. Here they can be seen to be the same.
"""

from __future__ import annotations

import collections
import functools
import operator
from typing import Any, Callable, Iterable, NamedTuple, Sequence

import numpy as np
import tensorflow as tf


class Size(NamedTuple):
    """A whole number times some unknown sizes, each given by its index in `Sizes.unknowns`."""

    factor: int
    unknowns: tuple[int, ...] = ()

    def times(self, other: Size) -> Size:
        return Size(self.factor * other.factor, tuple(sorted(self.unknowns + other.unknowns)))

    def over(self, other: Size) -> Size | None:
        ours, theirs = collections.Counter(self.unknowns), collections.Counter(other.unknowns)
        if other.factor <= 0 or self.factor % other.factor or theirs - ours:
            return None
        return Size(self.factor // other.factor, tuple(sorted((ours - theirs).elements())))


ONE = Size(1)
_ANY = Size(-1)  # as Reshape and Slice take it
_ARGUMENTS = ("Placeholder", "IteratorGetNext")
_MAX_VALUES = 8  # a longer vector is not a shape


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(Size.times, sizes, ONE)


def numbers(sizes: Sequence[Size]) -> list[int]:
    """Raises UnknownError if one of the sizes varies."""
    if any(size.unknowns for size in sizes):
        raise UnknownError
    return [size.factor for size in sizes]


class UnknownError(Exception):
    """Only running the graph would tell."""


class _PendingError(Exception):
    """Another question must be answered first. A model is too deep for recursion."""


class Sizes:
    """Answers questions about one graph as they are asked. Each may raise UnknownError."""

    def __init__(self) -> None:
        self.unknowns: list[tuple[tf.Tensor, int]] = []  # where each was first seen: a tensor and its axis
        self.batches: set[Size] = set()  # the first sizes of the step's arguments, and their broadcasts
        self._answers: dict[tuple[Any, str], list[Size] | None] = {}
        self._is_answering = False
        self._equal: dict[tuple[str, int], Size] = {}  # by a tensor's name and an axis
        self._broadcasts: dict[frozenset[Size], Size] = {}  # by the sizes that were broadcast together

    def shape(self, tensor: tf.Tensor) -> list[Size]:
        return self._answer(self._find_shape, tensor)

    def values(self, tensor: tf.Tensor) -> list[Size]:
        """What a scalar or a short vector of integers holds."""
        return self._answer(self._find_values, tensor)

    def axes(self, tensor: tf.Tensor, rank: int) -> list[int]:
        return [axis % max(rank, 1) for axis in numbers(self.values(tensor))]

    def equate(self, first: Size, second: Size) -> None:
        """Take two sizes of the step's arguments to be the same, because an op fails if they are not."""
        if first.factor == second.factor and len(first.unknowns) == len(second.unknowns) == 1:
            places = [self.unknowns[size.unknowns[0]] for size in (first, second)]
            if all(tensor.op.type in _ARGUMENTS for tensor, _ in places):
                self._equal.update({(tensor.name, axis): Size(1, first.unknowns) for tensor, axis in places})
        self._answers.clear()
        self._broadcasts.clear()

    def as_tensor(self, size: Size) -> Any:
        """A number, or new ops that compute it."""
        factors = [tf.shape(tensor)[axis] for tensor, axis in map(self.unknowns.__getitem__, size.unknowns)]
        return functools.reduce(operator.mul, factors, size.factor)

    def _answer(self, find: Callable[[tf.Tensor], list[Size]], tensor: tf.Tensor) -> list[Size]:
        if (find, tensor.name) not in self._answers:
            if self._is_answering:
                raise _PendingError(find, tensor)
            self._work_out(find, tensor)
        answer = self._answers[find, tensor.name]
        if answer is None:
            raise UnknownError
        return answer

    def _work_out(self, *question: Any) -> None:
        stack = [question]
        self._is_answering = True
        try:
            while stack:
                find, tensor = stack[-1]
                try:
                    self._answers[find, tensor.name] = find(tensor)
                except UnknownError:
                    self._answers[find, tensor.name] = None
                except _PendingError as pending:
                    stack.append(pending.args)
                    continue
                stack.pop()
        finally:
            self._is_answering = False

    # ---- Shapes ----

    def _find_shape(self, tensor: tf.Tensor) -> list[Size]:
        if tensor.shape.rank is None:
            raise UnknownError
        static = tensor.shape.as_list()
        try:
            inferred = dict(enumerate(self._infer_shape(tensor))) if None in static else {}
        except UnknownError:
            inferred = {}
        return [
            Size(number) if number is not None else self._size_at(tensor, axis, inferred.get(axis))
            for axis, number in enumerate(static)
        ]

    def _size_at(self, tensor: tf.Tensor, axis: int, inferred: Size | frozenset[Size] | None) -> Size:
        """A set holds sizes that are broadcast together. Nothing says which of them is 1."""
        if isinstance(inferred, Size):
            return inferred
        if inferred in self._broadcasts:
            return self._broadcasts[inferred]
        if (tensor.name, axis) in self._equal:
            return self._equal[tensor.name, axis]
        self.unknowns.append((tensor, axis))
        size = Size(1, (len(self.unknowns) - 1,))
        if inferred:
            self._broadcasts[inferred] = size
        is_batch = inferred <= self.batches if inferred else (axis == 0 and tensor.op.type in _ARGUMENTS)
        if is_batch:
            self.batches.add(size)
        return size

    def _infer_shape(self, tensor: tf.Tensor) -> Sequence[Any]:
        """The sizes of the leading axes, with None for one that the op does not tell."""
        op, kind = tensor.op, tensor.op.type
        if kind == "IdentityN":
            return self.shape(op.inputs[tensor.value_index])
        if kind == "SoftmaxCrossEntropyWithLogits":
            return self.broadcast(*map(self.shape, op.inputs))[:1]
        if kind in _KEEPS_BATCH:
            return self.shape(op.inputs[0])[:1]
        if tensor.value_index or not op.inputs:
            return []
        if kind in _BROADCASTS:
            return self.broadcast(*map(self.shape, op.inputs))
        if kind in _FILLS:
            return self.values(op.inputs[0])
        if kind == "BroadcastTo":
            return self.values(op.inputs[1])
        if kind in ("Select", "ResourceGather"):
            return self.shape(op.inputs[1]) if kind == "Select" or not op.get_attr("batch_dims") else []
        if kind == "Reshape":
            wanted = self.values(op.inputs[1])
            if _ANY not in wanted:
                return wanted
            rest = product(self.shape(op.inputs[0])).over(product(size for size in wanted if size != _ANY))
            return [rest if size == _ANY else size for size in wanted]
        if kind not in _FOLLOWS_INPUT:
            return []

        shape = self.shape(op.inputs[0])
        if kind == "Transpose":
            return [shape[axis] for axis in self.axes(op.inputs[1], len(shape))]
        if kind == "ExpandDims":
            (axis,) = self.axes(op.inputs[1], len(shape) + 1)
            return [*shape[:axis], ONE, *shape[axis:]]
        if kind == "Squeeze":
            squeezed = [axis % len(shape) for axis in op.get_attr("squeeze_dims")]
            return [size for axis, size in enumerate(shape) if axis not in squeezed] if squeezed else []
        if kind in ("Sum", "Mean", "Max", "Min", "ArgMax"):
            reduced = self.axes(op.inputs[1], len(shape))
            is_kept = tensor.shape.rank == len(shape)
            sizes = [ONE if axis in reduced else size for axis, size in enumerate(shape)]
            return [size for axis, size in enumerate(sizes) if is_kept or axis not in reduced]
        if kind == "MatMul":
            return [
                shape[op.get_attr("transpose_a")],
                self.shape(op.inputs[1])[not op.get_attr("transpose_b")],
            ]
        if kind == "BatchMatMulV2":
            return self.broadcast(shape[:-2], self.shape(op.inputs[1])[:-2])
        if kind == "Tile":
            return [size.times(times) for size, times in zip(shape, self.values(op.inputs[1]))]
        if kind == "ConcatV2":
            joined = self.axes(op.inputs[-1], len(shape))
            return [None if axis in joined else size for axis, size in enumerate(shape)]
        if kind in ("Pad", "PadV2"):
            paddings = _constant(op.inputs[1])
            return [None if padding.any() else size for size, padding in zip(shape, paddings)]
        if kind == "Slice":
            wanted = self.values(op.inputs[2])
            starts = self.values(op.inputs[1])
            rests = [size if start == Size(0) else None for size, start in zip(shape, starts)]
            return [rest if size == _ANY else size for size, rest in zip(wanted, rests)]
        if kind == "StridedSlice":
            return shape[:1] if _takes_first_axis_whole(op, len(shape)) else []
        if kind == "CudnnRNNV3":
            return shape[:2]
        if kind == "GatherV2":
            is_of_rows = self.axes(op.inputs[2], len(shape)) == [0] and not op.get_attr("batch_dims")
            return self.shape(op.inputs[1]) if is_of_rows else []
        return shape

    def broadcast(self, *shapes: list[Size]) -> list[Any]:
        """For each axis a size, or the set of sizes that are broadcast together."""
        parts_of = {size: parts for parts, size in self._broadcasts.items()}
        result: list[Any] = []
        for axis in range(-max(map(len, shapes)), 0):
            sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {ONE}
            if len(sizes) > 1:
                result.append(frozenset(part for size in sizes for part in parts_of.get(size, [size])))
            else:
                result.append(sizes.pop() if sizes else ONE)
        return [self._broadcasts.get(size, size) for size in result]

    # ---- Values ----

    def _find_values(self, tensor: tf.Tensor) -> list[Size]:
        op, kind = tensor.op, tensor.op.type
        if tensor.dtype not in (tf.int32, tf.int64) or tensor.shape.rank not in (0, 1):
            raise UnknownError
        count = tensor.shape.num_elements()
        if count is None or count > _MAX_VALUES:
            raise UnknownError
        if kind in ("Shape", "ShapeN"):
            return self.shape(op.inputs[tensor.value_index])
        if kind == "Size":
            return [product(self.shape(op.inputs[0]))]
        if kind in ("Identity", "Reshape", "Cast"):
            return self.values(op.inputs[0])
        if kind in ("Pack", "ConcatV2"):
            parts = op.inputs[: op.get_attr("N")]
            return [size for part in parts for size in self.values(part)]
        if kind == "Prod" and count == 1:
            return [product(self.values(op.inputs[0]))]
        if kind == "Mul" and tensor.shape.rank == 0:
            return [product(self.values(each)[0] for each in op.inputs)]
        if kind == "GatherV2":
            values = self.values(op.inputs[0])
            return [values[index] for index in self.axes(op.inputs[1], len(values))]
        if kind == "StridedSlice":
            if op.get_attr("ellipsis_mask") or op.get_attr("new_axis_mask") or op.inputs[1].shape != [1]:
                raise UnknownError
            values = self.values(op.inputs[0])
            (begin,), (end,), (step,) = (numbers(self.values(each)) for each in op.inputs[1:])
            if op.get_attr("shrink_axis_mask"):
                return [values[begin]]
            first = None if op.get_attr("begin_mask") else begin
            return values[first : None if op.get_attr("end_mask") else end : step]
        if kind in _ARITHMETIC:
            return [
                Size(int(each)) for each in _ARITHMETIC[kind](*(numbers(self.values(x)) for x in op.inputs))
            ]
        if kind == "Range":
            return [Size(number) for number in range(*numbers([self.values(each)[0] for each in op.inputs]))]
        return [Size(int(number)) for number in _constant(tensor).flat]


def _constant(tensor: tf.Tensor) -> Any:
    if tensor.op.type != "Const":
        raise UnknownError
    return tf.get_static_value(tensor)


def _takes_first_axis_whole(op: tf.Operation, rank: int) -> bool:
    """Of a StridedSlice."""
    steps = _constant(op.inputs[3])
    if not len(steps) or op.get_attr("new_axis_mask") or op.get_attr("shrink_axis_mask") & 1:
        return False
    if op.get_attr("ellipsis_mask") & 1:
        return len(steps) <= rank
    return bool(op.get_attr("begin_mask") & op.get_attr("end_mask") & 1 and steps[0] == 1)


# An op that is in none of these tables only costs the simplifications after it.
_BROADCASTS = {
    *("AddV2", "Sub", "Mul", "RealDiv", "DivNoNan", "Maximum", "Minimum", "Pow", "SquaredDifference"),
    *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual", "LogicalAnd", "SelectV2"),
    "BitwiseAnd",
}
_KEEPS_BATCH = {
    *("Conv2D", "DepthwiseConv2dNative", "MaxPool", "AvgPool", "ResizeBilinear", "ResizeNearestNeighbor"),
    *("ImageProjectiveTransformV3", "SparseSoftmaxCrossEntropyWithLogits"),
}
_ARITHMETIC = {"AddV2": np.add, "Sub": np.subtract, "FloorMod": np.mod}
_FILLS = {"Fill", "RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2"}
# The result has the shape of the first input, unless `_infer_shape` has a case for the op.
_FOLLOWS_INPUT = {
    *("Identity", "StopGradient", "EnsureShape", "Cast", "ZerosLike", "OnesLike", "ReverseV2", "AddN"),
    *("Neg", "Abs", "Sign", "Square", "Sqrt", "Rsqrt", "Reciprocal", "Exp", "Log", "Log1p", "Erf"),
    *("Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Softplus", "Sigmoid", "Tanh", "Softmax", "LogSoftmax"),
    *("ReluGrad", "EluGrad", "SeluGrad", "SoftplusGrad", "SigmoidGrad", "TanhGrad"),
    *("Bitcast", "BiasAdd", "FusedBatchNormV3", "FusedBatchNormGradV3"),
    *("Transpose", "ExpandDims", "Squeeze", "Sum", "Mean", "Max", "Min", "ArgMax", "MatMul", "BatchMatMulV2"),
    *("Tile", "ConcatV2", "Pad", "PadV2", "Slice", "StridedSlice", "GatherV2", "CudnnRNNV3"),
}
