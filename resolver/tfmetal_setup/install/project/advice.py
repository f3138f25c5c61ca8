"""The lines that put a stack and its guard into a Poetry or a Pipenv project."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import tomlkit
from packaging.markers import Marker
from packaging.requirements import Requirement

from tfmetal_setup.environment import guard
from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.errors import UsageError
from tfmetal_setup.install.project import Project
from tfmetal_setup.install.project.pyproject import GROUP
from tfmetal_setup.install.team import Team, installed_stack
from tfmetal_setup.matrix.lock import platform_marker
from tfmetal_setup.planning.plan import Plan
from tfmetal_setup.util.logs import logger


def advise(project: Project, inventory: Inventory) -> None:
    """Give the lines that keep the stack and the guard in the environment, until the project has them."""
    try:
        plan = installed_stack(inventory)
    except UsageError as error:
        logger.debug("No lines for %s: %s", project.file, error.message)
        return
    team = Team.for_plan(plan)
    text = project.file.read_text(encoding="utf-8", errors="replace")
    wheel = team.guard_wheel
    if f"=={team.stack.tensorflow}" in text and (wheel is None or wheel.file_name in text):
        return
    if wheel:
        wheel.save(project.folder)
    advice = lines(project.manager, team, plan)
    manager = project.manager.capitalize()
    logger.warning("%s will undo this unless %s says the same:\n\n%s", manager, project.file, advice)


def lines(manager: str, team: Team, plan: Plan, packages: Sequence[str] = ()) -> str:
    return _for_poetry(team, packages) if manager == "poetry" else _for_pipenv(team, plan, packages)


def _for_poetry(team: Team, packages: Sequence[str]) -> str:
    """A group of its own, which Poetry installs by default and leaves out of the published package."""
    entries = _entries(team, packages)
    # There Poetry finds no such release, and says so. It must not install the project without a TensorFlow.
    for platform in team.other_platforms:
        entry = _inline("version", f"=={team.stack.tensorflow}", platform_marker(platform))
        entries["tensorflow"].append(entry)
    if team.guard_wheel:
        entries[guard.NAME] = [_inline("path", team.guard_wheel.file_name, team.guard_marker)]

    table = tomlkit.table()
    for name, choices in entries.items():
        if len(choices) == 1:
            table[name] = choices[0]
        else:
            table[name] = tomlkit.array().multiline(True)
            table[name].extend(choices)
    heading = _heading(team, "pyproject.toml", "poetry lock && poetry install")
    return f"{heading}[tool.poetry.group.{GROUP}.dependencies]\n{table.as_string()}"


def _for_pipenv(team: Team, plan: Plan, packages: Sequence[str]) -> str:
    """A Pipfile has one entry for a name. Where platforms differ, the machine that asked gets its own."""
    here = plan.machine.markers(plan.python)
    table = tomlkit.table()
    for name, choices in _entries(team, packages).items():
        fitting = [each for each in choices if "markers" in each and Marker(each["markers"]).evaluate(here)]
        table[name] = (fitting or choices)[0]
    if team.guard_wheel:
        table[guard.NAME] = _inline("file", f"./{team.guard_wheel.file_name}", team.guard_marker)
    return _heading(team, "[packages] in the Pipfile", "pipenv install") + table.as_string()


def _heading(team: Team, place: str, command: str) -> str:
    lines = [
        f"# Add this to {place}, in place of any other line for TensorFlow or its plugin.",
        f"# It needs Python {team.pythons[0]} to {team.pythons[-1]}. Then run: {command}",
    ]
    if team.guard_wheel:
        lines.append("# Keep the guard's wheel beside that file, and commit it.")
    return "".join(f"{line}\n" for line in lines)


def _entries(team: Team, packages: Sequence[str]) -> dict[str, list[Any]]:
    entries = defaultdict(list)
    for line, marker in team.markers(team.core_and_caps).items():
        requirement = Requirement(line)
        entries[requirement.name].append(_inline("version", str(requirement.specifier) or "*", marker))
    for line in packages:
        requirement = Requirement(line)
        entry = _inline("version", str(requirement.specifier), str(requirement.marker or ""))
        entries[requirement.name] = [entry]
    return entries


def _inline(key: str, value: str, marker: str) -> Any:
    entry = tomlkit.inline_table()
    entry[key] = value
    if marker:
        entry["markers"] = _by_platform_system(marker)
    return entry


def _by_platform_system(marker: str) -> str:
    """TensorFlow's own markers use platform_system, and Poetry cannot tell that sys_platform rules them out.

    It would look for tensorflow-intel, which is for Windows, and which some releases lack.
    """
    systems = {"darwin": "Darwin", "linux": "Linux", "win32": "Windows"}
    for name, system in systems.items():
        marker = marker.replace(f"sys_platform == '{name}'", f"platform_system == '{system}'")
    return marker
