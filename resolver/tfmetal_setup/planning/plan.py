"""A plan: the chosen stack with its pins, its evidence and its known faults."""

from dataclasses import dataclass, field, replace

from packaging.version import Version

from tfmetal_setup.machine import Device, Machine
from tfmetal_setup.matrix import Bridge, KnownFault, Matrix, Situation, Stack, applying, evidence, lock, minor
from tfmetal_setup.planning import fit
from tfmetal_setup.planning.request import Request
from tfmetal_setup.planning.requirements import Requirements


@dataclass(frozen=True)
class Plan:
    """What `create` would install on a machine, and why."""

    machine: Machine
    request: Request
    matrix: Matrix
    stack: Stack
    device: Device
    pythons: tuple[Version, ...]  # all that fit, the plan's own first
    reason: str = ""
    rejected: dict[str, str] = field(default_factory=dict)  # why each newer stack lost
    notes: tuple[str, ...] = ()
    pins: tuple[lock.Pin, ...] = ()
    wanted: Requirements = field(default_factory=Requirements)  # what goes on top of the lock

    def on(self, *pythons: Version) -> "Plan":
        """The same stack with these Pythons, and the pins and packages for the first of them."""
        plan = replace(self, pythons=tuple(Version(minor(python)) for python in pythons))
        at, asked = plan.situation, self.request.packages
        pins = lock.select(self.matrix, self.stack, self.machine, plan.python, gpu=at.gpu)
        wanted = fit.remainder(asked, self.matrix, at, {pin.name: pin.version for pin in pins})
        return replace(plan, pins=fit.with_users_hashes(pins, asked, at), wanted=wanted)

    def with_note(self, note: str) -> "Plan":
        return replace(self, notes=(*self.notes, note))

    @property
    def python(self) -> Version:
        return self.pythons[0]

    @property
    def packages(self) -> dict[str, str]:
        return {pin.name: pin.version for pin in self.pins}

    @property
    def requested(self) -> list[str]:
        """The other packages to install, as requirement strings without secrets."""
        return list(dict.fromkeys(line.shown for line in self.wanted.lines))

    @property
    def situation(self) -> Situation:
        return self.stack.situation(self.machine, self.python, self.device)

    @property
    def bridge(self) -> Bridge | None:
        """Set if the plugin comes inside the guard, and so is none of `packages`."""
        return self.stack.builds[self.machine.platform].bridge if self.device == "gpu" else None

    @property
    def faults(self) -> list[KnownFault]:
        return applying(self.matrix.faults, self.situation)

    @property
    def cures(self) -> tuple[str, ...]:
        return tuple(sorted(self.matrix.cures(self.situation)))

    def evidence(self) -> evidence.Evidence:
        audits = evidence.read(self.matrix)
        by_platform = evidence.gather(self.matrix, audits, self.stack, gpu=self.device == "gpu")
        return by_platform[self.machine.platform]
