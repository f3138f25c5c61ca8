"""A stack as a requirements file, and how that replaces an earlier export without losing an edit."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tfmetal_setup.environment import guard
from tfmetal_setup.errors import UsageError
from tfmetal_setup.install.team import Team
from tfmetal_setup.machine import PLATFORMS
from tfmetal_setup.matrix.lock import Pin, platform_marker
from tfmetal_setup.util import schema

_HEADER = "# Written by tfmetal-setup"
_FOOTER = "# End of the export ({checksum}). The next export keeps any lines below this one.\n"
_EXPORT = re.compile(
    rf"^(?P<body>{_HEADER}.*?)^# End of the export \((?P<checksum>\w+)\)[^\n]*\n?", re.MULTILINE | re.DOTALL
)
_NO_FILE = "0" * 64
_PLATFORM_WORDS = {"apple-silicon": "apple.silicon", "intel": "intel.macs", "linux-arm": "arm.linux"}


def text(team: Team, direct: Sequence[str] = ()) -> str:
    """`direct` are lines for packages that come from a path or an address."""
    stack, pythons = team.stack, team.pythons
    span = str(pythons[0]) if len(pythons) == 1 else f"{pythons[0]} to {pythons[-1]}"
    lines = [f"{_HEADER}: TensorFlow {stack.tensorflow}, for Python {span}."]

    # pip takes hashes for all packages or for none.
    has_hashes = not direct and all(target.has_hashes for target in team.targets)
    pins, stops = team.pins(), _stops(team)
    if team.guard_wheel:
        wheel = team.guard_wheel
        pins.append(Pin(guard.NAME, wheel.version, (wheel.sha256,), team.guard_marker))
    if any("+" in pin.version for pin in pins):
        # A path would be read from the current folder. This is read from the file's own.
        lines += ["# A version with a + is a wheel beside this file. Commit those too.", "--find-links ."]

    if not has_hashes:
        pins, stops = ([replace(pin, hashes=()) for pin in each] for each in (pins, stops))
    lines += ["# These stop an install where the stack cannot work, and their versions say why."]
    lines += [*map(str, stops), "# The packages.", *map(str, pins), *direct]

    body = "".join(f"{line}\n" for line in lines)
    return body + _FOOTER.format(checksum=_checksum(body))


def _stops(team: Team) -> list[Pin]:
    """Releases that cannot exist, as no public index takes a version with a +. The installer quotes them."""
    oldest, newest = team.pythons[0], team.pythons[-1]
    span = str(oldest) if oldest == newest else f"{oldest}.to.{newest}"
    reasons = {f"needs.python.{span}": f"python_version < '{oldest}' or python_version > '{newest}'"}
    for platform in team.other_platforms:
        words = _PLATFORM_WORDS.get(platform, platform)
        reasons[f"is.not.available.for.{words}"] = platform_marker(platform)
    for platform in team.devices:  # one that has an older stack may lack the newest Pythons
        its_newest = max(target.python for target in team.targets if target.platform == platform)
        if its_newest < newest:
            marker = f"{platform_marker(platform)} and python_version > '{its_newest}'"
            reasons[f"needs.python.{its_newest}.or.older.here"] = marker
    systems = sorted({system for system, _ in PLATFORMS.values()} | {"win32"})
    reasons["needs.macos.linux.or.windows"] = " and ".join(f"sys_platform != '{each}'" for each in systems)

    release = team.stack.tensorflow
    return [
        Pin("tensorflow", f"{release}+this.export.{reason}", (_NO_FILE,), marker)
        for reason, marker in reasons.items()
    ]


def replacing(file: Path, export: str, *, force: bool) -> str:
    """The file's new text. Lines around an earlier export stay. To lose anything else needs `force`."""
    if not file.exists():
        return export
    try:
        old = schema.read_text(file).replace("\r\n", "\n")
    except ValueError:
        old = "not text"

    earlier = _EXPORT.search(old)
    if earlier and (force or earlier["checksum"] == _checksum(earlier["body"])):
        return old[: earlier.start()] + export + old[earlier.end() :]
    if force or not old.strip():
        return export
    if earlier:
        hint = "Move your changes below its last comment, or add --force to overwrite them."
        raise UsageError("exists", f"The export in {file} has been edited.", hint)
    hint = "Choose another name, or add --force."
    raise UsageError("exists", f"{file} is not an export that can be renewed.", hint)


def _checksum(body: str) -> str:
    return hashlib.sha256(body.encode()).hexdigest()[:12]
