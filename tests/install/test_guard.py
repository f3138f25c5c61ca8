"""The guard as an installed distribution. Nothing here needs TensorFlow."""

import os
import shutil
import stat
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from uv import find_uv_bin

from support import GOLDEN, MATRIX, ROOT, uv
from tfmetal_setup import environment, matrix
from tfmetal_setup.environment.guard import (
    files,
    is_installed,
    is_needed,
    outdated,
    skipped,
    stored_cures,
    tool_version,
)
from tfmetal_setup.install import guard
from tfmetal_setup.machine import Machine
from tfmetal_setup.matrix import Situation
from tfmetal_setup.matrix.cures import is_cure
from tfmetal_setup.util import process, wheels

CURES = ("cpu:TopKV2", "fusion-off", "xla-off")
TEAM = replace(MATRIX, faults=MATRIX.faults[:1])
SECOND_STARTER = "tensorflow/python/platform/self_check/__init__.py"


def new_env(folder):
    uv("venv", "--no-project", "--python", sys.executable, folder)
    return environment.find(folder)


def output(*command):
    done = process.run(command)
    assert done.returncode == 0, done.stderr
    return done.stdout


def by_pip(env, *arguments):
    return output(sys.executable, "-m", "pip", "--isolated", "--python", env.python, *arguments)


def by_uv(env, *arguments):
    return output(find_uv_bin(), "--no-config", "pip", *arguments, "--python", env.python)


def tree(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def state(env):
    return is_installed(env.site_packages), skipped(env.site_packages), outdated(env.site_packages, MATRIX)


@pytest.fixture
def env(tmp_path):
    return new_env(tmp_path / "my env")


@pytest.mark.parametrize("text", [*CURES, "meta-optimizer-off", "cpu:MatMulV2", "cpu:Relu6"])
def test_cures_are_recognised(text):
    assert is_cure(text)


@pytest.mark.parametrize("text", ["", "xla", "cpu:", "cpu:top_k", "cpu:A\n", "cpu:MatMul", "cpu:Relu"])
def test_other_text_is_no_cure(text):
    assert not is_cure(text)


def test_a_new_guard_replaces_the_old(env):
    guard.install(env, TEAM)
    assert "faults.json" in outdated(env.site_packages, MATRIX)
    guard.install(env, MATRIX)
    assert state(env) == (True, None, "")
    assert len(list(env.site_packages.glob("*.dist-info"))) == 1


def test_the_wheel_depends_on_the_matrix_and_on_nothing_else():
    assert guard.build(MATRIX) == guard.build(matrix.load())
    assert guard.build(MATRIX).version != guard.build(TEAM).version
    assert Version(guard.build(MATRIX).version).local  # which no public index accepts


@pytest.mark.slow
def test_pip_installs_the_same_guard_from_its_source(env):
    by_uv(env, "install", ROOT / "guard")
    assert state(env) == (True, None, "")
    (folder,) = env.site_packages.glob("*.dist-info")
    assert folder.name == f"tfmetal_guard-{tool_version()}+source.dist-info"


@pytest.mark.parametrize("installer", [by_uv, pytest.param(by_pip, marks=pytest.mark.slow)])
def test_a_freeze_carries_the_guard_once_its_environment_is_gone(env, tmp_path, monkeypatch, installer):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "Application Support"))
    guard.install(env, MATRIX)
    assert "tfmetal-guard" in installer(env, "list")
    freeze = installer(env, "freeze")
    assert Requirement(freeze.strip()).url.startswith("file:///")
    shutil.rmtree(env.root)

    copy = new_env(tmp_path / "copy")
    before = tree(copy.site_packages)
    (tmp_path / "freeze.txt").write_text(freeze)
    installer(copy, "install", "--no-index", "-r", tmp_path / "freeze.txt")
    assert state(copy) == (True, None, "")

    guard.install(copy, TEAM)
    installer(copy, "uninstall", "tfmetal-guard", *(["--yes"] if installer is by_pip else []))
    assert state(copy) == (False, None, "")
    left = {name for name, content in tree(copy.site_packages).items() if content and ".pyc" not in name}
    assert left == before.keys()


def test_a_home_that_cannot_be_written_to(env, tmp_path, monkeypatch):
    (tmp_path / "a file").touch()  # permissions would not stop root
    monkeypatch.setenv("HOME", str(tmp_path / "a file"))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    guard.install(env, MATRIX)
    line = by_uv(env, "freeze", "--no-cache").strip()
    shutil.rmtree(env.root)
    output(find_uv_bin(), "venv", "--no-cache", "--no-project", "--python", sys.executable, env.root)
    by_uv(env, "install", "--no-cache", "--no-index", line)
    assert is_installed(env.site_packages)


@pytest.mark.parametrize("form", ["0.1.0, loose files", "0.1.0, exported wheel", "0.2.0"])
def test_the_guard_of_an_earlier_release_is_taken_over(env, tmp_path, form):
    before = tree(env.site_packages)
    if form == "0.1.0, loose files":
        shutil.copytree(GOLDEN / "0.1.0/guard", env.site_packages, dirs_exist_ok=True)
    elif form == "0.2.0":
        by_uv(env, "install", *GOLDEN.glob("0.2.0/export/*.whl"))
    else:
        members = {name: content for name, content in tree(GOLDEN / "0.1.0/guard").items() if content}
        name, content = wheels.build("tfmetal-guard", "1+g0123456789", members)
        (tmp_path / name).write_bytes(content)
        by_uv(env, "install", tmp_path / name)
    assert is_installed(env.site_packages)
    assert stored_cures(env) == ({"fusion-off"} if form == "0.2.0" else set(CURES))
    assert outdated(env.site_packages, MATRIX)

    guard.install(env, MATRIX)
    assert state(env) == (True, None, "")
    guard.remove(env)
    assert tree(env.site_packages) == before


def test_a_guard_from_a_newer_tool_is_not_outdated(env):
    guard.install(env, MATRIX)
    (env.site_packages / SECOND_STARTER).write_text("# Written by tfmetal-setup. Another release.")
    assert SECOND_STARTER in outdated(env.site_packages, MATRIX)
    (folder,) = env.site_packages.glob("*.dist-info")
    folder.rename(folder.with_name("tfmetal_guard-999+g0.dist-info"))
    assert outdated(env.site_packages, MATRIX) == ""


def test_the_users_files_are_left_alone_and_all_the_guards_go(env):
    site = env.site_packages
    theirs = ["sitecustomize.py", "sitecustomize/__init__.py", "distutils.py", "tensorflow/python/x.py"]
    for name in theirs:
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text("mine = 1")
    before = tree(site)
    guard.install(env, MATRIX)
    output(
        env.python, "-S", "-m", "compileall", "-q", site / "tfmetal_guard/choose.py", site / SECOND_STARTER
    )
    assert state(env) == (True, None, "")
    assert not set(theirs) & set(env.distributions()["tfmetal-guard"].files())

    guard.remove(env)
    guard.remove(env)
    assert tree(site) == before
    assert state(env) == (False, None, "")


def test_hard_links_are_never_written_through(env, tmp_path):
    guard.install(env, MATRIX)
    cache = tmp_path / "cache"
    cache.mkdir()
    for number, name in enumerate(files(MATRIX)):
        os.link(env.site_packages / name, cache / str(number))
    before = tree(cache)
    guard.install(env, TEAM)
    assert tree(cache) == before
    assert {path.stat().st_nlink for path in cache.iterdir()} == {1}


def test_damage_to_any_file_is_seen_and_installing_mends_it(env):
    guard.install(env, MATRIX)
    for name, content in files(MATRIX).items():
        path = env.site_packages / name
        if name.startswith("tfmetal_guard/"):
            path.unlink()
            assert not is_installed(env.site_packages), name
            path.write_bytes(content[:-9] + b"#")
            assert "damaged" in skipped(env.site_packages), name
            path.write_bytes(content)
    (env.site_packages / "tfmetal_guard/startup.py").unlink()
    guard.install(env, MATRIX)
    assert state(env) == (True, None, "")


def test_a_hidden_pth_file_matters_only_without_the_second_starter(env, monkeypatch):
    guard.install(env, MATRIX)
    monkeypatch.setattr(Path, "lstat", lambda path: SimpleNamespace(st_flags=stat.UF_HIDDEN))
    assert skipped(env.site_packages) is None
    (env.site_packages / SECOND_STARTER).unlink()
    assert "hidden" in skipped(env.site_packages)


@pytest.mark.parametrize(
    ("macos", "tensorflow", "python", "gpu", "expected"),
    [
        ("15", "2.19.1", "3.11", True, True),
        ("15", "2.18.1", "3.12", False, True),
        ("15", "2.19.1", "3.12", False, False),
        ("15", "2.18.1", "3.11", False, False),
        (None, "2.18.1", "3.12", False, False),
    ],
)
def test_which_environments_get_a_guard(macos, tensorflow, python, gpu, expected):
    machine = Machine("apple-silicon", Version(macos)) if macos else Machine("linux")
    assert is_needed(MATRIX, Situation(machine, Version(tensorflow), Version(python), gpu)) is expected


def test_a_conda_environment(tmp_path):
    site = tmp_path / "lib/python3.11/site-packages"
    site.mkdir(parents=True)
    (tmp_path / "conda-meta").mkdir()
    env = environment.find(tmp_path)
    guard.install(env, MATRIX)
    assert (env.kind, state(env)) == ("conda", (True, None, ""))
