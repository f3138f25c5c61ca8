"""Look a package's name up in names.toml."""

import fnmatch
import functools
import re
from dataclasses import dataclass
from pathlib import Path

from tfmetal_setup.util import schema


@dataclass(frozen=True)
class _Dropped:
    why: str
    names: tuple[str, ...]
    on_macs_only: bool = False
    in_files_only: bool = False  # whoever names it on the command line gets it


@dataclass(frozen=True)
class _Conda:
    public_channels: tuple[str, ...]
    not_python: tuple[str, ...]
    python: tuple[str, ...]
    renamed: dict[str, str]


@dataclass(frozen=True)
class _Names:
    dropped: tuple[_Dropped, ...]
    placeholders: dict[str, str]
    imports: dict[str, str]
    conda: _Conda


def why_dropped(name: str, *, on_a_mac: bool = False, in_a_file: bool = True) -> str:
    """Why a line that names this is left out; empty for an ordinary package."""
    for rule in _load().dropped:
        applies = (on_a_mac or not rule.on_macs_only) and (in_a_file or not rule.in_files_only)
        if applies and _pattern(rule.names).match(name):
            return rule.why
    return ""


def placeholder_for(name: str) -> str:
    """The package that this name stands for; empty if it is no placeholder."""
    return _load().placeholders.get(name, "")


def imported_as(name: str) -> str:
    """The package that programs import by this name; empty if that is not known."""
    return _load().imports.get(name, "")


def renamed_from_conda(name: str) -> str:
    """What the index calls this conda package; empty if it has no other name."""
    return _load().conda.renamed.get(name, "")


def is_public_channel(channel: str) -> bool:
    """A channel may be written as an address, and may end in a label or a platform."""
    path = re.sub(r"^https://([\w.]+\.)?(anaconda|prefix)\.(org|com|dev)/", "", channel)
    return path.partition("/")[0].lower() in _load().conda.public_channels


def is_conda_only(name: str) -> bool:
    conda = _load().conda
    return name not in conda.python and _pattern(conda.not_python).match(name) is not None


@functools.cache
def _load() -> _Names:
    return schema.load(_Names, schema.read_toml(Path(__file__).with_name("names.toml")))


@functools.cache
def _pattern(globs: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, globs)))
