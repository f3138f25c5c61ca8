"""`tfmetal-setup compare`: its options and its output."""

from typing import Any

import click

import tfmetal_setup as api
from tfmetal_setup.cli import options, text
from tfmetal_setup.cli.output import show


@click.command(
    epilog=options.examples(
        "compare myenv train.py",
        "compare myenv train.py -- --batch-size 64",
        "compare myenv --all lesson.ipynb",
        "compare myenv model.keras",
    ),
)
@options.env
@click.argument("file", type=click.Path(readable=False))
@click.argument("args", nargs=-1, type=click.UNPROCESSED, metavar="[-- ARGS]")
@click.option("--all", is_flag=True, help="Run to the end, as usual, and compare each model.")
@click.option("-m", "--module", is_flag=True, help="FILE is a module's name, as for `python -m`.")
@click.option(
    "--timeout", type=float, metavar="SECONDS", help="For the whole run.  [default: 600; none with --all]"
)
@options.as_json
def compare(env: str, file: str, as_json: bool, **arguments: Any) -> int:
    """Is your own model right on the GPU, and is it faster there?

    FILE is a script, a notebook or a saved model. A script or a notebook runs up to the first step of fit,
    evaluate, predict or a GradientTape loop. That step is compared on the CPU and the GPU.
    """
    result = api.compare(env, file, **arguments)
    if as_json:
        return show(vars(result), ok=result.ok)
    paragraphs = []
    for model in result.models:
        paragraphs += [model.report, text.findings(model.findings)]
    return show("\n\n".join(filter(None, [*paragraphs, result.coverage])), ok=result.ok)
