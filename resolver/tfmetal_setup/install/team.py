"""One stack on every platform and Python, so that a mixed team can share one file."""

import functools
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tfmetal_setup.environment import guard, receipt
from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.errors import UsageError
from tfmetal_setup.install import guard as guard_installer
from tfmetal_setup.machine import PLATFORMS, WINDOWS, Device, Kind, Machine, Platform
from tfmetal_setup.matrix import Bridge, Matrix, Situation, Stack, applying, lock, minor
from tfmetal_setup.matrix.lock import Pin
from tfmetal_setup.matrix.support import obstacle
from tfmetal_setup.planning.choice import exactly
from tfmetal_setup.planning.plan import Plan
from tfmetal_setup.planning.request import Request
from tfmetal_setup.util import files, schema

# Which Macs get the plugin. Markers cannot tell one Intel Mac from another, so those get it only on request.
Gpus = Literal["none", "apple-silicon", "all"]

_WINDOWS_MARKERS = {
    "os_name": "nt",
    "sys_platform": "win32",
    "platform_system": "Windows",
    "platform_machine": "AMD64",
}


@dataclass(frozen=True)
class Target:
    """One platform with one Python, and what it gets."""

    platform: str  # one of PLATFORMS, or Windows
    at: Situation  # on Windows, that of Linux, whose rules it follows
    pins: tuple[Pin, ...]

    @property
    def python(self) -> Version:
        return self.at.python

    @functools.cached_property
    def packages(self) -> dict[str, str]:
        return {pin.name: pin.version for pin in self.pins}

    @functools.cached_property
    def markers(self) -> dict[str, str]:
        values = self.at.machine.markers(self.python)
        return values | _WINDOWS_MARKERS if self.platform == WINDOWS else values

    @property
    def has_hashes(self) -> bool:
        return all(pin.hashes for pin in self.pins)


@dataclass(frozen=True)
class Team:
    matrix: Matrix
    stack: Stack
    gpus: Gpus
    targets: tuple[Target, ...]

    @classmethod
    def of(cls, matrix: Matrix, stack: Stack, gpus: Gpus, python: Version | None = None) -> "Team":
        """On all of the stack's Pythons, or on one. The same on whichever machine it is asked."""
        pythons = [python] if python else stack.pythons
        targets = [
            each for platform in PLATFORMS for each in _targets(matrix, stack, platform, gpus, pythons)
        ]
        on_windows = lock.read_for_windows(matrix, stack)
        for linux in [target for target in targets if target.platform == "linux"]:
            windows = like_linux(matrix, linux)
            if on_windows:
                windows = replace(windows, pins=tuple(lock.where(on_windows, windows.markers).values()))
            if windows.pins:
                targets.append(windows)
        return cls(matrix, stack, gpus, tuple(targets))

    @classmethod
    def for_plan(cls, plan: Plan, python: Version | None = None) -> "Team":
        return cls.of(plan.matrix, plan.stack, gpus_for(plan), python)

    def only(self, keep: Callable[[Target], object]) -> "Team":
        return replace(self, targets=tuple(filter(keep, self.targets)))

    def is_older(self, target: Target) -> bool:
        """Whether its platform lacks the team's TensorFlow, as Intel Macs do after 2.16."""
        return target.at.tensorflow != self.stack.tensorflow

    @property
    def devices(self) -> dict[str, Device]:
        return {target.platform: "gpu" if target.at.gpu else "cpu" for target in self.targets}

    @property
    def pythons(self) -> tuple[Version, ...]:
        return tuple(sorted({target.python for target in self.targets}))

    @property
    def other_platforms(self) -> list[str]:
        """Those that get nothing from it."""
        return [platform for platform in (*PLATFORMS, WINDOWS) if platform not in self.devices]

    @property
    def bridge(self) -> Bridge | None:
        on_gpu = [build for name, build in self.stack.builds.items() if self.devices.get(name) == "gpu"]
        return next((build.bridge for build in on_gpu if build.bridge), None)

    @functools.cached_property
    def guard_wheel(self) -> guard_installer.Wheel | None:
        """None if no target needs the guard."""
        is_needed = any(guard.is_needed(self.matrix, target.at) for target in self.targets)
        return guard_installer.build(self.matrix, self.bridge) if is_needed else None

    @property
    def guard_marker(self) -> str:
        markers = self.markers(lambda target: [guard.NAME] if guard.is_needed(self.matrix, target.at) else [])
        return markers[guard.NAME]

    def markers(
        self, lines_of: Callable[[Target], Iterable[str]], *, among_all: bool = False
    ) -> dict[str, str]:
        """Each line, with a marker that tells its targets from the others or, `among_all`, any machine."""
        having = defaultdict(list)
        for number, target in enumerate(self.targets):
            for line in set(lines_of(target)):
                having[line].append(number)

        @functools.cache  # thousands of lines share a few markers
        def marker(*numbers: int) -> str:
            pairs = [(self.targets[number].platform, self.targets[number].python) for number in numbers]
            platforms, pythons = ((), ()) if among_all else (self.devices, self.pythons)
            return lock.marker(pairs, platforms, pythons, by_system=True)

        return {line: marker(*having[line]) for line in sorted(having)}

    def pins(self) -> list[Pin]:
        """One for each release, with its marker and the hashes of every platform."""
        merged: dict[str, Pin] = {}
        for target in self.targets:
            for pin in target.pins:
                known = merged.setdefault(pin.requirement, pin)
                if known.hashes != pin.hashes:
                    merged[pin.requirement] = replace(pin, hashes=tuple(sorted({*known.hashes, *pin.hashes})))
        markers = self.markers(lambda target: (pin.requirement for pin in target.pins))
        return [replace(merged[line], marker=marker) for line, marker in markers.items()]

    def core_and_caps(self, target: Target) -> list[str]:
        """The least that a project must ask for: TensorFlow, the plugin, and the bounds that they lack."""
        exact = {*self.matrix.core, *_windows_needs(target.at.tensorflow)}
        lines = [f"{name}=={version}" for name, version in target.packages.items() if name in exact]
        caps = applying(self.matrix.caps, target.at)
        return lines + [str(cap.require) for cap in caps if cap.name in target.packages]


def stack_on(platform: Platform, matrix: Matrix, stack: Stack) -> Stack | None:
    """The stack itself or, where it is not published, the newest older one with its Keras generation."""
    for other in matrix.newest_first():
        if other.tensorflow <= stack.tensorflow and other.keras == stack.keras and platform in other.builds:
            return other
    return None


def gpus_for(plan: Plan) -> Gpus:
    if plan.request.device == "cpu":
        return "none"
    return "all" if plan.machine.platform == "intel" and plan.device == "gpu" else "apple-silicon"


def installed_stack(inventory: Inventory) -> Plan:
    """The environment's stack, at the lock's versions. Raises if it has no sound one."""
    env, machine, matrix = inventory.env, inventory.machine, inventory.matrix
    at = inventory.require_one_tensorflow()
    name = shlex.quote(str(env.root))
    repair = f"Repair it first: tfmetal-setup doctor {name} --fix"
    stack = matrix.stack(minor(at.tensorflow))
    if stack is None or env.version not in stack.pythons or machine.platform not in stack.builds:
        message = f"The matrix has no stack with TensorFlow {at.tensorflow} on Python {env.version}."
        raise UsageError("bad-target", message, f"Move it to one: tfmetal-setup upgrade {name}")
    why_no_gpu = obstacle(machine, matrix, stack, env.version)
    if at.gpu and why_no_gpu:
        raise UsageError("bad-target", f"{env.root} has a GPU plugin, but {why_no_gpu}.", repair)

    # An environment that could use the GPU and does not was meant for the CPU, on other machines too.
    made = receipt.read(env.root)
    is_for_cpu = not at.gpu and (not why_no_gpu or (made is not None and made.request.device == "cpu"))
    request = Request(device="cpu" if is_for_cpu else "auto")
    return exactly(machine, request, matrix, stack.id, "gpu" if at.gpu else "cpu", env.version)


def _targets(
    matrix: Matrix, teams_stack: Stack, platform: Platform, gpus: Gpus, pythons: Iterable[Version]
) -> Iterator[Target]:
    stack = stack_on(platform, matrix, teams_stack)
    if stack is None:
        return
    build, locked = stack.builds[platform], lock.read(matrix, stack)
    kind: Kind = "intel-amd" if platform == "intel" and gpus == "all" else platform
    machine = Machine(kind, Version(str(matrix.newest_macos)) if build.macos else None, described=True)
    for python in pythons:
        if python in stack.pythons:
            on_gpu = gpus != "none" and not obstacle(machine, matrix, stack, python)
            pins = lock.applying(locked, machine, python)
            if not on_gpu:
                pins.pop(build.plugin_name, None)
            at = stack.situation(machine, python, "gpu" if on_gpu else "cpu")
            yield Target(platform, at, tuple(pins.values()))


def like_linux(matrix: Matrix, linux: Target) -> Target:
    """Windows, at Linux's versions and without hashes. Its lock starts from this; a team may have none."""
    versions = {name: version for name, version in linux.packages.items() if name not in matrix.plugins}
    for name, version in _windows_needs(linux.at.tensorflow).items():
        if name in matrix.distributions:  # it has the code, and the name `tensorflow` stands for it
            versions = {each: versions[each] for each in versions if each not in matrix.distributions}
            versions |= {"tensorflow": version, name: version}
        elif name in versions:
            versions[name] = version
    pins = tuple(Pin(name, version, ()) for name, version in versions.items())
    return Target(WINDOWS, replace(linux.at, gpu=False, plugin=None), pins)


@functools.cache
def _windows_needs(tensorflow: Version) -> dict[str, str]:
    versions = {}
    for need in schema.read_toml(files.DATA / "windows.toml")["needs"]:
        if tensorflow in SpecifierSet(need["tensorflow"]):
            name, _, version = need["require"].format(tensorflow=tensorflow).partition("==")
            versions[name] = version
    return versions
