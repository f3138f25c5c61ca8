"""Pipenv's Pipfile."""

from pathlib import Path

from packaging.markers import default_environment

from tfmetal_setup.planning.requirements import tables
from tfmetal_setup.planning.requirements.collector import Collector, Place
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
    if python := tables.text(requires, "python_full_version") or tables.text(requires, "python_version"):
        collector.add_python(python, place, [f"=={python}.*" if python[0].isdigit() else python])

    categories = [name for name in document if name not in _NOT_CATEGORIES and document[name]]
    for category in ("packages", *categories):
        here = place if category == "packages" else collector.group(category, place)
        for name, value in tables.table(document, category).items():
            with collector.checking(name, here):
                entry = tables.entry(name, value)
                # A marker may be written as a key of its own: sys_platform = "== 'darwin'".
                markers = [f"{key} {tables.text(entry, key)}" for key in _MARKER_NAMES if key in entry]
                collector.add_entry(name, entry, here, [*markers, tables.text(entry, "markers")])
