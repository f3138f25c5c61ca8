"""Users' paths, and writing a file safely."""

import contextlib
import errno
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from tfmetal_setup.errors import UsageError
from tfmetal_setup.redaction import brief

DATA = Path(__file__).parent.parent / "data"
GUARD_PROJECT = Path(__file__).parent.parent / "guard_project"  # the repository's guard/ folder
GUARD_SOURCE = GUARD_PROJECT / "tfmetal_guard"
DRAFT_SUFFIX = ".tfmetal-draft"

# Control characters, and the halves of surrogate pairs that stand for no byte.
_UNUSABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udc7f\udd00-\udfff]")


def absolute(path: object) -> Path:
    """A user's path in full, or a UsageError if nothing could ever be there.

    Links stay, because a venv's python is a link that leads out of it. `~` is expanded as by a shell,
    which leaves `~word` alone when there is no such user.
    """
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text.strip() or _UNUSABLE.search(text):
        message = f"{brief(text)} is not a usable path."
        raise UsageError("bad-path", message, "Give the name of a file or a folder, such as myenv.")
    expanded = Path(os.path.expanduser(text))
    full = expanded if expanded.is_absolute() else current_folder() / expanded
    try:
        full.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            message = f"{full} is a loop of symbolic links."
            raise UsageError("bad-path", message, "Remove the link, or give another path.") from None
        if error.errno == errno.ENAMETOOLONG:
            message = f"The path {brief(text)} is too long."
            raise UsageError("bad-path", message, "Give a shorter one.") from None
    return full


def current_folder() -> Path:
    try:
        return Path.cwd()
    except OSError:
        message = "The current folder has been deleted, or cannot be read."
        raise UsageError("bad-path", message, "Change to another folder, then run this again.") from None


def read(file: Path) -> bytes:
    """Empty if there is no plain file to read."""
    try:
        return file.read_bytes() if file.is_file() else b""
    except OSError:
        return b""


def write_lines(path: Path, lines: Iterable[str]) -> Path:
    """A scratch file for another program to read."""
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def write(path: Path, content: str | bytes) -> None:
    """Replace a file whole. It may be a hard link into a cache or a snapshot, so it is never edited."""
    draft = path.with_name(f"{path.name}.{os.getpid()}{DRAFT_SUFFIX}")
    data = content.encode(errors="surrogateescape") if isinstance(content, str) else content
    try:
        draft.write_bytes(data)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # name the file, not its draft
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
