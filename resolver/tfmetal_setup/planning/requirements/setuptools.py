"""setuptools' setup.cfg and setup.py. The script is never run, so only what is written out in it is read."""

import ast
import configparser
import contextlib
import re
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from tfmetal_setup.planning.requirements import pip
from tfmetal_setup.planning.requirements.collector import NAME_THE_LIST, Collector, Place
from tfmetal_setup.util import schema


def read(collector: Collector, file: Path) -> None:
    place = Place.of(file)
    arguments = _from_script(file) if file.suffix.lower() == ".py" else _from_config(file)
    if "install_requires" not in arguments and "extras_require" not in arguments:
        raise ValueError(f"it gives setuptools no install_requires; {NAME_THE_LIST}")
    if arguments.get("extras_require", {}) is None:
        collector.note("extras_require", place, "not read, as only running the file would give it")
    if python := arguments.get("python_requires"):
        collector.add_python(str(python), place)

    groups = {"": _entries(arguments.get("install_requires", []))}
    for key, value in schema.load(dict, arguments.get("extras_require") or {}).items():
        # The key "gpu:os_name == 'posix'" puts a marker on an extra, and ":os_name == 'posix'" on no extra.
        name, _, marker = str(key).partition(":")
        texts = [f"{text} ; {marker}" if marker else text for text in _entries(value)]
        groups.setdefault(name, []).extend(texts)
    required = [(text, place) for text in groups.pop("")]
    for text, here in (*required, *collector.in_groups(groups, str(arguments.get("name")), place)):
        if text.startswith("file:") and file.suffix.lower() == ".cfg":
            pip.include_each(collector, text.removeprefix("file:").split(","), here)
        else:
            collector.add(text, here)


def _entries(value: object) -> list[str]:
    """setuptools takes a list, or one text with a package on each line."""
    texts = value.splitlines() if isinstance(value, str) else value
    if not isinstance(texts, list | tuple):
        raise ValueError("expected a list of packages")
    uncommented = [schema.load(str, text).partition(" #")[0].strip() for text in texts]
    return [text for text in uncommented if text and not text.startswith("#")]


def _from_config(file: Path) -> dict[str, Any]:
    """A setup.cfg, as the arguments of setup()."""
    parser = configparser.RawConfigParser(inline_comment_prefixes=["#"])
    try:
        parser.read_file(schema.read_text(file).splitlines(), file.name)
    except configparser.Error as error:
        raise ValueError(" ".join(error.message.split())) from None

    def section(name: str) -> dict[str, str]:
        # On a single line, a semicolon parts two packages, unless a marker follows it.
        items = parser.items(name) if name in parser else []
        return {
            key: text if "\n" in text else re.sub(r""";(?![^;"']*["'])""", "\n", text) for key, text in items
        }

    arguments: dict[str, Any] = {key.replace("-", "_"): value for key, value in section("options").items()}
    if extras := section("options.extras_require"):
        arguments["extras_require"] = extras
    return arguments | {"name": section("metadata").get("name")}


def _from_script(file: Path) -> dict[str, Any]:
    """The arguments of a script's call of setup(). None stands for one that only running it would give."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes in its strings
            module = ast.parse(schema.read_text(file))
    except SyntaxError as error:
        raise ValueError(f"it is not valid Python at line {error.lineno or 1}; {NAME_THE_LIST}") from None
    except MemoryError:  # the parser's word for it
        raise ValueError("it is nested too deeply") from None

    calls = [node for node in ast.walk(module) if isinstance(node, ast.Call) and _is_setup(node.func)]
    constants, arguments = _constants(module), dict[str, Any]()
    for keyword in calls[0].keywords if len(calls) == 1 else ():
        arguments[str(keyword.arg)] = None
        with contextlib.suppress(ValueError, TypeError):
            arguments[str(keyword.arg)] = _evaluate(keyword.value, constants)
        if keyword.arg == "install_requires" and arguments[keyword.arg] is None:
            problem = f"only running it would give its install_requires (line {keyword.lineno})"
            raise ValueError(f"{problem}, and it is never run; {NAME_THE_LIST}")
    return arguments


def _evaluate(node: ast.expr | None, constants: dict[str, ast.expr]) -> Any:
    """A literal, a constant that names one, or a sum or table of those."""
    match node:
        case ast.Name(name) if name in constants:
            return _evaluate(constants[name], constants)
        case ast.Dict(keys, values):
            return {
                _evaluate(key, constants): _evaluate(value, constants)
                for key, value in zip(keys, values, strict=True)
            }
        case ast.BinOp(left, ast.Add(), right):
            return _evaluate(left, constants) + _evaluate(right, constants)
        case None:  # the key of `**other`
            raise ValueError
    return ast.literal_eval(node)


def _is_setup(function: ast.expr) -> bool:
    return getattr(function, "id", None) == "setup" or getattr(function, "attr", None) == "setup"


def _constants(module: ast.Module) -> dict[str, ast.expr]:
    """The names that are assigned at the top level and used once. With a second use, one may be changed."""
    mentions = Counter(node.id for node in ast.walk(module) if isinstance(node, ast.Name))
    found = {}
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                if mentions[name] == 2:
                    found[name] = value
    return found
