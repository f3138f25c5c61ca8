"""Load Apple's plugin into a TensorFlow that cannot load it. bridge/bridge.c is the library's source."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import shlex
import sys
from pathlib import Path

from .. import choose, machine
from ..notices import say_once


def _tensorflow_release() -> str:
    """Such as "2.22". This is asked while TensorFlow is still loading."""
    version: str = importlib.import_module("tensorflow.python.framework.versions").VERSION
    return ".".join(version.split(".")[:2])


@functools.lru_cache(maxsize=None)
def is_needed() -> bool:
    """Whether there is a plugin that TensorFlow would not find, or would fail to import with."""
    plugin = machine.find_plugin() if machine.BRIDGE.exists() else None
    if plugin is None:
        return False
    if plugin.folder == machine.CARRIED:
        return True
    # A release that we do not know may be one that Apple has made for this TensorFlow.
    is_known = plugin.release in choose.catalogue()["plugins"]
    return is_known and choose.is_within(_tensorflow_release(), choose.catalogue()["bridge"]["needed"])


def is_possible() -> bool:
    """Whether the matrix bridges this plugin to this TensorFlow. If not, the user is told."""
    plugin = machine.find_plugin()
    assert plugin
    if choose.catalogue()["bridge"]["plugins"].get(_tensorflow_release()) == plugin.release:
        return True
    say_once(
        f"Apple's plugin {plugin.release} cannot load into TensorFlow {_tensorflow_release()}, so this "
        f"program runs on the CPU. To mend that: tfmetal-setup doctor {shlex.quote(sys.prefix)} --fix"
    )
    return False


@functools.lru_cache(maxsize=None)  # TensorFlow aborts if a plugin registers twice
def load() -> None:
    """Give TensorFlow the GPU, or tell the user why it has none."""
    failure = _open()
    if failure:
        say_once(
            f"Apple's plugin did not load through the bridge ({failure}), so this program runs on the CPU."
        )
        return
    loader = importlib.import_module("tensorflow.python.framework.load_library")
    loader.load_pluggable_device_library(str(machine.BRIDGE))


def _open() -> str:
    """Open both libraries, and return what went wrong. Once TensorFlow has them, any error would abort."""
    plugin = machine.find_plugin()
    assert plugin
    library = next(Path(plugin.folder).glob("tensorflow-plugins/lib*metal*"), None)
    if library is None:
        return "its library is missing"
    try:
        open_plugin = ctypes.CDLL(str(machine.BRIDGE)).tfmetal_bridge_open
    except OSError as error:
        return str(error)
    open_plugin.restype = ctypes.c_char_p
    return os.fsdecode(open_plugin(os.fsencode(library)) or b"")
