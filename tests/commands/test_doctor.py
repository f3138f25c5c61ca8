import json
import os
import shlex
import shutil
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import standin
from support import (
    DENSE_RELU,
    GOLDEN,
    HERE,
    MATRIX,
    cli,
    cli_json,
    find_python,
    needs_standin,
    require_stack,
    run_python,
    snapshot,
    uv,
    versions,
)
from tfmetal_setup import doctor, machine
from tfmetal_setup.commands.doctor import examinations
from tfmetal_setup.commands.doctor.repair import smallest_repair, working_pair
from tfmetal_setup.environment import find, guard
from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.install import backends
from tfmetal_setup.install import guard as guard_installer
from tfmetal_setup.matrix import BUILT_IN
from tfmetal_setup.planning.choice import choose
from tfmetal_setup.planning.request import Request
from tfmetal_setup.settings import gather

ARM, INTEL = (b"\xcf\xfa\xed\xfe" + struct.pack("<I", code) for code in (0x0100000C, 0x01000007))
SOUND = "tensorflow==2.18.1 keras==3.15.1 numpy==2.0.2 setuptools==81.0.0"
METAL = f"{SOUND} tensorflow-metal==1.2.0"
CURES = choose(machine.describe("15", "M1"), Request(), MATRIX).cures


@pytest.fixture
def sketch(cwd):
    """An environment's metadata and the heads of its binaries, which is all that doctor reads."""

    def make(packages, python="3.11", cures=None):
        site = cwd / f"env/lib/python{python}/site-packages"
        files = {"../../../pyvenv.cfg": f"version = {python}.1".encode(), "../../../bin/python": ARM}
        for package in packages.split():
            pin, _, needs = package.partition(":")
            name, version = pin.split("==")
            info, own = f"{name.replace('-', '_')}-{version}.dist-info", {}
            if name in ("tensorflow", "tensorflow-macos") and needs != "shim":
                own = {"tensorflow/__init__.py": b"", "tensorflow/python/_pywrap_tensorflow_internal.so": ARM}
            if name.startswith("tensorflow-metal"):
                own = {f"tensorflow-plugins/lib{name}.dylib": ARM}
            files |= own | {f"{info}/RECORD": "\n".join([*own, f"{info}/RECORD"]).encode()}
            files[f"{info}/METADATA"] = f"Requires-Dist: {needs}\n".encode() * (needs not in ("", "shim"))
        site.mkdir(parents=True)
        for name, data in files.items():
            (site / name).parent.mkdir(parents=True, exist_ok=True)
            (site / name).write_bytes(data)
        if cures:
            guard_installer.install(find("env"), MATRIX)
        return site

    return make


def found(macos="15", chip="M1"):
    findings = doctor("env", macos=macos, chip=chip).findings
    return [finding.id + "?" * (finding.severity != "error") for finding in findings]


@pytest.mark.parametrize(
    ("packages", "expected"),
    [
        (METAL, []),
        (f"{METAL} tensorflow-macos==2.16.2:shim", []),
        (SOUND, ["plugin-missing?"]),
        ("", ["tensorflow-missing"]),
        (
            "tensorflow==2.13.0:shim setuptools==81",
            ["tensorflow-missing", "legacy-optimizer?", "plugin-missing?"],
        ),
        (f"{METAL} tensorflow-macos==2.18.0", ["mixed-distributions"]),
        (f"{METAL} tensorflow-metal-plugin==0.1", ["plugin-registered-twice", "foreign-plugin?"]),
        (f"{SOUND} tensorflow-metal==1.1.0", ["plugin-mismatch"]),
        ("tensorflow-macos==2.9.2 tensorflow-metal==0.6.0 setuptools==81", ["plugin-mismatch"]),
        ("tensorflow==2.23.0 tensorflow-metal==1.2.0 tensorboard==2.23", ["plugin-mismatch"]),
        (f"{SOUND} tensorflow-metal==1.3.0", ["unknown-pair?"]),
        (METAL.replace("81.0.0", "82.0.0"), ["setuptools-missing"]),
        (METAL.replace("2.18.1", "2.18.1:numpy<2"), ["numpy-mismatch"]),
        (METAL.replace("2.18.1", "2.18.1:wrapt"), ["dependency-conflict?"]),
        ("tensorflow==2.20.0 setuptools==81 pyarrow==21.0.0", ["pyarrow-mutex", "plugin-missing?"]),
        (f"{METAL} tf-keras==2.20.1", ["companion-mismatch"]),
        (f"{METAL} layers==2.0:tensorflow>=2.20", ["companion-mismatch"]),
        (f"{METAL} layers==2.0:tensorflow>=2.20;extra=='tf' other==1:tensorflow-hub>=3 tf-keras==2.18.0", []),
    ],
)
def test_findings_in_a_guarded_environment(sketch, packages, expected):
    sketch(packages, cures=CURES)
    assert found() == expected


def test_the_dropped_relu_is_an_error_until_a_guard_that_loads_cures_it(sketch):
    site = sketch(METAL)
    assert found() == ["dropped-relu"]  # one finding, however many faults the guard would cure
    guard_installer.install(find("env"), MATRIX)
    assert found() == []
    (site / "tfmetal_guard/startup.py").write_text("")
    assert found() == ["guard-skipped"]


def test_a_guard_that_lacks_a_teams_fault_is_noticed_and_replaced(sketch, cwd):
    sketch(METAL, cures=CURES)
    team = cwd / "team.toml"
    fault = '[[faults]]\nid = "wrong-update"\nnote = "Tanh is wrong"\ncures = ["cpu:Tanh"]\n'
    team.write_text(f'locks = "{MATRIX.locks}"\n{BUILT_IN.read_text()}\n{fault}')
    diagnosis = doctor("env", macos="15", chip="M1", dry_run=True, matrix=team)
    assert "guard-outdated" in {finding.id for finding in diagnosis.findings}
    (change,) = diagnosis.changes
    assert change == f"the guard, with {len(CURES) + 1} cures"


def test_the_guard_of_the_first_release_is_noticed_and_replaced(sketch):
    site = sketch(METAL)
    shutil.copytree(GOLDEN / "0.1.0/guard", site, dirs_exist_ok=True)
    diagnosis = doctor("env", macos="15", chip="M1", dry_run=True)
    assert [(each.id, each.severity) for each in diagnosis.findings] == [("guard-outdated", "error")]
    assert diagnosis.changes[0].startswith("the guard")


def test_findings_that_depend_on_the_machine(sketch):
    site = sketch(f"{METAL} scipy==1.15.3", cures=CURES)
    assert found("27") == ["scipy-macos27"]
    assert found("12.0") == ["macos-too-old"]
    (site / "tensorflow-plugins/libtensorflow-metal.dylib").write_bytes(INTEL)
    assert found() == ["wrong-architecture"]


@pytest.mark.parametrize(
    ("binary", "expected"),
    [
        (INTEL, ["wrong-architecture"]),
        (b"\xca\xfe\xba\xbe" + struct.pack(">II16xI16x", 2, 0x01000007, 0x0100000C), []),
        (None, ["dangling-interpreter"]),
    ],
)
def test_a_wrong_python_gets_the_command_that_carries_the_packages_over(sketch, binary, expected):
    sketch(f"{METAL} pandas==2.2.0:pytz pytz==2024.1", cures=CURES)
    Path("env/bin/python").unlink()
    Path("env/bin/python").write_bytes(binary) if binary else Path("env/bin/python").symlink_to(
        "/gone/python3"
    )
    assert found() == expected
    if expected:
        hint = cli_json("doctor", "env", "--dry-run", "--macos", "15", "--chip", "M1", status=1)["error"][
            "hint"
        ]
        assert shlex.split(hint.partition(": ")[2])[1:] == [
            "create",
            f"{Path.cwd()}/env-new",
            "--with",
            "pandas",
        ]


def test_one_crashing_examination_hides_no_other(sketch):
    site = sketch(METAL)
    (site / "tensorflow-plugins/libtensorflow-metal.dylib").unlink()
    (site / "tensorflow-plugins/libtensorflow-metal.dylib").mkdir()
    assert found() == ["dropped-relu", "check-crashed?"]


@pytest.mark.parametrize(
    ("packages", "chip", "expected"),
    [
        ("tensorflow==2.18.0 tensorflow-metal==1.1.0", "M1", "tensorflow==2.18.0 tensorflow-metal==1.2.0"),
        ("tensorflow==2.17.0 tensorflow-metal==1.1.0", "M1", "tensorflow==2.17.0 tensorflow-metal==1.1.0"),
        ("tensorflow==2.22.1 tensorflow-metal==1.2.0", "M1", "tensorflow==2.22.1"),
        ("tensorflow==2.21.0 tensorflow-metal==1.2.0", "M1", "tensorflow==2.18.1 tensorflow-metal==1.2.0"),
        ("tensorflow==2.22.1", "M1", "tensorflow==2.22.1"),
        ("tensorflow==2.15.1", "M1", "tensorflow==2.15.1 tensorflow-metal==1.2.0"),
        ("tensorflow==2.13.0:shim", "M1", "tensorflow-macos==2.13.1 tensorflow-metal==1.1.0"),
        (
            "tensorflow==2.22.1 tensorflow-macos==2.12.0 tensorflow-metal==0.8.0",
            "M1",
            "tensorflow-macos==2.12.0 tensorflow-metal==0.8.0",
        ),
        (
            "tensorflow==2.15.1 tensorflow-metal==1.0.0",
            "intel-amd",
            "tensorflow==2.13.1 tensorflow-metal==1.0.0",
        ),
        ("tensorflow==2.16.2 tensorflow-metal==1.0.0", "intel-amd", "tensorflow==2.16.2"),
    ],
)
def test_a_repair_keeps_the_users_tensorflow_if_it_can_and_then_their_keras(sketch, packages, chip, expected):
    sketch(packages)
    goal = working_pair(Inventory(find("env"), machine.describe("15", chip), MATRIX))
    assert " ".join(f"{name}=={version}" for name, version in goal.stack.items()) == expected
    assert goal.at.gpu == ("metal" in expected or "2.22" in expected)
    assert ("CPU" in " ".join(goal.notes)) == ("metal" in packages and not goal.at.gpu)


def test_with_no_environment_it_reports_on_the_machine_and_by_default_on_the_active_one(sketch, monkeypatch):
    assert cli_json("doctor", "--macos", "15", "--chip", "intel")["findings"][0]["id"] == "no-gpu"
    assert "on the GPU" in cli("doctor", "--macos", "15", "--chip", "M1").stdout
    assert examinations.examine_machine(machine.describe("10.15", "intel"), MATRIX)[0].severity == "error"
    sketch(METAL)
    monkeypatch.setenv("VIRTUAL_ENV", "env")
    assert "dropped-relu" in cli("doctor", "--macos", "15", "--chip", "M1", status=1).stdout


@pytest.mark.parametrize("python", [Path(sys.executable).resolve(), sys.executable])
def test_a_system_python_and_the_tools_own_are_read_and_never_changed(python):
    assert cli_json("doctor", python, status=None)["path"]
    refusal = cli_json("doctor", python, "--fix", status=None)  # a Python too new for the plugin exits with 1
    assert not refusal["ok"]
    assert "tfmetal-setup create" in refusal["error"]["hint"]


def test_a_repair_moves_what_its_own_changes_would_break(index):
    uv("venv", "-p", sys.executable, "env")
    uv(
        "pip",
        "install",
        "-p",
        "./env",
        "--no-deps",
        "tensorflow-cpu==2.15.1",
        "tensorflow",
        "numpy",
        "plot",
        "requests==2.30.0",
    )
    before = snapshot("env")
    assert cli_json("doctor", "env", "--fix", "--dry-run", status=1)["changes"] == [
        "numpy 2.6.0 -> 1.26.4",
        "plot 2.0 -> 1.0",
        "tensorflow 2.22.1 removed",
        "tensorflow-cpu 2.15.1 again",
    ]
    assert snapshot("env") == before
    assert cli_json("doctor", "env", "--fix", status=1)["error"]["code"] == "checks-failed"
    assert snapshot("env") == before


def by_hand(python, packages, platform=None):
    uv("venv", "-p", find_python(python), "env")
    target = ["--python-platform", f"{platform}-apple-darwin"] if platform else []
    uv("pip", "install", "-p", "./env", *target, *packages.split(), MACOSX_DEPLOYMENT_TARGET="15.0")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("python", "packages", "chip", "fault", "change"),
    [
        ("3.11", "tensorflow tensorflow-metal", "M1", "plugin-mismatch", "tensorflow-metal 1.2.0 removed"),
        (
            "3.11",
            "tensorflow tensorflow-metal",
            "intel-amd",
            "plugin-mismatch",
            "tensorflow-metal 1.0.0 removed",
        ),
        (
            "3.10",
            "tensorflow-macos==2.9 tensorflow-metal==0.5.0",
            "M1",
            "numpy-mismatch protobuf-mismatch",
            "-> 3.20.3",
        ),
        (
            "3.10",
            "tensorflow-macos==2.11 tensorflow-metal==0.7 numpy<2 setuptools<82",
            "M1",
            "xla-on-metal",
            "the guard, with",
        ),
    ],
)
def test_each_broken_recipe_from_real_mac_wheels(cwd, python, packages, chip, fault, change):
    by_hand(python, packages, "aarch64" if chip == "M1" else "x86_64")
    assert found(chip=chip)[: len(fault.split())] == fault.split()
    assert change in "\n".join(doctor("env", macos="15", chip=chip, dry_run=True).changes)


def test_apples_recipe_on_python_3_13_installs_nothing(cwd):
    uv("venv", "-p", find_python("3.13"), "env")
    assert found() == ["tensorflow-missing"]


def trains(data):
    return {"id": "resnet50", "status": "pass"}.items() <= next(
        c for c in data["checks"] if c["id"] == "resnet50"
    ).items()


def as_conda(folder, *owned):
    """Turn a virtual environment's records into those of conda, with these packages as its own."""
    Path(folder, "conda-meta").mkdir()
    for name in owned:
        distribution = find(folder).distributions()[name]
        record = {"name": name, "files": [f"site-packages/{file}" for file in distribution.files()]}
        Path(folder, "conda-meta", f"{name}.json").write_text(json.dumps(record))
    return replace(find(folder), kind="conda")


@pytest.mark.parametrize(
    ("owned", "expected"),
    [
        ((), ["numpy 2.6.0 -> 1.26.4", "plot 2.0 -> 1.0"]),
        (("plot",), ["conda install plot=1.0", "numpy 2.6.0 -> 1.26.4"]),
        (("numpy", "plot"), ["conda install numpy=1.26.4 plot=1.0"]),
    ],
)
def test_a_repair_moves_pips_packages_and_leaves_condas_to_conda(index, cwd, owned, expected):
    uv("venv", "-p", sys.executable, "env")
    uv("pip", "install", "-p", "./env", "--no-deps", "tensorflow-cpu==2.15.1", "numpy", "plot", "requests")
    backend = backends.of("env", cwd / "env", as_conda("env", *owned), gather(), HERE)
    lines = smallest_repair(backend, examinations.examine(backend.current)).describe()
    assert [line.rpartition("run: ")[2].replace(f" --prefix {cwd}/env", "") for line in lines] == expected


@pytest.mark.slow
def test_fix_rescues_the_2_9_recipe(cwd):
    require_stack("2.9")
    by_hand("3.10", "tensorflow-cpu==2.9.0 pandas")
    before = versions("env")
    data = cli_json("doctor", "env", "--fix")
    assert trains(data)
    assert {"tensorflow-cpu": "2.9.0", "pandas": before["pandas"], "protobuf": "3.20.3"}.items() <= versions(
        "env"
    ).items()
    assert f"numpy=={before['numpy']}" in Path("env/tfmetal-previous.txt").read_text()


@pytest.mark.slow
@needs_standin
def test_fix_rescues_2_11_on_a_plugin_that_it_has_never_heard_of(cwd, monkeypatch):
    monkeypatch.setenv("STANDIN_FAULTS", "mac-xla-error,fused-relu")
    by_hand("3.10", "tensorflow-cpu==2.11.0")
    standin.install(cwd / "env")
    assert "xla-on-metal" in [finding.id for finding in doctor("env").findings]
    data = cli_json("doctor", "env", "--fix")
    assert trains(data)
    assert guard.is_installed(find("env").site_packages)
    assert versions("env")["tensorflow-cpu"] == "2.11.0"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("micromamba"), reason="micromamba is not installed")
def test_a_real_conda_environment(cwd, gpu_matrix, monkeypatch):
    monkeypatch.setenv("CONDA_PREFIX", str(cwd / "env"))
    create = [
        "micromamba",
        "create",
        "-qy",
        "-p",
        cwd / "env",
        "-c",
        "conda-forge",
        "python=3.11",
        "setuptools>=82",
    ]
    subprocess.run(create, check=True, env=os.environ | {"CONDA_PREFIX": ""})
    assert (find("env").kind, find("env/bin/python3").version.minor) == ("conda", 11)
    assert [finding["id"] for finding in cli_json("doctor", status=1)["findings"]] == ["tensorflow-missing"]

    # pip's NumPy is too new for this TensorFlow, and so is conda's setuptools.
    uv("pip", "install", "-p", "env/bin/python", "tensorflow-cpu==2.15.1")
    uv("pip", "install", "-p", "env/bin/python", "numpy>=2")
    standin.install(cwd / "env")
    monkeypatch.setenv("STANDIN_FAULTS", "release")
    before, conda_records = versions("env"), snapshot("env/conda-meta")
    data = cli_json("doctor", "--fix", "--matrix", gpu_matrix, status=1)
    assert trains(data)
    assert run_python("env", DENSE_RELU) == "1 0.0"
    after = versions("env")
    assert {name for name in after if after[name] != before.get(name)} == {"numpy", guard.NAME}
    assert after["numpy"].startswith("1.")
    assert snapshot("env/conda-meta") == conda_records

    (remaining,) = [finding for finding in data["findings"] if finding["severity"] == "error"]
    conda_command = shlex.split(remaining["fix"].split("`")[1])
    assert conda_command == ["conda", "install", "--prefix", str(cwd / "env"), "setuptools<82"]
    subprocess.run(["micromamba", *conda_command[1:], "-qy", "-c", "conda-forge"], check=True)
    assert cli_json("doctor", "--matrix", gpu_matrix)["ok"]

    (cwd / "env/condabin").mkdir()
    cli("doctor", "--fix", status=2)
