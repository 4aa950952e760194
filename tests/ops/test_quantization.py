"""`quantize`, `dequantize`, `Quantized` and the interleaved layout."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jax_fused_bert as fb
from support import harness, oracles
from support.eight_bits import both_dtypes, float32_slack, quantized, rounding_complaints, uneven
from support.harness import BF16, F16, F32, FP8, INT8, normal


def assert_rounds(actual, rows):
    actual, rows = jax.device_get(actual), oracles.wide(rows)
    harness.fail_on(
        rounding_complaints("quantize", actual, rows, float32_slack(rows)), actual.shape
    )


@pytest.mark.any_device
def test_int8_rounds_ties_to_even_and_saturates_at_127():
    x = np.array([0.5, 1.5, 2.5, 0.51, 126.5, 127.5, 128, 1e9, np.inf], F32)
    expected = np.array([0, 2, 2, 1, 126, 127, 127, 127, 127], INT8)
    values = fb.quantize(np.stack([x, -x]) / 4, "int8", scale=0.25).values
    assert_array_equal(values, np.stack([expected, -expected]), strict=True)


@pytest.mark.any_device
def test_fp8_rounds_ties_to_even_and_saturates_at_448():
    x = np.array([17, 19, 17.1, 2**-10, 3 * 2**-10, 432, 464, 465, 1e9, np.inf], F32)
    expected = np.array([16, 20, 18, 0, 2**-8, 448, 448, 448, 448, 448])
    values = fb.quantize(np.stack([x, -x]) / 4, "fp8", scale=0.25).values
    assert values.dtype == FP8
    assert_array_equal(oracles.wide(values), [expected, -expected])
    assert_array_equal(oracles.round_to(oracles.wide(x), FP8), expected)


@both_dtypes
@pytest.mark.parametrize(("axis", "floats"), [(-1, F16), (0, BF16), (1, F32), (None, F32)], ids=str)
@pytest.mark.any_device
def test_the_largest_magnitude_along_the_axis_just_fits(dtype, axis, floats):
    x = uneven(0, (3, 5, 8), floats)
    actual, expected = fb.quantize(x, dtype, axis=axis), quantized(x, dtype, axis)
    assert (actual.shape, actual.ndim, actual.dtype) == (x.shape, 3, dtype)
    assert_allclose(actual.scale, expected.scale, rtol=2e-7, strict=True)
    assert_rounds(actual, np.moveaxis(x, expected.axis, -1))
    restored = np.asarray(fb.dequantize(actual))
    assert (restored.shape, restored.dtype) == (x.shape, floats)
    harness.assert_close(restored, oracles.wide(actual))


@both_dtypes
@pytest.mark.any_device
def test_rows_of_zeros_and_of_very_different_sizes(dtype):
    x = np.array([[0, 0, 0, 0], [1, -1, 0.5, 0], [60000, 0, 0, 0]], F16)
    actual = fb.quantize(x, dtype)
    assert (np.asarray(actual.scale) > 0).all()
    restored = np.asarray(fb.dequantize(actual, F32))
    assert_array_equal(restored[0], 0)
    assert_allclose(restored[1:], x[1:], rtol=1e-6, atol=1 / 127)


@both_dtypes
@pytest.mark.any_device
def test_nan_reaches_the_scale_of_its_row_only(dtype):
    x = normal(0, (3, 4096), F32)
    x[1, 77] = np.nan
    actual = fb.quantize(x, dtype)
    assert_rounds(actual, x)
    assert_array_equal(np.isnan(fb.dequantize(actual)).mean(1), [0, 1, 0])
    assert np.isnan(fb.quantize(x, dtype, axis=None).scale)


@pytest.mark.parametrize("shape", [(), (6,), (1, 6)], ids=str)
@pytest.mark.any_device
def test_a_static_scale_may_be_traced(shape):
    x, scale = normal(0, (4, 6), F32), np.linspace(0.01, 0.02, int(np.prod(shape)), dtype=F32)

    def run(scale):
        return fb.quantize(x, INT8, axis=0, scale=scale)

    expected = oracles.round_to(oracles.wide(x) / scale, INT8) * scale
    for function in (run, jax.jit(run)):
        harness.assert_close(fb.dequantize(function(scale.reshape(shape))), expected)


@pytest.mark.any_device
def test_an_empty_array():
    for shape in [(0, 4), (4, 0)]:
        assert fb.dequantize(fb.quantize(np.zeros(shape, F16), INT8)).shape == shape


@pytest.mark.parametrize("width", [8, 64, 100, 312])
@pytest.mark.any_device
def test_rotation_is_orthonormal_and_undone(width):
    identity = np.eye(width, dtype=F32)
    actual = fb.quantize(identity, INT8, scale=0.25, rotate=True)
    matrix = oracles.wide(actual.values) / 4
    assert_array_equal(matrix, oracles.rotate(identity))
    assert_array_equal(matrix @ matrix.T, identity)
    assert_array_equal(fb.dequantize(actual), identity)


@pytest.mark.any_device
def test_rotation_cancels_in_a_product_and_spreads_an_outlier():
    x, weight = normal(0, (16, 128), F32), normal(1, (128, 32), F32)
    x[:, 5] = 50

    def error(rotate):
        a, b = fb.quantize(x, INT8, rotate=rotate), fb.quantize(weight, INT8, axis=0, rotate=rotate)
        assert_rounds(a, x)
        return np.linalg.norm(np.asarray(fb.linear(a, b)) - x @ weight) / np.linalg.norm(x @ weight)

    # The outlier shrinks fourfold, and with it the step. The weights' own rounding stays.
    assert error(rotate=True) < 0.6 * error(rotate=False) < 0.03


@both_dtypes
@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize(
    ("width", "floats"),
    [(72, F32), (128, BF16), (257, F32), (312, F16), (768, BF16), (8192, F16)],
    ids=str,
)
def test_wide_rows_on_every_kernel(backend, width, floats, rotate, dtype):
    x = uneven(0, (3, 3, width), floats)
    x[0, 1], x[1, 2, 5] = 0, np.nan
    call, rows = harness.Call(fb.quantize, x, dtype, rotate=rotate), oracles.wide(x)
    results = [("reference", call.on_cpu())]
    if backend.is_gpu:
        assert fb.kernels_used(call, call.arrays)["quantize"] != ["reference"]
        results = harness.on_each_kernel("layer_norm", floats, call.on_gpu)
    for name, actual in results:
        assert (actual.dtype, actual.float_dtype, actual.rotated) == (dtype, floats, rotate)
        harness.fail_on(rounding_complaints(name, actual, rows, float32_slack(rows)), call)


@pytest.mark.any_device
def test_wrapping_data_that_is_already_quantised():
    x = fb.Quantized(np.array([[-128, 2], [3, 127]], INT8), 0.5, F16)
    assert_array_equal(fb.dequantize(x), np.array([[-64, 1], [1.5, 63.5]], F16), strict=True)
    assert len(jax.tree.leaves(x)) == 2


@pytest.mark.any_device
def test_dequantize_only_casts_floats():
    x = normal(0, 4, F16)
    assert_array_equal(fb.dequantize(x), x, strict=True)
    assert_array_equal(fb.dequantize(x, F32), x.astype(F32), strict=True)


@pytest.mark.any_device
def test_reshape_keeps_each_row_s_scale():
    x = uneven(0, (6, 8), F32)
    for axis, shape in [(-1, (2, 3, 8)), (None, (4, 3, 4))]:
        actual = fb.quantize(x, INT8, axis=axis)
        assert_array_equal(oracles.wide(actual.reshape(shape)), oracles.wide(actual).reshape(shape))
    grouped = jax.vmap(lambda x: fb.quantize(x, INT8, axis=None))(x)
    assert_array_equal(
        oracles.wide(grouped.reshape(6, 2, 4)), oracles.wide(grouped).reshape(6, 2, 4)
    )
    for options in [{}, {"axis": 0}, {"axis": None, "rotate": True}]:
        with pytest.raises(ValueError, match="must be last and stay whole"):
            fb.quantize(x, INT8, **options).reshape(12, 4)


@pytest.mark.parametrize("axis", [0, None])
@pytest.mark.any_device
def test_vmap_and_scan_give_each_example_its_own_scales(axis):
    x = uneven(0, (3, 4, 8), F32)

    def run(x):
        return fb.quantize(x, INT8, axis=axis)

    expected = np.stack([oracles.wide(quantized(example, axis=axis)) for example in x])
    for stacked in (jax.jit(jax.vmap(run))(x), jax.lax.map(run, x)):
        assert stacked.shape == x.shape
        harness.assert_close(fb.dequantize(stacked), expected)
        harness.assert_close(jax.lax.map(fb.dequantize, stacked), expected)


@pytest.mark.any_device
def test_interleaving_follows_tensorrt_s_offsets():
    tokens, heads, head_size = 5, 2, 64
    x = np.arange(tokens * 3 * heads * head_size, dtype=np.int32).reshape(tokens, -1)
    token, channel = np.indices(x.shape)
    offset = (channel // 32 * tokens + token) * 32 + channel % 32
    assert_array_equal(np.ravel(fb.interleave(x))[offset], x)
    assert_array_equal(oracles.interleave(x).ravel()[offset], x)
    qkv = x.reshape(tokens, 3, heads, head_size)
    slabs = fb.interleave(qkv, token_axis=0)
    assert slabs.shape == (3, heads, 2, tokens, 32)
    assert_array_equal(np.ravel(slabs)[offset], x)
    assert_array_equal(fb.deinterleave(slabs, token_axis=0), qkv)


@pytest.mark.any_device
def test_interleaving_keeps_the_scale():
    x = dataclasses.replace(
        quantized(normal(0, (2, 5, 96), F16), axis=None), scale=np.array([1, 2], F32)
    )
    slabs = jax.jit(fb.interleave)(x)
    assert slabs.float_dtype == F16
    assert_array_equal(oracles.wide(slabs), oracles.interleave(oracles.wide(x)))
    assert_array_equal(oracles.wide(fb.deinterleave(slabs)), oracles.wide(x))


X = np.ones((4, 64), F16)
VALUES = X.astype(INT8)


@harness.rejected(
    ({"x": VALUES}, TypeError, "x must be float16"),
    ({"dtype": np.uint8}, TypeError, "dtype must be int8 or float8_e4m3fn ('fp8'), got"),
    ({"dtype": "int4"}, TypeError, "got 'int4'"),
    ({"axis": 2}, ValueError, "axis must be None or an axis of x, of (4, 64), got 2"),
    ({"axis": (0, 1)}, ValueError, "got (0, 1)"),
    ({"scale": 0}, ValueError, "scale must be positive and finite, got 0"),
    ({"scale": 1e-50}, ValueError, "scale must be positive and finite, got 1e-50"),
    ({"scale": [1, 1, np.nan, 1]}, ValueError, "scale must be positive and finite, got nan"),
    ({"scale": 1j}, TypeError, "scale must be real numbers"),
    ({"scale": np.ones(64)}, ValueError, "a shape among [(), (4,), (4, 1)], got (64,)"),
    ({"scale": np.ones(4), "axis": None}, ValueError, "a shape among [()], got (4,)"),
)
def test_bad_input_to_quantize(arguments, error, message):
    harness.assert_rejects(fb.quantize, {"x": X, "dtype": INT8} | arguments, error, message)


@harness.rejected(
    ({"x": VALUES}, TypeError, "x must be float16"),
    ({"x": fb.Quantized(X, 1.0)}, TypeError, "x.values must be int8 or float8_e4m3fn"),
    ({"x": fb.Quantized(VALUES, -1.0)}, ValueError, "x.scale must be positive and finite, got -1"),
    ({"x": fb.Quantized(VALUES, np.ones(64))}, ValueError, "x.scale must have the first axes of"),
    ({"x": fb.Quantized(VALUES, 1.0, INT8)}, TypeError, "x.float_dtype must be float16"),
    ({"x": fb.Quantized(VALUES, 1.0, axis=0)}, ValueError, "x.axis must say, counting from the"),
    ({"x": X, "dtype": INT8}, TypeError, "dtype must be float16"),
)
def test_bad_input_to_dequantize(arguments, error, message):
    harness.assert_rejects(fb.dequantize, arguments, error, message)


@harness.rejected(
    ({"x": X[:, :40]}, ValueError, "the last axis must be a multiple of 32, got (4, 40)"),
    ({"x": X, "token_axis": 1}, ValueError, "token_axis must precede the channels of x"),
    ({"x": quantized(X)}, ValueError, "x must be quantised with axis=None, and not rotated"),
)
def test_bad_input_to_interleave(arguments, error, message):
    harness.assert_rejects(fb.interleave, arguments, error, message)


def test_bad_input_to_deinterleave():
    message = "x must have shape [..., tokens, 32], got (1, 4, 64)"
    harness.assert_rejects(fb.deinterleave, {"x": X[None]}, ValueError, message)
