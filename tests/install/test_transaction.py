"""The transaction alone, killed at each file operation. A stand-in installer makes that affordable."""

import contextlib
import errno
import io
import itertools
import os
import shutil
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from accidents import contents, killed_at
from tfmetal_setup import SetupError, doctor
from tfmetal_setup.environment import ownership
from tfmetal_setup.install import transaction
from tfmetal_setup.install.transaction import journal
from tfmetal_setup.install.transaction.project_files import ProjectEdit
from tfmetal_setup.util import wheels

SITE = "lib/python3.11/site-packages"


def save(path, text):
    """As editors and installers do: a new file takes the old one's place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text(text)


def install(root, name, version, *more, site=SITE):
    for package in ownership.packages(root):
        if package.name == name:
            for path in ownership.digests(root, [package]):
                (root / path).unlink()
            package.path.rmdir()
    files = {path: f"{name} {version}".encode() for path in (f"{name}/__init__.py", *more)}
    with zipfile.ZipFile(io.BytesIO(wheels.build(name, version, files)[1])) as wheel:
        for path in wheel.namelist():
            save(Path(os.path.normpath(root / site / path)), wheel.read(path).decode())


def make(root, site=SITE):
    save(root / "pyvenv.cfg", "version = 3.11\n")
    save(root / "bin/python", "")
    (root / site).mkdir(parents=True, exist_ok=True)


@pytest.fixture
def root(cwd):
    root = cwd / "env"
    make(root)
    install(root, "core", "1", "../../../bin/core")
    install(root, "other", "1")
    return root


def change(root, kind, *, fail=False, meanwhile=lambda: None, also=lambda: None, edit=None):
    with (
        contextlib.suppress(ZeroDivisionError),
        transaction.claim(root),
        transaction.begin(root, kind, {"core": "2.0", "extra": "", "rude": "1"}, edit=edit),
    ):
        if kind == "replace":
            make(root)
        install(root, "core", "2", "core/more.py")
        install(root, "extra", "1")
        also()
        save(root / "tfmetal-receipt.json", "{}")
        meanwhile()
        if fail:
            raise ZeroDivisionError


def recover(root):
    with transaction.claim(root):
        assert not journal.find(root)
    assert not list(root.glob("tfmetal-undo*"))


def in_place(root):
    return {path: data for path, data in contents(root).items() if not path.startswith(ownership.KEPT)}


def set_aside(root):
    return {path: data for folder in ownership.set_aside(root) for path, data in contents(folder).items()}


def copy(root, name):
    shutil.rmtree(root.with_name(name), ignore_errors=True)
    return shutil.copytree(root, root.with_name(name))


@pytest.mark.parametrize("fail", [False, True])
@pytest.mark.parametrize("kind", ["replace", "edit"])
@pytest.mark.slow
def test_death_at_any_file_operation_leaves_the_old_environment_or_the_new(root, kind, fail):
    old = contents(root)
    finished = copy(root, "finished")
    change(finished, kind)
    new = contents(finished)
    outcomes = []
    for point in itertools.count():
        env = copy(root, "copy")
        was_killed = killed_at(point, lambda env=env: change(env, kind, fail=fail))
        save(env / "share/notes.ipynb", "mine")
        recover(env)
        after = in_place(env)
        assert b"mine" in (after.pop("share/notes.ipynb", None), set_aside(env).get("share/notes.ipynb"))
        assert after in (old, new), point
        outcomes.append("old" if after == old else "new")
        if not was_killed:
            break
    assert not ownership.set_aside(env)
    assert outcomes == sorted(outcomes, reverse=True)
    assert set(outcomes) == ({"old"} if fail else {"old", "new"})


@pytest.mark.parametrize("kind", ["replace", "edit"])
@pytest.mark.slow
def test_a_recovery_can_itself_be_killed_anywhere(root, kind):
    old = contents(root)
    assert killed_at(None, lambda: change(root, kind, meanwhile=lambda: os._exit(9)))
    install(root, "mine", "1")
    save(root / SITE / "core/__init__.py", "patched")
    mine = {path: data for path, data in contents(root).items() if path.startswith(f"{SITE}/mine")}
    for point in itertools.count():
        env = copy(root, "copy")
        was_killed = killed_at(point, lambda env=env: recover(env))
        recover(env)
        everything = contents(env).values()
        assert old.items() <= in_place(env).items(), point
        assert all(data in everything for data in (*mine.values(), b"patched")), point
        if not was_killed:
            break
    assert mine.items() <= set_aside(env).items()


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("kind", ["replace", "edit"])
def test_what_is_saved_during_a_change_that_fails_is_kept(root, kind, has_links, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOTSUP, "no hard links")

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    mine = ["notes.txt", "share/a.ipynb", "bin/run.sh", f"{SITE}/mine.pth", f"{SITE}/extra/data.csv"]
    before = contents(root)
    change(root, kind, fail=True, meanwhile=lambda: [save(root / path, "mine") for path in mine])
    staying = mine[:3] if kind == "edit" else mine[:1]
    assert in_place(root) == before | dict.fromkeys(staying, b"mine")
    assert set_aside(root) == dict.fromkeys(set(mine) - set(staying), b"mine")


@pytest.mark.parametrize("name", ["core", "other"])
def test_a_release_chosen_by_hand_after_a_kill_is_set_aside_whole(root, name):
    before = contents(root)
    assert killed_at(None, lambda: change(root, "edit", meanwhile=lambda: os._exit(9)))
    install(root, name, "3")
    mine = {path: data for path, data in contents(root).items() if path.startswith(f"{SITE}/{name}")}
    recover(root)
    assert (in_place(root), set_aside(root)) == (before, mine)


@pytest.mark.parametrize("fail", [False, True])
def test_files_that_a_new_wheel_overwrites_are_not_lost(root, fail, caplog):
    def overwrite():
        install(root, "rude", "1", "other/__init__.py", "../../../bin/run")

    save(root / "bin/run", "my script")
    save(root / SITE / "core/__init__.py", "my patch")
    before = contents(root)
    change(root, "edit", fail=fail, also=overwrite)
    if fail:
        assert contents(root) == before
    else:
        assert set_aside(root) == {"bin/run": b"my script", f"{SITE}/core/__init__.py": b"my patch"}
        assert str(ownership.set_aside(root)[0]) in caplog.text


def test_an_error_names_what_was_set_aside(cwd):
    def fail():
        with transaction.claim(cwd / "env"), transaction.begin(cwd / "env", "replace", {}):
            save(cwd / "env/share/a.ipynb", "mine")
            raise SetupError("checks-failed", "It failed.", "Try again.")

    with pytest.raises(SetupError) as caught:
        fail()
    assert Path(caught.value.hint.split()[-1], "share/a.ipynb").read_text() == "mine"
    assert ownership.is_empty(cwd / "env")


def test_a_rollback_leaves_no_folder_or_bytecode_that_python_would_import(root):
    def run():
        for name in ("core", "extra"):
            save(root / SITE / name / "__pycache__/__init__.cpython-311.pyc", "")

    before = sorted(root.rglob("*"))
    change(root, "edit", fail=True, meanwhile=run)
    assert sorted(root.rglob("*")) == before


@pytest.mark.parametrize("kind", ["replace", "edit"])
def test_stray_files_cannot_undo_a_finished_change(root, kind):
    folder = ownership.UNDO
    strays = ["0", "done", "edit", "replace", "partial", "zzz"]
    change(root, kind, meanwhile=lambda: [save(root / folder / name, "x") for name in (".DS_Store", *strays)])
    recover(root)
    assert (root / SITE / "core/more.py").exists()
    assert sorted(set_aside(root)) == sorted(strays)


@pytest.mark.parametrize("kind", ["replace", "edit"])
def test_nothing_waits_under_a_name_with_a_leading_dot(root, kind):
    save(root / SITE / "precedence.pth", "")
    seen = []
    change(root, kind, fail=True, meanwhile=lambda: seen.extend(root.glob("*/old/**/*.pth")))
    assert [path.relative_to(root).parts[0] for path in seen] == ["tfmetal-undo"]


def test_a_journal_emptied_by_a_power_cut_loses_nothing(root):
    before = contents(root)
    assert killed_at(None, lambda: change(root, "edit", meanwhile=lambda: os._exit(9)))
    (root / "tfmetal-undo/edit.changing").write_text("")
    install(root, "mine", "1")
    recover(root)
    assert in_place(root) == before
    assert f"{SITE}/mine/__init__.py" in set_aside(root)


def test_a_change_that_release_0_3_left_is_undone(root):
    before = contents(root)
    assert killed_at(None, lambda: change(root, "edit", meanwhile=lambda: os._exit(9)))
    stored = '{"format": 1, "names": ["core"], "project": null, "digests": {}, "incomplete": false}'
    (root / "tfmetal-undo/edit.changing").write_text(stored)
    recover(root)
    assert in_place(root) == before


@pytest.mark.parametrize("kind", ["replace", "edit"])
@pytest.mark.slow
def test_a_project_and_its_environment_change_at_the_same_moment(cwd, root, kind):
    before = {"pyproject.toml": b"old", "old.whl": b"1"}
    after = {"pyproject.toml": b"new", "uv.lock": b"lock", "new.whl": b"2"}
    outcomes = set()
    for point in itertools.count():
        project = cwd / f"project-{point}"
        env = shutil.copytree(root, project / ".venv")
        ProjectEdit(project, {}, before).write()
        edit = ProjectEdit(project, before, after)
        was_killed = killed_at(point, lambda env=env, edit=edit: change(env, kind, edit=edit))
        recover(env)
        is_new = (env / SITE / "core/more.py").exists()
        files = {path: data for path, data in contents(project).items() if not path.startswith(".venv")}
        assert files == (after if is_new else before), point
        outcomes.add(is_new)
        if not was_killed:
            break
    assert outcomes == {False, True}


def test_the_users_files_are_carried_to_another_python(root):
    carried = {"train.py": "a", "share/a.ipynb": "b", ".gitignore": "*.log", "pip.conf": "[global]"}
    for path, text in (carried | {f"{SITE}/mine.pth": "c", f"{SITE}/core/__init__.py": "patch"}).items():
        save(root / path, text)
    site = "lib/python3.12/site-packages"
    with transaction.claim(root), transaction.begin(root, "replace", {}):
        assert (root / "train.py").exists()
        make(root, site)
        save(root / ".gitignore", "*")
        install(root, "core", "1", site=site)
    assert {path: (root / path).read_text() for path in carried} == carried
    assert (root / site / "mine.pth").read_text() == "c"
    assert set_aside(root) == {f"{SITE}/core/__init__.py": b"patch"}
    assert not (root / "lib/python3.11").exists()


@pytest.mark.slow
def test_a_kill_anywhere_in_carrying_files_over_leaves_them_in_place(root):
    def upgrade(env):
        with transaction.claim(env), transaction.begin(env, "replace", {}):
            make(env)

    mine = dict.fromkeys(["share/a.ipynb", "bin/run.sh", f"{SITE}/mine.pth", ".gitignore"], b"mine")
    for path in mine:
        save(root / path, "mine")
    for point in itertools.count():
        env = copy(root, "copy")
        was_killed = killed_at(point, lambda env=env: upgrade(env))
        recover(env)
        assert mine.items() <= contents(env).items(), point
        if not was_killed:
            break


def test_condas_files_are_never_touched(root):
    (root / "pyvenv.cfg").unlink()

    def conda_install():
        install(root, "other", "2")
        files = ", ".join(f'"{path}"' for path in contents(root) if "/other" in path)
        save(root / "conda-meta/other.json", f'{{"name": "other", "files": [{files}]}}')

    def fail():
        with transaction.claim(root), transaction.begin(root, "edit", {}):
            install(root, "tfmetal_guard", "1")
            raise ZeroDivisionError

    conda_install()
    before = contents(root)
    links = (root / SITE / "other/__init__.py").stat()
    with pytest.raises(ZeroDivisionError):
        fail()
    assert contents(root) == before
    assert (root / SITE / "other/__init__.py").stat().st_ctime_ns == links.st_ctime_ns


def test_tensorflows_headers_are_saved_only_when_it_may_change(root):
    install(root, "tensorflow", "1", "tensorflow/include/a.h")
    before = contents(root)
    for installs, removes, count in (
        ({"other": "2"}, [], 0),
        ({"tensorflow": "2"}, [], 1),
        ({}, ["tensorflow"], 1),
    ):
        with (
            contextlib.suppress(ZeroDivisionError),
            transaction.claim(root),
            transaction.begin(root, "edit", installs, removes),
        ):
            assert len(list(root.glob("tfmetal-undo/**/a.h"))) == count
            raise ZeroDivisionError
        assert contents(root) == before


def test_reading_never_recovers_and_names_the_way_out(root):
    assert killed_at(None, lambda: change(root, "replace", meanwhile=lambda: os._exit(9)))
    before = contents(root)
    for path in (root, root / "bin/python"):
        with pytest.raises(SetupError, match="interrupted") as caught, transaction.reading(path):
            pass
        assert (caught.value.code, "--fix" in caught.value.hint) == ("interrupted", True)
    assert contents(root) == before


def test_doctor_waits_for_a_change_under_way_and_does_not_call_it_interrupted(root, caplog):
    diagnoses = []

    def start_doctor():
        diagnoses.append(pool.submit(doctor, root))
        while "Waiting for another" not in caplog.text:
            assert not diagnoses[0].done()
            time.sleep(0.01)

    with ThreadPoolExecutor() as pool:
        change(root, "edit", meanwhile=start_doctor)
    assert "interrupted" not in [finding.id for finding in diagnoses[0].result().findings]
