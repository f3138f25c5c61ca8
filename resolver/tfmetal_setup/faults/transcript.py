"""Search a log for phrases, however a terminal coloured, boxed or wrapped them.

Both log and phrase are squeezed first: folded to lower case, and stripped of white space, control
characters, box drawing and all else outside ASCII. A line that was wrapped then equals one that was not.
"""

import bisect
import functools
import itertools
import re
import string
from collections.abc import Iterable

from tfmetal_setup.faults import Phrases
from tfmetal_setup.redaction import redact

Span = tuple[int, int]  # counts squeezed characters

_GAP = 120  # how far " ... " reaches, in squeezed characters
_MARGIN = 200  # how much of a long line is quoted on each side of a phrase
_REACH = 8000  # how much text `surroundings` gives on each side
_BLOCK = 1 << 16
_WORD = 8  # bytes
_SHORT_LOG = 5_000  # is searched sooner than its words are looked up

# A terminal's escape sequences: colours and cursor moves, window titles, and the short ones.
_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b\n]*+|[ -/]*+[0-~])")
# VS Code, JupyterLab and Colab turn each path and line number of a copied traceback into a link.
_EDITOR_LINK = re.compile(rb"\[([^\[\]\n]{1,400})\]\((?:https?:|file:|vscode-)[^\s)]{0,800}\)")
# IPython shows the source around the line that ran, which may hold messages that were never printed.
_NUMBERED_LINES = rb"(?:^ {1,8}+(?:\d++|\(\.\.\.\))(?: .*+)?\r?\n){0,20}+"
_SOURCE_LISTING = re.compile(rb"(?m)%b(?P<ran>^-++> \d++ .*+\n)%b" % (_NUMBERED_LINES, _NUMBERED_LINES))
_CURLY_QUOTES = re.compile(rb"\xe2\x80[\x98\x99\x9c\x9d]")
# About a block of text, ending where it cuts no escape sequence in two.
_PIECE = re.compile(rb"(?s).{1,%d}[^\x1b\n]{0,%d}" % (_BLOCK, _BLOCK))
_FOLD = bytes.maketrans(f'{string.ascii_uppercase}"`'.encode(), f"{string.ascii_lowercase}''".encode())
_LAYOUT = bytes([*range(33), *b"|#>\\", *range(127, 256)])
_BORDER = re.compile(r"^ *+[│|] *+|(?<! ) *+[│|]$")
_SPACE = re.compile(r"[^\S ]")
_LINE_END = re.compile(rb"[\r\n]")


class Transcript:
    """A log, ready to be searched for any of `phrases`."""

    def __init__(self, log: bytes, phrases: Phrases) -> None:
        # Piece by piece, because a substitution holds a hundred bytes for each of its matches.
        self._text = b"".join(_plain(piece[0]) for piece in _PIECE.finditer(log))
        self.squeezed = _squeeze(self._text)
        # One pass over the log's words rules out most phrases, which saves a pass for each.
        self._words = _words_in(phrases).intersection(_words(self.squeezed))
        self._found: dict[str, Span | None] = {}

    def find(self, phrases: Iterable[str]) -> Span | None:
        """Where the first of `phrases` that the log holds is."""
        for phrase in phrases:
            if phrase not in self._found:
                self._found[phrase] = self._search(phrase)
            if self._found[phrase]:
                return self._found[phrase]
        return None

    def mentions(self, text: str) -> bool:
        """Whether the log holds a text that need not be among its phrases."""
        return _squeeze(text.encode(errors="replace")) in self.squeezed

    def spelling(self, span: Span) -> str:
        """The squeezed characters of `span`, in their own case."""
        return self.excerpt(span).translate(None, _LAYOUT).decode()

    def excerpt(self, span: Span) -> bytes:
        """The text of `span` as it was laid out."""
        start, end = self._offsets(span)
        return self._text[start:end]

    def surroundings(self, span: Span) -> tuple[str, str]:
        """The text before and after the start of `span`, joined as if each line had been wrapped."""
        at = self._offset(span[0])
        return _unwrap(self._text[max(0, at - _REACH) : at]), _unwrap(self._text[at : at + _REACH])

    def quote(self, span: Span) -> str:
        """The lines that hold `span`, shortened and safe to print."""
        start, end = self._offsets(span)
        before = _LINE_END.split(self._text[max(0, start - _MARGIN) : start])[-1]
        within = self._text[start : min(end, start + 4 * _MARGIN)]
        after = _LINE_END.split(self._text[end : end + _MARGIN])[0]
        lines = (before + within + after).splitlines()
        words = redact(" ".join(_unwrap(line) for line in lines)).split()
        # A wrap or the margin may cut an address in two, so each word must also survive in the joined text.
        joined = redact("".join(self.surroundings(span)))
        return " ".join(word if word in joined else "****" for word in words)

    def _search(self, phrase: str) -> Span | None:
        head, tail = _halves(phrase)
        if len(self.squeezed) >= _SHORT_LOG and not (self._may_hold(head) and self._may_hold(tail)):
            return None
        start = self.squeezed.find(head)
        while start >= 0:
            tail_start = self.squeezed.find(tail, start + len(head))
            if tail_start < 0:
                return None
            earliest = tail_start - _GAP - len(head)
            if start >= earliest:
                nearest = self.squeezed.rfind(head, start, tail_start)
                return nearest, tail_start + len(tail)
            start = self.squeezed.find(head, earliest)
        return None

    def _may_hold(self, text: bytes) -> bool:
        """Wherever the text stands in the log, the log has its words at one of these shifts."""
        return any(self._words.issuperset(_words(text[shift:])) for shift in range(_WORD))

    def _offsets(self, span: Span) -> tuple[int, int]:
        return self._offset(span[0]), self._offset(span[1] - 1) + 1

    def _offset(self, index: int) -> int:
        """The offset in the text of the squeezed character at `index`."""
        number = bisect.bisect(self._block_starts, index) - 1
        block = self._text[number * _BLOCK : (number + 1) * _BLOCK]
        index -= self._block_starts[number]
        offset = bisect.bisect(range(len(block)), index, key=lambda at: len(_squeeze(block[: at + 1])))
        return number * _BLOCK + offset

    @functools.cached_property
    def _block_starts(self) -> list[int]:
        """Where each block of the text starts in the squeezed text."""
        starts = range(0, len(self._text), _BLOCK)
        sizes = [len(_squeeze(self._text[start : start + _BLOCK])) for start in starts]
        return [0, *itertools.accumulate(sizes)]


def _plain(text: bytes) -> bytes:
    # A traceback that was copied out of a notebook's file, or by VS Code's "Copy Cell Output", is JSON.
    if rb"\u001b[" in text or b'"stack": "' in text:
        text = text.replace(rb"\u001b", b"\x1b").replace(rb"\n", b"\n")
    text = _ESCAPE.sub(b"", text)
    text = _EDITOR_LINK.sub(rb"\1", text)
    if b"-> " in text:  # far quicker than the expression
        text = _SOURCE_LISTING.sub(rb"\g<ran>", text)
    return _CURLY_QUOTES.sub(b"'", text)


def _squeeze(text: bytes) -> bytes:
    return text.translate(_FOLD, _LAYOUT)


@functools.cache
def _halves(phrase: str) -> tuple[bytes, bytes]:
    head, _, tail = phrase.encode().partition(b" ... ")
    return _squeeze(head), _squeeze(tail)


def _words(text: bytes) -> "memoryview[int]":
    """The text cut into words of eight bytes, each read as one number."""
    whole_words = len(text) // _WORD * _WORD
    return memoryview(text)[:whole_words].cast("Q")


@functools.cache
def _words_in(phrases: Phrases) -> frozenset[int]:
    halves = [half for phrase in phrases for half in _halves(phrase)]
    return frozenset().union(*(_words(half[shift:]) for half in halves for shift in range(_WORD)))


def _unwrap(text: bytes) -> str:
    """Join lines with nothing between them, and drop box borders and whatever does not print."""
    lines = (_SPACE.sub(" ", line.decode(errors="ignore")) for line in text.splitlines())
    joined = "".join(_BORDER.sub("", line) for line in lines)
    return joined if joined.isprintable() else "".join(filter(str.isprintable, joined))
