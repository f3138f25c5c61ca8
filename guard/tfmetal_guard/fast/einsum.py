"""Einsum as a matrix product. The plugin has no Einsum, so attention would otherwise run on the CPU."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf
from tensorflow.python.ops import special_math_ops

from .context import in_keras_step, is_plain_input, may_fuse
from .kernels import is_on

_MAX_RANK = 4


def rewrite(op_type: str, arguments: dict[str, Any]) -> Any:
    """For the op hook. Any other function keeps the op, unless it turns out to be a step."""
    if not (tf.executing_eagerly() or in_keras_step()) or not may_fuse():
        return NotImplemented
    equation, operands = tf.compat.as_str(arguments["equation"]), arguments["inputs"]
    if not _is_matrix_product(equation, operands) or not is_on("einsum"):
        return NotImplemented
    return _product(equation, operands)


def rewrite_batched(op_type: str, arguments: dict[str, Any]) -> Any:
    """A batch times one matrix is one product. Batched, the matrix has a gradient for each example."""
    batch, matrix = arguments["x"], arguments["y"]
    if not in_keras_step() or arguments["adj_x"] or arguments["adj_y"] or not is_plain_input(batch):
        return NotImplemented
    if batch.dtype != tf.float32 or matrix.shape.rank != 2 or not matrix.shape.num_elements():
        return NotImplemented
    if batch.shape[-1] != matrix.shape[0] or not may_fuse() or not is_on("einsum"):
        return NotImplemented
    rows = tf.matmul(tf.reshape(batch, [-1, matrix.shape[0]]), matrix)
    product = tf.reshape(rows, tf.concat([tf.shape(batch)[:-1], matrix.shape[1:]], 0))
    product.set_shape([*batch.shape[:-1], matrix.shape[1]])
    return product


def substitute(op: tf.Operation) -> tf.Tensor | None:
    equation, operands = op.get_attr("equation").decode(), list(op.inputs)
    return _product(equation, operands) if _is_matrix_product(equation, operands) else None


def _product(equation: str, operands: Sequence[tf.Tensor]) -> tf.Tensor:
    # This is how TensorFlow did it before it had the op: transposes around a matmul.
    product = special_math_ops._einsum_v1(equation, *operands)

    # The op knows a size if either operand does.
    *terms, output = equation.replace("->", ",").split(",")
    sizes = {}
    for term, operand in zip(terms, operands):
        sizes.update({label: size for label, size in zip(term, operand.shape) if size is not None})
    product.set_shape([sizes.get(label) for label in output])
    return product


def _is_matrix_product(equation: str, operands: list[tf.Tensor]) -> bool:
    """Two operands that share an axis to sum over, with no diagonal and no broadcasting."""
    terms = equation.replace("->", ",").split(",")
    if len(operands) != 2 or len(terms) != 3:
        return False
    for term in terms:
        if not term.isalpha() or len(set(term)) != len(term) or len(term) > _MAX_RANK:
            return False

    sizes: dict[str, int] = {}
    for term, operand in zip(terms, operands):
        if not is_plain_input(operand) or operand.dtype != tf.float32 or operand.shape.rank != len(term):
            return False
        for label, size in zip(term, operand.shape):
            if size is not None and sizes.setdefault(label, size) != size:
                return False  # the op has the better error

    left, right, output = map(set, terms)
    return bool((left & right) - output) and left ^ right <= output <= left | right
