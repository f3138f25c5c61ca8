"""What a command wants an environment to hold. A backend turns that into a `Change`."""

import functools
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from pathlib import Path

from tfmetal_setup.environment import Distribution, drift
from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.environment.receipt import Receipt
from tfmetal_setup.matrix import Bridge, Matrix, Situation
from tfmetal_setup.matrix.lock import Pin
from tfmetal_setup.planning.plan import Plan
from tfmetal_setup.planning.requirements import Requirements


@dataclass(frozen=True, kw_only=True)
class Goal:
    """A stack with packages on top. Whatever else is installed stays, unless `remove` names it."""

    matrix: Matrix
    at: Situation  # the TensorFlow, the plugin and the Python
    stack: Mapping[str, str]  # the versions of TensorFlow's own packages
    lock: tuple[Pin, ...] = ()  # has the hashes, for the stack's packages that are at their locked version
    packages: Requirements = field(default_factory=Requirements)
    plan: Plan | None = None  # None for a stack that was put together by hand

    current: Inventory | None = None
    remove: Set[str] = frozenset()  # one that the stack has is installed again
    unlisted: Set[str] = frozenset()  # those of them that the user wants gone from a project too
    interpreter: Path | None = None  # build a new environment in the folder, from this Python
    refit: bool = False  # move the installed packages that do not suit the stack
    check_needs: bool = False  # ask the resolver even with no package wanted, for TensorFlow's own needs
    frozen: Set[str] = frozenset()  # another installer's packages, which are never moved or sought

    receipt: Receipt | None = None  # None for an environment that is to have none
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, plan: Plan) -> "Goal":
        """The plan's lock and packages, from nothing."""
        return cls(
            matrix=plan.matrix,
            at=plan.situation,
            stack=plan.packages,
            lock=plan.pins,
            packages=plan.wanted,
            plan=plan,
        )

    @classmethod
    def without_drift(cls, current: Inventory, plan: Plan, made: Receipt) -> "Goal":
        """An environment back on the plan's lock, with whatever the user added."""
        drifted = drift.find(current, plan.packages)
        restored = {name: plan.packages[name] for name in drifted.install}
        # The receipt keeps the version that each package was locked at when it was installed.
        as_locked = {name: made.packages.get(name, version) for name, version in plan.packages.items()}
        return replace(
            cls.of(plan),
            stack={name: restored.get(name) or current.versions[name] for name in plan.packages},
            packages=Requirements(),
            current=current,
            remove=drifted.remove,
            receipt=replace(made, packages=as_locked | restored),
        )

    @property
    def is_rebuild(self) -> bool:
        return self.current is None or self.interpreter is not None

    @property
    def bridge(self) -> Bridge | None:
        """That of this TensorFlow, if it is to use the GPU through one."""
        return self.matrix.bridge(self.at.machine, self.at.tensorflow) if self.at.gpu else None

    @property
    def before(self) -> Mapping[str, str]:
        return self.current.versions if self.current else {}

    @functools.cached_property
    def kept(self) -> dict[str, Distribution]:
        """The installed packages that stay where they are, unless the resolver has to move them."""
        return {} if self.is_rebuild else self._surviving

    @functools.cached_property
    def carried(self) -> dict[str, Distribution]:
        """The user's packages that a rebuild must install again. Their own build of a locked one is one."""
        if not (self.current and self.is_rebuild):
            return {}
        locked = {pin.name for pin in self.lock if pin.version == self.stack.get(pin.name)}
        own_builds = self.current.local.keys() - self.matrix.core - self.frozen
        return {name: each for name, each in self._surviving.items() if name not in locked - own_builds}

    @functools.cached_property
    def _surviving(self) -> dict[str, Distribution]:
        installed = self.current.installed if self.current else {}
        return {
            name: distribution
            for name, distribution in installed.items()
            if name not in self.remove and self.stack.get(name, self.before[name]) == self.before[name]
        }

    @functools.cached_property
    def pins(self) -> tuple[Pin, ...]:
        """The part of the lock that has to be installed."""
        due = self.stack.keys() - self.kept.keys() - self.carried.keys()
        return tuple(pin for pin in self.lock if pin.name in due and pin.version == self.stack[pin.name])

    @functools.cached_property
    def base(self) -> dict[str, str]:
        """The versions that `packages` go on top of: those that are kept, and the pins."""
        return {name: self.before[name] for name in self.kept} | {pin.name: pin.version for pin in self.pins}

    @property
    def situation(self) -> Situation:
        """`at`, for the rules that ask whether some package is there."""
        return replace(self.at, packages=self.base)
