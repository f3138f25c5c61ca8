"""Is the GPU worth it here? Time training on the CPU, on the GPU as installed, and on it with the guard."""

import shutil
import statistics
import subprocess
import time
from collections.abc import Collection
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from tfmetal_setup import machine, settings
from tfmetal_setup.checks import launcher, status
from tfmetal_setup.checks.verification import anonymous, relevant_versions
from tfmetal_setup.environment import Environment, guard
from tfmetal_setup.errors import UsageError
from tfmetal_setup.install import transaction
from tfmetal_setup.machine import Device
from tfmetal_setup.settings import StrPath
from tfmetal_setup.util import logs
from tfmetal_setup.util.logs import logger
from tfmetal_setup.util.process import clean_environment

# Each with its share of the time.
MODELS = {"MLP": 1, "CNN": 1, "LSTM": 1, "Masked LSTM": 1, "GRU": 1, "Transformer": 1, "ResNet50": 2}
CPU, STOCK_GPU, GPU = "CPU", "Stock GPU", "GPU"
TIE = 1.1  # times closer than this ratio are within the noise

_MIN_TURNS = 3
_SWITCHES = ("TFMETAL_GUARD", "TFMETAL_FUSE")  # the bench times both sides of these itself


@dataclass(frozen=True)
class Row:
    """One model: the median milliseconds of a training step, and the device to use.

    `gpu_ms` is what programs get. `stock_gpu_ms` is with the guard off, and is timed only if there is a
    guard. A time is also None if there is no GPU, or after a failure, which `error` explains.
    """

    model: str
    cpu_ms: float | None
    gpu_ms: float | None
    error: str
    use: Device | None
    stock_gpu_ms: float | None = None


@dataclass(frozen=True)
class Bench:
    """`gpu` is false if TensorFlow found none. `guarded` says whether TFMETAL_DEVICE works there."""

    rows: tuple[Row, ...]
    gpu: bool
    guarded: bool
    machine: str
    packages: dict[str, str]
    fused: tuple[str, ...]  # the fused kernels that were on for `gpu_ms`
    held: str | None = None  # why the guard holds the environment on the CPU, if it does

    @property
    def ok(self) -> bool:
        """Whether anything could be timed."""
        return any(row.use for row in self.rows)


def bench(path: StrPath, *, seconds: float = 60) -> Bench:
    """Time each model in an environment, on the CPU and on the GPU. Nothing in it changes."""
    with logs.recording("bench"), transaction.reading(path) as env:
        return measure(env, seconds=seconds)


def measure(
    env: Environment, *, seconds: float = 60, models: Collection[str] = tuple(MODELS), timeout: float = 180
) -> Bench:
    """Time `models` for about `seconds` in all, or for as long as three turns each take.

    Each model and setup has a process of its own, and `timeout` seconds for its warm-up or any turn.
    """
    seconds = settings.check_seconds("seconds", seconds)
    if not shutil.which(env.python):
        raise UsageError("no-python", f"There is no Python at {env.python}.", "Give an environment's folder.")

    guarded = guard.is_installed(env.site_packages)
    proved = status.read(env.python) if guarded else status.Status()
    setups = _setups(proved, guarded)

    shares = {model: share for model, share in MODELS.items() if model in models}
    deadline = time.monotonic()
    rows = []
    for model, share in shares.items():
        logger.info("Timing %s", model)
        deadline += seconds * share / sum(shares.values())
        with ExitStack() as stack:
            trainers = {
                name: _Trainer(stack.enter_context(_start(env.python, model, variables)), timeout)
                for name, variables in setups.items()
            }
            # They warm up together. From here on, only one runs at a time.
            for name, trainer in list(trainers.items()):
                # Stock has no GPU either where only the guard can load the plugin.
                if trainer.listen()["kind"] == "no-gpu":
                    del setups[name], trainers[name]
            _take_turns(trainers.values(), deadline)
        rows.append(_row(model, trainers, env.root))

    packages = relevant_versions(env)
    held = anonymous(proved.why, env.root) if proved.device == "cpu" else None
    return Bench(tuple(rows), GPU in setups, guarded, str(machine.detect()), packages, proved.fused, held)


def _setups(proved: status.Status, guarded: bool) -> dict[str, dict[str, str]]:
    """The variables of each way to train. A GPU that the checks found wrong is not one to recommend."""
    setups = {CPU: {"TFMETAL_DEVICE": "cpu"}}
    if proved.device == "cpu":
        return setups
    # Forced, so that the guard starts no proof of its own in the middle of the timing.
    setups[GPU] = {"TFMETAL_DEVICE": "gpu", "TFMETAL_FORCE_GPU": "1", **proved.variables}
    if guarded:
        setups[STOCK_GPU] = {"TFMETAL_DEVICE": "gpu", "TFMETAL_GUARD": "0"}
    return setups


@dataclass
class _Trainer:
    """A process that trains when asked. After a failure it holds the `error`."""

    child: launcher.Child
    timeout: float
    times: list[float] = field(default_factory=list)
    error: str = ""

    def listen(self) -> launcher.Message:
        """The process's next message. A crash or a hang is one of the kind "error"."""
        try:
            message = self.child.receive(self.timeout)
        except (launcher.Ended, TimeoutError) as failure:
            self.child.process.kill()  # or one that hangs would compete with the others' turns
            message = {"kind": "error", "error": str(failure)}
        self.error = message.get("error", "")
        return message


def _start(python: Path, model: str, setup: dict[str, str]) -> AbstractContextManager[launcher.Child]:
    """The user's own TensorFlow settings stay, since they are part of what is being timed."""
    variables = {name: value for name, value in clean_environment().items() if name not in _SWITCHES}
    variables |= {"KERAS_BACKEND": "tensorflow", **setup}
    arguments = ["bench", model, setup["TFMETAL_DEVICE"]]
    return launcher.launch(python, arguments, variables=variables, stdin=subprocess.PIPE)


def _take_turns(trainers: Collection[_Trainer], deadline: float) -> None:
    """Alternate, so that heat and other programs slow each setup alike."""
    turns = 0
    while turns < _MIN_TURNS or time.monotonic() < deadline:
        working = [trainer for trainer in trainers if not trainer.error]
        if not working:
            return
        for trainer in working:
            trainer.child.tell()
            if "ms" in (message := trainer.listen()):
                trainer.times.append(message["ms"])
        turns += 1


def _row(model: str, trainers: dict[str, _Trainer], root: Path) -> Row:
    times = {}
    errors = []
    for name, trainer in trainers.items():
        if trainer.error:
            errors.append(f"{name}: {anonymous(trainer.error, root)}")
        else:
            times[name] = statistics.median(trainer.times)
    cpu_ms, gpu_ms = times.get(CPU), times.get(GPU)
    return Row(model, cpu_ms, gpu_ms, "\n".join(errors), _faster_device(cpu_ms, gpu_ms), times.get(STOCK_GPU))


def _faster_device(cpu_ms: float | None, gpu_ms: float | None) -> Device | None:
    if gpu_ms is None:
        return None if cpu_ms is None else "cpu"
    # The GPU is the default, so it keeps a tie: switching would gain nothing.
    return "cpu" if cpu_ms is not None and cpu_ms * TIE < gpu_ms else "gpu"
