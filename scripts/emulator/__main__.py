"""Run Apple's plugin in an emulator: PYTHONPATH=scripts python -m emulator --help"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
from packaging.version import Version

import tfmetal_setup
from audits.common import script, standin
from emulator import GRAPH_PASS_RELEASE, in_twin, tables
from tfmetal_setup.matrix import kernels


@contextlib.contextmanager
def _twin(stack: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield tfmetal_setup.create(Path(folder, "twin"), tensorflow=stack, device="cpu", verify=False).path


@click.group()
def main() -> None:
    """Run the arm64 code of Apple's plugin on Linux."""


@script
@click.argument("new_releases", nargs=-1, type=Version, metavar="[RELEASES]...")
def write_tables(new_releases: tuple[Version, ...]) -> None:
    """Generate the kernel tables again, adding those of RELEASES."""
    kernels.TABLE.write_text(tables.generate(list({*kernels.releases(), *new_releases})))


@script
@click.argument("release", type=Version)
@click.argument("patterns", nargs=-1)
@click.option("--macos", type=int, help="The major release to pose as. By default the newest.")
@click.option("--trace", is_flag=True, help="Print each graph as the plugin builds it.")
def hunt(release: Version, patterns: tuple[str, ...], macos: int | None, trace: bool) -> None:
    """Compare a release's kernels with the CPU's, in the cases whose names match PATTERNS.

    New memory holds a marker, so an unwritten output shows. A failure is repeated alone, so a stale cache
    shows.
    """
    arguments = list(patterns)
    if macos:
        arguments.append(f"--macos={macos}")
    if trace:
        arguments.append("--trace")
    outcomes = in_twin.hunt(in_twin.own_twin(), release, arguments)

    tried = {name: outcome for name, outcome in outcomes.items() if outcome != "no kernel"}
    findings = {name: outcome for name, outcome in tried.items() if outcome != "agrees"}
    for name, outcome in findings.items():
        click.echo(f"{name}\n    {outcome}")
    click.echo(f"{len(tried) - len(findings)} of {len(tried)} cases agree with the CPU.")


@script
@click.argument("patterns", nargs=-1)
@click.option("--tensorflow", "stack", default="2.18", metavar="STACK", help="One that has plugin 1.2.0.")
def fusions(patterns: tuple[str, ...], stack: str) -> None:
    """Show what the graph pass makes of the Keras models whose names match PATTERNS."""
    with _twin(stack) as twin:
        standin().install(twin, GRAPH_PASS_RELEASE)
        for name, outcome in in_twin.fusions(twin, patterns).items():
            click.echo(f"{name}\n    {outcome}")


@script
@click.argument("command", nargs=-1, required=True)
@click.option("--plugin", "release", type=Version, default=GRAPH_PASS_RELEASE, help="That of the stand-in.")
@click.option("--macos", type=int, help="The major release to pose as. By default the newest.")
def run(command: tuple[str, ...], release: Version, macos: int | None) -> None:
    """Run COMMAND so that the stand-in runs Apple's own kernels and, for 1.2.0, its graph pass."""
    with in_twin.kernel_server(in_twin.own_twin(), release, macos) as server:
        variables = server.variables | os.environ
        variables.pop("PYTHONPATH", None)
        status = subprocess.call(command, env=variables)
    sys.exit(status)


main.add_command(write_tables, "tables")
main.add_command(hunt)
main.add_command(fusions)
main.add_command(run)
main()
