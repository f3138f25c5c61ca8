"""Add the user's packages to a project, and remove them."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tfmetal_setup.errors import UsageError
from tfmetal_setup.install import mirror
from tfmetal_setup.install.project.draft import Draft
from tfmetal_setup.install.project.pyproject import GROUP, UV, Keys, PyProject
from tfmetal_setup.matrix import bounds
from tfmetal_setup.planning.plan import Plan
from tfmetal_setup.planning.requirements import Line
from tfmetal_setup.util import addresses, files


def to_add(project: PyProject, plan: Plan) -> list[str]:
    """The lines that the command was asked for, as the project is to list them. Raises for a bad one."""
    asked, matrix = plan.request.packages, plan.matrix
    if asked.sources or any(line.hashes for line in asked.lines):
        message = f"{project.file} cannot take index options or hashes from another file."
        raise UsageError("bad-requirements", message, "Add those packages with `uv add`, then leave out -r.")
    markers, core = plan.machine.markers(plan.python), matrix.core
    for_others = [line for line in asked.lines if not line.applies(markers)]
    lines = [line for line in (*plan.wanted.lines, *for_others) if line.name not in core]

    for line in (*lines, *plan.wanted.constraints):
        if addresses.clean(line.text) != line.text:
            message = f"{line.shown} holds a login or a token, which would be written into {project.file}."
            hint = "Move it from the address to ~/.netrc. If it is no secret, use `uv add`."
            raise UsageError("bad-requirements", message, hint)
    if any(line.name and not line.url for line in lines):
        _require_no_source_of_pips(project)
    companions = bounds.companions(matrix, plan.situation, {line.name for line in lines})
    return [*(_relative(line, project.folder) for line in lines), *companions]


def add(draft: Draft, lines: Sequence[str]) -> None:
    """Add the user's packages to `dependencies`, or to the guard's group if there is no such list."""
    if lines:
        group = [] if draft.pyproject.has_dependencies else ["--group", GROUP]
        file = files.write_lines(draft.folder / ".tfmetal-lines", lines)
        # A folder inside the project is added as a path, and not made a member.
        draft.edit_with_uv("add", *group, "--no-workspace", "--requirements", file)


def remove(draft: Draft, names: Collection[str]) -> None:
    """Take these packages out of each of the root's lists."""
    project = draft.pyproject
    for keys in project.lists():
        if listed := sorted({line.name for line in project.lines_at(keys) if line.name in names}):
            draft.edit_with_uv("remove", *_options_for(keys), *listed)


def _options_for(keys: Keys) -> list[str]:
    """How uv's commands name the list at these keys."""
    if option := {"optional-dependencies": "--optional", "dependency-groups": "--group"}.get(keys[-2]):
        return [option, keys[-1]]
    return ["--dev"] if keys[0] == "tool" else []


def _relative(line: Line, folder: Path) -> str:
    """A path as a teammate's clone has it too."""
    words = line.text.split()
    address = line.url or next((word for word in words if word.startswith("file:")), "")
    if not address.startswith("file:"):
        return line.text
    path = os.path.relpath(unquote(urlsplit(address).path), folder)
    return line.text.replace(address, path if path.startswith("../") else f"./{path}")


def _require_no_source_of_pips(project: PyProject) -> None:
    """A project does not read pip's settings, so a private name would get a stranger's package."""
    of_pip = [source for source in mirror.extra_sources() if "://" in source]
    if main_index := mirror.from_pip().get("UV_DEFAULT_INDEX"):
        of_pip.append(f"--index-url {main_index}")
    settings = project.table(*UV)
    has_own = not {"index", "index-url", "extra-index-url", "find-links"}.isdisjoint(settings)
    of_uv = os.environ.get("UV_INDEX") or os.environ.get("UV_FIND_LINKS")
    if of_pip and not (has_own or of_uv or (project.folder / "uv.toml").exists()):
        message = f"pip is set to use {of_pip[0]}, and {project.file} names no index."
        hint = "Add those packages with `uv add`, with `--index URL` if they are private. Then run `create`."
        raise UsageError("bad-requirements", message, hint)
