"""`tfmetal-setup doctor`: its options and its output."""

from __future__ import annotations

from typing import Any

import click

import tfmetal_setup as api
from tfmetal_setup.cli import options, text, to_json
from tfmetal_setup.cli.output import show


@click.command(
    epilog=options.examples("doctor", "doctor ~/old-env --fix --dry-run", "doctor ~/old-env --fix")
)
@click.argument("env", type=click.Path(readable=False), required=False)
@click.option("--fix", is_flag=True, help="Make the smallest change that works, and prove it.")
@click.option("--dry-run", is_flag=True, help="List what --fix would change, and stop.")
@options.machine
@options.matrix
@options.as_json
def doctor(env: str | None, as_json: bool, **arguments: Any) -> int:
    """Find what is wrong with an environment, and repair it.

    ENV is a folder or an interpreter; by default the active environment.
    """
    result = api.doctor(env, **arguments)
    if as_json:
        data = {"machine": result.machine, "findings": result.findings}
        return show(data | to_json.result(result) | {"hold": result.hold}, ok=result.ok)
    return show(_as_text(result, dry_run=arguments["dry_run"]), ok=result.ok)


def _as_text(result: api.Diagnosis, *, dry_run: bool) -> str:
    lines = [f"{text.path(result.path)} on {result.machine}" if result.path else str(result.machine)]
    if result.findings:
        lines += ["", text.findings(result.findings)]
    lines += text.section("--fix would change" if dry_run else "Changed", text.indented(result.changes))
    if result.hold:
        lines += ["", result.hold.message]
    elif result.checks:
        lines += ["", f"{text.passed(result.checks)}."]
    elif dry_run and not result.changes:
        lines += ["", "--fix would change nothing, unless a check failed."]
    elif result.path and not result.findings:
        lines += ["", f"Its files show no fault. To test it: tfmetal-setup verify {text.path(result.path)}"]
    return "\n".join(lines)
