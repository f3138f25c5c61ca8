"""Environments that uv's pip interface fills: a virtual environment, and conda's."""

import contextlib
import shlex
from dataclasses import replace

from tfmetal_setup.environment import Environment, conda, find, guard, needs
from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.errors import CheckError, ConflictError, NoStackError, UsageError
from tfmetal_setup.install import carrying, resolution, uv
from tfmetal_setup.install import guard as guard_installer
from tfmetal_setup.install.backends.base import Backend
from tfmetal_setup.install.change import Change
from tfmetal_setup.install.goal import Goal
from tfmetal_setup.install.resolution.result import Resolution
from tfmetal_setup.matrix import bounds
from tfmetal_setup.planning import request as requests
from tfmetal_setup.planning.choice import first_fitting
from tfmetal_setup.planning.fit import on_top_of
from tfmetal_setup.planning.plan import Plan
from tfmetal_setup.util.logs import logger


class Venv(Backend):
    def as_installed(self) -> Goal:
        current, made = self.current, self.receipt
        assert current
        at = current.require_one_tensorflow()
        shims = {each.name for each in current.named_tensorflows} - {current.tensorflows[0].name}
        # Holding a package at a version that a cap forbids would make every addition a conflict.
        over_cap = {cap.name for cap in needs.unmet_caps(self.matrix, at, current.versions)}
        names = made.packages if made else bounds.held(self.matrix, at, current.versions)
        stack = {name: current.versions[name] for name in set(names) - shims - over_cap}

        wanted = on_top_of(requests.read_packages(self.chosen), self.matrix, at, stack)
        made = made and replace(made.remembering(wanted), added_digest=made.added_digest)
        return Goal(matrix=self.matrix, at=at, stack=stack, packages=wanted, current=current, receipt=made)

    def first_fitting(self, *, afresh: bool) -> Change:
        plan, resolved = first_fitting(self.machine, self.request, self.matrix, resolve_on_best_python)
        goal = self.goal_for(plan, self.request, afresh=True)
        if goal.at.python != plan.python:  # that Python could not be had
            return self.diff(goal)
        return _with_guard(Change(goal=goal, resolved=resolved))

    def diff(self, goal: Goal) -> Change:
        return _with_guard(carrying.resolve(goal))

    def diff_or_suggest(self, goal: Goal) -> Change:
        try:
            return self.diff(goal)
        except ConflictError as error:
            message = f"Nothing was changed: this does not fit TensorFlow {goal.at.tensorflow}."
            assert goal.current
            # A new environment would not know that such a name is private.
            is_private = any(line.name in goal.current.private for line in goal.packages.lines)
            hint = error.hint if is_private else self._stack_that_fits(goal.current, goal)
            raise ConflictError("conflict", f"{message}\n{error.message}", hint) from None

    def _stack_that_fits(self, current: Inventory, goal: Goal) -> str:
        """The `create` command for a stack that the packages fit, with the installed ones if it can."""
        logger.info("Looking for a stack that fits")
        named = {*goal.stack, *(line.name for line in goal.packages.lines)}
        installed = tuple(line for name, line in current.users_lines().items() if name not in named)
        for others in dict.fromkeys([installed, ()]):
            chosen = replace(self.chosen, tensorflow=None, keras=None, python=None, device=None)
            chosen = replace(chosen, packages=chosen.packages + others)
            with contextlib.suppress(NoStackError, UsageError):
                request = requests.read(chosen, self.machine, self.matrix)
                plan, _ = first_fitting(self.machine, request, self.matrix, resolve_on_best_python)
                words = ["tfmetal-setup", "create", f"{self.root}-{plan.stack.id}"]
                words += ["--tensorflow", plan.stack.id, "--python", str(plan.python)]
                options = {"with": chosen.packages, "requirements": chosen.requirements}
                options |= {"extra": chosen.extras, "without": chosen.without}
                words += [f"--{option}={value}" for option, values in options.items() for value in values]
                which = "your packages too" if others else "only these"
                hint = f"For a new environment with {which}, on the {plan.device.upper()}"
                return f"{hint}: {shlex.join(words)}{current.note_on_private()}"
        return "No stack fits these packages. Loosen their versions, or keep them apart from TensorFlow."

    def install(self, change: Change, env: Environment) -> None:
        if change.goal.pins:
            uv.install(env.python, change.goal.pins, self.machine)
        change.resolved.install(env.python, self.machine)
        if change.guard_step == "install":
            guard_installer.install(env, self.matrix, change.goal.bridge)

    def after_commit(self, change: Change) -> None:
        if self.project:
            from tfmetal_setup.install.project import advice  # slow to import

            advice.advise(self.project, Inventory(find(self.root), self.machine, self.matrix))


class Conda(Venv):
    """Only pip's packages change. For one of conda's, the user is given conda's command."""

    def diff(self, goal: Goal) -> Change:
        assert self.current
        owned = self.current.conda_owned
        if not goal.refit:
            if names := sorted(owned[name] for name in goal.remove if name in owned):
                hint = f"Run: {conda.command('remove', self.root, names)}"
                raise UsageError("bad-target", f"conda installed {', '.join(names)}.", hint)
            return super().diff(replace(goal, frozen=owned.keys()))

        change = super().diff(goal)
        versions, leaving = change.resolved.versions, change.goal.remove
        commands = []
        if removals := sorted(owned[name] for name in leaving if name in owned and name not in versions):
            commands.append(conda.command("remove", self.root, removals))
        if moves := sorted(f"{owned[name]}={versions[name]}" for name in versions if name in owned):
            commands.append(conda.command("install", self.root, moves))
        if not leaving.isdisjoint(owned):  # pip would lay its TensorFlow over conda's
            message = "TensorFlow or its plugin must be replaced, and conda installed it."
            raise CheckError("cannot-fix", message, f"Run `{' && '.join(commands)}`, then this again.")
        if not commands:
            return change

        of_pip = {name: version for name, version in versions.items() if name not in owned}
        notes = (*goal.notes, f"conda owns the rest, so run: {' && '.join(commands)}")
        resolved = replace(change.resolved, versions=of_pip)
        return replace(change, goal=replace(change.goal, notes=notes), resolved=resolved)


def _with_guard(change: Change) -> Change:
    goal, current = change.goal, change.goal.current
    if not guard.is_needed(goal.matrix, goal.at):
        is_left_over = current and guard.paths(current.env.site_packages) and not change.keeps_pair
        return replace(change, guard_step="remove") if is_left_over else change
    is_due = goal.is_rebuild or change.moves_tensorflow or not change.keeps_pair
    if is_due or not (current and guard.is_current(current.env.site_packages, goal.matrix)):
        return replace(change, guard_step="install")
    return change


def resolve_on_best_python(plan: Plan) -> tuple[Plan, Resolution]:
    """Another of the plan's Pythons comes first if it has wheels for more of the pinned packages.

    A freeze does not say which Python it was made on, and an old release seldom compiles on a newer one.
    """
    to_build = {}
    for python in plan.pythons if len(plan.pythons) > 1 and plan.wanted.lines else ():
        to_build[python] = resolution.count_without_wheels(Goal.of(plan.on(python)))
        if to_build[python] == 0:
            break
    best = min(to_build, key=lambda python: to_build[python], default=plan.python)
    if best != plan.python:
        note = f"It takes Python {best}, because some pinned packages have no wheel for {plan.python}."
        other = plan.on(*dict.fromkeys([best, *plan.pythons])).with_note(note)
        with contextlib.suppress(ConflictError):
            return other, resolution.resolve(Goal.of(other))
    return plan, resolution.resolve(Goal.of(plan))
