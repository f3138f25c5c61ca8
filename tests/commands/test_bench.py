import dataclasses
import math
import sys
from pathlib import Path

import pytest

from audits.posing import posing
from gpu_twins import add_gpu_and_guard, record_fused
from support import ROOT, run_python, snapshot
from tfmetal_setup import environment
from tfmetal_setup.checks import status
from tfmetal_setup.cli.bench import draw
from tfmetal_setup.cli.output import say
from tfmetal_setup.commands.bench import MODELS, Bench, Row, measure
from tfmetal_setup.environment import guard
from tfmetal_setup.errors import UsageError

ROWS = (
    Row("MLP", 2.0, 8.0, "", "cpu", stock_gpu_ms=16.0),
    Row("CNN", 10.0, 10.5, "", "gpu"),
    Row("LSTM", 30.0, None, "GPU: \x1b[2J" + "no kernel " * 20, "cpu"),
    Row("ResNet50", 12345.6, 77.0, "", "gpu"),
)
RESULT = Bench(ROWS, True, True, "Apple M1, macOS 15.0", {"tensorflow": "2.18.1"}, ("adam", "batch-norm"))


@pytest.fixture
def own_env():
    """The tests' own environment, which has no TensorFlow."""
    return environment.find(sys.prefix)


def test_the_drawing(capsys):
    say(draw(RESULT))
    text = capsys.readouterr().out
    lines = text.splitlines()
    assert lines[:3] == ["Apple M1, macOS 15.0", "tensorflow 2.18.1", "Fused kernels: adam, batch-norm"]
    assert [line for line in lines if line.startswith(tuple(MODELS))] == [
        "MLP: use the CPU, 4.0 times as fast",
        "CNN: use either",
        "LSTM: use the CPU",
        "ResNet50: use the GPU, 160.3 times as fast",
    ]
    assert [line.count("#") for line in lines if line.endswith(" ms")] == [5, 40, 20, 38, 40, 40, 40, 1]
    assert all(line.isprintable() for line in lines)
    assert max(map(len, draw(RESULT).splitlines())) <= 80
    assert r"GPU: \x1b[2Jno kernel" in text
    assert "TFMETAL_DEVICE=cpu" in text


def test_without_the_guard_the_advice_does_not_need_it():
    text = draw(dataclasses.replace(RESULT, guarded=False))
    assert "set_visible_devices" in text
    assert "TFMETAL_DEVICE" not in text


def test_with_no_fused_kernel_it_says_how_to_get_them():
    assert "doctor ENV --fix" in draw(dataclasses.replace(RESULT, fused=()))


@pytest.mark.parametrize("options", [{"seconds": 0}, {"seconds": math.nan}])
def test_bad_input(own_env, options):
    with pytest.raises(UsageError):
        measure(own_env, **options)


def test_an_environment_whose_python_has_gone(own_env):
    with pytest.raises(UsageError, match="There is no Python"):
        measure(dataclasses.replace(own_env, python=Path("nowhere")))


def test_no_tensorflow(own_env):
    result = measure(own_env, models=["MLP"])
    assert not result.ok
    assert "CPU: ModuleNotFoundError: No module named" in result.rows[0].error
    assert "Nothing could be timed" in draw(result)


@pytest.mark.slow
def test_a_machine_with_no_gpu(twin):
    result = measure(environment.find(twin("2.9")), seconds=1, models=["MLP"])
    (row,) = result.rows
    assert (row.gpu_ms, row.stock_gpu_ms, row.error, row.use) == (None, None, "", "cpu")
    assert 0 < row.cpu_ms < math.inf
    assert "finds no GPU" in draw(result)


@pytest.mark.slow
def test_every_model_trains_on_the_oldest_keras(twin):
    program = (
        "from tfmetal_guard import bench\nfor name in bench.MODELS: bench.training_step(name)(); print(name)"
    )
    assert run_python(twin("2.9"), program, PYTHONPATH=str(ROOT / "guard")).splitlines() == list(MODELS)


@pytest.fixture(scope="module")
def guarded(make_twin):
    """It poses as an Arm Mac, where stock Keras does not ask for XLA."""
    env = add_gpu_and_guard(make_twin("2.18"), "2.18")
    record_fused(env, ["adam"])
    with posing(env.site_packages):
        yield env


@pytest.mark.slow
def test_the_lstm_is_timed_three_ways_and_nothing_changes(guarded, monkeypatch):
    monkeypatch.setenv("TFMETAL_DEVICE", "cpu")  # the user's choice for their programs is not the bench's
    before = snapshot(guarded.root)
    result = measure(guarded, seconds=1, models=["LSTM"])
    (row,) = result.rows
    assert (result.gpu, result.guarded, result.fused, row.error) == (True, True, ("adam",), "")
    assert min(row.cpu_ms, row.stock_gpu_ms, row.gpu_ms) > 0
    assert snapshot(guarded.root) == before


@pytest.mark.slow
def test_a_gpu_that_gives_a_nan_costs_one_time_and_is_not_advised(guarded, monkeypatch):
    """Only the fused path calls this kernel, so this also shows that the stock GPU is stock."""
    monkeypatch.setenv("STANDIN_FAULTS", "nan:ResourceApplyAdam")
    (row,) = measure(guarded, seconds=1, models=["MLP"]).rows
    assert (row.gpu_ms, row.error, row.use) == (None, "GPU: ArithmeticError: the loss is nan", "cpu")
    assert min(row.cpu_ms, row.stock_gpu_ms) > 0


def with_fake_python(env, folder, first_line):
    """A Python that runs a line of shell, and then answers every turn with 5 ms."""
    python = folder / "python"
    python.write_text(
        f"#!/bin/sh\n{first_line}\n"
        """while echo '{"kind": "turn", "ms": 5}' >> "$TFMETAL_MESSAGES" && read turn; do :; done\n"""
    )
    python.chmod(0o755)
    return dataclasses.replace(env, python=python)


@pytest.mark.parametrize(
    ("action", "error"),
    [("exec sleep 600", "GPU: timed out after 1 s"), ("kill -s KILL $$", "GPU: crashed with SIGKILL")],
)
def test_a_gpu_that_hangs_or_crashes_costs_one_time_and_is_not_advised(own_env, tmp_path, action, error):
    env = with_fake_python(own_env, tmp_path, f'[ "$5 $6" = "MLP gpu" ] && {action}')
    mlp, cnn = measure(env, seconds=0.1, models=["MLP", "CNN"], timeout=1).rows
    assert (mlp.cpu_ms, mlp.gpu_ms, mlp.error, mlp.use) == (5, None, error, "cpu")
    assert (cnn.cpu_ms, cnn.gpu_ms, cnn.error, cnn.use) == (5, 5, "", "gpu")


def test_a_gpu_that_only_the_guard_can_load_is_timed(own_env, tmp_path, monkeypatch):
    monkeypatch.setattr(guard, "is_installed", lambda folder: True)
    monkeypatch.setattr(status, "read", lambda python: status.Status())
    no_gpu = """[ "$TFMETAL_GUARD" = 0 ] && echo '{"kind": "no-gpu"}' >> "$TFMETAL_MESSAGES" && exit"""
    result = measure(with_fake_python(own_env, tmp_path, no_gpu), seconds=0.1, models=["MLP"])
    assert result.gpu
    assert result.rows == (Row("MLP", 5, 5, "", "gpu"),)


def test_a_gpu_that_the_checks_found_wrong_is_not_timed(own_env, tmp_path, monkeypatch):
    monkeypatch.setattr(guard, "is_installed", lambda folder: True)
    monkeypatch.setattr(status, "read", lambda python: status.Status(device="cpu", why="MatMul is wrong"))
    result = measure(with_fake_python(own_env, tmp_path, ""), seconds=0.1, models=["MLP"])
    assert result.rows == (Row("MLP", 5, None, "", "cpu"),)
    assert "MatMul is wrong" in " ".join(draw(result).split())
