"""`tfmetal-setup create` and `upgrade`: their options and their output."""

from __future__ import annotations

from typing import Any

import click

import tfmetal_setup as api
from tfmetal_setup.cli import options, text, to_json
from tfmetal_setup.cli.output import show


@click.command(
    epilog=options.examples(
        "create myenv", "create myenv --keras 2 --with pandas --kernel", "create myenv -r requirements.txt"
    )
)
@options.env
@options.stack
@options.packages
@options.kernel
@click.option("--force", is_flag=True, help="Replace an existing environment once the new one passes.")
@options.verify
@options.timeout
@options.as_json
def create(env: str, as_json: bool, **arguments: Any) -> int:
    """Build an environment and prove that it works."""
    creation = api.create(env, **arguments)
    return show(_as_data(creation) if as_json else _as_text(creation))


@click.command(
    epilog=options.examples(
        "upgrade myenv", "upgrade myenv --tensorflow 2.19 --dry-run", "upgrade myenv --python 3.12"
    )
)
@options.env
@options.stack
@options.packages
@options.kernel
@options.dry_run
@click.option("--force", is_flag=True, help="Go on without the packages that cannot come along.")
@options.verify
@options.timeout
@options.as_json
def upgrade(env: str, as_json: bool, **arguments: Any) -> int:
    """Move to today's pins and guard, or to another stack.

    Your packages, the Jupyter kernel and your files stay.
    """
    result = api.upgrade(env, **arguments)
    if as_json:
        return show(_as_data(result))
    return show(_preview_text(result) if arguments["dry_run"] else _as_text(result))


def _as_text(creation: api.Creation) -> str:
    """What this user needs next, and no more. `plan` has the rest."""
    plan, folder = creation.plan, text.path(creation.path)
    if creation.outcome == "unchanged":
        return f"{folder} is up to date: {text.headline(plan)}. Proved: {_proof(creation)}."

    device = f"The GPU of {plan.machine}" if plan.device == "gpu" else plan.reason
    if creation.device != plan.device:
        device = "The CPU, as it failed its checks on the GPU"
    rows = [("Installed", text.headline(plan)), ("Device", device), ("Proved", _proof(creation))]
    if creation.device == "gpu":
        rows += _guard(creation)
    if creation.outcome == "updated" and creation.changes:
        rows.append(("Changed", "; ".join(creation.changes)))
    if creation.kernel:
        rows.append(("Kernel", creation.kernel))
    if creation.dropped:
        rows.append(("Dropped", " ".join(creation.dropped)))
    # Lesser faults concern few programs, and the guard speaks up in those.
    rows += [("Note", fault.note) for fault in plan.faults if not fault.cures and fault.severity != "info"]
    # These notes ask whether the stack works here. The checks answer that, unless no Mac has run it.
    if plan.bridge or not creation.checks:
        rows += [("Note", note) for note in plan.notes]

    heading = f"{creation.outcome.capitalize()} {folder}"
    next_step = f"Activate it with: source {text.path(creation.path / 'bin/activate')}"
    hold = ["", creation.hold.message] if creation.hold else []
    return "\n".join([heading, *text.labelled(rows), *hold, "", next_step])


def _preview_text(result: api.Upgrade) -> str:
    if not result.changes:
        held = " The guard holds it on the CPU." if result.device != result.plan.device else ""
        return f"{text.path(result.path)} is up to date: {text.headline(result.plan)}.{held}"
    lines = [f"{text.path(result.path)} would get {text.headline(result.plan)}."]
    lines += text.section("It would change", text.indented(result.changes))
    lines += text.section("These cannot come along, so it needs --force", text.indented(result.dropped))
    return "\n".join(lines)


def _guard(creation: api.Creation) -> list[tuple[str, str]]:
    summary = text.guard(creation.plan)
    if creation.fused:
        summary += f", and turns on {len(creation.fused)} speed-ups"
    rows = [("Guard", summary)]
    added = [cure for cure in creation.cures if cure not in creation.plan.cures]
    if ops := [cure.removeprefix("cpu:") for cure in added if cure.startswith("cpu:")]:
        rows.append(("On the CPU", f"{', '.join(ops)}, which this GPU gets wrong"))
    return rows


def _proof(creation: api.Creation) -> str:
    if not creation.checks:
        return f"nothing yet; run tfmetal-setup verify {text.path(creation.path)}"
    return f"{text.passed(creation.checks)} on the {creation.device.upper()}"


def _as_data(creation: api.Creation) -> to_json.Data:
    return {
        **to_json.plan(creation.plan),
        **to_json.result(creation),
        "outcome": creation.outcome,
        "device": creation.device,
        "hold": creation.hold,
        "cures": creation.cures,
        "fused": creation.fused,
        "dropped": creation.dropped,
        "kernel": creation.kernel,
    }
