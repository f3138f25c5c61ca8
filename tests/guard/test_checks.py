"""Each op of the plugin, broken in turn on the stand-in, is named by the sweep; rounding fails no check."""

import itertools
import json
import subprocess
from pathlib import Path

import pytest
from packaging.version import Version

import standin
from support import ROOT, needs_standin
from tfmetal_guard.checks import ids
from tfmetal_setup.matrix import kernels
from tfmetal_setup.util.process import clean_environment

pytestmark = [pytest.mark.slow, needs_standin]

OPS = sorted({kernel["op"] for release in kernels.releases() for kernel in kernels.registered(release)})
ACTIVATIONS = ["Relu", "Relu6", "Elu", "LeakyRelu", "Sigmoid", "Tanh"]


def broken(op):
    if op == "ZerosLike":  # 2% of nothing is nothing
        return f"nan:{op}", f"sweep:{op}"
    return f"skew:{op},garble:{op}", f"sweep:{op}"


# One output alone is wrong.
OUTPUTS = [f"skew{n}:{op}" for n in range(3) for op in ("FusedBatchNormV3", "FusedBatchNormGradV3")]
OUTPUTS += ["skew1:SparseSoftmaxCrossEntropyWithLogits", "garble:TopKV2", "skew1:Split"]
ONE_OUTPUT = [(fault, f"sweep:{fault.partition(':')[2]}") for fault in OUTPUTS]
FUSIONS = list(itertools.product([f"fused:{op}" for op in ACTIVATIONS], ["dense-relu", "conv-relu"]))
LAYERS = [("skew:CudnnRNN", "lstm"), ("skew:CudnnRNNBackprop", "lstm")]
LAYERS += [
    ("zero:MatMul", "copies"),
    ("skew:Mul", "py-function"),
    ("skew:StatelessRandomNormalV2", "generator"),
]

# The faults of Apple's own code: the check that finds each in the emulator, and the ops that it names.
EMULATED = {
    "dense-relu": [],
    "seeded-random": ["RandomStandardNormal", "RandomUniform", "TruncatedNormal"],
    "generator": ["RngReadAndSkip"],
    "random-integers": ["StatelessRandomUniformIntV2"],
    "gru": [],
    "lstm-mask-and-state": [],
    "epsilon": ["FusedBatchNormV3"],
    "batch-norm-3d": ["FusedBatchNormGradV3", "FusedBatchNormV3"],
    "fill": ["Fill"],
    "empty-mean": ["Mean"],
    "steep-leaky-relu": ["LeakyRelu"],
    "update-kernels": ["ResourceApplyAdagrad", "ResourceApplyAdagradV2", "ResourceApplyAdam"],
}
# The same for the stand-in's imitations.
IMITATED = {
    ("fused-relu", "dense-relu"): [],
    ("rng-repeats", "random"): ["RandomUniform"],
    ("topk-16", "sort"): ["TopKV2"],
    ("stale-epsilon", "epsilon"): ["FusedBatchNormV3"],
    ("wrong-slice-gradient", "slice-gradient"): ["StridedSliceGrad"],
    ("wide-conv", "wide-convolution"): ["Conv2D"],
    ("ctc-nan", "ctc"): ["OneHot"],
}
UNREPORTED = {
    ("skew:_ParallelConcatUpdate", "parallel-stack"): ["ParallelConcat"],
    ("late", "convolution"): None,
    ("late", "pooling"): ["MaxPool"],
    ("one-shape", "dense-relu"): ["Tanh"],
    ("skew:Conv2DBackpropFilter", "conv-relu"): ["Conv2DBackpropFilter"],
    ("skew:FusedBatchNormGradV3", "conv-relu"): ["FusedBatchNormGradV3"],
}

# An op that only moves or picks values cannot round, and TensorFlow's gradient for Relu6 needs exactly 6.
ROUNDING = ",".join(f"round:{op}" for op in OPS if op not in ("Relu6", "Max", "Min", "MaxPool"))
# TensorFlow's CTC loss magnifies rounding whatever its inputs, and the guard runs it on the CPU.
# Without the guard, TensorFlow's own threads get each other's shapes.
LEFT_OUT = ("ctc", "threads", "save-load", "resnet50", "pandas-first", "exit")
NUMERICAL = [id for id in ids.GATING if id not in LEFT_OUT]
ROUNDED = [(ROUNDING, id) for id in NUMERICAL]
SOUND = [("stale-epsilon", "batch-norm"), ("one-shape", "activations")]


@pytest.fixture(scope="module")
def env(make_twin):
    folder = make_twin("2.15")
    standin.install(folder, "1.2.0")
    return folder


@pytest.fixture(scope="module")
def answer(env):
    plan = [*map(broken, OPS), *ONE_OUTPUT, *FUSIONS, *LAYERS, *IMITATED, *UNREPORTED, *SOUND, *ROUNDED]
    # An op that the plugin lacks gets a kernel if a fault names it at start-up.
    return switch_faults(env, plan, STANDIN_FAULTS="round:Elu")


def switch_faults(env, plan, **variables):
    """What switch_faults.py prints, with its faults by (faults, check id)."""
    variables |= {"KERAS_HOME": str(env.parent), "PYTHONPATH": str(ROOT / "guard")}
    command = [env / "bin/python", Path(__file__).with_name("programs") / "switch_faults.py"]
    done = subprocess.run(
        command, input=json.dumps(plan), env=clean_environment() | variables, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    found = json.loads(done.stdout.splitlines()[-1])
    return found | {"faults": dict(zip(plan, found["faults"], strict=True))}


def named(answer, step):
    """The ops that were named, or None if the check passed."""
    faults = answer["faults"][step]
    return sorted({op for fault in faults for op in fault["ops"]}) if faults else None


def test_every_op_has_cases_of_several_shapes_or_a_reason_to_have_none(answer):
    assert sorted([*answer["shapes"], *answer["not_compared"]]) == OPS
    assert {op for op, count in answer["shapes"].items() if count < 2} == {"Range"}  # of scalars
    assert tuple(answer["groups"]) == ids.SWEEP


def test_the_sweep_names_each_broken_op_and_no_other(answer):
    found = {op: named(answer, broken(op)) for op in answer["shapes"]}
    assert "AssignVariableOp" in found.pop("AssignVariableOp")  # which spoils every variable
    assert {op: ops for op, ops in found.items() if ops != [op]} == {}


@pytest.mark.parametrize("step", ONE_OUTPUT)
def test_every_output_is_compared(answer, step):
    assert named(answer, step) == [step[0].partition(":")[2]]


@pytest.mark.parametrize("step", FUSIONS)
def test_a_dropped_activation_fails_in_graph_mode_and_blames_no_op(answer, step):
    (fault,) = answer["faults"][step]
    assert f"+ {step[0].partition(':')[2]} in graph mode" in fault["detail"]
    assert (fault["ops"], fault["is_eager"]) == ([], False)


@pytest.mark.parametrize("step", LAYERS)
def test_a_wrong_op_fails_the_programs_that_use_it(answer, step):
    assert "instead of" in answer["faults"][step][0]["detail"]


@pytest.mark.parametrize(("step", "ops"), (IMITATED | UNREPORTED).items())
def test_a_fault_fails_a_gating_check_that_names_its_ops(answer, step, ops):
    assert step[1] in ids.GATING
    assert named(answer, step) == ops
    assert not any(fault["may_be_chance"] for fault in answer["faults"][step])


def test_each_fault_of_apples_kernels_fails_a_gating_check_that_names_its_ops(env, apples_kernels):
    assert set(EMULATED) <= set(ids.GATING)
    found = switch_faults(env, [("", id) for id in EMULATED], **apples_kernels(Version("1.2.0")))
    assert {id: named(found, ("", id)) for id in EMULATED} == EMULATED


def test_every_fault_of_the_stand_in_is_among_them():
    modelled = {*standin.faults_of("0.5.0"), *standin.faults_of("1.2.0")}
    assert modelled - {"mac-xla-error"} == {fault for fault, _id in IMITATED}


@pytest.mark.parametrize("step", [*SOUND, *ROUNDED], ids=lambda step: step[1])
def test_rounding_or_another_checks_fault_fails_nothing(answer, step):
    assert answer["faults"][step] == []
