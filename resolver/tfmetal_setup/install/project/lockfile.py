"""What a project's uv.lock holds."""

import contextlib
import functools
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.markers import Marker

from tfmetal_setup.planning.requirements import GUARD
from tfmetal_setup.util import addresses

_marker = functools.cache(Marker)
_Entry = dict[str, Any]


@dataclass(frozen=True)
class Lockfile:
    by_name: dict[str, list[_Entry]]  # a package has an entry for each of its versions

    @staticmethod
    @functools.lru_cache(maxsize=2)  # most runs leave it as it is
    def parse(text: str) -> "Lockfile":
        by_name: dict[str, list[_Entry]] = {}
        with contextlib.suppress(ValueError, LookupError, TypeError):  # uv reports a damaged one
            for entry in tomllib.loads(text)["package"]:
                by_name.setdefault(entry["name"], []).append(entry)
        return Lockfile(by_name)

    @property
    def names(self) -> set[str]:
        return set(self.by_name)

    @property
    def packages(self) -> list[_Entry]:
        return [entry for entries in self.by_name.values() for entry in entries]

    @property
    def on_disk(self) -> set[str]:
        """The packages that come from a folder or a file."""
        kinds = {"directory", "editable", "path"}
        return {entry["name"] for entry in self.packages if not kinds.isdisjoint(entry.get("source", ()))}

    @property
    def from_indexes(self) -> set[str]:
        return {entry["name"] for entry in self.packages if "registry" in entry.get("source", ())}

    def addresses(self) -> set[str]:
        """Those of the indexes, repositories and archives that it names."""
        sources = [entry.get("source", {}) for entry in self.packages]
        return {str(value) for source in sources for value in source.values() if "://" in str(value)}

    def origins(self, folder: Path, settings: str) -> dict[str, str]:
        """The source of each package from a folder, or from an index that the project's `settings` name."""
        found = {}
        for entry in self.packages:
            name, place = entry["name"], entry.get("source", {}).get("registry", "")
            if place and "://" not in place:
                option = "--extra-index-url" if (folder / place / name).is_dir() else "--find-links"
                found[name] = f"{option} {(folder / place).resolve().as_uri()}"
            elif place and addresses.is_named_in(settings, place) and not addresses.is_public_index(place):
                found[name] = f"{'--find-links' if place.endswith('.html') else '--extra-index-url'} {place}"
        return found

    def versions(self, markers: Mapping[str, str], *names: str) -> dict[str, str]:
        """The versions of these packages on a machine, whether or not they are needed there."""
        found = {}
        for name in names:
            for entry in self.by_name.get(name, ()):
                is_for_machine = any(_holds(each, markers) for each in entry.get("resolution-markers", [""]))
                if is_for_machine and "version" in entry:
                    found[name] = entry["version"]
        return found

    def is_asked_for(self, name: str, markers: Mapping[str, str]) -> bool:
        """Whether any package but the guard needs this one on a machine."""
        for entry in self.packages:
            for _, edges in _lists(entry) if entry["name"] != GUARD else ():
                if any(edge["name"] == name and _holds(edge.get("marker", ""), markers) for edge in edges):
                    return True
        return False

    def installed_options(self, installed: Mapping[str, str], markers: Mapping[str, str]) -> list[str]:
        """The options of `uv sync` for the root's extras and groups that are installed in full."""
        options = []
        for entry in self.packages:
            if "." not in entry.get("source", {}).values():
                continue
            for option, edges in _lists(entry):
                needed = [edge for edge in edges if _holds(edge.get("marker", ""), markers)]
                has_all = all(
                    installed.get(edge["name"]) == edge.get("version", installed.get(edge["name"], ""))
                    for edge in needed
                )
                if option and needed and has_all:
                    options.append(option)
        return options


def _lists(entry: _Entry) -> Iterator[tuple[str, list[_Entry]]]:
    """Each of a package's lists of dependencies, with the option that selects it."""
    yield "", entry.get("dependencies", [])
    for key, option in (("optional-dependencies", "--extra"), ("dev-dependencies", "--group")):
        for name, edges in entry.get(key, {}).items():
            yield f"{option}={name}", edges


def _holds(marker: str, values: Mapping[str, str]) -> bool:
    """uv writes conflicts between extras as markers on `extra`, which say nothing of the machine."""
    return not marker or "extra" in marker or _marker(marker).evaluate(dict(values))
