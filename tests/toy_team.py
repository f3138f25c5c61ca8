"""Toy stacks laid out as the real ones are, for Macs, Linux and Windows. This machine has a plugin."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from uv import find_uv_bin

import toy
from support import HERE, uv
from tfmetal_setup import CheckError
from tfmetal_setup.environment.receipt import Check
from tfmetal_setup.machine import PLATFORMS
from tfmetal_setup.matrix import lock
from tfmetal_setup.util import wheels

OTHER_PYTHON = "3.11" if toy.PYTHON == "3.12" else "3.12"
# In the matrix's order: Keras, NumPy, and whether it has a plugin and a build for Intel Macs.
STACKS = {
    "2.18.1": (3, "2.0.2", True, False),
    "2.16.2": (3, "1.26.4", True, True),
    "2.15.1": (2, "1.26.4", True, True),
    "2.22.1": (3, "2.6.0", False, False),
}
PLUGIN = wheels.build("toy-metal", "1.0", {"tensorflow-plugins/libtoy.so": b""})

needs_plugin = pytest.mark.skipif(
    HERE.virtual or HERE.platform == "intel", reason="the toy stack 2.18 gives this machine no plugin"
)


def set_up(index, monkeypatch, *, plugin_here=True):
    file = Path(os.environ["TFMETAL_SETUP_MATRIX"])
    text = file.read_text().partition("[[stacks]]")[0]
    with_plugin = sorted({"apple-silicon", HERE.platform} if plugin_here else {"apple-silicon"})
    index.files.update([PLUGIN, toy.wheel("cuda", "1.0")])
    for release, (keras, numpy, has_plugin, has_intel) in STACKS.items():
        needs = ["numpy<2" if numpy < "2" else "numpy", "requests", "cuda; extra == 'and-cuda'"]
        index.files.update([toy.wheel("tensorflow", release, needs), toy.wheel("tensorflow-intel", release)])
        pythons = json.dumps(sorted([toy.PYTHON, OTHER_PYTHON]))
        text += f'[[stacks]]\ntensorflow = "{release}"\nkeras = {keras}\npythons = {pythons}\n'
        for platform, (system, _) in PLATFORMS.items():
            macos = ', macos = "11"' * (system == "darwin")
            plugin = ', plugin = "toy-metal==1.0"' * (has_plugin and platform in with_plugin)
            if has_intel or platform != "intel":
                text += f'builds.{platform} = {{ distribution = "tensorflow"{macos}{plugin} }}\n'

        versions = {"tensorflow": release, "numpy": numpy, "requests": "2.32.0"}
        pins = [_pin(index, name, version) for name, version in versions.items()]
        if has_plugin:
            pins.append(_pin(index, "toy-metal", "1.0", " or ".join(map(lock.platform_marker, with_plugin))))
        (file.parent / f"locks/{release.rpartition('.')[0]}.txt").write_text(lock.text(pins))
    file.write_text(text)
    links = {"apple-silicon": {release: {"1.0": 0} for release in STACKS}}  # no import is unresolved
    (file.parent / "locks/audits.json").write_text(json.dumps({"links": links}))
    monkeypatch.delenv("TFMETAL_SETUP_PYTHON")
    monkeypatch.setenv("UV_PYTHON", toy.PYTHON)
    return index


def _pin(index, name, version, marker=""):
    return lock.Pin(name, version, (wheels.sha256(index.files[toy.wheel(name, version)[0]]),), marker)


def fake_checks(monkeypatch):
    """The toy TensorFlow passes no real check. These pass, unless `meanwhile` raises or `fail` is set."""
    checks = SimpleNamespace(runs=0, fail=False, meanwhile=lambda: None)
    passed = (Check("sort", "pass", "toy"),)

    def prove(env, goal, failure_hint, **options):
        checks.runs += 1
        checks.options = options
        checks.meanwhile()
        if checks.fail:
            raise CheckError("checks-failed", "It failed.", failure_hint)
        return passed, None

    monkeypatch.setattr("tfmetal_setup.install.apply.prove", prove)
    monkeypatch.setattr(
        "tfmetal_setup.install.apply.run_checks", lambda *_, **__: (Check("import", "fail", ""),)
    )
    return checks


def write_project(folder, dependencies='"tensorflow"', more="", python=None):
    Path(folder).mkdir(parents=True, exist_ok=True)
    file = Path(folder, "pyproject.toml")
    oldest = python or min(toy.PYTHON, OTHER_PYTHON)
    head = f'[project]\nname = "{Path(folder).resolve().name.split()[-1]}-app"\nversion = "1"\n'
    file.write_text(f'{head}requires-python = ">={oldest}"\ndependencies = [{dependencies}]\n{more}')
    return file


def synced_on(project, platform, *options, python=sys.executable):
    """The versions that a teammate's `uv sync` would install."""
    command = [find_uv_bin(), "sync", "--project", project, "--locked", "--dry-run", "--output-format=json"]
    variables = os.environ | {"UV_PROJECT_ENVIRONMENT": str(Path(project, "theirs").absolute())}
    command += ["--python", python, "--python-platform", platform, *options]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {step["name"]: step.get("version") for step in json.loads(done.stdout)["sync"]["changes"]}


def make_conda(root, *packages):
    """An environment with conda's layout: an interpreter of its own, and no pyvenv.cfg."""
    uv("venv", "--no-project", "--python", sys.executable, root)
    uv("pip", "install", "--no-config", "--python", root, *packages)
    real = Path(root, "bin/python").resolve()
    for path in (Path(root, "pyvenv.cfg"), *Path(root).glob("bin/python*")):
        path.unlink()
    shutil.copy(real, Path(root, "bin/python"))
    for entry in (*Path(sys.base_prefix).glob("lib/libpython*"), *Path(os.__file__).parent.iterdir()):
        if entry.name not in ("site-packages", "__pycache__", "EXTERNALLY-MANAGED"):
            Path(root, entry.relative_to(sys.base_prefix)).symlink_to(entry)
    Path(root, "conda-meta").mkdir()
    return Path(root).absolute()
