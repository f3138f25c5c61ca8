"""`explain` with an environment, the tables of kernels, and a pipe."""

import json
import os
import signal
import subprocess

import pytest

from support import TOOL, cli, cli_json
from tfmetal_setup import machine
from tfmetal_setup.commands import doctor
from tfmetal_setup.commands.explain import explain, explain_bytes
from tfmetal_setup.errors import UsageError
from tfmetal_setup.faults import finding
from tfmetal_setup.faults.digest import MAX_BYTES

CRASH = "zsh: segmentation fault python train.py"
MUTEX = "libc++abi: terminating due to uncaught exception: system_error: mutex lock failed: Invalid argument"
TWICE = b'INTERNAL: platform is already registered with name: "METAL"'
MISMATCHED = {"tensorflow": "2.20.0", "tensorflow_metal": "1.2.0"}
SOUND = {"tensorflow": "2.20.0"}


@pytest.fixture
def sketch(cwd, monkeypatch):
    """Make the metadata of an environment on an M1, which is all that doctor reads."""
    mac = machine.describe("15", "M1")
    monkeypatch.setattr(doctor, "describe", lambda *arguments: mac)

    def make(packages):
        root = cwd / "env"
        site = root / "lib/python3.11/site-packages"
        files = {root / "pyvenv.cfg": "version = 3.11.1", root / "bin/python": ""}
        for name, version in packages.items():
            files[site / f"{name}-{version}.dist-info/METADATA"] = f"Name: {name}\nVersion: {version}\n"
        if "tensorflow" in packages:
            files[site / "tensorflow/__init__.py"] = ""
        if "tensorflow_metal" in packages:
            files[site / "tensorflow-plugins/libmetal_plugin.dylib"] = ""
        site.mkdir(parents=True)
        for path, text in files.items():
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        return root

    return make


def ids(log, **options):
    return [found.id for found in explain(log, **options)]


def in_environment(root):
    return f'  File "{root}/lib/python3.11/site-packages/keras/layer.py", line 3, in call\n'


@pytest.mark.parametrize(
    ("log", "symptom"), [(CRASH, "native-crash"), ("The kernel appears to have died.", "kernel-died")]
)
def test_the_environment_gives_the_cause_that_the_log_hides(sketch, log, symptom):
    env = sketch(MISMATCHED)
    cause, shown = explain(log, env=env)
    assert (cause.id, shown.id, shown.quote) == ("plugin-mismatch", symptom, log)
    assert f"doctor {env} --fix" in cause.fix
    assert ids(log) == [symptom]


def test_a_fault_that_doctor_sees_too_gains_its_versions(sketch):
    log = "dlopen(libmetal_plugin.dylib, 6): Symbol not found: _TF_GetInputPropertiesList"
    (found,) = explain(log, env=sketch(MISMATCHED))
    assert "TensorFlow 2.20.0 with tensorflow-metal 1.2.0" in found.cause
    assert found.quote == log


def test_the_programs_own_error_stays_first_and_silent_faults_follow(sketch):
    env = sketch({"tensorflow": "2.18.1", "tensorflow_metal": "1.2.0"})
    first, *rest = ids('  File "train.py", line 3, in <module>\nKeyError: 1', env=env)
    assert first == "not-recognised"
    assert "dropped-relu" in rest
    assert "dropped-relu" in ids("Epoch 1/1", env=env)


@pytest.mark.parametrize(("pyarrow", "fault"), [("21.0.0", "pyarrow-mutex"), ("24.0.0", "native-crash")])
def test_pyarrow_is_blamed_only_if_the_environment_has_an_old_one(sketch, pyarrow, fault):
    assert ids(MUTEX, env=sketch(SOUND | {"pyarrow": pyarrow})) == [fault]


def test_a_script_that_lost_its_python_is_explained_by_a_move(sketch, monkeypatch):
    diagnosis = doctor.Diagnosis(None, None, (finding("moved"),))
    monkeypatch.setattr(doctor, "doctor", lambda path: diagnosis)
    log = "zsh: env/bin/pip: bad interpreter: /old/env/bin/python: no such file or directory"
    assert ids(log, env=sketch(SOUND)) == ["moved", "dangling-interpreter"]


def test_tensorflow_that_is_there_and_not_found_means_another_python(sketch):
    env = sketch(SOUND)
    (found,) = explain("ModuleNotFoundError: No module named 'tensorflow'", env=env)
    assert f"Run it with {env}/bin/python" in found.fix


@pytest.mark.parametrize("variable", ["VIRTUAL_ENV", "CONDA_PREFIX"])
def test_the_active_environment_settles_only_its_own_logs(sketch, monkeypatch, variable):
    env = sketch(MISMATCHED)
    monkeypatch.setenv(variable, str(env))
    assert ids(CRASH)[0] == "plugin-mismatch"
    assert ids(in_environment(env) + CRASH)[0] == "plugin-mismatch"
    assert ids(in_environment(f"{env}-2") + CRASH) == ["native-crash"]
    assert ids(f"/Users/someone/train.py\n{CRASH}") == ["native-crash"]
    monkeypatch.setenv("HOME", str(env.parent))
    assert ids(in_environment("~/env") + CRASH)[0] == "plugin-mismatch"


def test_an_active_environment_that_is_gone_or_has_no_tensorflow_is_left_out(sketch, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", "gone")
    assert ids(CRASH) == ["native-crash"]
    monkeypatch.setenv("VIRTUAL_ENV", str(sketch({})))
    assert ids(CRASH) == ["native-crash"]


def test_a_wrong_environment_does_not_cost_the_findings(cwd):
    data = cli_json("explain", "--env", "gone", input=CRASH, status=2)
    assert data["error"]["code"] == "no-environment"
    assert data["findings"][0]["id"] == "native-crash"


def no_kernel(op, dtype):
    return (
        f"Metal device set to: M1\nNo registered '{op}' OpKernel for 'GPU' devices compatible: T={dtype}, x"
    )


@pytest.mark.parametrize(
    ("log", "detail"),
    [
        (no_kernel("Qr", "DT_FLOAT"), "(plugin 1.2.0 has no kernel for Qr)."),
        (no_kernel("MatMul", "DT_DOUBLE"), "(plugin 1.2.0 has no double kernel for MatMul)."),
        (no_kernel("MatMul", "DT_FLOAT"), "that this program uses."),
        (no_kernel("RngReadAndSkip", ""), "has a kernel for RngReadAndSkip, which older ones lack)."),
        (
            "Supported device types [CPU]. All available devices [/device:GPU:0, /device:CPU:0]. [Op:Qr]",
            "(plugin 1.2.0 has no kernel for Qr).",
        ),
        (
            "Cannot assign a device for operation a/ReadVariableOp: incompatible device 'device:GPU:0'\n"
            "supported_device_types_=[CPU] possible_devices_=[]\nReadVariableOp: GPU CPU \n"
            "ResourceSparseApplyAdagradV2: CPU \n_Arg: GPU CPU",
            "(plugin 1.2.0 has no kernel for ResourceSparseApplyAdagradV2).",
        ),
    ],
)
def test_an_op_that_cannot_be_placed_is_looked_up(log, detail):
    (found,) = explain(log)
    assert found.cause.endswith(detail)


def test_the_lookup_is_for_the_installed_plugin(sketch):
    env = sketch({"tensorflow": "2.13.0", "tensorflow_metal": "1.0.1"})
    (found,) = [each for each in explain(no_kernel("Qr", ""), env=env) if each.quote]
    assert "plugin 1.0.1 has no kernel for Qr" in found.cause


def test_a_log_must_be_text():
    with pytest.raises(UsageError, match="must be a string, not bytes"):
        explain(TWICE)


def test_a_file_past_the_limit_is_refused():
    with pytest.raises(UsageError, match="larger than 64 MB"):
        explain_bytes(bytes(MAX_BYTES + 1))


@pytest.mark.parametrize("harmless", ["", "Failed to get CPU frequency"])
def test_a_file_is_not_shown_and_no_error_is_not_called_sound(cwd, harmless):
    (cwd / "log").write_text(f"Epoch 1/1\n{harmless}")
    output = cli("explain", "log").stdout
    assert "Epoch" not in output
    assert "does not prove" in output


def start(*arguments):
    pipe = subprocess.PIPE
    return subprocess.Popen([*TOOL, "explain", *arguments], stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0)


def test_a_pipe_shows_output_as_it_comes_and_outlives_ctrl_c():
    bar = b"\r\x1b[32m1/9\x1b[0m \xff"
    with start() as process:
        process.stdin.write(bar)
        assert os.read(process.stdout.fileno(), 100) == bar
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGHUP)
        output, _ = process.communicate(TWICE)
    assert output.startswith(TWICE + b"\nerror: plugin-registered-twice\n")
    assert process.returncode == 0


def test_a_job_runs_past_the_limit_of_a_file_after_the_reader_has_gone():
    with start() as process:
        process.stdout.close()
        process.stdin.write(TWICE + b"\n")
        for _ in range(MAX_BYTES // 10**6 + 2):
            process.stdin.write(b"step".ljust(10**6))
        process.stdin.close()
        errors = process.stderr.read()
    assert errors.startswith(b"error: plugin-registered-twice\n")
    assert b"Pipe" not in errors
    assert process.returncode == 0


def test_with_json_the_job_shows_on_standard_error():
    done = cli("explain", "--json", input=CRASH)
    assert json.loads(done.stdout)["findings"][0]["id"] == "native-crash"
    assert done.stderr == f"{CRASH}\n"


def test_quiet_gives_the_findings_alone():
    assert cli("explain", "--quiet", input=f"Epoch 1\n{CRASH}").stdout.startswith("error: native-crash\n")


def test_a_closed_input_is_refused():
    done = subprocess.run(["sh", "-c", '"$@" <&-', "sh", *TOOL, "explain"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "Name a file" in done.stderr
