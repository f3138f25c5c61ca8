"""`tfmetal-setup add` and `remove`: their options and their output."""

from __future__ import annotations

from typing import Any

import click

import tfmetal_setup as api
from tfmetal_setup.cli import options, text, to_json
from tfmetal_setup.cli.output import show


@click.command(
    epilog=options.examples(
        "add myenv pandas tensorflow-hub", "add myenv 'scikit-learn>=1.5'", "add myenv -r requirements.txt"
    )
)
@options.env
@click.argument("packages", nargs=-1, metavar="[PKG]...")
@options.files
@options.matrix
@options.dry_run
@options.verify
@options.as_json
def add(env: str, packages: tuple[str, ...], as_json: bool, **arguments: Any) -> int:
    """Install more packages without breaking the stack."""
    if not (packages or arguments["requirements"]):
        raise click.UsageError(f"Name a package to add to the environment {env}, or a file with -r.")
    result = api.add(env, packages, **arguments)
    return _show(result, dry_run=arguments["dry_run"], as_json=as_json)


@click.command(epilog=options.examples("remove myenv pandas", "remove myenv transformers --dry-run"))
@options.env
@click.argument("packages", nargs=-1, required=True, metavar="PKG...")
@options.matrix
@options.dry_run
@options.verify
@options.as_json
def remove(env: str, packages: tuple[str, ...], as_json: bool, **arguments: Any) -> int:
    """Uninstall packages, with what only they needed."""
    result = api.remove(env, packages, **arguments)
    return _show(result, dry_run=arguments["dry_run"], as_json=as_json)


def _show(result: api.Result, *, dry_run: bool, as_json: bool) -> int:
    if as_json:
        return show(to_json.result(result))
    if not result.changes:
        return show("No version changed.")
    return show("\n".join(["Would change:" if dry_run else "Changed:", *text.indented(result.changes)]))
