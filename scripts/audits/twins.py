"""The twin audit: a lock passes the checks on Linux, as itself and as an Arm Mac, and serves TensorBoard.

If a dependency breaks a twin, add a cap to the matrix.
"""

import contextlib
import http.client
import re
import subprocess
import tempfile
import time
from collections.abc import Collection
from pathlib import Path

from packaging.version import Version

from audits.common import AuditError
from audits.posing import posing
from tfmetal_setup.checks.runner import GATING, STARTUP, run_checks
from tfmetal_setup.environment import Environment, find
from tfmetal_setup.environment.receipt import Check
from tfmetal_setup.install import bytecode, pythons, uv
from tfmetal_setup.machine import detect
from tfmetal_setup.matrix import Matrix, Stack, lock
from tfmetal_setup.util import process

# Keras asks for the machine only when it makes an optimizer or chooses whether to use XLA.
_ON_AN_ARM_MAC = ("optimizer", "save-load")

_WRITE_SCALAR = """
import tensorflow as tf
with tf.summary.create_file_writer("logs").as_default():
    tf.summary.scalar("audited", 0.625, step=1)
"""
_SCALAR = "/data/plugin/scalars/scalars?run=.&tag=audited"
_PATIENCE = 180  # seconds


def _install(matrix: Matrix, stack: Stack, python: Version, folder: Path) -> Environment:
    """The stack's lock for this machine."""
    machine = detect()
    pins = lock.select(matrix, stack, machine, python, gpu=False)
    uv.venv(folder, pythons.find(machine, [python])[0])
    env = find(folder)
    uv.install(env.python, pins, machine)
    bytecode.restore(env, pins)
    return env


def why_unavailable(stack: Stack) -> str | None:
    machine = detect()
    if machine.macos:
        return "a twin runs on Linux"
    if machine.platform not in stack.builds:
        return f"the stack has no build for {machine.platform}"
    return None


def audit(matrix: Matrix, stack: Stack, python: Version) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        env = _install(matrix, stack, python, Path(scratch))
        verify(env, "as itself", (*GATING, "tensorboard"))
        with posing(env.site_packages):
            verify(env, "as an Arm Mac", _ON_AN_ARM_MAC)
        serve_tensorboard(env)


def verify(env: Environment, how: str, ids: Collection[str]) -> None:
    require_passed(run_checks(env.python, "cpu", only=(*STARTUP, *ids)), how)


def require_passed(checks: Collection[Check], how: str) -> None:
    failures = [f"{check.id}, {how}: {check.detail}" for check in checks if check.status == "fail"]
    if failures:
        raise AuditError("\n".join(failures))


def serve_tensorboard(env: Environment) -> None:
    """The `tensorboard` program must serve a number that TensorFlow wrote."""
    with tempfile.TemporaryDirectory() as scratch:
        written = process.run([env.python, "-c", _WRITE_SCALAR], cwd=Path(scratch))
        if written.returncode:
            raise AuditError(f"TensorFlow wrote no summary:\n{written.stderr[-2000:]}")

        log = Path(scratch, "output")
        command = (env.root / "bin/tensorboard", "--logdir=logs", "--host=127.0.0.1", "--port=0")
        variables = process.clean_environment() | {"TMPDIR": scratch}
        deadline = time.monotonic() + _PATIENCE
        with (
            log.open("wb") as output,
            process.spawn(
                command, env=variables, cwd=scratch, stdout=output, stderr=subprocess.STDOUT
            ) as server,
        ):
            while server.returncode is None and time.monotonic() < deadline:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    server.wait(0.2)
                address = re.search(r"http://127\.0\.0\.1:(\d+)/", log.read_text(errors="replace"))
                if address and b"0.625" in _get(int(address[1]), _SCALAR):
                    return
        raise AuditError(f"tensorboard did not serve the summary:\n{log.read_text(errors='replace')[-2000:]}")


def _get(port: int, path: str) -> bytes:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=_PATIENCE)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read()
