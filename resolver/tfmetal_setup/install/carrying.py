"""Resolve a goal with the user's installed packages brought along, and find those that cannot come."""

from collections.abc import Collection
from dataclasses import replace

from tfmetal_setup.environment import needs
from tfmetal_setup.errors import NoStackError, UsageError
from tfmetal_setup.install import resolution
from tfmetal_setup.install.change import Change
from tfmetal_setup.install.goal import Goal
from tfmetal_setup.matrix import applying
from tfmetal_setup.planning import requirements


def resolve(goal: Goal) -> Change:
    """The change, but for its guard. Raises only if the goal's own packages do not fit."""
    moving = _to_resolve_again(goal)
    stranded = resolution.unavailable(goal, moving)
    while True:
        stranded |= _dependents_of(goal, stranded)
        attempt = _bringing(goal, moving - stranded.keys(), leaving=stranded)
        try:
            resolved = resolution.resolve(attempt)
            return Change(goal=attempt, resolved=resolved, stranded=dict(sorted(stranded.items())))
        except (NoStackError, UsageError):
            if not moving - stranded.keys():
                raise
            # With none of the user's packages in the way, an error is the request's own.
            resolution.resolve(_bringing(goal, (), leaving=moving), quietly=True)
            culprits = _culprits(goal, moving, sorted(moving - stranded.keys()), set())
            if not culprits:
                raise
            stranded |= culprits


def _to_resolve_again(goal: Goal) -> set[str]:
    """The user's packages that cannot simply stay where they are."""
    if goal.is_rebuild or not goal.refit:
        return set(goal.carried)
    versions = goal.base | dict(goal.stack)
    incompatible = needs.incompatible_packages(goal.matrix, goal.situation, goal.kept, versions)
    names = (incompatible.keys() | _unmet_caps(goal)) - goal.stack.keys()
    at = goal.current.situation if goal.current else None
    if at is None or at.tensorflow != goal.at.tensorflow:  # an add-on may need other companions there
        names |= {addon.name for addon in applying(goal.matrix.addons, goal.situation)}
    return (names & goal.kept.keys()) - goal.frozen


def _unmet_caps(goal: Goal) -> set[str]:
    return {cap.name for cap in needs.unmet_caps(goal.matrix, goal.situation, goal.base)} - goal.stack.keys()


def _bringing(goal: Goal, names: Collection[str], leaving: Collection[str]) -> Goal:
    """The goal with these installed packages among those asked for, at any version that fits."""
    texts = sorted(_unmet_caps(goal) - goal.before.keys()) if goal.refit and not goal.frozen else []
    asked = {line.name for line in goal.packages.lines}
    if goal.current:
        texts += map(goal.current.line_for, sorted(set(names) - asked))
    lines = [*goal.packages.lines, *requirements.read(texts, ()).lines]

    # The user's own release of a locked package gives way to the lock's.
    locked = {pin.name: pin.version for pin in goal.lock if pin.name in leaving}
    return replace(
        goal,
        stack={**goal.stack, **locked},
        packages=replace(goal.packages, lines=lines),
        remove=goal.remove | set(leaving),
    )


def _dependents_of(goal: Goal, stranded: Collection[str]) -> dict[str, str]:
    """The user's packages that would be left without something that they need."""
    dependents: dict[str, str] = {}
    others = {*goal.kept, *goal.carried} - goal.stack.keys() - set(stranded)
    gone = set(stranded) - goal.stack.keys()
    while gone and goal.current:
        lacking = {name: sorted(goal.current.needs_of(name) & gone) for name in others}
        found = {name: f"it needs {', '.join(lacking[name])}" for name in others if lacking[name]}
        dependents |= found
        gone = set(found)
        others -= gone
    return dependents


def _culprits(goal: Goal, moving: set[str], names: list[str], fitting: set[str]) -> dict[str, str]:
    """Halve `names` until each one that does not resolve is found. The others are added to `fitting`."""
    trying = fitting | set(names)
    try:
        resolution.resolve(_bringing(goal, trying, leaving=moving - trying), quietly=True)
    except (NoStackError, UsageError) as error:
        if len(names) <= 1:
            return dict.fromkeys(names, " ".join(error.message.split()))
        halves = (names[: len(names) // 2], names[len(names) // 2 :])
        return _culprits(goal, moving, halves[0], fitting) | _culprits(goal, moving, halves[1], fitting)
    fitting.update(names)
    return {}
