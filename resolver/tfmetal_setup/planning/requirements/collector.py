"""What the readers share: turning one package's text into a Line, and gathering every problem."""

import contextlib
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, urlsplit

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from tfmetal_setup.planning import ranges
from tfmetal_setup.planning.requirements import names, tables
from tfmetal_setup.planning.requirements.wanted import GUARD, Line, PythonBound, Requirements, Wheel
from tfmetal_setup.redaction import redact
from tfmetal_setup.util import addresses

NAME_THE_LIST = "name the requirements.txt or setup.py that lists the packages, or give them with --with"
MAX_ENTRY = 4000  # characters of one package or option, without its hashes

_ARCHIVES = (".whl", ".tar.gz", ".tar.bz2", ".tgz", ".zip")
_PATH_OR_ADDRESS = re.compile(r"[.~/]|[\w+]+://|file:|[^\s@;]*/")
_DEPENDENCY_FILE = re.compile(r"(.*/)?([\w.-]+\.(txt|ya?ml|toml|cfg|ipynb)|Pipfile|setup\.py)")
_TABLE_ROW = re.compile(r"(?P<name>[\w.-]+)\s+(?P<version>\d[\w.+!]*)(\s.*)?")  # as `pip list` prints it
_SEVERAL = re.compile(r"[\w.-]+(\[[\w,-]*\])?(,?[<>=!~]=?[\w.*]+)*(,\s*|\s+)[A-Za-z][^@]*")
_WITH_EXTRAS = re.compile(r"\s*(?P<name>[\w.-]+)\s*\[(?P<extras>[^\]]*)\]")
_EXTRAS = re.compile(r"(?P<location>.*?)(?P<extras>\[[\w,. -]*\])?")

# Where conda and Apple build the packages that they ship. `pip freeze` names these folders, which were
# never on the user's disk. conda's end in the package's name and a time, as in numpy_1700000000000/work.
_BUILD_FOLDER = re.compile(r"/(conda-bld|feedstock_root|croot|AppleInternal)/|_1\d{12}/work\b")

# An export repeats a few markers on every line.
_parse_marker = functools.lru_cache(maxsize=256)(Marker)

# Any values will do to find a marker that cannot be evaluated.
_SOME_MACHINE = {"python_version": "3.11", "platform_release": "24.0.0"}


@dataclass(frozen=True)
class Place:
    """Where some text was found, and what is to be done with the packages that it names."""

    where: str = ""  # empty for the command line
    folders: tuple[Path, ...] = (Path(),)  # a relative path is sought in each
    role: Literal["install", "constrain", "optional"] = "install"
    is_conda: bool = False

    @classmethod
    def of(cls, file: Path) -> "Place":
        return cls(os.path.relpath(file), (file.parent,))

    def at_line(self, number: int) -> "Place":
        return replace(self, where=f"{self.where}:{number}")

    def optional(self) -> "Place":
        return replace(self, role="optional")


@dataclass
class Collector:
    wanted: Requirements = field(default_factory=Requirements)
    problems: list[str] = field(default_factory=list)
    included: set[tuple[str, str]] = field(default_factory=set)  # each requirements file, with its role
    conda_only: list[str] = field(default_factory=list)  # conda's packages that pip has no use for
    chosen_groups: set[str] = field(default_factory=set)  # by --extra, or by a group that is chosen
    groups: list[str] = field(default_factory=list)  # all that the file offers

    @contextlib.contextmanager
    def checking(self, text: str, place: Place) -> Iterator[None]:
        """Record a mistake in this text and go on, so that one error can list them all."""
        try:
            yield
        except RecursionError:
            problem = "it is nested too deeply"
        except OSError as error:
            problem = error.strerror or str(error)
        except ValueError as error:
            problem = str(error).partition("\n")[0]
        else:
            return
        if place.role != "optional":  # what is not installed need not be sound
            self.problems.append(f"{_quote(text, place)}: {redact(problem)}")

    def note(self, text: str, place: Place, change: str) -> None:
        if place.role != "optional":
            self.wanted.changes.append(f"{_quote(text, place)}: {change}")

    def group(self, name: str, place: Place) -> Place:
        """The place for the packages of an extra, a group or a feature, which are optional unless chosen."""
        self.groups.append(name)
        return place if canonicalize_name(name) in self.chosen_groups else place.optional()

    def in_groups(
        self, groups: Mapping[str, Sequence[str]], project: str, place: Place
    ) -> Iterator[tuple[str, Place]]:
        """Each package of these extras, with its place. `project[other]` includes another extra."""
        includes: dict[str, list[str]] = defaultdict(list)
        packages: dict[str, list[str]] = {name: [] for name in groups}
        for name, texts in groups.items():
            for text in texts:
                own = _WITH_EXTRAS.match(text)
                if own and canonicalize_name(own["name"]) == canonicalize_name(project):
                    includes[canonicalize_name(name)] += own["extras"].split(",")
                else:
                    packages[name].append(text)

        unvisited = list(self.chosen_groups)
        while unvisited:
            included = {canonicalize_name(name.strip()) for name in includes.pop(unvisited.pop(), ())}
            self.chosen_groups |= included
            unvisited += included
        for name, texts in packages.items():
            here = self.group(name, place)
            for text in texts:
                yield text, here

    def add_source(self, option: str, value: str = "") -> None:
        line = f"{option} {value}".strip()
        require_printable(line)
        if line not in self.wanted.sources:
            self.wanted.sources.append(line)

    def add_index(self, url: str, *, is_default: bool = False) -> None:
        """An index that a project names. The public one is left to the user's own settings, or mirror."""
        if not addresses.is_public_index(url):
            self.add_source("--index-url" if is_default else "--extra-index-url", url)

    def add_python(self, text: str, place: Place, alternatives: Iterable[str] = ()) -> None:
        """Bound the Python. `alternatives` are its ranges in standard form, if `text` is not."""
        with self.checking(f"python {text}", place):
            allowed = tuple(SpecifierSet(each) for each in alternatives or [text])
            if place.role != "optional":
                self.wanted.pythons.append(PythonBound(text, place.where, allowed))

    def add(self, text: str, place: Place, *, hashes: tuple[str, ...] = (), editable: bool = False) -> None:
        """Add a requirement, a path or an address. Each may end in `; marker`."""
        with self.checking(f"-e {text}" if editable else text, place):
            require_printable(text)
            require_short(text)
            line = _parse(text.strip(), place, editable=editable)
            self._add_line(replace(line, hashes=hashes, from_conda=place.is_conda), place)

    def add_entry(self, name: str, entry: tables.Table, place: Place, markers: Iterable[str]) -> None:
        """Add a dependency such as {version = "1.2", extras = ["a"]} or {path = "b"}, under all markers."""
        text, address = name, addresses.expand(tables.location(entry))
        if extras := tables.texts(entry, "extras"):
            text += f"[{','.join(extras)}]"
        versions = tables.text(entry, "version").strip().removeprefix("*")
        if address:
            text += f" @ {address}"
        else:
            text += f"=={versions}" if versions[:1].isdigit() else versions
        if marker := " and ".join(f"({each})" for each in markers if each):
            text += f" ; {marker}"
        is_editable = bool(entry.get("editable") or entry.get("develop"))
        self.add(text, place, editable=is_editable and address.startswith("file:"))

    def _add_line(self, line: Line, place: Place) -> None:
        if line.name == GUARD:
            # It is on no index, so no resolver may see this name.
            self.note(GUARD, place, "answered by the stack, which brings its own guard for the GPU")
            return
        if line.name == "python":
            if not place.where:
                raise ValueError("choose the Python with --python")
            self.add_python(str(line.versions), place)
            return
        if why := names.why_dropped(line.name, in_a_file=bool(place.where)):
            if not place.where:
                raise ValueError(why)
            self.note(line.text, place, f"dropped, as {why}")
            return
        if real_name := names.meant_by(line.name, "placeholders"):
            if not place.where:
                raise ValueError(f"the package is named {real_name}")
            self.note(line.text, place, f"dropped, as it is a placeholder for {real_name}")
            line = Line(real_name, line.where, Requirement(real_name), line.marker)
        if line.missing_path and _BUILD_FOLDER.search(line.missing_path):
            public = line.from_index(line.versions)
            self.note(line.text, place, f"that folder only built a public package, so this is {public.text}")
            line = public
        # In a file, the lock may yet answer for a path that is gone, or a marker may rule it out.
        if line.missing_path and not place.where:
            raise ValueError(f"there is no file or folder {line.missing_path}")

        if place.role == "optional":
            self.wanted.optional.append(line)
        elif place.role == "constrain" or line.keeps_out:
            self.wanted.constraints.append(line)
        else:
            self.wanted.lines.append(line)


def require_printable(text: str) -> None:
    """A line break would let one requirement carry another, or an option, into the installer's input."""
    if not text.replace("\t", " ").isprintable():
        raise ValueError("it holds an invisible character")


def require_short(text: str) -> None:
    """The parsers take time by the square of some texts' length."""
    if len(text) > MAX_ENTRY:
        raise ValueError(f"it is over the limit of {MAX_ENTRY:,} characters")


def locate(text: str, place: Place) -> tuple[str, str]:
    """A path or an address as an address, and the path if nothing is there."""
    if text.startswith("file:"):
        parts = urlsplit(text)
        path = unquote(parts.path)
        fragment = f"#{parts.fragment}" if parts.fragment else ""
    elif re.match(r"[\w+]+://", text):
        return text, ""
    else:
        path, fragment = text, ""
    if not path:
        raise ValueError("it names no file or folder")
    candidates = [folder / os.path.expanduser(path) for folder in place.folders]
    for candidate in candidates:
        if os.path.exists(candidate):
            return candidate.resolve().as_uri() + fragment, ""
    missing = Path(os.path.abspath(candidates[0]))
    return missing.as_uri() + fragment, str(missing)


def _parse(text: str, place: Place, *, editable: bool) -> Line:
    # An address may hold a semicolon, so after one only a semicolon beside a space starts a marker.
    separator = r";\s|\s;" if "://" in text else ";"
    head, *marker_text = (part.strip() for part in re.split(separator, text, maxsplit=1))
    marker = _parse_marker(marker_text[0]) if marker_text else None

    if not place.where and _is_dependency_file(head):
        raise ValueError("this is a file that lists packages; give it to `create` with -r")
    if row := _TABLE_ROW.fullmatch(head):
        pin = f"{row['name']}=={row['version']}"
        raise ValueError(f"write it as {pin}, as `pip freeze` does")

    is_archive = "@" not in head and head.endswith(_ARCHIVES)
    if _PATH_OR_ADDRESS.match(head) or is_archive or (editable and "@" not in head):
        line = _parse_location(head, place, editable=editable)
    elif _SEVERAL.fullmatch(head):
        raise ValueError(_how_to_part(head, place))
    else:
        line = _parse_requirement(Requirement(head), place)

    if line.requirement and editable:
        extras = f"[{','.join(sorted(line.requirement.extras))}]" if line.requirement.extras else ""
        line = replace(line, text=f"-e {line.url}{extras}")
    elif line.requirement:
        line.requirement.marker = marker = marker or line.requirement.marker
        line = replace(line, text=str(line.requirement))
    line = replace(line, marker=marker)
    try:
        line.applies(_SOME_MACHINE)
    except KeyError as error:
        raise ValueError(f"a marker here cannot test {error}") from None
    return line


def _how_to_part(words: str, place: Place) -> str:
    if re.match(r"(python3? -m |uv )?(pip3?|conda) install ", words):
        return "this is a command; keep only its packages, one on each line"
    if place.where:
        return "put each package on a line of its own, and start a comment with #"
    return "give each package as an argument of its own, as in --with pandas --with tqdm"


def _is_dependency_file(text: str) -> bool:
    """Such a name is also a valid package name, which a stranger may hold. ruamel.yaml is a real one."""
    if not _DEPENDENCY_FILE.fullmatch(text):
        return False
    return os.path.isfile(text) or "requirements" in text


def _parse_requirement(requirement: Requirement, place: Place) -> Line:
    for specifier in requirement.specifier:
        try:
            ranges.named_version(specifier)
        except InvalidVersion:
            raise ValueError(f"{specifier.version} is not a version number") from None
    missing_path = ""
    if requirement.url and canonicalize_name(requirement.name) != GUARD:
        requirement.url, missing_path = locate(requirement.url, place)
    return Line(str(requirement), place.where, requirement, missing_path=missing_path)


def _parse_location(text: str, place: Place, *, editable: bool) -> Line:
    match = _EXTRAS.fullmatch(text)
    assert match  # every part of the pattern is optional
    location, extras = match["location"], match["extras"] or ""
    address, missing_path = locate(location, place)
    if wheel := Wheel.at(address):
        requirement = Requirement(f"{wheel.name}{extras} @ {address}")
        return Line(str(requirement), place.where, requirement, missing_path=missing_path)
    if missing_path:
        raise ValueError(f"there is no file or folder {missing_path}")
    return Line(f"-e {address}{extras}" if editable else f"{address}{extras}", place.where)


def _quote(text: str, place: Place) -> str:
    """The text as a message shows it: without secrets, short, and with invisible characters spelled out."""
    shown = redact(text)[:200]
    if not shown.isprintable():
        shown = shown.encode("unicode_escape").decode()
    return f"{place.where}: {shown}" if place.where else shown
