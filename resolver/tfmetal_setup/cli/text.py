"""Pieces of text that several commands print."""

from __future__ import annotations

import os
import shlex
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tfmetal_setup import Check, Finding, Plan

_WIDTH = 100
EVIDENCE = {
    "links": "the plugin's imports resolve against that release's Mac binaries",
    "twin": "the same pins pass the checks on Linux",
    "emulated": "they pass through the plugin's own code in an emulator; Metal did not run",
    "reported": "someone has reported it running on a Mac",
    "verified": "this tool's checks passed on a physical Mac",
}


def columns(rows: Iterable[Sequence[str]], indent: str = "  ") -> list[str]:
    """Align the columns."""
    table = list(rows)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def labelled(rows: Sequence[tuple[str, str]]) -> list[str]:
    """Two columns. A long text is wrapped beside its label, unless it has a command to copy."""
    label_width = max(len(label) for label, _ in rows)
    screen = min(shutil.get_terminal_size((_WIDTH, 0)).columns, _WIDTH)
    wrapper = textwrap.TextWrapper(max(40, screen - label_width - 5), break_on_hyphens=False)
    wrapper.break_long_words = False
    wrapped = []
    for label, value in rows:
        first, *rest = [value] if "tfmetal-setup " in value else wrapper.wrap(value) or [""]
        wrapped += [(label, first), *(("", line) for line in rest)]
    return columns(wrapped)


def section(title: str, lines: Sequence[str]) -> list[str]:
    """A titled list after a blank line, or nothing if the list is empty."""
    return ["", title, *lines] if lines else []


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def path(path: Path) -> str:
    """A path as the user would type it."""
    text = os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
    return shlex.quote(f"./{text}" if text.startswith("-") else text)


def headline(plan: Plan) -> str:
    wanted = (*plan.matrix.distributions, *sorted(plan.matrix.plugins), "keras")
    names = [name for name in wanted if name in plan.packages and "+empty" not in plan.packages[name]]
    parts = [f"{name} {plan.packages[name]}" for name in names]
    if plan.bridge:
        parts.insert(1, f"{plan.bridge.plugin.name} {plan.bridge.plugin_version} through the bridge")
    return ", ".join([*parts, f"Python {plan.python}"])


def guard(plan: Plan) -> str:
    cured = {fault.id for fault in plan.faults if fault.cures}
    return f"works around {len(cured)} known faults of Apple's plugin"


def passed(checks: Iterable[Check]) -> str:
    count = sum(check.status == "pass" for check in checks)
    return f"{count} checks passed"


def findings(findings: Sequence[Finding]) -> str:
    paragraphs = []
    for finding in findings:
        lines = [f"{finding.severity}: {finding.id}", f"  {finding.cause}"]
        if finding.quote:
            lines.append(f"  > {finding.quote}")
        lines.append(f"  {finding.fix}")
        paragraphs.append("\n".join(lines))
    return "\n\n".join(paragraphs)
