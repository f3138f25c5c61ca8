"""What installers keep no record of: where a package came from, and for which machines it was asked."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from tfmetal_setup.util import addresses, files, schema

NAME = "tfmetal-origins.json"


def read(root: Path, key: Literal["origins", "markers", "addresses"] = "origins") -> dict[str, str]:
    """By name. A source is an option line without secrets, and the main index is not recorded.

    The addresses of files are as the user typed them, with their variables, and go by the file's name.
    """
    try:
        return schema.load(dict[str, str], schema.read_json(root / NAME)[key])
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def write(
    root: Path, origins: Mapping[str, str], markers: Mapping[str, str], typed: Mapping[str, str]
) -> None:
    cleaned = {name: addresses.clean(source) for name, source in origins.items()}
    if (cleaned, markers, typed) != (read(root), read(root, "markers"), read(root, "addresses")):
        data = {"format": 1, "origins": cleaned, "markers": markers, "addresses": typed}
        files.write(root / NAME, json.dumps(data, indent=2, sort_keys=True) + "\n")
