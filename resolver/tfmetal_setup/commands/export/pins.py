"""The pins that give each platform what an environment holds, or the nearest to that.

One look-up lists the files of the installed releases for all platforms. The installed metadata then tells
what each platform needs, and uv resolves only for one that needs something else.
"""

import functools
import tempfile
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.errors import InstallError, UsageError
from tfmetal_setup.install import uv
from tfmetal_setup.install.resolution import sources
from tfmetal_setup.install.resolution.solver import Solver
from tfmetal_setup.install.team import Target
from tfmetal_setup.machine import WINDOWS
from tfmetal_setup.matrix import bounds
from tfmetal_setup.matrix.lock import Pin
from tfmetal_setup.planning.plan import Plan
from tfmetal_setup.planning.requirements.wanted import Wheel
from tfmetal_setup.util import addresses
from tfmetal_setup.util.files import write_lines
from tfmetal_setup.util.logs import logger

EMPTY = "+empty"  # ends the version of a wheel that only answers for one of TensorFlow's names
_HINT = "Check that the index which the package came from can be reached, then run this again."


class _File(NamedTuple):
    address: str
    sha256: str

    def suits(self, target: Target) -> bool:
        wheel = None if self.address.endswith("py3-none-any.whl") else Wheel.at(self.address)
        return wheel is None or (wheel.is_for(target.platform) and wheel.runs_on(target.python))


def own_packages(inventory: Inventory, plan: Plan) -> list[str]:
    """Those that the user added or moved, and that no other of them brought in."""
    locked, core = plan.packages, bounds.core(plan.matrix)
    moved = {name for name in locked if inventory.versions.get(name, locked[name]) != locked[name]}
    return sorted((inventory.roots(inventory.installed.keys() - locked.keys() - core) | moved) - core)


@dataclass
class Releases:
    """The installed packages that came from an index, with their files."""

    inventory: Inventory
    plan: Plan  # the environment's stack

    def __post_init__(self) -> None:
        inventory = self.inventory
        self._versions = {
            name: version for name, version in inventory.versions.items() if EMPTY not in version
        }
        self._versions = {
            name: self._versions[name] for name in self._versions.keys() - inventory.local.keys()
        }
        self._files: dict[str, list[_File]] = {}
        self.origins: dict[str, str] = {}  # the source of each private package
        self._indexes: dict[str, list[str]] = {}  # each origin's addresses, with their secrets

    def look_up(self) -> None:
        of_pip, recorded, locked = sources.in_effect(), self.inventory.origins, self.plan.packages
        places = [source for source in of_pip if sources.is_place(source)]
        pips_addresses = [sources.address_of(place) for place in places]
        of_pips_index = {
            origin
            for origin in set(recorded.values())
            if any(addresses.is_same(sources.address_of(origin), each) for each in pips_addresses)
        }
        self.origins = {name: origin for name, origin in recorded.items() if origin not in of_pips_index}
        others = {name for name, version in self._versions.items() if locked.get(name) != version}
        others -= self.origins.keys()
        try:
            self._files = self._published(others)
            # pip's extra indexes may only mirror a public package. It then has a file of the main index.
            for name, files in self._list(
                others - locked.keys() if places else (), of_pip, here=True
            ).items():
                public = {part for file in self._files.get(name, ()) for part in file if part}
                if not any(public.intersection(file) for file in files):
                    self.origins[name] = recorded.get(name, places[0])
        except InstallError as error:
            logger.warning("Some hashes could not be looked up. %s", error.message)
            self.origins = recorded

        for origin in set(self.origins.values()):
            names = [name for name in self.origins if self.origins[name] == origin]
            source = sources.reach(origin, of_pip)
            if source is None:
                message = (
                    f"{', '.join(names)} came from {sources.address_of(origin)}, whose path was not stored."
                )
                hint = f"Set {' and '.join(addresses.variables_in(origin))} to the missing part."
                raise UsageError("bad-request", message, hint)
            # Of a package that was installed by hand, it is known only that it came from one of pip's places.
            among = sources.only(source, of_pip) if recorded.keys() >= set(names) else of_pip
            self._files |= self._list(names, among)
            addresses.expand(origin)  # so that its variables go into the export under their own names
            self._indexes[origin] = [sources.address_of(each) for each in sources.places(among)]

    def _published(self, names: set[str]) -> dict[str, list[_File]]:
        """The files of those releases that the main index has."""
        try:
            return self._list(names, ())
        except InstallError:
            with tempfile.TemporaryDirectory() as scratch:
                solver = Solver(
                    at=self.plan.situation, python=self.inventory.env.python, scratch=Path(scratch)
                )
                return self._list(
                    names - solver.unpublished({name: self._versions[name] for name in names}), ()
                )

    def _list(
        self, names: Iterable[str], among: Sequence[str], *, here: bool = False
    ) -> dict[str, list[_File]]:
        """The files of these releases, wheels first: those for every platform, or for this one."""
        lines = [f"{name}=={self._versions[name]}" for name in names]
        if not lines:
            return {}
        options = ["--no-deps", "--format", "pylock.toml", *([] if here else ["--universal"])]
        found = {}
        for package in tomllib.loads(self._compile(lines, options, among)).get("packages", ()):
            files = [*package.get("wheels", ()), *([package["sdist"]] if "sdist" in package else ())]
            found[package["name"]] = [
                _File(
                    each.get("url") or Path(each["path"]).absolute().as_uri(),
                    each.get("hashes", {}).get("sha256", ""),
                )
                for each in files
            ]
        return found

    def pins_for(self, target: Target) -> tuple[Pin, ...]:
        """Raises InstallError if the target cannot have these packages."""
        inventory = self.inventory
        if target.platform == self.plan.machine.platform:
            versions = self._versions
        else:
            roots = {name for name in self._roots if inventory.is_wanted(name, target.markers)}
            if (
                target.at.tensorflow != self.plan.stack.tensorflow
            ):  # the versions here may not suit that release
                roots -= target.packages.keys()
            versions = self._from_metadata(roots, target) if target.has_hashes else {}
            if not versions:
                return self._resolve(roots, target)
        locked = {pin.name: pin for pin in target.pins}
        return tuple(self._pin(name, version, target, locked.get(name)) for name, version in versions.items())

    @functools.cached_property
    def _roots(self) -> set[str]:
        names = set(own_packages(self.inventory, self.plan))
        for (
            name
        ) in self.inventory.local:  # it may not be there to read, so what it needs is asked for instead
            names |= self.inventory.needs_of(name) - bounds.core(self.plan.matrix) - self.plan.packages.keys()
        return names & self._versions.keys()

    def _pin(self, name: str, version: str, target: Target, known: Pin | None) -> Pin:
        """With the hashes of the lock or the resolver, which are `known`, or else those of the look-up."""
        files = self._files.get(name, []) if version == self._versions.get(name) else []
        if name in self.origins and (file := self._file_for(name, target)):
            # By its address, so that no installer seeks its name on another index.
            hashes = (file.sha256,) if file.sha256 else ()
            return Pin(
                name,
                version,
                hashes,
                address=addresses.without_secrets(file.address, self._indexes[self.origins[name]]),
            )
        if known and known.version == version and not files:
            return known
        return Pin(name, version, tuple(sorted(file.sha256 for file in files if file.sha256)))

    def _file_for(self, name: str, target: Target) -> _File | None:
        file = next((file for file in self._files[name] if file.suits(target)), None)
        if file is None and name in self.origins:
            raise InstallError("install-failed", f"{name} {self._versions[name]} has no file for it.", _HINT)
        return file

    def _from_metadata(self, roots: set[str], target: Target) -> dict[str, str]:
        """The target's lock, with these packages and their needs as installed. Empty if that will not do."""
        inventory, matrix = self.inventory, self.plan.matrix
        core, limits = bounds.core(matrix), bounds.limits(matrix, target.at, target.packages)
        versions = {name: version for name, version in target.packages.items() if name not in inventory.local}
        versions |= {name: self._versions[name] for name in roots}
        unread = list(roots)
        while unread:
            name = unread.pop()
            has_file = name not in self._files or self._file_for(name, target)
            if not has_file or (name in limits and versions[name] not in limits[name]):
                return {}
            for need in inventory.installed[name].needs(target.markers):
                other: str = canonicalize_name(need.name)
                if other in self._versions and other not in versions and other not in core:
                    versions[other] = self._versions[other]
                    unread.append(other)
                version = str(target.at.tensorflow) if other in matrix.distributions else versions.get(other)
                if other not in inventory.local and (
                    need.extras or not version or version not in need.specifier
                ):
                    return {}
        return versions

    def _resolve(self, roots: set[str], target: Target) -> tuple[Pin, ...]:
        """The target's lock, with these packages on top, and whatever they need there."""
        inventory, matrix = self.inventory, self.plan.matrix
        core, is_older = bounds.core(matrix), target.at.tensorflow != self.plan.stack.tensorflow
        # Any release will do beside an older TensorFlow, and a private one is named by its address.
        exact = {name: self._versions[name] for name in roots - self.origins.keys() if not is_older}
        has_addons = any(inventory.needs_of(name) & core for name in inventory.installed.keys() - core)
        if (is_older and has_addons) or not target.has_hashes:
            exact |= {name: target.packages[name] for name in core & target.packages.keys()}
        private = {
            name: file for name in self.origins for file in self._files[name][::-1] if file.suits(target)
        }
        known = target.packages | self._versions
        files = {
            "--constraints": [
                *bounds.constraints(matrix, target.at, target.packages),
                *(
                    f"{name} @ {private[name].address}" if name in private else f"{name}<0"
                    for name in self.origins
                ),
            ],
            "--excludes": {*core, *inventory.local} - exact.keys(),
            # uv keeps the versions that it finds in its output file, where they fit.
            "--output-file": [f"{name}=={known[name]}" for name in known.keys() - exact.keys()],
        }
        lines = [f"{name}=={exact[name]}" if name in exact else name for name in {*roots, *exact}]
        output = self._compile(lines, ["--generate-hashes"], (), target, files)

        pins = {pin.name: pin for pin in target.pins if pin.hashes and pin.name not in inventory.local}
        for line in output.replace("\\\n", " ").splitlines():
            requirement, *hashes = (part.strip() for part in line.split("--hash=sha256:"))
            name, _, version = requirement.partition(" ")[0].partition("==")
            version = version or self._versions[name]
            is_locked = name in pins and pins[name].version == version
            pins[name] = self._pin(
                name, version, target, pins[name] if is_locked else Pin(name, version, tuple(hashes))
            )
        return tuple(pins.values())

    def _compile(
        self,
        lines: Iterable[str],
        options: Sequence[str],
        among: Sequence[str],
        target: Target | None = None,
        files: Mapping[str, Iterable[str]] | None = None,
    ) -> str:
        """What `uv pip compile` prints. `files` has the content for some options."""
        platform, variables = uv.target(target.at.machine if target else self.plan.machine)
        if target and target.platform == WINDOWS:
            platform = ["--python-platform", "windows"]
        variables |= sources.variables(among)
        arguments: list[uv.Argument] = [*options, *platform, "--python-version", str(self.plan.python)]
        arguments += ["--no-header", "--no-annotate", "--no-emit-index-url", "--no-emit-find-links"]

        def attempt(in_order: bool) -> str:
            done = uv.attempt(
                "pip", "compile", *sources.options(among, in_order=in_order), *arguments, **variables
            )
            if done.returncode:
                raise InstallError("install-failed", uv.complaint(done.stderr).removeprefix("error: "), _HINT)
            return done.stdout

        with tempfile.TemporaryDirectory() as scratch:
            for option, content in (files or {}).items():
                arguments += [option, write_lines(Path(scratch, f"{option.strip('-')}.txt"), content)]
            arguments += ["--", write_lines(Path(scratch, "wanted.txt"), [*among, *lines])]
            return sources.extra_indexes_first(among, attempt, InstallError)
