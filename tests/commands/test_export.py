import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from uv import find_uv_bin

import toy
import toy_gpu
from support import (
    DENSE_RELU,
    GOLDEN,
    HERE,
    MATRIX,
    cli,
    cli_json,
    find_python,
    needs_standin,
    record_cures,
    run_python,
    uv,
    versions,
)
from tfmetal_setup import NoStackError, UsageError, add, create, environment, export, plan
from tfmetal_setup.environment import guard
from tfmetal_setup.machine import PLATFORMS, Machine
from tfmetal_setup.util import wheels

MAC = {"macos": "15", "chip": "M1"}
PROJECT = """\
# Our project
[project]
name = "ours"  # short
version = "1"
requires-python = ">=3.10"
dependencies = [
    # plots
    "tabulate",
    "tensorflow-macos>=2.9",
]

[tool.uv]
constraint-dependencies = [
    "scipy<1.14",
]

[tool.other]
z = 1
a = 2
"""


def applying(lines, kind, python="3.11", **markers):
    markers = Machine(kind).markers(Version(python)) | markers
    needs = [Requirement(line.rstrip(" \\")) for line in lines if line[:1].isalpha()]
    return {
        need.name: str(need.specifier) for need in needs if not need.marker or need.marker.evaluate(markers)
    }


def test_one_file_serves_macs_and_linux(cwd):
    lines = cli("export", "--macos", "15", "--chip", "M1", "--tensorflow", "2.13").stdout.splitlines()
    mac, intel, linux = (applying(lines, kind) for kind in ("apple-silicon", "intel", "linux"))
    assert {"tensorflow-macos", "tensorflow-metal", "tfmetal-guard"} <= mac.keys()
    assert intel["tensorflow"] == linux["tensorflow-cpu"] == "==2.13.1"
    assert not {"tensorflow-macos", "tensorflow-metal", "tfmetal-guard"} & (linux.keys() | intel.keys())
    assert len(list(cwd.glob("tfmetal_guard-*.whl"))) == 1


@pytest.mark.parametrize("stack", ["2.9", "2.18", "2.22"])
def test_every_machine_gets_a_tensorflow_or_a_line_that_says_why_not(cwd, stack):
    lines = export(tensorflow=stack, **MAC).text.splitlines()
    for platform in PLATFORMS:
        found = applying(lines, platform, "3.10")
        (tensorflow,) = [found[name] for name in MATRIX.distributions if name in found]
        assert ("is.not.available.for" in tensorflow) == ((stack, platform) == ("2.9", "linux-arm"))
        assert platform != "intel" or tensorflow == {"2.9": "==2.9.0"}.get(stack, "==2.16.2")
    assert stack != "2.22" or "needs.python" in applying(lines, "intel", "3.13")["tensorflow"]
    assert "needs.python" in applying(lines, "linux", "3.7")["tensorflow"]
    windows = applying(lines, "linux", "3.10", sys_platform="win32")
    assert {windows[name] for name in MATRIX.distributions if name in windows} == {
        f"=={MATRIX.stack(stack).tensorflow}"
    }
    assert not {"tensorflow-metal", "tfmetal-guard"} & windows.keys()


def test_an_installer_quotes_the_reason_and_the_tool_reads_past_it(cwd):
    export("r.txt", **MAC)
    command = [find_uv_bin(), "pip", "install", "--dry-run", "--no-index", "--no-deps", "--target", "t"]
    command += ["--python", sys.executable, "--python-version", "3.13", "-r", "r.txt"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode
    assert "needs.python.3.9.to.3.12" in done.stderr
    again = plan(requirements=["r.txt"], **MAC)
    assert (again.stack.id, again.device, again.requested) == ("2.18", "gpu", [])


@pytest.mark.slow
def test_windows_can_install_an_export_by_its_hashes(cwd):
    export("r.txt", **MAC)
    command = [find_uv_bin(), "pip", "install", "--dry-run", "--target", "t", "--python", sys.executable]
    command += ["--python-platform", "windows", "--python-version", "3.11", "--only-binary", ":all:"]
    done = subprocess.run([*command, "--require-hashes", "-r", "r.txt"], capture_output=True, text=True)
    assert " + tensorflow-cpu==2.18.1\n" in done.stderr


def test_a_cpu_export_has_no_plugin_and_a_guard_only_for_distutils(cwd):
    assert "metal=" not in export(device="cpu", tensorflow="2.19", **MAC).text
    lines = export(device="cpu", tensorflow="2.18", **MAC).text.splitlines()
    assert "tfmetal-guard" in applying(lines, "apple-silicon", "3.12")
    assert not {"tfmetal-guard", "tensorflow-metal"} & applying(lines, "apple-silicon", "3.11").keys()


def test_only_an_earlier_export_is_overwritten(cwd):
    Path("r.txt").write_text("pandas\n")
    with pytest.raises(UsageError, match="can be renewed"):
        export("r.txt", **MAC)
    assert {file.name: file.read_text() for file in cwd.iterdir()} == {"r.txt": "pandas\n"}
    export("r.txt", force=True)
    assert cli_json("export", "-o", "r.txt", "--keras", "2")["text"] == Path("r.txt").read_text()
    assert Path("r.txt").read_text() == export(keras=2).text


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_an_edit_is_never_lost(cwd, ending):
    file = Path("r.txt")
    first, second = export(file).text, export(keras=2).text
    file.write_text(f"# ours\n{first}pandas", newline=ending)
    export(file, keras=2)
    assert file.read_text() == f"# ours\n{second}pandas"

    edited = file.read_text().replace("numpy==", "numpy>=")
    file.write_text(edited)
    with pytest.raises(UsageError, match="has been edited"):
        export(file)
    assert file.read_text() == edited
    export(file, force=True)
    assert file.read_text() == f"# ours\n{first}pandas"


def test_an_export_without_a_checksum_is_not_overwritten_since_an_edit_would_not_show(cwd):
    old = "# Written by tfmetal-setup: TensorFlow 2.18.1, for Python 3.9 to 3.12.\nnumpy==2.0.2\npandas\n"
    Path("r.txt").write_text(old)
    with pytest.raises(UsageError, match="can be renewed"):
        export("r.txt")
    assert Path("r.txt").read_text() == old


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "conda"}, "format"),
        ({"format": "poetry", "output": "pyproject.toml"}, "no output file"),
        ({"output": "missing/r.txt"}, "no folder"),
        ({"output": "."}, "not a regular file"),
        ({"output": ""}, "not a usable path"),
        ({"env": "missing"}, "no Python environment"),
        ({"env": sys.prefix}, "exactly one TensorFlow"),
        ({"env": sys.prefix, "keras": 2}, "as it is"),
    ],
)
def test_a_bad_request_writes_nothing(cwd, arguments, message):
    with pytest.raises(UsageError, match=message):
        export(**arguments)
    assert not list(cwd.iterdir())


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_project_keeps_its_comments_and_order_and_can_change_stack(cwd, ending):
    file = Path("pyproject.toml")
    file.write_text(PROJECT, newline=ending)
    with pytest.raises(NoStackError, match="tensorflow-macos"):
        export(format="pyproject", **MAC)
    export(format="pyproject", tensorflow="2.18", **MAC)
    once = file.read_bytes()
    assert once.count(b"\n") == once.count(ending.encode())
    kept = [line for line in PROJECT.splitlines() if not ("3.10" in line or "macos" in line or line in "]")]
    assert [line for line in file.read_text().splitlines() if line in kept] == kept

    document = tomllib.loads(file.read_text())
    assert document["project"]["requires-python"] == ">=3.10,<3.13"
    guard_line = Requirement(document["project"]["dependencies"][-1])
    # No public index can have a version with a +, so an installer that ignores uv's sources finds none.
    assert (guard_line.name, guard_line.extras, "+g" in str(guard_line)) == (
        "tfmetal-guard",
        {"tf2-18"},
        True,
    )

    export(format="pyproject", **MAC)
    assert file.read_bytes() == once
    export(format="pyproject", tensorflow="2.19", **MAC)
    assert ("tf2-18" in file.read_text(), len(list(cwd.glob("*.whl")))) == (False, 1)


def test_a_project_of_release_0_3_keeps_its_stack_and_gets_todays_guard(cwd):
    file = Path(shutil.copy(GOLDEN / "0.3.0/project/pyproject.toml", cwd))
    before = file.read_text()
    export(format="pyproject", **MAC)
    (wheel,) = cwd.glob("tfmetal_guard-*.whl")
    assert file.read_text() == before.replace("0.3.0+gbb82aed838", wheel.name.split("-")[1])


def test_a_project_that_the_first_release_exported_to_loses_its_bare_name(cwd):
    old = """"tensorflow-metal==1.2.0", "tfmetal-guard==1+g0123456789 ; sys_platform == 'darwin'",\n"""
    source = '[tool.uv.sources]\ntfmetal-guard = {path = "tfmetal_guard-1+g0123456789-py3-none-any.whl"}\n'
    Path("pyproject.toml").write_text(PROJECT.replace('"tabulate",\n', old) + source)
    text = export(format="pyproject", **MAC).text
    assert "g0123456789" not in text
    assert "tensorflow-metal" not in text


@pytest.mark.parametrize(
    "text",
    [
        "[tool.poetry]\n",
        "[project\n",
        "[tool.other]\n",
        "project = 3\n",
        PROJECT.replace(">=3.10", ">=3.13"),
        PROJECT.replace("tabulate", "a b"),
        PROJECT.replace("[tool.uv]", "[tool.uv]\nsources = 1"),
    ],
)
def test_a_project_that_cannot_take_the_stack_is_left_alone(cwd, text):
    Path("pyproject.toml").write_text(text)
    with pytest.raises((UsageError, NoStackError), match=r"pyproject\.toml"):
        export(format="pyproject", tensorflow="2.18", **MAC)
    assert [file.read_text() for file in cwd.iterdir()] == [text]


def test_poetry_and_pipenv_get_the_plugin_of_each_mac(cwd):
    intel = {"macos": "14", "chip": "intel-amd", "tensorflow": "2.13"}
    poetry = tomllib.loads(export(format="poetry", **intel).text)["tool"]["poetry"]["group"]["tfmetal"]
    assert [each["version"] for each in poetry["dependencies"]["tensorflow-metal"]] == ["==1.0.0", "==1.1.0"]
    # With sys_platform, Poetry would look for the tensorflow-intel that Windows needs, and fail.
    assert "platform_system == 'Linux'" in poetry["dependencies"]["tensorflow-cpu"]["markers"]
    assert Path(poetry["dependencies"]["tfmetal-guard"]["path"]).is_file()
    assert tomllib.loads(export(format="pipenv", **intel).text)["tensorflow-metal"]["version"] == "==1.0.0"


@pytest.fixture
def mine(index, monkeypatch, cwd):
    """An environment with an add-on, a package installed by hand, a moved pin and a cure of its own."""
    if HERE.virtual or HERE.kind == "intel":
        pytest.skip("this machine gets no plugin")
    toy_gpu.add_plugin(index, monkeypatch)
    env = create("mine", verify=False).path
    add(env, ["layers"], verify=False)
    uv("pip", "install", "--python", env, "old-client", "plot==1.0")
    record_cures(environment.find(env), ["cpu:Tanh"])
    (cwd / "shared").mkdir()
    return env


def install_elsewhere(cwd, installer):
    """A teammate's copy of the folder, installed from another."""
    shutil.move(cwd / "shared", cwd / "their copy")
    uv("venv", "--no-project", "--python", sys.executable, "theirs")
    if installer == "uv":
        uv("pip", "install", "--python", "theirs", "-r", "their copy/r.txt")
    else:
        pip = [sys.executable, "-m", "pip", "--isolated", "--python", "theirs/bin/python", "install", "-q"]
        subprocess.run([*pip, "-i", os.environ["UV_DEFAULT_INDEX"], "-r", "their copy/r.txt"], check=True)
    return cwd / "theirs"


@pytest.mark.parametrize("installer", ["uv", pytest.param("pip", marks=pytest.mark.slow)])
def test_a_teammate_gets_the_same_environment(mine, cwd, installer):
    text = export("shared/r.txt", env=mine).text
    assert all(line.endswith("\\") for line in text.splitlines() if line[0].isalpha())  # hashes follow
    assert applying(text.splitlines(), "linux-arm", toy.PYTHON)["requests"] == "==2.30.0"
    theirs = install_elsewhere(cwd, installer)
    # `layers` asks for `tensorflow`, and an empty wheel keeps a second one out.
    assert versions(theirs) == versions(mine) | {"tensorflow": "2.18.1+empty"}
    assert guard.is_installed(environment.find(theirs).site_packages)
    assert not guard.stored_cures(environment.find(theirs))  # what one Mac needed stays on that Mac
    assert export(env=theirs).text == text


@pytest.mark.slow
def test_what_a_package_needs_only_on_another_platform_is_pinned_there(mine, index):
    index.files |= dict(
        [
            toy.wheel(
                "kernel", "1.0", ["toy ; sys_platform == 'darwin'", "new-client ; sys_platform == 'win32'"]
            )
        ]
    )
    uv("pip", "install", "--python", mine, "kernel")
    lines = export(env=mine).text.splitlines()
    assert "toy" in applying(lines, "apple-silicon", toy.PYTHON)
    assert not {"toy", "new-client"} & applying(lines, "linux", toy.PYTHON).keys()


def test_a_platform_that_needs_nothing_else_is_not_resolved(mine, index):
    index.asked.clear()
    export(env=mine)
    # One look-up, and then Windows, for which the toy matrix has no lock.
    assert index.asked.count("/simple/plot/") == 2


@pytest.mark.slow
def test_a_package_from_a_path_is_never_named_for_the_index(mine, cwd, caplog):
    name, content = toy.wheel("private", "1.0")
    (cwd / "shared" / name).write_bytes(content)
    uv("pip", "install", "--python", mine, cwd / "shared" / name)
    text = export("shared/r.txt", env=mine).text
    assert (f"\n./{name}\n" in text, "private==" in text, "--hash" in text) == (True, False, False)
    assert "no hashes" in caplog.text
    uv("venv", "--no-project", "--python", sys.executable, "theirs")
    uv("--directory", "shared", "pip", "install", "--python", cwd / "theirs", "-r", "r.txt")
    assert versions(mine).items() <= versions("theirs").items()


@pytest.mark.slow
def test_a_package_that_no_index_has_is_reported(mine, index, caplog):
    del index.files[toy.wheel("plot", "1.0")[0]]
    assert "plot==1.0" in export(env=mine).text
    assert "plot==1.0" in caplog.text


@pytest.mark.slow
def test_an_environment_as_a_uv_project(mine, cwd):
    export("shared/pyproject.toml", env=mine, format="pyproject")
    uv("sync", "--project", "shared", "--python", sys.executable)
    theirs = versions("shared/.venv")
    own = ("layers", "old-client", "plot", "requests", "tensorflow-cpu", "toy-metal")
    assert [theirs[name] for name in own] == [versions(mine)[name] for name in own]
    assert theirs["tensorflow"] == "2.18.1+empty"


@pytest.mark.slow
@needs_standin
def test_an_export_gives_a_right_dense_relu_on_the_faulty_device(cwd, gpu_matrix, monkeypatch):
    monkeypatch.setenv("STANDIN_FAULTS", "fused-relu")
    (cwd / "the project").mkdir()
    export("the project/stack.txt", matrix=gpu_matrix)
    uv("venv", "--no-project", "--python", find_python("3.11"), "env")
    uv("pip", "install", "--python", "env", "--require-hashes", "-r", "the project/stack.txt")
    assert "tensorflow" not in versions("env")
    assert run_python("env", DENSE_RELU) == "1 0.0"
    assert run_python("env", DENSE_RELU, TFMETAL_GUARD="0") == "1 -11.0"


@pytest.mark.slow
def test_the_empty_wheel_for_one_platform_is_not_taken_on_another(cwd, make_twin):
    env = make_twin("2.18")
    add(env, ["tf-keras"], verify=False)
    export("r.txt", env=env)
    python = str(environment.find(env).version)
    expected = {"aarch64-apple-darwin": "2.18.1", "x86_64-manylinux_2_28": "2.18.1+empty"}
    for platform, version in expected.items():
        command = [find_uv_bin(), "pip", "install", "--dry-run", "--target", "t", "--python", sys.executable]
        command += [
            "--python-platform",
            platform,
            "--python-version",
            python,
            "--require-hashes",
            "-r",
            "r.txt",
        ]
        assert f" + tensorflow=={version}\n" in subprocess.run(command, capture_output=True, text=True).stderr


def test_a_package_from_pips_extra_index_is_exported_with_its_own_hash(index, monkeypatch):
    index.files.update([toy.wheel("private", "1.0", ["malware"])])
    name, content = toy.wheel("private", "1.0")
    with toy.Index({name: content}) as private:
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", private.url)
        create("env", packages=["private"], verify=False)
        text = export(env="env").text
    assert f"--hash=sha256:{hashlib.sha256(content).hexdigest()}" in text


def test_an_extra_index_with_one_platforms_wheel_costs_no_platform_and_no_hash(index, monkeypatch):
    create("env", packages=["toy"], verify=False)
    for_windows = wheels.build("toy", "1.0", {}, "win_amd64")
    with toy.Index(dict([for_windows])) as extra:
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", extra.url)
        lines = export(env="env").text.splitlines()
    for platform in PLATFORMS:
        assert applying(lines, platform, toy.PYTHON)["toy"] == "==1.0"
    assert wheels.sha256(toy.wheel("toy", "1.0", ["numpy"])[1]) in "".join(lines)
