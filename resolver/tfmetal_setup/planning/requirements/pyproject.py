"""pyproject.toml: the standard [project] table, with what uv and setuptools add to it."""

import functools
import glob
import os
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tfmetal_setup.planning.requirements import pip, pixi, tables
from tfmetal_setup.planning.requirements.collector import NAME_THE_LIST, Collector, Place
from tfmetal_setup.planning.requirements.tables import Table
from tfmetal_setup.util import schema


def read(collector: Collector, file: Path) -> None:
    document = schema.read_toml(file)
    place = Place.of(file)
    project = tables.table(document, "project")
    uses_poetry = bool(tables.table(document, "tool", "poetry"))
    pixi_tables = tables.table(document, "tool", "pixi")
    if pixi.is_manifest(document):
        pixi.read(collector, document, place)
        return
    if not (project or uses_poetry or pixi_tables or "dependency-groups" in document):
        raise ValueError(f"it has no [project], [tool.poetry] or [tool.pixi] table; {NAME_THE_LIST}")

    if python := tables.text(project, "requires-python"):
        collector.add_python(python, place)
    uv = tables.table(document, "tool", "uv")
    add = functools.partial(_add_dependency, collector, uv, file)
    for text in tables.texts(project, "dependencies"):
        add(text, place)
    if "dependencies" in tables.texts(project, "dynamic") and not uses_poetry:
        _read_dynamic(collector, document, file)
    if pixi_tables:  # first, since its default environment may choose extras
        pixi.read(collector, pixi_tables, place)
    name = tables.text(project, "name") or "this-project"
    for text, here in collector.in_groups(_groups(document, name), name, place):
        add(text, here)
    _read_uv_settings(collector, uv, place)
    if uses_poetry:
        from tfmetal_setup.planning.requirements import poetry  # slow to import

        poetry.read(collector, document, place)


def _add_dependency(collector: Collector, uv: Table, file: Path, text: str, place: Place) -> None:
    """Add one dependency, from the source that [tool.uv.sources] gives it, if any."""
    # Hatch's and PDM's words for the project's folder.
    for word in ("{root:uri}", "file:///${PROJECT_ROOT}"):
        text = text.replace(word, file.parent.as_uri())
    all_sources: Table = {
        canonicalize_name(name): value for name, value in tables.table(uv, "sources").items()
    }
    with collector.checking(text, place):
        requirement = Requirement(text) if all_sources else None
        name = canonicalize_name(requirement.name) if requirement else ""
        from_index = True
        for source in tables.tables(all_sources, name):
            assert requirement
            if index := tables.text(source, "index"):
                if place.role != "optional":
                    collector.add_index(_index_url(uv, index))
                continue
            if source.get("workspace"):
                source = {"editable": True, **source, "path": _workspace_member(name, file)}
            markers = [str(requirement.marker or ""), tables.text(source, "marker")]
            collector.add_entry(name, source | {"extras": sorted(requirement.extras)}, place, markers)
            # Where a source's marker does not hold, uv takes the package from the index.
            from_index = from_index and "marker" in source
        if from_index:
            collector.add(text, place)


def _index_url(uv: Table, name: str) -> str:
    for index in tables.tables(uv, "index"):
        if index.get("name") == name:
            return tables.text(index, "url")
    raise ValueError(f"there is no [[tool.uv.index]] named {name}")


def workspace_members(root: Path, workspace: Table) -> list[Path]:
    """The folders of the other projects in the root's [tool.uv.workspace]."""

    def matching(key: str) -> set[Path]:
        patterns = workspace[key] if isinstance(workspace.get(key), list) else []
        paths = [path for each in patterns for path in glob.glob(str(each), root_dir=root, recursive=True)]
        return {Path(os.path.normpath(root / path)) for path in paths}

    folders = matching("members") - matching("exclude") - {root}
    return sorted(folder for folder in folders if os.path.isfile(folder / "pyproject.toml"))


def _workspace_member(name: str, file: Path) -> str:
    """The address of the project with this name in the uv workspace that the file is in."""
    for root in (folder for folder in file.parents if os.path.isfile(folder / "pyproject.toml")):
        workspace = tables.table(schema.read_toml(root / "pyproject.toml"), "tool", "uv", "workspace")
        for folder in (root, *workspace_members(root, workspace)):
            project = tables.table(schema.read_toml(folder / "pyproject.toml"), "project")
            if canonicalize_name(tables.text(project, "name")) == name:
                return folder.as_uri()
        if workspace:
            break
    raise ValueError("the uv workspace has no member of that name")


def _read_dynamic(collector: Collector, document: Table, file: Path) -> None:
    """Dependencies that setuptools reads from requirements files."""
    entry = tables.table(document, "tool", "setuptools", "dynamic", "dependencies")
    names = [entry["file"]] if isinstance(entry.get("file"), str) else tables.texts(entry, "file")
    if not names:
        raise ValueError(f"its dependencies are dynamic; {NAME_THE_LIST}")
    pip.include_each(collector, names, Place.of(file))


def _groups(document: Table, project: str) -> dict[str, list[str]]:
    """Extras and dependency groups. A group includes another as an extra does, by `project[other]`."""
    found: dict[str, list[str]] = {}
    extras = tables.table(document, "project", "optional-dependencies")
    groups = tables.table(document, "dependency-groups")
    for name, entries in (*extras.items(), *groups.items()):
        texts = found.setdefault(name, [])
        for entry in schema.load(list, entries, name):
            if isinstance(entry, str):
                texts.append(entry)
            elif isinstance(entry, dict):
                texts.append(f"{project}[{tables.text(entry, 'include-group')}]")
    return found


def _read_uv_settings(collector: Collector, uv: Table, place: Place) -> None:
    for index in tables.tables(uv, "index"):
        if not index.get("explicit"):
            collector.add_index(tables.text(index, "url"), is_default=bool(index.get("default")))
    if url := tables.text(uv, "index-url"):
        collector.add_index(url, is_default=True)
    for url in tables.texts(uv, "extra-index-url"):
        collector.add_index(url)
    for text in tables.texts(uv, "constraint-dependencies"):
        collector.add(text, replace(place, role="constrain"))
    for text in tables.texts(uv, "override-dependencies"):
        # An export's own overrides keep a second TensorFlow out, as the stack does.
        if not text.startswith("tensorflow"):
            collector.note(text, place, "not applied, as only uv's own commands use override-dependencies")
