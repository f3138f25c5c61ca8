"""What a command will do to an environment. A dry run prints it, and `apply` executes it."""

import functools
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Literal

from tfmetal_setup.environment import guard, origins, receipt
from tfmetal_setup.errors import NoStackError
from tfmetal_setup.install.goal import Goal
from tfmetal_setup.install.resolution.result import Resolution
from tfmetal_setup.install.transaction.project_files import ProjectEdit
from tfmetal_setup.matrix.cures import covers, is_cure
from tfmetal_setup.planning.requirements import Line
from tfmetal_setup.util import addresses

UNKNOWN_VERSION = "(from its source)"  # a folder or a repository tells its version only once it is built


@dataclass(frozen=True, kw_only=True)
class Change:
    goal: Goal
    resolved: Resolution = field(default_factory=Resolution)  # goes on top of the goal's pins
    stranded: Mapping[str, str] = field(default_factory=dict)  # installed packages that cannot stay, and why
    built: Set[str] = frozenset()  # a project's own packages that have no version until then
    guard_step: Literal["keep", "install", "remove"] = "keep"
    edit: ProjectEdit | None = None

    @property
    def before(self) -> Mapping[str, str]:
        return self.goal.before

    @functools.cached_property
    def after(self) -> dict[str, str]:
        built = dict.fromkeys(self.built, UNKNOWN_VERSION)
        return self.goal.base | built | self.resolved.arriving(unknown=UNKNOWN_VERSION)

    @functools.cached_property
    def installs(self) -> set[str]:
        return {*(pin.name for pin in self.goal.pins), *self.resolved.lines(), *self.built}

    @property
    def uninstalls(self) -> set[str]:
        """Those that go before anything is installed. The installer itself replaces the others."""
        return set() if self.goal.is_rebuild else self.before.keys() & self.goal.remove

    @property
    def changes_packages(self) -> bool:
        return bool(self.installs or self.uninstalls)

    @property
    def dropped(self) -> tuple[str, ...]:
        return tuple(f"{name}=={self.before[name]}" for name in self.stranded)

    def require_none_stranded(self, hint: str) -> None:
        if self.stranded:
            lines = [f"Nothing was changed. These cannot come along to TensorFlow {self.goal.at.tensorflow}:"]
            lines += [f"  {name}: {why}" for name, why in self.stranded.items()]
            raise NoStackError("conflict", "\n".join(lines), hint)

    @functools.cached_property
    def notes(self) -> tuple[str, ...]:
        """What the user should hear before it starts."""
        goal, was = self.goal, self.goal.current and self.goal.current.situation
        if was and was.gpu and not (goal.at.gpu or self.keeps_pair) and goal.plan:
            return (*goal.notes, f"TensorFlow leaves the GPU. {goal.plan.reason}")
        return goal.notes

    def describe(self) -> tuple[str, ...]:
        """One line for each thing that changes, such as `name version` or `name old -> new`."""
        goal, current = self.goal, self.goal.current
        lines = list(self.notes)
        if current and goal.is_rebuild:
            lines.append(f"a new environment in the same folder, on Python {goal.at.python}")
        for name in sorted(self.before.keys() | self.after.keys()):
            if line := self._describe_package(name):
                lines.append(line)
        if self.guard_step == "install" or self.lacks_cures:
            lines.append(describe_guard(len(goal.matrix.cures(goal.situation)), self.added_cures))
        elif self.guard_step == "remove":
            lines.append("the guard removed")
        if self.edit:
            lines += [f"the edit to {self.edit.folder / name}" for name in self.edit.changed]
        return tuple(lines)

    def _describe_package(self, name: str) -> str:
        old, new = self.before.get(name), self.after.get(name)
        if new is None:
            return f"{name} {old} removed"
        if old is None:
            return f"{name} {new}"
        was_own_build = self.goal.current is not None and name in self.goal.current.local
        if was_own_build and name in self.installs and name not in {*self.resolved.direct, *self.goal.frozen}:
            return f"{name} {old} -> {new}, in place of your own build"
        if self.goal.is_rebuild and new in (old, UNKNOWN_VERSION):
            return ""
        if old != new:
            return f"{name} {old} -> {new}"
        return f"{name} {new} again" if name in self.installs else ""

    @functools.cached_property
    def keeps_pair(self) -> bool:
        """Whether TensorFlow and the plugin stay at their releases, so that what was proved of them holds."""
        current = self.goal.current
        if current is None or bool(current.carried_plugin) != bool(self.goal.bridge):
            return False
        return all(self.before.get(name) == self.after.get(name) for name in self.goal.matrix.core)

    @functools.cached_property
    def added_cures(self) -> set[str]:
        """Those that the checks found necessary on this machine, beyond the matrix's."""
        goal = self.goal
        if not (goal.current and self.keeps_pair and guard.is_needed(goal.matrix, goal.at)):
            return set()
        made = receipt.read_if_sound(goal.current.env.root)
        cures = guard.stored_cures(goal.current.env) | set(filter(is_cure, made.cures if made else ()))
        return cures - goal.matrix.cures(goal.situation)

    @functools.cached_property
    def lacks_cures(self) -> bool:
        """Whether the guard's record has lost any of them."""
        current = self.goal.current
        return current is not None and not covers(guard.stored_cures(current.env), self.added_cures)

    @functools.cached_property
    def voids_proof(self) -> bool:
        return self.changes_packages or self.guard_step != "keep" or self.lacks_cures

    def guards_record(self) -> dict[str, object]:
        """What this machine has found about a TensorFlow and a plugin lasts as long as they do."""
        record = guard.read_record(self.goal.current.env) if self.goal.current and self.keeps_pair else {}
        return record | {"format": 1, "cures": sorted(self.added_cures)} if self.added_cures else record

    def origins(self) -> origins.Record:
        """The record as it is to be once the change is made. It holds no secret."""
        goal, new = self.goal, self.resolved
        old = goal.current.recorded if goal.current else origins.Record()
        staying = self.before.keys() & self.after.keys()
        untouched = staying - self.installs - (goal.current.local.keys() if goal.current else set())
        sources = {name: old.origins[name] for name in untouched & old.origins.keys()}
        sources |= {name: addresses.clean(source) for name, source in new.origins.items()}
        public = untouched.intersection(old.public) | (new.versions.keys() - new.origins.keys())

        markers = {name: old.markers[name] for name in staying & old.markers.keys()}
        markers |= {line.name: str(line.marker) for line in goal.packages.lines if line.name and line.marker}

        # With a plan or a refit, the goal's packages also have the installed ones that are carried along.
        typed = goal.plan.wanted.lines if goal.plan else [] if goal.refit else goal.packages.lines
        files = addresses.of_files(" ".join(line.text for line in typed))
        return origins.Record(
            origins=sources,
            markers=markers,
            addresses=old.addresses | files,
            public=tuple(sorted(public)),
            extras=self._extras_asked_for(staying, typed),
        )

    def _extras_asked_for(self, staying: set[str], typed: Sequence[Line]) -> dict[str, tuple[str, ...]]:
        """Each package that the user wanted for itself, with its extras. `remove` keeps those."""
        extras: dict[str, tuple[str, ...]] = {}
        if current := self.goal.current:
            old = current.recorded
            # Noted now, because once an arriving package needs one, it looks like any dependency.
            by_hand = staying - {*old.public, *old.origins, *self.goal.stack}
            extras = dict.fromkeys(current.roots(by_hand), ())
            extras |= {name: old.extras[name] for name in staying & old.extras.keys()}
        for line in typed:
            if line.requirement and line.name in self.after:
                extras[line.name] = tuple(sorted({*extras.get(line.name, ()), *line.requirement.extras}))
        return extras

    def fingerprints(self) -> dict[str, dict[str, str]]:
        """Of the packages that a rebuild installs again at their version, as one may be put in by hand."""
        again = [name for name in self.goal.carried if self.resolved.versions.get(name) == self.before[name]]
        return {name: self.goal.carried[name].fingerprint() for name in again}

    @property
    def moves_tensorflow(self) -> bool:
        return not self.goal.matrix.core.isdisjoint({*self.installs, *self.uninstalls})


def describe_guard(known: int, added: set[str]) -> str:
    """The matrix's cures are many, and `plan -v` lists them. Those that the checks added are named."""
    cures = [f"{known} cures"] * (known > 0) + sorted(added)
    return f"the guard, with {', '.join(cures)}" if cures else "the guard"
