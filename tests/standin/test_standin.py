"""The stand-in is right until a fault is switched on, and places ops as Apple's plugin does."""

import json
import shutil
from pathlib import Path

import pytest

import standin
import tfmetal_setup
from support import needs_standin
from tfmetal_setup import matrix
from tfmetal_setup.util import process

FOLDER = Path(standin.__file__).parent


@needs_standin
@pytest.mark.slow
@pytest.mark.parametrize(("stack", "faults"), [("2.18", ""), ("2.10", "old-macos")])
def test_each_fault_spoils_an_experiment_that_is_right_without_it(make_twin, tmp_path, stack, faults):
    env = make_twin(stack)
    standin.install(env, "1.2.0")
    probe = shutil.copy(FOLDER / "probe.py", tmp_path)  # away from the sources, which it must not import
    done = process.run(
        [env / "bin/python", probe], env=process.clean_environment() | {"STANDIN_FAULTS": faults}
    )
    assert done.returncode == 0, done.stderr[-3000:]
    results = json.loads(done.stdout)

    assert len(results["experiments"]) > 10
    for name, (sound, faulty) in results["experiments"].items():
        assert (sound, faulty) == ("right", "wrong"), name
    assert results["placed"] == {
        "Sigmoid float32": True,
        "Sigmoid float64": False,
        "Pack": True,
        "Elu": False,
        "StatelessRandomUniform": not faults,
    }


def test_every_fault_of_a_release_is_probed_and_described():
    for name in {*standin.faults_of("0.5.0"), *standin.faults_of("1.2.0")}:
        assert f"`{name}`" in (FOLDER / "README.md").read_text()
        assert name == "mac-xla-error" or f'@experiment("{name}")' in (FOLDER / "probe.py").read_text()


@needs_standin
@pytest.mark.slow
def test_linux_with_the_standin_gets_the_faults_of_apple_silicon(gpu_matrix):
    for stack in matrix.load(gpu_matrix).stacks:
        if stack.builds["apple-silicon"].plugin:
            options = {"tensorflow": stack.id, "device": "gpu", "matrix": gpu_matrix}
            on_linux = tfmetal_setup.plan(**options)
            on_a_mac = tfmetal_setup.plan(macos="26", chip="M1", **options)
            assert on_linux.cures == on_a_mac.cures
            assert {fault.id for fault in on_linux.faults} == {fault.id for fault in on_a_mac.faults}
