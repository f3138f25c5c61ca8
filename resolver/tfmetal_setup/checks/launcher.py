"""Run a command of `python -m tfmetal_guard` in an environment, and read its messages.

The protocol is described in guard/tfmetal_guard/messages.py.
"""

import contextlib
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from tfmetal_setup.util.files import GUARD_SOURCE
from tfmetal_setup.util.logs import logger
from tfmetal_setup.util.process import clean_environment, ending, spawn

Message = dict[str, Any]

# The environment may have an older guard or none, so the command comes from this release's source.
# Under a name of its own, that leaves the installed guard to do what it does for any program.
PACKAGE = "tfmetal_tool"

_KEPT_BYTES = 200_000  # of the end of the output, for `explain`
_READ_SIZE = 1 << 16
_POLL_SECONDS = 0.02


class Ended(Exception):
    """The process has ended and has no more messages. The text says how it ended."""


@dataclass
class Child:
    """A running command."""

    process: "subprocess.Popen[bytes]"
    _messages: BinaryIO
    _printed: BinaryIO
    _on_line: Callable[[str], None]
    _tail: bytes = b""
    _unfinished_line: bytes = b""

    @property
    def output(self) -> str:
        """The end of what it has printed."""
        return self._tail.decode(errors="replace")

    def receive(self, timeout: float | None = None) -> Message:
        """The next message. Raises Ended, or TimeoutError after `timeout` seconds without one."""
        start = time.monotonic()
        while True:
            # Asked first, so that all that it wrote before it ended is read below.
            status = self.process.poll()
            message = self._next_message()
            self._read_output(is_last=status is not None)
            if message is not None:
                return message
            if status is not None:
                raise Ended(ending(status))
            if timeout is not None and time.monotonic() - start >= timeout:
                raise TimeoutError(f"timed out after {timeout:g} s")
            time.sleep(_POLL_SECONDS)

    def tell(self, line: str = "") -> None:
        """Write a line to its standard input, if that is a pipe. If it has ended, `receive` says how."""
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), f"{line}\n".encode())

    def _next_message(self) -> Message | None:
        line = self._messages.readline()
        if not line.endswith(b"\n"):  # still being written
            self._messages.seek(-len(line), os.SEEK_CUR)
            return None
        message: Message = json.loads(line)
        return message

    def _read_output(self, *, is_last: bool) -> None:
        # Only what is there now: a process that prints without pause must not keep us past a timeout.
        size = os.fstat(self._printed.fileno()).st_size
        while self._printed.tell() < size and (data := self._printed.read(_READ_SIZE)):
            self._tail = (self._tail + data)[-_KEPT_BYTES:]
            # A progress bar's carriage returns end lines too.
            *lines, rest = re.split(rb"\r\n?|\n", self._unfinished_line + data)
            self._unfinished_line = rest[-_KEPT_BYTES:]
            for line in lines:
                self._on_line(line.decode(errors="replace"))
        if is_last and self._unfinished_line:
            self._on_line(self._unfinished_line.decode(errors="replace"))
            self._unfinished_line = b""


def _log_line(line: str) -> None:
    logger.debug("%s", line)


@contextlib.contextmanager
def launch(
    python: Path,
    arguments: Sequence[str],
    *,
    variables: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdin: int | None = subprocess.DEVNULL,
    on_line: Callable[[str], None] = _log_line,
) -> Iterator[Child]:
    """Start `python -m tfmetal_guard ARGUMENTS`. It and its own children are killed when the block ends.

    `variables` are all that it gets; by default, `clean_environment()`. Without a `cwd` it works in a
    scratch folder, which also takes its temporary files and Keras's settings. `on_line` gets what it prints.
    """
    variables = dict(clean_environment() if variables is None else variables)
    with tempfile.TemporaryDirectory(prefix="tfmetal-") as folder:
        code = Path(folder, "code")
        code.mkdir()
        (code / PACKAGE).symlink_to(GUARD_SOURCE)
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(code), variables.get("PYTHONPATH")]))

        if cwd is None:
            cwd = Path(folder, "scratch")
            cwd.mkdir()
            variables |= {"TMPDIR": str(cwd), "KERAS_HOME": str(cwd)}

        messages_path = Path(folder, "messages")
        messages_path.touch()
        variables["TFMETAL_MESSAGES"] = str(messages_path)

        # Output goes to a file too. A pipe would fill, and stop a child that nobody is listening to yet.
        output_path = Path(folder, "output")
        command = [str(python.absolute()), "-u", "-m", PACKAGE, *arguments]
        with (
            output_path.open("ab") as output,
            output_path.open("rb") as printed,
            messages_path.open("rb") as messages,
            spawn(command, env=variables, cwd=cwd, stdin=stdin, stdout=output, stderr=output) as process,
        ):
            yield Child(process, messages, printed, on_line)
