"""A uv project's environment. The stack goes into the project, so that uv has nothing to undo."""

import functools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.version import Version

from tfmetal_setup.environment import Environment, drift, guard, receipt
from tfmetal_setup.environment.receipt import Receipt
from tfmetal_setup.errors import ConflictError, NoStackError
from tfmetal_setup.install import carrying, uv
from tfmetal_setup.install.backends.base import Backend
from tfmetal_setup.install.change import Change
from tfmetal_setup.install.goal import Goal
from tfmetal_setup.install.guard import Wheel
from tfmetal_setup.install.project import draft, locking, old_form, packages, stack
from tfmetal_setup.install.project.draft import Draft
from tfmetal_setup.install.project.lockfile import Lockfile
from tfmetal_setup.install.project.pyproject import CONSTRAINTS, FILE, GROUP, PyProject, parse, pinned_python
from tfmetal_setup.install.team import Gpus, Team, gpus_for, stack_on
from tfmetal_setup.matrix import Stack, bounds, minor
from tfmetal_setup.matrix.lock import Pin
from tfmetal_setup.planning import fit
from tfmetal_setup.planning import request as requests
from tfmetal_setup.planning.choice import first_fitting
from tfmetal_setup.planning.plan import Plan
from tfmetal_setup.planning.request import Request
from tfmetal_setup.planning.requirements import GUARD, Line, Requirements, asks
from tfmetal_setup.util import files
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
    def pyproject(self) -> PyProject:
        return PyProject.read(self.folder)

    @functools.cached_property
    def request(self) -> Request:
        """For the stack that the project has, or else for the best one that its own lines allow."""
        chosen, own = self.chosen, Requirements(pythons=self.pyproject.pythons)
        if self._written and not (chosen.tensorflow or chosen.keras):
            written, _ = self._written
            here = stack_on(self.machine.platform, self.matrix, written) or written
            is_bound = chosen.device != "gpu" or here.plugin_versions
            chosen = replace(chosen, tensorflow=here.id if is_bound else None)
        else:
            # A stack that the user names frees the project's line for TensorFlow, or is refused by it later.
            left_out = {GUARD, *(self.matrix.core if chosen.tensorflow else ())}
            old = old_form.lines_in(self.pyproject, self.matrix)
            users = [line for line in self.pyproject.lines if line.text not in old]
            own.lines = [line for line in users if line.name not in left_out]
            own.constraints = [line for line in self.pyproject.constraints if line.text not in old]
            own.last_locked = self._last_locked()
        stays_on_cpu = self._written and self._written[1] == "none" and not chosen.device
        if stays_on_cpu:
            chosen = replace(chosen, device="cpu")

        file = self.pyproject.file
        others = tuple(each for each in chosen.requirements if each.resolve() != file.resolve())
        chosen = replace(chosen, requirements=others, extras=chosen.extras if others else ())
        request = requests.read(chosen, self.machine, self.matrix, own)
        if stays_on_cpu:
            why = f"the stack in {file} has no plugin (upgrade --device gpu gives it one)"
            request.because["device"] = why
        return request

    def as_installed(self) -> Goal:
        request, at = self.request, self.current.situation if self.current else None
        has = self.matrix.stack(minor(at.tensorflow)) if at and not self._written else None
        build = has.builds.get(self.machine.platform) if has else None
        if at and build and (build.plugin_version or not at.gpu):
            request = replace(request, tensorflow=minor(at.tensorflow))
        return self.goal_for(self.with_best_python(self.plan(request)), request)

    def first_fitting(self, *, afresh: bool) -> Change:
        """uv is the judge of what fits, since only it knows all of a project's settings."""
        conflicts: dict[str, ConflictError] = {}

        def attempt(plan: Plan) -> Change:
            if plan.stack.id not in conflicts:  # a lock covers every Python, so one try is enough
                try:
                    return self.diff(self.goal_for(self.with_best_python(plan), self.request, afresh=afresh))
                except ConflictError as error:
                    conflicts[plan.stack.id] = error
            raise conflicts[plan.stack.id]

        return first_fitting(self.machine, self.request, self.matrix, attempt)

    def listed(self) -> set[str]:
        own = self.pyproject
        return {line.name for keys in own.lists() for line in own.lines_at(keys)} - {GUARD}

    def as_planned(self, change: Change) -> Plan:
        plan, after = super().as_planned(change), change.after
        names = sorted({*plan.packages, *self.matrix.core} & after.keys())
        return replace(plan, pins=tuple(Pin(name, after[name], ()) for name in names))

    def other_stack(self, plan: Plan) -> str:
        if self.current and self.receipt and self.chosen.python and self.current.env.version != plan.python:
            return f"Python {self.current.env.version}"
        if self._written is None or self._written == self._stack_for(plan):
            return ""
        written, gpus = self._written
        return f"TensorFlow {written.id} {'without' if gpus == 'none' else 'with'} the plugin"

    def with_best_python(self, plan: Plan) -> Plan:
        """The environment's own if the plan allows it, or else that of .python-version."""
        pinned = pinned_python(self._text(".python-version"))
        has_own = self.current and self.current.env.version in plan.pythons
        if pinned and Version(minor(pinned)) in plan.pythons and not has_own:
            return plan.on(pinned)
        return super().with_best_python(plan)

    def diff(self, goal: Goal) -> Change:
        """Edit and lock a copy of the project, and ask uv what it would then install."""
        assert goal.plan
        assert goal.receipt
        logger.info("Locking the project with TensorFlow %s", goal.at.tensorflow)
        team = self.team_for(replace(goal.plan, request=goal.receipt.request))
        without_older = team.only(lambda target: not team.is_older(target))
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

    def team_for(self, plan: Plan) -> Team:
        return Team.of(self.matrix, *self._stack_for(plan))

    def _stack_for(self, plan: Plan) -> tuple[Stack, Gpus]:
        """The team's stack. An Intel Mac's own plan may be the older one that it gets from that."""
        gpus = gpus_for(plan)
        if self._written is None:
            return plan.stack, gpus
        written, written_gpus = self._written
        here = stack_on(self.machine.platform, self.matrix, written)
        stays = here == plan.stack and not self.chosen.tensorflow
        return written if stays else plan.stack, "all" if written_gpus == "all" and gpus != "none" else gpus

    def _text(self, name: str) -> str:
        return files.read(self.folder / name).decode(errors="replace")

    @functools.cached_property
    def _written(self) -> tuple[Stack, Gpus] | None:
        return stack.written(self.pyproject, self.matrix)

    @functools.cached_property
    def _old_lock(self) -> Lockfile:
        return Lockfile.parse(self._text("uv.lock"))

    @functools.cached_property
    def _installed_extras(self) -> list[str]:
        """The options that make a sync bring the installed extras and groups along."""
        if self.current is None:
            return []
        listed = {keys[-1] for keys in self.pyproject.lists()} - {GROUP}
        options = self._old_lock.installed_options(self.current.versions, self.current.markers)
        return [option for option in options if option.partition("=")[2] in listed]

    def _last_locked(self) -> list[Line]:
        """A project that has been running on a stack with a plugin stays near it."""
        markers = self.machine.markers(self.matrix.python)
        for name, version in self._old_lock.versions(markers, *self.matrix.distributions).items():
            its = self.matrix.stack(minor(Version(version)))
            if its and any(build.plugin for build in its.builds.values()):
                return [parse(f"{name}=={version}", "uv.lock")]
        return []

    def _diff(self, goal: Goal, team: Team) -> Change:
        plan = goal.plan
        assert plan
        asked = self.request.packages.lines
        other = [line for line in asked if fit.is_other_tensorflow(line, self.matrix, goal.at)]
        if other and not self.chosen.tensorflow:
            clash = f"{asks(other[:1])}, and {self.pyproject.file} has {plan.stack.id}"
            hint = "To move the project to another TensorFlow, use `upgrade` with --tensorflow."
            raise NoStackError("conflict", f"Nothing was changed: {clash}.", hint)
        added = packages.to_add(self.pyproject, plan)
        # By its real path, which outlives the environment if uv finds that unfit.
        python = probe(goal.interpreter or self.root / "bin" / "python")
        with draft.of(self.folder, python.executable.resolve(), added) as copy:
            _pin_python(copy, python.version)
            team, wheel = stack.put(copy, team, plan, overrule=bool(self.chosen.tensorflow))
            packages.add(copy, added)
            copy.extend(CONSTRAINTS, [line.text for line in plan.wanted.constraints])
            packages.remove(copy, goal.unlisted)
            locked = locking.lock(copy, team, self._old_lock)

            report = self._dry_run(copy, goal)
            if report["action"] in ("create", "replace") and not goal.is_rebuild:
                # uv would delete this environment, with whatever the user keeps in it.
                goal = replace(goal, interpreter=copy.python)
                report = self._dry_run(copy, goal)
            edit = copy.edit()

        change = self._change(goal, report["changes"], locked, wheel)
        if FILE in edit.changed:
            notes = (*change.goal.notes, *self._losses(team))
            change = replace(change, goal=replace(change.goal, notes=notes))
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
        before, core = goal.before, self.matrix.core
        steps = [step for step in steps if step["action"].endswith("installed")]
        arriving = {step["name"]: step.get("version") for step in steps if step["action"] != "uninstalled"}
        arriving.pop(GUARD, None)
        extraneous = {step["name"] for step in steps} - arriving.keys()
        synced = {} if goal.is_rebuild else {name: before[name] for name in before.keys() - extraneous}
        versions = locked.versions(self.machine.markers(goal.at.python), *arriving)
        for name, version in arriving.items():
            if known := version or versions.get(name) or before.get(name):
                synced[name] = known

        remove = (goal.remove | goal.unlisted | core) & before.keys() - synced.keys()
        # The copy is at another path, so uv would install every package from the disk again.
        remove |= {name for name in arriving.keys() - locked.on_disk if before.get(name) == synced.get(name)}
        if self.current:  # what only the old lock or the old TensorFlow needed
            remove |= self.current.orphans(self._old_lock.names | core, wanted=locked.names | core)
        if self.current and not goal.is_rebuild:
            remove |= drift.find(self.current, synced).remove

        held = {name: synced[name] for name in bounds.held(self.matrix, goal.at, synced)}
        # How the stack was asked for does not count, since the project's file now says which it is.
        made = replace(goal.receipt, request=Request(), packages=held, added=(), added_digest="")
        own_builds = self.current.local.keys() if self.current else set()
        forks = sorted(own_builds & arriving.keys() & locked.from_indexes)
        goal = replace(
            goal,
            notes=(*goal.notes, *(f"the locked {name} takes the place of your own build" for name in forks)),
            stack=synced,
            lock=tuple(Pin(name, version, ()) for name, version in synced.items()),
            packages=Requirements(changes=goal.packages.changes),
            remove=remove,
            frozen=synced.keys(),
            refit=True,
            check_needs=False,
            receipt=made,
        )
        change = replace(carrying.resolve(goal), built=arriving.keys() - synced.keys())
        env = self.current.env if self.current and not (goal.is_rebuild or change.moves_tensorflow) else None
        has_this_guard = env and env.versions().get(guard.NAME) == wheel.version
        if env and has_this_guard and guard.is_installed(env.site_packages):
            return change
        return replace(change, guard_step="install")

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


def _pin_python(copy: Draft, python: Version) -> None:
    """uv would throw the environment away if .python-version began with another Python."""
    pinned = pinned_python(copy.read(".python-version"))
    if pinned and python.release[: len(pinned.release)] != pinned.release:
        lines = copy.read(".python-version").splitlines()
        versions = [line for line in lines if line.strip() and not line.startswith("#")]
        first = lines.index(versions[0])
        rest = lines[first + 1 :] if len(versions) == 1 else lines[first:]
        kept = [*lines[:first], minor(python), *(line for line in rest if line.strip() != minor(python))]
        copy.write(".python-version", "\n".join(kept) + "\n")
