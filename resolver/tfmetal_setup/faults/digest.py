"""Keep what matters of a log of any length, in bounded memory."""

from collections.abc import Iterable

from tfmetal_setup.faults import notebook
from tfmetal_setup.faults.explain import known_phrases
from tfmetal_setup.faults.failure import Failure
from tfmetal_setup.faults.transcript import Transcript

MAX_BYTES = 64_000_000  # of a notebook or a file, which are read whole

_SEGMENT = 2_000_000  # how much is searched at once, and the least of the log's end that is kept whole
_OVERLAP = 100_000  # so that nothing is lost on the edge between two segments
_CONTEXT = 1_000  # squeezed characters on each side of a phrase, for its line and its environment
# Longer than the gap in a phrase, so that the ends of two excerpts cannot form one.
_SEPARATOR = b"\n" + b"-" * 300 + b"\n"


def digest(chunks: Iterable[bytes]) -> bytes:
    """The end of a log, and of the rest its last failure and the first place that has each known phrase.

    A notebook is kept whole, until it is past MAX_BYTES.
    """
    end = bytearray()
    excerpts: dict[str, bytes] = {}
    last_failure = b""
    chunks = iter(chunks)
    for chunk in chunks:
        end += chunk
        if len(end) >= 2 * _SEGMENT and notebook.is_notebook(end):
            while len(end) <= MAX_BYTES and (more := next(chunks, b"")):
                end += more
            return bytes(end)
        while len(end) >= 2 * _SEGMENT:
            text = Transcript(bytes(end[: _SEGMENT + _OVERLAP]), known_phrases())
            del end[:_SEGMENT]
            for phrase in known_phrases():
                if phrase not in excerpts and (span := text.find([phrase])):
                    around = (max(0, span[0] - _CONTEXT), min(span[1] + _CONTEXT, len(text.squeezed)))
                    excerpts[phrase] = text.excerpt(around)[:_OVERLAP]
            failure = Failure(text)
            if failure.last_error or failure.has_traceback:
                last_failure = text.excerpt(failure.span)
    return _SEPARATOR.join(filter(None, [*excerpts.values(), last_failure, bytes(end)]))
