import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

import toy
from accidents import as_first_release_left_it
from support import uv, versions
from tfmetal_setup import create
from tfmetal_setup.environment import constraints, ownership


@pytest.fixture
def env(index, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(find_uv_bin()).parent}:{os.environ['PATH']}")
    return create("my env", verify=False).path


def activated(script, shell="bash"):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    name = "activate.fish" if shell == "fish" else "activate"
    source = f"{'.' if shell == 'sh' else 'source'} './my env/bin/{name}'"
    return subprocess.run([shell, "-c", f"{source}; {source}; {script}"], capture_output=True, text=True)


@pytest.mark.parametrize("shell", ["sh", "bash", "zsh", "fish"])
def test_uv_pip_is_held_while_the_environment_is_active(env, shell):
    in_a_script = "sh -c 'uv -q pip install -U numpy plot'"
    done = activated(f"{in_a_script}; uv pip install layers; deactivate; env", shell)
    assert versions(env) == toy.LOCKS["2.18"] | {"plot": "1.0"}, done.stderr
    assert "tfmetal-shims" not in done.stdout
    assert "UV_CONSTRAINT" not in done.stdout


def test_other_projects_are_not_held(env):
    Path("project").mkdir()
    Path("project/pyproject.toml").write_text('[project]\nname = "p"\nversion = "1"\n')
    for name in ("named", "activated"):
        uv("venv", "-p", sys.executable, name)
    done = activated(
        f"""
        (cd project && uv add -p {sys.executable} numpy)
        uv pip install -p named numpy
        . activated/bin/activate && uv pip install numpy""".strip()
    )
    for other in ("project/.venv", "named", "activated"):
        assert versions(other) == {"numpy": "2.6.0"}, done.stderr


def test_the_shim_holds_just_the_commands_that_install_here(env):
    held = {
        "pip install x": True,
        "pip -q sync r.txt": True,
        "pip install -p 3.11 run": True,
        "pip install --python 'my env/bin/python' x": True,
        "pip install '--python=./my env' x": True,
        "pip install -p /usr/bin/python3 x": False,
        "pip install --system x": False,
        "pip install --target=there x": False,
        "pip compile r.in": False,
        "run pip install x": False,
        "tool install x": False,
        "sync": False,
        "": False,
    }
    Path("mock").mkdir()
    Path("mock/uv").write_text('#!/bin/sh\necho "$UV_CONSTRAINT"\n')
    Path("mock/uv").chmod(0o755)
    commands = "\n".join(f"uv {words}" for words in held)
    done = activated(f'export UV_CONSTRAINT=mine PATH="${{PATH%%:*}}:$PWD/mock:$PATH"\n{commands}')
    both = f"mine {(env / ownership.CONSTRAINTS).as_uri()}"
    assert done.stdout.splitlines() == [both if is_held else "mine" for is_held in held.values()]


def test_no_uv_appears_where_there_is_none(env):
    Path("tools").mkdir()
    Path("tools/basename").symlink_to(shutil.which("basename"))
    script = "PATH=$PWD/tools; . './my env/bin/activate'; command -v uv || echo none"
    assert subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout == "none\n"


@pytest.mark.parametrize("edit", ["", "export MINE=1\n"])
def test_the_first_releases_variable_is_taken_out_of_the_scripts(env, edit):
    as_first_release_left_it(env)
    with (env / "bin/activate").open("a") as script:
        script.write(edit)
    (env / ownership.CONSTRAINTS).write_text("")
    assert "UV_CONSTRAINT" in activated("env").stdout
    assert create(env, verify=False).outcome == "updated"
    assert not constraints.are_missing(env)
    for name in ("activate", "activate.fish"):
        assert "UV_CONSTRAINT" not in (env / "bin" / name).read_text()
    done = activated("env; deactivate")
    assert (done.stderr, "MINE=1" in done.stdout) == ("", bool(edit))
    assert (env / ownership.CONSTRAINTS).read_text() == ""
