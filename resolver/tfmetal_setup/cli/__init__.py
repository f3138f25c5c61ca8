"""The command line: the only code that prints."""

import atexit
import contextlib
import gc
import itertools
import signal
import sys
from typing import NoReturn

import click

from tfmetal_setup.cli import output
from tfmetal_setup.cli.tool import tool
from tfmetal_setup.errors import SetupError, UsageError, reporting


class _Stopped(KeyboardInterrupt):
    """SIGTERM or SIGHUP, which unwind as Ctrl-C does."""


def _stop(number: int, frame: object) -> NoReturn:
    raise _Stopped(number)


def main() -> NoReturn:
    # Most commands are over in a moment, and collecting garbage would be a tenth of it.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    if sys.platform != "win32":
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, _stop)
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """The one place where errors become messages and exit statuses."""
    try:
        with reporting():
            return tool(arguments, prog_name="tfmetal-setup", standalone_mode=False) or 0
    except SetupError as error:
        failure = error
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "tfmetal-setup"
        hint = f"See `{command} --help`."
        if command.endswith(" compare") and isinstance(error, click.NoSuchOption):
            hint = f"If it is the script's option: tfmetal-setup compare ENV SCRIPT -- {error.option_name}"
        failure = UsageError("usage", error.format_message(), hint)
    except click.Abort as error:
        failure = _interrupted(error.__cause__)
    own_arguments = itertools.takewhile(lambda argument: argument != "--", arguments)  # then a script's
    with contextlib.suppress(OSError):  # the output itself may be what failed
        output.fail(failure, as_json="--json" in own_arguments)
    return failure.exit_status


def _interrupted(cause: BaseException | None) -> SetupError:
    message = "Interrupted. Any unfinished change was undone."
    failure = SetupError("interrupted", message, "Run it again when ready.")
    number = cause.args[0] if isinstance(cause, _Stopped) else signal.SIGINT
    failure.exit_status = 128 + number  # as a shell reports a signal
    return failure
