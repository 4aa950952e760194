"""Each case, computed by stock JAX: XLA's own fusions and GEMMs, and cuDNN's attention."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import cases, data, jax_rotary, machine
from benchmarks.architectures import EPSILON
from benchmarks.jax_runner import Program


def implementation(query: Any = None) -> Literal["cudnn", "xla"]:
    """cuDNN, unless it cannot take the query, or the GPU is older than its attention."""
    suits = query is None or (query.dtype.itemsize == 2 and query.shape[-1] % 8 == 0)
    return "cudnn" if suits and (machine.sm() or 0) >= 80 else "xla"


def lengths_if_ragged(batch: cases.Batch) -> np.ndarray | None:
    """cuDNN is faster without lengths, so it gets them only where there is padding."""
    return None if batch.is_full else batch.lengths


def attend(query: Any, key: Any, value: Any, lengths: Any, mask: Any = None) -> jax.Array:
    if mask is not None:  # cuDNN does not broadcast a mask over the queries.
        mask = jnp.broadcast_to(mask[:, None, None, :], (len(mask), 1, *[mask.shape[1]] * 2))
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        mask=mask,
        query_seq_lengths=lengths,
        key_value_seq_lengths=lengths,
        implementation=implementation(query),
    )


def sum_and_normalize(terms: list[jax.Array], gamma: jax.Array, beta: jax.Array) -> jax.Array:
    z = functools.reduce(jnp.add, [term.astype(jnp.float32) for term in terms])
    scale = jax.lax.rsqrt(z.var(-1, keepdims=True) + EPSILON)
    return ((z - z.mean(-1, keepdims=True)) * scale * gamma + beta).astype(gamma.dtype)


def _real(values: jax.Array) -> jax.Array:
    return values.astype(jnp.float32) * data.INT8_SCALE


def embed(tables: Any, ids: Any, gamma: jax.Array, beta: jax.Array) -> jax.Array:
    return sum_and_normalize([table[i] for table, i in zip(tables, ids, strict=True)], gamma, beta)


def _dense(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    # XLA folds the bias into cuBLAS's epilogue only if the product is two-dimensional.
    return (x.reshape(-1, x.shape[-1]) @ weight + bias).reshape(*x.shape[:-1], -1)


def _dense_gelu(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    return jax.nn.gelu(_dense(x, weight, bias), approximate=False)


def _dense_norm(x: Any, weight: Any, bias: Any, residual: Any, gamma: Any, beta: Any) -> jax.Array:
    return sum_and_normalize([_dense(x, weight, bias), residual], gamma, beta)


LINEAR: dict[str, Any] = {"bias": _dense, "gelu": _dense_gelu, "norm": _dense_norm}


def embed_padded(p: dict[str, Any], ids: jax.Array) -> jax.Array:
    tables = [p[name] for name in ("word_table", "position_table", "type_table")]
    return embed(tables, [ids, jnp.arange(ids.shape[1]), 0], p["gamma"], p["beta"])


def encoder_layer(
    x: jax.Array,
    p: dict[str, Any],
    lengths: Any,
    heads: int,
    drop: Callable[[jax.Array], jax.Array] = lambda x: x,
) -> jax.Array:
    """One layer on `[sequences, padded, width]`, with `drop` where the hidden dropout goes."""
    projections = zip(p["qkv_weight"], p["qkv_bias"], strict=True)
    by_head = *x.shape[:2], heads, -1
    query, key, value = (_dense(x, *pair).reshape(by_head) for pair in projections)
    context = attend(query, key, value, lengths).reshape(x.shape)
    update = drop(_dense(context, p["out_weight"], p["out_bias"]))
    x = sum_and_normalize([update, x], p["attention_gamma"], p["attention_beta"])
    inner = _dense_gelu(x, p["up_weight"], p["up_bias"])
    update = drop(_dense(inner, p["down_weight"], p["down_bias"]))
    return sum_and_normalize([update, x], p["output_gamma"], p["output_beta"])


def unstacked_layers(case: cases.Encoder) -> list[dict[str, Any]]:
    cuts = np.cumsum(case.size.qkv_heads[:2]) * case.size.head_width

    def unstacked(index: int) -> dict[str, Any]:
        p = {name: array[index] for name, array in case.layers().items()}
        # Three projections, because slicing one result for cuDNN would copy it.
        return p | {name: np.split(x, cuts, -1) for name, x in p.items() if name.startswith("qkv")}

    return list(map(unstacked, range(case.size.layers)))


@functools.singledispatch
def programs(case: cases.Case) -> Iterator[Program]:
    raise NotImplementedError(type(case))


@programs.register
def _packed_attention(case: cases.PackedAttention) -> Iterator[Program]:
    qkv = map(case.batch.pad, case.qkv().swapaxes(0, 1))
    yield Program(implementation(), attend, (*qkv, lengths_if_ragged(case.batch)), case.batch)


@programs.register
def _padded_attention(case: cases.PaddedAttention) -> Iterator[Program]:
    padding = (
        (None, case.batch.mask) if case.padding == "mask" else (lengths_if_ragged(case.batch),)
    )
    yield Program(implementation(), attend, (*case.inputs(), *padding), case.batch)


@programs.register
def _layer_norm(case: cases.LayerNorm) -> Iterator[Program]:
    yield Program("xla", lambda *args: sum_and_normalize(list(args[:3]), *args[3:]), case.inputs())


@programs.register
def _layer_norm8(case: cases.LayerNorm8) -> Iterator[Program]:
    def normalize(x: Any, residual: Any, gamma: Any, beta: Any) -> jax.Array:
        y = sum_and_normalize([_real(x), _real(residual)], gamma.astype(jnp.float32), beta)
        return (y / data.INT8_SCALE).round().clip(-127, 127).astype(jnp.int8)

    yield Program("xla", normalize, case.inputs(), dtype="int8", decode=_real, streams=True)


@programs.register
def _conversion(case: cases.Quantize | cases.Interleave) -> Iterator[Program]:
    """None, since ours are XLA's fusions themselves."""
    return iter(())


@programs.register
def _embedding(case: cases.Embedding) -> Iterator[Program]:
    yield Program("xla", embed, case.inputs())


@programs.register
def _linear(case: cases.Linear) -> Iterator[Program]:
    yield Program("xla", LINEAR[case.epilogue], case.inputs())


@programs.register
def _encoder(case: cases.Encoder) -> Iterator[Program]:
    layer = jax.jit(functools.partial(encoder_layer, heads=case.size.heads))

    def encode(embedding: Any, layers: Any, ids: jax.Array, lengths: Any) -> jax.Array:
        x = embed_padded(embedding, ids)
        for parameters in layers:
            x = layer(x, parameters, lengths)
        return x

    ids = case.batch.pad(case.input_ids())
    args = case.embedding(), unstacked_layers(case), ids, lengths_if_ragged(case.batch)
    function = jax_rotary.encoder(case.size, implementation()) if case.size.family else encode
    yield Program("stock_jax", function, args, case.batch)
