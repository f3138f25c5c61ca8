"""What the guard tells the user: a warning, or why it cannot do its job."""

from __future__ import annotations

import contextlib
import logging
import shlex
import sys
from typing import Iterator

from . import GuardError

_logger = logging.getLogger("tfmetal_guard")
_said: dict[str, object] = {}


def say_once(message: str) -> None:
    """Log a warning. The `warnings` module would raise under `-W error`, and many programs silence it."""
    token = object()
    is_first = _said.setdefault(message, token) is token  # one step, so that two threads cannot both win
    if is_first:
        _logger.warning("tfmetal guard: %s", message)


@contextlib.contextmanager
def must_succeed(what: str) -> Iterator[None]:
    """Stop the program if this fails. Hiding the GPU would not do: programs often make it visible again."""
    try:
        yield
    except GuardError:
        raise
    except Exception as error:
        raise GuardError(
            f"tfmetal guard: COULD NOT APPLY {what} ({type(error).__name__}: {error}). "
            "The import was stopped, because results on the GPU could be wrong. "
            f"Run `tfmetal-setup doctor {shlex.quote(sys.prefix)} --fix`, "
            "or set TFMETAL_DEVICE=cpu to run on the CPU."
        ) from error


@contextlib.contextmanager
def may_fail(what: str) -> Iterator[None]:
    """Go on without this if it fails. The results are the same, so a debug message is enough."""
    try:
        yield
    except Exception:
        _logger.debug("tfmetal guard: going on without %s", what, exc_info=True)
