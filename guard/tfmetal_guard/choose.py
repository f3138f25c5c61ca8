"""Choose the cures for this plugin, TensorFlow, macOS and processor, from the faults in faults.json."""

from __future__ import annotations

import fnmatch
import functools
import json
import operator
import platform
import re
from pathlib import Path
from typing import Any, NamedTuple, Tuple

from . import machine, record

Release = Tuple[int, ...]

_TENSORFLOWS = ("tensorflow-macos", "tensorflow", "tensorflow-cpu", "tf-nightly", "tf-nightly-cpu")
_LATER_THAN_ANY = "1000000"
_CLAUSE = re.compile(r"([<>=!~]+)(.*)")
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "===": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}


class Situation(NamedTuple):
    """What a fault's conditions are tested against. An empty version is one that could not be read."""

    machine: machine.Machine
    plugin: str
    tensorflow: str
    python: str
    packages: dict[str, str]


@functools.lru_cache(maxsize=None)
def catalogue() -> dict[str, Any]:
    """faults.json: the plugin's known releases, the faults, the cures, and the ops that none may move."""
    content: dict[str, Any] = json.loads(Path(__file__).with_name("faults.json").read_bytes())
    return content


def has_metal_plugin() -> bool:
    """Whether a GPU here would be Metal's. A mixed team has the guard beside CUDA too."""
    return platform.system() == "Darwin" or machine.plugin_release() is not None


def cures() -> list[str]:
    """The cures for the known faults of this environment, and those that this machine's checks added."""
    installed = machine.packages()
    here = Situation(
        machine=machine.detect(),
        plugin=machine.plugin_release() or "",
        tensorflow=next((installed[name] for name in _TENSORFLOWS if name in installed), ""),
        python=platform.python_version(),
        packages=installed,
    )
    return sorted({*known_cures(here), *record.read().cures})


def known_cures(at: Situation) -> set[str]:
    chosen = set()
    for fault in catalogue()["faults"]:
        if _applies(fault["when"], at):
            chosen.update(fault["cures"])
    return chosen


def _applies(when: dict[str, Any], at: Situation) -> bool:
    """A condition that cannot be tested holds: a needless cure costs only speed."""
    if "plugin" in when and not _covers_plugin(when["plugin"], at.plugin):
        return False
    if "macos" in when and not at.machine.is_mac:
        return False
    for key, version in (("tensorflow", at.tensorflow), ("python", at.python), ("macos", at.machine.macos)):
        if key in when and version and not is_within(version, when[key]):
            return False
    if "machines" in when and set(when["machines"]).isdisjoint(at.machine.kinds):
        return False
    if "chip" in when and at.machine.chip and not fnmatch.fnmatch(at.machine.chip.lower(), when["chip"]):
        return False
    return "package" not in when or when["package"] in at.packages


def _covers_plugin(specifiers: str, release: str) -> bool:
    """A release that we do not know is taken to have every fault that no release has fixed."""
    is_unknown = release not in catalogue()["plugins"]
    if is_unknown and is_within(_LATER_THAN_ANY, specifiers):
        return True
    return bool(release) and is_within(release, specifiers)


def is_within(version: str, specifiers: str) -> bool:
    """Whether the version's release numbers meet specifiers such as ">=2.16,!=2.17.*"."""
    clauses = _CLAUSE.findall(specifiers.replace(",", "\n"))
    return all(_meets(_numbers(version), sign, bound) for sign, bound in clauses)


def _meets(release: Release, sign: str, bound: str) -> bool:
    wanted = _numbers(bound)
    if sign == "~=":
        return _meets(release, ">=", bound) and _padded(release)[: len(wanted) - 1] == wanted[:-1]
    if bound.endswith(".*"):
        return bool(_COMPARISONS[sign](_padded(release)[: len(wanted)], wanted))
    return bool(_COMPARISONS[sign](_padded(release), _padded(wanted)))


def _numbers(version: str) -> Release:
    """(2, 22, 0) for "2.22.0rc1"."""
    digits = re.split(r"[^\d.]", version)[0]
    return tuple(int(part) for part in digits.split(".") if part)


def _padded(release: Release) -> Release:
    return (*release, 0, 0, 0, 0)[:4]
