"""What every backend does: turn a goal into a change, and install that."""

import abc
import functools
from dataclasses import dataclass, replace
from pathlib import Path

from tfmetal_setup.environment import Environment, receipt
from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.environment.receipt import Receipt
from tfmetal_setup.install import pythons
from tfmetal_setup.install.change import Change
from tfmetal_setup.install.goal import Goal
from tfmetal_setup.install.project import Project
from tfmetal_setup.machine import Machine
from tfmetal_setup.matrix import Matrix
from tfmetal_setup.planning import request as requests
from tfmetal_setup.planning.choice import choose
from tfmetal_setup.planning.plan import Plan
from tfmetal_setup.planning.request import Request
from tfmetal_setup.settings import Settings


@dataclass
class Backend(abc.ABC):
    root: Path
    machine: Machine
    matrix: Matrix
    chosen: Settings  # what the command was asked for
    current: Inventory | None  # None for an empty folder
    project: Project | None

    has_own_lock = False  # whether a project's files say what it holds, and the receipt does not

    @functools.cached_property
    def receipt(self) -> Receipt | None:
        return receipt.read(self.root)

    @functools.cached_property
    def request(self) -> Request:
        return requests.read(self.chosen, self.machine, self.matrix)

    def plan(self, request: Request | None = None) -> Plan:
        """The best one for a request, by default the command's, as far as the matrix can tell."""
        return choose(self.machine, request or self.request, self.matrix)

    @abc.abstractmethod
    def as_installed(self) -> Goal:
        """The stack that it has now, with the packages that the command was asked for."""

    @abc.abstractmethod
    def first_fitting(self, *, afresh: bool) -> Change:
        """The change to the best stack that the packages resolve on. `afresh` keeps nothing installed."""

    @abc.abstractmethod
    def diff(self, goal: Goal) -> Change:
        """Work out how to get there. This changes nothing. Raises ConflictError."""

    @abc.abstractmethod
    def install(self, change: Change, env: Environment) -> None:
        """Install the stack, the packages and the guard."""

    @abc.abstractmethod
    def after_commit(self, change: Change) -> None:
        """Tell the user what their project needs next."""

    def diff_or_suggest(self, goal: Goal) -> Change:
        """Like `diff`, but a conflict says what else the user can do."""
        return self.diff(goal)

    def listed(self) -> set[str]:
        """The packages that its own files ask for by name."""
        return set()

    def as_planned(self, change: Change) -> Plan:
        """The plan, with the versions that the change gives it."""
        assert change.goal.plan
        return change.goal.plan

    def other_stack(self, plan: Plan) -> str:
        """The stack that its own lock names, in words, if that is not the plan's."""
        return ""

    def with_best_python(self, plan: Plan) -> Plan:
        """The environment's own, if the plan allows it."""
        if self.current and self.current.env.version in plan.pythons:
            return plan.on(self.current.env.version)
        return plan

    def goal_for(self, plan: Plan, request: Request, *, afresh: bool = False) -> Goal:
        """The plan's lock and packages in this folder, in a new environment if the old one will not do."""
        interpreter = None
        if afresh or not self.current or not pythons.can_keep(self.current.env, plan):
            plan, interpreter = pythons.for_plan(plan)
        made = Receipt(self.root, request, plan.stack.id, plan.device, plan.packages, self.matrix.source)
        if old := None if afresh else self.receipt:
            lasting = ("cures", "added", "added_digest", "proof")
            made = replace(made, **{key: getattr(old, key) for key in lasting})
        return replace(
            Goal.of(plan),
            current=self.current,
            remove=set(self.current.installed if self.current and afresh else ()),
            interpreter=interpreter,
            receipt=made.remembering(plan.wanted),
        )
