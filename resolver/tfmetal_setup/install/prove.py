"""Run the checks, with cures for those that fail, so that an environment ends with right numbers."""

import shlex
from dataclasses import replace
from pathlib import Path

from tfmetal_setup.checks.runner import check_and_cure
from tfmetal_setup.checks.verification import Hold, Verification
from tfmetal_setup.environment import Environment, guard
from tfmetal_setup.errors import CheckError
from tfmetal_setup.machine import Device
from tfmetal_setup.matrix import Matrix, Situation
from tfmetal_setup.util import files
from tfmetal_setup.util.logs import logger


def prove(
    env: Environment,
    matrix: Matrix,
    at: Situation,
    log: Path,
    way_out: str,
    *,
    cpu_fallback: bool = False,
    timeout: float | None = None,
) -> Verification:
    """The checks that passed, and the device that they passed on. Only the guard's record is changed.

    If no cure works, `cpu_fallback` has the guard hold the environment on the CPU, and the result's `hold`
    says so. Otherwise, or if the checks fail there too, this raises CheckError with the hint `way_out`.
    """
    device: Device = "gpu" if at.gpu else "cpu"
    cures_before = guard.cures(env, matrix, at)
    outcome = check_and_cure(env.python, device, may_hold=cpu_fallback, timeout=timeout)
    cures = guard.cures(env, matrix, at)
    result = Verification(env, at.machine, outcome.device, outcome.checks, cures, log)
    if not result.ok:
        raise _failure(result, way_out)

    if outcome.gpu_checks:
        return replace(result, hold=_hold(replace(result, device="gpu", checks=outcome.gpu_checks)))

    added = tuple(cure for cure in cures if cure not in cures_before)
    if added:
        report = _save_report(result)
        logger.warning("%s\nThis fault is not a known one. A report to send in: %s", _describe(added), report)
    return result


def _describe(cures: tuple[str, ...]) -> str:
    ops = [cure.removeprefix("cpu:") for cure in cures if cure.startswith("cpu:")]
    others = [cure for cure in cures if not cure.startswith("cpu:")]
    lines = []
    if ops:
        lines.append(f"Wrong on this GPU, and so moved to the CPU: {', '.join(ops)}.")
    if others:
        lines.append(f"The checks pass only with the cure {', '.join(others)}, which is now on.")
    return "\n".join(lines)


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


def _failure(result: Verification, way_out: str) -> CheckError:
    report = _save_report(result)
    message = "\n".join(_describe_failures(result))
    error = CheckError("checks-failed", message, f"{way_out}\nA report to send in: {report}")
    error.details = {"device": result.device, "checks": result.checks, "report": report}
    return error


def _describe_failures(result: Verification) -> list[str]:
    lines = [f"TensorFlow failed its checks on the {result.device.upper()}:"]
    lines += [f"  {check.id}: {check.detail}" for check in result.failed]
    if known_fault := result.cause():
        lines.append(known_fault.cause)
    return lines


def _save_report(result: Verification) -> Path:
    report = result.log.with_suffix(".md")
    files.write(report, result.report())
    return report
