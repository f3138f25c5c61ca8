"""Carry pip's indexes over to uv, which does not read pip's settings."""

import configparser
import os
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tfmetal_setup.util import schema

_UV_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL")
_UV_INDEX_KEYS = {"index", "index-url", "no-index"}
_SYSTEM_FOLDERS = (Path("/etc/xdg/pip"), Path("/etc"), Path("/Library/Application Support/pip"))
_UV_VARIABLE_FOR = {
    "index-url": "UV_DEFAULT_INDEX",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "proxy": "ALL_PROXY",
}


def from_pip() -> dict[str, str]:
    """Variables that send uv to pip's main index. Empty if uv has an index of its own."""
    if _uv_has_an_index():
        return {}
    settings = _pip_settings()
    variables = {}
    for key, variable in _UV_VARIABLE_FOR.items():
        if values := settings.get(key, "").split():
            variables[variable] = " ".join(values)
    return variables


def extra_sources() -> list[str]:
    """pip's other indexes and folders of wheels, as option lines. The lock never uses them."""
    settings = _pip_settings()
    lines = []
    for key in ("extra-index-url", "find-links"):
        addresses = filter(None, map(_reachable, settings.get(key, "").split()))
        lines += [f"--{key} {address}" for address in addresses]
    if lines:
        lines += [f"--trusted-host {host}" for host in settings.get("trusted-host", "").split()]
    return lines


def only_config_file() -> Path | None:
    """The file that uv reads in place of all others, a project's included, if its variables say so."""
    if named := os.environ.get("UV_CONFIG_FILE"):
        return Path(named)
    is_off = os.environ.get("UV_NO_CONFIG", "").lower() in ("1", "true", "t", "yes", "y", "on")
    return Path(os.devnull) if is_off else None


def _reachable(location: str) -> str:
    """The location as an address. Empty for a folder that is not there: pip skips it, and uv would fail."""
    if location.startswith("file:"):
        path = unquote(urlsplit(location).path)
    elif "://" in location:
        return location
    else:
        path = os.path.expanduser(location)
    return Path(path).resolve().as_uri() if os.path.exists(path) else ""


def _uv_has_an_index() -> bool:
    if any(os.environ.get(name) for name in _UV_INDEX_VARIABLES):
        return True
    return any(_names_an_index(file) for file in uv_files())


def uv_files() -> list[Path]:
    if only := only_config_file():
        return [only]
    folders = (_config_home(), Path("/etc/xdg"), Path("/etc"))
    return [folder / "uv/uv.toml" for folder in folders]


def _names_an_index(file: Path) -> bool:
    try:
        settings = schema.read_toml(file)
        for_pip_commands = schema.load(dict, settings.get("pip", {}))
    except (OSError, ValueError):  # uv reports its own bad files
        return False
    return not _UV_INDEX_KEYS.isdisjoint([*settings, *for_pip_commands])


def _pip_settings() -> dict[str, str]:
    """pip's settings for `install`. Later files beat earlier ones, and variables beat them all."""
    parser = configparser.RawConfigParser()
    try:
        parser.read(_pip_files(), encoding="utf-8-sig")
    except (configparser.Error, ValueError):  # pip itself refuses to run with such a file
        parser.clear()

    items: list[tuple[str, str]] = []
    for section in ("global", "install"):
        if section in parser:
            items += parser.items(section)
    for name, value in os.environ.items():
        if name.startswith("PIP_") and value:
            items.append((name.removeprefix("PIP_").lower(), value))
    return {key.replace("_", "-"): value for key, value in items}


def _pip_files() -> list[Path]:
    """See https://pip.pypa.io/en/stable/topics/configuration/#location"""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    files = [folder / "pip.conf" for folder in _SYSTEM_FOLDERS]
    if os.path.exists(named):  # it takes the place of the user's own
        return [*files, Path(named)]
    home = Path.home()
    user_folders = [home / ".pip", _config_home() / "pip", home / "Library/Application Support/pip"]
    return files + [folder / "pip.conf" for folder in user_folders]


def _config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
