"""Results on stdout; progress and errors on stderr."""

import io
import logging
import re
import sys
from typing import Any

import click

from tfmetal_setup.cli import to_json
from tfmetal_setup.errors import SetupError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COLOURS = {"pass": "green", "fail": "red", "error": "red", "warning": "yellow", "skip": "yellow"}
_STATUS = re.compile(rf"^( *)({'|'.join(_COLOURS)})(?=[ :])", re.MULTILINE)


def say(text: str, *, err: bool = False) -> None:
    """Print text as text: no control character in it reaches the terminal, and none fails to encode."""
    progress.stop()
    stream = sys.stderr if err else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    escaped = _CONTROL.sub(lambda match: repr(match[0]).strip("'"), text)
    coloured = _STATUS.sub(lambda match: match[1] + click.style(match[2], fg=_COLOURS[match[2]]), escaped)
    try:
        click.echo(coloured, err=err)
    except OSError:
        if not err:  # progress that cannot be shown must not stop the work
            raise


def show(result: str | to_json.Data, *, ok: bool = True) -> int:
    """Print a command's result, as text or as JSON, and return its exit status."""
    if isinstance(result, dict):
        import json

        result = json.dumps({"schema": 1, "ok": ok, **result}, indent=2, default=to_json.default)
    say(result)
    return 0 if ok else 1


def fail(error: SetupError, *, as_json: bool) -> None:
    lines = [f"error: {error.message}", error.hint]
    if error.log:
        lines.append(f"Log: {error.log}")
    say("\n".join(line for line in lines if line), err=True)
    if as_json:
        show(to_json.error(error), ok=False)


class _Progress(logging.Handler):
    """Each step as a plain line. On a terminal, the step under way also has a bar.

    A DEBUG record with `done` and `total` moves the bar. With `unit="bytes"` they count a download.
    """

    bar: Any = None  # rich's Progress, which only a terminal pays to import

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.INFO:
            say(record.getMessage(), err=True)
            if sys.stderr.isatty():
                self.start()
        elif self.bar and hasattr(record, "total"):
            self.advance(vars(record)["done"], record.total, getattr(record, "unit", "checks"))

    def start(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TimeElapsedColumn

        columns = (BarColumn(), "{task.description}", TimeElapsedColumn())
        self.bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        self.bar.add_task("", total=None)
        self.bar.start()

    def advance(self, done: float, total: float, unit: str) -> None:
        if unit == "bytes":
            description = f"{done / 1e6:.0f} of {total / 1e6:.0f} MB downloaded"
        else:
            description = f"{done} of {total} checks done"
        self.bar.update(self.bar.task_ids[0], completed=done, total=total, description=description)

    def stop(self) -> None:
        if self.bar:
            self.bar.stop()
            self.bar = None


progress = _Progress()
