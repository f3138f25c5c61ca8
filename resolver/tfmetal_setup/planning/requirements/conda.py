"""conda's environment.yml."""

import itertools
from pathlib import Path

import yaml

from tfmetal_setup.planning.requirements import matchspec, pip
from tfmetal_setup.planning.requirements.collector import Collector, Place
from tfmetal_setup.util import addresses, schema

MAX_LINES = 20_000

# mamba's way to name a package for some systems only.
_SELECTORS = {
    "sel(osx)": "sys_platform == 'darwin'",
    "sel(linux)": "sys_platform == 'linux'",
    "sel(win)": "sys_platform == 'win32'",
    "sel(unix)": "os_name == 'posix'",
}


def read(collector: Collector, file: Path) -> None:
    place = Place.of(file)
    lines = collector.wanted.lines
    start = len(lines)
    sections = _sections(file)
    if isinstance(channels := sections.get("channels"), yaml.SequenceNode):
        matchspec.note_channels(collector, map(_text, _entries(channels)), place)

    # An alias repeats a node, so a small file could otherwise list millions of entries.
    pip_lists: dict[yaml.Node, list[yaml.Node]] = {}
    for entry in _entries(sections["dependencies"]):
        here = _place_of(entry, place)
        if isinstance(entry, yaml.ScalarNode):
            if entry.value:
                matchspec.add(collector, entry.value, here)
            continue
        with collector.checking("dependencies", here):
            for key, value in _items(entry).items():
                if key == "pip":
                    if value not in pip_lists:
                        pip_lists[value] = _entries(value)
                elif key in _SELECTORS:
                    matchspec.add(collector, _text(value), here, _SELECTORS[key])
                else:
                    raise ValueError(f"expected a package or a pip: list, found {key}:")
    from_conda = lines[start:]
    del lines[start:]

    for entry in dict.fromkeys(itertools.chain(*pip_lists.values())):
        here = _place_of(entry, place)
        with collector.checking("pip", here):
            if text := _text(entry).strip():
                pip.read_line(collector, addresses.expand(text), here)
    from_pip = {line.name: line for line in lines[start:] if line.versions or line.url}

    # conda runs pip last, so where both lists give a version, pip's is the one that ends up installed.
    kept = []
    for line in from_conda:
        later = from_pip.get(line.name)
        if later and not later.marker:
            collector.wanted.changes.append(f"{line}: replaced by {later}")
        else:
            kept.append(line)
    lines[start:start] = kept


def _sections(file: Path) -> dict[str, yaml.Node]:
    text = schema.read_text(file)
    if text.count("\n") > MAX_LINES:
        raise ValueError(f"it is over the limit of {MAX_LINES:,} lines")
    try:
        # Nodes keep their line numbers, and keep 3.10 from becoming the number 3.1.
        document = schema.parse(lambda text: yaml.compose(text, yaml.BaseLoader), text)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"it is not valid YAML{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"it is not valid YAML: {error}") from None
    sections = _items(document) if isinstance(document, yaml.MappingNode) else {}
    if "dependencies" not in sections:
        raise ValueError("it has no `dependencies:` list, so it is not a conda environment")
    return sections


def _items(node: yaml.Node) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        raise ValueError("expected a package or a pip: list")
    return {_text(key): value for key, value in node.value}


def _entries(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.SequenceNode):
        return list(dict.fromkeys(node.value))
    if node.value == "":
        return []
    raise ValueError(f"expected a list at line {node.start_mark.line + 1}, with `- ` before each package")


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError(f"expected text at line {node.start_mark.line + 1}")
    return str(node.value)


def _place_of(node: yaml.Node, file: Place) -> Place:
    return file.at_line(node.start_mark.line + 1)
