"""What the user asks for: the options, and what their packages say about the options that they left open.

- A TensorFlow pin or bound means the stack of that minor release. `tensorflow-cpu` alone means the CPU.
- A pin of Keras names a generation. fit.py has the rules for all other packages.
"""

import os
import re
import shutil
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from packaging.specifiers import InvalidSpecifier, Specifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from tfmetal_setup.errors import NoStackError, UsageError
from tfmetal_setup.machine import PLATFORMS, Machine
from tfmetal_setup.matrix import Matrix, Stack, minor
from tfmetal_setup.planning import ranges, requirements
from tfmetal_setup.planning.requirements import Line, Requirements, asks
from tfmetal_setup.settings import Settings

_A_MAC = Machine("apple-silicon", Version("99"), described=True)


@dataclass(frozen=True)
class Request:
    """Two requests are equal if their first four fields are, which are those that a receipt stores."""

    tensorflow: str | None = None
    keras: Literal[2, 3] | None = None
    python: Version | None = None
    device: Literal["auto", "gpu", "cpu"] = "auto"

    packages: Requirements = field(default_factory=Requirements, compare=False, repr=False)
    # A uv project's own lines. They help to choose, and uv installs them.
    project: Requirements = field(default_factory=Requirements, compare=False, repr=False)
    interpreter: Path | None = field(default=None, compare=False)  # the one that --python named
    is_for_team: bool = field(default=False, compare=False)  # so a stack for the Macs' GPUs comes first
    # For each field that a requirement filled in, that requirement, as a message quotes it.
    because: dict[str, str] = field(default_factory=dict, compare=False, repr=False)

    def asked(self, name: Literal["tensorflow", "keras", "python"]) -> str:
        """Who wants this field's value, as the start of a sentence."""
        if name == "tensorflow" and self.tensorflow == "latest":
            return "you asked for the latest TensorFlow"
        label = {"tensorflow": "TensorFlow", "keras": "Keras", "python": "Python"}[name]
        return self.because.get(name, f"you asked for {label} {getattr(self, name)}")


def read(chosen: Settings, machine: Machine, matrix: Matrix, project: Requirements | None = None) -> Request:
    packages = read_packages(chosen)
    interpreter, python = named_python(chosen.python, machine) if chosen.python else (None, None)
    request = Request(chosen.tensorflow, chosen.keras, python, chosen.device or "auto", packages)
    request = replace(request, interpreter=interpreter)
    if project is not None:
        request = replace(request, project=project, is_for_team=True)
    return _filled_in(request, machine, matrix)


def read_packages(chosen: Settings) -> Requirements:
    """The packages that the settings ask for, less those that they say to do without."""
    wanted = requirements.read(chosen.packages, chosen.requirements, chosen.extras)
    unwanted = {canonicalize_name(name) for name in chosen.without}
    if unknown := sorted(unwanted - {line.name for line in wanted.lines}):
        message = f"--without {unknown[0]}: no line asks for a package of that name."
        raise UsageError("bad-request", message, "Name it as `tfmetal-setup plan` lists it.")
    left_out = [f"{line}: dropped, as you asked" for line in wanted.lines if line.name in unwanted]
    lines = [line for line in wanted.lines if line.name not in unwanted]
    return replace(wanted, lines=lines, changes=[*wanted.changes, *left_out])


def releases(text: str | None) -> SpecifierSet:
    """The releases that a value of --tensorflow admits. A bare 2.18 means any 2.18.x."""
    specifier = text = (text or "").strip()
    if text == "latest":
        specifier = ""
    elif series := re.fullmatch(r"(?:==\s*)?(\d+(\.\d+)?)", text):
        specifier = f"=={series[1]}.*"
    elif text[:1].isdigit():
        specifier = f"=={text}"
    try:
        return SpecifierSet(specifier)
    except InvalidSpecifier:
        hint = "Give a release (2.18), a patch release (2.18.1), a range ('>=2.16,<2.19') or latest."
        raise UsageError("bad-request", f"{text!r} is not a TensorFlow version.", hint) from None


def minor_releases(lines: Iterable[Line]) -> str:
    """What these lines admit, widened to minor releases, since a stack has one patch release of each."""
    clauses = {_by_minor(specifier) for line in lines for specifier in line.versions}
    return ",".join(sorted(clauses - {""}))


def python_objection(wanted: Requirements, machine: Machine, matrix: Matrix, python: Version) -> str:
    """Why the user's files rule this Python out; empty if they do not."""
    for bound in wanted.pythons:
        if not bound.admits(python):
            return str(bound)
    tensorflows = [line for line in wanted.lines if line.name in matrix.distributions]
    if not any(line.marker for line in tensorflows):
        return ""
    # The markers may give this Python no TensorFlow, or another than the one that the request was given.
    expected = _applying(tensorflows, machine, _likeliest_python(wanted, machine, matrix))
    lines = _applying(tensorflows, machine, python)
    if expected and (not lines or minor_releases(lines) != minor_releases(expected)):
        return f"{asks(expected)} only on other Pythons"
    return ""


def named_python(text: str, machine: Machine) -> tuple[Path | None, Version]:
    """The interpreter and the version that --python names: by a number, a command, a path or a folder."""
    if re.fullmatch(r"\d\.\d+(\.\d+)?", text):
        return None, Version(text)
    from tfmetal_setup.util.interpreter import probe  # slow to import, and most plans start no process

    path = os.path.expanduser(text)
    found = shutil.which(path) or shutil.which("python", path=Path(path, "bin"))
    if not found:
        hint = "Give a version such as 3.11, or the path of an interpreter."
        raise UsageError("bad-python", f"There is no Python named {text!r}.", hint)

    python = probe(Path(found).absolute())
    _, processor = PLATFORMS[machine.platform]
    # A plan for another Mac takes only the version from this interpreter.
    is_wrong_processor = python.processor != processor and not machine.described
    if python.implementation != "CPython" or is_wrong_processor:
        message = f"{found} is {python.implementation} for {python.processor}, not CPython for {processor}."
        raise UsageError("wrong-architecture", message, "Leave out --python, and uv provides the right one.")
    return python.executable, python.version


def _filled_in(request: Request, machine: Machine, matrix: Matrix) -> Request:
    """Fill in what the options leave open from the lines that name TensorFlow, its plugin or Keras."""
    wanted = request.project + request.packages
    python = request.python or _likeliest_python(wanted, machine, matrix)

    def naming(names: Collection[str], lines: list[Line], on: Machine = machine) -> list[Line]:
        return _applying([line for line in lines if line.name in names], on, python)

    binding = [*wanted.lines, *(line for line in wanted.constraints if not line.keeps_out)]
    plugins, because = matrix.plugins, {}
    tensorflow, keras, device = request.tensorflow, request.keras, request.device
    if not tensorflow:
        # Extras and groups may name it, unless they offer several, or one that has no stack.
        optional = naming(matrix.distributions, wanted.optional)
        lines = _agreeing(naming(matrix.distributions, binding), matrix)
        lines = lines or _agreeing(optional if _stacks_for(optional, matrix) else [], matrix)
        if lines:
            tensorflow, because["tensorflow"] = minor_releases(lines), asks(lines)
    if not (tensorflow or keras):
        for line in (*naming(["keras"], binding), *naming(plugins, binding)):
            if keras := _keras_for(line, matrix):
                because["keras"] = asks([line])
                break
    # In a project, a tensorflow-cpu for Linux says nothing of the Macs.
    judge = _A_MAC if request.is_for_team else machine
    cpu_builds = naming(["tensorflow-cpu"], wanted.lines, judge)
    if device == "auto" and cpu_builds and not naming(plugins, wanted.lines, judge):
        device, because["device"] = "cpu", asks(cpu_builds)
    if device != "cpu":
        for line in (*naming(plugins, wanted.lines), *naming(plugins, wanted.lines, judge)):
            _require_a_plugin(line, tensorflow, matrix)
    return replace(request, tensorflow=tensorflow, keras=keras, device=device, because=because)


def _by_minor(specifier: Specifier) -> str:
    version, operator = ranges.named_version(specifier), specifier.operator
    this, following = minor(version), f"{version.major}.{version.minor + 1}"
    # `==2.*`, `!=2.12.*` and `~=2.12` already speak of whole minor releases.
    if (specifier.version.endswith(".*") or operator == "~=") and len(version.release) <= 2:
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
    if not _stacks_for(lines, matrix):
        by_name = [[line for line in lines if line.name == name] for name in matrix.distributions]
        for stack in matrix.newest_first():
            for own in by_name:
                if own and stack.tensorflow in releases(minor_releases(own)):
                    return own
    return lines


def _keras_for(line: Line, matrix: Matrix) -> Literal[2, 3] | None:
    """A pin of Keras names its generation, and so does a plugin that only Keras 2 stacks have."""
    if line.name == "keras":
        return (2 if line.pin.major < 3 else 3) if line.pin else None
    of_keras_3 = [plugin for stack in matrix.stacks if stack.keras == 3 for plugin in stack.plugin_versions]
    return 2 if line.versions and not any(plugin in line.versions for plugin in of_keras_3) else None


def _require_a_plugin(plugin: Line, tensorflow: str | None, matrix: Matrix) -> None:
    stacks = [stack for stack in matrix.stacks if stack.tensorflow in releases(tensorflow)]
    if not stacks or any(stack.plugin_versions for stack in stacks):
        return
    with_gpu = [stack for stack in matrix.stacks if stack.plugin_versions]
    nearest = min(with_gpu, key=lambda stack: abs(stack.tensorflow.minor - stacks[0].tensorflow.minor))
    message = f"No release of {plugin.name} can link against TensorFlow {tensorflow}."
    hint = f"For the GPU, use --tensorflow {nearest.id}. To keep this TensorFlow, use --device cpu."
    raise NoStackError("no-stack", message, hint)


def _likeliest_python(wanted: Requirements, machine: Machine, matrix: Matrix) -> Version:
    """The Python to judge markers by: the best one that the files allow and give a TensorFlow."""
    tensorflows = [line for line in wanted.lines if line.name in matrix.distributions]
    pythons = dict.fromkeys(python for stack in matrix.stacks for python in matrix.preferred(stack.pythons))
    allowed = [python for python in pythons if all(bound.admits(python) for bound in wanted.pythons)]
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
