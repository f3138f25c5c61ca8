"""What a list of packages says about the stack: which TensorFlow, Keras, device and Python.

- A TensorFlow pin or bound means the stack of that minor release. `tensorflow-cpu` alone means the CPU.
- A bound on a held package means a stack that meets it, on the CPU if need be.
- A pin of a held package only draws the choice to the nearest stack, but Keras's names a generation.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from packaging.specifiers import Specifier
from packaging.version import Version

from tfmetal_setup.errors import NoStackError
from tfmetal_setup.machine import Machine
from tfmetal_setup.matrix import Matrix, Stack, minor
from tfmetal_setup.planning import ranges
from tfmetal_setup.planning.choice import Request, gpu_stacks, releases
from tfmetal_setup.planning.requirements import Line, Wanted


def refine(request: Request, wanted: Wanted, machine: Machine, matrix: Matrix) -> Request:
    """Fill in what the request leaves open from the lines that name TensorFlow, its plugin or Keras."""
    python = request.python or _likeliest_python(wanted, machine, matrix)
    markers = machine.markers(python)

    def naming(names: Iterable[str], lines: list[Line]) -> list[Line]:
        known = set(names)
        return [line for line in lines if line.name in known and line.applies(markers)]

    constraints = [line for line in wanted.constraints if not line.keeps_out]
    binding = [*wanted.lines, *constraints]
    plugins = naming(matrix.plugins(), wanted.lines)

    if not request.tensorflow:
        lines = _agreeing(naming(matrix.distributions, binding), matrix)
        if not lines:
            lines = _usable_hint(naming(matrix.distributions, wanted.optional), matrix)
        if lines:
            request = _because(replace(request, tensorflow=minor_releases(lines)), "tensorflow", lines)
    if not request.tensorflow and not request.keras:
        request = _with_keras(request, naming(["keras"], binding), naming(matrix.plugins(), binding), matrix)
    cpu_builds = naming(["tensorflow-cpu"], wanted.lines)
    if request.device == "auto" and cpu_builds and not plugins:
        request = _because(replace(request, device="cpu"), "device", cpu_builds)
    if plugins and request.device != "cpu":
        _require_a_plugin(request, plugins[0], matrix)
    return request


def python_objections(wanted: Wanted, machine: Machine, matrix: Matrix) -> dict[Version, str]:
    """Why the user's files rule out each Python that they do."""
    objections = {}
    likeliest = _likeliest_python(wanted, machine, matrix)
    tensorflows = [line for line in wanted.lines if line.name in matrix.distributions]
    expected = _applying(tensorflows, machine, likeliest)
    for python in _pythons(machine, matrix):
        unmet = [bound for bound in wanted.pythons if not bound.admits(python)]
        lines = _applying(tensorflows, machine, python)
        if unmet:
            objections[python] = str(unmet[0])
        # A file whose markers give this Python no TensorFlow, or another one, was read for the likeliest.
        elif expected and (not lines or minor_releases(lines) != minor_releases(expected)):
            objections[python] = f"{asks(expected)} only on other Pythons"
    return objections


def asks(lines: list[Line]) -> str:
    """These lines as a clause of a message."""
    first = lines[0]
    texts = " and ".join(dict.fromkeys(line.shown for line in lines))
    return f"{first.where} asks for {texts}" if first.where else f"you asked for {texts}"


def minor_releases(lines: Iterable[Line]) -> str:
    """What these lines admit, widened to minor releases, since a stack has one patch release of each."""
    clauses: set[str] = set()
    for line in lines:
        clauses.update(_by_minor(specifier) for specifier in line.versions)
    return ",".join(sorted(clauses - {""}))


def _by_minor(specifier: Specifier) -> str:
    version = ranges.named_version(specifier)
    this, following = minor(version), f"{version.major}.{version.minor + 1}"
    operator = specifier.operator
    is_wildcard = specifier.version.endswith(".*")

    # `==2.*`, `!=2.12.*` and `~=2.12` already speak of whole minor releases.
    if (is_wildcard or operator == "~=") and len(version.release) <= 2:
        return str(specifier)
    if operator == "!=":
        return ""
    if operator in (">", ">="):
        return f">={this}"
    if operator == "<" and version.micro == 0:
        return f"<{this}"
    if operator in ("<", "<="):
        return f"<{following}"
    return f"=={this}.*"


def _stacks_for(lines: list[Line], matrix: Matrix) -> list[Stack]:
    admitted = releases(minor_releases(lines))
    return [stack for stack in matrix.newest_first() if stack.tensorflow in admitted]


def _agreeing(tensorflows: list[Line], matrix: Matrix) -> list[Line]:
    """The lines that give TensorFlow a version.

    Where two distributions disagree, the older is left over from before an upgrade, and is ignored.
    """
    lines = [line for line in tensorflows if minor_releases([line])]
    if _stacks_for(lines, matrix):
        return lines
    options = []
    for name in dict.fromkeys(line.name for line in lines):
        own = [line for line in lines if line.name == name]
        if stacks := _stacks_for(own, matrix):
            options.append((stacks[0].tensorflow, own))
    if not options:
        return lines
    _, newest = max(options, key=lambda option: option[0])
    return newest


def _usable_hint(optional: list[Line], matrix: Matrix) -> list[Line]:
    """Extras and groups may name the TensorFlow, unless they offer several, or one that has no stack."""
    lines = [line for line in optional if minor_releases([line])]
    return lines if _stacks_for(lines, matrix) else []


def _with_keras(request: Request, keras: list[Line], plugins: list[Line], matrix: Matrix) -> Request:
    """A pin of Keras names its generation, and so does a plugin that only Keras 2 stacks have."""
    for line in keras:
        if line.pin:
            generation: Literal[2, 3] = 2 if line.pin.major < 3 else 3
            return _because(replace(request, keras=generation), "keras", [line])

    keras_3_plugins: set[Version] = set()
    for stack in matrix.stacks:
        if stack.keras == 3:
            keras_3_plugins.update(_plugin_versions(stack))
    for line in plugins:
        if line.versions and not any(ranges.admits(line.versions, plugin) for plugin in keras_3_plugins):
            return _because(replace(request, keras=2), "keras", [line])
    return request


def _require_a_plugin(request: Request, plugin: Line, matrix: Matrix) -> None:
    admitted = releases(request.tensorflow)
    stacks = [stack for stack in matrix.stacks if stack.tensorflow in admitted]
    if not stacks or any(_plugin_versions(stack) for stack in stacks):
        return
    with_gpu = [stack for stack in matrix.stacks if _plugin_versions(stack)]
    nearest = min(with_gpu, key=lambda stack: abs(stack.tensorflow.minor - stacks[0].tensorflow.minor))
    raise NoStackError(
        "no-stack",
        f"No release of {plugin.name} can link against TensorFlow {request.tensorflow}.",
        f"For the GPU, use --tensorflow {nearest.id}. To keep this TensorFlow, use --device cpu.",
    )


def _plugin_versions(stack: Stack) -> list[Version]:
    return [build.plugin_version for build in stack.builds.values() if build.plugin_version]


def _because(request: Request, field: str, lines: list[Line]) -> Request:
    return replace(request, lines={**request.lines, field: asks(lines)})


def _pythons(machine: Machine, matrix: Matrix) -> list[Version]:
    """Every Python of the matrix, in the order in which a choice would take them."""
    everywhere: set[Version] = set()
    for stack in matrix.stacks:
        everywhere.update(stack.pythons)
    on_gpu: set[Version] = set()
    for stack in gpu_stacks(machine, matrix):
        on_gpu.update(stack.pythons)
    return sorted(everywhere, key=lambda each: (each == matrix.python, each in on_gpu, each), reverse=True)


def _likeliest_python(wanted: Wanted, machine: Machine, matrix: Matrix) -> Version:
    """The Python to judge markers by: the best one that the files allow and give a TensorFlow."""
    tensorflows = [line for line in wanted.lines if line.name in matrix.distributions]
    allowed = [each for each in _pythons(machine, matrix) if all(b.admits(each) for b in wanted.pythons)]
    for python in allowed:
        lines = _applying(tensorflows, machine, python)
        stacks = _stacks_for(lines, matrix)
        # A TensorFlow that has no stack at all must be refused, not passed over.
        if lines and (not stacks or any(python in stack.pythons for stack in stacks)):
            return python
    return allowed[0] if allowed else matrix.python


def _applying(lines: list[Line], machine: Machine, python: Version) -> list[Line]:
    markers = machine.markers(python)
    return [line for line in lines if line.applies(markers)]
