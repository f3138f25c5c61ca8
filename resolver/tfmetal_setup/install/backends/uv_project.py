"""A uv project's environment. The stack goes into the project, so that uv has nothing to undo."""

import functools
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.version import Version

from tfmetal_setup.environment import Environment, drift, guard, receipt
from tfmetal_setup.environment.inventory import INSTALLERS
from tfmetal_setup.environment.receipt import Receipt
from tfmetal_setup.install import carrying, project, uv
from tfmetal_setup.install.backends.base import Backend
from tfmetal_setup.install.change import Change
from tfmetal_setup.install.goal import Goal
from tfmetal_setup.install.guard import Wheel
from tfmetal_setup.install.project import (
    draft,
    editing,
    fitting,
    listing,
    locking,
    old_form,
    packages,
    pyproject,
)
from tfmetal_setup.install.project.draft import Draft
from tfmetal_setup.install.project.listing import Listing
from tfmetal_setup.install.project.lockfile import Lockfile
from tfmetal_setup.install.resolution import ConflictError
from tfmetal_setup.install.team import Gpus, Team, gpus_for, stack_on
from tfmetal_setup.install.transaction.project_files import read
from tfmetal_setup.matrix import Stack, bounds, minor
from tfmetal_setup.matrix.lock import Pin
from tfmetal_setup.planning import request as requests
from tfmetal_setup.planning.choice import choose
from tfmetal_setup.planning.plan import Plan
from tfmetal_setup.planning.request import Request
from tfmetal_setup.planning.requirements import GUARD, Line, Requirements
from tfmetal_setup.util.interpreter import probe
from tfmetal_setup.util.logs import logger


class UvProject(Backend):
    has_own_lock = True

    @property
    def folder(self) -> Path:
        assert self.project
        return self.project.folder

    @functools.cached_property
    def receipt(self) -> Receipt | None:
        """The project's files say what it holds, so a damaged one is only written again."""
        return receipt.read_if_sound(self.root)

    @functools.cached_property
    def request(self) -> Request:
        """For the stack that the project has, or else for the best one that its own lines allow."""
        chosen, own = self.chosen, old_form.own_lines(self._listing, self.matrix)
        context = Requirements(pythons=own.pythons)
        if self._written and not (chosen.tensorflow or chosen.keras):
            stack, _ = self._written
            here = stack_on(self.machine.platform, self.matrix, stack) or stack
            is_bound = chosen.device != "gpu" or any(build.plugin_version for build in here.builds.values())
            chosen = replace(chosen, tensorflow=here.id if is_bound else None)
        else:
            # A stack that the user names frees the project's line for TensorFlow, or is refused by it later.
            left_out = {GUARD, *(bounds.core(self.matrix) if chosen.tensorflow else ())}
            lines = [line for line in own.lines if line.name not in left_out]
            context = replace(
                context, lines=lines, constraints=own.constraints, last_locked=self._last_locked()
            )
        if self._written and self._written[1] == "none" and not chosen.device:
            chosen = replace(chosen, device="cpu")

        file = self.folder / editing.FILE
        others = tuple(each for each in chosen.requirements if each.resolve() != file.resolve())
        chosen = replace(chosen, requirements=others, extras=chosen.extras if others else ())
        request = requests.read(chosen, self.machine, self.matrix, context)
        if chosen.device != self.chosen.device:
            why = f"the stack in {file} has no plugin (upgrade --device gpu gives it one)"
            request = replace(request, because={"device": why})
        return request

    def as_installed(self) -> Goal:
        request, at = self.request, self.current.situation if self.current else None
        stack = self.matrix.stack(minor(at.tensorflow)) if at and not self._written else None
        build = stack.builds.get(self.machine.platform) if stack else None
        if at and stack and build and (build.plugin_version or not at.gpu):
            request = replace(request, tensorflow=stack.id)
        return self.goal_for(self.with_best_python(self.plan(request)), request)

    def first_fitting(self, *, afresh: bool) -> Change:
        """uv is the judge of what fits, since only it knows all of a project's settings."""
        conflicts: dict[str, str] = {}
        changes = []

        def conflict(plan: Plan) -> str:
            if plan.stack.id not in conflicts:  # a lock covers every Python, so one try is enough
                goal = self.goal_for(self.with_best_python(plan), self.request, afresh=afresh)
                try:
                    changes.append(self.diff(goal))
                except ConflictError as error:
                    conflicts[plan.stack.id] = error.message
            return conflicts.get(plan.stack.id, "")

        choose(self.machine, self.request, self.matrix, conflict)
        return changes[0]

    def listed(self) -> set[str]:
        root = os.path.relpath(self.folder / editing.FILE)
        return {line.name for line in self._listing.lines if line.where == root} - {GUARD}

    def as_planned(self, change: Change) -> Plan:
        plan, after = super().as_planned(change), change.after
        names = sorted({*plan.packages, *bounds.core(self.matrix)} & after.keys())
        return replace(plan, pins=tuple(Pin(name, after[name], ()) for name in names))

    def other_stack(self, plan: Plan) -> str:
        if self.current and self.receipt and self.chosen.python and self.current.env.version != plan.python:
            return f"Python {self.current.env.version}"
        if self._written is None or self._written == self.stack_for(plan, self.request):
            return ""
        stack, gpus = self._written
        return f"TensorFlow {stack.id} {'without' if gpus == 'none' else 'with'} the plugin"

    def with_best_python(self, plan: Plan) -> Plan:
        """The environment's own if the plan allows it, or else that of .python-version."""
        pinned = listing.pinned_python(self.folder)
        has_own = self.current and self.current.env.version in plan.pythons
        if pinned and Version(minor(pinned)) in plan.pythons and not has_own:
            return plan.on(pinned)
        return super().with_best_python(plan)

    def diff(self, goal: Goal) -> Change:
        """Edit and lock a copy of the project, and ask uv what it would then install."""
        assert goal.plan
        assert goal.receipt
        logger.info("Locking the project with TensorFlow %s", goal.at.tensorflow)
        team = Team.of(self.matrix, *self.stack_for(goal.plan, goal.receipt.request))
        without_older = team.only(lambda target: target.at.tensorflow == team.stack.tensorflow)
        if without_older == team or goal.at.tensorflow != team.stack.tensorflow:
            return self._diff(goal, team)
        try:
            return self._diff(goal, team)
        except ConflictError:  # the project's packages may rule out the older release that Intel Macs get
            return self._diff(goal, without_older)

    def install(self, change: Change, env: Environment) -> None:
        """Packages that were installed by hand stay, as they do under `uv run`."""
        logger.info("Syncing the project")
        options = ["--frozen", "--inexact", *self._installed_extras]
        done = uv.in_project(self.folder, env.python, "sync", *options, UV_PROJECT_ENVIRONMENT=str(env.root))
        if done.returncode:
            raise uv.failure(done.stderr)
        change.resolved.install(env.python, self.machine)

    def after_commit(self, change: Change) -> None:
        if change.edit:
            logger.warning("Commit %s", ", ".join(change.edit.changed))

    @functools.cached_property
    def _listing(self) -> Listing:
        return Listing(self.folder, project.read(self.folder / editing.FILE))

    @functools.cached_property
    def _written(self) -> tuple[Stack, Gpus] | None:
        return self._listing.written_stack(self.matrix)

    @functools.cached_property
    def _old_lock(self) -> Lockfile:
        return Lockfile.parse((read(self.folder / "uv.lock") or b"").decode(errors="replace"))

    @functools.cached_property
    def _installed_extras(self) -> list[str]:
        """The options that make a sync bring the installed extras and groups along."""
        if self.current is None:
            return []
        document = self._listing.document
        listed = [
            *project.table(document, "project", "optional-dependencies"),
            *project.table(document, "dependency-groups"),
        ]
        options = self._old_lock.installed_options(self.current.versions, self.current.markers)
        return [option for option in options if option.partition("=")[2] in set(listed) - {listing.GROUP}]

    def _last_locked(self) -> list[Line]:
        """A project that has been running on a stack with a plugin stays near it."""
        versions = self._old_lock.versions(self.machine.markers(self.matrix.python))
        for name in self.matrix.distributions:
            stack = self.matrix.stack(minor(Version(versions[name]))) if name in versions else None
            if stack and any(build.plugin for build in stack.builds.values()):
                return [listing.parse(f"{name}=={versions[name]}", self.folder / "uv.lock")]
        return []

    def stack_for(self, plan: Plan, request: Request) -> tuple[Stack, Gpus]:
        """The team's stack. An Intel Mac's own plan may be the older one that it gets from that."""
        gpus = gpus_for(replace(plan, request=request))
        if self._written is None:
            return plan.stack, gpus
        stack, written_gpus = self._written
        if stack_on(self.machine.platform, self.matrix, stack) != plan.stack or self.chosen.tensorflow:
            stack = plan.stack
        return stack, "all" if written_gpus == "all" and gpus != "none" else gpus

    def _diff(self, goal: Goal, team: Team) -> Change:
        assert goal.plan
        if not self.chosen.tensorflow:
            packages.require_same_tensorflow(self._listing, self.request.packages, goal.plan)
        added = packages.to_add(self._listing, self.request.packages, goal.plan)
        constraints = [line.text for line in goal.plan.wanted.constraints]
        # By its real path, which outlives the environment if uv finds that unfit.
        python = probe(goal.interpreter or self.root / "bin" / "python")
        with draft.of(self.folder, python.executable.resolve(), added) as copy:
            named_python = goal.at.python if self.chosen.python else None
            team = fitting.make_room(
                copy, team, goal.plan, overrule=bool(self.chosen.tensorflow), python=named_python
            )
            fitting.pin_python(copy, python.version)
            wheel = pyproject.guard_wheel(team)
            pyproject.put_guard(copy, team, wheel)
            if added or constraints:
                packages.add(copy, added, constraints)
            packages.remove(copy, goal.unlisted)
            found = editing.read(copy)
            locked = locking.lock(copy, team, [*found.lines, *found.constraints], self._old_lock)
            editing.keep_line_endings(copy)

            report = self._dry_run(copy, goal)
            if report["action"] in ("create", "replace") and not goal.is_rebuild:
                # uv would delete this environment, with whatever the user keeps in it.
                goal = replace(goal, interpreter=copy.python)
                report = self._dry_run(copy, goal)
            edit = copy.edit()

        change = self._change(goal, report["changes"], locked, wheel)
        if editing.FILE in edit.changed:
            change = replace(change, goal=replace(change.goal, notes=(*goal.notes, *self._losses(team))))
        return replace(change, edit=edit if edit.changed else None)

    def _dry_run(self, copy: Draft, goal: Goal) -> Any:
        """uv's report of an exact sync, which uninstalls whatever the project does not need."""
        platform, variables = uv.target(self.machine)
        variables["UV_PROJECT_ENVIRONMENT"] = str(copy.folder / ".venv" if goal.is_rebuild else self.root)
        options = ["--frozen", "--dry-run", "--output-format", "json", *platform, *self._installed_extras]
        done = copy.uv("sync", *options, **variables)
        if done.returncode:
            raise uv.failure(done.stderr)
        return json.loads(done.stdout)["sync"]

    def _change(self, goal: Goal, steps: list[dict[str, str]], locked: Lockfile, wheel: Wheel) -> Change:
        """The project's packages are the stack, and those that were installed by hand are carried along."""
        assert goal.receipt
        before, core = goal.before, bounds.core(self.matrix)
        steps = [step for step in steps if step["action"].endswith("installed")]
        arriving = {step["name"]: step.get("version") for step in steps if step["action"] != "uninstalled"}
        arriving.pop(GUARD, None)
        extraneous = {step["name"] for step in steps} - arriving.keys()
        stack = {} if goal.is_rebuild else {name: before[name] for name in before.keys() - extraneous}
        versions = locked.versions(self.machine.markers(goal.at.python))
        for name, version in arriving.items():
            if known := version or versions.get(name) or before.get(name):
                stack[name] = known

        remove = self._left_over(stack, locked) | (
            (goal.remove | goal.unlisted) & before.keys() - stack.keys()
        )
        # The copy is at another path, so uv would install every package from the disk again.
        remove |= {name for name in arriving.keys() - locked.on_disk if before.get(name) == stack.get(name)}
        if self.current and not goal.is_rebuild:
            remove |= drift.find(self.current, stack).remove
        held = {name: stack[name] for name in bounds.held(self.matrix, goal.at, stack)}
        # How the stack was asked for does not count, since the project's file now says which it is.
        made = replace(goal.receipt, request=Request(), packages=held, added=(), added_digest="")
        change = carrying.resolve(
            replace(
                goal,
                stack=stack,
                lock=tuple(Pin(name, version, ()) for name, version in stack.items()),
                packages=Requirements(changes=goal.packages.changes),
                remove=frozenset(remove | (core & before.keys() - stack.keys())),
                frozen=frozenset(stack),
                refit=True,
                check_needs=False,
                receipt=made,
            )
        )
        change = replace(change, built=frozenset(arriving.keys() - stack.keys()))
        env = self.current.env if self.current and not (goal.is_rebuild or change.moves_tensorflow) else None
        has_guard = (
            env and env.versions().get(guard.NAME) == wheel.version and guard.is_installed(env.site_packages)
        )
        return change if has_guard else replace(change, guard_step="install")

    def _left_over(self, stack: dict[str, str], locked: Lockfile) -> set[str]:
        """What only the old lock or the old TensorFlow needed, and no package that was installed by hand."""
        current = self.current
        if current is None:
            return set()
        of_tensorflow = current.with_needs(current.installed.keys() & bounds.core(self.matrix))
        unlocked = (self._old_lock.names | of_tensorflow) - locked.names
        by_hand = current.installed.keys() - unlocked - stack.keys() - bounds.core(self.matrix)
        return (current.installed.keys() & unlocked) - current.with_needs(by_hand) - INSTALLERS

    def _losses(self, team: Team) -> list[str]:
        """What the edit does not give the teammates on other platforms."""
        lines = []
        if self._written:
            had = Team.of(self.matrix, *self._written).devices
            if losing := [each for each in had if had[each] == "gpu" and team.devices.get(each) != "gpu"]:
                lines.append(f"everyone who uses the project on {' or '.join(losing)} leaves the GPU")
        if team.other_platforms:
            others = " or ".join(team.other_platforms)
            lines.append(f"this TensorFlow and Python have no stack on {others}, so a sync there may fail")
        return lines
