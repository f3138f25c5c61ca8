"""`verify`: run the checks in any environment."""

import os
from dataclasses import replace
from typing import Literal

from tfmetal_setup import settings
from tfmetal_setup.checks.runner import run_checks
from tfmetal_setup.checks.verification import Verification
from tfmetal_setup.environment import guard, receipt
from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.environment.receipt import Receipt
from tfmetal_setup.install import transaction
from tfmetal_setup.machine import Device, detect
from tfmetal_setup.settings import StrPath
from tfmetal_setup.util import logs


def verify(
    path: StrPath,
    *,
    device: Literal["auto", "gpu", "cpu"] = "auto",
    full: bool = False,
    timeout: float | None = None,
) -> Verification:
    """Run the checks, with `auto` on the device that programs get. `timeout` is in seconds, for each step."""
    device = settings.given(device=device).device or "auto"
    settings.check_flags(full=full)
    if timeout is not None:
        timeout = settings.check_seconds("timeout", timeout)
    machine = detect()
    with logs.recording("verify") as log, transaction.reading(path) as env:
        old_receipt = receipt.read_if_sound(env.root)
        inventory = Inventory(env, machine, receipt.matrix_for(env.root, None))
        checked = _expected_device(inventory, old_receipt) if device == "auto" else device
        checks = run_checks(env.python, checked, full=full, timeout=timeout, may_hold=True)
        cures = guard.cures(env, inventory.matrix, inventory.situation)
        result = Verification(env, machine, checked, checks, cures, log)
        if old_receipt and old_receipt.device == checked and not full:
            _record(result, old_receipt)
    return result


def _expected_device(inventory: Inventory, old_receipt: Receipt | None) -> Device:
    env = inventory.env
    if (why := guard.why_held(env)) and guard.is_installed(env.site_packages):
        logs.logger.warning("The guard holds this environment on the CPU (%s)", why)
        return "cpu"
    was_made_for_gpu = old_receipt is not None and old_receipt.device == "gpu"
    return "gpu" if env.plugins() or inventory.carried_plugin or was_made_for_gpu else "cpu"


def _record(result: Verification, old_receipt: Receipt) -> None:
    """So that the next `create` neither repeats checks that passed nor trusts a proof that has failed."""
    env = result.env
    proved = old_receipt.with_proof(env, result.machine, result.checks)
    if os.access(env.root, os.W_OK):
        receipt.write(env.root, proved if result.ok else replace(proved, proof=None))
