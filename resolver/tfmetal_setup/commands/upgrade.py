"""`upgrade`: move an environment to today's matrix and guard, or to another stack."""

import contextlib
import shlex
from dataclasses import replace
from typing import Unpack

from tfmetal_setup import settings
from tfmetal_setup.commands.create import Creation, follow_plan, with_kernel
from tfmetal_setup.environment import drift, receipt
from tfmetal_setup.environment.receipt import Receipt
from tfmetal_setup.errors import NoStackError, UsageError
from tfmetal_setup.install import backends
from tfmetal_setup.install import kernel as jupyter
from tfmetal_setup.install.apply import preview
from tfmetal_setup.install.backends import Backend
from tfmetal_setup.install.goal import Goal
from tfmetal_setup.machine import detect
from tfmetal_setup.matrix import bounds, minor
from tfmetal_setup.matrix.support import obstacle
from tfmetal_setup.planning.plan import Plan
from tfmetal_setup.planning.request import Request, releases
from tfmetal_setup.settings import Options, StrPath
from tfmetal_setup.util import logs

Upgrade = Creation


def upgrade(
    path: StrPath,
    *,
    dry_run: bool = False,
    force: bool = False,
    verify: bool = True,
    kernel: bool | None = None,
    timeout: float | None = None,
    **options: Unpack[Options],
) -> Creation:
    """Keeps packages, the kernel and the user's files. `force` goes on without packages that cannot come."""
    settings.check_flags(dry_run=dry_run, force=force, verify=verify)
    timeout = None if timeout is None else settings.check_seconds("timeout", timeout)
    # Settings choose the stack of a new environment. One that is there leaves its own only when told to.
    given = settings.given(**options)
    chosen = with_kernel(settings.gather(**options), kernel)
    chosen = replace(
        chosen, tensorflow=given.tensorflow, keras=given.keras, python=given.python, device=given.device
    )

    with logs.recording("upgrade"), backends.opened(path, chosen, detect(), dry_run=dry_run) as backend:
        _require_upgradable(backend, force=force)
        request, plan = _choose_stack(backend)
        goal = backend.goal_for(backend.with_best_python(plan), request)
        change = backend.diff_or_suggest(_with_users_packages(goal, backend.receipt))
        if dry_run:
            return Creation(**vars(preview(backend, change)), plan=backend.as_planned(change))
        if not force:
            change.require_none_stranded("Choose another stack, or add --force to upgrade without them.")

        done = follow_plan(backend, change, verify=verify, timeout=timeout)
        if "ipykernel" in change.after:
            name = jupyter.register(backend.root, done.plan.stack.id, only_if_registered=not chosen.kernel)
            done = replace(done, kernel=name)
        return done


def _require_upgradable(backend: Backend, *, force: bool) -> None:
    assert backend.current
    env = backend.current.env
    if env.kind != "venv":
        message = f"{env.root} is not a virtual environment, so `upgrade` does not change it."
        hint = f"See what can be done: tfmetal-setup doctor {shlex.quote(str(env.root))} --dry-run"
        raise UsageError("bad-target", message, hint)
    env.require_changeable("Make a separate one: tfmetal-setup create myenv")
    made = receipt.read_if_sound(env.root)
    if made and made.matrix and backend.chosen.matrix is None and not force:
        message = f"{env.root} was made from the matrix {made.matrix}, which is not there now."
        hint = "Give its new place with --matrix, or add --force to move to the built-in matrix."
        raise UsageError("bad-matrix", message, hint)


def _choose_stack(backend: Backend) -> tuple[Request, Plan]:
    """The request for the receipt, and its plan. The stack stays if it can, or else its Keras does."""
    assert backend.current
    asked, made, at = backend.request, backend.receipt, backend.current.situation
    names_device = asked.device != "auto"
    stored = made.request if made else Request()
    afresh = asked if names_device else replace(asked, device=stored.device)

    stack = made.stack if made else at and minor(at.tensorflow)
    if asked.tensorflow or asked.keras:
        # A file's `tensorflow>=2.15` is no reason to leave a stack that meets it.
        if stack and not (backend.chosen.tensorflow or backend.chosen.keras):
            within_stack = f"{releases(asked.tensorflow)},=={stack}.*".strip(",")
            with contextlib.suppress(NoStackError):
                return afresh, backend.plan(replace(afresh, tensorflow=within_stack))
        return afresh, backend.plan(afresh)

    device = made.device if made and not names_device else asked.device
    if stack and backend.matrix.stack(stack):
        staying = replace(asked, tensorflow=stack, device=device)
        try:
            plan = backend.plan(staying)
        except NoStackError:
            if not (names_device or asked.python):
                raise
        else:
            if made is None:
                return staying, plan
            request = replace(stored, python=asked.python or stored.python, device=afresh.device)
            return request, _with_reason_for_staying(plan, asked)

    # Nobody asked to leave the GPU, so a Python that no GPU stack has is refused.
    nearby = replace(afresh, device="gpu") if device == "gpu" else afresh
    if at:
        keras = backend.matrix.keras_of(at.tensorflow)
        with contextlib.suppress(NoStackError):
            return replace(afresh, keras=keras), backend.plan(replace(nearby, keras=keras))
    return afresh, backend.plan(nearby)


def _with_reason_for_staying(plan: Plan, asked: Request) -> Plan:
    if asked.device != "auto" or plan.device == "gpu":
        return plan
    if why := obstacle(plan.machine, plan.matrix, plan.stack, plan.python):
        reason = f"It stays on the CPU, because {why}."
    else:
        reason = "It stays on the CPU, as it was made. For the GPU, add --device gpu."
    return replace(plan, reason=reason)


def _with_users_packages(goal: Goal, made: Receipt | None) -> Goal:
    """The user's packages stay, with what they need. All else becomes the lock's, or goes."""
    current, locked = goal.current, goal.stack
    assert current
    matrix, versions = goal.matrix, current.versions
    held = {*bounds.held(matrix, goal.at, locked), *matrix.core, *matrix.foreign_plugins, *matrix.held}
    # In an environment that was made by hand, whatever the new lock names counts as TensorFlow's.
    old_lock = made.packages if made else {name: versions[name] for name in versions.keys() & locked}
    named = (versions.keys() & made.added) - locked.keys() if made else set()
    own = (current.users_own(old_lock) | named) - held
    staying = current.with_needs(own, among=current.installed.keys() - locked.keys() - held)
    stack = {name: versions[name] if name in staying else version for name, version in locked.items()}
    remove = (current.installed.keys() - staying - locked.keys()) | drift.find(current, locked).remove
    goal = replace(goal, stack=stack, remove=remove, refit=True)
    # A locked package that the user moved must still suit the new TensorFlow.
    return replace(goal, check_needs=bool(goal.pins) and not own.isdisjoint(locked))
