"""What the user wrote, or has installed, is honoured or refused. These run real uv against toy indexes."""

import hashlib
import logging
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from packaging import tags

import toy
from support import HERE, snapshot, uv, versions
from tfmetal_setup import InstallError, NoStackError, UsageError, add, create, environment, plan, settings
from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.install import mirror, resolution
from tfmetal_setup.install.backends.venv import resolve_on_best_python
from tfmetal_setup.install.goal import Goal
from tfmetal_setup.planning import request, requirements
from tfmetal_setup.planning.choice import first_fitting
from tfmetal_setup.util import wheels

LOCK = toy.LOCKS["2.18"]


@pytest.fixture
def publish(index):
    def publish(name, version, *needs):
        file, content = toy.wheel(name, version, needs)
        index.files[file] = content

    publish("helper", "1.0")
    publish("helper", "2.0")
    publish("by-hand", "1.0", "helper<2")
    publish("needs-new", "1.0", "helper>=2")
    return publish


def create_from(text, name="r.txt"):
    Path(name).write_text(text)
    return create("env", requirements=[name], verify=False)


def resolve(*packages, installed=None, needs=None):
    """What would be installed on the 2.18 stack and these packages."""
    chosen = plan()
    goal = replace(Goal.of(chosen), packages=requirements.read(packages, ()))
    if installed:
        goal = replace(goal, current=sketch(LOCK | installed, needs or {}))
    return resolution.resolve(goal).versions


def sketch(installed, needs):
    """An environment of metadata alone."""
    site = Path(f"sketch/lib/python{toy.PYTHON}/site-packages")
    for name, version in installed.items():
        folder = site / wheels.metadata_folder(name, version)
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text("".join(f"Requires-Dist: {need}\n" for need in needs.get(name, ())))
    Path("sketch/pyvenv.cfg").write_text(f"version = {toy.PYTHON}")
    return Inventory(replace(environment.find("sketch"), python=Path(sys.executable)), HERE, plan().matrix)


BY_HAND = {"installed": {"by-hand": "1.0", "helper": "1.0"}, "needs": {"by-hand": ["helper<2"]}}


def test_add_keeps_a_hand_installed_package_working(publish):
    publish("flexible", "1.0", "helper")
    publish("flexible", "2.0", "helper>=2")
    env = create("env", verify=False).path
    uv("pip", "install", "-p", env, "by-hand")
    assert add(env, ["flexible"], verify=False).changes == ("flexible 1.0",)

    before = snapshot(env)
    with pytest.raises(NoStackError, match=r"by-hand 1\.0 is installed, and needs helper<2"):
        add(env, ["needs-new"], verify=False)
    assert snapshot(env) == before


def test_a_dependent_moves_too_where_that_fits(publish):
    publish("by-hand", "2.0", "helper>=2")
    assert resolve("needs-new", **BY_HAND) == {"needs-new": "1.0", "helper": "2.0", "by-hand": "2.0"}


def test_a_private_dependent_is_never_swapped_for_a_strangers_package(publish):
    publish("ours", "9.0")
    with pytest.raises(NoStackError, match=r"ours 1\.0 is installed"):
        resolve("needs-new", installed={"ours": "1.0", "helper": "1.0"}, needs={"ours": ["helper<2"]})


def test_what_was_already_broken_blocks_nothing(publish):
    needs = {"broken": ["helper<1", "absent", "requests>=99"]}
    found = resolve("needs-new", installed={"broken": "1.0", "helper": "1.0"}, needs=needs)
    assert found == {"needs-new": "1.0", "helper": "2.0"}


def test_a_wheel_from_a_path_cannot_break_an_installed_package(publish):
    file, content = toy.wheel("helper", "3.0")
    Path(file).write_bytes(content)
    with pytest.raises(NoStackError, match="needs helper<2"):
        resolve(file, **BY_HAND)


def test_the_guard_is_never_sought_on_an_index(index, publish):
    publish("tfmetal-guard", "9.0")
    publish("project", "1.0", "tfmetal-guard")
    guard = {"tfmetal-guard": "0.2.0+g01"}
    assert resolve("project", "tfmetal-guard", installed=guard) == {"project": "1.0"}
    assert not [path for path in index.asked if "guard" in path]


def test_a_bound_chooses_the_stack_and_moves_a_library_that_is_not_held(index):
    create_from("numpy<2\nrequests<2.31")
    assert versions("env") == toy.LOCKS["2.15"] | {"requests": "2.30.0"}


def test_a_bound_that_the_lock_meets_still_binds_the_other_packages(index):
    with pytest.raises(NoStackError, match=r"requests>=2\.32"):
        create_from("requests>=2.32\nold-client")


def test_a_wrong_hash_installs_nothing_and_the_right_one_installs(index):
    with pytest.raises(InstallError, match=r"(?i)hash mismatch"):
        create_from(f"plot==1.0 --hash=sha256:{'0' * 64}")
    assert not Path("env").exists()

    digest = hashlib.sha256(toy.WHEELS["plot-1.0-py3-none-any.whl"]).hexdigest()
    with pytest.raises(UsageError, match=r"toy==1\.0: it has no hash"):
        create_from(f"--require-hashes\nplot==1.0 --hash=sha256:{digest}\ntoy")
    create_from(f"plot==1.0 --hash=sha256:{digest}")
    assert versions("env") == LOCK | {"plot": "1.0"}


def test_the_hash_of_a_wheel_from_a_path_is_checked(index):
    file, content = toy.wheel("mine", "1.0")
    Path(file).write_bytes(content)
    with pytest.raises(InstallError, match=r"(?i)hash mismatch"):
        create_from(f"./{file} --hash=sha256:{'0' * 64}")


@pytest.mark.parametrize("setting", ["variable", "file"])
def test_pips_extra_index_supplies_private_packages_and_no_locked_one(index, publish, monkeypatch, setting):
    publish("private", "9.0")  # a stranger's
    index.password = toy.PASSWORD
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.url_with(toy.PASSWORD))
    files = [
        toy.wheel("private", "1.0", ["numpy", "requests<2.31"]),
        toy.wheel("numpy", "2.0.2", ["planted"]),
        toy.wheel("requests", "2.30.5"),
        toy.wheel("planted", "1.0"),
    ]
    with toy.Index(dict(files)) as extra:
        addresses = f"file:///a/folder/that/is/gone {extra.url}"
        if setting == "variable":
            monkeypatch.setenv("PIP_EXTRA_INDEX_URL", addresses)
        else:
            Path("pip.conf").write_text(f"[global]\nextra-index-url = {addresses}")
            monkeypatch.setenv("PIP_CONFIG_FILE", "pip.conf")
            monkeypatch.setattr(mirror, "_SYSTEM_FOLDERS", ())
        create("env", packages=["private"], verify=False)
    assert versions("env") == LOCK | {"private": "1.0", "requests": "2.30.0"}
    assert {path for path in extra.asked if path.endswith(".whl")} == {f"/files/{files[0][0]}"}


def test_a_files_own_main_index_need_not_have_the_stack(index, publish, monkeypatch):
    publish("private", "9.0")  # a stranger's
    index.password = toy.PASSWORD
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.url_with(toy.PASSWORD))
    with toy.Index(dict([toy.wheel("private", "1.0", ["numpy"])])) as private:
        create_from(f"--index-url {private.url}\nprivate")
    assert versions("env") == LOCK | {"private": "1.0"}


def test_a_folder_of_wheels_serves_without_an_index(index):
    for file, content in toy.WHEELS.items():
        Path(file).write_bytes(content)
    assert resolve("--no-index", "--find-links .", "plot") == {"plot": "1.0"}
    assert index.asked == []


def test_a_folder_of_wheels_serves_where_uvs_own_settings_allow_no_index(index, monkeypatch):
    for file, content in toy.WHEELS.items():
        Path(file).write_bytes(content)
    Path("uv.toml").write_text("no-index = true")
    monkeypatch.setenv("UV_CONFIG_FILE", "uv.toml")
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    assert resolve("--find-links .", "plot") == {"plot": "1.0"}


def test_uvs_own_folder_of_wheels_serves_beside_a_files(index, monkeypatch):
    for name in ("ours", "theirs"):
        file, content = toy.wheel(name, "1.0")
        Path(name).mkdir()
        Path(name, file).write_bytes(content)
    monkeypatch.setenv("UV_FIND_LINKS", "theirs")
    assert resolve("--find-links ours", "ours", "theirs") == {"ours": "1.0", "theirs": "1.0"}


def test_a_mirror_without_this_machines_wheel_does_not_hide_the_main_index(index, monkeypatch):
    for_windows = {"plot-1.0-cp39-cp39-win32.whl": b"not needed"}
    index.files.update(for_windows)
    with toy.Index(for_windows) as extra:
        index.lists_hashes = extra.lists_hashes = True
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", extra.url)
        assert resolve("plot==1.0") == {"plot": "1.0"}


def test_a_private_source_package_does_not_lose_to_a_strangers_compiled_wheel(index, cwd, monkeypatch):
    with zipfile.ZipFile(cwd / "source.zip", "w") as archive:
        archive.writestr("acme-2.0/PKG-INFO", "Metadata-Version: 2.2\nName: acme\nVersion: 2.0\n")
    platform = next(tag.platform for tag in tags.sys_tags())
    index.files.update([wheels.build("acme", "1.0", {}, platform)])
    with toy.Index({"acme-2.0.zip": (cwd / "source.zip").read_bytes()}) as private:
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", private.url)
        assert resolve("acme") == {"acme": "2.0"}


def test_what_only_conda_has_is_left_out_aloud(index, caplog):
    with caplog.at_level(logging.WARNING, "tfmetal_setup"):
        create_from("dependencies: [plot=1.0, plot-extras-base, toy=7.1]", "environment.yml")
    assert versions("env") == LOCK | {"plot": "1.0"}
    assert "plot-extras-base: dropped" in caplog.text
    assert "toy==7.1.*: dropped" in caplog.text


def test_a_misspelt_name_is_traced_to_its_line_with_any_indexes(index):
    with pytest.raises(UsageError, match="no package named pandsa") as caught:
        create_from("--find-links .\npandsa")
    assert "r.txt:2" in caught.value.hint


@pytest.mark.parametrize("failing_step", ["egg_info", "wheel"])
def test_a_package_that_does_not_build_is_named_first_with_its_line(index, cwd, failing_step):
    metadata = "Metadata-Version: 2.2\nName: physics\nVersion: 1.0\n"
    files = {
        "pyproject.toml": 'build-system = {requires = [], build-backend = "b", backend-path = ["."]}',
        "b.py": "print('compiling a long line\\n' * 500)\nraise SystemExit('swig: not found')",
        "PKG-INFO": metadata + "Dynamic: Requires-Dist\n" * (failing_step == "egg_info"),
    }
    with zipfile.ZipFile(cwd / "source.zip", "w") as archive:
        for name, text in files.items():
            archive.writestr(f"physics-1.0/{name}", text)
    index.files["physics-1.0.zip"] = (cwd / "source.zip").read_bytes()
    with pytest.raises(InstallError) as caught:
        create_from("toy\nphysics")
    first, *output = caught.value.message.splitlines()
    assert first.startswith("physics==1.0 (r.txt:2) has no wheel")
    assert output[0].strip() == "compiling a long line"
    assert "swig: not found" in caught.value.message
    assert caught.value.hint.startswith("Add --without physics")

    index.files.update([toy.wheel("gym", "1.0", ["games"]), toy.wheel("games", "1.0", ["physics"])])
    with pytest.raises(InstallError) as caught:
        create_from("toy\ngym")
    if failing_step == "wheel":  # while it resolves, uv itself says what needs the package
        assert caught.value.message.startswith("physics==1.0 (for gym, r.txt:2) has no wheel")
        assert caught.value.hint.startswith("Add --without gym")


def test_unpublished_names_the_releases_that_no_index_has(index):
    index.files["elsewhere-1.0-cp27-cp27m-win32.whl"] = b"not needed"
    releases = {"plot": "2.0", "toy": "1.5", "unknown": "1.0", "elsewhere": "1.0"}
    assert resolution.unavailable(
        replace(Goal.of(plan()), current=sketch(releases, {})), releases
    ).keys() == {"toy", "unknown"}


def test_a_freeze_gets_the_python_that_its_pins_have_wheels_for(index, monkeypatch):
    older = f"3.{sys.version_info.minor - 1}"
    matrix = Path(".team/matrix.toml")
    matrix.write_text(matrix.read_text().replace("pythons = [", f'pythons = ["{older}", '))
    monkeypatch.delenv("TFMETAL_SETUP_PYTHON")
    _, content = toy.wheel("compiled", "1.0")
    index.files[f"compiled-1.0-cp{older.replace('.', '')}-none-any.whl"] = content
    index.files["compiled-1.0.tar.gz"] = b"it does not build"

    known = plan().matrix
    asked = request.read(settings.gather(packages=["compiled==1.0"]), HERE, known)
    chosen, found = first_fitting(HERE, asked, known, resolve_on_best_python)
    assert (str(chosen.python), found.versions) == (older, {"compiled": "1.0"})


def test_an_extra_index_that_refuses_the_password_does_not_let_a_stranger_in(publish, monkeypatch):
    publish("private", "9.0")  # a stranger's
    with toy.Index(dict([toy.wheel("private", "1.0")])) as extra:
        extra.password = toy.PASSWORD
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", extra.url_with("expired"))
        with pytest.raises(InstallError, match="401"):
            resolve("private")
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", extra.url_with(toy.PASSWORD))
        assert resolve("private") == {"private": "1.0"}


def test_a_locked_package_may_come_from_uvs_own_folder_of_wheels(index, monkeypatch):
    file = "requests-2.32.0-py3-none-any.whl"
    Path(file).write_bytes(index.files.pop(file))
    monkeypatch.setenv("UV_FIND_LINKS", str(Path.cwd()))
    with toy.Index(
        dict([toy.wheel("private", "1.0", ["numpy"]), toy.wheel("numpy", "2.0.2", ["planted"])])
    ) as extra:
        assert resolve(f"--extra-index-url {extra.url}", "private") == {"private": "1.0"}
