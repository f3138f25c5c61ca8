"""Print the tables of docs/speed.md. Only the counts, the first four, are the same on a busy machine."""

import contextlib
import re
import tempfile
from collections.abc import Callable

import click

from audits.common import ROOT, script
from benchmarks import commands, comparing, creating, dependency_files, starting, training
from benchmarks.common import Table

PAGE = ROOT / "docs/speed.md"

# Each part takes the number of rounds.
PARTS: dict[str, Callable[[int], Table]] = {
    "models": training.each_model,
    "means": training.means,
    "resnet50": training.resnet50,
    "held-out": training.held_out,
    "first-step": training.first_step,
    "start": starting.with_and_without_the_guard,
    "create": creating.against_uv,
    "pip": creating.against_pip,
    "compare": comparing.against_the_script,
    "quick": commands.quick,
    "sizes": commands.at_two_sizes,
    "files": dependency_files.reading,
}


def markdown(table: Table) -> str:
    heading, *rows = table
    lines = ["| " + " | ".join(row) + " |" for row in (heading, *rows)]
    lines.insert(1, "|---" * len(heading) + "|")
    return "\n".join(lines)


def write_into_page(part: str, table: str) -> None:
    """Replace the table that follows the part's marker."""
    marker = f"<!-- {part} -->\n"
    old_table = re.compile(re.escape(marker) + r"(\|.*\n)*")
    PAGE.write_text(old_table.sub(lambda _: f"{marker}{table}\n", PAGE.read_text()))


@script
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True, help="For each median.")
@click.option("--write", is_flag=True, help="Put each table into docs/speed.md.")
def main(parts: tuple[str, ...], rounds: int, write: bool) -> None:
    """Run PARTS, or all of them."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for part in parts or PARTS:
            table = markdown(PARTS[part](rounds))
            click.echo(f"{table}\n")
            if write:
                write_into_page(part, table)


if __name__ == "__main__":
    main()
