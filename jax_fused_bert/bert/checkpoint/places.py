"""Which tensor of a checkpoint is which part of the model's arrays, by the names in `families`."""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np

from jax_fused_bert.bert.config import BertConfig

WORD_TABLE = "embeddings.word_embeddings.weight"
_EMBEDDING_TENSORS = {
    "word_table": WORD_TABLE,
    "position_table": "embeddings.position_embeddings.weight",
    "type_table": "embeddings.token_type_embeddings.weight",
    "gamma": "embeddings.LayerNorm.weight",
    "beta": "embeddings.LayerNorm.bias",
}


class Place(NamedTuple):
    """Where a tensor lies in the model's arrays.

    Attributes:
      field: The array, by its name in `parameters.shapes`.
      names: Those that the tensor may have. It is read from the first that a file holds, and a tied
        one is saved under the last.
      part: The index of the tensor in the array.
    """

    field: str
    names: tuple[str, ...]
    part: tuple[Any, ...] = ()

    def of(self, array: np.ndarray) -> np.ndarray:
        """A view of the tensor. PyTorch stores a weight as `[out, in]`."""
        return array[self.part].T if self.field.endswith("weight") else array[self.part]

    def shape(self, array_shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.of(np.broadcast_to(False, array_shape)).shape

    def name_in(self, tensors: Container[str]) -> str:
        return next(filter(tensors.__contains__, self.names), self.names[-1])


def places(config: BertConfig, fields: Container[str]) -> list[Place]:
    """The places of all tensors in these arrays."""
    return [x for x in (*_encoder_places(config), *_head_places(config)) if x.field in fields]


def _module(ours: str, theirs: str, index: tuple[Any, ...] = (), norm: bool = False) -> list[Place]:
    fields = ("gamma", "beta") if norm else ("weight", "bias")
    return [
        Place(f"{ours}_{field}", (f"{theirs}.{kind}",), index)
        for field, kind in zip(fields, ("weight", "bias"), strict=True)
    ]


def _encoder_places(config: BertConfig) -> Iterator[Place]:
    family = config.family
    for field, name in (_EMBEDDING_TENSORS | {"relative_table": family.relative_bias}).items():
        if name is not None:
            yield Place(field, (name,))
    for layer, spec in enumerate(config.layer_specs):
        start = f"{family.layer}.{layer}."
        for module, columns in zip(family.qkv, spec.qkv_columns, strict=True):
            yield from _module("qkv", start + module, (layer, ..., columns))
        for ours in ("out", "up", "down"):
            yield from _module(ours, start + getattr(family, ours), (layer,))
        for ours in ("attention", "output"):
            yield from _module(ours, start + getattr(family, f"{ours}_norm"), (layer,), norm=True)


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
