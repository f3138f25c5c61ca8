"""Pin and rewrite ops that are stored as NodeDefs, for which TensorFlow calls no op's Python function."""

from __future__ import annotations

import functools
import uuid
from typing import Any, Callable, Collection, Dict, Iterable

import tensorflow as tf
from tensorflow.python.framework import function_def_to_graph, op_def_registry

from . import graphs, placement

# From the op's type and the arguments of `tf.raw_ops.<type>`, with tensors for inputs, to what that function
# would return. NotImplemented leaves the op as it is.
Rewrite = Callable[[str, Dict[str, Any]], Any]


def complete_arguments(op_type: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments of an op's Python function, with tensors for inputs and every default filled in."""
    definition = op_def_registry.get(op_type)
    completed = dict(arguments)
    for attribute in definition.attr:
        is_unset = attribute.name in arguments and arguments[attribute.name] is None
        if is_unset and attribute.HasField("default_value"):
            completed[attribute.name] = _python_value(attribute.default_value)

    # Inputs that share a type take it from the first that has one, as in the op itself.
    types: dict[str, tf.DType] = {}
    for each in definition.input_arg:
        if each.type_attr and tf.is_tensor(arguments[each.name]):
            types.setdefault(each.type_attr, tf.as_dtype(arguments[each.name].dtype).base_dtype)
    for each in definition.input_arg:
        value = arguments[each.name]
        if each.number_attr or each.type_list_attr:
            completed[each.name] = [tf.convert_to_tensor(item) for item in value]
        elif not isinstance(value, tf.Tensor):
            completed[each.name] = tf.convert_to_tensor(value, each.type or types.get(each.type_attr))
    return completed


def arguments_of(op: Any) -> dict[str, Any]:
    """The inputs and attributes of an op by name, for its gradient function."""
    definition = op_def_registry.get(op.type)
    arguments = dict(zip((each.name for each in definition.input_arg), op.inputs))
    return {**arguments, **{each.name: op.get_attr(each.name) for each in definition.attr}}


class Body:
    """The nodes of a FunctionDef, or with no function those at the top of the graph."""

    def __init__(self, nodes: Iterable[Any], function: Any = None) -> None:
        self.nodes = nodes
        self.function = function

    def shape_of(self, tensor: str) -> tf.TensorShape:
        """The shape of a node's input, as far as it is stored."""
        if self.function is not None and "_input_shapes" in self.function.attr:
            shapes = self.function.attr["_input_shapes"].list.shape
            for argument, shape in zip(self.function.signature.input_arg, shapes):
                if argument.name == tensor:
                    return tf.TensorShape(shape)
        producer = self.producer(tensor)
        if producer is None or "_output_shapes" not in producer.attr:
            return tf.TensorShape(None)
        shapes = map(tf.TensorShape, producer.attr["_output_shapes"].list.shape)
        return functools.reduce(tf.TensorShape.most_specific_compatible_shape, shapes)  # of whichever output

    def value_of(self, tensor: str) -> Any:
        """The value of a node's input, or None if it is not a constant."""
        producer = self.producer(tensor)
        if producer is None or producer.op != "Const":
            return None
        return tf.make_ndarray(producer.attr["value"].tensor)

    def producer(self, tensor: str) -> Any:
        """The node whose output this is, or None for an argument of the function."""
        return self._by_name.get(tensor.partition(":")[0])

    @functools.cached_property
    def _by_name(self) -> dict[str, Any]:
        return {node.name: node for node in self.nodes}


def pin_in_functions(graph: Any, op_types: Collection[str]) -> None:
    """An import builds no ops for a function. Build them here, which pins them knowing their inputs."""
    functions = [
        each for each in graph.library.function if any(node.op in op_types for node in each.node_def)
    ]
    if not functions:
        return
    with tf.Graph().as_default():
        graphs.import_unedited(tf.compat.v1.GraphDef(library=graph.library, versions=graph.versions))
        for function in functions:
            built = function_def_to_graph.function_def_to_graph(function)
            for node in function.node_def:
                if node.op in op_types and built.get_operation_by_name(node.name).device == placement.PINNED:
                    node.device = placement.PINNED


def rewrite(graph: Any, op_types: Collection[str], choose: Callable[[Any, Body], Rewrite | None]) -> None:
    """Replace nodes of these types with calls of new functions.

    `choose` gives the rewrite for a node, if any. The op's inputs and outputs must be single tensors.
    """
    bodies = [Body(graph.node), *(Body(function.node_def, function) for function in graph.library.function)]
    traced: dict[object, Any] = {}
    for body in bodies:
        for node in body.nodes:
            build = choose(node, body) if node.op in op_types and "CPU" not in node.device else None
            if build is None:
                continue
            attributes = _attributes(node)
            key = (build, node.op, repr(attributes))
            if key not in traced:
                traced[key] = _trace(build, node.op, attributes)
            if traced[key] is not None:
                _rename_outputs(node, body.function)
                _call_instead(node, traced[key])
    for function in filter(None, traced.values()):
        _add_to_library(function, graph.library)


def _attributes(node: Any) -> dict[str, Any]:
    """A saved node leaves out those that have their default."""
    values = {}
    for each in op_def_registry.get(node.op).attr:
        values[each.name] = _python_value(node.attr.get(each.name, each.default_value))
    return values


def _python_value(attribute: Any) -> Any:
    kind = attribute.WhichOneof("value")
    value = getattr(attribute, kind)
    if kind == "list":
        return [*value.i, *value.f, *value.b, *map(tf.compat.as_str, value.s)]
    if kind == "type":
        return tf.as_dtype(value)
    return tf.compat.as_str(value) if kind == "s" else value


def _trace(build: Rewrite, op_type: str, attributes: dict[str, Any]) -> Any:
    """The rewrite as a concrete function of the op's inputs, or None if it declines."""
    inputs = op_def_registry.get(op_type).input_arg
    specs = [tf.TensorSpec(None, each.type or attributes[each.type_attr]) for each in inputs]
    inferred = {each.type_attr for each in inputs}
    options = {name: value for name, value in attributes.items() if name not in inferred}
    # The graph's own functions were named by another process, so a counter could give a name twice.
    name = f"{op_type}_{uuid.uuid4().hex[:8]}"
    declined = []

    def function(*tensors: tf.Tensor) -> list[tf.Tensor]:
        with tf.name_scope(name):
            result = build(op_type, {**dict(zip((each.name for each in inputs), tensors)), **options})
        if result is NotImplemented:
            declined.append(True)
        return [output for output in tf.nest.flatten(result) if isinstance(output, tf.Tensor)]

    function.__name__ = name
    with tf.Graph().as_default():  # apart from whatever graph or tape the program has open
        concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
    return None if declined else concrete


def _rename_outputs(node: Any, owner: Any) -> None:
    """Inside a function an output is named by its argument in the op's definition. A call has a list."""
    if owner is None:
        return
    outputs = op_def_registry.get(node.op).output_arg
    names = {
        f"{node.name}:{each.name}:0": f"{node.name}:output:{index}" for index, each in enumerate(outputs)
    }
    if not names:
        return
    for other in owner.node_def:
        other.input[:] = [names.get(name, name) for name in other.input]
    for result, name in list(owner.ret.items()):
        owner.ret[result] = names.get(name, name)


def _call_instead(node: Any, function: Any) -> None:
    for name in [name for name in node.attr if name != "_output_shapes"]:
        del node.attr[name]
    node.op = "StatefulPartitionedCall"
    signature = function.function_def.signature
    node.attr["f"].func.name = signature.name
    for name, arguments in (("Tin", signature.input_arg), ("Tout", signature.output_arg)):
        node.attr[name].list.SetInParent()
        node.attr[name].list.type.extend(each.type for each in arguments)


def _add_to_library(function: Any, library: Any) -> None:
    known = {each.signature.name for each in library.function}
    needed = [function.function_def, *function.graph.as_graph_def(add_shapes=True).library.function]
    library.function.extend(each for each in needed if each.signature.name not in known)
