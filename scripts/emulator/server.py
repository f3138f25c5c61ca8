"""Runs Apple's kernels for the stand-in, which sends each call here. Runs in a twin without the stand-in.

It is a process of its own because the emulator computes with TensorFlow, which a kernel cannot call from
within TensorFlow. Each program that connects gets a fork: the plugin's caches start empty and last as long as
the program does, as on a Mac, and TensorFlow is imported only once. `in_twin.kernel_server` starts it.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import node_def_pb2

from emulator.plugin import Argument, Kernel, NoKernel, Plugin, Refusal
from emulator.system import NEWEST_MACOS


def _value_of(attribute: Any) -> Any:
    kind = attribute.WhichOneof("value")
    if kind == "list":
        strings = [text.decode(errors="replace") for text in attribute.list.s]
        return [*attribute.list.i, *attribute.list.f, *strings]
    if kind == "s":
        return attribute.s.decode(errors="replace")
    if kind == "shape":
        return tuple(dimension.size for dimension in attribute.shape.dim)
    if kind == "type":
        return tf.as_dtype(attribute.type)
    return getattr(attribute, kind)


def _input(name: str, type_code: int, shape: tuple[int, ...], data: bytes, is_variable: bool) -> Argument:
    dtype = tf.as_dtype(type_code)
    return Argument(name, dtype, np.frombuffer(data, dtype.as_numpy_dtype).reshape(shape), is_variable)


class Session:
    """One program's calls. Arrays cross as bytes, because the two sides may have different NumPys."""

    def __init__(self, plugin: Plugin, log: Path) -> None:
        self._plugin = plugin
        self._log = log
        self._kernels: dict[tuple[int, bytes], Kernel] = {}

    def serve(self, connection: Connection) -> None:
        while True:
            try:
                request = connection.recv()
            except (EOFError, ConnectionError):
                return
            connection.send(self._answer(**request))

    def _answer(self, address: int, node: bytes, inputs: list[Any], outputs: list[Any]) -> tuple[str, Any]:
        try:
            results = self._plugin.compute(
                self._kernel(address, node),
                [_input(*each) for each in inputs],
                [Argument(name, tf.as_dtype(type_code)) for name, type_code in outputs],
            )
        except NoKernel:
            return "no kernel", None
        except Refusal as refusal:
            return "failed", str(refusal)
        except Exception as error:  # a crash, an invalid graph, or a gap in the emulator
            self._note(failure=f"{node_def_pb2.NodeDef.FromString(node).op}: {error!r}")
            return "failed", f"In the emulator: {error!r}"
        arrays = [np.empty(0) if result is None else result for result in results]
        return "ran", [(array.shape, array.tobytes()) for array in arrays]

    def _kernel(self, address: int, serialized: bytes) -> Kernel:
        """Each of TensorFlow's kernel objects has one of the plugin's, which may keep state."""
        if (address, serialized) not in self._kernels:
            node = node_def_pb2.NodeDef.FromString(serialized)
            attributes = {name: _value_of(value) for name, value in node.attr.items() if name[0] != "_"}
            self._kernels[address, serialized] = self._plugin.create(node.op, attributes)
            self._note(op=node.op)
        return self._kernels[address, serialized]

    def _note(self, **event: str) -> None:
        with self._log.open("a", encoding="ascii") as log:
            log.write(json.dumps(event) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("images", type=Path)
    parser.add_argument("release")
    parser.add_argument("socket")
    parser.add_argument("log", type=Path, help="gets a line of JSON for each new kernel and each failure")
    parser.add_argument("--macos", type=int)
    options = parser.parse_args()

    # No op runs before a fork, so TensorFlow has started no threads that the fork would lack.
    tf.config.threading.set_inter_op_parallelism_threads(1)
    tf.config.threading.set_intra_op_parallelism_threads(1)
    plugin = Plugin(options.images, options.release, (options.macos, 99) if options.macos else NEWEST_MACOS)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for the forks
    with Listener(options.socket, "AF_UNIX", backlog=16) as listener:
        print("ready", flush=True)
        while True:
            with listener.accept() as connection:
                if os.fork() == 0:
                    try:
                        Session(plugin, options.log).serve(connection)
                    finally:
                        os._exit(0)


if __name__ == "__main__":
    main()
