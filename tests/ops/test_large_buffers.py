"""Offsets beyond 32 bits. One test covers every op, so that only one process holds the memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fused_bert as fb
from support import harness, oracles
from support.harness import F16, normal

# The input repeats one example. Its odd length makes an offset that wraps land on other rows.
LENGTH, WIDTH, HEADS = 257, 1024, 16
EXAMPLES = 2**31 // (LENGTH * WIDTH) + 2
NORM = harness.norm_parameters(WIDTH, F16)
WEIGHT = normal(1, (WIDTH, WIDTH), F16, scale=WIDTH**-0.5)


def packed_attention(ops, x):
    tokens = x.reshape(-1, HEADS, WIDTH // HEADS)
    return ops.packed_attention((tokens,) * 3, np.arange(len(x) + 1) * LENGTH, scale=0.02)


def dot_product_attention(ops, x):
    return ops.dot_product_attention(*[x.reshape(len(x), LENGTH, HEADS, -1)] * 3, scale=0.02)


def embedding(ops, x):
    table = x.reshape(-1, WIDTH)
    return ops.embedding_layer_norm([table], [x.__array_namespace__().arange(len(table))], *NORM)


PROGRAMS = {
    "packed_attention": ("attention", packed_attention),
    "dot_product_attention": ("attention", dot_product_attention),
    "embedding_layer_norm": ("embedding", embedding),
    "linear": ("gemm", lambda ops, x: ops.linear(x, WEIGHT, residual=x)),
    "layer_norm": ("layer_norm", lambda ops, x: ops.layer_norm(x, *NORM, residual=x)),
}


@jax.jit
def repeated(example):
    return jnp.broadcast_to(example, (EXAMPLES, LENGTH, WIDTH))


@jax.jit
def last(examples):
    return examples[-1]


def failures(op, example, x):
    table, program = PROGRAMS[op]

    def run(x):
        return program(fb, x).reshape(x.shape)

    def last_result():
        into = jax.jit(lambda _, x: run(x), donate_argnums=0, keep_unused=True)
        return np.asarray(last(into(repeated(np.full_like(example, np.nan)), x)))

    expected = program(oracles, example).reshape(LENGTH, WIDTH)
    bound = harness.kernel_bound(harness.Call(run, example).on_cpu()[0], expected)
    for name, result in harness.on_each_kernel(table, F16, last_result):
        yield from harness.complaints(f"{op} on {name}", result, expected, bound)


@pytest.mark.gpu
def test_the_last_rows_of_a_huge_buffer_are_as_when_run_alone():
    if (jax.devices()[0].memory_stats() or {}).get("bytes_limit", np.inf) < 10e9:
        pytest.skip("needs 10 GB of GPU memory")
    example = normal(0, (1, LENGTH, WIDTH), F16)
    x = repeated(example)
    found = [failure for op in PROGRAMS for failure in failures(op, example, x)]
    harness.fail_on(found, f"The last of {EXAMPLES} examples:")
