"""`export --format pyproject`: the edit that `create` makes to a uv project, with no lock and no install."""

from pathlib import Path

from tfmetal_setup.errors import UsageError
from tfmetal_setup.install import project, pythons
from tfmetal_setup.install.project import draft, packages, stack
from tfmetal_setup.install.project.pyproject import FILE
from tfmetal_setup.install.team import Team
from tfmetal_setup.machine import detect
from tfmetal_setup.planning.plan import Plan
from tfmetal_setup.util import addresses
from tfmetal_setup.util.logs import logger


def edit(
    plan: Plan, team: Team, lines: list[str], file: Path, *, overrule: bool
) -> tuple[str, list[Path], Team]:
    """Returns the file's text without secrets, the files that were written, and the team as it has it."""
    if file.name != FILE:
        raise UsageError("bad-path", f"uv reads no project from {file.name}.", f"Name it {FILE}.")
    if project.manager_of(file.parent) == "poetry":
        message = f"{file} is a Poetry project, and Poetry does not read uv's settings."
        raise UsageError("bad-project", message, "Use --format poetry.")
    if lines:  # their versions may not suit the older release that an Intel Mac would get
        team = team.only(lambda target: target.at.tensorflow == plan.stack.tensorflow)

    # uv edits a project only with a Python that the project admits.
    python, _ = pythons.find(detect(), plan.pythons)
    with draft.of(file.parent, python) as copy:
        team, _ = stack.put(copy, team, plan, overrule=overrule)
        # With no lock, it is not known whether an add-on will ask for `tensorflow`.
        if any(each.at.machine.macos and "tensorflow" not in each.packages for each in team.targets):
            stack.put_empty_tensorflow(copy, team)
        listed = {line.name for line in copy.pyproject.lines}
        packages.add(copy, [line for line in lines if line.partition("==")[0] not in listed])
        made = copy.edit()
    if difference := made.difference():
        logger.warning("%s", difference)
    made.write()
    written = [file.parent / name for name in made.after if name == FILE or name.endswith(".whl")]
    return addresses.clean(made.after[FILE].decode()), written, team
