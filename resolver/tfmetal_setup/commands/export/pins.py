"""The pins that give one platform what an environment holds, or the nearest to that.

The installed metadata tells what each platform needs, so uv resolves only for one that needs something else.
"""

import functools
from dataclasses import dataclass, replace

from packaging.utils import canonicalize_name

from tfmetal_setup.commands.export.releases import Release
from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.errors import InstallError
from tfmetal_setup.install.resolution.solver import solving
from tfmetal_setup.install.team import Target, Team
from tfmetal_setup.machine import WINDOWS
from tfmetal_setup.matrix import bounds
from tfmetal_setup.matrix.lock import Pin
from tfmetal_setup.planning.plan import Plan
from tfmetal_setup.util import addresses


@dataclass(frozen=True)
class Pinner:
    inventory: Inventory
    plan: Plan  # the environment's stack
    team: Team
    releases: dict[str, Release]

    def pins_for(self, target: Target) -> tuple[Pin, ...]:
        """Raises SetupError if the target cannot have these packages."""
        roots = {name for name in self._roots if self.inventory.is_wanted(name, target.markers)}
        if self.team.is_older(target):  # the versions here may not suit that release
            roots -= target.packages.keys()
        known = {pin.name: pin for pin in target.pins if pin.hashes}
        if target.platform == self.plan.machine.platform:
            versions = {name: release.version for name, release in self.releases.items()}
        elif not (versions := self._from_metadata(roots, target)):
            for pin in self._resolve(roots, target):
                if known.setdefault(pin.name, pin).version != pin.version:  # or else the lock's hashes stand
                    known[pin.name] = pin
            versions = {name: pin.version for name, pin in known.items() if name not in self.inventory.local}
        return tuple(self._pin(name, version, target, known.get(name)) for name, version in versions.items())

    @functools.cached_property
    def _roots(self) -> set[str]:
        names = set(self.inventory.asked_for(self.plan.packages))
        for name in self.inventory.local:  # it may not be there to read, so its needs are asked for instead
            names |= self.inventory.needs_of(name) - self.plan.matrix.core - self.plan.packages.keys()
        return names & self.releases.keys()

    def _pin(self, name: str, version: str, target: Target, known: Pin | None) -> Pin:
        """With the hashes of the look-up, or else those that the lock or the resolver has made `known`."""
        release = self.releases.get(name)
        if release and release.origin:
            file = release.file_for(target)
            if file is None:
                message = f"{name} {version} has no file for {target.platform}."
                raise InstallError("install-failed", message, "")
            # By its address, so that no installer seeks its name on another index.
            address = addresses.without_secrets(file.address, release.indexes)
            return Pin(name, version, (file.sha256,) if file.sha256 else (), address=address)
        if release and release.version == version and release.files:
            return Pin(name, version, tuple(sorted(file.sha256 for file in release.files if file.sha256)))
        return known if known and known.version == version else Pin(name, version, ())

    def _from_metadata(self, roots: set[str], target: Target) -> dict[str, str]:
        """The target's lock, with these packages and their needs as installed. Empty if that will not do."""
        inventory, matrix = self.inventory, self.plan.matrix
        core, limits = matrix.core, bounds.limits(matrix, target.at, target.packages)
        versions = {name: version for name, version in target.packages.items() if name not in inventory.local}
        versions |= {name: self.releases[name].version for name in roots}
        unread = list(roots)
        while unread:
            name = unread.pop()
            lacks_file = self.releases[name].files and not self.releases[name].file_for(target)
            if lacks_file or (name in limits and versions[name] not in limits[name]):
                return {}
            for need in inventory.installed[name].needs(target.markers):
                other: str = canonicalize_name(need.name)
                if other in self.releases and other not in versions and other not in core:
                    versions[other] = self.releases[other].version
                    unread.append(other)
                version = str(target.at.tensorflow) if other in matrix.distributions else versions.get(other)
                is_met = version and version in need.specifier and not need.extras
                if not (is_met or other in inventory.local):
                    return {}
        return versions if target.has_hashes else {}

    def _resolve(self, roots: set[str], target: Target) -> list[Pin]:
        """These packages, with whatever they need on the target."""
        inventory, matrix, releases = self.inventory, self.plan.matrix, self.releases
        core, is_older = matrix.core, self.team.is_older(target)
        private = {name: release.file_for(target) for name, release in releases.items() if release.origin}
        # Any release will do beside an older TensorFlow, and a private one is named by its address.
        exact = {} if is_older else {name: releases[name].version for name in roots - private.keys()}
        has_addons = any(inventory.needs_of(name) & core for name in inventory.installed.keys() - core)
        if (is_older and has_addons) or not target.has_hashes:
            exact |= {name: target.packages[name] for name in core & target.packages.keys()}
        preferred = target.packages | {name: release.version for name, release in releases.items()}
        limits = bounds.constraints(matrix, target.at, target.packages)
        limits += [f"{name} @ {file.address}" if file else f"{name}<0" for name, file in private.items()]

        lines = [f"{name}=={exact[name]}" if name in exact else name for name in {*roots, *exact}]
        excluded = {*core, *inventory.local} - exact.keys()
        options = ["--generate-hashes", "--no-annotate"]
        if target.platform == WINDOWS:
            options += ["--python-platform", "windows"]
        with solving(target.at, inventory.env.python) as solver:
            output = replace(solver, preferred=preferred).compile(lines, limits, excluded, *options)

        pins = []
        for line in output.replace("\\\n", " ").splitlines():
            requirement, *hashes = (part.strip() for part in line.split("--hash=sha256:"))
            name, _, version = requirement.partition(" ")[0].partition("==")
            pins.append(Pin(name, version or releases[name].version, tuple(hashes)))
        return pins
