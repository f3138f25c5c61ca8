"""A stack's lock: one hashed requirements file whose markers cover all its platforms and Pythons."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.markers import Marker
from packaging.utils import canonicalize_name
from packaging.version import Version

from tfmetal_setup.errors import UsageError
from tfmetal_setup.machine import PLATFORMS, WINDOWS, Machine
from tfmetal_setup.matrix import Matrix, Stack
from tfmetal_setup.util import schema

# The name, the version, the marker if there is one, and the hashes.
_PIN = re.compile(r"([\w.-]+)==([\w.+!]+)\s*(?:;(.*?))?((?:\s+--hash=sha256:[0-9a-f]{64})+)\s*")
_CONTINUATION = re.compile(r"\\\r?\n")
_HINT = "Generate the locks for this matrix: python scripts/locks.py --matrix FILE"
_marker = functools.cache(Marker)


@dataclass(frozen=True)
class Pin:
    name: str
    version: str
    hashes: tuple[str, ...]
    marker: str = ""
    address: str = ""  # of its file, in an export, if it is not from the main index

    @property
    def requirement(self) -> str:
        return f"{self.name} @ {self.address}" if self.address else f"{self.name}=={self.version}"

    def __str__(self) -> str:
        requirement = f"{self.requirement} ; {self.marker}" if self.marker else self.requirement
        options = [f"    --hash=sha256:{digest}" for digest in self.hashes]
        return " \\\n".join([requirement, *options])


def path(matrix: Matrix, stack: Stack) -> Path:
    return matrix.locks / f"{stack.id}.txt"


def path_for_windows(matrix: Matrix, stack: Stack) -> Path:
    """Only exports and projects use this lock, and no audit covers it."""
    return matrix.locks / f"{stack.id}-windows.txt"


def text(pins: Iterable[Pin]) -> str:
    return "".join(f"{pin}\n" for pin in pins)


def read(matrix: Matrix, stack: Stack, only: Collection[str] = ()) -> list[Pin]:
    """The lock's pins with their markers: all of them, or `only` those of some packages."""
    return _read(path(matrix, stack), only)


def read_for_windows(matrix: Matrix, stack: Stack) -> list[Pin]:
    """Empty if a team's matrix has no such lock, or has one of another patch release."""
    file = path_for_windows(matrix, stack)
    pins = _read(file, ()) if file.exists() else []
    tensorflows = {Version(pin.version) for pin in pins if pin.name in matrix.distributions}
    return pins if tensorflows <= {stack.tensorflow} else []


def _read(file: Path, only: Collection[str]) -> list[Pin]:
    try:
        lines = _CONTINUATION.sub(" ", schema.read_text(file)).splitlines()
        lines = [line for line in lines if line.strip() and not line.startswith("#")]
        return [_parse(line) for line in lines if not only or line.partition("==")[0] in only]
    except (OSError, ValueError) as error:
        raise UsageError("bad-lock", f"Cannot use the lock {file}: {error}", _HINT) from None


@functools.cache  # a team's platforms share their locks
def _parse(line: str) -> Pin:
    match = _PIN.fullmatch(line)
    if not match:
        raise ValueError(f"{line[:60]!r} is not a pin with hashes")
    name, version, condition, hash_options = match.groups("")
    condition = condition.strip()
    if condition:
        _marker(condition)  # raises if it is malformed
    hashes = tuple(option.removeprefix("--hash=sha256:") for option in hash_options.split())
    return Pin(canonicalize_name(name), version, hashes, condition)


def applying(pins: Iterable[Pin], machine: Machine, python: Version) -> dict[str, Pin]:
    return where(pins, machine.markers(python))


def where(pins: Iterable[Pin], values: Mapping[str, str]) -> dict[str, Pin]:
    """The pins whose markers hold for these values, without their markers."""
    holds = functools.cache(lambda marker: not marker or _marker(marker).evaluate(dict(values)))
    return {pin.name: Pin(pin.name, pin.version, pin.hashes) for pin in pins if holds(pin.marker)}


def marker(
    pairs: Iterable[tuple[str, Version]],
    platforms: Collection[str],
    pythons: Collection[Version],
    *,
    by_system: bool = False,
) -> str:
    """A marker that holds for these pairs, and for no other pair of those platforms and Pythons."""
    pythons_of = defaultdict(list)
    for platform, python in pairs:
        pythons_of[platform].append(python)
    platforms_of = defaultdict(list)
    for platform, its_pythons in pythons_of.items():
        platforms_of[tuple(sorted(its_pythons))].append(platform)

    clauses = []
    for some_pythons, some_platforms in platforms_of.items():
        conditions = []
        if set(some_platforms) != set(platforms):
            conditions.append(platform_marker(*some_platforms, by_system=by_system))
        if set(some_pythons) != set(pythons):
            conditions.append(" or ".join(f"python_version == '{python}'" for python in some_pythons))
        if len(conditions) > 1:
            conditions = [f"({each})" if " or " in each else each for each in conditions]
        clauses.append(" and ".join(conditions))
    return " or ".join(clauses)


def platform_marker(*platforms: str, by_system: bool = True) -> str:
    """With `by_system`, a system that is there with each of its processors is named alone."""
    conditions = []
    for platform, (system, processor) in PLATFORMS.items():
        if platform in platforms:
            is_whole = all(other in platforms for other, (its, _) in PLATFORMS.items() if its == system)
            only = "" if by_system and is_whole else f" and platform_machine == '{processor}'"
            conditions.append(f"sys_platform == '{system}'{only}")
    if WINDOWS in platforms:
        conditions.append("sys_platform == 'win32'")
    return " or ".join(dict.fromkeys(conditions))


def select(matrix: Matrix, stack: Stack, machine: Machine, python: Version, *, gpu: bool) -> tuple[Pin, ...]:
    """The pins to install on one machine. On the CPU that is the same lock without the plugin."""
    build = stack.builds[machine.platform]
    pins = applying(read(matrix, stack), machine, python)

    required = {build.distribution: stack.tensorflow}
    if build.plugin and build.plugin_version:
        required[build.plugin_name] = build.plugin_version
    for name, version in required.items():
        if name not in pins or Version(pins[name].version) != version:
            message = f"{path(matrix, stack)} lacks {name} {version} for {machine.platform}, Python {python}."
            raise UsageError("bad-lock", message, _HINT)
    return tuple(pin for pin in pins.values() if gpu or pin.name != build.plugin_name)
