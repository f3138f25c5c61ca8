"""Unmodified programs on real TensorFlow and Apple's emulated kernels, with the guard and without it."""

import functools
import json
import math
import re
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

import standin
from support import MATRIX, record_cures, uv
from tfmetal_guard.seams import SEAMS
from tfmetal_setup import environment
from tfmetal_setup.install import guard
from tfmetal_setup.util import process

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).with_name("programs")

# The scenarios that go wrong without the guard, on each stack's plugin.
EVERYWHERE = [
    "xla_functions",
    "xla_saved",
    "xla_clustering",
    "grouped_convolutions",
    "grouped_convolution_saved",
    "generator",
    "generator_copies",
    "compiler_ir",
    "cudnn_ops",
    "exported_for_a_gpu",
    "odd_fills",
    "simplified_arithmetic",
    "slices_of_every_form",
    "concurrent_updates",
    "concurrent_updates_saved",
    "updates_saved",
    "lstm_gradient_penalty",
    "seeded_draws",
    "ctc_sparse_labels",
    "batch_norm_3d",
    "slice_assignment",
    "variables_of_other_types",
    "gather_nd_from_variable",
    "old_style_optimizers",
    "nesterov_adam",
    "gru",
    "gru_saved",
    "lstm_masked",
    "lstm_initial_state",
    "masked_lstm_saved",
    "loaded_into_a_session",
    "imported_graphs",
    "two_epsilons",
    "fine_fill",
    "empty_mean",
    "matrix_of_indices",
    "steep_leaky_relu",
]
ON_1_2_0 = [
    "dense_relu",
    "bounded_integers",
    "eager_threads",
    "ctc_dense_labels",
    "ctc_saved",
    "slice_gradient",
]
BROKEN = {
    "2.9": [*EVERYWHERE, "unseeded_draws", "augmentation", "sorting", "xla_fit", "old_keras_copy"],
    "2.15": [*EVERYWHERE, *ON_1_2_0],
    "2.18": [
        *EVERYWHERE,
        *ON_1_2_0,
        "wide_convolution",
        "wide_convolution_imported",
        "slice_update",
        "channels_first_3d",
        "channels_first_in_float64",
        "xla_fit",
    ],
}
# Those that are right without it, and must stay so.
ALWAYS_SOUND = ["lstm_saved", "lstm_signature", "stateful_loop", "fused_seams"]
SOUND = {
    "2.9": [*ALWAYS_SOUND, "ctc_dense_labels", "eager_threads"],
    "2.15": [*ALWAYS_SOUND, "xla_fit", "sorting", "lstm"],
    "2.18": [*ALWAYS_SOUND, "sorting", "lstm"],
}
STACKS = list(BROKEN)
# The newest stack has the plugin of 2.18, so what goes wrong without the guard is not shown again.
BROKEN["2.22"], SOUND["2.22"] = [], BROKEN["2.18"] + SOUND["2.18"]
ONLY_GUARDED = [
    "placement",
    "refusals",
    "half_precision",
    "patches_can_be_pickled",
    "saved_graphs",
    "copies",
    "patches",
]


class Run:
    """What a program printed."""

    def __init__(self, done):
        self.done = done
        self.notices = re.findall(r"tfmetal guard: (.*)", done.stderr)

    @functools.cached_property
    def results(self):
        assert self.done.returncode == 0, self.done.stderr[-3000:]
        return json.loads(re.search(r"^\{.*", self.done.stdout, re.MULTILINE)[0])


class Mac:
    """A twin with the guard and the stand-in, which imitates the faults that the emulator cannot show."""

    def __init__(self, folder, stack, apples_kernels):
        standin.install(folder)
        self.apples_kernels = functools.partial(apples_kernels, standin.plugin_of(folder))
        self.env = environment.find(folder)
        self.stack = stack
        guard.install(self.env, MATRIX)

    def run(self, program, *arguments, cures=(), **variables):
        record_cures(self.env, cures)
        defaults = {"STANDIN_FAULTS": "release"}
        command = [self.env.python, PROGRAMS / program, *arguments]
        variables = process.clean_environment() | defaults | variables
        return Run(process.run(command, env=variables, cwd=self.env.root, timeout=900))

    @functools.cached_property
    def on_cpu(self):
        names = [*BROKEN[self.stack], *SOUND[self.stack], "own_models", "saved_graphs", "patches"]
        run = self.run("scenarios.py", "cpu", *names, TFMETAL_DEVICE="cpu")
        errors = [result for result in run.results.values() if isinstance(result, str)]
        assert (errors, run.notices) == ([], [])
        return run.results

    @functools.cached_property
    def guarded(self):
        assert self.on_cpu  # it saves the models that the others load
        names = [*BROKEN[self.stack], *SOUND[self.stack], *ONLY_GUARDED]
        return self.run("scenarios.py", "guard", *names, **self.apples_kernels())

    @functools.cached_property
    def unguarded(self):
        assert self.on_cpu
        variables = self.apples_kernels() | {"TFMETAL_GUARD": "0"}
        return self.run("scenarios.py", "bare", *BROKEN[self.stack], **variables).results

    def agrees(self, name, result):
        return result == pytest.approx(self.on_cpu[name], rel=1e-4, abs=1e-5)


@pytest.fixture(scope="module")
def mac(make_twin, apples_kernels):
    return functools.cache(lambda stack: Mac(make_twin(stack), stack, apples_kernels))


def by_stack(table):
    return [(stack, name) for stack in table for name in table[stack]]


@pytest.mark.parametrize(("stack", "name"), by_stack(BROKEN))
def test_without_the_guard_it_goes_wrong(mac, stack, name):
    assert not mac(stack).agrees(name, mac(stack).unguarded[name])


@pytest.mark.parametrize(("stack", "name"), by_stack(BROKEN) + by_stack(SOUND))
def test_under_the_guard_it_gives_what_a_cpu_gives(mac, stack, name):
    result = mac(stack).guarded.results[name]
    assert mac(stack).agrees(name, result), result


@pytest.mark.parametrize("stack", ["2.15", "2.18"])
def test_the_dropped_relu_is_the_reported_one(mac, stack):
    assert set(mac(stack).unguarded["dense_relu"]) >= {-11, 11}
    assert set(mac(stack).on_cpu["dense_relu"]) == {0}


@pytest.mark.parametrize("stack", STACKS)
def test_a_cure_moves_the_least_it_can(mac, stack):
    placed = mac(stack).guarded.results["placement"]
    for op in ("MatMul", "Conv2D", "BiasAdd", "Relu", "DepthwiseConv2dNative", "Conv2DBackpropInput"):
        assert placed["model"][op] == ["GPU"], op
    dropout = {"2.9": ("RandomUniform", "CPU"), "2.15": ("RandomUniform", "GPU")}
    op, device = dropout.get(stack, ("StatelessRandomUniformV2", "GPU"))
    assert placed["model"][op] == [device]
    assert placed["gru"]["StatelessWhile"] == ["CPU"]  # the backward loop too
    # A plain LSTM keeps its fused kernel, except in the plugin whose kernel is never right.
    assert placed["lstm"].get("StatelessWhile") == (["CPU"] if stack == "2.9" else None)


@pytest.mark.parametrize("stack", SOUND)
def test_every_patch_is_in_the_table_and_every_seam_fires(mac, stack):
    found = mac(stack).guarded.results["patches"]
    # A module that is imported later may have taken a patched function under another name.
    assert [names for names in found["patched"] if SEAMS.keys().isdisjoint(names)] == []
    needed = {name for name, releases in SEAMS.items() if SpecifierSet(releases).contains(stack)}
    assert needed - {*found["fired"], *mac(stack).on_cpu["patches"]["fired"]} == set()
    assert len(SEAMS) < 60


@pytest.mark.parametrize("stack", SOUND)
def test_a_cure_costs_no_more_copies_for_a_longer_sequence_or_a_larger_table(mac, stack):
    for name, (small, large) in mac(stack).guarded.results["copies"].items():
        assert 0 < small == large, name


@pytest.mark.parametrize("stack", STACKS)
def test_a_recurrent_op_that_nothing_computes_says_what_to_use(mac, stack):
    assert "keras.layers.LSTM" in mac(stack).guarded.results["refusals"]["message"]


@pytest.mark.parametrize("stack", STACKS)
def test_it_says_once_that_xla_is_off_and_that_half_precision_may_crash(mac, stack):
    about_xla, about_half_precision = mac(stack).guarded.notices
    assert "runs uncompiled" in about_xla
    assert "uses float16 on the GPU" in about_half_precision
    assert all(mac(stack).guarded.results["patches_can_be_pickled"])


@pytest.mark.parametrize("stack", STACKS)
def test_a_saved_model_keeps_no_trace_of_the_guard(mac, stack):
    plain = mac(stack).on_cpu["saved_graphs"]
    guarded = mac(stack).guarded.results["saved_graphs"]
    assert plain["compiled"]["xla"]
    for name in plain:
        assert set(guarded[name]["devices"]) <= set(plain[name]["devices"]), name
        if name != "grouped":  # it is rebuilt from ops that need no XLA
            assert guarded[name]["xla"] == plain[name]["xla"], name
            assert guarded[name]["ops"] == plain[name]["ops"], name

    elsewhere = mac(stack).run("scenarios.py", "cpu", "models_saved_under_the_guard", TFMETAL_DEVICE="cpu")
    assert mac(stack).agrees("own_models", elsewhere.results["models_saved_under_the_guard"])


@pytest.mark.parametrize("stack", ["2.15", "2.18"])
def test_without_recurrent_kernels_and_with_the_meta_optimizer_off(mac, stack):
    assert mac(stack).on_cpu
    cures = ["meta-optimizer-off"]
    faults = "release,old-macos,missing:CudnnRNN,missing:CudnnRNNV3"
    run = mac(stack).run("scenarios.py", "old", "lstm", "dense_relu", cures=cures, STANDIN_FAULTS=faults)
    assert mac(stack).agrees("lstm", run.results["lstm"]), run.results["lstm"]
    assert mac(stack).agrees("dense_relu", run.results["dense_relu"])
    assert run.notices == []


def test_a_user_can_pin_ops_and_a_misspelt_one_is_refused(mac):
    pinned = mac("2.9").run("scenarios.py", "own", "placement", TFMETAL_CPU_OPS="Tanh, DepthwiseConv2dNative")
    assert pinned.results["placement"]["model"]["DepthwiseConv2dNative"] == ["CPU"]
    misspelt = mac("2.9").run("options.py", TFMETAL_CPU_OPS="Tahn").done
    assert misspelt.returncode == 1
    assert "cpu:Tahn, from TFMETAL_CPU_OPS" in misspelt.stderr


@pytest.mark.parametrize("stack", ["2.9", "2.18"])
def test_the_options_hold_for_a_plugin_that_ignores_the_variable(mac, stack):
    run = mac(stack).run("options.py", cures=["fusion-off"], STANDIN_FAULTS="fused-relu")
    expected = {"main": 0, "thread": 0, "session": 0.5, "their option": False, "their config changed": False}
    assert run.results == expected
    (notice,) = run.notices
    assert "use_plugin_optimizers stays off" in notice


@pytest.mark.parametrize(
    ("stack", "module", "packages"),
    [
        ("2.11", "keras", []),
        ("2.15", "keras_core", ["keras-core", "numpy<2"]),
        ("2.18", "keras", []),
        ("2.18", "tf_keras", ["--no-deps", "tf-keras==2.18.*"]),
    ],
    ids=["2.11", "keras-core", "Keras 3", "tf-keras"],
)
def test_every_keras_trains_with_its_default_optimizer_and_has_a_right_gru(mac, stack, module, packages):
    if packages:
        uv("pip", "install", "-p", mac(stack).env.python, *packages)
    variables = mac(stack).apples_kernels() if module == "tf_keras" else {}  # for the wrong GRU
    bare = mac(stack).run("fit.py", module, TFMETAL_GUARD="0", **variables)
    # From zero, the update gate sees 3 and the candidate 2 + the reset gate.
    gate = 1 / (1 + math.exp(-3))
    right_state = pytest.approx((1 - gate) * math.tanh(2 + gate), rel=1e-4)
    if module == "tf_keras":  # it never asks for XLA on a Mac
        assert bare.done.returncode == 1 or bare.results["gru"] != right_state
    else:
        assert "could not find registered platform with id" in bare.done.stderr

    cured = mac(stack).run("fit.py", module, TFMETAL_FUSE="0")
    assert 0 < cured.results["loss"] < 50
    assert cured.results["moved"] == pytest.approx(0.001, rel=0.05)  # Adam's first step
    assert cured.results["gru"] == right_state
    assert set(re.findall(r"\(Conv2D\): \S*device:(\w+):0", cured.done.stderr)) == {"GPU"}
    assert cured.notices == []
