"""SHIM"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.version import Version

from tfmetal_setup.machine import Device, Machine
from tfmetal_setup.matrix import Matrix, load
from tfmetal_setup.planning.choice import choose, exactly
from tfmetal_setup.planning.plan import Plan
from tfmetal_setup.planning.request import Request, read, read_packages
from tfmetal_setup.planning.requirements import Requirements
from tfmetal_setup.settings import Settings

__all__ = ["Plan", "Planner", "read_packages"]


@dataclass(frozen=True)
class Planner:
    machine: Machine
    matrix: Matrix
    request: Request
    wanted: Requirements
    interpreter: Path | None = None
    project: Requirements = field(default_factory=Requirements)

    @property
    def source(self) -> Path | None:
        return self.matrix.source

    @classmethod
    def of(
        cls,
        chosen: Settings,
        machine: Machine,
        known: Matrix | None = None,
        project: Requirements | None = None,
    ) -> "Planner":
        known = known or load(chosen.matrix)
        request = read(chosen, machine, known, project)
        return cls(machine, known, request, request.packages, request.interpreter, request.project)

    def exactly(self, stack: str, device: Device, python: Version) -> Plan:
        return exactly(
            self.machine, replace(self.request, packages=self.wanted), self.matrix, stack, device, python
        )

    def on(self, plan: Plan, python: Version) -> Plan:
        return plan.on(python)

    def first(self, conflict: Callable[[Plan], str] | None = None) -> Plan:
        request = replace(
            self.request, packages=self.wanted, project=self.project, interpreter=self.interpreter
        )
        return choose(self.machine, request, self.matrix, conflict)
