"""Products, activations, elementwise ops and reductions."""

from __future__ import annotations

import itertools
from typing import Iterator

import numpy as np
import tensorflow as tf

from ..values import below, distinct, positive, signed
from .case import Case, case

_SHAPES = {"a matrix": (3, 4), "rank 4": (2, 1, 3, 5)}


def products() -> Iterator[Case]:
    for first, second in itertools.product((False, True), repeat=2):
        label = f"transposed: {first}, {second}"
        yield case("MatMul", label, a=signed(3, 3), b=signed(3, 3), transpose_a=first, transpose_b=second)
        adjoints = {"adj_x": first, "adj_y": second}
        yield case("BatchMatMul", label, x=signed(2, 3, 3), y=signed(2, 3, 3), **adjoints)
        yield case("BatchMatMulV2", label, x=signed(2, 1, 3, 3), y=signed(2, 3, 3), **adjoints)
    yield case("MatMul", "not square", a=signed(5, 12), b=signed(12, 7))
    for op in ("BatchMatMul", "BatchMatMulV2"):
        yield case(op, "not square", x=signed(2, 3, 8), y=signed(2, 8, 4))


def biases() -> Iterator[Case]:
    # A matrix has no channels to put first, and the plugin builds an invalid graph if told that it has.
    ranks = {"NHWC": (2, 3, 4, 5), "NCHW": (3, 4, 5)}
    for layout in ranks:
        for rank in ranks[layout]:
            label = f"{layout}, rank {rank}"
            shape: tuple[int, ...] = (2,) * rank
            yield case("BiasAdd", label, value=signed(*shape), bias=signed(2), data_format=layout)
            yield case("BiasAddGrad", label, out_backprop=signed(*shape), data_format=layout)
    yield case("BiasAddGrad", "no rows", out_backprop=signed(0, 3))
    for label, shape in _SHAPES.items():
        yield case("BiasAddV1", label, value=signed(*shape), bias=signed(shape[-1]))


def _leaky_relu(alpha: float) -> Iterator[Case]:
    for label, shape in {f"alpha={alpha}": (3, 4), f"alpha={alpha}, rank 3": (2, 3, 5)}.items():
        features = signed(*shape)
        yield case("LeakyRelu", label, features=features, alpha=alpha)
        yield case("LeakyReluGrad", label, gradients=signed(*shape), features=features, alpha=alpha)


def steep_leaky_relus() -> Iterator[Case]:
    yield from _leaky_relu(2.0)


def activations() -> Iterator[Case]:
    for label, shape in _SHAPES.items():
        features = 5 * signed(*shape)  # some beyond 6
        for op in ("Relu", "Relu6"):
            yield case(op, label, features=features)
            yield case(f"{op}Grad", label, gradients=signed(*shape), features=features)
        for op in ("Sigmoid", "Tanh"):
            yield case(op, label, x=signed(*shape))
            yield case(f"{op}Grad", label, y=signed(*shape), dy=signed(*shape))
    yield from _leaky_relu(0.125)
    yield from _leaky_relu(0.5)

    all_logits = {"small logits": signed(3, 4), "large logits": 200 * signed(3, 4), "wider": signed(2, 9)}
    for label, logits in all_logits.items():
        rows, classes = logits.shape
        shares = positive(rows, classes)
        shares /= shares.sum(1, keepdims=True)
        yield case("Softmax", label, logits=logits)
        yield case("LogSoftmax", label, logits=logits)
        yield case("SoftmaxCrossEntropyWithLogits", label, features=logits, labels=shares)
        for dtype in ("int32", "int64"):
            labels = below(classes, rows).astype(dtype)
            op = "SparseSoftmaxCrossEntropyWithLogits"
            yield case(op, f"{label}, {dtype} labels", features=logits, labels=labels)
    yield case("Softmax", "no rows", logits=signed(0, 3))


def arithmetic() -> Iterator[Case]:
    for group in (_unary, _binary, _reductions):
        yield from group()


def _unary() -> Iterator[Case]:
    for label, shape in _SHAPES.items():
        x = signed(*shape)
        x.flat[0] = 0
        for op in ("Abs", "Erf", "Exp", "Floor", "Neg", "OnesLike", "Sign", "Square", "ZerosLike"):
            yield case(op, label, x=x)
        for op in ("Log", "Log1p", "Reciprocal", "Rsqrt", "Sqrt"):
            yield case(op, label, x=positive(*shape))
        yield case("RsqrtGrad", label, y=positive(*shape), dy=signed(*shape))
        yield case("LogicalNot", label, x=x > 0)
        yield case("L2Loss", label, t=x)


def _binary() -> Iterator[Case]:
    sums = ("Add", "AddV2", "Sub", "SquaredDifference", "Maximum", "Minimum")
    quotients = ("Mul", "Div", "RealDiv", "TruncateDiv")
    comparisons = ("Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual")
    for label, shape in {"one shape": (3, 4), "broadcast": (2, 1, 1), "a scalar": ()}.items():
        x = signed(*shape)
        y = signed(3, 4)
        y.flat[0] = x.flat[0]  # which tells < from <=
        for op in (*sums, *quotients, *comparisons):
            yield case(op, label, x=x, y=y)
        for op in ("LogicalAnd", "LogicalOr"):
            yield case(op, label, x=x > 0, y=y > 0)
        yield case("DivNoNan", label, x=x, y=np.maximum(y, 0))
        yield case("Pow", label, x=positive(*shape), y=y)
        yield case("SelectV2", label, condition=signed(3, 4) > 0, t=y, e=x)
    x = signed(3, 4)
    yield case("Pow", "the cube of a negative number", x=x, y=3.0)  # as in GELU
    yield case("Select", "rows", condition=[True, False, True], t=x, e=-x)
    yield case("Select", "elements", condition=signed(2, 5) > 0, t=signed(2, 5), e=signed(2, 5))
    for count, length in [(2, 4), (3, 4), (9, 5)]:
        yield case("AddN", f"{count} terms", inputs=list(signed(count, length)))


def _reductions() -> Iterator[Case]:
    for op in ("Sum", "Mean", "Max", "Min", "Prod"):
        for axes, keep in itertools.product(([0], [-1], [0, 2], []), (False, True)):
            label = f"axes {axes}, keep_dims={keep}"
            yield case(op, label, input=signed(2, 2, 2), reduction_indices=np.int32(axes), keep_dims=keep)
        yield case(op, "a matrix", input=signed(3, 5), reduction_indices=[1])
    for op in ("Sum", "Prod"):  # as in a batch with no boxes, or a mask that keeps nothing
        yield case(op, "no rows", input=signed(0, 3), reduction_indices=[0])


def empty_means() -> Iterator[Case]:
    """As of a loss whose mask keeps nothing."""
    yield case("Mean", "no rows", input=signed(0, 3), reduction_indices=[0])
    yield case("Mean", "no columns", input=signed(2, 0), reduction_indices=[-1], keep_dims=True)


def fills() -> Iterator[Case]:
    for value in (1.5, -2.0, 0.0, 1e-7):
        yield case("Fill", str(value), dims=[2, 2], value=value)
        yield case("Range", f"from {value}", start=value, limit=2.9, delta=0.75)
    yield case("Fill", "rank 3", dims=[3, 1, 4], value=0.25)
    for dtype in (np.int32, np.int64):
        bounds = {"start": dtype(2**30), "limit": dtype(2**30 + 3), "delta": dtype(1)}
        yield case("Range", dtype.__name__, **bounds)


def rankings() -> Iterator[Case]:
    for k in (2, 20):
        yield case("TopKV2", f"k={k}", input=distinct(2, 30), k=k)
    yield case("TopKV2", "a whole sort", input=distinct(40), k=40)
    for op in ("ArgMax", "ArgMin"):
        for axis in (0, -1):
            yield case(op, f"axis {axis}", input=distinct(5, 5), dimension=axis, output_type=tf.int32)
        yield case(op, "rank 3", input=distinct(2, 6, 3), dimension=1, output_type=tf.int64)
    for rows, k in [(6, 1), (6, 2), (9, 2)]:
        label = f"{rows} rows, k={k}"
        scores = distinct(rows, 4)
        for dtype in (np.int32, np.int64):
            targets = below(4, rows).astype(dtype)
            yield case(
                "InTopKV2", f"{label}, {targets.dtype}", predictions=scores, targets=targets, k=dtype(k)
            )


def types() -> Iterator[Case]:
    """One shape in several types, so that a cache which forgets the type shows."""
    dtypes = (tf.float32, tf.float16, tf.int32, tf.int64)
    for dtype in dtypes:
        label = dtype.name
        x = (8 * distinct(3, 5)).astype(dtype.as_numpy_dtype)  # small whole numbers
        for op in ("Abs", "Sign", "Square"):
            yield case(op, label, x=x)
        for op in ("AddV2", "Mul", "Maximum", "Less"):
            yield case(op, label, x=x, y=x[::-1])
        for op in ("Sum", "Max", "Prod"):
            yield case(op, label, input=x, reduction_indices=[0])
        yield case("Transpose", label, x=x, perm=[1, 0])
        yield case("Tile", label, input=x, multiples=[2, 1])
        yield case("GatherV2", label, params=x, indices=[2, 0], axis=0)
        yield case("ArgMax", label, input=x, dimension=1, output_type=tf.int32)
        yield case("Snapshot", label, input=x)
        for target in (*dtypes, tf.bool):
            if target != dtype:
                yield case("Cast", f"{label} to {target.name}", x=x, DstT=target)
    yield case("Snapshot", "a vector", input=signed(7))
    yield case("Cast", "fractions to int32", x=3 * signed(7), DstT=tf.int32)
    yield case("Cast", "bool to float32", x=signed(7) > 0, DstT=tf.float32)
