"""What stands behind a stack: the audits' recorded results, and reports from Macs."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from packaging.version import Version

from tfmetal_setup.errors import UsageError
from tfmetal_setup.machine import Machine, Platform
from tfmetal_setup.matrix import Matrix, Report, Stack, lock, minor
from tfmetal_setup.util import schema

# The audits that run the checks. Their results hold only for the code that ran.
CheckAudit = Literal["twins", "emulated"]


@dataclass(frozen=True)
class LockAudit:
    """What has passed with the lock that has this digest."""

    digest: str
    installs: dict[Platform, tuple[str, ...]] = field(default_factory=dict)  # Pythons, with their macOS
    twins: tuple[str, ...] = ()  # Pythons
    emulated: tuple[str, ...] = ()  # Pythons
    code: dict[CheckAudit, dict[str, str]] = field(default_factory=dict)  # its digest, by Python
    # The Pythons whose results were for the code as it stood when the audits last ran.
    standing: dict[CheckAudit, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Audits:
    # The count of unresolved imports, by platform, then TensorFlow release, then plugin release.
    links: dict[Platform, dict[str, dict[str, int]]] = field(default_factory=dict)
    # The count of obstacles to the bridge, in the same order.
    bridges: dict[Platform, dict[str, dict[str, int]]] = field(default_factory=dict)
    locks: dict[str, LockAudit] = field(default_factory=dict)

    def link(self, platform: Platform, tensorflow: Version, plugin: Version) -> bool | None:
        """Whether the pair links; None if it was not audited. Patch releases share their minor's result."""
        table = self.links.get(platform, {})
        same_minor = [release for release in table if minor(Version(release)) == minor(tensorflow)]
        for release in (str(tensorflow), *same_minor):
            unresolved = table.get(release, {}).get(str(plugin))
            if unresolved is not None:
                return unresolved == 0
        return None

    def has_linked(self, stack: Stack, platform: Platform) -> bool:
        """Whether this very release links with the build's own plugin, through the bridge if it has one."""
        build = stack.builds[platform]
        table = (self.bridges if build.bridge else self.links).get(platform, {})
        return table.get(str(stack.tensorflow), {}).get(str(build.plugin_version)) == 0

    def for_lock(self, matrix: Matrix, stack: Stack) -> LockAudit:
        """The stack's results, or none if its lock has changed since."""
        digest = hashlib.sha256(lock.text(lock.read(matrix, stack)).encode()).hexdigest()
        recorded = self.locks.get(stack.id)
        if recorded and recorded.digest == digest:
            return recorded
        return LockAudit(digest)


@dataclass(frozen=True)
class Evidence:
    levels: tuple[str, ...]  # those reached, of links, twin, emulated, reported and verified
    reports: tuple[Report, ...]

    def from_like(self, machine: Machine) -> bool:
        """Whether a report comes from this chip and this major release of macOS."""
        macs = {(report.chip, report.macos.major) for report in self.reports if report.macos}
        return machine.macos is not None and (machine.chip, machine.macos.major) in macs


def path(matrix: Matrix) -> Path:
    return matrix.locks / "audits.json"


def read(matrix: Matrix) -> Audits:
    try:
        return schema.load_known(Audits, schema.read_json(path(matrix)))
    except FileNotFoundError:
        return Audits()
    except (OSError, ValueError) as error:
        hint = "Restore the file, or delete it and run the audits again."
        raise UsageError("bad-matrix", f"Cannot use {path(matrix)}: {error}", hint) from None


def gather(matrix: Matrix, audits: Audits, stack: Stack, *, gpu: bool = True) -> dict[Platform, Evidence]:
    """The stack's evidence on each platform. Every level but `twin` speaks for the GPU alone."""
    standing = audits.for_lock(matrix, stack).standing
    found = {}
    for platform, build in stack.builds.items():
        plugin = build.plugin_version if gpu else None
        reports = tuple(matrix.reports[name] for name in build.reports) if plugin else ()
        levels = []
        if plugin and audits.has_linked(stack, platform):
            levels.append("links")
        if standing.get("twins"):
            levels.append("twin")
        if plugin and platform == "apple-silicon" and standing.get("emulated"):
            levels.append("emulated")
        if reports:
            levels.append("reported")
        if any(report.verified for report in reports):
            levels.append("verified")
        found[platform] = Evidence(tuple(levels), reports)
    return found
