"""Which of an environment's distributions conda installed. The tool never changes those."""

import contextlib
import json
import shlex
from collections.abc import Iterable
from pathlib import Path


def files(root: Path) -> dict[str, str]:
    """The conda package that installed each file, by its path from the environment's root."""
    found: dict[str, str] = {}
    for file in root.glob("conda-meta/*.json"):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # such as macOS's ._ files
            record = json.loads(file.read_bytes())
            found |= dict.fromkeys(record["files"], record["name"])
    return found


def owners(root: Path) -> dict[str, str]:
    """The same for each distribution, by its metadata folder's name. conda's INSTALLER files may name pip."""
    inside_site = ((path.partition("site-packages/")[2], package) for path, package in files(root).items())
    return {path.partition("/")[0]: package for path, package in inside_site if "-info" in path}


def command(action: str, root: Path, packages: Iterable[str]) -> str:
    return shlex.join(["conda", action, "--prefix", str(root), *packages])
