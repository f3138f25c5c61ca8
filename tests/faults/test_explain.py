"""cases/logs.json holds excerpts of public reports, real output of uv and pip, and a few composed logs.

A case with no source is composed. The labels are model-labelled, and user names in paths are `me`.
"""

import json
import re
import textwrap
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfmetal_setup.errors import UsageError
from tfmetal_setup.faults import catalogue, rules
from tfmetal_setup.faults.explain import Log, explain

CASES = json.loads((Path(__file__).parents[1] / "cases" / "logs.json").read_text(encoding="utf-8"))
HARMLESS = "I tensorflow/core/grappler] Plugin optimizer for device_type GPU is enabled."
TWICE = 'INTERNAL: platform is already registered with name: "METAL"'
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 3, in <module>\n'
PACKAGES = '  File "/env/lib/python3.11/site-packages'
PLUGIN = (
    "NotFoundError: dlopen({}/lib/python3.11/site-packages/tensorflow-plugins/libmetal_plugin.dylib, 6): "
)
PLUGIN += "Symbol not found: _TF_GetInputPropertiesList"


def ids(log):
    return [found.id for found in explain(log)]


def hard_wrap(log, width):
    return "\n".join(re.findall(f".{{1,{width}}}", log))


def notebook(*outputs, source=""):
    return json.dumps({"cells": [{"cell_type": "code", "source": [source], "outputs": outputs}]}, indent=1)


LAYOUTS = {
    "hard wraps": lambda log: hard_wrap(log, 23),
    "a box": lambda log: "\n".join(f"│ {line:40} │" for line in textwrap.wrap(log, 40)),
    "colours": lambda log: re.sub(r"\w+", "\x1b[1;38;5;28m\\g<0>\x1b(B\x1b[0m", log),
    "CRLF after a progress bar": lambda log: "\ufeff" + " 1/9 ━━━\b\b\r" * 9 + log.replace("\n", "\r\n"),
    "reprex": lambda log: textwrap.indent(hard_wrap(log, 70), "#> "),
    "a word processor": lambda log: log.replace("'", "\u2019").replace(" ", "\xa0"),
    "a notebook": lambda log: notebook({"output_type": "stream", "text": log.splitlines(keepends=True)}),
    "a long log": lambda log: "step\n" * 1300 + log,
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["fault"])
def test_each_log_gets_its_fault_first_in_any_layout(case):
    first, *rest = explain(case["log"])
    assert first.id == case["fault"]
    assert {found.id for found in rest} <= {"harmless"}
    assert "".join(first.quote.split()).split("****")[0] in "".join(case["log"].split())
    assert first.quote
    advice = first.cause + first.fix
    assert all(words in advice for words in case.get("advises", []))
    assert not any(words in advice for words in case.get("avoids", []))
    for name, layout in LAYOUTS.items():
        if name == "a long log" and case.get("alone"):  # a long log of ours would name Python or TensorFlow
            assert ids(layout(case["log"])) == ["not-recognised"]
        else:
            assert [found.cause for found in explain(layout(case["log"]))][:1] == [first.cause], name


def test_every_fault_with_a_pattern_has_a_sample():
    with_pattern = {id for id, fault in catalogue().items() if fault.patterns}
    assert {case["fault"] for case in CASES} == with_pattern | {rule.fault for rule in rules()}


def test_every_rule_decides_a_sample():
    deciding = {Log(case["log"].encode()).matches()[0].pattern for case in CASES}
    assert [rule.shows or rule.says for rule in rules() if rule not in deciding] == []


@pytest.mark.parametrize(
    "log",
    ["", "Epoch 1/5\nloss: 0.3 - mean_absolute_error: nan", "Test error: 0.03, error rate 2%, 0 errors"],
)
def test_no_error_no_finding(log):
    assert explain(log) == ()


@pytest.mark.parametrize(
    "error", ["KeyError: 'label'", "12:00:01 ERROR could not open data.csv", "zsh: killed python train.py"]
)
def test_harmless_lines_never_hide_an_unknown_error(error):
    unknown, harmless = explain(f"{HARMLESS}\n{error}\n{HARMLESS}")
    assert (unknown.id, unknown.severity, unknown.quote) == ("not-recognised", "info", error)
    assert "tfmetal-setup doctor" in unknown.fix
    assert (harmless.id, harmless.severity, harmless.quote) == ("harmless", "info", HARMLESS)


@pytest.mark.parametrize(
    "failure",
    [
        "libc++abi: [METAL] Command buffer execution failed: (kIOGPUCommandBufferCallbackErrorHang)",
        "libc++abi: terminating due to uncaught exception of type c10::Error: no kernel\nzsh: abort python",
        "Using device: mps\nError: command buffer exited with error status.",
        "% python train.py --device mps\nTensorBoard: Start with 'tensorboard --logdir runs'\nzsh: bus error",
        "3 libtorch_cpu.dylib 0x01 at::native::mps::copy_cast_mps()\nzsh: segmentation fault python",
        "ggml_metal_graph_compute: command buffer 0 failed (kIOGPUCommandBufferCallbackErrorOutOfMemory)",
        f'{TRACEBACK}{PACKAGES}/mlx/nn/x.py", line 1, in f\nMemoryError: std::bad_alloc',
        f"{TRACEBACK}{PACKAGES}/torch/x.py\", line 1\nAttributeError: 'SGD' object has no attribute 'build'",
        f'{TRACEBACK}{PACKAGES}/jax/x.py", line 1, in f\nValueError: numpy.dtype size changed',
    ],
    ids=lambda failure: failure[-40:],
)
def test_another_frameworks_failure_is_never_tensorflows_even_where_that_is_imported(failure):
    assert ids(failure) == ["not-recognised"]
    assert ids(f"Metal device set to: Apple M1\n{HARMLESS}\n{failure}") == ["not-recognised"]


def test_a_warning_does_not_hide_an_unknown_error():
    log = "WARNING:absl:`tf.keras.optimizers.Adam` runs slowly on M1/M2 Macs\nValueError: bad shape"
    assert [(found.id, found.severity) for found in explain(log)] == [
        ("not-recognised", "info"),
        ("legacy-optimizer", "warning"),
    ]


def test_separate_faults_are_both_reported_and_the_crash_that_follows_is_not():
    log = f"TypeError: Descriptors cannot be created directly.\n{TWICE}\nzsh: abort python"
    assert ids(log) == ["plugin-registered-twice", "protobuf-mismatch"]


def test_an_error_that_the_program_survived_does_not_hide_the_one_that_ended_it():
    survived = f"{HARMLESS}\nAttributeError: 'MessageFactory' object has no attribute 'GetPrototype'\n"
    ended = TRACEBACK + "KeyError: 'age'"
    assert [(found.id, found.severity) for found in explain(survived + ended)][:2] == [
        ("not-recognised", "info"),
        ("protobuf-mismatch", "warning"),
    ]
    assert explain(survived + TRACEBACK + survived)[0].severity == "error"


def test_only_the_last_failure_and_its_chain_are_judged_by_structure():
    first = TRACEBACK + "AttributeError: module 'tensorflow' has no attribute 'Session'\n"
    last = TRACEBACK + "RuntimeError: could not start"
    chained = "\nDuring handling of the above exception, another exception occurred:\n\n"
    assert ids(first + chained + last) == ["tensorflow-1-code"]
    assert ids(first + "retrying\n" + last) == ["not-recognised"]


@pytest.mark.parametrize(
    "aftermath",
    [
        f"Exception ignored in: <function Pool.__del__ at 0x1>\n{TRACEBACK}TypeError: not callable\n",
        f"Error in atexit._run_exitfuncs:\n{TRACEBACK}OSError: Bad file descriptor\n",
        f"{TRACEBACK}subprocess.CalledProcessError: Command 'job' returned non-zero exit status 1.\n",
    ],
)
def test_a_traceback_that_follows_from_the_failure_does_not_hide_it(aftermath):
    failure = TRACEBACK + "AttributeError: module 'tensorflow' has no attribute 'Session'\n"
    assert ids(failure + aftermath * 2) == ["tensorflow-1-code"]
    assert ids(aftermath) == ["not-recognised"]


@pytest.mark.parametrize(
    ("trainings", "climbs"),
    [
        ([[0.9, 0.4, 0.5, 0.7, 1.1]], True),
        ([[0.9, 0.4, 0.3, 0.2, 0.1]], False),
        ([[0.9, 0.4, 0.41, 0.42, 0.43]], False),
        ([[0.9, 0.1, 0.5, 0.3, 0.6]], False),
        ([[0.1, 0.2], [0.5, 0.9]], False),
    ],
)
def test_a_loss_climbs_only_if_it_rises_steadily_and_far_in_one_training(trainings, climbs):
    log = ""
    for losses in trainings:
        for epoch, loss in enumerate(losses, 1):
            log += f"Epoch {epoch}/9\n1/2 - loss: 0.0100\r2/2 - loss: {loss:.4f} - val_loss: {epoch}.0000\n"
    assert ids(log) == (["not-recognised"] if climbs else [])


@pytest.mark.parametrize(
    "frame",
    [
        'File "[{0}/__init__.py](https://file+.vscode-resource.example{0}/__init__.py)", line 5, in <module>',
        "[{0}/__init__.py](https://localhost:8080/#) in <module>",
        '{{"stack": "File \\u001b[0;32m{0}/\\u001b[1m__init__.py:5\\u001b[0m\\nin <module>',
        'File "{0}/**init**.py", line 5, in from tensorflow.python.tools import module_util',
    ],
)
def test_a_frame_is_read_after_an_editor_or_markdown_has_changed_it(frame):
    log = TRACEBACK + frame.format("/env/lib/python3.9/site-packages/tensorflow")
    assert ids(log + "\nTypeError: unhashable type: 'list'") == ["dependency-conflict"]


def test_a_message_in_the_source_that_ipython_shows_was_not_printed():
    listing = (
        '    298     filterwarnings("ignore", message="numpy.ndarray size changed")\n'
        "--> 299     load(name)\n"
        "    300 \n"
        '    301     raise TypeError("Descriptors cannot be created directly")\n'
    )
    assert ids(listing + "\nKeyError: 'age'") == ["not-recognised"]
    assert ids(listing + "\nValueError: numpy.ndarray size changed") == ["numpy-mismatch"]


def test_the_halves_of_a_phrase_must_be_close():
    far = "libmetal_plugin.dylib, 6\n" + "step\n" * 100 + "ImportError: Symbol not found: _ERR_new\n"
    assert ids(far) == ["not-recognised"]
    assert ids(far * 3 + PLUGIN.format("/env")) == ["plugin-mismatch"]


@pytest.mark.parametrize(
    ("log", "env"),
    [
        (PLUGIN.format("/Users/me/My Project/.venv"), "'/Users/me/My Project/.venv'"),
        (hard_wrap(PLUGIN.format("/Users/me/project/.venv"), 30), "/Users/me/project/.venv"),
        (PLUGIN.format("/Users/me/$x;y"), "'/Users/me/$x;y'"),
        (PLUGIN.format("/opt/homebrew"), "/opt/homebrew/bin/python3.11"),
        (PLUGIN.format("/Users/.../env"), "ENV"),
        (PLUGIN.format("/Users/me/.local"), "ENV"),
        ('File "/old/lib/python3.9/site-packages/a.py"\n' + PLUGIN.format("/new"), "/new"),
        ("File ~/envs/tf/lib/python3.9/site-packages/keras/a.py:3\nKeyError: 1", "~/envs/tf"),
        ("Error: no\nsearched for 'tensorflow' package:\n /Users/me/r/bin/python3.8", "/Users/me/r"),
        ("/half/lib/python3.9/site-packages/a.py\nKeyError: 1", "ENV"),
    ],
)
def test_the_fix_names_the_environment_in_the_log(log, env):
    assert re.search(f"doctor {re.escape(env)}( --fix)?`", explain(log)[0].fix)


@pytest.mark.parametrize(
    ("env", "is_shared"),
    [
        *(("/Users/me/.venv", False), ("/Users/me/miniforge3/envs/tf", False)),
        *(("/Users/me/miniforge3", True), ("/opt/homebrew", True)),
    ],
)
def test_add_is_not_advised_where_it_would_refuse(env, is_shared):
    frame = f'File "{env}/lib/python3.11/site-packages/deepface/a.py", line 1\n'
    (found,) = explain(frame + "ModuleNotFoundError: No module named 'tf_keras'")
    assert ("create NEW_ENV --with tf-keras" if is_shared else f"add {env} tf-keras") in found.fix


def test_the_quote_is_the_line_relied_on():
    for padding in range(65_500, 65_540, 3):  # across the edge of a block
        log = "é" * 10 + "\x1b[0m" * 5 + "x" * (padding - 40) + f"\r\x1b[31m{TWICE}\x1b[0m\r\nafter"
        assert explain(log)[0].quote == TWICE


def test_a_quote_keeps_its_words_apart():
    assert explain("KeyError:\xa0no\tlabel")[0].quote == "KeyError: no label"


def test_a_quote_is_short_and_cannot_drive_the_terminal():
    (found,) = explain("x " * 99_999 + f"\x1b]0;title\x07\x9b2J\u202e\x00{TWICE}" + " y" * 99_999)
    assert TWICE in found.quote
    assert found.quote.isprintable()
    assert len(found.quote) < 500


@pytest.mark.parametrize("width", [*range(20, 90, 3), 1000])
def test_a_quote_holds_no_credentials_wherever_the_line_wraps(width):
    log = "Failed to fetch: error sending request for url (https://me:QQQQQQQQ@mirror.example/a?key=ZZZZZZZZ)"
    (found,) = explain(hard_wrap(log, width))
    assert found.id == "index-unreachable"
    assert not set("QZ") & set(found.quote)


def test_a_notebook_is_judged_by_its_outputs_alone():
    source = "# fixes ModuleNotFoundError: No module named 'tensorflow'"
    image = {"output_type": "display_data", "data": {"image/png": "Error:", "text/plain": ["<Figure>"]}}
    error = {
        "output_type": "error",
        "ename": "InternalError",
        "evalue": TWICE,
        "traceback": ["\x1b[0;31m---"],
    }
    assert ids(notebook(image, source=source)) == []
    assert ids("\ufeff" + notebook(image, error, source=source)) == ["plugin-registered-twice"]


@pytest.mark.parametrize("damaged", [notebook()[:-5], notebook({"output_type": "stream", "text": [1]})])
def test_a_damaged_notebook_is_refused(damaged):
    with pytest.raises(UsageError, match="notebook is damaged"):
        explain(damaged)


def test_a_log_of_json_lines_is_not_a_notebook():
    assert ids(f'{{"metadata": 1}}\n{json.dumps({"message": TWICE})}') == ["plugin-registered-twice"]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.binary(), st.binary())
def test_bytes_around_a_line_do_not_hide_it(before, after):
    first = Log(before + f"\n{TWICE}\n".encode() + after).matches()[0].finding
    assert (first.id, first.quote) == ("plugin-registered-twice", TWICE)
