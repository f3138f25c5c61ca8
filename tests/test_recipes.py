"""The recipes in scripts/examples, run as a team would, with real uv and pip on the toy index."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from uv import find_uv_bin

from support import ROOT, TOOL, cli, run_python, uv, versions
from tfmetal_setup.util import wheels

EXAMPLES = ROOT / "scripts" / "examples"

# The toy TensorFlow passes no check and has no plugin, so this skips the checks and plans on the real matrix.
COMMAND = f"""
import os, sys
def main():
    command, *arguments = sys.argv[1:]
    if command == "create":
        arguments.insert(0, "--no-verify")
    if command == "plan":
        del os.environ["TFMETAL_SETUP_MATRIX"], os.environ["TFMETAL_SETUP_PYTHON"]
    os.execv({TOOL[0]!r}, [*{TOOL!r}, command, *arguments])
"""


@pytest.fixture
def tool_wheel(index, cwd):
    """A wheel whose command starts this checkout's. It has a dependency, as the real one has."""
    info = "tfmetal_setup-1.dist-info"
    metadata = b"Metadata-Version: 2.1\nName: tfmetal-setup\nVersion: 1\nRequires-Dist: old-client\n"
    files = {
        "command.py": COMMAND.encode(),
        f"{info}/METADATA": metadata,
        f"{info}/entry_points.txt": b"[console_scripts]\ntfmetal-setup = command:main\n",
    }
    name, content = wheels.build("tfmetal-setup", "1", files)
    (cwd / name).write_bytes(content)
    return cwd / name


@pytest.fixture(autouse=True)
def _commands(index, tool_wheel, cwd, monkeypatch):
    """tfmetal-setup as uv installs it, beside uv and this Python."""
    folder = cwd / "bin"
    monkeypatch.setenv("UV_TOOL_DIR", str(cwd / "tools"))
    monkeypatch.setenv("UV_TOOL_BIN_DIR", str(folder))
    monkeypatch.setenv("PIP_INDEX_URL", index.url)
    monkeypatch.setenv("PATH", f"{folder}:{Path(sys.executable).parent}:{os.environ['PATH']}")
    uv("tool", "install", "--python", sys.executable, tool_wheel)
    (folder / "uv").symlink_to(find_uv_bin())


def run(*command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def test_the_makefile_survives_a_change_of_pin():
    Path("train.py").write_text("import tensorflow; print('trained on', tensorflow.__version__)")
    make = ("make", "-f", EXAMPLES / "example.mk", "train")
    Path("requirements.txt").write_text("tensorflow==2.15.0\ntoy\n")
    assert "trained on 2.15.1" in run(*make).stdout
    assert "up to date" in run(*make).stdout

    Path("requirements.txt").write_text("tensorflow==2.18.0\nmisspelt\n")
    run(*make, status=2)
    assert versions("venv")["tensorflow-cpu"] == "2.15.1"
    Path("requirements.txt").write_text("tensorflow==2.18.0\n")
    assert "trained on 2.18.1" in run(*make).stdout
    assert "toy" not in versions("venv")
    assert "up to date" in run(*make).stdout


def test_the_github_actions_job(cwd):
    file = EXAMPLES / "github-actions.yml"
    if shutil.which("actionlint"):
        run("actionlint", file)
    steps = yaml.safe_load(file.read_text())["jobs"]["test"]["steps"]
    _installing, *scripts = [step["run"] for step in steps if "run" in step]
    added = cwd / "github-path"
    added.touch()

    def run_step(script, status=0):
        path = ":".join([*added.read_text().splitlines(), os.environ["PATH"]])
        runner = {"RUNNER_TEMP": str(cwd / "temp"), "GITHUB_PATH": str(added), "PATH": path}
        return run("bash", "-ec", script, status=status, env=os.environ | runner)

    Path("requirements.txt").write_text("tensorflow==2.15.0\ntoy\n")
    test = "import toy, unittest\nclass Test(unittest.TestCase):\n  def test(self): assert toy.__version__"
    Path("test_project.py").write_text(test)
    assert "Ran 1 test" in [run_step(script) for script in scripts][-1].stderr

    Path("requirements.txt").write_text("tensorflow==2.20.0\n")
    assert "cannot run on the GPU" in run_step(scripts[0], status=3).stderr


def test_a_folder_of_wheels_serves_a_machine_with_no_network(index, tool_wheel, cwd, monkeypatch):
    cli("create", "teachers", "--tensorflow", "2.15", "--with", "plot", "--no-verify")
    run(EXAMPLES / "offline-prepare.sh", "teachers", tool_wheel, "prepared")
    drive = Path("prepared").rename(cwd / "USB drive")

    index.asked.clear()
    monkeypatch.setenv("UV_CACHE_DIR", str(cwd / "empty-cache"))
    run("sh", drive / "install.sh", "students")
    assert versions("students") == versions("teachers")
    assert run_python("students", "import plot; print(plot.__version__)") == "1.0"
    assert index.asked == []


def test_removing_an_environment_with_its_kernel_and_then_the_tool(cwd, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(cwd / "jupyter"))
    kernels = cwd / "jupyter" / "kernels"
    for name in ("café", "deleted", "other"):
        (kernels / name).mkdir(parents=True)
        spec = {"argv": [str(cwd.resolve() / name / "bin/python"), "-m", "ipykernel_launcher"]}
        (kernels / name / "kernel.json").write_text(json.dumps(spec))
    for name in ("café", "other"):
        cli("create", name, "--no-verify")
    uninstall = EXAMPLES / "uninstall.sh"

    assert "did not make jupyter" in run(uninstall, "café", "jupyter", status=2).stderr
    assert Path("café").exists()
    assert list(cwd.rglob("tfmetal-setup/**/*.log"))
    run(uninstall, "--tool", "café", "deleted")
    assert [kernel.name for kernel in kernels.iterdir()] == ["other"]
    assert not Path("café").exists()
    assert not os.path.lexists("bin/tfmetal-setup")
    assert not list(cwd.rglob("tfmetal-setup/**/*.log"))
    assert run_python("other", "import tensorflow; print(tensorflow.__version__)") == "2.18.1"
