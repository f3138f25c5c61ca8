"""The checks' results for one environment, and the report of them that is safe to paste in public."""

import contextlib
import getpass
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from tfmetal_setup.environment import Environment, guard
from tfmetal_setup.environment.receipt import Check
from tfmetal_setup.faults import Finding
from tfmetal_setup.faults.explain import explain
from tfmetal_setup.machine import Device, Machine
from tfmetal_setup.redaction import redact

_RELEVANT_PACKAGE = re.compile(r"tensorflow(-(macos|cpu.*|metal.*))?|(tf-)?keras|numpy|protobuf")
_FOLDERS_OF_A_PATH = re.compile(
    r"""(?<![\w/:.])                        # not within a word or an address
        (~ | /(?!device:|job:)[^\s/'"]+)    # the first folder; TensorFlow's device names only look like one
        (/[^\s/'"]+)*/""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Verification:
    env: Environment
    machine: Machine
    device: Device
    checks: tuple[Check, ...]
    cures: tuple[str, ...]
    log: Path | None = None

    @property
    def failed(self) -> list[Check]:
        return [check for check in self.checks if check.status == "fail"]

    @property
    def ok(self) -> bool:
        return not self.failed

    def cause(self) -> Finding | None:
        """The known fault that the failures' output shows, if any."""
        output = "\n".join(f"{check.output}\n{check.detail}" for check in self.failed)
        errors = [finding for finding in explain(output) if finding.severity == "error"]
        return errors[0] if errors else None

    def report(self) -> str:
        """The results as Markdown, with no user name, home path or serial number."""
        env = self.env
        packages = [f"{name} {version}" for name, version in relevant_versions(env).items()]
        lines = [
            f"### tfmetal-setup {guard.tool_version()} on {self.machine}",
            "",
            f"- Python {env.version} ({env.kind}), {', '.join(packages)}",
            f"- Device: {self.device.upper()}. Guard: {', '.join(self.cures) or 'none'}",
            "",
            "| Check | Result | Detail |",
            "|---|---|---|",
        ]
        for check in self.checks:
            lines.append(f"| {check.id} | {check.status} | {anonymous(check.detail, env.root)} |")
        return "\n".join(lines) + "\n"


def relevant_versions(env: Environment) -> dict[str, str]:
    return {name: version for name, version in env.versions().items() if _RELEVANT_PACKAGE.fullmatch(name)}


def anonymous(text: str, root: Path) -> str:
    """The text without the names of the user, the computer or any folder outside the environment."""
    text = redact(text)
    for folder, stand_in in ((str(root), "ENV"), (os.path.expanduser("~"), "~")):
        if folder != "/":
            text = text.replace(folder, stand_in)
    text = _FOLDERS_OF_A_PATH.sub(".../", text)
    for name in _personal_names():
        text = re.sub(rf"\b{re.escape(name)}\b", "...", text)
    return text.replace("|", "/")  # a bar would end the table's cell


def _personal_names() -> list[str]:
    names = []
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    names.append(socket.gethostname())
    return [name for name in names if name]
