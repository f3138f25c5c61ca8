"""What holds for every command on every backend: a dry run is true, and no accident loses the user's work."""

import contextlib
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import tomlkit
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tfmetal_setup as api
import toy
import toy_team
from accidents import contents, killed_at
from support import GOLDEN, HERE, cli, cli_json, record_cures, run_python, snapshot, uv, versions
from tfmetal_setup import environment
from tfmetal_setup import settings as tool_settings
from tfmetal_setup.environment import guard, receipt
from tfmetal_setup.install import transaction
from tfmetal_setup.install.transaction import journal
from tfmetal_setup.util import wheels
from toy_team import make_conda, write_project

pytestmark = toy_team.needs_plugin

SITE = f"lib/python{toy.PYTHON}/site-packages"
BACKENDS = ["venv", "conda", "uv project"]
COMMANDS = {
    "add": lambda env, **options: api.add(env, ["old-client"], **options),
    "remove": lambda env, **options: api.remove(env, ["toy"], **options),
    "upgrade": lambda env, **options: api.upgrade(env, packages=["plot"], **options),
    "other stack": lambda env, **options: api.upgrade(env, tensorflow="2.15", **options),
    "cpu": lambda env, **options: api.upgrade(env, device="cpu", **options),
    "fix": lambda env, **options: api.doctor(env, fix=True, **options),
}
DAMAGE = {
    "none": lambda env: None,
    "guard": lambda env: (env / SITE / "tfmetal_guard/startup.py").unlink(),
    "numpy": lambda env: uv("pip", "install", "--no-config", "-p", env / "bin/python", "numpy==2.6.0"),
    "plugin": lambda env: uv("pip", "uninstall", "-p", env / "bin/python", "toy-metal"),
}
_folders = itertools.count()


@pytest.fixture(autouse=True)
def checks(index, monkeypatch):
    toy_team.set_up(index, monkeypatch)
    return toy_team.fake_checks(monkeypatch)


def make(backend):
    """A guarded environment with the package `toy`, in a folder of its own."""
    folder = Path(f"case-{next(_folders)}").absolute()
    if backend == "conda":
        return api.doctor(make_conda(folder / "env", "tensorflow==2.18.1", "numpy<2.1", "toy"), fix=True).path
    if backend == "uv project":
        write_project(folder)
    return api.create(folder / ".venv", packages=["toy"]).path


def listed(before, after):
    """The lines that a true list of changes has for these versions."""
    lines = set()
    for name in (before.keys() | after.keys()) - {guard.NAME}:
        if name not in after:
            lines.add(f"{name} {before[name]} removed")
        elif before.get(name) != after[name]:
            lines.add(
                f"{name} {before[name]} -> {after[name]}" if name in before else f"{name} {after[name]}"
            )
    return lines


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=8, suppress_health_check=list(HealthCheck))
@given(damage=st.sampled_from(list(DAMAGE)), command=st.sampled_from(list(COMMANDS)))
def test_a_dry_run_lists_just_what_the_real_run_does(backend, damage, command):
    env = make(backend)
    DAMAGE[damage](env)
    files, before, outside = snapshot(env.parent), versions(env), contents(env.parent)

    def outcome(**options):
        try:
            return COMMANDS[command](env, **options).changes
        except api.SetupError as error:
            return error.code

    foretold = outcome(dry_run=True)
    assert snapshot(env.parent) == files
    assert outcome() == foretold
    if isinstance(foretold, str):
        assert snapshot(env.parent) == files
        return

    about_others = ("the ", "TensorFlow ", "everyone ")
    packages = {
        line for line in foretold if not line.startswith(about_others) and not line.endswith(" again")
    }
    assert packages == listed(before, versions(env))
    edited = {path for path, _ in contents(env.parent).items() ^ outside.items() if "/" not in path}
    assert edited == {Path(line.split(" ", 3)[3]).name for line in foretold if line.startswith("the edit to")}
    assert damage != "guard" or any(line.startswith("the guard") for line in foretold)


PLACES = [
    *(
        "notes.txt",
        "share/a.ipynb",
        "bin/run.sh",
        "bin/toy",
        "bin/activate",
        "pip.conf",
        "tfmetal-undo/a.txt",
    ),
    *(f"{SITE}/{name}" for name in ("mine.pth", "requests/__init__.py", "toy/__init__.py", "numpy/data.csv")),
]
ACTIONS = COMMANDS | {
    "force": lambda env: api.create(env, force=True),
    "create": api.create,
    "verify": api.verify,
}


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=8, suppress_health_check=list(HealthCheck))
@given(
    killed=st.sampled_from([name for name in ACTIONS if name != "verify"]),
    point=st.sampled_from(range(300)),
    places=st.sets(st.sampled_from([*PLACES, "../pyproject.toml", "../uv.lock"]), min_size=1),
    then=st.sampled_from(list(ACTIONS)),
)
def test_any_kill_then_any_edit_then_any_command_loses_nothing(backend, killed, point, places, then):
    env = make(backend)

    def run(name):
        with contextlib.suppress(api.SetupError):
            ACTIONS[name](env)

    if killed == "create" and backend != "conda":
        shutil.rmtree(env)
    killed_at(point, lambda: run(killed))
    # uv writes a lock anew whenever it locks, so a comment there lasts only until the recovery is over.
    for place in places:
        file = Path(os.path.normpath(env / place))
        text = file.read_text() if place.startswith("..") and file.exists() else ""
        file.parent.mkdir(parents=True, exist_ok=True)
        file.unlink(missing_ok=True)
        file.write_text(f"{text}# my {place}\n")

    def lost():
        everything = b"".join(contents(env.parent).values())
        return {place for place in places if f"# my {place}\n".encode() not in everything}

    with transaction.claim(env):
        assert not lost()
    for name in (then, "fix" if backend == "conda" else "force"):
        run(name)
        assert lost() <= {"../uv.lock"}
    assert not journal.find(env)


@pytest.mark.parametrize("backend", ["venv", "uv project"])
def test_the_same_request_gets_the_same_answer(backend):
    env = make(backend)
    assert cli_json("create", env, "--tensorflow", "2.15", status=2)["error"]["code"] == "exists"
    assert cli_json("create", env, "--python", toy_team.OTHER_PYTHON, status=2)["error"]["code"] == "exists"
    DAMAGE["numpy"](env)
    assert cli_json("add", env, "plot", status=1)["error"]["code"] == "drift"
    (env / "notes.txt").write_text("mine")
    assert api.create(env, force=True).outcome == "created"
    assert (env / "notes.txt").read_text() == "mine"


def test_a_failed_repair_in_conda_restores_a_package_that_pip_put_over_condas(checks):
    env = make_conda("env", "tensorflow==2.15.1")
    uv("pip", "install", "-p", env / "bin/python", "--no-deps", "numpy==2.6.0")
    files = [f"{SITE}/numpy/__init__.py", f"{SITE}/numpy-1.26.4.dist-info/METADATA"]
    (env / "conda-meta/numpy-1.26.4-0.json").write_text(json.dumps({"name": "numpy", "files": files}))
    (env / "conda-meta/._numpy.json").write_bytes(
        b"\0\5\26\7\0\2\0\0\xff\xb0"
    )  # as macOS leaves on some disks
    (env / files[0]).unlink()
    (env / files[0]).write_text("MY_PATCH = 1")
    before, checks.fail = contents(env), True
    assert "as it was" in cli("doctor", env, "--fix", status=1).stderr
    assert contents(env) == before


def test_condas_packages_are_left_to_conda():
    env = make("conda")
    files = [f"{SITE}/requests/__init__.py", f"{SITE}/requests-2.32.0.dist-info/METADATA"]
    (env / "conda-meta/requests.json").write_text(json.dumps({"name": "requests", "files": files}))
    cli("add", env, "old-client", status=3)
    assert "conda remove" in cli_json("remove", env, "requests", status=2)["error"]["hint"]
    assert api.add(env, ["new-client"]).changes == ("new-client 1.0",)


def test_settings_do_not_move_an_environment_to_another_stack(monkeypatch):
    env = api.create("env", tensorflow="2.15", device="cpu").path
    config = Path("config.toml").absolute()
    config.write_text('tensorflow = "2.18"\ndevice = "gpu"\n')
    monkeypatch.setattr(tool_settings, "user_config", lambda: config)
    assert api.upgrade(env).changes == ()


def test_a_projects_old_receipt_keeps_it_on_the_cpu():
    """Release 0.1.0 did not edit a project, so only its receipt has the device."""
    env = api.create("ours/.venv", tensorflow="2.18", device="cpu").path
    write_project("ours")
    assert api.upgrade(env).device == "cpu"
    assert "tf2-18-cpu" in Path("ours/pyproject.toml").read_text()


def test_an_environment_of_release_0_2_is_brought_along():
    env = api.create("env").path
    shutil.rmtree(env / SITE / "tfmetal_guard")
    shutil.rmtree(next(env.glob(f"{SITE}/tfmetal_guard-*")))
    uv("pip", "install", "--no-config", "-p", env, next(GOLDEN.glob("0.2.0/export/*.whl")))
    old = json.loads((GOLDEN / "0.2.0/env/tfmetal-receipt.json").read_text())
    old |= {"path": str(env), "matrix": os.environ["TFMETAL_SETUP_MATRIX"], "cures": ["cpu:TopKV2"]}
    (env / "tfmetal-receipt.json").write_text(json.dumps(old))
    shutil.copy(GOLDEN / "0.2.0/env/tfmetal-fused.json", env)

    done = api.upgrade(env)
    assert (done.set_aside, "cpu:TopKV2" in done.cures) == ((), True)
    assert not (env / "tfmetal-fused.json").exists()
    assert api.doctor(env).findings == ()


def test_a_hold_on_the_cpu_is_reported_kept_and_undone_with_the_rest(checks):
    def hold():
        Path("env", guard.RECORD).write_text('{"format": 1, "device": "cpu", "why": "MatMul is wrong"}')

    api.create("env", verify=False)
    checks.meanwhile, checks.fail = hold, True
    cli("create", "env", "--device", "gpu", status=1)
    assert (checks.options["cpu_fallback"], guard.why_held(environment.find("env"))) == (False, "")

    checks.fail = False
    assert cli_json("create", "env", "--timeout", "7")["device"] == "cpu"
    assert checks.options == {"cpu_fallback": True, "timeout": 7}
    checks.meanwhile = lambda: None
    again = api.create("env")
    assert (again.outcome, again.device) == ("unchanged", "cpu")
    assert "on the CPU" in cli("upgrade", "env", "--dry-run").stdout
    assert [finding["id"] for finding in cli_json("doctor", "env", "--fix", status=1)["findings"]] == [
        "held-on-cpu"
    ]
    Path("env").rename("moved")
    assert api.upgrade("moved", verify=False).device == "cpu"
    assert api.upgrade("moved", tensorflow="2.15", verify=False).device == "gpu"


def test_upgrade_to_a_bridged_stack_and_back(checks):
    """The plugin leaves site-packages for the guard's wheel, and what was proved of the old pair goes."""
    file = Path(os.environ["TFMETAL_SETUP_MATRIX"])
    matrix = tomlkit.parse(file.read_text())
    bridge = {"plugin": "toy-metal==1.0", "python": toy.PYTHON, "sha256": wheels.sha256(toy_team.PLUGIN[1])}
    matrix["stacks"][-1]["builds"][HERE.platform]["bridge"] = bridge
    file.write_text(tomlkit.dumps(matrix))
    env = api.create("env", packages=["toy"]).path
    record_cures(environment.find(env), ["cpu:Tanh"])
    carried = env / SITE / environment.CARRIED_PLUGIN / "tensorflow-plugins/libtoy.so"

    foretold = api.upgrade(env, tensorflow="2.22", dry_run=True).changes
    done = api.upgrade(env, tensorflow="2.22")
    assert (done.changes, done.device, done.set_aside) == (foretold, "gpu", ())
    assert "cpu:Tanh" not in done.cures
    assert "toy-metal 1.0 removed" in done.changes
    assert (carried.exists(), environment.find(env).plugins(), checks.runs) == (True, [], 2)
    assert (api.upgrade(env).outcome, api.doctor(env).findings) == ("unchanged", ())

    assert api.upgrade(env, tensorflow="2.18").device == "gpu"
    assert (carried.exists(), {"toy", "toy-metal"} <= versions(env).keys()) == (False, True)


def test_remove_takes_what_only_the_package_needed(index):
    index.files.update(
        [toy.wheel("lab", "1.0", ["plot", "toy", "cuda", "requests"]), toy.wheel("other", "1.0", ["cuda"])]
    )
    env = api.create("env", packages=["lab", "toy", "other"]).path
    assert "part of the stack" in cli("remove", env, "numpy", status=2).stderr
    assert "not installed" in cli("remove", env, "labb", status=2).stderr
    assert "remove" in cli_json("remove", env, "plot", status=2)["error"]["hint"]
    assert cli_json("remove", env, "Lab")["changes"] == ["lab 1.0 removed", "plot 1.0 removed"]
    assert run_python(env, "import cuda, requests, tensorflow, toy") == ""


def test_remove_takes_what_an_extra_brought_and_not_what_an_unused_extra_names(index):
    offers = ["part[charts]; extra == 'all'", "cuda; extra == 'unused'"]
    index.files.update(
        [toy.wheel("lab", "1.0", offers), toy.wheel("part", "1.0", ["toy; extra == 'charts'"])]
    )
    env = api.create("env", packages=["lab[all]"]).path
    uv("pip", "install", "--python", env, "cuda")
    api.add(env, ["lab"])
    assert "toy is needed by lab" in cli("remove", env, "toy", status=2).stderr
    assert api.remove(env, ["lab"]).changes == ("lab 1.0 removed", "part 1.0 removed", "toy 1.0 removed")


def test_remove_keeps_what_was_asked_for_or_installed_by_hand_also_without_a_receipt(index):
    index.files.update([toy.wheel("lab", "1.0", ["toy", "plot", "cuda"])])
    env = api.create("env").path
    uv("pip", "install", "--python", env, "cuda")
    (env / receipt.NAME).unlink()
    api.add(env, ["toy"])
    api.add(env, ["lab"])
    assert api.remove(env, ["lab"]).changes == ("lab 1.0 removed", "plot 1.0 removed")


def test_add_takes_a_file_with_an_extra_and_without_a_line():
    env = api.create("env").path
    lines = '"tensorflow>=2.16", "numpy==1.26.4", "toy", "no-such-package"'
    file = write_project("theirs", lines, '[project.optional-dependencies]\ncharts = ["plot"]\n')
    done = cli("add", env, "-r", file, "--extra", "charts", "--without", "No_Such_Package")
    assert done.stdout.split("\n  ")[1:] == ["plot 1.0", "toy 1.0\n"]
    assert "no-such-package: dropped, as you asked" in done.stderr
    assert "no line asks" in cli("add", env, "-r", file, "--without", "typo", status=2).stderr
    Path("r.txt").write_text("tensorflow==2.15.1\n")
    assert "--tensorflow 2.15" in cli_json("add", env, "-r", "r.txt", status=3)["error"]["hint"]
