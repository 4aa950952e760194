"""What a model computes: an embedding, the layers and a head, always on packed tokens."""

import functools
import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jax_fused_bert import _extension
from jax_fused_bert._fusion import fuse
from jax_fused_bert.bert import heads
from jax_fused_bert.bert.inputs import Ids
from jax_fused_bert.bert.layer import Stream, layer
from jax_fused_bert.bert.parameters import RELATIVE_BUCKETS, WEIGHTS, Layers, Model
from jax_fused_bert.bert.recipe import FLOATS, Format, Recipe, without_fp8
from jax_fused_bert.ops import packing
from jax_fused_bert.ops.dropout import split_keys
from jax_fused_bert.ops.embedding import embed
from jax_fused_bert.ops.numerics import widen
from jax_fused_bert.ops.output import Output
from jax_fused_bert.ops.quantization import INT8

Outputs = tuple[jax.Array, jax.Array | None]


@functools.partial(jax.jit, static_argnames=("max_seqlen", "remat"))
def packed(
    model: Model,
    ids: Ids,
    cu_seqlens: jax.Array,
    key: jax.Array | None,
    max_seqlen: int | None,
    remat: bool,
) -> Outputs:
    """The states and the logits of `[..., tokens]`."""
    tokens = ids.input_ids.shape[-1]
    key, head_key = _split(key)
    if ids.position_ids is None:
        ids = ids._replace(position_ids=_packed_positions(model, ids.input_ids, cu_seqlens))
    real = packing.is_real(cu_seqlens, tokens)
    states = _encode(
        model, ids, cu_seqlens, key, remat=remat, max_seqlen=max_seqlen, zero_spare_rows=True
    )
    if model.config.head != "sequence_classification":
        return states, heads.per_token(model, states, real, head_key)
    begins = cu_seqlens[..., :-1]
    first = jnp.where(begins < cu_seqlens[..., 1:], begins, tokens)
    return states, heads.per_sequence(model, states, first, head_key)


@functools.partial(jax.jit, static_argnames="remat")
def padded(
    model: Model, ids: Ids, mask: jax.Array | None, key: jax.Array | None, remat: bool
) -> Outputs:
    """The states and the logits of `[batch, length]`."""
    key, head_key = _split(key)
    columns = jnp.arange(length := ids.input_ids.shape[1], dtype=jnp.int32)
    if (positions := ids.position_ids) is None:
        positions = _padded_positions(model, ids.input_ids, columns)
    if mask is not None and model.config.family.relative_bias:
        # Packing would shorten the distances across a hole. No table has a row -1.
        positions = jnp.where(packing.has_holes(mask != 0)[:, None], -1, jnp.atleast_2d(positions))
    states = _encode_padded(model, ids._replace(position_ids=positions), mask, key, remat)
    if model.head is None:
        return states, None
    real = jnp.ones(ids.input_ids.shape, bool) if mask is None else mask.astype(bool)
    if model.config.head != "sequence_classification":
        return states, heads.per_token(model, states, real, head_key)
    first = jnp.where(real, columns[None], length).min(1, keepdims=True, initial=length)
    return states, heads.per_sequence(model, states, first, head_key)[:, 0]


def _split(key: jax.Array | None) -> tuple[Any, ...]:
    return (None, None) if key is None else tuple(jax.random.split(key))


def _padded_positions(model: Model, words: jax.Array, columns: jax.Array) -> jax.Array:
    if not model.config.family.counts_positions:
        return columns
    counted = words != (pad := model.config.pad_token_id)
    return pad + jnp.where(counted, jnp.cumsum(counted, -1, dtype=jnp.int32), 0)


def _packed_positions(model: Model, words: jax.Array, cu_seqlens: jax.Array) -> jax.Array:
    tokens, pad = words.shape[-1], model.config.pad_token_id
    positions = packing.positions(cu_seqlens, tokens)
    if not model.config.family.counts_positions:
        return positions
    counted = (words != pad) & packing.is_real(cu_seqlens, tokens)
    return pad + jnp.where(counted, packing.count_within(counted, positions), 0)


def _encode_padded(
    model: Model, ids: Ids, mask: jax.Array | None, key: jax.Array | None, remat: bool
) -> jax.Array:
    like = ids.input_ids
    batch, length = like.shape
    pieces = _pieces(like)
    rows, width = batch // pieces, model.config.hidden_size

    limit = length if pieces > 1 else None

    # Where there is one piece, a reshape would otherwise take the rows for what is sharded.
    sharding = jax.typeof(like).sharding
    by_piece = sharding.update(spec=P(sharding.spec[0])) if sharding.spec[0] else None

    def cut(x: jax.Array) -> jax.Array:
        x = packing.shard_like(jnp.broadcast_to(x, like.shape), like, axes=1)
        return x.reshape(pieces, rows, length, out_sharding=by_piece)

    def one_piece(ids: Ids, mask: jax.Array | None, row_numbers: Any) -> jax.Array:
        if mask is None:
            cu_seqlens = jnp.asarray(np.arange(rows + 1, dtype=np.int32) * length)
            ids, hint = jax.tree.map(jnp.ravel, ids), length
        else:
            plan = packing.Packing(mask.astype(bool), rows * length)
            # No hint: a length that fills the buffer would tell the kernels that the batch is full.
            ids, cu_seqlens, hint = jax.tree.map(plan.pack, ids), plan.cu_seqlens, None
        # With one key, all pieces would have the same masks.
        own_key = None if key is None else jax.random.fold_in(key, row_numbers[:1, :1].sum())
        states = _encode(
            model, ids, cu_seqlens, own_key, remat=remat, max_seqlen=hint, length_limit=limit
        )
        return states.reshape(rows, length, width) if mask is None else plan.unpack(states)

    row_numbers = None if key is None else jnp.arange(batch, dtype=jnp.int32)[:, None]
    states = jax.vmap(one_piece)(*jax.tree.map(cut, (ids, mask, row_numbers)))
    return states.reshape(batch, length, width, out_sharding=by_piece)


def _pieces(input_ids: jax.Array) -> int:
    """Into how many parts to cut a batch, so that each device packs only its own rows."""
    sharding = jax.typeof(input_ids).sharding
    mesh = jax.sharding.get_abstract_mesh() if sharding.mesh.empty else sharding.mesh
    stated = math.prod(mesh.shape[name] for name in jax.tree.leaves(sharding.spec[0]))
    # A type does not tell which automatic axes shard the batch, so allow for all of them.
    automatic = math.prod(mesh.shape[name] for name in mesh.auto_axes)
    return stated * math.gcd(input_ids.shape[0] // stated, automatic) if automatic > 1 else stated


def _encode(
    model: Model, ids: Ids, cu_seqlens: jax.Array, key: jax.Array | None, **options: Any
) -> jax.Array:
    """The encoder on packed ids that have positions."""
    embedding_key, key = _split(key)
    keys = None if key is None else split_keys(key, (model.config.num_hidden_layers, 3))
    stream = Stream.of(_embed(model, ids, embedding_key, cu_seqlens))
    return _layers(model, stream, cu_seqlens, keys, **options)


@fuse
def _layers(
    model: Model,
    stream: Stream,
    cu_seqlens: jax.Array,
    keys: jax.Array | None,
    *,
    remat: bool,
    zero_spare_rows: bool = False,
    **lengths: int | None,
) -> jax.Array:
    specs, table = model.config.layer_specs, model.embeddings.relative_table
    if isinstance(model.layers, list):
        layers = [_rounded(own, model.dtype) for own in model.layers]
    else:
        layers = _rounded(model.layers, model.dtype).unstack()
    # Widened, so that the layers' gradients of it are summed in float32.
    bias = None if table is None else widen(table)[_relative_buckets()].T
    for index, (spec, own) in enumerate(zip(specs, layers, strict=True)):
        ending: dict[str, Any] = {"result": Recipe.of(own).qkv}
        if index + 1 == len(specs):
            ending = {"result": Format(), "zero_spare_rows": zero_spare_rows}
        run = functools.partial(layer, spec=spec, **ending, **lengths)
        own_keys = None if keys is None else keys[index]
        stream = (jax.checkpoint(run) if remat else run)(stream, own, cu_seqlens, bias, own_keys)
    return cast(jax.Array, stream.x)


def _rounded(layers: Layers, dtype: np.dtype) -> Layers:
    """The layers as their products take them."""
    if layers.qkv_weight.dtype == INT8 and not _extension.multiplies_fp8():
        return without_fp8(layers, dtype)
    if Recipe.of(layers) != FLOATS:
        return layers
    return layers._replace(**{name: getattr(layers, name).astype(dtype) for name in WEIGHTS})


# Fused, so that the kernel reads the token count in place. In one call with the layers, its
# gradient would keep more memory alive.
@fuse
def _embed(model: Model, ids: Ids, key: jax.Array | None, cu_seqlens: jax.Array) -> Any:
    p, (words, positions, types) = model.embeddings, ids
    assert positions is not None
    tables, indices = [p.word_table, p.position_table], [words, positions]
    if p.type_table is not None:
        tables.append(p.type_table)
        # Zeros that come from the positions share their fusion. A constant needs its own kernel.
        indices.append(jnp.minimum(positions, 0) if types is None else types)
    to = Recipe.of(model.layers[0] if isinstance(model.layers, list) else model.layers).qkv
    scale = None if to.scale is None else jnp.float32(to.scale)
    return embed(
        tables,
        indices,
        p.gamma,
        p.beta,
        model.config.layer_norm_eps,
        Output(model.dtype, to.dtype, scale, to.hadamard, keep_floats=to.dtype is not None),
        dropout_rate=0 if key is None else model.config.hidden_dropout_prob,
        dropout_key=key,
        token_count=cu_seqlens[..., -1],
    )


def _relative_buckets() -> np.ndarray:
    """MPNet's bucket for each distance from -128 to 128: its own below 8, then two an octave."""
    half = RELATIVE_BUCKETS // 2
    by_size = [n if n < 8 else min((n * n).bit_length() + 1, half - 1) for n in range(129)]
    return np.array([*by_size[::-1], *(half + bucket for bucket in by_size[1:])], np.int32)
