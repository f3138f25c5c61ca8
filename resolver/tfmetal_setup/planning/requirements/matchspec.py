"""One package as conda writes it, such as `conda-forge::pandas=2.0.1=py310h1cdf563_0`."""

import re
from collections.abc import Iterable
from dataclasses import replace

from packaging.utils import canonicalize_name

from tfmetal_setup.planning.requirements import names
from tfmetal_setup.planning.requirements.collector import Collector, Place, require_short

_SPEC = re.compile(
    r"(?:(?P<channel>\S*)::)?(?P<name>\w[\w.-]*)\s*(?:\[(?P<options>[^\]]*)\])?(?P<rest>[^\[]*)(?:\[.*\])?"
)
_VERSION_AND_BUILD = re.compile(r"(?P<version>[^\s]*?[\w*])(?:[\s=]+(?P<build>[\w.*]+))?")
_CLAUSE = re.compile(r"(?P<operator>[<>=!~]*)(?P<version>\d[\w.+!]*?)(?P<wildcard>\.?\*)?")


def add(collector: Collector, text: str, place: Place, marker: str = "") -> None:
    """Add the Python package that this stands for, if any."""
    with collector.checking(text, place):
        require_short(text)
        spec = _SPEC.fullmatch(" ".join(text.split()))
        if not spec:
            raise ValueError("this is not a conda package")
        conda_name = canonicalize_name(spec["name"])
        version, build = _split(spec["rest"])
        if in_brackets := re.search(r"""version=(?:["']([^"']*)|([^,]*))""", spec["options"] or ""):
            version = in_brackets[1] or in_brackets[2] or ""

        if conda_name == "python":
            collector.add_python(version.lstrip("="), place, _ranges(version, by_series=True))
            return
        name = names.meant_by(conda_name, "from-conda")
        if not name and not _is_python_package(conda_name, build):
            if place.role != "optional":
                collector.conda_only.append(spec["name"])
            return
        in_brackets = re.search(r"""channel=["']?([^,"']*)""", spec["options"] or "")
        channel = in_brackets[1] if in_brackets else spec["channel"]
        if channel and not names.is_public_channel(channel):
            raise ValueError(
                "the package of this name on the index may be a stranger's; "
                "list its path or address for pip, or drop the channel if the index's is the same"
            )
        if conda_name == "pip":  # conda wants it listed in order to run it; the stack has its own
            return
        # A renamed package may number its releases with more digits, as opencv-python does.
        # Of several ranges the last is taken, since pip has no "or".
        allowed = _ranges(version, by_series=bool(name))[-1]
        requirement = f"{name or conda_name}{allowed}"
        if marker:
            requirement += f" ; {marker}"
        collector.add(requirement, replace(place, is_conda=True))


def note_channels(collector: Collector, channels: Iterable[str], place: Place) -> None:
    """A file does not say which of its packages come from a private channel."""
    for channel in channels:
        if not names.is_public_channel(channel):
            change = "this channel is not read, so check that no package here is its own"
            collector.note(channel, place, change)


def _split(rest: str) -> tuple[str, str]:
    """The version and the build string, either of which may be empty."""
    compact = re.sub(r"\s*([,|])\s*|([<>=])\s+", r"\1\2", rest.strip())
    if not compact:
        return "", ""
    parts = _VERSION_AND_BUILD.fullmatch(compact)
    if not parts:
        raise ValueError(f"cannot read the version {rest.strip()}")
    return parts["version"], parts["build"] or ""


def _is_python_package(name: str, build: str) -> bool:
    if names.why_dropped(name):
        return True  # so that it gets its own reason
    if build == "pypi_0":  # pip installed it
        return True
    # A build string tells more than a name: h620ffc9_4 is compiled code, and py310h1cdf563_0 is for Python.
    # conda-forge's hd8ed1ab_0 is an empty package, which is mostly another name for a Python one.
    is_compiled = re.fullmatch(r"h(?!d8ed1ab)[0-9a-f]{7}_\d+", build)
    return not is_compiled and not names.is_conda_only(name)


def _ranges(version: str, *, by_series: bool) -> list[str]:
    """The alternatives of a conda version, each in pip's form."""
    alternatives = []
    for alternative in version.split("|"):
        clauses = [_clause(text, by_series=by_series) for text in alternative.split(",")]
        alternatives.append(",".join(filter(None, clauses)))
    return alternatives


def _clause(text: str, *, by_series: bool) -> str:
    if text.lstrip("=") in ("", "*"):
        return ""
    clause = _CLAUSE.fullmatch(text)
    if not clause:
        raise ValueError(f"cannot read the version {text}")
    operator, version = clause["operator"], clause["version"]
    if operator not in ("", "=", "==", "!="):
        return f"{operator}{version}"
    # To conda, `=1.2` means any 1.2.x.
    is_series = clause["wildcard"] or operator in ("", "=") or by_series
    suffix = ".*" if is_series and re.fullmatch(r"[\d.]+", version) else ""
    return f"{'!=' if operator == '!=' else '=='}{version}{suffix}"
