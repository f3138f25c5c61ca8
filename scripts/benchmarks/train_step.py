"""Runs in a twin that has the stand-in: count the kernels, copies and bytes of one step.

Usage: python train_step.py MODE:MODEL ...   Prints a line of JSON for each.
MODEL is a function of models.py. MODE is fit, predict or loaded; or time, for the first step's seconds.
"""

import collections
import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import models  # type: ignore[import-not-found]
import tensorflow as tf
from standin_metal import traffic  # type: ignore[import-not-found]
from tensorflow.python.eager import context

# These hand on a buffer or its shape, or connect graphs. They launch nothing.
FREE_OPS = {
    *("Const", "NoOp", "Identity", "IdentityN", "ReadVariableOp", "StopGradient", "PreventGradient"),
    *("Reshape", "Squeeze", "ExpandDims", "Shape", "ShapeN", "Size", "Rank"),
    *("_Arg", "_Retval", "_DeviceArg", "_DeviceRetval", "_Send", "_Recv", "_HostSend", "_HostRecv"),
    *("Enter", "Exit", "Switch", "Merge", "NextIteration", "LoopCond", "ControlTrigger"),
}


class SecondStep(tf.keras.callbacks.Callback):  # type: ignore[misc]
    """Counts the copies of the second step. The first also copies what is copied only once."""

    def __init__(self) -> None:
        super().__init__()
        self.block = contextlib.ExitStack()

    def on_train_batch_begin(self, step: int, logs: Any = None) -> None:
        if step == 1:
            self.counted = self.block.enter_context(traffic.counting())

    def on_train_batch_end(self, step: int, logs: Any = None) -> None:
        """Keras has read the metrics by now, as it does for its progress bar."""
        self.block.close()

    on_predict_batch_begin = on_train_batch_begin
    on_predict_batch_end = on_train_batch_end


def fit(task: models.Task, callback: SecondStep) -> None:
    options = {"batch_size": models.BATCH, "callbacks": [callback], "verbose": 0}
    task.model.fit(task.inputs, task.targets, steps_per_epoch=2, **options)


def predict(task: models.Task, callback: SecondStep) -> None:
    task.model.predict(task.inputs, batch_size=models.BATCH, steps=2, callbacks=[callback], verbose=0)


def loaded(task: models.Task, callback: SecondStep) -> None:
    """Call the model once it has been exported and loaded as a SavedModel."""
    with tempfile.TemporaryDirectory() as folder:
        task.model.export(folder)
        model = tf.saved_model.load(folder)
    for step in range(2):
        callback.on_predict_batch_begin(step)
        model.serve(task.inputs[: models.BATCH]).numpy()
        callback.on_predict_batch_end(step)


MODES = {"fit": fit, "predict": predict, "loaded": loaded}


def is_kernel(node: Any) -> bool:
    """Work on int32 values is the host's arithmetic on shapes. In a random op, `T` is the shape's type."""
    is_on_shapes = "T" in node.attr and node.attr["T"].type == tf.int32 and "Random" not in node.op
    return node.op not in FREE_OPS and not is_on_shapes


def with_bodies(nodes: Any, functions: dict[str, Any]) -> Iterator[Any]:
    """The nodes, and those of the loops and branches that they run as functions."""
    for node in nodes:
        yield node
        for attribute in node.attr.values():
            if attribute.HasField("func"):
                name = attribute.func.name.partition("_specialized_for_")[0]
                yield from with_bodies(functions[name].node_def, functions)


def largest_function() -> Any:
    """The step's graphs as they ran: optimised, and cut into one for each device."""
    functions = context.export_run_metadata().function_graphs
    return max(functions, key=lambda function: sum(len(part.node) for part in function.partition_graphs))


def count(mode: str, task: models.Task) -> dict[str, Any]:
    callback = SecondStep()
    context.enable_graph_collection()
    MODES[mode](task, callback)
    step = largest_function()
    context.disable_graph_collection()

    # TensorFlow reports a loop's body only as it was before it was optimised.
    functions = {each.signature.name: each for each in step.pre_optimization_graph.library.function}
    kernels: list[Any] = []
    for part in step.partition_graphs:
        kernels += filter(is_kernel, with_bodies(part.node, functions))
    batch = [task.inputs, task.targets] if mode == "fit" else [task.inputs]
    return {
        "kernels": len(kernels),
        "copies": callback.counted.copies,
        # The batch has to cross once, whatever runs.
        "extra_bytes": callback.counted.bytes - sum(array[: models.BATCH].nbytes for array in batch),
        "ops": dict(collections.Counter(node.op for node in kernels).most_common()),
    }


def time_first_step(task: models.Task) -> dict[str, Any]:
    start = time.perf_counter()
    task.model.fit(task.inputs, task.targets, batch_size=models.BATCH, steps_per_epoch=1, verbose=0)
    return {"seconds": time.perf_counter() - start}


if __name__ == "__main__":
    for case in sys.argv[1:]:
        mode, name = case.split(":")
        task = getattr(models, name)()
        print(json.dumps(time_first_step(task) if mode == "time" else count(mode, task)), flush=True)
