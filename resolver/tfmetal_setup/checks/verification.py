"""The checks' results for one environment."""

from dataclasses import dataclass
from pathlib import Path

from tfmetal_setup.checks import report
from tfmetal_setup.environment import Environment
from tfmetal_setup.environment.proof import Check
from tfmetal_setup.faults import Finding
from tfmetal_setup.faults.explain import explain
from tfmetal_setup.machine import Device, Machine


@dataclass(frozen=True)
class Hold:
    """No cure made the GPU right, so the guard holds the environment on the CPU."""

    failed: tuple[Check, ...]  # on the GPU
    report: Path
    message: str  # for the user: why, what to send in, and how to try the GPU again


@dataclass(frozen=True)
class Verification:
    env: Environment
    machine: Machine
    device: Device
    checks: tuple[Check, ...]
    cures: tuple[str, ...]
    log: Path
    hold: Hold | None = None  # if the checks called for that

    @property
    def failed(self) -> list[Check]:
        return [check for check in self.checks if check.status == "fail"]

    @property
    def ok(self) -> bool:
        return not self.failed

    def cause(self) -> Finding | None:
        """The known fault that the failures' output shows, if any."""
        output = "\n".join(f"{check.output}\n{check.detail}" for check in self.failed)
        errors = [finding for finding in explain(output) if finding.severity == "error"]
        return errors[0] if errors else None

    def report(self) -> str:
        """The results to paste in public, with no user name, home path or serial number."""
        return report.render(self.env, self.machine, self.device, self.checks, self.cures)
