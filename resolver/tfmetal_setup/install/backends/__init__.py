"""What differs between a virtual environment, conda's, and a uv project's. Commands see only a `Backend`."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tfmetal_setup import environment, matrix
from tfmetal_setup.environment import Environment, receipt
from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.install import project, transaction
from tfmetal_setup.install.backends.base import Backend
from tfmetal_setup.install.backends.venv import Conda, Venv
from tfmetal_setup.machine import Machine
from tfmetal_setup.settings import Settings, StrPath
from tfmetal_setup.util import files

__all__ = ["Backend", "of", "opened"]


def of(path: StrPath, root: Path, env: Environment | None, chosen: Settings, machine: Machine) -> Backend:
    """The backend for the folder `root`, which the user called `path`, and which may be empty."""
    known = matrix.load(chosen.matrix)
    found = project.find(root, files.absolute(path))
    current = Inventory(env, machine, known, project.origins(found)) if env else None
    kind: type[Backend] = Conda if env and env.kind == "conda" else Venv
    if found and found.manager == "uv":
        from tfmetal_setup.install.backends.uv_project import UvProject  # slow to import

        kind = UvProject
    return kind(root, machine, known, chosen, current, found)


@contextlib.contextmanager
def opened(path: StrPath, chosen: Settings, machine: Machine, *, dry_run: bool) -> Iterator[Backend]:
    """An existing environment, with the matrix that it was made from unless the settings name one."""
    with transaction.reading(path) if dry_run else transaction.claim(transaction.root_of(path)):
        env = environment.find(path)
        chosen = replace(chosen, matrix=receipt.matrix_file(env.root, chosen.matrix))
        yield of(path, env.root, env, chosen, machine)
