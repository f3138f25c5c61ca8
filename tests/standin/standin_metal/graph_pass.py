"""The plugin's graph pass: an imitation that fuses activations, or Apple's own in the emulator."""

import collections
import functools
import os
import sys
from pathlib import Path

from tensorflow.core.framework import graph_pb2

from standin_metal import c_api, switches

_FLAGS = {"MatMul": ("transpose_a", "transpose_b"), "BatchMatMulV2": ("adj_x", "adj_y")}
_HAS_FUSED_PRODUCT = any(kernel["op"] == "_FusedMatMul" for kernel in switches.RELEASE["kernels"])


@functools.lru_cache(maxsize=None)
def _apples_pass(folder):
    sys.path.append(folder)
    from emulator import GRAPH_PASS_RELEASE
    from emulator.graph_pass import GraphPass

    if switches.RELEASE["version"] != GRAPH_PASS_RELEASE:
        raise RuntimeError(f"The emulator has the graph pass of plugin {GRAPH_PASS_RELEASE} alone.")
    return GraphPass(Path(folder, "images"), c_api.find)


def optimize(serialized, item, status):
    if os.environ.get("STANDIN_APPLE_PASS"):
        return _apples_pass(os.environ["STANDIN_APPLE_PASS"]).optimize(serialized, item, status)
    if switches.RELEASE["reads_turn_off_remapper"] and os.environ.get("TURN_OFF_REMAPPER") == "1":
        return serialized

    dropped = switches.ops_of("fused")
    fused = ("Relu", "Relu6") if switches.is_on("fused-relu") else ()
    if not dropped and not fused:
        return serialized

    graph = graph_pb2.GraphDef.FromString(serialized)
    on_gpu = {node.name: node for node in graph.node if "GPU" in node.device}
    readers = collections.Counter()
    for node in graph.node:
        readers.update(node.input)

    def fusable_input(node, ops):
        """The node that feeds this one and no other, as a fused op has no intermediate outputs."""
        source = on_gpu.get(node.input[0])
        return source if source and source.op in ops and readers[source.name] == 1 else None

    for node in on_gpu.values():
        bias = fusable_input(node, ["BiasAdd"]) if node.op in (*dropped, *fused) else None
        product = bias and fusable_input(bias, ["MatMul", "BatchMatMulV2", "Conv2D"])
        if not product:
            continue
        if node.op in dropped or (product.op in _FLAGS and not _HAS_FUSED_PRODUCT):
            node.op = "Identity"
        elif product.op in _FLAGS:
            _fuse(product, bias, node)
    return graph.SerializeToString()


def _fuse(product, bias, activation):
    """It is the plugin's kernel for the fused op that leaves the activation out."""
    activation.attr["fused_ops"].list.s[:] = [b"BiasAdd", activation.op.encode()]
    activation.attr["num_args"].i = 1
    for name in _FLAGS[product.op]:
        activation.attr[name].b = product.attr[name].b
    activation.op = f"_Fused{product.op}"
    controls = [*product.input[2:], *bias.input[2:], *activation.input[1:]]
    activation.input[:] = [*product.input[:2], bias.input[1], *controls]
