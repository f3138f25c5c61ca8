"""Find the commands in the product's messages: in its source, in its catalogue of faults, or as printed."""

import ast
import re
from dataclasses import dataclass

from support import ROOT
from tfmetal_setup.cli.tool import tool
from tfmetal_setup.faults import catalogue, rules

_GUARDS = r"(?:'.*'|\S+) -m tfmetal_guard "
_PROGRAMS = "tfmetal-setup|uv|pip|python|conda|poetry|pipenv|source|cat|export|brew|chflags|open|kill"
_START = rf"(?:[A-Z_]+=\S+ )?(?:(?:{_PROGRAMS}) |{_GUARDS})"
# A command stands in backticks, or ends its line after a colon, the word "run" or an indent.
_COMMAND = re.compile(rf"`({_START}[^`]*)`|(?::\s+|\brun |^  +)({_START}.*)$", re.MULTILINE)
# In the source it may also be a string or a list of its own, which is put into a message later.
_ALONE = re.compile(rf"tfmetal-setup (?:{'|'.join(tool.commands)}) |{{}} -m tfmetal_guard ")


def commands_in(text):
    if _ALONE.match(text):
        return [text]
    return [quoted or trailing for quoted, trailing in _COMMAND.findall(text)]


@dataclass(frozen=True)
class Hint:
    """A message with a command. In the source, {} stands for a value that is put in at run time."""

    place: str
    text: str

    def is_followed(self, followed):
        """Whether each of its commands is among those that were run from a message with its words."""
        run = [command for printed, command in followed if _pattern(self.text.strip()).search(printed)]
        return all(any(map(_pattern(command).fullmatch, run)) for command in commands_in(self.text))


def _pattern(text):
    return re.compile(".*".join(map(re.escape, re.split(r" ?{\w*}", text))))


def in_source():
    hints = []
    for file in sorted([*ROOT.glob("resolver/**/*.py"), *ROOT.glob("guard/**/*.py")]):
        for line, text in _strings(ast.parse(file.read_bytes())):
            if commands_in(text):
                hints.append(Hint(f"{file.relative_to(ROOT)}:{line}", text))
    return hints


def in_catalogue():
    hints = [Hint(rule.fault, rule.fix) for rule in rules()]
    for fault in catalogue().values():
        hints += [Hint(fault.id, advice.fix) for advice in (fault, *fault.patterns)]
    return [hint for hint in hints if commands_in(hint.text)]


def _strings(node):
    """Every string and every list of a command's words, but for docstrings and the texts of --help."""
    if isinstance(node, ast.JoinedStr | ast.Constant):
        yield node.lineno, _text(node)
    elif isinstance(node, ast.List) and node.elts and _text(node.elts[0]) == "tfmetal-setup":
        yield node.lineno, " ".join(map(_text, node.elts))
    elif not _is_documentation(node):
        for child in ast.iter_child_nodes(node):
            yield from _strings(child)


def _is_documentation(node):
    if isinstance(node, ast.keyword):
        return node.arg in ("help", "epilog")
    if isinstance(node, ast.FunctionDef):
        return node.name == "examples"
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _text(node):
    if isinstance(node, ast.JoinedStr):
        return "".join(map(_text, node.values))
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else "{}"
