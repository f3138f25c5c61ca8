"""The stack as release 0.1.0 or 0.2.0 wrote it into a project: every pin and cap, line by line."""

from packaging.specifiers import SpecifierSet

from tfmetal_setup.install.project.draft import Draft
from tfmetal_setup.install.project.pyproject import CONSTRAINTS, DEPENDENCIES, GROUP, UV, PyProject
from tfmetal_setup.install.team import Gpus
from tfmetal_setup.machine import PLATFORMS, Machine
from tfmetal_setup.matrix import Matrix, Stack, bounds, lock, minor
from tfmetal_setup.planning import fit
from tfmetal_setup.planning.requirements import GUARD

_GROUP = ("dependency-groups", GROUP)
_OVERRIDES = (*UV, "override-dependencies")


def is_in(project: PyProject) -> bool:
    has_group_and_overrides = None not in (project.get(*_GROUP), project.get(*_OVERRIDES))
    return not project.extra and bool(project.wheel_of(GUARD) or has_group_and_overrides)


def written(project: PyProject, matrix: Matrix) -> tuple[Stack, Gpus] | None:
    pins = [line.pin for line in project.lines if line.name in matrix.distributions and line.pin]
    stack = matrix.stack(minor(pins[0])) if pins and is_in(project) else None
    if stack is None:
        return None
    plugins = [line for line in project.lines if line.name in matrix.plugins]
    if not plugins:
        return stack, "none" if any(build.plugin for build in stack.builds.values()) else "apple-silicon"
    on_intel = Machine("intel").markers(stack.pythons[-1])
    has_intel = "intel" in stack.builds and any(line.applies(on_intel) for line in plugins)
    return stack, "all" if has_intel else "apple-silicon"


def lines_in(project: PyProject, matrix: Matrix) -> set[str]:
    """The project's lines and constraints that are part of this form, and not the user's."""
    if not is_in(project):
        return set()
    core, held, rules = {*matrix.core, GUARD}, fit.may_be_held(matrix), bounds.every_bound(matrix)
    rules |= {f"{name}<0" for name in core}
    lines = [*project.lines_at(DEPENDENCIES), *project.lines_at(_GROUP)]
    ours = {line.text for line in lines if line.name in core}
    ours |= {line.text for line in project.constraints if line.name in held and line.pin}
    return ours | {line.text for line in (*lines, *project.constraints) if line.shown in rules}


def remove(draft: Draft, matrix: Matrix) -> None:
    """Those lines had taken the place of the project's own line for TensorFlow, so that comes back."""
    project = draft.pyproject
    if not is_in(project):
        return
    ours, core = lines_in(project, matrix), {*matrix.core, GUARD}
    for keys in (DEPENDENCIES, _GROUP, CONSTRAINTS):
        draft.drop(keys, lambda line: line.text in ours)
    draft.drop(_OVERRIDES, lambda line: line.name in core or "never" in line.text)
    if tensorflows := [line for line in project.lines_at(DEPENDENCIES) if line.name in matrix.distributions]:
        cuda = [line for line in tensorflows if line.requirement and line.requirement.extras]
        draft.extend(DEPENDENCIES, ["tensorflow", *(line.from_index(SpecifierSet()).text for line in cuda)])

    if set(project.get(*UV, "environments") or ()) <= set(map(lock.platform_marker, PLATFORMS)):
        draft.set((*UV, "environments"), None)
    if not draft.pyproject.get(*_GROUP):
        draft.set(_GROUP, None)
        if isinstance(groups := project.get(*UV, "default-groups"), list):
            others = [name for name in groups if name != GROUP]
            draft.set((*UV, "default-groups"), None if others == ["dev"] else others)
