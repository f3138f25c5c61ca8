"""Run the checks, with cures for those that fail, so that an environment ends with right numbers."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from tfmetal_setup.checks.runner import check_and_cure
from tfmetal_setup.checks.verification import Verification
from tfmetal_setup.environment import Environment, guard
from tfmetal_setup.environment.receipt import Check
from tfmetal_setup.errors import CheckError
from tfmetal_setup.install.goal import Goal
from tfmetal_setup.util import files, logs
from tfmetal_setup.util.logs import logger


@dataclass(frozen=True)
class Hold:
    """No cure made the GPU right, so the guard holds the environment on the CPU."""

    checks: tuple[Check, ...]  # those that failed on the GPU
    report: Path
    message: str  # for the user: why, what to send in, and how to try the GPU again


def prove(
    env: Environment, goal: Goal, failure_hint: str, *, cpu_fallback: bool, timeout: float | None
) -> tuple[tuple[Check, ...], Hold | None]:
    """The checks that passed. Only the guard's record is changed.

    If no cure works, `cpu_fallback` has the guard hold the environment on the CPU. Otherwise, or if the
    checks fail there too, this raises CheckError.
    """
    matrix, at = goal.matrix, goal.situation
    cures_before = guard.cures(env, matrix, at)
    outcome = check_and_cure(env.python, "gpu" if at.gpu else "cpu", may_hold=cpu_fallback, timeout=timeout)
    result = Verification(env, at.machine, outcome.device, outcome.checks, guard.cures(env, matrix, at))
    if not result.ok:
        raise _failure(result, failure_hint)
    if outcome.gpu_checks:
        return result.checks, _hold(replace(result, device="gpu", checks=outcome.gpu_checks))

    if added := [cure for cure in result.cures if cure not in cures_before]:
        ops = [cure.removeprefix("cpu:") for cure in added if cure.startswith("cpu:")]
        remedy = f"moved to the CPU: {', '.join(ops)}" if ops else f"cured with {', '.join(added)}"
        logger.warning("Wrong on this GPU, and so %s.", remedy)
        logger.warning("This fault is not a known one. A report to send in: %s", _save_report(result))
    return result.checks, None


def _hold(on_gpu: Verification) -> Hold:
    report = _save_report(on_gpu)
    command = shlex.join(["tfmetal-setup", "doctor", str(on_gpu.env.root), "--fix"])
    lines = [
        *_describe_failures(on_gpu),
        "No cure works, so the guard holds this environment on the CPU, where the checks pass.",
        f"A report to send in: {report}",
        f"To try the GPU again, as after a macOS update: {command}",
    ]
    return Hold(tuple(on_gpu.failed), report, "\n".join(lines))


def _failure(result: Verification, failure_hint: str) -> CheckError:
    report = _save_report(result)
    message = "\n".join(_describe_failures(result))
    error = CheckError("checks-failed", message, f"{failure_hint}\nA report to send in: {report}")
    error.details = {"device": result.device, "checks": result.checks, "report": report}
    return error


def _describe_failures(result: Verification) -> list[str]:
    lines = [f"TensorFlow failed its checks on the {result.device.upper()}:"]
    lines += [f"  {check.id}: {check.detail}" for check in result.failed]
    if known_fault := result.cause():
        lines.append(known_fault.cause)
    return lines


def _save_report(result: Verification) -> Path:
    report = logs.new_file("report", ".md")
    files.write(report, result.report())
    return report
