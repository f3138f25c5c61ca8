"""The errors that end a command, each with its exit status."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

from tfmetal_setup.redaction import redact


class SetupError(Exception):
    """A failure with a stable `code`, a `message` that names the cause and a `hint` with the next step."""

    exit_status = 1

    def __init__(self, code: str, message: str, hint: str) -> None:
        message, hint = redact(message), redact(hint)
        super().__init__(message)
        self.code = code
        self.message = message
        self.hint = hint
        self.log: Path | None = None
        self.details: dict[str, object] = {}

    def __reduce__(self) -> tuple[object, ...]:
        """So that it can come back from a process pool."""
        return type(self), (self.code, self.message, self.hint), vars(self)


class CheckError(SetupError):
    """The environment failed its checks."""


class UsageError(SetupError):
    """Bad usage or input, or a target that the tool will not overwrite."""

    exit_status = 2


class NoStackError(SetupError):
    """No stack fits the machine and the request."""

    exit_status = 3


class ConflictError(NoStackError):
    """The packages do not fit one stack, and may fit another."""


class InstallError(SetupError):
    """Installing failed."""

    exit_status = 4


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Give an error of the operating system a next step."""
    try:
        yield
    except OSError as error:
        message = f"{error.strerror or error}: {error.filename}" if error.filename else str(error)
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise UsageError("permission-denied", message, "Use a folder that you can write to.") from error
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise InstallError("disk-full", message, "Free some space, then run this again.") from error
        raise UsageError("system-error", message, "Check that path, then run this again.") from error
