"""The checks' ids, in the order that they run. `verify -v` says what each proved."""

import json

from tfmetal_setup.util.files import GUARD_SOURCE

_IDS = json.loads((GUARD_SOURCE / "checks" / "ids.json").read_bytes())

STARTUP: tuple[str, ...] = tuple(_IDS["startup"])
GATING: tuple[str, ...] = (*_IDS["sweep"], *_IDS["programs"], "exit")  # `create` needs these to pass
FULL: tuple[str, ...] = tuple(_IDS["full"])  # `verify --full` adds these

# What a new package can break while TensorFlow and the guard stay as they were.
QUICK = (*STARTUP, "pandas-first")
