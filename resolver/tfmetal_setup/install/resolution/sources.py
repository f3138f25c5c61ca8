"""Where packages may come from, beside the user's main index. A source is an option line, as pip reads it."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from tfmetal_setup.redaction import PUBLIC_SITE
from tfmetal_setup.util import addresses

MAIN = ""  # the origin of a package from the main index
EXTRA_VARIABLES = ("UV_INDEX", "UV_EXTRA_INDEX_URL")
_PLACES = ("--index-url", "--extra-index-url", "--find-links")


def in_uv_variables() -> list[dict[str, str]]:
    """The extra indexes in uv's variables, each as a table of its settings. A login may go by the name."""
    indexes = []
    for entry in " ".join(os.environ.get(name, "") for name in EXTRA_VARIABLES).split():
        name, location = re.findall(r"^(?:([\w.-]+)=)?(.*)", entry)[0]
        indexes.append({"url": url_of(location)} | ({"name": name} if name else {}))
    return indexes


def url_of(location: str, folder: str | Path = ".") -> str:
    """An address as it is, or a path from this folder as an address."""
    return location if "://" in location else Path(os.path.abspath(Path(folder, location))).as_uri()


def is_place(source: str) -> bool:
    return source.startswith(_PLACES)


def is_folder(source: str) -> bool:
    """Whether it lists files, as a folder or a page does, and is no index."""
    return source.startswith("--find-links")


def address_of(source: str) -> str:
    return source.partition(" ")[2]


def matching(address: str, places: Iterable[str]) -> str | None:
    """The place at this address, whatever its secrets are now."""
    return next((each for each in places if addresses.is_same(address_of(each), address)), None)


def reach(origin: str, places: Iterable[str]) -> str | None:
    """A recorded origin with its secrets put back. None if a token in it is nowhere to be found."""
    source = matching(address_of(origin), places) or addresses.expand(origin)
    return None if addresses.variables_in(source) else source


def only(source: str, others: Iterable[str]) -> tuple[str, ...]:
    """The sources for asking this place alone."""
    flags = [other for other in others if not is_place(other)]
    if is_folder(source):
        return ("--no-index", source, *flags)
    return (f"--index-url {address_of(source)}", *flags)


def options(sources: Sequence[str], strategy: str = "unsafe-first-match") -> list[str]:
    """The arguments for these option lines. By default uv tries the places in order until one fits."""
    arguments = ["--index-strategy", strategy] if any(map(is_extra, sources)) else []
    for source in sources:
        if source.startswith("--trusted-host "):  # uv ignores it in a file
            arguments.append(f"--allow-insecure-host={address_of(source)}")
    return arguments


def variables(sources: Sequence[str]) -> dict[str, str]:
    """To pip, a file's --index-url beats the user's settings. To uv it does not, so it is set as one."""
    main = main_index(sources)
    return {"UV_DEFAULT_INDEX": main} if main else {}


def asked_first(index: str) -> dict[str, str]:
    """The variable that puts this index before those in uv's own settings."""
    return {"UV_INDEX": " ".join([address_of(index), *os.environ.get("UV_INDEX", "").split()])}


def main_index(sources: Iterable[str]) -> str:
    """The address of the last --index-url, if there is one."""
    main_indexes = [address_of(source) for source in sources if source.startswith("--index-url ")]
    return main_indexes[-1] if main_indexes else ""


def with_public_last(sources: tuple[str, ...], users_main: str) -> tuple[str, ...]:
    """Anyone may take a name on the public index, so where that is listed, every other becomes an extra."""
    public = [each for each in filter(is_place, sources) if addresses.is_public_index(address_of(each))]
    if not public:
        return sources
    ordered = [as_extra(each) for each in sources if each not in public]
    if not addresses.is_public_index(users_main):
        ordered += [f"--extra-index-url {users_main}", f"--index-url {address_of(public[0])}"]
    return tuple(dict.fromkeys(ordered))


def is_extra(source: str) -> bool:
    """Whether it is a place beside the main index."""
    return source.startswith(("--extra-index-url", "--find-links"))


def may_be_private(source: str) -> bool:
    """False for the main index, and for a vendor's public one, such as PyTorch's."""
    return is_extra(source) and not PUBLIC_SITE.fullmatch(urlsplit(address_of(source)).hostname or "")


def as_extra(source: str) -> str:
    return re.sub(r"^--index-url", "--extra-index-url", source)
