"""Look up the files of an environment's releases, for every platform, on the index that each came from."""

import tempfile
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.errors import InstallError, UsageError
from tfmetal_setup.install import uv
from tfmetal_setup.install.resolution import sources
from tfmetal_setup.install.resolution.solver import Solver
from tfmetal_setup.install.team import Target
from tfmetal_setup.planning.plan import Plan
from tfmetal_setup.planning.requirements.wanted import Wheel
from tfmetal_setup.util import addresses
from tfmetal_setup.util.files import write_lines
from tfmetal_setup.util.logs import logger

EMPTY = "+empty"  # ends the version of a wheel that only answers for one of TensorFlow's names


class File(NamedTuple):
    address: str
    sha256: str  # empty if the index lists none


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


def look_up(inventory: Inventory, plan: Plan) -> dict[str, Release]:
    """The lock has the files of its own releases, so those are not asked for."""
    versions = {name: inventory.versions[name] for name in inventory.versions.keys() - inventory.local.keys()}
    found = {name: Release(version) for name, version in versions.items() if not version.endswith(EMPTY)}
    of_pip, recorded, locked = sources.in_effect(), inventory.origins, plan.packages
    places = [source for source in of_pip if sources.is_place(source)]

    def files_of(names: Iterable[str], among: Sequence[str], *options: str) -> dict[str, list[File]]:
        return _files(plan, {name: versions[name] for name in names}, among, options)

    # pip's extra indexes may only mirror a public package. It then has one of the main index's files.
    doubtful = {
        origin
        for origin in set(recorded.values())
        if any(addresses.is_same(sources.address_of(origin), sources.address_of(each)) for each in places)
    }
    origins = {name: origin for name, origin in recorded.items() if origin not in doubtful}
    others = {
        name: versions[name] for name in found.keys() - origins.keys() if versions[name] != locked.get(name)
    }
    try:
        for name, files in _published(inventory, plan, others).items():
            found[name].files = files
        for name, files in files_of(others.keys() - locked.keys() if places else (), of_pip).items():
            public = {part for file in found[name].files for part in file if part}
            if not any(public.intersection(file) for file in files):
                origins[name] = recorded.get(name, places[0])
    except InstallError as error:
        logger.warning("Some hashes could not be looked up. %s", error.message)
        origins = recorded

    for origin in set(origins.values()):
        names = [name for name in origins if origins[name] == origin]
        source = sources.reach(origin, of_pip)
        if source is None:
            message = f"{', '.join(names)} came from {sources.address_of(origin)}, which may hold a secret."
            hint = (
                f"Set {' and '.join(addresses.variables_in(origin))} to the part of its path that is hidden."
            )
            raise UsageError("bad-request", message, hint)
        addresses.expand(origin)  # so that its variables go into the export under their own names
        # Of a package that was installed by hand, it is known only that it came from one of pip's places.
        among = sources.only(source, of_pip) if recorded.keys() >= set(names) else of_pip
        indexes = [sources.address_of(each) for each in among if sources.is_place(each)]
        for name, files in files_of(names, among, "--universal").items():
            found[name] = Release(versions[name], files, origin, indexes)
    return found


def _published(inventory: Inventory, plan: Plan, versions: dict[str, str]) -> dict[str, list[File]]:
    """The files of those releases that the main index has."""
    try:
        return _files(plan, versions, (), ["--universal"])
    except InstallError:
        with tempfile.TemporaryDirectory() as scratch:
            solver = Solver(at=plan.situation, python=inventory.env.python, scratch=Path(scratch))
            names = versions.keys() - solver.unpublished(versions)
        return _files(plan, {name: versions[name] for name in names}, (), ["--universal"])


def _files(
    plan: Plan, versions: Mapping[str, str], among: Sequence[str], options: Sequence[str]
) -> dict[str, list[File]]:
    if not versions:
        return {}
    lines = [f"{name}=={version}" for name, version in versions.items()]
    listing = uv_compile(plan, lines, ["--no-deps", "--format", "pylock.toml", *options], among)
    found: dict[str, list[File]] = {}
    for package in tomllib.loads(listing).get("packages", ()):
        for file in filter(None, (*package.get("wheels", ()), package.get("sdist"))):
            address = file.get("url") or Path(file["path"]).absolute().as_uri()
            found.setdefault(package["name"], []).append(
                File(address, file.get("hashes", {}).get("sha256", ""))
            )
    return found


def uv_compile(
    plan: Plan,
    lines: Iterable[str],
    options: Sequence[uv.Argument],
    among: Sequence[str] = (),
    **variables: str,
) -> str:
    """What `uv pip compile` prints, with these sources beside the main index."""
    variables |= sources.variables(among)
    arguments = [*options, "--python-version", str(plan.python), "--no-header", "--no-annotate"]
    arguments += ["--no-emit-index-url", "--no-emit-find-links"]

    def attempt(in_order: bool) -> str:
        done = uv.attempt(
            "pip", "compile", *sources.options(among, in_order=in_order), *arguments, **variables
        )
        if done.returncode:
            hint = "Check that the index which the package came from can be reached, then run this again."
            raise InstallError("install-failed", uv.complaint(done.stderr).removeprefix("error: "), hint)
        return done.stdout

    with tempfile.TemporaryDirectory() as scratch:
        arguments += ["--", write_lines(Path(scratch, "wanted.txt"), [*among, *lines])]
        return sources.extra_indexes_first(among, attempt, InstallError)
