"""`doctor`: examine an environment or the machine, and repair on request."""

import os
from dataclasses import dataclass
from pathlib import Path

from tfmetal_setup import environment, settings
from tfmetal_setup.commands.doctor.examinations import examine, examine_machine
from tfmetal_setup.commands.doctor.repair import create_command, smallest_repair
from tfmetal_setup.environment import receipt
from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.environment.receipt import Check
from tfmetal_setup.errors import CheckError, SetupError, UsageError, reporting
from tfmetal_setup.faults import Finding
from tfmetal_setup.install import backends
from tfmetal_setup.install.apply import Result, apply, preview
from tfmetal_setup.install.backends import Backend
from tfmetal_setup.install.change import Change
from tfmetal_setup.install.prove import Hold
from tfmetal_setup.install.transaction import lock
from tfmetal_setup.machine import Machine, describe
from tfmetal_setup.matrix import load
from tfmetal_setup.settings import StrPath
from tfmetal_setup.util import logs


@dataclass(frozen=True)
class Diagnosis:
    machine: Machine
    path: Path | None  # None when only the machine was examined
    findings: tuple[Finding, ...]  # after a repair, those that remain
    changes: tuple[str, ...] = ()  # made by `fix`, or proposed by `dry_run`
    checks: tuple[Check, ...] = ()
    set_aside: tuple[Path, ...] = ()  # folders with files of the user's that could not stay in place
    hold: Hold | None = None  # if the repair left it on the CPU

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)


def doctor(
    path: StrPath | None = None,
    *,
    fix: bool = False,
    dry_run: bool = False,
    macos: str | None = None,
    chip: str | None = None,
    matrix: StrPath | None = None,
) -> Diagnosis:
    """Find what is wrong with an environment: the given one, else the active one, else just the machine."""
    settings.check_flags(fix=fix, dry_run=dry_run)
    machine = describe(macos, chip)
    if path is None:
        path = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX") or None

    if path is None:
        if fix or dry_run:
            hint = "Name one: tfmetal-setup doctor ENV --fix"
            raise UsageError("no-environment", "No environment is active.", hint)
        known = load(settings.gather(matrix=matrix).matrix)
        return Diagnosis(machine, None, examine_machine(machine, known))

    if not (fix or dry_run):
        with reporting():
            env = environment.find(path)
        with lock.shared(env.root):
            inventory = Inventory(env, machine, receipt.matrix_for(env.root, matrix))
            return Diagnosis(machine, env.root, examine(inventory))

    if machine.described and not dry_run:
        message = "A repair must be checked on the Mac itself."
        raise UsageError("bad-request", message, "Leave out --macos and --chip, or add --dry-run.")
    opening = backends.opened(path, settings.given(matrix=matrix), machine, dry_run=dry_run)
    with logs.recording("doctor"), opening as backend:
        assert backend.current
        findings = examine(backend.current)
        try:
            return _repair(backend, findings, dry_run=dry_run)
        except SetupError as error:
            error.details["findings"] = findings
            raise


def _repair(backend: Backend, findings: tuple[Finding, ...], *, dry_run: bool) -> Diagnosis:
    assert backend.current
    change = smallest_repair(backend, findings)
    if dry_run:
        return Diagnosis(backend.machine, backend.root, findings, preview(backend, change).changes)

    # A bridge that the user did not choose is only tried. If its checks fail, another pair may have the GPU.
    is_trial = bool(change.goal.bridge) and not (change.keeps_pair or backend.receipt or backend.has_own_lock)
    try:
        done = _apply(backend, change, cpu_fallback=not is_trial)
    except CheckError as error:
        if not is_trial:
            raise
        logs.logger.warning("%s\nSo the repair does without the bridge.", error.message)
        done = _apply(backend, smallest_repair(backend, findings, may_bridge=False), cpu_fallback=True)
    remaining = examine(Inventory(environment.find(backend.root), backend.machine, backend.matrix))
    return Diagnosis(
        backend.machine, backend.root, remaining, done.changes, done.checks, done.set_aside, done.hold
    )


def _apply(backend: Backend, change: Change, *, cpu_fallback: bool) -> Result:
    assert backend.current
    next_steps = [*change.goal.notes, f"Or start afresh: {create_command(backend.current)}"]
    hint = "\n".join(["The environment is as it was.", *next_steps])
    return apply(backend, change, "all", failure_hint=hint, cpu_fallback=cpu_fallback)
