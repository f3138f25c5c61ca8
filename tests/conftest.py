import gc
import os
import sys

import filelock
import pytest
from hypothesis import settings

import standin
import tfmetal_setup
import toy
from support import ROOT, require_stack, run_python, uv
from tfmetal_setup import environment
from tfmetal_setup.install import bytecode

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


# Variables that would bring the user's own settings or environment into a test.
USERS_VARIABLES = (
    *("TFMETAL_", "VIRTUAL_ENV", "CONDA_", "XDG_", "JUPYTER_", "KERAS_", "TF_"),
    *("UV_CONFIG_FILE", "UV_CONSTRAINT", "PIP_CONFIG_FILE", "PIP_CONSTRAINT", "PYTHONDONTWRITEBYTECODE"),
)


def pytest_collection_finish():
    """What has been imported and collected stays, so the garbage collector need not go through it."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    gc.unfreeze()  # or LIEF would report its objects as leaked


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """A folder that every worker of this run sees."""
    folder = tmp_path_factory.getbasetemp()
    return folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder


@pytest.fixture(scope="session", autouse=True)
def _apart_from_the_user(shared_folder):
    """HOME itself moves, because on a Mac some releases of platformdirs ignore the XDG variables."""
    home = shared_folder / "home"
    home.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(USERS_VARIABLES)]:
            patch.delenv(name)
        # pyenv's shims are slow to start, and the tool finds its Pythons without them.
        pyenv = os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv")
        patch.setenv("PYENV_ROOT", pyenv)
        patch.setenv("PATH", ":".join(each for each in os.get_exec_path() if each != f"{pyenv}/shims"))
        patch.setenv("HOME", str(home))
        # The toy stacks are for this Python, which the tool must find even if uv or conda keeps it off PATH.
        patch.setenv("PATH", f"{os.environ['PATH']}:{os.path.dirname(os.path.realpath(sys.executable))}")
        # Wheels, Pythons and bytecode are slow to get, so they last from one run to the next.
        patch.setenv("XDG_CACHE_HOME", str(ROOT / "build" / "test-cache"))
        patch.setenv("UV_PYTHON_INSTALL_DIR", str(ROOT / "build" / "test-pythons"))
        yield


@pytest.fixture
def cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def create_twin(folder, stack, python):
    require_stack(stack)
    creation = tfmetal_setup.create(folder, tensorflow=stack, python=python, device="cpu", verify=False)
    env = environment.find(folder)
    if not (env.site_packages / "tensorflow" / "__pycache__").exists():
        run_python(folder, "import tensorflow as tf; tf.keras.Model")
        bytecode.save(env, creation.plan.pins)  # so that the next twin of this stack compiles nothing
    return creation.path


@pytest.fixture(scope="session")
def make_twin(tmp_path_factory):
    """Build a new, unverified CPU environment for a stack such as "2.18", and return its folder."""

    def make(stack, python=None):
        return create_twin(tmp_path_factory.mktemp("twin") / "env", stack, python)

    return make


@pytest.fixture(scope="session")
def twin(shared_folder):
    """Like `make_twin`, but every test gets the same environment, so none may change it."""

    def get(stack):
        folder = shared_folder / f"twin-{stack}"
        with filelock.FileLock(f"{folder}.lock"):
            return folder if folder.exists() else create_twin(folder, stack, None)

    return get


@pytest.fixture
def gpu_matrix(twin, tmp_path, monkeypatch):
    """A team's matrix in which Linux has the stand-in wherever Apple silicon has a plugin."""
    matrix = standin.write_matrix(twin("2.18"), tmp_path / "team")
    monkeypatch.setenv("UV_FIND_LINKS", str(matrix.parent))  # the stand-in's wheels lie beside it
    return matrix


@pytest.fixture(scope="session")
def known_pythons(tmp_path_factory):
    """A cache of uv's with no package in it. Without it, uv would start each Python again in every test."""
    cache = tmp_path_factory.mktemp("uv-cache")
    uv("python", "list", "--only-installed", UV_CACHE_DIR=str(cache))
    for python in (sys.executable, sys._base_executable):
        uv("python", "find", "--no-project", python, UV_CACHE_DIR=str(cache))
    return cache


@pytest.fixture
def index(cwd, monkeypatch, known_pythons):
    """The toy index and its matrix, as the only ones that the tool knows."""
    with toy.serving(cwd, monkeypatch, known_pythons) as server:
        yield server
