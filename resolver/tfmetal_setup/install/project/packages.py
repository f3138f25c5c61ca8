"""Add the user's packages to a project, and remove them."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from tfmetal_setup.errors import NoStackError, UsageError
from tfmetal_setup.install import mirror, uv
from tfmetal_setup.install.project import table
from tfmetal_setup.install.project.draft import Draft
from tfmetal_setup.install.project.editing import FILE, as_line, read, run_uv
from tfmetal_setup.install.project.listing import GROUP, Listing
from tfmetal_setup.install.project.pyproject import put_constraints
from tfmetal_setup.matrix import bounds
from tfmetal_setup.planning.planner import Plan
from tfmetal_setup.planning.remainder import on_top_of
from tfmetal_setup.planning.requirements import Line, Requirements, asks
from tfmetal_setup.util import addresses, files


def to_add(found: Listing, asked: Requirements, plan: Plan) -> list[str]:
    """The lines that the command was asked for, as the project is to list them. Raises for a bad one."""
    file, matrix = found.folder / FILE, plan.matrix
    if asked.sources or any(line.hashes for line in asked.lines):
        message = f"{file} cannot take index options or hashes from another file."
        raise UsageError("bad-requirements", message, "Add those packages with `uv add`, then leave out -r.")
    markers = plan.machine.markers(plan.python)
    for_others = [line for line in asked.lines if not line.applies(markers)]
    lines = [line for line in (*plan.wanted.lines, *for_others) if line.name not in bounds.core(matrix)]

    for line in lines:
        if addresses.clean(line.text) != line.text:
            message = f"{line.shown} holds a login or a token, which would be written into {file}."
            hint = "Move it from the address to ~/.netrc. If it is no secret, use `uv add`."
            raise UsageError("bad-requirements", message, hint)
    if any(line.name and not line.url for line in lines):
        _require_no_source_of_pips(found)
    companions = bounds.companions(matrix, plan.situation, {line.name for line in lines})
    return [*(_relative(line, found.folder) for line in lines), *companions]


def require_same_tensorflow(found: Listing, asked: Requirements, plan: Plan) -> None:
    for line in on_top_of(asked, plan.matrix, plan.situation, plan.packages).lines:
        if line.name in plan.matrix.distributions:
            message = f"Nothing was changed: {asks([line])}, and {found.folder / FILE} has {plan.stack.id}."
            hint = "To move the project to another TensorFlow, use `upgrade` with --tensorflow."
            raise NoStackError("conflict", message, hint)


def add(draft: Draft, lines: Sequence[str], constraints: Sequence[str] = ()) -> None:
    """Add the user's packages to `dependencies`, or to the guard's group if a build backend lists those."""
    document = read(draft).document
    has_list = "project" in document and "dependencies" not in document["project"].get("dynamic", ())
    options: list[uv.Argument] = [] if has_list else ["--group", GROUP]
    options += ["--no-workspace"]  # a folder inside the project is added as a path, and not made a member
    scratch = draft.folder / ".tfmetal-lines"
    options += ["--requirements", files.write_lines(scratch, lines)]
    run_uv(draft, "add", *options)
    if constraints:
        put_constraints(draft, constraints)


def remove(draft: Draft, names: Iterable[str]) -> None:
    """Take these packages out of each of the root's lists."""
    document = read(draft).document
    places: list[tuple[list[str], Any]] = [([], table(document, "project").get("dependencies", []))]
    for option, tables in (
        ("--optional", ("project", "optional-dependencies")),
        ("--group", ("dependency-groups",)),
    ):
        places += [([option, key], entries) for key, entries in table(document, *tables).items()]
    for options, entries in places:
        if listed := sorted(
            {as_line(entry).name for entry in entries if isinstance(entry, str)} & set(names)
        ):
            run_uv(draft, "remove", *options, *listed)


def _relative(line: Line, folder: Path) -> str:
    """A path as a teammate's clone has it too."""
    words = line.text.split()
    address = line.url or next((word for word in words if word.startswith("file:")), "")
    if not address.startswith("file:"):
        return line.text
    path = os.path.relpath(unquote(urlsplit(address).path), folder)
    return line.text.replace(address, path if path.startswith("../") else f"./{path}")


def _require_no_source_of_pips(found: Listing) -> None:
    """A project does not read pip's settings, so a private name would get a stranger's package."""
    of_pip = [source for source in mirror.extra_sources() if "://" in source]
    if main_index := mirror.from_pip().get("UV_DEFAULT_INDEX"):
        of_pip.append(f"--index-url {main_index}")
    settings = table(found.document, "tool", "uv")
    has_own = not {"index", "index-url", "extra-index-url", "find-links"}.isdisjoint(settings)
    of_uv = os.environ.get("UV_INDEX") or os.environ.get("UV_FIND_LINKS")
    if of_pip and not (has_own or of_uv or (found.folder / "uv.toml").exists()):
        message = f"pip is set to use {of_pip[0]}, and {found.folder / FILE} names no index."
        hint = "Add those packages with `uv add`, with `--index URL` if they are private. Then run `create`."
        raise UsageError("bad-requirements", message, hint)
