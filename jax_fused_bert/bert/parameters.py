"""The arrays of a model: their shapes, and their values before training."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused_bert.bert.config import BertConfig
from jax_fused_bert.ops.quantization import Quantized

RELATIVE_BUCKETS = 32
# Three times as many as XLM-R XXL has.
_MOST_PARAMETERS = 2**35


class Embeddings(NamedTuple):
    """Tables of `[rows, width]`, the norm of their sum, and MPNet's `[buckets, heads]` of bias."""

    word_table: jax.Array
    position_table: jax.Array
    type_table: jax.Array | None
    gamma: jax.Array
    beta: jax.Array
    relative_table: jax.Array | None


class Layers(NamedTuple):
    """The parameters of all layers, stacked: few arrays make a jitted call cheap to dispatch.

    `LayerSpec.shapes` has their shapes after the axis of the layers. The columns of `qkv_weight`
    are in the order `[3, heads, head_size]`.
    """

    qkv_weight: jax.Array | Quantized
    qkv_bias: jax.Array
    out_weight: jax.Array | Quantized
    out_bias: jax.Array
    attention_gamma: jax.Array
    attention_beta: jax.Array
    up_weight: jax.Array | Quantized
    up_bias: jax.Array
    down_weight: jax.Array | Quantized
    down_bias: jax.Array
    output_gamma: jax.Array
    output_beta: jax.Array

    def unstack(self) -> list["Layers"]:
        """Those of each layer. They are copies, unless a fused function's kernels read them."""
        stacks, tree = jax.tree.flatten(self)
        layers = zip(*map(jnp.unstack, stacks), strict=True)
        return [jax.tree.unflatten(tree, own) for own in layers]


WEIGHTS = tuple(name for name in Layers._fields if name.endswith("weight"))


class Head(NamedTuple):
    """A dense layer and a norm, where the head has them, and the layer that gives the logits.

    Weights are `[in, out]`. `logits_weight` is None where the word table serves for it.
    """

    dense_weight: jax.Array | None
    dense_bias: jax.Array | None
    dense_gamma: jax.Array | None
    dense_beta: jax.Array | None
    logits_weight: jax.Array | None
    logits_bias: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """The fields of a `Bert`, for the code that its methods call."""

    embeddings: Embeddings = dataclasses.field(repr=False)
    layers: Layers = dataclasses.field(repr=False)
    head: Head | None = dataclasses.field(repr=False)
    config: BertConfig = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})


def shapes(config: BertConfig) -> dict[str, tuple[int, ...]]:
    """The shape of each field of `Embeddings`, `Layers` and `Head` that the model has."""
    depth, width = config.num_hidden_layers, config.hidden_size
    layer = config.layer_specs[0].shapes
    found = {
        "word_table": (config.vocab_size, width),
        "position_table": (config.max_position_embeddings, width),
        **({"type_table": (config.type_vocab_size, width)} if config.type_vocab_size else {}),
        "gamma": (width,),
        "beta": (width,),
        **{name: (depth, *layer[name]) for name in Layers._fields if name in layer},
    }
    if config.family.relative_bias:
        found["relative_table"] = RELATIVE_BUCKETS, config.num_attention_heads
    if config.head is not None:
        layout, predicts_words = config.family.heads[config.head], config.head == "masked_lm"
        labels = config.vocab_size if predicts_words else config.num_labels
        if layout.dense:
            found |= {"dense_weight": (width, width), "dense_bias": (width,)}
        if layout.norm:
            found |= {"dense_gamma": (width,), "dense_beta": (width,)}
        if not (predicts_words and config.tie_word_embeddings):
            found["logits_weight"] = width, labels
        found["logits_bias"] = (labels,)
    if (count := sum(map(math.prod, found.values()))) > _MOST_PARAMETERS:
        name = max(found, key=lambda name: math.prod(found[name]))
        raise ValueError(
            f"BertConfig: a model must have at most 2**35 parameters, got {count}. The largest "
            f"array is {name}, of {found[name]}."
        )
    return found


def group(arrays: dict[str, Any]) -> tuple[Embeddings, Layers, Head | None]:
    """Sorts arrays that are named as in `shapes` into the model's parts."""
    return (
        Embeddings._make(map(arrays.get, Embeddings._fields)),
        Layers._make(map(arrays.get, Layers._fields)),
        Head._make(map(arrays.get, Head._fields)) if "logits_bias" in arrays else None,
    )


def by_name(model: Model) -> dict[str, Any]:
    """The inverse of `group`."""
    head = model.head._asdict() if model.head else {}
    arrays = model.embeddings._asdict() | model.layers._asdict() | head
    return {name: array for name, array in arrays.items() if array is not None}


def initialize(
    config: BertConfig, key: jax.Array, dtype: np.dtype, without: Collection[str] = ()
) -> dict[str, jax.Array]:
    """Normal weights and tables, zero biases, and norms that only normalise."""
    arrays = {}
    for index, (name, shape) in enumerate(shapes(config).items()):
        if name in without:
            continue
        if name.endswith(("weight", "table")):
            # Drawn in float32, so that one key gives the same model in every dtype.
            noise = jax.random.normal(jax.random.fold_in(key, index), shape, jnp.float32)
            arrays[name] = (config.initializer_range * noise).astype(dtype)
        else:
            arrays[name] = jnp.full(shape, name.endswith("gamma"), dtype)
    return arrays
