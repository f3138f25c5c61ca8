"""What users stored or parse keeps its meaning. tests/golden holds what earlier releases wrote."""

import json
import shutil
from pathlib import Path

import pytest

from support import GOLDEN, cli_json, uv
from tfmetal_setup import matrix
from tfmetal_setup.environment import origins, ownership, receipt

MAC = ["--macos", "15.6", "--chip", "M1"]
BUILT_IN = ["--matrix", matrix.BUILT_IN, "--python", "3.11"]
# Tables whose keys are data, such as packages' names.
OPEN_TABLES = {"packages", "rejected", "builds", "devices"}


def key_paths(value, path=""):
    """Every key in a JSON value, with its type, as in `stack.id: str`."""
    if isinstance(value, list):
        return {key for item in value for key in key_paths(item, f"{path}[]")}
    if not isinstance(value, dict):
        return {path} if value is None else {path, f"{path}: {type(value).__name__}"}
    is_open = path.rpartition(".")[2] in OPEN_TABLES or path == "stacks[].evidence"
    names = {name: f"{path}.{'*' if is_open else name}".lstrip(".") for name in value}
    return {*names.values(), *(key for name in value for key in key_paths(value[name], names[name]))}


def run_every_command():
    """Toy packages fail their checks, which is how each kind of failure gets its turn."""
    outputs = {
        "error": cli_json("plan", "--tensorflow", "1.15", status=3),
        "plan": cli_json("plan", *MAC, *BUILT_IN),
        "matrix": cli_json("matrix", *MAC, *BUILT_IN[:2]),
        "create, failing": cli_json("create", "env", status=1),
        "create": cli_json("create", "env", "--no-verify"),
        "add": cli_json("add", "env", "toy", "--no-verify"),
        "verify": cli_json("verify", "env", status=1),
        "bench": cli_json("bench", "env", "--seconds", "1", status=1),
        "explain": cli_json("explain", input="TypeError: Descriptors cannot not be created directly."),
        "export": cli_json("export", "-o", "out.txt"),
    }
    uv("pip", "install", "-p", "./env", "numpy==2.6.0")
    outputs["doctor"] = cli_json("doctor", "env", "--dry-run", status=1)
    outputs["doctor, failing"] = cli_json("doctor", "env", "--fix", status=1)
    return {command: sorted(key_paths(output)) for command, output in outputs.items()}


@pytest.mark.usefixtures("index")
def test_every_released_json_key_is_still_printed():
    released = json.loads((GOLDEN / "json-keys.json").read_text())
    today = run_every_command()
    lost = {command: set(keys) - set(today[command]) for command, keys in released.items()}
    assert lost == {command: set() for command in released}


@pytest.mark.parametrize("folder", ["0.1.0", "0.2.0/env", "0.3.0/env"])
def test_a_released_receipt_opens_and_is_written_back_whole(cwd, folder):
    shutil.copy(GOLDEN / folder / receipt.NAME, cwd)
    stored = json.loads(Path(receipt.NAME).read_text())
    receipt.write(cwd, receipt.read(cwd))
    rewritten = json.loads(Path(receipt.NAME).read_text())
    assert {key: rewritten[key] for key in stored} == stored


def test_a_record_of_origins_with_a_later_releases_key_still_names_the_private_packages(cwd):
    Path(origins.NAME).write_text(json.dumps({"origins": {"acme": "--find-links file:///w"}, "later": 1}))
    assert origins.read(cwd).origins == {"acme": "--find-links file:///w"}


def test_released_records_of_origins_and_of_written_files_open():
    env = GOLDEN / "0.3.0/env"
    assert origins.read(env).origins == {"acme": "--extra-index-url http://127.0.0.1:39113/simple"}
    assert origins.read(env).markers == {"toy": 'python_version >= "3"'}
    assert "bin/activate" in ownership.written(env)
    env = GOLDEN / "0.2.0/env"
    assert ownership.is_replaceable(env, ownership.CONSTRAINTS, ownership.written(env))


def test_a_released_matrix_opens_and_plans():
    team = GOLDEN / "0.1.0/team" / "compat_matrix.toml"
    assert len(matrix.load(team).stacks) == 14
    data = cli_json("plan", *MAC, "--matrix", team)
    assert (data["stack"]["id"], data["stack"]["packages"]["tensorflow-metal"]) == ("2.18", "1.2.0")
    assert {"fusion-off", "xla-off"} <= set(data["cures"])
    assert "links" in data["evidence"]["levels"]
