"""Every hint that holds a command works.

Each command in the source and in the catalogue of faults must parse. Each of the catalogue's is also run.
Each of the source's must be printed and followed in one of the stories below, so a new hint needs a story.
"""

import contextlib
import functools
import itertools
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import click
import pytest
from uv import find_uv_bin

import hints
import toy
import toy_team
from support import ROOT, TOOL, cli, cli_json, run_here, uv, versions, wait_until
from tfmetal_guard.proving import check
from tfmetal_setup.cli.tool import tool
from tfmetal_setup.util.wheels import sha256

ENV = "Ann's env"  # a hint must quote it
SAMPLES = {
    **dict.fromkeys(["ENV", "{env}"], shlex.quote(ENV)),
    **dict.fromkeys(["PACKAGE", "{package}", "{module}"], "toy"),
    "NEW_ENV": "new",
    "FILE": "list.txt",
    "SCRIPT": "train.py",
    "==RELEASE": "==1.0",
    "RELEASE": "2.15",
    "VERSION": toy.PYTHON,
}
# Programs that a Mac has, or that a test may not run. Their commands have been read against their manuals.
FOREIGN = ("brew", "chflags", "open", "kill", "export", "source", "conda", "poetry", "pipenv", "python")

# Words of the hints that no story follows, each with the reason.
WITHOUT_A_STORY = {
    "`pip freeze`": "It is only mentioned.",
    "`conda env export": "It needs conda.",
    "To try the GPU again": "tests/checks/test_cures.py holds a real TensorFlow on the CPU.",
    "-m tfmetal_guard check --fix": "tests/guard/test_proving.py runs it.",
    "cannot load into TensorFlow": "It takes a real TensorFlow. tests/bridge/test_stack.py runs --fix.",
    "COULD NOT APPLY": "It takes a real TensorFlow. The story of a damaged guard follows the same command.",
    "If this machine has a GPU, run": "It takes a real TensorFlow, and the command only reads.",
    "Upgrade tfmetal-setup, or use": "It takes a later release of the tool.",
}


def filled(command, samples=SAMPLES):
    names = sorted(samples, key=len, reverse=True)
    pattern = "|".join(rf"(?<![A-Z_]){re.escape(name)}(?![A-Z_])" for name in names)
    return re.sub(pattern, lambda name: samples[name[0]], command)


def is_only_a_name(command):
    """As in "add packages with `tfmetal-setup add`"."""
    return command in ("tfmetal-setup add", "uv add")


def distinct_commands(found):
    return sorted({command for hint in found for command in hints.commands_in(hint.text)})


# Every command parses


@pytest.mark.parametrize("command", distinct_commands([*hints.in_source(), *hints.in_catalogue()]))
def test_the_command_parses(command):
    for part in filled(command).split(" | "):
        words = shlex.split(re.sub(r"^[A-Z_]+=\S+ ", "", part))
        if words[0] == "tfmetal-setup":
            parse(words[1], words[2:], may_lack_arguments=is_only_a_name(part))
        elif words[1:3] == ["-m", "tfmetal_guard"]:
            assert words[3] == "check"
            check._parse(words[4:])
        elif words[0] in ("uv", "pip"):
            program = [find_uv_bin()] if words[0] == "uv" else [sys.executable, "-m", "pip"]
            arguments = [word.replace("{}", "toy") for word in words[1:]]
            subprocess.run([*program, *arguments, "--help"], check=True, capture_output=True)
        else:
            assert words[0] in (*FOREIGN, "cat")


def parse(name, words, *, may_lack_arguments):
    if words[-2:] == ["{}", "{}"] and name == "upgrade":  # the last value is a list of options
        words.pop()
    parent = tool.make_context("tfmetal-setup", [])
    with contextlib.suppress(click.exceptions.Exit):  # -h
        tool.commands[name].make_context(name, words, parent, resilient_parsing=may_lack_arguments).close()


# The catalogue's commands run

CATALOGUE = [
    command
    for command in distinct_commands(hints.in_catalogue())
    if command.startswith("tfmetal-setup ") and not is_only_a_name(command)
]


@pytest.mark.parametrize("command", [command for command in CATALOGUE if " create " in command])
def test_a_new_environment_that_the_catalogue_advises_uses_a_macs_gpu(command, cwd):
    Path("list.txt").write_text("pandas")
    options = shlex.split(filled(command, SAMPLES | {"VERSION": "3.12"}))[3:]
    assert cli_json("plan", "--macos", "15", "--chip", "M1", *options)["stack"]["device"] == "gpu"


@pytest.mark.slow
@toy_team.needs_plugin
def test_every_command_of_the_catalogue_runs(index, monkeypatch):
    toy_team.set_up(index, monkeypatch)
    toy_team.fake_checks(monkeypatch)
    Path("list.txt").write_text("toy")
    Path("train.py").write_text("import tensorflow")
    toy_team.write_project(".")
    cli("create", ENV)
    for command in CATALOGUE:
        words = shlex.split(filled(command))[1:]
        asked = words[2:] if words[0] == "add" else words[-1:] * ("--with" in words)
        names = [re.match(r"[\w-]+", each)[0] for each in asked]
        index.files.update(toy.wheel(name, "1.0", module="addon") for name in names if name != "toy")
        shutil.rmtree("new", ignore_errors=True)

        data = cli_json(*words, status=None)
        if words[0] == "verify":  # the toy TensorFlow passes no real check, and trains no model
            assert data["checks"]
        elif words[0] == "compare":
            assert data["error"]["code"] == "no-model"
        else:
            assert data["ok"], (command, data)
        if names:
            assert set(names) <= set(versions(data["path"]))


# Each story gets into trouble, does what the message says, and shows that the trouble is over.

STORIES = []


def story(function):
    STORIES.append(function)
    return function


class User:
    """Runs commands, and remembers the messages whose commands were followed."""

    def __init__(self, index, checks, monkeypatch):
        self.index, self.checks, self.monkeypatch = index, checks, monkeypatch
        self.followed = []

    def follow(self, done, containing="", *, status=0, **samples):
        """Run the first command that `done` printed, or the first that matches `containing`."""
        printed = done.stdout + done.stderr
        command = next((each for each in hints.commands_in(printed) if re.search(containing, each)), None)
        assert command, printed
        self.followed.append((printed, command))
        command = filled(command, SAMPLES | samples)
        if command.startswith("tfmetal-setup "):
            return cli(*shlex.split(command)[1:], status=status)
        done = shell(command)
        assert done.returncode == status, done.stderr
        return done

    def overcome(self, *arguments, by=""):
        """The command fails, and works after its hint."""
        self.follow(refused(*arguments), by)
        return cli(*arguments)


def shell(command):
    functions = f'tfmetal-setup() {{ {shlex.join(TOOL)} "$@"; }}; uv() {{ "{find_uv_bin()}" "$@"; }}'
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    script = ["bash", "-c", f"{functions}\n{command}"]
    return subprocess.run(script, capture_output=True, text=True, env=os.environ | {"PATH": path})


def refused(*arguments):
    done = cli(*arguments, status=None)
    assert done.returncode, done.stdout
    return done


def by_hand(*packages):
    if not Path(ENV).exists():
        uv("venv", "--no-project", "--python", sys.executable, ENV)
    if packages:
        uv("pip", "install", "--no-config", "--no-deps", "--python", f"./{ENV}", *packages)


def with_tensorflow(release="2.18.1"):
    by_hand(f"tensorflow=={release}", "numpy==2.0.2", "requests")


def import_tensorflow():
    return shell(f"{shlex.quote(ENV)}/bin/python -c 'import tensorflow'")


def problems(env=ENV):
    return [each["id"] for each in cli_json("doctor", env)["findings"] if each["severity"] != "info"]


@story
def the_first_steps(user):
    user.follow(refused("verify", ENV), "create")
    shutil.rmtree(ENV)
    created = cli("create", ENV, "--no-verify", "--device", "cpu")
    user.follow(created, "source")
    failed = user.follow(created, "verify", status=1)  # the toy TensorFlow passes no real check
    user.follow(failed, "--fix")
    sound = cli("doctor", ENV)
    assert "no fault" in sound.stdout
    user.follow(sound, "verify", status=1)
    user.follow(refused("doctor", "--fix"), "--fix")
    assert "ENV" in user.follow(refused("create"), "--help").stdout


@story
def a_moved_pin(user):
    cli("create", ENV)
    by_hand("numpy==2.6.0")
    user.overcome("add", ENV, "toy")
    by_hand("numpy==2.6.0")
    user.follow(refused("doctor", ENV), "--fix")
    assert problems() == []


@story
def a_moved_folder(user):
    cli("create", "old", "--with", "toy")
    Path("old").rename(ENV)
    user.follow(cli("doctor", ENV, status=None), "upgrade")
    assert (problems(), versions(ENV)["toy"]) == ([], "1.0")


@story
def another_stack(user):
    cli("create", ENV, "--with", "toy")
    user.overcome("create", ENV, "--keras", "2")
    assert {"tensorflow": "2.15.1", "toy": "1.0"}.items() <= versions(ENV).items()
    assert "--tensorflow" in user.follow(refused("remove", ENV, "tensorflow")).stdout


@story
def a_package_for_another_stack(user):
    cli("create", ENV)
    user.follow(refused("add", ENV, "old-science"), "create")
    (other,) = Path().glob(f"{ENV}-*")
    assert "old-science" in versions(other)


@story
def a_package_that_another_needs(user):
    user.index.files.update([toy.wheel("app", "1.0", ["toy"])])
    cli("create", ENV, "--with", "app", "--with", "toy")
    user.follow(refused("remove", ENV, "toy"))
    assert not {"app", "toy"} & set(versions(ENV))


@story
def a_hand_made_environment(user):
    with_tensorflow()
    user.follow(refused("create", ENV), "--fix")
    assert (problems(), "toy-metal" in versions(ENV)) == ([], True)


@story
def a_tensorflow_that_has_no_plugin(user):
    with_tensorflow("2.22.1")
    user.follow(cli("doctor", ENV), "create")
    assert "toy-metal" in versions("new")


@story
def a_tensorflow_that_has_no_stack(user):
    user.index.files.update([toy.wheel("tensorflow", "2.17.1")])
    with_tensorflow("2.17.1")
    user.overcome("export", ENV)


@story
def no_tensorflow(user):
    by_hand()
    user.overcome("add", ENV, "toy")
    shutil.rmtree(ENV)
    by_hand()
    user.overcome("export", ENV)


@story
def a_python_that_is_gone(user):
    with_tensorflow()
    by_hand("toy")
    Path(ENV, "bin/python").unlink()
    Path(ENV, "bin/python").symlink_to("/gone/python3")
    user.follow(refused("doctor", ENV, "--fix"), "create")
    assert "toy" in versions(f"{ENV}-new")


@story
def a_python_that_is_not_the_users_to_change(user):
    user.follow(refused("add", Path(sys.executable).resolve(), "toy"), "create")
    cli("add", "myenv", "toy")
    root = toy_team.make_conda(f"./{ENV}", "tensorflow==2.18.1")
    assert "toy-metal" in user.follow(refused("upgrade", root), "--dry-run").stdout


@story
def a_damaged_receipt(user):
    cli("create", ENV)
    Path(ENV, "tfmetal-receipt.json").write_text("{")
    user.overcome("create", ENV)


@story
def a_damaged_guard(user):
    cli("create", ENV)
    (startup,) = Path(ENV).glob("lib/*/site-packages/tfmetal_guard/startup.py")
    startup.unlink()
    user.follow(import_tensorflow(), "--fix")
    assert import_tensorflow().returncode == 0


@story
def a_killed_change(user):
    cli("create", ENV)
    user.index.faults = {"numpy-1": "stall"}
    with subprocess.Popen([*TOOL, "upgrade", ENV, "--keras", "2"], stderr=subprocess.DEVNULL) as upgrade:
        wait_until(user.index.stalled.is_set)
        upgrade.send_signal(signal.SIGKILL)
    user.index.faults = {}
    user.overcome("export", ENV)


@story
def a_teams_matrix(user):
    matrix = Path(os.environ["TFMETAL_SETUP_MATRIX"])
    matrix.write_text("[[stacks]]".join(matrix.read_text().split("[[stacks]]")[:2]))  # one stack is quicker
    shutil.rmtree(matrix.parent / "locks")
    user.index.files.update([toy.wheel("pip", "1.0")])
    user.monkeypatch.chdir(ROOT)
    user.follow(refused("plan"), FILE=shlex.quote(str(matrix)))
    cli("plan")


@story
def a_lock_that_has_changed(user):
    cli("create", ENV)
    lock_file = Path(os.environ["TFMETAL_SETUP_MATRIX"]).with_name("locks") / "2.18.txt"
    old, new = (toy.wheel("requests", each)[1] for each in ("2.32.0", "2.30.0"))
    changed = lock_file.read_text().replace("2.32.0", "2.30.0").replace(sha256(old), sha256(new))
    lock_file.write_text(changed)
    by_hand("numpy==2.6.0")
    user.overcome("doctor", ENV, "--fix", by="upgrade")
    assert versions(ENV)["requests"] == "2.30.0"


@story
def a_mistaken_request(user):
    Path("list.txt").write_text("toy")
    assert "toy" in user.follow(refused("plan", "list.txt")).stdout
    user.follow(refused("plan", "-r", "list.txt", "--without", "tyo"))
    user.follow(refused("plan", "--macos", "10.15", "--chip", "intel"))


@story
def windows(user):
    code = "import sys; from tfmetal_setup.cli import main; sys.platform = 'cygwin'; main()"
    windows = shlex.join([sys.executable, "-c", code])
    done = shell(f"{windows} plan")
    user.follow(done, "plan")
    assert "on the GPU" in shell(user.followed[-1][1].replace("tfmetal-setup", windows)).stdout


@story
def a_project_that_lists_the_plugin(user):
    toy_team.write_project(".", '"tensorflow", "toy-metal"')
    user.overcome("export", "--format", "pyproject", "--device", "cpu")


@story
def a_project_whose_tensorflow_has_no_stack(user):
    user.index.files.update([toy.wheel("tensorflow", "2.17.1")])
    toy_team.write_project(".", '"tensorflow==2.17.1", "toy-metal"')
    uv("sync")
    user.follow(refused("doctor", ".venv", "--fix"), "upgrade")
    assert problems(".venv") == []


@story
def a_project_that_cannot_be_edited(user):
    toy_team.write_project(".", '"not a requirement"')
    user.follow(refused("create", ".venv"))
    assert "tensorflow==2.18.1" in Path("list.txt").read_text()


@story
def lines_that_a_project_cannot_take(user):
    toy_team.write_project(".")
    cli("create", ".venv")
    Path("list.txt").write_text(f"--extra-index-url {user.index.url}\ntoy")
    address = user.index.url_with("secret").replace("simple", "files")
    with_login = f"toy @ {address}/{toy.wheel('toy', '1.0')[0]}"
    refusals = [refused("add", ".venv", "-r", "list.txt"), refused("add", ".venv", with_login)]
    user.monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{user.index.url}/private")
    for done in (*refusals, refused("add", ".venv", "toy")):
        user.follow(done, "uv add", add="add toy")
    assert (problems(".venv"), versions(".venv")["toy"]) == ([], "1.0")


@story
def a_log_that_shows_nothing(user):
    cli("create", ENV)
    Path("train.py").write_text("import os; os.abort()")
    nothing = cli("explain", input="Epoch 1/1")
    assert "native-crash" in user.follow(nothing, "faulthandler").stdout
    assert "SIGABRT" in user.follow(nothing, "compare", status=2).stderr
    with Path("list.txt").open("wb") as log:
        log.write(b"KeyError: 'age'\n" + b"step".ljust(10**6) * 65)
    assert "KeyError" in user.follow(refused("explain", "list.txt")).stdout


@story
def an_op_that_only_a_newer_plugin_has(user):
    log = "Metal device set to: M1\nNo registered 'RngReadAndSkip' OpKernel for 'GPU' devices compatible"
    user.follow(cli("explain", "--quiet", input=log), "create")
    assert "toy-metal" in versions("new")


@story
def a_script_that_does_not_run(user):
    def compare(code, *arguments):
        Path("train.py").write_text(code)
        return run_here(["compare", ENV, "train.py", *arguments])

    cli("create", ENV)
    ran = "ended without a step"
    user.follow(compare("import toy"), "add")
    assert ran in compare("import toy").stderr
    assert ran in user.follow(compare("", "--epochs"), status=2).stderr
    assert "KeyError" in user.follow(compare("{}[1]"), "python", status=1).stderr
    Path("project").mkdir()
    Path("project/data.py").touch()
    Path("project/train.py").write_text("from . import data")
    assert ran in user.follow(compare("from . import data"), "-m", status=2).stderr


@story
def a_tensorflow_that_cannot_train(user):
    cli("create", ENV)
    Path("model.keras").touch()
    timed = refused("bench", ENV, "--seconds", "1")
    user.follow(timed, "--fix")
    user.follow(timed, "doctor ENV$")
    user.follow(run_here(["compare", ENV, "model.keras"]), "doctor")


@pytest.fixture(scope="module")
def play(tmp_path_factory, known_pythons):
    """Play a story once, and return what was followed in it."""

    @functools.cache
    def play(story):
        folder = tmp_path_factory.mktemp("story")
        with pytest.MonkeyPatch.context() as patch, toy.serving(folder, patch, known_pythons) as index:
            patch.chdir(folder)
            toy_team.set_up(index, patch)
            user = User(index, toy_team.fake_checks(patch), patch)
            story(user)
        return user.followed

    return play


@pytest.mark.slow
@toy_team.needs_plugin
@pytest.mark.parametrize("story", STORIES, ids=lambda story: story.__name__)
def test_following_the_hints_ends_the_trouble(play, story):
    assert play(story)


@pytest.mark.slow
@toy_team.needs_plugin
def test_every_hint_is_followed_in_a_story(play):
    followed = list(itertools.chain.from_iterable(map(play, STORIES)))
    left_out = [hint for hint in hints.in_source() if not hint.is_followed(followed)]
    unexplained = [hint for hint in left_out if not any(words in hint.text for words in WITHOUT_A_STORY)]
    assert not unexplained, "\n".join(map(str, unexplained))
    assert [words for words in WITHOUT_A_STORY if not any(words in hint.text for hint in left_out)] == []


# Hints that give only options


@pytest.mark.parametrize("chip", ["M1", "M5", "intel-amd", "intel"])
def test_the_options_that_plan_suggests_give_what_they_promise(chip):
    suggested = 0
    releases = ["latest", "1.15", "2.9", "2.16", "2.21"]
    others = ["", "--python 3.13", "--python 3.14", "--python 3.8", "--keras 3", "--device gpu"]
    for tensorflow, more in itertools.product(releases, others):
        words = ["--macos", "15", "--chip", chip, "--tensorflow", tensorflow, *more.split()]
        data = cli_json("plan", *words, status=None)
        advice = data["reason"] if data["ok"] else data["error"]["hint"]
        for promise, options in re.findall(r"([^.]*(?:\.\d[^.]*)*): (--.*)$", advice, re.MULTILINE):
            device = cli_json("plan", *words, *options.split())["stack"]["device"]
            assert device == "gpu" or "GPU" not in promise, (words, advice)
            suggested += 1
    assert suggested
