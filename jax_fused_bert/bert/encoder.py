"""The encoder on packed tokens: its embeddings, and its stack of layers."""

import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused_bert import _extension
from jax_fused_bert._fusion import fuse
from jax_fused_bert.bert.families import RELATIVE_BUCKETS
from jax_fused_bert.bert.inputs import Ids
from jax_fused_bert.bert.layer import Stream, layer
from jax_fused_bert.bert.parameters import Layers, Model
from jax_fused_bert.bert.recipe import Format, Recipe, with_floats_in, without_fp8
from jax_fused_bert.bert.sequences import Packed
from jax_fused_bert.ops import packing
from jax_fused_bert.ops.embedding import embed
from jax_fused_bert.ops.numerics import widen
from jax_fused_bert.ops.output import Output
from jax_fused_bert.ops.products.linear import linear
from jax_fused_bert.ops.quantization import INT8


# Fused, so that the kernel reads the token count in place.
@fuse
def embeddings(model: Model, ids: Ids, key: jax.Array | None, cu_seqlens: jax.Array) -> Any:
    """The first layer's input, and its residual if that differs. The ids must have positions."""
    config, p, (words, positions, types) = model.config, model.embeddings, ids
    assert positions is not None
    if types is None and p.type_table is not None:
        # Zeros that come from the positions share their fusion. A constant needs its own kernel.
        types = jnp.minimum(positions, 0)
    pairs: Any = [(p.word_table, words), (p.position_table, positions), (p.type_table, types)]
    tables, indices = zip(*(pair for pair in pairs if pair[0] is not None), strict=True)
    to = Recipe.of(model.layers[0] if isinstance(model.layers, list) else model.layers).qkv
    projection = getattr(p, "projection_weight", None)
    own = to if projection is None else Format()
    scale = None if own.scale is None else jnp.float32(own.scale)
    # If the norm is the first layer's, the residual is what comes before it.
    return_sum = config.family.modules.embedding_norm is None
    keep_floats = own.dtype is not None and not return_sum
    result = embed(
        tables,
        indices,
        p.gamma,
        p.beta,
        config.layer_norm_eps,
        Output(model.dtype, own.dtype, scale, own.hadamard, keep_floats=keep_floats),
        norm_type=config.layer_specs[0].norm,
        return_sum=return_sum,
        dropout_rate=0 if key is None else config.dropout_rate(config.family.dropouts.embeddings),
        dropout_key=key,
        token_count=(count := cu_seqlens[..., -1]),
    )
    if projection is not None:
        form: dict[str, Any] = to.as_result | {"return_unquantized": to.dtype is not None}
        bias = cast(Any, p).projection_bias
        result = linear(result, projection.astype(model.dtype), bias, token_count=count, **form)
    return result


@fuse
def layers(
    model: Model,
    stream: Stream,
    cu_seqlens: jax.Array,
    positions: jax.Array | None,
    keys: jax.Array | None,
    *,
    remat: bool,
    zero_spare_rows: bool = False,
    first_token_only: bool = False,
    **lengths: int | None,
) -> jax.Array:
    """The last states: a row for each token, or else for each sequence, unspecified if it is empty.

    The other arguments are those of `layer`, with keys for each layer.
    """
    specs, like = model.config.layer_specs, stream.residual
    if isinstance(model.layers, list):
        unstacked = [as_operands(model, own) for own in model.layers]
    else:
        unstacked = as_operands(model, model.layers).unstack()
    bias = relative_bias(model)
    positions = None if model.config.rope_theta is None else _for_each_group(positions, like, True)
    for index, (spec, own) in enumerate(zip(specs, unstacked, strict=True)):
        ending: dict[str, Any] = {"result": Format(), "zero_spare_rows": zero_spare_rows}
        rows = None
        if index + 1 < len(specs):
            ending = {"result": Recipe.of(unstacked[index + 1]).qkv}
        elif first_token_only:
            first = Packed(cu_seqlens, tokens := like.shape[-2]).first()
            rows = _for_each_group(jnp.where(first < tokens, first, -1), like)
        run = functools.partial(layer, spec=spec, **ending, **lengths)
        arrays = own, cu_seqlens, bias, None if keys is None else keys[index], positions, rows
        stream = (jax.checkpoint(run) if remat else run)(stream, *arrays)
    return cast(jax.Array, stream.x)


def as_operands(model: Model, p: Layers) -> Layers:
    """The parameters of one layer or of a stack, as its ops take them."""
    spec = model.config.layer_specs[0]
    if spec.head_norm:
        # For all layers at once, so that it is one small kernel and each reads its slice in place.
        parts = jnp.split(widen(cast(Any, p).head_gamma), 2, -2)
        rows = map(jnp.repeat, parts, (spec.heads, spec.key_heads), (-2, -2))
        p = cast(Any, p)._replace(head_gamma=jnp.concatenate(list(rows), -2))
    if p.eight_bits == INT8 and not _extension.multiplies_fp8():
        p = without_fp8(p, model.dtype)
    return with_floats_in(p, model.dtype)


def relative_bias(model: Model) -> jax.Array | None:
    """Widened, so that the layers' gradients of it are summed in float32."""
    table = model.embeddings.relative_table
    return None if table is None else widen(table)[_relative_buckets()].T


def _relative_buckets() -> np.ndarray:
    """MPNet's bucket for each distance from -128 to 128: its own below 8, then two an octave."""
    half = RELATIVE_BUCKETS // 2
    by_size = [n if n < 8 else min((n * n).bit_length() + 1, half - 1) for n in range(129)]
    return np.array([*by_size[::-1], *(half + bucket for bucket in by_size[1:])], np.int32)


def _for_each_group(x: Any, states: jax.Array, each_token: bool = False) -> jax.Array:
    """Integers of `[..., n]`, with the leading axes of `[..., tokens, width]`."""
    *groups, tokens, _ = states.shape
    x = jnp.broadcast_to(x, (*groups, tokens if each_token else x.shape[-1]))
    return packing.shard_like(x, states, len(groups))
