"""`plan`: what `create` would choose. It uses no network, and changes nothing."""

import os
import shlex
from dataclasses import replace
from typing import Unpack

from tfmetal_setup import matrix, settings
from tfmetal_setup.errors import NoStackError, UsageError, reporting
from tfmetal_setup.machine import Machine, describe
from tfmetal_setup.planning import request
from tfmetal_setup.planning.choice import choose
from tfmetal_setup.planning.plan import Plan
from tfmetal_setup.planning.requirements import GUARD
from tfmetal_setup.settings import Options, Settings, StrPath
from tfmetal_setup.util import files


def plan(
    path: StrPath | None = None,
    *,
    macos: str | None = None,
    chip: str | None = None,
    **options: Unpack[Options],
) -> Plan:
    """For this machine, or the Mac that `macos` and `chip` describe.

    `path` is the environment to be. By default that is .venv, so in a uv project this plans for the project.
    """
    chosen = settings.gather(**options)
    known = matrix.load(chosen.matrix)
    machine = describe(macos, chip, known.newest_macos)
    if path is not None and files.absolute(path).is_file():
        hint = f"For a dependency file: tfmetal-setup plan -r {shlex.quote(os.fspath(path))}"
        raise UsageError("bad-target", f"{path} is a file, and not an environment's folder.", hint)
    if path is not None or os.path.isfile("pyproject.toml"):
        with reporting():
            if in_project := _plan_for_project(path or ".venv", chosen, machine):
                return in_project
    return _with_note_for_teams(choose(machine, request.read(chosen, machine, known), known))


def _plan_for_project(path: StrPath, chosen: Settings, machine: Machine) -> Plan | None:
    # Slow to import, and most plans are for no project.
    from tfmetal_setup import environment
    from tfmetal_setup.install import project

    root = files.absolute(path).resolve()
    found = project.find(root, files.absolute(path))
    if found is None or found.manager != "uv":
        return None
    from tfmetal_setup.install import backends
    from tfmetal_setup.install.project.pyproject import DEPENDENCIES, PyProject

    env = environment.find(root) if (root / "pyvenv.cfg").is_file() else None
    backend = backends.of(path, root, env, chosen, machine)
    planned = backend.with_best_python(backend.plan())

    listed = PyProject.read(found.folder).lines_at(DEPENDENCIES)
    markers, of_the_stack = machine.markers(planned.python), {*planned.matrix.core, GUARD}
    own = [line for line in listed if line.name not in of_the_stack and line.applies(markers)]
    planned = replace(planned, wanted=replace(planned.wanted, lines=[*own, *planned.wanted.lines]))
    return planned.with_note(f"This is for the uv project in {found.folder}.")


def _with_note_for_teams(planned: Plan) -> Plan:
    """A request that leaves the release open gets the best one for each machine, and those differ."""
    may_be_shared = planned.request.packages.lines or planned.machine.macos
    if planned.machine.platform == "apple-silicon" or not may_be_shared:
        return planned
    mac = describe(str(planned.matrix.newest_macos), "M1")
    try:
        other = choose(mac, planned.request, planned.matrix).stack
    except (NoStackError, UsageError):
        return planned
    if other is planned.stack:
        return planned
    note = f"Apple silicon gets TensorFlow {other.id} with Keras {other.keras} for the same request."
    return planned.with_note(f"{note} To share one release, name it with --tensorflow.")
