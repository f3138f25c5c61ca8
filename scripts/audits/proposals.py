"""The releases that a matrix lacks, each with the edit that would take it in.

- A TensorFlow patch that every platform of its stack has: the stack moves to it.
- A TensorFlow minor release: a new stack, behind the GPU stacks. It gets the newest plugin that links, or
  else the bridge, or else the CPU, and then the symbols and structs that stand in the way are named.
- A plugin: every build that it links to takes it, unless reports from Macs vouch for the present one.
- Keras: the lock is renewed, and a cap in the way widens by a minor release.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import tomlkit
from packaging.version import Version
from tomlkit import TOMLDocument

from audits import bridging, index, links
from tfmetal_setup.machine import Platform
from tfmetal_setup.matrix import Bridge, Build, Cap, Matrix, Stack, lock, minor
from tfmetal_setup.util import schema


@dataclass(frozen=True)
class Proposal:
    name: str
    version: Version
    purpose: str
    edit: Callable[[TOMLDocument], list[str]]  # returns the stacks whose locks must follow

    def __str__(self) -> str:
        return f"{self.name} {self.version}: {self.purpose}"


def find(matrix: Matrix) -> list[Proposal]:
    file = matrix.locks / "declined.toml"
    declined = schema.read_toml(file) if file.exists() else {}
    found: list[Proposal] = []
    for propose in (_patches, _minors, _plugins, _keras_caps, _keras):
        found.extend(propose(matrix))
    return [each for each in found if str(each.version) not in declined.get(each.name, ())]


def _last_patches(versions: Iterable[Version]) -> list[Version]:
    """The newest of each minor release."""
    by_minor = {minor(version): version for version in sorted(versions)}
    return list(by_minor.values())


def _table(document: Any, stack: Stack) -> Any:
    return next(table for table in document["stacks"] if minor(Version(table["tensorflow"])) == stack.id)


def _pinned(release: links.Release) -> str:
    name, version = release
    return f"{name}=={version}"


# ---- TensorFlow ----


def _patches(matrix: Matrix) -> Iterator[Proposal]:
    for stack in matrix.stacks:
        for version in _last_patches(_later_patches(stack)):
            purpose = f"in place of {stack.tensorflow}"
            yield Proposal("tensorflow", version, purpose, partial(_move_stack, stack, version))


def _later_patches(stack: Stack) -> set[Version]:
    """Those that every platform of the stack has."""
    shared: set[Version] | None = None
    for platform, build in stack.builds.items():
        published = index.releases(build.distribution, platform, max(stack.pythons))
        later = {
            version for version in published if minor(version) == stack.id and version > stack.tensorflow
        }
        shared = later if shared is None else shared & later
        if not shared:
            break  # asking the index is slow
    return shared or set()


def _move_stack(stack: Stack, version: Version, document: TOMLDocument) -> list[str]:
    _table(document, stack)["tensorflow"] = str(version)
    return [stack.id]


def _minors(matrix: Matrix) -> Iterator[Proposal]:
    stacks = matrix.newest_first()
    platform, build = next(iter(stacks[0].builds.items()))
    for version in _last_patches(index.releases(build.distribution, platform)):
        older = [stack for stack in stacks if stack.tensorflow < version]
        if older and not matrix.stack(minor(version)):
            yield Proposal(
                "tensorflow", version, "a new stack", partial(_add_stack, matrix, older[0], version)
            )


def _newest_linking(matrix: Matrix, platform: Platform, tensorflow: links.Release) -> links.Release | None:
    for plugin in reversed(links.plugins(matrix, platform)):
        if not links.unresolved(platform, tensorflow, plugin):
            return plugin
    return None


def _fitting_bridge(matrix: Matrix, platform: Platform, tensorflow: links.Release) -> Bridge | None:
    """If there is none, the link audit of the new stack says why."""
    bridge = bridging.newest_bridge(matrix) if platform == bridging.PLATFORM else None
    if bridge and not bridging.obstacles(matrix, tensorflow, (bridge.plugin.name, bridge.plugin_version)):
        return bridge
    return None


def _build_line(platform: Platform, like: Build, plugin: links.Release | None, bridge: Bridge | None) -> str:
    keys = {"distribution": like.distribution}
    if like.macos:
        keys["macos"] = str(like.macos)
    if plugin:
        keys["plugin"] = _pinned(plugin)
    pairs = [f'{key} = "{value}"' for key, value in keys.items()]
    if bridge:
        source = f'plugin = "{bridge.plugin}", python = "{bridge.python}", sha256 = "{bridge.sha256}"'
        pairs.append(f"bridge = {{ {source} }}")
    return f"builds.{platform} = {{ {', '.join(pairs)} }}\n"


def _add_stack(matrix: Matrix, like: Stack, version: Version, document: Any) -> list[str]:
    """Model it on the stack before it, with a plugin that links or the bridge, and the shared Pythons."""
    lines = []
    pythons_by_build = []
    for platform, build in like.builds.items():
        pythons = set(index.pythons(build.distribution, version, platform))
        if not pythons:
            continue
        plugin = _newest_linking(matrix, platform, (build.distribution, version)) if build.macos else None
        if plugin:
            pythons &= set(index.pythons(*plugin, platform))
        bridge = None if plugin else _fitting_bridge(matrix, platform, (build.distribution, version))
        lines.append(_build_line(platform, build, plugin, bridge))
        pythons_by_build.append(pythons)

    shared = sorted(set.intersection(*pythons_by_build)) if pythons_by_build else []
    head = tomlkit.dumps({"tensorflow": str(version), "keras": like.keras, "pythons": list(map(str, shared))})
    new: Any = tomlkit.parse(f"[[stacks]]\n{head}{''.join(lines)}\n")

    # It goes behind every stack with a plugin: a release earns its place by reports from Macs.
    position = 0
    for number, table in enumerate(document["stacks"], start=1):
        if any("plugin" in build or "bridge" in build for build in table["builds"].values()):
            position = number
    document["stacks"].insert(position, new["stacks"][0])
    return [minor(version)]


# ---- The plugin ----


def _plugins(matrix: Matrix) -> Iterator[Proposal]:
    macs: tuple[Platform, ...] = ("apple-silicon", "intel")
    for platform in macs:
        used = {stack.builds[platform].plugin_version for stack in matrix.stacks if platform in stack.builds}
        published = links.plugins(matrix, platform) if used else []
        if not published:
            continue
        name, newest = published[-1]
        if newest not in used:
            edit = partial(_move_plugin, matrix, platform, (name, newest))
            yield Proposal(name, newest, f"on {platform}, where it links", edit)


def _move_plugin(
    matrix: Matrix, platform: Platform, plugin: links.Release, document: TOMLDocument
) -> list[str]:
    changed = []
    for stack in matrix.stacks:
        build = stack.builds.get(platform)
        if not build or build.reports:  # the reports are of the plugin that it has
            continue
        if not links.unresolved(platform, (build.distribution, stack.tensorflow), plugin):
            table = _table(document, stack)["builds"][platform]
            table.pop("bridge", None)
            table["plugin"] = _pinned(plugin)
            changed.append(stack.id)
    return changed


# ---- Keras ----


def _caps_keras(cap: Cap, stack: Stack) -> bool:
    return cap.name == "keras" and (cap.when.tensorflow is None or stack.tensorflow in cap.when.tensorflow)


def _keras_releases(stack: Stack) -> list[Version]:
    """Keras 2 follows TensorFlow's own releases. Keras 3 comes out by itself."""
    if stack.keras == 2:
        return []
    published = index.releases("keras", "linux", max(stack.pythons))
    return [version for version in published if version.major == stack.keras]


def _keras_caps(matrix: Matrix) -> Iterator[Proposal]:
    for position, cap in enumerate(matrix.caps):
        if [bound.operator for bound in cap.require.specifier] != ["<"]:
            continue
        stacks = [stack for stack in matrix.stacks if _caps_keras(cap, stack)]
        kept_out: set[Version] = set()
        for stack in stacks:
            kept_out.update(each for each in _keras_releases(stack) if each not in cap.require.specifier)
        for version in _last_patches(kept_out):
            wider = f"keras<{version.major}.{version.minor + 1}"
            edit = partial(_widen_cap, position, wider, stacks)
            yield Proposal("keras", version, f"{wider} in place of {cap.require}", edit)


def _widen_cap(position: int, wider: str, stacks: list[Stack], document: Any) -> list[str]:
    document["caps"][position]["require"] = wider
    return [stack.id for stack in stacks]


def _keras(matrix: Matrix) -> Iterator[Proposal]:
    """A release that no cap keeps out needs only a new lock."""
    for stack in matrix.stacks:
        allowed = _keras_releases(stack)
        for cap in matrix.caps:
            if _caps_keras(cap, stack):
                allowed = list(cap.require.specifier.filter(allowed))
        locked = [Version(pin.version) for pin in lock.read(matrix, stack) if pin.name == "keras"]
        if allowed and all(allowed[-1] > version for version in locked):
            yield Proposal("keras", allowed[-1], f"in the lock of {stack.id}", partial(_renew_lock, stack))


def _renew_lock(stack: Stack, document: TOMLDocument) -> list[str]:
    return [stack.id]
