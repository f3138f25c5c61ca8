"""The catalogue of known faults, read from faults.toml and rules.toml, and the findings made from it."""

import functools
import re
import shlex
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, Literal

Severity = Literal["error", "warning", "info"]
Phrases = tuple[str, ...]
Table = dict[str, Any]


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong: its cause in a sentence, its fix, and the line of a log that shows it."""

    id: str
    severity: Severity
    cause: str
    fix: str
    quote: str = ""


@dataclass(frozen=True)
class Pattern:
    """One way in which a log shows a fault. The heads of faults.toml and rules.toml describe the fields."""

    fault: str
    cause: str
    fix: str
    severity: Severity = "error"
    caused_by: Phrases = ()
    says: Phrases = ()
    needs: tuple[Phrases, ...] = ()
    unless: Phrases = ()
    generic: bool = False
    survivable: bool = False
    alone: bool = False
    shows: str = ""
    loss_climbs: bool = False
    raised_in: Phrases = ()
    importing: Phrases = ()
    not_importing: Phrases = ()
    overrules: bool = False
    found_in: Phrases = ()
    missing_from: Phrases = ()


@dataclass(frozen=True)
class Fault:
    id: str
    cause: str
    fix: str
    patterns: tuple[Pattern, ...]
    severity: Severity = "error"
    report: str = ""
    symptoms: Sequence[str] = ()
    caused_by: Sequence[str] = ()
    doctor_decides: bool = False


@functools.cache
def catalogue() -> Mapping[str, Fault]:
    """Every fault by its id, causes before their symptoms."""
    tables = load("faults.toml")
    return {id: _fault(id, table) for id, table in tables.items() if id != "lists"}


@functools.cache
def rules() -> tuple[Pattern, ...]:
    """The patterns that judge a failure by its structure, in the order in which they are tried."""
    return tuple(_pattern(table["fault"], table) for table in load("rules.toml")["rules"])


def expand(entries: Iterable[str]) -> Phrases:
    """The entries, with each "@name" replaced by the list of that name."""
    lists = load("faults.toml")["lists"]
    expanded: list[str] = []
    for entry in entries:
        if entry.startswith("@"):
            expanded += expand(lists[entry.removeprefix("@")])
        else:
            expanded.append(entry)
    return tuple(expanded)


def fill(fix: str, env: str | None) -> str:
    """Put an environment's path, quoted for the shell, into the commands of a fix."""
    if not env:
        word = "ENV"
    elif env.startswith("~/"):  # the shell expands it only outside quotes
        word = "~/" + shlex.quote(env.removeprefix("~/"))
    elif env.startswith("-"):  # it would be read as an option
        word = shlex.quote(f"./{env}")
    else:
        word = shlex.quote(env)
    return fix.replace("{env}", word)


def finding(id: str, *, env: str | None = None, detail: str = "") -> Finding:
    """The catalogue's words for a fault, with `detail` added to the cause in brackets."""
    fault = catalogue()[id]
    return Finding(id, fault.severity, with_detail(fault.cause, detail), fill(fault.fix, env))


def with_detail(cause: str, detail: str) -> str:
    if not detail:
        return cause
    return f"{cause.removesuffix('.')} ({detail.removesuffix('.')})."


@functools.cache
def load(name: str) -> Table:
    """One of this package's TOML files."""
    return tomllib.loads(resources.files(__name__).joinpath(name).read_text("utf-8"))


def _fault(id: str, table: Table) -> Fault:
    patterns = tuple(_pattern(id, entry) for entry in table.get("patterns", ()))
    fields: Table = {**table, "id": id, "patterns": patterns}
    return Fault(**fields)


def _pattern(id: str, table: Table) -> Pattern:
    fault = load("faults.toml")[id]
    inherited = {key: fault[key] for key in ("cause", "fix", "severity", "caused_by") if key in fault}
    fields = {"fault": id, **inherited, **table}
    for key, value in fields.items():
        if key == "needs":
            fields[key] = tuple(expand([entry]) for entry in value)
        elif key == "shows":
            fields[key] = _with_parts(value)
        elif isinstance(value, list):
            fields[key] = expand(value)
    return Pattern(**fields)


def _with_parts(regex: str) -> str:
    """Replace each "@name" in a regular expression by the part of that name, or by any entry of that list."""

    def part(reference: re.Match[str]) -> str:
        parts = load("rules.toml")["parts"]
        if reference[1] in parts:
            return f"(?:{_with_parts(parts[reference[1]])})"
        return f"(?:{'|'.join(expand([reference[0]]))})"

    return re.sub(r"@([\w-]+)", part, regex)
