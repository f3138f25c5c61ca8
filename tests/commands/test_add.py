import json
import shlex
import subprocess
from pathlib import Path

import pytest

import toy
from support import HERE, cli, cli_json, run_python, snapshot, versions
from tfmetal_setup import NoStackError, add, create, plan, upgrade
from tfmetal_setup.install import resolution
from tfmetal_setup.install.goal import Goal
from tfmetal_setup.util import process


@pytest.fixture
def env(index):
    return create("my env", verify=False).path


def test_add_takes_the_release_that_fits_and_no_second_tensorflow(env):
    assert add(env, ["plot", "layers"], verify=False).changes == ("layers 1.0", "plot 1.0")
    assert add(env, ["plot", "tensorflow"], verify=False).changes == ()


def test_an_ordinary_library_may_move_but_not_under_an_earlier_addition(env):
    assert add(env, ["old-client"], verify=False).changes == ("old-client 1.0", "requests 2.32.0 -> 2.30.0")
    assert create(env, verify=False).outcome == "unchanged"
    with pytest.raises(NoStackError, match="old-client"):
        add(env, ["new-client"], verify=False)


@pytest.mark.parametrize("package", ["old-science", "numpy<2", "tensorflow==2.15.1"])
def test_a_conflict_changes_nothing_and_the_command_that_it_offers_works(env, package):
    before = snapshot(env)
    error = cli_json("add", env, package, status=3)["error"]
    assert snapshot(env) == before
    command = shlex.split(error["hint"].partition("tfmetal-setup ")[2])
    assert cli_json(*command, "--no-verify")["stack"]["id"] == "2.15"


def test_the_command_that_a_conflict_offers_brings_the_installed_packages_that_fit(env):
    add(env, ["toy"], verify=False)
    hint = cli_json("add", env, "old-science", status=3)["error"]["hint"]
    made = cli_json(*shlex.split(hint.partition("tfmetal-setup ")[2]), "--no-verify")
    assert {"toy", "old-science"} <= versions(made["path"]).keys()
    add(env, ["layers"], verify=False)  # it needs 2.18
    hint = cli_json("add", env, "old-science", status=3)["error"]["hint"]
    assert ("only these" in hint, "layers" in hint) == (True, False)


def test_what_fits_nowhere_or_does_not_exist(env):
    assert "No stack fits" in cli_json("add", env, "future-science", status=3)["error"]["hint"]
    assert "pandsa" in cli_json("add", env, "pandsa", status=2)["error"]["message"]
    assert "opencv-python" in cli_json("add", env, "cv2", status=2)["error"]["hint"]
    assert "numpy" in cli_json("create", "new", "--with", "future-science", status=3)["error"]["message"]
    assert not Path("new").exists()


def test_a_failed_check_takes_the_packages_out_again(env):
    before = snapshot(env)
    cli("add", env, "toy", "old-client", status=1)
    assert snapshot(env) == before


def test_packages_take_part_in_the_choice_and_can_be_added_by_asking_again(index):
    assert create("env", packages=["old-science"], verify=False).plan.stack.id == "2.15"
    assert create("env", packages=["old-science"], verify=False).outcome == "unchanged"
    assert create("env", packages=["old-science", "toy"], verify=False).outcome == "updated"
    assert versions("env") == toy.LOCKS["2.15"] | {"old-science": "1.0", "toy": "1.0"}


def test_an_extra_index_never_supplies_a_locked_package(index):
    files = [
        toy.wheel("private", "1.0", ["numpy", "requests"]),
        toy.wheel("numpy", "2.0.2", ["planted; os_name == 'no'"]),
        toy.wheel("requests", "9"),
    ]
    with toy.Index(dict(files)) as extra:
        Path("r.txt").write_text(f"--extra-index-url {extra.url}\nprivate\nrequests\n")
        create("env", requirements=["r.txt"], verify=False)
    assert versions("env") == toy.LOCKS["2.18"] | {"private": "1.0"}
    assert "planted" not in next(Path("env").glob("lib/*/site-packages/numpy-*/METADATA")).read_text()


def test_a_local_package_is_not_swapped_for_the_indexs(env):
    name, content = toy.wheel("requests", "2.30.5")
    Path(name).write_bytes(content)
    add(env, [name], verify=False)
    assert add(env, ["old-client"], verify=False).changes == ("old-client 1.0",)


JOBS = {
    "tf-keras": """
import tf_keras
model = tf_keras.Sequential([tf_keras.layers.Dense(1)])
model.compile("sgd", "mse")
losses = model.fit(np.ones((8, 2)), np.ones(8), epochs=5, verbose=0).history["loss"]
assert losses[-1] < losses[0]""",
    "tensorflow-probability": """
import tensorflow_probability as tfp
assert abs(float(tfp.distributions.Normal(0.0, 1.0).log_prob(0.0)) + 0.9189385) < 1e-5""",
    "tensorflow-datasets": """
import tensorflow_datasets as tfds
features = tfds.features.FeaturesDict({"label": tfds.features.ClassLabel(names=["no", "yes"])})
assert int(features.deserialize_example(features.serialize_example({"label": "yes"}))["label"]) == 1
assert tfds.core.Version("1.2.3").minor == 2""",
    "tensorflow-hub": """
import tensorflow_hub as hub
module = tf.Module()
module.__call__ = tf.function(lambda x: 2 * x, input_signature=[tf.TensorSpec([None])])
tf.saved_model.save(module, "saved")
assert hub.KerasLayer("saved")(tf.constant([2.0])).numpy().tolist() == [4.0]""",
    "coremltools": """
import coremltools, keras
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, activation="relu")])
traced = [tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec([1, 4]))]
source = model if keras.__version__.startswith("2.") else traced
program = coremltools.convert(source, source="tensorflow", convert_to="mlprogram").get_spec().mlProgram
(block,) = program.functions["main"].block_specializations.values()
assert "relu" in {operation.type for operation in block.operations}""",
    "tensorflow-text": """
import tensorflow_text as text
assert text.WhitespaceTokenizer().tokenize(["a b"]).to_list() == [[b"a", b"b"]]""",
    "keras-hub": """
import keras_hub
assert keras_hub.models.BertBackbone(50, 1, 2, 8, 16)(
    {name: np.ones((1, 4), "int32") for name in ("token_ids", "segment_ids", "padding_mask")}
)["pooled_output"].shape == (1, 8)""",
    "transformers": """
import transformers
config = transformers.BertConfig(50, 8, 1, 2, 16)
assert transformers.TFBertModel(config)(tf.constant([[1, 2, 3]])).last_hidden_state.shape == (1, 3, 8)""",
}


@pytest.mark.slow
@pytest.mark.parametrize("stack", ["2.18", "2.15"])
def test_each_add_on_does_a_real_job_or_is_refused_with_a_reason(make_twin, cwd, caplog, stack):
    env, jobs = make_twin(stack), dict(JOBS)
    before = versions(env)
    refused = {"keras-hub": "Keras 3"} if stack == "2.15" else {}
    if stack == "2.15" and HERE.platform in ("apple-silicon", "linux-arm"):
        refused["tensorflow-text"] = "wheel"
    for name, reason in refused.items():
        assert reason in cli_json("add", env, name, status=3)["error"]["message"]
        del jobs[name]
    for name in jobs:
        add(env, [name], verify=False)
    assert ("only on Keras 2" in caplog.text) == (stack == "2.18")
    run_python(env, "import numpy as np, tensorflow as tf" + "".join(jobs.values()))
    core = ("tensorflow", "tensorflow-cpu", "numpy", "keras", "protobuf")
    assert [versions(env).get(name) for name in core] == [before.get(name) for name in core]
    assert [found["id"] for found in cli_json("doctor", env)["findings"] if found["severity"] != "info"] == []


@pytest.mark.slow
def test_plain_pip_leaves_a_working_stack(cwd):
    env = create("with space", tensorflow="2.18", device="cpu", verify=False).path
    before = versions(env)

    def pip(*packages):
        return subprocess.run(
            [env / "bin/pip", "install", "-q", "-U", *packages], capture_output=True
        ).returncode

    pip("numpy", "tensorflow-hub")
    assert pip("numpy", "protobuf", "keras", "setuptools", "tabulate") == 0
    assert pip("tensorflow==2.19.1") != 0
    held = ("tensorflow", "tensorflow-cpu", "numpy", "protobuf", "keras", "setuptools")
    assert [versions(env).get(name) for name in held] == [before.get(name) for name in held]
    assert "tabulate" in versions(env)
    assert run_python(env, "import tensorflow as tf; print(int(tf.add(1, 2)))") == "3"


@pytest.mark.slow
def test_a_wheel_for_the_real_macos_is_preferred_and_a_pure_source_package_still_comes():
    def resolved(macos):
        chosen = plan(macos=macos, chip="M1", packages=["opencv-python", "promise"])
        return resolution.resolve(Goal.of(chosen)).versions

    old, new = resolved("12.7"), resolved("26")
    assert old["promise"] == new["promise"] == "2.3"
    assert old["opencv-python"] != new["opencv-python"]


KERNEL = """
import sys
from jupyter_client.manager import start_new_kernel
manager, client = start_new_kernel(kernel_name=sys.argv[1])
cell = "import sys, tensorflow as tf; print(sys.prefix, int(tf.add(1, 2)))"
client.execute_interactive(cell, timeout=300)
manager.shutdown_kernel(now=True)
"""


@pytest.mark.slow
def test_a_kernel_runs_a_tensorflow_cell_and_takes_no_other_kernels_name(cwd, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(cwd / "jupyter"))
    Path("pkg").mkdir()
    Path("pkg/mine.py").write_text("")
    Path("pkg/pyproject.toml").write_text(
        '[project]\nname = "mine"\nversion = "1"\ndependencies = ["tensorflow"]'
    )
    Path("r.txt").write_text("-e ./pkg")
    first, second = (
        create(name, kernel=True, requirements=["r.txt"], verify=False) for name in ("a/My Env", "b/My Env")
    )
    assert (
        first.kernel
        == create(first.path, kernel=True, requirements=["r.txt"], verify=False).kernel
        == "my-env"
    )
    assert second.kernel.startswith("my-env-")
    assert run_python(first.path, "import mine; print(mine.__file__)") == str(cwd / "pkg/mine.py")
    assert (
        process.run([second.python, "-c", KERNEL, first.kernel]).stdout.splitlines()[-1] == f"{first.path} 3"
    )

    # An upgrade renews our label, and leaves the user's.
    file = cwd / "jupyter/kernels/my-env/kernel.json"
    spec = json.loads(file.read_text())
    for old, new in (("TensorFlow 2.9 (My Env)", spec["display_name"]), ("Thesis", "Thesis")):
        file.write_text(json.dumps(spec | {"display_name": old}))
        assert upgrade(first.path, verify=False).kernel == "my-env"
        assert json.loads(file.read_text()) == spec | {"display_name": new}
