"""The fused kernels by name, and which of them are on in this process."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
from typing import ContextManager, Iterable, Iterator

# Each kernel's name, with the ops that it needs on the GPU.
KERNELS = {
    "adam": ("ResourceApplyAdam",),
    "amsgrad": ("ResourceApplyAdamWithAmsgrad",),
    "sgd": ("ResourceApplyGradientDescent",),
    "momentum": ("ResourceApplyKerasMomentum",),
    "rmsprop": ("ResourceApplyRMSProp",),
    "centered-rmsprop": ("ResourceApplyCenteredRMSProp",),
    "adagrad": ("ResourceApplyAdagradV2",),
    "batch-norm": ("FusedBatchNormV3", "FusedBatchNormGradV3"),
    "frozen-batch-norm": ("FusedBatchNormV3", "FusedBatchNormGradV3"),
    "moving-average": ("FusedBatchNormV3", "FusedBatchNormGradV3", "ResourceApplyKerasMomentum"),
    "layer-norm": ("FusedBatchNormV3", "FusedBatchNormGradV3"),
    "einsum": ("BatchMatMulV2", "Transpose"),
    "clipping": ("L2Loss", "AddN", "Split", "SplitV", "UnsortedSegmentSum"),
    "elementwise": ("Exp", "SelectV2", "NotEqual"),
    "argmax": ("ArgMax",),
    "upsampling": ("Tile", "AvgPool", "MirrorPad", "DepthwiseConv2dNative"),
    "dilation": ("Pad", "Transpose", "Slice"),
    "slice-gradient": ("Pad",),
    "bias": ("_FusedMatMul", "_FusedConv2D"),
    "simplify": ("AssignAddVariableOp", "SplitV"),
    "seeds": ("StatelessRandomUniform",),
    "gru": ("CudnnRNNV3", "CudnnRNNBackpropV3"),
    "recurrent-mask": ("CudnnRNNV3", "CudnnRNNBackpropV3"),
    "host-arithmetic": (),
}

# tfmetal-setup sets this for its own child processes, to names with commas between. It stands in
# for the record, so that such a process neither proves anything nor writes anything.
OVERRIDE = "TFMETAL_FUSE_ONLY"

_chosen: contextvars.ContextVar[frozenset[str] | None] = contextvars.ContextVar("fused", default=None)


def is_switched_off() -> bool:
    return os.environ.get("TFMETAL_FUSE", "").strip().lower() in ("0", "false", "no", "off")


def is_on(name: str) -> bool:
    chosen = _chosen.get()
    return name in (_default() if chosen is None else chosen)


@contextlib.contextmanager
def using(names: Iterable[str]) -> Iterator[None]:
    """Have just these kernels on, for what this thread runs or traces in the block."""
    token = _chosen.set(frozenset(names))
    try:
        yield
    finally:
        _chosen.reset(token)


def suspended() -> ContextManager[None]:
    """Have Keras run its own code, for what this thread runs or traces in the block."""
    return using(())


@functools.lru_cache(maxsize=None)
def _default() -> frozenset[str]:
    """Decided at the first use, so that a program that runs no model never waits for a proof."""
    override = os.environ.get(OVERRIDE)
    if override is not None:
        return frozenset(override.split(","))

    from ..proving import first_use

    return frozenset(first_use.fused_kernels())
