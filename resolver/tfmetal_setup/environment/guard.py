"""The guard's files, and what an environment has of them. Its source is in guard/."""

import importlib.metadata
import json
import stat
import tomllib
from pathlib import Path

from packaging.version import Version

from tfmetal_setup.environment import Distribution, Environment, metadata
from tfmetal_setup.matrix import Matrix, Situation, applying, guard_faults
from tfmetal_setup.matrix.cures import is_cure, named
from tfmetal_setup.planning.requirements import GUARD
from tfmetal_setup.util import schema, wheels
from tfmetal_setup.util.files import GUARD_PROJECT, GUARD_SOURCE, read, write

NAME = GUARD
PACKAGE = "tfmetal_guard"
PTH = f"{PACKAGE}.pth"
RECORD = "tfmetal-guard.json"  # what this machine has proved or added, at the environment's root

_FROZEN_CURES = f"{PACKAGE}/manifest.json"  # releases 0.1.0 and 0.2.0 fixed their cures there

# Files outside the guard's package. Their first line tells them from a user's file of the same name.
_SIGNATURE = b"# Written by tfmetal-setup."
_IN_TENSORFLOW = "tensorflow/python/platform/self_check/__init__.py"
_AS_DISTUTILS = "distutils.py"
_SITECUSTOMIZE = "sitecustomize/__init__.py"  # only release 0.1.0 wrote this one


def is_needed(matrix: Matrix, at: Situation) -> bool:
    """Whether such an environment gets a guard: for the plugin, or to keep distutils within reach."""
    imports_distutils = at.tensorflow < Version("2.19") and at.python >= Version("3.12")
    has_setuptools = any(cap.name == "setuptools" for cap in applying(matrix.caps, at))
    return at.gpu or (at.machine.macos is not None and imports_distutils and has_setuptools)


def files(matrix: Matrix) -> dict[str, bytes]:
    """The guard for this matrix, by path under site-packages, in a safe order for writing."""
    found = {}
    for path in sorted(GUARD_SOURCE.rglob("*")):
        is_litter = "__pycache__" in path.parts or path.name.startswith(".")
        if path.is_file() and not is_litter:
            found[f"{PACKAGE}/{path.relative_to(GUARD_SOURCE)}"] = path.read_bytes()
    found[f"{PACKAGE}/faults.json"] = guard_faults.render(matrix, named())

    project = tomllib.loads((GUARD_PROJECT / "pyproject.toml").read_text(encoding="utf-8"))
    starters = project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    for source, destination in starters.items():
        found[destination] = (GUARD_PROJECT / source).read_bytes()
    return found


def tool_version() -> Version:
    return Version(importlib.metadata.version("tfmetal-setup"))


def is_installed(site_packages: Path) -> bool:
    """Whether some release of the guard is here, and Python would load it."""
    return bool(paths(site_packages)) and not skipped(site_packages)


def skipped(site_packages: Path) -> str | None:
    """Why Python would not load the guard that was installed here. None if it would, or if there is none."""
    if not paths(site_packages):
        return None
    if _is_damaged(site_packages):
        return "some of its files are missing or damaged"
    if _has_second_starter(site_packages):
        return None
    flags = getattr((site_packages / PTH).lstat(), "st_flags", 0)
    if flags & stat.UF_HIDDEN:  # the test that Python's site.py makes
        return f"macOS has marked {PTH} hidden, and the file that starts the guard without it is missing"
    return None


def outdated(site_packages: Path, matrix: Matrix) -> str:
    """Why this tool would replace the guard here. Empty if it is current, newer, absent or damaged."""
    if not paths(site_packages) or _is_damaged(site_packages):
        return ""
    installed = _distributions(site_packages)
    if not installed:
        return "it is not an installed package, so `pip freeze` leaves it out"
    # Release 0.1.0 gave its exported guards the version 1.
    if Version(installed[0].version.public) > tool_version() and not (site_packages / _FROZEN_CURES).exists():
        return ""

    for path, content in files(matrix).items():
        file = site_packages / path
        is_users = path == _AS_DISTUTILS and file.exists() and not _is_signed(file)
        if read(file) != content and not is_users:
            return f"{path} has changed since it was installed, or is missing"
    return ""


def is_current(site_packages: Path, matrix: Matrix) -> bool:
    """Whether Python would load today's guard."""
    return is_installed(site_packages) and not outdated(site_packages, matrix)


def cures(env: Environment, matrix: Matrix, at: Situation | None) -> tuple[str, ...]:
    """The cures that programs get in this environment."""
    if not is_installed(env.site_packages):
        return ()
    found = stored_cures(env)
    if at and not (env.site_packages / _FROZEN_CURES).exists():
        found |= matrix.cures(at)
    return tuple(sorted(found))


def stored_cures(env: Environment) -> set[str]:
    """The cures in this machine's record, or those that an earlier release froze into its guard."""
    groups = schema.read_record(env.site_packages / _FROZEN_CURES, dict).get("modules")
    stored = groups.values() if isinstance(groups, dict) else [read_record(env).get("cures")]
    found: set[str] = set()
    for group in stored:
        if isinstance(group, list):
            found.update(cure for cure in map(str, group) if is_cure(cure))
    return found


def why_held(env: Environment) -> str:
    """Why the guard holds this environment on the CPU. Empty if it does not."""
    record = read_record(env)
    if record.get("device") != "cpu":
        return ""
    return str(record.get("why") or "it failed its checks on the GPU")


def read_record(env: Environment) -> dict[str, object]:
    """Empty if there is none. guard/tfmetal_guard/record.py describes it."""
    return schema.read_record(env.root / RECORD, dict)


def write_record(env: Environment, record: dict[str, object]) -> None:
    if not record:
        (env.root / RECORD).unlink(missing_ok=True)
    elif record != read_record(env):
        write(env.root / RECORD, json.dumps(record, indent=2) + "\n")


def paths(site_packages: Path) -> list[Path]:
    """The files and folders that any release of the guard has put here, in a safe order for removing."""
    outside = [site_packages / name for name in (_IN_TENSORFLOW, _AS_DISTUTILS, _SITECUSTOMIZE)]
    found = [path for path in outside if _is_signed(path)]
    found += [path for path in (site_packages / PTH, site_packages / PACKAGE) if path.exists()]
    return [*found, *(guard.path for guard in _distributions(site_packages))]


def _is_damaged(site_packages: Path) -> bool:
    has_pth = read(site_packages / PTH).startswith(f"import {PACKAGE};".encode())
    if not (has_pth or _has_second_starter(site_packages)):
        return True
    for guard in _distributions(site_packages):
        for path, digest in guard.files().items():
            is_checked = path.startswith(f"{PACKAGE}/") and not path.endswith(".pyc")
            if is_checked and digest != wheels.digest(read(site_packages / path)):
                return True
    return not (site_packages / PACKAGE / "__init__.py").exists()


def _distributions(site_packages: Path) -> list[Distribution]:
    return list(metadata.distributions(site_packages, f"{PACKAGE}-"))


def _has_second_starter(site_packages: Path) -> bool:
    return _is_signed(site_packages / _IN_TENSORFLOW) or _is_signed(site_packages / _SITECUSTOMIZE)


def _is_signed(path: Path) -> bool:
    return read(path).startswith(_SIGNATURE)
