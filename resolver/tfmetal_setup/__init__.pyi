# ruff: noqa: I001
from .checks.verification import Verification as Verification
from .commands.add import add as add, remove as remove
from .commands.bench import Bench as Bench, bench as bench
from .commands.compare import Comparison as Comparison, ModelComparison as ModelComparison, compare as compare
from .commands.create import Creation as Creation, create as create
from .commands.doctor import Diagnosis as Diagnosis, doctor as doctor
from .commands.explain import explain as explain
from .commands.export import Export as Export, export as export
from .commands.plan import plan as plan
from .commands.upgrade import Upgrade as Upgrade, upgrade as upgrade
from .commands.verify import verify as verify
from .environment.receipt import Check as Check
from .errors import (
    CheckError as CheckError,
    InstallError as InstallError,
    NoStackError as NoStackError,
    SetupError as SetupError,
    UsageError as UsageError,
)
from .faults import Finding as Finding
from .install.apply import Result as Result
from .planning.plan import Plan as Plan
