"""The guard of tfmetal-setup: works around the faults of Apple's Metal plugin when TensorFlow is imported.

TFMETAL_GUARD=0 turns the cures off. TFMETAL_DEVICE=cpu runs a program on the CPU.

Every start of Python pays for this module, so it loads no other and only waits for TensorFlow.
"""

import _frozen_importlib
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

# The modules whose loading the guard acts on. `importing.after_import` adds to them.
awaited = {"tensorflow"}
_watching = False


class GuardError(RuntimeError):
    """The guard cannot do its job. It is no ImportError, which programs take for "not installed"."""


def watch() -> None:
    """Wait for TensorFlow. The .pth file calls this, and so does starters/in_tensorflow.py."""
    global _watching
    if _watching:
        return
    _watching = True

    # A finder in sys.meta_path is passed over once another goes in front of it, as pytest's does.
    # Every import goes through this function, whichever finder answers.
    machinery: Any = _frozen_importlib
    find_spec = machinery._find_spec

    def find_spec_for_guard(name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        spec: ModuleSpec | None = find_spec(name, path, target)
        if spec is not None and name in awaited:
            spec = _startup().found(spec)
        return spec

    machinery._find_spec = find_spec_for_guard
    if "importlib.util" in sys.modules:  # it keeps a reference of its own
        vars(sys.modules["importlib.util"])["_find_spec"] = find_spec_for_guard

    if "tensorflow" in sys.modules:
        _startup().begin()


def _startup() -> "Any":
    try:
        from .startup import begin, found  # noqa: F401
    except Exception as error:
        import shlex

        raise GuardError(
            f"tfmetal guard: COULD NOT START ({error!r}). TensorFlow was not loaded, because results on "
            f"the GPU could be wrong. Run `tfmetal-setup doctor {shlex.quote(sys.prefix)} --fix`."
        ) from error
    return sys.modules[f"{__name__}.startup"]
