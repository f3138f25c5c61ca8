"""Training with the guard against stock Keras, on the stand-in device posing as an Arm Mac."""

import functools
import json
import statistics
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from audits.common import ROOT
from audits.posing import posing
from benchmarks.common import STACK, TOOL, Command, Table, gpu_variables, run
from tfmetal_setup import environment
from tfmetal_setup.checks.runner import STARTUP, run_checks
from tfmetal_setup.environment import Environment

# The functions of models.py, with their names in the tables.
MODELS = {
    "text_lstm": "Text: masked bidirectional LSTM",
    "forecast_gru": "Time series: two GRUs",
    "language_model": "Language model: transformer",
    "series_transformer": "Time series: sliced attention",
    "unet": "Segmentation: U-Net",
    "tabular": "Tabular: dense, ELU",
    "augmented_cnn": "Vision: CNN, augmented",
    "text_cnn": "Text: CNN",
    "causal_convolutions": "Time series: causal convolutions",
    "vision_transformer": "Vision: transformer, augmented",
}
HELD_OUT_MODELS = ("recommender", "autoencoder", "keyword_spotter")
KERAS_2_STACK = "2.15"

_SCRIPT = Path(__file__).with_name("train_step.py")
_MODES = {"fit": "`fit`", "predict": "`predict`", "loaded": "SavedModel"}
_KEYS = ("kernels", "copies", "extra_bytes")
_STOCK = {"TFMETAL_GUARD": "0"}
_WITH_APPLES_GRAPH_PASS: Command = (sys.executable, "-m", "emulator", "run", "--")


@functools.cache
def guarded_twin(stack: str) -> Environment:
    folder = Path(f"guarded-{stack}").absolute()
    run((TOOL, "create", folder, "--tensorflow", stack, "--no-verify"), **gpu_variables())
    env = environment.find(folder)
    run_checks(env.python, "gpu", only=STARTUP, prove_fused=True)
    return env


def _train(stack: str, *arguments: str, launcher: Command = (), **variables: str) -> list[Any]:
    env = guarded_twin(stack)
    with posing(env.site_packages):
        output = run((*launcher, env.python, _SCRIPT, *arguments), **variables)
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


@functools.cache
def _counts(stack: str, name: str) -> dict[str, tuple[Any, Any]]:
    """For each mode, what stock counts and what the guard does.

    A model has a process of its own, because one model's epsilon can cost the next its fused normalisation.
    """
    cases = [f"{mode}:{name}" for mode in _MODES]
    stock = _train(stack, *cases, launcher=(), **_STOCK)
    return dict(zip(_MODES, zip(stock, _train(stack, *cases), strict=True), strict=True))


def _change(pair: tuple[Any, Any], key: str) -> str:
    stock, ours = pair
    return f"{stock[key]:,} → {ours[key]:,}"


def _fewer_by(pairs: Iterable[tuple[Any, Any]], key: str) -> str:
    return f"{statistics.geometric_mean(stock[key] / ours[key] for stock, ours in pairs):.1f}x"


def each_model(_rounds: int) -> Table:
    table: Table = [("Model", "Kernels", "Copies", "Bytes beyond the batch")]
    for name, title in MODELS.items():
        pair = _counts(STACK, name)["fit"]
        table.append((title, *(_change(pair, key) for key in _KEYS)))
    return table


def means(_rounds: int) -> Table:
    table: Table = [("Step", "Fewer kernels", "Fewer copies", "Fewer bytes", "Worse than stock")]
    for keras, stack in (("Keras 3", STACK), ("Keras 2", KERAS_2_STACK)):
        for mode, step in _MODES.items():
            pairs = [_counts(stack, name)[mode] for name in MODELS]
            worse = sum(any(ours[key] > stock[key] for key in _KEYS) for stock, ours in pairs)
            table.append((f"{keras}, {step}", *(_fewer_by(pairs, key) for key in _KEYS), str(worse)))
    return table


def held_out(_rounds: int) -> Table:
    cases = [f"fit:{name}" for name in HELD_OUT_MODELS]
    pairs = list(zip(_train(STACK, *cases, launcher=(), **_STOCK), _train(STACK, *cases), strict=True))
    table: Table = [("Model", "Kernels", "Copies", "Bytes beyond the batch")]
    for name, pair in zip(HELD_OUT_MODELS, pairs, strict=True):
        table.append((name, *(_change(pair, key) for key in _KEYS)))
    return [*table, ("Fewer by", *(_fewer_by(pairs, key) for key in _KEYS))]


def resnet50(_rounds: int) -> Table:
    """On Keras 2, Apple's own graph pass fuses the optimizer, so stock runs with that pass."""
    with_emulator = {**_STOCK, "PYTHONPATH": str(ROOT / "scripts")}
    stock = {
        STACK: _train(STACK, "fit:resnet50", launcher=(), **_STOCK),
        KERAS_2_STACK: _train(
            KERAS_2_STACK, "fit:resnet50", launcher=_WITH_APPLES_GRAPH_PASS, **with_emulator
        ),
    }
    table: Table = [("ResNet50", "Kernels", "Fewer by", "Copies")]
    for keras, stack in (("Keras 3", STACK), ("Keras 2, with Apple's graph pass", KERAS_2_STACK)):
        pair = (stock[stack][0], _train(stack, "fit:resnet50")[0])
        table.append((keras, _change(pair, "kernels"), _fewer_by([pair], "kernels"), _change(pair, "copies")))
    return table


def first_step(rounds: int) -> Table:
    stock_times, our_times = [], []
    for _ in range(rounds):
        stock_times.append(_train(STACK, "time:resnet50", launcher=(), **_STOCK)[0]["seconds"])
        our_times.append(_train(STACK, "time:resnet50")[0]["seconds"])
    stock, ours = statistics.median(stock_times), statistics.median(our_times)
    return [
        ("Case", "Stock Keras 3", "With the guard", "Ratio"),
        (
            "ResNet50, from `fit` to the end of its first step",
            f"{stock:.1f} s",
            f"{ours:.1f} s",
            f"{stock / ours:.1f}x",
        ),
    ]
