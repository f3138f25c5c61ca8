"""pixi.toml, and the [tool.pixi] tables of a pyproject.toml, which have the same keys."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from packaging.utils import canonicalize_name

from tfmetal_setup.machine import Platform
from tfmetal_setup.matrix.lock import platform_marker
from tfmetal_setup.planning.requirements import matchspec, pip, tables
from tfmetal_setup.planning.requirements.collector import Collector, Place
from tfmetal_setup.planning.requirements.tables import Table
from tfmetal_setup.util import schema

# The [target.NAME] tables that apply to each platform. A later one overrides an earlier one.
_TARGETS: dict[Platform, tuple[str, ...]] = {
    "apple-silicon": ("unix", "osx", "macos", "osx-arm64"),
    "intel": ("unix", "osx", "macos", "osx-64"),
    "linux": ("unix", "linux", "linux-64"),
    "linux-arm": ("unix", "linux", "linux-aarch64"),
}


def is_manifest(document: Table) -> bool:
    """Whether this is a pixi.toml. Its older form starts with [project], as a pyproject.toml does."""
    return "workspace" in document or "channels" in tables.table(document, "project")


def read(collector: Collector, manifest: Table, place: Place) -> None:
    """Read the default environment. A feature or another environment can be chosen with --extra."""
    environments = tables.table(manifest, "environments")
    features = tables.table(manifest, "feature")
    has_default_feature = True
    for name in environments:
        if name == "default" or collector.group(name, place).role == "install":
            environment = _environment(environments, name)
            collector.chosen_groups.update(map(canonicalize_name, tables.texts(environment, "features")))
            has_default_feature = has_default_feature and not environment.get("no-default-feature")

    workspace = tables.table(manifest, "workspace") or tables.table(manifest, "project")
    channels = schema.load(list, workspace.get("channels", []), "channels")
    names = [tables.text(each, "channel") if isinstance(each, dict) else str(each) for each in channels]
    matchspec.note_channels(collector, names, place)
    _read_options(collector, tables.table(workspace, "pypi-options"), place)
    if has_default_feature:
        _read_feature(collector, manifest, place)
    for name in features:
        _read_feature(collector, tables.table(features, name), collector.group(name, place))


def _environment(environments: Table, name: str) -> Table:
    """An environment may be written as just its list of features."""
    if isinstance(environments[name], list):
        return {"features": environments[name]}
    return tables.table(environments, name)


def _read_feature(collector: Collector, feature: Table, place: Place) -> None:
    if place.role == "install":
        _read_options(collector, tables.table(feature, "pypi-options"), place)
    bounds = replace(place, role="constrain") if place.role == "install" else place
    for key, here in (("dependencies", place), ("host-dependencies", place), ("constraints", bounds)):
        for name, entry, marker in _entries(feature, key):
            with collector.checking(name, here):
                if tables.location(entry):
                    raise ValueError("pip cannot install a conda package; list it under [pypi-dependencies]")
                channel = f"{tables.text(entry, 'channel')}::" if "channel" in entry else ""
                matchspec.add(collector, f"{channel}{name} {tables.text(entry, 'version')}", here, marker)
    for name, entry, marker in _entries(feature, "pypi-dependencies"):
        with collector.checking(name, place):
            if (index := tables.text(entry, "index")) and place.role == "install":
                collector.add_index(index)
            collector.add_entry(name, entry, place, [marker, tables.text(entry, "env-markers")])


def _entries(feature: Table, key: str) -> Iterator[tuple[str, Table, str]]:
    """Each package of a table and of its targets' tables: its name, its entry, and where that applies."""
    entries: dict[tuple[str, str], Table] = {}
    platforms: dict[tuple[str, str], list[Platform]] = defaultdict(list)
    for platform, targets in _TARGETS.items():
        merged = dict(tables.table(feature, key))
        for target in targets:
            merged |= tables.table(feature, "target", target, key)
        for name, value in merged.items():
            identity = (name, repr(value))
            entries[identity] = tables.entry(name, value)
            platforms[identity].append(platform)

    for (name, text), entry in entries.items():
        where = platforms[name, text]
        if name == "python" and "apple-silicon" not in where:  # a bound on Python can have no marker
            continue
        is_everywhere = len(where) == len(_TARGETS)
        yield name, entry, "" if is_everywhere else platform_marker(*where)


def _read_options(collector: Collector, options: Table, place: Place) -> None:
    if url := tables.text(options, "index-url"):
        collector.add_index(url, is_default=True)
    for url in tables.texts(options, "extra-index-urls"):
        collector.add_index(url)
    for entry in tables.tables(options, "find-links"):
        pip.read_line(collector, f"--find-links {tables.location(entry)}", place)
    for name in tables.table(options, "dependency-overrides"):
        collector.note(name, place, "its override is not applied, as only pixi uses dependency-overrides")
