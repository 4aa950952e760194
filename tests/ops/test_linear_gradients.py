"""The backward of linear and gemm."""

import numpy as np
import pytest

import jax_fused_bert as fb
from support import gradients, harness, oracles
from support.cases.linear_gradients import check_linear, operands
from support.gradients import Backward, check
from support.harness import BF16, F16, F32, KERNELS, normal

EVERY_TABLE = "weight_gradient", "gemm", "layer_norm_backward"


@harness.every_dtype
def test_each_dtype_on_every_kernel(backend, dtype):
    check_linear(backend, 333, 256, 768, dtype, activation="gelu", tables=EVERY_TABLE)


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
@pytest.mark.parametrize("activation", [name for name in oracles.ACTIVATIONS if name])
def test_activations(backend, activation, dtype):
    # Sums of these are exact, so that no rounding takes relu across zero.
    x, weight, bias = (
        (np.round(8 * normal(seed, shape, F32)) / scale).astype(dtype)
        for seed, (shape, scale) in enumerate([((130, 64), 8), ((64, 136), 32), (136, 8)])
    )
    # A sum meets zero only where there is no bias, since the oracle's jitter would break a tie.
    bias = bias.astype(F32) + 2**-9
    x[0] = bias[::4] = 0
    check(backend, fb.linear, x, weight, bias, activation=activation, tables=())


ALL = "bias", "residual", "norm"


@harness.cases(
    ("sizes", "dtype", "given", "options"),
    {
        "no bias": ((200, 128, 256), BF16, (), {}),
        "residual": ((200, 128, 256), F16, ["bias", "residual"], {"parameters": F16}),
        "activation and residual": ((200, 128, 256), BF16, ["residual"], {"activation": "silu"}),
        "norm of 384": ((200, 1536, 384), F16, ALL, {"tables": EVERY_TABLE}),
        "norm of 768": (((3, 67), 768, 768), BF16, ALL, {"tables": EVERY_TABLE}),
        "norm of 1024": ((130, 256, 1024), F16, ALL, {"parameters": BF16, "epsilon": 0.5}),
        "norm alone": ((70, 64, 4096), BF16, ["norm"], {}),
        "norm after an activation": (
            (130, 384, 384),
            F16,
            ["bias", "norm"],
            {"activation": "gelu"},
        ),
        "everything in float32": ((130, 100, 312), F32, ALL, {"activation": "gelu_tanh"}),
        "shared residual": (((3, 20), 64, 128), F16, ALL, {"residual": normal(3, (20, 128), F16)}),
        "float32 result": ((130, 64, 128), BF16, ["bias", "residual"], {"out_dtype": F32}),
        "float32 result of a norm": ((130, 64, 384), F16, ALL, {"out_dtype": F32}),
        "float16 result": ((130, 64, 128), F32, ["bias"], {"out_dtype": F16, "activation": "tanh"}),
        "only x": ((130, 64, 384), F16, ALL, {"wrt": ["x"]}),
        "only the weight": (
            (130, 64, 128),
            F16,
            ["bias"],
            {"wrt": ["weight"], "activation": "gelu"},
        ),
        "only the bias": ((130, 64, 128), F16, ["bias"], {"wrt": ["bias"]}),
        "only the residual and gamma": ((130, 64, 384), F16, ALL, {"wrt": ["residual", "norm[0]"]}),
    },
)
def test_options(backend, sizes, dtype, given, options):
    check_linear(backend, *sizes, dtype, given, **options)


@pytest.mark.parametrize(
    ("rows", "depth", "width", "dtype"),
    [
        (3, 37, 5, F16),
        (1, 768, 768, BF16),
        (0, 64, 64, F16),
        (70, 768, 1, F16),
        (70, 1, 2, F32),
        (9, 64, 30522, BF16),
        (129, 312, 1200, F16),
        (257, 264, 136, BF16),
        (65, 129, 257, F32),
    ],
    ids=str,
)
def test_odd_sizes(backend, rows, depth, width, dtype):
    check_linear(backend, rows, depth, width, dtype)


@pytest.mark.parametrize(
    ("rows", "depth", "width", "dtype"),
    [(4099, 384, 384, F16), (9001, 128, 264, BF16), (5000, 72, 100, F32), (70_000, 8, 8, F16)],
    ids=str,
)
def test_deep_sums(backend, rows, depth, width, dtype):
    check_linear(backend, rows, depth, width, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "depth", "width"), [(1100, 768, 2304), (200, 1536, 3072)])
def test_more_tiles_than_the_gpu_has_blocks(rows, depth, width):
    check_linear(KERNELS, rows, depth, width, F16)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", ["128x128", "128x96_together"])
def test_derivatives_of_several_tiles_for_each_warpgroup(tile):
    if (kernel := f"gemm_sm90_{tile}") not in harness.kernel_names("gemm", BF16):
        pytest.skip("needs Hopper")
    with fb.force_kernel(kernel):
        check_linear(KERNELS, 4500, 64, 2056, BF16, activation="gelu", tables=())


def test_runs_give_the_same_bits(backend):
    args, extras = operands(3000, 128, 384, F16, ALL)
    gradients.assert_repeatable(backend, Backward(fb.linear, *args, **extras), runs=10)


def test_ragged_edges_on_every_kernel(backend):
    ran = check_linear(backend, 67, 256, 768, F16, activation="gelu")
    ran |= check_linear(backend, 131, 72, 136, F16, ALL)
    ran |= check_linear(backend, 5, 37, 7, F32, ALL, activation="tanh")
    backend.assert_all_ran("weight_gradient", ran)


@pytest.mark.parametrize(("dtype", "transposed"), [(BF16, False), (F32, True)], ids=str)
def test_gemm(backend, dtype, transposed):
    a, b, c = normal(0, (2, 40, 24), dtype), normal(1, (24, 56), dtype), normal(2, (40, 56), dtype)
    a, b = (a.swapaxes(1, 2), b.T) if transposed else (a, b)
    options = {"alpha": np.array(0.3, F32), "beta": np.array(-2, F32), "tables": ()}
    check(backend, fb.gemm, a, b, c, transpose_a=transposed, transpose_b=transposed, **options)
