"""Which tensor of a checkpoint is which part of the model's arrays, by the names in `families`."""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np

from jax_fused_bert.bert.config import BertConfig
from jax_fused_bert.bert.family import Modules


class Place(NamedTuple):
    """Where a tensor lies in the model's arrays.

    Attributes:
      field: The array, by its name in `parameters.shapes`.
      names: Those that the tensor may have. It is read from the first that a file holds, and a tied
        one is saved under the last.
      part: The index of the tensor in the array.
      is_swapped: Whether the tensor has the two halves of those columns the other way round.
    """

    field: str
    names: tuple[str, ...]
    part: tuple[Any, ...] = ()
    is_swapped: bool = False

    def take(self, array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self._in_order(self._view(array)))

    def put(self, array: np.ndarray, tensor: np.ndarray) -> None:
        self._view(array)[...] = self._in_order(tensor)

    def shape(self, array_shape: tuple[int, ...]) -> tuple[int, ...]:
        return self._view(np.broadcast_to(False, array_shape)).shape

    def _view(self, array: np.ndarray) -> np.ndarray:
        """PyTorch stores a weight as `[out, in]`."""
        return array[self.part].T if self.field.endswith("weight") else array[self.part]

    def _in_order(self, tensor: np.ndarray) -> np.ndarray:
        return np.roll(tensor, len(tensor) // 2, 0) if self.is_swapped else tensor

    def name_in(self, tensors: Container[str]) -> str:
        return next(filter(tensors.__contains__, self.names), self.names[-1])


def places(config: BertConfig, fields: Container[str]) -> list[Place]:
    """The places of all tensors in these arrays."""
    return [x for x in (*_encoder_places(config), *_head_places(config)) if x.field in fields]


def _module(ours: str, theirs: str, index: tuple[Any, ...] = (), norm: bool = False) -> list[Place]:
    fields = ("gamma", "beta") if norm else ("weight", "bias")
    return [
        Place(f"{ours}_{field}".lstrip("_"), (f"{theirs}.{kind}",), index)
        for field, kind in zip(fields, ("weight", "bias"), strict=True)
    ]


def _encoder_places(config: BertConfig) -> Iterator[Place]:
    names, specs = config.family.modules, config.layer_specs
    for field in Modules._fields:
        if field.endswith("table") and (name := getattr(names, field)):
            yield Place(field, (f"{name}.weight",))
    first_norm = names.embedding_norm or f"{names.layer}.0.{names.output_norm}"
    yield from _module("", first_norm, norm=True)
    yield from _module("projection", names.projection)
    for layer, spec in enumerate(specs):
        start = f"{names.layer}.{layer}."
        halves = slice(spec.inner), slice(spec.inner, None)
        for ours, modules, parts in [
            ("qkv", names.qkv, spec.qkv_columns),
            ("out", [names.out], ()),
            ("up", names.up, halves),
            ("down", [names.down], ()),
        ]:
            is_swapped = ours == "up" and names.activates_second_half
            for i, module in enumerate(modules):
                index = (layer, ..., parts[i]) if len(modules) > 1 else (layer,)
                for place in _module(ours, start + module, index):
                    yield place._replace(is_swapped=is_swapped)
        for i, module in enumerate(names.head_norms):
            yield Place("head_gamma", (f"{start}{module}.weight",), (layer, i))
        yield from _module("attention", start + names.attention_norm, (layer,), norm=True)
        output_norm = f"{names.layer}.{layer + spec.pre_norm}.{names.output_norm}"
        if layer + 1 == len(specs):
            output_norm = names.final_norm or output_norm
        yield from _module("output", output_norm, (layer,), norm=True)


def _head_places(config: BertConfig) -> Iterator[Place]:
    if config.head is None:
        return
    layout = config.family.heads[config.head]
    if layout.dense:
        yield from _module("dense", layout.dense)
    if layout.norm:
        yield from _module("dense", layout.norm, norm=True)
    weight, bias = _module("logits", layout.out)
    yield weight
    yield bias._replace(names=(*bias.names, layout.bias)) if layout.bias else bias
