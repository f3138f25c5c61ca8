"""Progress and the log file. INFO records are progress for the user; DEBUG records go to the file alone."""

import contextlib
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from tfmetal_setup.errors import SetupError, reporting
from tfmetal_setup.redaction import redact

_KEEP_SECONDS = 30 * 24 * 60 * 60


def _hide_secrets(record: logging.LogRecord) -> bool:
    """Rewrite a record before any handler sees it, be that ours or a calling program's."""
    message = record.getMessage()
    if record.exc_info:
        message += "\n" + logging.Formatter().formatException(record.exc_info)
    record.msg = redact(message)
    record.args = ()
    record.exc_info = None
    return True


logger = logging.getLogger("tfmetal_setup")
logger.setLevel(logging.DEBUG)
logger.addFilter(_hide_secrets)


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk must not hide the outcome."""


@contextlib.contextmanager
def recording(command: str) -> Iterator[Path]:
    """Copy every record to a new log file, and attach that file to any error that leaves the block."""
    with reporting():
        file = new_file(command, ".log")
        handler = _LogFile(file, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    handler.addFilter(lambda record: getattr(record, "unit", "") != "bytes")  # a progress bar's many steps
    logger.addHandler(handler)
    try:
        with reporting():
            yield file
    except SetupError as error:
        if error.log is None and _has_content(file):
            error.log = file
        raise
    finally:
        logger.removeHandler(handler)
        with contextlib.suppress(OSError):
            handler.close()
            if not _has_content(file):
                file.unlink()


def new_file(name: str, suffix: str) -> Path:
    """An empty file among the logs."""
    prefix = time.strftime(f"{name}-%Y%m%d-%H%M%S-")
    try:
        folder = platformdirs.user_log_path("tfmetal-setup", ensure_exists=True)
        _delete_old_logs(folder)
        descriptor, path = tempfile.mkstemp(suffix, prefix, folder)
    except OSError:  # a read-only home folder, as in many containers
        descriptor, path = tempfile.mkstemp(suffix, f"tfmetal-setup-{prefix}")
    os.close(descriptor)
    return Path(path)


def _delete_old_logs(folder: Path) -> None:
    """Delete the old logs and the reports beside them, which are named NAME-DATE-TIME-SUFFIX."""
    oldest = time.time() - _KEEP_SECONDS
    for file in folder.glob("*-????????-??????-*"):
        with contextlib.suppress(OSError):
            if file.stat().st_mtime < oldest:
                file.unlink()


def _has_content(file: Path) -> bool:
    return file.exists() and file.stat().st_size > 0
