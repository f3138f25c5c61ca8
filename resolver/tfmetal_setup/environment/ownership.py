"""Which files in an environment's folder can be written again, and which are the user's.

A file can be written again if a record gives its content: a package's RECORD, or our own tfmetal-files.json,
which lists what we wrote and people also edit, such as `activate`. Times never count.
Paths here are text, relative to the environment's root.
"""

import contextlib
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from tfmetal_setup.environment import Distribution, guard, metadata, origins, receipt
from tfmetal_setup.util import files, schema, trees, wheels

UNDO = "tfmetal-undo"  # no leading dot: macOS may mark the files in such a folder hidden
KEPT = "tfmetal-kept"
PREVIOUS = "tfmetal-previous.txt"
WRITTEN = "tfmetal-files.json"
CONSTRAINTS = "tfmetal-constraints.txt"
PIP_CONFIG = "pip.conf"
UV_SHIM = "bin/tfmetal-shims/uv"

_OUR_REPORTS = (receipt.NAME, origins.NAME, PREVIOUS, WRITTEN, guard.RECORD, "tfmetal-fused.json")
OURS = (*_OUR_REPORTS, CONSTRAINTS, PIP_CONFIG, UV_SHIM)
_VENV_FOLDERS = ("bin", "etc", "include", "lib", "lib64", "man", "share")
_VENV_FILES = ("pyvenv.cfg", ".gitignore", ".lock", "CACHEDIR.TAG")

# What venv, virtualenv, installers, Python and the Finder make without a record, and nobody edits.
_GENERATED = re.compile(
    r"""
      \.lock | CACHEDIR\.TAG | lib64
    | bin/(python|pip-?)([23](\.\d+t?)?)? | bin/\N{MATHEMATICAL ITALIC SMALL PI}thon
    | .*/site-packages/(_virtualenv\.(py|pth) | [^/]*\.virtualenv)
    | .*/site-packages/[^/]*\.dist-info/(RECORD\.(jws|p7s) | INSTALLER | REQUESTED | uv_\w+\.json)
    | .*/site-packages/[^/]*\.egg-info/(PKG-INFO | [^/]*\.txt | (not-)?zip-safe)
    | (.*/)?\.DS_Store
    """,
    re.VERBOSE,
)
_ACTIVATION_SCRIPT = re.compile(r"bin/([aA]ctivate(\.\w+|_this\.py)?|deactivate\.\w+|pydoc\.bat)")

Digests = Mapping[str, list[str]]  # by path; two packages may share one


def sites(root: Path) -> list[str]:
    return sorted(str(site.relative_to(root)) for site in metadata.sites(root).values())


def packages(root: Path) -> list[Distribution]:
    """Those in an environment, or in a tree that is laid out like one."""
    return [package for site in sites(root) for package in metadata.distributions(root / site)]


def digests(root: Path, found: Iterable[Distribution]) -> dict[str, list[str]]:
    """The files of these packages, each with what their RECORDs say of its content."""
    by_path = defaultdict(list)
    for package in found:
        site = "/".join(package.path.parts[len(root.parts) : -1])
        for name, digest in package.files().items():
            path = name if name.startswith("/") else os.path.normpath(f"{site}/{name}")
            if not path.startswith(("/", "..", UNDO, KEPT)) and path != ".":
                by_path[path].append(digest)
    return dict(by_path)


def written(root: Path) -> dict[str, list[str]]:
    """Our own record: a digest for every version of a file that we wrote. Empty if it is damaged."""
    try:
        stored = schema.load(dict[str, tuple[str, ...]], schema.read_json(root / WRITTEN)["files"])
    except (OSError, ValueError, LookupError, TypeError):
        return {}
    return {path: list(versions) for path, versions in stored.items()}


def write(root: Path, contents: Mapping[str, bytes]) -> None:
    """Write files and record them. The record comes first, so that a kill leaves none unaccounted for."""
    known = written(root)
    for path, content in contents.items():
        known[path] = sorted({*known.get(path, ()), wheels.digest(content)})
    files.write(root / WRITTEN, json.dumps({"format": 1, "files": known}, indent=2) + "\n")
    for path, content in contents.items():
        if files.read(root / path) != content:
            (root / path).parent.mkdir(exist_ok=True)
            files.write(root / path, content)


def is_replaceable(root: Path, path: str, recorded: Digests) -> bool:
    """Whether deleting this file would lose nothing."""
    if is_bytecode(path) or (path in recorded and path.endswith(".dist-info/RECORD")):
        return True
    if any(_has_digest(f"{root}/{path}", digest) for digest in recorded.get(path, ())):
        return True
    if path in _OUR_REPORTS or path.endswith(files.DRAFT_SUFFIX) or _GENERATED.fullmatch(path):
        is_edited = any(recorded.get(path, ()))
        return not is_edited and not trees.is_folder(root / path)
    if path in (".gitignore", CONSTRAINTS):  # empty, or hiding the environment from git as uv's does
        return re.sub(rb"#.*", b"", files.read(root / path)).split() == [b"*"] or not files.read(root / path)
    if path == "pyvenv.cfg":  # people turn on the system's packages there, or leave comments
        return not re.search(rb"(?im)^\s*#|^include-system-site-packages\s*=\s*true", files.read(root / path))
    return False


def _has_digest(file: str, digest: str) -> bool:
    algorithm, _, value = digest.partition("=")
    with contextlib.suppress(OSError, ValueError, TypeError):
        if os.path.isfile(file):  # opening a named pipe would wait for ever
            with open(file, "rb", buffering=0) as stream:
                actual = hashlib.new(algorithm)
                while block := stream.read(1 << 20):
                    actual.update(block)
            # Some old wheels pad the digest, or use hex.
            return value.rstrip("=") in (wheels.encode(actual.digest()), actual.hexdigest())
    return False


def is_bytecode(path: str) -> bool:
    # Python writes NAME.pyc.NUMBER first, and a kill leaves that behind.
    return "__pycache__/" in path and path.rstrip("0123456789").endswith((".pyc", ".pyc."))


def is_activation_script(path: str) -> bool:
    return _ACTIVATION_SCRIPT.fullmatch(path) is not None


def is_ours(path: str) -> bool:
    """Whether this is a place where we write files ourselves, with no installer."""
    return path in OURS or path.endswith(files.DRAFT_SUFFIX) or is_activation_script(path)


def top_entries(root: Path) -> list[str]:
    """The entries that make up the environment, without those of a project that shares its folder.

    `lib` comes last, because the records in it name some of the others.
    """
    paths = {*_VENV_FOLDERS, *_VENV_FILES, *OURS, *digests(root, packages(root))}
    tops = {path.partition("/")[0] for path in paths}
    if not is_replaceable(root, PIP_CONFIG, written(root)):
        tops.remove(PIP_CONFIG)  # it may name the user's index, and suits any stack
    present = [name for name in os.listdir(root) if name in tops or name.endswith(files.DRAFT_SUFFIX)]
    return sorted(present, key=lambda name: name == "lib")


def is_empty(root: Path) -> bool:
    """Whether a new environment can be made here without anything in its way."""
    return all(name.startswith((".DS_Store", UNDO, KEPT)) for name in os.listdir(root))


def set_aside(root: Path) -> tuple[Path, ...]:
    """The folders of files that changes to this environment have set aside, oldest first."""
    return tuple(sorted(folder for folder in root.glob(f"{KEPT}/*") if folder.is_dir()))
