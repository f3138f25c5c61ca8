"""Ask uv's resolver questions, through `uv pip compile`. Nothing here installs."""

import contextlib
import re
import tempfile
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from packaging.utils import canonicalize_name
from packaging.version import Version

from tfmetal_setup.errors import ConflictError, UsageError
from tfmetal_setup.install import uv
from tfmetal_setup.install.resolution import sources, uv_settings
from tfmetal_setup.install.resolution.result import Resolution
from tfmetal_setup.matrix import Situation
from tfmetal_setup.planning.requirements import GUARD, Line, names
from tfmetal_setup.util import addresses
from tfmetal_setup.util.files import write_lines

_PIN = re.compile(r"(?P<name>[\w.-]+)==(?P<version>\S+)")
ORIGIN = re.compile(r"(?m)^([\w.-]+)==.*\n +# from (\S+)")
# uv has other words for it where a folder serves as an index.
_NO_PACKAGE = re.compile(r"(?P<name>\S+(?= was not found in the p)|(?<=are no versions of )[\w.-]+(?= and))")
_NO_RELEASE = re.compile(
    r"(?:there (?:is|are) no versions? of|only the following versions of|Because only) (?P<name>[\w.-]+)"
)
_ASKED_FOR = re.compile(r"you require (?P<name>[\w.-]+)")
_ANY_PLACE = "unsafe-best-match"  # as pip does
_INDEX_FAILED = re.compile(r"\b40[13] |network was disabled")


class File(NamedTuple):
    address: str
    sha256: str  # empty if the index lists none


@dataclass(frozen=True, kw_only=True)
class Solver:
    at: Situation
    python: Path  # any interpreter; it builds source packages to read their requirements
    scratch: Path
    sources: tuple[str, ...] = ()  # option lines, such as --extra-index-url URL
    preferred: Mapping[str, str] = field(default_factory=dict)
    stack: Collection[str] = ()  # an index that lacks one of these is itself at fault
    asked_by: Mapping[str, Line] = field(default_factory=dict)  # the user's line for each name
    excluded: Collection[str] = ()  # they are left out, with what only they need
    platform: Sequence[str] = ()  # uv's options, for another platform than the machine's
    configured: tuple[str, ...] = ()  # the places in uv's own settings
    proxies: tuple[str, ...] = ()  # the extra indexes among them that have public packages too
    acting_main: str = ""  # a proxy, in place of a main index that cannot be reached
    mirrors: tuple[str, ...] = ()  # the sources that were found to have copies of public packages
    tied: Mapping[str, str] = field(default_factory=dict)  # these are required, each from its one source
    of_main_index: Collection[str] = ()  # those of them that have no origin, though it may be a source too
    variables: Mapping[str, str] = field(default_factory=dict)
    _names: dict[str, str] = field(default_factory=dict)

    @property
    def uvs_extra_indexes(self) -> list[str]:
        return [place for place in self.configured if place.startswith("--extra-index-url")]

    @property
    def places(self) -> list[str]:
        """The indexes and folders that can be a package's origin."""
        return [*filter(sources.is_place, self.sources), *self.uvs_extra_indexes]

    def at_place(self, place: str) -> "Solver":
        """A solver for this place. Only uv's own settings can put another index behind it."""
        if place != sources.MAIN:
            first = {} if sources.is_folder(place) else sources.asked_first(place)
            return replace(self, sources=sources.only(place, self.sources), variables=first)
        main = tuple(source for source in self.sources if not sources.is_extra(source))
        return replace(self, sources=main, variables=dict.fromkeys(sources.EXTRA_VARIABLES, ""))

    def require_access(self) -> None:
        """uv passes over an extra index that refuses the password, and may then take a stranger's package."""
        for source in self.sources:
            if source.startswith("--extra-index-url http"):
                done = self.at_place(source).attempt(["pip"], "--no-deps")  # any name will do
                if "401 Unauthorized" in done.stderr:
                    raise uv.failure(done.stderr)

    def tying(self, tied: Mapping[str, str], to_main_index: Collection[str] = ()) -> "Solver":
        main = {}
        if to_main_index and any(map(sources.is_place, self.sources)) and "--no-index" not in self.sources:
            indexes = replace(self, sources=())._index_of_each(to_main_index)
            main = {name: f"--index-url {address}" for name, address in indexes.items() if name not in tied}
        return replace(self, tied={**self.tied, **main, **tied}, of_main_index={*self.of_main_index, *main})

    def _index_of_each(self, packages: Collection[str]) -> dict[str, str]:
        """The address of the index that has each package. Those from a folder of wheels are left out."""
        indexes = [sources.address_of(place) for place in self.configured if not sources.is_folder(place)]
        if len(self.configured) == len(indexes) == 1:
            return dict.fromkeys(packages, indexes[0])

        output = self.compile(packages, ["--no-deps", "--no-annotate", "--emit-index-annotation"])
        origins = ORIGIN.findall(output)
        return {name: each for name, origin in origins for each in indexes if addresses.is_same(each, origin)}

    def solve(self, lines: list[str], bounds: Sequence[str], binary: Sequence[str] = ()) -> Resolution:
        """The packages in `binary` must have a wheel. Raises ConflictError."""
        options: list[uv.Argument] = ["--annotation-style", "line", "--emit-index-annotation"]
        options += ["--constraints", write_lines(self.scratch / "bounds.txt", bounds)]
        # uv keeps the versions that it finds in its output file, where they fit.
        options += ["--output-file", write_lines(self.scratch / "out.txt", pins(self.preferred).values())]
        # The guard is on no index, and a project may depend on it.
        options += ["--excludes", write_lines(self.scratch / "excludes.txt", [GUARD, *self.excluded])]
        options += [f"--only-binary={name}" for name in binary]
        if self.tied:
            options += uv_settings.tying(self.tied, self.scratch)
        output = self.compile(lines, options)

        versions, direct, needed_by = {}, {}, []
        for annotated in output.splitlines():
            line, _, via = (part.rstrip() for part in annotated.partition(" # via "))
            needed_by += [(line.partition("==")[0], dependent) for dependent in via.split(", ")]
            is_stand_in = self.scratch.name in line
            if pin := _PIN.fullmatch(line):
                versions[pin["name"]] = pin["version"]
            elif line and not line.startswith(("#", " ")) and not is_stand_in:
                direct[self.name_of(line) if line.startswith("-e ") else line.split()[0]] = line
        origins = {name: sources.matching(address, self.places) for name, address in ORIGIN.findall(output)}
        known = {
            name: source for name, source in origins.items() if source and name not in self.of_main_index
        }
        asked_by = dict(self.asked_by)
        while further := {
            name: asked_by[by] for name, by in needed_by if by in asked_by and name not in asked_by
        }:
            asked_by |= further
        return Resolution(versions, direct, known, asked_by=asked_by, sources=self.sources)

    def wheels(self, lines: Collection[str]) -> dict[str, list[str]]:
        """For each of these packages, the addresses of the wheels that this machine could install."""
        return {
            package["name"]: [wheel.get("url") or wheel["path"] for wheel in package.get("wheels", ())]
            for package in self._describe(lines)
        }

    def published(self, versions: Mapping[str, str]) -> dict[str, list[File]]:
        """The files of these releases in one place, for any Python and platform. Wheels come first."""
        if not versions:
            return {}
        # uv would stop at the first release that is missing, so an empty file answers for each.
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        for name, version in versions.items():
            (folder / f"{name.replace('-', '_')}-{version}-py3-none-linux_s390x.whl").touch()
        anywhere = replace(self, at=replace(self.at, python=Version("3.8")), platform=["--universal"])
        found: dict[str, list[File]] = {}
        for package in anywhere._describe([f"--find-links {folder.as_uri()}", *pins(versions).values()]):
            for file in filter(None, (*package.get("wheels", ()), package.get("sdist"))):
                address = file.get("url") or Path(file["path"]).absolute().as_uri()
                if folder.name not in address:
                    sha256 = file.get("hashes", {}).get("sha256", "")
                    found.setdefault(package["name"], []).append(File(address, sha256))
        return found

    def name_of(self, line: str) -> str:
        """The name of the package at a bare path or address."""
        if line not in self._names:
            self._names[line] = self._describe([line])[0]["name"]
        return self._names[line]

    def lacking(self, lines: Mapping[str, str]) -> set[str]:
        """Of these requirements, given by name, those that no place has, for any Python or platform."""
        return {name for name, is_absent in self.failing(lines).items() if is_absent}

    def failing(self, lines: Mapping[str, str], strategy: str = _ANY_PLACE) -> dict[str, bool]:
        """Those that cannot be had, each with whether it is absent, or only not for this machine."""
        unchecked = dict(lines)
        found = {}
        # uv reports one release at a time.
        while unchecked:
            done = self.attempt(unchecked.values(), "--no-deps", strategy=strategy)
            if done.returncode == 0:
                break
            absent = _NO_PACKAGE.search(done.stderr) or _NO_RELEASE.search(done.stderr)
            culprit = absent or _ASKED_FOR.search(done.stderr)
            name: str = canonicalize_name(culprit["name"]) if culprit else ""
            if name not in unchecked or not _is_verdict(done.stderr):
                raise uv.failure(done.stderr)
            del unchecked[name]
            found[name] = bool(absent)
        return found

    def _describe(self, lines: Collection[str]) -> list[dict[str, Any]]:
        if not lines:
            return []
        text = self.compile(lines, ["--no-deps", "--format", "pylock.toml"])
        return list(tomllib.loads(text).get("packages", ()))

    def compile(self, lines: Collection[str], options: list[uv.Argument]) -> str:
        # The first place that fits wins, unless it may be a cache with an old release.
        done = self.attempt(lines, *options, strategy=_ANY_PLACE if self.mirrors else "unsafe-first-match")
        # An extra index may have a release, but not its wheel for the machine. pip then looks further.
        if not self.mirrors and _is_verdict(done.stderr) and any(map(sources.is_extra, self.sources)):
            done = self.attempt(lines, *options)
        if done.returncode == 0:
            return done.stdout
        missing = _NO_PACKAGE.search(done.stderr)
        if not _is_verdict(done.stderr) or (missing and missing["name"] in self.stack):
            raise uv.failure(done.stderr, self.asked_by)
        if missing and missing["name"] in _ASKED_FOR.findall(done.stderr):
            raise self._no_such_package(missing["name"])
        # uv's first line only says that there is no solution.
        _, _, why = uv.complaint(done.stderr).partition("\n")
        why = re.sub(r"\n +", "\n", why.strip().removeprefix("cause: "))
        raise ConflictError("conflict", why, "Loosen the packages' versions.")

    def _no_such_package(self, name: str) -> UsageError:
        line = self.asked_by.get(name)
        place = f" in {line.where}" if line and line.where else ""
        meant = names.meant_by(name, "imports")
        hint = f"Ask for {meant}{place}, which provides it." if meant else f"Check its spelling{place}."
        return UsageError("no-package", f"The index has no package named {name}.", hint)

    def attempt(self, lines: Iterable[str], *options: uv.Argument, strategy: str = _ANY_PLACE) -> uv.Result:
        machine = self.at.machine
        if machine.macos:
            # Spelled out, because under Rosetta this interpreter would speak for Intel.
            machine = replace(machine, described=True)
        platform, variables = uv.target(machine)
        first, listed = self._arranged()
        variables |= sources.variables([self.acting_main, *self.sources])
        variables |= {**uv_settings.asking_first(first, self.scratch), **self.variables}
        python = ["--python", str(self.python), "--python-version", str(self.at.python)]
        file = write_lines(self.scratch / "in.txt", [*listed, *lines])
        arguments = [*python, *(self.platform or platform), *sources.options(self.sources, strategy)]
        return uv.attempt("pip", "compile", file, "--no-header", *arguments, *options, **variables)

    def _arranged(self) -> tuple[list[str], list[str]]:
        """The places to ask first, each as an index, and the sources to list as they are."""
        if "--no-index" in self.sources:
            return [], list(self.sources)
        private = list(filter(sources.may_be_private, self.sources))
        first = [each for each in private if each not in self.mirrors]
        if any(map(sources.is_folder, first)):
            # Beside a folder that is an index, uv overlooks a package that only a listed folder has.
            first += [each for each in self.sources if sources.is_folder(each) and each not in private]
        # uv mixes a listed folder's releases with those of every index.
        return first, [each for each in self.sources if not (each in private and sources.is_folder(each))]


@contextlib.contextmanager
def solving(at: Situation, python: Path) -> Iterator[Solver]:
    """A solver for the main index, with a scratch folder of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        yield Solver(at=at, python=python, scratch=Path(scratch))


def pins(versions: Mapping[str, str]) -> dict[str, str]:
    return {name: f"{name}=={version}" for name, version in versions.items()}


def _is_verdict(complaint: str) -> bool:
    """Whether uv found no solution, as opposed to failing to look."""
    return "No solution found" in complaint and not _INDEX_FAILED.search(complaint)
