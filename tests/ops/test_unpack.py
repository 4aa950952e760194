"""The kernel that moves rows between packed buffers and padded batches."""

import jax
import numpy as np
import pytest

from jax_fused_bert.ops.unpack import unpack_rows
from support import harness
from support.subjects import unpack_formula


@harness.every_dtype
@pytest.mark.parametrize("width", [7, 768, 769, 1030])
def test_rows_are_copied_exactly_and_others_are_zero_or_nan(backend, dtype, width):
    packed = harness.normal(0, (2, 6, width), dtype)
    packed[:, 5] = np.nan
    rows = harness.int32([[4, 0, 6, -1, 2, -1, harness.INT32_MAX, 1, 3], [6] * 8 + [0]])
    call = harness.Call(unpack_rows, packed, rows)
    result = call.on_gpu() if backend.is_gpu else call.on_cpu()
    np.testing.assert_array_equal(result.astype(float), unpack_formula(packed, rows).astype(float))


def test_the_gradient_puts_each_row_back(backend):
    def pull(packed, rows, cotangent):
        return jax.vjp(lambda packed: unpack_rows(packed, rows), packed)[1](cotangent)[0]

    rows = harness.int32([[4, 6, 0, -1, 2, 6, harness.INT32_MAX], [6] * 6 + [5]])
    packed, cotangent = (harness.normal(0, (2, size, 72), harness.F16) for size in (6, 7))
    real, expected = (rows >= 0) & (rows < 6), np.zeros_like(packed)
    cotangent[~real], expected[real.nonzero()[0], rows[real]] = np.nan, cotangent[real]
    call = harness.Call(pull, packed, rows, cotangent)
    np.testing.assert_array_equal(call.on_gpu() if backend.is_gpu else call.on_cpu(), expected)
