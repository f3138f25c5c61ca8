"""Run the audits, and record their results in locks/audits.json."""

import contextlib
import os
import tempfile
import typing
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import click
from packaging.version import Version

from audits import bridging, code_digest, emulated, installs, ledger, links, twins
from audits.common import AuditError, Kind, pythons_to_audit, script, stack_options
from tfmetal_setup.errors import InstallError, SetupError
from tfmetal_setup.install import pythons
from tfmetal_setup.machine import Platform, detect
from tfmetal_setup.matrix import Matrix, Stack, evidence
from tfmetal_setup.matrix.evidence import CheckAudit

KINDS: tuple[Kind, ...] = typing.get_args(Kind)
only_option = click.option(
    "--only", "kinds", type=click.Choice(KINDS), multiple=True, default=KINDS, help="Run this audit alone."
)


@dataclass(frozen=True)
class Run:
    """Audits whatever has no result yet. Its methods yield the name of each audit that fails."""

    matrix: Matrix
    file: Path  # the matrix's
    kinds: Collection[Kind]
    again: bool = False
    preferred_python: bool = False
    own_cache: bool = False

    def audit(self, stacks: Sequence[Stack]) -> Generator[str]:
        if "links" in self.kinds:
            for stack in stacks:
                for platform, build in stack.builds.items():
                    if build.macos:
                        yield from self._links(stack, platform)
                if bridging.PLATFORM in stack.builds:
                    yield from self._bridge(stack)
        for stack in stacks:
            for python in pythons_to_audit(self.matrix, stack, preferred_only=self.preferred_python):
                yield from self._lock(stack, python)

    def _links(self, stack: Stack, platform: Platform) -> Iterator[str]:
        """Only the stack's own plugin must link. The others are recorded for `doctor`."""
        build = stack.builds[platform]
        recorded = evidence.read(self.matrix).links.get(platform, {}).get(str(stack.tensorflow), {})
        for name, version in links.plugins(self.matrix, platform):
            is_own = (name, version) == (build.plugin_name, build.plugin_version)
            earlier = recorded.get(str(version))
            is_settled = earlier == 0 if is_own else earlier is not None
            if is_settled and not self.again:
                continue

            missing = links.unresolved(platform, (build.distribution, stack.tensorflow), (name, version))
            ledger.record_link(self.matrix, platform, stack.tensorflow, version, len(missing))
            label = f"{stack.id} {platform} {name} {version}"
            click.echo(f"{label}: {len(missing)} unresolved")
            if is_own and missing:
                for symbol in missing:
                    click.echo(f"  {symbol}")
                yield label

    def _bridge(self, stack: Stack) -> Iterator[str]:
        """A stack that has the bridge must pass. For one with no GPU, this says what is in the way."""
        platform = bridging.PLATFORM
        build = stack.builds[platform]
        plugin = bridging.plugin_for(self.matrix, build)
        if not plugin:
            return
        name, version = plugin
        recorded = evidence.read(self.matrix).bridges.get(platform, {}).get(str(stack.tensorflow), {})
        earlier = recorded.get(str(version))
        is_settled = earlier == 0 if build.bridge else earlier is not None
        if is_settled and not self.again:
            return

        obstacles = bridging.obstacles(self.matrix, (build.distribution, stack.tensorflow), plugin)
        ledger.record_bridge(self.matrix, platform, stack.tensorflow, version, len(obstacles))
        label = f"{stack.id} {platform} {name} {version} through the bridge"
        click.echo(f"{label}: {'cannot be bridged' if obstacles else 'can be bridged'}")
        for obstacle in obstacles:
            click.echo(f"  {obstacle}")
        if build.bridge and obstacles:
            yield label

    def _lock(self, stack: Stack, python: Version) -> Iterator[str]:
        platforms = self._due_platforms(stack, python)
        check_audits = self._due_check_audits(stack, python)
        if not platforms and not check_audits:
            return
        try:
            pythons.find(detect(), [python])
        except InstallError:
            click.echo(f"{stack.id} Python {python}: skipped, because that Python is not installed")
            return

        # A result counts for the lock and the code as they are now, before its audit begins.
        audits = evidence.read(self.matrix)
        entry = ledger.Entry(self.matrix, stack, python, audits.for_lock(self.matrix, stack).digest)
        code = {audit: code_digest.of_audit(self.matrix, stack, audit, python) for audit in check_audits}
        with self._cache():
            for platform in platforms:
                label = f"{stack.id} {platform} Python {entry.claim(platform)}"
                passed = _attempt(label, partial(installs.audit, self.matrix, stack, platform, python))
                entry.record_install(platform, passed=passed)
                if not passed:
                    yield label

            for audit in check_audits:
                label = f"{stack.id} {'twin' if audit == 'twins' else audit} Python {python}"
                if audit == "twins":
                    passed = _attempt(label, partial(twins.audit, self.matrix, stack, python))
                else:
                    passed = _attempt(label, partial(emulated.audit, self.file, stack, python))
                entry.record_checks(audit, code[audit], passed=passed)
                if not passed:
                    yield label

    def _due_platforms(self, stack: Stack, python: Version) -> list[Platform]:
        if "installs" not in self.kinds:
            return []
        if self.again:
            return list(stack.builds)
        return ledger.lacking_installs(self.matrix, stack, python)

    def _due_check_audits(self, stack: Stack, python: Version) -> list[CheckAudit]:
        standing = ledger.standing(self.matrix, evidence.read(self.matrix), stack)
        due: list[CheckAudit] = []
        for audit in ledger.check_audits(stack):
            if audit not in self.kinds or (str(python) in standing[audit] and not self.again):
                continue
            reason = twins.why_unavailable(stack) if audit == "twins" else emulated.why_unavailable(stack)
            if reason:
                click.echo(f"{stack.id} {audit} Python {python}: skipped, because {reason}")
            else:
                due.append(audit)
        return due

    @contextlib.contextmanager
    def _cache(self) -> Iterator[None]:
        """Each TensorFlow wheel unpacks to about 1 GB and is used once, so the user's cache is spared."""
        if self.own_cache:
            yield
            return
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, UV_CACHE_DIR=folder):
            yield


def _attempt(label: str, audit: Callable[[], None]) -> bool:
    try:
        audit()
    except (AuditError, SetupError) as error:
        click.echo(f"{label}: FAILED\n{error}")
        return False
    click.echo(f"{label}: passed")
    return True


@script
@stack_options
@only_option
@click.option("--preferred-python", is_flag=True, help="Take only the Python that each stack prefers.")
@click.option("--own-cache", is_flag=True, help="Use uv's usual cache: quicker, and 1 GB for each wheel.")
@click.option("--again", is_flag=True, help="Repeat the audits that have a result.")
@click.option("--check", is_flag=True, help="Run nothing; fail if any claim of the matrix lacks a result.")
def main(
    matrix: Matrix,
    file: Path,
    stacks: list[Stack],
    kinds: tuple[Kind, ...],
    preferred_python: bool,
    own_cache: bool,
    again: bool,
    check: bool,
) -> None:
    """Audit STACKS, or all stacks. An interrupted run carries on where it stopped.

    Runs on different stacks can go side by side. A failure erases an earlier pass. A Python that uv can
    neither find nor fetch is skipped.
    """
    if check:
        failed = list(ledger.gaps(matrix, stacks, kinds, preferred_python=preferred_python))
    else:
        failed = list(Run(matrix, file, kinds, again, preferred_python, own_cache).audit(stacks))
        ledger.refresh(matrix)
    if failed:
        raise click.ClickException("\n  ".join(["These have not passed:", *failed]))


if __name__ == "__main__":
    main()
