"""Look a package's name up in names.toml."""

import fnmatch
import functools
import re
from pathlib import Path
from typing import Any, Literal

from tfmetal_setup.util import schema


def why_dropped(name: str, *, on_a_mac: bool = False, in_a_file: bool = True) -> str:
    """Why a line that names this is left out; empty for an ordinary package."""
    for rule in _load()["dropped"]:
        applies = (on_a_mac or not rule.get("on_macs_only")) and (in_a_file or not rule.get("in_files_only"))
        if applies and rule["pattern"].match(name):
            return str(rule["why"])
    return ""


def meant_by(name: str, table: Literal["placeholders", "imports", "from-conda"]) -> str:
    """The index's name for the package that this name stands for; empty if the table does not have it."""
    return str(_load()[table].get(name, ""))


def is_public_channel(channel: str) -> bool:
    """A channel may be written as an address, and may end in a label or a platform."""
    path = re.sub(r"^https://([\w.]+\.)?(anaconda|prefix)\.(org|com|dev)/", "", channel)
    return path.partition("/")[0].lower() in _load()["conda"]["public_channels"]


def is_conda_only(name: str) -> bool:
    conda = _load()["conda"]
    is_listed = any(fnmatch.fnmatchcase(name, each) for each in conda["not_python"])
    return is_listed and name not in conda["python"]


@functools.cache
def _load() -> dict[str, Any]:
    names = schema.read_toml(Path(__file__).with_name("names.toml"))
    for rule in names["dropped"]:  # one pattern, since every line of a file is looked up
        rule["pattern"] = re.compile("|".join(map(fnmatch.translate, rule["names"])))
    return names
