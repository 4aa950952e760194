import functools
import math
import re

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_fused_bert as fb
from support import harness, oracles
from support.cases.gemm import TRANSPOSES, layer, post_norm, product, sizes
from support.harness import BF16, DTYPES, F16, F32, KERNELS, alternating, identity_norm, normal

ACTIVATIONS = [name for name in oracles.ACTIVATIONS if name]


def traced(value):
    return np.array(value, F32)


@harness.every_dtype
@pytest.mark.parametrize(
    "sizes", [(1, 64, 64), (129, 312, 264), (300, 384, 1152), (65, 37, 131), (5, 3072, 72)], ids=str
)
def test_linear_sizes(backend, dtype, sizes):
    backend.check(fb.linear, *layer(*sizes, dtype))


@pytest.mark.parametrize("n", [1, 2, 30522])
def test_linear_widths_of_heads(backend, n):
    backend.check(fb.linear, *layer(17, 64, n, F16))


@harness.every_dtype
def test_linear_counts_odd_sizes_exactly(backend, dtype):
    x, weight, bias = (np.ones(shape, dtype) for shape in [(3, 37), (37, 5), 5])
    backend.check(fb.linear, x, weight, bias, expected=38)


@harness.every_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_comes_between_bias_and_residual(backend, dtype, activation):
    residual = normal(3, (70, 136), dtype)
    backend.check(fb.linear, *layer(70, 72, 136, dtype), activation=activation, residual=residual)


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_far_from_zero(backend, dtype, activation):
    x = np.geomspace(4, 60000, 64).reshape(8, 8).astype(dtype)
    # Each side is judged alone, or the large results would excuse any error in the small ones.
    identity = np.eye(8, dtype=dtype)
    backend.check(fb.linear, x, identity, activation=activation)
    if (activation, dtype) != ("gelu", F16):
        backend.check(fb.linear, -x, identity, activation=activation)
        return
    # A 16-bit GELU is specified to within 3e-5, which is more than a rounding step in this tail.
    call = harness.Call(fb.linear, -x, identity, activation=activation)
    for name, result in backend.results(call):
        np.testing.assert_allclose(result.astype(F32), call.oracle(), 0, 3e-5, err_msg=name)


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_a_float32_result_gets_the_exact_gelu(backend, dtype):
    x, weight = np.full((8, 8), -3, dtype), np.eye(8, dtype=dtype)
    backend.check(fb.linear, x, weight, activation="gelu", out_dtype=F32, expected=-0.004049694)


@harness.every_dtype
@pytest.mark.parametrize("n", [7, 200, 384, 768, 1024, 2048])
def test_norm_widths(backend, dtype, n):
    backend.check(fb.linear, *layer(150, 136, n, dtype), **post_norm(150, n, dtype))


def test_norm_without_bias_or_residual(backend):
    x, weight, _ = layer(70, 64, 384, F16)
    norm = harness.norm_parameters(384)
    backend.check(fb.linear, x, weight, activation="relu", norm=norm, epsilon=0.5)


@harness.cases(
    ("m", "k", "n", "dtype", "options"),
    {
        "qkv": (1, 768, 2304, BF16, {}),
        "up": (13, 768, 3072, F16, {"activation": "gelu"}),
        "down": (33, 3072, 768, F16, {"residual": normal(3, (33, 768), F16)}),
        "out with norm": (16, 768, 768, F16, post_norm(16, 768, F16)),
        "down with norm": (128, 3072, 768, BF16, post_norm(128, 768, BF16)),
        "uneven depth with norm": (7, 1544, 384, F16, post_norm(7, 384, F16)),
    },
)
def test_few_rows_and_a_long_sum(backend, m, k, n, dtype, options):
    backend.check(fb.linear, *layer(m, k, n, dtype), **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "dtype", "with_norm"),
    [(384, F16, True), (768, BF16, True), (1024, F16, True), (776, F16, False)],
    ids=str,
)
def test_more_tiles_than_the_gpu_has_blocks(n, dtype, with_norm):
    m = harness.REPEATING.ROWS
    options = post_norm(m, n, dtype)
    if not with_norm:
        options = {"residual": options["residual"], "activation": "gelu"}
    harness.REPEATING.check(fb.linear, *layer(m, 136, n, dtype), **options)


@harness.cases(
    ("bias", "residual"),
    {
        "a large mean": (alternating(10000, 10001, 768, F32)[0], np.zeros((1, 768), F16)),
        "squares beyond float16": (None, np.eye(1, 768, dtype=F16) * 30000),
        "a sum beyond float16": (
            alternating(40000, -40000, 768, F16)[0],
            alternating(40000, -40000, 768, F16),
        ),
        "zeros": (None, np.zeros((1, 768), F16)),
    },
)
def test_norm_of_rows_that_need_wide_statistics(backend, bias, residual):
    x, weight = np.zeros((1, 64), F16), np.ones((64, 768), F16)
    # XLA's older emitters, which users do not get, miss the large mean's result by a step.
    options = {"residual": residual, "norm": identity_norm(768)}
    backend.check_call(harness.DefaultEmittersCall(fb.linear, x, weight, bias, **options))


def test_nan_stays_in_its_row(backend):
    x, *parameters = layer(70, 72, 384, F16)
    x[1::2, [0, -1]] = np.nan
    backend.check(fb.linear, x, *parameters, **post_norm(70, 384, F16))


@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [(BF16, None), (F16, F32), (BF16, F32), (BF16, F16), (F32, BF16)],
    ids=str,
)
def test_linear_mixed_dtypes(backend, dtype, out_dtype):
    args, options = layer(33, 64, 384, dtype, F32), post_norm(33, 384, dtype, F32)
    backend.check(fb.linear, *args, residual=options["residual"], out_dtype=out_dtype)
    options["norm"] = options["norm"][0], options["norm"][1].astype(F16)
    backend.check(fb.linear, *args, **options, out_dtype=out_dtype)


@pytest.mark.parametrize("leading", [(), (2, 3, 5), (0,), (3, 0)], ids=str)
def test_linear_leading_axes(backend, leading):
    _, weight, bias = layer(1, 64, 72, F16)
    x, residual = normal(0, (*leading, 64), F16), normal(3, (*leading[-1:], 72), F16)
    backend.check(fb.linear, x, weight, bias, residual=residual)


def test_linear_of_no_features_is_its_epilogue(backend):
    backend.check(fb.linear, *layer(5, 0, 64, F16), **post_norm(5, 64, F16))


@pytest.mark.parametrize("sizes", [(3, 37, 5), (9, 64, 384)], ids=str)
def test_operands_sliced_from_stacks(backend, sizes):
    options = post_norm(sizes[0], sizes[2], F16)
    backend.check_call(harness.SlicedCall(fb.linear, *layer(*sizes, F16), **options))


@harness.quick_property
@given(
    m=st.integers(4, 400),
    k=sizes(600),
    n=sizes(1100),
    dtype=st.sampled_from(DTYPES),
    activation=st.sampled_from(list(oracles.ACTIVATIONS)),
    names=st.sets(st.sampled_from(["residual", "norm"])),
)
def test_any_linear(backend, m, k, n, dtype, activation, names):
    options = {name: value for name, value in post_norm(m, n, dtype).items() if name in names}
    backend.check(fb.linear, *layer(m, k, n, dtype), activation=activation, **options)


@harness.every_dtype
@pytest.mark.parametrize("transposes", TRANSPOSES, ids=str)
@pytest.mark.parametrize(("m", "k", "n"), [(136, 200, 264), (67, 37, 131)])
def test_gemm_transposes(backend, dtype, transposes, m, k, n):
    args, options = product(m, k, n, dtype, transposes)
    backend.check(fb.gemm, *args, normal(2, (m, n), dtype), alpha=-0.7, beta=1.3, **options)


@harness.cases(
    ("a", "b", "c"),
    {
        "all batched": ((3,), (3,), (3,)),
        "shared a": ((), (3,), (3,)),
        "shared b": ((3,), (), (3,)),
        "shared c": ((3,), (3,), ()),
        "only c": ((), (), (3,)),
        "outer product": ((2, 1), (3,), (2, 1)),
        "empty": ((0,), (0,), ()),
    },
)
@pytest.mark.parametrize("transposed", [False, True])
def test_gemm_batches_broadcast(backend, a, b, c, transposed):
    args, options = product(40, 72, 24, F16, (transposed, transposed), (a, b))
    backend.check(fb.gemm, *args, normal(2, (*c, 40, 24), F16), beta=0.5, **options)


@harness.needs_extension
@pytest.mark.parametrize("mapped", ["a", "b", "c", "ab", "ac", "bc"])
@pytest.mark.parametrize("by", ["broadcasting", "vmap"])
def test_gemm_does_not_copy_a_shared_operand(mapped, by):
    args = [np.zeros((5,) * (name in mapped) + (64, 64), F16) for name in "abc"]
    function = functools.partial(fb.gemm, beta=1.0)
    if by == "vmap":
        function = jax.vmap(function, [0 if name in mapped else None for name in "abc"])
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    types = re.search(r"custom_call .* : \((.*)\) ->", text)[1]
    sizes = [math.prod(map(int, x.split("x"))) for x in re.findall(r"<([\dx]+)xf16>", types)]
    assert sizes == [x.size for x in args]


def test_linear_with_a_residual_that_the_batch_shares(backend):
    x, weight, bias = layer(3 * 70, 72, 384, F16)
    backend.check(fb.linear, x.reshape(3, 70, 72), weight, bias, **post_norm(70, 384, F16))


def test_gemm_batch_beyond_the_grid_limit(backend):
    args, _ = product(2, 8, 8, F16, batches=[(70_000,)] * 2)
    backend.check(fb.gemm, *args)


@harness.every_dtype
def test_gemm_traced_alpha_and_beta(backend, dtype):
    args, _ = product(24, 1024, 40, dtype)
    backend.check(fb.gemm, *args, normal(2, (24, 40), dtype), alpha=traced(1.7), beta=traced(-0.3))


@pytest.mark.parametrize("beta", [0, traced(0)], ids=["static", "traced"])
def test_gemm_ignores_c_when_beta_is_zero(backend, beta):
    args, _ = product(24, 64, 40, F16)
    backend.check(fb.gemm, *args, np.resize(np.array([np.nan, np.inf], F16), (24, 40)), beta=beta)


def test_gemm_scales_before_it_rounds(backend):
    a = np.full((8, 64), 256, F16)
    backend.check(fb.gemm, a, a, alpha=2.0**-22, transpose_b=True, expected=1)


@pytest.mark.parametrize(("dtype", "out_dtype"), [(F16, F32), (F16, BF16), (F32, F16)], ids=str)
def test_gemm_out_dtype(backend, dtype, out_dtype):
    args, _ = product(24, 64, 40, dtype)
    backend.check(fb.gemm, *args, normal(2, (24, 40), dtype), beta=2, out_dtype=out_dtype)


@pytest.mark.parametrize(("m", "k", "n"), [(8, 0, 16), (0, 8, 16), (8, 16, 0)])
def test_gemm_of_empty_matrices(backend, m, k, n):
    args, _ = product(m, k, n, F16)
    backend.check(fb.gemm, *args, normal(2, (m, n), F16), beta=2)


@harness.quick_property
@given(
    m=sizes(300),
    k=sizes(600),
    n=sizes(300),
    dtype=st.sampled_from(DTYPES),
    transposes=st.sampled_from(TRANSPOSES),
    batches=st.tuples(*[st.sampled_from([(), (1,), (3,)])] * 2),
    beta=st.sampled_from([0, -1.5]),
)
def test_any_gemm(backend, m, k, n, dtype, transposes, batches, beta):
    args, options = product(m, k, n, dtype, transposes, batches)
    backend.check(fb.gemm, *args, normal(2, (m, n), dtype), beta=traced(beta), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("op", [fb.linear, fb.gemm], ids=["linear", "gemm"])
def test_float32_follows_the_precision_setting(op):
    args, _ = product(136, 264, 72, F32)
    harness.check_tf32(op, *args)
    KERNELS.check(op, *args)


def test_ragged_edges_on_every_kernel(backend):
    ran = backend.check(fb.linear, *layer(131, 72, 264, F16), activation="gelu")
    ran |= backend.check(fb.linear, *layer(131, 72, 384, F16), **post_norm(131, 384, F16))
    ran |= backend.check(fb.linear, *layer(3, 776, 384, F16), **post_norm(3, 384, F16))
    ran |= backend.check(fb.linear, *layer(131, 72, 272, F16), activation="gelu", gated=True)
    for m, k, n, dtype in [(72, 40, 24, F16), (5, 37, 3, F16), (5, 37, 3, F32)]:
        args, options = product(m, k, n, dtype, (True, True), [(2,), ()])
        ran |= backend.check(fb.gemm, *args, normal(2, (m, n), dtype), beta=1, **options)
    backend.assert_all_ran("gemm", ran)


def test_linear_gradients():
    options = post_norm(5, 12, F32)
    harness.check_gradients(fb.linear, *layer(5, 7, 12, F32), activation="gelu", **options)


@pytest.mark.parametrize("transposed", [False, True])
def test_gemm_gradients(transposed):
    args, options = product(5, 7, 3, F32, (transposed, transposed), [(2,), ()])
    c = normal(2, (5, 3), F32)
    harness.check_gradients(fb.gemm, *args, c, alpha=traced(0.7), beta=traced(0), **options)


A, B, C, VECTOR = (np.ones(shape, F16) for shape in [(2, 8), (8, 4), (2, 4), 4])


@harness.rejected(
    ({"x": A.astype(np.int32)}, TypeError, "x must be float16, bfloat16, float32 or float64, got"),
    ({"weight": B.astype(F32)}, TypeError, "weight must have the dtype of x, float16, got float32"),
    ({"weight": B.T}, ValueError, "weight must have shape [in=8, out], got (4, 8)"),
    ({"bias": A[0]}, ValueError, "bias must have shape [out=4], got (8,)"),
    ({"residual": A}, ValueError, "residual must have shape [..., out=4], got (2, 8)"),
    ({"residual": C.astype(BF16)}, TypeError, "residual must have the dtype of x, float16, got"),
    ({"activation": "swish"}, ValueError, "'relu', 'silu', 'tanh'], got 'swish'"),
    ({"activation": np.tanh}, ValueError, "activation must be one of"),
    ({"norm": VECTOR}, TypeError, "norm must be a pair (gamma, beta), got"),
    ({"norm": (VECTOR, A[0])}, ValueError, "beta must have shape [out=4], got (8,)"),
    ({"epsilon": -1}, ValueError, "epsilon must be finite and at least 0, got -1"),
)
def test_bad_input_to_linear(arguments, error, message):
    harness.assert_rejects(fb.linear, {"x": A, "weight": B} | arguments, error, message)


@harness.rejected(
    ({"a": A[0]}, ValueError, "a must have at least two axes, got (8,)"),
    ({"b": B.astype(F32)}, TypeError, "b must have the dtype of a, float16, got float32"),
    ({"b": B.T}, ValueError, "b must have shape [..., k=8, n], got (4, 8)"),
    ({"transpose_a": True}, ValueError, "b must have shape [..., k=2, n], got (8, 4)"),
    ({"transpose_b": True}, ValueError, "b must have shape [..., n, k=8], got (8, 4)"),
    ({"c": C[:1]}, ValueError, "c must have shape [..., m=2, n], got (1, 4)"),
    ({"c": A}, ValueError, "c must have shape [..., n=4], got (2, 8)"),
    ({"a": np.stack([A] * 2), "b": np.stack([B] * 3)}, ValueError, "with (2,), got (3, 8, 4)"),
    ({"beta": 0.5}, ValueError, "beta must be 0 when there is no c, got 0.5"),
    ({"alpha": VECTOR}, ValueError, "alpha must have shape [], got (4,)"),
    ({"alpha": 1j}, TypeError, "alpha must be real, got complex64"),
)
def test_bad_input_to_gemm(arguments, error, message):
    harness.assert_rejects(fb.gemm, {"a": A, "b": B} | arguments, error, message)
