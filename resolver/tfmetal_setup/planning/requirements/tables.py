"""Take values out of a TOML document, naming the key of any that has the wrong type."""

import posixpath
import re
from typing import Any
from urllib.parse import quote

from tfmetal_setup.util import schema

Table = dict[str, Any]


def table(document: Table, *keys: str) -> Table:
    """The table under these keys; empty if there is none."""
    for depth, key in enumerate(keys, start=1):
        document = schema.load(dict, document.get(key, {}), ".".join(keys[:depth]))
    return document


def tables(parent: Table, key: str) -> tuple[Table, ...]:
    """A list of tables, which may be written as a single one."""
    value = parent.get(key, [])
    entries = [value] if isinstance(value, dict) else schema.load(list, value, key)
    return tuple(schema.load(dict, entry, key) for entry in entries)


def texts(parent: Table, key: str) -> tuple[str, ...]:
    return schema.load(tuple[str, ...], parent.get(key, []), key)


def text(parent: Table, key: str) -> str:
    return schema.load(str, parent.get(key, ""), key)


def entry(name: str, value: object) -> Table:
    """A dependency of Pipenv, Poetry or pixi, which may be written as just its version."""
    return {"version": value} if isinstance(value, str) else schema.load(dict, value, name)


def location(entry: Table) -> str:
    """The path or address in an entry such as {git = "...", tag = "v1"}; empty if it comes from an index.

    Poetry, Pipenv and uv all write these alike.
    """
    address = text(entry, "path") or text(entry, "url") or text(entry, "file")
    if repository := text(entry, "git"):
        if "://" not in repository:  # git@host:owner/name.git
            repository = "ssh://" + repository.replace(":", "/", 1)
        address = repository if repository.startswith("git+") else f"git+{repository}"
        revision = text(entry, "rev") or text(entry, "ref") or text(entry, "tag") or text(entry, "branch")
        if revision:
            address += f"@{revision}"
    subdirectory = text(entry, "subdirectory")
    if re.match(r"[\w+]+://|file:", address):
        return f"{address}#subdirectory={subdirectory}" if subdirectory else address
    if not address:
        return ""
    # As an address, because a requirement cannot hold a path with a space.
    return "file:" + quote(posixpath.join(address, subdirectory).rstrip("/"))
