"""The guard's fused kernels, on real TensorFlow with the stand-in device."""

import functools
import json
from pathlib import Path

import pytest

from gpu_twins import add_gpu_and_guard, record_fused
from support import MATRIX, ROOT, run_python
from tfmetal_guard.fast import KERAS_RELEASES
from tfmetal_guard.fast.kernels import KERNELS
from tfmetal_setup.checks.status import Status
from tfmetal_setup.matrix import kernels, lock
from tfmetal_setup.util import process

slow = pytest.mark.slow

# Trains, and prints the fused ops in its step. With CHECKPOINT, it first takes up what is saved there.
TRAIN = """
import json, os, numpy as np, tensorflow as tf
from tensorflow.python.eager import context
keras, path = tf.keras, os.environ.get("CHECKPOINT")
keras.utils.set_random_seed(0)
x, y = np.random.normal(size=(2, 8, 4)).astype("float32")
layers = [keras.layers.Dense(4, use_bias=False), keras.layers.BatchNormalization(momentum=0.5)]
model = keras.Sequential([keras.Input((4,)), *layers])
model.compile(keras.optimizers.Adam(0.1), "mse", jit_compile=False)
if path and os.path.exists(path):
    model = keras.models.load_model(path)
context.enable_graph_collection()
for _ in range(int(os.environ.get("STEPS", 1))):
    model.train_on_batch(x, y)
graphs = str(context.export_run_metadata())
ops = [op for op in ("ResourceApplyAdam", "FusedBatchNormV3") if f'op: "{op}"' in graphs]
state = np.concatenate([np.ravel(each.numpy()) for each in (*model.weights, *model.optimizer.variables)])
if path:
    model.save(path)
print(json.dumps({"ops": ops, "state": state.tolist()}))
"""
BOTH_OPS = ["ResourceApplyAdam", "FusedBatchNormV3"]


@pytest.fixture(scope="module")
def guarded(make_twin):
    return functools.cache(lambda stack: add_gpu_and_guard(make_twin(stack), stack))


@pytest.fixture
def env(guarded):
    """The 2.18 twin, with every kernel on record."""
    env = guarded("2.18")
    record_fused(env)
    return env


def train(env, before="", **variables):
    return json.loads(run_python(env.root, before + TRAIN, **variables).splitlines()[-1])


def test_every_keras_that_a_gpu_stack_locks_gets_the_swaps():
    locked = set()
    for stack in MATRIX.stacks:
        if stack.builds["apple-silicon"].plugin:
            pins = lock.read(MATRIX, stack)
            locked |= {pin.version for pin in pins if pin.name == "keras"}
    assert locked - set(KERAS_RELEASES["keras"]) == {"2.9.0", "2.10.0"}  # whose optimizers are fused already


def test_the_newest_plugin_has_every_op_that_a_kernel_needs():
    for ops in KERNELS.values():
        assert all(kernels.has_kernel("1.2.0", op) for op in ops)


def check_properties(env, *arguments, **variables):
    command = [env.python, Path(__file__).with_name("properties.py"), *arguments]
    done = process.run(command, env=process.clean_environment() | Status(fused=KERNELS).variables | variables)
    assert done.returncode == 0, done.stderr[-3000:]
    errors = json.loads(done.stdout.splitlines()[-1])
    assert errors
    assert not any(errors.values()), "\n".join(filter(None, errors.values()))


@slow
@pytest.mark.parametrize("stack", ["2.15", "2.18"])
def test_the_numbers_are_keras_s_own(guarded, stack):
    check_properties(guarded(stack), "2")


@slow
def test_apples_kernels_give_those_numbers_too(guarded, apples_kernels):
    """The stand-in's recurrent kernel has none of the faults that the guard steers round."""
    names = ("recurrent_layers_agree_on_the_kernel", "a_weighted_binary_model_with_dilations_agrees")
    check_properties(guarded("2.18"), "1", *names, **apples_kernels("1.2.0"))


@slow
def test_checkpoints_move_both_ways_with_the_optimizers_state(env, tmp_path):
    checkpoint = str(tmp_path / "model.keras")
    turns = [train(env, CHECKPOINT=checkpoint, TFMETAL_GUARD=switch) for switch in "101"]
    assert [turn["ops"] for turn in turns] == [BOTH_OPS, [], BOTH_OPS]

    unbroken = train(env, STEPS="3", TFMETAL_FUSE="0")
    assert unbroken["ops"] == []
    assert turns[-1]["state"] == pytest.approx(unbroken["state"], rel=1e-4, abs=1e-6)


@slow
def test_a_keras_release_that_was_not_tested_is_left_alone(env):
    forget = "import tfmetal_guard.fast as fused; fused.KERAS_RELEASES['keras'] = ('3.0.0',)\n"
    assert train(env, before=forget)["ops"] == []


@slow
def test_ordinary_models_need_far_fewer_kernels_and_copies(env):
    stock = {"tabular": (536, 78), "language_model": (1395, 181)}  # from `make benchmark`
    command = [env.python, ROOT / "scripts/benchmarks/train_step.py", *[f"fit:{name}" for name in stock]]
    done = process.run(command, env=process.clean_environment())
    assert done.returncode == 0, done.stderr[-3000:]
    for line, (kernel_count, copies) in zip(done.stdout.splitlines(), stock.values(), strict=True):
        counted = json.loads(line)
        assert counted["kernels"] <= kernel_count / 4
        assert 0 < counted["copies"] <= copies / 10
        assert 0 < counted["extra_bytes"] < 100
