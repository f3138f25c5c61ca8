"""Take turns on an environment. The lock is on its folder, so it needs no file and dies with its holder."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from tfmetal_setup.errors import UsageError
from tfmetal_setup.util.logs import logger


@contextlib.contextmanager
def exclusive(root: Path) -> Iterator[None]:
    """Lock a folder for a change, making it if need be. Folders made here go again if they stay empty."""
    made: list[Path] = []
    with contextlib.ExitStack() as held:
        try:
            while True:
                made += itertools.takewhile(lambda folder: not folder.exists(), (root, *root.parents))
                _make(root)
                with contextlib.suppress(FileNotFoundError):  # the run that we waited for removed it
                    if os.path.samestat(_acquire(root, held, exclusive=True), root.stat()):
                        break
            yield
        finally:
            for folder in made:
                with contextlib.suppress(OSError):  # it is not empty, so it holds a result
                    folder.rmdir()


@contextlib.contextmanager
def shared(root: Path) -> Iterator[None]:
    """Wait for a change under way, and hold off the next. A disk without locks can still be read."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            _acquire(root, held, exclusive=False)
        yield


def _make(root: Path) -> None:
    try:
        root.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        message = f"Cannot use {root}: a file or a broken link is in the way."
        raise UsageError("bad-target", message, "Choose another folder.") from None


def _acquire(root: Path, held: contextlib.ExitStack, *, exclusive: bool) -> os.stat_result:
    """Lock the folder until `held` closes, and tell which folder that was."""
    import fcntl  # Windows lacks it, and must get as far as its refusal

    mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
    descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    held.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        logger.info("Waiting for another tfmetal-setup to finish with %s", root)
        fcntl.flock(descriptor, mode)
    return os.fstat(descriptor)
