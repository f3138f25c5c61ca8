"""`tfmetal-setup export`: its options and its output."""

from __future__ import annotations

from typing import Any

import click

import tfmetal_setup as api
from tfmetal_setup.cli import options, text, to_json
from tfmetal_setup.cli.output import say, show

_FORMATS = click.Choice(["requirements", "pyproject", "poetry", "pipenv"])


@click.command(
    epilog=options.examples(
        "export myenv -o requirements.txt",
        "export -o requirements-tf.txt",
        "export --format pyproject --macos 15 --chip M1",
    )
)
@click.argument("env", type=click.Path(readable=False), required=False)
@click.option("--format", type=_FORMATS, default="requirements", show_default=True)
@click.option("-o", "--output", type=click.Path(), help="By default standard output, or pyproject.toml.")
@click.option("--force", is_flag=True, help="Overwrite an edited export, or a file that is not one.")
@options.stack
@options.machine
@options.as_json
def export(as_json: bool, **arguments: Any) -> int:
    """Write a stack, or what ENV holds, for pip, uv, Poetry or Pipenv."""
    result = api.export(**arguments)
    summary = _summary(result)
    is_in_a_file = arguments["output"] or arguments["format"] == "pyproject"
    if not is_in_a_file:
        say(summary, err=True)
    if as_json:
        data = {"text": result.text, "files": result.files, "devices": result.devices}
        return show(to_json.plan(result.plan) | data)
    return show(summary if is_in_a_file else result.text.rstrip())


def _summary(result: api.Export) -> str:
    devices = ", ".join(f"{platform} {device.upper()}" for platform, device in result.devices.items())
    lines = [f"TensorFlow {result.plan.stack.tensorflow}: {devices}"]
    lines += [f"Wrote {text.path(file)}" for file in result.files]
    return "\n".join(lines)
