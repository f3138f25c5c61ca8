"""Put a stack into a uv project, as one dependency: the guard's wheel, whose extra requires the stack.

What the project says is honoured, or the stack is refused.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tfmetal_setup.errors import ConflictError, NoStackError, UsageError
from tfmetal_setup.install import guard
from tfmetal_setup.install.project import old_form
from tfmetal_setup.install.project.draft import Draft
from tfmetal_setup.install.project.pyproject import (
    CONSTRAINTS,
    DEPENDENCIES,
    FILE,
    GROUP,
    UV,
    PyProject,
    cannot_use,
)
from tfmetal_setup.install.team import Gpus, Target, Team
from tfmetal_setup.matrix import Matrix, Stack, bounds
from tfmetal_setup.matrix.lock import Pin, platform_marker
from tfmetal_setup.planning import fit, ranges
from tfmetal_setup.planning.plan import Plan
from tfmetal_setup.planning.requirements import GUARD, Line, asks
from tfmetal_setup.util import wheels

_EXTRA_ENDINGS: dict[Gpus, str] = {"apple-silicon": "", "none": "-cpu", "all": "-amd"}


def written(project: PyProject, matrix: Matrix) -> tuple[Stack, Gpus] | None:
    """The stack that an earlier run wrote, and which Macs it gave the plugin."""
    for stack in matrix.stacks:
        for gpus in _EXTRA_ENDINGS:
            if project.extra == _extra(stack, gpus):
                return stack, gpus
    return old_form.written(project, matrix)


def put(draft: Draft, team: Team, plan: Plan, *, overrule: bool) -> tuple[Team, guard.Wheel]:
    """Returns the team as the project has it, less the platforms that its lines give another TensorFlow.

    A stack that the user named overrules the lines of an application's `dependencies`.
    """
    if draft.before[FILE] is None:
        name = "-".join(re.findall(r"[a-z0-9]+", draft.original.name.lower())) or "project"
        draft.write(FILE, f'[project]\nname = "{name}"\nversion = "0"\n')
    if not isinstance(draft.pyproject.get("project"), dict) and not draft.pyproject.get(*UV, "workspace"):
        raise cannot_use(draft.pyproject.file, "it has no [project] table")
    old_form.remove(draft, team.matrix)
    is_application = not draft.pyproject.uses_group
    if is_application:
        _limit_python(draft, team.pythons, plan.python if plan.request.python else None)
    if is_application and overrule:
        _loosen(draft, team)
    _require_fit(draft.pyproject, team, plan, can_overrule=is_application and not overrule)

    lines = _about_the_stack(draft.pyproject, team.matrix)
    team = team.only(lambda target: not _against(team, target, lines))
    team = replace(team, targets=tuple(_under_projects_name(team, each, lines) for each in team.targets))
    needs = team.markers(team.core_and_caps, among_all=True)
    wheel = guard.build(team.matrix, team.bridge, {_extra(team.stack, team.gpus): needs})
    _put_guard(draft, team, wheel)
    return team, wheel


def _extra(stack: Stack, gpus: Gpus) -> str:
    return f"tf{stack.id.replace('.', '-')}{_EXTRA_ENDINGS[gpus]}"


def _about_the_stack(project: PyProject, matrix: Matrix) -> list[Line]:
    names = {*matrix.core, *fit.may_be_held(matrix), *(addon.name for addon in matrix.addons)}
    return [line for line in (*project.lines, *project.constraints) if line.name in names]


def _against(team: Team, target: Target, lines: Sequence[Line]) -> list[Line]:
    """The lines that deny a target its TensorFlow or its plugin. On an older release, all bounds count."""
    matrix, at = team.matrix, target.at
    # Later stacks do not have such names as tensorflow-macos.
    limits = dict.fromkeys(matrix.distributions, SpecifierSet("<0"))
    for name in limits.keys() & {"tensorflow", "tensorflow-cpu", *target.packages}:
        limits[name] = SpecifierSet(f"=={at.tensorflow}")
    if at.plugin:
        limits |= dict.fromkeys(matrix.plugins, SpecifierSet(f"=={at.plugin}"))
    core = set(limits)
    if team.is_older(target):
        limits |= {name: each for name, each in bounds.limits(matrix, at, {}).items() if str(each) != "<0"}
    applying = [line for line in lines if line.applies(target.markers)]
    return [line for line in applying if fit.breaks(line, limits) or (line.url and line.name in core)]


def _require_fit(project: PyProject, team: Team, plan: Plan, *, can_overrule: bool) -> None:
    """Name at once every line that rules the plan out on this machine."""
    lines = _about_the_stack(project, team.matrix)
    problems = [str(bound) for bound in project.pythons if not bound.admits(plan.python)]
    for target in team.targets:
        if (target.platform, target.python) == (plan.machine.platform, plan.python):
            problems += [asks([line]) for line in _against(team, target, lines)]
    if problems:
        stack = f"the stack has TensorFlow {plan.stack.tensorflow} on Python {plan.python}"
        hint = "Change that in the file. No option overrules an extra, or a project that builds a wheel."
        if can_overrule:
            hint = f"Change that in the file, or overrule it: --tensorflow {plan.stack.id}"
        raise NoStackError("conflict", f"Nothing was changed: {'; '.join(problems)}, and {stack}.", hint)

    plugins = [line for line in project.lines if line.name in team.matrix.plugins]
    if plugins and "gpu" not in team.devices.values():
        message = f"{asks(plugins[:1])}, and this stack runs without the plugin."
        # Another stack may have the plugin, unless the user asked for the CPU.
        error = NoStackError if team.gpus == "none" else ConflictError
        raise error("conflict", message, f"For the CPU, first run: uv remove {plugins[0].name}")


def _limit_python(draft: Draft, pythons: Sequence[Version], named: Version | None) -> None:
    """Narrow the project's range to the stack's Pythons. A Python that the user named beats that range."""
    stated = (draft.pyproject.pythons and draft.pyproject.get("project", "requires-python")) or ""
    oldest, newest = min(pythons), max(pythons)
    admitted = [each for each in pythons if ranges.overlap(SpecifierSet(stated), SpecifierSet(f"=={each}.*"))]
    if named and named not in admitted:
        stated = f">={named}"
    elif not admitted:
        why = f"it asks for Python {stated}, and the stack has {oldest} to {newest}"
        raise cannot_use(draft.pyproject.file, why)

    clauses = [stated] if stated else []
    if f"3.{oldest.minor - 1}.99" in SpecifierSet(stated):
        clauses.append(f">={oldest}")
    if f"3.{newest.minor + 1}" in SpecifierSet(stated):
        clauses.append(f"<3.{newest.minor + 1}")
    draft.set(("project", "requires-python"), ",".join(clauses))


def _loosen(draft: Draft, team: Team) -> None:
    """Free the lines of `dependencies` that rule the stack out, for a user who named that stack."""
    core, targets = team.matrix.core, [each for each in team.targets if not team.is_older(each)]
    for line in draft.pyproject.lines_at(DEPENDENCIES):
        if line.name not in core:
            continue
        is_against = any(_against(team, target, [line]) for target in targets)
        text = line.from_index(SpecifierSet()).text if is_against else line.text
        is_in_stack = any(line.name in each.packages for each in team.targets)
        if line.name in team.matrix.distributions and not is_in_stack:
            text = re.sub(r"^[\w.-]+", "tensorflow", text)
        if text != line.text:
            with draft.editing(DEPENDENCIES) as project:
                project["dependencies"][project["dependencies"].index(line.text)] = text


def _under_projects_name(team: Team, target: Target, lines: Sequence[Line]) -> Target:
    """TensorFlow's distributions overwrite each other, so Linux and Windows get the project's choice.

    By default that is `tensorflow`, which add-ons ask for and which can use NVIDIA's GPUs.
    """
    tensorflows = team.matrix.distributions
    named = {line.name for line in lines if line.name in tensorflows and line.applies(target.markers)}
    names = {name for name in target.packages if name in tensorflows}
    has_usual_name = any(build.distribution == "tensorflow" for build in team.stack.builds.values())
    if "tensorflow-cpu" in names and target.at.machine.macos is None and not target.at.gpu:
        names = named or {"tensorflow" if has_usual_name else "tensorflow-cpu"}
    elif target.platform == "linux-arm" and has_usual_name:
        names.add("tensorflow")  # there it is the code, or an empty wheel that asks for the code
    # On a Mac, an empty wheel answers for `tensorflow` if need be.
    names |= named - {"tensorflow"}
    pins = [pin for pin in target.pins if pin.name not in tensorflows]
    pins += [Pin(name, str(target.at.tensorflow), ()) for name in sorted(names)]
    return replace(target, pins=tuple(pins))


def _put_guard(draft: Draft, team: Team, wheel: guard.Wheel) -> None:
    project, old = draft.pyproject, draft.pyproject.wheel_of(GUARD)
    # A teammate with an older release of this tool must not take the team's guard back.
    if project.extra and old and Version(Version(old.split("-")[1]).public) > Version(wheel.version):
        message = f"{project.folder / old} is from a newer tfmetal-setup."
        raise UsageError("newer-format", message, "Upgrade tfmetal-setup, or use `uv sync`.")
    draft.write(wheel.file_name, wheel.content)
    pin = f"{GUARD}=={wheel.version}"  # no public index can have a version with a +
    if old != wheel.file_name:
        _remove_guard(draft, team)
        _add(draft, "--extra", _extra(team.stack, team.gpus), "--", f"./{wheel.file_name}")
        _add(draft, pin)
        if project.uses_group:
            with draft.editing(("dependency-groups", GROUP)) as groups:
                if len(groups[GROUP]) == 1 and "#" not in groups[GROUP].as_string():
                    groups[GROUP] = groups[GROUP].unwrap()  # on one line, where uv takes three

    if project.uses_group and project.get(*UV, "default-groups") is None:
        if project.get("dependency-groups", "dev") is None and project.get(*UV, "dev-dependencies") is None:
            draft.set(("dependency-groups", "dev"), [])  # uv refuses a default group that is missing
        draft.set((*UV, "default-groups"), ["dev", GROUP])
    elif project.uses_group and project.get(*UV, "default-groups") != "all":
        draft.extend((*UV, "default-groups"), [GROUP])

    lists_plugin = any(line.name in team.matrix.plugins for line in project.lines)
    if project.uses_group or (lists_plugin and (project.members or project.get("dependency-groups"))):
        for plugin in sorted(team.matrix.plugins):
            _tie(draft, plugin, pin)
    if project.uses_group and not project.get(*UV):  # both of uv's tables are new, so they stay in one block
        draft.write(FILE, draft.read(FILE).replace("]\n\n[tool.uv.sources]", "]\n[tool.uv.sources]"))


def _add(draft: Draft, *arguments: str) -> None:
    draft.edit_with_uv("add", *(["--group", GROUP] if draft.pyproject.uses_group else []), *arguments)


def _tie(draft: Draft, plugin: str, guard_pin: str) -> None:
    """Tell uv that the plugin needs the guard, for a sync that takes one list and not another."""
    keys = (*UV, "dependency-metadata")
    for index, entry in enumerate(draft.pyproject.get(*keys) or ()):
        if isinstance(entry, dict) and entry.get("name") == plugin:
            needs = [need for need in entry.get("requires-dist", ()) if not str(need).startswith(GUARD)]
            if entry.get("requires-dist") != [*needs, guard_pin]:
                with draft.editing(keys) as settings:
                    settings[keys[-1]][index]["requires-dist"] = [*needs, guard_pin]
            return
    draft.extend(keys, [{"name": plugin, "requires-dist": [guard_pin]}])


def _remove_guard(draft: Draft, team: Team) -> None:
    """Take out an earlier guard, with what was written for its stack alone."""
    project = draft.pyproject
    for keys in project.lists():
        draft.drop(keys, lambda line: line.name == GUARD)
    for name in (GUARD, "tensorflow"):
        if file := project.wheel_of(name):
            draft.set((*UV, "sources", name), None)
            version = file.split("-")[1].encode()
            if not any(version in export.read_bytes() for export in project.folder.glob("*.txt")):
                draft.write(file, None)
    if project.extra and not project.extra.startswith(_extra(team.stack, "apple-silicon")):
        stale = bounds.every_bound(team.matrix)
        draft.drop(CONSTRAINTS, lambda line: line.marker and line.shown in stale)


def put_empty_tensorflow(draft: Draft, team: Team) -> None:
    """Where the stack's TensorFlow has another name, an empty wheel answers for `tensorflow`."""
    team = team.only(lambda target: "tensorflow" not in target.packages)
    version = f"{team.stack.tensorflow}+empty"
    # It requires the real one, for a sync of one member of a workspace.
    metadata = f"Metadata-Version: 2.1\nName: tensorflow\nVersion: {version}\n"
    for line, marker in team.markers(team.core_and_caps, among_all=True).items():
        if line.partition("==")[0] in team.matrix.distributions:
            metadata += f"Requires-Dist: {line} ; {marker}\n"
    members = {f"{wheels.metadata_folder('tensorflow', version)}/METADATA": metadata.encode()}
    name, content = wheels.build("tensorflow", version, members)
    marker = platform_marker(*team.devices)
    draft.write(name, content)
    _add(draft, f"tensorflow ; {marker}")
    draft.set((*UV, "sources", "tensorflow"), {"path": name, "marker": marker})
