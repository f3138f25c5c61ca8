"""Give a Mac a TensorFlow that imports, trains on the GPU and computes the right numbers.

Every function returns a frozen dataclass or raises `SetupError`, and none prints. Progress goes to the
`tfmetal_setup` logger.
"""

import importlib
from typing import TYPE_CHECKING

from tfmetal_setup.errors import CheckError, InstallError, NoStackError, SetupError, UsageError

if TYPE_CHECKING:
    from tfmetal_setup.checks.verification import Verification
    from tfmetal_setup.commands.add import add, remove
    from tfmetal_setup.commands.bench import Bench, bench
    from tfmetal_setup.commands.compare import Comparison, ModelComparison, compare
    from tfmetal_setup.commands.create import Creation, create
    from tfmetal_setup.commands.doctor import Diagnosis, doctor
    from tfmetal_setup.commands.explain import explain
    from tfmetal_setup.commands.export import Export, export
    from tfmetal_setup.commands.plan import plan
    from tfmetal_setup.commands.upgrade import Upgrade, upgrade
    from tfmetal_setup.commands.verify import verify
    from tfmetal_setup.environment.proof import Check
    from tfmetal_setup.faults import Finding
    from tfmetal_setup.install.apply import Result
    from tfmetal_setup.planning.plan import Plan

__all__ = [
    "Bench", "Check", "CheckError", "Comparison", "Creation", "Diagnosis", "Export", "Finding",
    "InstallError", "ModelComparison", "NoStackError", "Plan", "Result", "SetupError", "Upgrade",
    "UsageError", "Verification",
    "add", "bench", "compare", "create", "doctor", "explain", "export", "plan", "remove", "upgrade",
    "verify",
]  # fmt: skip

# Each module loads on first use, which keeps the quick commands quick.
_MODULES = {
    "commands.add": ("add", "remove"),
    "commands.compare": ("Comparison", "ModelComparison", "compare"),
    "environment.proof": ("Check",),
    "commands.doctor": ("Diagnosis", "doctor"),
    "commands.create": ("Creation", "create"),
    "commands.explain": ("explain",),
    "commands.export": ("Export", "export"),
    "faults": ("Finding",),
    "commands.plan": ("plan",),
    "install.apply": ("Result",),
    "planning.plan": ("Plan",),
    "commands.bench": ("Bench", "bench"),
    "checks.verification": ("Verification",),
    "commands.upgrade": ("Upgrade", "upgrade"),
    "commands.verify": ("verify",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
