"""Calls of every op that Apple's plugin registers, for the sweep and for the maintainers' emulator.

The plugin caches its kernels by shape and attribute, and has left some out of the key. So each op is called
with several shapes, and with several attributes for one shape.

A wrong result here costs an op its place on the GPU. So no case rests on what TensorFlow leaves open, such
as which of two equal values wins, or on how a GPU treats inputs outside an op's domain.
"""

from __future__ import annotations

from typing import Callable, Iterator

from .. import values
from . import arithmetic, images, indexing, large, normalization, randomness, updates
from .case import Case

# By the id of the check that runs them. A fault that has a narrower cure than moving its op has a group.
GROUPS: dict[str, Callable[[], Iterator[Case]]] = {
    "matmul": arithmetic.products,
    "bias": arithmetic.biases,
    "convolution": images.convolutions,
    "wide-convolution": images.wide_convolutions,
    "pooling": images.pools,
    "batch-norm": normalization.batch_norms,
    "epsilon": normalization.second_epsilon,
    "batch-norm-3d": normalization.volumes,
    "activations": arithmetic.activations,
    "steep-leaky-relu": arithmetic.steep_leaky_relus,
    "arithmetic": arithmetic.arithmetic,
    "empty-mean": arithmetic.empty_means,
    "types": arithmetic.types,
    "fill": arithmetic.fills,
    "sort": arithmetic.rankings,
    "indexing": indexing.indexing,
    "slice-gradient": indexing.slices,
    "variables": updates.variables,
    "update-kernels": updates.optimizers,
    "random": randomness.draws,
    "seeded-random": randomness.seeded_draws,
    "random-integers": randomness.integers,
    "large": large.layers,
}

# The ops of the plugin that have no case, after the reason.
NOT_COMPARED = {
    "The CPU has no such kernel. `lstm`, `lstm-mask-and-state` and `gru` compare the layers with NumPy.": (
        "CudnnRNN CudnnRNNV2 CudnnRNNV3 CudnnRNNBackprop CudnnRNNBackpropV2 CudnnRNNBackpropV3"
    ),
    "Only the plugin's graph pass makes it, and the guard turns that off. `dense-relu` and `conv-relu` "
    "show whether it did.": "_FusedBatchMatMulV2 _FusedBatchNormEx _FusedConv2D _FusedMatMul",
    "It can move only with a generator's state, so `generator` compares it through `tf.random.Generator`.": (
        "RngReadAndSkip"
    ),
    "It updates a reference variable of TensorFlow 1, which stays on the CPU as the plugin has no Assign.": (
        "ApplyAdadelta ApplyAdagrad ApplyAdagradV2 ApplyAdam ApplyCenteredRMSProp ApplyGradientDescent "
        "ApplyMomentum ApplyRMSProp ScatterNdAdd ScatterNdMax ScatterNdMin ScatterNdSub ScatterNdUpdate"
    ),
    "TensorFlow makes it as a graph is built, so `parallel-stack` compares it through that function.": (
        "_ParallelConcatStart _ParallelConcatUpdate"
    ),
    "Its kernel asks for targets in float32, which the op does not take, so it never runs.": "InTopK",
    "TensorFlow has retired it for another op, and no longer calls it.": "RngSkip TopK",
}


def of(check_id: str) -> list[Case]:
    """The cases of one check. Some run ops to make their inputs, so call this on the CPU."""
    values.restart()
    return list(GROUPS[check_id]())


def every() -> Iterator[Case]:
    for check_id in GROUPS:
        yield from of(check_id)
