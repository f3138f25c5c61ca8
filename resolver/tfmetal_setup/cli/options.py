"""The options that several commands share."""

from collections.abc import Callable

import click

Command = Callable[..., int]
DEVICES = click.Choice(["auto", "gpu", "cpu"])


def _all(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  tfmetal-setup {line}" for line in lines)


env = click.argument("env", type=click.Path(readable=False))
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
matrix = click.option("--matrix", type=click.Path(), help="A team's own matrix, with its locks.")
verify = click.option("--verify/--no-verify", default=True, help="Run the checks, or skip them.")
# Neither flag leaves the choice to the settings.
kernel = click.option("--kernel/--no-kernel", default=None, help="Register it as a Jupyter kernel.")
stack = _all(
    click.option("--tensorflow", metavar="SPEC", help="2.9, 2.18.1, '>=2.16,<2.19' or latest."),
    click.option("--keras", type=click.Choice([2, 3]), help="The Keras generation."),
    click.option("--python", metavar="X", help="A version, or the path of an interpreter."),
    click.option("--device", type=DEVICES, help="auto falls back on the CPU; with gpu, that is an error."),
    matrix,
)
files = _all(
    click.option(
        "-r", "--requirements", type=click.Path(), multiple=True, help="Also install from this file."
    ),
    click.option("--extra", "extras", metavar="NAME", multiple=True, help="Also that file's extra or group."),
    click.option("--without", metavar="PKG", multiple=True, help="Skip that file's line for this package."),
)
packages = _all(
    click.option("--with", "packages", metavar="PKG", multiple=True, help="Also install this package."), files
)
dry_run = click.option("--dry-run", is_flag=True, help="List what would change, and stop.")
timeout = click.option(
    "--timeout", type=float, metavar="SECONDS", help="For each check. By default 30 to 300."
)
verbose = click.option("-v", "--verbose", is_flag=True, help="Show the detail too.")
machine = _all(
    click.option("--macos", metavar="VERSION", help="Answer for a Mac with this macOS..."),
    click.option("--chip", metavar="NAME", help="...and this chip: an Apple chip, intel-amd or intel."),
)
