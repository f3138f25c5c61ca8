"""Which of TensorFlow 1, TensorFlow 2, Keras 2 and Keras 3 has a name that a program asked for in vain."""

import difflib
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass

from tfmetal_setup.faults import load

# Errors call a public module by the path of the file behind it.
_KERAS = re.compile(r"^(?:tensorflow[\w.]*?\.)?(?:tf_)?keras\b(?:(?:\.api|\._v2|\._tf_keras)+(?:\.keras)?)?")
_TENSORFLOW = re.compile(r"^tensorflow(?:_core)?\b(?:\._api\.v[12])?(?:\.compat\.v2)?")

# The table lists the attributes of Keras's classes under their base class.
_BASE_BY_CLASS = {
    "Model": "Model",
    "Sequential": "Model",
    "Functional": "Model",
    "KerasTensor": "KerasTensor",
}
_BASE_BY_MODULE = {"keras.layers": "Layer", "keras.optimizers": "Optimizer", "keras.metrics": "Metric"}

_LIKENESS = 0.85  # of a misspelt name to the right one, in lower case


@dataclass(frozen=True)
class Name:
    """A name in a module, an attribute of a class, or an argument of a function."""

    scope: str  # as names.toml has it
    name: str
    written: str  # as a program would have it

    def apis(self) -> set[str]:
        """The APIs that have it."""
        return {api for api in load("names.toml") if self.name in _names(api, self.scope)}

    def respelt(self) -> str:
        """The name in the same module that was probably meant, or "" if none is like it."""
        names = [name for api in load("names.toml") for name in sorted(_names(api, self.scope))]
        candidates = {name.lower(): name for name in names}
        likely = difflib.get_close_matches(self.name.lower(), candidates, n=1, cutoff=_LIKENESS)
        return candidates[likely[0]] if likely else ""


def sought(groups: Mapping[str, str]) -> Name:
    """The name that an error says is missing, from the groups that the part `missing-name` matched."""
    name = groups["name"]
    if "function" in groups:
        return Name(f"{groups['function']}()", name, f"{groups['function']}({name}=...)")
    if "class" in groups:
        return Name(_base_of(groups["class"]), name, f"{groups['class']}.{name}")
    module = _KERAS.sub("keras", groups["module"])
    module = _TENSORFLOW.sub("tf", module)
    return Name(module, name, f"{module}.{name}")


def _base_of(class_name: str) -> str:
    if class_name in _BASE_BY_CLASS:
        return _BASE_BY_CLASS[class_name]
    for module, base in _BASE_BY_MODULE.items():
        if class_name[0].isupper() and class_name in _names("keras-3", module):
            return base
    return ""


@functools.cache
def _names(api: str, scope: str) -> frozenset[str]:
    return frozenset(load("names.toml")[api].get(scope, "").split())
