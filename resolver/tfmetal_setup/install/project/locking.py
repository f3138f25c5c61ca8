"""Lock a project's draft on a stack, with the matrix's bounds met on every platform."""

import re
from collections import defaultdict
from dataclasses import replace

from tfmetal_setup.environment.needs import forbids
from tfmetal_setup.errors import ConflictError, UsageError
from tfmetal_setup.install import uv
from tfmetal_setup.install.project import stack
from tfmetal_setup.install.project.draft import Draft
from tfmetal_setup.install.project.lockfile import Lockfile
from tfmetal_setup.install.project.pyproject import CONSTRAINTS, FILE
from tfmetal_setup.install.team import Target, Team
from tfmetal_setup.matrix import bounds, parse_requirement
from tfmetal_setup.matrix.lock import Pin, platform_marker
from tfmetal_setup.util import addresses

_NO_PACKAGE = re.compile(r"(?P<name>\S+) was not found in the package registry and your project depends")


def lock(draft: Draft, team: Team, old: Lockfile) -> Lockfile:
    """Raises ConflictError."""
    preferences = _preferences(draft, team, old)
    if preferences and draft.uv("lock", *preferences).returncode == 0:
        new = Lockfile.parse(draft.read("uv.lock"))
    else:
        new = _lock(draft, team)

    lacking = [target for target in team.targets if "tensorflow" not in target.packages]
    is_asked_for = any(new.is_asked_for("tensorflow", target.markers) for target in lacking)
    if is_asked_for and not draft.pyproject.wheel_of("tensorflow"):
        stack.put_empty_tensorflow(draft, team)
        new = _lock(draft, team)

    # An extra can only require a package, so a bound on one that the project may not have is a constraint.
    unmet = defaultdict(list)
    for target in team.targets:
        for need in map(parse_requirement, bounds.constraints(team.matrix, target.at, {})):
            is_broken = forbids(need, new.versions(target.markers, need.name))
            is_plugin = need.name in team.matrix.plugins
            if is_broken and not is_plugin and new.is_asked_for(need.name, target.markers):
                unmet[str(need)].append(target.platform)
    if unmet:
        draft.extend(CONSTRAINTS, [f"{bound} ; {platform_marker(*unmet[bound])}" for bound in unmet])
        new = _lock(draft, team)
    _require_no_secrets(draft, new.addresses() - old.addresses())
    return new


def _lock(draft: Draft, team: Team) -> Lockfile:
    done = draft.uv("lock")
    if done.returncode == 0:
        return Lockfile.parse(draft.read("uv.lock"))
    if "No solution found" not in done.stderr:
        raise uv.failure(done.stderr)
    missing = _NO_PACKAGE.search(done.stderr)
    if missing and not any(missing["name"] in target.packages for target in team.targets):
        message = f"The project's indexes have no package named {missing['name']}."
        raise UsageError("no-package", message, "Check its spelling.")
    # uv's hint would leave a teammate's platform out.
    complaint, _, _ = uv.complaint(done.stderr).partition("\nhint: The resolution failed for an environment")
    hint = f"Loosen the versions in {draft.original / FILE}, or name another stack with --tensorflow."
    raise ConflictError("conflict", complaint.strip().removeprefix("error: "), hint)


def _preferences(draft: Draft, team: Team, old: Lockfile) -> list[str]:
    """The stack's tested releases, for the packages that the project has neither locked nor bounded.

    A held package, such as NumPy, takes its tested release with a new stack, and otherwise stays where it is.
    """
    changed, project = draft.edit().changed, draft.pyproject
    if not changed:
        return []
    is_new_stack = any(name.startswith("tfmetal_guard") for name in changed)
    bounded = {line.name for line in (*project.lines, *project.constraints) if line.versions}
    left_out = (old.names - set(team.matrix.held)) | team.matrix.core | bounded

    def preferred(target: Target) -> Target:
        versions = target.packages | ({} if is_new_stack else old.versions(target.markers, *team.matrix.held))
        names = target.packages.keys() - left_out
        return replace(target, pins=tuple(Pin(name, versions[name], ()) for name in names))

    pins = replace(team, targets=tuple(map(preferred, team.targets))).pins()
    return [f"--upgrade-package={pin}" for pin in pins]


def _require_no_secrets(draft: Draft, new_addresses: set[str]) -> None:
    """uv drops a login from uv.lock, but keeps a token elsewhere in an address, as from UV_INDEX."""
    of_project = (draft.before[FILE] or b"").decode(errors="replace") + draft.read("uv.toml")
    for address in sorted(new_addresses):
        is_commit = "#" in address  # a repository's, which comes from a line that was checked
        is_users = addresses.is_named_in(of_project, address)
        if not (is_commit or is_users) and addresses.without_secrets(address) != address:
            message = f"{address} may hold a secret, which uv would write into uv.lock."
            hint = "Give that index its login in ~/.netrc, or name it in pyproject.toml if it is no secret."
            raise UsageError("bad-project", message, hint)
