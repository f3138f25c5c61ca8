"""Fit a stack and a project to each other. What the project says is honoured, or the stack is refused."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tfmetal_setup.errors import NoStackError
from tfmetal_setup.install.project import listing, table
from tfmetal_setup.install.project.draft import Draft
from tfmetal_setup.install.project.editing import (
    FILE,
    as_line,
    editing,
    read,
)
from tfmetal_setup.install.project.old_form import remove_old_form
from tfmetal_setup.install.resolution import ConflictError
from tfmetal_setup.install.team import Target, Team
from tfmetal_setup.matrix import Matrix, bounds, minor
from tfmetal_setup.matrix.lock import Pin
from tfmetal_setup.planning import ranges
from tfmetal_setup.planning.planner import Plan
from tfmetal_setup.planning.requirements import Line, asks


def make_room(draft: Draft, team: Team, plan: Plan, *, overrule: bool, python: Version | None = None) -> Team:
    """Prepare the project for a stack. Returns the team, less the platforms that its lines give another.

    A stack that the user named overrules the lines of `dependencies`, and a `python` overrules its range.
    """
    if draft.before[FILE] is None:
        name = "-".join(re.findall(r"[a-z0-9]+", draft.original.name.lower())) or "project"
        draft.write(FILE, f'[project]\nname = "{name}"\nversion = "0"\n')
    found = read(draft)
    with editing(draft) as document:
        if not isinstance(document.get("project"), dict) and not table(document, "tool", "uv", "workspace"):
            raise ValueError("it has no [project] table")
        if found.has_old_form:
            remove_old_form(document, team.matrix)
        if not found.uses_group:
            _limit_python(document, team.pythons, python)
        if overrule and not found.uses_group:
            _loosen(document, team)

    found = read(draft)
    lines = [*found.lines, *found.constraints]
    _require_fit(found, team, plan, can_overrule=not (overrule or found.uses_group))

    plugins = [line for line in found.lines if line.name in team.matrix.plugins()]
    if plugins and not any(target.at.gpu for target in team.targets):
        message = f"{asks(plugins[:1])}, and this stack runs without the plugin."
        raise ConflictError("conflict", message, f"For the CPU, first run: uv remove {plugins[0].name}")
    team = team.only(lambda target: all(_admits(line, target, team.matrix) for line in lines))
    team = team.only(lambda target: not _rules_out_older(team, target, lines))
    return replace(team, targets=tuple(_under_projects_name(team, each, lines) for each in team.targets))


def _require_fit(found: listing.Listing, team: Team, plan: Plan, *, can_overrule: bool) -> None:
    """Name at once every line that rules the plan out on this machine."""
    problems = [str(bound) for bound in found.pythons if not bound.admits(plan.python)]
    for target in team.targets:
        if (target.platform, target.python) == (plan.machine.platform, plan.python):
            lines = [*found.lines, *found.constraints]
            problems += [asks([line]) for line in lines if not _admits(line, target, team.matrix)]
    if not problems:
        return
    stack = f"the stack has TensorFlow {plan.stack.tensorflow} on Python {plan.python}"
    if can_overrule:
        hint = f"Change that in the file, or overrule it: --tensorflow {plan.stack.id}"
    else:
        hint = "Change that in the file. No option overrules an extra, or a project that builds a wheel."
    raise NoStackError("conflict", f"Nothing was changed: {'; '.join(problems)}, and {stack}.", hint)


def pin_python(draft: Draft, python: Version) -> None:
    """uv would throw the environment away if .python-version began with another Python."""
    pinned = listing.pinned_python(draft.folder)
    if pinned and python.release[: len(pinned.release)] != pinned.release:
        lines = draft.read(".python-version").splitlines()
        versions = [line for line in lines if line.strip() and not line.startswith("#")]
        first = lines.index(versions[0])
        rest = lines[first + 1 :] if len(versions) == 1 else lines[first:]
        kept = [*lines[:first], minor(python), *(line for line in rest if line.strip() != minor(python))]
        draft.write(".python-version", "\n".join(kept) + "\n")


def _loosen(document: Any, team: Team) -> None:
    """Free the lines of `dependencies` that rule the stack out, for a user who named that stack."""
    entries = table(document, "project").get("dependencies", [])
    names = {name for target in team.targets for name in target.packages}
    for index, line in enumerate(map(as_line, list(entries))):
        if line.name not in bounds.core(team.matrix) or not line.requirement:
            continue
        mains = [target for target in team.targets if target.at.tensorflow == team.stack.tensorflow]
        if not all(_admits(line, target, team.matrix) for target in mains):
            line = line.from_index(SpecifierSet())
        if line.name in team.matrix.distributions and line.name not in names:
            line = replace(line, text=re.sub(r"^[\w.-]+", "tensorflow", line.text))
        if line.text != entries[index]:
            entries[index] = line.text


def _admits(line: Line, target: Target, matrix: Matrix) -> bool:
    """Whether a line of the project lets the target have its TensorFlow and its plugin."""
    if line.name not in bounds.core(matrix) or not line.applies(target.markers):
        return True
    other_names = set(matrix.distributions) - {"tensorflow", "tensorflow-cpu", *target.packages}
    if line.name in other_names:  # such as tensorflow-macos, which later stacks do not have
        return False
    release = target.at.tensorflow if line.name in matrix.distributions else target.at.plugin
    return release is None or (not line.url and ranges.admits(line.versions, release))


def _rules_out_older(team: Team, target: Target, lines: Sequence[Line]) -> bool:
    """Whether the target has an older release, which a line such as `numpy>=2` cannot go with."""
    if target.at.tensorflow == team.stack.tensorflow:
        return False
    limits = [as_line(text) for text in bounds.constraints(team.matrix, target.at, {})]
    return any(
        limit.name == line.name
        and line.applies(target.markers)
        and not ranges.overlap(limit.versions, line.versions)
        for limit in limits
        if not limit.keeps_out
        for line in lines
    )


def _limit_python(document: Any, pythons: Sequence[Version], named: Version | None) -> None:
    """Narrow the project's range to the stack's Pythons. A Python that the user named beats that range."""
    project = document["project"]
    stated = project.get("requires-python", "")
    allowed = SpecifierSet(stated)
    oldest, newest = min(pythons), max(pythons)
    admitted = [python for python in pythons if ranges.overlap(allowed, SpecifierSet(f"=={python}.*"))]
    if named and named not in admitted:
        stated = project["requires-python"] = f">={named}"
        allowed = SpecifierSet(stated)
    elif not admitted:
        raise ValueError(f"it asks for Python {allowed}, and the stack has {oldest} to {newest}")

    missing = []
    if f"3.{oldest.minor - 1}.99" in allowed:
        missing.append(f">={oldest}")
    if f"3.{newest.minor + 1}" in allowed:
        missing.append(f"<3.{newest.minor + 1}")
    if missing:
        project["requires-python"] = ",".join([stated, *missing] if stated else missing)


def _under_projects_name(team: Team, target: Target, lines: Sequence[Line]) -> Target:
    """TensorFlow's distributions overwrite each other, so Linux and Windows get the project's choice.

    By default that is `tensorflow`, which add-ons ask for and which can use NVIDIA's GPUs.
    """
    tensorflows = team.matrix.distributions
    named = {line.name for line in lines if line.name in tensorflows and line.applies(target.markers)}
    names = {name for name in target.packages if name in tensorflows}
    has_usual_name = any(build.distribution == "tensorflow" for build in team.stack.builds.values())
    if names == {"tensorflow-cpu"} and target.at.machine.macos is None and not target.at.gpu:
        names = named or ({"tensorflow"} if has_usual_name else names)
    elif target.platform == "linux-arm" and has_usual_name:
        names.add("tensorflow")  # there it is the code, or an empty wheel that asks for the code
    # On a Mac, an empty wheel answers for `tensorflow` if need be.
    names |= named - {"tensorflow"}
    pins = [pin for pin in target.pins if pin.name not in tensorflows]
    pins += [Pin(name, str(target.at.tensorflow), ()) for name in sorted(names)]
    return replace(target, pins=tuple(pins))
