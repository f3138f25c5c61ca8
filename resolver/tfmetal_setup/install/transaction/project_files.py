"""A project's files in a transaction. What the user has written meanwhile is never overwritten."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tfmetal_setup.errors import UsageError
from tfmetal_setup.install.transaction.journal import Journal
from tfmetal_setup.util import files, trees
from tfmetal_setup.util.logs import logger


@dataclass(frozen=True)
class ProjectEdit:
    """The content of some files in one folder, by name. A file that one side lacks is made or deleted."""

    folder: Path
    before: Mapping[str, bytes]
    after: Mapping[str, bytes]

    @property
    def changed(self) -> list[str]:
        names = sorted(self.before.keys() | self.after.keys())
        return [name for name in names if self.before.get(name) != self.after.get(name)]

    def difference(self) -> str:
        """The edit to the files that people write, as a diff to show. Empty if they stay as they are."""
        lines = []
        for name in sorted({"pyproject.toml", ".python-version"}.intersection(self.changed)):
            old = self.before.get(name, b"").decode(errors="replace").splitlines()
            new = self.after.get(name, b"").decode(errors="replace").splitlines()
            diff = list(difflib.unified_diff(old, new, lineterm="", n=1))
            lines.append(f"The edit to {self.folder / name}:")
            lines += [line for line in diff[2:] if not line.startswith("@@")]
        return "\n".join(lines)

    def write(self) -> None:
        """New files come first and deletions last, so that no file ever names one that is not there."""
        for name in sorted(self.changed, key=lambda name: (name not in self.after, name in self.before)):
            if name not in self.after:
                (self.folder / name).unlink(missing_ok=True)
            elif read(self.folder / name) != self.after[name]:
                files.write((self.folder / name).resolve(), self.after[name])


def read(file: Path) -> bytes | None:
    return file.read_bytes() if file.is_file() else None


def save(journal: Journal, edit: ProjectEdit) -> None:
    for name in edit.before.keys() | edit.after.keys():
        if read(edit.folder / name) != edit.before.get(name):
            message = f"{edit.folder / name} was edited while the change was being worked out."
            raise UsageError("bad-project", message, "Run the command again.")
    for side, contents in (("before", edit.before), ("after", edit.after)):
        (journal.project_copies / side).mkdir(parents=True)
        for name, content in contents.items():
            (journal.project_copies / side / name).write_bytes(content)


def restore(journal: Journal) -> None:
    """The files refer to each other, so if the user has edited one of them, all stay as they are."""
    if journal.project is None:
        return
    before, after = (_contents(journal.project_copies / side) for side in ("before", "after"))
    for draft in journal.project.glob(f"*{files.DRAFT_SUFFIX}"):  # a kill came in the middle of a write
        draft.unlink()
    now = {name: read(journal.project / name) for name in before.keys() | after.keys()}
    if all(content in (before.get(name), after.get(name)) for name, content in now.items()):
        ProjectEdit(journal.project, before=after, after=before).write()
        return

    for name in ProjectEdit(journal.project, before, after).changed:
        if name in before and now[name] != before[name]:
            copy = trees.unused(journal.project / f"{name}.old")
            files.write(copy, before[name])
            logger.warning("The project was edited meanwhile, so %s stays. The old one is %s", name, copy)


def _contents(folder: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in folder.glob("*") if file.name != ".DS_Store"}
