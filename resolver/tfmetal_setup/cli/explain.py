"""`tfmetal-setup explain`: its options and its output."""

import io
import os
import select
import signal
import stat
import sys
from collections.abc import Iterator
from typing import BinaryIO

import click

from tfmetal_setup.cli import options, text
from tfmetal_setup.cli.output import say, show
from tfmetal_setup.errors import SetupError, UsageError

_NOTHING_FOUND = """\
No error was recognised in this text, which does not prove that the run was sound.
  If it failed: errors go to standard error, and only the shell sees a crash. To catch both, run
    python -u -X faulthandler SCRIPT 2>&1 | tfmetal-setup explain
  Wrong numbers print nothing. To look for them, run `tfmetal-setup compare ENV SCRIPT`."""


def _standard_input() -> str:
    if sys.stdin is None:
        raise UsageError("usage", "Standard input is closed.", "Name a file, or pipe the log in.")
    return "-"


@click.command(
    epilog=options.examples("explain error.log", "explain notebook.ipynb --env myenv")
    + "\n  python -u train.py 2>&1 | tfmetal-setup explain"
)
@click.argument("file", type=click.File("rb"), default=_standard_input)
@click.option(
    "--env",
    metavar="ENV",
    type=click.Path(readable=False),
    help="The environment that the log came from. By default, the active one.",
)
@click.option("-q", "--quiet", is_flag=True, help="Do not show what comes through a pipe.")
@options.as_json
def explain(file: BinaryIO, env: str | None, quiet: bool, as_json: bool) -> int:
    """Turn an error log into a cause and a fix.

    In a pipe, the job's output shows as it comes, and the findings follow when the job ends.
    """
    from tfmetal_setup.commands.explain import explain_bytes
    from tfmetal_setup.faults.digest import MAX_BYTES, digest

    if _is_pipe(file):
        screen = sys.stderr if as_json else sys.stdout
        log = digest(_tee(file.fileno(), None if quiet else screen.fileno()))
    else:
        if file.isatty():
            say("Paste the error, then press Ctrl-D.", err=True)
        log = file.read(MAX_BYTES + 1)

    try:
        findings = explain_bytes(log, env)
    except SetupError as error:
        if not as_json and error.details.get("findings"):
            say(text.findings(error.details["findings"]))  # type: ignore[arg-type]
        raise

    message = text.findings(findings)
    if all(finding.id == "harmless" for finding in findings):
        message = f"{message}\n\n{_NOTHING_FOUND}".lstrip()
    try:
        return show({"findings": findings} if as_json else message)
    except BrokenPipeError:
        # Our reader has gone, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        say(message, err=True)
        return 0


def _is_pipe(file: BinaryIO) -> bool:
    try:
        mode = os.fstat(file.fileno()).st_mode
    except io.UnsupportedOperation:  # a stream in memory
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def _tee(pipe: int, screen: int | None) -> Iterator[bytes]:
    """Each chunk that the job writes, which also goes to `screen`, until the job closes the pipe."""
    # Leave Ctrl-C and a closed terminal to the job. If we left first, its next line would kill it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        os.set_blocking(pipe, True)  # some parents, such as Node, hand over a pipe that does not wait

    last = b"\n"
    while chunk := os.read(pipe, 1 << 16):
        if screen and not _write(screen, chunk):
            screen = None  # the job must go on, so keep reading
        yield chunk
        last = chunk
    if screen and not last.endswith(b"\n"):
        _write(screen, b"\n")


def _write(descriptor: int, data: bytes) -> bool:
    """Write all of `data`. False if the reader has gone or the disk is full."""
    while data:
        try:
            written = os.write(descriptor, data)
            data = data[written:]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except OSError:
            return False
    return True
