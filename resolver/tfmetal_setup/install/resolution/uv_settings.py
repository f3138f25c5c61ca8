"""uv's own settings, and scratch ones for what a requirements file cannot say about places."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import tomlkit

from tfmetal_setup.install import mirror
from tfmetal_setup.install.resolution import sources
from tfmetal_setup.util import schema
from tfmetal_setup.util.files import write_lines


def places_in(printed: str) -> tuple[str, ...]:
    """The places in the settings that uv has printed, each with its full address."""
    return tuple(map(_in_full, filter(sources.is_place, printed.splitlines())))


def _in_full(place: str) -> str:
    """uv prints a path as it was written, and a folder of wheels that is set as an index like any index."""
    option, _, location = place.partition(" ")
    if "://" in location and not location.startswith("file://"):
        return place
    path = unquote(location.removeprefix("file://")) if "://" in location else location
    beside_settings = (file.parent / path for file in mirror.uv_files())
    folder = next(filter(os.path.isdir, beside_settings), Path(path))
    if option == "--extra-index-url" and any(folder.glob("*.whl")):
        option = "--find-links"
    return f"{option} {sources.url_of(str(folder))}"


def asking_first(places: Sequence[str], scratch: Path) -> dict[str, str]:
    """Variables that put these places before every other, even those in uv's own settings."""
    if not places:
        return {}
    indexes = [*map(_as_index, places), *sources.in_uv_variables()]
    variables = dict.fromkeys(sources.EXTRA_VARIABLES, "")
    only_file = mirror.only_config_file()
    if only_file is None:
        return variables | {"UV_PROJECT": str(_write_project(scratch / "places", {"index": indexes}).parent)}

    settings = _read_for_a_copy(only_file)
    settings["index"] = [*indexes, *settings.get("index", ())]
    return variables | {"UV_CONFIG_FILE": str(write_lines(scratch / "uv.toml", [tomlkit.dumps(settings)]))}


def tying(tied: Mapping[str, str], scratch: Path) -> list[str]:
    """Options that require each package from its one source. Only a project can say that to uv."""
    indexes = {}
    for number, source in enumerate(set(tied.values())):
        indexes[source] = {"name": f"tied-{number}", **_as_index(source), "explicit": True}
    ties = {name: {"index": indexes[source]["name"]} for name, source in tied.items()}
    project = _write_project(scratch / "tied", {"sources": ties, "index": list(indexes.values())}, tied)
    return ["--group", f"{project}:tied"]


def _as_index(place: str) -> dict[str, str]:
    url = sources.url_of(sources.address_of(place))
    return {"url": url, "format": "flat" if sources.is_folder(place) else "simple"}


def _read_for_a_copy(file: Path) -> dict[str, Any]:
    """A place's path is relative to the file that names it."""
    absolute = functools.partial(sources.url_of, folder=file.parent)
    settings = schema.read_toml(file)
    for table in (settings, settings.get("pip", {}), *settings.get("index", ())):
        for key in table.keys() & {"url", "index-url"}:
            table[key] = absolute(table[key])
        for key in table.keys() & {"find-links", "extra-index-url"}:
            table[key] = list(map(absolute, table[key]))
    return settings


def _write_project(folder: Path, settings: dict[str, object], group: Iterable[str] = ()) -> Path:
    """A workspace of its own, so that no project above the scratch folder has a say."""
    tool = {"uv": settings | {"workspace": {}}}
    folder.mkdir(exist_ok=True)
    text = tomlkit.dumps({"dependency-groups": {folder.name: list(group)}, "tool": tool})
    return write_lines(folder / "pyproject.toml", [text])
