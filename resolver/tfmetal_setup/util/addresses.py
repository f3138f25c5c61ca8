"""Addresses in the files that we write, which must hold no secret and must still work.

Nothing tells a token from a word, so a part of an address is written only where a token cannot be. Any other
part becomes `${NAME}`, which pip and uv fill in from the environment.

    a login           is dropped; it belongs in ~/.netrc
    a query           has each value replaced
    an index's path   is replaced whole, unless the server takes only logins, or the user's own `${NAME}`
                      has shown which part is the secret
    a file's path     has that index's part replaced, or what the user typed as a variable; if it came
                      from neither an index nor a line that this tool read, all its folders are replaced
"""

import hashlib
import os
import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from tfmetal_setup.redaction import HIDDEN, PUBLIC_SITE, hide_logins

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_PARTS = re.compile(r"(?P<site>[\w+]+://[^/?#]*)(?P<path>[^?#]*)(?:\?(?P<query>[^#]*))?(?P<fragment>#.*)?")
_INDEX_ENDING = re.compile(r"(/\+?simple|/[^/]*\.html)?/?$")
_PACKAGE_FILE = re.compile(r".+\.(whl|gz|bz2|xz|tgz|zip)")
# The paths of servers that never take a token there: mirrors, devpi, Artifactory, Nexus, GitLab and Azure.
_PLAIN_PATH = re.compile(
    r"(/root)?(/pypi(/web)?)?(/\+?simple/?|/packages/[0-9a-f]{2}/.*)"
    r"|((/artifactory)?/api/pypi|/repository|/api/v4/(projects|groups)|(/[^/]+){0,2}/_packaging)/.*"
)
_PLAIN_SITE = re.compile(r".*\.(amazonaws\.com|pkg\.dev)")
_WORD = re.compile(r"[A-Za-z]?[a-z]{0,15}\d{0,4}|\d{1,8}[a-z]{0,3}|[A-Z]{1,6}|([A-Z][a-z]{2,}){2,3}")
_SECRET_NAME = re.compile("[A-Z0-9_]*(TOKEN|SECRET|PASS|KEY|AUTH|CRED|SIG)[A-Z0-9_]*")

# Each address that `expand` has filled in during this run, with the way that the user wrote it.
_as_typed: dict[str, str] = {}


def expand(text: str) -> str:
    """Fill in each ${NAME} that is set, as pip does."""

    def filled(part: str) -> str:
        return _VARIABLE.sub(lambda variable: os.environ.get(variable[1], variable[0]), part)

    for typed in re.findall(r"""(?:\b[\w+]{1,20}://|\$\{)[^\s"']+""", text) if "${" in text else ():
        _as_typed[_without_login(filled(typed))] = _without_login(typed)
    return filled(text)


def variables_in(text: str) -> list[str]:
    return list(dict.fromkeys(_VARIABLE.findall(text)))


def clean(text: str) -> str:
    """The text with each address in it as `without_secrets` gives it."""
    return re.sub(r"""[\w+]+://[^\s"']+""", lambda address: without_secrets(address[0]), text)


def of_files(typed: str) -> dict[str, str]:
    """Each address of a file in what a user typed, as it may be written, by the file's name."""
    found = re.findall(r"""https?://[^\s"'#]+""", clean(typed))
    return {address.partition("?")[0].rpartition("/")[2]: address for address in found}


def without_secrets(address: str, indexes: Iterable[str] = (), *, is_typed: bool = True) -> str:
    """An index's or a file's address as it may be written. `indexes` are those that may have listed it."""
    parts = _PARTS.fullmatch(_without_login(address))
    if not parts or not re.match(r"(\w+\+)?(https?|ssh)://", address, re.IGNORECASE):
        return address
    typed = _PARTS.fullmatch(_as_typed.get(parts[0], parts[0]))  # None if a variable held its server too
    site, path, query = parts["site"], (typed or parts)["path"], (typed or parts)["query"] or ""
    folders, _, last = path.rpartition("/")
    is_hidden = not (typed and is_typed) and bool(_PACKAGE_FILE.fullmatch(last)) and not _is_plain(site, path)
    for index in indexes:
        real, written = (_folder(each) for each in (_without_login(index), without_secrets(index)))
        if real != written and path.startswith(f"{real}/"):
            path = written + path.removeprefix(real)
        elif real != written and set(real[1:].split("/")) & set(path.split("/")):
            is_hidden = True
    if is_hidden and folders:
        path = f"/{_variable_for(folders[1:])}/{last}"

    settings = []
    for setting in filter(None, query.split("&")):
        key, equals, value = setting.partition("=") if "=" in setting else ("", "", setting)
        is_plain = value in ("", "true", "false", "0", "1") or variables_in(value)
        settings.append(setting if is_plain else key + equals + _variable_for(value))
    query = "?" + "&".join(settings) if settings else ""
    return site + _path(site, path) + query + (parts["fragment"] or "")


def is_same(first: str, second: str) -> bool:
    """Whether two addresses differ in nothing but their secrets. Either may be as it was written."""

    def stands_for(written: str, address: str) -> bool:
        pattern = "[^/]+".join(map(re.escape, _VARIABLE.split(written)[::2]))
        return "${TFMETAL_SECRET_" not in written and bool(re.fullmatch(pattern, address))

    one, other = (_without_login(each).rstrip("/") for each in (first, second))
    return stands_for(one, other) or stands_for(other, one) or without_secrets(one) == without_secrets(other)


def is_named_in(settings: str, address: str) -> bool:
    """Whether a file's text has the address, with any login."""
    return address.rstrip("/").partition("://")[2] in settings


def is_public_index(address: str) -> bool:
    return (urlsplit(address).hostname or "").split(".") in (["pypi", "org"], ["pypi", "python", "org"])


def _without_login(address: str) -> str:
    if re.match(r"(\w+\+)?ssh://[\w.-]+@", address):  # ssh's user, such as git@, is no secret
        return address
    return hide_logins(address).replace(f"{HIDDEN}@", "")


def _is_plain(site: str, path: str) -> bool:
    """Whether the server takes no token in a path. git takes only logins."""
    scheme, _, host = site.partition("://")
    is_known_site = PUBLIC_SITE.fullmatch(host) or _PLAIN_SITE.fullmatch(host)
    return bool("+" in scheme or is_known_site or _PLAIN_PATH.fullmatch(path))


def _path(site: str, path: str) -> str:
    if _is_plain(site, path):
        return path
    *folders, last = path.split("/")
    is_file = _PACKAGE_FILE.fullmatch(last)
    if not (is_file or variables_in(path)):
        folder = _folder(site + path)
        return path.replace(folder, f"/{_variable_for(folder[1:])}", 1) if folder else path

    # The rest is as the user typed it, or as their index lists it. What looks like a token still goes.
    secrets = {value for name, value in os.environ.items() if value and _SECRET_NAME.fullmatch(name)}
    written = [_variable_for(each) if each in secrets or _looks_random(each) else each for each in folders]
    return "/".join([*written, last])


def _folder(index: str) -> str:
    """An index's path, up to its /simple."""
    parts = _PARTS.fullmatch(index)
    return _INDEX_ENDING.sub("", parts["path"], count=1) if parts else ""


def _looks_random(text: str) -> bool:
    pieces = re.split(r"%[0-9A-Fa-f]{2}|[^A-Za-z0-9]+", _VARIABLE.sub("", text))
    return any(len(piece) >= 6 and not _WORD.fullmatch(piece) for piece in pieces)


def _variable_for(secret: str) -> str:
    """A variable that holds it or else a new one, whose ending tells two indexes on one server apart."""
    for name, value in sorted(os.environ.items()):
        if value == secret and _SECRET_NAME.fullmatch(name):
            return f"${{{name}}}"
    return f"${{TFMETAL_SECRET_{hashlib.sha256(secret.encode()).hexdigest()[:4].upper()}}}"
