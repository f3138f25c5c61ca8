"""`export`: write a stack, or what an environment holds, for an installer. The guard goes beside it."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Unpack, get_args

from tfmetal_setup import settings
from tfmetal_setup.commands.export import requirements, snapshot
from tfmetal_setup.environment import receipt
from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.errors import UsageError, reporting
from tfmetal_setup.install import project, pythons, transaction
from tfmetal_setup.install.backends.uv_project import UvProject
from tfmetal_setup.install.project import advice, draft, stack
from tfmetal_setup.install.project import packages as project_packages
from tfmetal_setup.install.project.pyproject import FILE
from tfmetal_setup.install.team import Team, installed_stack
from tfmetal_setup.machine import Device, Machine, describe, detect
from tfmetal_setup.matrix import load
from tfmetal_setup.planning import request
from tfmetal_setup.planning.choice import choose
from tfmetal_setup.planning.plan import Plan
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

    with reporting():
        if env is None:
            chosen, machine = settings.gather(**options), describe(macos, chip)
            if format == "pyproject" and file:
                return _choose_for_project(chosen, machine, file)
            matrix = load(chosen.matrix)
            plan = choose(machine, replace(request.read(chosen, machine, matrix), is_for_team=True), matrix)
            return _write(plan, None, format, file, folder, force=force)

        _refuse_choices({**options, "macos": macos, "chip": chip})
        with transaction.reading(env) as found:
            inventory = Inventory(
                found, describe(None, None), receipt.matrix_for(found.root, options.get("matrix"))
            )
            snapshot.warn_of_conflicts(inventory)
            return _write(installed_stack(inventory), inventory, format, file, folder, force=force)


def _check_format(format: str, output: object) -> None:
    if format == "constraints":
        message = (
            "There is no constraints format, because uv would install the plugin from it without the guard."
        )
        hint = "Make an environment with your packages, then run: tfmetal-setup export ENV -o FILE"
        raise UsageError("bad-request", message, hint)
    settings.check_choice("format", format, get_args(Format))
    if format in ("poetry", "pipenv") and output is not None:
        message = f"The {format} format is lines to add to the project's own file, so it has no output file."
        raise UsageError("bad-request", message, "Run it in the project's folder, without -o.")


def _refuse_choices(options: dict[str, object]) -> None:
    given = [name for name, value in options.items() if value and name != "matrix"]
    if given:
        message = f"An environment is exported as it is, so {', '.join(given)} cannot be chosen."
        raise UsageError("bad-request", message, "Leave out the environment, or those options.")


def _write(
    plan: Plan,
    inventory: Inventory | None,
    format: Format,
    file: Path | None,
    folder: Path,
    *,
    force: bool,
) -> Export:
    """The text is worked out first, so that a refusal leaves nothing behind."""
    is_snapshot = inventory and format == "requirements"
    team = Team.for_plan(plan, plan.python if is_snapshot else None)
    packages = snapshot.requirement_lines(inventory, plan) if inventory and format != "requirements" else []
    if format == "pyproject":
        assert file
        if packages:  # their versions may not suit the older release that an Intel Mac would get
            team = team.only(lambda target: target.at.tensorflow == plan.stack.tensorflow)
        return _edit_project(plan, team, packages, file, overrule=True)

    written = []
    wheels: dict[str, bytes] = {}
    if format == "poetry":
        text = advice.for_poetry(team, packages)
    elif format == "pipenv":
        text = advice.for_pipenv(team, plan, packages)
    else:
        direct: list[str] = []
        if file:  # a refusal comes before the slow look-ups
            requirements.replacing(file, "", force=force)
        if inventory:
            team, direct, wheels = snapshot.take(inventory, plan, folder)
        else:  # a team's matrix may have no lock for Windows, and without an environment this uses no network
            team = team.only(lambda target: target.has_hashes)
        text = requirements.text(team, direct)
        if variables := addresses.variables_in(text):
            logger.warning(
                "Parts of addresses may be secret, so set %s to those before you install the export",
                " and ".join(variables),
            )
        if file:
            text, may_hold_edits = requirements.replacing(file, text, force=force)
            if may_hold_edits:
                written.append(_set_aside(file))

    if team.guard_wheel:
        written.append(team.guard_wheel.save(folder))
    for name, content in wheels.items():
        files.write(folder / name, content)
        written.append(folder / name)
    if file:
        files.write(file, text)
        written.insert(0, file)
    return Export(plan, text, tuple(written), team.devices)


def _choose_for_project(chosen: Settings, machine: Machine, file: Path) -> Export:
    owner = project.Project(file.parent, "uv")
    backend = UvProject(file.parent / ".venv", machine, load(chosen.matrix), chosen, None, owner)
    plan = backend.plan()
    team = backend.team_for(plan)
    return _edit_project(plan, team, [], file, overrule=bool(chosen.tensorflow))


def _edit_project(plan: Plan, team: Team, packages: list[str], file: Path, *, overrule: bool) -> Export:
    """The edit that `create` makes, with no lock and no install."""
    if file.name != FILE:
        raise UsageError("bad-path", f"uv reads no project from {file.name}.", f"Name it {FILE}.")
    if project.manager_of(file.parent) == "poetry":
        message = f"{file} is a Poetry project, and Poetry does not read uv's settings."
        raise UsageError("bad-project", message, "Use --format poetry.")

    # uv edits a project only with a Python that the project admits.
    python, _ = pythons.find(detect(), plan.pythons)
    with draft.of(file.parent, python) as copy:
        team, _ = stack.put(copy, team, plan, overrule=overrule)
        # With no lock, it is not known whether an add-on will ask for `tensorflow`.
        if any(each.at.machine.macos and "tensorflow" not in each.packages for each in team.targets):
            stack.put_empty_tensorflow(copy, team)
        listed = {line.name for line in copy.pyproject.lines}
        project_packages.add(copy, [line for line in packages if line.partition("==")[0] not in listed])
        edit = copy.edit()
    if difference := edit.difference():
        logger.warning("%s", difference)
    edit.write()
    written = [file.parent / name for name in edit.after if name == file.name or name.endswith(".whl")]
    return Export(plan, addresses.clean(edit.after[file.name].decode()), tuple(written), team.devices)


def _set_aside(file: Path) -> Path:
    copy = files.unused_old_name(file)
    shutil.copy2(file, copy)
    logger.warning("%s may have been edited since it was exported. The old one is now %s", file, copy)
    return copy
