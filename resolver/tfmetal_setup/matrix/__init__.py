"""The compatibility matrix: stacks, and the rules that apply to them."""

import datetime
import fnmatch
import functools
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, TypeVar

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from tfmetal_setup.errors import UsageError
from tfmetal_setup.machine import PLATFORMS, Device, Kind, Machine, Platform
from tfmetal_setup.matrix.cures import is_cure
from tfmetal_setup.util import schema

BUILT_IN = Path(__file__).parent.parent / "compat_matrix.toml"

parse_requirement = functools.cache(Requirement)  # every candidate of a plan meets the same few


def minor(version: Version) -> str:
    """The minor release: "2.18" for 2.18.1."""
    return f"{version.major}.{version.minor}"


def _release_of(plugin: Requirement) -> Version:
    operators = [specifier.operator for specifier in plugin.specifier]
    if operators != ["=="]:
        raise ValueError(f"plugin must name one release, as in name==1.2.0; found {plugin}")
    (pin,) = plugin.specifier
    return Version(pin.version)


@dataclass(frozen=True)
class Bridge:
    """A plugin that TensorFlow cannot load by itself. The guard's wheel carries it, and loads it."""

    plugin: Requirement
    python: Version  # of the wheel to take it from; the library in it serves every Python
    sha256: str  # of that wheel

    def __post_init__(self) -> None:
        _release_of(self.plugin)
        if not re.fullmatch(r"[0-9a-f]{64}", self.sha256):
            raise ValueError("sha256 must be 64 hexadecimal digits")

    @property
    def plugin_version(self) -> Version:
        return _release_of(self.plugin)


@dataclass(frozen=True)
class Build:
    """How a stack is published for one platform."""

    distribution: str
    macos: Version | None = None  # the oldest that it runs on
    plugin: Requirement | None = None  # the package to install for the GPU
    bridge: Bridge | None = None  # in place of that package
    reports: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.plugin and self.bridge:
            raise ValueError("a build has a plugin or a bridge, and not both")
        if self.plugin:
            _release_of(self.plugin)

    @functools.cached_property
    def plugin_name(self) -> str:
        """Of the package to install. A bridged build has none."""
        return canonicalize_name(self.plugin.name) if self.plugin else ""

    @functools.cached_property
    def plugin_version(self) -> Version | None:
        """The release that gives it the GPU, installed or bridged. None if it runs on the CPU alone."""
        if self.bridge:
            return self.bridge.plugin_version
        return _release_of(self.plugin) if self.plugin else None


@dataclass(frozen=True)
class Stack:
    """One minor release of TensorFlow, with what goes with it."""

    tensorflow: Version
    keras: Literal[2, 3]
    pythons: tuple[Version, ...]
    builds: dict[Platform, Build]
    note: str = ""

    def __post_init__(self) -> None:
        if not self.pythons or any(len(python.release) != 2 for python in self.pythons):
            raise ValueError('pythons must list minor releases, such as "3.11"')
        for platform, build in self.builds.items():
            is_mac = PLATFORMS[platform][0] == "darwin"
            names_macos = build.macos is not None
            if names_macos != is_mac:
                raise ValueError(f"builds.{platform}.macos belongs on every Mac build, and on no other")

    @property
    def id(self) -> str:
        return minor(self.tensorflow)

    @property
    def python_span(self) -> str:
        oldest, newest = min(self.pythons), max(self.pythons)
        return str(oldest) if oldest == newest else f"{oldest} to {newest}"

    @property
    def plugin_versions(self) -> list[Version]:
        return [build.plugin_version for build in self.builds.values() if build.plugin_version]

    def plugin_on(self, platform: Platform) -> Version | None:
        return self.builds[platform].plugin_version if platform in self.builds else None

    def situation(self, machine: Machine, python: Version, device: Device) -> "Situation":
        plugin = self.plugin_on(machine.platform) if device == "gpu" else None
        return Situation(machine, self.tensorflow, python, device == "gpu", plugin)


@dataclass(frozen=True)
class Situation:
    """What a rule is tested against."""

    machine: Machine
    tensorflow: Version
    python: Version
    gpu: bool = False
    plugin: Version | None = None  # None on the CPU, and for a plugin that the matrix does not know
    packages: Collection[str] = ()


@dataclass(frozen=True)
class When:
    """A rule's conditions. All that are given must hold."""

    tensorflow: SpecifierSet | None = None
    plugin: SpecifierSet | None = None
    python: SpecifierSet | None = None
    macos: SpecifierSet | None = None
    machines: tuple[Kind, ...] = ()
    chip: str = "*"
    gpu: bool | None = None
    package: str | None = None

    def holds(self, at: Situation) -> bool:
        return (
            _is_within(at.tensorflow, self.tensorflow)
            and _is_within(at.plugin, self.plugin)
            and _is_within(at.python, self.python)
            and _is_within(at.machine.macos, self.macos)
            and (not self.machines or at.machine.kind in self.machines)
            and self.gpu in (None, at.gpu)
            and (self.package is None or self.package in at.packages)
            and fnmatch.fnmatchcase(at.machine.chip.lower(), self.chip.lower())
        )


def _is_within(version: Version | None, wanted: SpecifierSet | None) -> bool:
    """With no range anything will do. A range is not met by what is absent, such as macOS on Linux."""
    if wanted is None:
        return True
    return version is not None and wanted.contains(version.base_version)


@dataclass(frozen=True, kw_only=True)
class Rule:
    when: When = When()


@dataclass(frozen=True)
class NoGpu(Rule):
    """Where the GPU must not be used."""

    why: str


@dataclass(frozen=True)
class Cap(Rule):
    """A bound on a dependency that TensorFlow's own metadata lacks."""

    require: Requirement
    why: str
    fault: str = "dependency-conflict"
    install: bool = False  # otherwise it only binds a package that is there

    @property
    def name(self) -> str:
        return canonicalize_name(self.require.name)


@dataclass(frozen=True)
class KnownFault(Rule):
    """A fault and the guard's cures for it. `severity` is for an environment without them."""

    id: str
    note: str
    severity: Literal["error", "warning", "info"] = "warning"
    cures: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for cure in self.cures:
            if not is_cure(cure):
                raise ValueError(f"cures: the guard has no cure {cure!r}")


@dataclass(frozen=True)
class Addon(Rule):
    """The releases of a package, such as tf-keras, that work with a stack."""

    name: str
    version: str = ""
    needs: tuple[str, ...] = ()  # installed with it
    refuse: str = ""  # why no release of it works
    avoid: str = ""  # why another stack suits it better; the user may still name this one
    replaces_pin: bool = False  # a file's pin of another release gives way, where no stack works with it

    def __post_init__(self) -> None:
        self.requirements(Version("2.0"))  # so that a malformed one is reported as the matrix loads

    def requirements(self, tensorflow: Version) -> list[Requirement]:
        """The add-on itself, then what it needs."""
        texts = (self.name + self.version, *self.needs)
        return [parse_requirement(text.replace("{minor}", minor(tensorflow))) for text in texts]


@dataclass(frozen=True)
class Needs:
    """What some releases of a package require, so that `plan` knows it without the network."""

    name: str
    releases: SpecifierSet
    requires: tuple[Requirement, ...]


@dataclass(frozen=True)
class Report:
    """A public report of a stack running on a Mac."""

    url: str
    chip: str
    macos: Version | None = None
    verified: bool = False  # the report is this tool's own, from a physical Mac


@dataclass(frozen=True)
class Matrix:
    """The content of compat_matrix.toml. Its comments describe the keys."""

    format: Literal[1]
    updated: datetime.date
    python: Version
    newest_macos: int
    newest_chip: int
    held: tuple[str, ...]
    distributions: tuple[str, ...]
    stacks: tuple[Stack, ...]
    avoided: tuple[Requirement, ...] = ()
    foreign_plugins: tuple[str, ...] = ()
    reports: dict[str, Report] = field(default_factory=dict)
    no_gpu: tuple[NoGpu, ...] = ()
    caps: tuple[Cap, ...] = ()
    faults: tuple[KnownFault, ...] = ()
    addons: tuple[Addon, ...] = ()
    needs: tuple[Needs, ...] = ()
    locks: Path = Path("locks")  # relative to the matrix, until it is loaded
    source: Path | None = None  # the file, if it is a team's; `load` sets it

    def __post_init__(self) -> None:
        if not self.stacks:
            raise ValueError("stacks: there are none")
        for index, stack in enumerate(self.stacks):
            if any(stack.id == earlier.id for earlier in self.stacks[:index]):
                raise ValueError(f"stacks[{index}].tensorflow: a second stack for {stack.id}")
            for platform, build in stack.builds.items():
                self._check_build(build, key=f"stacks[{index}].builds.{platform}")

    def _check_build(self, build: Build, key: str) -> None:
        if build.distribution not in self.distributions:
            raise ValueError(f"{key}.distribution: {build.distribution} is not in distributions")
        for name in build.reports:
            if name not in self.reports:
                raise ValueError(f"{key}.reports: there is no [reports.{name}]")

    def stack(self, id: str) -> Stack | None:
        return next((stack for stack in self.stacks if stack.id == id), None)

    def bridge(self, machine: Machine, tensorflow: Version) -> Bridge | None:
        stack = self.stack(minor(tensorflow))
        build = stack.builds.get(machine.platform) if stack else None
        return build.bridge if build else None

    @functools.cached_property
    def plugins(self) -> frozenset[str]:
        """The names of the plugins that any stack has."""
        builds = [build for stack in self.stacks for build in stack.builds.values()]
        return frozenset(build.plugin_name for build in builds if build.plugin)

    @functools.cached_property
    def core(self) -> frozenset[str]:
        """Every name of TensorFlow and of its plugin."""
        return self.plugins.union(self.distributions)

    def cures(self, at: Situation) -> set[str]:
        """Those that the guard chooses there."""
        return {cure for fault in applying(self.faults, at) for cure in fault.cures}

    def newest_first(self) -> list[Stack]:
        return sorted(self.stacks, key=lambda stack: stack.tensorflow, reverse=True)

    def preferred(self, pythons: Iterable[Version]) -> list[Version]:
        """The matrix's own Python, then the newest first."""
        return sorted(pythons, key=lambda python: (python == self.python, python), reverse=True)

    def keras_of(self, tensorflow: Version) -> Literal[2, 3]:
        """The Keras generation of any release, going by the nearest stack."""
        stacks = self.newest_first()
        return next((stack for stack in stacks if Version(stack.id) <= tensorflow), stacks[-1]).keras


R = TypeVar("R", bound=Rule)


def applying(rules: Iterable[R], at: Situation) -> list[R]:
    """The rules whose conditions hold."""
    return [rule for rule in rules if rule.when.holds(at)]


def load(path: Path | None = None) -> Matrix:
    """Read the built-in matrix, or a team's. A team's faults add to the built-in ones."""
    built_in = _built_in()
    if path is None:
        return built_in
    team = _read(path)
    known = [(fault.id, fault.when, fault.cures) for fault in built_in.faults]
    added = [fault for fault in team.faults if (fault.id, fault.when, fault.cures) not in known]
    return replace(team, faults=(*built_in.faults, *added), source=path.resolve())


@functools.cache
def _built_in() -> Matrix:
    return _read(BUILT_IN)


def _read(path: Path) -> Matrix:
    try:
        data = schema.read_toml(path)
        schema.require_format(data, 1, path)
        matrix = schema.load(Matrix, data)
    except (OSError, ValueError) as error:
        hint = "Correct the file, or leave out --matrix to use the built-in one."
        raise UsageError("bad-matrix", f"Cannot use the matrix {path}: {error}", hint) from None
    return replace(matrix, locks=path.resolve().parent / matrix.locks)
