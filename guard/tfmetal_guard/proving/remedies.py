"""What to try after checks have failed on the GPU, the narrowest first."""

from __future__ import annotations

from typing import Collection, Mapping, Sequence

from .. import choose
from ..checks import ids
from .worker import Result, Setup

# The gradient reads the op's private buffers, so the two must be on one device.
_BATCH_NORM = {"FusedBatchNormV3", "FusedBatchNormGradV3"}


def next_setup(
    setup: Setup, failures: Sequence[Result], known_cures: Collection[str], own_cures: Mapping[str, str]
) -> Setup | None:
    """None if nothing is left that could help. `own_cures` has the cure made for a check, by its id."""
    in_force = {*known_cures, *setup.cures}
    narrow_cures: set[str] = set()
    for failure in failures:
        cures = _narrow_cures(failure, in_force, own_cures)
        if not cures and not _is_whole_program(failure):
            return None
        narrow_cures |= cures
    if narrow_cures:
        return _with_cures(setup, narrow_cures)

    # No single op is to blame. That leaves a graph pass, or a fused kernel that passed its small proof.
    may_be_a_graph_pass = not any(failure.is_eager for failure in failures)
    cheap_cures = {"xla-off", "fusion-off"} - in_force
    if may_be_a_graph_pass and cheap_cures:
        return _with_cures(setup, cheap_cures)
    if setup.fused:
        return setup._replace(fused=())
    if may_be_a_graph_pass and "meta-optimizer-off" not in in_force:  # it slows every graph
        return _with_cures(setup, {"meta-optimizer-off"})
    return None


def _narrow_cures(failure: Result, in_force: set[str], own_cures: Mapping[str, str]) -> set[str]:
    """The cure that is made for the check's fault moves only some calls of an op, so it comes first."""
    own_cure = own_cures.get(failure.id)
    if own_cure and own_cure not in in_force:
        return {own_cure}
    ops = set(failure.ops)
    if ops.intersection(choose.catalogue()["core_ops"]):
        return set()
    if ops & _BATCH_NORM:
        ops |= _BATCH_NORM
    return {f"cpu:{op}" for op in ops} - in_force


def _is_whole_program(failure: Result) -> bool:
    return failure.id in (*ids.PROGRAMS, *ids.FULL) and failure.id != "placement"


def _with_cures(setup: Setup, cures: set[str]) -> Setup:
    return setup._replace(cures=tuple(sorted({*setup.cures, *cures})))
