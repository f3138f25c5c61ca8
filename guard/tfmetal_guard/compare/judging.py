"""Judge one step: is the GPU's result the CPU's, to within what rounding does to this model?

1. The whole graph runs first, with no layer exposed, since exposing one can stop a faulty fusion.
2. Each op then runs alone on both devices, with inputs from the real run. This finds a wrong kernel even in a
   model too ill conditioned for its gradients to be compared whole.
3. The layers are bisected if the graph is wrong and each op is right.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Dict

import numpy as np

from . import graphs, locating
from .graphs import GPU
from .replay import Replay, replay, run_with_noise
from .result import PASSES, Difference, percent
from .rounding import MARGIN, Noise, error, largest, rounding, tolerance
from .running import Change, Program, unchanged
from .steps import Quantity

Values = Dict[Quantity, Any]
Errors = Dict[Quantity, float]

_REPEATS = 4  # a difference must show again with this many sets of slightly different weights
_NUDGE = 10  # how different, in roundings
_FLOOR = 1e-3  # a gradient this much smaller than the largest may be nothing but rounding
_LOOSE = 0.1  # outputs further apart than this could hide a fault, even if rounding explains them


@dataclass
class Verdict:
    difference: Difference | None = None
    doubt: str = ""  # why nothing can be said, if so
    is_beyond_tolerance: bool = False  # with no difference, this means that rounding explains it
    worst: float = 0.0
    checked_ops: int = 0


class Judge:
    """Compares a step on the two devices, given a first result from each."""

    def __init__(self, cpu: Program, gpu: Program, placed: dict[str, list[Any]]) -> None:
        self.cpu = cpu
        self.gpu = gpu
        self.rounding = gpu.step.rounding()
        self.tolerance = tolerance(self.rounding)
        self.gpu_ops = {node.op for node in placed[GPU]}
        self.gpu_rnn_ops = {op for op in self.gpu_ops if op.startswith("Cudnn")}

    def judge(self, right: Values, got: Values, *, always_replay: bool) -> Verdict:
        errors = self._errors(right, got)
        suspects = {quantity: found for quantity, found in errors.items() if found > self.tolerance}
        verdict = Verdict(worst=max(errors.values(), default=0.0), is_beyond_tolerance=bool(suspects))

        ops = replay(self.gpu, bool(self.gpu_rnn_ops)) if suspects or always_replay else Replay()
        verdict.checked_ops = ops.checked
        unchecked = ops.unchecked | self.gpu_rnn_ops
        if ops.wrong:
            verdict.difference = locating.from_op(ops.wrong, self.gpu)
            # What comes before that op may still be wrong in a way that only the whole graph shows.
            earlier = PASSES[: PASSES.index(verdict.difference.pass_)]
            suspects = {quantity: found for quantity, found in suspects.items() if quantity.pass_ in earlier}
        elif self.gpu_rnn_ops:
            # These kernels have no CPU twin to be replayed against, so their layers are compared instead.
            verdict.difference = locating.from_layers(self.cpu, self.gpu, self.gpu_ops, only_recurrent=True)
            if verdict.difference and not suspects:
                return verdict

        if suspects and (unchecked or self._exceeds_probes(right, suspects)):
            unexplained = self._unexplained(right, suspects, seed=None)
            if unexplained or unchecked:
                suspects, unexplained = self._repeat(suspects, unexplained)
            if unexplained:
                wrong = {quantity: found for quantity, found in suspects.items() if quantity in unexplained}
                verdict.difference = locating.from_results(wrong, self.cpu, self.gpu, self.gpu_ops)
        verdict.doubt = self._lack_of_reference(right) or _doubt(suspects, unchecked)
        return verdict

    def _lack_of_reference(self, right: Values) -> str:
        """Why the CPU's results are nothing to judge by. Empty if they are."""
        # In half precision, the first gradients are meant to overflow until the loss scale has settled.
        is_single = self.rounding == rounding("float32")
        if _has_nan(right, ("output", "gradient") if is_single else ("output",)):
            return "The CPU itself gives NaN on this batch. Look at the data, the loss and the weights."
        # An op with no CPU kernel, as in a SavedModel made on a GPU, runs on the GPU on both sides.
        for node in graphs.all_nodes(self.cpu.graph.node_def):
            if graphs.has_kernel(node, ("GPU",)) and not graphs.has_kernel(node, ("CPU", "DEFAULT")):
                return f"The CPU cannot run this model's {node.op}, so there is nothing to compare it with."
        return ""

    def _errors(self, right: Values, got: Values, change: Change = unchanged) -> Errors:
        gradients = [value for quantity, value in right.items() if quantity.kind == "gradient"]
        gradient_floor = _FLOOR * max(map(largest, gradients), default=0.0)

        errors = {}
        for quantity, value in right.items():
            if quantity not in got:
                continue
            if quantity.kind == "variable":
                before = change(self.cpu.step.variables[quantity].value)
                errors[quantity] = error(value, got[quantity], before=before, rounding=self.rounding)
            else:
                floor = gradient_floor if quantity.kind == "gradient" else 0.0
                errors[quantity] = error(value, got[quantity], floor=floor)
        return errors

    def _exceeds_probes(self, right: Values, suspects: Errors) -> bool:
        """A quick test: whether the GPU is further off than the CPU is when its weights are rounded."""
        spreads = self._errors(right, self.cpu.run(Noise(self.rounding)))
        return any(found > MARGIN * spreads[quantity] for quantity, found in suspects.items())

    def _repeat(self, suspects: Errors, unexplained: set[Quantity]) -> tuple[Errors, set[Quantity]]:
        """The suspects that persist, and those of them that rounding in every op does not explain.

        Rounding can tip a unit over the zero of its ReLU, which changes a gradient by a lot. That is luck,
        and goes away with slightly different weights. A fault stays.
        """
        for seed in range(1, _REPEATS + 1):
            right = self.cpu.run(self._nudge(seed))
            errors = self._errors(right, self.gpu.run(self._nudge(seed)), self._nudge(seed))
            suspects = {each: found for each, found in suspects.items() if errors[each] > self.tolerance}
            if not suspects:
                break
            if not unexplained & suspects.keys():
                unexplained = self._unexplained(right, {each: errors[each] for each in suspects}, seed)
        return suspects, unexplained & suspects.keys()

    def _unexplained(self, right: Values, suspects: Errors, seed: int | None) -> set[Quantity]:
        unexplained = set(suspects)
        for sign in (1, -1):
            if unexplained:
                noisy = run_with_noise(self.cpu, self._nudge(seed), Noise(sign * self.rounding))
                spreads = self._errors(right, noisy, self._nudge(seed))
                unexplained = {each for each in unexplained if suspects[each] > MARGIN * spreads[each]}
        return unexplained

    def _nudge(self, seed: int | None) -> Change:
        """A change that depends on the value alone, since two traces may order their inputs differently."""
        if seed is None:
            return unchanged
        return lambda value: Noise(min(_NUDGE * self.rounding, 0.02), seed)(value)


def _has_nan(right: Values, kinds: tuple[str, ...]) -> bool:
    values = (value for quantity, value in right.items() if quantity.kind in kinds)
    return any(np.isnan(value).any() for value in values)


def _doubt(suspects: Errors, unchecked: set[str]) -> str:
    """Why agreement cannot be claimed although rounding explains the `suspects`. Empty if it can."""
    output_errors = [found for quantity, found in suspects.items() if quantity.kind == "output"]
    if max(output_errors, default=0) > _LOOSE:
        limit = "That could hide a fault in the whole graph, although each op is right when run alone."
    elif suspects and unchecked:
        limit = f"That could hide a fault in {', '.join(sorted(unchecked))}, which cannot be checked alone."
    else:
        return ""
    size = percent(min(max(output_errors or suspects.values()), 10))
    return (
        f"The results differ by {size}, but this model magnifies the CPU's own rounding as much. {limit} "
        "A larger batch or trained weights may settle it."
    )
