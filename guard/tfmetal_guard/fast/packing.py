"""Many small tensors as one, so that what is done to each of them takes one kernel."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

# Packing costs two more passes over the values. For a larger tensor that could outweigh a kernel's launch.
MAX_ELEMENTS = 2**16
MAX_TENSORS = 48  # each is an input of its own to Metal, and the proof has this many
_MIN_TENSORS = 4


class Pack:
    """Float32 tensors, end to end in `rows` of `width`. Each starts a new row, and zeros fill its last."""

    def __init__(self, tensors: dict[int, Any], width: int = 1) -> None:
        self.shapes = {index: tensor.shape for index, tensor in tensors.items()}
        self.owners: list[int] = []  # for each row, the place of its tensor in the pack
        self._places: dict[int, int] = {}  # of each tensor among the parts
        parts: list[tf.Tensor] = []
        for place, (index, tensor) in enumerate(tensors.items()):
            length = tensor.shape.num_elements()
            self._places[index] = len(parts)
            parts.append(_reshape(tf.convert_to_tensor(tensor), [length]))
            if length % width:
                parts.append(tf.constant(0.0, shape=[-length % width]))
            if width > 1:
                self.owners += [place] * -(-length // width)
        self._lengths = [part.shape[0] for part in parts]
        self.values = tf.concat(parts, 0)

    def unpack(self, values: tf.Tensor) -> dict[int, tf.Tensor]:
        """The tensors by their indices, from values that are laid out as `self.values`."""
        parts = tf.split(tf.reshape(values, [-1]), self._lengths)
        return {index: _reshape(parts[place], self.shapes[index]) for index, place in self._places.items()}


def pack(tensors: Sequence[Any], width: int = 1) -> list[Pack]:
    """Packs of those that are worth it. Any that is in none is the caller's to treat alone."""
    small = [(index, tensor) for index, tensor in enumerate(tensors) if _is_small(tensor)]
    groups = [small[start : start + MAX_TENSORS] for start in range(0, len(small), MAX_TENSORS)]
    return [Pack(dict(group), width) for group in groups if len(group) >= _MIN_TENSORS]


def _reshape(tensor: tf.Tensor, shape: Any) -> tf.Tensor:
    """Half of a model's weights are vectors already, and each op takes time to trace."""
    return tensor if tensor.shape == shape else tf.reshape(tensor, shape)


def _is_small(tensor: Any) -> bool:
    is_dense = isinstance(tensor, (tf.Tensor, tf.Variable)) and tensor.dtype == tf.float32
    return is_dense and 0 < (tensor.shape.num_elements() or 0) <= MAX_ELEMENTS
