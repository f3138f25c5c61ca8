"""Look up the files of an environment's releases, for every platform, on the index that each came from."""

from dataclasses import dataclass, field

from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.errors import InstallError, UsageError
from tfmetal_setup.install.resolution import namesakes, search_order, sources
from tfmetal_setup.install.resolution.solver import File, Solver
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
    origin: str = ""  # its source, with any secrets, if it is private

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
    locked, origins = plan.packages, inventory.origins
    unplaced = {name: versions[name] for name in found if versions[name] != locked.get(name)}
    solver = search_order.with_sources(solver)
    solver.require_access()

    # A package with no record may have been installed by hand from any of the user's places.
    places = solver.places
    unknown = unplaced.keys() - origins.keys() - locked.keys() - inventory.public
    for origin in (*{origins[name] for name in origins.keys() & unplaced.keys()}, *places):
        own = {name for name in unplaced if origins.get(name) == origin}
        names = own | (unknown & unplaced.keys() if origin in places else set())
        asked = {name: unplaced[name] for name in names}
        place = _reach(origin, own, solver)
        listed = solver.at_place(place).published(asked)
        if lost := ", ".join(f"{name} {asked[name]}" for name in sorted(own - listed.keys())):
            message = f"{sources.address_of(origin)} no longer has {lost}."
            raise InstallError("install-failed", message, "Add a release that it has, or remove the package.")
        # A project's index may be a mirror, and so may one of the user's in the record of an earlier release.
        may_mirror = sources.matching(sources.address_of(place), (*solver.sources, *solver.proxies))
        doubtful = listed.keys() if may_mirror else listed.keys() & {*unknown, *inventory.project_origins}
        public = namesakes.public_among(solver, place, {name: asked[name] for name in doubtful})
        for name in listed.keys() - public:
            found[name] = Release(unplaced.pop(name), listed[name], place)

    try:
        for name, files in solver.at_place(sources.MAIN).published(unplaced).items():
            found[name].files = files
    except InstallError as error:
        logger.warning("Some hashes could not be looked up. %s", error.message)
    return found


def _reach(origin: str, names: set[str], solver: Solver) -> str:
    addresses.expand(origin)  # so that its variables go into the export under their own names
    if place := sources.reach(origin, solver.places):
        return place
    message = f"{', '.join(sorted(names))} came from {sources.address_of(origin)}, which may hold a secret."
    hint = f"Set {' and '.join(addresses.variables_in(origin))} to the part of its path that is hidden."
    raise UsageError("bad-request", message, hint)
