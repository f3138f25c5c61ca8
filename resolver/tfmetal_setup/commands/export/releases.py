"""Look up the files of an environment's releases, for every platform, on the index that each came from."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.errors import ConflictError, InstallError, SetupError, UsageError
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
    indexes: Sequence[str] = ()  # the addresses that may have listed a private one, with their secrets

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
    of_pip, recorded, locked = sources.in_effect(), inventory.origins, plan.packages
    places = [source for source in of_pip if sources.is_place(source)]

    def files_of(names: Iterable[str], among: tuple[str, ...], *options: str) -> dict[str, list[File]]:
        lines = [f"{name}=={versions[name]}" for name in names]
        try:
            return replace(solver, sources=among).files(lines, *options)
        except (ConflictError, UsageError) as error:
            hint = "Check that the index which the package came from can be reached, then run this again."
            raise InstallError("install-failed", error.message, hint) from None

    # pip's extra indexes may only mirror a public package. It then has one of the main index's files.
    mirrors = {each for each in set(recorded.values()) if any(sources.is_same(each, one) for one in places)}
    origins = {name: origin for name, origin in recorded.items() if origin not in mirrors}
    unlocked = {name for name in found if versions[name] != locked.get(name)}
    others = {name: versions[name] for name in unlocked - origins.keys()}
    try:
        for name, files in _published(solver, others).items():
            found[name].files = files
        for name, files in files_of(others.keys() - locked.keys() if places else (), of_pip).items():
            public = {part for file in found[name].files for part in file if part}
            if not any(public.intersection(file) for file in files):
                origins[name] = recorded.get(name, places[0])
    except SetupError as error:
        logger.warning("Some hashes could not be looked up. %s", error.message)
        origins = recorded

    for origin in set(origins.values()):
        names = [name for name in origins if origins[name] == origin]
        source = sources.reach(origin, of_pip)
        if source is None:
            message = f"{', '.join(names)} came from {sources.address_of(origin)}, which may hold a secret."
            variables = " and ".join(addresses.variables_in(origin))
            hint = f"Set {variables} to the part of its path that is hidden."
            raise UsageError("bad-request", message, hint)
        addresses.expand(origin)  # so that its variables go into the export under their own names
        # Of a package that was installed by hand, it is known only that it came from one of pip's places.
        among = sources.only(source, of_pip) if recorded.keys() >= set(names) else of_pip
        indexes = [sources.address_of(each) for each in among if sources.is_place(each)]
        for name, files in files_of(names, among, "--universal").items():
            found[name] = Release(versions[name], files, origin, indexes)
    return found


def _published(solver: Solver, versions: dict[str, str]) -> dict[str, list[File]]:
    """The files of those releases that the main index has."""
    with contextlib.suppress(SetupError):
        return solver.files(pins(versions), "--universal")
    names = versions.keys() - solver.unpublished(versions)
    return solver.files(pins({name: versions[name] for name in names}), "--universal")
