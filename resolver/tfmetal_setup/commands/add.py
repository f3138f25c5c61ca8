"""`add` and `remove`: change the user's packages without breaking the stack."""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from packaging.utils import canonicalize_name

from tfmetal_setup import settings
from tfmetal_setup.environment import drift, guard
from tfmetal_setup.errors import CheckError, UsageError
from tfmetal_setup.install import backends
from tfmetal_setup.install.apply import Result, apply, preview
from tfmetal_setup.install.backends import Backend
from tfmetal_setup.install.change import Change
from tfmetal_setup.install.goal import Goal
from tfmetal_setup.machine import detect
from tfmetal_setup.settings import Settings, StrPath
from tfmetal_setup.util import logs


def add(
    path: StrPath,
    packages: Sequence[str] = (),
    *,
    requirements: Sequence[StrPath] = (),
    extras: Sequence[str] = (),
    without: Sequence[str] = (),
    matrix: StrPath | None = None,
    verify: bool = True,
    dry_run: bool = False,
) -> Result:
    """Install packages under the stack's pins. On any failure the environment is as it was."""
    settings.check_flags(verify=verify, dry_run=dry_run)
    chosen = settings.given(
        packages=packages, requirements=requirements, extras=extras, without=without, matrix=matrix
    )
    with _opened("add", path, chosen, dry_run=dry_run) as backend:
        change = backend.diff_or_suggest(backend.as_installed())
        return _finish(backend, change, verify=verify, dry_run=dry_run)


def remove(
    path: StrPath,
    packages: Sequence[str],
    *,
    matrix: StrPath | None = None,
    verify: bool = True,
    dry_run: bool = False,
) -> Result:
    """Uninstall packages, with what only they needed. The stack stays."""
    settings.check_flags(verify=verify, dry_run=dry_run)
    names: set[str] = {canonicalize_name(name) for name in settings.check_texts("packages", packages)}
    with _opened("remove", path, settings.given(matrix=matrix), dry_run=dry_run) as backend:
        goal = backend.as_installed()
        _require_removable(backend, goal, names)
        assert backend.current
        made = goal.receipt and replace(goal.receipt, added=tuple(sorted(set(goal.receipt.added) - names)))
        asked_for = {*backend.current.recorded.extras, *(made.added if made else ())} - names
        leaving = names | backend.current.orphans(names, wanted={*goal.stack, *asked_for})
        change = backend.diff(replace(goal, remove=leaving, unlisted=names, receipt=made))
        _require_unneeded(backend, change, names)
        return _finish(backend, change, verify=verify, dry_run=dry_run)


@contextlib.contextmanager
def _opened(command: str, path: StrPath, chosen: Settings, *, dry_run: bool) -> Iterator[Backend]:
    """An environment whose packages may be changed."""
    with logs.recording(command), backends.opened(path, chosen, detect(), dry_run=dry_run) as backend:
        assert backend.current
        backend.current.env.require_changeable("Make a separate one: tfmetal-setup create myenv")
        if reasons := backend.receipt and drift.find(backend.current, backend.receipt.packages).reasons:
            message = f"The environment no longer matches its lock: {'; '.join(reasons)}."
            hint = f"Repair it first: tfmetal-setup doctor {shlex.quote(str(backend.root))} --fix"
            raise CheckError("drift", message, hint)
        yield backend


def _finish(backend: Backend, change: Change, *, verify: bool, dry_run: bool) -> Result:
    change.require_none_stranded("They were installed by hand. Remove them, or add them to the project.")
    if dry_run:
        return preview(backend, change)
    hint = "The environment is as it was. To change it all the same, use --no-verify."
    return apply(backend, change, "quick" if verify else "none", failure_hint=hint)


def _require_removable(backend: Backend, goal: Goal, names: set[str]) -> None:
    for name in sorted(names - backend.listed()):
        if name in {*goal.stack, *goal.matrix.core, guard.NAME}:
            hint = f"To change the stack, see: tfmetal-setup upgrade {shlex.quote(str(backend.root))} -h"
            raise UsageError("bad-request", f"{name} is part of the stack, which is never removed.", hint)
        if name not in goal.before:
            message = f"{name} is not installed in {backend.root}."
            raise UsageError("no-package", message, "Check its spelling.")


def _require_unneeded(backend: Backend, change: Change, names: set[str]) -> None:
    current = backend.current
    assert current
    staying = change.after.keys() & current.installed.keys()
    for name in sorted(names - (backend.listed() & staying)):
        # uv sees to the project's own packages, where a line of the project goes.
        others = staying - change.goal.frozen if name in backend.listed() else staying
        if name in current.with_needs(others - {name}):  # one walk for all, as most runs find none
            dependents = sorted(other for other in others - {name} if name in current.with_needs([other]))
            command = ["tfmetal-setup", "remove", str(backend.root), *sorted(names), *dependents]
            message = f"Nothing was changed: {name} is needed by {', '.join(dependents)}."
            raise UsageError("bad-request", message, f"To remove those too: {shlex.join(command)}")
