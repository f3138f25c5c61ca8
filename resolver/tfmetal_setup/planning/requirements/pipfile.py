"""Pipenv's Pipfile."""

from pathlib import Path

from packaging.markers import default_environment

from tfmetal_setup.planning.requirements import tables
from tfmetal_setup.planning.requirements.collector import Collector, Place
from tfmetal_setup.planning.requirements.tables import Table
from tfmetal_setup.util import addresses, schema

# Every other table is a category of packages, such as dev-packages.
_NOT_CATEGORIES = ("source", "packages", "requires", "scripts", "pipenv")
_MARKER_NAMES = tuple(default_environment())


def read(collector: Collector, file: Path) -> None:
    document = schema.read_toml(file)
    place = Place.of(file)

    for position, source in enumerate(tables.tables(document, "source")):
        collector.add_index(addresses.expand(tables.text(source, "url")), is_default=position == 0)
    if tables.table(document, "pipenv").get("allow_prereleases"):
        collector.add_source("--pre")
    requires = tables.table(document, "requires")
    python = tables.text(requires, "python_full_version") or tables.text(requires, "python_version")
    if python:
        collector.add_python(python, place, [f"=={python}.*" if python[0].isdigit() else python])

    _add_all(collector, tables.table(document, "packages"), place)
    categories = [name for name in document if name not in _NOT_CATEGORIES and document[name]]
    for name in categories:
        _add_all(collector, tables.table(document, name), collector.group(name, place))


def _add_all(collector: Collector, packages: Table, place: Place) -> None:
    for name, value in packages.items():
        with collector.checking(name, place):
            entry = {"version": value} if isinstance(value, str) else tables.table(packages, name)
            _add(collector, name, entry, place)


def _add(collector: Collector, name: str, entry: Table, place: Place) -> None:
    versions = tables.text(entry, "version").strip().removeprefix("*")
    if versions[:1].isdigit():
        versions = f"=={versions}"
    # A marker may be written as a key of its own: sys_platform = "== 'darwin'".
    markers = [f"{key} {tables.text(entry, key)}" for key in _MARKER_NAMES if key in entry]
    markers.append(tables.text(entry, "markers"))
    address = addresses.expand(tables.location(entry))
    text = tables.requirement(name, tables.texts(entry, "extras"), versions, address, markers)
    is_editable = bool(entry.get("editable")) and address.startswith("file:")
    collector.add(text, place, editable=is_editable)
