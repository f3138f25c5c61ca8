"""The distributions installed in a site-packages folder."""

import contextlib
import csv
import functools
import importlib.metadata
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.direct_url import DirectUrl, DirectUrlValidationError
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from tfmetal_setup.util import files, schema


class _Metadata(importlib.metadata.PathDistribution):
    """Old packages have metadata that is not UTF-8, and one of them must not stop a command."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.path = path

    def read_text(self, filename: str | os.PathLike[str]) -> str | None:
        try:
            return (self.path / filename).read_text(encoding="utf-8", errors="replace")
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return None


@dataclass(frozen=True)
class Distribution:
    name: str
    version: Version
    path: Path  # the .dist-info or .egg-info

    @functools.cached_property
    def _requirements(self) -> list[Requirement]:
        metadata = _Metadata(self.path)
        # Since Python 3.15, `requires` raises if the metadata is missing or empty.
        if not (metadata.read_text("METADATA") or metadata.read_text("PKG-INFO")):
            return []
        requirements = []
        for text in metadata.requires or ():
            try:
                requirements.append(Requirement(text))
            except InvalidRequirement:  # old packages wrote bounds such as `>=3.6.*`
                continue
        return requirements

    def needs(self, markers: dict[str, str], extra: str = "") -> list[Requirement]:
        """Its requirements on a machine, with those of one extra."""
        values = {**markers, "extra": extra}
        return [need for need in self._requirements if not need.marker or need.marker.evaluate(values)]

    def mentions(self) -> set[str]:
        """The names that it requires on any machine, with any extra."""
        return {canonicalize_name(need.name) for need in self._requirements}

    def files(self) -> dict[str, str]:
        """The paths that it installed, relative to its site-packages, each with its digest if it has one."""
        # importlib's own `files` looks for each one on the disk, and TensorFlow has ten thousand.
        return _parse_record(files.read(self.path / "RECORD"))

    def fingerprint(self) -> dict[str, str]:
        """The digests of its modules, if it is a wheel for any Python and platform. Otherwise empty."""
        if b"-none-any" not in files.read(self.path / "WHEEL"):
            return {}
        recorded = self.files()
        return {path: recorded[path] for path in recorded if path.endswith(".py") and path[:2] != ".."}

    def origin(self) -> str:
        """The address that it came from; empty if it came from an index."""
        return self._direct_url.url if self._direct_url else ""

    def origin_path(self) -> Path | None:
        """The file or folder that it came from, if it came from one."""
        address = urlsplit(self.origin())
        return Path(unquote(address.path)) if address.scheme == "file" else None

    def requirement_line(self) -> str:
        """The line that installs it again from where it came, as `pip freeze` writes it."""
        source = self._direct_url
        if source is None:
            return f"{self.name}=={self.version}"
        address = source.url
        if source.vcs_info:
            address = f"{source.vcs_info.vcs}+{address}@{source.vcs_info.commit_id}"
        if source.subdirectory:
            address += f"#subdirectory={source.subdirectory}"
        return f"-e {address}" if source.dir_info and source.dir_info.editable else f"{self.name} @ {address}"

    @functools.cached_property
    def _direct_url(self) -> DirectUrl | None:
        try:
            data = schema.read_json(self.path / "direct_url.json")
            return DirectUrl.from_dict(data)
        except DirectUrlValidationError:  # as Poetry once wrote it, and still not from an index
            return DirectUrl(url=str(data.get("url", "")))
        except (OSError, ValueError, AttributeError):
            return None


@functools.lru_cache(maxsize=8192)  # one change reads each RECORD several times
def _parse_record(data: bytes) -> dict[str, str]:
    digests = {}
    with contextlib.suppress(csv.Error):  # the files past a damaged line count as the user's
        for row in csv.reader(io.StringIO(data.decode(errors="surrogateescape"), newline="")):
            if row and "\0" not in row[0]:
                digests[row[0]] = row[1] if len(row) > 1 else ""
    return digests


def sites(root: Path) -> dict[Version, Path]:
    """The site-packages folders in an environment, by their Python."""
    found = {}
    for site in root.glob("lib/python*/site-packages"):
        match = re.fullmatch(r"python(\d\.\d+)t?", site.parent.name)
        if match and not site.parent.is_symlink():  # conda links python3.1 to python3.11
            found[Version(match[1])] = site
    return found


def distributions(site: Path, prefix: str = "") -> Iterator[Distribution]:
    """Names and versions come from the folders' names, because parsing every METADATA takes seconds."""
    if not site.is_dir():
        return
    for entry in sorted(entry for entry in os.listdir(site) if entry.startswith(prefix)):
        stem, suffix = os.path.splitext(entry)
        # pip renames a distribution to `~name` while it removes it.
        if suffix not in (".dist-info", ".egg-info") or not stem[0].isalnum():
            continue
        if suffix == ".egg-info":
            stem = stem.partition("-py3.")[0]  # as in six-1.16.0-py3.11
        name, _, version = stem.rpartition("-")
        try:
            yield Distribution(canonicalize_name(name), Version(version), site / entry)
        except InvalidVersion:
            continue
