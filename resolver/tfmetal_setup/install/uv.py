"""Run uv with the user's index, proxy and cache, and with none of their other settings."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name
from uv import find_uv_bin

from tfmetal_setup import faults
from tfmetal_setup.environment import ownership
from tfmetal_setup.errors import InstallError
from tfmetal_setup.faults import explain
from tfmetal_setup.install import downloads, mirror
from tfmetal_setup.machine import Machine
from tfmetal_setup.matrix import lock
from tfmetal_setup.planning.requirements import Line
from tfmetal_setup.util import process, trees

Argument = str | os.PathLike[str]
Result = subprocess.CompletedProcess[str]

# The UV_ variables that say how to reach packages. All others could change what is installed, or where.
_PASSED = re.compile(
    "INDEX|FIND_LINKS|MIRROR|ENDPOINT|HTTP|TIMEOUT|TLS|CERTS|INSECURE_HOST|KEYRING|CREDENTIALS|TOKEN|OFFLINE"
    "|CACHE|CONFIG|CONCURRENT|LINK_MODE|MALWARE|PYTHON_DOWNLOADS|PYTHON_INSTALL_DIR"
)
_INSTALLER_FAULTS = (
    "disk-full",
    "permission-denied",
    "hash-mismatch",
    "mirror-lacks-wheel",
    "index-certificate",
    "index-auth",
    "index-unreachable",
)
_SSH_WANTED_AN_ANSWER = re.compile(r"Host key verification failed|Permission denied \([\w,-]+\)")
_BUILD_FAILED = re.compile(r"Failed to (?:download and )?build `(?P<package>(?P<name>[\w.-]+)[^`]*)`")
_EXECUTABLE = find_uv_bin()


def attempt(*arguments: Argument, **variables: str) -> Result:
    """Run uv apart from any project, and return its result even if it failed."""
    return _start(None, arguments, variables)


def in_project(project: Path, python: Path, command: str, *options: Argument, **variables: str) -> Result:
    """Run uv as the user's own would run in a project, on this Python."""
    # Under a project's own `only-managed`, uv would delete the environment that it is to fill.
    variables["UV_PYTHON_PREFERENCE"] = "managed"
    return _start(project, (command, "--python", python, *options), variables)


def _start(project: Path | None, arguments: Sequence[Argument], variables: Mapping[str, str]) -> Result:
    inherited = {
        name: value
        for name, value in process.clean_environment().items()
        if not name.startswith("UV_") or _PASSED.search(name)
    }
    # pip's mirror would override a project's own index, and end up in its uv.lock.
    from_pip = {} if project else mirror.from_pip()
    # Without a project of its own, uv would find the caller's and apply its overrides.
    ours = {"UV_PROJECT": str(project or "/"), "UV_NO_WRAP": "1", "GIT_TERMINAL_PROMPT": "0"}
    environment = from_pip | inherited | ours | dict(variables)
    place = ("--directory", project) if project else ()
    command = (_EXECUTABLE, *place, "--color", "never")
    is_sync = arguments[0] == "sync" and "--dry-run" not in arguments
    may_download = is_sync or tuple(arguments[:2]) == ("pip", "install")
    if may_download and os.isatty(2):  # someone is watching
        return downloads.run((*command, *arguments), environment)
    return process.run((*command, "--no-progress", *arguments), env=environment)


def run(*arguments: Argument, **variables: str) -> str:
    done = attempt(*arguments, **variables)
    if done.returncode:
        raise failure(done.stderr)
    return done.stdout


def complaint(output: str) -> str:
    """uv's error, without the progress lines before it."""
    start = re.search(r"^\s*(error|\N{MULTIPLICATION SIGN})", output, re.MULTILINE)
    error = output[start.start() :] if start else output
    return _last_lines(error, 2000)


def _last_lines(text: str, characters: int) -> str:
    """As many whole lines as fit, or the end of the last one."""
    text = text.strip()
    if len(text) <= characters:
        return text
    return text[-characters:].split("\n", 1)[-1]


def failure(output: str, asked_by: Mapping[str, Line] | None = None) -> InstallError:
    """uv's own words, under the known cause. `asked_by` has the user's line that brings each package in."""
    if _SSH_WANTED_AN_ANSWER.search(output):
        message = f"ssh could not log in without asking a question.\n{complaint(output)}"
        hint = "Connect to that host with ssh once, load your key with ssh-add, then run the command again."
        return InstallError("install-failed", message, hint)
    found = next((each for each in explain.explain(output) if each.id in _INSTALLER_FAULTS), None)
    if not found and (build := _BUILD_FAILED.search(output)):
        return _build_failure(build, (asked_by or {}).get(canonicalize_name(build["name"])), output)
    if not found and re.search("No solution found|no .* wheel for", output):
        found = faults.finding("mirror-lacks-wheel")
    if found:
        return InstallError(found.id, f"{found.cause}\n{complaint(output)}", found.fix)
    hint = "Put right what uv describes above, then run the command again."
    return InstallError("install-failed", f"Installing failed.\n{complaint(output)}", hint)


def _build_failure(build: re.Match[str], line: Line | None, output: str) -> InstallError:
    """The package comes first, since a compiler's output would bury it."""
    reasons, leave_out = [], "Leave it out, with any package that needs it"
    if line and line.name != canonicalize_name(build["name"]):
        reasons.append(f"for {line.name}")
    if line and line.where:
        reasons.append(line.where)
        leave_out = f"Add --without {line.name}"
    package = f"{build['package']} ({', '.join(reasons)})" if reasons else build["package"]
    message = f"{package} has no wheel for this machine and Python, and building it failed:"
    hint = f"{leave_out}, or install what its build asks for above. Then run the command again."
    return InstallError("install-failed", f"{message}\n{_last_lines(output, 800)}", hint)


def target(machine: Machine) -> tuple[list[str], dict[str, str]]:
    """The options and variables that make uv pick wheels for a machine other than this one."""
    if not machine.described:
        return [], {}
    if machine.macos is None:
        return ["--python-platform", f"{machine.architecture}-manylinux_2_28"], {}
    oldest = {"MACOSX_DEPLOYMENT_TARGET": f"{machine.macos.major}.{machine.macos.minor}"}
    return ["--python-platform", f"{machine.architecture}-apple-darwin"], oldest


def venv(folder: Path, python: Path) -> None:
    """Make a virtual environment, and record its activation scripts so that an edit to one shows."""
    run("venv", "--allow-existing", "--python", python, folder)
    scripts = filter(ownership.is_activation_script, trees.walk(folder, "bin"))
    ownership.write(folder, {path: (folder / path).read_bytes() for path in scripts})


def install(python: Path, pins: Iterable[lock.Pin], machine: Machine, *options: str) -> None:
    """Install exactly these pins, from wheels, with their hashes required."""
    platform, variables = target(machine)
    with tempfile.NamedTemporaryFile("w", suffix=".txt", encoding="utf-8") as file:
        file.write(lock.text(pins))
        file.flush()
        strict = ("--require-hashes", "--no-deps", "--only-binary", ":all:", "-r", file.name)
        run("pip", "install", "--python", python, *strict, *platform, *options, **variables)


def uninstall(python: Path, names: Iterable[str]) -> None:
    ordered = sorted(names)
    if ordered:
        run("pip", "uninstall", "--python", python, "--", *ordered)
