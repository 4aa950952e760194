"""Reads and writes the weights of Hugging Face checkpoints, by the names in `families`."""

import dataclasses
import functools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused_bert import atomic
from jax_fused_bert.bert import config_file, eight_bit_file, parameters
from jax_fused_bert.bert.config import BertConfig
from jax_fused_bert.bert.files import ModelFiles, import_extra
from jax_fused_bert.bert.parameters import Head
from jax_fused_bert.bert.tensors import WEIGHTS, Tensors, open_tensors
from jax_fused_bert.quantization import Quantized

_EMBEDDING_TENSORS = {
    "word_table": "embeddings.word_embeddings.weight",
    "position_table": "embeddings.position_embeddings.weight",
    "type_table": "embeddings.token_type_embeddings.weight",
    "gamma": "embeddings.LayerNorm.weight",
    "beta": "embeddings.LayerNorm.bias",
}


class _Place(NamedTuple):
    """Where a tensor lies in the model's arrays, and its names, of which the first is the usual."""

    field: str
    names: tuple[str, ...]
    part: tuple[Any, ...] = ()

    def of(self, array: np.ndarray) -> np.ndarray:
        """A view of the tensor. PyTorch stores a weight as `[out, in]`."""
        return array[self.part].T if self.field.endswith("weight") else array[self.part]

    def name_in(self, tensors: Tensors) -> str:
        return next(filter(tensors.__contains__, self.names), self.names[0])


def _module(
    ours: str, theirs: str, index: tuple[Any, ...] = (), norm: bool = False
) -> list[_Place]:
    fields = ("gamma", "beta") if norm else ("weight", "bias")
    return [
        _Place(f"{ours}_{field}", (f"{theirs}.{kind}",), index)
        for field, kind in zip(fields, ("weight", "bias"), strict=True)
    ]


def _encoder_places(config: BertConfig) -> Iterator[_Place]:
    family, width = config.family, config.hidden_size
    prefix = "" if config.head is None else f"{family.prefix}."
    for field, name in (_EMBEDDING_TENSORS | {"relative_table": family.relative_bias}).items():
        yield _Place(field, (f"{prefix}{name}",))
    for layer in range(config.num_hidden_layers):
        start = f"{prefix}{family.layer}.{layer}."
        for part, module in enumerate(family.qkv):
            columns = slice(part * width, (part + 1) * width)
            yield from _module("qkv", start + module, (layer, ..., columns))
        for ours in ("out", "up", "down"):
            yield from _module(ours, start + getattr(family, ours), (layer,))
        for ours in ("attention", "output"):
            yield from _module(ours, start + getattr(family, f"{ours}_norm"), (layer,), norm=True)


def _head_places(config: BertConfig) -> Iterator[_Place]:
    if config.head is None:
        return
    layout = config.family.heads[config.head]
    if layout.dense:
        yield from _module("dense", layout.dense)
    if layout.norm:
        yield from _module("dense", layout.norm, norm=True)
    weight, bias = _module("logits", layout.out)
    if layout.bias:
        names = layout.bias, *bias.names
        bias = bias._replace(names=names if config.tie_word_embeddings else names[::-1])
    yield from (weight, bias)


def _places(config: BertConfig, fields: Mapping[str, Any]) -> Iterator[_Place]:
    for places in (_encoder_places, _head_places):
        yield from (place for place in places(config) if place.field in fields)


def _plain_name(prefix: str, name: str) -> str:
    """A tensor's name as a bare encoder of today spells it."""
    name = name.removeprefix(f"{prefix}.")
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def read(
    files: ModelFiles, overrides: dict[str, Any], dtype: np.dtype, key: jax.Array | None
) -> tuple[BertConfig, dict[str, Any]]:
    """The config, and the arrays by their names in `parameters.shapes`, on the default device."""
    fields = files.json(config_file.NAME)
    config = config_file.parse(files.name, fields, overrides)
    eight_bits = eight_bit_file.stated_dtype(files.name, fields)
    plain = functools.partial(_plain_name, config.family.prefix)
    with open_tensors(
        files, WEIGHTS if eight_bits is None else eight_bit_file.NAME, plain
    ) as tensors:
        head = list(_head_places(config))
        absent = {place.field for place in head if place.name_in(tensors) not in tensors}
        # Many sentence encoders still name the class that they were pretrained as.
        if config.head == "masked_lm" and "head" not in overrides and len(absent) == len(head):
            config = dataclasses.replace(config, head=None)
        arrays: dict[str, Any] = {}
        if eight_bits is not None:
            arrays |= eight_bit_file.read(tensors, config, dtype, eight_bits)
        shapes = {name: x for name, x in parameters.shapes(config).items() if name not in arrays}
        if key is not None:
            if config.head is None:
                raise ValueError(f"{files.name}: key is for a new head, so name one with head=.")
            fresh = (
                absent if config.head == "masked_lm" else {*absent, "logits_weight", "logits_bias"}
            )
            shapes = {name: shape for name, shape in shapes.items() if name not in fresh}
        _check(tensors, config, shapes)
        for field, shape in shapes.items():
            array = np.empty(shape, dtype)
            for place in _places(config, {field: shape}):
                part = place.of(array)
                part[...] = tensors.read(place.name_in(tensors), part.shape)
            arrays[field] = jnp.asarray(array)
    if key is not None:
        arrays |= parameters.initialize(config, key, dtype, without=arrays)
    return config, arrays


def _check(tensors: Tensors, config: BertConfig, shapes: dict[str, tuple[int, ...]]) -> None:
    """Looks at every header before anything is allocated, since a config may state any size."""
    for place in _places(config, shapes):
        try:
            shape = place.of(np.broadcast_to(False, shapes[place.field])).shape
            tensors.check(place.name_in(tensors), shape)
        except ValueError as error:
            if place.field in Head._fields:
                raise ValueError(
                    f"{error} Pass key= for a new head, or head=None for none."
                ) from None
            raise


def write(
    folder: str | os.PathLike[str],
    config: BertConfig,
    arrays: dict[str, Any],
    *,
    files: Mapping[str, bytes] = {},
    stale: Iterable[str] = (),
) -> None:
    """Saves a model. Every file is complete before any replaces an earlier one.

    Args:
      folder: Where to save it.
      config: Its architecture.
      arrays: Its arrays, by their names in `parameters.shapes`.
      files: Further files to write, by their paths in the folder.
      stale: Files to remove from the folder, if they are there and not among those written.
    """
    folder = Path(folder).expanduser()
    quantized = {name: x for name, x in arrays.items() if isinstance(x, Quantized)}
    floats = {name: np.asarray(x) for name, x in arrays.items() if name not in quantized}
    _check_shapes(config, floats, quantized)
    if quantized and any(folder.glob(f"{WEIGHTS}*")):
        raise FileExistsError(
            f"{folder} holds a model that is not quantised. Save the 8-bit one in another folder."
        )
    tensors = eight_bit_file.tensors(quantized)
    for place in _places(config, floats):
        # transformers finds a tied tensor by its usual name, and wants an untied one under both.
        for name in place.names[: 1 if config.tie_word_embeddings else None]:
            tensors[name] = np.ascontiguousarray(place.of(floats[place.field]))
    fields = config_file.fields_of(config, floats["word_table"].dtype)
    fields |= eight_bit_file.statement(quantized)

    save_file = import_extra("safetensors.numpy").save_file
    folder.mkdir(parents=True, exist_ok=True)
    with atomic.staging(folder, config_file.NAME, [*stale, eight_bit_file.NAME]) as stage:
        for name, contents in files.items():
            (path := atomic.inside(stage, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)
        described = stage / config_file.NAME
        described.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
        weights = stage / (eight_bit_file.NAME if quantized else WEIGHTS)
        save_file(tensors, weights, metadata={"format": "pt"})
        weights.chmod(described.stat().st_mode)  # safetensors ignores the umask.


def _check_shapes(config: BertConfig, floats: dict[str, Any], quantized: dict[str, Any]) -> None:
    """A model that was edited apart from its config would be saved in part, or not load again."""
    shapes = parameters.shapes(config)
    for name in (shapes | floats).keys() - quantized.keys():
        if (shape := np.shape(floats[name]) if name in floats else None) != shapes.get(name):
            raise ValueError(
                f"Bert.save_pretrained: the config gives {name} the shape {shapes.get(name)}, but "
                f"it has {shape}."
            )
