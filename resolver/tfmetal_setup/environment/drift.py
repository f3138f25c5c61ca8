"""How an environment has moved away from its lock."""

from collections.abc import Mapping
from dataclasses import dataclass

from packaging.version import Version

from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.matrix import Situation, bounds


@dataclass(frozen=True)
class Drift:
    reasons: tuple[str, ...]
    remove: set[str]  # first
    install: set[str]  # then, at the lock's version


def find(inventory: Inventory, locked: Mapping[str, str]) -> Drift:
    """Locked packages that are gone, held ones that moved, and any TensorFlow or plugin that came in."""
    matrix, installed = inventory.matrix, inventory.versions
    tensorflow = next((version for name, version in locked.items() if name in matrix.distributions), "0")
    at = Situation(inventory.machine, Version(tensorflow), inventory.env.version)
    held = bounds.held(matrix, at, locked)

    missing = locked.keys() - installed.keys()
    moved = {name for name in held if name in installed and installed[name] != locked[name]}
    reasons = [
        f"{name} is {installed.get(name, 'missing')} and should be {locked[name]}"
        for name in sorted(missing | moved)
    ]

    core = installed.keys() & matrix.core
    intruders = core - locked.keys()
    reasons += [f"{name} {installed[name]} does not belong" for name in sorted(intruders)]

    lost_plugin = inventory.plugin and not inventory.env.plugins()
    lost_files = lost_plugin or not inventory.env.has_tensorflow()
    if lost_files and not reasons:
        reasons.append("TensorFlow's or the plugin's files are missing")

    # Distributions that share a folder take each other's files with them, so all of them go.
    remove = core if intruders or lost_files else set()
    install = missing | moved | (remove & locked.keys())
    return Drift(tuple(reasons), remove, install)
