"""The checks as the tool runs them, on real TensorFlow with the stand-in device.

The rules for repeats, hangs and cures are tested in tests/guard/test_proving.py.
"""

import functools
import json
import logging
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from audits.posing import posing
from gpu_twins import add_gpu, add_gpu_and_guard
from support import GOLDEN, run_python, snapshot, uv
from tfmetal_guard.fast.kernels import KERNELS
from tfmetal_setup.checks import runner, status
from tfmetal_setup.checks.runner import FULL, GATING, QUICK, STARTUP, check_and_cure, run_checks
from tfmetal_setup.environment import guard
from tfmetal_setup.util import process

slow = pytest.mark.slow

NO_PANDAS = {"pandas-first": "neither pandas nor pyarrow is installed"}


@pytest.fixture(scope="module")
def gpu(make_twin):
    """A twin with the stand-in and no guard, shared by this module."""
    return functools.cache(lambda stack="2.15": add_gpu(make_twin(stack)))


@pytest.fixture(scope="module")
def _guarded_twins(make_twin):
    return functools.cache(lambda stack: add_gpu_and_guard(make_twin(stack), stack))


@pytest.fixture
def guarded(_guarded_twins):
    """The same with the guard, and with no record."""

    def get(stack):
        env = _guarded_twins(stack)
        (env.root / guard.RECORD).unlink(missing_ok=True)
        return env

    return get


@pytest.fixture
def faults(monkeypatch):
    return lambda names: monkeypatch.setenv("STANDIN_FAULTS", names)


@pytest.fixture
def python_with(tmp_path):
    """A Python whose `import tensorflow` runs this code."""

    def make(code):
        (tmp_path / "tensorflow.py").write_text(code)
        script = tmp_path / "python"
        folder, python = shlex.quote(str(tmp_path)), shlex.quote(sys.executable)
        script.write_text(f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH":{folder} exec {python} "$@"\n')
        script.chmod(0o755)
        return script

    return make


def statuses(checks):
    return {check.id: check.status for check in checks}


def unproved(checks):
    return {check.id: check.detail for check in checks if check.status != "pass"}


def test_without_tensorflow_the_rest_is_skipped(caplog):
    caplog.set_level(logging.DEBUG, "tfmetal_setup")
    checks = run_checks(Path(sys.executable), "gpu")
    skipped = [(check_id, "skip") for check_id in ("device", *GATING)]
    assert list(statuses(checks).items()) == [("import", "fail"), *skipped]
    assert checks[0].detail == "ModuleNotFoundError: No module named 'tensorflow'"
    assert "Traceback" in checks[0].output
    progress = [(record.done, record.total) for record in caplog.records if hasattr(record, "done")]
    assert progress == [(1, len(checks))]


def test_a_failed_start_shows_even_if_only_another_check_was_asked_for(tmp_path):
    failure, skipped = run_checks(tmp_path / "missing", "cpu", only=["sort"])
    assert (failure.id, failure.status, skipped.id, skipped.status) == ("import", "fail", "sort", "skip")
    assert "No such file" in failure.detail
    assert status.read(tmp_path / "missing") == status.read(Path(sys.executable)) == status.Status()


def test_an_unknown_check_is_refused():
    with pytest.raises(ValueError, match="no such check: resnet51"):
        run_checks(Path(sys.executable), "cpu", only=["resnet51"])


@pytest.mark.parametrize(
    ("code", "detail"),
    [
        ("os._exit(0)", "Python exited with status 0"),
        ("os.kill(os.getpid(), 9)", "crashed with SIGKILL"),
        ("os.close(1); time.sleep(600)", "timed out after 2 s"),
    ],
)
def test_an_import_that_never_ends_well_fails_with_its_last_words(
    python_with, monkeypatch, caplog, code, detail
):
    monkeypatch.setattr(runner, "_SLOW_IMPORT_SECONDS", 1)
    python = python_with(f"import os, time; os.write(2, b'caf\\xe9'); {code}")
    (check,) = run_checks(python, "cpu", only=["import"], timeout=2)
    assert (check.status, check.detail, check.output) == ("fail", detail, "caf\ufffd")
    assert "sleep" not in code or "Still importing TensorFlow after 1 s" in caplog.text


def test_ctrl_c_ends_every_child(python_with, tmp_path):
    pids = tmp_path / "pids"
    pids.touch()

    def interrupt():
        while len(pids.read_text().split()) < 2:
            time.sleep(0.02)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def is_running(pid):
        state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
        return state.strip()[:1] not in ("", "Z")

    code = f"import os, time; print(os.getpid(), file=open({str(pids)!r}, 'a'), flush=True); time.sleep(600)"
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        run_checks(python_with(code), "gpu")
    signal.signal(signal.SIGINT, previous)
    deadline = time.monotonic() + 10  # they have been killed, which takes a moment to show
    while any(map(is_running, pids.read_text().split())):
        assert time.monotonic() < deadline


@slow
def test_a_sound_device_passes_everything_and_nothing_is_left_behind(guarded, tmp_path, monkeypatch):
    env = guarded("2.15")
    settings = tmp_path / ".keras/keras.json"
    settings.parent.mkdir()
    settings.write_text('{"floatx": "float16", "image_data_format": "channels_first"}')
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    before = snapshot(env.root)
    with posing(env.site_packages):
        checks = run_checks(env.python, "gpu", full=True)
    assert {check.id for check in checks} == {*STARTUP, *GATING, *FULL}
    assert unproved(checks) == NO_PANDAS
    assert set(tmp_path.rglob("*")) == {settings.parent, settings}
    assert snapshot(env.root) == before
    assert list(env.site_packages.glob("tensorflow/__pycache__/*.pyc"))


@slow
@pytest.mark.parametrize(("stack", "unused"), [("2.13", {"sgd", "seeds"}), ("2.18", set())])
def test_a_device_that_rounds_like_a_gpu_is_proved_with_no_op_pinned(guarded, faults, stack, unused):
    env = guarded(stack)
    rounded = "MatMul BatchMatMulV2 Conv2D Sum Mean Softmax Tanh Sigmoid Exp Log Rsqrt RealDiv Pow"
    faults(",".join(["release", *(f"round:{op}" for op in rounded.split())]))
    with posing(env.site_packages):
        assert unproved(check_and_cure(env.python, "gpu", may_hold=True).checks) == NO_PANDAS
        proof = status.read(env.python)
        in_full = json.loads(process.run([env.python, "-m", "tfmetal_guard", "status"]).stdout)
    assert (in_full["device"], in_full["added"], in_full["is_proved"]) == ("gpu", [], True)
    assert set(KERNELS) - set(proof.fused) == unused


@slow
def test_the_first_use_proves_the_fused_kernels_and_leaves_off_the_wrong_missing_or_crashing(guarded):
    env = guarded("2.18")
    faults = (
        "skew:ResourceApplyAdam,missing:ResourceApplyAdagradV2,skew4:FusedBatchNormV3,crash:BatchMatMulV2"
    )
    program = "from tfmetal_guard.fast import kernels; print(kernels.is_on('sgd'))"
    assert run_python(env.root, program, STANDIN_FAULTS=faults) == "True"
    # Output 4 is the variance that the gradient reads too.
    normalizations = {"batch-norm", "moving-average", "layer-norm"}
    assert set(KERNELS) - set(status.read(env.python).fused) == {"adam", "adagrad", "einsum", *normalizations}


@slow
@pytest.mark.parametrize("stack", ["2.11", "2.18"])
def test_training_fails_where_keras_turns_xla_on(gpu, faults, stack):
    faults("mac-xla-error")
    (check,) = run_checks(gpu(stack).python, "gpu", only=["save-load"])
    assert check.status == "fail"
    assert "could not find registered platform with id" in check.detail
    assert "could not find registered platform with id" in check.output


@slow
def test_each_fault_fails_its_own_check_whatever_the_user_has_set(gpu, faults, monkeypatch):
    faults("fused-relu,no-rng-skip,crash:MaxPoolGrad,nan:BiasAddGrad,missing:Conv2D")
    monkeypatch.setenv("TURN_OFF_REMAPPER", "1")
    only = ["pooling", "sort", "placement", "generator", "save-load", "exit"]
    checks = {check.id: check for check in run_checks(gpu().python, "gpu", only=only)}
    assert {id: check.ops for id, check in checks.items() if check.status == "fail"} == {
        "pooling": ("MaxPoolGrad",),
        "placement": (),
        "generator": ("RngReadAndSkip",),
        "save-load": ("BiasAddGrad",),
    }
    assert checks["pooling"].detail == "crashed with SIGSEGV in MaxPoolGrad"
    assert checks["placement"].detail == "Conv2D does not run on the GPU eagerly"
    assert "nan" in checks["save-load"].detail.lower()


@slow
def test_training_that_moves_no_kernel_fails(gpu, faults):
    faults("zero:ReluGrad")
    (check,) = run_checks(gpu().python, "gpu", only=["save-load"])
    assert check.detail == "training did not change dense/kernel:0 (wrong: ReluGrad)"


@slow
def test_the_cpu_checks_never_touch_the_gpu(gpu, faults):
    faults("crash:MatMul")
    checks = run_checks(gpu("2.18").python, "cpu", only=set(GATING + FULL) - {"resnet50"})
    assert set(unproved(checks).values()) == {"no GPU is in use", *NO_PANDAS.values()}


@slow
def test_the_guard_of_release_0_2_is_checked_as_programs_get_it(gpu, faults):
    env = gpu("2.18")
    (wheel,) = (GOLDEN / "0.2.0/export").glob("*.whl")
    uv("pip", "install", "--python", env.python, wheel)
    try:
        run_python(env.root, "from tfmetal_guard.fused import record; record.write(['adam'])")
        before = snapshot(env.root)
        faults("release")
        checks = run_checks(env.python, "gpu", only=["epsilon", "dense-relu", "optimizer"])
        # This guard was made with one cure, for the dropped ReLU.
        assert statuses(checks) == {"epsilon": "fail", "dense-relu": "pass", "optimizer": "pass"}
        assert status.read(env.python) == status.Status(fused=("adam",))
        assert snapshot(env.root) == before
    finally:
        uv("pip", "uninstall", "--python", env.python, "tfmetal-guard")


@slow
def test_no_gpu_where_one_is_due_hides_no_other_result(twin):
    checks = run_checks(twin("2.15") / "bin/python", "gpu", only=["placement", "dense-relu"])
    assert statuses(checks) == {"device": "fail", "placement": "skip", "dense-relu": "pass"}
    assert "finds no GPU" in checks[0].detail


@slow
def test_a_model_trains_after_pandas_and_a_clash_with_it_is_seen(make_twin):
    python = make_twin("2.18") / "bin/python"
    uv("pip", "install", "--python", python, "pandas<3", "numpy<2.1")
    assert run_checks(python, "cpu", only=QUICK)[-1].detail == "a model trains after importing pandas first"

    # The clash is in macOS's loader. This imitates its effect: only pandas before TensorFlow does harm.
    (site_packages,) = python.parents[1].glob("lib/*/site-packages")
    (site_packages / "pyarrow.py").write_text(
        "import os, sys\nif 'tensorflow' not in sys.modules: os.abort()\nraise ImportError\n"
    )
    detail = "crashed with SIGABRT, with pandas imported before TensorFlow"
    assert unproved(run_checks(python, "cpu", only=QUICK)) == {"pandas-first": detail}
