"""`tfmetal_guard.compare.compare` on the stand-in. All the cases of one Keras share a process."""

import json
from pathlib import Path

import filelock
import pytest

import standin
from support import MATRIX, needs_standin
from tfmetal_setup import environment
from tfmetal_setup.install import guard
from tfmetal_setup.util import process

pytestmark = [pytest.mark.slow, needs_standin]

ROUNDING = ",".join(
    f"round:{op}"
    for op in (
        *(
            "MatMul",
            "Conv2D",
            "Conv2DBackpropFilter",
            "BiasAdd",
            "Mul",
            "Sum",
            "Mean",
            "Sin",
            "Tanh",
            "Softmax",
        ),
        *("FusedBatchNormV3", "CudnnRNN", "CudnnRNNV3", "AssignSubVariableOp"),
    )
)
SOUND = [
    *(f"{model}/{ROUNDING}" for model in ("dense", "convolutional", "recurrent")),
    *(f"{model}/{ROUNDING}" for model in ("warming_up", "accumulating")),
    *("own_loop", "half_precision", "from_a_generator", "from_a_sequence"),
]
# The layer, the pass and the op or known fault that each must be traced to.
FAULTY = {
    "dense/fused-relu": ("relu", "forward", "dropped-relu"),
    "dense/skew:TanhGrad": ("first", "backward", "TanhGrad"),
    "dense/zero:AssignSubVariableOp": ("first", "update", "AssignSubVariableOp"),
    "convolutional/skew:Conv2DBackpropFilter": ("block/conv", "backward", "Conv2DBackpropFilter"),
    "convolutional/nan:MaxPool": ("pool", "forward", "MaxPool"),
    "recurrent/skew:CudnnRNN,skew:CudnnRNNV3": ("gru", "forward", "wrong-gru"),
    "recurrent/skew:TanhGrad": ("simple", "backward", "TanhGrad"),
    "own_loop/fused-relu": ("hidden", "forward", "dropped-relu"),
    "own_loop/wrong-slice-gradient": ("subclassed", "backward", "wrong-slice-gradient"),
    "without_labels/skew:BiasAddGrad": ("head", "backward", "BiasAddGrad"),
    "made_on_the_cpu/skew:Softmax": ("head", "forward", "Softmax"),
    "pinned_to_the_gpu/skew:Tanh": ("pinned", "forward", "Tanh"),
    "warming_up/skew:Sqrt": ("optimizer", "update", "Sqrt"),
    "accumulating/zero:AssignSubVariableOp": ("head", "update", "AssignSubVariableOp"),
    "chaotic/skew:BiasAdd": ("first", "forward", "BiasAdd"),
}
UNSURE = {
    f"chaotic/{ROUNDING}": "magnifies the CPU's own rounding",
    "bad_data": "CPU itself gives NaN",
    "empty_batch": "batch is empty",
}
LOOP = "the GradientTape loop"
OTHERS = ["asks_for_xla", "training_is_undisturbed", "wrong_shape"]

# Programs under `watch`, and for each step that it must find: the models, the call, and where a fault is.
WATCHED = {
    "features_then_fit/fused-relu": [("base", "predict", None), ("head", "fit", ("hidden", "dropped-relu"))],
    "unusable_optimizer": [("loaded", "evaluate", None)],
    "eager_loop/fused-relu": [("eager", LOOP, ("hidden", "dropped-relu"))],
    f"eager_loop/{ROUNDING}": [("eager", LOOP, None)],
    "eager_loss/skew:TanhGrad": [("eager", LOOP, ("loss", "TanhGrad"))],
    "adversaries/skew:ReluGrad": [("critic, maker", "train_step", ("critic/hidden", "ReluGrad"))],
    f"adversaries/{ROUNDING}": [("critic, maker", "train_step", None)],
    "own_predictions/fused-relu": [("net", "<lambda>", ("net/head", "dropped-relu"))],
    "bare_function/skew:TanhGrad": [("step", "step", ("step", "TanhGrad"))],
    "bare_eager_loop/skew:TanhGrad": [("loop", LOOP, ("loop", "TanhGrad"))],
}
SAVED = {
    f"saved_as_{form}{fault}": bool(fault)
    for form in ("keras", "h5", "folder")
    for fault in ("", "/fused-relu")
}

# `watch` lasts, so its cases come last, after the one that needs a run without it.
ALL = [*SOUND, *FAULTY, *UNSURE, *OTHERS, *SAVED, "watching_changes_nothing", *WATCHED, "whole_epoch"]
# Keras 2 repeats the cases that depend on how Keras builds its graphs.
_BY_KERAS = ("dense", "recurrent", "own_loop/fused", "made_on", "training", "watching", "eager_loop/f", "adv")
KERAS_2 = [case for case in ALL if case.startswith((*_BY_KERAS, "saved_as_h5/", "saved_as_folder/"))]
# The newest Keras may have moved the classes that are watched.
CASES = {"2.18": ALL, "2.15": KERAS_2, "2.22": ["features_then_fit/fused-relu", "eager_loop/fused-relu"]}


@pytest.fixture(scope="module")
def results(make_twin, shared_folder):
    """Every case's result on a stack, computed once for all workers."""

    def compute(stack):
        folder = make_twin(stack)
        standin.install(folder)
        env = environment.find(folder)
        guard.install(env, MATRIX)
        command = [env.python, Path(__file__).with_name("compare_cases.py"), *CASES[stack]]
        done = process.run(command, env=process.clean_environment() | {"TFMETAL_GUARD": "0"})
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout.splitlines()[-1]

    def get(stack, case):
        path = shared_folder / f"compare-{stack}.json"
        with filelock.FileLock(f"{path}.lock"):
            if not path.exists():
                path.write_text(compute(stack))
        return json.loads(path.read_text())[case]

    return get


def each(cases):
    pairs = [(stack, case) for stack in CASES for case in cases if case in CASES[stack]]
    return pytest.mark.parametrize(
        ("stack", "case"), pairs, ids=lambda text: text.replace(ROUNDING, "rounding")
    )


@each(SOUND)
def test_a_sound_gpu_agrees(results, stack, case):
    result = results(stack, case)
    assert result.get("agrees") is True, result
    assert result["first_difference"] is None
    assert "outputs, gradients and an optimizer step" in result["reason"]
    assert min(result["cpu_ms"], result["gpu_ms"]) > 0


@each(FAULTY)
def test_a_fault_is_caught_and_placed(results, stack, case):
    result = results(stack, case)
    assert result.get("agrees") is False, result
    difference = result["first_difference"]
    assert (difference["layer"], difference["pass"], result["fault"] or difference["op"]) == FAULTY[case]
    assert result["use"] == "cpu"
    if "skew" in case:
        assert difference["error"] == pytest.approx(0.02, rel=0.01)


@each(UNSURE)
def test_it_says_when_it_cannot_tell(results, stack, case):
    assert results(stack, case).get("agrees", False) is None, results(stack, case)
    assert UNSURE[case] in results(stack, case)["reason"]


def test_ops_without_a_kernel_are_listed(results):
    listed = set(results("2.18", SOUND[0])["ops_without_kernel"])
    assert {"Elu", "EluGrad"} <= listed
    assert not listed & {"MatMul", "Tanh", "RandomUniform", "StatelessRandomUniformV2"}


def test_a_model_that_only_the_cpu_can_run_does_not_agree(results):
    assert results("2.18", "asks_for_xla").get("agrees") is False, results("2.18", "asks_for_xla")
    assert "platform" in results("2.18", "asks_for_xla")["gpu_error"]


@each(["training_is_undisturbed"])
def test_the_model_its_optimizer_and_random_state_stay_as_they_were(results, stack, case):
    compared, left_alone = results(stack, case)
    assert compared == left_alone


@each(SAVED)
def test_a_saved_model_is_compared_on_made_up_inputs(results, stack, case):
    result = results(stack, case)
    assert (result.get("agrees"), result["fault"]) == (
        (False, "dropped-relu") if SAVED[case] else (True, None)
    )
    assert "made up, of shape (8, 6) and (8, 64)" in " ".join(result["report"].split())


@each(WATCHED)
def test_watch_compares_each_model_once_at_its_first_step(results, stack, case):
    found = []
    for result in results(stack, case):
        difference = result["first_difference"]
        assert result["agrees"] is (difference is None), result
        assert result["location"].startswith("compare_cases.py, line ")
        found.append(
            (
                result["name"],
                result["call"],
                difference and (difference["layer"], result["fault"] or difference["op"]),
            )
        )
    assert found == WATCHED[case]


@each(["watching_changes_nothing"])
def test_a_watched_program_gives_the_same_numbers(results, stack, case):
    left_alone, watched, calls = results(stack, case)
    assert watched == left_alone
    assert calls == [[call, True] for call in ("predict", "fit", "fit", "fit", "step", LOOP)]


def test_a_step_that_reads_its_own_data_keeps_it(results):
    (result,) = results("2.18", "whole_epoch")
    assert result["agrees"] is None
    assert "reads its own data" in result["reason"]


def test_a_batch_that_does_not_fit_raises_the_error_of_keras(results):
    assert "(8, 5)" in results("2.18", "wrong_shape")
