"""`create`'s handling of folders, receipts and installers, on toy packages."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version

import toy
from support import HERE, cli, cli_json, run_python, snapshot, uv, versions
from tfmetal_setup import InstallError, UsageError
from tfmetal_setup.install import pythons
from tfmetal_setup.machine import Machine, describe
from tfmetal_setup.planning.request import named_python

pytestmark = pytest.mark.usefixtures("index")


def create(*arguments, status=0, **options):
    return cli_json("create", "--no-verify", *arguments, status=status, **options)


def test_the_same_request_changes_nothing_and_keeps_what_was_added(index):
    assert create("env")["stack"] == {
        "id": "2.18",
        "device": "cpu",
        "python": toy.PYTHON,
        "packages": toy.LOCKS["2.18"],
    }
    uv("pip", "install", "-p", "./env", "toy", "requests==2.30.0")
    before, index.asked = snapshot("env"), []
    assert create("env")["outcome"] == create("env", "--tensorflow", "2.18")["outcome"] == "unchanged"
    assert (snapshot("env"), index.asked) == (before, [])


@pytest.mark.parametrize(
    "command",
    ["install numpy==2.6.0", "uninstall requests", "install tensorflow", "install tensorflow-cpu==2.15.1"],
)
def test_drift_is_noticed_and_put_right(command):
    create("env")
    uv("pip", "install", "-p", "./env", "toy")
    uv("pip", *command.split(), "-p", "./env")
    assert "drift" in [finding["id"] for finding in cli_json("doctor", "env", status=None)["findings"]]
    assert "Restoring the lock" in cli("create", "env", "--no-verify").stderr
    assert versions("env") == toy.LOCKS["2.18"] | {"toy": "1.0"}
    assert run_python("env", "import tensorflow; print(tensorflow.__version__)") == "2.18.1"


def test_another_request_needs_force_and_dropped_packages_are_listed():
    create("env", "--with", "toy")
    before = snapshot("env")
    assert "--force" in create("env", "--keras", "2", status=2)["error"]["hint"]
    assert snapshot("env") == before
    assert create("env", "--keras", "2", "--force")["dropped"] == ["toy==1.0"]
    assert versions("env") == toy.LOCKS["2.15"]
    assert not Path("env/bin/toy").exists()


def test_a_newer_matrix_does_not_turn_the_same_request_into_another():
    matrix = Path(os.environ["TFMETAL_SETUP_MATRIX"])
    text = matrix.read_text()
    head, _, old = text.split("[[stacks]]")
    matrix.write_text(f"{head}[[stacks]]{old}")
    assert create("env")["stack"]["id"] == "2.15"
    matrix.write_text(text)
    again = create("env")
    assert (again["stack"]["id"], again["outcome"]) == ("2.15", "unchanged")


def test_a_failed_check_leaves_no_folder_or_the_old_one():
    failure = cli_json("create", "deep/down/env", status=1)
    assert "fail" in [check["status"] for check in failure["checks"]]
    assert Path(failure["log"]).read_text()
    assert not Path("deep").exists()
    create("env", "--keras", "2")
    before = snapshot("env")
    cli("create", "env", "--force", status=1)
    assert snapshot("env") == before


@pytest.mark.parametrize("force", [[], ["--force"]])
def test_what_is_not_an_environment_is_never_touched(force):
    Path("thesis").mkdir()
    Path("thesis/draft.tex").write_text("x")
    Path("dangling").symlink_to("nowhere")
    before = snapshot("thesis")
    for target in (
        "thesis",
        "thesis/draft.tex",
        "thesis/draft.tex/env",
        "dangling",
        "a:b",
        "",
        "a\nb",
        sys.prefix,
    ):
        assert create(*force, target, status=2)["error"]["code"] in ("bad-target", "bad-path")
    assert snapshot("thesis") == before
    assert not Path("nowhere").exists()


def test_a_rebuild_keeps_the_users_files():
    create("env")
    site = f"lib/python{toy.PYTHON}/site-packages"
    staying = ["train.py", "bin/run.sh", "lib/mine.py", ".gitignore", "pip.conf", f"{site}/sitecustomize.py"]
    for name in (*staying, "bin/activate"):
        with Path("env", name).open("a") as file:
            file.write("\nmine = 1\n")
    (folder,) = create("env", "--force")["set_aside"]
    assert list(snapshot(folder)) == ["bin/activate"]  # the new environment needs its own
    for file in (*(Path("env", name) for name in staying), Path(folder, "bin/activate")):
        assert "mine = 1" in file.read_text()


@pytest.mark.parametrize("maker", [["venv", "--without-pip"], ["uv", "venv", "-p", sys.executable]])
def test_a_hand_made_environment_is_replaced_only_with_force(maker):
    subprocess.run([sys.executable, "-m", *maker, "env"], check=True)
    uv("pip", "install", "-p", "./env", "toy")
    assert "doctor env --fix" in create("env", status=2)["error"]["hint"]
    assert "toy==1.0" in create("env", "--force")["dropped"]


@pytest.mark.parametrize("name", ['-it\'s "x" café [1] $(touch pwned) 50%#? a\\b', "v1", "3.11"])
def test_any_name_works_and_the_printed_command_activates_it(name):
    output = cli("create", "--no-verify", "--with", "toy", "--", name).stdout
    activate = output.partition("Activate it with: ")[2].strip()
    script = f'{activate} && toy ran && python -c "import tensorflow, sys; print(sys.prefix)"'
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == [str(Path(name).absolute())], done.stderr
    assert not Path("pwned").exists()
    assert create("--force", "--", name)["outcome"] == "created"


def test_a_link_the_current_folder_and_the_active_environment_can_be_rebuilt(cwd):
    Path("real").mkdir()
    Path("link").symlink_to("real")
    create("link")
    assert create("real")["outcome"] == "unchanged"
    active = os.environ | {"VIRTUAL_ENV": str(cwd / "real"), "PATH": f"{cwd}/real/bin:{os.environ['PATH']}"}
    inode = Path("real").stat().st_ino
    create(".", "--keras", "2", "--force", "--python", "./bin/python", cwd="link", env=active)
    assert Path("link").is_symlink()
    assert Path("real").stat().st_ino == inode
    assert run_python("link", "import tensorflow; print(tensorflow.__version__)") == "2.15.1"


def test_a_moved_environment_is_not_called_up_to_date():
    create("env")
    shutil.copytree("env", "copy", symlinks=True)
    assert "moved or copied" in create("copy", status=2)["error"]["message"]


def test_the_callers_project_and_variables_change_nothing(cwd):
    Path("pyproject.toml").write_text('[tool.uv]\noverride-dependencies = ["numpy==2.6.0"]\n')
    Path(".python-version").write_text("3.4")
    Path("bad.txt").write_text("numpy==2.6.0")
    names = ("UV_CONSTRAINT", "UV_OVERRIDE", "UV_EXCLUDE", "UV_PYTHON", "VIRTUAL_ENV")
    variables = dict.fromkeys(names, str(cwd / "bad.txt")) | {
        "UV_VENV_CLEAR": "1",
        "UV_PYTHON_PREFERENCE": "only-managed",
    }
    create("env", "--with", "toy", env=os.environ | variables)
    assert versions("env") == toy.LOCKS["2.18"] | {"toy": "1.0"}


def test_a_python_is_found_past_a_broken_shim(cwd, monkeypatch):
    monkeypatch.delenv("TFMETAL_SETUP_PYTHON")
    for name in ("python", "python3", f"python{toy.PYTHON}"):
        (cwd / name).write_text("#!/bin/sh\nexit 127\n")
        (cwd / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{cwd}:{Path(sys.executable).resolve().parent}:/usr/bin:/bin")
    assert create("env")["stack"]["python"] == toy.PYTHON
    assert create("other", "--python", f"{toy.PYTHON}.99", status=4)["error"]["code"] == "no-python"
    assert create("other", "--python", "./python3", status=2)["error"]["code"] == "bad-python"


def test_a_damaged_or_newer_receipt_is_an_error_until_force():
    create("env")
    damaged = dict.fromkeys(["", '{"format": 1', "[]", '{"format": 1}'], "bad-receipt")
    for text, code in (damaged | {'{"format": 2}': "newer-format"}).items():
        Path("env/tfmetal-receipt.json").write_text(text)
        before = snapshot("env")
        assert create("env", status=2)["error"]["code"] == code
        assert cli_json("add", "env", "toy", status=2)["error"]["code"] == code
        assert code in [finding["id"] for finding in cli_json("doctor", "env")["findings"]]
        assert snapshot("env") == before
    create("env", "--force")


def test_a_mac_takes_uvs_own_python_for_its_processor(cwd, monkeypatch):
    monkeypatch.setenv("UV_PYTHON_INSTALL_DIR", str(cwd))
    for name in (
        "3.11.9-macos-aarch64",
        "3.11.13-macos-aarch64",
        "3.11.14-macos-x86_64",
        "3.2.9-macos-x86_64",
        "3.11.15+freethreaded-macos-aarch64",
    ):
        (cwd / f"cpython-{name}-none/bin").mkdir(parents=True)
        (cwd / f"cpython-{name}-none/bin/python3").touch()
    path, version = pythons.find(describe("15", "M1"), [Version("3.11")])
    assert (path.parts[-3], str(version)) == ("cpython-3.11.13-macos-aarch64-none", "3.11.13")
    with pytest.raises(InstallError, match=r"No Python 3\.2 for aarch64"):
        pythons.find(describe("15", "M1"), [Version("3.2")])


def test_a_python_for_another_processor_is_refused():
    other = Machine("intel" if HERE.architecture == "aarch64" else "apple-silicon", Version("15"))
    with pytest.raises(UsageError, match="not CPython for"):
        named_python(sys.executable, other)


def test_a_teams_environment_keeps_to_its_own_matrix(monkeypatch):
    create("env", "--keras", "2")
    monkeypatch.delenv("TFMETAL_SETUP_MATRIX")
    assert cli_json("add", "env", "plot", "--no-verify")["changes"] == ["plot 1.0"]
    assert cli_json("doctor", "env", "--dry-run")["changes"] == []
    monkeypatch.delenv("TFMETAL_SETUP_PYTHON")  # the real matrix may have no stack for this Python
    assert "--force" in create("env", "--keras", "2", status=2)["error"]["hint"]
