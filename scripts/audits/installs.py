"""The install audit: a lock installs from wheels on the oldest machine that it claims, and is complete.

It is installed from hashed wheels for every platform and Python, at the oldest macOS or glibc 2.28. Exactly
one distribution must hold TensorFlow's code, every requirement and cap must be met, and every library must be
for that processor.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from audits.common import AuditError, oldest_machine
from tfmetal_setup import environment
from tfmetal_setup.environment import binaries
from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.install import guard, pythons, uv
from tfmetal_setup.machine import Machine, Platform, detect
from tfmetal_setup.matrix import Matrix, Situation, Stack, applying, lock
from tfmetal_setup.matrix.support import obstacle


def _from_oldest(matrix: Matrix, oldest: Machine) -> Iterator[Machine]:
    """The machine, and then the same with each later macOS."""
    yield oldest
    if oldest.macos is None:
        return
    for major in range(oldest.macos.major, matrix.newest_macos + 1):
        for minor in range(10):
            macos = Version(f"{major}.{minor}")
            if macos > oldest.macos:
                yield replace(oldest, macos=macos)


def oldest_gpu_machine(matrix: Matrix, stack: Stack, platform: Platform, python: Version) -> Machine | None:
    """The oldest Mac on which the matrix gives this stack its plugin."""
    if not stack.builds[platform].plugin_version:
        return None
    for machine in _from_oldest(matrix, oldest_machine(stack, platform)):
        if not obstacle(machine, matrix, stack, python):
            return machine
    return None


def audit(matrix: Matrix, stack: Stack, platform: Platform, python: Version) -> None:
    """Install the lock without its plugin, and then with it."""
    with tempfile.TemporaryDirectory() as scratch:
        uv.venv(Path(scratch), pythons.find(detect(), [python])[0])
        env = environment.find(scratch)

        def install(machine: Machine, *, gpu: bool) -> None:
            uv.install(env.python, lock.select(matrix, stack, machine, python, gpu=gpu), machine)
            bridge = stack.builds[platform].bridge
            if gpu and bridge:
                guard.install(env, matrix, bridge)
            found = list(_problems(Inventory(env, machine, matrix), gpu=gpu))
            if found:
                raise AuditError("\n".join(found))

        install(oldest_machine(stack, platform), gpu=False)
        gpu_machine = oldest_gpu_machine(matrix, stack, platform, python)
        if gpu_machine:
            install(gpu_machine, gpu=True)


def _problems(inventory: Inventory, *, gpu: bool) -> Iterator[str]:
    if not inventory.situation or len(inventory.tensorflows) != 1:
        yield f"{len(inventory.tensorflows)} distributions hold TensorFlow's code"
        return
    if gpu and not (inventory.env.plugins() or inventory.carried_plugin):
        yield "the plugin's library is missing"
    if not gpu and inventory.env.plugins():
        yield "the plugin's library is there without the GPU"

    for who, need in _needs(inventory, inventory.situation):
        version = inventory.versions.get(canonicalize_name(need.name))
        if not version or inventory.breaks(need):
            yield f"{who} needs {need.name}{need.specifier}, and the lock has {version or 'none'}"

    platform = inventory.machine.platform
    for name, distribution in inventory.installed.items():
        for file in distribution.files():
            path = distribution.path.parent / file
            if path.suffix in (".so", ".dylib") and platform not in binaries.platforms(path):
                yield f"{name} has {path.name}, which is not built for {platform}"
                break


def _needs(inventory: Inventory, at: Situation) -> Iterator[tuple[str, Requirement]]:
    for cap in applying(inventory.matrix.caps, at):
        if cap.install or cap.name in inventory.installed:
            yield "the matrix", cap.require
    for name, distribution in inventory.installed.items():
        for need in distribution.needs(inventory.markers):
            yield name, need
