"""`explain`: the causes that a log shows, settled by what its environment holds."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tfmetal_setup.errors import SetupError, UsageError, reporting
from tfmetal_setup.faults import Finding, catalogue, expand, with_detail
from tfmetal_setup.faults.digest import MAX_BYTES, digest
from tfmetal_setup.faults.explain import Log, Match

if TYPE_CHECKING:
    from packaging.version import Version

    from tfmetal_setup.environment import Environment
    from tfmetal_setup.settings import StrPath


def explain(text: str, *, env: "StrPath | None" = None) -> tuple[Finding, ...]:
    """The faults that a log shows, root cause first. Empty if neither it nor its environment shows one.

    `env` is where the log came from. By default that is the active environment, if the log fits it.
    """
    if not isinstance(text, str):
        hint = "Pass the log's text, as in explain(Path('error.log').read_text())."
        raise UsageError("bad-request", f"The log must be a string, not {type(text).__name__}.", hint)
    data = text.encode(errors="replace")
    return explain_bytes(digest([data]) if len(data) > MAX_BYTES else data, env)


def explain_bytes(data: bytes, named: "StrPath | None" = None) -> tuple[Finding, ...]:
    """Explain a log or a notebook, which came from the environment `named`."""
    if len(data) > MAX_BYTES:
        hint = "Paste a notebook's error instead, or pipe a log in: `cat FILE | tfmetal-setup explain -q`."
        raise UsageError("log-too-large", f"The file is larger than {MAX_BYTES // 10**6} MB.", hint)
    log = Log(data)
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    try:
        if named is not None:
            return _with_environment(log, named)
        if active and _may_come_from(log, active):
            return _with_environment(log, active)
    except SetupError as error:
        # An environment that cannot be read must not cost the findings of a long job.
        if named is not None:
            error.details["findings"] = _from_text(log)
            raise
    return _from_text(log)


def _from_text(log: Log) -> tuple[Finding, ...]:
    return tuple(_with_kernels(match.finding, log, None) for match in log.matches())


def _find(path: "StrPath") -> "Environment":
    # Imported late: most logs are explained with no environment, and this would double their time.
    from tfmetal_setup import environment

    with reporting():
        return environment.find(path)


def _may_come_from(log: Log, active: str) -> bool:
    """Whether the log names the active environment, or has no sign of coming from somewhere else."""
    home = os.path.expanduser("~")
    spellings = {active, os.path.realpath(active)}
    spellings |= {"~" + path.removeprefix(home) for path in spellings if Path(path).is_relative_to(home)}
    if any(log.text.mentions(f"{path}/{folder}/") for path in spellings for folder in ("lib", "bin")):
        return True
    if any(log.text.mentions(sign) for sign in expand(["@some-environment"])):
        return False
    in_a_home = log.text.mentions("/Users/") or log.text.mentions("/home/")
    if in_a_home and not log.text.mentions(f"{home}/"):
        return False
    # conda's base is active in every shell, and has nothing to say of TensorFlow.
    return _find(active).has_tensorflow()


def _with_environment(log: Log, path: "StrPath") -> tuple[Finding, ...]:
    from tfmetal_setup.commands.doctor import doctor

    env = _find(path)
    seen = doctor(path).findings
    errors = [finding for finding in seen if finding.severity == "error"]
    seen_ids = {finding.id for finding in seen}
    ruled_out = set()
    if "check-crashed" not in seen_ids:
        ruled_out = {id for id, fault in catalogue().items() if fault.doctor_decides} - seen_ids
    installed = env.distributions().get("tensorflow-metal")
    plugin = installed.version if installed else None

    name = str(env.python if env.kind == "system" else env.root)
    findings = []
    for match in log.matches(name, ruled_out):
        findings += [_with_kernels(each, log, plugin) for each in _settle(match, seen, env)]
    # What else is wrong there follows, since the worst faults print nothing.
    reported = {finding.id for finding in findings}
    findings += [error for error in errors if error.id not in reported]
    return tuple(sorted(dict.fromkeys(findings), key=lambda finding: finding.id == "harmless"))


def _settle(match: Match, seen: tuple[Finding, ...], env: "Environment") -> list[Finding]:
    """A finding after the causes that doctor sees for it, and in doctor's words if doctor sees it too."""
    found = match.finding
    errors = [each for each in seen if each.severity == "error"]
    causes = [error for error in errors if error.id in match.pattern.caused_by]
    if "moved" in match.pattern.caused_by:  # only a warning, until a script fails for it
        causes += [each for each in seen if each.id == "moved"]
    same = [error for error in errors if error.id == found.id]
    if same and found.cause == catalogue()[found.id].cause:
        found = replace(same[0], quote=found.quote)
    elif found.id == "tensorflow-missing" and not same and not causes and env.has_tensorflow():
        cause = f"{env.root} has TensorFlow, so another Python ran this, or a file of yours hides it."
        fix = f"Run it with {env.python}, and rename any tensorflow.py or keras.py beside it."
        found = replace(found, cause=cause, fix=fix)
    return [*causes, found]


def _with_kernels(finding: Finding, log: Log, plugin: "Version | None") -> Finding:
    """Say what the plugin's table of kernels has for an op that could not be placed."""
    if finding.id != "missing-gpu-kernel":
        return finding
    from tfmetal_setup.matrix import kernels

    releases = kernels.releases()
    oldest, newest = releases[0], releases[-1]
    release = plugin if plugin and plugin in releases else newest
    dtype = log.failure.dtype()
    details = []
    newer_has_it = False
    for op in log.failure.unplaced_ops()[:3]:
        if not kernels.has_kernel(newest, op):
            details.append(f"plugin {release} has no kernel for {op}")
        elif not kernels.has_kernel(newest, op, dtype):
            details.append(f"plugin {release} has no {dtype} kernel for {op}")
        elif not kernels.has_kernel(plugin or oldest, op, dtype):
            details.append(f"plugin {newest} has a kernel for {op}, which older ones lack")
            newer_has_it = True
    fix = finding.fix
    if newer_has_it:
        fix += " `tfmetal-setup create NEW_ENV` installs the newest plugin that fits this Mac."
    return replace(finding, cause=with_detail(finding.cause, "; ".join(details)), fix=fix)
