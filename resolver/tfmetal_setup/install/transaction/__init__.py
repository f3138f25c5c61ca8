"""Change an environment and its project so that any failure, SIGKILL included, loses nothing.

An environment holds its own path, so it is changed in place while the old one waits in `ENV/tfmetal-undo`.

    lock.py           one change at a time
    journal.py        how far a change has come
    snapshot.py       save the old environment, and put it back
    project_files.py  the same for the project's files
    cleanup.py        the only code that deletes: what no record vouches for is kept, or set aside
"""

import contextlib
import os
import shlex
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from tfmetal_setup import environment
from tfmetal_setup.environment import Environment
from tfmetal_setup.errors import CheckError, InstallError, SetupError
from tfmetal_setup.install.transaction import cleanup, journal, lock, project_files, snapshot
from tfmetal_setup.install.transaction.journal import Journal
from tfmetal_setup.install.transaction.project_files import ProjectEdit
from tfmetal_setup.util import files
from tfmetal_setup.util.logs import logger


@contextlib.contextmanager
def claim(root: Path) -> Iterator[None]:
    """Make the folder if need be, wait until it is ours alone, and undo any interrupted change."""
    with lock.exclusive(root):
        found = journal.find(root)
        if found:
            found.load()
            verb = "Finishing" if found.step == "committed" else "Undoing"
            logger.warning("%s an interrupted change to %s", verb, root)
        _conclude(found or Journal(root, "edit"))  # a kill may also come before a journal, or after it
        yield


@contextlib.contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[Environment]:
    """An existing environment, for a command that only reads. It never recovers and never writes."""
    root = root_of(path)
    with lock.shared(root):
        if journal.find(root):
            message = f"A change to {root} was interrupted, so the environment may be incomplete."
            hint = f"Run that command again, or undo it: tfmetal-setup doctor {shlex.quote(str(root))} --fix"
            raise CheckError("interrupted", message, hint)
        yield environment.find(path)


@contextlib.contextmanager
def begin(
    root: Path,
    kind: journal.Kind,
    installs: Mapping[str, str],
    removes: Collection[str] = (),
    edit: ProjectEdit | None = None,
) -> Iterator[None]:
    """Save the environment and edit its project. Both changes stand if the block ends well, or neither.

    "replace" clears the folder for a new environment. "edit" leaves it, for these packages to change.
    """
    change = Journal(root, kind, dict(installs), edit.folder if edit else None)
    try:
        change.begin()
        if edit:
            project_files.save(change, edit)
        snapshot.save(change, removes)
        change.advance("changing")
        if edit:
            edit.write()
        yield
        change.advance("committed")
    except BaseException as error:
        kept = _conclude(change)
        if kept and isinstance(error, SetupError):
            error.hint = f"{error.hint}\nFiles that could not stay in place are in {kept}".strip()
        raise
    _conclude(change)


def _conclude(change: Journal) -> Path | None:
    """Undo a change unless it is committed, and clear up. Returns the folder of any files set aside."""
    try:
        snapshot.roll_back(change)
    except OSError as error:
        message = f"Could not undo the change to {change.root}: {error}\nThe old files are in {change.old}."
        hint = "Put that right, then run the command again. It will finish undoing the change first."
        raise InstallError("undo-failed", message, hint) from error
    return cleanup.clear_up(change)


def root_of(path: str | os.PathLike[str]) -> Path:
    """The folder that a path means, even while a change has left no environment in it."""
    given = files.absolute(path)
    folder = given.parent.parent if given.parent.name == "bin" and not given.is_dir() else given
    if journal.find(folder):
        return folder.resolve()
    return environment.find(path).root
