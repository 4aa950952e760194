"""Rotary positions, and the norm of each head before them."""

import jax
import numpy as np
import pytest

import jax_fused_bert as fb
from support import gradients, harness, oracles
from support.cases import gemm, gemm_8bit
from support.harness import BF16, F16, F32, INT8, Call, int32, normal

POSITIONS = int32([0, 1, 2, 511, 0, -3, 77])


def heads(count, size, dtype, *leading):
    return normal(0, (*leading, len(POSITIONS), count, size), dtype)


def scales(*shape, dtype=F32):
    return (1 + normal(1, shape, F32, 0.25)).astype(dtype)


def test_a_quarter_turn_takes_each_half_to_the_other(backend):
    x, expected = np.array([[[1, 2, 3, 4]]], F32), [[[-3, -4, 1, 2]]]
    backend.check(fb.rope, x, int32([1]), theta=1, scaling=2 / np.pi, expected=expected)


@harness.cases(
    ("x", "options"),
    {
        "several passes": (heads(19, 64, F16), {"rotated_heads": 13}),
        "idle lanes": (heads(5, 48, BF16, 2), {"gamma": scales(48, dtype=BF16), "scaling": 4}),
        "a gamma for each head": (
            heads(7, 128, F16),
            {"gamma": scales(5, 128), "rotated_heads": 5},
        ),
        "the largest": (heads(3, 256, F32), {"gamma": scales(256), "epsilon": 0.5}),
        "no vectors": (heads(9, 26, F32), {"gamma": scales(8, 26), "rotated_heads": 8}),
        "one pair": (heads(33, 2, BF16), {"out_dtype": F32}),
    },
)
def test_values_and_gradients(backend, x, options):
    tables = "rope", "rope_backward"
    gradients.check(backend, fb.rope, x, POSITIONS, theta=10_000, tables=tables, **options)


def test_more_tokens_than_the_gpu_has_warps(backend):
    x, positions = normal(0, (20_011, 2, 16), F16), int32(range(20_011))
    gradients.check(backend, fb.rope, x, positions, theta=1e6, gamma=scales(16), tables=())


def test_angles_stay_accurate_at_far_positions(backend):
    """A frequency is within 2**-33 of a turn. A float32 angle would be 80 times further off."""
    positions = int32([32_767, 32_768, 131_071, 1_000_003])
    call = Call(
        fb.rope, np.resize(np.repeat(F32.type([1, 0]), 64), (4, 1, 128)), positions, theta=1e6
    )
    bound = positions[:, None, None] * 2 * np.pi * 2**-33 + 1e-6
    for name, result in backend.results(call):
        harness.fail_on(harness.complaints(name, result, call.oracle(), bound), call)


def test_the_other_heads_pass_through_exactly(backend):
    x = heads(5, 32, F16)
    x[:, 3, 0] = np.inf
    call = Call(fb.rope, x, POSITIONS, theta=100, gamma=scales(32), rotated_heads=3)
    for _, result in backend.results(call):
        np.testing.assert_array_equal(result[:, 3:], x[:, 3:])


@harness.cases(
    ("dtype", "tokens", "size", "has_gamma"),
    {
        "float16": (F16, 131, 64, True),
        "int8": (INT8, 131, 64, True),
        "narrow heads": (F16, 131, 32, False),
        "wide heads in several waves": (F16, 7001, 128, True),
    },
)
def test_a_product_that_rotates_its_own_result(backend, dtype, tokens, size, has_gamma):
    @fb.fuse
    def project(x, weight, bias, positions, gamma):
        qkv = fb.linear(x, weight, bias).reshape(tokens, 7, size)
        return fb.rope(qkv, positions, theta=1e4, gamma=gamma, rotated_heads=5)

    tokens = tokens if backend.is_gpu else 131
    layer = (gemm_8bit if dtype == INT8 else gemm).layer(tokens, 80, 7 * size, dtype)
    positions, gamma = 32_700 + int32(range(tokens)), scales(5, size) if has_gamma else None
    call, qkv = Call(project, *layer, positions, gamma), oracles.linear(*layer).reshape(-1, 7, size)
    expected = oracles.rope(qkv, positions, theta=1e4, gamma=gamma, rotated_heads=5)
    reference = call.on_cpu()
    bound = harness.kernel_bound(reference, expected)
    assert bound < 0.02
    if backend.is_gpu:
        for name, result in harness.on_each_kernel("gemm", dtype, call.on_gpu):
            harness.fail_on(harness.complaints(name, result, expected, bound), call)


@pytest.mark.parametrize("has_gamma", [False, True])
def test_the_gradient_keeps_the_input_only_for_a_norm(has_gamma):
    x, gamma = heads(2, 8, F32), scales(8) if has_gamma else None
    _, pull = jax.vjp(lambda x: fb.rope(x, POSITIONS, theta=100, gamma=gamma), x)
    assert any(np.array_equal(kept, x) for kept in jax.tree.leaves(pull)) == has_gamma


@harness.rejected(
    ({"x": heads(2, 7, F32)}, ValueError, "with an even head size, got (7, 2, 7)"),
    ({"x": np.ones((7, 8), F32)}, ValueError, "[..., tokens, heads, head_size]"),
    ({"positions": POSITIONS[:2]}, ValueError, "[..., tokens=7], got (2,)"),
    ({"positions": POSITIONS.astype(F32)}, TypeError, "positions must be integers"),
    ({"theta": 0}, ValueError, "theta must be positive"),
    ({"scaling": -1}, ValueError, "scaling must be positive"),
    ({"rotated_heads": 3}, ValueError, "at most the 2 of x, got 3"),
    ({"gamma": scales(4)}, ValueError, "gamma must have shape [head_size=8]"),
    ({"gamma": scales(2, 8), "rotated_heads": 1}, ValueError, "[1, head_size=8], got (2, 8)"),
    ({"out_dtype": INT8}, TypeError, "out_dtype must be float16"),
)
def test_bad_arguments(arguments, error, message):
    good = {"x": heads(2, 8, F32), "positions": POSITIONS, "theta": 100}
    harness.assert_rejects(fb.rope, good | arguments, error, message)
