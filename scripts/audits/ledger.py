"""The audits' record, locks/audits.json: writing to it, and what it lacks."""

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, dataclass, replace

from packaging.version import Version

from audits import code_digest, installs
from audits.common import Kind, emulated_plugin, pythons_to_audit
from tfmetal_setup.machine import Platform
from tfmetal_setup.matrix import Matrix, Stack, evidence
from tfmetal_setup.matrix.evidence import Audits, CheckAudit, LockAudit
from tfmetal_setup.util import files

# A list, or a table with no list or table in it. Each goes on one line.
_LEAF = re.compile(r"\[[^]]*\]|\{[^{}[]*\}")


def standing(matrix: Matrix, audits: Audits, stack: Stack) -> dict[CheckAudit, tuple[str, ...]]:
    """The Pythons on which each audit has passed with today's lock and today's code."""
    found = {}
    for audit, digests in audits.for_lock(matrix, stack).code.items():
        found[audit] = tuple(
            str(python)
            for python in stack.pythons
            if digests.get(str(python)) == code_digest.of_audit(matrix, stack, audit, python)
        )
    return {"twins": (), "emulated": (), **found}


def _text(matrix: Matrix, audits: Audits) -> str:
    locks = {stack_id: asdict(results) for stack_id, results in audits.locks.items()}
    for stack in matrix.stacks:
        if stack.id in locks:
            locks[stack.id]["standing"] = standing(matrix, audits, stack)
    content = {"links": audits.links, "bridges": audits.bridges, "locks": locks}
    text = json.dumps(content, indent=2, sort_keys=True)
    return _LEAF.sub(lambda leaf: json.dumps(json.loads(leaf[0])), text) + "\n"


@contextlib.contextmanager
def _editing(matrix: Matrix) -> Iterator[Audits]:
    """Save what the block changes. Audits that run side by side take turns here."""
    folder = os.open(matrix.locks, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        audits = evidence.read(matrix)
        yield audits
        files.write(evidence.path(matrix), _text(matrix, audits))
    finally:
        os.close(folder)


def refresh(matrix: Matrix) -> None:
    """Write down which results still stand. The tool reads that, and never looks at its own source."""
    with _editing(matrix):
        pass


def record_link(
    matrix: Matrix, platform: Platform, tensorflow: Version, plugin: Version, unresolved: int
) -> None:
    with _editing(matrix) as audits:
        by_tensorflow = audits.links.setdefault(platform, {})
        by_tensorflow.setdefault(str(tensorflow), {})[str(plugin)] = unresolved


def record_bridge(
    matrix: Matrix, platform: Platform, tensorflow: Version, plugin: Version, obstacles: int
) -> None:
    with _editing(matrix) as audits:
        by_tensorflow = audits.bridges.setdefault(platform, {})
        by_tensorflow.setdefault(str(tensorflow), {})[str(plugin)] = obstacles


def _claim(matrix: Matrix, stack: Stack, platform: Platform, python: Version) -> str:
    """The name of an install's result. It has the macOS floors, so that moving one voids the result."""
    macos = stack.builds[platform].macos
    if not macos:
        return str(python)
    with_gpu = installs.oldest_gpu_machine(matrix, stack, platform, python)
    if not with_gpu:
        return f"{python} on macOS {macos}"
    return f"{python} on macOS {macos} and {with_gpu.macos}"


def _updated(earlier: Collection[str], every: Iterable[str], own: str, *, passed: bool) -> tuple[str, ...]:
    """The claims that have passed, in order. A failure erases an earlier pass."""
    passing = {*earlier, own} if passed else set(earlier) - {own}
    return tuple(claim for claim in every if claim in passing)


@dataclass(frozen=True)
class Entry:
    """Where the results for one stack and Python go. They are dropped if the lock has changed meanwhile."""

    matrix: Matrix
    stack: Stack
    python: Version
    lock_digest: str

    def claim(self, platform: Platform) -> str:
        return _claim(self.matrix, self.stack, platform, self.python)

    def record_install(self, platform: Platform, *, passed: bool) -> None:
        every = [_claim(self.matrix, self.stack, platform, python) for python in self.stack.pythons]
        with _editing(self.matrix) as audits:
            before = audits.for_lock(self.matrix, self.stack)
            claims = _updated(before.installs.get(platform, ()), every, self.claim(platform), passed=passed)
            self._store(audits, replace(before, installs=before.installs | {platform: claims}))

    def record_checks(self, audit: CheckAudit, code: str, *, passed: bool) -> None:
        with _editing(self.matrix) as audits:
            before = audits.for_lock(self.matrix, self.stack)
            pythons = _updated(
                getattr(before, audit), map(str, self.stack.pythons), str(self.python), passed=passed
            )
            digests = before.code.get(audit, {}) | {str(self.python): code}
            kept = {python: digest for python, digest in digests.items() if python in pythons}
            after = replace(before, twins=pythons) if audit == "twins" else replace(before, emulated=pythons)
            self._store(audits, replace(after, code=before.code | {audit: kept}))

    def _store(self, audits: Audits, results: LockAudit) -> None:
        if results.digest == self.lock_digest:
            audits.locks[self.stack.id] = results


def check_audits(stack: Stack) -> list[CheckAudit]:
    """Those that the stack must pass."""
    return ["twins", "emulated"] if emulated_plugin(stack) else ["twins"]


def lacking_installs(matrix: Matrix, stack: Stack, python: Version) -> list[Platform]:
    passed = evidence.read(matrix).for_lock(matrix, stack).installs
    return [each for each in stack.builds if _claim(matrix, stack, each, python) not in passed.get(each, ())]


def gaps(
    matrix: Matrix, stacks: Iterable[Stack], kinds: Collection[Kind], *, preferred_python: bool = False
) -> Iterator[str]:
    """Every claim of these stacks that no recorded result stands behind."""
    audits = evidence.read(matrix)
    for stack in stacks:
        pythons = pythons_to_audit(matrix, stack, preferred_only=preferred_python)
        for gap in _gaps_of(matrix, audits, stack, pythons, kinds):
            yield f"{stack.id}: {gap}"


def _gaps_of(
    matrix: Matrix, audits: Audits, stack: Stack, pythons: Collection[Version], kinds: Collection[Kind]
) -> Iterator[str]:
    if "links" in kinds:
        for platform, build in stack.builds.items():
            if build.macos and build.plugin_version and not audits.has_linked(stack, platform):
                plugin = build.bridge.plugin if build.bridge else build.plugin
                yield f"{plugin} has no passing link result on {platform}"

    recorded = audits.for_lock(matrix, stack)
    if stack.id in audits.locks and audits.locks[stack.id].digest != recorded.digest:
        yield "the lock has changed since its audit"
        return

    if "installs" in kinds:
        for platform in stack.builds:
            claims = [_claim(matrix, stack, platform, python) for python in pythons]
            lacking = [claim for claim in claims if claim not in recorded.installs.get(platform, ())]
            if lacking:
                yield f"no passing result for {platform} on Python {', '.join(lacking)}"

    current = standing(matrix, audits, stack)
    for audit in check_audits(stack):
        if audit not in kinds:
            continue
        due = [str(python) for python in pythons if str(python) not in current[audit]]
        lacking = [python for python in due if python not in getattr(recorded, audit)]
        outdated = [python for python in due if python not in lacking]
        if lacking:
            yield f"no passing result for {audit} on Python {', '.join(lacking)}"
        if outdated:
            yield f"the code has changed since {audit} passed on Python {', '.join(outdated)}"
