"""The link audit of a bridged build: what would keep the bridge from loading a plugin into a TensorFlow.

It applies the rules of dyld's `Loader::resolveSymbol` to the real macOS binaries, and compares the C API's
headers with those of a release that the plugin was built for.

The rules were read from dyld's source, releases 940 and 1378: only a lazily bound C++ function may be
missing. The C API's structs may only have grown at their ends, and its enums and signatures must hold.
"""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import lief

from audits import links
from audits.common import ROOT, AuditError
from audits.links import Release
from tfmetal_setup.machine import Platform
from tfmetal_setup.matrix import Bridge, Build, Matrix, load

LIBRARY = ROOT / "guard/tfmetal_guard/bridge/libtfmetal_bridge.dylib"
PLATFORM: Platform = "apple-silicon"  # the only one that it is built for

_SYSTEM_LIBRARY = "/usr/lib/libSystem.B.dylib"
_HEADERS = re.compile(
    r"tensorflow/include/tensorflow/c/(kernels|kernels_experimental|ops|tf_buffer|tf_datatype|tf_status"
    r"|tf_tensor|experimental/grappler/grappler|experimental/stream_executor/stream_executor)\.h"
)
_COMMENT = re.compile(r"//.*?$|/\*.*?\*/", re.MULTILINE | re.DOTALL)
_TYPE = re.compile(r"typedef (struct|enum) (\w+) \{(.*?)\} \2;", re.DOTALL)
_FUNCTION = re.compile(r"TF_CAPI_EXPORT (?:extern )?([^;(]*?\b(TF_\w+)\([^;]*\));")


def newest_bridge(matrix: Matrix) -> Bridge | None:
    """A team's matrix may have left out the stack that has it."""
    for stack in (*matrix.newest_first(), *load().newest_first()):
        build = stack.builds.get(PLATFORM)
        if build and build.bridge:
            return build.bridge
    return None


def plugin_for(matrix: Matrix, build: Build) -> Release | None:
    """The plugin that a build bridges or, if it has no GPU, the one that it might."""
    bridge = build.bridge or newest_bridge(matrix)
    if build.plugin or not bridge:
        return None
    return bridge.plugin.name, bridge.plugin_version


def obstacles(matrix: Matrix, tensorflow: Release, plugin: Release) -> list[str]:
    """The pair can be bridged if there are none."""
    bridge = read_bridge(LIBRARY)
    before = links.cached(declarations, *_built_for(matrix, plugin), PLATFORM)
    after = links.cached(declarations, *tensorflow, PLATFORM)
    called = set().union(*links.cached(links.imports, *plugin, PLATFORM).values())
    return [
        *misbound_imports(bridge),
        *_missing_symbols(bridge, tensorflow, plugin),
        *changed_declarations(before, after, called),
    ]


def _built_for(matrix: Matrix, plugin: Release) -> Release:
    """The preferred release of TensorFlow that loads the plugin by itself."""
    for stack in (*matrix.stacks, *load().stacks):
        build = stack.builds.get(PLATFORM)
        if build and (build.plugin_name, build.plugin_version) == plugin:
            return build.distribution, stack.tensorflow
    raise AuditError(f"No stack loads {plugin[0]} {plugin[1]} without the bridge, so its C API is unknown.")


# ---- Symbols ----


def read_bridge(path: Path) -> lief.MachO.Binary:
    parsed = lief.MachO.parse(str(path))
    binary = parsed.take(lief.MachO.Header.CPU_TYPE.ARM64) if parsed else None
    if binary is None:
        raise AuditError(f"{path} is not a Mach-O file for Apple silicon")
    return binary


def misbound_imports(bridge: lief.MachO.Binary) -> Iterator[str]:
    """lld gives libSystem the wrong number if it follows a re-exported library."""
    for binding in bridge.bindings:
        if binding.symbol and binding.library and binding.library.name != _SYSTEM_LIBRARY:
            yield f"the bridge seeks {binding.symbol.name!s} in {binding.library.name}"


def _missing_symbols(bridge: lief.MachO.Binary, tensorflow: Release, plugin: Release) -> Iterator[str]:
    exported = dict(links.offered(*tensorflow, PLATFORM))
    through_bridge: set[str] = set()
    for library in bridge.libraries:
        if library.command == library.TYPE.ID_DYLIB:
            exported[library.name] = through_bridge
        elif library.command == library.TYPE.REEXPORT_DYLIB:
            if library.name not in exported:
                yield f"no library has the install name {library.name}"
            through_bridge.update(exported.get(library.name, ()))

    eager = links.cached(links.eager_imports, *plugin, PLATFORM)
    for library_name, symbols in links.cached(links.imports, *plugin, PLATFORM).items():
        for symbol in sorted(set(symbols) - exported.get(library_name, set())):
            # Its C++ imports are protobuf's, for the graph pass that the bridge leaves out. The emulated
            # audit bears that out: it runs the kernels with no protobuf to call.
            is_never_called = symbol.startswith("__Z")
            if symbol in eager.get(library_name, ()) or not is_never_called:
                yield f"{symbol.removeprefix('_')} is missing"


# ---- Structs, enums and signatures ----


def declarations(wheel: Path) -> dict[str, list[str]]:
    """The C API of a TensorFlow wheel."""
    with zipfile.ZipFile(wheel) as archive:
        headers = [archive.read(name).decode() for name in filter(_HEADERS.fullmatch, archive.namelist())]
    return parse_declarations("\n".join(headers))


def parse_declarations(source: str) -> dict[str, list[str]]:
    """The members of each struct and enum, and the signature of each function, by its name."""
    source = _COMMENT.sub("", source)
    found = {}
    for kind, name, body in _TYPE.findall(source):
        members = body.split(";" if kind == "struct" else ",")
        found[f"{kind} {name}"] = [_plain(member) for member in members if member.strip()]
    for signature, name in _FUNCTION.findall(source):
        found[name] = [_plain(signature)]
    return found


def _plain(declaration: str) -> str:
    """Neither `const` nor spacing changes a call."""
    words = re.findall(r"\w+|\S", declaration)
    return " ".join(word for word in words if word != "const")


def changed_declarations(
    before: dict[str, list[str]], after: dict[str, list[str]], called: set[str]
) -> Iterator[str]:
    """A struct may grow at its end, because TensorFlow zeroes it first. An enum may gain values."""
    for name, members in before.items():
        is_function = " " not in name
        if is_function and f"_{name}" not in called:
            continue
        if name not in after:
            yield f"{name} is no longer declared"
            continue
        for position, member in enumerate(members):
            has_own_value = name.startswith("enum ") and "=" in member
            candidates = after[name] if has_own_value else after[name][position : position + 1]
            if member not in candidates:
                yield f"{name} has changed, at `{member}`"
                break
