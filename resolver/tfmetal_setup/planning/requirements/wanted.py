"""The one form that every kind of dependency file is read into."""

import copy
import functools
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import unquote, urlsplit

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.tags import Tag
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from tfmetal_setup.matrix import minor
from tfmetal_setup.planning import ranges
from tfmetal_setup.redaction import redact

GUARD = "tfmetal-guard"

_PLATFORM_TAGS = {
    "apple-silicon": r"macosx_.*_(arm64|universal2)",
    "intel": r"macosx_.*_(x86_64|universal2?|intel)",
    "linux": r"(many)?linux.*_x86_64",
    "linux-arm": r"(many)?linux.*_aarch64",
    "windows": "win_amd64",
}


@dataclass(frozen=True)
class Wheel:
    """What a wheel's file name says about it."""

    name: str
    version: Version
    tags: frozenset[Tag]

    @classmethod
    def at(cls, address: str) -> "Wheel | None":
        file_name = unquote(urlsplit(address).path).rpartition("/")[2]
        try:
            name, version, _, tags = parse_wheel_filename(file_name)
        except InvalidWheelFilename:
            return None
        return cls(name, version, tags)

    def is_for(self, platform: str) -> bool:
        return any(re.fullmatch(f"any|{_PLATFORM_TAGS[platform]}", tag.platform) for tag in self.tags)

    def runs_on(self, python: Version) -> bool:
        for tag in self.tags:
            built_for = re.fullmatch(r"cp3(\d+)", tag.interpreter)
            is_free_threaded = tag.abi.endswith("t")
            is_this = tag.interpreter == f"cp3{python.minor}" and not is_free_threaded
            if is_this or tag.interpreter.startswith("py"):
                return True
            if built_for and tag.abi == "abi3" and int(built_for[1]) <= python.minor:
                return True
        return False


@dataclass(frozen=True)
class Line:
    """One package that was asked for."""

    text: str
    where: str = ""  # such as requirements.txt:3; empty for the command line
    requirement: Requirement | None = None  # None for a path or an address that does not tell the name
    marker: Marker | None = None
    hashes: tuple[str, ...] = ()  # such as sha256:0123...
    missing_path: str = ""  # the path that it names, if nothing is there
    from_conda: bool = False  # so the index may not have it

    @functools.cached_property
    def name(self) -> str:
        return canonicalize_name(self.requirement.name) if self.requirement else ""

    @property
    def url(self) -> str:
        return (self.requirement.url if self.requirement else None) or ""

    @functools.cached_property
    def wheel(self) -> Wheel | None:
        return Wheel.at(self.url) if self.url else None

    @property
    def versions(self) -> SpecifierSet:
        """The releases that it admits."""
        if self.wheel:
            return SpecifierSet(f"=={self.wheel.version.public}")
        return self.requirement.specifier if self.requirement else SpecifierSet()

    @property
    def pin(self) -> Version | None:
        return ranges.pinned_version(self.versions)

    @property
    def keeps_out(self) -> bool:
        """Whether this is `name<0`, which is how this tool's own files forbid a package."""
        return str(self.versions) == "<0"

    def applies(self, markers: Mapping[str, str]) -> bool:
        if not self.marker:
            return True
        return _holds(str(self.marker), tuple(markers.items()))

    def without_marker(self) -> str:
        """The text for an installer, which would judge the marker for its own machine."""
        if not self.requirement or not self.requirement.marker:
            return self.text
        requirement = copy.copy(self.requirement)
        requirement.marker = None
        return str(requirement)

    @property
    def shown(self) -> str:
        """The text for the middle of a sentence."""
        return redact(self.without_marker())

    def from_index(self, versions: SpecifierSet) -> "Line":
        """The same package and extras, at other releases. The hashes were of the old ones."""
        assert self.requirement
        requirement = copy.copy(self.requirement)
        requirement.specifier = versions
        requirement.url = None
        return replace(self, text=str(requirement), requirement=requirement, hashes=(), missing_path="")

    def __str__(self) -> str:
        return redact(f"{self.where}: {self.text}" if self.where else self.text)


def asks(lines: list[Line]) -> str:
    """These lines as a clause of a message."""
    texts = " and ".join(dict.fromkeys(line.shown for line in lines))
    return f"{lines[0].where} asks for {texts}" if lines[0].where else f"you asked for {texts}"


@functools.lru_cache(maxsize=1024)
def _holds(marker: str, markers: tuple[tuple[str, str], ...]) -> bool:
    """A stack is chosen before its interpreter, so a marker is judged for a whole minor release of Python."""
    values = dict(markers)
    values["python_full_version"] = f"{values['python_version']}.99"
    by_minor = re.sub(r'python_full_version == "(\d+\.\d+)\.\d+"', r'python_version == "\1"', marker)
    return Marker(by_minor).evaluate(values)


@dataclass(frozen=True)
class PythonBound:
    """The Pythons that a file asks for."""

    text: str
    where: str
    alternatives: tuple[SpecifierSet, ...]

    def admits(self, python: Version) -> bool:
        """Whether any patch release of this Python would do."""
        series = SpecifierSet(f"=={minor(python)}.*")
        return any(ranges.overlap(allowed, series) for allowed in self.alternatives)

    def __str__(self) -> str:
        return f"{self.where} asks for Python {self.text}"


@dataclass
class Requirements:
    """Packages to add to a stack, and where they may come from."""

    lines: list[Line] = field(default_factory=list)
    constraints: list[Line] = field(default_factory=list)  # they bind a package without asking for it
    sources: list[str] = field(default_factory=list)  # option lines, such as --extra-index-url URL
    changes: list[str] = field(default_factory=list)  # each line that was replaced or dropped, and why
    pythons: list[PythonBound] = field(default_factory=list)
    optional: list[Line] = field(default_factory=list)  # of extras and groups: they may name a TensorFlow
    last_locked: list[Line] = field(default_factory=list)  # by another tool: the nearest stack wins
    require_hashes: bool = False

    @property
    def binding(self) -> list[Line]:
        return [*self.lines, *self.constraints]

    def __add__(self, other: "Requirements") -> "Requirements":
        """What both say about the choice of a stack."""
        keys = ("lines", "constraints", "pythons", "optional", "last_locked")
        return Requirements(**{key: getattr(self, key) + getattr(other, key) for key in keys})

    def digest(self) -> str:
        """Identifies the request in a receipt, which must not hold the passwords in its addresses."""
        if not self.lines:
            return ""
        texts = [" ".join([line.text, *line.hashes]) for line in self.binding]
        return hashlib.sha256("\n".join([*texts, *self.sources]).encode()).hexdigest()
