"""The rules of a proof, with a scripted process in place of the checks."""

import json
import logging
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT
from tfmetal_guard import choose, machine, record
from tfmetal_guard.checks import ids
from tfmetal_guard.fast.kernels import KERNELS
from tfmetal_guard.proving import check, proof, remedies, runner, worker
from tfmetal_guard.proving.worker import Result, Setup
from tfmetal_setup.checks import runner as tool_runner

KNOWN_CURES = ["fusion-off", "xla-off"]
GPU = Setup("gpu")


class Scripted:
    def __init__(self, folder):
        self.folder = folder
        self.notes = []

    def runner(self, script, timeout=None):
        (self.folder / "script.json").write_text(json.dumps(script))
        return runner.Runner(self.notes.append, timeout)

    def starts(self):
        return [json.loads(line) for line in (self.folder / "starts").read_text().splitlines()]


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    program = Path(__file__).with_name("programs") / "scripted_checks.py"
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-I", "-S", str(program)])} "$@"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setenv("SCRIPTED_FOLDER", str(tmp_path))
    monkeypatch.setattr(record, "PATH", tmp_path / "record.json")
    monkeypatch.setattr(choose, "cures", lambda: KNOWN_CURES)
    return Scripted(tmp_path)


def statuses(results):
    return {id: result.status for id, result in results.items() if id not in ids.STARTUP}


def failures(results):
    return {id: result.detail for id, result in results.items() if result.failed}


def test_the_tool_and_the_guard_agree_on_the_checks():
    assert (tool_runner.STARTUP, tool_runner.GATING, tool_runner.FULL) == (ids.STARTUP, ids.GATING, ids.FULL)
    assert {id for cure in choose.catalogue()["cures"].values() for id in cure["checks"]} <= set(ids.ALL)


# ---- Which failures count ----


@pytest.mark.parametrize("behaviour", ["wrong once", "wrong crash once"])
def test_a_wrong_number_counts_though_it_would_not_repeat(scripted, behaviour):
    results = scripted.runner({"bias": behaviour}).run(GPU, ["matmul", "bias", "sort"])
    assert statuses(results) == {"matmul": "pass", "bias": "fail", "sort": "pass"}
    assert results["bias"].detail == "gives 2"


def test_a_wrong_number_is_not_lost_in_the_repeat_of_a_later_crash(scripted):
    results = scripted.runner({"matmul": "wrong once", "bias": "crash once"}).run(GPU, ["matmul", "bias"])
    assert statuses(results) == {"matmul": "fail", "bias": "pass"}


@pytest.mark.parametrize(
    ("behaviour", "first"),
    [("crash", "crashed with SIGKILL"), ("hang", "timed out after 1 s"), ("unlikely", "gives 2")],
)
def test_a_clean_repeat_in_the_same_order_excuses_what_may_be_chance_and_says_so(scripted, behaviour, first):
    results = scripted.runner({"bias": f"{behaviour} once"}, timeout=1).run(GPU, ["matmul", "bias", "sort"])
    assert failures(results) == {}
    assert results["bias"].detail == f"passed only on a repeat, after: {first}"
    assert results["bias"].detail in scripted.notes[-1]
    assert [start["ids"] for start in scripted.starts()] == [[*ids.STARTUP, "matmul", "bias", "sort"]] * 2


def test_a_crash_that_needs_an_earlier_check_counts_and_costs_no_other(scripted):
    results = scripted.runner({"bias": "BiasAddGrad crash after matmul"}).run(GPU, ["matmul", "bias", "sort"])
    assert statuses(results) == {"matmul": "pass", "bias": "fail", "sort": "pass"}
    assert results["bias"][2:4] == ("crashed with SIGKILL in BiasAddGrad", ("BiasAddGrad",))


def test_a_hang_that_repeats_ends_the_run(scripted):
    checks = scripted.runner({"bias": "hang", "sort": "hang"}, timeout=1)
    assert statuses(checks.run(GPU, ["bias", "sort"])) == {"bias": "fail", "sort": "skip"}
    assert checks.hung_seconds == 2


@pytest.mark.parametrize(("behaviour", "detail"), [("crash", "crashed with SIGKILL"), ("hang", "timed out")])
def test_the_exit_must_be_clean(scripted, behaviour, detail):
    results = scripted.runner({"exit": behaviour}, timeout=1).run(GPU, ["sort", "exit"])
    assert statuses(results) == {"sort": "pass", "exit": "fail"}
    assert results["exit"].detail.startswith(detail)


def test_variables_that_would_hide_a_fault_do_not_reach_the_checks(scripted, monkeypatch):
    hiding = ["TURN_OFF_REMAPPER", "TFMETAL_GUARD", "TFMETAL_DEVICE", "TF_USE_LEGACY_KERAS", "KERAS_BACKEND"]
    for name in [*hiding, "STANDIN_FAULTS"]:
        monkeypatch.setenv(name, "from-caller")
    Path(sys.executable).write_text('#!/bin/sh\nenv | grep from-caller > "$SCRIPTED_FOLDER/env"\n')
    assert failures(scripted.runner({}).run(GPU, [])) == {"import": "Python exited with status 0"}
    assert (scripted.folder / "env").read_text() == "STANDIN_FAULTS=from-caller\n"


def test_pandas_gets_a_process_of_its_own_where_it_is_installed(scripted, monkeypatch):
    checks = scripted.runner({"pandas-first": "hang"}, timeout=1)
    assert statuses(checks.run(GPU, ["sort", "pandas-first"])) == {"sort": "pass", "pandas-first": "skip"}

    (scripted.folder / "pyarrow.py").touch()
    monkeypatch.syspath_prepend(scripted.folder)
    results = proof.prove_gpu(checks, ["sort", "pandas-first"], may_hold=True)
    assert failures(results) == {
        "pandas-first": "timed out after 1 s, with pandas imported before TensorFlow"
    }
    assert scripted.starts()[-1]["ids"] == ["pandas-first"]
    assert record.read()[:2] == ((), "gpu")  # the GPU is not to blame


# ---- Cures ----


def failing(id, *ops, is_eager=False):
    return Result(id, "fail", "", ops, is_eager=is_eager or id in ids.SWEEP)


@pytest.mark.parametrize(
    ("known", "failed", "steps"),
    [
        (KNOWN_CURES, [failing("dense-relu")], ["unfused", "meta-optimizer-off"]),
        ([], [failing("resnet50")], ["fusion-off xla-off", "unfused", "meta-optimizer-off"]),
        (KNOWN_CURES, [failing("optimizer", is_eager=True)], ["unfused"]),
        (KNOWN_CURES, [failing("activations", "Tanh", "Softmax")], ["cpu:Softmax cpu:Tanh"]),
        (
            KNOWN_CURES,
            [failing("large", "FusedBatchNormV3")],
            ["cpu:FusedBatchNormGradV3 cpu:FusedBatchNormV3"],
        ),
        (KNOWN_CURES, [failing("dense-relu", "Tanh")], ["cpu:Tanh", "unfused", "meta-optimizer-off"]),
        (KNOWN_CURES, [failing("fill", "Fill")], ["cpu:fine-fill", "cpu:Fill"]),
        (KNOWN_CURES, [failing("matmul", "MatMul", "BatchMatMulV2"), failing("dense-relu")], []),
        (KNOWN_CURES, [failing("device")], []),
        (KNOWN_CURES, [failing("exit")], []),
    ],
)
def test_remedies_grow_stronger_while_one_could_help(known, failed, steps):
    setup = Setup("gpu", fused=("adam",))
    taken = []
    while stronger := remedies.next_setup(setup, failed, known, {"fill": "cpu:fine-fill"}):
        taken.append(" ".join(sorted(set(stronger.cures) - set(setup.cures))) or "unfused")
        setup = stronger
    assert taken == steps


def test_a_sound_device_is_proved_by_two_processes(scripted):
    results = proof.prove_gpu(scripted.runner({"fused:sgd": "skip"}), ids.GATING, may_hold=True)
    assert failures(results) == {}
    assert len(scripted.starts()) == 2
    assert record.read().is_proved()
    assert set(KERNELS) - set(record.proved_kernels()) == {"sgd"}


@pytest.mark.parametrize("behaviour", ["wrong", "unlikely", "crash", "hang"])
def test_a_bad_op_is_pinned_by_name_and_a_bad_fused_kernel_is_left_off(scripted, behaviour):
    script = {
        "types": f"Cast {behaviour} unless cpu:Cast",
        "fused:adam": behaviour,
        "fused:sgd": "wrong unless cpu:Cast",  # through no fault of its own
        "resnet50": "crash with adam",
    }
    assert failures(proof.prove_gpu(scripted.runner(script, timeout=1), ids.GATING, may_hold=True)) == {}
    assert record.read()[:2] == (("cpu:Cast",), "gpu")
    assert set(KERNELS) - set(record.proved_kernels()) == {"adam"}


@pytest.mark.parametrize("id", ["bias", "fused:adam", "dropout", "resnet50"])
@pytest.mark.parametrize("behaviour", ["crash", "unlikely"])
def test_a_proof_excuses_a_failure_in_any_stage_and_adds_no_cure(scripted, id, behaviour):
    checks = scripted.runner({id: f"Tanh {behaviour} once"})
    assert failures(proof.prove_gpu(checks, ids.GATING, may_hold=True)) == {}
    assert (record.read().cures, record.proved_kernels()) == ((), tuple(KERNELS))
    assert "passed only on a repeat" in scripted.notes[-1]


def test_fusing_goes_off_if_a_model_trains_only_without_it(scripted):
    results = proof.prove_gpu(scripted.runner({"resnet50": "wrong with sgd"}), ["resnet50"], may_hold=True)
    assert failures(results) == {}
    assert (record.read().cures, record.proved_kernels()) == ((), ())


def test_hangs_cost_minutes_in_all(scripted, monkeypatch):
    """Here a second stands for a minute. Every check hangs, each in an op that could be pinned."""
    monkeypatch.setattr(worker, "OP_SECONDS", 0.5)
    monkeypatch.setattr(runner, "PATIENCE_SECONDS", 2)
    checks = scripted.runner({id: f"Op{n} hang unless cpu:Op{n}" for n, id in enumerate(ids.SWEEP)})
    proof.prove_gpu(checks, ids.SWEEP, may_hold=True)
    assert checks.hung_seconds == 2
    assert record.holds_on_cpu()


@pytest.mark.parametrize(("options", "device"), [([], "cpu"), (["--no-hold"], "gpu")])
def test_without_a_cure_the_command_fails_and_holds_if_it_may(scripted, capsys, options, device):
    scripted.runner({"matmul": "MatMul wrong"})
    assert check.main(["--fix", *options]) == 1
    assert "fail  matmul: gives 2" in capsys.readouterr().out
    assert record.read().device == scripted.starts()[-1]["device"] == device

    scripted.runner({})
    assert check.main(["--fix"]) == 0
    assert not record.holds_on_cpu()


@pytest.mark.parametrize(
    ("script", "options", "is_held"),
    [
        ({"sort": "wrong"}, [], True),
        ({"sort": "wrong"}, ["--no-hold"], False),
        ({"sort": "hang"}, ["--timeout=1"], False),
        ({"float16": "wrong"}, [], False),
    ],
)
def test_a_proved_gpu_that_is_later_seen_wrong_is_held(scripted, script, options, is_held):
    record.write_proof(["cpu:Tanh"], ["adam"])
    scripted.runner(script)
    assert check.main([*options, "sort", "float16"]) == 1
    assert (record.holds_on_cpu(), record.read().cures) == (is_held, ("cpu:Tanh",))


# ---- The record ----


def test_every_program_is_told_of_a_hold_and_the_checks_can_pass_it(scripted, caplog, monkeypatch):
    record.write_hold("matmul: a reason of this test's")
    record.announce()
    assert "runs on the CPU" in caplog.text
    assert "-m tfmetal_guard check --fix" in caplog.text

    monkeypatch.setenv("TFMETAL_DEVICE", "gpu")  # which people have in their shell's profile
    assert record.holds_on_cpu()
    monkeypatch.setenv("TFMETAL_FORCE_GPU", "1")
    record.announce()
    assert not record.holds_on_cpu()
    assert "Results may be wrong" in caplog.text


def test_a_macos_update_voids_the_proof_keeps_its_cures_and_is_announced_once(scripted, monkeypatch):
    said = []
    monkeypatch.setattr(record, "say_once", said.append)
    record.write_proof(["cpu:Tanh"], ["adam"])
    record.announce()
    assert (said, record.read().is_proved()) == ([], True)

    updated = machine.detect()._replace(identity="Darwin; 26.1")
    monkeypatch.setattr(machine, "detect", lambda: updated)
    record.announce()
    assert record.proved_kernels() is None
    record.write_proved_kernels(["adam"])  # as the first program to train does
    record.announce()
    assert len(said) == 1
    assert record.RENEW_COMMAND in said[0]
    assert (record.read().cures, record.read().is_proved()) == (("cpu:Tanh",), False)


@pytest.mark.parametrize("path", ["tensorflow-plugins/another.so", "tensorflow-9.dist-info/METADATA"])
def test_a_change_to_the_environment_voids_the_proof(scripted, monkeypatch, path):
    monkeypatch.syspath_prepend(scripted.folder)
    record.write_proof([], ["adam"])
    added = scripted.folder / path
    added.parent.mkdir()
    added.write_text("new")
    assert (record.proved_kernels(), record.read().is_proved()) == (None, False)


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2}', "\udcff", '{"checked": 3}', '{"cures": 3}'])
def test_a_damaged_record_proves_nothing(scripted, caplog, text):
    caplog.set_level(logging.WARNING)
    record.PATH.write_text(text, errors="surrogateescape")
    record.announce()
    assert (record.proved_kernels(), record.read().is_proved(), caplog.text) == (None, False, "")


# ---- First use ----

FIRST_USE = """
import sys, threading
sys.executable = sys.argv[1]
from tfmetal_guard.proving import first_use
answers = []
ask = getattr(first_use, sys.argv[2])
threads = [threading.Thread(target=lambda: answers.append(ask())) for _ in range(8)]
for thread in threads: thread.start()
for thread in threads: thread.join()
first_use.record.announce()
print(len(answers), *set(answers))
"""


@pytest.fixture
def first_uses(scripted, monkeypatch):
    """What three programs print that each ask with eight threads, and all that they say."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "guard"))
    monkeypatch.setenv(record.VARIABLE, str(record.PATH))

    def run(function, executable=sys.executable):
        command = [Path(sys.prefix, "bin/python"), "-c", FIRST_USE, executable, function]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        programs = [subprocess.Popen(command, **options) for _ in range(3)]
        printed, said = zip(*(program.communicate() for program in programs), strict=True)
        return {line.strip() for line in printed}, "".join(said)

    return run


def test_many_threads_and_processes_make_one_proof_of_the_fused_kernels(scripted, first_uses):
    scripted.runner({})
    printed, said = first_uses("fused_kernels")
    assert printed == {f"8 {tuple(KERNELS)}"}
    assert len(scripted.starts()) == said.count("Checking the fused") == 1


@pytest.mark.parametrize(
    ("script", "answer"), [({}, True), ({"exit": "crash"}, False), ({"device": "wrong"}, False)]
)
def test_the_first_use_gives_the_gpu_only_if_it_is_proved(scripted, first_uses, script, answer):
    scripted.runner(script)
    printed, said = first_uses("gpu_is_proved")
    assert printed == {f"8 {answer}"}
    assert said.count("Checking the GPU") == 1
    assert said.count("runs on the CPU") == (0 if answer else 3)
    assert record.read().device == ("gpu" if answer else "cpu")


@pytest.mark.parametrize(("function", "answer"), [("gpu_is_proved", False), ("fused_kernels", ())])
@pytest.mark.parametrize("executable", ["/bin/sh", "/python-that-has-gone"])
def test_where_no_proof_can_run_nothing_unproved_is_used(first_uses, function, answer, executable):
    printed, said = first_uses(function, executable)
    assert printed == {f"8 {answer}"}
    assert "Traceback" not in said
    assert not record.PATH.exists()
