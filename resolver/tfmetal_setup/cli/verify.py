"""`tfmetal-setup verify`: its options and its output."""

from __future__ import annotations

from typing import Any

import click

import tfmetal_setup as api
from tfmetal_setup.cli import options, text, to_json
from tfmetal_setup.cli.output import show


@click.command(epilog=options.examples("verify myenv", "verify myenv --full --report"))
@options.env
@click.option("--full", is_flag=True, help="Add the features that the plugin is known to break.")
@click.option("--device", type=options.DEVICES, default="auto", help="auto: the one that programs use.")
@options.timeout
@click.option("--report", is_flag=True, help="Print a result to paste in public.")
@click.option("-v", "--verbose", is_flag=True, help="List every check, with what it proved.")
@options.as_json
def verify(env: str, report: bool, verbose: bool, as_json: bool, **arguments: Any) -> int:
    """Run the checks in any environment."""
    result = api.verify(env, **arguments)
    if as_json:
        return show(_as_data(result), ok=result.ok)
    return show(result.report() if report else _as_text(result, verbose), ok=result.ok)


def _as_text(result: api.Verification, verbose: bool) -> str:
    device = result.device.upper()
    if result.ok:
        passed = sum(check.status == "pass" for check in result.checks)
        lines = [f"No check failed on the {device}: {passed} passed, {len(result.checks) - passed} skipped."]
    else:
        ran = sum(check.status != "skip" for check in result.checks)
        lines = [f"{len(result.failed)} of {ran} checks failed on the {device}."]
    listed = result.checks if verbose else result.failed
    if listed:
        lines += text.columns((check.status, check.id, check.detail) for check in listed)
    if result.ok:
        return "\n".join(lines)
    if known_fault := result.cause():
        lines.append(known_fault.cause)
    lines.append(f"To look for a cure: tfmetal-setup doctor {text.path(result.env.root)} --fix")
    lines.append(f"Log: {result.log}")
    return "\n".join(lines)


def _as_data(result: api.Verification) -> to_json.Data:
    return {
        "device": result.device,
        "checks": result.checks,
        "cures": result.cures,
        "log": result.log,
        "report": result.report(),
    }
