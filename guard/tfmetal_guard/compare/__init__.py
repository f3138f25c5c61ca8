"""Is this Keras model right on the GPU, and is it faster there?

    %load_ext tfmetal_guard.compare    # in a notebook: compare each model in the cells that follow

    from tfmetal_guard.compare import compare
    print(compare(model, (x[:32], y[:32])))

From the outside in:

    command, processes, undo           run the user's file in a child process, end it, and put its files back
    script, journal, notebook, saved   what runs in that process
    watching, loops, calls, batch      find a model's step and a batch for it
    session                            one comparison, which the remaining modules serve

TensorFlow is imported only once there is a step, since a script may set variables that decide how it loads.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

from .result import Difference, Result

__all__ = ["Difference", "Result", "compare", "watch"]


def compare(
    model: Any, batch: Any, *, loss: Callable[..., Any] | None = None, optimizer: Any = None
) -> Result:
    """Run `model` on one batch on the CPU and the GPU, and compare outputs, gradients and an optimizer step.

    `batch` is `x`, `(x, y)`, `(x, y, sample_weight)` or a dataset or generator of batches. A compiled
    model brings its own loss and optimizer. For a training loop of your own, pass `loss(y, outputs)` and
    `optimizer`. Everything runs on copies: weights, the optimizer and random state stay as they were.

    Put several inputs in a list or a dict. Without a `loss` or a compiled model, a made-up loss is used.
    """
    from .batch import compare_batch

    return compare_batch(model, batch, loss, optimizer)


@functools.lru_cache(maxsize=None)
def watch() -> list[Result]:
    """From now on, compare each model at its first step and print the report. The program runs as it would.

    Returns a list that grows by each result.
    """
    from .watching import Printer, Watcher

    printer = Printer()
    Watcher(printer).start()
    return printer.results


def load_ipython_extension(shell: object) -> None:
    watch()
