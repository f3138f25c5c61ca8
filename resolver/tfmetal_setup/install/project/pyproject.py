"""Put a stack into a uv project, as one dependency: the guard's wheel, whose extra requires the stack."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import tomlkit
from packaging.version import Version

from tfmetal_setup.errors import UsageError
from tfmetal_setup.install import guard as guard_installer
from tfmetal_setup.install.project import listing, table
from tfmetal_setup.install.project.draft import Draft
from tfmetal_setup.install.project.editing import (
    as_line,
    drop_if_empty,
    editing,
    read,
    remove_entries,
    run_uv,
    uv_settings,
)
from tfmetal_setup.install.project.listing import GROUP, Listing
from tfmetal_setup.install.team import Target, Team
from tfmetal_setup.matrix import Matrix, Stack
from tfmetal_setup.matrix.lock import platform_marker
from tfmetal_setup.planning.requirements import GUARD
from tfmetal_setup.util import wheels

_EMPTY_WHEEL = re.compile(r"tensorflow-[\d.]+\+empty-py3-none-any\.whl")


def guard_wheel(team: Team) -> guard_installer.Wheel:
    markers = team.markers(team.core_and_caps, among_all=True)
    return guard_installer.build(
        team.matrix, team.bridge, {listing.extra_name(team.stack, team.gpus): markers}
    )


def put_guard(draft: Draft, team: Team, wheel: guard_installer.Wheel) -> None:
    found = read(draft)
    # A teammate with an older release of this tool must not take the team's guard back.
    if (
        found.extra
        and found.guard_file
        and Version(Version(found.guard_version).public) > Version(wheel.version)
    ):
        message = f"{found.folder / found.guard_file} is from a newer tfmetal-setup."
        raise UsageError("newer-format", message, "Upgrade tfmetal-setup, or use `uv sync`.")
    draft.write(wheel.file_name, wheel.content)
    pin = f"{GUARD}=={wheel.version}"  # no public index can have a version with a +
    with editing(draft) as document:
        if found.guard_file != wheel.file_name:
            _remove_stack(draft, document, found, team)
        if found.uses_group:
            _install_group_by_default(document)
        lists_plugin = any(line.name in team.matrix.plugins() for line in found.lines)
        if found.uses_group or (lists_plugin and (found.members or "dependency-groups" in document)):
            _tie_plugin_to_guard(document, team, pin)
    if found.guard_file != wheel.file_name:
        extra = listing.extra_name(team.stack, team.gpus)
        group = ["--group", GROUP] if found.uses_group else []
        run_uv(draft, "add", *group, "--extra", extra, "--", f"./{wheel.file_name}")
        run_uv(draft, "add", *group, pin)


def put_empty_tensorflow(draft: Draft, team: Team, targets: Sequence[Target]) -> None:
    """Where the stack's TensorFlow has another name, an empty wheel answers for `tensorflow`."""
    version = f"{team.stack.tensorflow}+empty"
    # It requires the real one, for a sync of one member of a workspace.
    metadata = f"Metadata-Version: 2.1\nName: tensorflow\nVersion: {version}\n"
    for line, marker in (
        replace(team, targets=tuple(targets)).markers(team.core_and_caps, among_all=True).items()
    ):
        if as_line(line).name in team.matrix.distributions:
            metadata += f"Requires-Dist: {line} ; {marker}\n"
    members = {f"{wheels.metadata_folder('tensorflow', version)}/METADATA": metadata.encode()}
    name, content = wheels.build("tensorflow", version, members)
    marker = platform_marker(*(target.platform for target in targets))
    draft.write(name, content)
    run_uv(draft, "add", *(["--group", GROUP] if read(draft).uses_group else []), f"tensorflow ; {marker}")
    with editing(draft) as document:
        source = tomlkit.inline_table()
        source.update(path=name, marker=marker)
        document["tool"]["uv"]["sources"]["tensorflow"] = source


def has_empty_tensorflow(found: Listing) -> bool:
    return bool(
        _EMPTY_WHEEL.fullmatch(str(table(found.document, "tool", "uv", "sources", "tensorflow").get("path")))
    )


def put_constraints(draft: Draft, lines: Iterable[str]) -> None:
    with editing(draft) as document:
        entries = uv_settings(document).setdefault("constraint-dependencies", tomlkit.array())
        entries.extend(line for line in lines if line not in entries)


def _remove_stack(draft: Draft, document: Any, found: Listing, team: Team) -> None:
    """Take out an earlier guard, with what was written for its stack alone."""
    for entries in listing.lists(document):
        remove_entries(entries, lambda line: line.name == GUARD)
    settings = table(document, "tool", "uv")
    if found.guard_file:
        del settings["sources"][GUARD]
        version = found.guard_version
        is_exported = any(version.encode() in file.read_bytes() for file in draft.original.glob("*.txt"))
        if not is_exported:
            draft.write(found.guard_file, None)
    if has_empty_tensorflow(found):
        draft.write(str(settings["sources"].pop("tensorflow")["path"]), None)
    if found.extra and not found.extra.startswith(listing.extra_name(team.stack, "apple-silicon")):
        stale = matrix_bounds(team.matrix, team.matrix.stacks)
        remove_entries(
            settings.get("constraint-dependencies", []), lambda line: line.marker and line.shown in stale
        )
        drop_if_empty(settings, "constraint-dependencies")


def _install_group_by_default(document: Any) -> None:
    settings = uv_settings(document)
    groups = document.setdefault("dependency-groups", tomlkit.table())
    groups.setdefault(GROUP, tomlkit.array())
    if "default-groups" not in settings:
        if "dev-dependencies" not in settings:  # uv refuses a default group that is missing
            groups.setdefault("dev", tomlkit.array())
        settings["default-groups"] = ["dev"]
    if settings["default-groups"] != "all" and GROUP not in settings["default-groups"]:
        settings["default-groups"].append(GROUP)


def _tie_plugin_to_guard(document: Any, team: Team, pin: str) -> None:
    """Tell uv that the plugin needs the guard, for a sync that takes one list and not another."""
    settings = uv_settings(document)
    for plugin in sorted(team.matrix.plugins()):
        entries = settings.setdefault("dependency-metadata", tomlkit.array())
        entry = next((each for each in entries if each.get("name") == plugin), None)
        if entry is None:
            entries.append(tomlkit.inline_table() if hasattr(entries, "multiline") else tomlkit.table())
            entry = entries[-1]
            entry["name"] = plugin
        needs = [need for need in entry.get("requires-dist", ()) if not need.startswith(GUARD)]
        if entry.get("requires-dist") != [*needs, pin]:
            entry["requires-dist"] = [*needs, pin]


def matrix_bounds(matrix: Matrix, stacks: Iterable[Stack]) -> set[str]:
    """Every bound that the matrix has for these stacks."""
    rules = {str(cap.require) for cap in matrix.caps}
    for addon in matrix.addons:
        rules.add(f"{addon.name}<0")
        for stack in stacks:
            rules.update(str(need) for need in addon.requirements(stack.tensorflow) if need.specifier)
    return rules
