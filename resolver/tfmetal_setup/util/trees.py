"""Walk, mirror, move and delete trees of files. Paths within a tree are text, for speed."""

import contextlib
import errno
import filecmp
import itertools
import os
import shutil
import stat
from collections.abc import Container, Iterable, Iterator
from pathlib import Path


def is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def walk(root: Path, folder: str = "", skip: Container[str] = ()) -> Iterator[str]:
    """Every file and link under `root / folder`, relative to `root`. An unreadable folder is one entry."""
    try:
        entries = list(os.scandir(f"{root}/{folder}"))
    except (FileNotFoundError, NotADirectoryError):
        return
    except PermissionError:
        yield folder
        return
    prefix = f"{folder}/" if folder else ""
    for entry in entries:
        path = prefix + entry.name
        if path in skip:
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from walk(root, path, skip)
        else:
            yield path


def is_same(first: str, second: str) -> bool:
    """Whether `link` made one file from the other, and neither was replaced since."""
    try:
        one, other = os.lstat(first), os.lstat(second)
        if os.path.samestat(one, other):
            return True
        if (one.st_mode, one.st_size, one.st_mtime_ns) != (other.st_mode, other.st_size, other.st_mtime_ns):
            return False
        if stat.S_ISLNK(one.st_mode):
            return os.readlink(first) == os.readlink(second)
        filecmp.clear_cache()  # it would trust the times
        return filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False


def link(source: Path, target: Path, paths: Iterable[str]) -> None:
    """Mirror these files with hard links, or with copies on a disk that has none. Overwrites nothing."""
    made = set()
    for path in paths:
        folder = path.rpartition("/")[0]
        if folder not in made:
            os.makedirs(f"{target}/{folder}", exist_ok=True)
            made.add(folder)
        _link_file(f"{source}/{path}", f"{target}/{path}")


def _link_file(source: str, target: str) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except FileExistsError:
        pass
    except (OSError, NotImplementedError):
        can_copy = os.path.islink(source) or (os.path.isfile(source) and os.access(source, os.R_OK))
        if can_copy and not os.path.lexists(target):
            shutil.copy2(source, target, follow_symlinks=False)


def unused(path: Path) -> Path:
    """This path or, if it is taken, the same with a number."""
    numbered = (path.with_name(f"{path.name}.{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))


def move_missing(source: Path, target: Path) -> None:
    """Move into `target` whatever has no file in its place there."""
    for entry in list(os.scandir(source)):
        place = f"{target}/{entry.name}"
        if not os.path.lexists(place):
            move(Path(entry), Path(place))
        elif entry.is_dir(follow_symlinks=False) and os.path.isdir(place):
            move_missing(Path(entry), Path(place))


def move(source: Path, target: Path) -> None:
    """Rename a file or a folder, even a read-only one. If `target` is taken, its name gains a number."""
    target = unused(target)
    try:
        _rename(source, target)
    except PermissionError:
        nearest = next(folder for folder in target.parents if os.path.exists(folder))
        # Renaming a folder rewrites its `..` entry, so the folder itself must be writable too.
        with _writable(source.parent), _writable(nearest), _writable(source):
            _rename(source, target)


def _rename(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        shutil.move(source, target)  # part of the tree is a link to another disk


@contextlib.contextmanager
def _writable(folder: Path) -> Iterator[None]:
    """Lend the owner the right to write to a folder, which may move meanwhile."""
    if not is_folder(folder) or os.access(folder, os.W_OK):
        yield
        return
    mode = folder.stat().st_mode
    folder.chmod(mode | stat.S_IRWXU)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield
    finally:
        os.fchmod(descriptor, mode)
        os.close(descriptor)


def delete(folder: Path) -> None:
    """Delete as much of a tree as its owner may, read-only folders included."""
    shutil.rmtree(folder, ignore_errors=True)
    if not is_folder(folder):
        return
    for parent, _, _ in os.walk(folder):
        with contextlib.suppress(OSError):
            os.chmod(parent, stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)
