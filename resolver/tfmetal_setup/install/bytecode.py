"""Share compiled bytecode between environments that have the same lock.

Compiling what TensorFlow imports takes longer than importing it. Python checks each file against its
source's size and time before use, so a file that does not fit is only compiled again.
"""

import contextlib
import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import platformdirs

from tfmetal_setup.environment import Environment, guard
from tfmetal_setup.environment.metadata import Distribution
from tfmetal_setup.matrix import lock
from tfmetal_setup.util import process, trees

_LOCKS_KEPT = 8
# The import itself starts on the last of these, so the two rarely compile the same file.
_LARGEST = ("keras/src", "tensorflow/python/keras", "tensorflow/lite/python", "tensorflow/python/ops")


@contextlib.contextmanager
def sharing(env: Environment, pins: Sequence[lock.Pin], *, will_import: bool) -> Iterator[None]:
    """For an environment that was installed just now: take the shared bytecode, or share the block's."""
    if restore(env, pins) or not will_import:
        yield
        return
    with _compiling_ahead(env):
        yield
    save(env, pins)


def _shared_packages(env: Environment, pins: Sequence[lock.Pin]) -> list[Distribution]:
    installed = env.distributions()
    return [installed[name] for name in (*(pin.name for pin in pins), guard.NAME) if name in installed]


def _store(env: Environment, pins: Sequence[lock.Pin]) -> Path:
    """Files keep the time at which uv unpacked them, so a fresh download needs a fresh store."""
    times = [(package.path / "METADATA").stat().st_mtime_ns for package in _shared_packages(env, pins)]
    key = hashlib.sha256(f"{env.version}{times}{lock.text(pins)}".encode()).hexdigest()[:32]
    return platformdirs.user_cache_path("tfmetal-setup") / "bytecode" / key


def restore(env: Environment, pins: Sequence[lock.Pin]) -> bool:
    """Returns whether there was any."""
    store = _store(env, pins)
    try:
        os.utime(store)  # the stores that were used last are kept
        trees.link(store, env.site_packages, trees.walk(store))
    except OSError:
        return False
    return True


def _compiling_ahead(env: Environment) -> contextlib.AbstractContextManager[object]:
    """Use the spare cores to compile the largest folders that the first import is about to need."""
    workers = max(1, (os.cpu_count() or 1) - 1)
    command = [str(env.python), "-I", "-m", "compileall", "-qq", "-j", str(workers), *_LARGEST]
    return process.spawn(command, cwd=env.site_packages, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def save(env: Environment, pins: Sequence[lock.Pin]) -> None:
    """Keep the bytecode of the lock's packages and the guard. A cache that cannot be written is no error."""
    store, installed = _store(env, pins), env.distributions()
    if store.exists() or any(str(installed[pin.name].version) != pin.version for pin in pins):
        return
    folders: set[str] = set()
    for package in _shared_packages(env, pins):
        folders.update(os.path.dirname(file) for file in package.files() if file.endswith(".py"))
    # The top folder holds other packages' bytecode too, and `..` leads out of site-packages.
    packages = [folder for folder in folders if folder and not folder.startswith("..")]

    with contextlib.suppress(OSError):
        store.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=store.parent) as scratch:
            draft = Path(scratch, "new")
            for folder in packages:
                compiled = env.site_packages / folder / "__pycache__"
                trees.link(compiled, draft / folder / "__pycache__", trees.walk(compiled))
            draft.rename(store)
        oldest_first = sorted(store.parent.iterdir(), key=os.path.getmtime)
        for old in oldest_first[:-_LOCKS_KEPT]:
            shutil.rmtree(old)
