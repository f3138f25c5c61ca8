"""The whole GPU path of `create`, on real TensorFlow with the stand-in named in a team's matrix."""

import getpass
from pathlib import Path

import pytest

from support import DENSE_RELU, cli, cli_json, needs_standin, run_python
from tfmetal_setup import environment
from tfmetal_setup.checks import verification
from tfmetal_setup.environment import receipt
from tfmetal_setup.install import guard


def on_standin(test):
    return pytest.mark.slow(needs_standin(test))


@on_standin
def test_the_default_gpu_stack_is_right_on_a_faulty_device(cwd, gpu_matrix, monkeypatch):
    monkeypatch.setenv("STANDIN_FAULTS", "release")
    done = cli("create", "env", "--matrix", gpu_matrix)
    assert "Trying the guard" not in done.stderr
    assert "checks passed on the GPU" in done.stdout
    assert run_python("env", DENSE_RELU) == "1 0.0"
    assert run_python("env", DENSE_RELU, TFMETAL_GUARD="0") == "1 -11.0"
    assert cli_json("doctor", "env", "--matrix", gpu_matrix)["findings"] == []

    env = environment.find(cwd / "env")
    cures = list(receipt.read(env.root).cures)
    assert {"fusion-off", "xla-off", "cpu:gru", "cpu:seeded-random"} <= set(cures)
    guard.remove(env)
    assert cli_json("doctor", "env", "--matrix", gpu_matrix, status=1)["findings"][0]["severity"] == "error"
    assert cli_json("create", "env", "--matrix", gpu_matrix, "--no-verify")["cures"] == cures

    (env.site_packages / "tensorflow-plugins/libstandin_metal.so").unlink()
    checks = cli_json("verify", "env", status=1)["checks"]
    assert [check["id"] for check in checks if check["status"] == "fail"] == ["device"]


WRONG_OPS = [
    *(
        "GatherV2",
        "Slice",
        "Cast",
        "DivNoNan",
        "SplitV",
        "Sign",
        "AssignAddVariableOp",
        "AssignSubVariableOp",
    ),
    *("Reciprocal", "AddN", "BroadcastTo", "ConcatV2", "Select", "SelectV2", "Split", "Tile", "Transpose"),
]
GATHER = "import tensorflow as tf; print(float(tf.gather([1.0, 2.0], [1])[0]))"


@on_standin
def test_faults_that_nobody_has_reported_are_found_named_and_cured(cwd, gpu_matrix, monkeypatch):
    faults = ["late", "topk-16", "crash:Floor", *(f"skew:{op}" for op in WRONG_OPS)]
    monkeypatch.setenv("STANDIN_FAULTS", ",".join(faults))
    done = cli("create", "env", "--matrix", gpu_matrix, "--keras", "2")
    moved = sorted([*WRONG_OPS, "MaxPool", "TopKV2", "Floor"])
    assert "checks passed on the GPU" in done.stdout
    assert f"moved to the CPU: {', '.join(moved)}." in done.stderr
    assert {f"cpu:{op}" for op in moved} <= set(receipt.read(cwd / "env").cures)
    assert run_python("env", GATHER) == "2.0"
    assert run_python("env", GATHER, TFMETAL_GUARD="0") != "2.0"

    monkeypatch.setenv("STANDIN_FAULTS", "skew:Sigmoid")  # one that comes after the proof
    cli("verify", "env", status=1)
    assert run_python("env", "import tensorflow as tf; print(float(tf.sigmoid(0.0)))") == "0.5"
    findings = cli_json("doctor", "env", "--matrix", gpu_matrix, status=1)["findings"]
    assert findings[0]["id"] == "held-on-cpu"


@on_standin
def test_a_wrong_core_op_costs_the_gpu_and_not_the_environment(cwd, gpu_matrix, monkeypatch):
    monkeypatch.setenv("STANDIN_FAULTS", "skew:Conv2D")
    create = ("create", "env", "--matrix", gpu_matrix, "--keras", "2")
    done = cli(*create, "--device", "gpu", status=1)
    assert "Trying the guard" not in done.stderr
    assert all(words in done.stderr for words in ("--device cpu", "--no-verify", "convolution"))
    assert not Path("env").exists()
    saved = Path(done.stderr.partition("A report to send in: ")[2].splitlines()[0]).read_text()
    assert "| convolution | fail |" in saved

    assert cli_json(*create)["device"] == "cpu"
    assert run_python("env", DENSE_RELU) == "0 0.0"
    assert cli_json("verify", "env")["device"] == "cpu"

    monkeypatch.delenv("STANDIN_FAULTS")  # as after an update of macOS
    cli("doctor", "env", "--fix", "--matrix", gpu_matrix)
    assert run_python("env", DENSE_RELU) == "1 0.0"


def test_a_report_names_no_one():
    root = Path.home() / "secret project" / "env"
    text = f"dlopen({root}/lib/x.so) by {getpass.getuser()}: "
    text += f"'/Users/alice/w.h5', {Path.home()}/tax/a.py on /device:GPU:0"
    assert (
        verification.anonymous(text, root)
        == "dlopen(ENV/lib/x.so) by ...: '.../w.h5', .../a.py on /device:GPU:0"
    )
