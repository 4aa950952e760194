"""`layer_norm` and `embedding_layer_norm` with 8-bit operands or results."""

import dataclasses

import numpy as np
import pytest

import jax_fused_bert as fb
from support import harness, oracles
from support.cases.norms_8bit import check_norm, interleaved, skip_norm
from support.eight_bits import FORMS, both_dtypes, check, quantized
from support.harness import BF16, F16, F32, FP8, INT8, REPEATING, int32, norm_parameters, normal

WIDTHS = [7, 312, 768, 1024, 2048, 12288]


def embedding(width, floats=F16, tokens=37):
    tables = [normal(seed, (rows, width), floats) for seed, rows in enumerate([19, 2])]
    ids = [int32(np.arange(tokens) * 7 % len(table)) for table in tables]
    return tables, ids, *norm_parameters(width, floats)


@pytest.mark.parametrize("width", WIDTHS)
@harness.cases(
    ("dtype", "form"),
    {"int8": (INT8, "static int8"), "fp8": (FP8, "fp8 by row"), "f16": (F16, "rotated and floats")},
)
def test_widths(backend, width, dtype, form):
    check_norm(backend, skip_norm([37], width, dtype), **FORMS[form])


@pytest.mark.parametrize(("dtype", "floats"), [(INT8, F16), (F32, F32)], ids=str)
@harness.cases("form", FORMS)
def test_forms_of_the_result_and_the_sum(backend, dtype, floats, form):
    arguments = skip_norm([3, 5], 768, dtype, floats, axes=(None, -1))
    check_norm(backend, arguments, return_sum=True, **form)


@both_dtypes
def test_no_skip_or_bias(backend, dtype):
    args, _ = skip_norm([1], 384, dtype, BF16)
    check(backend, fb.layer_norm, *args, epsilon=0.5, out_scale=0.02)
    check(backend, fb.layer_norm, *args, out_dtype=F32)


def test_minus_128_is_read_as_it_is(backend):
    x = fb.Quantized(np.arange(-128, 128).astype(INT8).reshape(2, 128), 0.5)
    check(backend, fb.layer_norm, x, *norm_parameters(128), residual=x, return_sum=True)


@pytest.mark.parametrize("width", [100, 768, 4096])
def test_constant_rows_and_nan_stay_in_their_rows(backend, width):
    x = normal(0, (7, width), F16)
    x[1], x[4, -1] = 0, np.nan
    for form in ["rotated", "static fp8"]:
        check(backend, fb.layer_norm, x, *harness.identity_norm(width), **FORMS[form])


@pytest.mark.parametrize(
    ("tokens", "width", "dtype"),
    [
        *[(37, width, INT8) for width in (32, 96, 768, 1024, 2048, 12288)],
        (1, 768, INT8),
        (131, 384, FP8),
    ],
    ids=str,
)
def test_interleaved(backend, tokens, width, dtype):
    check_norm(backend, interleaved(tokens, width, dtype))


def test_interleaved_with_a_bias_and_a_scale_for_each_group(backend):
    (x, *norm), options = interleaved(13, 768, INT8, groups=[3])
    x = dataclasses.replace(x, scale=x.scale * np.array([1, 2, 0.5], F32))
    check_norm(backend, ((x, *norm), options), bias=normal(2, 768, F32), out_dtype=FP8)
    check_norm(backend, ((x, *norm), options), residual=None)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["plain", "interleaved"])
def test_more_rows_than_the_gpu_holds_at_once(layout):
    plain, rows = layout == "plain", REPEATING.ROWS
    arguments = skip_norm([rows], 768, INT8) if plain else interleaved(rows, 768, INT8)
    check_norm(REPEATING, arguments, **FORMS["static int8"])


@harness.cases("form", {name: form for name, form in FORMS.items() if form})
def test_embedding_forms(backend, form):
    check(backend, fb.embedding_layer_norm, *embedding(768), **form)


@pytest.mark.parametrize(
    ("width", "floats"), [(7, F16), (312, F32), (384, BF16), (1024, F16), (4096, F16)], ids=str
)
def test_embedding_widths_and_ids_outside_the_table(backend, width, floats):
    tables, ids, *norm = embedding(width, floats)
    ids[0][[3, 36]] = -1, harness.INT32_MAX
    check(backend, fb.embedding_layer_norm, tables, ids, *norm, **FORMS["rotated and floats"])


@both_dtypes
def test_ragged_edges_on_every_layer_norm_kernel(backend, dtype):
    ran = set()
    for width in (7, 328, 4096):
        ran |= check_norm(backend, skip_norm([3], width, dtype), **FORMS["rotated and floats"])
    for width in (96, 768):
        ran |= check_norm(backend, interleaved(5, width, dtype))
    backend.assert_all_ran("layer_norm", ran, dtype)


def test_ragged_edges_on_every_embedding_kernel(backend):
    ran, form = set(), FORMS["rotated and floats"]
    for width in (7, 328, 4096):
        ran |= check(backend, fb.embedding_layer_norm, *embedding(width, tokens=3), **form)
    backend.assert_all_ran("embedding", ran)


X = np.ones((4, 64), F16)
SLABS = {"x": quantized(oracles.interleave(X), axis=None), "layout": "interleaved"}


@harness.rejected(
    ({"residual": X}, TypeError, "must both be Quantized or neither, but residual is not"),
    ({"residual": quantized(X, FP8)}, TypeError, "residual must have the dtype of x, int8, got"),
    ({"x": quantized(X, rotate=True)}, ValueError, "x must not be rotated"),
    ({"x": quantized(X, axis=0)}, ValueError, "must be quantised with axis=1, got axis=0"),
    ({"x": X, "out_scale": 0.1}, ValueError, "out_scale needs an 8-bit out_dtype, got float16"),
    ({"layout": "CHW32"}, ValueError, "layout must be one of"),
    (SLABS, ValueError, "the interleaved layout needs Quantized input and out_scale"),
    (SLABS | {"out_scale": 1, "return_sum": True}, ValueError, "does not take rotate"),
    (SLABS | {"out_scale": 1, "gamma": X[0, :32]}, ValueError, "width 64, but gamma has shape"),
    (
        SLABS | {"x": quantized(oracles.interleave(X)), "out_scale": 1},
        ValueError,
        "x must have one scale, got (2, 4)",
    ),
)
def test_bad_input(arguments, error, message):
    good = {"x": quantized(X), "gamma": X[0], "beta": X[0]}
    harness.assert_rejects(fb.layer_norm, good | arguments, error, message)
