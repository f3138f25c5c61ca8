"""Signals, races, bad disks and bad indexes. The old environment survives each, and the next run works."""

import fcntl
import json
import logging
import os
import shutil
import signal
import subprocess
import termios
import traceback
from pathlib import Path

import pytest

import tfmetal_setup as api
import toy
from accidents import contents, unprivileged
from support import TOOL, cli, run_python, snapshot, uv, versions, wait_until
from tfmetal_setup.environment import ownership
from tfmetal_setup.install import transaction

pytestmark = pytest.mark.usefixtures("index")

# For each command: what to install by hand in an environment made first (None for none), and what to run.
COMMANDS = {
    "create": (None, ["create", "env", "--with", "toy"]),
    "force": ("", ["create", "env", "--force", "--keras", "2", "--with", "toy"]),
    "add": ("", ["add", "env", "toy", "old-client"]),
    "fix": ("numpy==2.6.0", ["doctor", "env", "--fix"]),
}
# The like through the API, which spares the start of a Python.
ACTIONS = {
    "create": lambda root: api.create(root, packages=["toy"], verify=False),
    "force": lambda root: api.create(root, keras=2, force=True, verify=False),
    "add": lambda root: api.add(root, ["toy", "old-client"], verify=False),
}


def prepare(command):
    damage, arguments = COMMANDS[command]
    if damage is not None:
        api.create("env", verify=False)
    if damage:
        uv("pip", "install", "-p", "./env", damage)
    shutil.rmtree(os.environ["UV_CACHE_DIR"], ignore_errors=True)
    return arguments, snapshot("env")


def children(folder):
    listing = subprocess.run(["ps", "axww", "-o", "args"], capture_output=True, text=True, check=True).stdout
    return [line for line in listing.splitlines() if str(folder) in line]


def heed_ctrl_c():
    """A test run in the background inherits an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def run_again(command):
    # Toy packages cannot pass the checks that end a repair.
    ACTIONS["create" if command == "fix" else command](Path("env"))
    assert not ownership.set_aside(Path("env"))
    assert run_python("env", "import numpy, tensorflow; print(numpy.__version__)") in ("1.26.4", "2.0.2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "stage", "number"),
    [
        # Every command and every stage meets each signal.
        (command, stage, (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)[(row + column) % 3])
        for row, command in enumerate(COMMANDS)
        for column, stage in enumerate(["resolving", "installing", "checking"])
    ],
)
def test_a_signal_at_any_stage(index, cwd, command, stage, number):
    arguments, before = prepare(command)
    hang = cwd / "hanging"
    if stage != "checking":
        index.faults = {"/": "stall"}
    if stage == "installing":
        index.armed = (cwd / "env" / ownership.UNDO).exists
    environ = os.environ | {"TOY_HANG": str(hang)}
    with subprocess.Popen(
        [*TOOL, *arguments], env=environ, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c
    ) as tool:
        wait_until(hang.exists if stage == "checking" else index.stalled.is_set)
        tool.send_signal(number)
        errors = tool.communicate(timeout=30)[1]
    index.faults = {}
    wait_until(lambda: not children(cwd))
    if number == signal.SIGKILL:
        if before:
            with transaction.claim(cwd / "env"):
                assert snapshot("env") == before
    else:
        assert (tool.returncode, "Traceback" in errors) == (128 + number, False)
        assert "Interrupted" in errors
        assert snapshot("env") == before
        assert Path("env").exists() == bool(before)
    run_again(command)


def save_work(root):
    """Returns the content of what a user might add: a package, a notebook and a script."""
    uv("pip", "install", "-p", root, "plot==1.0", "--no-deps")
    work = [next(root.glob("lib/*/site-packages/plot-1.0.dist-info/METADATA")).read_bytes()]
    for name in ("share/notes.ipynb", "bin/train.sh"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(f"my {name}")
        work.append(f"my {name}".encode())
    return work


@pytest.mark.parametrize("command", ["create", "add"])
def test_work_done_after_a_kill_is_kept(cwd, command):
    root = cwd / "env"
    arguments, _ = prepare(command)
    with subprocess.Popen([*TOOL, *arguments], env=os.environ | {"TOY_HANG": str(cwd / "hanging")}) as tool:
        wait_until((cwd / "hanging").exists)
        tool.kill()
    work = save_work(root)

    before = snapshot(root)
    for read in (api.verify, api.doctor, lambda root: api.doctor(root, dry_run=True)):
        try:
            assert "interrupted" in [finding.id for finding in read(root).findings]
        except api.SetupError as error:
            assert error.code == "interrupted"  # noqa: PT017
        assert snapshot(root) == before

    output = cli(*arguments, "--no-verify").stderr
    assert set(work) <= set(contents(root).values())
    (folder,) = ownership.set_aside(root)
    assert str(folder) in output
    assert not [path for path in contents(folder) if "tensorflow" in path or "toy" in path]


SITE = f"lib/python{toy.PYTHON}/site-packages"


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["add", "env", "toy"], ["create", "env", "--with", "toy"]])
def test_read_only_folders_do_not_stop_a_rollback(cwd, arguments):
    command = [*unprivileged(), *TOOL, *arguments]
    api.create("env", verify=False)
    site = cwd / "env" / SITE
    before = snapshot("env")
    (site / "numpy").chmod(0o555)
    assert subprocess.run([*unprivileged(), "touch", site / "numpy/a"], capture_output=True).returncode

    # The checks' Python runs this line, which makes the new package's folder read-only too.
    new = repr(str(site / "toy"))
    (site / "lock.pth").write_text(f"import os; os.path.isdir({new}) and os.chmod({new}, 0o555)\n")
    done = subprocess.run(command, capture_output=True, text=True)
    (site / "lock.pth").unlink()
    assert done.returncode == 1, done.stderr
    assert snapshot("env") == before
    assert (site / "numpy").stat().st_mode & 0o777 == 0o555
    assert not (site / "toy").exists()
    subprocess.run([*unprivileged(), *TOOL, "create", "env", "--force", "--no-verify"], check=True)
    assert not Path("env", ownership.UNDO).exists()


def test_an_installer_that_stops_halfway_is_undone(cwd):
    api.create("env", verify=False)
    before = snapshot("env")
    (cwd / "env" / SITE / "requests").chmod(0o555)
    done = subprocess.run([*unprivileged(), *TOOL, "add", "env", "toy", "old-client"], capture_output=True)
    assert done.returncode == 4, done.stderr
    assert snapshot("env") == before


@pytest.mark.slow
def test_a_read_only_home_folder_stops_nothing(cwd):
    Path("home").mkdir(mode=0o555)
    environ = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    environ |= {"HOME": str(cwd / "home"), "TMPDIR": str(cwd)}
    for words, status in {
        "create env --no-verify": 0,
        "add env toy --no-verify": 0,
        "doctor env --dry-run": 0,
        "verify env": 1,  # the toy TensorFlow fails its checks
    }.items():
        command = [*unprivileged(), *TOOL, *words.split(), "--json"]
        done = subprocess.run(command, env=environ, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
    assert json.loads(done.stdout)["checks"]
    assert not os.listdir("home")


def test_a_question_from_ssh_fails_at_once_in_a_terminal(cwd, monkeypatch):
    api.create("env", verify=False)
    Path("mock-ssh").write_text(
        "#!/bin/sh\n"
        "(read answer < /dev/tty) 2> /dev/null || echo Host key verification failed. >&2\n"
        "exit 255\n"
    )
    Path("mock-ssh").chmod(0o755)
    monkeypatch.setenv("GIT_SSH_COMMAND", str(cwd / "mock-ssh"))
    reader, terminal = os.openpty()
    command = [*TOOL, "add", "env", "acme @ git+ssh://git@127.0.0.1/acme.git", "--json"]
    done = subprocess.run(
        command,
        stdin=terminal,
        capture_output=True,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        timeout=60,
    )
    os.close(reader)
    os.close(terminal)
    assert done.returncode == 4
    assert "ssh-add" in json.loads(done.stdout)["error"]["hint"]


@pytest.mark.parametrize("where", ["password", "path"])
def test_a_secret_is_in_no_record_error_or_file(index, monkeypatch, caplog, where):
    packages = []
    if where == "password":
        packages = [
            "plot @ " + index.url_with(toy.PASSWORD).replace("simple", "files/gone-1.0-py3-none-any.whl")
        ]
    else:
        address = index.url.replace("simple", f"{toy.PASSWORD}/team/python/simple")
        monkeypatch.setenv("UV_DEFAULT_INDEX", address)
        index.password = "another"
    with caplog.at_level(logging.DEBUG), pytest.raises(api.SetupError) as caught:
        api.create("env", packages=packages, verify=False)
    error = caught.value
    assert "****" in error.log.read_text()
    texts = [error.log.read_text(), repr(vars(error)), *traceback.format_exception(error)]
    assert toy.PASSWORD not in "".join(texts + [repr(vars(record)) for record in caplog.records])


def test_two_runs_on_one_path_take_turns(index):
    index.faults = {"numpy-": "stall"}
    command = [*TOOL, "create", "env", "--no-verify"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
        wait_until(index.stalled.is_set)
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as second:
            assert "Waiting for another" in second.stderr.readline()
            index.release.set()
            assert "Created" in first.communicate()[0]
            assert "up to date" in second.communicate()[0]
    assert (first.returncode, second.returncode) == (0, 0)


@pytest.mark.slow
def test_make_builds_several_at_once():
    Path("Makefile").write_text(
        f"all: envs/a envs/b envs/c envs/d\nenvs/%:\n\t{' '.join(TOOL)} create $@ --no-verify\n"
    )
    subprocess.run(["make", "-j4"], check=True)
    assert [versions(env) for env in Path("envs").iterdir()] == [toy.LOCKS["2.18"]] * 4


@pytest.mark.parametrize("command", ["create", "force", "fix"])
def test_a_bad_index(index, command):
    _, before = prepare(command)
    attempts = {
        "create": lambda: api.create("env"),
        "force": lambda: api.create("env", force=True, keras=2),
        "fix": lambda: api.doctor("env", fix=True),
    }
    for part, fault, code in [
        ("numpy-", "drop", "index-unreachable"),
        ("numpy-", "missing", "mirror-lacks-wheel"),
        ("/simple/numpy", "missing", "mirror-lacks-wheel"),
        ("numpy-", "corrupt", "hash-mismatch"),
    ]:
        index.faults = {part: fault}
        with pytest.raises(api.InstallError) as failure:
            attempts[command]()
        assert (failure.value.code, failure.value.exit_status) == (code, 4)
        assert "numpy" in failure.value.log.read_text()
        assert (snapshot("env"), Path("env").exists()) == (before, bool(before))
    index.faults = {}
    run_again(command)


def test_a_mirror_that_only_pip_knows_is_used(index, cwd, monkeypatch):
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    monkeypatch.setenv("UV_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(cwd / "pip.conf"))
    Path("pip.conf").write_text(f"[global]\nindex-url = {index.url}\n")
    api.create("env", verify=False)
    assert "/simple/tensorflow-cpu/" in index.asked


@pytest.mark.slow
@pytest.mark.parametrize("password", [toy.PASSWORD, f"{toy.PASSWORD}-wrong"])
def test_credentials_reach_the_index_and_nothing_else(index, cwd, monkeypatch, password):
    index.password, address = toy.PASSWORD, index.url_with(password)
    monkeypatch.setenv("UV_DEFAULT_INDEX", address)
    direct = address.replace("simple", "files/toy-1.0-py3-none-any.whl")
    Path(".r.txt").write_text(
        f"--extra-index-url {address}\nplot\ntoy @ {direct}\nnumpy @ {direct}?token={password}\n"
    )
    status = 0 if password == toy.PASSWORD else 4
    runs = [
        cli("create", "env", "-r", ".r.txt", "--no-verify", status=status),
        cli("plan", "-r", ".r.txt", "--json"),
    ]
    runs.append(cli("create", "other", "--with", f"bad name @ {direct}", "--json", status=2))
    if status:
        assert "credentials" in runs[0].stderr
    else:
        runs += [
            cli("verify", "env", "--report", status=1),
            cli("add", "env", f"future-science @ {direct}", status=None),
        ]
    stored = [
        file
        for folder in (".state", "env")
        for file in Path(folder).rglob("*")
        if file.is_file() and not file.is_symlink()
    ]
    assert any(file.suffix == ".log" for file in stored)
    assert not [file for file in stored if toy.PASSWORD.encode() in file.read_bytes()]
    assert not [run for run in runs if toy.PASSWORD in run.stdout + run.stderr]


@pytest.fixture
def on_small_disk(cwd):
    """Run a shell script with a 300 kB disk at ./disk, in a mount namespace of its own."""
    Path("disk").mkdir()

    def run(script):
        mount = "mount -t tmpfs -o size=300k small disk || exit 77\n"
        mount += f'tool() {{ {" ".join(TOOL)} "$@"; echo status $?; }}'
        done = subprocess.run(["unshare", "-rm", "sh", "-c", mount + script], capture_output=True, text=True)
        if done.returncode == 77 or done.stderr.startswith("unshare:"):
            pytest.skip("this user cannot mount a small disk")
        assert "Traceback" not in done.stderr
        return [line for line in done.stdout.splitlines() if line.startswith(("status", "2."))], done.stderr

    return run if shutil.which("unshare") else pytest.skip("a small disk needs Linux's unshare")


@pytest.mark.slow
@pytest.mark.parametrize("free", [0, 8, 40])
def test_a_full_disk(on_small_disk, free):
    lines, errors = on_small_disk(f"""
        tool create disk/env --no-verify
        head -c {free}k /dev/zero > disk/spare; cat /dev/zero > disk/full 2> /dev/null; rm disk/spare
        tool create disk/env --no-verify --force --keras 2
        tool create disk/new --no-verify; test -e disk/new && echo status left
        disk/env/bin/python -Bc 'import tensorflow; print(tensorflow.__version__)'
        rm disk/full; tool create disk/env --no-verify --force --keras 2""")
    assert lines == ["status 0", "status 4", "status 4", "2.18.1", "status 0"]
    assert errors.count("Free ") == 2


@pytest.mark.slow
def test_a_read_only_disk(on_small_disk):
    lines, errors = on_small_disk("""
        tool create disk/env --no-verify; mount -o remount,ro disk
        tool create disk/new --no-verify; tool create disk/env --no-verify --force; tool add disk/env toy
        tool create disk/env --no-verify""")
    assert lines == ["status 0", "status 2", "status 2", "status 2", "status 0"]
    assert errors.count("Read-only file system") == 3
