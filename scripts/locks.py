"""Generate each stack's lock from the matrix: hashed, wheels only, one file for all platforms and Pythons."""

import difflib
import functools
import tempfile
import tomllib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import click
from packaging.version import Version

from audits.common import oldest_machine, script, stack_options
from tfmetal_setup.errors import InstallError
from tfmetal_setup.install import team, uv
from tfmetal_setup.machine import WINDOWS, Machine, Platform
from tfmetal_setup.matrix import Cap, Matrix, Situation, Stack, lock
from tfmetal_setup.matrix.lock import Pin

HEADER = "# Generated from the matrix by scripts/locks.py.\n"

# Each platform keeps the versions of those before it where it can, so that a Linux twin has the pins of
# the Macs that it stands for. Either Mac can lack a wheel that the other has, so Intel goes twice.
ORDER: tuple[Platform, ...] = ("intel", "apple-silicon", "intel", "linux", "linux-arm")


def compile_pins(
    machine: Machine | None,
    python: Version,
    wanted: Iterable[str],
    caps: Iterable[str],
    preferred: dict[str, str],
) -> dict[str, Pin]:
    """Resolve for one machine, or for Windows. The hashes are those of the wheels that it could install."""
    platform, variables = uv.target(machine) if machine else (["--python-platform", "windows"], {})
    options = ("--python-version", str(python), "--only-binary", ":all:", "--no-header", *platform)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "in.txt")
        source.write_text("\n".join(wanted))
        bounds = Path(scratch, "caps.txt")
        bounds.write_text("\n".join(caps))
        # uv keeps the versions that are already in its output file, where it can.
        output = Path(scratch, "out.txt")
        output.write_text("\n".join(_exact(preferred)))
        uv.run("pip", "compile", source, "-c", bounds, "-o", output, *options, **variables)

        if machine and machine.macos:  # a newer macOS may prefer another wheel of the same release
            _, variables = uv.target(replace(machine, macos=Version("99")))
        text = uv.run("pip", "compile", output, "--no-deps", "--format", "pylock.toml", *options, **variables)

    pins = {}
    for package in tomllib.loads(text)["packages"]:
        hashes = tuple(wheel["hashes"]["sha256"] for wheel in package["wheels"])
        pins[package["name"]] = Pin(package["name"], package["version"], hashes)
    return pins


def caps_for(matrix: Matrix, stack: Stack, platform: Platform, python: Version) -> list[Cap]:
    """One lock serves every chip and macOS of a platform, so it obeys the caps of them all."""
    plugin = stack.builds[platform].plugin_version
    at = Situation(oldest_machine(stack, platform), stack.tensorflow, python, bool(plugin), plugin)
    return [cap for cap in matrix.caps if replace(cap.when, macos=None, chip="*").holds(at)]


def resolve(
    matrix: Matrix, stack: Stack, platform: Platform, python: Version, preferred: dict[str, str]
) -> dict[str, Pin]:
    build = stack.builds[platform]
    machine = oldest_machine(stack, platform)
    caps = caps_for(matrix, stack, platform, python)
    wanted = [f"{build.distribution}=={stack.tensorflow}", "pip"]
    wanted += [cap.name for cap in caps if cap.install]
    bounds = [str(bound) for bound in (*(cap.require for cap in caps), *matrix.avoided)]
    pins = compile_pins(machine, python, wanted, bounds, preferred)
    if not build.plugin:
        return pins
    # The plugin may need a later macOS than TensorFlow does, and may bound TensorFlow's dependencies.
    recent = replace(machine, macos=Version(str(matrix.newest_macos))) if machine.macos else machine
    with_plugin = compile_pins(recent, python, [*wanted, str(build.plugin)], bounds, versions(pins))
    bounds += _exact(versions(with_plugin))
    return with_plugin | compile_pins(machine, python, wanted, bounds, preferred)


def _exact(versions_by_name: dict[str, str]) -> list[str]:
    return [f"{name}=={version}" for name, version in versions_by_name.items()]


def versions(pins: dict[str, Pin]) -> dict[str, str]:
    return {name: pin.version for name, pin in pins.items()}


def _resolve_everywhere(
    matrix: Matrix, stack: Stack, old: list[Pin]
) -> dict[tuple[Platform, Version], dict[str, Pin]]:
    platforms = [platform for platform in ORDER if platform in stack.builds]
    resolved = {}
    for python in stack.pythons:
        preferred: dict[str, str] = {}
        for platform in platforms:
            locked = versions(lock.applying(old, oldest_machine(stack, platform), python))
            pins = resolve(matrix, stack, platform, python, locked | preferred)
            resolved[platform, python] = pins
            preferred |= versions(pins)
    return resolved


def generate(matrix: Matrix, stack: Stack, *, upgrade: bool) -> str:
    """The lock's text. Without `upgrade`, pins move only where the matrix makes them."""
    keeps_pins = not upgrade and lock.path(matrix, stack).exists()
    old = lock.read(matrix, stack) if keeps_pins else []

    return _merge(_resolve_everywhere(matrix, stack, old).items(), stack.builds, stack.pythons)


def generate_for_windows(matrix: Matrix, stack: Stack, *, upgrade: bool) -> str:
    """The text of the lock for teammates on Windows, which follows the stack's lock for Linux."""
    old = [] if upgrade else lock.read_for_windows(matrix, stack)
    resolved = []
    for python in stack.pythons if "linux" in stack.builds else ():
        machine = oldest_machine(stack, "linux")
        pins = lock.select(matrix, stack, machine, python, gpu=False)
        windows = team.like_linux(matrix, team.Target("linux", stack.situation(machine, python, "cpu"), pins))
        wanted = ["pip", *team.Team(matrix, stack, "none", ()).core_and_caps(windows)]
        preferred = versions(lock.where(old, windows.markers)) | windows.packages
        try:
            resolved.append(((WINDOWS, python), compile_pins(None, python, wanted, [], preferred)))
        except InstallError as error:
            if "No solution found" not in error.message:
                raise
            click.echo(f"{stack.id} does not resolve for Windows on Python {python}", err=True)
    return _merge(resolved, [WINDOWS], stack.pythons)


def _merge(
    resolved: Iterable[tuple[tuple[str, Version], Mapping[str, Pin]]],
    platforms: Collection[str],
    pythons: Collection[Version],
) -> str:
    targets = defaultdict(list)
    hashes: defaultdict[tuple[str, Version], set[str]] = defaultdict(set)
    for target, pins in resolved:
        for pin in pins.values():
            release = (pin.name, Version(pin.version))
            targets[release].append(target)
            hashes[release].update(pin.hashes)

    merged = []
    for release in sorted(targets):
        name, version = release
        in_order = sorted(targets[release], key=lambda target: list(platforms).index(target[0]))
        marker = lock.marker(in_order, platforms, pythons)
        merged.append(Pin(name, str(version), tuple(sorted(hashes[release])), marker))
    return HEADER + lock.text(merged)


def _pin_lines(text: str) -> list[str]:
    return [line.rstrip(" \\") for line in text.splitlines() if "==" in line]


def changes(file: Path, after: str) -> list[str]:
    """The pins that go, marked -, and those that come, marked +."""
    if not file.exists():
        return ["new"]
    difference = difflib.unified_diff(_pin_lines(file.read_text()), _pin_lines(after), n=0)
    return [line for line in difference if line.startswith(("+", "-")) and "==" in line]


def show_changes(name: str, lines: list[str]) -> None:
    click.echo(f"{name}:")
    for line in lines:
        click.echo(f"  {line}")


@script
@stack_options
@click.option("--upgrade", is_flag=True, help="Move every pin to its newest release.")
@click.option("--dry-run", is_flag=True, help="Show the changes and write nothing.")
def main(matrix: Matrix, file: Path, stacks: list[Stack], upgrade: bool, dry_run: bool) -> None:
    """Generate the locks of STACKS, or of all stacks."""
    for path_of, text_of in ((lock.path, generate), (lock.path_for_windows, generate_for_windows)):
        with ThreadPoolExecutor(4) as pool:
            texts = pool.map(functools.partial(text_of, matrix, upgrade=upgrade), stacks)
            for stack, text in zip(stacks, texts, strict=True):
                path = path_of(matrix, stack)
                show_changes(path.name, changes(path, text) or ["the same pins"])
                if not dry_run:
                    path.parent.mkdir(exist_ok=True)
                    path.write_text(text)


if __name__ == "__main__":
    main()
