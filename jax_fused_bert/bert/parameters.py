"""The arrays of a BERT encoder: their shapes, and their values before training."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused_bert.bert.config import BertConfig
from jax_fused_bert.ops.encoder_layer import AXES, Layers


class Embeddings(NamedTuple):
    """Three tables of `[rows, width]`, and the norm of their sum."""

    word_table: jax.Array
    position_table: jax.Array
    type_table: jax.Array
    gamma: jax.Array
    beta: jax.Array


def shapes(config: BertConfig) -> dict[str, tuple[int, ...]]:
    """The shape of each field of `Embeddings` and `Layers`."""
    depth, width = config.num_hidden_layers, config.hidden_size
    sizes = {"width": width, "attended": width, "qkv_width": 3 * width}
    sizes["inner"] = config.intermediate_size
    return {
        "word_table": (config.vocab_size, width),
        "position_table": (config.max_position_embeddings, width),
        "type_table": (config.type_vocab_size, width),
        "gamma": (width,),
        "beta": (width,),
        **{name: (depth, *(sizes[axis] for axis in axes)) for name, axes in AXES.items()},
    }


def group(arrays: dict[str, Any]) -> tuple[Embeddings, Layers]:
    """Sorts arrays that are named as in `shapes` into the model's two parts."""
    return (
        Embeddings._make(arrays[name] for name in Embeddings._fields),
        Layers._make(arrays[name] for name in Layers._fields),
    )


def initialize(config: BertConfig, key: jax.Array, dtype: np.dtype) -> tuple[Embeddings, Layers]:
    """Normal weights and tables, zero biases, and norms that only normalise."""
    arrays = {}
    for index, (name, shape) in enumerate(shapes(config).items()):
        if name.endswith(("weight", "table")):
            # Drawn in float32, so that one key gives the same model in every dtype.
            noise = jax.random.normal(jax.random.fold_in(key, index), shape, jnp.float32)
            arrays[name] = (config.initializer_range * noise).astype(dtype)
        else:
            arrays[name] = jnp.full(shape, name.endswith("gamma"), dtype)
    return group(arrays)
