"""`doctor`'s examinations. Each reads files alone, so they work when TensorFlow cannot import."""

import shlex
import stat
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tfmetal_setup.environment import binaries, conda, drift, guard, needs, receipt
from tfmetal_setup.environment.inventory import Inventory
from tfmetal_setup.errors import NoStackError, UsageError
from tfmetal_setup.faults import Finding, Severity, catalogue, fill, finding
from tfmetal_setup.install.transaction import journal
from tfmetal_setup.machine import Machine
from tfmetal_setup.matrix import Matrix, applying, evidence, minor
from tfmetal_setup.matrix.cures import covers
from tfmetal_setup.matrix.support import gpu_stacks
from tfmetal_setup.planning.choice import choose
from tfmetal_setup.planning.request import Request

Findings = Iterator[Finding]
_SEVERITIES = ("error", "warning", "info")
_MACS = {"apple-silicon", "intel"}
_REPAIR = "Run `tfmetal-setup doctor {env} --fix`."
# The guard does the work of these when they are hidden.
_REPLACED_BY_GUARD = (guard.PTH, "distutils-precedence.pth")
_CORE_LIBRARY = "tensorflow/python/_pywrap_tensorflow_internal.so"


def examine(current: Inventory) -> tuple[Finding, ...]:
    """Everything that is wrong, the likeliest cause first."""
    findings: list[Finding] = []
    for examination in _EXAMINATIONS:
        try:
            findings.extend(examination(current))
        except Exception as error:  # one examination must not hide the others
            detail = f"{examination.__name__.strip('_')}: {type(error).__name__}: {error}"
            findings.append(_finding(current, "check-crashed", detail))

    position = {id: index for index, id in enumerate(catalogue())}  # it has causes before their symptoms

    def likelihood(found: Finding) -> tuple[int, int]:
        return _SEVERITIES.index(found.severity), position.get(found.id, 0)

    return tuple(sorted(dict.fromkeys(findings), key=likelihood))


def examine_machine(machine: Machine, matrix: Matrix) -> tuple[Finding, ...]:
    try:
        choice = choose(machine, Request(), matrix)
    except NoStackError:
        return (replace(finding("macos-too-old"), cause="No stack runs on this macOS.", fix="Update macOS."),)
    if choice.device == "cpu":
        return (replace(finding("no-gpu"), cause=choice.reason.replace("It runs", "TensorFlow runs")),)
    ready = finding("gpu-ready", detail=f"with TensorFlow {choice.stack.id}")
    return (replace(ready, fix=" ".join([ready.fix, *choice.notes])),)


def _finding(current: Inventory, id: str, detail: str = "", **changes: Any) -> Finding:
    """The catalogue's finding with `detail` added, and with any of its fields replaced."""
    env = current.env
    name = str(env.python if env.kind == "system" else env.root)
    if id in catalogue():
        found = finding(id, env=name, detail=detail)
    else:  # a team's matrix may name faults of its own
        found = Finding(id, "error", f"{detail}.", _REPAIR)
    found = replace(found, **changes)
    return replace(found, fix=fill(found.fix, name))


def python_faults(current: Inventory) -> Findings:
    """What no change of packages can put right."""
    env, machine = current.env, current.machine
    if not env.python.exists():
        yield _finding(current, "dangling-interpreter", f"{env.python} leads nowhere")
        return

    built_for = binaries.platforms(env.python)
    if machine.macos and built_for & _MACS and machine.platform not in built_for:
        yield _finding(current, "wrong-architecture", f"its Python is built for {min(built_for)}")

    if current.situation is None:
        on_gpu = gpu_stacks(machine, current.matrix)
        pythons = {python for stack in on_gpu or current.matrix.stacks for python in stack.pythons}
        if Version(minor(env.version)) not in pythons:
            what = "the plugin" if on_gpu else "TensorFlow"
            detail = f"{what} needs Python {min(pythons)} to {max(pythons)}, and this is {minor(env.version)}"
            yield _finding(current, "no-wheel", detail)


def _tensorflow(current: Inventory) -> Findings:
    distributions = current.tensorflows or current.named_tensorflows
    names = " and ".join(f"{each.name} {each.version}" for each in distributions)
    if len(current.tensorflows) > 1:
        yield _finding(current, "mixed-distributions", names)
    if not current.env.has_tensorflow():
        detail = f"{names} is installed without its code" if names else ""
        yield _finding(current, "tensorflow-missing", detail)


def _architecture(current: Inventory) -> Findings:
    env, machine = current.env, current.machine
    cores = [site / _CORE_LIBRARY for site in env.sites if (site / _CORE_LIBRARY).exists()]
    for file in (*cores, *env.plugins()):
        built_for = binaries.platforms(file)
        is_linux_twin = machine.described and not built_for & _MACS
        if built_for and machine.platform not in built_for and not is_linux_twin:
            detail = f"{file.name} is built for {min(built_for)}, and this machine is {machine.platform}"
            fix = _REPAIR if machine.macos else "To examine a Mac's environment here, add --macos and --chip."
            yield _finding(current, "wrong-architecture", detail, fix=fix)
            return


def _pair(current: Inventory) -> Findings:
    """Why the installed plugin cannot work with the installed TensorFlow on this machine."""
    at, plugin, matrix = current.situation, current.plugin, current.matrix
    if not (at and plugin):
        return
    pair = f"TensorFlow {at.tensorflow} with {plugin.name} {plugin.version}"
    audits, platform = evidence.read(matrix), at.machine.platform

    # A plugin that the newest known release has left behind does not link against a later one.
    nearest_known = min(at.tensorflow, matrix.newest_first()[0].tensorflow)
    can_be_bridged = current.bridge and current.bridge.plugin_version == plugin.version
    if can_be_bridged and guard.is_current(current.env.site_packages, matrix):
        pass  # the guard loads it
    elif audits.link(platform, nearest_known, plugin.version) is False:
        yield _finding(current, "plugin-mismatch", pair)
    elif at.machine.macos and not audits.link(platform, at.tensorflow, plugin.version):
        yield _finding(current, "unknown-pair", pair)

    if rules := applying(matrix.no_gpu, at):
        yield _finding(current, "macos-too-old", f"{pair}: {rules[0].why}", fix=_REPAIR)
    for fault in applying(matrix.faults, at):
        if fault.severity == "error" and not fault.cures:
            yield _finding(current, fault.id, cause=f"{pair}: {fault.note}.")


def is_mismatched(current: Inventory) -> bool:
    return any(found.severity == "error" for found in _pair(current))


def _plugins(current: Inventory) -> Findings:
    libraries, at = current.env.plugins(), current.situation
    if len(libraries) > 1 or (current.plugin and current.foreign_plugins):
        names = ", ".join(library.name for library in libraries)
        yield _finding(current, "plugin-registered-twice", names, fix=_REPAIR)
    for foreign in current.foreign_plugins:
        yield _finding(current, "foreign-plugin", foreign.name)
    if current.plugin and not libraries:
        yield _finding(current, "plugin-missing", "its library is gone", severity="error", fix=_REPAIR)
        return

    usable = [stack.id for stack in gpu_stacks(current.machine, current.matrix)]
    chose_the_cpu = (current.env.root / receipt.NAME).exists()
    if at is None or at.gpu or chose_the_cpu or not usable:
        return
    if minor(at.tensorflow) in usable:
        yield _finding(current, "plugin-missing")
    else:
        fix = "For the GPU, run `tfmetal-setup create NEW_ENV`."
        yield _finding(current, "plugin-missing", f"none works with TensorFlow {at.tensorflow}", fix=fix)


def _guard(current: Inventory) -> Findings:
    """Whether the guard loads, and the faults of this pair that it does not cure."""
    site, at = current.env.site_packages, current.situation
    skipped, outdated = guard.skipped(site), guard.outdated(site, current.matrix)
    faults = applying(current.matrix.faults, at) if at and not is_mismatched(current) else []
    for fault in faults:
        if not fault.cures and fault.severity != "info":
            yield _finding(current, fault.id, fault.note, severity=fault.severity)

    # One repair cures them all, so they are one finding.
    cures = guard.cures(current.env, current.matrix, at)
    uncured = [fault for fault in faults if not covers(cures, fault.cures)]
    worst = min(uncured, key=lambda fault: _SEVERITIES.index(fault.severity), default=None)
    severity = {"severity": worst.severity} if worst and worst.severity == "error" else {}
    count = len({fault.id for fault in uncured})
    effect = f"{count} known faults of the plugin are not worked around" if worst else ""
    if worst:
        effect += f", such as this one: {worst.note}"
    if skipped:
        yield _finding(current, "guard-skipped", "; ".join(filter(None, [skipped, effect])))
    elif outdated or (worst and cures):
        yield _finding(current, "guard-outdated", effect or outdated, **severity)
    elif worst and worst.severity != "info":
        cause = f"The guard is not installed, so {effect}."
        yield _finding(current, worst.id, cause=cause, severity=worst.severity, fix=_REPAIR)


def _hold(current: Inventory) -> Findings:
    if why := guard.why_held(current.env):
        cause = f"The guard holds this environment on the CPU: {why.rstrip('.')}."
        fix = "To try the GPU again, as after a macOS update, run `tfmetal-setup doctor {env} --fix`."
        yield _finding(current, "held-on-cpu", cause=cause, fix=fix)


def _fix_for(current: Inventory, need: Requirement) -> str:
    """`--fix` leaves what conda installed, so for such a package the fix is conda's."""
    owner = current.conda_owned.get(canonicalize_name(need.name))
    if owner is None:
        return _REPAIR
    return f"Run `{conda.command('install', current.env.root, [f'{owner}{need.specifier}'])}`."


def _bounds(current: Inventory) -> Findings:
    """The matrix's caps, and TensorFlow's own requirements."""
    at = current.situation
    if at is None:
        return
    reported = set(current.matrix.distributions)
    for cap in needs.unmet_caps(current.matrix, at, current.versions):
        if cap.name in current.installed:
            reported.add(cap.name)
            detail = f"{needs.describe(cap.require, current.versions)}: {cap.why}"
            yield _finding(current, cap.fault, detail, severity="error", fix=_fix_for(current, cap.require))
        else:
            cause = f"{cap.name} is missing: {cap.why}."
            yield _finding(current, cap.fault, cause=cause, severity="warning", fix=_REPAIR)

    # conda patches its TensorFlow's bounds and renames what it needs.
    if not current.tensorflows or current.tensorflows[0].name in current.conda_owned:
        return
    for need in current.tensorflows[0].needs(current.markers):
        name = canonicalize_name(need.name)
        is_met = name in current.installed and not current.breaks(need)
        if is_met or name in reported:
            continue
        id = f"{name}-mismatch" if f"{name}-mismatch" in catalogue() else "dependency-conflict"
        severity: Severity = "error" if name in current.matrix.held else "warning"
        detail = f"TensorFlow {at.tensorflow}: {needs.describe(need, current.versions)}"
        yield _finding(current, id, detail, severity=severity, fix=_fix_for(current, need))


def _addons(current: Inventory) -> Findings:
    at = current.situation
    if at is None:
        return
    incompatible = needs.incompatible_packages(current.matrix, at, current.installed, current.versions)
    for name, why in incompatible.items():
        detail = f"{name} {current.versions[name]} on TensorFlow {at.tensorflow}: {why}"
        yield _finding(current, "companion-mismatch", detail, fix=_REPAIR)


def _hidden_files(current: Inventory) -> Findings:
    env = current.env
    files = sorted(env.site_packages.glob("*.pth"))
    hidden = [file.name for file in files if getattr(file.lstat(), "st_flags", 0) & stat.UF_HIDDEN]
    if guard.is_current(env.site_packages, current.matrix):
        hidden = [name for name in hidden if name not in _REPLACED_BY_GUARD]
    if hidden:
        # From Python 3.12, TensorFlow gets distutils through this file.
        needs_distutils = current.situation is not None and current.situation.tensorflow < Version("2.19")
        is_fatal = needs_distutils and "distutils-precedence.pth" in hidden and env.version >= Version("3.12")
        yield _finding(current, "hidden-pth", ", ".join(hidden), severity="error" if is_fatal else "warning")


def _location(current: Inventory) -> Findings:
    if old_folder := current.env.moved_from():
        yield _finding(current, "moved", f"it was made in {shlex.quote(str(old_folder))}")


def _receipt(current: Inventory) -> Findings:
    env = current.env
    if journal.find(env.root):
        yield _finding(current, "interrupted")
    try:
        stored = receipt.read(env.root)
    except UsageError as error:
        yield Finding(error.code, "warning", error.message, error.hint)
        return
    if stored is None:
        return

    reasons = drift.find(current, stored.packages).reasons
    if not reasons and not covers(guard.cures(env, current.matrix, current.situation), stored.cures):
        reasons = ("the guard has lost cures that it had",)
    if reasons:
        yield _finding(current, "drift", "; ".join(reasons), severity="error", fix=_REPAIR)
    elif not current.machine.described and (why := stored.why_unproved(env, current.machine)):
        yield _finding(current, "drift", cause=f"{why}.", severity="info")


_EXAMINATIONS: tuple[Callable[[Inventory], Findings], ...] = (
    python_faults,
    _tensorflow,
    _architecture,
    _pair,
    _plugins,
    _guard,
    _hold,
    _bounds,
    _addons,
    _hidden_files,
    _location,
    _receipt,
)
