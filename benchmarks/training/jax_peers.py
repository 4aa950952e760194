"""Each training case, computed by stock JAX: XLA's own gradients, and cuDNN's attention."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import jax_peers as forward
from benchmarks.jax_peers import programs
from benchmarks.jax_runner import Program
from benchmarks.training import cases, checks, gradient
from benchmarks.training.cases import KEY, QKV, RATE, TABLES, Arrays


def _attend(p: Any, lengths: Any, mask: Any = None) -> jax.Array:
    return forward.attend(*(p[name] for name in QKV), lengths, mask)


def dropout(x: jax.Array, key: jax.Array, rate: float) -> jax.Array:
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def _drop_and_normalize(p: Any, key: jax.Array) -> jax.Array:
    terms = [dropout(p["x"] + p["bias"], key, RATE), p["residual"]]
    return forward.sum_and_normalize(terms, p["gamma"], p["beta"])


@programs.register
def _packed_attention(case: cases.AttentionGrad) -> Iterator[Program]:
    """None with dropout, which `jax.nn.dot_product_attention` lacks."""
    if not case.dropout_rate:
        batch = case.batch
        padded = jax.tree.map(batch.pad, (case.cotangent(), case.operands()))
        args = *padded, forward.lengths_if_ragged(batch)
        yield gradient.program(case, forward.implementation(), _attend, *args, padded=batch)


@programs.register
def _padded_attention(case: cases.PaddedAttentionGrad) -> Iterator[Program]:
    mask = {"mask": case.batch.mask, "none": None}[case.padding]
    args = case.cotangent(), case.operands(), None, mask
    yield gradient.program(case, forward.implementation(), _attend, *args, padded=case.batch)


@programs.register
def _dropout_norm(case: cases.DropoutNorm) -> Iterator[Program]:
    yield Program(
        "xla",
        _drop_and_normalize,
        (case.operands(), KEY),
        sample=lambda out: checks.sample(case, {"out": out}, "xla"),
    )


@programs.register
def _dropout_norm_grad(case: cases.DropoutNormGrad) -> Iterator[Program]:
    yield gradient.program(case, "xla", _drop_and_normalize, case.cotangent(), case.operands(), KEY)


@programs.register
def _embedding(case: cases.EmbeddingGrad) -> Iterator[Program]:
    def embed(p: Any, ids: list[jax.Array]) -> jax.Array:
        return forward.embed([p[name] for name in TABLES], ids, p["gamma"], p["beta"])

    yield gradient.program(case, "xla", embed, case.cotangent(), case.operands(), case.ids())


@programs.register
def _linear(case: cases.LinearGrad) -> Iterator[Program]:
    project = forward.LINEAR[case.epilogue]
    yield gradient.program(case, "xla", lambda p: project(**p), case.cotangent(), case.operands())


@programs.register
def _train(case: cases.Train) -> Iterator[Program]:
    if case.size.family:
        return
    batch, drop = case.batch, functools.partial(dropout, rate=case.dropout_rate)

    def rounded(parameters: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(case.dtype), parameters)

    @jax.jit
    def layer(x: jax.Array, p: dict[str, Any], lengths: Any, key: jax.Array) -> jax.Array:
        keys = iter(jax.random.split(key))
        return forward.encoder_layer(
            x, rounded(p), lengths, case.size.heads, lambda x: drop(x, next(keys))
        )

    def encode(parameters: Any, ids: jax.Array, lengths: Any, key: jax.Array) -> jax.Array:
        embedding, layers = parameters
        key, *keys = jax.random.split(key, 1 + len(layers))
        # The tables stay in float32, because XLA's scatter in 16 bits is very slow.
        norm = rounded({name: embedding[name] for name in ("gamma", "beta")})
        x = drop(forward.embed_padded(embedding | norm, ids), key)
        for p, key in zip(layers, keys, strict=True):
            x = layer(x, p, lengths, key)
        return x

    def named(gradients: Any) -> Arrays:
        embedding, (first, *_) = gradients
        joined = {name: np.concatenate(first[name], -1) for name in ("qkv_weight", "qkv_bias")}
        return embedding | first | joined

    parameters = case.embedding(), forward.unstacked_layers(case)
    inputs = batch.pad(case.input_ids()), forward.lengths_if_ragged(batch), KEY
    args = batch.pad(case.cotangent()), parameters, *inputs
    yield gradient.program(case, "stock_jax", encode, *args, named=named, padded=batch)
