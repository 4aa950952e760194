"""The arrays of a model: their shapes, and their values before training."""

import collections
import dataclasses
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused_bert.bert.config import BertConfig
from jax_fused_bert.bert.families import RELATIVE_BUCKETS
from jax_fused_bert.bert.family import LANGUAGE_MODELS, SINGLE_LOGIT
from jax_fused_bert.ops.quantization import FP8, INT8, Quantized

# Three times as many as XLM-R XXL has.
_MOST_PARAMETERS = 2**35


class Embeddings(NamedTuple):
    """Tables of `[rows, width]`, the norm of their sum, and MPNet's `[buckets, heads]` of bias.

    In a family whose embeddings have no norm of their own, the norm is the first layer's.
    """

    word_table: jax.Array
    position_table: jax.Array | None
    type_table: jax.Array | None
    gamma: jax.Array
    beta: jax.Array | None
    relative_table: jax.Array | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PartlyQuantized:
    """A stack of weights in 8 bits, but for some layers that stay in floats.

    Attributes:
      rounded: The stack of the other layers.
      floats: The stack of those layers.
      float_layers: Their indices, in rising order.
    """

    rounded: Quantized
    floats: jax.Array
    float_layers: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return self.rounded.dtype


def _unstack(stack: Any) -> list[Any]:
    if isinstance(stack, PartlyQuantized):
        found = _unstack(stack.rounded)
        for index, own in zip(stack.float_layers, _unstack(stack.floats), strict=True):
            found.insert(index, own)
        return found
    arrays, tree = jax.tree.flatten(stack)
    return [jax.tree.unflatten(tree, own) for own in zip(*map(jnp.unstack, arrays), strict=True)]


class Layers(NamedTuple):
    """The parameters of all layers, stacked: few arrays make a jitted call cheap to dispatch.

    `LayerSpec.shapes` has their shapes after the axis of the layers. The columns of `qkv_weight`
    are the heads of the queries, then the keys, then the values. A gated `up_weight` has its
    activated columns first. Each norm is the one that follows its branch, so in a pre-norm family
    `attention_gamma` is in front of the MLP, and `output_gamma` in front of the next layer.
    A weight is an array, `Quantized` or `PartlyQuantized`.
    """

    qkv_weight: Any
    qkv_bias: jax.Array | None
    out_weight: Any
    out_bias: jax.Array | None
    attention_gamma: jax.Array
    attention_beta: jax.Array | None
    up_weight: Any
    up_bias: jax.Array | None
    down_weight: Any
    down_bias: jax.Array | None
    output_gamma: jax.Array
    output_beta: jax.Array | None

    def unstack(self) -> list["Layers"]:
        """Those of each layer. They are copies, unless a fused function's kernels read them."""
        depth = len(self.output_gamma)
        fields = [[None] * depth if stack is None else _unstack(stack) for stack in self]
        return [type(self)(*own) for own in zip(*fields, strict=True)]

    @property
    def eight_bits(self) -> np.dtype | None:
        """The mode that they were quantised in, if any."""
        dtypes = {getattr(self, name).dtype for name in WEIGHTS}
        return next((dtype for dtype in (INT8, FP8) if dtype in dtypes), None)


WEIGHTS = tuple(name for name in Layers._fields if name.endswith("weight"))


def _extended(name: str, base: Any, *fields: str) -> Any:
    """A subclass with more fields. Orbax would miss a new field of `base` even if it were None."""
    wider = collections.namedtuple(name, [*base._fields, *fields])  # type: ignore[misc]
    return type(name, (wider, base), {"__slots__": (), "__module__": __name__})


# With the dense layer that widens ELECTRA's narrow embeddings.
ProjectedEmbeddings = _extended(
    "ProjectedEmbeddings", Embeddings, "projection_weight", "projection_bias"
)
# With the scales of the norms of the queries' heads and of the keys'.
HeadNormLayers = _extended("HeadNormLayers", Layers, "head_gamma")


class Head(NamedTuple):
    """A dense layer and a norm, where the head has them, and the layer that gives the logits.

    Weights are `[in, out]`. `logits_weight` is None where the word table serves for it.
    """

    dense_weight: jax.Array | None
    dense_bias: jax.Array | None
    dense_gamma: jax.Array | None
    dense_beta: jax.Array | None
    logits_weight: jax.Array | None
    logits_bias: jax.Array | None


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
    spec, narrow = config.layer_specs[0], config.embedding_size or width
    positions = config.max_position_embeddings if spec.rope_theta is None else 0
    rows = {"word": config.vocab_size, "position": positions, "type": config.type_vocab_size}
    found: dict[str, tuple[int, ...]] = {f"{x}_table": (n, narrow) for x, n in rows.items() if n}
    found |= dict.fromkeys(spec.norm_parameters, (narrow,))
    found |= {x: (depth, *spec.shapes[x]) for x in HeadNormLayers._fields if x in spec.shapes}
    if config.family.modules.relative_table:
        found["relative_table"] = RELATIVE_BUCKETS, config.num_attention_heads
    if narrow != width:
        found |= {"projection_weight": (narrow, width), "projection_bias": (width,)}
    if config.head is not None:
        layout, predicts_words = config.head_layout, config.head in LANGUAGE_MODELS
        labels = 1 if config.head in SINGLE_LOGIT else config.num_labels
        inner, labels = (narrow, config.vocab_size) if predicts_words else (width, labels)
        if layout.dense:
            found["dense_weight"] = width, inner
        if layout.dense and layout.has_dense_bias:
            found["dense_bias"] = (inner,)
        if layout.norm:
            found |= {f"dense_{name}": (inner,) for name in spec.norm_parameters}
        if not (predicts_words and config.tie_word_embeddings):
            found["logits_weight"] = inner, labels
        if layout.has_bias:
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
    kinds: tuple[Any, ...] = (
        ProjectedEmbeddings if "projection_weight" in arrays else Embeddings,
        HeadNormLayers if "head_gamma" in arrays else Layers,
        Head,
    )
    embeddings, layers, head = (kind._make(map(arrays.get, kind._fields)) for kind in kinds)
    return embeddings, layers, head if arrays.keys() & Head._fields else None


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
