"""What a comparison found, as data and as text."""

from __future__ import annotations

import shlex
import sys
import textwrap
from dataclasses import dataclass, field
from typing import Any

from .. import choose

PASSES = ("forward", "backward", "update")

_TIE = 1.1  # times closer than this ratio are within the noise
_VERDICTS = {True: "the GPU agrees with the CPU", False: "the GPU is WRONG", None: "cannot tell"}


@dataclass(frozen=True)
class Difference:
    """The first place where the GPU is wrong.

    `error` is the largest error there, as a fraction of the largest right value. It is 1 for a NaN.
    """

    layer: str
    pass_: str
    error: float
    op: str | None = None
    is_finite: bool = True
    fault: str | None = None  # the id of a known fault, as `tfmetal-setup explain` names it

    @property
    def needs_graph(self) -> bool:
        """Whether each op is right when it runs alone."""
        return not self.op or self.op.startswith("_Fused")

    def __str__(self) -> str:
        where = "the optimizer step" if self.pass_ == "update" else f"the {self.pass_} pass"
        op = f" (op {self.op})" if self.op else ""
        size = f"is off by {percent(self.error)}" if self.is_finite else "gives NaN or infinity"
        return f"The first difference is in {where}, at {self.layer}{op}, which {size}."


@dataclass(repr=False)
class Result:
    """`agrees` is None if that cannot be told, and `reason` says why. Printing it gives the whole report."""

    name: str
    agrees: bool | None = None
    reason: str = ""
    first_difference: Difference | None = None
    step: str = "training"  # or "prediction": what was timed
    cpu_ms: float | None = None
    gpu_ms: float | None = None
    ops_without_kernel: list[str] = field(default_factory=list)
    gpu_error: str = ""
    has_gpu: bool = True
    call: str = ""  # the program's call that was compared, such as fit
    location: str = ""  # where the program makes it
    note: str = ""  # how the comparison differs from what the program does

    @property
    def use(self) -> str:
        """The device to use. The GPU is the default, so it keeps a tie."""
        if self.agrees is False or self.gpu_ms is None:
            return "cpu"
        if self.cpu_ms is not None and self.cpu_ms * _TIE < self.gpu_ms:
            return "cpu"
        return "gpu"

    def to_json(self) -> dict[str, Any]:
        difference = self.first_difference
        place = None
        if difference:
            place = {
                "layer": difference.layer,
                "pass": difference.pass_,
                "error": difference.error,
                "op": difference.op,
            }
        return {
            "name": self.name,
            "call": self.call,
            "location": self.location,
            "agrees": self.agrees,
            "reason": self.reason,
            "first_difference": place,
            "fault": difference.fault if difference else None,
            "gpu_error": self.gpu_error,
            "cpu_ms": self.cpu_ms,
            "gpu_ms": self.gpu_ms,
            "use": self.use,
            "ops_without_kernel": self.ops_without_kernel,
            "report": repr(self),
        }

    def __repr__(self) -> str:
        paragraphs = [self._coverage(), self.reason, self._cure()]
        paragraphs += [self._times(), self._missing_kernels(), self._advice()]
        lines = [f"{self.name}: {_VERDICTS[self.agrees]}."]
        for paragraph in filter(None, paragraphs):
            sentences, *commands = paragraph.split("\n")
            lines += wrap(sentences, indent="  ")
            lines += [f"    {command}" for command in commands]
        return "\n".join(lines)

    def _coverage(self) -> str:
        call = f"This is about the first step of {self.call}, at {self.location}." if self.call else ""
        return f"{call} {self.note}".strip()

    def _cure(self) -> str:
        difference = self.first_difference
        if not difference:
            return ""
        if difference.fault:
            return f"This matches the known fault {difference.fault}."
        if not difference.op or difference.needs_graph:
            return "Each op is right when it runs alone, so the fault is in how the graph is optimised."
        core_ops = choose.catalogue()["core_ops"]
        if difference.op in core_ops or difference.op.startswith(("Cudnn", "Resource", "Assign")):
            return ""
        if _is_guarded():
            return f"To keep the rest on the GPU, pin that op to the CPU:\nTFMETAL_CPU_OPS={difference.op}"
        return f"{difference.op} is the op to pin to the CPU, which the guard of tfmetal-setup can do."

    def _times(self) -> str:
        times = (("CPU", self.cpu_ms), ("GPU", self.gpu_ms))
        parts = [f"{ms:,.1f} ms on the {device}" for device, ms in times if ms is not None]
        return f"A {self.step} step takes {' and '.join(parts)}." if parts else ""

    def _missing_kernels(self) -> str:
        if not self.ops_without_kernel:
            return ""
        return f"These ops have no Metal kernel, and run on the CPU: {', '.join(self.ops_without_kernel)}."

    def _advice(self) -> str:
        if not self.has_gpu:
            return f"If this machine has a GPU, run:\ntfmetal-setup doctor {shlex.quote(sys.prefix)}"
        if self.gpu_ms is None and self.agrees is None:
            return ""
        speed = ""
        if self.agrees is not False and self.cpu_ms and self.gpu_ms:
            ratio = max(self.cpu_ms, self.gpu_ms) / min(self.cpu_ms, self.gpu_ms)
            speed = f": it is {ratio:.1f} times as fast" if ratio >= _TIE else ": it is as fast"
        if self.use == "gpu":
            return f"Use the GPU for this model{speed}. It is the default."
        if _is_guarded():
            return f"Use the CPU{speed}. Set this variable before Python starts:\nTFMETAL_DEVICE=cpu"
        return f'Use the CPU{speed}. Start the program with:\ntf.config.set_visible_devices([], "GPU")'


def wrap(text: str, indent: str = "") -> list[str]:
    """Lines that fit a terminal. A path or a name is never broken."""
    wrapper = textwrap.TextWrapper(100, indent, indent, break_long_words=False, break_on_hyphens=False)
    return wrapper.wrap(text)


def percent(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.1 else f"{fraction * 100:.2g}%"


def _is_guarded() -> bool:
    return "tfmetal_guard" in sys.modules
