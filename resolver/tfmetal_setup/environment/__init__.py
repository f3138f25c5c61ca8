"""A Python environment, read from its files, so that it works when nothing in it can run."""

import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.version import Version

from tfmetal_setup.environment import metadata
from tfmetal_setup.environment.metadata import Distribution as Distribution
from tfmetal_setup.errors import UsageError
from tfmetal_setup.util.files import absolute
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

    @property
    def is_own(self) -> bool:
        """Whether this tool is running from it."""
        return self.root.samefile(sys.prefix)

    def require_not_own(self, hint: str) -> None:
        if self.is_own:
            message = f"{self.root} is the environment that tfmetal-setup runs from."
            raise UsageError("bad-target", message, hint)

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
        files: list[Path] = []
        for site in self.sites:
            files += sorted(site.glob("tensorflow-plugins/*"))
        return [file for file in files if file.suffix in (".dylib", ".so")]


def find(path: str | os.PathLike[str]) -> Environment:
    """The environment in a folder, or the one that an interpreter belongs to."""
    given = absolute(path)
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


def venv_config(root: Path) -> dict[str, str]:
    """pyvenv.cfg, read as Python's `site` reads it; empty if there is none."""
    try:
        text = (root / "pyvenv.cfg").read_text(encoding="utf-8", errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return {}
    config = {}
    for line in text.splitlines():
        key, equals, value = line.partition("=")
        if equals:
            config[key.strip().lower()] = value.strip()
    return config


def _in_folder(root: Path) -> Environment | None:
    config = venv_config(root)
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
