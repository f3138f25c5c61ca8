"""How the user's packages fit a stack, as far as the matrix and the lock can tell without the network.

A bound, such as `numpy<2`, says what the user's code needs, so a stack that breaks it is ruled out. A pin
in a file, such as `numpy==1.23.5`, mostly says what was installed when the file was frozen. It draws the
choice towards the nearest stack, and then gives way to the lock. On the command line both are binding.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tfmetal_setup.matrix import Addon, Cap, Matrix, Situation, applying, bounds
from tfmetal_setup.matrix.lock import Pin
from tfmetal_setup.planning import ranges, requirements
from tfmetal_setup.planning.request import minor_releases, releases
from tfmetal_setup.planning.requirements import Line, Requirements, asks, names

_OTHER_MINOR_RELEASE = 1
_AVOIDED_BY_AN_ADDON = 5
_OTHER_MAJOR_RELEASE = 10

Versions = Mapping[str, str]  # of a stack's packages


@dataclass(frozen=True, order=True)
class Distance:
    """How far a stack is from a file's pins. On the same device, the nearer one wins."""

    keras: int = 0  # first, since it says most about the code that will run
    others: int = 0
    why: str = field(default="", compare=False)


def may_be_held(matrix: Matrix) -> set[str]:
    return {*matrix.held, *(cap.name for cap in matrix.caps)}


def relevant(wanted: Requirements, matrix: Matrix) -> Requirements:
    """Only the lines that can make one stack fit better than another."""
    known = {*may_be_held(matrix), *matrix.distributions}
    known.update(rule.name for rules in (matrix.addons, matrix.needs) for rule in rules)
    lines = [line for line in wanted.lines if line.name in known or line.wheel]
    constraints = [line for line in wanted.constraints if line.name in known]
    return replace(wanted, lines=lines, constraints=constraints)


def breaks(line: Line, limits: Mapping[str, SpecifierSet]) -> bool:
    """Whether the line admits none of the releases that `bounds.limits` does."""
    return line.name in limits and not ranges.overlap(limits[line.name], line.versions)


def misfits(
    wanted: Requirements, matrix: Matrix, at: Situation, locked: Versions
) -> Iterator[tuple[Line, str]]:
    """Each line that rules a stack out, with the reason."""
    markers, core = at.machine.markers(at.python), matrix.core
    if all(line.name in core and line.name not in locked for line in wanted.binding):
        return  # as most plans do, which spares them the limits of every candidate
    limits = bounds.limits(matrix, at, locked)
    held = bounds.held(matrix, at, locked)
    for line in wanted.binding:
        is_binding = not line.where or (line.name in matrix.held and not line.pin)
        if line.name in held and is_binding and line.applies(markers) and breaks(line, limits):
            yield line, f"it holds {line.name} at {locked[line.name]}, and {asks([line])}"
    for line in wanted.lines:
        is_answered = line.name in held or line.name in core
        if not is_answered and line.applies(markers) and (why := _against(line, matrix, at, limits)):
            yield line, why


def _against(line: Line, matrix: Matrix, at: Situation, limits: Mapping[str, SpecifierSet]) -> str:
    """Why a package that the stack does not hold cannot join it."""
    if line.wheel and not line.wheel.runs_on(at.python):
        return f"{asks([line])}, which is built for another Python"
    if breaks(line, limits) and not _gives_way(line, matrix, at):
        addons = applying((addon for addon in matrix.addons if addon.name == line.name), at)
        refusal = next((addon.refuse for addon in addons if addon.refuse), "")
        if not refusal:
            return f"it works with {line.name}{limits[line.name]}, and {asks([line])}"
        if not line.url:  # a refusal is about the releases on the index, and this may be the user's own build
            return f"{line.name} cannot join it: {refusal}"
    for needs in matrix.needs:
        if needs.name == line.name and ranges.is_within(line.versions, needs.releases):
            for need in needs.requires:
                if need.name in limits and not ranges.overlap(need.specifier, limits[need.name]):
                    return f"it has {need.name}{limits[need.name]}, and {line.shown} needs {need}"
    return ""


def _gives_way(line: Line, matrix: Matrix, at: Situation) -> bool:
    """Whether this is a file's pin that is replaced if it does not work with the stack."""
    if not (line.where and line.pin) or line.url:
        return False
    rules: list[Cap | Addon] = [*matrix.caps, *(addon for addon in matrix.addons if addon.replaces_pin)]
    return any(rule.name == line.name and rule.when.holds(at) for rule in rules)


def distance(wanted: Requirements, matrix: Matrix, at: Situation, locked: Versions) -> Distance:
    markers = at.machine.markers(at.python)
    keras = others = 0
    whys = cautions(matrix, at, wanted.lines)
    keras += _AVOIDED_BY_AN_ADDON * len(whys)
    for line in wanted.binding:
        if not (line.pin and line.applies(markers)):
            continue
        if line.name in matrix.held and line.name in locked:
            gap = _gap(line.pin, Version(locked[line.name]))
            keras += gap if line.name == "keras" else 0
            others += 0 if line.name == "keras" else gap
            whys += [f"it holds {line.name} at {locked[line.name]}, and {asks([line])}"] if gap else []
        elif any(addon.name == line.name for addon in matrix.addons):
            limits = bounds.limits(matrix, at, locked)
            if breaks(line, limits):
                others += _OTHER_MAJOR_RELEASE
                whys.append(f"it works with {line.name}{limits[line.name]}, and {asks([line])}")
    for line in wanted.last_locked:
        if line.pin and line.pin.minor != at.tensorflow.minor:
            keras += _OTHER_MAJOR_RELEASE * (matrix.keras_of(line.pin) != matrix.keras_of(at.tensorflow))
            others += abs(line.pin.minor - at.tensorflow.minor)
            whys.append(f"{line.where} has {line.shown}")
    return Distance(keras, others, "; ".join(whys))


def _gap(pinned: Version, locked: Version) -> int:
    if pinned.major != locked.major:
        return _OTHER_MAJOR_RELEASE
    return _OTHER_MINOR_RELEASE if pinned.minor != locked.minor else 0


def cautions(matrix: Matrix, at: Situation, lines: Iterable[Line]) -> list[str]:
    """Why some of these add-ons would do better on another stack."""
    markers = at.machine.markers(at.python)
    asked = {line.name for line in lines if line.applies(markers)}
    avoiding = [addon for addon in matrix.addons if addon.avoid and addon.name in asked]
    return [addon.avoid for addon in applying(avoiding, at)]


def remainder(wanted: Requirements, matrix: Matrix, at: Situation, locked: Versions) -> Requirements:
    """What is left to install on top of a lock. Every line that is not followed as written gets a note."""
    markers, core = at.machine.markers(at.python), matrix.core
    left = replace(wanted, lines=[], constraints=[], optional=[], changes=list(wanted.changes))
    for bound in wanted.pythons:
        if not bound.admits(at.python):
            left.changes.append(f"{bound}: replaced by Python {at.python}, which you named")

    limits = bounds.limits(matrix, at, locked) if wanted.binding else {}
    for asked, kept in ((wanted.lines, left.lines), (wanted.constraints, left.constraints)):
        for line in asked:
            # The stack keeps other TensorFlows out by itself.
            if not line.applies(markers) or (line.keeps_out and line.name in core):
                continue
            change = ""
            if line.name in core:
                change = _about_core(line, wanted, matrix, at, locked)
            elif not line.where:
                kept.append(line)
            elif line.name in locked:
                change = _take_locked(line, left, locked[line.name], bounds.held(matrix, at, [line.name]))
            elif line.name in matrix.held:
                change = "dropped, as this TensorFlow does not use it"
            elif why := names.why_dropped(line.name, on_a_mac=at.machine.macos is not None):
                change = f"dropped, as {why}"
            elif breaks(line, limits) and _gives_way(line, matrix, at):
                kept.append(line.from_index(limits[line.name]))
                change = f"replaced by {kept[-1].shown}, as it does not work with this TensorFlow"
            else:
                kept.append(line)
            if change:
                left.changes.append(f"{line}: {change}")

    problems = []
    for line in left.binding:
        if line.missing_path:
            problems.append(f"{line}: there is no file or folder {line.missing_path}")
        elif line.wheel and not line.wheel.is_for(at.machine.platform):
            problems.append(f"{line}: this wheel is not built for {at.machine}")
    if problems:
        raise requirements.refusal(problems)

    # A bare name says nothing more than another line for the same package.
    detailed = {line.name for line in left.lines if line.text != line.name or line.hashes}
    left.lines = [
        line for line in left.lines if line.text != line.name or line.hashes or line.name not in detailed
    ]
    return left


def _take_locked(line: Line, left: Requirements, version: str, is_held: object) -> str:
    """Put in `left` what is to be done about a file's line for a locked package. Returns any change to it."""
    is_met = not line.url and line.versions.contains(version, prereleases=True)
    is_own_build = line.url and not line.missing_path
    if not (is_met or is_held) and (is_own_build or not (line.pin or line.url)):
        left.lines.append(line)  # even a constraint, since the lock has put another release there
        return ""
    if is_met and line.versions and not is_held:
        left.constraints.append(line)  # so that no other package moves it out of bounds
    if line.requirement and line.requirement.extras:
        left.lines.append(line.from_index(SpecifierSet()))
    return "" if is_met else f"replaced by the lock's {line.name}=={version}"


def _about_core(line: Line, wanted: Requirements, matrix: Matrix, at: Situation, locked: Versions) -> str:
    core = matrix.core
    ours = " and ".join(f"{name}=={locked[name]}" for name in locked if name in core)
    is_met = line.name in locked and not line.url and locked[line.name] in line.versions
    change = f"{'answered' if is_met else 'replaced'} by the stack's {ours}"
    if is_other_tensorflow(line, matrix, at):
        markers = at.machine.markers(at.python)
        for rival in wanted.lines:
            is_for_this = rival.name in matrix.distributions and not is_other_tensorflow(rival, matrix, at)
            if is_for_this and rival.versions and rival.applies(markers):
                return f"{change}; it disagrees with {rival}, and looks left over from before an upgrade"
    return change


def is_other_tensorflow(line: Line, matrix: Matrix, at: Situation) -> bool:
    return line.name in matrix.distributions and at.tensorflow not in releases(minor_releases([line]))


def on_top_of(wanted: Requirements, matrix: Matrix, at: Situation, installed: Versions) -> Requirements:
    """Like `remainder`, for an installed stack. A line for another TensorFlow stays, to be refused."""
    left = remainder(wanted, matrix, at, installed)
    left.lines += [line for line in wanted.lines if is_other_tensorflow(line, matrix, at)]
    return left


def with_users_hashes(pins: Iterable[Pin], wanted: Requirements, at: Situation) -> tuple[Pin, ...]:
    """Where a line has hashes for the release that is locked, a file must match the line and the lock."""
    markers = at.machine.markers(at.python)
    by_name = {pin.name: pin for pin in pins}
    problems = []
    for line in wanted.binding:
        pin = by_name.get(line.name)
        is_for_pin = pin and line.applies(markers) and not line.url and pin.version in line.versions
        if not (pin and is_for_pin and line.hashes):
            continue
        in_both = tuple(digest for digest in pin.hashes if f"sha256:{digest}" in line.hashes)
        by_name[pin.name] = replace(pin, hashes=in_both)
        if not in_both:
            problems.append(f"{line}: no hash here matches the lock's files of {pin.name} {pin.version}")
    if problems:
        raise requirements.refusal(problems)
    return tuple(by_name.values())
