"""A copy of a uv project, to edit and lock while the project itself stays as it is.

uv makes the edits that it has a command for, and tomlkit the others.
"""

import contextlib
import os
import re
import tempfile
import tomllib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import AoT

from tfmetal_setup.errors import UsageError
from tfmetal_setup.install import uv
from tfmetal_setup.install.project.pyproject import FILE, Keys, PyProject, cannot_use
from tfmetal_setup.install.transaction.project_files import ProjectEdit, read
from tfmetal_setup.planning.requirements import Line
from tfmetal_setup.util import files, schema

_COPIED = (FILE, "uv.lock", ".python-version")
_COMMENT = re.compile(r"\s#(.*)")


@dataclass
class Draft:
    original: Path
    folder: Path
    python: Path  # that uv locks with
    before: dict[str, bytes | None]  # each file that may differ, as it was
    _parsed: dict[str, PyProject] = field(default_factory=dict)

    def read(self, name: str) -> str:
        return (read(self.folder / name) or b"").decode(errors="surrogateescape")

    def write(self, name: str, content: str | bytes | None) -> None:
        """None deletes the file."""
        self.before.setdefault(name, read(self.original / name))
        (self.folder / name).unlink(missing_ok=True)  # it may be a link to the project's own
        if content is not None:
            files.write(self.folder / name, content)

    @property
    def pyproject(self) -> PyProject:
        text = self.read(FILE).removeprefix("\ufeff")
        try:
            if text not in self._parsed:
                self._parsed[text] = PyProject(self.original, schema.parse(tomllib.loads, text))
        except ValueError as error:
            raise cannot_use(self.original / FILE, error) from None
        return self._parsed[text]

    @contextlib.contextmanager
    def editing(self, keys: Keys) -> Iterator[Any]:
        """The table that holds these keys' value. tomlkit can garble an unusual file, so that is checked."""
        try:
            document = parent = schema.parse(tomlkit.parse, self.read(FILE).removeprefix("\ufeff"))
            for key in keys[:-1]:
                parent = parent.setdefault(key, tomlkit.table(is_super_table=key == "tool"))
            yield parent
            edited = tomlkit.dumps(document)
            if tomllib.loads(edited) != document.unwrap():
                raise ValueError("its tables are laid out in a way that cannot be edited safely")
        except (ValueError, TypeError, AttributeError, TOMLKitError) as error:
            raise cannot_use(self.original / FILE, error) from None
        self.write(FILE, edited)

    def set(self, keys: Keys, value: object) -> None:
        """None deletes the key."""
        if self.pyproject.get(*keys) != value:
            with self.editing(keys) as parent:
                if value is None:
                    del parent[keys[-1]]
                else:
                    parent[keys[-1]] = _inline(value)

    def extend(self, keys: Keys, entries: Iterable[object]) -> None:
        """Add to a list whichever of these it lacks."""
        if new := [each for each in entries if each not in (self.pyproject.get(*keys) or ())]:
            with self.editing(keys) as parent:
                listed = parent.setdefault(keys[-1], tomlkit.array())
                listed.extend(new if isinstance(listed, AoT) else map(_inline, new))

    def drop(self, keys: Keys, is_ours: Callable[[Line], object]) -> None:
        """Take lines out of a list, but not their comments. A setting that is left empty goes too."""
        texts = [line.text for line in self.pyproject.lines_at(keys) if is_ours(line)]
        if not texts:
            return
        with self.editing(keys) as parent:
            entries = parent[keys[-1]]
            comments = _COMMENT.findall(entries.as_string())
            for text in texts:
                entries.remove(text)
            for comment in _COMMENT.findall(entries.as_string()):
                comments.remove(comment)
            for comment in comments:
                entries.add_line(comment=comment.strip())
            if keys[0] == "tool" and not entries and "#" not in entries.as_string():
                del parent[keys[-1]]

    def uv(self, command: str, *options: uv.Argument, **variables: str) -> uv.Result:
        done = uv.in_project(self.folder, self.python, command, *options, **variables)
        done.stderr = done.stderr.replace(str(self.folder), str(self.original))
        return done

    def edit_with_uv(self, command: str, *options: str | Path) -> None:
        # uv would copy this user's own indexes into the project.
        done = self.uv(command, "--frozen", *options, UV_DEFAULT_INDEX="", UV_INDEX="")
        if done.returncode:
            message = f"uv cannot edit {self.original / FILE}:\n{uv.complaint(done.stderr)}"
            raise UsageError("bad-project", message, "Put that right, then run this again.")

    def edit(self) -> ProjectEdit:
        """All that has changed so far, with the project's own line endings."""
        after = {name: read(self.folder / name) for name in self.before}
        if b"\r\n" in (self.before[FILE] or b"") and after[FILE] != self.before[FILE]:
            after[FILE] = re.sub(rb"\r?\n", b"\r\n", after[FILE] or b"")
        return ProjectEdit(self.original, _present(self.before), _present(after))


@contextlib.contextmanager
def of(folder: Path, python: Path, paths: Iterable[str] = ()) -> Iterator[Draft]:
    """All else in the folder is linked. So is what lies above it, as far as its files or `paths` reach."""
    contents = {name: read(folder / name) for name in _COPIED}
    texts = [*paths, *((content or b"").decode(errors="replace") for content in contents.values())]
    climbs = [climb.count("..") for climb in re.findall(r"\.\.(?:/\.\.)*", " ".join(texts))]
    top = [folder, *folder.parents][: max(climbs, default=0) + 1][-1]

    with tempfile.TemporaryDirectory(prefix="tfmetal-draft-") as scratch:
        original, copy = top, Path(scratch, top.name or "root")
        for step in (*folder.relative_to(top).parts, None):
            copy.mkdir()
            # A link to .venv would let uv change the environment.
            for name in set(os.listdir(original)) - ({step} if step else {".venv", *_COPIED}):
                (copy / name).symlink_to(original / name)
            if step:
                original, copy = original / step, copy / step
        draft = Draft(folder, copy, python, dict(contents))
        for name, content in contents.items():
            draft.write(name, content)
        yield draft


def _inline(value: object) -> object:
    if not isinstance(value, dict):
        return value
    table = tomlkit.inline_table()
    table.update(value)
    return table


def _present(contents: dict[str, bytes | None]) -> dict[str, bytes]:
    return {name: content for name, content in contents.items() if content is not None}
