"""pip's requirements files."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from tfmetal_setup.planning.requirements import matchspec
from tfmetal_setup.planning.requirements.collector import Collector, Place, locate, require_printable
from tfmetal_setup.util import addresses, schema

MAX_LINES = 100_000

_LONG_NAMES = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-i": "--index-url",
    "-f": "--find-links",
}
_SOURCE_OPTIONS = ("--index-url", "--extra-index-url", "--trusted-host", "--no-binary", "--only-binary")
OPTIONS_WITH_A_VALUE = (*_LONG_NAMES, *_LONG_NAMES.values(), *_SOURCE_OPTIONS)
SOURCE_FLAGS = ("--no-index", "--pre")
_OPTIONS_WITHOUT_EFFECT = ("--prefer-binary", "--use-feature")
_OPTION = re.compile(r"(?P<name>--[\w-]+|-\w)[\s=]*(?P<value>.*)")
_HASH_OPTION = re.compile(r"\s--hash(?:=|\s+)(\S*)")
_HASH = re.compile(r"sha(256|384|512):[0-9a-f]+")
_CONDA_PIN = re.compile(r"[\w.-]+=\d[^=\s;]*(=[\w.]+)?")  # as `conda list --export` writes it


def read(collector: Collector, file: Path) -> None:
    include(collector, file, Place())


def include(collector: Collector, file: Path, parent: Place) -> None:
    """Read a file in the role of the place that names it. Files may name each other in a circle."""
    key = (os.path.realpath(file), parent.role)
    if key in collector.included:
        return
    collector.included.add(key)

    lines = schema.read_text(file).splitlines()
    if len(lines) > MAX_LINES:
        raise ValueError(f"it is over the limit of {MAX_LINES:,} lines")
    # pip takes a package's path from the working folder. People also mean the file's own.
    place = Place(os.path.relpath(file), (Path(), file.parent), parent.role)
    for number, text in _logical_lines(lines):
        read_line(collector, text, place.at_line(number))


def include_each(collector: Collector, names: Iterable[str], place: Place) -> None:
    """Read the requirements files that a project's own file names."""
    for name in names:
        with collector.checking(name.strip(), place):
            include(collector, place.folders[-1] / name.strip(), place)


def read_line(collector: Collector, text: str, place: Place) -> None:
    """One package or one option."""
    with collector.checking(text, place):
        require_printable(text)
        if text.startswith("-"):
            _read_option(collector, text, place)
        elif text == "@EXPLICIT":
            raise ValueError("this is a list of conda's own files; use `conda env export > environment.yml`")
        elif place.where and _CONDA_PIN.fullmatch(text):
            matchspec.add(collector, text, place)
        else:
            hashes = tuple(digest.lower() for digest in _HASH_OPTION.findall(text))
            if not all(_HASH.fullmatch(digest) for digest in hashes):
                raise ValueError("a hash is written as --hash=sha256:DIGEST")
            collector.add(_HASH_OPTION.sub("", text), place, hashes=hashes)


def _read_option(collector: Collector, text: str, place: Place) -> None:
    option = _OPTION.fullmatch(text)
    name = _LONG_NAMES.get(option["name"], option["name"]) if option else text
    raw_value = option["value"] if option else ""

    if name == "--editable":
        # The quotes around a path go, and those inside a marker stay.
        location, separator, marker = raw_value.partition(";")
        collector.add(_unquote(location) + f" {separator}{marker}".rstrip(), place, editable=True)
        return
    value = _unquote(raw_value)
    if name in ("--requirement", "--constraint"):
        if "://" in value:
            raise ValueError("download that file, and name the copy")
        if name == "--constraint" and place.role == "install":
            place = replace(place, role="constrain")
        include(collector, place.folders[-1] / os.path.expanduser(value.removeprefix("file:")), place)
    elif name == "--find-links":
        # Unlike a package's path, pip looks for this one beside the file first.
        address, missing_path = locate(value, replace(place, folders=place.folders[::-1]))
        if missing_path:
            raise ValueError(f"there is no file or folder {missing_path}")
        collector.add_source(name, address)
    elif name in (*_SOURCE_OPTIONS, *SOURCE_FLAGS):
        collector.add_source(name, value)
    elif name == "--require-hashes":
        collector.wanted.require_hashes = True
    elif name not in _OPTIONS_WITHOUT_EFFECT:
        raise ValueError("this is not an option of requirements files")


def _unquote(value: str) -> str:
    return " ".join(shlex.split(value))


def _logical_lines(lines: list[str]) -> Iterator[tuple[int, str]]:
    """Each line with its number: without comments, and joined to the next if it ends in a backslash."""
    first_number = 1
    parts: list[str] = []
    for number, line in enumerate([*lines, ""], start=1):
        line = line.replace("\N{NO-BREAK SPACE}", " ")
        line = re.sub(r"(^|\s)#.*", "", line).rstrip()
        parts.append(line.removesuffix("\\"))
        if line.endswith("\\"):
            continue
        if text := "".join(parts).strip():
            yield first_number, addresses.expand(text)
        first_number = number + 1
        parts = []
