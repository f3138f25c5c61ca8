"""`tfmetal-setup plan`: its options and its output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

import tfmetal_setup as api
from tfmetal_setup.cli import options, text, to_json
from tfmetal_setup.cli.output import show

_MOST_SHOWN = 7  # packages or lines, without -v


@click.command(epilog=options.examples("plan", 'plan --macos 15.6 --chip "M1 Ultra" --keras 2', "plan -v"))
@click.argument("env", type=click.Path(readable=False), required=False)
@options.stack
@options.packages
@options.machine
@options.verbose
@options.as_json
def plan(env: str | None, verbose: bool, as_json: bool, **arguments: Any) -> int:
    """Show what `create ENV` would choose, and why. Uses no network.

    By default ENV is .venv, so in a uv project this plans for the project.
    """
    chosen = api.plan(env, **arguments)
    return show(_as_data(chosen) if as_json else _as_text(chosen, verbose=verbose))


def _as_text(plan: api.Plan, *, verbose: bool) -> str:
    lines = [f"TensorFlow {plan.stack.id} on the {plan.device.upper()}, for {plan.machine}"]
    lines += text.labelled(_summary(plan, verbose=verbose))
    changes = plan.wanted.changes if verbose else _first_few(plan.wanted.changes)
    lines += text.section("What becomes of your lines", text.indented(changes))
    if not verbose:
        return "\n".join(
            [*lines, "", "-v adds why no newer release was chosen, the evidence, and each fault."]
        )

    lines += text.section("Why not a newer release", text.columns(plan.rejected.items()))
    lines += text.section("Evidence", text.columns(_evidence(plan)))
    lines += text.section(
        "The guard works around", text.indented(each.note for each in plan.faults if each.cures)
    )
    return "\n".join(lines)


def _first_few(items: Sequence[str]) -> Sequence[str]:
    if len(items) <= _MOST_SHOWN + 1:
        return items
    return [*items[:_MOST_SHOWN], f"and {len(items) - _MOST_SHOWN} more"]


def _summary(plan: api.Plan, *, verbose: bool) -> list[tuple[str, str]]:
    rows = [("Installs", text.headline(plan))]
    if added := plan.requested if verbose else _first_few(plan.requested):
        rows.append(("Adds", ", ".join(added)))
    rows.append(("Why", plan.reason))
    if plan.cures:
        rows.append(("Guard", text.guard(plan)))
    rows += [("Beware", fault.note) for fault in plan.faults if not fault.cures]
    return rows + [("Note", note) for note in plan.notes]


def _evidence(plan: api.Plan) -> list[tuple[str, str]]:
    evidence = plan.evidence()
    rows = [(level, text.EVIDENCE[level]) for level in evidence.levels]
    rows += [
        ("", f"{each.chip}, macOS {each.macos or 'not stated'}: {each.url}") for each in evidence.reports
    ]
    if plan.device == "gpu" and not evidence.from_like(plan.machine):
        rows.append(("", "No report comes from this chip and macOS."))
    return rows


def _as_data(plan: api.Plan) -> to_json.Data:
    evidence = plan.evidence()
    from_here = {"from_this_chip_and_macos": evidence.from_like(plan.machine)}
    return {
        **to_json.plan(plan),
        "evidence": vars(evidence) | from_here,
        "rejected": plan.rejected,
        "cures": plan.cures,
        "faults": [{"id": fault.id, "note": fault.note, "cures": fault.cures} for fault in plan.faults],
    }
