"""Look up the files of an environment's releases, for every platform, on the index that each came from."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.errors import InstallError, SetupError, UsageError
from tfmetal_setup.install.resolution import sources
from tfmetal_setup.install.resolution.solver import File, Solver, pins
from tfmetal_setup.install.team import Target
from tfmetal_setup.planning.plan import Plan
from tfmetal_setup.planning.requirements.wanted import Wheel
from tfmetal_setup.util import addresses
from tfmetal_setup.util.logs import logger

EMPTY = "+empty"  # ends the version of a wheel that only answers for one of TensorFlow's names


@dataclass
class Release:
    """An installed package that came from an index."""

    version: str
    files: list[File] = field(default_factory=list)  # wheels first; none if they were not looked up
    origin: str = ""  # its source, if it is private
    places: Sequence[str] = ()  # the sources that may have listed a private one, with their secrets

    def file_for(self, target: Target) -> File | None:
        for file in self.files:
            wheel = None if file.address.endswith("py3-none-any.whl") else Wheel.at(file.address)
            if wheel is None or (wheel.is_for(target.platform) and wheel.runs_on(target.python)):
                return file
        return None


def look_up(inventory: Inventory, plan: Plan, solver: Solver) -> dict[str, Release]:
    """The lock has the files of its own releases, so those are not asked for."""
    versions = {name: inventory.versions[name] for name in inventory.versions.keys() - inventory.local.keys()}
    found = {name: Release(version) for name, version in versions.items() if not version.endswith(EMPTY)}
    locked, of_pip = plan.packages, sources.in_effect()
    unlocked = {name: versions[name] for name in found if versions[name] != locked.get(name)}
    recorded = {name: inventory.origins[name] for name in inventory.origins.keys() & unlocked.keys()}
    places = [source for source in of_pip if sources.is_place(source)]
    solver = replace(solver, platform=["--universal"])

    # pip's extra indexes may only mirror a public package. It then has one of the main index's files.
    mirrors = {each for each in set(recorded.values()) if any(sources.is_same(each, one) for one in places)}
    origins = {name: origin for name, origin in recorded.items() if origin not in mirrors}
    others = {name: versions[name] for name in unlocked.keys() - origins.keys()}
    try:
        for name, files in _published(solver, others).items():
            found[name].files = files
    except SetupError as error:
        logger.warning("Some hashes could not be looked up. %s", error.message)
    doubtful = {name: others[name] for name in others.keys() - locked.keys() - inventory.public if places}
    for name, files in _published(replace(solver, sources=of_pip, platform=()), doubtful).items():
        public = {part for file in found[name].files for part in file if part}
        if not any(public.intersection(file) for file in files):
            origins[name] = recorded.get(name, places[0])

    for origin in set(origins.values()):
        names = sorted(name for name in origins if origins[name] == origin)
        came_from = f"{', '.join(names)} came from {sources.address_of(origin)}"
        source = sources.reach(origin, of_pip)
        if source is None:
            hint = f"Set {' and '.join(addresses.variables_in(origin))} to the hidden part of its path."
            raise UsageError("bad-request", f"{came_from}, which may hold a secret.", hint)
        addresses.expand(origin)  # so that its variables go into the export under their own names
        # Of a package that was installed by hand, it is known only that it came from one of pip's places.
        among = sources.only(source, of_pip) if recorded.keys() >= set(names) else of_pip
        listed = _published(replace(solver, sources=among), {name: versions[name] for name in names})
        if lost := [f"{name} {versions[name]}" for name in names if name not in listed]:
            message = f"{came_from}, which no longer has {', '.join(lost)}."
            raise InstallError("install-failed", message, "Add a release that it has, or remove the package.")
        for name in names:
            found[name] = Release(versions[name], listed[name], origin, list(filter(sources.is_place, among)))
    return found


def _published(solver: Solver, versions: dict[str, str]) -> dict[str, list[File]]:
    """The files of those releases that the solver's places have."""
    with contextlib.suppress(SetupError):
        return solver.files(pins(versions))
    names = versions.keys() - solver.unpublished(versions)
    return solver.files(pins({name: versions[name] for name in names}))
