"""What a rebuild takes for the user's."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import toy
from accidents import as_first_release_left_it, contents
from support import GOLDEN, uv
from tfmetal_setup import create
from tfmetal_setup.environment import ownership

SITE = f"lib/python{toy.PYTHON}/site-packages"


def make(maker):
    root = Path("env").absolute()
    if maker in ("create", "0.1.0"):
        create(root, packages=["toy"], verify=False)
    elif maker == "uv":
        uv("venv", "-p", sys.executable, root)
    elif maker == "venv":
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", root], check=True)
    if maker in ("uv", "venv"):
        uv("pip", "install", "-p", root, "toy")
    if maker == "0.1.0":
        as_first_release_left_it(root)
        shutil.copytree(GOLDEN / "0.1.0/guard", root / SITE, dirs_exist_ok=True)
    return root


def edit(file):
    """Keeps the size and the time, and leaves uv's cache alone, which may share the file."""
    before, data = file.stat(), file.read_bytes()
    file.unlink()
    file.write_bytes(b"#~" + data[2:])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    return file.read_bytes()


@pytest.mark.parametrize("maker", ["create", "uv", "venv"])
def test_an_unedited_environment_is_replaced_whatever_its_files_times(index, maker):
    root = make(maker)
    os.utime(root / "pyvenv.cfg", (0, 0))
    assert create(root, force=True, verify=False).outcome == "created"
    kept = [path for folder in ownership.set_aside(root) for path in contents(folder)]
    assert all(map(ownership.is_activation_script, kept))
    assert bool(kept) == (maker == "venv")  # no record vouches for its scripts


@pytest.mark.parametrize("maker", ["create", "0.1.0", "uv", "venv"])
def test_no_edit_to_any_file_is_lost(index, maker, caplog):
    root = make(maker)
    names = ["bin/activate", "bin/activate.csh", "bin/toy", f"{SITE}/toy/__init__.py", "pyvenv.cfg"]
    if maker in ("create", "0.1.0"):
        names += ["tfmetal-constraints.txt", "pip.conf"]
    if maker == "0.1.0":
        names += [f"{SITE}/tfmetal_guard/xla.py"]
    (root / "train.py").write_text("mine")
    names.append("train.py")
    edited = {name: edit(root / name) for name in names}

    create(root, force=True, verify=False)
    (folder,) = ownership.set_aside(root)
    for name in {"train.py", "pip.conf"} & edited.keys():
        assert (root / name).read_bytes() == edited.pop(name)
    assert edited.items() <= contents(folder).items()
    assert str(folder) in caplog.text
    create(root, force=True, verify=False)
    assert ownership.set_aside(root) == (folder,)


@pytest.mark.parametrize(
    "name",
    ["bin/python3.11-notes.txt", "bin/pip3.sh", f"{SITE}/toy/__pycache__/a.txt", f"{SITE}/x.dist-info/a"],
)
def test_a_name_like_a_generated_files_is_still_the_users(cwd, name):
    Path("env", name).parent.mkdir(parents=True)
    Path("env", name).touch()
    assert not ownership.is_replaceable(cwd / "env", name, {})


def test_a_record_that_is_damaged_or_leads_outside_vouches_for_nothing(cwd):
    site = cwd / "env" / SITE
    (site / "a-1.dist-info").mkdir(parents=True)
    (site / "a.py").touch()
    (site / "unhashed.py").touch()
    os.mkfifo(site / "pipe")
    rows = b"../../../../outside,,\n/etc/hosts,,\n../../..,,\n"
    rows += b"a.py,md99=x,0\npipe,sha256=x,0\nunhashed.py,,\n\xff\0\n"
    (site / "a-1.dist-info/RECORD").write_bytes(rows)
    recorded = ownership.digests(cwd / "env", ownership.packages(cwd / "env"))
    for name in ("a.py", "pipe", "unhashed.py"):
        assert not ownership.is_replaceable(cwd / "env", f"{SITE}/{name}", recorded)
    assert ownership.top_entries(cwd / "env") == ["lib"]
