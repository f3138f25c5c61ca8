"""Read the packages that a user asks for, from the command line and from a project's dependency files.

Each kind of file has a module with a `read(collector, file)`. All of them fill in one `Requirements`.

    pyproject.toml        [project]; uv's sources, indexes and constraints; setuptools' dynamic `file` lists;
                          Poetry's and pixi's tables
    environment.yml       conda's list and the `pip:` list; where both give a version, pip's wins
    pixi.toml             the default environment, with this platform's [target] tables
    Pipfile               [packages], [requires] and [[source]]
    setup.cfg, setup.py   install_requires and python_requires
    a notebook            its %pip install and %conda install lines
    any other name        a requirements file, or the output of `conda list --export`
"""

import importlib
import os
import shlex
from collections.abc import Iterable
from pathlib import Path

from packaging.utils import canonicalize_name

from tfmetal_setup.errors import UsageError
from tfmetal_setup.planning.requirements import locks, pip
from tfmetal_setup.planning.requirements.collector import Collector, Place
from tfmetal_setup.planning.requirements.wanted import GUARD, Line, Requirements, asks
from tfmetal_setup.redaction import brief

__all__ = ["GUARD", "Line", "Requirements", "asks", "read", "refusal"]

_MAX_PROBLEMS_SHOWN = 50


def read(packages: Iterable[str], files: Iterable[Path], extras: Iterable[str] = ()) -> Requirements:
    """`extras` names the files' optional groups to install. Raises one error that lists every bad line."""
    collector = Collector()
    for text in packages:
        pip.read_line(collector, text.strip(), Place())
    paths = [Path(os.path.abspath(file)) for file in files]
    asked: set[str] = {canonicalize_name(name) for name in extras}
    offered: set[str] = set()
    for path in paths:
        with collector.checking(os.path.relpath(path), Place()):
            offered |= _read_file(collector, path, asked)
    if collector.problems:
        raise refusal(collector.problems)
    if unknown := sorted(asked - offered):
        message = f"No file has an extra or group named {brief(unknown[0])}."
        hint = f"Choose from {', '.join(sorted(offered))}." if offered else "Name its file with -r."
        raise UsageError("bad-requirements", message, hint)

    if paths and collector.wanted == Requirements():
        listed = ", ".join(map(os.path.relpath, paths))
        collector.wanted.changes.append(f"{listed}: no package is listed there")
    if collector.conda_only:
        listed = ", ".join(dict.fromkeys(collector.conda_only))
        change = "dropped, as conda's own libraries and programs are not for pip"
        collector.wanted.changes.append(f"{listed}: {change}")
    return collector.wanted


def refusal(problems: list[str]) -> UsageError:
    shown = problems[:_MAX_PROBLEMS_SHOWN]
    if len(problems) > len(shown):
        shown.append(f"and {len(problems) - len(shown):,} more")
    message = "\n  ".join(["Cannot use these requirements:", *shown])
    return UsageError("bad-requirements", message, "Correct them and run this again.")


def _read_file(collector: Collector, file: Path, extras: set[str]) -> set[str]:
    """Returns the names of the file's extras and groups."""
    collector.chosen_groups, collector.groups = set(extras), []
    # Imported here, so that no command waits for a parser that it does not use.
    reader = importlib.import_module(f"{__name__}.{_reader_for(file)}")
    reader.read(collector, file)
    locks.read_beside(collector, file)

    offered: dict[str, str] = {canonicalize_name(name): name for name in collector.groups}
    if left_out := [name for key, name in offered.items() if key not in collector.chosen_groups]:
        change = f"optional, so not installed; to add one: --extra {shlex.quote(left_out[0])}"
        collector.note(", ".join(left_out), Place.of(file), change)
    return set(offered)


def _reader_for(file: Path) -> str:
    """The module that reads a file of this name."""
    name, suffix = file.name.lower(), file.suffix.lower()
    if os.path.isdir(file):
        raise ValueError("this is a folder; name its requirements.txt, pyproject.toml or environment.yml")
    if source := locks.made_from(file):
        raise ValueError(f"this is another tool's lock file; name the {source} that it is made from")
    if suffix in (".py", ".cfg"):
        return "setuptools"
    if suffix == ".ipynb":
        return "notebook"
    if suffix in (".yml", ".yaml"):
        return "conda"
    if "pipfile" in name and suffix != ".txt":
        return "pipfile"
    if suffix == ".toml":
        return "pyproject"
    return "pip"
