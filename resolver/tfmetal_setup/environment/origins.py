"""What installers keep no record of: where a package came from, and how it was asked for."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from tfmetal_setup.util import files, schema

NAME = "tfmetal-origins.json"


@dataclass(frozen=True)
class Record:
    """Each table goes by the package's name, and `addresses` by the file's."""

    origins: dict[str, str] = field(default_factory=dict)  # an option line, such as --find-links URL
    markers: dict[str, str] = field(default_factory=dict)
    addresses: dict[str, str] = field(default_factory=dict)  # as the user typed them, with their variables
    public: tuple[str, ...] = ()  # the packages that this tool took from the main index
    extras: dict[str, tuple[str, ...]] = field(default_factory=dict)  # of each package that was asked for
    format: int = 1


def read(root: Path) -> Record:
    return schema.read_record(root / NAME, Record)


def write(root: Path, record: Record) -> None:
    if record != read(root):
        files.write(root / NAME, json.dumps(vars(record), indent=2, sort_keys=True) + "\n")
