"""A Python environment, read from its files, so that it works when nothing in it can run."""

import contextlib
import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.version import Version

from tfmetal_setup.environment import metadata
from tfmetal_setup.environment.metadata import Distribution as Distribution
from tfmetal_setup.errors import UsageError
from tfmetal_setup.util import files
from tfmetal_setup.util.interpreter import probe

Kind = Literal["venv", "conda", "conda-base", "system"]
# Under site-packages: the plugin of a bridged stack. The folder is laid out like site-packages itself.
CARRIED_PLUGIN = "tfmetal_guard/bridge/carried"


@dataclass(frozen=True)
class Environment:
    root: Path
    kind: Kind
    python: Path
    version: Version
    sites: tuple[Path, ...]  # in the order that Python searches them

    @property
    def site_packages(self) -> Path:
        return self.sites[0]

    def require_changeable(self, hint: str, code: str = "bad-target") -> None:
        if self.root.samefile(sys.prefix):
            raise UsageError(code, f"{self.root} is the environment that tfmetal-setup runs from.", hint)
        if self.kind in ("system", "conda-base"):
            message = f"{self.root} is a {self.kind} Python, which tfmetal-setup never changes."
            raise UsageError(code, message, hint)

    def moved_from(self) -> Path | None:
        """The other folder that its activation script points to, as its scripts then do too."""
        script = files.read(self.root / "bin" / "activate").decode(errors="surrogateescape")
        for value in re.findall(r"(?m)^\s*(?:export )?VIRTUAL_ENV=(.+)$", script):
            with contextlib.suppress(ValueError, IndexError):
                folder = Path(shlex.split(value)[0])
                # In a relocatable environment a command works it out.
                if self.kind == "venv" and folder.is_absolute():
                    return None if os.path.exists(folder) and self.root.samefile(folder) else folder
        return None

    def distributions(self) -> dict[str, Distribution]:
        """By name. Where two folders have one name, the one that Python would import."""
        found: dict[str, Distribution] = {}
        for site in reversed(self.sites):
            for distribution in metadata.distributions(site):
                found[distribution.name] = distribution
        return dict(sorted(found.items()))

    def versions(self) -> dict[str, str]:
        return {name: str(distribution.version) for name, distribution in self.distributions().items()}

    def has_tensorflow(self) -> bool:
        return any((site / "tensorflow" / "__init__.py").is_file() for site in self.sites)

    def plugins(self) -> list[Path]:
        """The device libraries that TensorFlow will load."""
        found = [file for site in self.sites for file in sorted(site.glob("tensorflow-plugins/*"))]
        return [file for file in found if file.suffix in (".dylib", ".so")]


def find(path: str | os.PathLike[str]) -> Environment:
    """The environment in a folder, or the one that an interpreter belongs to."""
    given = files.absolute(path)
    if not os.path.lexists(given):
        given = Path(shutil.which(path) or given).absolute()  # a command, such as python3
    is_interpreter = os.path.lexists(given) and not given.is_dir() and given.name.startswith("python")
    root = given.parent.parent if is_interpreter else given
    if env := _in_folder(Path(os.path.realpath(root))):
        return env

    python = given if is_interpreter else root / "bin" / "python3"
    if not python.exists():
        hint = "Give an environment's folder or its python. To make a new one: tfmetal-setup create ENV"
        raise UsageError("no-environment", f"There is no Python environment at {given}.", hint)
    interpreter = probe(python)
    # A shim or a link may still lead to a virtual or conda environment.
    if env := _in_folder(interpreter.prefix):
        return env
    return Environment(interpreter.prefix, "system", python, interpreter.version, interpreter.sites)


def _venv_config(root: Path) -> dict[str, str]:
    """pyvenv.cfg, read as Python's `site` reads it; empty if there is none."""
    config = {}
    for line in files.read(root / "pyvenv.cfg").decode(errors="replace").splitlines():
        key, equals, value = line.partition("=")
        if equals:
            config[key.strip().lower()] = value.strip()
    return config


def _in_folder(root: Path) -> Environment | None:
    config = _venv_config(root)
    kind: Kind
    if config:
        kind = "venv"
    elif (root / "conda-meta").is_dir():
        kind = "conda-base" if (root / "condabin").is_dir() else "conda"
    else:
        return None

    site_of = metadata.sites(root)
    stated = re.match(r"\d\.\d+", config.get("version_info") or config.get("version") or "")
    if not stated and not site_of:
        return None
    version = Version(stated[0]) if stated else max(site_of)
    usual_site = f"lib/python{version}/site-packages"
    sites = [site_of.get(version, root / usual_site)]
    if config.get("include-system-site-packages", "").lower() == "true" and "home" in config:
        sites.append(Path(config["home"]).parent / usual_site)
    return Environment(root, kind, root / "bin" / "python", version, tuple(sites))
