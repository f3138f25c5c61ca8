"""Turn TOML or JSON data into frozen dataclasses, naming the key of any mistake.

msgspec.convert would pass over a misspelt key of a dataclass in silence.
"""

import dataclasses
import datetime
import functools
import json
import re
import tomllib
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

from tfmetal_setup.errors import UsageError
from tfmetal_setup.redaction import brief

T = TypeVar("T")

MAX_FILE_BYTES = 4 << 20

_NAMES = {
    str: "text in quotes",
    int: "a whole number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
    datetime.date: "a date",
}
# tomllib takes time and memory by the square of a dotted key's length.
_ENDLESS_KEY = re.compile(r"""(?m)(?:^|[\[{,])(?:[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.){50}""")
_hints = functools.cache(typing.get_type_hints)


class SchemaError(ValueError):
    """A mistake in the data, at `key`."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key.lstrip('.')}: {problem}" if key else problem)


def read_text(path: Path) -> str:
    """A small file that a person may have edited: UTF-8, or what its byte order mark says, as for pip.

    Like every reader here, it raises OSError or ValueError and nothing else.
    """
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_FILE_BYTES >> 20} MB")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise ValueError("it is not saved as UTF-8") from None


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    if _ENDLESS_KEY.search(text):
        raise ValueError("it has a key with over 50 parts")
    return parse(tomllib.loads, text)


def read_json(path: Path) -> Any:
    return parse(json.loads, read_text(path))


def read_record(path: Path, kind: type[T]) -> T:
    """One of our own records, which no command depends on. It is empty if the file is missing or damaged."""
    try:
        return load_known(kind, read_json(path))
    except (OSError, ValueError):
        return kind()


def parse(parser: Callable[[str], T], text: str) -> T:
    """Run a recursive parser, such as TOML's, JSON's or YAML's, on text that may nest without end."""
    try:
        return parser(text)
    except RecursionError:
        raise ValueError("its brackets are nested too deeply") from None


def require_format(data: object, newest: int, path: Path) -> None:
    """Refuse a file that a later release wrote, before its unknown keys are taken for mistakes."""
    found = data.get("format") if isinstance(data, dict) else None
    if isinstance(found, int) and found > newest:
        message = f"{path} has format {found}, from a newer tfmetal-setup; this one reads format {newest}."
        raise UsageError("newer-format", message, "Upgrade tfmetal-setup.")


def load(kind: type[T], value: object, key: str = "") -> T:
    """Build `kind` from `value`. Any class that is not a dataclass or a plain type is parsed from text."""
    result: T = _convert(kind, value, key)
    return result


def load_known(kind: type[T], value: object) -> T:
    """Like `load`, for a table that a program wrote. A later release may have added keys to it."""
    table = load(dict, value)
    if dataclasses.is_dataclass(kind):
        table = {key: table[key] for key in table if key in kind.__dataclass_fields__}
    return load(kind, table)


def _convert(kind: Any, value: Any, key: str) -> Any:
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # only ever `X | None`
        return None if value is None else _convert(arguments[0], value, key)
    if origin is Literal:
        return _choice(arguments, value, key)
    if origin is tuple:
        items = enumerate(_expect(list, value, key))
        return tuple(_convert(arguments[0], item, f"{key}[{position}]") for position, item in items)
    if origin is dict:
        name_kind, item_kind = arguments
        return {
            _convert(name_kind, name, key): _convert(item_kind, item, f"{key}.{name}")
            for name, item in _expect(dict, value, key).items()
        }
    if dataclasses.is_dataclass(kind):
        return _record(kind, _expect(dict, value, key), key)
    if kind in _NAMES:
        return _expect(kind, value, key)
    text = _expect(str, value, key)
    return _build(lambda: kind(text), key)


def _choice(choices: tuple[object, ...], value: object, key: str) -> object:
    for choice in choices:
        if type(value) is type(choice) and value == choice:  # True equals 1, and is not the same choice
            return value
    raise SchemaError(key, f"expected one of {', '.join(map(repr, choices))}, found {brief(value)}")


def _record(kind: Any, table: dict[str, object], key: str) -> object:
    hints = _hints(kind)
    for name in table:
        if name not in hints:
            import difflib  # most runs never need it

            close = difflib.get_close_matches(name, hints, n=1)
            advice = f"did you mean {close[0]}?" if close else f"expected one of {', '.join(hints)}"
            raise SchemaError(f"{key}.{name}", f"unknown key; {advice}")
    for field in dataclasses.fields(kind):
        is_required = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
        if is_required and field.name not in table:
            raise SchemaError(f"{key}.{field.name}", "missing")
    values = {name: _convert(hints[name], value, f"{key}.{name}") for name, value in table.items()}
    return _build(lambda: kind(**values), key)


def _build(make: Callable[[], T], key: str) -> T:
    try:
        return make()
    except ValueError as error:
        first_line = str(error).partition("\n")[0]
        raise SchemaError(key, first_line) from None
    except RecursionError:
        raise SchemaError(key, "its brackets are nested too deeply") from None


def _expect(kind: type[T], value: object, key: str) -> T:
    if type(value) is not kind:
        raise SchemaError(key, f"expected {_NAMES[kind]}, found {brief(value)}")
    return value
