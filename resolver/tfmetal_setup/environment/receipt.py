"""The receipt: what was installed in an environment, and what was proved.

Users keep these files, and the fields' names are their keys: add fields with defaults, and rename none.
"""

import datetime
import json
import shlex
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from tfmetal_setup import matrix, settings
from tfmetal_setup.environment import Environment
from tfmetal_setup.errors import UsageError
from tfmetal_setup.machine import Device, Machine
from tfmetal_setup.matrix import Matrix
from tfmetal_setup.planning.request import Request
from tfmetal_setup.planning.requirements import Requirements
from tfmetal_setup.settings import StrPath
from tfmetal_setup.util import files, schema

NAME = "tfmetal-receipt.json"
FORMAT = 1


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


@dataclass(frozen=True)
class Receipt:
    path: Path
    request: Request
    stack: str
    device: Device
    packages: dict[str, str]  # the lock
    matrix: Path | None = None  # a team's own
    cures: tuple[str, ...] = ()
    added: tuple[str, ...] = ()  # the names of the packages that the user asked for
    added_digest: str = ""  # stands for the last request's lines, which may hold credentials
    proof: Proof | None = None

    def remembering(self, wanted: Requirements) -> "Receipt":
        """Note what the user asked for by name, so that `upgrade` keeps it even if a lock once had it."""
        added = tuple(sorted({*self.added, *(line.name for line in wanted.lines if line.name)}))
        return replace(self, added=added, added_digest=wanted.digest() or self.added_digest)

    def with_proof(self, env: Environment, machine: Machine, checks: tuple[Check, ...]) -> "Receipt":
        today = datetime.date.today().isoformat()
        return replace(self, proof=Proof(today, _identity(machine), self._locked_versions(env), checks))

    def why_unproved(self, env: Environment, machine: Machine) -> str:
        """Why the checks must run again; empty if the proof stands."""
        if self.proof is None:
            return "It has not passed its checks yet"
        if self.proof.machine != _identity(machine):
            return f"It was checked on {self.proof.machine}, and this is {_identity(machine)}"
        differences = self._locked_versions(env).items() ^ self.proof.packages.items()
        changed = sorted({name for name, _ in differences})
        return f"Changed since it was checked: {', '.join(changed)}" if changed else ""

    def _locked_versions(self, env: Environment) -> dict[str, str]:
        relevant = self.packages.keys() - {"pip"}
        return {name: version for name, version in env.versions().items() if name in relevant}


def _identity(machine: Machine) -> str:
    """Rosetta concerns only the tool's own process, not the environment's."""
    return str(replace(machine, rosetta=False))


def read(root: Path) -> Receipt | None:
    """None if the environment has none."""
    file = root / NAME
    try:
        data = schema.read_json(file)
        schema.require_format(data, FORMAT, file)
        return schema.load_known(Receipt, data)
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        hint = f"Delete that file, or rebuild it all: tfmetal-setup create {shlex.quote(str(root))} --force"
        raise UsageError("bad-receipt", f"The receipt {file} is damaged: {error}", hint) from None


def read_if_sound(root: Path) -> Receipt | None:
    """For callers that can do without a receipt. `doctor` reports a damaged one."""
    try:
        return read(root)
    except UsageError:
        return None


def write(root: Path, receipt: Receipt) -> None:
    request = {key: getattr(receipt.request, key) for key in ("tensorflow", "keras", "python", "device")}
    data = {"format": FORMAT, **asdict(replace(receipt, request=Request())), "request": request}
    files.write(root / NAME, json.dumps(data, indent=2, default=str) + "\n")


def matrix_file(root: Path, given: StrPath | None) -> Path | None:
    """The team's matrix that the settings name, else the one that this environment was made from."""
    if named := settings.gather(matrix=given).matrix:
        return named
    receipt = read_if_sound(root)
    if receipt and receipt.matrix and receipt.matrix.exists():
        return receipt.matrix
    return None


def matrix_for(root: Path, given: StrPath | None) -> Matrix:
    return matrix.load(matrix_file(root, given))
