"""Have the guard's `check` command run in an environment, and show its progress.

The rules for repeats, hangs and cures are the guard's, in guard/tfmetal_guard/proving.
"""

import json
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tfmetal_setup.checks.launcher import Child, Ended, Message, launch
from tfmetal_setup.environment.receipt import Check
from tfmetal_setup.machine import Device
from tfmetal_setup.redaction import redact
from tfmetal_setup.util.files import GUARD_SOURCE
from tfmetal_setup.util.logs import logger

# The checks' ids, in the order that they run.
_IDS = json.loads((GUARD_SOURCE / "checks" / "ids.json").read_bytes())
STARTUP: tuple[str, ...] = tuple(_IDS["startup"])
GATING: tuple[str, ...] = (*_IDS["sweep"], *_IDS["programs"], "exit")  # `create` needs these to pass
FULL: tuple[str, ...] = tuple(_IDS["full"])  # `verify --full` adds these
# What a new package can break while TensorFlow and the guard stay as they were.
QUICK = (*STARTUP, "pandas-first")

_START_SECONDS = 300  # for Python to start. From then on the guard keeps the time.
_SLOW_IMPORT_SECONDS = 15  # between reminders that TensorFlow is still being imported


@dataclass(frozen=True)
class Outcome:
    """The checks on the `device` that the environment ended on, and any that cost it the GPU."""

    device: Device
    checks: tuple[Check, ...]
    gpu_checks: tuple[Check, ...] = ()


def run_checks(
    python: Path,
    device: Device,
    *,
    full: bool = False,
    timeout: float | None = None,
    only: Collection[str] = (),
    prove_fused: bool = False,
    may_hold: bool = False,
) -> tuple[Check, ...]:
    """Run the checks with the cures and the fused kernels that programs get. `timeout` is for each step.

    With `only`, the result holds just those checks, and `import` or `device` too if it failed.

    With `prove_fused`, the fused kernels are proved first and recorded. With `may_hold`, a wrong GPU has the
    guard hold the environment on the CPU. Nothing else changes it.
    """
    known = STARTUP + GATING + FULL
    unknown = set(only) - set(known)
    if unknown:
        raise ValueError(f"no such check: {', '.join(sorted(unknown))}")
    wanted = only or (known if full else STARTUP + GATING)
    checks = _check(python, device, ["--fused", *wanted] if prove_fused else wanted, may_hold, timeout).checks
    return tuple(check for check in checks if check.id in wanted or check.status == "fail")


def check_and_cure(python: Path, device: Device, *, may_hold: bool, timeout: float | None = None) -> Outcome:
    """Run the checks, cure what fails and record the proof. `may_hold` allows the CPU as the last cure."""
    return _check(python, device, ["--fix"], may_hold, timeout)


def _check(
    python: Path, device: Device, words: Iterable[str], may_hold: bool, timeout: float | None
) -> Outcome:
    """As each check ends, a DEBUG record is logged with the attributes `done` and `total`."""
    logger.info("Checking TensorFlow on the %s", device.upper())
    options = [f"--timeout={timeout}"] if timeout else []
    options += [] if may_hold else ["--no-hold"]
    try:
        with launch(python, ["check", f"--device={device}", *options, *words]) as child:
            try:
                child.receive(timeout or _START_SECONDS)
                done = _follow(child)
            except (Ended, TimeoutError) as error:
                return _not_started(device, str(error), child.output)
    except OSError as error:
        return _not_started(device, f"could not run Python: {error}")
    return Outcome(done["device"], _as_checks(done["checks"]), _as_checks(done["gpu_checks"]))


def _follow(child: Child) -> Message:
    """Log what the command reports, up to its last message."""
    start = time.monotonic()
    has_imported = False
    while True:
        try:
            message = child.receive(None if has_imported else _SLOW_IMPORT_SECONDS)
        except TimeoutError:
            waited = time.monotonic() - start
            logger.info("Still importing TensorFlow after %.0f s. The first import is the slowest", waited)
            continue
        if message["kind"] == "done":
            return message
        if message["kind"] == "result":
            has_imported = True
            logger.debug("%s: %s: %s", message["id"], message["status"], message["detail"])
        elif message["kind"] == "progress":
            progress = {"done": message["done"], "total": message["total"]}
            logger.debug("%(done)d of %(total)d checks done", progress, extra=progress)
        elif message["kind"] == "note":
            logger.info("%s", message["text"])


def _as_checks(results: Sequence[Message]) -> tuple[Check, ...]:
    checks = []
    for result in results:
        output = redact(result["output"])
        if output:
            logger.debug("The output of the check %s:\n%s", result["id"], output)
        checks.append(Check(result["id"], result["status"], result["detail"], tuple(result["ops"]), output))
    return tuple(checks)


def _not_started(device: Device, cause: str, output: str = "") -> Outcome:
    skipped = [Check(check_id, "skip", "the import check failed") for check_id in (*STARTUP[1:], *GATING)]
    return Outcome(device, (Check("import", "fail", cause, output=redact(output)), *skipped))
