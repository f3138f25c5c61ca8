"""One stack on every platform and Python, so that a mixed team can share one file."""

import functools
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tfmetal_setup.environment import guard, receipt
from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.errors import UsageError
from tfmetal_setup.install import guard as guard_installer
from tfmetal_setup.machine import PLATFORMS, Kind, Machine, Platform
from tfmetal_setup.matrix import Bridge, Matrix, Situation, Stack, applying, bounds, lock, minor
from tfmetal_setup.matrix.lock import Pin
from tfmetal_setup.planning.choice import Device, Request, obstacle, situation
from tfmetal_setup.planning.planner import Plan, Planner
from tfmetal_setup.planning.requirements import Requirements
from tfmetal_setup.util import files, schema

# Which Macs get the plugin. Markers cannot tell one Intel Mac from another, so those get it only on request.
Gpus = Literal["none", "apple-silicon", "all"]

WINDOWS = "windows"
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


@dataclass(frozen=True)
class Team:
    matrix: Matrix
    stack: Stack
    gpus: Gpus
    targets: tuple[Target, ...]

    @classmethod
    def of(cls, matrix: Matrix, stack: Stack, gpus: Gpus) -> "Team":
        """The same on whichever machine it is asked."""
        targets: list[Target] = []
        for platform in PLATFORMS:
            if its_stack := stack_on(platform, matrix, stack):
                targets += _targets(matrix, its_stack, platform, gpus, stack.pythons)
        targets += [_on_windows(matrix, target) for target in targets if target.platform == "linux"]
        return cls(matrix, stack, gpus, tuple(targets))

    def only(self, keep: Callable[[Target], object]) -> "Team":
        return replace(self, targets=tuple(filter(keep, self.targets)))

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
        on_gpu = [target.at.machine.platform for target in self.targets if target.at.gpu]
        builds = [build for platform, build in self.stack.builds.items() if platform in on_gpu]
        return next((build.bridge for build in builds if build.bridge), None)

    @functools.cached_property
    def guard_wheel(self) -> guard_installer.Wheel | None:
        """None if no target needs the guard."""
        return guard_installer.build(self.matrix, self.bridge) if self._guarded else None

    @property
    def guard_marker(self) -> str:
        return self.marker(self._guarded)

    @property
    def _guarded(self) -> list[Target]:
        return [target for target in self.targets if guard.is_needed(self.matrix, target.at)]

    def marker(self, targets: Iterable[Target], *, among_all: bool = False) -> str:
        """A marker that tells these targets from the team's others or, `among_all`, from any machine."""
        pythons_of = defaultdict(list)
        for target in targets:
            pythons_of[target.platform].append(target.python)
        platforms_of = defaultdict(list)
        for platform, pythons in pythons_of.items():
            platforms_of[tuple(sorted(pythons))].append(platform)

        clauses = []
        for its_pythons, platforms in platforms_of.items():
            conditions = []
            if among_all or set(platforms) != self.devices.keys():
                conditions.append(_platform_conditions(platforms))
            if among_all or its_pythons != self.pythons:
                conditions.append(_python_conditions(its_pythons))
            clauses.append(_all_of(conditions))
        return " or ".join(clauses)

    def markers(
        self, lines_of: Callable[[Target], Iterable[str]], *, among_all: bool = False
    ) -> dict[str, str]:
        """Each line that any target has, with the marker for those that have it."""
        having = defaultdict(list)
        for target in self.targets:
            for line in dict.fromkeys(lines_of(target)):
                having[line].append(target)
        return {line: self.marker(having[line], among_all=among_all) for line in sorted(having)}

    def pins(self, *, with_hashes: bool) -> list[Pin]:
        def pins_of(target: Target) -> list[Pin]:
            return [pin if with_hashes else replace(pin, hashes=()) for pin in target.pins]

        by_text = {str(pin): pin for target in self.targets for pin in pins_of(target)}
        markers = self.markers(lambda target: map(str, pins_of(target)))
        return [replace(by_text[text], marker=marker) for text, marker in markers.items()]

    def core_and_caps(self, target: Target) -> list[str]:
        """The least that a project must ask for: TensorFlow, the plugin, and the bounds that they lack."""
        exact = {*bounds.core(self.matrix), *_windows_needs(target.at.tensorflow)}
        lines = [f"{name}=={version}" for name, version in target.packages.items() if name in exact]
        caps = applying(self.matrix.caps, target.at)
        return lines + [str(cap.require) for cap in caps if cap.name in target.packages]


def stack_on(platform: Platform, matrix: Matrix, stack: Stack) -> Stack | None:
    """The stack itself or, where it is not published, the newest older one with its Keras generation."""
    for other in matrix.newest_first():
        is_near = other.tensorflow <= stack.tensorflow and other.keras == stack.keras
        if is_near and platform in other.builds:
            return other
    return None


def gpus_for(request: Request, plan: Plan) -> Gpus:
    if request.device == "cpu":
        return "none"
    return "all" if plan.machine.platform == "intel" and plan.device == "gpu" else "apple-silicon"


def installed_stack(inventory: Inventory) -> tuple[Plan, Team]:
    """The environment's stack, at the lock's versions. Raises if it has no sound one."""
    env, machine, matrix, at = inventory.env, inventory.machine, inventory.matrix, inventory.situation
    name = shlex.quote(str(env.root))
    repair = f"Repair it first: tfmetal-setup doctor {name} --fix"
    if at is None or len(inventory.tensorflows) != 1:
        raise UsageError("bad-target", f"{env.root} does not hold exactly one TensorFlow.", repair)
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
    plan = Planner(machine, matrix, request, Requirements()).exactly(
        stack.id, "gpu" if at.gpu else "cpu", env.version
    )
    return plan, Team.of(matrix, stack, gpus_for(request, plan))


def platform_marker(*platforms: str) -> str:
    return " or ".join(_platform_conditions(platforms))


def _targets(
    matrix: Matrix, stack: Stack, platform: Platform, gpus: Gpus, pythons: Collection[Version]
) -> list[Target]:
    build, locked = stack.builds[platform], lock.read(matrix, stack)
    kind: Kind = "intel-amd" if platform == "intel" and gpus == "all" else platform
    machine = Machine(kind, Version(str(matrix.newest_macos)) if build.macos else None, described=True)
    targets = []
    for python in stack.pythons:
        if python in pythons:
            on_gpu = gpus != "none" and not obstacle(machine, matrix, stack, python)
            pins = lock.applying(locked, machine, python)
            if not on_gpu:
                pins.pop(build.plugin_name, None)
            at = situation(machine, stack, python, "gpu" if on_gpu else "cpu")
            targets.append(Target(platform, at, tuple(pins.values())))
    return targets


def _on_windows(matrix: Matrix, linux: Target) -> Target:
    """Linux's versions, for the CPU. They have no hashes, as the lock has none of Windows's wheels."""
    versions = {name: version for name, version in linux.packages.items() if name not in matrix.plugins()}
    for name, version in _windows_needs(linux.at.tensorflow).items():
        if name in versions or name in matrix.distributions:
            versions[name] = version
    return Target(
        WINDOWS,
        replace(linux.at, gpu=False, plugin=None),
        tuple(Pin(name, version, ()) for name, version in _with_usual_name(matrix, versions).items()),
    )


def _with_usual_name(matrix: Matrix, versions: dict[str, str]) -> dict[str, str]:
    """Where Windows's TensorFlow is a distribution of its own, the name `tensorflow` stands for it."""
    ours = [name for name in versions if name in matrix.distributions]
    if len(ours) == 1:
        return versions
    return {"tensorflow" if name == ours[0] else name: version for name, version in versions.items()}


@functools.cache
def _windows_needs(tensorflow: Version) -> dict[str, str]:
    versions = {}
    for need in schema.read_toml(files.DATA / "windows.toml")["needs"]:
        if tensorflow in SpecifierSet(need["tensorflow"]):
            name, _, version = need["require"].format(tensorflow=tensorflow).partition("==")
            versions[name] = version
    return versions


def _platform_conditions(platforms: Collection[str]) -> list[str]:
    """Alternatives. A system that is there with each of its processors is named alone."""
    conditions = ["sys_platform == 'win32'"] if WINDOWS in platforms else []
    for platform, (system, _) in PLATFORMS.items():
        if platform in platforms:
            is_whole = all(other in platforms for other, (its, _) in PLATFORMS.items() if its == system)
            conditions.append(f"sys_platform == '{system}'" if is_whole else lock.platform_marker(platform))
    return list(dict.fromkeys(conditions))


def _python_conditions(pythons: tuple[Version, ...]) -> list[str]:
    oldest, newest = pythons[0], pythons[-1]
    if len(pythons) > 2 and newest.minor - oldest.minor == len(pythons) - 1:
        return [f"python_version >= '{oldest}' and python_version <= '{newest}'"]
    return [f"python_version == '{python}'" for python in pythons]


def _all_of(conditions: list[list[str]]) -> str:
    """Each condition is a list of alternatives."""
    texts = []
    for alternatives in conditions:
        either = " or ".join(alternatives)
        texts.append(f"({either})" if len(alternatives) > 1 and len(conditions) > 1 else either)
    return " and ".join(texts)
