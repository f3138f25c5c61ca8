"""Whether installed packages fit together: their own requirements, and the matrix's caps and add-ons."""

from collections.abc import Iterator, Mapping

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tfmetal_setup.environment import Distribution
from tfmetal_setup.matrix import Cap, Matrix, Situation, applying

Versions = Mapping[str, str]


def forbids(need: Requirement, versions: Versions) -> bool:
    """Whether the package is among these, at a version that does not meet the requirement."""
    version = versions.get(canonicalize_name(need.name))
    return version is not None and not need.specifier.contains(Version(version).base_version)


def describe(need: Requirement, versions: Versions) -> str:
    version = versions.get(canonicalize_name(need.name), "missing")
    return f"{need.name} is {version} and must be {need.specifier or 'installed'}"


def of(packages: Mapping[str, Distribution], at: Situation) -> Iterator[tuple[str, Requirement]]:
    """Each requirement of these packages, with the name of the package that has it."""
    markers = at.machine.markers(at.python)
    return ((name, need) for name, package in packages.items() for need in package.needs(markers))


def unmet_caps(matrix: Matrix, at: Situation, versions: Versions) -> list[Cap]:
    """Those whose package is out of bounds, or is missing and must be installed."""
    caps = applying(matrix.caps, at)
    return [
        cap for cap in caps if forbids(cap.require, versions) or (cap.install and cap.name not in versions)
    ]


def incompatible_packages(
    matrix: Matrix, at: Situation, packages: Mapping[str, Distribution], versions: Versions
) -> dict[str, str]:
    """Those that this TensorFlow breaks, or a move of the others to these versions would, with the reason."""
    before = {name: str(package.version) for name, package in packages.items()}
    changed = dict(versions.items() - before.items())
    # An add-on may name TensorFlow by any of its distributions.
    changed |= dict.fromkeys(matrix.distributions, str(at.tensorflow))
    found = {
        name: f"it needs {need.name}{need.specifier}"
        for name, need in of(packages, at)
        if forbids(need, changed)
    }

    for addon in applying(matrix.addons, at):
        unmet = [need for need in addon.requirements(at.tensorflow) if forbids(need, versions)]
        if addon.name in versions and (addon.refuse or unmet):
            found[addon.name] = addon.refuse or describe(unmet[0], versions)
    return {name: found[name] for name in sorted(found) if name not in matrix.distributions}
