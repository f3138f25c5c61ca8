"""`export ENV`: what an environment really holds, and the nearest to that on each other platform."""

import contextlib
import shlex
import textwrap
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tfmetal_setup.commands.export.pins import Pinner
from tfmetal_setup.commands.export.releases import EMPTY, look_up
from tfmetal_setup.environment import needs, receipt
from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.errors import SetupError
from tfmetal_setup.install import project, transaction
from tfmetal_setup.install.resolution.solver import solving
from tfmetal_setup.install.team import Team
from tfmetal_setup.machine import WINDOWS, detect
from tfmetal_setup.matrix import applying
from tfmetal_setup.matrix.lock import Pin
from tfmetal_setup.planning.plan import Plan
from tfmetal_setup.settings import StrPath
from tfmetal_setup.util import addresses, files, wheels
from tfmetal_setup.util.logs import logger

_WHEEL_TAGS = {
    "apple-silicon": "macosx_11_0_arm64",
    "intel": "macosx_10_9_x86_64",
    "linux": "linux_x86_64",
    "linux-arm": "linux_aarch64",
    WINDOWS: "win_amd64",
}


def requirement_lines(inventory: Inventory, plan: Plan) -> list[str]:
    """The user's own packages, for a project's file. Its manager works out what they need."""
    lines = []
    for name in inventory.asked_for(plan.packages):
        if name in inventory.local or name in inventory.origins:
            logger.warning("%s is not from the main index, so add it to the project yourself", name)
        else:
            lines.append(f"{name}=={inventory.versions[name]}")
    return lines


@contextlib.contextmanager
def opened(env: StrPath, matrix: StrPath | None) -> Iterator[Inventory]:
    with transaction.reading(env) as found:
        of_project = project.origins(project.find(found.root, files.absolute(env)))
        inventory = Inventory(found, detect(), receipt.matrix_for(found.root, matrix), of_project)
        _warn_of_conflicts(inventory)
        yield inventory


def _warn_of_conflicts(inventory: Inventory) -> None:
    """An export is true to the environment, so it hands on the environment's faults."""
    at = inventory.situation
    if at is None:
        return
    caps = [("this TensorFlow", cap.require) for cap in applying(inventory.matrix.caps, at)]
    for name, need in (*needs.of(inventory.installed, at), *caps):
        if inventory.breaks(need):
            fault = needs.describe(need, inventory.versions)
            logger.warning("The export may not install or run: for %s, %s", name, fault)


def take(
    inventory: Inventory, plan: Plan, team: Team, folder: Path
) -> tuple[Team, list[str], dict[str, bytes]]:
    """Every installed package at its version, for the environment's Python. `folder` is the export's.

    Also returns the lines for packages from a path or an address, and the wheels to write beside the export.
    """
    direct = [_direct_line(inventory, name, folder) for name in inventory.local]
    for link in sorted(inventory.env.site_packages.glob("*.egg-link")):
        location = Path(link.read_text(encoding="utf-8", errors="replace").partition("\n")[0])
        direct.append(_path_line(link.stem, f"-e {location.as_uri()}", location, folder))

    with solving(plan.situation, inventory.env.python) as solver:
        releases = look_up(inventory, plan, solver)
    for origin in sorted({release.origin for release in releases.values()} - {""}):
        every_name = ", ".join(sorted(name for name in releases if releases[name].origin == origin))
        names = textwrap.shorten(every_name, 80, placeholder=" and more", break_on_hyphens=False)
        logger.warning("Teammates get %s from %s, so they must reach it", names, origin.partition(" ")[2])
    pinner = Pinner(inventory, plan, team, releases)
    with ThreadPoolExecutor() as pool:  # each may wait for the index
        lookups = [pool.submit(pinner.pins_for, target) for target in team.targets]

    targets = []
    stand_ins: dict[str, bytes] = {}
    # Add-ons ask for TensorFlow by one of its names. Where the stack has another, an empty wheel answers.
    # Without it, the installer would lay a second TensorFlow over the first.
    tensorflows = set(inventory.matrix.distributions)
    asked = tensorflows & set().union(*map(inventory.needs_of, inventory.installed.keys() - tensorflows))
    for target, lookup in zip(team.targets, lookups, strict=True):
        try:
            pins = lookup.result()
        except SetupError as error:
            if target.platform == plan.machine.platform:
                raise
            logger.warning("Leaving out %s. %s", target.platform, error.message)
            continue
        for name in sorted(asked - {pin.name for pin in pins}):
            release = f"{target.at.tensorflow}{EMPTY}"
            # For this platform alone: elsewhere `==release` would match it, and prefer it to the real one.
            file_name, content = wheels.build(name, release, {}, _WHEEL_TAGS[target.platform])
            stand_ins[file_name] = content
            pins += (Pin(name, release, (wheels.sha256(content),)),)
        targets.append(replace(target, pins=pins))

    unhashed = sorted({pin.requirement for target in targets for pin in target.pins if not pin.hashes})
    if direct:
        logger.warning("The export has no hashes, as pip takes none beside a path or an address")
    elif unhashed:
        logger.warning("The export has no hashes, as the index lists none for %s", ", ".join(unhashed))
    return replace(team, targets=tuple(targets)), direct, stand_ins


def _direct_line(inventory: Inventory, name: str, folder: Path) -> str:
    distribution = inventory.installed[name]
    line, path = distribution.requirement_line(), distribution.origin_path()
    if path:
        return _path_line(name, line, path, folder)
    start, _, address = line.rpartition(" ")
    address, mark, fragment = address.partition("#")
    for typed in inventory.recorded.addresses.values():
        if addresses.is_same(typed, address):
            return f"{start} {typed}{mark}{fragment}"
    return f"{start} {addresses.without_secrets(address, is_typed=False)}{mark}{fragment}"


def _path_line(name: str, line: str, path: Path, folder: Path) -> str:
    if not path.exists():
        logger.warning("%s was installed from %s, which is gone. Correct its line", name, path)
    if "git+file:" in line or not path.is_relative_to(folder):
        logger.warning("%s is installed from %s, which a teammate needs at the same path", name, path)
        return line
    relative = f"./{path.relative_to(folder)}"
    return f"-e {shlex.quote(relative)}" if line.startswith("-e ") else relative
