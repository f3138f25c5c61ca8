"""Settings, and the checks on the API's arguments, which the command line shares.

Arguments beat variables, which beat the project, which beats the user's config.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

import platformdirs

from tfmetal_setup.errors import UsageError
from tfmetal_setup.redaction import brief
from tfmetal_setup.util import files, schema
from tfmetal_setup.util.logs import logger

StrPath = str | os.PathLike[str]

MAX_SECONDS = 7 * 24 * 60 * 60

_MAX_VERSION_OR_PATH = 4000
_PREFIX = "TFMETAL_SETUP_"
_LISTS = ("packages", "requirements", "extras", "without")
_VARIABLES = ("tensorflow", "keras", "python", "device", "matrix")
# Our table's name as a header or a key, in any of TOML's spellings, and with the common slip of `_`.
_TABLE_NAME = re.compile(rb"""(?m)(\btool\s*\.\s*["']?|^[ \t]*["']?)tfmetal[-_]setup["']?\s*[\].=](?!=)""")


class Options(TypedDict, total=False):
    """What selects a stack. None leaves an option to the settings."""

    tensorflow: str | None
    keras: Literal[2, 3] | None
    python: StrPath | None
    device: Literal["auto", "gpu", "cpu"] | None
    packages: Sequence[str] | None
    requirements: Sequence[StrPath] | None
    extras: Sequence[str] | None
    without: Sequence[str] | None
    matrix: StrPath | None


@dataclass(frozen=True)
class Settings:
    tensorflow: str | None = None
    keras: Literal[2, 3] | None = None
    python: str | None = None
    device: Literal["auto", "gpu", "cpu"] | None = None
    packages: tuple[str, ...] = ()
    requirements: tuple[Path, ...] = ()
    extras: tuple[str, ...] = ()  # of those files
    without: tuple[str, ...] = ()  # packages that they name, to leave out
    matrix: Path | None = None
    kernel: bool = False


def gather(**options: Unpack[Options]) -> Settings:
    values = _from_file(user_config())
    values |= _from_project()
    values |= _from_variables()
    values |= _from_arguments(options)
    return Settings(**values)


def given(**options: Unpack[Options]) -> Settings:
    """The arguments alone, for a command that starts from an environment as it is."""
    return Settings(**_from_arguments(options))


def user_config() -> Path:
    return platformdirs.user_config_path("tfmetal-setup") / "config.toml"


def check_flags(**flags: object) -> None:
    """Refuse text such as "false", which would count as true. None counts as false."""
    for name, value in flags.items():
        if value is not None and not (isinstance(value, int) and value in (0, 1)):
            raise _bad_argument(name, value, "True or False")


def check_seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= MAX_SECONDS:
        raise _bad_argument(name, value, f"a positive number of seconds, at most {MAX_SECONDS}")
    return float(value)


def check_text(name: str, value: object) -> str:
    """Text that can be passed to another program. A path counts as its text."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or re.search(r"[\0\ud800-\udc7f\udd00-\udfff]", text):
        raise _bad_argument(name, value, "plain text")
    return text


def check_texts(name: str, values: object) -> tuple[str, ...]:
    """A list of texts. One text alone is a list of one, and never a list of its letters."""
    if isinstance(values, str | os.PathLike):
        values = [values]
    if isinstance(values, bytes) or not isinstance(values, Iterable):
        raise _bad_argument(name, values, "a list of texts")
    return tuple(check_text(name, value) for value in values)


def _bad_argument(name: str, value: object, expected: str) -> UsageError:
    message = f"{name} must be {expected}, not {brief(value)}."
    return UsageError("bad-request", message, f"Correct {name}, then try again.")


def _from_arguments(options: Mapping[str, object]) -> dict[str, Any]:
    """They are checked as the values in a settings file are."""
    table: dict[str, object] = {}
    for name, value in options.items():
        if name in _LISTS and value is not None:
            value = list(check_texts(name, value)) or None
        if value is not None:
            table[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return _checked(table, "the arguments", Path())


def _from_variables() -> dict[str, Any]:
    table: dict[str, object] = {}
    for name in _VARIABLES:
        value = os.environ.get(_PREFIX + name.upper(), "").strip()
        if name == "keras" and value in ("2", "3"):
            table[name] = int(value)
        elif value:
            table[name] = value
    return _checked(table, f"the {_PREFIX} variables", Path())


def _from_project() -> dict[str, Any]:
    """The nearest pyproject.toml that has our table, looking no further up than the repository's root."""
    here = files.current_folder()
    for folder in (here, *here.parents):
        file = folder / "pyproject.toml"
        if os.access(file, os.R_OK) and file.is_file() and _mentions_table(file):
            return _from_file(file, "tool", "tfmetal-setup")
        if os.path.lexists(folder / ".git"):
            break
    return {}


def _mentions_table(file: Path) -> bool:
    """A project that holds no settings of ours is not ours to judge, even if its file is broken."""
    with file.open("rb") as stream:
        data = stream.read(schema.MAX_FILE_BYTES)
    # Without its NULs, a UTF-16 file matches too.
    return _TABLE_NAME.search(data.replace(b"\0", b"")) is not None


def _from_file(file: Path, *keys: str) -> dict[str, Any]:
    """The settings in a TOML file, in the table that `keys` lead to."""
    try:
        table = schema.read_toml(file)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError) as error:
        raise UsageError("bad-settings", f"Cannot read {file}: {error}", "Correct the file.") from None
    for key in keys:
        if not isinstance(table, dict):
            return {}
        if "tfmetal_setup" in table:
            message = f"The table in {file} must be named [tool.tfmetal-setup]."
            raise UsageError("bad-settings", message, "Replace its underscore with a hyphen.")
        table = table.get(key, {})
    if table:
        logger.info("Using the settings in %s", file)
    return _checked(table, str(file), file.parent)


def _checked(table: dict[str, object], source: str, base: Path) -> dict[str, Any]:
    """The given keys, validated, with their paths taken from `base`."""
    try:
        found = schema.load(Settings, table)
    except ValueError as error:
        hint = "Correct it, or upgrade tfmetal-setup if it comes from a newer release."
        raise UsageError("bad-settings", f"Bad setting in {source}: {error}", hint) from None
    check_texts("packages", found.packages)
    for name, version in (("tensorflow", found.tensorflow), ("python", found.python)):
        if version and len(check_text(name, version)) > _MAX_VERSION_OR_PATH:
            raise _bad_argument(name, version, f"at most {_MAX_VERSION_OR_PATH} characters")
    if found.python and "/" in found.python:
        found = replace(found, python=str(files.absolute(_under(base, Path(found.python)))))
    if found.matrix:
        found = replace(found, matrix=_under(base, found.matrix))
    found = replace(found, requirements=tuple(_under(base, path) for path in found.requirements))
    return {key: getattr(found, key) for key in table}


def _under(base: Path, path: Path) -> Path:
    """A checked path. It stays relative if it and `base` are, so that messages name it as it was typed."""
    check_text("A path", path)
    joined = base / os.path.expanduser(path)
    files.absolute(joined)
    return joined
