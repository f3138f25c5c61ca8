"""Resolve a goal's packages. The stack's held packages cannot move, and no installed package may break.

sources.py       the indexes and folders that packages may come from
search_order.py  which of them to ask, and in what order
uv_settings.py   the places in uv's settings, and those that we put there
solver.py        questions for uv's resolver
namesakes.py     which place a name belongs to
result.py        the answer, and how to install that
"""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from tfmetal_setup.environment import needs
from tfmetal_setup.errors import ConflictError, InstallError, NoStackError
from tfmetal_setup.install.goal import Goal
from tfmetal_setup.install.resolution import namesakes, search_order, sources
from tfmetal_setup.install.resolution.result import Resolution
from tfmetal_setup.install.resolution.solver import Solver, pins, solving
from tfmetal_setup.matrix import bounds, lock, minor
from tfmetal_setup.planning import requirements
from tfmetal_setup.planning.fit import cautions, misfits
from tfmetal_setup.planning.requirements import Line
from tfmetal_setup.util import addresses, wheels
from tfmetal_setup.util.logs import logger


def resolve(goal: Goal, *, quietly: bool = False) -> Resolution:
    """What to install after the goal's pins. Changes nothing. Raises ConflictError."""
    wanted = goal.packages
    if goal.stack.items() <= goal.base.items() and not (wanted.lines or goal.check_needs):
        return Resolution()
    say = logger.debug if quietly else logger.info
    say("Resolving the packages for TensorFlow %s on Python %s", goal.at.tensorflow, goal.at.python)
    for _, why in misfits(wanted, goal.matrix, goal.situation, goal.stack):
        raise ConflictError("conflict", f"{why[0].upper()}{why[1:]}.", "Loosen the packages' versions.")
    markers = goal.at.machine.markers(goal.at.python)
    lines = [line for line in wanted.lines if line.applies(markers)]
    constraints = [line for line in wanted.constraints if line.applies(markers)]

    with _solver(goal) as solver:
        solver.require_access()
        # conda has packages that are no Python packages, and numbers some of its releases in its own way.
        lacking = solver.lacking({line.name: line.without_marker() for line in lines if line.from_conda})
        left_out = [line for line in lines if line.from_conda and line.name in lacking]
        named = [(line.name or solver.name_of(line.text), line) for line in lines if line not in left_out]
        solver, texts, limits = _pose(goal, solver, named, constraints)
        found = _solve_around_installed(goal, solver, texts, limits)

    hashes: dict[str, list[str]] = defaultdict(list)
    for name, line in (*named, *((line.name, line) for line in constraints)):
        hashes[name] += line.hashes
    notes = [f"{line}: dropped, as the index has no such release" for line in left_out]
    notes += cautions(goal.matrix, goal.at, lines)
    found = replace(found, hashes=dict(hashes), notes=tuple(notes))
    unhashed = [line for name, line in found.lines().items() if not hashes[name]]
    if wanted.require_hashes and unhashed:
        problem = "it has no hash, and --require-hashes is set"
        raise requirements.refusal([f"{line}: {problem}" for line in unhashed])
    return found


def unavailable(goal: Goal, names: Collection[str]) -> dict[str, str]:
    """Those of these installed packages that cannot be had again from where they came, with the reason.

    An index that lacks the installed release may have a stranger's package of that name.
    """
    current, found = goal.current, {}
    if current is None or not names:
        return {}
    by_origin: dict[str | None, dict[str, str]] = defaultdict(dict)
    for name in names:
        if name not in current.local:
            by_origin[_origin(goal, name)][name] = current.versions[name]
        elif (path := current.installed[name].origin_path()) and not path.exists():
            found[name] = f"it came from {path}, which is gone"
    with _solver(goal) as solver:
        for origin, versions in by_origin.items():
            found |= _unavailable_at(origin, solver, versions)
    return found


def count_without_wheels(goal: Goal) -> int:
    """How many of the pinned packages would have to be built."""
    pinned = [line for line in goal.packages.lines if line.pin and not (line.url or line.from_conda)]
    with _solver(goal) as solver:
        try:
            wheels_of = solver.wheels([line.without_marker() for line in pinned])
            return sum(not files for files in wheels_of.values())
        except ConflictError:  # one of them has no source either, which is worse
            return len(pinned) + 1


def _unavailable_at(origin: str | None, solver: Solver, versions: dict[str, str]) -> dict[str, str]:
    if not origin:
        return {name: f"no index here has {name} {versions[name]}" for name in solver.lacking(pins(versions))}
    came_from = f"it came from {sources.address_of(origin)}"
    source = sources.reach(origin, solver.places)
    if source is None:
        how = f"set {' and '.join(addresses.variables_in(origin))}, or give a file that names it with -r"
        return dict.fromkeys(versions, f"{came_from}; {how}")
    try:
        missing = solver.at_place(source).lacking(pins(versions))
    except InstallError as error:
        return dict.fromkeys(versions, f"{came_from}, which does not answer: {error.message.splitlines()[0]}")
    return {name: f"{came_from}, which no longer has {name} {versions[name]}" for name in missing}


def _origin(goal: Goal, name: str) -> str | None:
    """Where an installed package must come from again: a source, or "" for the main index.

    None if that is not known, or if a file names the package and has sources of its own.
    """
    wanted = goal.packages
    is_redirected = any(line.name == name and line.where for line in wanted.lines)
    if goal.current is None or (is_redirected and any(map(sources.is_place, wanted.sources))):
        return None
    return goal.current.origins.get(name, "" if name in goal.current.public else None)


@contextlib.contextmanager
def _solver(goal: Goal) -> Iterator[Solver]:
    python = goal.current.env.python if goal.current and not goal.is_rebuild else Path(sys.executable)
    with solving(goal.situation, python) as solver:
        yield replace(
            search_order.with_sources(solver, goal.packages.sources),
            preferred={name: goal.before[name] for name in goal.carried} | goal.base,
            stack=goal.stack.keys(),
            asked_by={line.name: line for line in goal.packages.lines if line.name},
        )


def _pose(
    goal: Goal, solver: Solver, named: list[tuple[str, Line]], constraints: list[Line]
) -> tuple[Solver, list[str], list[str]]:
    """The solver to ask, the requirements to ask it for, and the bounds on them."""
    matrix, at = goal.matrix, goal.situation
    core_names = matrix.core
    core = {name: version for name, version in goal.stack.items() if name in core_names}
    asked = {name for name, _ in named}
    from_paths = {name for name, line in named if line.url or not line.name}

    texts = [line.without_marker() for _, line in named] + bounds.companions(matrix, at, asked)
    texts += pins(core).values()
    # The matrix refuses an add-on for its releases on the index, which says nothing of the user's own build.
    lifted = {f"{name}<0" for name in from_paths - core_names}
    limits = [limit for limit in bounds.constraints(matrix, at, goal.stack) if limit not in lifted]
    limits += [line.without_marker() for line in constraints]

    # A private package may move with the private packages that it needs, each at its own origin.
    current = goal.current
    moving = current.with_needs(asked & current.origins.keys()) - goal.frozen if current else set()
    tied = {name: _reach(goal, name, solver) for name in moving - from_paths if _origin(goal, name)}
    # What they come to need is sought there first.
    origins = [sources.as_extra(source) for source in tied.values() if source not in solver.places]
    solver = search_order.putting_first(solver, origins)

    # An empty wheel answers for each package that must not be sought, so that bounds on it still count.
    # Add-ons name TensorFlow by any of its distributions, and no second one may be installed.
    stand_ins = {name: str(at.tensorflow) for name in matrix.distributions if name not in core}
    private = current.private - asked - core.keys() - tied.keys() if current else set()
    stand_ins |= {name: goal.base[name] for name in (private | goal.frozen) & goal.base.keys()}
    for name, version in stand_ins.items():
        file_name, content = wheels.build(name, version, {})
        (solver.scratch / file_name).write_bytes(content)
        limits.append(f"{name} @ {(solver.scratch / file_name).as_uri()}")

    public = {name for name in asked if _origin(goal, name) == ""}
    if solver.sources:
        public |= _locked_names(goal) & (core.keys() | (goal.base.keys() - core_names))
    return solver.tying(tied, to_main_index=sorted(public - from_paths - stand_ins.keys())), texts, limits


def _reach(goal: Goal, name: str, solver: Solver) -> str:
    origin = _origin(goal, name) or ""
    if source := sources.reach(origin, solver.places):
        return source
    why = _unavailable_at(origin, solver, {name: goal.before[name]})[name]
    raise ConflictError("conflict", f"{name} cannot be sought: {why}.", "Then run this again.")


def _locked_names(goal: Goal) -> set[str]:
    """The names in this TensorFlow's lock. In a hand-made environment, `goal.stack` has private ones too."""
    names = {*goal.matrix.core, *goal.matrix.held}
    if stack := goal.matrix.stack(minor(goal.at.tensorflow)):
        names.update(lock.applying(lock.read(goal.matrix, stack), goal.at.machine, goal.at.python))
    return names


def _solve_around_installed(goal: Goal, solver: Solver, lines: list[str], limits: list[str]) -> Resolution:
    """uv knows only what it is asked for, so add the needs of the packages that a solution would break."""
    found = _prefer_wheels(goal, solver, lines, limits)
    broken: list[tuple[str, str]] = []
    while more := [need for need in _endangered(goal, found) if need not in broken]:
        broken += more
        found = _solve_with(goal, solver, lines, limits, broken)
    return found


def _endangered(goal: Goal, found: Resolution) -> Iterator[tuple[str, str]]:
    """Each installed package with a need that may break. One that is already unmet is not ours to mend."""
    arriving = found.lines()
    staying = {name: package for name, package in goal.kept.items() if arriving and name not in arriving}
    for dependent, need in needs.of(staying, goal.at):
        name = canonicalize_name(need.name)
        # A solution does not tell the version of a package from a path, so uv has to check that.
        is_unknown = name in found.direct and bool(need.specifier)
        if (is_unknown or needs.forbids(need, found.versions)) and not needs.forbids(need, goal.base):
            yield dependent, f"{name}{need.specifier}"


def _solve_with(
    goal: Goal, solver: Solver, lines: list[str], limits: list[str], broken: list[tuple[str, str]]
) -> Resolution:
    """Leave the dependents where they are if that can be done, and otherwise let them move too."""
    try:
        return _prefer_wheels(goal, solver, lines, [*limits, *(bound for _, bound in broken)])
    except ConflictError as error:
        conflict = error

    assert goal.current
    public = {name for name, _ in broken} - goal.current.private - goal.frozen
    if movable := public - unavailable(goal, public).keys():
        remaining = [bound for dependent, bound in broken if dependent not in movable]
        with contextlib.suppress(ConflictError):
            return _prefer_wheels(goal, solver, [*lines, *sorted(movable)], [*limits, *remaining])

    reasons = [f"{name} {goal.base[name]} is installed, and needs {bound}." for name, bound in broken]
    raise ConflictError("conflict", "\n".join([*reasons, conflict.message]), conflict.hint)


def _prefer_wheels(goal: Goal, solver: Solver, lines: list[str], limits: Sequence[str]) -> Resolution:
    """Where a compiled package's newest release has no wheel for this machine, take the newest that has."""
    found = _only_new(goal, namesakes.solve(solver, lines, limits))
    only_binary: list[str] = []
    tied_to_origin = solver.tied.keys() & found.origins.keys()  # the other places are not asked for these
    others = [pin for name, pin in pins(found.versions).items() if name not in tied_to_origin]
    for name in [name for name, files in solver.wheels(others).items() if not files]:
        try:
            older = _only_new(goal, namesakes.solve(solver, lines, limits, [*only_binary, name]))
        except NoStackError:
            continue
        if name not in older.versions:
            continue
        files = solver.wheels([f"{name}=={older.versions[name]}"])[name]
        # A package of pure Python builds anywhere, so its newest release is the better one.
        if not any("-none-any" in file for file in files):
            found = older
            only_binary.append(name)
    return found


def _only_new(goal: Goal, found: Resolution) -> Resolution:
    """Leave out the releases that are installed already."""
    versions = {
        name: version
        for name, version in found.versions.items()
        if name not in goal.base or Version(goal.base[name]) != Version(version)
    }
    origins = {name: source for name, source in found.origins.items() if name in versions}
    return replace(found, versions=versions, origins=origins)
