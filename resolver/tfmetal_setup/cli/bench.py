"""`tfmetal-setup bench`: its options and its output."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

import click

import tfmetal_setup as api
from tfmetal_setup.cli import options
from tfmetal_setup.cli.output import show

if TYPE_CHECKING:
    from tfmetal_setup.commands.bench import Bench, Row

_WIDTH = 80
_LONGEST_BAR = 40
_WITH_GUARD = "TFMETAL_DEVICE=cpu python train.py"
_WITHOUT_GUARD = 'tf.config.set_visible_devices([], "GPU")'


@click.command(epilog=options.examples("bench myenv", "bench myenv --seconds 180"))
@options.env
@click.option("--seconds", type=float, default=60, show_default=True, help="About how long to take.")
@options.as_json
def bench(env: str, seconds: float, as_json: bool) -> int:
    """Time the CPU against the GPU, for each kind of model."""
    result = api.bench(env, seconds=seconds)
    return show(vars(result) if as_json else draw(result), ok=result.ok)


def draw(result: Bench) -> str:
    """The comparison with advice, 80 columns wide. It names no user or folder, so it is safe to paste."""
    lines = _heading(result)
    for row in result.rows:
        lines += ["", f"{row.model}: {_verdict(row)}", *_bars(row)]
        for error in row.error.splitlines():
            lines += textwrap.wrap(error, _WIDTH, initial_indent="  ", subsequent_indent="    ")
    return "\n".join([*lines, "", *_advice(result)])


def _heading(result: Bench) -> list[str]:
    facts = [result.machine, ", ".join(f"{name} {version}" for name, version in result.packages.items())]
    if result.gpu and result.guarded:
        kernels = ", ".join(result.fused) or "none yet; run `tfmetal-setup doctor ENV --fix`."
        facts += [f"Fused kernels: {kernels}", "Stock GPU is without the guard, so its results may be wrong."]
    facts.append("Milliseconds for a training step of 64 examples. Shorter is faster.")

    lines = []
    for fact in facts:
        lines += textwrap.wrap(fact, _WIDTH, subsequent_indent="  ", break_on_hyphens=False)
    return lines


def _bars(row: Row) -> list[str]:
    from tfmetal_setup.commands.bench import CPU, GPU, STOCK_GPU

    every = {CPU: row.cpu_ms, STOCK_GPU: row.stock_gpu_ms, GPU: row.gpu_ms}
    times = {name: ms for name, ms in every.items() if ms}
    lines = []
    for name, ms in times.items():
        length = max(1, round(_LONGEST_BAR * ms / max(times.values())))
        lines.append(f"  {name:<10} {'#' * length:<{_LONGEST_BAR}} {ms:>9,.1f} ms")
    return lines


def _verdict(row: Row) -> str:
    from tfmetal_setup.commands.bench import TIE

    if row.use is None:
        return "failed"
    if not (row.cpu_ms and row.gpu_ms):
        return f"use the {row.use.upper()}"
    ratio = max(row.cpu_ms, row.gpu_ms) / min(row.cpu_ms, row.gpu_ms)
    if ratio <= TIE:
        return "use either"
    return f"use the {row.use.upper()}, {ratio:.1f} times as fast"


def _advice(result: Bench) -> list[str]:
    if not result.ok:
        trouble = "Nothing could be timed."
    elif result.held is not None:
        trouble = f"The GPU was not timed, because the guard keeps programs off it: {result.held}"
    elif not result.gpu:
        trouble = "TensorFlow finds no GPU here."
    else:
        switch = _WITH_GUARD if result.guarded else _WITHOUT_GUARD
        return ["Programs use the GPU by default. To run one on the CPU, start it with:", f"  {switch}"]
    return [*textwrap.wrap(trouble, _WIDTH), "To look for the cause: tfmetal-setup doctor ENV"]
