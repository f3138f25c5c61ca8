"""`tfmetal-setup matrix`: its options and its output."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from tfmetal_setup.cli import options, text, to_json
from tfmetal_setup.cli.output import show

if TYPE_CHECKING:
    from tfmetal_setup.commands.matrix import ListedStack, Listing
    from tfmetal_setup.matrix.evidence import Evidence


@click.command(
    epilog=options.examples("matrix", "matrix --chip M5", "matrix --matrix team/compat_matrix.toml --json")
)
@options.matrix
@options.machine
@options.verbose
@options.as_json
def matrix(matrix: str | None, macos: str | None, chip: str | None, verbose: bool, as_json: bool) -> int:
    """List the TensorFlow releases for this machine.

    -v lists every platform's.
    """
    from tfmetal_setup.commands.matrix import list_stacks

    listing = list_stacks(matrix, macos, chip)
    return show(_as_json(listing) if as_json else _as_text(listing, verbose=verbose))


def _as_text(listing: Listing, *, verbose: bool) -> str:
    rows = _every_platform(listing) if verbose else _this_machine(listing)
    levels = [level for level in text.EVIDENCE if any(level in row[-1] for row in rows[1:])]
    lines = [f"For {'every platform' if verbose else listing.machine}, as of {listing.updated}:", ""]
    lines += text.columns(rows, indent="")
    return "\n".join(
        lines + text.section("Evidence", text.columns((each, text.EVIDENCE[each]) for each in levels))
    )


def _this_machine(listing: Listing) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [("TensorFlow", "Keras", "Python", "Runs on", "Evidence")]
    for listed in listing.stacks:
        if listed.device:
            build = listed.stack.builds[listing.machine.platform]
            device = f"GPU, plugin {build.plugin_version}" if listed.device == "gpu" else "CPU"
            device += ", bridged" if listed.device == "gpu" and build.bridge else ""
            levels = listed.evidence[listing.machine.platform].levels
            evidence = ", ".join(level for level in levels if listed.device == "gpu" or level == "twin")
            evidence += " (on this chip and macOS)" if listed.reported_here else ""
            rows.append((*_heading(listed), device, evidence or "none"))
    return rows


def _every_platform(listing: Listing) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [
        ("TensorFlow", "Keras", "Python", "Platform", "macOS", "Plugin", "Evidence")
    ]
    for listed in listing.stacks:
        heading = _heading(listed)
        for platform, build in listed.stack.builds.items():
            macos = f"{build.macos}+" if build.macos else ""
            plugin = str(build.plugin_version or "CPU only")
            rows.append((*heading, platform, macos, plugin, _evidence_text(listed.evidence[platform])))
            heading = ("", "", "")
    return rows


def _heading(listed: ListedStack) -> tuple[str, str, str]:
    stack = listed.stack
    return str(stack.tensorflow), str(stack.keras), f"{min(stack.pythons)}-{max(stack.pythons)}"


def _evidence_text(evidence: Evidence) -> str:
    levels = ", ".join(evidence.levels) or "none"
    macs = [f"{each.chip}, macOS {each.macos}" if each.macos else each.chip for each in evidence.reports]
    return f"{levels} ({'; '.join(macs)})" if macs else levels


def _as_json(listing: Listing) -> to_json.Data:
    return {
        "updated": listing.updated,
        "machine": listing.machine,
        "stacks": [_stack_json(listed) for listed in listing.stacks],
    }


def _stack_json(listed: ListedStack) -> to_json.Data:
    stack = listed.stack
    builds = {
        platform: {
            "distribution": build.distribution,
            "macos": build.macos,
            "plugin": build.bridge.plugin if build.bridge else build.plugin,
            "bridged": build.bridge is not None,
            "reports": build.reports,
        }
        for platform, build in stack.builds.items()
    }
    return {
        "id": stack.id,
        "tensorflow": stack.tensorflow,
        "keras": stack.keras,
        "pythons": stack.pythons,
        "builds": builds,
        "note": stack.note,
        "evidence": listed.evidence,
        "from_this_chip_and_macos": listed.reported_here,
    }
