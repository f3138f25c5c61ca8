"""A project whose package manager looks after an environment, and would undo a change made behind its back.

pyproject.py  what a uv project asks for
draft.py      a copy of it, to edit and lock
stack.py      add the one dependency, or refuse; old_form.py takes out an earlier release's lines
packages.py   add and remove the user's packages
locking.py    lock it; lockfile.py reads the result
advice.py     the lines for Poetry and Pipenv
"""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tfmetal_setup.errors import UsageError
from tfmetal_setup.install.project.lockfile import Lockfile
from tfmetal_setup.install.project.pyproject import UV, PyProject
from tfmetal_setup.planning.requirements.pyproject import workspace_members
from tfmetal_setup.util import files, schema

Manager = Literal["uv", "poetry", "pipenv"]

# A project with one of these belongs to a manager that this tool does not know.
_OTHER_LOCKS = ("pdm.lock", "pixi.lock", "requirements.lock")


@dataclass(frozen=True)
class Project:
    folder: Path
    manager: Manager

    @property
    def file(self) -> Path:
        return self.folder / ("Pipfile" if self.manager == "pipenv" else "pyproject.toml")


def find(env_root: Path, named: Path | None = None) -> Project | None:
    """The project whose environment this is, or will be. `named` is the user's path to it, with any links."""
    if (env_root / "conda-meta").is_dir():  # conda's, whatever its name
        return None
    for folder in _folders_that_may_own(env_root, named or env_root):
        manager = manager_of(folder)
        if manager and (manager != "uv" or _uv_environment(folder) == env_root):
            return Project(folder, manager)
    return None


def origins(project: Project | None) -> dict[str, str]:
    """Where the private packages of a uv project come from."""
    if project is None or project.manager != "uv":
        return {}
    names = ("uv.lock", "pyproject.toml", "uv.toml")
    lock, *settings = (files.read(project.folder / name).decode(errors="replace") for name in names)
    return Lockfile.parse(lock).origins(project.folder, " ".join([*settings, os.environ.get("UV_INDEX", "")]))


def manager_of(folder: Path) -> Manager | None:
    project = PyProject.read(folder)
    uv = project.table(*UV)
    if uv.get("managed") is False:
        return None
    if project.document and (folder / "uv.lock").is_file():
        return "uv"
    tools, backend = project.table("tool"), str(project.get("build-system", "build-backend"))
    if "poetry" in tools or (folder / "poetry.lock").is_file() or (backend.startswith("poetry") and not uv):
        return "poetry"
    if (folder / "Pipfile").is_file():
        return "pipenv"
    if any((folder / name).is_file() for name in _OTHER_LOCKS) or _is_workspace_member(folder):
        return None
    if "project" not in project.document:
        return "uv" if "workspace" in uv else None
    # A package with another build backend and no trace of uv may be a library that is installed with pip.
    has_trace_of_uv = "uv" in tools or backend == "uv_build"
    return "uv" if has_trace_of_uv or "build-system" not in project.document else None


def _folders_that_may_own(env_root: Path, named: Path) -> list[Path]:
    # .venv may be a link, as to a .venv.nosync that iCloud leaves alone.
    near = [env_root.parent, *named.parents[:3], files.current_folder()]
    folders = [folder.resolve() for folder in near if Path(os.path.realpath(folder / ".venv")) == env_root]
    # Pipenv and Poetry keep environments elsewhere by default, and uv does on request.
    try:
        folders.append(Path(schema.read_text(env_root / ".project").strip()))
    except (OSError, ValueError):
        if "pypoetry" in env_root.parts or os.environ.get("UV_PROJECT_ENVIRONMENT"):
            folders.append(files.current_folder())
    return folders


def _uv_environment(folder: Path) -> Path:
    return (folder / (os.environ.get("UV_PROJECT_ENVIRONMENT") or ".venv")).resolve()


def _is_workspace_member(folder: Path) -> bool:
    """uv uses the .venv and the settings of the workspace's root, and never a member's."""
    for root in folder.parents:
        with contextlib.suppress(UsageError):
            if workspace := PyProject.read(root).table(*UV, "workspace"):
                return folder in workspace_members(root, workspace)
    return False
