"""`python -m tfmetal_guard compare`: run the user's file under watch, and say what the verdict covers."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import messages
from . import processes, undo
from .notebook import read_cells
from .result import wrap

TIMEOUT = 600  # seconds, for the script and the comparison together
_FILE_HELP = "a script with its arguments, a notebook or a saved model"
_POLL_SECONDS = 0.02
_MODEL_SUFFIXES = (".keras", ".h5", ".hdf5")
_PACKAGE_FOLDER = str(Path(__file__).parents[2])
_SITECUSTOMIZE = """\
import sys

sys.path.insert(0, {folder!r})
from {package} import script

del sys.path[0]
script.start({scratch!r}, to_end={to_end})
"""


class Failure(Exception):
    """There is no comparison. `code` is that of the installer's error."""

    def __init__(self, code: str, message: str, hint: str) -> None:
        super().__init__(message)
        self.code = code
        self.hint = hint


@dataclass(frozen=True)
class Program:
    kind: str  # script, notebook or model
    name: str  # as the user typed it
    arguments: list[str]  # for Python
    folder: Path | None = None  # to run in


@dataclass
class Run:
    """How far a program got."""

    models: list[dict[str, Any]] = field(default_factory=list)
    stage: str = ""  # what the comparison is doing; empty while the program's own code runs
    skipped: list[str] = field(default_factory=list)  # a notebook's shell lines and magics
    refusal: dict[str, str] | None = None
    exception: str = ""
    is_stopped: bool = False
    open_files: list[int] | None = None
    status: int | None = None  # None if it was stopped, or ran out of time
    restored: list[str] = field(default_factory=list)
    set_aside: str | None = None

    @property
    def ending(self) -> str:
        if self.exception:
            return self.exception.rstrip(".")
        if self.status is not None and self.status < 0:
            return f"crashed with {signal.Signals(-self.status).name}"
        return f"Python exited with status {self.status}"

    def hear(self, message: messages.Message) -> None:
        kind = message["kind"]
        if kind == "stage":
            self.stage = message["stage"]
            if self.stage:
                _say(self.stage[0].upper() + self.stage[1:])
        elif kind == "model":
            self.models.append(message["model"])
        elif kind == "skipped":
            self.skipped.append(message["command"])
        elif kind == "refusal":
            self.refusal = message
        elif kind == "exception":
            self.exception = message["exception"]
        elif kind == "stopped":
            self.is_stopped, self.open_files = True, message["open_files"]


def main(arguments: list[str]) -> int:
    """The work is done by a fork in a session of its own, which cleans up even if this process is killed."""
    options = _parse(arguments)
    parent = os.getpid()
    worker = os.fork()
    if worker == 0:
        status = 1
        try:
            os.setsid()
            status = _compare(options, parent)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(status)
    with contextlib.suppress(KeyboardInterrupt):
        return os.WEXITSTATUS(os.waitpid(worker, 0)[1])
    return 130


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tfmetal_guard compare", allow_abbrev=False)
    parser.add_argument("--all", action="store_true", help="run to the end, and compare each model")
    parser.add_argument("-m", "--module", action="store_true", help="FILE is a module's name")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help=f"{TIMEOUT}, or none with --all")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="FILE [ARGS]", help=_FILE_HELP)
    options = parser.parse_args(arguments)
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not words:
        parser.error(f"give {_FILE_HELP}")
    options.file, *options.args = words
    if options.timeout is None and not options.all:
        options.timeout = TIMEOUT
    return options


def _compare(options: argparse.Namespace, parent: int) -> int:
    """Report the comparison or the failure, and return the exit status."""
    run = Run()
    try:
        program = _program(options)
        _run(program, options, run, parent)
        if not run.models:
            raise _failure(run, program, options)
    except Failure as failure:
        message = " ".join(filter(None, [str(failure), _changed_files(run)]))
        messages.send("failure", code=failure.code, message=message, hint=failure.hint)
        if not messages.has_listener():
            _say(f"error: {message}\n{failure.hint}")
        return 2

    has_failed = not run.is_stopped and run.status != 0
    coverage = _coverage(run, program, options)
    messages.send(
        "comparison",
        models=run.models,
        coverage=coverage,
        stopped=run.is_stopped,
        failed=has_failed,
        restored=run.restored,
    )
    if not messages.has_listener():
        reports = [model["report"] for model in run.models]
        print("\n\n".join(filter(None, [*reports, coverage])), flush=True)
    return int(has_failed or any(model["agrees"] is False for model in run.models))


def _program(options: argparse.Namespace) -> Program:
    name = options.file
    if options.module:
        if "/" in name or name.endswith(".py"):
            hint = "With -m, give a name such as project.train. For a file, leave out -m."
            raise Failure("bad-script", f"{name} is not the name of a module.", hint)
        return Program("script", name, ["-m", name, *options.args])

    path = Path(name)
    if path.name == "saved_model.pb":
        path = path.parent
    if (path / "saved_model.pb").exists() or (path.is_file() and path.suffix.lower() in _MODEL_SUFFIXES):
        return Program("model", name, ["-m", f"{__package__}.saved", str(path)])
    if not path.is_file():
        message = f"There is no script, notebook or saved model at {path.absolute()}."
        raise Failure(
            "bad-script", message, "Give a .py, .ipynb, .keras or .h5 file, or a SavedModel's folder."
        )
    if path.suffix.lower() == ".ipynb":
        try:
            read_cells(path)
        except (OSError, ValueError) as error:
            hint = "Open it in Jupyter and save it again."
            raise Failure("bad-script", f"{name} cannot be read as a notebook: {error}.", hint) from None
        # Jupyter runs a notebook in its own folder.
        return Program(
            "notebook", name, ["-m", f"{__package__}.notebook", path.name, *options.args], path.parent
        )
    return Program("script", name, [f"./{name}" if name.startswith("-") else name, *options.args])


def _run(program: Program, options: argparse.Namespace, run: Run, parent: int) -> None:
    """Run the program until it stops or ends, time is up, or the `parent` process has gone."""
    began = time.time()
    deadline = time.monotonic() + (options.timeout or float("inf"))
    scratch = Path(tempfile.mkdtemp(prefix="tfmetal-compare-"))
    command = [sys.executable, "-u", *program.arguments]
    variables = _variables(program, scratch, to_end=options.all)
    with open(variables[messages.VARIABLE], "w+b") as inbox:
        # Standard output is for the report.
        script = subprocess.Popen(
            command, env=variables, cwd=program.folder, stdout=2, start_new_session=True
        )
        try:
            while not run.is_stopped and os.getppid() == parent and time.monotonic() < deadline:
                status = script.poll()  # asked first, so that all that it sent before it ended is read
                if message := messages.receive(inbox):
                    run.hear(message)
                elif status is not None:
                    run.status, run.open_files = status, [] if status >= 0 else None
                    break
                else:
                    time.sleep(_POLL_SECONDS)
        finally:
            if options.all:
                processes.interrupt(script)
            processes.kill(script)
            try:
                run.restored, run.set_aside = undo.restore(scratch, began=began, unfinished=run.open_files)
            except OSError as error:
                hint = f"The backups are in {scratch}. Its file `journal` says where each one belongs."
                raise Failure(
                    "compare-failed", f"Your files could not all be put back: {error}.", hint
                ) from None
            shutil.rmtree(scratch, ignore_errors=True)


def _variables(program: Program, scratch: Path, *, to_end: bool) -> dict[str, str]:
    """Unlike a launcher, a variable also reaches the script's workers, which may be the ones that train."""
    (scratch / "sitecustomize.py").write_text(
        _SITECUSTOMIZE.format(
            folder=_PACKAGE_FOLDER, package=__package__, scratch=str(scratch), to_end=to_end
        ),
        encoding="utf-8",
    )
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    folders = [str(scratch), *(each for each in folders if each and each != _PACKAGE_FOLDER)]
    variables = dict(os.environ, PYTHONPATH=os.pathsep.join(folders), PYTHONDONTWRITEBYTECODE="1")
    variables[messages.VARIABLE] = str(scratch / "messages")
    if not to_end:  # nothing is trained, so a wish for the CPU can be set aside
        variables.pop("TFMETAL_DEVICE", None)
    if program.kind == "notebook" or not to_end:
        variables["MPLBACKEND"] = "Agg"  # a plot's window would wait to be closed
    return variables


def _coverage(run: Run, program: Program, options: argparse.Namespace) -> str:
    """What did not run. No verdict may read as an all-clear for that."""
    if program.kind == "model":
        return ""
    if run.is_stopped:
        extent = (
            f"The {program.kind} was stopped at that step, so no later model or call was compared. To "
            "compare them all, add --all: it then runs to its end, and trains and saves as usual."
        )
    elif run.status == 0:
        extent = (
            f"The {program.kind} ran to its end. Each model was compared at its first step. Later steps, and "
            "plain calls such as model(x), were not."
        )
    else:
        cause = f"it was stopped after {options.timeout:g} s" if run.status is None else run.ending
        extent = (
            f"The {program.kind} did not reach its end ({cause}), so no later model or call was compared."
        )
    paragraphs = filter(None, [_tally(run.models), extent, _skipped_lines(run), _changed_files(run)])
    return "\n".join(line for paragraph in paragraphs for line in wrap(paragraph))


def _tally(models: list[dict[str, Any]]) -> str:
    """So that one wrong model is not lost among many reports."""
    if len(models) == 1:
        return ""
    verdicts = [model["agrees"] for model in models]
    return (
        f"Of {len(models)} steps: right on the GPU {verdicts.count(True)}, wrong {verdicts.count(False)}, "
        f"cannot tell {verdicts.count(None)}."
    )


def _skipped_lines(run: Run) -> str:
    commands = [each[:80] for each in run.skipped if not each.startswith(("%matplotlib", "%load_ext"))]
    return f"Shell lines and magics were skipped: {_some(commands)}." if commands else ""


def _changed_files(run: Run) -> str:
    if not run.restored:
        return ""
    paths = {Path(each) for each in run.restored}
    names = [os.path.relpath(each) for each in sorted(paths) if not paths.intersection(each.parents)]
    kept = f" Its versions are in {run.set_aside}." if run.set_aside else ""
    return f"Its changes to your files were undone: {_some(names)}.{kept}"


def _some(items: list[str]) -> str:
    listed = ", ".join(f"`{item}`" for item in items[:3])
    return f"{listed} and {len(items) - 3:,} more" if len(items) > 3 else listed


def _failure(run: Run, program: Program, options: argparse.Namespace) -> Failure:
    """Why the run gave no comparison."""
    if run.refusal:
        return Failure("unsupported-model", run.refusal["message"], run.refusal["hint"])
    if run.status == 0 and not run.stage:
        message = f"{program.name} ended without a step of fit, evaluate, predict or a GradientTape loop."
        hint = (
            "If it needs arguments, give them after `--`. If it only calls model(x), compare the saved model."
        )
        return Failure("no-model", message, hint)

    when = f"while {run.stage}" if run.stage else "before it reached a model's first step"
    if run.status is None and not run.is_stopped:
        message = f"{program.name} was stopped after {options.timeout or 0:g} s, {when}."
        return Failure("timeout", message, "If it needs longer, raise --timeout.")
    ask_doctor = f"To check the environment itself: tfmetal-setup doctor {shlex.quote(sys.prefix)}"
    if run.stage:
        return Failure("compare-failed", f"The comparison failed {when}: {run.ending}.", ask_doctor)

    if program.kind == "model":  # none of the user's code ran
        hint = ask_doctor
    elif missing := re.search(r"No module named '(\w+)", run.exception):
        add = f"tfmetal-setup add {shlex.quote(sys.prefix)} PACKAGE"
        hint = f"Add the package that provides {missing[1]}, or remove the import: {add}"
    elif program.kind == "notebook":
        hint = f"Get that cell to run, then compare again. {_skipped_lines(run)}".strip()
    elif "attempted relative import" in run.exception:
        hint = "Run it as a module of its package: tfmetal-setup compare ENV -m project.train"
    else:
        hint = (
            f"Its output is above. Get `python {shlex.join(program.arguments)}` to run, then compare again."
        )
    return Failure("script-failed", f"{program.name} failed: {run.ending}.", hint)


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not keep the files from being put back
        print(line, file=sys.stderr, flush=True)
