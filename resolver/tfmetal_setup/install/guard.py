"""Build the guard as a wheel, and install it so that pip and uv know it as one of their own."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from packaging.direct_url import ArchiveInfo, DirectUrl

from tfmetal_setup.environment import Environment, guard
from tfmetal_setup.install import bridged
from tfmetal_setup.matrix import Bridge, Matrix
from tfmetal_setup.util import files, wheels
from tfmetal_setup.util.logs import logger

_METADATA = """\
Metadata-Version: 2.1
Name: {name}
Version: {version}
Summary: Works around the faults of Apple's Metal plugin. Made by tfmetal-setup; it is on no index.
Classifier: Private :: Do Not Upload
"""

Extras = Mapping[str, Mapping[str, str]]  # the requirements of each, with their markers


@dataclass(frozen=True)
class Wheel:
    version: str
    file_name: str
    content: bytes

    @property
    def sha256(self) -> str:
        return wheels.sha256(self.content)

    def save(self, folder: Path) -> Path:
        """Write it into a folder, unless it is there already. uv reinstalls a wheel whose date changes."""
        path = folder / self.file_name
        if not path.is_file() or path.read_bytes() != self.content:
            files.write(path, self.content)
        return path


def build(matrix: Matrix, bridge: Bridge | None = None, extras: Extras | None = None) -> Wheel:
    """The guard for this matrix, with the bridge's plugin. It has the same bytes on every machine."""
    members = guard.files(matrix)
    requires = ""
    for extra, markers in (extras or {}).items():
        requires += f"Provides-Extra: {extra}\n"
        for line, marker in markers.items():
            requires += f"Requires-Dist: {line} ; ({marker}) and extra == '{extra}'\n"
    # A public index refuses a version with a "+", so no package there can pass for this one.
    content = repr((members, requires, bridge and bridge.sha256)).encode()
    version = f"{guard.tool_version().public}+g{hashlib.sha256(content).hexdigest()[:10]}"
    members |= bridged.files(bridge) if bridge else {}

    info = wheels.metadata_folder(guard.NAME, version)
    members[f"{info}/METADATA"] = (_METADATA.format(name=guard.NAME, version=version) + requires).encode()
    # Without this, tools that map imports to packages would say that `tensorflow` comes from the guard.
    members[f"{info}/top_level.txt"] = f"{guard.PACKAGE}\n".encode()
    return Wheel(version, *wheels.build(guard.NAME, version, members))


def install(env: Environment, matrix: Matrix, bridge: Bridge | None = None) -> None:
    """Replace any earlier guard. A file of the user's that is in the way stays as it is."""
    site_packages = env.site_packages
    wheel = build(matrix, bridge)
    origin = _keep(wheel)
    saved_at = origin.stat().st_mtime
    remove(env)

    # Written here and not by uv, which would overwrite whatever is in the way.
    info = wheels.metadata_folder(guard.NAME, wheel.version)
    members = {}
    for name, content in wheels.members(wheel.content).items():
        if name != f"{info}/RECORD" and not (site_packages / name).exists():
            members[name] = content
    members[f"{info}/INSTALLER"] = b"tfmetal-setup\n"
    members[f"{info}/REQUESTED"] = b""
    members[f"{info}/direct_url.json"] = _direct_url(origin, wheel)

    # The RECORD is first, so that it accounts for the files of an install that is interrupted.
    record = {f"{info}/RECORD": wheels.record(info, members)}
    for name, content in (record | members).items():
        path = site_packages / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        os.utime(path, (saved_at, saved_at))  # so that environments can share its bytecode


def remove(env: Environment) -> None:
    """Take any release of the guard out, and nothing else."""
    site_packages = env.site_packages
    (env.root / "tfmetal-fused.json").unlink(missing_ok=True)  # release 0.2.0's proof, for its guard alone
    for path in guard.paths(site_packages):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
            continue
        path.unlink()
        bytecode_folder = path.with_name("__pycache__")
        for bytecode in bytecode_folder.glob(f"{path.stem}.*.pyc"):
            bytecode.unlink()
        _remove_empty_folders(bytecode_folder, site_packages)


def _remove_empty_folders(innermost: Path, site_packages: Path) -> None:
    folder = innermost
    while folder != site_packages:
        with contextlib.suppress(OSError):  # it holds other files, or does not exist
            folder.rmdir()
        folder = folder.parent


def _keep(wheel: Wheel) -> Path:
    """Save the wheel outside the environment, so that a freeze still installs once that is deleted."""
    folder = platformdirs.user_data_path("tfmetal-setup") / "guards"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return wheel.save(folder)
    except OSError as error:
        logger.debug("The guard's wheel goes in a temporary folder: %s", error)
        return wheel.save(Path(tempfile.mkdtemp(prefix="tfmetal-guard-")))


def _direct_url(origin: Path, wheel: Wheel) -> bytes:
    """What a freeze names the guard by."""
    archive = ArchiveInfo(hashes={"sha256": wheel.sha256})
    source = DirectUrl(url=origin.absolute().as_uri(), archive_info=archive)
    return json.dumps(source.to_dict(generate_legacy_hash=True)).encode()
