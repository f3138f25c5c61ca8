"""`tfmetal-setup compare` on whole scripts. tests/guard/test_compare.py tests the comparison itself."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import standin
import tfmetal_setup
from gpu_twins import record_fused
from support import MATRIX, TOOL, cli, cli_json, needs_standin, run_here, snapshot, wait_until
from tfmetal_guard.compare import notebook
from tfmetal_setup import environment
from tfmetal_setup.install import guard

PLAIN_ENV = sys.prefix  # any Python will do for a script that never reaches Keras

NETWORK = """
import keras

def build():
    numbers, city = keras.Input((4,), name="numbers"), keras.Input((1,), dtype="string", name="city")
    one_hot = keras.layers.StringLookup(vocabulary=["Oslo", "Lima"], output_mode="one_hot")(city)
    hidden = keras.layers.Dense(8, "relu", name="hidden")(keras.layers.concatenate([numbers, one_hot]))
    hidden = keras.layers.BatchNormalization()(hidden)
    return keras.Model({"numbers": numbers, "city": city}, keras.layers.Dense(1)(hidden), name="prices")
"""
TRAIN = """
import argparse, atexit
import keras, numpy as np, tensorflow as tf
import network

def batches():
    random = np.random.default_rng(0)
    while True:
        inputs = {"numbers": random.normal(size=(8, 4)), "city": tf.constant([["Oslo"], ["Lima"]] * 4)}
        yield inputs, random.normal(size=(8, 1)), np.ones(8)

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--json", action="store_true")
    print("arguments:", parser.parse_args())
    model = network.build()
    model.compile("adam", "mse", jit_compile=False)
    # Each of these writes over the user's files in its own way, and none through Python's `open`.
    model.save_weights("best.weights.h5")
    tf.train.CheckpointManager(tf.train.Checkpoint(step=tf.Variable(0)), "checkpoints", 1).save()
    tf.io.gfile.rmtree("logs")
    rows = iter(tf.data.Dataset.range(9).cache("rows.cache"))
    next(rows)

    atexit.register(model.save_weights, "best.weights.h5")
    callbacks = [
        keras.callbacks.ModelCheckpoint("best.weights.h5", save_weights_only=True, save_freq=1),
        keras.callbacks.CSVLogger("history.csv"),
    ]
    try:
        model.fit(batches(), steps_per_epoch=10**9, callbacks=callbacks)
    finally:
        model.save_weights("best.weights.h5")
"""
PREDICT = """
import numpy as np, tensorflow as tf
model = tf.keras.Sequential([tf.keras.layers.Dense(2, input_shape=[4])], name="tiny")
model.predict(np.ones((3, 4)))
"""
PENALTY = """
import keras, tensorflow as tf
from keras import layers
keras.utils.set_random_seed(0)
critic = keras.Sequential([layers.Dense(4), layers.BatchNormalization(), layers.Dense(1, "tanh")])

@tf.function
def step(x):
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            inner.watch(x)
            score = critic(x, training=True)
        penalty = tf.reduce_mean(inner.gradient(score, x) ** 2)
    return outer.gradient(penalty, critic.trainable_weights)

step(tf.random.normal((4, 3)))
"""
LOOP = """
optimizer = tf.keras.optimizers.SGD()
@tf.function
def epoch(batches):
    for batch in batches:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(batch))
        optimizer.apply_gradients(zip(tape.gradient(loss, model.weights), model.weights))

epoch(tf.data.Dataset.from_tensors(tf.ones((3, 4))).repeat(2))
model.save("tiny.h5")
"""


@pytest.fixture
def project(cwd):
    Path("source").mkdir()
    Path("source/network.py").write_text(NETWORK)
    Path("source/train.py").write_text(TRAIN)
    Path("best.weights.h5").write_text("a week of training")
    Path("history.csv").write_text("its history")
    for name in ("checkpoints/ckpt-1.index", "checkpoints/ckpt-1.data-00000-of-00001", "logs/events"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("also trained")
    Path("checkpoints/checkpoint").write_text('model_checkpoint_path: "ckpt-1"')
    return cwd


@pytest.fixture
def gpu_env(make_twin):
    folder = make_twin("2.18")
    standin.install(folder)
    return folder


def write_notebook(name, *sources):
    cells = [{"cell_type": "code", "source": source.splitlines(keepends=True)} for source in sources]
    Path(name).write_text(json.dumps({"cells": [{"cell_type": "markdown", "source": "# Title"}, *cells]}))


def failure(source, *arguments, **options):
    Path("train.py").write_text(source)
    words = ["compare", "--json", PLAIN_ENV, "train.py", *arguments]
    done = cli(*words, status=None, **options) if options else run_here(words)  # which allows a traceback
    return done, json.loads(done.stdout)


@pytest.mark.slow
@needs_standin
def test_a_dropped_relu_is_named_and_the_guard_cures_it(gpu_env, project, monkeypatch):
    monkeypatch.setenv("STANDIN_FAULTS", "fused-relu")
    before = snapshot(project), snapshot(gpu_env)
    done = cli("compare", gpu_env, "source/train.py", "--", "--json", status=1)
    assert (snapshot(project), snapshot(gpu_env)) == before
    assert "arguments: Namespace(json=True)" in done.stderr
    assert done.stdout.startswith("prices: the GPU is WRONG.")
    assert all(words in done.stdout for words in ("forward pass, at hidden", "dropped-relu", "Use the CPU"))
    assert f"doctor {gpu_env} --fix" in done.stdout
    assert "first step of fit, at train.py, line 31." in done.stdout
    assert "stopped at that step, so no later model" in done.stdout

    env = environment.find(gpu_env)
    guard.install(env, MATRIX)
    record_fused(env)
    (model,) = cli_json("compare", gpu_env, "source/train.py")["models"]
    assert (model["name"], model["agrees"], model["first_difference"]) == ("prices", True, None)
    assert model["use"] == ("cpu" if model["cpu_ms"] * 1.1 < model["gpu_ms"] else "gpu")

    # The guard's fused kernel is what trains on the GPU, so that is what must be compared.
    monkeypatch.setenv("STANDIN_FAULTS", "skew:ResourceApplyAdam")
    (model,) = cli_json("compare", gpu_env, "source/train.py", status=1)["models"]
    place = model["first_difference"]
    assert (place["layer"], place["pass"], place["op"]) == ("hidden", "update", "ResourceApplyAdam")
    assert place["error"] > 0.02

    # With a gradient penalty, the fused normalisation is right and differs from Keras's own.
    monkeypatch.delenv("STANDIN_FAULTS")
    Path("penalty.py").write_text(PENALTY)
    assert cli_json("compare", gpu_env, "penalty.py")["models"][0]["agrees"] is True

    # A crash says where it happened.
    monkeypatch.setenv("STANDIN_FAULTS", "crash:Softmax")
    Path("predict.py").write_text(PREDICT.replace("Dense(2", "Dense(2, 'softmax'"))
    with pytest.raises(
        tfmetal_setup.CheckError, match="while computing outputs on the GPU: crashed with SIGSEGV"
    ):
        tfmetal_setup.compare(gpu_env, "predict.py")


@pytest.mark.slow
def test_without_a_gpu_nothing_is_said_to_agree(twin, cwd):
    """This also takes the oldest Keras through a notebook with `all`, a saved model and a stopped loop."""
    write_notebook("lesson.ipynb", "!pip install tensorflow", PREDICT, LOOP)
    comparison = tfmetal_setup.compare(twin("2.9"), "lesson.ipynb", all=True)
    steps = [(model.name, model.call, model.location) for model in comparison.models]
    assert steps == [
        ("tiny", "predict", "lesson.ipynb, cell 2, line 4"),
        ("epoch", "epoch", "lesson.ipynb, cell 3, line 10"),
    ]
    model = comparison.models[0]
    assert (model.agrees, model.gpu_ms, model.use) == (None, None, "cpu")
    assert model.cpu_ms > 0
    assert "no GPU" in model.reason
    assert (comparison.ok, comparison.stopped) == (True, False)
    assert all(
        words in comparison.coverage
        for words in ("cannot tell 2", "ran to its end", "`!pip install tensorflow`")
    )

    trained = Path("tiny.h5").read_bytes()
    assert "inputs are made up" in cli("compare", twin("2.9"), "tiny.h5").stdout
    Path("loop.py").write_text(PREDICT.replace("model.predict", "model") + LOOP)
    data = cli_json("compare", twin("2.9"), "loop.py")
    assert [(model["name"], model["call"]) for model in data["models"]] == [("tiny", "the GradientTape loop")]
    assert (data["stopped"], Path("tiny.h5").read_bytes()) == (True, trained)


def test_the_script_sees_what_python_would_show_it(cwd):
    source = "import sys, os; print(__name__, __file__, sys.argv, sys.path, os.getcwd(), input(), sep='|')"
    options = {"input": "typed\n", "env": os.environ | {"PYTHONPATH": "elsewhere"}}
    arguments = ["--timeout", "a b", "--", "-h"]
    done, data = failure(source, "--", *arguments, **options)
    plain = subprocess.run(
        [sys.executable, "train.py", *arguments], capture_output=True, text=True, **options
    )
    assert plain.stdout in done.stderr
    assert (done.returncode, data["error"]["code"]) == (2, "no-model")


# Enough of Keras 3 for the takeover. The comparison then fails, for want of TensorFlow.
TOY_TRAINER = """
class TensorFlowTrainer:
    name, built, trainable_weights = "toy", True, []

    def fit(self, callbacks=None, verbose=1):
        self.make_train_function()
        self.train_function([None])

    evaluate = predict = fit

    def make_train_function(self):
        self.train_function = lambda batches: open("trained", "w")
"""
LAUNCHER = """
import multiprocessing, subprocess, sys

def train():
    from keras.src.backend.tensorflow.trainer import TensorFlowTrainer
    TensorFlowTrainer().fit()

if __name__ == "__main__":
    if sys.argv[1] == "subprocess":
        subprocess.run([sys.executable, "-c", "import train; train.train()"], env={"PYTHONPATH": "."})
    else:
        workers = [multiprocessing.get_context(sys.argv[1]).Process(target=train) for _ in range(2)]
        [worker.start() for worker in workers]
        [worker.join() for worker in workers]
    open("saved", "w")
"""


FIT = "from keras.src.backend.tensorflow.trainer import TensorFlowTrainer; TensorFlowTrainer().fit()"


@pytest.fixture
def toy_keras(cwd, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("temporary")))
    trainer = Path("keras/src/backend/tensorflow/trainer.py")
    trainer.parent.mkdir(parents=True)
    trainer.write_text(TOY_TRAINER)


@pytest.mark.parametrize("way", ["spawn", "fork", "forkserver", "subprocess"])
def test_a_worker_that_trains_is_taken_over_and_its_parent_stopped(toy_keras, way):
    done, data = failure(LAUNCHER, "--", way)
    assert "No module named" in data["error"]["message"]
    assert done.stderr.count("Traceback") == 1
    assert not Path("trained").exists()
    assert not Path("saved").exists()


@pytest.mark.parametrize(
    "command",
    ["sh run.sh", 'PYTHONPATH=. {} -c \'open("trained", "w")\'', '{} -I -c \'open("trained", "w")\''],
)
def test_a_worker_that_cannot_be_followed_is_not_started(cwd, command):
    Path("run.sh").write_text(f'export PYTHONPATH=.\n{sys.executable} -c \'open("trained", "w")\'')
    _, data = failure(f"import os; os.system({command.format(sys.executable)!r})")
    assert "cannot follow" in data["error"]["message"]
    assert not Path("trained").exists()


CARELESS = f"""
import os, shutil, subprocess, zipfile
shutil.rmtree("checkpoints")
os.makedirs("checkpoints")
os.makedirs("runs/first")
open("runs/first/settings", "w").close()
os.system("rm -rf logs* && mkdir logs")
os.replace("best.pkl", "previous.pkl")
os.remove("link")
subprocess.run(["mv", "../notes", "first"], cwd="runs")
with zipfile.ZipFile("runs.zip", "a") as archive, open("results", "w") as results:
    archive.writestr("second", "inputs" * 9999)
    try:
        {FIT}
    finally:
        open("best.pkl", "w").close()
"""


def contents(folder):
    return {str(path): path.is_dir() or (path.is_symlink(), path.read_bytes()) for path in folder.rglob("*")}


@pytest.fixture
def users_files(toy_keras):
    for name in ("checkpoints/deep/weights", "logs/events", "best.pkl", "previous.pkl", "results", "notes"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"the user's {name}")
    Path("link").symlink_to("results")
    with zipfile.ZipFile("runs.zip", "w") as archive:
        archive.writestr("first", "last month's results")


def test_what_the_script_changed_before_its_first_step_is_undone(users_files, cwd):
    Path("train.py").write_text(CARELESS)
    before = contents(cwd)
    _, data = failure(CARELESS)
    assert "No module named" in data["error"]["message"]  # it got as far as fit
    assert contents(cwd) == before
    set_aside = Path(data["error"]["message"].rpartition("Its versions are in ")[2].rstrip("."))
    assert [path.name for path in set_aside.glob("*settings")]


@pytest.mark.parametrize(("ending", "stays"), [(".close()", True), ("", False)])
def test_a_new_file_stays_only_if_it_is_whole(toy_keras, ending, stays):
    failure(f"file = open('download', 'w'); file{ending}; {FIT}")
    assert Path("download").exists() == stays


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


DETACH = "import subprocess; print('pid', subprocess.Popen(['sleep', '60'], start_new_session=True).pid)"


@pytest.mark.skipif(not shutil.which("ps"), reason="there is no ps to list processes with")
@pytest.mark.parametrize("ending", [FIT, "raise ValueError"], ids=["stopped", "failed"])
def test_a_process_in_its_own_session_is_ended(toy_keras, ending):
    done, _ = failure(f"{DETACH}; {ending}")
    wait_until(lambda: not is_running(re.search(r"pid (\d+)", done.stderr)[1]))


def start_and_kill(source, *options):
    Path("train.py").write_text(source)
    with subprocess.Popen(
        [*TOOL, "compare", *options, PLAIN_ENV, "train.py"], stderr=subprocess.PIPE
    ) as tool:
        assert b"ready\n" in iter(tool.stderr.readline, b"")
        tool.send_signal(signal.SIGKILL)


def test_files_are_put_back_even_if_the_tool_is_killed(users_files):
    start_and_kill("import time; open('results', 'w'); print('ready'); time.sleep(60)")
    wait_until(lambda: Path("results").read_text() == "the user's results")


def test_with_all_an_interrupted_script_may_save(toy_keras):
    # A shell's background job, as these tests may be, starts with Ctrl-C ignored.
    prologue = "import signal, time; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    start_and_kill(f"{prologue}try: print('ready'); time.sleep(60)\nfinally: open('saved', 'w')", "--all")
    wait_until(Path("saved").exists)


def test_with_all_a_failed_comparison_does_not_stop_the_script(toy_keras):
    Path("train.py").write_text(f"{FIT}; open('saved', 'w'); raise SystemExit(3)")
    data = cli_json("compare", "--all", PLAIN_ENV, "train.py", status=1)
    assert [(model["call"], model["agrees"]) for model in data["models"]] == [("fit", None)]
    assert "did not reach its end (Python exited with status 3)" in data["coverage"]
    assert Path("trained").exists()
    assert Path("saved").exists()


def test_a_notebook_runs_in_its_folder_and_names_the_cell_that_fails(cwd):
    Path("course/data").mkdir(parents=True)
    Path("course/data/rows.py").write_text("COUNT = 7")
    cells = [
        "!touch made\n%cd data\n%env SIZE=3",
        "import os, rows\nraise ValueError(rows.COUNT, os.environ['SIZE'])",
    ]
    write_notebook("course/lesson.ipynb", *cells)
    with pytest.raises(tfmetal_setup.UsageError, match=r"in cell 2, ValueError: \(7, '3'\)") as raised:
        tfmetal_setup.compare(PLAIN_ENV, "course/lesson.ipynb")
    assert "`!touch made`" in raised.value.hint
    assert not list(cwd.rglob("made"))


@pytest.mark.parametrize(
    ("cell", "python"),
    [
        ("%%time\nx = 1", "\nx = 1"),
        ("# a comment\n%%bash\nrm x", ""),
        ("%timeit -n 3 f(x)", "f(x)"),
        ("if x:\n    !wget \\\n  address\ny = 1", "if x:\n    pass\n\ny = 1"),
        ("names = !ls\nmodel.fit?\npip install -q keras", "names = []\npass\npass"),
        ("  x = 1\r\n  y = 2", "x = 1\ny = 2"),
        ("!echo it's\n%matplotlib inline", "pass\npass"),
        *(
            (cell, cell)
            for cell in (
                "x = ('%d'\n  % 3)",
                "x = '''\n!ls\n'''",
                "x = a \\\n  != b",
                "cat = 1\nls = 2",
                "cat if a else b",
                "",
            )
        ),
    ],
)
def test_magics_are_told_from_python(cell, python):
    assert notebook.to_python(cell)[0] == python


def test_the_guards_own_checks_are_not_taken_for_the_script(toy_keras):
    checks = f"[sys.executable, '-c', {FIT!r}], env={{'TFMETAL_MESSAGES': 'their own'}}"
    _, data = failure(f"import subprocess, sys; subprocess.run({checks})")
    assert data["error"]["code"] == "no-model"
    assert Path("trained").exists()


def test_the_users_own_sitecustomize_still_runs(cwd):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("OWNER = 'the user'")
    source = "import sitecustomize; print('made by', sitecustomize.OWNER)"
    done, _ = failure(source, env=os.environ | {"PYTHONPATH": f"site:{os.environ.get('PYTHONPATH', '')}"})
    assert "made by the user" in done.stderr


def test_a_module_with_relative_imports_runs_with_m(cwd):
    Path("project").mkdir()
    Path("project/data.py").write_text("ROWS = 7")
    Path("project/train.py").write_text("import sys; from .data import ROWS; print(ROWS, sys.argv[1:])")
    _, data = failure("from .data import ROWS")
    assert "ENV -m project.train" in data["error"]["hint"]
    assert "leave out -m" in cli("compare", PLAIN_ENV, "-m", "project/train.py", status=2).stderr
    assert "7 ['-m']" in cli("compare", PLAIN_ENV, "-m", "project.train", "--", "-m", status=2).stderr


def test_a_scripts_option_without_the_dashes_is_shown_its_place(cwd):
    done = cli("compare", PLAIN_ENV, "train.py", "--epochs", "3", status=2)
    assert "SCRIPT -- --epochs" in done.stderr


def test_a_failing_script_is_explained(cwd):
    done, data = failure("import tensorflow")
    assert (done.returncode, data["error"]["code"]) == (2, "script-failed")
    assert "No module named 'tensorflow'" in data["error"]["message"]
    assert data["findings"][0]["id"] == "tensorflow-missing"
    assert "tfmetal_compare" not in done.stderr


def test_a_slow_script_is_stopped(cwd):
    done, data = failure("import time; print('loading', end=''); time.sleep(60)", "--timeout", "0.5")
    assert (done.returncode, data["error"]["code"]) == (1, "timeout")
    assert "before it reached a model's first step" in data["error"]["message"]


def test_json_among_the_scripts_arguments_is_not_ours(cwd):
    Path("train.py").write_text("raise SystemExit(3)")
    done = cli("compare", PLAIN_ENV, "train.py", "--", "--json", status=2)
    assert done.stdout == ""
    assert "status 3" in done.stderr


@pytest.mark.parametrize(
    ("script", "hint"), [("none.py", "SavedModel's folder"), ("a.ipynb", "save it again")]
)
def test_what_is_no_script_is_refused(cwd, script, hint):
    Path("a.ipynb").touch()
    with pytest.raises(tfmetal_setup.UsageError) as raised:
        tfmetal_setup.compare(PLAIN_ENV, script)
    assert hint in raised.value.hint
