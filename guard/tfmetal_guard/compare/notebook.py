"""Run a notebook's cells in order, without Jupyter. Usage: python -m ...notebook FILE [ARGUMENTS]

Shell lines are skipped, since they install and delete things. So are the magics that only serve Jupyter.
`%cd`, `%env`, `%run` and the code under `%time` run.
"""

from __future__ import annotations

import builtins
import io
import json
import linecache
import os
import re
import runpy
import shlex
import sys
import tokenize
import traceback
import types
from pathlib import Path

from .. import messages
from .errors import describe

_PYTHON_CELL = re.compile(r"%%(time|timeit|capture|prun)\b.*")  # its other lines are ordinary code
_TIMED = re.compile(r"%(?:time|timeit|prun)(?: +-\w+(?: +\d+)?)* +(.+)")
_HONOURED = re.compile(r"%?(cd)\s+(.+)|%(env|set_env|run)\s+(.+)")
_ASSIGNED = re.compile(r"([\w, ]+=)\s*[!%]")
# A shell line, a magic, either of them assigned to a name, a request for help, or a magic without its %.
_NOT_PYTHON = re.compile(
    rf"([!%?]|{_ASSIGNED.pattern}).*|[\w.]+\?\??|"
    r"(pip3?|conda|ls|cd|mkdir|cat|cp|mv|rm|matplotlib) +(?!(if|in|is|and|or|not)\b)([\w'\"~./]|-+[a-z]).*"
)


def read_cells(path: Path) -> list[str]:
    """The source of each code cell. Raises ValueError for a file that is no notebook."""
    try:
        cells = json.loads(path.read_bytes())["cells"]
        return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError("it has no list of cells, as notebooks of format 4 do") from error


def to_python(cell: str) -> tuple[str, list[str]]:
    """The cell as plain Python with the same line numbers, and the commands that were left out."""
    lines = cell.replace("\r\n", "\n").split("\n")
    first = next((number for number, line in enumerate(lines) if line.strip()[:1] not in ("", "#")), 0)
    if lines[first].lstrip().startswith("%%"):
        if not _PYTHON_CELL.fullmatch(lines[first].strip()):
            return "", [lines[first].strip()]
        lines[first] = ""
    if lines[first][:1].isspace():  # Jupyter forgives a cell that is indented as a whole
        margin = lines[first][: -len(lines[first].lstrip())]
        lines = [line[len(margin) :] if line.startswith(margin) else line for line in lines]

    skipped = []
    for number, line in enumerate(lines):
        command = line.strip()
        if not _NOT_PYTHON.fullmatch(command) or not _starts_statement(lines[:number]):
            continue
        indent = line[: line.index(command)]
        following = number + 1
        while command.endswith("\\") and following < len(lines):
            command = command[:-1] + lines[following].strip()
            lines[following] = ""
            following += 1
        if timed := _TIMED.fullmatch(command):
            code = timed[1]
        elif honoured := _HONOURED.fullmatch(command):
            code = f"_magic{tuple(filter(None, honoured.groups()))!r}"
        else:
            assigned = _ASSIGNED.match(command)
            code = f"{assigned[1]} []" if assigned else "pass"
            skipped.append(command)
        lines[number] = indent + code
    return "\n".join(lines), skipped


def _starts_statement(lines_before: list[str]) -> bool:
    """Whether the next line is outside every string and bracket, and continues no other line."""
    source = io.StringIO("".join(f"{line.lstrip()}\n" for line in lines_before))
    try:
        list(tokenize.generate_tokens(source.readline))
    except tokenize.TokenError:
        return False
    return True


def _magic(name: str, argument: str) -> None:
    if name == "cd":
        folder = os.path.expanduser(argument.strip("'\"").replace("\\ ", " "))
        if os.path.isdir(folder):  # Jupyter too goes on without it
            os.chdir(folder)
    elif name == "run":
        sys.argv = shlex.split(argument)
        if sys.argv[0].endswith(".ipynb"):
            run_cells(Path(sys.argv[0]))
        else:
            vars(sys.modules["__main__"]).update(runpy.run_path(sys.argv[0], run_name="__main__"))
    else:
        variable, *value = re.split(r"\s*=\s*|\s+", argument, maxsplit=1)
        if value:
            os.environ[variable] = value[0]


def run_cells(path: Path) -> None:
    for number, cell in enumerate(read_cells(path), start=1):
        name = f"{path.name}, cell {number}"
        source, skipped = to_python(cell)
        for command in skipped:
            print(f"Skipped in cell {number}: {command}", file=sys.stderr)
            messages.send("skipped", command=command)
        # With no time of modification, the source stays in the cache, where AutoGraph and tracebacks look.
        linecache.cache[name] = (len(source), None, [f"{line}\n" for line in source.split("\n")], name)
        try:
            exec(compile(source, name, "exec", dont_inherit=True), vars(sys.modules["__main__"]))
        except Exception as error:
            frames = error.__traceback__ and error.__traceback__.tb_next  # without our own
            traceback.print_exception(type(error), error, frames)
            messages.send("exception", exception=f"in cell {number}, {describe(error)}")
            sys.exit(1)


def main() -> None:
    del sys.argv[0]
    vars(builtins).update(display=print, _magic=_magic)
    sys.modules[f"{__package__}.notebook"] = sys.modules["__main__"]  # which must stay alive
    sys.modules["__main__"] = types.ModuleType("__main__")
    sys.path.insert(0, "")  # as in Jupyter, imports follow %cd
    run_cells(Path(sys.argv[0]))


if __name__ == "__main__":
    main()
