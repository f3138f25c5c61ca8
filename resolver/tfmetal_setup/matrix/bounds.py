"""The bounds that the matrix puts on the packages beside a stack. The bound `name<0` keeps a package out."""

from collections.abc import Collection, Iterable, Mapping

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tfmetal_setup.matrix import Matrix, Situation, applying, parse_requirement


def held(matrix: Matrix, at: Situation, names: Iterable[str]) -> tuple[str, ...]:
    """Those of these packages that stay at their version."""
    capped = {cap.name for cap in applying(matrix.caps, at)}
    fixed = {*matrix.core, *matrix.held, *capped}
    return tuple(name for name in names if name in fixed)


def constraints(matrix: Matrix, at: Situation, versions: Mapping[str, str]) -> list[str]:
    """The bounds on anything added to a stack that has these versions."""
    lines = [f"{name}=={versions[name]}" for name in held(matrix, at, versions)]
    for cap in applying(matrix.caps, at):
        if cap.name not in versions:
            lines.append(str(cap.require))
    for addon in applying(matrix.addons, at):
        if addon.refuse:
            lines.append(f"{addon.name}<0")
        else:
            lines += [str(need) for need in addon.requirements(at.tensorflow) if need.specifier]
    if not at.gpu:
        # A plugin that came in with another package would have no guard, or would not load.
        lines += [f"{name}<0" for name in sorted(matrix.plugins)]
    return list(dict.fromkeys(lines))


def limits(matrix: Matrix, at: Situation, versions: Mapping[str, str]) -> dict[str, SpecifierSet]:
    """The releases of each package that `constraints` admits."""
    found: dict[str, SpecifierSet] = {}
    for need in map(parse_requirement, constraints(matrix, at, versions)):
        name = canonicalize_name(need.name)
        found[name] = found.get(name, SpecifierSet()) & need.specifier
    return found


def every_bound(matrix: Matrix) -> set[str]:
    """All that `constraints` gives on any stack, but for the pins and the plugin."""
    lines = {str(cap.require) for cap in matrix.caps}
    for addon in matrix.addons:
        lines.add(f"{addon.name}<0")
        for stack in matrix.stacks:
            lines.update(str(need) for need in addon.requirements(stack.tensorflow) if need.specifier)
    return lines


def companions(matrix: Matrix, at: Situation, names: Collection[str]) -> list[str]:
    """What must be installed with these add-ons, though they do not ask for it."""
    addons = [addon for addon in applying(matrix.addons, at) if addon.name in names]
    return [str(need) for addon in addons for need in addon.requirements(at.tensorflow)[1:]]
