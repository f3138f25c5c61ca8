"""Execute a change: install, guard, check, and write the receipt, all in one transaction."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tfmetal_setup import environment
from tfmetal_setup.checks.runner import QUICK, run_checks
from tfmetal_setup.environment import Environment, constraints, drift, guard, origins, ownership, receipt
from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.environment.receipt import Check
from tfmetal_setup.errors import InstallError, NoStackError
from tfmetal_setup.install import bytecode, transaction, uv
from tfmetal_setup.install import guard as guard_installer
from tfmetal_setup.install.backends.base import Backend
from tfmetal_setup.install.change import UNKNOWN_VERSION, Change, describe_guard
from tfmetal_setup.install.goal import Goal
from tfmetal_setup.install.prove import Hold, prove
from tfmetal_setup.machine import Device
from tfmetal_setup.util import files
from tfmetal_setup.util.logs import logger

# unless-proved: every check, unless the receipt's proof still stands.
# quick: only that TensorFlow starts, unless something that was there has changed.
Checks = Literal["none", "quick", "unless-proved", "all"]


@dataclass(frozen=True, kw_only=True)
class Result:
    """What a command did to an environment or, in a dry run, would do."""

    path: Path
    outcome: Literal["created", "updated", "unchanged"]  # a dry run leaves it unchanged
    changes: tuple[str, ...]  # such as `name version` and `name old -> new`
    checks: tuple[Check, ...]  # those that ran, or that still stand
    device: Device = "cpu"  # also for an environment that failed its checks on the GPU
    cures: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()  # the user's packages that it went on without
    set_aside: tuple[Path, ...] = ()  # folders with files of the user's that could not stay in place
    hold: Hold | None = None  # if this command's checks failed on the GPU, and passed on the CPU

    @property
    def python(self) -> Path:
        return self.path / "bin" / "python"


def preview(backend: Backend, change: Change) -> Result:
    """The result of a dry run."""
    for name, why in change.stranded.items():
        logger.warning("%s cannot come along: %s", name, why)
    if difference := change.edit and change.edit.difference():
        logger.warning("%s", difference)
    result = Result(
        path=backend.root,
        outcome="unchanged",
        changes=change.describe(),
        checks=_standing_checks(change),
        dropped=change.dropped,
    )
    return _as_it_stands(result, change.goal, change.goal.current.env) if change.goal.current else result


def apply(
    backend: Backend,
    change: Change,
    checks: Checks,
    *,
    failure_hint: str,
    timeout: float | None = None,
    cpu_fallback: bool = False,
) -> Result:
    """On any failure the environment and its project are as they were."""
    goal, planned = change.goal, preview(backend, change)
    is_held = goal.at.gpu and change.keeps_pair and planned.device == "cpu"
    proof_stands = planned.checks and (cpu_fallback or not is_held)
    if not change.voids_proof:
        if checks == "quick" or (checks == "unless-proved" and proof_stands):
            checks = "none"
        has_records = goal.receipt == backend.receipt and not constraints.are_missing(backend.root)
        if checks == "none" and not change.edit and (has_records or not goal.receipt):
            return planned
    _announce(change)
    logger.debug("Will change:\n%s", "\n".join(planned.changes))

    # These are read while the old environment is still there.
    record = change.guards_record()
    fingerprints = change.fingerprints()
    new_origins = change.origins()
    installs = {name: change.after[name].replace(UNKNOWN_VERSION, "") for name in change.installs}
    kind: Literal["replace", "edit"] = "replace" if goal.is_rebuild else "edit"

    with transaction.begin(backend.root, kind, installs, change.uninstalls, change.edit):
        env = _install(backend, change)
        _require_same_files(env, fingerprints)
        origins.write(env.root, new_origins)
        guard.write_record(env, record)
        ran: tuple[Check, ...] = ()
        hold = None
        with _sharing_bytecode(change, env, will_import=checks != "none"):
            if checks == "quick":
                ran = _quick_checks(change, env, "gpu" if goal.at.gpu and not is_held else "cpu")
            if checks != "none" and not ran:
                may_hold = cpu_fallback or (is_held and checks == "quick")
                ran, hold = prove(env, goal, failure_hint, cpu_fallback=may_hold, timeout=timeout)
        _write_receipt(change, env, ran)
    backend.after_commit(change)

    changes = planned.changes
    if found_by_checks := guard.stored_cures(env) - change.added_cures:
        changes += (describe_guard(0, found_by_checks),)
    result = replace(planned, outcome="updated" if goal.current else "created", changes=changes, hold=hold)
    if ran or change.voids_proof:
        result = replace(result, checks=ran)
    return _as_it_stands(result, goal, env)


def _as_it_stands(result: Result, goal: Goal, env: Environment) -> Result:
    return replace(
        result,
        device="gpu" if goal.at.gpu and not guard.why_held(env) else "cpu",
        cures=guard.cures(env, goal.matrix, goal.situation),
        set_aside=ownership.set_aside(env.root),
    )


def _standing_checks(change: Change) -> tuple[Check, ...]:
    """The checks of the receipt's proof, if that holds for the environment as it is."""
    made, current = change.goal.receipt, change.goal.current
    if made and made.proof and current and not made.why_unproved(current.env, current.machine):
        return made.proof.checks
    return ()


def _announce(change: Change) -> None:
    goal = change.goal
    notes = [*goal.packages.changes, *change.resolved.notes, *change.notes]
    if goal.current and goal.receipt and goal.receipt.proof and not change.changes_packages:
        notes.append(goal.receipt.why_unproved(goal.current.env, goal.at.machine))
    for note in filter(None, notes):
        logger.warning("%s", note)


def _install(backend: Backend, change: Change) -> Environment:
    goal, root = change.goal, backend.root
    if goal.interpreter:
        logger.info("Installing TensorFlow %s on Python %s", goal.at.tensorflow, goal.at.python)
        uv.venv(root, goal.interpreter)
    env = environment.find(root)

    if goal.refit and goal.current and change.changes_packages:
        previous = "".join(f"{name}=={version}\n" for name, version in change.before.items())
        files.write(root / ownership.PREVIOUS, previous)
    if change.guard_step != "keep":
        guard_installer.remove(env)
    uv.uninstall(env.python, change.uninstalls)
    backend.install(change, env)

    if problems := goal.pins and drift.find(Inventory(env, goal.at.machine, goal.matrix), goal.stack).reasons:
        hint = "Look for overrides or a target folder in uv's own configuration (uv.toml)."
        raise InstallError("install-failed", f"uv did not install the lock: {'; '.join(problems)}.", hint)
    # Constraints that the user has emptied or edited stay so until the lock is installed again.
    if goal.receipt and (goal.pins or constraints.are_missing(root)):
        constraints.install(env, goal.matrix, goal.at, goal.receipt.packages)
    return env


def _require_same_files(env: Environment, fingerprints: dict[str, dict[str, str]]) -> None:
    installed = env.distributions()
    others = [
        name for name, old in fingerprints.items() if old and installed[name].fingerprint() not in ({}, old)
    ]
    if others:
        message = f"Nothing was changed: the index's {', '.join(others)} is not the one that is installed."
        hint = "Add -r with a file that names it and the index that it came from, or remove it first."
        raise NoStackError("conflict", message, hint)


def _sharing_bytecode(
    change: Change, env: Environment, *, will_import: bool
) -> contextlib.AbstractContextManager[object]:
    """Only for a new environment, whose files nobody has edited, and for the pins that hashes vouch for."""
    pins = [pin for pin in change.goal.pins if pin.hashes]
    if change.goal.is_rebuild and pins:
        return bytecode.sharing(env, pins, will_import=will_import)
    return contextlib.nullcontext()


def _quick_checks(change: Change, env: Environment, device: Device) -> tuple[Check, ...]:
    """With nothing replaced, only a package that TensorFlow imports can do harm. Empty if more is due."""
    if change.guard_step != "keep" or not change.installs.isdisjoint(change.before):
        return ()
    results = run_checks(env.python, device, only=QUICK)
    return () if any(check.status == "fail" for check in results) else results


def _write_receipt(change: Change, env: Environment, ran: tuple[Check, ...]) -> None:
    goal = change.goal
    if goal.receipt is None:
        return
    written = replace(goal.receipt, cures=guard.cures(env, goal.matrix, goal.situation))
    if any(check.id not in QUICK for check in ran):
        written = written.with_proof(env, goal.at.machine, ran)
    elif change.voids_proof and not ran:
        written = replace(written, proof=None)
    receipt.write(env.root, written)
