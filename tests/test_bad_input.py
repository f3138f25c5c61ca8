"""No input gives a traceback. The command line goes through the same functions."""

import inspect
import os
import shutil
from pathlib import Path

import pytest

import tfmetal_setup as api
import toy
from tfmetal_setup import settings

DEEP = "[" * 100_000
BAD_PATHS = ["~word", "loop", "loop/x", "a\0b", "\ud800", "x" * 5000]

# Arguments with which each function does little, and returns or raises at once.
CALLS = {
    "add": {"path": "none", "packages": ["toy"]},
    "bench": {"path": "none"},
    "compare": {"path": "none", "script": "script.py"},
    "create": {"path": "script.py"},
    "doctor": {},
    "explain": {"text": "an error"},
    "export": {},
    "plan": {},
    "remove": {"path": "none", "packages": ["toy"]},
    "upgrade": {"path": "none"},
    "verify": {"path": "none"},
}


@pytest.fixture(autouse=True)
def _bad_files(index):
    Path("script.py").touch()
    Path("loop").symlink_to("loop")


def test_every_function_is_covered():
    assert set(CALLS) == {name for name in api.__all__ if name.islower()}


@pytest.mark.parametrize("name", CALLS)
def test_a_value_of_the_wrong_type_is_refused(name):
    function = getattr(api, name)
    parameters = set(inspect.signature(function).parameters)
    if "options" in parameters:
        parameters = parameters - {"options"} | settings.Options.__annotations__.keys()
    for parameter in sorted(parameters):
        for value in (object(), b"x", [[None]], float("nan")):
            with pytest.raises(api.UsageError):
                function(**CALLS[name] | {parameter: value})


@pytest.mark.parametrize("path", BAD_PATHS, ids=lambda path: ascii(path)[:10])
def test_a_path_that_leads_nowhere_is_refused(path):
    for option in ({"requirements": [path]}, {"matrix": path}, {"python": path}, {"packages": [f"./{path}"]}):
        with pytest.raises(api.UsageError):
            api.create("env", verify=False, **option)
    for function in (api.verify, api.doctor, api.upgrade):
        with pytest.raises(api.UsageError):
            function(path)
    assert not Path("env").exists()


def test_a_loop_of_links_is_named():
    for call in (api.create, api.export, lambda path: api.plan(requirements=[path])):
        with pytest.raises(api.UsageError, match="loop of symbolic links"):
            call("loop")


@pytest.mark.parametrize("file", [".team/matrix.toml", "pyproject.toml"])
def test_endless_nesting_is_named(file):
    Path(file).write_text(f"[tool.tfmetal-setup]\npackages = {DEEP}")
    with pytest.raises(api.UsageError, match="nested too deeply"):
        api.plan()


def test_a_deleted_current_folder_is_named(cwd):
    Path("gone").mkdir()
    os.chdir("gone")
    shutil.rmtree(cwd / "gone")
    with pytest.raises(api.UsageError, match="current folder"):
        api.plan()


def test_a_shortened_value_shows_no_secret():
    with pytest.raises(api.UsageError) as caught:
        api.plan(device=f"{'a' * 200} @ https://user:{toy.PASSWORD}@host")
    assert toy.PASSWORD[-5:] not in caught.value.message
