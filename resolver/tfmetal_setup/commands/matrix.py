"""`matrix`: list every stack with its evidence."""

import datetime
from dataclasses import dataclass

from tfmetal_setup import settings
from tfmetal_setup.machine import Device, Machine, Platform, describe
from tfmetal_setup.matrix import Stack, evidence, load
from tfmetal_setup.matrix.evidence import Evidence
from tfmetal_setup.matrix.support import gpu_stacks, unavailable
from tfmetal_setup.settings import StrPath


@dataclass(frozen=True)
class ListedStack:
    stack: Stack
    evidence: dict[Platform, Evidence]
    reported_here: bool  # a report comes from this chip and this macOS
    device: Device | None  # the best that it can use on this machine; None if it does not install here


@dataclass(frozen=True)
class Listing:
    machine: Machine
    updated: datetime.date
    stacks: tuple[ListedStack, ...]  # newest first


def list_stacks(path: StrPath | None, macos: str | None, chip: str | None) -> Listing:
    matrix = load(settings.gather(matrix=path).matrix)
    machine = describe(macos, chip, matrix.newest_macos)
    audits = evidence.read(matrix)
    on_gpu = gpu_stacks(machine, matrix)
    stacks = []
    for stack in matrix.newest_first():
        found = evidence.gather(matrix, audits, stack)
        reported_here = machine.platform in found and found[machine.platform].from_like(machine)
        device: Device | None = None
        if not unavailable(machine, stack):
            device = "gpu" if stack in on_gpu else "cpu"
        stacks.append(ListedStack(stack, found, reported_here, device))
    return Listing(machine, matrix.updated, tuple(stacks))
