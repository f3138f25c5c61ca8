import contextlib
import os
import pickle
import shlex
import subprocess
import sys

import pytest

import tfmetal_setup
import toy_team
from support import MATRIX, TOOL, cli, cli_json, record_cures
from tfmetal_setup import environment
from tfmetal_setup.cli.tool import tool
from tfmetal_setup.redaction import redact


def parsed(name, *arguments):
    with tool.commands[name].make_context(name, list(arguments), tool.make_context("tool", [])) as context:
        return context.params


@pytest.mark.parametrize("name", tool.commands)
def test_every_command_has_examples_that_parse(name, cwd):
    (cwd / "error.log").touch()
    (cwd / "notebook.ipynb").touch()
    examples = cli(name, "--help").stdout.partition("Examples:")[2].strip().splitlines()
    assert examples
    for example in examples:
        parsed(*shlex.split(example.partition("tfmetal-setup ")[2]))


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["create"], 2),
        (["plan", "--keras", "4"], 2),
        (["plan", "--matrix", "none.toml"], 2),
        (["plan", "--tensorflow", "1.15"], 3),
        (["verify", "nowhere"], 2),
        (["verify", ".", "--timeout", "0"], 2),
        (["doctor", "nowhere"], 2),
        (["doctor", "--fix"], 2),
        (["explain", "none.log"], 2),
        (["add", "nowhere", "six"], 2),
        (["bench", "nowhere"], 2),
        (["upgrade", "nowhere"], 2),
        (["export", "-o", "no/such/folder.txt"], 2),
    ],
)
def test_a_failure_is_one_json_object_with_a_next_step(cwd, arguments, status):
    error = cli_json(*arguments, status=status)["error"]
    assert all(error[key] for key in ("code", "message", "hint"))
    assert cli(*arguments, status=status).stdout == ""
    assert not os.listdir()


def test_plan_and_matrix():
    data = cli_json("plan", "--macos", "15.6", "--chip", "M1 Ultra")
    assert (data["stack"]["id"], data["stack"]["device"], data["stack"]["python"]) == ("2.18", "gpu", "3.11")
    assert data["stack"]["packages"]["tensorflow-metal"] == "1.2.0"
    assert {stack["id"] for stack in cli_json("matrix")["stacks"]} == {stack.id for stack in MATRIX.stacks}
    assert all(str(stack.tensorflow) in cli("matrix", "-v").stdout for stack in MATRIX.stacks)


def test_the_answer_comes_first_and_fits_a_screen():
    mac = ("--chip", "M5")
    short, long = (cli("plan", *mac, "--with", "pandas", *more).stdout for more in ([], ["-v"]))
    assert short.startswith("TensorFlow 2.18 on the GPU")
    assert short.index("pandas") < short.index("Guard")
    assert ("ReLU" in short, "ReLU" in long, len(short.splitlines()) <= 24) == (False, True, True)

    table = cli("matrix", *mac).stdout
    assert ("linux" in table, len(table.splitlines()) <= 24) == (False, True)
    assert "imports resolve" in table  # the legend
    assert "2.18" not in cli("matrix", "--macos", "14", "--chip", "intel-amd").stdout


def test_plan_says_when_a_teammates_mac_gets_another_release():
    said = cli("plan", "--macos", "14", "--chip", "intel-amd", "--with", "tensorflow").stdout
    assert "Apple silicon gets TensorFlow 2.18 with Keras 3" in said


def test_the_quick_commands_open_no_socket_and_start_no_installer():
    code = """
import sys
sys.addaudithook(lambda event, _: event.startswith("socket.") and sys.exit(event))
from tfmetal_setup.cli.tool import tool
tool(["plan", "--macos", "15", "--chip", "M1"], standalone_mode=False)
tool(["matrix"], standalone_mode=False)
assert not {"uv", "rich", "tomlkit", "tensorflow"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_explain_reads_standard_input():
    log = "\x1b[31mTypeError: Descriptors cannot not be created directly.\x1b[0m"
    assert cli_json("explain", input=log)["findings"][0]["id"] == "protobuf-mismatch"
    assert "doctor" in cli("explain", input="KeyError: 'age'").stdout


def test_a_users_text_reaches_the_terminal_as_text():
    errors = cli(
        "plan", "--matrix", "\x1b]0;x\x07[bold]é", status=2, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    ).stderr
    assert "\\x1b]0;x\\x07[bold]" in errors


def test_the_shell_completes_commands_and_options():
    def complete(words):
        variables = {
            "_TFMETAL_SETUP_COMPLETE": "bash_complete",
            "COMP_WORDS": words,
            "COMP_CWORD": str(words.count(" ")),
        }
        return cli(env=os.environ | variables).stdout.split()

    assert complete("tfmetal-setup cr") == ["plain,create"]
    assert complete("tfmetal-setup create --device g") == ["plain,gpu"]


def test_an_error_can_come_back_from_another_process():
    error = tfmetal_setup.UsageError("bad-request", "No.", "Try this.")
    error.details["findings"] = ()
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), vars(copy)) == (type(error), vars(error))


def test_every_name_of_the_api_loads():
    assert all(callable(getattr(tfmetal_setup, name)) for name in tfmetal_setup.__all__)
    with pytest.raises(tfmetal_setup.UsageError, match="did you mean tensorflow"):
        tfmetal_setup.plan(tensorflw="2.9")


@pytest.mark.parametrize(
    "address",
    ["https://u:SECRET@h/x", "https://SECRET@h", "git+ssh://u:p@SECRET@h/x", "https://h/x.whl?sig=SECRET"],
)
def test_secrets_in_addresses_are_hidden(address):
    assert "SECRET" not in redact(f"Failed to fetch `{address}` (401)")


@pytest.mark.parametrize("name", ["create", "add", "upgrade"])
def test_the_checks_run_unless_they_are_turned_off(name):
    """Some releases of click invert a flag that defaults to true. `make lowest` runs this on one."""
    arguments = ["env", "six"] if name == "add" else ["env"]
    assert parsed(name, *arguments)["verify"] is True
    assert parsed(name, *arguments, "--no-verify")["verify"] is False


def test_the_settings_decide_on_a_kernel_unless_a_flag_does():
    flags = ([], ["--kernel"], ["--no-kernel"])
    assert [parsed("create", "env", *each)["kernel"] for each in flags] == [None, True, False]


@pytest.mark.parametrize("device", ["GPU", "metal", 1])
def test_python_refuses_a_device_that_the_command_line_would(device):
    with pytest.raises(tfmetal_setup.UsageError, match="device"):
        tfmetal_setup.verify(sys.prefix, device=device)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="only Linux has /dev/full")
@pytest.mark.parametrize(
    ("command", "status"), [("plan --json >/dev/full", 4), ("plan --keras 4 2>/dev/full", 2)]
)
def test_a_full_output_ends_with_the_right_status(command, status):
    done = subprocess.run(f"{shlex.join(TOOL)} {command}", shell=True, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False)


PROGRESS = """
from tfmetal_setup.cli.output import progress
from tfmetal_setup.util.logs import logger
logger.addHandler(progress)
logger.info("Installing")
logger.debug("", extra={"done": 20e6, "total": 80e6, "unit": "bytes"})
logger.info("Checking")
logger.debug("", extra={"done": 3, "total": 24})
progress.stop()
"""


def test_progress_is_a_bar_on_a_terminal_and_plain_lines_in_a_pipe():
    command = [sys.executable, "-c", PROGRESS]
    assert subprocess.run(command, capture_output=True, text=True).stderr == "Installing\nChecking\n"
    screen, terminal = os.openpty()
    written = b""
    # A terminal must be read while it is written to: on macOS it holds only 1,024 bytes.
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"}):
        os.close(terminal)
        with contextlib.suppress(OSError):  # Linux ends the output with an error
            while piece := os.read(screen, 1024):
                written += piece
    os.close(screen)
    shown = written.decode()
    assert "20 of 80 MB downloaded" in shown
    assert "3 of 24 checks done" in shown


@toy_team.needs_plugin
def test_create_names_the_ops_that_the_checks_moved_to_the_cpu(index, monkeypatch):
    toy_team.set_up(index, monkeypatch)
    checks = toy_team.fake_checks(monkeypatch)
    checks.meanwhile = lambda: record_cures(environment.find("env"), ["cpu:Tanh", "cpu:TanhGrad"])
    assert "On the CPU  Tanh, TanhGrad, which this GPU gets wrong" in cli("create", "env").stdout


def test_a_long_note_is_wrapped_in_a_pipe_too():
    lines = cli("plan", "--chip", "M5", "--tensorflow", "latest").stdout.splitlines()
    assert any(line.startswith("  Note ") for line in lines)
    assert max(map(len, lines)) <= 100
