"""Choosing a stack: a pure function of the machine, the request and the matrix.

Each stack with each of its Pythons is a candidate. The best one that nothing objects to wins, and the
objections to the others explain the choice, or name the way out.
"""

import datetime
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from packaging.version import Version

from tfmetal_setup.errors import ConflictError, NoStackError
from tfmetal_setup.machine import Device, Machine
from tfmetal_setup.matrix import Matrix, Stack, lock, minor
from tfmetal_setup.matrix.support import gpu_stacks, obstacle, unavailable
from tfmetal_setup.planning import fit
from tfmetal_setup.planning.plan import Plan
from tfmetal_setup.planning.request import Request, python_objection, releases

T = TypeVar("T")

_STALE_AFTER = datetime.timedelta(days=183)


@dataclass(frozen=True)
class _Candidate:
    stack: Stack
    python: Version
    # By their cause: "tensorflow", "keras", "python", a file's "bound", or the "packages" in any other way.
    objections: dict[str, str]
    no_gpu: str  # why it cannot use this machine's GPU
    distance: fit.Distance


def choose(machine: Machine, request: Request, matrix: Matrix) -> Plan:
    """The best plan, as far as the matrix can tell."""
    return first_fitting(machine, request, matrix, lambda plan: plan)


def first_fitting(machine: Machine, request: Request, matrix: Matrix, attempt: Callable[[Plan], T]) -> T:
    """Try the plans, the best first, until `attempt` raises no ConflictError. Returns what that made."""
    candidates = _candidates(machine, request, matrix)
    first_conflict = ""
    while not all(each.objections for each in candidates):
        plan = _plan(machine, request, matrix, candidates, first_conflict)
        try:
            return attempt(plan)
        except ConflictError as error:
            first_conflict = first_conflict or f"On {plan.stack.id}: {error.message}"
        tried = next(each for each in candidates if (each.stack, each.python) == (plan.stack, plan.python))
        tried.objections["packages"] = "the packages to add conflict with it"
    raise _no_stack(machine, request, matrix, candidates, first_conflict)


def exactly(
    machine: Machine, request: Request, matrix: Matrix, stack: str, device: Device, python: Version
) -> Plan:
    """The plan for this very stack, whatever the request and its packages would choose."""
    plan = choose(machine, Request(stack, None, python, device), matrix)
    return replace(plan, request=request).on(python)


def _candidates(
    machine: Machine, request: Request, matrix: Matrix, *, asked: bool = True
) -> list[_Candidate]:
    """Those of the TensorFlow that was `asked` for, or the others, in the matrix's order of preference."""
    wanted = fit.relevant(request.project + request.packages, matrix)
    needs_the_lock = any(line.versions and line.name not in matrix.distributions for line in wanted.binding)
    admitted = releases(request.tensorflow)
    found = []
    for stack in matrix.stacks:
        if unavailable(machine, stack) or (stack.tensorflow in admitted) != asked:
            continue
        pins = lock.read(matrix, stack, only=fit.may_be_held(matrix)) if needs_the_lock else []
        for python in matrix.preferred(stack.pythons):
            no_gpu = obstacle(machine, matrix, stack, python)
            at = stack.situation(machine, python, "cpu" if no_gpu or request.device == "cpu" else "gpu")
            locked = {name: pin.version for name, pin in lock.applying(pins, machine, python).items()}
            objections = {}
            if not asked:
                objections["tensorflow"] = request.asked("tensorflow")
            if request.keras not in (None, stack.keras):
                objections["keras"] = f"it has Keras {stack.keras}, and {request.asked('keras')}"
            if request.python is None:  # --python beats the files
                objections["python"] = python_objection(wanted, machine, matrix, python)
            elif minor(request.python) != minor(python):
                objections["python"] = f"it needs Python {stack.python_span}, and {request.asked('python')}"
            for line, why in fit.misfits(wanted, matrix, at, locked):
                objections.setdefault("bound" if line.where and line.name in matrix.held else "packages", why)
            objections = {cause: why for cause, why in objections.items() if why}
            distance = fit.distance(wanted, matrix, at, locked)
            found.append(_Candidate(stack, python, objections, no_gpu, distance))

    # A TensorFlow that the user named on the command line beats a file's bounds, as it does its pins.
    is_named = request.tensorflow and "tensorflow" not in request.because
    if asked and is_named and all(each.objections for each in found):
        for each in found:
            each.objections.pop("bound", None)
    return found


def _plan(machine: Machine, request: Request, matrix: Matrix, every: list[_Candidate], conflict: str) -> Plan:
    """The plan for the best of the candidates that fit."""
    fitting = [each for each in every if not each.objections]
    newest_first = sorted(fitting, key=lambda each: each.stack.tensorflow, reverse=True)
    if request.tensorflow == "latest":
        fitting = [each for each in fitting if each.stack is newest_first[0].stack]

    # For the GPU the matrix's own order decides, also for the teammates'. For the CPU the newest wins.
    on_gpu = [each for each in fitting if not each.no_gpu and request.device != "cpu"]
    for_team = [each for each in fitting if request.is_for_team and request.device != "cpu"]
    for_team = [each for each in for_team if each.stack.plugin_on("apple-silicon")]
    contenders = on_gpu or for_team or [each for each in newest_first if each in fitting]
    on_best_python: dict[str, _Candidate] = {}
    for each in contenders:
        on_best_python.setdefault(each.stack.id, each)
    best = min(on_best_python.values(), key=lambda each: each.distance)
    stack = best.stack

    if not on_gpu:
        reason = _why_the_cpu(machine, request, matrix, best, every, conflict)
    elif len(on_best_python) == 1 and request.tensorflow:
        reason = f"It can use this GPU, and {request.asked('tensorflow')}."
    elif len(on_best_python) == 1:
        reason = "It is the only release that fits and can use this GPU."
    elif stack is on_gpu[0].stack:
        reason = "Of the releases that fit and can use this GPU, it has the best record on Macs."
    else:
        reason = "Of the releases that fit and can use this GPU, it is the nearest to your pins."

    rejected = {}
    for loser in matrix.newest_first()[: matrix.newest_first().index(stack)]:
        its_best = next((each for each in fitting if each.stack is loser), None)
        if its_best is None:
            rejected[loser.id] = _why_not(machine, request, loser, every)
        elif on_gpu and loser.id not in on_best_python:
            rejected[loser.id] = its_best.no_gpu
        elif its_best.distance > best.distance:
            rejected[loser.id] = its_best.distance.why
        else:
            rejected[loser.id] = f"the matrix prefers {stack.id}: {loser.note}".removesuffix(": ")

    plan = Plan(machine, request, matrix, stack, "gpu" if on_gpu else "cpu", (), reason, rejected)
    plan = plan.on(*(each.python for each in contenders if each.stack is stack))
    return replace(plan, notes=_notes(plan))


def _why_not(machine: Machine, request: Request, stack: Stack, every: list[_Candidate]) -> str:
    """The first objection to a stack on each Python that the user could have."""
    own = [each for each in every if each.stack is stack]
    if not own:
        return unavailable(machine, stack) or request.asked("tensorflow")
    pythons_by_objection = defaultdict(list)
    for each in [each for each in own if "python" not in each.objections] or own:
        pythons_by_objection[next(iter(each.objections.values()))].append(str(each.python))
    if len(pythons_by_objection) == 1:
        return next(iter(pythons_by_objection))
    return "; ".join(f"with Python {', '.join(each)}, {why}" for why, each in pythons_by_objection.items())


def _why_the_cpu(
    machine: Machine,
    request: Request,
    matrix: Matrix,
    chosen: _Candidate,
    every: list[_Candidate],
    conflict: str,
) -> str:
    """Raises if the request was for the GPU."""
    if request.device == "cpu":
        line = request.because.get("device")
        return f"It runs on the CPU, because {line}." if line else "It runs on the CPU, as asked."
    others = _candidates(machine, request, matrix, asked=False) if gpu_stacks(machine, matrix) else []
    with_gpu = [each for each in (*every, *others) if not each.no_gpu]
    as_asked = [each for each in every if each.objections and not each.no_gpu]
    if not with_gpu:
        # The chosen stack may have no plugin anywhere, which would hide what is wrong with this machine.
        stacks = [each for each in matrix.stacks if each.plugin_versions and not unavailable(machine, each)]
        cause = obstacle(machine, matrix, [*stacks, chosen.stack][0], chosen.python)
    elif as_asked and request.tensorflow != "latest":
        example = _nearest(request, as_asked, None)
        objection = next(iter(example.objections.values()))
        cause = f"no stack that can use this GPU fits (on {example.stack.id}, {objection})"
    else:
        cause = f"{request.asked('tensorflow')}, and {chosen.no_gpu}"

    hint = ""
    if with_gpu:
        nearest = _nearest(request, with_gpu, chosen.stack.tensorflow)
        hint = _way_out("The nearest stack that can use this GPU", request, nearest)
        if "packages" in nearest.objections and nearest.objections["packages"] in cause:
            hint = "For the GPU, loosen that requirement."
    if request.device == "gpu":
        message = f"This cannot run on the GPU, because {cause}.\n{conflict}"
        raise NoStackError("no-stack", message.strip(), hint or "Use --device cpu.")
    sentences = [f"It runs on the CPU, because {cause}.", conflict if with_gpu else "", hint]
    return " ".join(filter(None, sentences))


def _no_stack(
    machine: Machine, request: Request, matrix: Matrix, every: list[_Candidate], conflict: str
) -> NoStackError:
    asked = [stack for stack in matrix.newest_first() if stack.tensorflow in releases(request.tensorflow)]
    if asked:
        reasons = [f"  {stack.id}: {_why_not(machine, request, stack, every)}" for stack in asked]
        message = "\n".join([f"No stack fits this request on {machine}:", *reasons, conflict]).strip()
    else:
        message = f"The matrix has no such TensorFlow, and {request.asked('tensorflow')}."
    every = every + _candidates(machine, request, matrix, asked=False)
    if not every:
        return NoStackError("no-stack", message, "Update macOS, or see every stack: tfmetal-setup matrix")
    named = re.search(r"\d{1,9}\.\d{1,9}", request.tensorflow or "")
    on_gpu = [each for each in every if not each.no_gpu and request.device == "gpu"]
    nearest = _nearest(request, on_gpu or every, Version(named[0]) if named else None)
    hint = _way_out("The nearest stack", request, nearest)
    if conflict:  # only a resolver can tell whether another would do
        untried = _way_out("The nearest stack that was not tried", request, nearest)
        hint = f"Loosen the packages' versions. {'' if 'packages' in nearest.objections else untried}".strip()
    return NoStackError("no-stack", message, hint)


def _nearest(request: Request, among: list[_Candidate], release: Version | None) -> _Candidate:
    """The candidate for which the user has to give up least. Options are easier to change than packages."""

    def cost(each: _Candidate) -> tuple[object, ...]:
        tensorflow, causes = each.stack.tensorflow, each.objections
        gap = 0
        if release and "tensorflow" in causes:
            gap = abs(1000 * (tensorflow.major - release.major) + tensorflow.minor - release.minor)
        loses_gpu = bool(each.no_gpu) and request.device != "cpu"
        return "packages" in causes, len(causes), "tensorflow" in causes, gap, loses_gpu, each.distance

    return min(among, key=cost)


def _way_out(subject: str, request: Request, nearest: _Candidate) -> str:
    """The options that lead to this candidate."""
    stack, causes = nearest.stack, nearest.objections
    start = f"{subject} is {stack.tensorflow}, with Keras {stack.keras}"
    if "packages" in causes:
        return f"{start}, but {causes['packages']}. Loosen that requirement, or leave it out."
    options = f"--tensorflow {stack.id}"
    if "keras" in causes:
        options += f" --keras {stack.keras}"
    if "python" in causes:
        options += f" --python {nearest.python}"
    if request.device == "gpu" and nearest.no_gpu:
        options += " --device cpu"
    if "bound" in causes:
        return f"{start}. Loosen the file's bound, or take the lock's version all the same: {options}"
    return f"{start}: {options}"


def _notes(plan: Plan) -> tuple[str, ...]:
    machine, matrix = plan.machine, plan.matrix
    notes = []
    if plan.bridge and not plan.stack.builds[machine.platform].reports:
        notes.append(
            "No Mac is known to have run this stack, whose plugin loads through a bridge. "
            "It uses the GPU only where the checks have passed."
        )
    too_new = "The matrix is older than {}; the checks will tell whether the stack works."
    generation = re.match(r"M(\d+)", machine.chip)
    if machine.kind == "apple-silicon" and not (generation and int(generation[1]) <= matrix.newest_chip):
        notes.append(too_new.format(f"this chip ({machine.chip})"))
    if machine.macos and machine.macos.major > matrix.newest_macos:
        notes.append(too_new.format(f"macOS {machine.macos}"))
    if machine.rosetta:
        notes.append("This tool is running under Rosetta; the environment still gets an Arm Python.")
    if plan.request.tensorflow == "latest" and datetime.date.today() - matrix.updated > _STALE_AFTER:
        notes.append(f"The matrix dates from {matrix.updated}; a newer one may have a later TensorFlow.")
    return tuple(notes)
