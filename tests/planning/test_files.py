"""Every kind of dependency file. The right results for tests/cases/files are model-labelled."""

import json

import pytest

from support import ROOT
from tfmetal_setup import UsageError, plan
from tfmetal_setup.planning import requirements

CASES = ROOT / "tests" / "cases" / "files"
TEXT_WHEEL = "https://files.example/tensorflow_text-2.15.0-cp39-cp39-macosx_11_0_arm64.whl"

# The stack, the Python, what else is requested, and words that the notes must have.
EXPECTED = {
    "addons-open-tensorflow": (
        "2.15",
        "3.11",
        ["tensorflow-addons>=0.21", "matplotlib==3.8.2"],
        "0.20.0: replaced",
    ),
    "conda-freeze-wheel-paths": (
        "2.9",
        "3.10",
        ["imageio", "joblib", "Keras-Applications==1.0.8"],
        "keras==2.9.0",
    ),
    "dead-backport": ("2.15", "3.11", [], "pickle5==0.0.11: dropped"),
    "extra-for-macos": ("2.15", "3.11", ["tqdm"], "--extra macos"),
    "notebook-pip": ("2.16", "3.11", ["pandas"], "train.ipynb, cell 1: tensorflow==2.16.2"),
    "pixi-project": ("2.17", "3.11", ["pandas"], "tensorflow<2.18,>=2.17.0: answered"),
    "pixi-workspace": ("2.15", "3.11", ["pandas"], "tensorflow==2.15.1: answered"),
    "setup-py-pinned": ("2.15", "3.11", ["tqdm"], "tensorflow-macos==2.15.0"),
    "environment-yml": ("2.18", "3.10", ["scikit-learn", "tqdm", "wandb"], "tensorflow-deps: dropped"),
    "environment-yml-export": ("2.12", "3.10", ["pandas==2.0.1"], "bzip2, ca-certificates, libffi, openssl"),
    "freeze-with-sklearn": ("2.9", "3.10", ["pandas==1.4.0", "scikit-learn==1.0.2"], "sklearn==0.0: dropped"),
    "leftover-tensorflow-macos": (
        "2.19",
        "3.11",
        ["tensorflow-hub==0.16.1"],
        "disagrees with requirements.txt:2",
    ),
    "numpy-1-open-tensorflow": ("2.17", "3.11", ["pandas==2.0.3", "seaborn"], "tensorflow-macos"),
    "pep621": ("2.12", "3.10", ["librosa", "tqdm"], "tensorflow-macos~=2.12.0"),
    "pipfile-dev-packages": ("2.9", "3.9", ["jupyter"], "dev-packages: optional"),
    "platform-version-marker": ("2.12", "3.11", ["pandas==1.5.3", "fastapi"], "tensorflow-macos==2.12.0"),
    "poetry": ("2.12", "3.10", ["onnx==1.13.0", "boto3<2.0.0,>=1.24.22"], "dev-dependencies: optional"),
    "python-bound-markers": ("2.12", "3.10", ["boto3==1.28.0", "onnx==1.13.0"], "tensorflow-macos==2.12.0"),
    "setup-cfg": ("2.18", "3.11", ["nltk>=3.4.5", "pandas>=1.3.0"], "complete: optional"),
    "tensorflow-deps-line": ("2.10", "3.10", ["decorator", "cloudpickle"], "only for conda"),
    "utf-16": ("2.13", "3.11", ["matplotlib==3.7.2", "pandas==2.0.3"], "tensorflow==2.13.0"),
    "wheel-url-for-one-python": (
        "2.15",
        "3.9",
        ["tensorflow-hub==0.16.0", f"tensorflow-text @ {TEXT_WHEEL}"],
        "1.1.0",
    ),
}


def notebook(*sources):
    return json.dumps({"cells": [{"cell_type": "code", "source": source} for source in sources]})


def outcome(file):
    found = plan("env", macos="15.6", chip="M2", requirements=[file])
    assert found.device == "gpu"
    return found.stack.id, str(found.python), found.requested, "\n".join(found.wanted.changes)


@pytest.mark.parametrize("case", sorted(folder.name for folder in CASES.iterdir() if folder.is_dir()))
def test_a_real_file_gives_the_right_plan_however_it_is_saved(case, cwd):
    (file,) = (CASES / case).iterdir()
    *expected, note = EXPECTED[case]
    data = file.read_bytes()
    text = data.decode("utf-16" if case == "utf-16" else "utf-8")
    from_windows = "\r\n".join(text.splitlines()).encode("utf-8-sig")
    for content in (data, from_windows):
        (cwd / file.name).write_bytes(content)
        *found, notes = outcome(file.name)
        assert found == expected
        assert note in notes


@pytest.fixture
def read(cwd):
    """Read a file of this name and text. Addresses in the result have the folder as HERE."""

    def read(name, text, *extras):
        (cwd / name).write_text(text)
        wanted = requirements.read((), [cwd / name], extras)
        markers = {"python_version": "3.11", "sys_platform": "darwin", "platform_machine": "arm64"}
        lines = [line.without_marker() for line in wanted.lines if line.applies(markers)]
        return wanted, [line.replace(cwd.resolve().as_uri(), "HERE") for line in lines]

    (cwd / "my lib").mkdir()
    return read


@pytest.mark.parametrize(
    ("entry", "lines"),
    [
        ("pandas=2.0", ["pandas==2.0.*"]),
        ("pandas==2.0.1", ["pandas==2.0.1"]),
        ("pandas 2.0.1 py310h1cdf563_0", ["pandas==2.0.1.*"]),
        ("conda-forge::pandas >= 1.5, < 3", ["pandas<3,>=1.5"]),
        ("pandas[version='>=1.5,<3']", ["pandas<3,>=1.5"]),
        ("pandas=*", ["pandas"]),
        ("opencv==4.6.0", ["opencv-python==4.6.0.*"]),
        ("pytorch", ["torch"]),
        ("librosa", ["librosa"]),
        ("libpng", []),
        ("jpeg=9e", []),
        ("_openmp_mutex=4.5=2_gnu", []),
        ("some-c-library=1.0=h620ffc9_4", []),
        ("importlib_metadata=6.0=hd8ed1ab_0", ["importlib-metadata==6.0.*"]),
        ("sel(osx): appnope\n  - sel(win): pywin32-ctypes", ["appnope"]),
        ("pandas=1.5\n  - pip:\n    - pandas==2.0\n    - -e './my lib'", ["pandas==2.0", "-e HERE/my%20lib"]),
        ("pip:", []),
    ],
)
def test_conda_entries(read, entry, lines):
    assert read("environment.yml", f"dependencies:\n  - {entry}\n")[1] == lines


@pytest.mark.parametrize(
    ("entry", "lines"),
    [
        ('a = "*"', ["a"]),
        ('a = "1.2"', ["a==1.2"]),
        ('a = "^0.3.1"', ["a<0.4.0,>=0.3.1"]),
        ('a = "~1.2"', ["a<1.3,>=1.2"]),
        ('a = "^1.26 || ^2"', ["a<3,>=1.26"]),
        ('a = ">=1,<1.5 || >1.5,<2"', ["a!=1.5,<2,>=1"]),
        ('a = "^1 || ^3"', ["a<4,>=3"]),
        ('a = "!=1.5"', ["a!=1.5"]),
        ('a = ">=1,!=1.5,!=1.7"', ["a!=1.5,!=1.7,>=1"]),
        ('a = "<1.5 || >=1.5,<2"', ["a<2"]),
        ('a = {version = "1", extras = ["b"], platform = "darwin", python = "^3.9"}', ["a[b]==1"]),
        ('a = [{version = "1", python = "<3.11"}, {version = "2", python = ">=3.11"}]', ["a==2"]),
        ('a = {version = "1", optional = true}', []),
        ('a = {path = "my lib", develop = true}', ["-e HERE/my%20lib"]),
        (
            'a = {git = "git@git.example:me/a.git", tag = "v1", subdirectory = "b"}',
            ["a @ git+ssh://git@git.example/me/a.git@v1#subdirectory=b"],
        ),
    ],
)
def test_poetry_entries(read, entry, lines):
    assert read("pyproject.toml", f"[tool.poetry.dependencies]\n{entry}\n")[1] == lines


def test_a_pipfile_with_its_own_index(read, monkeypatch):
    monkeypatch.setenv("TEAM", "team.example")
    wanted, lines = read(
        "Pipfile",
        """
        source = [{name = "team", url = "https://${TEAM}/simple"}]
        [packages]
        a = {version = ">=1", extras = ["b"], markers = "python_version > '3'"}
        windows = {version = "*", sys_platform = "== 'win32'"}
        mine = {path = "./my lib", editable = true}
        """,
    )
    assert lines == ["a[b]>=1", "-e HERE/my%20lib"]
    assert wanted.sources == ["--index-url https://team.example/simple"]


def test_a_uv_projects_own_packages_are_never_sought_by_name(read, cwd):
    (cwd / "libs/core").mkdir(parents=True)
    (cwd / "libs/core/pyproject.toml").write_text('[project]\nname = "Core"')
    wanted, lines = read(
        "pyproject.toml",
        """
        [project]
        dependencies = ["mine", "core", "private", "tfmetal-guard==1+g01"]
        [tool.uv]
        workspace.members = ["libs/*"]
        constraint-dependencies = ["scipy<2"]
        index = [{name = "team", url = "https://team.example/simple", explicit = true}]
        [tool.uv.sources]
        mine = {path = "my lib"}
        core = {workspace = true}
        private = {index = "team"}
        tfmetal-guard = {path = "gone/tfmetal_guard-1+g01-py3-none-any.whl"}
        """,
    )
    assert lines == ["mine @ HERE/my%20lib", "-e HERE/libs/core", "private"]
    assert wanted.sources == ["--extra-index-url https://team.example/simple"]
    assert [line.text for line in wanted.constraints] == ["scipy<2"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "pyproject.toml",
            'project.dynamic = ["dependencies"]\ntool.setuptools.dynamic.dependencies.file = "r.in"',
        ),
        ("setup.cfg", "[options]\ninstall_requires = file: r.in"),
        ("setup.cfg", "[options]\ninstall_requires = a; b; os_name == 'posix'"),
        ("environment.yaml", "dependencies:\n  - pip:\n      - -r r.in"),
        ("environment.yaml", "x: &x [a, b]\ndependencies:\n" + "- pip: *x\n" * 3),
        ("setup.py", "A = ['a']\nsetuptools.setup(install_requires=A + ['b'], extras_require=more())"),
        ("setup.py", "setup(install_requires='a\\n# c', extras_require={':os_name==\"posix\"': ['b']})"),
        ("a.ipynb", notebook("!pip install -qr r.in")),
        ("a.ipynb", notebook("!{sys.executable} -m pip install -U --target x a \\\n b > /dev/null # c")),
        ("a.ipynb", notebook("%%bash\ncd x && pip3 install a; echo c", "%conda install -y -c forge b zlib")),
        ("a.ipynb", notebook("if colab:\n    %pip install a \"b; os_name == 'posix'\" 2>&1 | tail")),
    ],
)
def test_other_ways_to_list_the_packages(read, cwd, name, text):
    (cwd / "r.in").write_text("a\nb")
    assert read(name, text)[1] == ["a", "b"]


PIXI = """
[workspace]
pypi-options.extra-index-urls = ["https://team.example/simple"]
[dependencies]
pandas = ">=2,<3"
opencv = {version = "4.9.*", channel = "conda-forge"}
ffmpeg = "*"
[target.linux-64.dependencies]
python = "3.9.*"
cupy = "*"
[target.osx-arm64.dependencies]
pandas = "2.1.*"
[pypi-dependencies]
mine = {path = "my lib", editable = true}
a = {version = "==1", extras = ["b"]}
[feature.plots.pypi-dependencies]
seaborn = "*"
[feature.docs.dependencies]
sphinx = "*"
[environments]
default = ["plots"]
site = {features = ["docs"], no-default-feature = true}
"""


@pytest.mark.parametrize("name", ["pixi.toml", "pyproject.toml"])
def test_pixis_default_environment_for_this_mac(read, name):
    text = PIXI if name == "pixi.toml" else PIXI.replace("\n[", "\n[tool.pixi.")
    wanted, lines = read(name, text)
    assert lines == ["pandas==2.1.*", "opencv-python==4.9.*", "-e HERE/my%20lib", "a[b]==1", "seaborn"]
    assert wanted.sources == ["--extra-index-url https://team.example/simple"]
    assert wanted.pythons == []
    assert f"{name}: site, docs: optional" in wanted.changes[0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "pyproject.toml",
            'project = {name = "My_App", dependencies = ["a"], optional-dependencies = '
            '{x = ["my-app[y]"], y = ["b", "my-app[x]"], other = ["c"]}}',
        ),
        ("pyproject.toml", '[dependency-groups]\ny = ["a"]\nx = ["b", {include-group = "y"}]\nother = ["c"]'),
        (
            "pyproject.toml",
            '[tool.poetry]\ndependencies = {a = "*", b = {optional = true}, c = {optional = true}}\n'
            'extras = {x = ["b"], other = ["c"]}',
        ),
        ("Pipfile", '[packages]\na = "*"\n[x]\nb = "*"\n[other]\nc = "*"'),
        ("setup.cfg", "[options]\ninstall_requires = a\n[options.extras_require]\nx = b\nother = c"),
        ("setup.py", "setup(install_requires=['a'], extras_require={'X': ['b'], 'other': ['c']})"),
        (
            "pixi.toml",
            'workspace = {}\ndependencies.a = "*"\nenvironments.x = ["y"]\n'
            'feature.y.dependencies.b = "*"\nfeature.other.dependencies.c = "*"',
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_chosen_extra_is_installed_with_those_that_it_includes(read, name, text):
    wanted, lines = read(name, text, "x")
    assert lines == ["a", "b"]
    assert wanted.changes == [f"{name}: other: optional, so not installed; to add one: --extra other"]
    assert read(name, text, "x", "other")[1] == ["a", "b", "c"]
    with pytest.raises(UsageError, match="named 'z'") as caught:
        read(name, text, "z")
    assert "other" in caught.value.hint


def test_a_private_channel_is_pointed_out(read):
    wanted, _ = read("environment.yml", "channels: [conda-forge/label/dev, team]\ndependencies: [apple::a]")
    (change,) = wanted.changes
    assert change.startswith("environment.yml: team: this channel is not read")


@pytest.mark.parametrize(
    ("lock", "stack"),
    [
        ('[[package]]\nname = "tensorflow"\nversion = "2.16.1"', "2.16"),
        ('[[package]]\nname = "tensorflow-macos"\nversion = "2.13.0"', "2.13"),
        ('[[package]]\nname = "tensorflow"\nversion = "2.20.0"', "2.19"),  # a lock never costs the GPU
        ('[[package]]\nname = "tensorflow"\nversion = "2.9.1"', "2.12"),  # nor overrules the project
        ("<<<<<<< HEAD", "2.18"),
    ],
)
def test_the_lock_beside_a_project_draws_the_choice(cwd, lock, stack):
    (cwd / "pyproject.toml").write_text('[tool.poetry.dependencies]\npython = "~3.11"\ntensorflow = "^2.10"')
    (cwd / "poetry.lock").write_text(lock)
    chosen, _, _, notes = outcome("pyproject.toml")
    assert chosen == stack
    assert "poetry.lock: its pins are not followed" in notes


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("setup.py", "open('ran', 'w')", "no install_requires"),
        ("setup.py", "setup(install_requires=[open('ran', 'w').name])", "it is never run"),
        ("setup.py", "a = ['a']\nif mac:\n a.append('b')\nsetup(install_requires=a)", "(line 4)"),
        ("setup.py", "print 'hello'", "not valid Python at line 1"),
        ("setup.py", "setup(install_requires=3)", "expected a list"),
        ("setup.cfg", "[metadata]", "name the requirements.txt or setup.py"),
        ("a.ipynb", '{"cells": [', "not a whole notebook"),
        ("a.ipynb", notebook("import tensorflow", "# !pip install a"), "no cell has"),
        ("a.ipynb", notebook("!pip install tensorflow=={VERSION}"), "only running the notebook"),
        ("pixi.toml", "[workspace]\n[dependencies]\na = {path = '.'}", "[pypi-dependencies]"),
        ("r.txt", "tensorflow-macos tensorflow-metal", "on a line of its own"),
        ("r.txt", "numpy==1.26.4, pandas>=2", "on a line of its own"),
        ("environment.yml", "dependencies: [team::acme]", "a stranger's"),
        ("environment.yml", "dependencies:\n- acme[channel=https://conda.example/main]", "a stranger's"),
        ("pixi.toml", "[workspace]\n[dependencies]\nacme = {channel = 'team'}", "a stranger's"),
        ("r.txt", "pip install pandas", "this is a command"),
        ("pyproject.toml", "a." * 30_000 + "a = 1", "over 50 parts"),
        ("environment.yml", "dependencies:\n- a 1" + " " * 100_000 + "b c", "4,000 characters"),
        ("setup.cfg", "install_requires = a", "no section headers"),
        ("pyproject.toml", '[project]\ndynamic = ["dependencies"]', "are dynamic; name the"),
        ("pyproject.toml", "[tool.black]", "no [project]"),
        ("pyproject.toml", '[project]\ndependencies = "a"', "dependencies: expected a list"),
        ("pyproject.toml", "[project\n", "line 1"),
        ("pyproject.toml", "[tool.poetry.dependencies]\na = 1", "a: expected"),
        ("pyproject.toml", '[tool.poetry.dependencies]\na = "soon"', "soon"),
        ("pyproject.toml", '[tool.poetry.dependencies]\na = {markers = "what"}', "its condition what"),
        ("Pipfile", "[requires]\npython_version = 3.10", "expected text in quotes"),
        ("poetry.lock", "", "name the pyproject.toml"),
        ("environment.yml", "name: a", "no `dependencies:` list"),
        ("environment.yml", "dependencies:\n\t- a", "not valid YAML at line 2"),
        ("environment.yml", "dependencies:\n  - a=>>1", "environment.yml:2"),
        ("environment.yml", "dependencies: " + "[" * 1000, "nested too deeply"),
        ("environment.yml", "\n" * 30_000, "20,000 lines"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_cannot_be_read_is_refused_in_one_line_with_the_cause(read, cwd, name, text, cause):
    with pytest.raises(UsageError) as caught:
        read(name, text)
    _, problem = caught.value.message.splitlines()
    assert name in problem
    assert cause in problem
    assert not (cwd / "ran").exists()
