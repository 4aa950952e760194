"""For each kind of call, its inputs and the two ways to compute it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused_bert as fb
from benchmarks import cases, data, jax_peers, ours
from benchmarks.architectures import POSITIONS, TOKEN_TYPES, VOCABULARY, Size
from benchmarks.cases import Batch
from benchmarks.training.cases import KEY, RATE
from benchmarks.training.jax_peers import dropout


class Contender(NamedTuple):
    """`function(examples, parameters, constants)`.

    vmap maps the examples, and a gradient is that of all their floats and of the parameters.
    """

    function: Callable[[Any, Any, Any], Any]
    examples: Any
    parameters: Any = None
    constants: Any = None


class Pair(NamedTuple):
    """Ours and the peer. Their results are `alike` unless their masks or their padding differ."""

    ours: Contender
    peer: Contender
    alike: bool = True
    differentiable: bool = True

    @classmethod
    def of(cls, ours: Any, peer: Any, *inputs: Any, **flags: bool) -> "Pair":
        return cls(Contender(ours, *inputs), Contender(peer, *inputs), **flags)


def _norm(width: int, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    return data.gain("gamma", width, dtype=dtype), data.weight("beta", width, dtype=dtype)


def _bytes(x: jax.Array, dtype: str, axis: int = -1) -> tuple[jax.Array, jax.Array]:
    """Values in 8 bits, and their scales along an axis."""
    wide, largest = x.astype(jnp.float32), 127 if dtype == "int8" else 448
    scale = jnp.abs(wide).max(axis) / largest
    steps = wide / jnp.expand_dims(scale, axis)
    return (steps.round() if dtype == "int8" else steps).astype(dtype), scale


def _parts(x: fb.Quantized) -> tuple[jax.Array, jax.Array]:
    return x.values, x.scale


def layer_norm(dtype: str, rows: int, width: int, kind: str) -> Pair:
    """`kind` is "plain", or with a residual "skip", "dropout" or "int8" for an 8-bit result."""
    x = data.normal("x", rows, width, dtype=dtype)
    skip = None if kind == "plain" else data.normal("skip", rows, width, dtype=dtype)

    def fused(terms: Any, norm: Any, key: jax.Array) -> Any:
        if kind == "int8":
            return _parts(fb.layer_norm(terms[0], *norm, residual=terms[1], out_dtype="int8"))
        options = {"dropout_rate": RATE, "dropout_key": key} if kind == "dropout" else {}
        return fb.layer_norm(terms[0], *norm, residual=terms[1], **options)

    def plain(terms: Any, norm: Any, key: jax.Array) -> Any:
        x = dropout(terms[0], key, RATE) if kind == "dropout" else terms[0]
        y = jax_peers.sum_and_normalize(jax.tree.leaves((x, terms[1])), *norm)
        return _bytes(y, "int8") if kind == "int8" else y

    flags = {"alike": kind != "dropout", "differentiable": kind != "int8"}
    return Pair.of(fused, plain, (x, skip), _norm(width, dtype), KEY, **flags)


def embedding(dtype: str, rows: int, width: int, tables: int) -> Pair:
    heights = (VOCABULARY, POSITIONS, TOKEN_TYPES, 1024, 1024)[:tables]
    arrays = [data.normal(f"table{i}", x, width, dtype=dtype) for i, x in enumerate(heights)]
    return Pair.of(
        lambda ids, p, _: fb.embedding_layer_norm(p[0], ids, *p[1]),
        lambda ids, p, _: jax_peers.embed(p[0], ids, *p[1]),
        [data.ids(rows, height) for height in heights],
        (arrays, _norm(width, dtype)),
    )


def linear(dtype: str, rows: int, depth: int, width: int, epilogue: str) -> Pair:
    """`epilogue` is "bias", "gelu" or "norm", or "wide" for a float32 result."""
    x = data.normal("x", rows, depth, dtype=dtype)
    weights = data.weight("weight", depth, width, dtype=dtype), data.weight("b", width, dtype=dtype)
    if epilogue == "norm":
        return Pair.of(
            lambda x, p, _: fb.linear(x[0], *p[:2], residual=x[1], norm=p[2:]),
            lambda x, p, _: jax_peers.LINEAR["norm"](x[0], *p[:2], x[1], *p[2:]),
            (x, data.normal("skip", rows, width, dtype=dtype)),
            (*weights, *_norm(width, dtype)),
        )
    if epilogue == "wide":
        return Pair.of(
            lambda x, p, _: fb.linear(x, *p, out_dtype=jnp.float32),
            lambda x, p, _: jnp.matmul(x, p[0], preferred_element_type=jnp.float32) + p[1],
            x,
            weights,
        )
    return Pair.of(
        lambda x, p, _: fb.linear(x, *p, activation="gelu" if epilogue == "gelu" else None),
        lambda x, p, _: jax_peers.LINEAR[epilogue](x, *p),
        x,
        weights,
    )


def linear8(dtype: str, rows: int, depth: int, width: int) -> Pair:
    def operand(name: str, count: int) -> tuple[np.ndarray, np.ndarray]:
        values = data.int8(name, count, depth)
        values = values if dtype == "int8" else data.normal(name, count, depth, dtype=dtype)
        return values, data.gain(name, count, dtype="float32")

    def fused(x: Any, weight: Any, _: None) -> jax.Array:
        return fb.linear(fb.Quantized(*x, jnp.bfloat16), fb.Quantized(*weight, jnp.bfloat16, -2))

    def plain(x: Any, weight: Any, _: None) -> jax.Array:
        wide = jnp.int32 if dtype == "int8" else jnp.float32
        y = jnp.einsum("mk,nk->mn", x[0], weight[0], preferred_element_type=wide)
        return (y * x[1][:, None] * weight[1]).astype(jnp.bfloat16)

    return Pair.of(fused, plain, operand("x", rows), operand("w", width), differentiable=False)


def gemm(dtype: str, batch: int, m: int, k: int, n: int, stored: str) -> Pair:
    """`stored` has an "n" or, for a transposed operand, a "t" for each of the two."""
    flips, leading = [x == "t" for x in stored], (batch,) * (batch > 1)
    shapes = (k, m) if flips[0] else (m, k), (n, k) if flips[1] else (k, n)
    a, b = (data.normal(x, *leading, *y, dtype=dtype) for x, y in zip("ab", shapes, strict=True))
    return Pair.of(
        lambda a, b, _: fb.gemm(a, b, transpose_a=flips[0], transpose_b=flips[1]),
        lambda a, b, _: (a.mT if flips[0] else a) @ (b.mT if flips[1] else b),
        a,
        b,
    )


def attention(dtype: str, batch: int, length: int, heads: int, size: int, option: str) -> Pair:
    """`dot_product_attention` with one option, or `padded_attention` if that is "fused"."""
    key_length = 4 * length if option == "cross" else length
    key_heads = heads // 4 if option == "grouped" else heads
    qkv = [data.normal("query", batch, length, heads, size, dtype=dtype)]
    qkv += [data.normal(x, batch, key_length, key_heads, size, dtype=dtype) for x in "kv"]
    ragged = Batch.ragged(batch, length // 2 + 1, 1, length)
    arrays = {
        "lengths": lambda: dict.fromkeys(
            ("query_seq_lengths", "key_value_seq_lengths"), ragged.lengths
        ),
        "key_mask": lambda: {"mask": ragged.mask[:, None, None]},
        "mask": lambda: {"mask": data.normal("mask", batch, 1, length, length) < 1},
        "bias": lambda: {"bias": data.normal("bias", 1, heads, length, length, dtype=dtype)},
    }.get(option.removeprefix("learned_"), dict)()
    static: dict[str, Any] = {"is_causal": option in ("causal", "window")}
    if option == "window":
        static["local_window_size"] = length // 8, 0

    def fused(qkv: Any, learned: Any, given: Any) -> jax.Array:
        return fb.dot_product_attention(*qkv, **learned, **given, **static)

    def plain(qkv: Any, learned: Any, given: Any) -> jax.Array:
        if option == "key_mask":  # cuDNN does not broadcast a mask over the queries.
            given = {"mask": jnp.broadcast_to(given["mask"], (batch, 1, length, length))}
        options = learned | given | static
        return jax.nn.dot_product_attention(
            *qkv, **options, implementation=jax_peers.implementation(qkv[0])
        )

    if option == "fused":
        return Pair.of(
            lambda x, *_: fb.padded_attention(x),
            lambda x, *_: plain(jnp.unstack(x, axis=2), {}, {}),
            data.normal("qkv", batch, length, 3, heads, size, dtype=dtype),
        )
    inputs = (arrays, {}) if option.startswith("learned") else ({}, arrays)
    return Pair.of(fused, plain, qkv, *inputs, alike=option != "lengths")


def packed_attention(dtype: str, batch: Batch, heads: int, size: int) -> Pair:
    """The peer gets its input padded, for free."""
    return Pair(
        Contender(
            lambda qkv, _, offsets: fb.packed_attention(qkv, offsets, max_seqlen=batch.longest),
            data.normal("qkv", batch.tokens, 3, heads, size, dtype=dtype),
            constants=batch.cu_seqlens,
        ),
        Contender(
            lambda qkv, _, lengths: jax_peers.attend(*qkv, lengths),
            [data.normal(x, *batch.mask.shape, heads, size, dtype=dtype) for x in "qkv"],
            constants=jax_peers.lengths_if_ragged(batch),
        ),
        alike=False,
    )


def quantize(dtype: str, rows: int, width: int, to: str) -> Pair:
    return Pair.of(
        lambda x, *_: _parts(fb.quantize(x, to)),
        lambda x, *_: _bytes(x, to),
        data.normal("x", rows, width, dtype=dtype),
        differentiable=False,
    )


def dequantize(dtype: str, rows: int, width: int) -> Pair:
    return Pair.of(
        lambda x, *_: fb.dequantize(fb.Quantized(*x, np.dtype(dtype))),
        lambda x, *_: (x[0] * x[1][:, None]).astype(dtype),
        (data.int8("x", rows, width), data.gain("scales", rows, dtype="float32")),
        differentiable=False,
    )


def interleave(dtype: str, rows: int, width: int) -> Pair:
    """There and back, with the interleaved array as a result too."""

    def both(there: Any, back: Any) -> Any:
        return lambda x, *_: (y := there(x), back(-y))

    return Pair.of(
        both(fb.interleave, fb.deinterleave),
        both(
            lambda x: x.reshape(rows, -1, 32).swapaxes(0, 1),
            lambda x: x.swapaxes(0, 1).reshape(rows, width),
        ),
        data.int8("x", rows, width).view(dtype),
        differentiable=False,
    )


def packing(dtype: str, batch: Batch, width: int, op: str) -> Pair:
    size, shape = batch.mask.size, (*batch.mask.shape, width)

    def pack(x: jax.Array, _: None, mask: jax.Array) -> jax.Array:
        (rows,) = jnp.nonzero(mask.ravel(), size=size, fill_value=size)
        return x.reshape(size, width).at[rows].get(mode="fill", fill_value=0)

    def unpack(x: jax.Array, _: None, mask: jax.Array) -> jax.Array:
        rows = jnp.where(mask, mask.cumsum().reshape(mask.shape) - 1, size)
        return x.at[rows].get(mode="fill", fill_value=0)

    x = data.normal("x", *shape, dtype=dtype)
    if op == "pack":
        return Pair.of(lambda x, _, mask: fb.pack(x, mask)[0], pack, x, None, batch.mask)
    rows = x.reshape(size, width)
    return Pair.of(lambda x, _, mask: fb.unpack(x, mask), unpack, rows, None, batch.mask)


def model(dtype: str, batch: Batch, size: Size, call: str) -> Pair:
    """`call` is "padded" or "packed", or a mode of `quantize`. The peer keeps `dtype`."""
    case = cases.Encoder("", batch, size, dtype=np.dtype(dtype))
    bert = ours.model_of(case)
    if eight_bits := call in ("int8", "fp8"):
        bert = jax.jit(fb.Bert.quantize, static_argnums=1)(bert, call)
    # Padding has ids that differ too, since XLA's 16-bit scatter takes seconds on one that repeats.
    ids = data.ids(batch.mask.size, VOCABULARY).reshape(batch.mask.shape)
    layer = functools.partial(jax_peers.encoder_layer, heads=size.heads)

    def packed(ids: jax.Array, bert: fb.Bert, offsets: jax.Array) -> jax.Array:
        return bert.packed(ids, offsets, max_seqlen=batch.longest).last_hidden_state

    def plain(ids: jax.Array, p: Any, lengths: Any) -> jax.Array:
        x = jax_peers.embed_padded(p[0], ids)
        return functools.reduce(lambda x, own: layer(x, own, lengths), p[1], x)

    parameters = case.embedding(), jax_peers.unstacked_layers(case)
    return Pair(
        Contender(packed, case.input_ids(), bert, batch.cu_seqlens)
        if call == "packed"
        else Contender(
            lambda x, bert, mask: bert(x, mask).last_hidden_state, ids, bert, batch.mask
        ),
        Contender(plain, ids, parameters, jax_peers.lengths_if_ragged(batch)),
        alike=False,
        differentiable=not eight_bits,
    )
