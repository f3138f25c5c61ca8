"""The link audit: which of a plugin's imports a TensorFlow release lacks, by their real macOS binaries.

An import that is bound to a library must be exported under that install name. One from the flat namespace may
come from any core library. Every plugin is tried against every stack, because `doctor` meets pairs that no
stack has.
"""

import functools
import gzip
import json
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import lief
import platformdirs
from packaging.version import Version

from audits import index
from audits.common import AuditError
from tfmetal_setup.machine import Platform
from tfmetal_setup.matrix import Matrix

Release = tuple[str, Version]  # of a distribution
Symbols = dict[str, list[str]]  # by the install name of the library that has them, or must have them

ANYWHERE = ""  # an import from the flat namespace names no library
_FLAT_ORDINAL = -2
_SYSTEM_FOLDERS = ("/usr/lib/", "/System/")
_SYSTEM_SYMBOLS = {"_objc_msgSend"}
_PLUGIN = re.compile(r"tensorflow-plugins/[^/]+\.dylib")
# The libraries that are loaded by the time TensorFlow opens its plugins.
_CORE = re.compile(
    r"tensorflow/(python/)?(_pywrap_tensorflow_internal\.so|lib_pywrap_tensorflow_common\.dylib"
    r"|libtensorflow_(framework|cc)\.2\.dylib)"
)


def plugins(matrix: Matrix, platform: Platform) -> list[Release]:
    """Every release of the matrix's plugin for a Mac platform, from the oldest that a stack uses."""
    used = []
    for stack in matrix.stacks:
        for build in stack.builds.values():
            if build.macos and build.plugin and build.plugin_version:
                used.append((build.plugin_name, build.plugin_version))
    if not used:
        return []
    name, oldest = min(used)
    return [(name, version) for version in index.releases(name, platform) if version >= oldest]


def unresolved(platform: Platform, tensorflow: Release, plugin: Release) -> list[str]:
    """The pair links if there are none."""
    exported = offered(*tensorflow, platform)
    missing: list[str] = []
    for library, symbols in cached(imports, *plugin, platform).items():
        missing.extend(set(symbols) - exported.get(library, set()))
    return sorted(missing)


@functools.lru_cache(1)
def offered(name: str, version: Version, platform: Platform) -> dict[str, set[str]]:
    """What a release of TensorFlow exports, by library."""
    exported: dict[str, set[str]] = {ANYWHERE: set(_SYSTEM_SYMBOLS)}
    for library, symbols in cached(_exports, name, version, platform).items():
        exported[library] = set(symbols)
        exported[ANYWHERE].update(symbols)
    return exported


def cached(read: Callable[[Path], Symbols], name: str, version: Version, platform: Platform) -> Symbols:
    """What `read` finds in a release's wheel. A release never changes, so that is kept."""
    folder = platformdirs.user_cache_path("tfmetal-setup-audit", ensure_exists=True)
    kept = folder / f"{name}-{version}-{platform}-{read.__name__.lstrip('_')}.json.gz"
    if not kept.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            found = read(index.download(name, version, platform, Path(scratch)))
            if not any(found.values()):
                raise AuditError(f"{name} {version} for {platform} has none of the expected libraries")
            draft = Path(scratch, kept.name)
            draft.write_bytes(gzip.compress(json.dumps(found).encode(), compresslevel=1))
            draft.replace(kept)
    symbols: Symbols = json.loads(gzip.decompress(kept.read_bytes()))
    return symbols


def binaries(wheel: Path, wanted: re.Pattern[str], *, bindings: bool) -> Iterator[lief.MachO.Binary]:
    config = lief.MachO.ParserConfig()
    config.parse_dyld_bindings = bindings
    config.parse_dyld_rebases = False
    with zipfile.ZipFile(wheel) as archive:
        for member in filter(wanted.fullmatch, archive.namelist()):
            parsed = lief.MachO.parse(archive.extract(member, wheel.parent), config)
            if not parsed:
                raise AuditError(f"{member} in {wheel.name} is not a Mach-O file")
            yield from parsed


def _exports(wheel: Path) -> Symbols:
    found = {}
    for binary in binaries(wheel, _CORE, bindings=False):
        install_name = next(each.name for each in binary.libraries if each.command == each.TYPE.ID_DYLIB)
        found[install_name] = [str(symbol.name) for symbol in binary.symbols if symbol.has_export_info]
    return found


def imports(wheel: Path) -> Symbols:
    """What the plugin needs of TensorFlow."""
    return _imports(wheel, lambda binding: True)


def eager_imports(wheel: Path) -> Symbols:
    """Those that dyld must find even with RTLD_LAZY."""

    def is_eager(binding: lief.MachO.BindingInfo) -> bool:
        if isinstance(binding, lief.MachO.DyldBindingInfo):
            return binding.binding_class != binding.CLASS.LAZY
        return True  # chained fixups are never lazy

    return _imports(wheel, is_eager)


def _imports(wheel: Path, is_wanted: Callable[[lief.MachO.BindingInfo], bool]) -> Symbols:
    found: dict[str, set[str]] = {}
    for binary in binaries(wheel, _PLUGIN, bindings=True):
        for binding in binary.bindings:
            if not binding.symbol or binding.weak_import or not is_wanted(binding):
                continue
            if binding.library:
                library = binding.library.name
            elif binding.library_ordinal == _FLAT_ORDINAL:
                library = ANYWHERE
            else:
                continue  # the plugin's own
            if not library.startswith(_SYSTEM_FOLDERS):
                found.setdefault(library, set()).add(str(binding.symbol.name))
    return {library: sorted(symbols) for library, symbols in found.items()}
