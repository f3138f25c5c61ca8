"""What a uv project asks for, read from the files of its root and its members. This starts no process."""

import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from tfmetal_setup.errors import UsageError
from tfmetal_setup.planning import ranges
from tfmetal_setup.planning.requirements import GUARD, Line
from tfmetal_setup.planning.requirements.pyproject import workspace_members
from tfmetal_setup.planning.requirements.wanted import PythonBound
from tfmetal_setup.util import schema

FILE = "pyproject.toml"
GROUP = "tfmetal"  # holds the guard where `dependencies` cannot

# The keys that lead to a value.
Keys = tuple[str, ...]
DEPENDENCIES = ("project", "dependencies")
UV = ("tool", "uv")
CONSTRAINTS = (*UV, "constraint-dependencies")

_OUR_WHEEL = re.compile(r"(tfmetal_guard-\d[\w.]*\+g\w+|tensorflow-[\d.]+\+empty)-py3-none-any\.whl")


@dataclass(frozen=True)
class PyProject:
    folder: Path
    document: dict[str, Any]  # the root's pyproject.toml

    @classmethod
    def read(cls, folder: Path) -> "PyProject":
        """Empty if the folder has no such file."""
        file = folder / FILE
        try:
            return cls(folder, schema.read_toml(file) if os.path.isfile(file) else {})
        except (OSError, ValueError) as error:
            hint = "Correct the file, or give the environment a name other than .venv."
            raise UsageError("bad-project", f"Cannot read the project's {file}: {error}", hint) from None

    @property
    def file(self) -> Path:
        return self.folder / FILE

    def table(self, *keys: str) -> dict[str, Any]:
        """Empty if these keys lead to no table."""
        found = self.get(*keys) if keys else self.document
        return found if isinstance(found, dict) else {}

    def get(self, *keys: str) -> Any:
        return self.table(*keys[:-1]).get(keys[-1])

    @functools.cached_property
    def members(self) -> list["PyProject"]:
        folders = workspace_members(self.folder, self.table(*UV, "workspace"))
        return [PyProject.read(folder) for folder in folders]

    @property
    def uses_group(self) -> bool:
        """Whether `dependencies` is missing, or would be published in a wheel."""
        is_package = self.table(*UV).get("package", "build-system" in self.document)
        return bool(is_package) or not self.has_dependencies

    @property
    def has_dependencies(self) -> bool:
        """False for a bare workspace, and where a build backend lists them."""
        return "project" in self.document and "dependencies" not in (self.get("project", "dynamic") or ())

    def lists(self) -> Iterator[Keys]:
        """Each list of requirements in the root's file."""
        yield DEPENDENCIES
        for keys in (("project", "optional-dependencies"), ("dependency-groups",)):
            yield from ((*keys, name) for name in self.table(*keys))
        yield (*UV, "dev-dependencies")

    def lines_at(self, keys: Keys) -> list[Line]:
        entries, where = self.get(*keys), os.path.relpath(self.file)
        texts = entries if isinstance(entries, list) else []
        return [parse(text, where) for text in texts if isinstance(text, str)]

    @functools.cached_property
    def lines(self) -> list[Line]:
        """Of every list, and of every member. uv locks them all together, so each binds the stack."""
        projects = (self, *self.members)
        return [line for each in projects for keys in each.lists() for line in each.lines_at(keys)]

    @property
    def constraints(self) -> list[Line]:
        return self.lines_at(CONSTRAINTS)

    @property
    def pythons(self) -> list[PythonBound]:
        found = []
        for each in (self, *self.members):
            if text := each.get("project", "requires-python"):
                try:
                    found.append(PythonBound(text, os.path.relpath(each.file), (SpecifierSet(text),)))
                except (InvalidSpecifier, TypeError):
                    raise cannot_use(each.file, f"{text!r} is not a range of Pythons") from None
        return found

    def wheel_of(self, name: str) -> str:
        """The file of the guard, or of an empty `tensorflow`, if this tool put one beside pyproject.toml."""
        path = str(self.get(*UV, "sources", name, "path"))
        return path if _OUR_WHEEL.fullmatch(path) else ""

    @functools.cached_property
    def extra(self) -> str:
        """The guard's extra, which names the stack."""
        guards = [line.requirement for line in self.lines if line.name == GUARD and line.requirement]
        return next((extra for guard in guards for extra in guard.extras), "")


@functools.cache  # each edit reads the lists again
def parse(text: str, where: str) -> Line:
    try:
        requirement = Requirement(text)
        ranges.pinned_version(requirement.specifier)
    except (InvalidRequirement, InvalidVersion, RecursionError):
        raise cannot_use(where, f"{text!r} is not a requirement") from None
    return Line(text, where, requirement, requirement.marker)


def cannot_use(file: Path | str, why: object) -> UsageError:
    hint = "Correct the file, then run this again. Or write a separate file: tfmetal-setup export -o FILE"
    return UsageError("bad-project", f"Cannot edit {file}: {why}", hint)


def pinned_python(text: str) -> Version | None:
    """The first version in the text of a .python-version."""
    found = re.search(r"^\ufeff?(?:cpython[@-]|python)?(3\.\d+(?:\.\d+)?)\b", text, re.MULTILINE)
    return Version(found[1]) if found else None
