"""An environment in a uv, Poetry or Pipenv project. The managers are real, and most wheels are toys."""

import difflib
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

import toy
import toy_gpu
import toy_team
from accidents import killed_at
from support import (
    DENSE_RELU,
    GOLDEN,
    HERE,
    MATRIX,
    cli,
    cli_json,
    find_python,
    needs_standin,
    run_python,
    uv,
    versions,
)
from tfmetal_setup import (
    CheckError,
    NoStackError,
    UsageError,
    add,
    create,
    doctor,
    environment,
    export,
    plan,
    remove,
    upgrade,
)
from tfmetal_setup.environment import guard
from tfmetal_setup.install import backends, project
from tfmetal_setup.install.transaction import cleanup
from tfmetal_setup.settings import gather
from toy_team import OTHER_PYTHON, synced_on, write_project

pytestmark = toy_team.needs_plugin

PROJECT = f"""\
# Our project
[project]
name = "ours"  # short
version = "1"
requires-python = ">={toy.PYTHON}"
dependencies = [
    # plots
    "plot",
    "layers",
    "tensorflow",  # the heavy one
]

[tool.other]
z = 1
"""
STACK = {"tensorflow": "2.18.1", "toy-metal": "1.0", "numpy": "2.0.2", "plot": "1.0", "layers": "1.0"}
MAC, INTEL, LINUX = "aarch64-apple-darwin", "x86_64-apple-darwin", "x86_64-manylinux_2_28"


@pytest.fixture
def gpu_index(index, monkeypatch):
    return toy_team.set_up(index, monkeypatch)


@pytest.fixture
def ours(gpu_index, cwd):
    folder = cwd / "[2027] our project"
    (folder / "src").mkdir(parents=True)
    (folder / "pyproject.toml").write_text(PROJECT)
    return folder


@pytest.fixture
def checks(monkeypatch):
    return toy_team.fake_checks(monkeypatch)


def is_guarded(env):
    return guard.is_installed(environment.find(env).site_packages)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def clone(folder):
    return Path(shutil.copytree(folder, folder.with_name("clone"), ignore=shutil.ignore_patterns(".venv")))


def make(folder, **options):
    return create(folder / ".venv", verify=False, **options)


def assert_on_the_stack(env):
    assert STACK.items() <= versions(env).items()
    assert is_guarded(env)


@pytest.mark.skipif(
    bool(HERE.macos) and sys.platform != "darwin",
    reason="uv knows that this is no Mac, and installs no plugin",
)
def test_uv_keeps_the_stack_and_the_guard_here_and_in_a_clone(ours, gpu_index, checks):
    assert create(ours / ".venv").outcome == "created"
    text = (ours / "pyproject.toml").read_text()
    changed = [line for line in difflib.ndiff(PROJECT.splitlines(), text.splitlines()) if line[0] in "+-"]
    assert len(changed) <= 10
    assert [line for line in changed if line[0] == "-"] == [f'- requires-python = ">={toy.PYTHON}"']
    assert_on_the_stack(ours / ".venv")

    before = contents(ours)
    uv("run", "--directory", ours / "src", "python", "-c", "import tfmetal_guard")
    uv("sync", "--project", ours, "--locked", "--no-dev")
    assert doctor(ours / ".venv").findings == ()
    assert (create(ours / ".venv").outcome, checks.runs) == ("unchanged", 1)
    assert contents(ours) == before

    theirs = clone(ours)
    shutil.rmtree(ours)
    uv("sync", "--project", theirs, "--locked")
    assert_on_the_stack(theirs / ".venv")
    uv("add", "--project", theirs, "--dev", "toy")
    uv("lock", "--project", theirs, "--upgrade-package", "tensorflow", "--upgrade-package", "layers")
    uv("sync", "--project", theirs)
    assert_on_the_stack(theirs / ".venv")
    assert not [path for path in gpu_index.asked if "tfmetal" in path]


def test_at_most_ten_lines_change_in_a_project_that_builds_a_wheel(ours):
    file = ours / "pyproject.toml"
    before = f'{PROJECT}\n[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
    file.write_text(before)
    for stack in ("2.18", "2.15"):
        after = export(file, format="pyproject", tensorflow=stack).text
        changed = [line for line in difflib.ndiff(before.splitlines(), after.splitlines()) if line[0] in "+-"]
        assert 0 < len(changed) <= 10, after


def test_plan_is_for_the_project_in_the_current_folder(ours, monkeypatch):
    monkeypatch.chdir(ours)
    write_project(ours, '"plot", "tensorflow<2.16"')
    (ours / ".python-version").write_text(OTHER_PYTHON)
    planned = plan()
    assert (planned.stack.id, str(planned.python), planned.requested) == ("2.15", OTHER_PYTHON, ["plot"])
    assert plan("myenv").stack.id == "2.18"


@pytest.mark.parametrize(
    "tail",
    [
        "[tool]\nuv = { package = false }  # mine\nother.z = 1\n",
        "[tool.other]\nz = 1  # mine\n[tool.uv.sources]\n[build-system]\nrequires = []\n[tool.more]\ny = 2\n",
        "[tool]\nuv.package = true  # mine\nother.z = 1\n",
        "[tool.uv.pip]\nstrict = true  # mine\n[build-system]\nrequires = []\n[tool.other]\nz = 1\n",
    ],
)
def test_an_unusual_layout_keeps_its_settings_and_comments_or_is_refused(ours, tail):
    file = write_project(ours, more=tail)
    before = file.read_text()
    try:
        export(file, format="pyproject")
    except UsageError:
        assert file.read_text() == before
        return
    old, new = tomllib.loads(before), tomllib.loads(file.read_text())
    assert "# mine" in file.read_text()
    assert new["tool"]["uv"]["sources"].keys() == {"tfmetal-guard"}
    for key in ("sources", "default-groups", "dependency-metadata"):
        old["tool"]["uv"].pop(key, None)
        new["tool"]["uv"].pop(key, None)
    assert old["tool"] == new["tool"]


def test_every_platform_gets_its_device_and_one_keras(index, monkeypatch, cwd):
    """The command runs on a machine with no plugin, whose own best stack would be 2.22."""
    toy_team.set_up(index, monkeypatch, plugin_here=False)
    lines = """ "tensorflow>=2.15", "tensorflow[and-cuda]; sys_platform == 'linux'" """
    write_project(cwd, lines)
    assert plan().stack.id == make(cwd).plan.stack.id == "2.18"
    names = {"tensorflow", "toy-metal", "cuda"}
    found = {
        platform: {name: version for name, version in synced_on(cwd, platform).items() if name in names}
        for platform in (MAC, INTEL, LINUX, "windows")
    }
    assert found == {
        MAC: {"tensorflow": "2.18.1", "toy-metal": "1.0"},
        INTEL: {"tensorflow": "2.16.2"},
        LINUX: {"tensorflow": "2.18.1", "cuda": "1.0"},
        "windows": {"tensorflow": "2.18.1"},
    }


@pytest.mark.slow
def test_a_platform_with_a_pin_of_its_own_keeps_it_and_that_is_said(ours):
    lines = """ "tensorflow; sys_platform != 'win32'", "tensorflow==2.15.1; sys_platform == 'win32'" """
    write_project(ours, lines)
    assert "no stack on windows" in " ".join(make(ours).changes)
    assert synced_on(ours, "windows")["tensorflow"] == "2.15.1"


@pytest.mark.slow
def test_a_librarys_published_wheel_does_not_change(ours):
    extras = '[project.optional-dependencies]\ntf = ["tensorflow>=2.15"]\nmac = ["toy-metal"]\n'
    backend = '[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"\n'
    write_project(ours, '"numpy"', extras + backend, python="3.9")
    (ours / "src/project_app").mkdir()
    (ours / "src/project_app/__init__.py").touch()

    def metadata():
        uv("build", "--wheel", "--directory", ours)
        return zipfile.ZipFile(next(ours.glob("dist/*.whl"))).read("project_app-1.dist-info/METADATA")

    before = metadata()
    assert "project-app 1" in make(ours).changes
    assert make(ours).outcome == "unchanged"
    assert metadata() == before
    assert synced_on(ours, MAC).keys() >= {"toy-metal", "tfmetal-guard"}
    assert synced_on(ours, MAC, "--no-default-groups", "--extra=mac").keys() >= {"toy-metal", "tfmetal-guard"}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["workspace", "link", "extra"])
def test_no_sync_keeps_the_plugin_and_drops_the_guard(ours, layout):
    options = ["--project", ours]
    if layout == "workspace":
        (ours / "pyproject.toml").write_text('[tool.uv.workspace]\nmembers = ["trainer"]\n')
        write_project(ours / "trainer", '"tensorflow", "toy-metal"')
        assert project.find(ours / "trainer/.venv") is None
        options = ["--project", ours / "trainer"]
    elif layout == "link":
        write_project(ours, '"tensorflow", "toy-metal"')
        (ours / ".venv.nosync").mkdir()
        (ours / ".venv").symlink_to(".venv.nosync")
    else:
        write_project(ours, more='[project.optional-dependencies]\nmac = ["toy-metal"]\n')
        options += ["--no-default-groups", "--extra", "mac"]
    make(ours)
    assert make(ours).outcome == "unchanged"
    uv("sync", "--locked", *options)
    assert {"tensorflow": "2.18.1", "toy-metal": "1.0"}.items() <= versions(ours / ".venv").items()
    assert is_guarded(ours / ".venv")


@pytest.mark.slow
def test_the_projects_own_choices_are_honoured(ours):
    write_project(ours, '"tensorflow>=2.18"', '[tool.uv]\nconstraint-dependencies = ["numpy==1.26.4"]\n')
    (ours / ".python-version").write_text("# CI uses both\n3.7\n3.8\n")
    done = make(ours)
    assert (done.plan.stack.id, versions(ours / ".venv")["numpy"]) == ("2.18", "1.26.4")
    assert (ours / ".python-version").read_text() == f"# CI uses both\n{toy.PYTHON}\n3.7\n3.8\n"
    assert f"the edit to {ours / '.python-version'}" in done.changes

    shutil.rmtree(ours)
    write_project(ours / "old", '"tensorflow==2.15.1"')
    (ours / "pyproject.toml").write_text('[tool.uv.workspace]\nmembers = ["old"]\n')
    with pytest.raises(NoStackError, match=r"old/pyproject\.toml asks for tensorflow==2\.15\.1"):
        make(ours, tensorflow="2.18")
    assert make(ours).plan.stack.id == "2.15"


@pytest.mark.parametrize(
    ("dependencies", "more", "error"),
    [
        ('"old-science", "future-science"', "", "numpy"),
        ('"tensorflow==2.18.0"', "", "tensorflow==2.18.0, and the stack has TensorFlow 2.18.1"),
        ('"tensorflow>=2.22", "toy-metal"', "", "No release of toy-metal"),
        (
            "",
            '[project.optional-dependencies]\na = ["tensorflow==2.15.1"]\nb = ["tensorflow==2.18.1"]',
            "2.15.1",
        ),
        ("", '[dependency-groups]\ndev = ["pytest=8"]', "not a requirement"),
        ("", '[dependency-groups]\ndev = ["-e ./tools"]', "not a requirement"),
    ],
)
def test_what_cannot_be_honoured_is_refused(ours, dependencies, more, error):
    write_project(ours, dependencies, more)
    before = contents(ours)
    with pytest.raises((NoStackError, UsageError), match=error):
        make(ours)
    assert (contents(ours), (ours / ".venv").exists()) == (before, False)


@pytest.mark.slow
def test_doctor_names_the_command_that_overrules_a_broken_project(ours, checks):
    write_project(ours, '"tensorflow>=2.22", "toy-metal"')
    matrix = Path(os.environ["TFMETAL_SETUP_MATRIX"])
    matrix.write_text(matrix.read_text() + '[[no_gpu]]\nwhen = { tensorflow = ">=2.20" }\nwhy = "toy"\n')
    uv("sync", "--project", ours)
    uv("pip", "install", "--python", ours / ".venv", "--no-deps", "new-client")
    hint = cli_json("doctor", ours / ".venv", "--fix", status=1)["error"]["hint"]
    cli(*shlex.split(hint.partition("tfmetal-setup ")[2]))
    uv("run", "--project", ours, "python", "-c", "import tensorflow, tfmetal_guard")
    assert {"tensorflow": "2.18.1", "new-client": "1.0"}.items() <= versions(ours / ".venv").items()
    assert doctor(ours / ".venv", fix=True).ok


@pytest.mark.slow
def test_changing_stack_device_and_packages(ours, gpu_index):
    gpu_index.files.update(
        [toy.wheel("science", "1.0", ["numpy<2", "tensorflow<2.16"]), toy.wheel("science", "2.0")]
    )
    gpu_index.files.update([toy.wheel("lab", "1.0", ["toy"])])
    env = ours / ".venv"
    write_project(ours, '"tensorflow==2.15.1"', '[project.optional-dependencies]\nsci = ["science"]\n')
    uv("lock", "--project", ours, "--upgrade-package", "science==1.0")
    make(ours, packages=["lab"])
    uv("sync", "--project", ours, "--all-extras")
    assert "science 1.0 -> 2.0" in upgrade(env, tensorflow="2.18", verify=False).changes
    assert len(list(ours.glob("*.whl"))) == 1

    Path(ours, "src", toy.wheel("local", "1.0")[0]).write_bytes(toy.wheel("local", "1.0")[1])
    assert {"local 1.0", "plot 1.0"} <= set(add(env, ["plot", *ours.glob("src/*.whl")], verify=False).changes)
    assert {"lab 1.0 removed", "toy 1.0 removed"} <= set(remove(env, ["lab"], verify=False).changes)
    uv("sync", "--project", ours, "--locked", "--all-extras", "--check")
    assert not [
        word
        for word in ("127.0.0.1", "lab", ours.name, "draft")
        if word in (ours / "pyproject.toml").read_text()
    ]
    with pytest.raises(NoStackError, match=r"has 2\.18"):
        add(env, ["tensorflow==2.15.1"], verify=False)
    with pytest.raises(UsageError, match="no package named plott"):
        add(env, ["plott"], verify=False)

    changes = upgrade(env, device="cpu", verify=False).changes
    assert "everyone who uses the project on apple-silicon" in changes[0]
    assert changes[1].startswith("TensorFlow leaves the GPU")
    assert "pyproject.toml has no plugin" in make(ours).plan.reason
    assert upgrade(env, verify=False).changes == ()
    assert upgrade(env, device="gpu", verify=False).device == "gpu"


@pytest.mark.slow
def test_a_folder_beside_the_project_is_added_by_a_relative_path(ours):
    backend = '[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"\n'
    tools = write_project(ours.with_name("my tools"), '"toy"', backend).parent
    (tools / "src/tools_app").mkdir(parents=True)
    (tools / "src/tools_app/__init__.py").touch()
    make(ours)
    assert "tools-app 1" in add(ours / ".venv", [f"-e '{tools}'"], verify=False).changes
    source = tomllib.loads((ours / "pyproject.toml").read_text())["tool"]["uv"]["sources"]["tools-app"]
    assert source == {"path": "../my tools", "editable": True}
    assert make(ours).outcome == "unchanged"
    uv("sync", "--project", ours, "--locked", "--check")


@pytest.mark.slow
def test_a_bound_of_the_matrix_on_a_projects_package_becomes_a_constraint(ours, gpu_index):
    gpu_index.files.update([toy.wheel("hub", "4.0"), toy.wheel("hub", "5.0")])
    matrix = Path(os.environ["TFMETAL_SETUP_MATRIX"])
    matrix.write_text(matrix.read_text() + '[[addons]]\nname = "hub"\nversion = "<5"\n')
    write_project(ours, '"hub"')
    make(ours)
    uv("sync", "--project", ours, "--upgrade")
    assert versions(ours / ".venv")["hub"] == "4.0"


@pytest.mark.slow
def test_an_environment_that_uv_would_delete_keeps_the_users_files(ours):
    uv("venv", "--python", sys.executable, ours / ".venv")
    (ours / ".venv/notes.txt").write_text("mine")
    config = ours / ".venv/pyvenv.cfg"
    config.write_text(config.read_text().replace(sys.version.split()[0], f"{toy.PYTHON}.99"))
    with (ours / "pyproject.toml").open("a") as file:
        file.write('[tool.uv]\npython-preference = "only-managed"\n')
    make(ours)
    assert (ours / ".venv/notes.txt").read_text() == "mine"
    assert_on_the_stack(ours / ".venv")


@pytest.mark.slow
def test_a_package_installed_by_hand_is_never_broken_or_lost_in_silence(ours):
    env = ours / ".venv"
    uv("venv", "--python", sys.executable, env)
    uv("pip", "install", "--python", env, "tensorflow==2.15.1", "old-science", "toy")
    before = contents(ours), versions(env)
    with pytest.raises(NoStackError, match="old-science"):
        make(ours)
    assert (contents(ours), versions(env)) == before
    done = upgrade(env, tensorflow="2.18", force=True, verify=False)
    assert (done.dropped, done.set_aside, versions(env)["toy"]) == (("old-science==1.0",), (), "1.0")

    name, content = toy.wheel("private", "1.0")
    Path(name).write_bytes(content)
    uv("pip", "install", "--python", env, name)
    Path(name).rename("away")
    renamed = ours.rename(ours.with_name("renamed"))
    with pytest.raises(NoStackError, match=r"private: it came from .* which is gone"):
        make(renamed)
    Path("away").rename(name)
    make(renamed)
    assert "private" in versions(renamed / ".venv")
    assert subprocess.run([renamed / ".venv/bin/toy"]).returncode == 0


def test_a_line_is_not_removed_from_under_a_package_that_was_installed_by_hand(ours):
    create(ours / ".venv", packages=["plot"], verify=False)
    name, content = toy.wheel("notes", "1.0", ["plot"])
    Path(name).write_bytes(content)
    uv("pip", "install", "--python", ours / ".venv", name)
    with pytest.raises(UsageError, match="plot is needed by notes"):
        remove(ours / ".venv", ["plot"], verify=False)
    remove(ours / ".venv", ["plot", "notes"], verify=False)
    assert "plot" not in versions(ours / ".venv")


def test_a_fork_that_was_installed_by_hand_does_not_give_way_in_silence(ours):
    create(ours / ".venv", packages=["plot"], verify=False)
    name, content = toy.wheel("plot", "1.0", module="fork")
    Path(name).write_bytes(content)
    uv("pip", "install", "--python", ours / ".venv", "--reinstall", name)
    changes = add(ours / ".venv", ["toy"], dry_run=True).changes
    assert "the locked plot takes the place of your own build" in changes


def test_the_packages_of_a_projects_own_index_keep_that_origin(ours, gpu_index, caplog):
    gpu_index.files.update([toy.wheel("acme", "1.0", module="stranger")])
    with toy.Index(dict(toy.wheel(name, "1.0") for name in ("acme", "linter", "speller"))) as private:
        private.files.update([toy.wheel("toy", "1.0", ["numpy"])])  # as the main index has it
        gpu_index.lists_hashes = private.lists_hashes = True
        more = (
            f'[dependency-groups]\nlint = ["linter", "speller"]\n[[tool.uv.index]]\nurl = "{private.url}"\n'
        )
        toy_team.write_project(ours, '"tensorflow", "acme", "toy"', more)
        create(ours / ".venv", verify=False)
        text = export(env=ours / ".venv").text
        assert f"\nacme @ {private.url.removesuffix('/simple')}" in text
        assert "\ntoy==1.0" in text
        assert "acme" not in export(env=ours / ".venv", format="poetry").text
        assert "acme is not from the main index" in caplog.text

        uv("pip", "install", "--python", ours / ".venv", "--default-index", private.url, "linter")
        upgrade(ours / ".venv", python=toy_team.OTHER_PYTHON, verify=False)
    assert versions(ours / ".venv")["linter"] == "1.0"


@pytest.mark.slow
def test_failed_checks_put_everything_back(ours, checks):
    (ours / ".python-version").write_text("3.7\n")
    before = contents(ours)
    checks.fail = True
    with pytest.raises(CheckError):
        create(ours / ".venv")
    assert (contents(ours), (ours / ".venv").exists()) == (before, False)

    make(ours)
    before = contents(ours), versions(ours / ".venv")
    with pytest.raises(CheckError):
        upgrade(ours / ".venv", device="cpu", packages=["toy"])
    assert (contents(ours), versions(ours / ".venv")) == before
    assert_on_the_stack(ours / ".venv")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["failure", "kill"])
def test_the_users_change_to_the_lock_outlives_a_change_that_is_undone(ours, checks, ending):
    write_project(ours, '"tensorflow", "requests"')
    uv("lock", "--project", ours)

    def lock_another_release():
        uv("lock", "--project", ours, "--upgrade-package", "requests==2.30.0")

    if ending == "kill":
        checks.meanwhile = lambda: os._exit(9)
        assert killed_at(None, lambda: create(ours / ".venv"))
        lock_another_release()
    else:
        checks.meanwhile, checks.fail = lock_another_release, True
        with pytest.raises(CheckError):
            create(ours / ".venv")
    make(ours)
    assert versions(ours / ".venv")["requests"] == "2.30.0"
    assert "tfmetal" not in (ours / "pyproject.toml.old").read_text()


@pytest.mark.slow
def test_ctrl_c_after_the_commit_leaves_the_project_and_its_environment_in_step(ours, monkeypatch):
    find_python(OTHER_PYTHON)
    write_project(ours)
    (ours / ".python-version").write_text(f"{toy.PYTHON}\n")
    make(ours)
    (ours / ".venv/notes.ipynb").write_text("mine")

    def interrupt(change):
        if change.step == "committed":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(cleanup, "clear_up", interrupt)
        cli(
            "upgrade",
            ours / ".venv",
            "--python",
            OTHER_PYTHON,
            "--tensorflow",
            "2.15",
            "--no-verify",
            status=130,
        )
    monkeypatch.delenv("UV_PYTHON")
    uv("run", "--project", ours, "--locked", "python", "-c", "")
    assert versions(ours / ".venv")["tensorflow"] == "2.15.1"
    assert (ours / ".venv/notes.ipynb").read_text() == "mine"


@pytest.mark.parametrize(
    "line",
    [
        "toy @ http://al:s3cret-Zx9@127.0.0.1:1/toy-1.0-py3-none-any.whl",
        "toy @ http://127.0.0.1:1/${TOY_TOKEN}/toy-1.0-py3-none-any.whl",
        "toy @ http://127.0.0.1:1/toy-1.0-py3-none-any.whl?private_token=s3cret-Zx9",
        f"toy==1.0 --hash=sha256:{'0' * 64}",
    ],
)
def test_a_secret_or_a_hash_is_refused_and_not_written_or_dropped(ours, monkeypatch, line):
    monkeypatch.setenv("TOY_TOKEN", "s3cret-Zx9")
    Path("r.txt").write_text(line)
    done = cli("create", ours / ".venv", "-r", "r.txt", "--json", status=2)
    assert "s3cret" not in done.stdout + done.stderr
    assert contents(ours) == {"pyproject.toml": PROJECT.encode()}


def test_a_token_in_the_users_index_does_not_reach_the_lock(ours, gpu_index, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", gpu_index.url.replace("/simple", "/Zx9Token77/simple"))
    with pytest.raises(UsageError, match="secret"):
        make(ours)
    assert contents(ours) == {"pyproject.toml": PROJECT.encode()}


def test_an_export_does_not_print_the_projects_password(ours, gpu_index):
    index = f'[[tool.uv.index]]\nname = "ours"\nurl = "{gpu_index.url_with(toy.PASSWORD)}"\n'
    file = write_project(ours, more=index)
    done = cli("export", "--format", "pyproject", "-o", file, "--json")
    assert toy.PASSWORD not in done.stdout + done.stderr
    assert toy.PASSWORD in file.read_text()


@pytest.mark.parametrize("variable", ["PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "PIP_INDEX_URL"])
def test_a_name_from_pips_private_source_is_not_sought_on_the_public_one(ours, monkeypatch, variable):
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv(variable, "http://127.0.0.1:1/simple")
    with pytest.raises(UsageError, match="names no index"):
        make(ours, packages=["toy"])


def test_a_published_projects_lines_are_named_together_and_never_overruled(ours):
    write_project(ours, '"tensorflow>=2.22"', "[tool.uv]\npackage = true\n", python="3.99")
    with pytest.raises(NoStackError, match=r"Python >=3\.99; .* asks for tensorflow>=2\.22") as refusal:
        make(ours, tensorflow="2.18", python=toy.PYTHON)
    assert "builds a wheel" in refusal.value.hint


def test_an_older_tool_does_not_take_the_teams_guard_back(ours):
    source = '[tool.uv.sources]\ntfmetal-guard = { path = "tfmetal_guard-99.0+g01-py3-none-any.whl" }\n'
    write_project(ours, '"tfmetal-guard[tf2-18]==99.0+g01"', source)
    with pytest.raises(UsageError, match="newer tfmetal-setup"):
        make(ours)


def test_a_file_with_constraints_can_be_added(ours):
    Path("c.txt").write_text("requests<2.31\n")
    Path("r.txt").write_text("-c c.txt\ntoy\n")
    make(ours, requirements=["r.txt"])
    assert {"toy": "1.0", "requests": "2.30.0"}.items() <= versions(ours / ".venv").items()


@pytest.mark.slow
def test_a_project_of_release_0_2_is_brought_to_one_dependency(index, monkeypatch, cwd):
    toy_gpu.add_plugin(index, monkeypatch)
    index.files.update([toy.wheel("tensorflow", "2.18.1")])
    ours = Path(shutil.copytree(GOLDEN / "0.2.0/project", cwd / "ours"))
    file = ours / "pyproject.toml"
    file.write_text(file.read_text().replace(">=3.11,<3.12", f"=={toy.PYTHON}.*"))
    shutil.copy(next(GOLDEN.glob("0.2.0/export/*.whl")), ours)
    uv("sync", "--project", ours, "--python", sys.executable)

    done = upgrade(ours / ".venv", verify=False)
    assert (done.plan.stack.id, done.device, done.set_aside) == ("2.18", "gpu", ())
    text = file.read_text()
    assert not [word for word in ("0.2.0", "override", "environments", "numpy", "toy-metal") if word in text]
    assert not [comment for comment in ("# short", "# plots", "# the heavy one") if comment not in text]
    assert not list(ours.glob("*0.2.0*"))
    uv("sync", "--project", ours, "--locked")
    assert run_python(ours / ".venv", "import tensorflow; print(tensorflow.__version__)") == "2.18.1"
    assert [finding.id for finding in doctor(ours / ".venv").findings] == ["drift"]  # it is unverified


LIBRARY = '[project]\nname = "a"\n[build-system]\nbuild-backend = "hatchling.build"\n'


@pytest.mark.parametrize(
    ("files", "manager"),
    [
        ({}, None),
        ({"pyproject.toml": "[tool.tfmetal-setup]\nkeras = 2\n"}, None),
        ({"pyproject.toml": PROJECT}, "uv"),
        ({"pyproject.toml": PROJECT + "[tool.uv]\nmanaged = false\n"}, None),
        ({"pyproject.toml": LIBRARY}, None),
        ({"pyproject.toml": LIBRARY, "uv.lock": ""}, "uv"),
        ({"pyproject.toml": PROJECT, "pdm.lock": ""}, None),
        ({"pyproject.toml": PROJECT, "poetry.lock": ""}, "poetry"),
        ({"pyproject.toml": '[tool.poetry]\nname = "a"\n'}, "poetry"),
        ({"pyproject.toml": PROJECT, "Pipfile": ""}, "pipenv"),
        ({"pyproject.toml": LIBRARY.replace("hatchling.build", "poetry.core.masonry.api")}, "poetry"),
    ],
)
def test_whose_environment_it_is(tmp_path, files, manager):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    found = project.find(tmp_path / ".venv")
    assert (found and found.manager) == manager
    assert project.find(tmp_path / "myenv") is None
    (tmp_path / ".venv/conda-meta").mkdir(parents=True)
    assert project.find(tmp_path / ".venv") is None


@pytest.fixture(scope="module")
def managers(tmp_path_factory):
    """Poetry and Pipenv, fetched before the toy index takes the real one's place."""
    folder = tmp_path_factory.mktemp("managers")
    uv("venv", "--no-project", "--python", sys.executable, folder)
    uv("pip", "install", "--python", folder, "poetry", "pipenv")
    return folder / "bin"


@pytest.mark.slow
@pytest.mark.parametrize("manager", ["poetry", "pipenv"])
def test_the_lines_for_poetry_and_pipenv_work(managers, ours, gpu_index, caplog, manager):
    if manager == "poetry":
        file = ours / "pyproject.toml"
        source = f'[[tool.poetry.source]]\nname = "toy"\nurl = "{gpu_index.url}"\n'
        own = PROJECT.replace('"tensorflow",', "").replace('"layers",', "")
        file.write_text(f"{own}[tool.poetry]\npackage-mode = false\n{source}")
        commands = [["lock"], ["sync"]]
    else:
        file = ours / "Pipfile"
        (ours / "pyproject.toml").unlink()
        file.write_text(f'[[source]]\nname = "toy"\nurl = "{gpu_index.url}"\nverify_ssl = true\n[packages]\n')
        commands = [["install"]]
    create(ours / ".venv", verify=False)
    (advice,) = [record.getMessage() for record in caplog.records if "will undo" in record.getMessage()]
    lines = advice.partition("\n\n")[2]
    assert tomllib.loads(lines)
    file.write_text(file.read_text() + lines)
    caplog.clear()
    create(ours / ".venv", verify=False)
    assert "will undo" not in caplog.text

    # Pipenv lists every name's releases to warm its cache, so a stranger's package must be there to refuse.
    strangers_name, strangers_wheel = toy.wheel("tfmetal-guard", "99.0")
    gpu_index.files[strangers_name] = strangers_wheel
    theirs = clone(ours)
    shutil.rmtree(ours)
    uv("venv", "--no-project", "--python", sys.executable, theirs / ".venv")
    variables = os.environ | {"POETRY_KEYRING_ENABLED": "false", "PIPENV_VENV_IN_PROJECT": "1"}
    for command in commands:
        done = subprocess.run(
            [managers / manager, *command], cwd=theirs, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
    assert {"tensorflow": "2.18.1", "toy-metal": "1.0"}.items() <= versions(theirs / ".venv").items()
    assert is_guarded(theirs / ".venv")
    assert not [path for path in gpu_index.asked if strangers_name in path]


@pytest.mark.slow
@pytest.mark.parametrize(("stack", "on_intel"), [("2.18", "2.16.2"), ("2.12", None)])
def test_a_real_project_on_each_platform(cwd, stack, on_intel):
    """What uv would install from the real index, as it reports in a dry run."""
    python = find_python("3.11")
    write_project(cwd, '"tensorflow", "tensorflow-hub"', python="3.10")
    uv("venv", "--python", python)
    backend = backends.of(".venv", cwd / ".venv", None, gather(tensorflow=stack), HERE)
    backend.first_fitting(afresh=False).edit.write()

    release = str(MATRIX.stack(stack).tensorflow)
    mac, intel, linux, windows = (
        synced_on(cwd, each, python=python) for each in (MAC, INTEL, LINUX, "windows")
    )
    assert mac[MATRIX.stack(stack).builds["apple-silicon"].distribution] == release
    assert {"tensorflow-metal", "tfmetal-guard"} <= mac.keys()
    assert linux["tensorflow"] == windows["tensorflow"] == release
    assert intel["tensorflow"] == (on_intel or f"{release}+empty")
    assert not {"tensorflow-metal", "tensorflow-cpu"} & {*intel, *linux, *windows}


@pytest.mark.slow
@needs_standin
def test_a_clone_gives_a_right_dense_relu_on_the_faulty_device(cwd, gpu_matrix, monkeypatch):
    monkeypatch.setenv("STANDIN_FAULTS", "fused-relu")
    ours = cwd / "ours"
    ours.mkdir()
    (ours / "pyproject.toml").write_text('[project]\nname = "ours"\nversion = "1"\n')
    python = find_python("3.11")
    created = create(ours / ".venv", matrix=gpu_matrix, python="3.11", verify=False)
    # Where the project has no wish of its own, it gets the releases that the stack was tested with.
    locked = created.plan.packages
    assert {
        name: version
        for name, version in versions(ours / ".venv").items()
        if locked.get(name, version) != version
    } == {}

    theirs = clone(ours)
    uv("sync", "--project", theirs, "--locked", "--python", python)
    assert run_python(theirs / ".venv", DENSE_RELU) == "1 0.0"
