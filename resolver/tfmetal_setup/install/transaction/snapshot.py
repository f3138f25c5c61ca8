"""Save the old environment, and put it back. Files move by renaming, and any step can be run again."""

import os
from collections.abc import Collection, Container
from pathlib import Path

from tfmetal_setup.environment import Distribution, conda, ownership
from tfmetal_setup.install.transaction import project_files
from tfmetal_setup.install.transaction.journal import Journal
from tfmetal_setup.util import trees

# Where wheels put their scripts and data, over any file of the user's that has the same name.
_SHARED_FOLDERS = ("bin", "etc", "share")


def save(journal: Journal, removes: Collection[str]) -> None:
    """For an edit, hard links are enough, because installers replace files and never write into them."""
    root = journal.root
    if journal.kind == "replace":
        _move_environment(root, journal.old)
        return
    packages = _pips_packages(journal)
    # TensorFlow's C headers are half of an environment's files, and only TensorFlow brings any.
    changing = [each for each in packages if each.name in journal.installs or each.name in removes]
    has_headers = any("/tensorflow/include/" in path for path in ownership.digests(root, changing))
    skip = [] if has_headers else [f"{site}/tensorflow/include" for site in ownership.sites(root)]
    trees.link(root, journal.old, _changeable_files(root, ownership.digests(root, packages), skip))


def roll_back(journal: Journal) -> None:
    """Take the change out to `new`, and move `old` back. A committed change stays as it is."""
    if journal.step == "changing":
        project_files.restore(journal)
        if journal.kind == "replace":
            _move_environment(journal.root, journal.new)
        else:
            _take_out_edit(journal)
        journal.advance("restoring")
    if journal.step in ("saving", "restoring") and journal.old.exists():
        trees.move_missing(journal.old, journal.root)


def _move_environment(root: Path, tree: Path) -> None:
    for name in ownership.top_entries(root):
        trees.move(root / name, tree / name)


def _pips_packages(journal: Journal) -> list[Distribution]:
    packages = ownership.packages(journal.root)
    of_conda = conda.owners(journal.root)
    return [each for each in packages if each.path.name not in of_conda or journal.installed(each)]


def _changeable_files(root: Path, packaged: Collection[str], skip: Container[str] = ()) -> list[str]:
    """All that a change of pip's packages can touch: nothing of conda's, or of a project in the folder.

    That is more than the named packages' files: a new wheel may overwrite any other's, as
    opencv-python-headless does opencv-python's.
    """
    elsewhere = [*ownership.OURS, *(path for path in packaged if "/site-packages/" not in path)]
    paths = {path for path in elsewhere if (root / path).is_symlink() or (root / path).is_file()}
    shared = () if (root / "conda-meta").is_dir() else _SHARED_FOLDERS
    for folder in (*ownership.sites(root), *shared):
        paths.update(trees.walk(root, folder, skip))
    # conda goes on listing the files of a package that pip has replaced.
    paths -= conda.files(root).keys() - packaged
    return sorted(path for path in paths if not ownership.is_bytecode(path))


def _take_out_edit(journal: Journal) -> None:
    """All that is new in site-packages goes. Elsewhere the user's own files stay as they are now."""
    root, old = journal.root, journal.old
    packages = _pips_packages(journal)
    packaged = ownership.digests(root, packages)

    def is_as_saved(path: str | Path) -> bool:
        return trees.is_same(f"{old}/{path}", f"{root}/{path}")

    untouched = [each for each in packages if is_as_saved(each.path.relative_to(root) / "RECORD")]
    never_saved = {path for path in ownership.digests(root, untouched) if not os.path.lexists(old / path)}
    paths = [path for path in _changeable_files(root, packaged) if not is_as_saved(path)]
    # The records in site-packages name the files elsewhere, so they go last.
    for path in sorted(set(paths) - never_saved, key=lambda path: "/site-packages/" in path):
        if "/site-packages/" in path or path in packaged or ownership.is_ours(path):
            trees.move(root / path, journal.new / path)
    _remove_emptied_folders(journal)


def _remove_emptied_folders(journal: Journal) -> None:
    """Python would import an empty folder as a package, and could take stale bytecode for fresh."""
    root = journal.root
    sites = [root / site for site in ownership.sites(root)]
    touched = [root / Path(folder).relative_to(journal.new) for folder, _, _ in os.walk(journal.new)]
    half_made = [folder for site in sites for folder in site.iterdir()]
    for folder in (*(folder / "__pycache__" for folder in touched), *touched, *half_made):
        is_needed = any(site.is_relative_to(folder) for site in sites)
        if trees.is_folder(folder) and not is_needed:
            contents = trees.walk(folder.parent, folder.name)
            if all(map(ownership.is_bytecode, contents)):
                trees.delete(folder)
