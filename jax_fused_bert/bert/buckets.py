"""Skips most of a batch's padding where the products go to XLA, which cannot skip spare rows.

The encoder is compiled for a few sizes of buffer, and the device chooses the least that holds the
real tokens. A loop over chunks would waste fewer rows, but makes the host wait at each turn.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused_bert.bert.parameters import Model
from jax_fused_bert.ops.products import routes

# Each bucket is a compilation of the encoder. Below the least rows, launches take most of the time.
_MOST_BUCKETS, _RATIO, _LEAST_ROWS, _TILE_ROWS = 5, 1.5, 4096, 256


def sizes(model: Model, tokens: int) -> list[int]:
    """The rows of the buckets for a padded batch of so many tokens, in rising order."""
    product = routes.Product(tokens, width := model.config.hidden_size, width, model.dtype)
    is_quantized = any(x.dtype.itemsize == 1 for x in jax.tree.leaves(model.layers))
    if is_quantized or not routes.computes_spare_rows(product):
        return [tokens]
    tiles = (round(tokens / _RATIO**step / _TILE_ROWS) for step in range(_MOST_BUCKETS - 1, 0, -1))
    return [*(_TILE_ROWS * x for x in tiles if _TILE_ROWS * x >= _LEAST_ROWS), tokens]


def run(encode: Callable[..., jax.Array], rows: list[int], mask: jax.Array, *args: Any) -> Any:
    """`encode(size, mask, *args)`, with the least size among `rows` that holds the mask's tokens.

    Its derivatives take the largest, since every bucket's saved activations would be allocated. So
    does a `vmap` over several masks, which would run them all.
    """
    whole = functools.partial(encode, rows[-1])
    if len(rows) == 1:
        return whole(mask, *args)

    @jax.custom_batching.custom_vmap
    def choose(mask: jax.Array, *args: Any) -> jax.Array:
        index = jnp.sum(mask.sum() > jnp.array(rows[:-1]))
        return jax.lax.switch(index, [functools.partial(encode, x) for x in rows], mask, *args)

    @choose.def_vmap
    def _(size: int, is_mapped: Any, *args: Any) -> Any:
        if size != 1:
            axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(is_mapped))
            return jax.vmap(whole, axes)(*args), True
        own = jax.tree.map(lambda mapped, x: x[0] if mapped else x, tuple(is_mapped), args)
        return choose(*own)[None], True

    differentiable = jax.custom_jvp(lambda *args: choose(*args))
    differentiable.defjvp(functools.partial(jax.jvp, whole))
    return differentiable(mask, *args)
