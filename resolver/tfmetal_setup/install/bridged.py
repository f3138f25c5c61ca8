"""Fetch the plugin that the guard's wheel carries for a bridged stack."""

import functools
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from packaging.version import Version

from tfmetal_setup.environment import CARRIED_PLUGIN
from tfmetal_setup.install import uv
from tfmetal_setup.machine import Machine
from tfmetal_setup.matrix import Bridge, lock

# The bridge is built for Apple silicon alone. Any macOS that the plugin's wheel admits would do.
_MAC = Machine("apple-silicon", Version("99"), described=True)
_KEPT = ("tensorflow-plugins/lib*", "*.dist-info/LICENSE*", "*.dist-info/METADATA")


@functools.lru_cache(maxsize=1)
def files(bridge: Bridge) -> Mapping[str, bytes]:
    """The plugin's library and licence, unchanged, by their paths in the guard's wheel."""
    pin = lock.Pin(bridge.plugin.name, str(bridge.plugin_version), (bridge.sha256,))
    # uv checks the hash, and uses the user's index and cache.
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--python-version", str(bridge.python), "--target", scratch]
        uv.install(Path(sys.executable), [pin], _MAC, *options)
        found = {}
        for pattern in _KEPT:
            for path in sorted(Path(scratch).glob(pattern)):
                found[f"{CARRIED_PLUGIN}/{path.relative_to(scratch)}"] = path.read_bytes()
    return found
