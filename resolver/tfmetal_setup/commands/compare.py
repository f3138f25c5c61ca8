"""Is the user's own model right on the GPU, and is it faster there?"""

import functools
import os
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tfmetal_setup import faults
from tfmetal_setup.checks import launcher, status
from tfmetal_setup.environment import Environment
from tfmetal_setup.errors import CheckError, SetupError, UsageError
from tfmetal_setup.faults import Finding
from tfmetal_setup.faults.explain import explain
from tfmetal_setup.install import transaction
from tfmetal_setup.settings import StrPath, check_flags, check_seconds, check_text, check_texts
from tfmetal_setup.util import files, logs
from tfmetal_setup.util.process import clean_environment


@dataclass(frozen=True)
class Difference:
    """The first place where the GPU is wrong. `error` is a fraction of the largest right value there."""

    layer: str
    pass_: Literal["forward", "backward", "update"]
    error: float
    op: str | None


@dataclass(frozen=True)
class ModelComparison:
    """One model on both devices. `agrees` is None if that cannot be told, and `reason` says why.

    It covers the first step of `call`, such as fit, which the program makes at `location`.
    """

    name: str
    call: str
    location: str
    agrees: bool | None
    reason: str
    first_difference: Difference | None
    cpu_ms: float | None
    gpu_ms: float | None
    use: Literal["cpu", "gpu"]
    ops_without_kernel: tuple[str, ...]
    findings: tuple[Finding, ...]
    report: str


@dataclass(frozen=True)
class Comparison:
    """`coverage` says in words what did not run. `restored` are the files that were put back."""

    models: tuple[ModelComparison, ...]
    coverage: str
    stopped: bool  # at its first step, as it is without `all`
    failed: bool  # with `all`, after some models had been compared
    restored: tuple[Path, ...]
    log: Path

    @property
    def ok(self) -> bool:
        """Whether no model was found to be wrong on the GPU, and the program did not fail."""
        return not self.failed and all(model.agrees is not False for model in self.models)


def compare(
    path: StrPath,
    script: StrPath,
    args: Sequence[StrPath] = (),
    *,
    module: bool = False,
    all: bool = False,
    timeout: float | None = None,
) -> Comparison:
    """Run a script or a notebook up to its first step, and compare that model on the CPU and the GPU.

    `script` may also be a saved model or, with `module`, a module's name. With `all` the program runs to its
    end, and each model is compared. `timeout` is 600 s by default, and unlimited with `all`.
    What the script prints goes to the `tfmetal_setup` logger.
    """
    check_flags(module=module, all=all)
    command = ["compare", *["--module"] * module, *["--all"] * all]
    if timeout is not None:
        command.append(f"--timeout={check_seconds('timeout', timeout)}")
    if not module:
        files.absolute(script)  # refuses a path that leads nowhere
    # The script gets its name as the user typed it, which is how it expects to find itself in `sys.argv`.
    command += ["--", os.path.expanduser(check_text("script", script)), *check_texts("args", args)]

    with logs.recording("compare") as log, transaction.reading(path) as env:
        answer, output = _run(env, command)
        if answer["kind"] == "failure":
            raise _read_failure(answer, output)
        models = tuple(_read_model(model, env) for model in answer["models"])
        ending = {key: answer[key] for key in ("coverage", "stopped", "failed")}
        return Comparison(models=models, **ending, restored=tuple(map(Path, answer["restored"])), log=log)


def _run(env: Environment, command: list[str]) -> tuple[launcher.Message, str]:
    """The command's one message, and the end of what the script printed."""
    # The user's variables, as `python train.py` would get them.
    variables = clean_environment()
    for name, value in os.environ.items():
        if name.startswith("PYTHON") and name not in ("PYTHONHOME", "PYTHONINSPECT"):
            variables[name] = value
    variables["PYTHONDONTWRITEBYTECODE"] = "1"
    # Left to itself, the guard may prove its fused kernels on first use, and write down the result.
    variables |= status.read(env.python).variables
    # A question on the terminal would wait unseen behind the progress bar.
    stdin = subprocess.DEVNULL if os.isatty(0) else None
    show = functools.partial(logs.logger.info, "%s")
    with launcher.launch(
        env.python, command, variables=variables, cwd=Path.cwd(), stdin=stdin, on_line=show
    ) as child:
        try:
            return child.receive(), child.output
        except launcher.Ended as ending:
            hint = f"To check the environment itself: tfmetal-setup doctor {shlex.quote(str(env.root))}"
            raise CheckError("compare-failed", f"The comparison failed: {ending}.", hint) from None


def _read_model(data: dict[str, Any], env: Environment) -> ModelComparison:
    difference = None
    if found := data["first_difference"]:
        difference = Difference(found["layer"], found["pass"], found["error"], found["op"])

    fault, gpu_error = data.pop("fault"), data.pop("gpu_error")
    findings = explain(gpu_error) if gpu_error else ()
    if fault:
        findings = (faults.finding(fault, env=str(env.root)),)
    data.update(first_difference=difference, ops_without_kernel=tuple(data["ops_without_kernel"]))
    return ModelComparison(**data, findings=findings)


def _read_failure(failure: launcher.Message, output: str) -> SetupError:
    """Why the run gave no comparison, with the catalogue's reading of what it printed."""
    code = failure["code"]
    error_class = CheckError if code in ("timeout", "compare-failed") else UsageError
    error = error_class(code, failure["message"], failure["hint"])
    if code not in ("timeout", "compare-failed", "script-failed"):
        return error

    findings = explain(output)
    error.details["findings"] = findings
    known = [finding for finding in findings if finding.severity == "error"]
    if known:
        error.hint = f"{known[0].cause}\n{known[0].fix}"
    return error
