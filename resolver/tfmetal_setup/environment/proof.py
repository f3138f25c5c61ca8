"""What the checks found, as the receipt keeps it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    """One result. `ops` are the op types that the CPU might take over; `output` is a failure's last words."""

    id: str
    status: Literal["pass", "fail", "skip"]
    detail: str
    ops: tuple[str, ...] = ()
    output: str = ""


@dataclass(frozen=True)
class Proof:
    """Checks that passed, and the conditions that they passed under."""

    date: str
    machine: str
    packages: dict[str, str]  # the lock's packages, as installed then
    checks: tuple[Check, ...]
