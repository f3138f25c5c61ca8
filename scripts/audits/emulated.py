"""The emulated audit: `create` gives a stack the GPU on a device that runs Apple's own kernels.

No check, fused kernel's proof or kernel may fail even once, and most of the plugin's ops must have run. Then
the guard is turned off, and the check of each cure for an emulated fault must fail.
"""

import contextlib
import io
import logging
import os
import re
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from unittest import mock

import click
from packaging.version import Version

import tfmetal_setup
from audits import posing, twins
from audits.common import AuditError, emulated_cures, emulated_plugin, standin
from emulator import binaries, in_twin
from tfmetal_setup import environment
from tfmetal_setup import matrix as matrices
from tfmetal_setup.checks.runner import run_checks
from tfmetal_setup.environment import Environment
from tfmetal_setup.matrix import Stack, kernels
from tfmetal_setup.util.logs import logger

_TIMEOUT = 900  # seconds for a step; the emulator is far slower than a GPU
_LEAST_SHARE_RUN = 0.75  # of the plugin's ops
# For each cure of a fault in Apple's own code, the check that fails without it.
_SHOWN_BY = {
    "cpu:Concat": "indexing",
    "cpu:ResourceApplyKerasMomentum": "update-kernels",
    "cpu:ResourceApplyRMSProp": "update-kernels",
    "cpu:RngReadAndSkip": "generator",
    "cpu:StatelessRandomUniformIntV2": "random-integers",
    "cpu:TruncateDiv": "arithmetic",
    "cpu:batch-norm-3d": "batch-norm-3d",
    "cpu:fine-fill": "fill",
    "cpu:gru": "gru",
    "cpu:lstm": "lstm",
    "cpu:second-epsilon": "epsilon",
    "cpu:seeded-random": "seeded-random",
    "cpu:steep-leaky-relu": "steep-leaky-relu",
    "empty-mean": "empty-mean",
    "fusion-off": "dense-relu",
    "lstm-fallback": "lstm-mask-and-state",
    "variable-updates": "update-kernels",
}
# The other cures, after the reason that the emulator cannot show their faults.
_NOT_SHOWN = {
    "Macs have reported it, and it would lie in macOS": (
        *("cpu:RandomStandardNormal", "cpu:RandomUniform", "cpu:RandomUniformInt", "cpu:TruncatedNormal"),
        *("cpu:StridedSliceGrad", "cpu:TopKV2", "cpu:ctc", "cpu:wide-convolution", "half-precision-notice"),
    ),
    "It lies in TensorFlow, and the tests show it there": ("cpu:merged-ops", "eager-lock", "xla-off"),
    "Its kernel does not run in the emulator": ("cpu:ResourceApplyCenteredRMSProp",),
}


def why_unavailable(stack: Stack) -> str | None:
    reason: str | None = twins.why_unavailable(stack) or standin().why_unavailable()
    return reason or binaries.why_unavailable()


def audit(file: Path, stack: Stack, python: Version) -> None:
    """It is stricter than `create`, which may add cures or fall back: the matrix's own must be enough."""
    plugin = emulated_plugin(stack)
    if not plugin or plugin not in kernels.releases():
        raise AuditError(f"Plugin {plugin} has no kernel table. Run: python -m emulator tables {plugin}")
    cures = emulated_cures(matrices.load(file), stack, python)
    with tempfile.TemporaryDirectory() as scratch, _emulating(file, plugin, Path(scratch)) as server:
        team = Path(scratch, "team/matrix.toml")
        with _requiring_no_failure(cures):
            creation = tfmetal_setup.create(
                Path(scratch, "env"),
                tensorflow=stack.id,
                python=str(python),
                device="gpu",
                matrix=team,
                timeout=_TIMEOUT,
            )
        if server.failures():
            raise AuditError("\n".join(["Under the guard, these kernels failed:", *server.failures()]))
        _require_most_kernels(plugin, server.ops_run())
        click.echo(
            f"  {len(server.ops_run())} of Apple's kernels ran, and {len(creation.fused)} fused ones passed"
        )

        shown = [cure for cure in cures if _can_be_shown(cure, stack)]
        _require_faults_without_the_guard(environment.find(creation.path), shown)


@contextlib.contextmanager
def _requiring_no_failure(cures: Collection[str]) -> Iterator[None]:
    """`create` passes over a fused kernel that fails its proof, and a crash that does not come again."""
    log = io.StringIO()
    handler = logging.StreamHandler(log)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
    failures = re.findall(r"^\S+: fail: .*", log.getvalue(), re.MULTILINE)
    # A fused kernel rightly stays off where a cure keeps its op off the GPU.
    expected = tuple(f": fail: {cure.removeprefix('cpu:')} does not run on the GPU" for cure in cures)
    failures = [failure for failure in failures if not failure.endswith(expected)]
    if failures:
        raise AuditError("\n".join(failures))
    if not re.search(r"^fused:\S+: (pass|skip): ", log.getvalue(), re.MULTILINE):
        raise AuditError("create logged no proof of a fused kernel")


def _require_most_kernels(plugin: Version, ops_run: set[str]) -> None:
    """The rest are those that a cure moves to the CPU, and those that the sweep cannot compare."""
    registered = {kernel["op"] for kernel in kernels.registered(plugin)}
    if len(ops_run) < _LEAST_SHARE_RUN * len(registered):
        raise AuditError(f"These never reached the emulator: {', '.join(sorted(registered - ops_run))}")


def _can_be_shown(cure: str, stack: Stack) -> bool:
    if cure == "fusion-off":  # the bridge leaves the graph pass out
        return not stack.builds["apple-silicon"].bridge
    if cure == "cpu:TruncateDiv":  # older releases cannot truncate floats on the CPU either
        return stack.tensorflow >= Version("2.13")
    if cure == "cpu:RngReadAndSkip":  # on 2.19 the stand-in cannot reach a variable of integers
        return stack.id != "2.19"
    if cure not in _SHOWN_BY and not any(cure in cures for cures in _NOT_SHOWN.values()):
        raise AuditError(f"Name the check that fails without {cure} in _SHOWN_BY, or say why there is none.")
    return cure in _SHOWN_BY


def _require_faults_without_the_guard(env: Environment, cures: list[str]) -> None:
    """Otherwise a pass under the guard would prove nothing of the cures, or of the checks."""
    # The checks' processes inherit no variable of the guard's.
    (env.site_packages / "no_cures.pth").write_text('import os; os.environ["TFMETAL_GUARD"] = "0"\n')
    # Where the plugin's own graph pass cannot run, the stand-in's makes the fused op for Apple's kernel.
    with mock.patch.dict(os.environ, STANDIN_FAULTS="fused-relu"):
        checks = run_checks(
            env.python, "gpu", timeout=_TIMEOUT, only=sorted({_SHOWN_BY[cure] for cure in cures})
        )
    by_id = {check.id: check for check in checks}
    for cure in cures:
        check = by_id[_SHOWN_BY[cure]]
        op = cure.removeprefix("cpu:")
        blames_another_op = op.startswith("ResourceApply") and op not in check.ops
        if check.status != "fail" or blames_another_op:
            raise AuditError(
                f"Without the guard, {check.id} does not show what {cure} is for: {check.detail}"
            )
    click.echo(f"  Wrong without the guard: {', '.join(cures)}")


@contextlib.contextmanager
def _emulating(file: Path, plugin: Version, scratch: Path) -> Iterator[in_twin.KernelServer]:
    """Write a matrix in which this machine has the stand-in, and give the stand-in Apple's kernels."""
    twin = in_twin.own_twin()
    standin().write_matrix(twin, scratch / "team", file, posing.FILES)
    with (
        in_twin.kernel_server(twin, plugin) as server,
        mock.patch.dict(os.environ, server.variables, UV_FIND_LINKS=str(scratch / "team")),
    ):
        yield server
