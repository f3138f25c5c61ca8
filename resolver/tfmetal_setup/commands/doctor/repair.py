"""`doctor --fix`: work out the smallest change that puts an environment right."""

import contextlib
import shlex
from dataclasses import replace

from tfmetal_setup.commands.doctor import examinations
from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.errors import CheckError, NoStackError, UsageError
from tfmetal_setup.faults import Finding
from tfmetal_setup.install.backends import Backend
from tfmetal_setup.install.change import Change
from tfmetal_setup.install.goal import Goal
from tfmetal_setup.matrix import minor
from tfmetal_setup.planning.choice import choose, exactly
from tfmetal_setup.planning.request import Request

# Findings that no change of packages would cure.
_NOT_OF_PACKAGES = {
    *("check-crashed", "guard-outdated", "guard-skipped", "held-on-cpu"),
    *("hidden-pth", "moved", "unknown-pair"),
}
# Findings that call for TensorFlow and its plugin to be installed again.
_DAMAGED_FILES = {"mixed-distributions", "plugin-missing", "tensorflow-missing", "wrong-architecture"}


def smallest_repair(backend: Backend, findings: tuple[Finding, ...], *, may_bridge: bool = True) -> Change:
    """Raises, with the next step, where this environment cannot or may not be repaired."""
    current = backend.current
    assert current
    current.env.require_changeable(_start_afresh(current), "cannot-fix")
    if backend.has_own_lock:
        return _repair_of_project(backend)

    for finding in examinations.python_faults(current):
        raise CheckError("cannot-fix", f"The Python itself is wrong. {finding.cause}", _start_afresh(current))
    try:
        change = backend.diff(_goal(backend, _findings_of_packages(current, findings), may_bridge))
        change.require_none_stranded("")
    except NoStackError as error:
        has_pair = current.tensorflows and current.env.plugins()
        if current.env.kind != "conda" or not has_pair or examinations.is_mismatched(current):
            message = f"No change of packages can put it right.\n{error.message}"
            raise CheckError("cannot-fix", message, _start_afresh(current)) from None
        return backend.diff(_guard_only(current))
    return change


def _repair_of_project(backend: Backend) -> Change:
    """The project's own lines stand. Only a user who names a stack may overrule them."""
    try:
        change = backend.diff(backend.as_installed())
    except NoStackError as error:
        stack = choose(backend.machine, Request(is_for_team=True), backend.matrix).stack
        command = f"tfmetal-setup upgrade {shlex.quote(str(backend.root))} --tensorflow {stack.id}"
        hint = f"Change the project's lines, or run: {command}"
        raise CheckError("cannot-fix", error.message, hint) from None
    change.require_none_stranded("They were installed by hand. Remove them, or add them to the project.")
    return change


def _start_afresh(current: Inventory) -> str:
    return f"Make a new one with your packages: {create_command(current)}"


def _findings_of_packages(current: Inventory, findings: tuple[Finding, ...]) -> list[Finding]:
    """Those that a change of packages could cure. The guard sees to the plugin's known faults."""
    tolerable = {fault.id for fault in current.matrix.faults if fault.cures or fault.severity != "error"}
    ignored = tolerable | _NOT_OF_PACKAGES
    return [finding for finding in findings if finding.severity != "info" and finding.id not in ignored]


def _goal(backend: Backend, due: list[Finding], may_bridge: bool) -> Goal:
    current, made = backend.current, backend.receipt
    assert current
    if made:
        python = current.env.version
        plan = exactly(current.machine, made.request, current.matrix, made.stack, made.device, python)
        if made.matrix and plan.packages != made.packages:
            message = f"This environment was made from {made.matrix}, with another lock."
            command = ["tfmetal-setup", "upgrade", str(backend.root), "--matrix", str(made.matrix)]
            raise UsageError("bad-matrix", message, f"To take today's lock: {shlex.join(command)}")
        goal = Goal.without_drift(current, plan, made)
    elif current.situation and not due:
        return _guard_only(current)
    else:
        goal = _reinstalling(working_pair(current, may_bridge=may_bridge), due)
    # TensorFlow's own requirements may be what is unmet, and no package need be named for those.
    return replace(goal, refit=True, check_needs=any(finding.id != "drift" for finding in due))


def _guard_only(current: Inventory) -> Goal:
    assert current.situation
    return Goal(matrix=current.matrix, at=current.situation, stack={}, current=current)


def _reinstalling(goal: Goal, due: list[Finding]) -> Goal:
    """The goal, with whatever must go before its TensorFlow and its plugin can work."""
    current, stack = goal.current, goal.stack
    assert current
    plugins = current.installed.keys() & current.matrix.plugins
    tensorflows = {distribution.name for distribution in current.named_tensorflows}

    is_damaged = any(finding.id in _DAMAGED_FILES and finding.severity == "error" for finding in due)
    moves = any(current.versions.get(name) != stack[name] for name in stack.keys() - current.matrix.plugins)
    # TensorFlow's distributions share a folder, so one cannot leave without the others' files.
    remove = tensorflows | plugins if is_damaged or moves else plugins - stack.keys()
    if goal.at.plugin:
        remove |= {distribution.name for distribution in current.foreign_plugins}
    if not moves and not tensorflows.isdisjoint(current.conda_owned):
        # conda patches TensorFlow's bounds and renames what it needs, so an index cannot resolve it.
        stack = {name: version for name, version in stack.items() if name not in tensorflows}
    return replace(goal, stack=stack, remove=remove)


def working_pair(current: Inventory, *, may_bridge: bool = True) -> Goal:
    """The user's TensorFlow stays if it can, then their Keras generation, and the GPU comes third."""
    at, plugin = current.situation, current.plugin
    if at is None:
        return _pair_for(current, Request())

    same_release = Request(minor(at.tensorflow))
    same_keras = Request(keras=current.matrix.keras_of(at.tensorflow))
    if not current.tensorflows:  # only a shim, so there is no code to keep
        with contextlib.suppress(NoStackError):
            return _pair_for(current, same_release)
        return _pair_for(current, same_keras)

    tensorflow = {current.tensorflows[0].name: str(at.tensorflow)}
    as_it_is = Goal(matrix=current.matrix, at=at, stack=tensorflow, current=current)
    if at.gpu and not examinations.is_mismatched(current):
        return replace(as_it_is, stack=tensorflow | ({plugin.name: str(plugin.version)} if plugin else {}))

    def on_gpu(request: Request) -> Goal | None:
        with contextlib.suppress(NoStackError):
            goal = _pair_for(current, replace(request, device="gpu"))
            return goal if may_bridge or not goal.bridge else None
        return None

    if goal := on_gpu(same_release):
        its_plugin = {name: goal.stack[name] for name in goal.stack.keys() & current.matrix.plugins}
        return replace(goal, at=replace(goal.at, tensorflow=at.tensorflow), stack=tensorflow | its_plugin)
    if plugin is None:
        return as_it_is
    if goal := on_gpu(same_keras):
        return goal
    note = "TensorFlow moves to the CPU: no stack with its Keras and this Python can use this GPU"
    return replace(as_it_is, at=replace(at, gpu=False, plugin=None), notes=(note,))


def _pair_for(current: Inventory, request: Request) -> Goal:
    """The TensorFlow and the plugin of the best stack for the environment's Python."""
    plan = choose(current.machine, replace(request, python=current.env.version), current.matrix)
    stack = {name: version for name, version in plan.packages.items() if name in plan.matrix.core}
    return Goal(matrix=current.matrix, at=plan.situation, stack=stack, current=current)


def create_command(current: Inventory) -> str:
    """The `create` command that carries over the packages that no other package brought in."""
    words = [f"{current.env.root}-new" if current.env.kind == "venv" else "myenv"]
    if current.situation and current.matrix.keras_of(current.situation.tensorflow) == 2:
        words += ["--keras", "2"]
    for line in current.users_lines().values():
        words += ["--with", line]
    return f"tfmetal-setup create {shlex.join(words)}{current.note_on_private()}"
