"""Clear up after a change. A file is deleted only if a record gives its content, or it is still in place."""

import os
import time
from pathlib import Path

from tfmetal_setup.environment import guard, ownership
from tfmetal_setup.install.transaction.journal import Journal
from tfmetal_setup.util import files, trees
from tfmetal_setup.util.logs import logger

_TRASH = f"{ownership.UNDO}.trash"  # the undo folder, once it holds nothing of the user's
_LISTED = 5


def clear_up(journal: Journal) -> Path | None:
    """End a change that is undone or committed. Returns the folder of any files that were set aside."""
    root = journal.root
    aside = trees.unused(root / ownership.KEPT / time.strftime("%Y%m%d-%H%M%S"))
    try:
        if trees.is_folder(journal.folder):
            _rescue_users_files(journal, aside)
            trees.move(journal.folder, root / _TRASH)
    except OSError as error:
        logger.warning("Could not clear %s (%s). Look through it, then delete it.", journal.folder, error)
    for trash in root.glob(f"{_TRASH}*"):
        trees.delete(trash)

    paths = sorted(trees.walk(aside), key=lambda path: (path.count("/"), path))
    if not paths:
        return None
    lines = paths[:_LISTED] + [f"and {len(paths) - _LISTED} more"] * (len(paths) > _LISTED)
    message = "Set aside files that may hold your work. Take what you need from %s, then delete it:\n  %s"
    logger.warning(message, aside, "\n  ".join(lines))
    return aside


def _rescue_users_files(journal: Journal, aside: Path) -> None:
    """Move them out of the undo folder: into a rebuilt environment where they fit, and otherwise aside."""
    root = journal.root
    is_rebuilt = journal.kind == "replace" and journal.step == "committed"
    for tree in (journal.new, journal.old):
        changed = [path for path in trees.walk(tree) if not trees.is_same(f"{tree}/{path}", f"{root}/{path}")]
        recorded = ownership.written(tree)
        if not all(map(ownership.is_ours, changed)):  # reading every RECORD takes a while
            # A package that was installed by hand during the change is set aside whole.
            known = [
                each for each in ownership.packages(tree) if tree == journal.old or journal.installed(each)
            ]
            recorded |= ownership.digests(tree, known)
        of_guard = [path for site in ownership.sites(tree) for path in guard.paths(tree / site)]
        for path in changed:
            if ownership.is_replaceable(tree, path, recorded):
                continue
            if ownership.is_activation_script(path) and _is_spare_script(journal, tree, path):
                continue
            is_loose = path not in recorded and not any(map((tree / path).is_relative_to, of_guard))
            place = _free_place(root, path) if is_rebuilt and is_loose else None
            trees.move(tree / path, place or aside / path)

    expected = (journal.old, journal.new, journal.project_copies, journal.file(journal.step))
    for stray in set(journal.folder.iterdir()).difference(expected):
        if not stray.name.endswith((".DS_Store", files.DRAFT_SUFFIX)):
            trees.move(stray, aside / stray.name)


def _is_spare_script(journal: Journal, tree: Path, path: str) -> bool:
    """Whether an activation script that is on no record holds nothing of the user's all the same."""
    if tree == journal.new and journal.kind == "replace" and not journal.was_interrupted:
        return path not in ownership.written(tree)  # `uv venv` failed halfway, as on a full disk
    script = files.read(tree / path)
    return bool(script) and files.read(journal.root / path).startswith(script)  # we only added lines


def _free_place(root: Path, path: str) -> Path | None:
    """Where a file of the old environment goes in the new one. None if it does not belong there."""
    _, in_site, inside = path.partition("/site-packages/")
    if ownership.is_activation_script(path):
        return None
    if in_site and (sites := ownership.sites(root)):  # the environment may have another Python now
        path = f"{sites[0]}/{inside}"
    place = root / path
    if path == ".gitignore" and ownership.is_replaceable(root, path, {}):
        place.unlink(missing_ok=True)  # uv's own would hide the project that shares this folder
    is_blocked = any(os.path.lexists(folder) and not folder.is_dir() for folder in place.parents)
    return None if is_blocked or os.path.lexists(place) else place
