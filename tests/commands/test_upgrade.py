"""`upgrade`, on toy packages."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import toy
import toy_gpu
from support import HERE, cli, cli_json, find_python, run_python, snapshot, uv, versions
from tfmetal_setup import CheckError, NoStackError, UsageError, add, create, doctor, upgrade

pytestmark = pytest.mark.usefixtures("index")

OLD, NEW = toy.LOCKS["2.15"], toy.LOCKS["2.18"]


def make(*packages, **options):
    return create("env", packages=packages, verify=False, **options).path


def move(**options):
    return upgrade("env", verify=False, **options)


def by_hand(*arguments):
    uv("pip", "install", "-p", "./env", *arguments)


def use_locks(folder, locks, monkeypatch):
    monkeypatch.setenv("TFMETAL_SETUP_MATRIX", str(toy.write_matrix(folder, locks)))


def test_with_no_options_the_stack_stays_and_gets_todays_pins(cwd, monkeypatch):
    use_locks(cwd / "old", {"2.15": OLD | {"requests": "2.30.0", "toy": "1.0"}}, monkeypatch)
    make("plot")
    use_locks(cwd / "new", toy.LOCKS, monkeypatch)
    assert move().changes == ("requests 2.30.0 -> 2.32.0", "toy 1.0 removed")
    assert versions("env") == OLD | {"plot": "1.0"}
    before = snapshot("env")
    assert (move().outcome, snapshot("env")) == ("unchanged", before)
    assert create("env", packages=["plot"], verify=False).outcome == "unchanged"


def test_another_stack_keeps_packages_and_files():
    make("toy", keras=2)
    by_hand("plot==1.0", "old-client")
    Path("env/notes.txt").write_text("mine")
    data = cli_json("upgrade", "env", "--keras", "3", "--no-verify")
    assert data["changes"] == ["numpy 1.26.4 -> 2.0.2", "tensorflow-cpu 2.15.1 -> 2.18.1"]
    assert (data["stack"]["id"], data["outcome"], data["dropped"]) == ("2.18", "updated", [])
    assert versions("env") == NEW | {"toy": "1.0", "plot": "1.0", "old-client": "1.0", "requests": "2.30.0"}
    assert Path("env/notes.txt").read_text() == "mine"
    assert "numpy==2.0.2" in Path("env/tfmetal-constraints.txt").read_text()
    assert create("env", keras=3, verify=False).outcome == "unchanged"
    assert [finding.severity for finding in doctor("env").findings] == ["info"]


def test_a_patch_to_a_package_that_moves_is_set_aside():
    make(keras=2)
    (patched,) = Path("env").glob("lib/*/site-packages/numpy/__init__.py")
    patched.unlink()  # it is a hard link into uv's cache
    patched.write_text("mine")
    (folder,) = move(keras=3).set_aside
    assert (folder / patched.relative_to("env")).read_text() == "mine"


def test_a_dry_run_changes_nothing_and_foretells_the_change():
    make("toy", keras=2)
    before = snapshot("env")
    foretold = move(keras=3, dry_run=True).changes
    assert "numpy 1.26.4 -> 2.0.2" in cli("upgrade", "env", "--keras", "3", "--dry-run").stdout
    assert snapshot("env") == before
    assert move(keras=3).changes == foretold


@pytest.mark.parametrize("moved", [False, True])
def test_what_cannot_come_is_named_first_and_goes_only_by_force(moved):
    make("old-science", "toy", "plot")
    folder = Path("env").rename("elsewhere") if moved else Path("env")
    before = snapshot(folder)
    with pytest.raises(NoStackError, match="old-science") as refusal:
        upgrade(folder, keras=3, verify=False)
    assert "toy" not in refusal.value.message
    assert upgrade(folder, keras=3, dry_run=True).dropped == ("old-science==1.0",)
    assert snapshot(folder) == before
    assert upgrade(folder, keras=3, force=True, verify=False).dropped == ("old-science==1.0",)
    assert versions(folder) == NEW | {"toy": "1.0", "plot": "1.0"}


def test_a_package_that_needs_one_that_cannot_come_is_named_too(index):
    index.files.update([toy.wheel("lab", "1.0", ["old-science"])])
    make("lab")
    assert move(keras=3, dry_run=True).dropped == ("lab==1.0", "old-science==1.0")


def test_a_package_moves_to_the_release_that_fits(index):
    index.files.update([toy.wheel("layers", "0.9", ["tensorflow>=2.15,<2.16"])])
    make("layers", keras=2)
    assert "layers 0.9 -> 1.0" in move(keras=3).changes
    assert versions("env") == NEW | {"layers": "1.0"}


def test_a_private_package_is_never_swapped_for_the_indexs(index):
    index.files.update([toy.wheel("private", "9.0")])
    make(keras=2)
    with toy.Index(dict([toy.wheel("private", "1.0", ["numpy<2"])])) as private:
        by_hand("--no-deps", "--default-index", private.url, "private")
    assert move(keras=3, dry_run=True).dropped == ("private==1.0",)


def test_a_package_that_the_lock_drops_stays_if_the_user_asked_for_it_or_needs_it(cwd, monkeypatch, index):
    index.files.update([toy.wheel("lab", "1.0", ["plot"])])
    use_locks(cwd / "old", {"2.18": NEW | {"toy": "1.0", "plot": "1.0"}}, monkeypatch)
    make("lab")
    add("env", ["toy"], verify=False)
    use_locks(cwd / "new", toy.LOCKS, monkeypatch)
    assert move().changes == ()
    assert versions("env") == NEW | {"toy": "1.0", "plot": "1.0", "lab": "1.0"}


def test_a_moved_environment_is_found_and_built_again_with_all_that_it_had():
    make("toy")
    name, content = toy.wheel("local", "1.0")
    Path(name).write_bytes(content)
    by_hand(f"./{name}", "requests==2.30.0")
    Path("env/share").mkdir(exist_ok=True)
    Path("env/share/notes.ipynb").write_text("mine")
    Path("env").rename("elsewhere")

    (moved,) = [finding for finding in doctor("elsewhere").findings if finding.id == "moved"]
    assert "upgrade" in moved.fix
    Path(name).rename("away")
    with pytest.raises(NoStackError, match=r"local: it came from .*, which is gone"):
        upgrade("elsewhere", verify=False)
    Path("away").rename(name)
    done = upgrade("elsewhere", verify=False)
    assert [change for change in done.changes if "new environment" not in change] == []
    assert done.set_aside == ()
    assert versions("elsewhere") == NEW | {"toy": "1.0", "local": "1.0", "requests": "2.30.0"}
    assert Path("elsewhere/share/notes.ipynb").read_text() == "mine"
    assert subprocess.run(["elsewhere/bin/toy"]).returncode == 0
    assert "moved" not in [finding.id for finding in doctor("elsewhere").findings]


@pytest.mark.parametrize("maker", [["venv", "--without-pip"], ["uv", "venv", "-p", sys.executable]])
@pytest.mark.parametrize("name", ["env", "it's my env"])
def test_a_hand_made_environment_is_called_moved_only_once_it_is(maker, name):
    subprocess.run([sys.executable, "-m", *maker, name], check=True)
    Path("link").symlink_to(name)
    assert "moved" not in [finding.id for finding in doctor("link").findings]
    shutil.copytree(name, "copy", symlinks=True)
    assert "moved" in [finding.id for finding in doctor("copy").findings]


def test_another_python_keeps_packages_and_files():
    other = find_python("3.10")
    matrix = Path(os.environ["TFMETAL_SETUP_MATRIX"])
    matrix.write_text(matrix.read_text().replace("pythons = [", 'pythons = ["3.10", '))
    make("toy", "plot")
    Path(f"env/lib/python{toy.PYTHON}/site-packages/mine.py").write_text("answer = 42")
    assert move(python=other).changes == ("a new environment in the same folder, on Python 3.10",)
    assert versions("env") == NEW | {"toy": "1.0", "plot": "1.0"}
    assert run_python("env", "import mine, sys; print(mine.answer, sys.version_info[1])") == "42 10"
    assert move(python=other).outcome == "unchanged"


def test_a_hand_made_environment_gets_the_lock_of_its_release():
    uv("venv", "-p", sys.executable, "env")
    by_hand("tensorflow-cpu==2.15.1", "requests==2.30.0", "toy")
    assert move().changes == ("requests 2.30.0 -> 2.32.0",)
    assert create("env", tensorflow="2.15", verify=False).outcome == "unchanged"


def test_a_failed_check_leaves_the_old_environment():
    make("toy", keras=2)
    before = snapshot("env")
    with pytest.raises(CheckError):
        upgrade("env", keras=3)
    assert snapshot("env") == before


def test_the_command_that_create_offers_for_another_stack_works():
    make("toy", keras=2)
    hint = cli_json("create", "env", "--keras", "3", status=2)["error"]["hint"]
    cli(*hint.partition("tfmetal-setup ")[2].splitlines()[0].split(), "--no-verify")
    assert versions("env") == NEW | {"toy": "1.0"}


def test_a_matrix_that_has_gone_is_not_swapped_for_the_built_in_one(cwd, monkeypatch):
    make()
    monkeypatch.delenv("TFMETAL_SETUP_MATRIX")
    (cwd / ".team").rename(cwd / "moved")
    with pytest.raises(UsageError, match="not there now"):
        move()
    assert move(matrix=cwd / "moved/matrix.toml").changes == ()


def test_a_stack_that_the_matrix_drops_gives_way_to_one_with_its_keras(cwd, monkeypatch):
    make(tensorflow="2.15")
    (receipt,) = Path("env").glob("*receipt.json")
    receipt.write_text(receipt.read_text().replace('"2.15"', '"2.14"'))
    assert move().plan.stack.id == "2.15"


@pytest.mark.skipif(HERE.virtual or HERE.kind == "intel", reason="this machine gets no plugin")
def test_the_gpu_is_left_only_on_request_and_never_in_silence(index, monkeypatch):
    toy_gpu.add_plugin(index, monkeypatch)
    matrix = Path(os.environ["TFMETAL_SETUP_MATRIX"])
    head, _, tail = matrix.read_text().rpartition("pythons = [")
    matrix.write_text(f'{head}pythons = ["3.10", {tail}')
    make(python=sys.executable)
    with pytest.raises(NoStackError, match="GPU"):
        move(python="3.10")
    hint = cli_json("create", "env", "--keras", "2", status=2)["error"]["hint"]
    moved = cli(*hint.partition("tfmetal-setup ")[2].splitlines()[0].split(), "--no-verify")
    assert "TensorFlow leaves the GPU" in moved.stderr
    assert move(keras=3).plan.device == "gpu"


def test_a_rebuild_keeps_a_package_that_setup_py_develop_linked(cwd):
    make()
    (cwd / "work").mkdir()
    (cwd / "work/mine.py").write_text("answer = 42")
    for name in ("easy-install.pth", "mine.egg-link"):
        Path(f"env/lib/python{toy.PYTHON}/site-packages", name).write_text(f"{cwd / 'work'}\n")
    Path("env").rename("elsewhere")
    upgrade("elsewhere", verify=False)
    assert run_python("elsewhere", "import mine; print(mine.answer)") == "42"


def test_the_tools_own_environment_is_refused():
    with pytest.raises(UsageError, match="runs from"):
        upgrade(sys.prefix)
