"""How Python comes to run the guard, and what happens when the guard cannot do its job.

A toy TensorFlow shows the mechanism. The slow tests at the end use the real one, on the stand-in device.
"""

import json
import os
import platform
import shutil
import sys
from pathlib import Path

import pytest

import standin
from support import MATRIX, find_python, needs_standin, record_cures, uv
from tfmetal_setup import environment
from tfmetal_setup.install import guard
from tfmetal_setup.util import process

TOY_TENSORFLOW = {
    "tensorflow/__init__.py": """
from tensorflow.python.platform import self_check
assert self_check.is_tensorflows
cured = False
class config:
    list_physical_devices = lambda kind: ["a GPU"]
""",
    "tensorflow/python/__init__.py": "",
    "tensorflow/python/platform/__init__.py": "",
    "tensorflow/python/platform/self_check.py": "is_tensorflows = True",
    "keras/__init__.py": "import tensorflow\ncured = False",
    "keras/late.py": "cured = False",
    # It stands in for a cure. BREAK names the step that fails.
    "tfmetal_guard/cures/toy.py": """
import os
from ..importing import after_import
def cure(module):
    assert os.environ.get("BREAK") != module.__name__, "renamed"
    module.cured += 1
def apply():
    import tensorflow
    cure(tensorflow)
    after_import("keras", cure)
    after_import("keras.late", cure)
    after_import("keras.late", lambda module: 1 / 0, optional=True)
""",
}
ALL_CURED = "import keras.late, tensorflow; print(tensorflow.cured, keras.cured, keras.late.cured)"
# Linux has no hidden flag, so lstat reports it as macOS would, and the real site module does the rest.
HIDE_PTH = """
import os, site, stat, sys, types
lstat = os.lstat
hidden = types.SimpleNamespace(st_flags=stat.UF_HIDDEN)
os.lstat = lambda path: hidden if str(path).endswith(".pth") else lstat(path)
site.main()
os.lstat = lstat
assert "tfmetal_guard" not in sys.modules
"""


def new_env(folder, python=sys.executable, *flags):
    uv("venv", "--no-project", "--python", python, *flags, folder)
    return environment.find(folder)


def with_toy(env):
    guard.install(env, MATRIX)
    for name, code in TOY_TENSORFLOW.items():
        (env.site_packages / name).parent.mkdir(exist_ok=True)
        (env.site_packages / name).write_text(code)
    faults = {
        "plugins": [],
        "faults": [{"when": {}, "cures": ["toy-cure"]}],
        "cures": {"toy-cure": {"module": "toy"}},
    }
    (env.site_packages / "tfmetal_guard/faults.json").write_text(json.dumps(faults))
    (env.site_packages / "tensorflow_metal-1.2.0.dist-info").mkdir()
    return env


def start(env, *arguments, **variables):
    variables = process.clean_environment() | variables
    return process.run([env.python, *arguments], env=variables, cwd=env.root, timeout=600)


def printed(env, *arguments, **variables):
    done = start(env, *arguments, **variables)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


@pytest.fixture
def toy(tmp_path):
    return with_toy(new_env(tmp_path / "my env"))


@pytest.mark.parametrize("version", ["3.8", "3.9", "3.10", "3.11", "3.12", "3.13"])
def test_each_python_loads_one_module_at_the_start_and_the_cures_later(tmp_path, version):
    env = new_env(tmp_path, find_python(version))
    modules = "import sys; print(*sys.modules)"
    (env.site_packages / "other.pth").write_text("#")  # reading any .pth file loads a codec
    before = set(printed(env, "-c", modules).split())
    with_toy(env)
    assert set(printed(env, "-c", modules).split()) - before == {"tfmetal_guard"}
    assert printed(env, "-I", "-W", "error", "-c", ALL_CURED) == "1 1 1"

    (env.site_packages / "tfmetal_guard.pth").unlink()
    assert printed(env, "-W", "error", "-c", ALL_CURED) == "1 1 1"


PROLOGUES = {
    "TensorFlow before Keras": "import tensorflow",
    "reloaded": "import importlib, tensorflow; importlib.reload(tensorflow); tensorflow.cured = 1",
    "a new meta_path": """
import sys, importlib.machinery as m
sys.meta_path = [m.BuiltinImporter, m.FrozenImporter, m.PathFinder]""",
    "a lazy loader": """
import importlib.util as u, sys
spec = u.find_spec("tensorflow")
spec.loader = u.LazyLoader(spec.loader)
sys.modules["tensorflow"] = module = u.module_from_spec(spec)
spec.loader.exec_module(module)
module.config""",
    "a finder that asks Python and wraps the loader": """
import importlib.util, sys, types
class Finder:
    busy = False
    def find_spec(self, name, path=None, target=None):
        if name == "keras.late" and not self.busy:
            self.busy = True
            spec = importlib.util.find_spec(name)
            inner = spec.loader
            spec.loader = types.SimpleNamespace(create_module=lambda s: None, exec_module=inner.exec_module)
            return spec
sys.meta_path.insert(0, Finder())""",
    "looked at, then imported by two threads": """
import importlib.util, threading
assert importlib.util.find_spec("tensorflow").loader.is_package("tensorflow")
thread = threading.Thread(target=importlib.import_module, args=["tensorflow"])
thread.start()
import tensorflow
assert tensorflow.cured
assert vars(tensorflow.__loader__).keys() == {"name", "path"}""",
}


def test_ways_to_import(toy):
    for way, prologue in PROLOGUES.items():
        assert printed(toy, "-c", f"{prologue}\n{ALL_CURED}") == "1 1 1", way


def test_pytests_own_import_hook_does_not_get_ahead(toy):
    (toy.site_packages / "pytest.pth").write_text(f"{Path(pytest.__file__).parent.parent}\n")
    project = toy.root / "project"
    project.mkdir()
    (project / "pytest.ini").write_text("[pytest]\npython_files = *.py\n")
    rewritten = "assert 'AssertionRewritingHook' in repr(tensorflow.__loader__)"
    (project / "model.py").write_text(f"def test(): {ALL_CURED}; {rewritten}")
    assert "1 1 1" in printed(toy, "-m", "pytest", "-s", project, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


def test_tensorflow_imported_by_an_earlier_pth_file(toy):
    (toy.site_packages / "a.pth").write_text("import tensorflow\n")
    assert printed(toy, "-c", ALL_CURED) == "1 1 1"


def test_hidden_pth_files_and_another_sitecustomize(tmp_path):
    env = with_toy(new_env(tmp_path, find_python("3.13")))
    (env.root / "sitecustomize.py").write_text("print('theirs')")
    assert printed(env, "-S", "-c", HIDE_PTH + ALL_CURED, PYTHONPATH=str(env.root)) == "theirs\n1 1 1"
    assert "No module named 'distutils'" in start(env, "-c", "import distutils").stderr


def test_an_environment_that_sees_another_guarded_one(toy, tmp_path):
    """As with --system-site-packages over a conda environment."""
    outer = new_env(tmp_path / "outer", sys.executable, "--system-site-packages")
    (outer.site_packages / "base.pth").write_text(
        f"import site; site.addsitedir({str(toy.site_packages)!r})\n"
    )
    assert printed(outer, "-c", ALL_CURED) == "1 1 1"


TRY_TWICE = """
for attempt in 1, 2:
    try:
        import keras.late
    except ImportError:
        print("taken for not installed")
    except RuntimeError as error:
        print(error)
"""


@pytest.mark.parametrize("starter", [".pth", "TensorFlow"])
def test_a_cure_that_cannot_be_applied_stops_every_import(toy, starter):
    if starter == "TensorFlow":
        (toy.site_packages / "tfmetal_guard.pth").unlink()
    for broken, named in {"tensorflow": "toy-cure", "keras": "keras", "keras.late": "keras.late"}.items():
        first, second = printed(toy, "-c", TRY_TWICE, BREAK=broken).splitlines()
        assert first == second
        assert "COULD NOT APPLY" in first
        assert f"{named} (AssertionError: renamed)" in first
    assert printed(toy, "-c", ALL_CURED, BREAK="tensorflow", TFMETAL_GUARD="0") == "False False False"


@pytest.mark.parametrize("name", ["startup.py", "faults.json"])
def test_a_damaged_guard_stops_the_import(toy, name):
    (toy.site_packages / "tfmetal_guard" / name).unlink()
    assert printed(toy, "-c", TRY_TWICE).count("tfmetal guard: COULD NOT") == 2


def test_without_tensorflow_the_guards_file_does_not_pass_for_it(tmp_path):
    env = new_env(tmp_path)
    guard.install(env, MATRIX)
    assert printed(env, "-c", "import importlib.util as u; print(u.find_spec('tensorflow'))") == "None"
    assert "No module named 'tensorflow'" in start(env, "-c", "import tensorflow").stderr


LAUNCHERS = {
    "a spawned worker": """
import multiprocessing, runpy
if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=runpy.run_path, args=["probe.py"])
    worker.start()
    worker.join()
""",
    "a Jupyter kernel": """
from jupyter_client.manager import run_kernel
with run_kernel() as client:
    client.execute_interactive(open("probe.py").read(), timeout=300)
""",
}


@pytest.mark.parametrize(
    "way", ["a spawned worker", pytest.param("a Jupyter kernel", marks=pytest.mark.slow)]
)
def test_ways_to_start(toy, way):
    if way == "a Jupyter kernel":
        uv("pip", "install", "--python", toy.python, "ipykernel")
    (toy.root / "probe.py").write_text(ALL_CURED)
    (toy.root / "launch.py").write_text(LAUNCHERS[way])
    assert start(toy, "-m", "launch", IPYTHONDIR=str(toy.root)).stdout.strip() == "1 1 1"


def test_embedded_in_another_language(toy):
    """Perl loads libpython and starts it through the C API, as R's reticulate does."""
    where = "import sysconfig; print(*sysconfig.get_config_vars('LIBDIR', 'INSTSONAME'), sep='/')"
    library = printed(toy, "-c", where)
    if not (shutil.which("perl") and ".so" in library and os.path.exists(library)):
        pytest.skip("needs Perl and a shared libpython")
    (toy.root / "probe.py").write_text(ALL_CURED)
    host = """
        my $python = DynaLoader::dl_load_file($ARGV[0], 1) or die DynaLoader::dl_error();
        open STDIN, "<", "probe.py";
        DynaLoader::dl_install_xsub($_, DynaLoader::dl_find_symbol($python, $_))->()
            for qw(Py_Initialize Py_RunMain);
    """
    command = [shutil.which("perl"), "-MDynaLoader", "-e", host, library]
    done = process.run(command, env={"PATH": str(toy.python.parent)}, cwd=toy.root)
    assert done.stdout.strip() == "1 1 1"


# Ten ones through a kernel and a bias of -1: 0 with the ReLU and -11 without it.
PROBE = """
import tensorflow as tf
dense = tf.function(lambda x, w, b: tf.nn.relu(tf.nn.bias_add(tf.matmul(x, w), b)))
relu = float(dense(tf.ones((1, 10)), -tf.ones((10, 2)), -tf.ones(2))[0, 0])
print([relu, len(tf.config.list_physical_devices("GPU"))])
"""


def probe(env, prologue="", **variables):
    done = start(env, "-c", prologue + PROBE, STANDIN_FAULTS="fused-relu", **variables)
    assert done.returncode == 0, done.stderr[-2000:]
    relu, gpus = json.loads(done.stdout.splitlines()[-1])
    return {"relu": relu, "gpus": gpus, "warnings": done.stderr.count("tfmetal guard:")}


@needs_standin
def test_the_dropped_relu_is_cured_on_real_tensorflow(make_twin):
    env = environment.find(make_twin("2.18"))
    standin.install(env.root)
    guard.install(env, MATRIX)
    turn_on = (
        "import os, tfmetal_guard.startup as guard; del os.environ['TFMETAL_GUARD']; guard.apply_cures()"
    )
    done = start(env, "-c", PROBE + turn_on + PROBE, STANDIN_FAULTS="fused-relu", TFMETAL_GUARD="0")
    assert done.stdout.splitlines()[-2:] == ["[-11.0, 1]", "[0.0, 1]"], done.stderr[-2000:]


def test_a_gpu_that_is_not_metals_is_left_alone(toy):
    (toy.site_packages / "tensorflow_metal-1.2.0.dist-info").rmdir()
    expected = "1 1 1" if platform.system() == "Darwin" else "False False False"
    assert printed(toy, "-c", ALL_CURED) == expected


@pytest.mark.slow
def test_the_switches_on_real_tensorflow(make_twin):
    env = environment.find(make_twin("2.9"))
    standin.install(env.root)
    guard.install(env, MATRIX)
    record_cures(env, ["fusion-off"])  # this plugin is not known to need it
    assert probe(env, TFMETAL_GUARD="0", TFMETAL_DEVICE="auto") == {"relu": -11, "gpus": 1, "warnings": 0}
    assert probe(env, TFMETAL_GUARD="1", TFMETAL_DEVICE="gpu") == {"relu": 0, "gpus": 1, "warnings": 0}
    assert probe(env, TFMETAL_GUARD="0", TFMETAL_DEVICE="CPU") == {"relu": 0, "gpus": 0, "warnings": 0}
    assert probe(env, TFMETAL_DEVICE="cpuu", TURN_OFF_REMAPPER="0") == {"relu": 0, "gpus": 1, "warnings": 1}


@pytest.mark.slow
def test_real_tensorflow_imports_and_is_cured_without_the_pth_files(make_twin):
    env = environment.find(make_twin("2.18", python=str(find_python("3.12"))))
    standin.install(env.root)
    # Python before 3.12.2 reads hidden files, so they are taken away instead.
    (env.site_packages / "distutils-precedence.pth").unlink()
    assert "No module named 'distutils'" in start(env, "-c", PROBE).stderr
    guard.install(env, MATRIX)
    (env.site_packages / "tfmetal_guard.pth").unlink()
    assert probe(env) == {"relu": 0, "gpus": 1, "warnings": 0}


@pytest.mark.slow
def test_tensorflow_upgraded_past_the_plugin(make_twin):
    env = environment.find(make_twin("2.22"))
    guard.install(env, MATRIX)
    xla = """
import importlib, tensorflow as tf
tf.function(lambda x: -x, jit_compile=True).experimental_get_compiler_ir(tf.ones(1))()
importlib.reload(tf)
"""
    assert probe(env, prologue=xla) == {"relu": 0, "gpus": 0, "warnings": 0}

    (env.site_packages / "tensorflow-plugins").mkdir()
    (env.site_packages / "tensorflow-plugins/libmetal_plugin.so").write_text("does not load")
    assert "libmetal_plugin" in start(env, "-c", PROBE).stderr
    assert probe(env, TFMETAL_DEVICE="cpu") == {"relu": 0, "gpus": 0, "warnings": 0}
