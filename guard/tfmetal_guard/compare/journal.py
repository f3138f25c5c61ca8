"""Back up each path just before a script changes it, so that `undo` can put it back.

Before its first step a script may empty a folder of checkpoints, save untrained weights, or open an archive.
Each of its processes appends to the journal a line of JSON: the `path`, and its `backup` unless it is new.
Changes are seen if they are made through Python, `tf.io.gfile`, TensorFlow's checkpoints, h5py, `rm` or `mv`.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, Callable, Iterator

from .. import record
from . import hooks

FILE_NAME = "journal"
_NO_FOLDER = (None, -1)  # as an audit event's dir_fd
# What libraries download to these is worth keeping.
_CACHES = ("~/.cache", "~/Library/Caches", "~/.keras", "~/.matplotlib", "~/.config", "~/tensorflow_datasets")

# TensorFlow's own file functions, which raise no audit event, and how many of their arguments are paths.
_FILE_IO = "tensorflow.python.lib.io._pywrap_file_io"
_REMOVERS = {"DeleteFile": 1, "DeleteRecursively": 1, "RenameFile": 2}
_CHECKPOINT_SAVERS = [
    "tensorflow.python.checkpoint.functional_saver:MultiDeviceSaver",
    "tensorflow.python.training.saving.functional_saver:MultiDeviceSaver",
]


class Journal:
    def __init__(self, scratch: str) -> None:
        self._scratch = Path(scratch).resolve()
        caches = [*_CACHES, os.environ.get("KERAS_HOME"), os.environ.get("XDG_CACHE_HOME")]
        folders = [Path(os.path.expanduser(each)).resolve() for each in caches if each]
        # Nothing in these needs a backup, or another one.
        self._ignored = {each for each in folders if each not in (Path.cwd(), *Path.cwd().parents)}
        self._ignored |= {self._scratch, Path("/dev"), record.PATH.resolve()}
        self._noted: set[Path] = set()
        self._thread = threading.local()

    def start(self) -> None:
        sys.addaudithook(self._on_event)
        for name, count in _REMOVERS.items():
            hooks.replace_on_import([_FILE_IO], name, self._noting(slice(count), is_written=False))
        hooks.replace_on_import([_FILE_IO], "CopyFile", self._noting(slice(1, 2), is_written=True))
        hooks.replace_on_import([_FILE_IO], "WritableFile", self._noting(slice(1), is_written=True))
        hooks.replace_on_import(_CHECKPOINT_SAVERS, "save", self._on_checkpoint)
        hooks.replace_on_import(["h5py._hl.files"], "make_fid", self._on_hdf5)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An audit hook: https://docs.python.org/3/library/audit_events.html"""
        if event == "open":
            if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                self._note(arguments[0], is_written=True)
        elif event == "os.truncate":
            self._note(arguments[0], is_written=True)
        elif event in ("os.remove", "os.rmdir", "shutil.rmtree"):
            if event == "shutil.rmtree" or arguments[-1] in _NO_FOLDER:
                self._note(arguments[0])
        elif event == "os.rename":
            self._note(arguments[0])
            self._note(arguments[1])
        elif event in ("os.mkdir", "os.symlink", "os.link"):
            path = arguments[0] if event == "os.mkdir" else arguments[1]
            if not os.path.lexists(path):
                self._note(path)
        elif event in ("tempfile.mkstemp", "tempfile.mkdtemp"):
            self._ignored.add(Path(os.fsdecode(arguments[0])).resolve())
        elif command := command_words(event, arguments):
            folder = arguments[2] if event == "subprocess.Popen" else None
            for path in _changed_by(command, os.fsdecode(folder or ".")):
                self._note(path)

    def _noting(self, paths: slice, *, is_written: bool) -> Callable[..., Any]:
        def replacement(original: Callable[..., Any], *args: Any) -> Any:
            for path in args[paths]:
                self._note(path, is_written=is_written)
            return original(*args)

        return replacement

    def _on_checkpoint(
        self, original: Callable[..., Any], saver: Any, file_prefix: Any, *a: Any, **k: Any
    ) -> Any:
        prefix = file_prefix.numpy() if hasattr(file_prefix, "numpy") else file_prefix
        if isinstance(prefix, (str, bytes)):
            prefix = os.fsdecode(prefix)
            new_files = [f"{prefix}.index", f"{prefix}.data-00000-of-00001"]
            for path in [*new_files, *glob.glob(f"{glob.escape(prefix)}.data-*")]:
                self._note(path, is_written=True)
        return original(saver, file_prefix, *a, **k)

    def _on_hdf5(self, original: Callable[..., Any], name: Any, mode: str, *args: Any, **kwargs: Any) -> Any:
        if mode != "r":
            self._note(name, is_written=True)
        return original(name, mode, *args, **kwargs)

    def _note(self, name: Any, *, is_written: bool = False) -> None:
        """`name` is about to be written, or else made, removed or renamed."""
        if getattr(self._thread, "is_busy", False) or not isinstance(name, (str, bytes, os.PathLike)):
            return
        path = Path(os.path.abspath(os.fsdecode(name)))
        # Writing follows a link. Removing one does not.
        path = Path(os.path.realpath(path) if is_written or not path.is_symlink() else path)
        if path in self._noted or self._ignored.intersection((path, *path.parents)):
            return
        if is_written and path.exists() and not path.is_file():  # a pipe, or a folder for a temporary file
            return
        self._thread.is_busy = True
        try:
            entry = {"path": str(path), **self._back_up(path, is_written)}
            with (self._scratch / FILE_NAME).open("a", encoding="utf-8") as file:
                file.write(json.dumps(entry) + "\n")
            self._noted.add(path)
        finally:
            self._thread.is_busy = False

    def _back_up(self, path: Path, is_written: bool) -> dict[str, Any]:
        if not os.path.lexists(path):
            return {}
        backup = Path(tempfile.mkdtemp(dir=self._scratch), path.name)
        if is_written:
            shutil.copy2(path, backup)
        elif path.is_dir() and not path.is_symlink():
            shutil.copytree(path, backup, symlinks=True, copy_function=_link)
        else:
            _link(path, backup)
        return {"backup": str(backup), "written_inode": path.stat().st_ino if is_written else None}


def _link(source: Any, target: Any) -> None:
    """A second name keeps a removed file at no cost, but only on the same disk."""
    try:
        os.link(source, target, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(source, target, follow_symlinks=False)


def command_words(event: str, arguments: tuple[Any, ...]) -> list[str]:
    """The command that an audit event is about to start, if it is that kind of event."""
    if event == "os.system":
        return [os.fsdecode(arguments[0])]
    if event == "subprocess.Popen":
        return [os.fsdecode(each) for each in arguments[1]]
    return []


def _changed_by(command: list[str], folder: str) -> Iterator[str]:
    """The paths that rm and mv would change, in a command or a line for the shell that runs in `folder`."""
    commands = [command]
    if len(command) == 1 or command[1:2] == ["-c"]:
        try:
            commands = [shlex.split(each) for each in re.split(r"[;&|\n]", os.path.expandvars(command[-1]))]
        except ValueError:
            return
    for program, *words in filter(None, commands):
        paths = [os.path.join(folder, os.path.expanduser(word)) for word in words if word[:1] != "-"]
        if program == "cd" and paths:
            folder = paths[0]
        elif os.path.basename(program) == "rm":
            yield from (found for path in paths for found in glob.glob(path))
        elif os.path.basename(program) == "mv" and paths:
            target = paths.pop()
            for source in (found for path in paths for found in glob.glob(path)):
                yield source
                yield os.path.join(target, Path(source).name) if os.path.isdir(target) else target


def open_files() -> list[int]:
    """The inode of each file that this process has open."""
    inodes = []
    for descriptor in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):  # the one that listed the folder is closed by now
            inodes.append(os.fstat(int(descriptor)).st_ino)
    return inodes
