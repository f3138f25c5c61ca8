"""Find the Python for a new environment."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from packaging.version import Version

from tfmetal_setup.environment import Environment
from tfmetal_setup.errors import InstallError
from tfmetal_setup.install import uv
from tfmetal_setup.machine import Machine
from tfmetal_setup.matrix import minor
from tfmetal_setup.planning.plan import Plan
from tfmetal_setup.planning.request import Request
from tfmetal_setup.util.interpreter import probe
from tfmetal_setup.util.logs import logger

Python = tuple[Path, Version]


def for_plan(plan: Plan) -> tuple[Plan, Path]:
    """The interpreter for a new environment, and the plan for it, which may be on a second-best Python."""
    request = plan.request
    if request.interpreter:
        return plan, request.interpreter
    interpreter, version = find(plan.machine, [request.python] if request.python else plan.pythons)
    if minor(version) != minor(plan.python):
        logger.info("Python %s is not installed and could not be fetched. Using %s", plan.python, version)
        plan = plan.on(version)
    return plan, interpreter


def can_keep(env: Environment, plan: Plan) -> bool:
    """Whether the environment still works where it is, on the Python that the plan and the user want."""
    works = env.python.exists() and not env.moved_from()
    return works and env.version == plan.python and is_as_asked(env, plan.request)


def is_as_asked(env: Environment, request: Request) -> bool:
    """False if --python named a patch release or an interpreter, and the environment has another."""
    if request.python is None or len(request.python.release) <= 2:
        return True
    python = probe(env.python)
    is_other_interpreter = request.interpreter and not python.executable.samefile(request.interpreter)
    return python.version == request.python and not is_other_interpreter


def find(machine: Machine, wanted: Sequence[Version]) -> Python:
    """An interpreter for the machine's processor, of the first wanted version that is available.

    A Mac gets uv's own Python: the others there are often Intel builds, lack certificates, or vanish in
    an upgrade. Linux takes what it has.
    """
    preferred = wanted[0]
    # Spelled out, because an Intel uv under Rosetta would otherwise fetch an Intel Python.
    if machine.macos:
        build = f"macos-{machine.architecture}-none"
        found = _managed(build, preferred)
    else:
        build = f"linux-{machine.architecture}-gnu"
        found = _installed(machine, wanted)
    if found:
        return found

    logger.info("Fetching Python %s", preferred)
    fetch = uv.attempt("python", "install", "--no-bin", f"cpython-{preferred}-{build}")
    found = _managed(build, preferred) or _installed(machine, wanted)
    if found:
        return found
    versions = " or ".join(map(str, wanted))
    message = f"No Python {versions} for {machine.architecture} is installed, and uv could not fetch one."
    hint = f"Install Python {preferred} and run this again, or name one with --python PATH."
    raise InstallError("no-python", f"{message}\n{uv.complaint(fetch.stderr)}", hint)


def _managed(build: str, wanted: Version) -> Python | None:
    """The newest of uv's own Pythons that fits. uv's listing covers only what its own processor runs."""
    folder = Path(uv.run("python", "dir").strip())
    found = []
    for installation in folder.glob(f"cpython-*-{build}"):
        release = re.match(r"cpython-(\d+\.\d+\.\d+)-", installation.name)
        python = installation / "bin/python3"
        if release and python.exists():
            found.append((python, Version(release[1])))
    found.sort(key=lambda python: python[1], reverse=True)
    return _first_fitting(found, wanted)


def _installed(machine: Machine, wanted: Sequence[Version]) -> Python | None:
    """A Python on PATH or in pyenv. uv runs each one that it has not seen, so it is shown few at a time."""
    folders = _search_folders()
    usable = {"implementation": "cpython", "variant": "default", "arch": machine.architecture}
    for version in wanted:
        likely = [folder for folder in folders if os.path.exists(f"{folder}/python{minor(version)}")]
        listing = uv.run("python", "list", "--only-installed", "--output-format=json", PATH=":".join(likely))
        candidates = [
            (Path(entry["path"]).absolute(), Version(entry["version"]))
            for entry in json.loads(listing)
            if usable.items() <= entry.items()
        ]
        found = _first_fitting(candidates, version)
        if found:
            return found
    return None


def _search_folders() -> list[str]:
    pyenv = Path(os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv"))
    # pyenv's shims are slow, and most of them fail.
    on_path = [folder for folder in os.get_exec_path() if Path(folder) != pyenv / "shims"]
    return on_path + sorted(str(folder) for folder in pyenv.glob("versions/3*/bin"))


def _first_fitting(candidates: Iterable[Python], wanted: Version) -> Python | None:
    """3.11 is met by any 3.11.x, and 3.11.7 by that release alone."""
    for python, version in candidates:
        if version.release[: len(wanted.release)] == wanted.release:
            return python, version
    return None
