"""Hide the secrets that addresses can hold. Every log record and every error passes through `redact`."""

import re
import reprlib

HIDDEN = "****"

# A password is often typed without escaping, so it may hold a slash or an @. Digits there are a port.
_USER_AND_PASSWORD = re.compile(r"(?<=://)[^\s/:@\[]{0,500}:(?!\d*(?:[/\s]|$))\S{0,4000}@(?=[\w\[])")
_USER = re.compile(r"(?<=://)[^\s/]{1,4000}@")
_CUT_OFF_PASSWORD = re.compile(r"(?<=://)[\w.%+-]{1,500}:(?!\d*(?:\W|$))[^\s/@]+")
_WEB_ADDRESS = re.compile(
    r"""(?P<scheme>(?:\b(?:git|hg|svn|bzr)\+)?https?://)
        (?P<host>[^\s/?#`'"<>]+)
        (?P<path>[^\s?#`'"<>)]*)
        (?P<query>\?[^\s#`'"<>)]+)?""",
    re.VERBOSE | re.IGNORECASE,
)

# Sites that our own messages and TensorFlow's link to, or that publish wheels. None takes a token in a path.
PUBLIC_SITE = re.compile(
    r"(.+\.)?((github|apple|googleapis|nvidia)\.com|(tensorflow|python|pytorch)\.org|(keras|github)\.io"
    r"|astral\.sh|huggingface\.co)"
)
# After /simple comes at most a package's name.
_INDEX_PAGE = re.compile(r"/\+?simple(/[a-z]{1,20}\d{0,3}[a-z]{0,9}(-[a-z\d]{1,20}){0,8})?/?[.,:;]*$")
_FILE_NAME = re.compile(r".+\.(whl|gz|bz2|xz|tgz|zip|git|txt|toml|html|metadata)\b.*")


def redact(text: str) -> str:
    """Hide each address's user, password and query, and the folders of its path."""
    if "://" not in text:
        return text
    text = _CUT_OFF_PASSWORD.sub(HIDDEN, hide_logins(text))
    return _WEB_ADDRESS.sub(_redact_address, text)


def hide_logins(text: str) -> str:
    return _USER.sub(f"{HIDDEN}@", _USER_AND_PASSWORD.sub(f"{HIDDEN}@", text))


class _Brief(reprlib.Repr):
    def repr_str(self, x: str, level: int) -> str:
        return super().repr_str(redact(x), level)  # once shortened, an address may not look like one


def brief(value: object) -> str:
    """A bad value for a message, however large or deeply nested it is."""
    shortener = _Brief()
    shortener.maxstring = 80
    try:
        return shortener.repr(value)
    except ValueError:  # a number too long to print
        return f"a very large {type(value).__name__}"


def _redact_address(address: re.Match[str]) -> str:
    scheme, host, path = address["scheme"], address["host"], address["path"]
    is_repository = "+" in scheme
    is_public = PUBLIC_SITE.fullmatch(host.rpartition("@")[2])
    if not is_repository and not is_public:
        path = _redact_path(path)
    query = f"?{HIDDEN}" if address["query"] else ""
    return f"{scheme}{host}{path}{query}"


def _redact_path(path: str) -> str:
    """Hosted indexes put the token in the path, at no fixed place, and it may look like any word."""
    folder, _, last = path.rpartition("/")
    if index := _INDEX_PAGE.search(path):
        folder = path[: index.start()]
    elif not _FILE_NAME.fullmatch(last):
        folder = path.rstrip("/.,:;")
    return path.replace(folder, f"/{HIDDEN}", 1) if folder else path
