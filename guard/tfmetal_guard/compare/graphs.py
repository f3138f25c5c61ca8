"""Read and rewrite traced graphs. A graph here is a FunctionDef, whose format all releases share."""

from __future__ import annotations

import copy
import functools
import re
import uuid
from typing import Any, Callable, Iterable, Iterator, Sequence

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_registry

from .. import registry

CPU = "/device:CPU:0"
GPU = "/device:GPU:0"

# For each stateful random op: its stateless twin, where that takes its seed, and its attributes' new names.
_STATELESS = {
    "RandomUniform": ("StatelessRandomUniform", 1, {}),
    "RandomStandardNormal": ("StatelessRandomNormal", 1, {}),
    "TruncatedNormal": ("StatelessTruncatedNormal", 1, {}),
    "RandomUniformInt": ("StatelessRandomUniformInt", 1, {"Tout": "dtype"}),
    "Multinomial": ("StatelessMultinomial", 2, {}),
}
_RANDOM = re.compile(r"Random|TruncatedNormal|Multinomial|Rng|Sampler|SampleDistorted|StatelessShuffle")
_WRITES = re.compile(r"PrintV2|Write\w*Summary|FlushSummaryWriter|WriteFile|SaveV2|MergeV2Checkpoints")
_SEED_INPUTS = {"seed": [1, 2], "key": [1], "counter": [2, 3]}


class Library:
    """Registers rewritten graphs with TensorFlow, until it is closed."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def add(self, graph: Any) -> Any:
        graph.signature.name = f"compare_{uuid.uuid4().hex}"
        context.context().add_function_def(graph)
        self._names.append(graph.signature.name)
        return graph

    def close(self) -> None:
        while self._names:
            context.context().remove_function(self._names.pop())

    def rewrite(self, graph: Any, edit: Callable[[Any], bool]) -> Any:
        """A copy of `graph` and of the graphs that it calls, after `edit`, which says if it changed one."""
        edited = copy.deepcopy(graph)
        has_changed = edit(edited)
        for node in edited.node_def:
            for reference in _references(node):
                called = named(reference.name)
                # TensorFlow finds the GPU variant of a Keras 2 recurrent layer by this function's name.
                if "api_implements" not in called.attr:
                    reference.name = self.rewrite(called, edit).signature.name
                    has_changed |= reference.name != called.signature.name
        return self.add(edited) if has_changed else graph


def named(name: str) -> Any:
    return context.context().get_function_def(name)


def called_by(nodes: Iterable[Any]) -> Iterator[Any]:
    """The graphs that `nodes` call, and those that these call."""
    for node in nodes:
        for reference in _references(node):
            graph = named(reference.name)
            yield graph
            yield from called_by(graph.node_def)


def all_nodes(nodes: Sequence[Any]) -> Iterator[Any]:
    """`nodes`, and those of the graphs that they call."""
    yield from nodes
    for graph in called_by(nodes):
        yield from graph.node_def


def _references(node: Any) -> Iterator[Any]:
    for attribute in _function_attributes(node.op):
        value = node.attr[attribute]
        yield from [value.func] if value.HasField("func") else value.list.func


@functools.lru_cache(maxsize=None)
def _function_attributes(op: str) -> list[str]:
    definition = op_def_registry.get(op)
    return [each.name for each in definition.attr if "func" in each.type] if definition else []


def attribute(node: Any, name: str) -> Any:
    """A node's attribute, which the graph leaves out if it has the default value."""
    if name in node.attr:
        return node.attr[name]
    return next(each.default_value for each in op_def_registry.get(node.op).attr if each.name == name)


def output_names(node: Any) -> list[str]:
    """How other nodes refer to each output of `node`."""
    names = []
    for output in op_def_registry.get(node.op).output_arg:
        count = 1
        if output.number_attr:
            count = attribute(node, output.number_attr).i
        elif output.type_list_attr:
            count = len(attribute(node, output.type_list_attr).list.type)
        names += [f"{node.name}:{output.name}:{index}" for index in range(count)]
    return names


def producer(tensor_name: str) -> str:
    """The node behind an input. A leading ^ marks an input that only orders two nodes."""
    return tensor_name.lstrip("^").partition(":")[0]


def needed_nodes(graph: Any, targets: Iterable[str] | None = None) -> list[Any]:
    """The nodes that `targets` depend on, each after its inputs. By default, all that the graph runs."""
    if targets is None:
        targets = [*graph.ret.values(), *graph.control_ret.values()]
    nodes = {node.name: node for node in graph.node_def}
    needed = {node.name for node in _inputs_first(nodes, map(producer, targets))}
    # The graph lists its nodes as the program made them, and "first" should mean first in that order.
    return _inputs_first(nodes, (name for name in nodes if name in needed))


def _inputs_first(nodes: dict[str, Any], names: Iterable[str]) -> list[Any]:
    ordered = []
    seen = set()
    stack = [(name, False) for name in reversed(list(names))]
    while stack:
        name, has_inputs = stack.pop()
        if has_inputs:
            ordered.append(nodes[name])
        elif name in nodes and name not in seen:
            seen.add(name)
            stack.append((name, True))
            stack += [(producer(each), False) for each in nodes[name].input]
    return ordered


def returning(graph: Any, tensor_name: str, dtype: Any) -> Any:
    """A copy that computes one tensor alone. All before it stays hidden, and so is optimised as usual."""
    cut = copy.deepcopy(graph)
    for field in ("ret", "control_ret", "node_def"):
        cut.ClearField(field)
    cut.node_def.extend(needed_nodes(graph, [tensor_name]))
    del cut.signature.output_arg[:]
    del cut.signature.control_output[:]
    cut.signature.output_arg.add(name="compare_output", type=dtype.as_datatype_enum)
    cut.ret["compare_output"] = tensor_name
    return cut


def move_to_cpu(graph: Any) -> bool:
    """An edit: no node is left to the placer, or to a device scope in the model's code."""
    for node in graph.node_def:
        node.device = CPU
    return True


def silence(graph: Any) -> bool:
    """An edit: the step, which runs many times, prints nothing and writes no summary or file."""
    writers = [node for node in graph.node_def if _WRITES.fullmatch(node.op)]
    for node in writers:
        node.op = "NoOp"
        node.ClearField("attr")
        node.input[:] = [name for name in node.input if name.startswith("^")]
    return bool(writers)


def is_random(op: str) -> bool:
    return _RANDOM.search(op) is not None


def fix_random_numbers(graph: Any) -> bool:
    """An edit: random ops draw the same numbers on every run, and on the CPU, as each device has its own
    generator. Dropout thus keeps its place in the graph, with the same mask on both devices."""
    has_changed = False
    for node in list(graph.node_def):
        if node.op in _STATELESS:
            _make_stateless(node)
        if node.op == "RandomShuffle":
            _replace_op(node, "Snapshot")
            has_changed = True
        elif node.op.startswith("Stateless") and is_random(node.op):
            _fix_seed(graph, node)
            has_changed = True
    return has_changed


def _replace_op(node: Any, op: str) -> None:
    node.op = op
    for name in ("seed", "seed2"):
        if name in node.attr:
            del node.attr[name]


def _make_stateless(node: Any) -> None:
    op, seed_position, renamed = _STATELESS[node.op]
    _replace_op(node, op)
    for old, new in renamed.items():
        node.attr[new].CopyFrom(node.attr[old])
        del node.attr[old]
    node.input.insert(seed_position, "")
    node.attr["Tseed"].type = tf.int64.as_datatype_enum


def _fix_seed(graph: Any, node: Any) -> None:
    node.device = CPU
    for position, argument in enumerate(op_def_registry.get(node.op).input_arg):
        if argument.name in _SEED_INPUTS:
            dtype = argument.type or attribute(node, argument.type_attr).type
            seed = graph.node_def.add(name=f"{node.name}/fixed_{argument.name}", op="Const", device=CPU)
            seed.attr["dtype"].type = dtype
            seed.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(_SEED_INPUTS[argument.name], dtype))
            node.input[position] = f"{seed.name}:output:0"


def float_types(node: Any) -> set[Any]:
    """The floating-point types among the node's type attributes."""
    dtypes = {tf.as_dtype(value.type) for value in node.attr.values() if value.type}
    return {dtype for dtype in dtypes if dtype.is_floating}


def has_kernel(node: Any, device_types: tuple[str, ...]) -> bool:
    """Whether this process has a kernel for the node and its types. The plugin registers Metal's as GPU."""
    for kernel in registry.kernels_of(node.op, *device_types):
        if all(_allows(each, node) for each in kernel.constraint):
            return True
    return False


def _allows(constraint: Any, node: Any) -> bool:
    allowed = constraint.allowed_values.list.type
    value = attribute(node, constraint.name)
    return not allowed or not value.type or value.type in allowed
