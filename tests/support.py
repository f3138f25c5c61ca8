"""Helpers that run the product as a user would."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from packaging.version import Version
from uv import find_uv_bin

from tfmetal_setup import cli as command_line
from tfmetal_setup import environment, machine, matrix
from tfmetal_setup.environment import guard
from tfmetal_setup.errors import InstallError
from tfmetal_setup.install import pythons
from tfmetal_setup.util import process

ROOT = Path(__file__).parent.parent
GOLDEN = ROOT / "tests" / "golden"
MATRIX = matrix.load()
HERE = machine.detect()
TOOL = (sys.executable, "-m", "tfmetal_setup")

needs_standin = pytest.mark.skipif(
    HERE.platform != "linux", reason="the stand-in needs tensorflow-cpu, which has no wheel for this machine"
)

DENSE_RELU = """
import numpy as np, tensorflow as tf
minus = tf.keras.initializers.Constant(-1)
layer = tf.keras.layers.Dense(4, activation="relu", kernel_initializer=minus, bias_initializer=minus)
model = tf.keras.Sequential([tf.keras.Input((10,)), layer])
model.compile(jit_compile=False)
print(len(tf.config.get_visible_devices("GPU")), model.predict(np.ones((2, 10)), verbose=0)[0, 0])
"""


def cli(*arguments, status=0, **options):
    """Run the command line, and require its exit status, if given, and no traceback.

    Options of `subprocess.run` give it a process of its own. Without them it runs here, which is quicker.
    """
    words = [str(argument) for argument in arguments]
    if options:
        done = subprocess.run([*TOOL, *words], capture_output=True, text=True, **options)
    else:
        done = run_here(words)
    assert status in (None, done.returncode), done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def run_here(words):
    with (
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        status = command_line.run(words)
    return subprocess.CompletedProcess(words, status, stdout.getvalue(), stderr.getvalue())


def cli_json(command, *arguments, status=0, **options):
    data = json.loads(cli(command, "--json", *arguments, status=status, **options).stdout)
    assert data["schema"] == 1
    assert status is None or data["ok"] == (status == 0)
    return data


def run_python(env, code, **variables):
    """What a program prints in an environment, without activation."""
    done = process.run(
        [Path(env, "bin/python").absolute(), "-c", code], env=process.clean_environment() | variables
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.strip()


def uv(*arguments, **variables):
    """uv, run by hand."""
    command = [find_uv_bin(), "-q", *map(str, arguments)]
    subprocess.run(command, check=True, env=os.environ | variables)


def versions(env):
    return environment.find(env).versions()


def record_cures(env, cures):
    """As if this machine's checks had added these cures."""
    record = guard.read_record(env) | {"format": 1, "cures": list(cures)}
    (env.root / guard.RECORD).write_text(json.dumps(record))


def require_stack(id):
    if HERE.platform not in MATRIX.stack(id).builds:
        pytest.skip(f"TensorFlow {id} has no wheel for {HERE.platform}")


def find_python(version):
    try:
        return pythons.find(HERE, [Version(str(version))])[0]
    except InstallError:
        pytest.skip(f"Python {version} is not installed, and uv cannot fetch it")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def snapshot(root):
    """Every file under a folder, but for bytecode, with what identifies its content."""
    files = (path for path in Path(root).rglob("*") if "__pycache__" not in path.parts and not path.is_dir())
    return {str(path.relative_to(root)): (path.lstat().st_size, path.lstat().st_mtime_ns) for path in files}
