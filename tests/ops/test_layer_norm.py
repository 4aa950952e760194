import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_fused_bert as fb
from support import harness
from support.cases.layer_norm import operands
from support.harness import BF16, DTYPES, F16, F32, Call, alternating, identity_norm, normal


@harness.every_dtype
@pytest.mark.parametrize("width", [1, 7, 100, 104, 128, 312, 384, 768, 769, 1024, 3584, 12288])
def test_widths(backend, dtype, width):
    args, extras = operands((19, width), dtype)
    backend.check(fb.layer_norm, *args, **extras, return_sum=True)


@pytest.mark.parametrize(("width", "dtype"), [(1032, F16), (2056, F32)], ids=str)
def test_more_wide_rows_than_the_gpu_has_blocks(backend, width, dtype):
    args, extras = operands((1300, width), dtype)
    backend.check(fb.layer_norm, *args, **extras)


@pytest.mark.parametrize("given", [(), ("bias",), ("residual",)], ids=str)
def test_bias_and_residual_are_optional(backend, given):
    args, extras = operands((2, 5, 256), F16)
    backend.check(fb.layer_norm, *args, **{name: extras[name] for name in given})


@pytest.mark.parametrize("shape", [(64,), (2, 3, 4, 64), (70_000, 8), (0, 64), (3, 0, 64)], ids=str)
def test_leading_axes(backend, shape):
    args, extras = operands(shape, F16)
    backend.check(fb.layer_norm, *args, **extras)


def test_residual_broadcasts(backend):
    args, _ = operands((3, 5, 64), BF16)
    backend.check(fb.layer_norm, *args, residual=normal(2, (5, 64), BF16))


@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [(F16, F32), (BF16, F32), (BF16, F16), (F32, F16), (F32, BF16)], ids=str
)
def test_mixed_dtypes(backend, dtype, out_dtype):
    (x, gamma, beta), extras = operands((9, 384), dtype, F32)
    extras |= {"bias": extras["bias"].astype(F16), "out_dtype": out_dtype, "return_sum": True}
    backend.check(fb.layer_norm, x, gamma, beta.astype(BF16), **extras)


@pytest.mark.parametrize("epsilon", [0, 1e-5, 0.5])
def test_epsilon(backend, epsilon):
    x = normal(0, (5, 128), F32, scale=0.003)
    backend.check(fb.layer_norm, x, *harness.norm_parameters(128), epsilon=epsilon)


@pytest.mark.parametrize("width", [7, 100, 768])
def test_operands_sliced_from_stacks(backend, width):
    args, extras = operands((3, width), F16)
    backend.check_call(harness.SlicedCall(fb.layer_norm, *args, **extras))


def test_variance_survives_a_large_mean(backend):
    x = alternating(10000, 10001, 768, F32)
    backend.check(fb.layer_norm, x, *identity_norm(768), expected=alternating(-1, 1, 768, F32))


def test_statistics_do_not_overflow_float16(backend):
    x = np.zeros((1, 768), F16)
    x[0, 0] = 30000
    expected = np.where(x, 767**0.5, -(767**-0.5))
    backend.check(fb.layer_norm, x, *identity_norm(768), expected=expected)


@harness.every_dtype
def test_a_row_of_zeros_gives_beta(backend, dtype):
    gamma, beta = harness.norm_parameters(768, dtype)
    backend.check(fb.layer_norm, np.zeros((2, 768), dtype), gamma, beta, expected=beta)


def test_the_sum_is_not_rounded_to_float16(backend):
    x = alternating(40000, -40000, 768, F16)
    backend.check(fb.layer_norm, x, *identity_norm(768), residual=x, expected=np.sign(x))


@pytest.mark.parametrize("width", [100, 768])
def test_nan_stays_in_its_row(backend, width):
    (x, gamma, beta), _ = operands((9, width), F16)
    x[1::2, [0, -1]] = np.nan
    backend.check(fb.layer_norm, x, gamma, beta)


@harness.quick_property
@given(
    rows=st.integers(4, 70),
    width=st.integers(8, 300) | st.integers(1, 600).map(lambda n: 8 * n),
    dtype=st.sampled_from(DTYPES),
    parameters=st.sampled_from(DTYPES),
    names=st.sets(st.sampled_from(["bias", "residual"])),
    return_sum=st.booleans(),
)
def test_any_call(backend, rows, width, dtype, parameters, names, return_sum):
    args, extras = operands((rows, width), dtype, parameters)
    extras = {name: extras[name] for name in names}
    backend.check(fb.layer_norm, *args, **extras, return_sum=return_sum)


def test_ragged_edges_on_every_kernel(backend):
    ran = set()
    for width, dtype in [(7, F16), (264, F16), (264, F32), (769, BF16), (3592, F16)]:
        args, extras = operands((5, width), dtype)
        ran |= backend.check(fb.layer_norm, *args, **extras, return_sum=True)
    backend.assert_all_ran("layer_norm", ran)


def test_gradients():
    args, extras = operands((2, 3, 20), F32)
    harness.check_gradients(fb.layer_norm, *args, **extras)


def test_parameter_gradients_keep_their_dtype():
    args, _ = operands((4, 64), BF16, F32)
    d_x, d_gamma, d_beta = Call(fb.layer_norm, *args).gradients()
    assert (d_x.dtype, d_gamma.dtype, d_beta.dtype) == (BF16, F32, F32)
    np.testing.assert_array_equal(d_beta, 4)


def test_gradient_of_a_gamma_that_is_zero():
    x, gamma = np.array([[1, 2, 3, 4], [1, 0, 1, 1]], F32)
    _, d_gamma, _ = Call(fb.layer_norm, x, gamma, np.zeros(4, F32)).gradients()
    harness.assert_close(d_gamma, np.array([-3, -1, 1, 3]) / 5**0.5)


GOOD = {"x": np.ones((2, 8), F16), "gamma": np.ones(8, F32), "beta": np.ones(8, F32)}


@harness.rejected(
    ({"x": np.ones((2, 8), np.int32)}, TypeError, "x must be float16, bfloat16, float32 or"),
    ({"x": "text"}, TypeError, "x must be an array, got str"),
    ({"x": np.ones((), F16)}, ValueError, "x must have shape [..., width], got ()"),
    ({"gamma": np.ones(7, F32)}, ValueError, "gamma must have shape [width=8], got (7,)"),
    ({"beta": np.ones((2, 8), F32)}, ValueError, "beta must have shape [width=8], got (2, 8)"),
    ({"bias": np.ones(1, F32)}, ValueError, "bias must have shape [width=8], got (1,)"),
    (
        {"residual": np.ones((2, 8), F32)},
        TypeError,
        "residual must have the dtype of x, float16, got float32",
    ),
    ({"residual": np.ones((3, 8), F16)}, ValueError, "that broadcast with (2,), got (3, 8)"),
    ({"epsilon": -1.0}, ValueError, "epsilon must be finite and at least 0, got -1.0"),
    ({"epsilon": np.nan}, ValueError, "epsilon must be finite and at least 0, got nan"),
    ({"out_dtype": np.int16}, TypeError, "out_dtype must be float16, bfloat16, float32 or"),
)
def test_bad_input(arguments, error, message):
    harness.assert_rejects(fb.layer_norm, GOOD | arguments, error, message)


def test_epsilon_cannot_be_traced():
    with pytest.raises(TypeError, match="epsilon must be a number that is not traced"):
        jax.eval_shape(lambda epsilon: fb.layer_norm(**GOOD, epsilon=epsilon), 1e-5)
