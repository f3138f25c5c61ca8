"""The pins that give one platform what an environment holds, or the nearest to that.

The installed metadata tells what each platform needs, so uv resolves only for one that needs something else.
"""

import functools
from collections import defaultdict
from dataclasses import dataclass, replace

from packaging.utils import canonicalize_name

from tfmetal_setup.commands.export.releases import Release
from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.errors import InstallError
from tfmetal_setup.install.resolution import namesakes, search_order, sources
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
        releases = self.releases
        if target.platform == self.plan.machine.platform:
            versions = {name: release.version for name, release in releases.items()}
        elif not (versions := self._from_metadata(roots, target)):
            resolved = self._resolve(roots, target)
            releases = releases | resolved
            versions = {pin.name: pin.version for pin in target.pins if pin.hashes}
            versions |= {name: release.version for name, release in resolved.items()}
        names = versions.keys() - self.inventory.local.keys()
        return tuple(_pin(name, versions[name], target, releases.get(name)) for name in names)

    @functools.cached_property
    def _roots(self) -> set[str]:
        names = set(self.inventory.asked_for(self.plan.packages))
        for name in self.inventory.local:  # it may not be there to read, so its needs are asked for instead
            names |= self.inventory.needs_of(name) - self.plan.matrix.core - self.plan.packages.keys()
        return names & self.releases.keys()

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

    def _resolve(self, roots: set[str], target: Target) -> dict[str, Release]:
        """These packages, with whatever they need on the target."""
        inventory, matrix, releases = self.inventory, self.plan.matrix, self.releases
        core, is_older = matrix.core, self.team.is_older(target)
        private = {name: release.file_for(target) for name, release in releases.items() if release.origin}
        # A private one is named by its address. Any release will do beside an older TensorFlow.
        free = {*private, *bounds.held(matrix, target.at, target.packages)}
        exact = {} if is_older else {name: releases[name].version for name in roots - free}
        has_addons = any(inventory.needs_of(name) & core for name in inventory.installed.keys() - core)
        if (is_older and has_addons) or not target.has_hashes:
            exact |= {name: target.packages[name] for name in core & target.packages.keys()}
        preferred = target.packages | {name: release.version for name, release in releases.items()}
        limits = bounds.constraints(matrix, target.at, target.packages)
        limits += [f"{name} @ {file.address}" if file else f"{name}<0" for name, file in private.items()]

        lines = [f"{name}=={exact[name]}" if name in exact else name for name in {*roots, *exact}]
        excluded = {*core, *inventory.local} - exact.keys()
        # What a private package needs only on this platform is sought first where that package came from.
        places = [sources.as_extra(release.origin) for release in releases.values() if release.origin]
        with solving(target.at, inventory.env.python) as solver:
            if places:
                solver = search_order.with_sources(solver, places)
            if target.platform == WINDOWS:
                solver = replace(solver, platform=["--python-platform", "windows"])
            found = namesakes.solve(replace(solver, excluded=excluded, preferred=preferred), lines, limits)
            resolved = {name: releases[name] for name in found.direct}
            unhashed: dict[str, dict[str, str]] = defaultdict(dict)  # by origin
            for name, version in found.versions.items():
                is_installed = name in releases and releases[name].version == version
                resolved[name] = releases[name] if is_installed else Release(version)
                if not _pin(name, version, target, resolved[name]).hashes:
                    unhashed[found.origins.get(name, "")][name] = version
            for origin, versions in unhashed.items():
                for name, files in solver.at_place(origin).published(versions).items():
                    resolved[name] = Release(versions[name], files, origin)
        return resolved


def _pin(name: str, version: str, target: Target, release: Release | None) -> Pin:
    """With the hashes of the look-up, or else those of the lock."""
    if release and release.origin:
        file = release.file_for(target)
        if file is None:
            raise InstallError("install-failed", f"{name} {version} has no file for {target.platform}.", "")
        # By its address, so that no installer seeks its name on another index.
        address = addresses.without_secrets(file.address, [sources.address_of(release.origin)])
        return Pin(name, version, (file.sha256,) if file.sha256 else (), address=address)
    if release and release.version == version and release.files:
        return Pin(name, version, tuple(sorted(file.sha256 for file in release.files if file.sha256)))
    locked = (pin for pin in target.pins if (pin.name, pin.version) == (name, version))
    return next(locked, Pin(name, version, ()))
