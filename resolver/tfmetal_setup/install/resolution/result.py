"""The resolver's answer, and how to install it."""

import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tfmetal_setup.install import uv
from tfmetal_setup.install.resolution import sources
from tfmetal_setup.machine import Machine
from tfmetal_setup.planning.requirements.wanted import Line, Wheel
from tfmetal_setup.util import files
from tfmetal_setup.util.logs import logger


@dataclass(frozen=True)
class Resolution:
    """What to install. Each table goes by the package's name."""

    versions: dict[str, str] = field(default_factory=dict)  # the releases from an index
    direct: dict[str, str] = field(default_factory=dict)  # from a path or an address: `name @ url`, `-e url`
    origins: dict[str, str] = field(default_factory=dict)  # the source, where it is not the main index
    hashes: Mapping[str, Sequence[str]] = field(default_factory=dict)  # where the user gave any
    asked_by: Mapping[str, Line] = field(default_factory=dict)  # the user's line that brings it in
    sources: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # each line that was left out, and why

    def arriving(self, unknown: str) -> dict[str, str]:
        """The version of each package, or `unknown` for one that has to be built first."""
        wheels = {name: Wheel.at(line.split()[-1]) for name, line in self.direct.items()}
        return self.versions | {
            name: str(wheel.version) if wheel else unknown for name, wheel in wheels.items()
        }

    def lines(self) -> dict[str, str]:
        return {name: f"{name}=={version}" for name, version in self.versions.items()} | self.direct

    def install(self, python: Path, machine: Machine) -> None:
        """Each package comes from where the resolver found it, though another source may have its name."""
        lines = self.lines()
        if lines:
            logger.info("Installing %s", min(lines.values()) if len(lines) == 1 else f"{len(lines)} packages")
        flags = tuple(source for source in self.sources if not sources.is_place(source))
        groups = defaultdict(list)
        for name, line in lines.items():
            # uv checks every hash that it is given.
            hashed = " --hash=".join([line, *self.hashes.get(name, ())])
            groups[name in self.direct, self.origins.get(name, "")].append(hashed)

        for (is_direct, origin), group in groups.items():
            if is_direct:  # the sources may serve what it needs to be built
                done = self._install(group, self.sources, python, machine)
            elif sources.is_folder(origin):
                done = self._install(group, sources.only(origin, flags), python, machine)
                if "Failed to" in done.stderr and "build" in done.stderr:  # its build needs the index
                    done = self._install(group, (origin, *flags), python, machine)
            elif origin:  # uv stops at the first index that has the name, and the main one comes last
                done = self._install(group, flags, python, machine, **sources.asked_first(origin))
            else:
                done = self._install(group, flags, python, machine)
            if done.returncode:
                raise uv.failure(done.stderr, self.asked_by)

    def _install(
        self, lines: list[str], among: Sequence[str], python: Path, machine: Machine, **variables: str
    ) -> uv.Result:
        platform, for_platform = uv.target(machine)
        variables |= for_platform | sources.variables(among)
        with tempfile.TemporaryDirectory() as scratch:
            file = files.write_lines(Path(scratch, "install.txt"), [*among, *lines])
            options = ["--no-deps", *platform, *sources.options(among)]
            # uv would take an installed release of the same number for this one, wherever that came from.
            options += [f"--reinstall-package={name}" for name in self.direct]
            return uv.attempt("pip", "install", "--python", python, "-r", file, *options, **variables)
