"""The `tfmetal-setup` command, and the list of its subcommands."""

import logging

import click

from tfmetal_setup.cli import add, bench, compare, create, doctor, explain, export, matrix, plan, verify
from tfmetal_setup.cli.options import examples
from tfmetal_setup.cli.output import progress, say


@click.group(
    commands=[
        *(plan.plan, create.create, add.add, add.remove, create.upgrade, export.export, matrix.matrix),
        *(doctor.doctor, explain.explain, verify.verify, compare.compare, bench.bench),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    invoke_without_command=True,
    epilog=examples("create myenv", "doctor ~/old-env --fix", "explain error.log"),
)
@click.version_option(package_name="tfmetal-setup")
@click.pass_context
def tool(context: click.Context) -> None:
    """Give a Mac a TensorFlow that imports, trains on the GPU and computes the right numbers."""
    if context.invoked_subcommand is None:
        say(context.get_help())
    logger = logging.getLogger("tfmetal_setup")
    logger.addHandler(progress)
    context.call_on_close(lambda: logger.removeHandler(progress))
    context.call_on_close(progress.stop)
