import datetime
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version

from support import MATRIX
from tfmetal_setup import NoStackError, UsageError, plan
from tfmetal_setup.errors import ConflictError
from tfmetal_setup.machine import Machine, describe
from tfmetal_setup.matrix import NoGpu, When
from tfmetal_setup.planning import requirements
from tfmetal_setup.planning.choice import choose, exactly, first_fitting
from tfmetal_setup.planning.request import Request, releases


@pytest.mark.parametrize(
    ("macos", "chip", "options", "expected"),
    [
        ("15", "M1", {}, "tensorflow 2.18.1 1.2.0 3.11"),
        ("15", "M1", {"keras": 2}, "tensorflow 2.15.1 1.2.0 3.11"),
        ("15", "M1", {"tensorflow": "2.9"}, "tensorflow-macos 2.9.0 0.5.0 3.10"),
        ("15", "M1", {"tensorflow": "2.13"}, "tensorflow-macos 2.13.1 1.1.0 3.11"),
        ("15", "M1", {"tensorflow": ">=2.16,<2.18"}, "tensorflow 2.17.1 1.2.0 3.11"),
        ("15", "M1", {"tensorflow": "2.19.1", "python": "3.12"}, "tensorflow 2.19.1 1.2.0 3.12"),
        ("15", "M1", {"tensorflow": "latest"}, "tensorflow 2.22.1 1.2.0 3.11"),
        ("15", "M1", {"tensorflow": "latest", "keras": 2}, "tensorflow 2.15.1 1.2.0 3.11"),
        ("15", "M1", {"python": "3.13"}, "tensorflow 2.22.1 1.2.0 3.13"),
        ("15", "M1", {"python": "3.8"}, "tensorflow-macos 2.10.0 0.6.0 3.8"),
        ("15", "M1", {"device": "cpu", "tensorflow": "2.18"}, "tensorflow 2.18.1 None 3.11"),
        ("15", "M1", {"packages": ["numpy<2"]}, "tensorflow 2.17.1 1.2.0 3.11"),
        ("15", "M1", {"packages": ["keras<3"]}, "tensorflow 2.15.1 1.2.0 3.11"),
        ("15", "M1", {"packages": ["tensorflow-probability==0.23.0"]}, "tensorflow 2.15.1 1.2.0 3.11"),
        ("12.0", "M1", {}, "tensorflow 2.22.1 None 3.11"),
        ("14", "intel-amd", {}, "tensorflow 2.13.1 1.0.0 3.11"),
        ("13.7", "intel-amd", {}, "tensorflow-macos 2.12.0 0.8.0 3.11"),
        ("14", "intel-amd", {"keras": 3}, "tensorflow 2.16.2 None 3.11"),
        ("14", "intel", {}, "tensorflow 2.16.2 None 3.11"),
    ],
)
def test_the_choice(macos, chip, options, expected):
    found = plan(macos=macos, chip=chip, **options)
    (name,) = found.packages.keys() & set(MATRIX.distributions)
    plugin = found.bridge.plugin_version if found.bridge else found.packages.get("tensorflow-metal")
    assert f"{name} {found.packages[name]} {plugin} {found.python}" == expected
    assert (found.device == "gpu") == (plugin is not None)
    assert any("No Mac is known to have run" in note for note in found.notes) == bool(found.bridge)


@pytest.mark.parametrize(
    ("chip", "options", "hint"),
    [
        ("M1", {"tensorflow": "2.21", "device": "gpu"}, "--tensorflow 2.22"),
        ("intel-amd", {"keras": 3, "device": "gpu"}, "2.13.1"),
        ("intel", {"device": "gpu"}, "--device cpu"),
        ("intel", {"tensorflow": "2.18"}, "--tensorflow 2.16"),
        ("M1", {"tensorflow": "2.7"}, "Keras 2: --tensorflow 2.9"),
        ("M1", {"tensorflow": "2.18.0"}, "--tensorflow 2.18"),
        ("M1", {"tensorflow": "2.18", "keras": 2}, "--tensorflow 2.18 --keras 3"),
        ("M1", {"keras": 2, "packages": ["keras-hub"]}, "--tensorflow 2.18 --keras 3"),
        ("M1", {"tensorflow": "2.18", "python": "3.13"}, "--tensorflow 2.18 --python 3.11"),
        ("M1", {"tensorflow": "2.18", "packages": ["numpy<2"]}, "--tensorflow 2.17"),
        ("M1", {"packages": ["numpy<1"]}, "2.18.1, with Keras 3, but it holds numpy"),
    ],
)
def test_no_fit_names_the_way_out(chip, options, hint):
    with pytest.raises(NoStackError) as caught:
        plan(macos="15", chip=chip, **options)
    assert hint in caught.value.hint


@pytest.mark.parametrize("text", ["newest", "2.x", ">=", "2.18; rm -rf"])
def test_a_bad_version_is_bad_usage(text):
    with pytest.raises(UsageError):
        plan(tensorflow=text)


def test_a_rule_can_name_a_chip():
    matrix = replace(MATRIX, no_gpu=(NoGpu("it melts", when=When(chip="M2*", tensorflow=releases("2.18"))),))
    assert choose(describe("15", "M1"), Request(), matrix).stack.id == "2.18"
    choice = choose(describe("15", "M2 Max"), Request(), matrix)
    assert (choice.stack.id, choice.device) == ("2.19", "gpu")


@pytest.mark.parametrize(("age", "notes"), [(30, 0), (200, 1)])
def test_latest_owns_up_to_an_old_matrix(age, notes):
    matrix = replace(MATRIX, updated=datetime.date.today() - datetime.timedelta(age))
    assert len(choose(Machine("linux"), Request("latest"), matrix).notes) == notes


macs = st.builds(
    Machine,
    st.sampled_from(["apple-silicon", "intel-amd", "intel"]),
    st.sampled_from(["11.7", "12.0", "12.1", "13.7", "14.0", "15.6", "26.0", "27.1", "30"]).map(Version),
    st.sampled_from(["M1", "M3 Pro", "M8"]),
    virtual=st.sampled_from([False, False, False, True]),
)
machines = macs | macs | st.builds(Machine, st.sampled_from(["linux", "linux-arm"]))
requests = st.builds(
    Request,
    st.none() | st.sampled_from(["latest", ">=2.12,<2.17", "<2.12", *(stack.id for stack in MATRIX.stacks)]),
    st.sampled_from([None, None, 2, 3]),
    st.none() | st.sampled_from(["3.8", "3.9", "3.10", "3.11", "3.12", "3.13"]).map(Version),
    st.sampled_from(["auto", "auto", "gpu", "cpu"]),
)


def attempt(machine, request):
    try:
        return choose(machine, request, MATRIX)
    except NoStackError:
        return None


@given(machines, requests)
def test_a_choice_honours_the_request_and_the_machine(machine, request):
    if choice := attempt(machine, request):
        stack, build = choice.stack, choice.stack.builds[machine.platform]
        assert stack.tensorflow in releases(request.tensorflow)
        assert request.keras in (None, stack.keras)
        assert request.python in (None, *choice.pythons[:1])
        assert request.device in ("auto", choice.device)
        assert not machine.macos or machine.macos >= build.macos
        assert set(choice.rejected) == {s.id for s in MATRIX.stacks if s.tensorflow > stack.tensorflow}
        assert all(choice.rejected.values())
        if choice.device == "gpu":
            assert build.plugin
            assert machine.macos >= Version("12.1")
            assert not machine.virtual
            assert machine.kind != "intel"
        else:
            assert "CPU" in choice.reason


@given(machines, requests, st.sampled_from([[], ["numpy<2"], ["keras-hub"], ["tensorflow-addons"]]))
def test_the_options_that_a_refusal_names_give_a_plan(machine, request, packages):
    request = replace(request, packages=requirements.read(packages, []))
    try:
        choose(machine, request, MATRIX)
    except NoStackError as error:
        kinds = {"tensorflow": str, "keras": int, "python": Version, "device": str}
        options = {name: kinds[name](value) for name, value in re.findall(r"--(\w+) ([\w.]*\w)", error.hint)}
        assert options or packages
        assert not options or attempt(machine, replace(request, **options))


@given(machines, requests)
def test_auto_takes_the_gpu_exactly_when_it_can_be_had(machine, request):
    auto, gpu, cpu = (attempt(machine, replace(request, device=device)) for device in ("auto", "gpu", "cpu"))
    assert (auto is None) == (cpu is None)
    assert auto is None or (auto.stack, auto.device) == ((gpu.stack, "gpu") if gpu else (cpu.stack, "cpu"))


@given(machines, requests)
def test_asking_for_what_was_chosen_gives_it_again_with_a_whole_lock(machine, request):
    if choice := attempt(machine, request):
        again = exactly(machine, request, MATRIX, choice.stack.id, choice.device, choice.pythons[0])
        assert (again.stack, again.device) == (choice.stack, choice.device)
        assert {"pip", "numpy", "keras"} <= again.packages.keys()
        assert len(again.packages.keys() & set(MATRIX.distributions)) == 1


@pytest.mark.parametrize(
    ("macos", "chip", "options", "cause"),
    [
        ("12.0", "M1", {}, "Apple's plugin needs macOS 12.1"),
        ("14", "intel", {}, "Apple silicon or an AMD GPU"),
        ("15", "M1", {"tensorflow": "2.21"}, "it lacks the C functions"),
        (
            "15",
            "M1",
            {"tensorflow": "2.20"},
            "you asked for TensorFlow 2.20, and no release of Apple's plugin",
        ),
        ("14", "intel-amd", {"tensorflow": "latest"}, "you asked for the latest"),
        ("13.7", "intel-amd", {"tensorflow": "2.13"}, "built for macOS 14"),
        ("14", "intel-amd", {"keras": 3}, "you asked for Keras 3"),
        ("14", "intel-amd", {"packages": ["keras-hub"]}, "keras-hub cannot join it: it needs Keras 3"),
        ("14", "intel-amd", {"packages": ["numpy>=1.26"], "tensorflow": ">=2.13"}, "numpy>=1.26"),
        ("14", "intel-amd", {"file": "python>=3.12"}, "r.txt:1 asks for Python >=3.12"),
        ("15", "M1", {"file": "tensorflow==2.21.0"}, "r.txt:1 asks for tensorflow==2.21.0"),
        ("15", "M1", {"file": "tensorflow-cpu"}, "r.txt:1 asks for tensorflow-cpu"),
        ("14", "intel-amd", {"file": "keras==3.5.0"}, "r.txt:1 asks for keras==3.5.0"),
    ],
)
def test_the_reason_for_the_cpu_is_the_true_one(cwd, macos, chip, options, cause):
    options = dict(options)
    (cwd / "r.txt").write_text(options.pop("file", ""))
    found = plan(macos=macos, chip=chip, requirements=["r.txt"], **options)
    assert found.device == "cpu"
    assert cause in found.reason


def test_a_conflict_that_costs_the_gpu_is_given_as_the_reason():
    def attempt(each):
        if each.device == "gpu":
            raise ConflictError("conflict", "acme needs protobuf 6", "")
        return each

    found = first_fitting(describe("15", "M1"), Request(">=2.19"), MATRIX, attempt)
    assert found.device == "cpu"
    assert "On 2.19: acme needs protobuf 6" in found.reason
