"""A TensorFlow device named METAL for Linux, built as a wheel. README.md describes it."""

import functools
import json
import os
import shutil
import subprocess
import tempfile
import tomllib
from pathlib import Path

import tomlkit
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename
from packaging.version import Version
from uv import find_uv_bin

from tfmetal_setup import environment, machine, matrix
from tfmetal_setup.matrix import kernels, lock
from tfmetal_setup.util import wheels

NAME = "standin-metal"
_FOLDER = Path(__file__).parent
_libraries = {}


def why_unavailable():
    """Why the stand-in cannot run on this machine, or None if it can."""
    if machine.detect().platform != "linux":
        return "the stand-in needs tensorflow-cpu, which has no wheel for this machine"
    if not shutil.which(os.environ.get("CC", "cc")):
        return "the stand-in needs a C compiler"
    return None


def _compile(source, *flags):
    if why_unavailable():
        import pytest

        pytest.skip(why_unavailable())
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "library.so")
        compiler = [os.environ.get("CC", "cc"), "-O1", "-Wall", "-shared", "-fPIC"]
        subprocess.run([*compiler, *flags, source, "-o", target, "-ldl"], check=True)
        return target.read_bytes()


def _device(env, needs_bridge):
    """One binary serves every TensorFlow release, so the first caller's headers will do for all."""
    if needs_bridge not in _libraries:
        flags = ["-isystem", environment.find(env).site_packages / "tensorflow/include"]
        flags.append("-Wl,-soname,libstandin_metal.so")
        if needs_bridge:
            flags += ["-DNEEDS_BRIDGE", "-Wl,-z,lazy"]
        _libraries[needs_bridge] = _compile(_FOLDER / "standin_metal.c", *flags)
    return _libraries[needs_bridge]


@functools.cache
def _bridge_for_linux():
    """The guard takes this file, beside its package, in place of the bridge that it has for macOS."""
    return {"libtfmetal_bridge.so": _compile(_FOLDER.parents[1] / "bridge/bridge.c")}


@functools.cache
def faults_of(plugin, known_by=("emulated", "reported")):
    """The faults that STANDIN_FAULTS=release switches on."""
    tables = tomllib.loads((_FOLDER / "faults.toml").read_text())
    releases = {name: affected for kind in known_by for name, affected in tables[kind].items()}
    return [name for name, affected in releases.items() if SpecifierSet(affected).contains(str(plugin))]


def _describe(plugin):
    table = kernels.registered(plugin)
    if not table:
        raise ValueError(f"There is no kernel table for plugin {plugin}.")
    rows = [
        {
            "op": kernel["op"],
            "types": dict(each.split("=") for each in kernel["types"].split()),
            "host_memory": kernel["host_memory"].split(),
            "needs_new_macos": bool(kernel["macos"]),
        }
        for kernel in table
    ]
    return {
        "version": str(plugin),
        "kernels": rows,
        "faults": faults_of(plugin),
        "emulated_faults": faults_of(plugin, ("emulated",)),
        "reads_turn_off_remapper": Version(str(plugin)) >= Version("1.0.0"),
    }


def plugin_of(env):
    """The release of Apple's plugin that Apple silicon pairs with this twin's TensorFlow."""
    tensorflow = Version(environment.find(env).versions()["tensorflow-cpu"])
    stack = matrix.load().stack(matrix.minor(tensorflow))
    return stack.builds["apple-silicon"].plugin_version or kernels.releases()[-1]


def _python_files(plugin):
    files = {
        "standin_metal/release.json": json.dumps(_describe(plugin)).encode(),
        # TensorFlow's oneDNN rewrites break graphs that span the CPU and this device.
        "standin_metal.pth": b'import os; os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")\n',
    }
    for module in sorted(_FOLDER.glob("standin_metal/*.py")):
        files[f"standin_metal/{module.name}"] = module.read_bytes()
    return files


def _write_wheel(folder, name, plugin, files, platform="any"):
    file_name, content = wheels.build(name, str(plugin), files, platform)
    (folder / file_name).write_bytes(content)
    return folder / file_name


def build_wheel(env, folder, plugin=None, *, posing=None, needs_bridge=False):
    """Write the wheel into `folder`. It has the version of the plugin that it stands in for."""
    plugin = plugin or plugin_of(env)
    suffix = "dylib" if posing else "so"  # TensorFlow loads only the kind that suits the system
    files = {f"tensorflow-plugins/libstandin_metal.{suffix}": _device(env, needs_bridge)}
    files |= _python_files(plugin) | (posing or {})
    if needs_bridge:
        files |= _bridge_for_linux()
    return _write_wheel(folder, NAME, plugin, files)


def _build_bridged_wheels(env, folder, plugin, posing):
    """The wheel whose library the guard carries, which is sought among a Mac's, and one with the rest."""
    library = {"tensorflow-plugins/libstandin_metal.so": _device(env, needs_bridge=True)}
    rest = _python_files(plugin) | _bridge_for_linux() | (posing or {})
    return (
        _write_wheel(folder, NAME, plugin, library, "macosx_12_0_arm64"),
        _write_wheel(folder, "standin-support", plugin, rest),
    )


def install(env, plugin=None, *, needs_bridge=False):
    """Give the twin at `env` the device, with the kernels of `plugin`: by default its stack's own."""
    with tempfile.TemporaryDirectory() as folder:
        wheel = build_wheel(env, Path(folder), plugin, needs_bridge=needs_bridge)
        command = [find_uv_bin(), "pip", "install", "-q", "--no-cache", "--reinstall", "-p", env.absolute()]
        subprocess.run([*command, wheel], check=True, cwd=folder)


def _treat_linux_as_apple_silicon(original, document):
    """Give Linux with a GPU the faults that Apple silicon has on the newest macOS."""
    for fault, table in zip(original.faults, list(document.get("faults", [])), strict=True):
        when = fault.when
        on_apple_silicon = not when.machines or "apple-silicon" in when.machines
        on_newest_macos = when.macos is None or when.macos.contains(str(original.newest_macos))
        if (when.machines or when.macos) and on_apple_silicon and on_newest_macos:
            copy = table.unwrap()
            copy["when"].pop("macos", None)
            copy["when"].update(machines=["linux"], gpu=True)
            document["faults"].append(copy)


def _add_to_lock(file, wheel):
    name, version, *_ = parse_wheel_filename(wheel.name)
    pin = lock.Pin(name, str(version), (wheels.sha256(wheel.read_bytes()),), lock.platform_marker("linux"))
    with file.open("a") as opened:
        opened.write(lock.text([pin]))


def write_matrix(env, folder, source=None, posing=None):
    """Write a team's matrix in which Linux has the stand-in wherever Apple silicon has a plugin.

    `env` is any twin. The wheels go beside the matrix, so set UV_FIND_LINKS to `folder`. `posing` has files
    that make the matrix's environments pose as a Mac.
    """
    source = source or matrix.BUILT_IN
    original = matrix.load(source)
    shutil.copytree(original.locks, folder / "locks")
    document = tomlkit.parse(source.read_text())
    document.pop("locks", None)
    for stack, table in zip(original.stacks, document["stacks"], strict=True):
        mac = stack.builds.get("apple-silicon")
        if not (mac and mac.plugin_version and "linux" in stack.builds):
            continue
        plugin = mac.plugin_version
        linux = table["builds"]["linux"]
        if mac.bridge:
            carried, wheel = _build_bridged_wheels(env, folder, plugin, posing)
            digest = wheels.sha256(carried.read_bytes())
            linux["bridge"] = {"plugin": f"{NAME}=={plugin}", "python": "3.12", "sha256": digest}
        else:
            wheel = build_wheel(env, folder, plugin, posing=posing)
            linux["plugin"] = f"{NAME}=={plugin}"
        _add_to_lock(folder / "locks" / f"{stack.id}.txt", wheel)
    _treat_linux_as_apple_silicon(original, document)
    (folder / "matrix.toml").write_text(tomlkit.dumps(document))
    return folder / "matrix.toml"
