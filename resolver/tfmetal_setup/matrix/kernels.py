"""Which GPU kernels each release of Apple's plugin registers.

`kernels.csv` is generated from the Apple silicon binaries by `python -m emulator tables`. An op that a
release lacks can still run on the GPU: TensorFlow itself gives every device the ops that only move or
describe tensors, such as Identity, Reshape, Shape and ReadVariableOp.
"""

import csv
import functools
from pathlib import Path

from packaging.version import Version

TABLE = Path(__file__).with_name("kernels.csv")

# The table spells types as TensorFlow's error messages do. Its Python API has other names for three.
_TYPE_NAMES = {"float16": "half", "float32": "float", "float64": "double"}


@functools.cache
def _rows() -> list[dict[str, str]]:
    with TABLE.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@functools.cache
def releases() -> list[Version]:
    """The plugin releases that have a table, oldest first."""
    return sorted(map(Version, {release for row in _rows() for release in row["plugins"].split()}))


def registered(plugin: Version | str) -> list[dict[str, str]]:
    """A release's rows, each with its op, types, host_memory and oldest macos. Empty if it has no table."""
    return [row for row in _rows() if str(plugin) in row["plugins"].split()]


def has_kernel(plugin: Version | str, op: str, dtype: str | None = None) -> bool:
    """Whether a release has a kernel for an op, for any type or for `dtype`."""
    for row in registered(plugin):
        # As in "T=float Tidx=int32", the first type is that of the values, and any others are of indices.
        of_values = row["types"].partition(" ")[0].partition("=")[2]
        if row["op"] == op and (not dtype or of_values in ("", _TYPE_NAMES.get(dtype, dtype))):
            return True
    return False
