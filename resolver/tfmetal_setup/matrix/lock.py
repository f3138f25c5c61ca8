"""A stack's lock: one hashed requirements file whose markers cover all its platforms and Pythons."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from packaging.markers import Marker
from packaging.utils import canonicalize_name
from packaging.version import Version

from tfmetal_setup.errors import UsageError
from tfmetal_setup.machine import PLATFORMS, Machine, Platform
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

    def __str__(self) -> str:
        requirement = f"{self.name}=={self.version}"
        if self.marker:
            requirement += f" ; {self.marker}"
        options = [f"    --hash=sha256:{digest}" for digest in self.hashes]
        return " \\\n".join([requirement, *options])


def path(matrix: Matrix, stack: Stack) -> Path:
    return matrix.locks / f"{stack.id}.txt"


def text(pins: Iterable[Pin]) -> str:
    return "".join(f"{pin}\n" for pin in pins)


def read(matrix: Matrix, stack: Stack, only: Collection[str] = ()) -> list[Pin]:
    """The lock's pins with their markers: all of them, or `only` those of some packages."""
    file = path(matrix, stack)
    try:
        lines = _CONTINUATION.sub(" ", schema.read_text(file)).splitlines()
        lines = [line for line in lines if line.strip() and not line.startswith("#")]
        return [_parse(line) for line in lines if not only or line.partition("==")[0] in only]
    except (OSError, ValueError) as error:
        raise UsageError("bad-lock", f"Cannot use the lock {file}: {error}", _HINT) from None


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
    """The pins whose markers hold, without their markers."""
    values = machine.markers(python)
    found = {}
    for pin in pins:
        if not pin.marker or _marker(pin.marker).evaluate(values):
            found[pin.name] = Pin(pin.name, pin.version, pin.hashes)
    return found


def marker(stack: Stack, targets: Collection[tuple[Platform, Version]]) -> str:
    """A marker that holds for these pairs of platform and Python, and for no other pair of the stack."""
    platforms_by_pythons = defaultdict(list)
    for platform in stack.builds:
        pythons = tuple(python for python in stack.pythons if (platform, python) in targets)
        if pythons:
            platforms_by_pythons[pythons].append(platform)

    clauses = []
    for pythons, platforms in platforms_by_pythons.items():
        conditions = []
        if len(platforms) < len(stack.builds):
            conditions.append([platform_marker(platform) for platform in platforms])
        if pythons != stack.pythons:
            conditions.append([f"python_version == '{python}'" for python in pythons])
        clauses.append(_all_of(conditions))
    return " or ".join(clauses)


def _all_of(conditions: list[list[str]]) -> str:
    """Each condition is a list of alternatives."""
    texts = []
    for alternatives in conditions:
        either = " or ".join(alternatives)
        needs_brackets = len(alternatives) > 1 and len(conditions) > 1
        texts.append(f"({either})" if needs_brackets else either)
    return " and ".join(texts)


def platform_marker(platform: Platform) -> str:
    system, processor = PLATFORMS[platform]
    return f"sys_platform == '{system}' and platform_machine == '{processor}'"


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
