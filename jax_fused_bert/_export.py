"""Lets `jax.export` serialise programs that take or return our pytrees.

Exports keep these names, so a change to a type's fields needs a name with a new version, or a
default for the exports that lack the field.
"""

import dataclasses
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused_bert.bert import Bert, BertConfig, BertOutput
from jax_fused_bert.bert.other_fields import OtherFields
from jax_fused_bert.bert.parameters import (
    Embeddings,
    Head,
    HeadNormLayers,
    Layers,
    PartlyQuantized,
    ProjectedEmbeddings,
)
from jax_fused_bert.ops.quantization import Quantized


class _Unrecorded(OtherFields):
    """The other fields of an export that has none on record, which takes a model with any."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OtherFields)

    def __hash__(self) -> int:
        return 0


def _name(kind: type) -> str:
    return f"jax_fused_bert.{kind.__name__}.v1"


def _dump_model(static: tuple[BertConfig, np.dtype]) -> bytes:
    return json.dumps([dataclasses.asdict(static[0]), np.dtype(static[1]).name]).encode()


def _load_model(data: bytes) -> tuple[BertConfig, np.dtype]:
    fields, dtype = json.loads(data)
    return BertConfig(**{"other_fields": _Unrecorded("{}")} | fields), jnp.dtype(dtype)


def _dump_quantized(static: tuple[Any, ...]) -> bytes:
    return json.dumps([np.dtype(static[0]).name, *static[1:]]).encode()


def _load_quantized(data: bytes) -> tuple[Any, ...]:
    dtype, *rest = json.loads(data)
    return jnp.dtype(dtype), *rest


def _dump_layers(static: tuple[tuple[int, ...]]) -> bytes:
    return json.dumps(static[0]).encode()


def _load_layers(data: bytes) -> tuple[tuple[int, ...]]:
    return (tuple(json.loads(data)),)


def register() -> None:
    for kind in (BertOutput, Embeddings, ProjectedEmbeddings, Head, Layers, HeadNormLayers):
        jax.export.register_namedtuple_serialization(kind, serialized_name=_name(kind))
    register_node: Any = jax.export.register_pytree_node_serialization
    for node, dump, load in [
        (Bert, _dump_model, _load_model),
        (Quantized, _dump_quantized, _load_quantized),
        (PartlyQuantized, _dump_layers, _load_layers),
    ]:
        register_node(
            node, serialized_name=_name(node), serialize_auxdata=dump, deserialize_auxdata=load
        )
