"""How far a change has come.

`ENV/tfmetal-undo` holds the journal, a file named KIND.STEP, and two trees laid out as the environment is:
`old` has what was there before, and `new` has what a rollback took out. `project` has the project's files,
before and after. The steps are:

    saving      `old` and `project` are being filled, and nothing has changed yet
    changing    they are complete, and the environment and its project are changing
    restoring   the change is out of both, and the old files are moving back
    committed   the change stands, for both

Each step is one rename of the journal. That is atomic, needs no free space, and ignores stray files.
"""

import contextlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from packaging.utils import canonicalize_version

from tfmetal_setup.environment import Distribution, guard, ownership
from tfmetal_setup.util import files, schema

Kind = Literal["edit", "replace"]
Step = Literal["committed", "restoring", "changing", "saving"]


@dataclass
class Journal:
    root: Path
    kind: Kind
    installs: dict[str, str] = field(default_factory=dict)  # each one's version; empty until it is built
    project: Path | None = None  # the folder whose files change too
    was_interrupted: bool = False  # so people may have worked in the environment since

    def __post_init__(self) -> None:
        self.folder = self.root / ownership.UNDO
        self.old = self.folder / "old"
        self.new = self.folder / "new"
        self.project_copies = self.folder / "project"

    @property
    def step(self) -> Step | None:
        """Read from the disk, which is right even when Ctrl-C came in the middle of `advance`."""
        steps: tuple[Step, ...] = get_args(Step)
        return next((step for step in steps if os.path.isfile(self.file(step))), None)

    def file(self, step: Step | None) -> Path:
        return self.folder / f"{self.kind}.{step}"

    def begin(self) -> None:
        self.old.mkdir(parents=True)  # one that an earlier change could not clear must not be taken for ours
        self.new.mkdir()
        # Relative, so that it holds if the project is moved before the recovery.
        project = os.path.relpath(self.project, self.root) if self.project else None
        data = {"format": 1, "installs": self.installs, "project": project}
        files.write(self.file("saving"), json.dumps(data, indent=2) + "\n")

    def load(self) -> None:
        """A power cut can empty the file. Then no package is known to be ours, and more is set aside."""
        self.was_interrupted = True
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            data = schema.read_json(self.file(self.step))
            schema.require_format(data, 1, self.file(self.step))
            self.project = (self.root / data["project"]).resolve() if data["project"] else None
            self.installs = schema.load(dict[str, str], data["installs"])

    def advance(self, step: Step) -> None:
        self.file(self.step).rename(self.file(step))

    def installed(self, package: Distribution) -> bool:
        """Whether this is a release that the change put there, and not someone by hand."""
        version = self.installs.get(package.name)
        if version:
            return canonicalize_version(version) == canonicalize_version(package.version)
        return version == "" or package.name == guard.NAME


def find(root: Path) -> Journal | None:
    """The journal of a change that has not ended, with nothing read from it yet."""
    journals = (Journal(root, kind) for kind in get_args(Kind))
    return next((journal for journal in journals if journal.step), None)
