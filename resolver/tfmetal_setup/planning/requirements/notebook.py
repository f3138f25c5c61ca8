"""The `%pip install` and `%conda install` lines of a Jupyter notebook."""

import json
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from tfmetal_setup.planning.requirements import matchspec, pip, tables
from tfmetal_setup.planning.requirements.collector import Collector, Place, require_short
from tfmetal_setup.util import schema

MAX_BYTES = 64 << 20  # most of a notebook is its images

# How a cell starts an installer: as `pip`, `uv pip` or `{sys.executable} -m pip`.
_INSTALL = re.compile(
    r"(?:uv |\S+ -m )?(?P<installer>pip3?|conda|mamba|micromamba)(?: -q+)? install (?P<arguments>.*)"
)
_SHELL_CELLS = ("%%bash", "%%sh", "%%script bash")
_END_OF_COMMAND = re.compile(r"&&|\|\||; | \| ")
_REDIRECTION = re.compile(r"[12&]?>(?![=\d])")
# Options that take a value, and say nothing of what is installed.
_IGNORED_PIP_OPTIONS = (
    *("-t", "--target", "--prefix", "--root", "--python", "--cache-dir", "--proxy", "--log", "--timeout"),
    *("--default-timeout", "--retries", "--progress-bar", "--upgrade-strategy", "--root-user-action"),
    *("--use-feature", "--use-deprecated", "-C", "--config-settings"),
)
_IGNORED_CONDA_OPTIONS = ("-c", "--channel", "-n", "--name", "-p", "--prefix", "--solver")


def read(collector: Collector, file: Path) -> None:
    is_any = False
    for number, command in _shell_commands(file):
        place = Place(f"{os.path.relpath(file)}, cell {number}", (file.parent,))
        if install := _INSTALL.fullmatch(command):
            is_any = True
            with collector.checking(command, place):
                require_short(command)
                words = _words(install["arguments"])
                add = _add_from_pip if install["installer"].startswith("pip") else _add_from_conda
                add(collector, iter(words), place)
    if not is_any:
        raise ValueError("no cell has a `%pip install` line; give its packages with --with")


def _shell_commands(file: Path) -> Iterator[tuple[int, str]]:
    """Each command that a cell gives to the shell, with the cell's number."""
    for number, source in _code_cells(file):
        is_shell = source.lstrip().startswith(_SHELL_CELLS)
        for line in re.sub(r"\\\r?\n", " ", source).splitlines():
            line = " ".join(line.split())
            # IPython also takes a bare `pip install`.
            if is_shell or line.startswith(("%", "!", "pip ", "conda ")):
                for command in _END_OF_COMMAND.split(_with_markers_kept(line.lstrip("%! "))):
                    yield number, command.strip()


def _with_markers_kept(line: str) -> str:
    """Close up the semicolons in quotes, which start a marker and do not end the command."""
    return re.sub(r""""[^"]*"|'[^']*'""", lambda quoted: quoted[0].replace("; ", ";"), line)


def _code_cells(file: Path) -> Iterator[tuple[int, str]]:
    with file.open("rb") as stream:
        data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MB; clear its outputs")
    try:
        document = schema.load(dict, json.loads(data))
    except ValueError as error:
        raise ValueError(f"it is not a whole notebook ({error}); save it again from Jupyter") from None
    for number, cell in enumerate(tables.tables(document, "cells"), start=1):
        if cell.get("cell_type") == "code":
            source = cell.get("source")
            yield number, source if isinstance(source, str) else "".join(tables.texts(cell, "source"))


def _words(arguments: str) -> list[str]:
    """The words before any comment or redirection. An unquoted `numpy>=2` is taken as it was meant."""
    words = []
    for word in shlex.split(arguments.partition(" #")[0]):
        if _REDIRECTION.match(word):
            break
        words.append(word)
    return words


def _add_from_pip(collector: Collector, words: Iterator[str], place: Place) -> None:
    for word in words:
        option, _, value = word.partition("=")
        if option in pip.OPTIONS_WITH_A_VALUE:
            pip.read_line(collector, f"{option} {shlex.quote(value or next(words, ''))}", place)
        elif re.fullmatch(r"-[qU]+r", word):
            pip.read_line(collector, f"-r {shlex.quote(next(words, ''))}", place)
        elif word in _IGNORED_PIP_OPTIONS:
            next(words, None)
        elif word in pip.SOURCE_FLAGS:
            collector.add_source(word)
        elif re.search(r"[${]", word):
            raise ValueError(f"only running the notebook would fill in {word}; write it out")
        elif not word.startswith("-"):
            collector.add(word, place)


def _add_from_conda(collector: Collector, words: Iterator[str], place: Place) -> None:
    for word in words:
        if word == "--file":
            pip.read_line(collector, f"-r {shlex.quote(next(words, ''))}", place)
        elif word in _IGNORED_CONDA_OPTIONS:
            next(words, None)
        elif not word.startswith("-"):
            matchspec.add(collector, word, place)
