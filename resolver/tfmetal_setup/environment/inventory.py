"""What an existing environment holds, in the matrix's terms."""

import functools
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tfmetal_setup.environment import (
    CARRIED_PLUGIN,
    Distribution,
    Environment,
    conda,
    guard,
    metadata,
    origins,
)
from tfmetal_setup.environment.needs import forbids
from tfmetal_setup.errors import UsageError
from tfmetal_setup.machine import Machine
from tfmetal_setup.matrix import Bridge, Matrix, Situation

INSTALLERS = frozenset({"pip", "setuptools", "wheel"})  # nothing asks for them, and they always stay


@dataclass(frozen=True)
class Inventory:
    """Each part is read once, so take a new inventory after a change."""

    env: Environment
    machine: Machine
    matrix: Matrix
    project_origins: Mapping[str, str] = field(default_factory=dict)  # by the lock of its uv project

    @functools.cached_property
    def installed(self) -> dict[str, Distribution]:
        """Every distribution but the guard, which `environment.guard` reads."""
        installed = self.env.distributions()
        installed.pop(guard.NAME, None)
        return installed

    @functools.cached_property
    def versions(self) -> dict[str, str]:
        return {name: str(distribution.version) for name, distribution in self.installed.items()}

    @functools.cached_property
    def conda_owned(self) -> dict[str, str]:
        """The conda package that owns a distribution, for those that have one."""
        owners = conda.owners(self.env.root)
        return {
            name: owners[each.path.name] for name, each in self.installed.items() if each.path.name in owners
        }

    @functools.cached_property
    def local(self) -> dict[str, str]:
        """The versions of the packages that came from a path or an address, and not from an index."""
        return {
            name: self.versions[name]
            for name, distribution in self.installed.items()
            # The origin of a conda package is the folder that it was built in.
            if distribution.origin() and name not in self.conda_owned
        }

    @functools.cached_property
    def recorded(self) -> origins.Record:
        return origins.read(self.env.root)

    @functools.cached_property
    def origins(self) -> dict[str, str]:
        """The source of each package that came from an extra index or a folder of wheels."""
        recorded = {**self.recorded.origins, **self.project_origins}
        return {name: recorded[name] for name in recorded.keys() & self.installed.keys() - self.local.keys()}

    @functools.cached_property
    def public(self) -> set[str]:
        """The packages that are known to be the main index's."""
        return self.installed.keys() & set(self.recorded.public) - self.private

    @property
    def private(self) -> set[str]:
        """The packages whose names may be a stranger's on the main index."""
        return {*self.local, *self.origins}

    def is_wanted(self, name: str, markers: dict[str, str]) -> bool:
        """False if the user asked for the package only on other machines."""
        return name not in self.recorded.markers or Marker(self.recorded.markers[name]).evaluate(markers)

    @functools.cached_property
    def markers(self) -> dict[str, str]:
        return self.machine.markers(self.env.version)

    def needs_of(self, name: str) -> set[str]:
        """The names that an installed package requires."""
        return {canonicalize_name(need.name) for need in self.installed[name].needs(self.markers)}

    def with_needs(self, names: Iterable[str], among: Iterable[str] | None = None) -> set[str]:
        """These packages, and what they and their extras need in turn, of those installed or in `among`."""
        candidates = set(self.installed if among is None else among)
        reached = {(name, extra) for name in names for extra in ("", *self.recorded.extras.get(name, ()))}
        unread = list(reached)
        while unread:
            dependent, extra = unread.pop()
            for need in self.installed[dependent].needs(self.markers, extra):
                name = canonicalize_name(need.name)
                found = {(name, each) for each in ("", *need.extras) if name in candidates} - reached
                reached |= found
                unread += found
        return {name for name, _ in reached}

    def roots(self, among: Iterable[str]) -> set[str]:
        """Those of these packages that no other of them brought in."""
        names = set(among)
        roots = names.difference(*map(self.needs_of, names))
        # Packages that only need each other have no root yet.
        return roots | (names - self.with_needs(roots, among=names))

    def orphans(self, leaving: Iterable[str], wanted: Iterable[str]) -> set[str]:
        """These packages with what they need in turn, less what is wanted or what another package needs."""
        unwanted = self.with_needs(self.installed.keys() & set(leaving))
        unwanted -= {*wanted, *self.local, *self.conda_owned, *INSTALLERS}
        staying = self.installed.keys() - unwanted - set(leaving)
        while staying:
            # An extra may have been installed by hand, so all of a staying package's extras count.
            staying = unwanted & {need for name in staying for need in self.installed[name].mentions()}
            unwanted -= staying
        return unwanted

    def users_own(self, locked: Mapping[str, str]) -> set[str]:
        """What the user installed, built for themselves, or moved away from this lock's version."""
        added_or_moved = {name for name, version in self.versions.items() if locked.get(name) != version}
        return (added_or_moved | self.local.keys()) - self.matrix.core

    def asked_for(self, locked: Mapping[str, str]) -> list[str]:
        """The user's own packages, less those that another of them brought in."""
        own = self.users_own(locked)
        return sorted(self.roots(own - locked.keys()) | (own & locked.keys()))

    def users_lines(self) -> dict[str, str]:
        """What to ask for in a new environment, by name. A private name stays off the public index."""
        matrix = self.matrix
        implied = {*matrix.core, *matrix.foreign_plugins, *matrix.held, *INSTALLERS, "tfmetal-setup"}
        names = sorted(self.roots(self.installed) - implied - self.origins.keys())
        return {name: self.line_for(name) for name in names if not name.startswith("conda")}

    def note_on_private(self) -> str:
        """A line for a hint that has `users_lines`, to name what those leave out. It may be empty."""
        names = ", ".join(sorted(self.roots(self.installed) & self.origins.keys()))
        return names and f"\nThat leaves out what came from another index, so add it afterwards: {names}"

    def line_for(self, name: str) -> str:
        """Asks for a package at any version. One from a path or an address is never sought by name."""
        return self.installed[name].requirement_line() if name in self.local else name

    def breaks(self, need: Requirement) -> bool:
        return forbids(need, self.versions)

    @functools.cached_property
    def named_tensorflows(self) -> list[Distribution]:
        """Every distribution with one of TensorFlow's names, empty shims included."""
        return [self.installed[name] for name in self.matrix.distributions if name in self.installed]

    @functools.cached_property
    def tensorflows(self) -> list[Distribution]:
        """Those that hold the code. Plain `tensorflow` is last, as it is the one that add-ons drag in."""
        with_code = []
        for distribution in self.named_tensorflows:
            files = distribution.files()
            if "tensorflow/__init__.py" in files or not files:  # conda's may list nothing
                with_code.append(distribution)
        return sorted(with_code, key=lambda distribution: distribution.name == "tensorflow")

    @property
    def plugin(self) -> Distribution | None:
        """The plugin, if it is one that the matrix knows."""
        names = sorted(self.installed.keys() & self.matrix.plugins)
        return self.installed[names[0]] if names else None

    @property
    def bridge(self) -> Bridge | None:
        """The matrix's bridge for this TensorFlow on this machine."""
        return self.matrix.bridge(self.machine, self.tensorflows[0].version) if self.tensorflows else None

    @functools.cached_property
    def carried_plugin(self) -> Distribution | None:
        """The plugin that the guard's wheel brought, if the guard can load it here."""
        carried = list(metadata.distributions(self.env.site_packages / CARRIED_PLUGIN))
        return carried[0] if carried and self.bridge else None

    @property
    def foreign_plugins(self) -> list[Distribution]:
        return [self.installed[name] for name in self.matrix.foreign_plugins if name in self.installed]

    @functools.cached_property
    def situation(self) -> Situation | None:
        """None if there is no TensorFlow, not even a shim."""
        tensorflows = self.tensorflows or self.named_tensorflows
        if not tensorflows:
            return None
        plugin = self.plugin or self.carried_plugin
        return Situation(
            self.machine,
            tensorflows[0].version,
            self.env.version,
            gpu=bool(plugin or self.env.plugins()),
            plugin=plugin.version if plugin else None,
            packages=self.installed,
        )

    def require_one_tensorflow(self) -> Situation:
        if self.situation is None or len(self.tensorflows) != 1:
            hint = f"Repair it first: tfmetal-setup doctor {shlex.quote(str(self.env.root))} --fix"
            raise UsageError("bad-target", f"{self.env.root} does not hold exactly one TensorFlow.", hint)
        return self.situation
