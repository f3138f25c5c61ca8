"""`create`: build an environment, or find that it already answers the request."""

import functools
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

from tfmetal_setup import environment, settings
from tfmetal_setup.checks import status
from tfmetal_setup.environment import Environment, drift, ownership
from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.environment.receipt import Receipt
from tfmetal_setup.errors import UsageError
from tfmetal_setup.install import backends, pythons, transaction
from tfmetal_setup.install import kernel as jupyter
from tfmetal_setup.install.apply import Checks, Result, apply
from tfmetal_setup.install.backends import Backend
from tfmetal_setup.install.change import Change
from tfmetal_setup.install.goal import Goal
from tfmetal_setup.machine import detect
from tfmetal_setup.planning.choice import exactly
from tfmetal_setup.planning.plan import Plan
from tfmetal_setup.planning.requirements import Requirements
from tfmetal_setup.settings import Options, Settings, StrPath
from tfmetal_setup.util import files, logs
from tfmetal_setup.util.interpreter import probe
from tfmetal_setup.util.logs import logger


@dataclass(frozen=True, kw_only=True)
class Creation(Result):
    """An environment that follows a plan."""

    plan: Plan
    kernel: str | None = None

    @functools.cached_property
    def fused(self) -> tuple[str, ...]:
        """The fused kernels that this machine has proved, and that are therefore on."""
        return status.read(self.python).fused if self.device == "gpu" and self.python.exists() else ()


def create(
    path: StrPath,
    *,
    force: bool = False,
    verify: bool = True,
    kernel: bool | None = None,
    timeout: float | None = None,
    **options: Unpack[Options],
) -> Creation:
    """Build and verify an environment. On any failure, what was there before is back."""
    settings.check_flags(force=force, verify=verify)
    timeout = None if timeout is None else settings.check_seconds("timeout", timeout)
    chosen = with_kernel(settings.gather(**options), kernel)
    root = _target(path)
    machine = detect()  # before the lock, which Windows cannot take

    with logs.recording("create"), transaction.claim(root):
        backend = backends.of(path, root, _existing_environment(root), chosen, machine)
        if backend.current and not force:
            change = _change_to_existing(backend, backend.current, str(path))
        else:
            change = backend.first_fitting(afresh=force)
        change.require_none_stranded("Uninstall them, or add --force for a new environment without them.")

        creation = follow_plan(backend, change, verify=verify, timeout=timeout)
        if force:
            gone = [f"{name}=={old}" for name, old in change.before.items() if name not in change.after]
            creation = replace(creation, outcome="created", dropped=tuple(gone))
        if chosen.kernel:
            creation = replace(creation, kernel=jupyter.register(root, creation.plan.stack.id))
    return creation


def follow_plan(backend: Backend, change: Change, *, verify: bool, timeout: float | None) -> Creation:
    """Apply a change of `create` or `upgrade`."""
    hint = "--no-verify installs it all the same, unproved."
    if change.goal.at.gpu:
        hint = f"No cure worked. --device cpu gives a TensorFlow without the GPU; {hint}"
    checks: Checks = "unless-proved" if verify else "none"
    may_hold = backend.chosen.device != "gpu"
    result = apply(backend, change, checks, failure_hint=hint, timeout=timeout, cpu_fallback=may_hold)
    return Creation(**vars(result), plan=backend.as_planned(change))


def with_kernel(chosen: Settings, kernel: bool | None) -> Settings:
    """The settings, with the package that a Jupyter kernel needs if one is wanted."""
    settings.check_flags(kernel=kernel)
    chosen = chosen if kernel is None else replace(chosen, kernel=kernel)
    return replace(chosen, packages=(*chosen.packages, "ipykernel")) if chosen.kernel else chosen


def _target(path: StrPath) -> Path:
    given = files.absolute(path)
    if given.is_symlink() and not given.exists():
        hint = "Remove the link, or choose another name."
        raise UsageError("bad-target", f"{given} is a broken link.", hint)
    root = given.resolve()
    if ":" in str(root):
        message = f"An environment cannot be activated from {root}, because PATH is split at colons."
        raise UsageError("bad-target", message, "Choose a path without a colon.")
    return root


def _existing_environment(root: Path) -> Environment | None:
    """None if the folder is empty. Anything else that is not a virtual environment is refused."""
    if ownership.is_empty(root):
        return None
    hint = "Choose a new or an empty folder."
    if not (root / "pyvenv.cfg").is_file():
        raise UsageError("bad-target", f"{root} is neither empty nor a virtual environment.", hint)
    env = environment.find(root)
    env.require_changeable(hint)
    return env


def _change_to_existing(backend: Backend, current: Inventory, name: str) -> Change:
    """Restore what has drifted and add what is missing. What the user added stays, and so does the stack."""
    plan, made = backend.plan(), backend.receipt
    if has := backend.other_stack(plan):
        raise _other_request(backend, name, has, plan)
    if backend.has_own_lock:
        return backend.first_fitting(afresh=False)
    if made is None:
        repair = f"To repair it in place: tfmetal-setup doctor {shlex.quote(name)} --fix"
        raise _refusal(backend.root, "is an environment that tfmetal-setup did not create", repair)
    _require_reusable(current.env, made, plan, name)

    python = current.env.version
    if (made.stack, made.device) == (plan.stack.id, plan.device) and python in plan.pythons:
        plan = plan if python == plan.python else plan.on(python)
    elif made.request == plan.request and plan.matrix.stack(made.stack):
        # A newer matrix may answer the same request with another stack. That must not break a Makefile.
        plan = exactly(plan.machine, plan.request, plan.matrix, made.stack, made.device, python)
        reason = f"It stays on the {made.device.upper()}, as it was made. --force chooses afresh."
        plan = replace(plan, reason=reason)
    else:
        has = f"TensorFlow {made.stack} on the {made.device.upper()} with Python {python}"
        raise _other_request(backend, name, has, plan)

    goal = Goal.without_drift(current, plan, made.remembering(plan.wanted))
    if _lacks_packages(current, made, plan.wanted):
        goal = replace(goal, packages=plan.wanted)
    if reasons := drift.find(current, plan.packages).reasons:
        logger.warning("Restoring the lock: %s", "; ".join(reasons))
    return backend.diff_or_suggest(goal)


def _lacks_packages(current: Inventory, made: Receipt, wanted: Requirements) -> bool:
    """Whether the wanted packages are new to this environment, or one of them has gone or moved."""
    if wanted.lines and wanted.digest() != made.added_digest:
        return True
    for line in wanted.lines:
        if not (line.requirement and line.applies(current.markers)):
            continue
        # A name from a conda file may be on no index, and is then left out with a note.
        is_missing = line.name not in current.installed and not line.from_conda
        if is_missing or current.breaks(line.requirement):
            return True
    return False


def _require_reusable(env: Environment, made: Receipt, plan: Plan, name: str) -> None:
    """It must have been made here, from these pins and with the Python asked for."""
    what, option = "", ""
    if not (made.path.exists() and made.path.samefile(env.root)):
        what = f"was moved or copied from {made.path}, and its scripts still point there"
    elif not env.python.exists():
        what = "has lost its Python"
    elif made.matrix != plan.matrix.source and made.stack == plan.stack.id and made.packages != plan.packages:
        what = f"was made from {made.matrix or 'the built-in matrix'}, which has other pins"
    elif not pythons.is_as_asked(env, plan.request):
        python = probe(env.python)
        what = f"has Python {python.version} from {python.executable}"
        option = f"--python {shlex.quote(str(plan.request.interpreter or plan.request.python))}"
    if what:
        raise _refusal(env.root, what, _upgrade_hint(name, option))


def _other_request(backend: Backend, name: str, has: str, plan: Plan) -> UsageError:
    wants = f"TensorFlow {plan.stack.id} on the {plan.device.upper()} with Python {plan.python}"
    options = f"--tensorflow {plan.stack.id} --python {plan.python}"
    # `upgrade` remembers a device, so --device cpu would cost the GPU on a later stack too.
    gains_gpu = plan.device == "gpu" and backend.receipt is not None and backend.receipt.device == "cpu"
    if backend.request.device != "auto" or gains_gpu:
        options += f" --device {plan.device}"
    return _refusal(backend.root, f"has {has}, and this request is for {wants}", _upgrade_hint(name, options))


def _refusal(root: Path, what: str, alternative: str) -> UsageError:
    hint = f"{alternative}\nOr add --force to replace it; the old one stays until the new one passes."
    return UsageError("exists", f"{root} {what}.", hint)


def _upgrade_hint(name: str, options: str = "") -> str:
    return f"To keep its packages: tfmetal-setup upgrade {shlex.quote(name)} {options}".strip()
