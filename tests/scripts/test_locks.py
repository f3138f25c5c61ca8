"""The locks agree with the matrix, and a twin stands for its Macs."""

import shutil
from dataclasses import replace

import pytest
from packaging.requirements import Requirement

import locks
from audits.common import oldest_machine
from support import MATRIX
from tfmetal_setup.install.team import Team
from tfmetal_setup.matrix import Cap, lock

STACKS = pytest.mark.parametrize("stack", MATRIX.stacks, ids=lambda stack: stack.id)


def selected(stack, platform, python):
    pins = lock.select(MATRIX, stack, oldest_machine(stack, platform), python, gpu=True)
    return {pin.name: pin.version for pin in pins}


@STACKS
def test_a_lock_obeys_its_caps_and_has_one_tensorflow_and_the_stated_keras(stack):
    for platform, build in stack.builds.items():
        for python in stack.pythons:
            pins = selected(stack, platform, python)
            assert pins.keys() & MATRIX.distributions == {build.distribution}
            assert pins["keras"].startswith(f"{stack.keras}.")
            for cap in locks.caps_for(MATRIX, stack, platform, python):
                assert pins[cap.name] in cap.require.specifier if cap.name in pins else not cap.install


@STACKS
def test_a_twin_has_every_pin_of_its_macs(stack):
    for platform, build in stack.builds.items():
        for python in stack.pythons if build.macos else ():
            twin, mac = selected(stack, "linux", python), selected(stack, platform, python)
            assert {name for name in mac if mac[name] != twin.get(name)} <= {
                build.distribution,
                build.plugin_name,
            }


@pytest.mark.slow
def test_a_new_cap_moves_its_own_pin_and_no_other(tmp_path):
    known = replace(MATRIX, locks=shutil.copytree(MATRIX.locks, tmp_path / "locks"))
    known = replace(known, caps=(*known.caps, Cap(Requirement("termcolor==2.4.0"), "a test")))
    stack = replace(MATRIX.stack("2.18"), pythons=(MATRIX.python,))
    lock.path(known, stack).write_text(locks.generate(known, stack, upgrade=False))
    for platform in stack.builds:
        after = lock.applying(lock.read(known, stack), oldest_machine(stack, platform), MATRIX.python)
        assert locks.versions(after) == selected(stack, platform, MATRIX.python) | {"termcolor": "2.4.0"}


@STACKS
def test_windows_has_a_lock_with_the_held_versions_of_linux(stack):
    team = Team.of(MATRIX, stack, "none")
    on_windows = [target for target in team.targets if target.platform == "windows"]
    assert [target.python for target in on_windows] == list(stack.pythons)
    for target in on_windows:
        linux = selected(stack, "linux", target.python)
        assert target.has_hashes
        assert [target.packages.get(name) for name in MATRIX.held] == [
            linux.get(name) for name in MATRIX.held
        ]
