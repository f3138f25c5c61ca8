"""`export`: write a stack, or what an environment holds, for an installer. The guard goes beside it."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Unpack, get_args

from tfmetal_setup import settings
from tfmetal_setup.commands.export import requirements
from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.errors import UsageError, reporting
from tfmetal_setup.install.team import Team, installed_stack
from tfmetal_setup.machine import Device, Machine, describe
from tfmetal_setup.matrix import load
from tfmetal_setup.planning import request
from tfmetal_setup.planning.choice import choose
from tfmetal_setup.planning.plan import Plan
from tfmetal_setup.redaction import brief
from tfmetal_setup.settings import Options, Settings, StrPath
from tfmetal_setup.util import addresses, files
from tfmetal_setup.util.logs import logger

Format = Literal["requirements", "pyproject", "poetry", "pipenv"]


@dataclass(frozen=True)
class Export:
    plan: Plan
    text: str
    files: tuple[Path, ...]  # all that was written
    devices: dict[str, Device]  # what each platform gets from it


def export(
    output: StrPath | None = None,
    *,
    env: StrPath | None = None,
    format: Format = "requirements",
    force: bool = False,
    macos: str | None = None,
    chip: str | None = None,
    **options: Unpack[Options],
) -> Export:
    """Write the stack that `plan` chooses, or what `env` holds. Without `output`, the text is only returned.

    The pyproject format always edits a file, by default the pyproject.toml in the current folder.
    """
    _check_format(format, output)
    settings.check_flags(force=force)
    if format == "pyproject" and output is None:
        output = "pyproject.toml"
    file = None if output is None else files.absolute(output).resolve()
    folder = file.parent if file else files.current_folder()
    if not folder.is_dir():
        raise UsageError("bad-path", f"There is no folder {folder}.", "Make it, or choose another place.")
    if file and file.exists() and not file.is_file():
        hint = "Give the name of a file. For standard output, leave out -o."
        raise UsageError("bad-path", f"{output} is not a regular file.", hint)

    with reporting(), contextlib.ExitStack() as reading:
        # Each format's modules are imported for it alone, as they take longer to load than to run.
        inventory, lines = None, []
        if env is not None:
            from tfmetal_setup.commands.export import snapshot

            _refuse_choices({**options, "macos": macos, "chip": chip})
            inventory = reading.enter_context(snapshot.opened(env, options.get("matrix")))
            plan = installed_stack(inventory)
            team = Team.for_plan(plan, plan.python if format == "requirements" else None)
            lines = [] if format == "requirements" else snapshot.requirement_lines(inventory, plan)
        else:
            chosen = settings.gather(**options)
            plan, team = _choose(chosen, describe(macos, chip), folder if format == "pyproject" else None)

        if format == "pyproject" and file:
            from tfmetal_setup.commands.export import pyproject

            overrule = env is not None or bool(chosen.tensorflow)
            text, written, team = pyproject.edit(plan, team, lines, file, overrule=overrule)
        elif format == "requirements":
            text, written, team = _write_requirements(plan, team, inventory, file, folder, force=force)
        else:
            from tfmetal_setup.install.project import advice

            text = advice.lines(format, team, plan, lines)
            written = [team.guard_wheel.save(folder)] if team.guard_wheel else []
    return Export(plan, text, tuple(written), team.devices)


def _choose(chosen: Settings, machine: Machine, project: Path | None) -> tuple[Plan, Team]:
    """The best stack for a team, or for the uv project in this folder."""
    matrix = load(chosen.matrix)
    if project is None:
        plan = choose(machine, replace(request.read(chosen, machine, matrix), is_for_team=True), matrix)
        return plan, Team.for_plan(plan)

    from tfmetal_setup.install.backends.uv_project import UvProject
    from tfmetal_setup.install.project import Project

    backend = UvProject(project / ".venv", machine, matrix, chosen, None, Project(project, "uv"))
    plan = backend.plan()
    return plan, backend.team_for(plan)


def _check_format(format: str, output: object) -> None:
    if format not in get_args(Format):
        hint = f"Choose from {', '.join(get_args(Format))}."
        raise UsageError("bad-request", f"There is no format {brief(format)}.", hint)
    if format in ("poetry", "pipenv") and output is not None:
        message = f"The {format} format is lines to add to the project's own file, so it has no output file."
        raise UsageError("bad-request", message, "Run it in the project's folder, without -o.")


def _refuse_choices(options: dict[str, object]) -> None:
    given = [name for name, value in options.items() if value and name != "matrix"]
    if given:
        message = f"An environment is exported as it is, so {', '.join(given)} cannot be chosen."
        raise UsageError("bad-request", message, "Leave out the environment, or those options.")


def _write_requirements(
    plan: Plan, team: Team, inventory: Inventory | None, file: Path | None, folder: Path, *, force: bool
) -> tuple[str, list[Path], Team]:
    """The text is worked out first, so that a refusal leaves nothing behind."""
    direct: list[str] = []
    wheels: dict[str, bytes] = {}
    if file:  # a refusal comes before the slow look-ups
        requirements.replacing(file, "", force=force)
    if inventory:
        from tfmetal_setup.commands.export import snapshot

        team, direct, wheels = snapshot.take(inventory, plan, team, folder)
    else:  # a team's matrix may have no lock for Windows, and without an environment this uses no network
        team = team.only(lambda target: target.has_hashes)
    text = requirements.text(team, direct)
    for variable in addresses.variables_in(text):
        logger.warning("A part of an address may be secret, so set %s to it before you install", variable)

    written = []
    if file:
        text = requirements.replacing(file, text, force=force)
    if team.guard_wheel:
        written.append(team.guard_wheel.save(folder))
    for name, content in wheels.items():
        files.write(folder / name, content)
        written.append(folder / name)
    if file:
        files.write(file, text)
        written.insert(0, file)
    return text, written, team
