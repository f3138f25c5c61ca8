"""The [tool.poetry] tables of a pyproject.toml. Poetry's own library reads their versions and markers."""

import functools
import re

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from poetry.core.constraints.version import parse_constraint
from poetry.core.factory import Factory

from tfmetal_setup.planning.requirements import tables
from tfmetal_setup.planning.requirements.collector import Collector, Place
from tfmetal_setup.planning.requirements.tables import Table

# Where one range ends and the next begins, as in ">=1,<2.0 || >=2,<3".
_JOINT = re.compile(r",?<(?P<end>[\d.]+) \|\| >(?P<inclusive>=?)(?P<start>[\d.]+)")


def read(collector: Collector, document: Table, place: Place) -> None:
    poetry = tables.table(document, "tool", "poetry")
    for source in tables.tables(poetry, "source"):
        if url := tables.text(source, "url"):
            collector.add_index(url)

    dependencies = tables.table(poetry, "dependencies")
    # Since Poetry 2, [project] may list the dependencies, and this table then only adds to those.
    listed = tables.texts(tables.table(document, "project"), "dependencies")
    listed_names = {canonicalize_name(Requirement(text).name) for text in listed}
    # An optional dependency is installed with the extras that list it.
    in_chosen_extras: set[str] = set()
    for extra in tables.table(poetry, "extras"):
        if collector.group(extra, place).role == "install":
            in_chosen_extras.update(map(canonicalize_name, tables.texts(poetry["extras"], extra)))
    for name, value in dependencies.items():
        if name.lower() == "python":
            with collector.checking(f"python {value}", place):
                version = tables.text(dependencies, name)
                collector.add_python(version, place, _ranges(version))
        elif not listed or canonicalize_name(name) in listed_names:
            _add(collector, name, value, place, is_chosen=canonicalize_name(name) in in_chosen_extras)

    groups = {
        name: tables.table(poetry, "group", name, "dependencies") for name in tables.table(poetry, "group")
    }
    if "dev-dependencies" in poetry:
        groups["dev-dependencies"] = tables.table(poetry, "dev-dependencies")
    for group_name, group in groups.items():
        here = collector.group(group_name, place)
        for name, value in group.items():
            _add(collector, name, value, here)


def _add(collector: Collector, name: str, value: object, place: Place, *, is_chosen: bool = False) -> None:
    """Add a dependency, which is a version, a table, or a list of tables with different markers."""
    with collector.checking(name, place):
        for each in value if isinstance(value, list) else [value]:
            entry = tables.entry(name, each)
            versions = _ranges(tables.text(entry, "version") or "*")[-1]  # pip has no "or"
            conditions = {
                key: tables.text(entry, key) for key in ("markers", "python", "platform") if key in entry
            }
            here = place.optional() if entry.get("optional") and not is_chosen else place
            collector.add_entry(name, entry | {"version": versions}, here, [_marker(**conditions)])


@functools.lru_cache(maxsize=256)
def _marker(**conditions: str) -> str:
    # The grammar behind Poetry's markers raises errors of its own kinds.
    try:
        marker = Factory.create_dependency("name", conditions).marker
    except Exception:
        raise ValueError(f"cannot read its condition {' and '.join(conditions.values())}") from None
    return "sys_platform == 'never'" if marker.is_empty() else str(marker)


def _ranges(text: str) -> list[str]:
    """A version such as `^1.2 || ^3` as standard ranges, lowest first. Those that touch become one."""
    constraint = parse_constraint(text)
    if constraint.is_empty():
        raise ValueError(f"no version can meet {text}")

    def join(joint: re.Match[str]) -> str:
        if Version(joint["end"]) != Version(joint["start"]):
            return joint[0]
        return "" if joint["inclusive"] else f",!={joint['start']}"

    # Poetry prints `*` for any version, and a bare number for exactly one.
    parts = [part.lstrip(",*") for part in _JOINT.sub(join, str(constraint)).split(" || ")]
    return [f"=={part}" if part[:1].isdigit() else part for part in parts]
