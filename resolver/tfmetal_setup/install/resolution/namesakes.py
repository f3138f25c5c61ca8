"""Resolve among several places, where two may have a package of one name.

An extra index or a folder of wheels is asked first. Its package is the public one if the main index has the
same file, and then any release will do. Otherwise it is private, and its name is sought nowhere else.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tfmetal_setup.errors import ConflictError, NoStackError
from tfmetal_setup.install.resolution import sources
from tfmetal_setup.install.resolution.result import Resolution
from tfmetal_setup.install.resolution.solver import Solver, pins


def solve(solver: Solver, lines: list[str], bounds: Sequence[str], binary: Sequence[str] = ()) -> Resolution:
    """Like `Solver.solve`. Only the private packages have an origin."""
    found = solver.solve(lines, bounds, binary)
    extras = [*filter(sources.is_extra, solver.sources), *solver.proxies]
    if "--no-index" in solver.sources or not extras:
        return found
    versions = {name: found.versions[name] for name in found.versions.keys() - solver.tied.keys()}
    arriving = dict(versions.items() - solver.preferred.items())

    private: dict[str, str] = {}
    copies: dict[str, str] = {}  # like `private`, each with the place that served it
    for place in dict.fromkeys(extras):
        served = {name: versions[name] for name in versions if found.origins.get(name) == place}
        public = public_among(solver, place, served)
        copies |= dict.fromkeys(public, place)
        private |= dict.fromkeys(served.keys() - public, place)

    stricter = _tying_passed_over(solver, {name: arriving[name] for name in arriving.keys() - private})
    if names := ", ".join(sorted(stricter.tied.keys() - solver.tied.keys())):
        try:
            return solve(stricter.tying(private), lines, bounds, binary)
        except ConflictError as error:
            message = f"Your own index or folder has {names}, so the public one is not used.\n{error.message}"
            hint = "If the public one is meant, add it without that source. Or try another --tensorflow."
            raise NoStackError("conflict", message, hint) from None

    # A mirror may hide a newer release, or a private package in a place behind it. Set one back at a time.
    mirrors = {copies[name] for name in copies.keys() & arriving.keys()}
    for place in solver.sources:
        if place in mirrors and place not in solver.mirrors:
            again = replace(solver.tying(private), mirrors=(*solver.mirrors, place))
            return solve(again, lines, bounds, binary)
    return replace(found, origins={name: found.origins[name] for name in found.origins.keys() - copies})


def public_among(solver: Solver, place: str, versions: Mapping[str, str]) -> set[str]:
    """Those of a place's releases that share a file with the main index, by its hash or its address."""
    main = solver.at_place(sources.MAIN)
    # It goes first, or a private index in uv's own settings would answer for it.
    first = {"UV_INDEX": sources.main_index([*main.configured, *main.sources])}
    main = replace(main, variables={**main.variables, **first})
    on_main = main.published(versions)
    its_own = solver.at_place(place).published({name: versions[name] for name in on_main})

    if sources.matching(sources.address_of(place), filter(sources.is_extra, solver.configured)):
        # uv asks that place whenever it asks the main index, so its own files are no evidence.
        on_main = {name: [file for file in on_main[name] if file not in its_own[name]] for name in its_own}

    def marks(files: Sequence[tuple[str, str]]) -> set[str]:
        return {mark for file in files for mark in file if mark}

    return {name for name in its_own if marks(its_own[name]) & marks(on_main[name])}


def _tying_passed_over(solver: Solver, versions: Mapping[str, str]) -> Solver:
    """Tie each private package that lost to one of these releases to its place."""
    found: dict[str, str] = {}
    # Kept to the first place that has the name, uv fails for each of those.
    passed_over = solver.failing(pins(versions), "first-index")
    for name, place in itertools.product(passed_over, filter(sources.may_be_private, solver.places)):
        # Asked for a release that cannot exist, uv names the newest that the place has.
        complaint = solver.at_place(place).attempt([f"{name}>9999!0"], strategy="first-index").stderr
        listed = re.findall(r"[<=]=([\w.!+]+)", complaint)
        if listed and not public_among(solver, place, {name: listed[-1]}):
            found.setdefault(name, place)
    # Among the indexes in uv's own settings, its own rule holds: the first that has the name.
    main = replace(solver, sources=tuple(itertools.filterfalse(sources.is_extra, solver.sources)))
    others = {name: versions[name] for name in passed_over.keys() - found.keys()}
    return solver.tying(found, to_main_index=main.failing(pins(others)))
