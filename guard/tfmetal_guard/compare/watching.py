"""Find each model's first step as a program runs, and compare it.

This module finds those of fit, evaluate and predict. `loops` finds those of a program's own training loop.

A model is compared at its first step, again when it first trains, and again when its number of trainable
weights changes. One that makes its weights in `fit` is compared just after that step.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import sysconfig
import threading
import traceback
import weakref
from typing import Any, Callable, Iterator

from .. import importing
from . import hooks
from .errors import ModelError, describe, gist
from .result import Result

_METHODS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")
_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


class Listener:
    """Hears of each comparison, and lets the program go on."""

    stops_program = False

    def announce(self, stage: str) -> None:
        """The comparison has reached this stage. It is empty while the program's own code runs."""

    def report(self, result: Result) -> None:
        raise NotImplementedError

    def fail(self, result: Result, error: BaseException) -> None:
        """The comparison raised. If the model is at fault, the program is about to find that out itself."""
        cause = error.__cause__ if isinstance(error, ModelError) else error
        result.reason = f"The step could not be compared. {gist(cause) or describe(error)}"
        self.report(result)


class Printer(Listener):
    def __init__(self) -> None:
        self.results: list[Result] = []

    def report(self, result: Result) -> None:
        self.results.append(result)
        print(f"\n{result}", flush=True)


class Watcher:
    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self._lock = threading.RLock()  # a comparison replaces parts of Keras, for all threads
        self._thread = threading.local()
        # For each model: how many weights it trained when it was last compared, or None if it only ran.
        self._compared: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()

    def start(self) -> None:
        for kind in ("train", "test", "predict"):
            maker = functools.partial(self._make_function, kind)
            hooks.replace_on_import(hooks.TRAINERS, f"make_{kind}_function", maker)
        importing.when_loaded("tensorflow", self._watch_loops)

    def _watch_loops(self, tensorflow: Any) -> None:
        if hasattr(tensorflow, "GradientTape"):  # and not a user's own tensorflow.py
            from .loops import LoopWatcher

            LoopWatcher(self).start()

    @property
    def is_paused(self) -> bool:
        return getattr(self._thread, "is_paused", False)

    @contextlib.contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        """Take nothing that this thread does in the block for a step."""
        was_paused, self._thread.is_paused = self.is_paused, is_paused
        try:
            yield
        finally:
            self._thread.is_paused = was_paused

    def compare(self, name: str, call: str, comparison: Callable[[], Result]) -> None:
        """Run `comparison`, and tell the listener how it went."""
        location = _location()
        with self._lock, self.paused():
            try:
                result = comparison()
            except Exception as error:
                self.listener.fail(Result(name, call=call, location=location), error)
            else:
                result.call, result.location = call, location
                self.listener.report(result)

    def _make_function(
        self, kind: str, original: Callable[..., Any], model: Any, *args: Any, **kw: Any
    ) -> Any:
        """Keras itself reads the data, and hands its batches to the function that this makes."""
        made = original(model, *args, **kw)
        attribute = f"{kind}_function"
        function = getattr(model, attribute)
        if self.is_paused or hasattr(function, "is_first_step") or not self._is_new(model, kind):
            return made

        def first_step(batches: Any) -> Any:
            setattr(model, attribute, function)
            return self._first_step(model, kind, function, batches)

        vars(first_step)["is_first_step"] = True
        setattr(model, attribute, first_step)
        return first_step

    def _is_new(self, model: Any, kind: str) -> bool:
        """Training covers predicting. It is new again once other layers are trained, as in fine-tuning."""
        if model not in self._compared:
            return True
        return kind == "train" and self._compared[model] != _count_trainable(model)

    def _first_step(self, model: Any, kind: str, function: Callable[[Any], Any], batches: Any) -> Any:
        # An error here is in the program's data, and Keras would have raised it too.
        batch, batches = _peek(model, batches)

        def comparison() -> Result:
            from .session import Session

            announce = self.listener.announce
            trains = kind == "train"
            session = Session(model, batch, is_keras_step=True, builds_optimizer=trains, announce=announce)
            train_step = None if kind == "predict" else model.train_step
            return session.compare(model.predict_step, train_step, must_train=trains)

        if model.built or self.listener.stops_program:
            self.compare(model.name, keras_method(), comparison)
            outputs = function(batches)
        else:  # the program's own step must make the weights, or they would get other random numbers
            outputs = function(batches)
            self.compare(model.name, keras_method(), comparison)
        self._compared[model] = _count_trainable(model) if kind == "train" else None
        return outputs


def _count_trainable(model: Any) -> int:
    return len(model.trainable_weights)


def _peek(model: Any, batches: Any) -> tuple[Any, Any]:
    """The first batch, and what to hand Keras's function in place of `batches`, so that it misses none."""
    if isinstance(batches, list):
        return batches[0], batches
    if model.distribute_strategy.num_replicas_in_sync > 1:  # such a model is refused, whatever its batch
        return None, batches
    count = getattr(model, "steps_per_execution", None) or getattr(model, "_steps_per_execution", None) or 1
    taken = [next(batches), *itertools.islice(batches, int(count) - 1)]
    if not hasattr(batches, "element_spec"):  # a generator
        return taken[0], iter(taken)

    import tensorflow as tf
    from tensorflow.python.data.ops import dataset_ops

    # With the same spec, Keras's function is traced once for this iterator and the program's own.
    datasets = map(tf.data.Dataset.from_tensors, taken)
    restructured = [dataset_ops._RestructuredDataset(each, batches.element_spec) for each in datasets]
    dataset = functools.reduce(tf.data.Dataset.concatenate, restructured)
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    dataset = dataset.with_options(options)
    return taken[0], iter(model.distribute_strategy.experimental_distribute_dataset(dataset))


def keras_method() -> str:
    """The method of Keras that this thread is in, if any."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    names = (frame.f_code.co_name for frame in frames if hooks.is_library(frame.f_globals.get("__name__")))
    return next((name for name in names if name in _METHODS), "")


def _location() -> str:
    """The line of the user's own code that is running."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        path = frame.f_code.co_filename
        if hooks.is_library(frame.f_globals.get("__name__")) or path.startswith((*_INSTALLED, "<frozen")):
            continue
        if "_ih" in frame.f_globals:  # IPython's list of cells
            return f"line {line} of its cell"
        return f"{os.path.basename(path)}, line {line}"
    return "an unknown line"
