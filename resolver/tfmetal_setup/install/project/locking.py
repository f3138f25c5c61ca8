"""Lock a project's draft on a stack, with the matrix's bounds met on every platform."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from packaging.requirements import Requirement

from tfmetal_setup.environment.needs import forbids
from tfmetal_setup.errors import SetupError, UsageError
from tfmetal_setup.install import uv
from tfmetal_setup.install.project import editing, pyproject
from tfmetal_setup.install.project.draft import Draft
from tfmetal_setup.install.project.lockfile import Lockfile
from tfmetal_setup.install.resolution import ConflictError
from tfmetal_setup.install.team import Target, Team
from tfmetal_setup.matrix import bounds
from tfmetal_setup.matrix.lock import platform_marker
from tfmetal_setup.planning.requirements import Line
from tfmetal_setup.util import addresses

_NO_PACKAGE = re.compile(r"(?P<name>\S+) was not found in the package registry and your project depends")


def lock(draft: Draft, team: Team, own_lines: Sequence[Line], old: Lockfile) -> Lockfile:
    """Raises ConflictError."""
    changed = draft.edit().changed
    is_new_stack = any(name.startswith("tfmetal_guard") for name in changed)
    preferences = _preferences(team, own_lines, old, is_new_stack=is_new_stack) if changed else []
    if not preferences or draft.uv("lock", *preferences).returncode:
        _lock(draft, team)
    new = old if "uv.lock" not in draft.edit().changed else Lockfile.parse(draft.read("uv.lock"))

    second = [
        target
        for target in team.targets
        if "tensorflow" not in target.packages and new.is_asked_for("tensorflow", target.markers)
    ]
    if second and not pyproject.has_empty_tensorflow(editing.read(draft)):
        pyproject.put_empty_tensorflow(
            draft, team, [each for each in team.targets if "tensorflow" not in each.packages]
        )
        new = _lock(draft, team)

    # An extra can only require a package, so a bound on one that the project may not have is a constraint.
    unmet = defaultdict(list)
    for target in team.targets:
        for bound in _unmet_bounds(team, target, new):
            unmet[bound].append(target.platform)
    if unmet:
        pyproject.put_constraints(draft, [f"{bound} ; {platform_marker(*unmet[bound])}" for bound in unmet])
        new = _lock(draft, team)
    _require_no_secrets(draft, new.addresses() - old.addresses())
    return new


def _lock(draft: Draft, team: Team) -> Lockfile:
    done = draft.uv("lock")
    if "No solution found" in done.stderr:
        raise _no_solution(draft, team, done.stderr)
    if done.returncode:
        raise uv.failure(done.stderr)
    return Lockfile.parse(draft.read("uv.lock"))


def _preferences(team: Team, own_lines: Sequence[Line], old: Lockfile, *, is_new_stack: bool) -> list[str]:
    """The stack's tested releases, for the packages that the project has neither locked nor bounded.

    A held package, such as NumPy, takes its tested release with a new stack, and otherwise stays where it is.
    """
    held = set(team.matrix.held)
    left_out = {
        *(old.names - held),
        *bounds.core(team.matrix),
        *(line.name for line in own_lines if line.versions),
    }

    def preferred(target: Target) -> Target:
        staying = {} if is_new_stack else old.versions(target.markers)
        return replace(
            target,
            pins=tuple(replace(pin, version=staying.get(pin.name, pin.version)) for pin in target.pins),
        )

    pins = replace(team, targets=tuple(map(preferred, team.targets))).pins()
    return [f"--upgrade-package={replace(pin, hashes=())}" for pin in pins if pin.name not in left_out]


def _unmet_bounds(team: Team, target: Target, locked: Lockfile) -> list[str]:
    versions = locked.versions(target.markers)
    needs = map(Requirement, bounds.constraints(team.matrix, target.at, {}))
    return [
        str(need)
        for need in needs
        if need.name not in team.matrix.plugins()
        and forbids(need, versions)
        and locked.is_asked_for(need.name, target.markers)
    ]


def _no_solution(draft: Draft, team: Team, output: str) -> SetupError:
    missing = _NO_PACKAGE.search(output)
    if missing and not any(missing["name"] in target.packages for target in team.targets):
        message = f"The project's indexes have no package named {missing['name']}."
        return UsageError("no-package", message, "Check its spelling.")
    # uv's hint would leave a teammate's platform out.
    complaint, _, _ = uv.complaint(output).partition("\nhint: The resolution failed for an environment")
    hint = f"Loosen the versions in {draft.original / editing.FILE}, or name another stack with --tensorflow."
    return ConflictError("conflict", complaint.strip().removeprefix("error: "), hint)


def _require_no_secrets(draft: Draft, new_addresses: set[str]) -> None:
    """uv drops a login from uv.lock, but keeps a token elsewhere in an address, as from UV_INDEX."""
    of_project = (draft.before[editing.FILE] or b"").decode(errors="replace")
    for address in sorted(new_addresses):
        is_commit = "#" in address  # a repository's, which comes from a line that was checked
        is_users = address.rstrip("/").partition("://")[2] in of_project
        if not (is_commit or is_users) and addresses.without_secrets(address) != address:
            message = f"{address} seems to hold a secret, which uv would write into uv.lock."
            hint = (
                "Give that index its login through ~/.netrc, or name it in pyproject.toml if it is no secret."
            )
            raise UsageError("bad-project", message, hint)
