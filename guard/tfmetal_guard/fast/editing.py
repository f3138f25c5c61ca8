"""Walk and rewire the graph of a function that has been traced."""

from __future__ import annotations

import contextlib
from typing import Any, Collection, Iterator

import tensorflow as tf

RESHAPES = ("Reshape", "ExpandDims", "Squeeze", "Identity")  # the same values, in the same order


def live_operations(graph: Any) -> list[tf.Operation]:
    """The ops that a call of the function runs, each after its inputs."""
    results = [tensor.op for tensor in graph.outputs] + list(graph.control_outputs)
    stack = [(op, False) for op in results]
    seen = set()
    ordered = []
    while stack:  # a model is too deep for recursion
        op, inputs_are_done = stack.pop()
        if inputs_are_done:
            ordered.append(op)
        elif op not in seen:
            seen.add(op)
            stack.append((op, True))
            stack += [(tensor.op, False) for tensor in op.inputs]
            stack += [(control, False) for control in op.control_inputs]
    return ordered


def source_of(tensor: tf.Tensor, through: Collection[str] = RESHAPES) -> tf.Tensor:
    """The tensor as it was before the ops of these types."""
    while tensor.op.type in through:
        tensor = tensor.op.inputs[0]
    return tensor


def first_producers(tensor: tf.Tensor, *op_types: str) -> list[tf.Operation] | None:
    """The op that makes the tensor, the op that makes its first input, and so on, if of these types."""
    producers: list[tf.Operation] = []
    for op_type in op_types:
        op = producers[-1].inputs[0].op if producers else tensor.op
        if op.type != op_type:
            return None
        producers.append(op)
    return producers


@contextlib.contextmanager
def in_place_of(op: tf.Operation) -> Iterator[None]:
    """The ops that the block builds are named after this one, and run where and when it would."""
    with tf.name_scope(f"{op.name}/"), op.graph.device(op.device), tf.control_dependencies(op.control_inputs):
        yield


def replace(op: tf.Operation, new: tf.Tensor | list[tf.Tensor]) -> None:
    """The op stays in the graph, but nothing needs it any more, so it does not run. It must not write."""
    results = tf.nest.flatten(new)
    for old, result in zip(op.outputs, results):
        result.set_shape(old.shape)
        for consumer in old.consumers():
            for index, tensor in enumerate(list(consumer.inputs)):
                if tensor is old:
                    consumer._update_input(index, result)

    # An op that reads a variable also has its place in an order.
    successor = results[0].op
    for follower in op._control_outputs:
        controls = [successor if control is op else control for control in follower.control_inputs]
        follower._remove_all_control_inputs()
        follower._add_control_inputs(controls)
    if op._is_stateful:
        required = op.graph.control_outputs
        required[:] = [successor if each is op else each for each in required]
