import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_fused_bert as fb
from support import harness
from support.cases.embedding import operands
from support.harness import BF16, DTYPES, F16, F32, INT32_MAX, Call, alternating, int32, normal


@harness.every_dtype
@pytest.mark.parametrize("width", [1, 7, 100, 312, 768, 769, 3584, 12288])
def test_widths(backend, dtype, width):
    backend.check(fb.embedding_layer_norm, *operands([23, 9, 2], (2, 9), width, dtype))


@pytest.mark.parametrize("count", [1, 2, 5, 32])
def test_any_number_of_tables(backend, count):
    backend.check(fb.embedding_layer_norm, *operands(range(3, 3 + count), (13,), 128, F16))


@pytest.mark.parametrize("shape", [(), (2, 3, 4), (70_000,), (0,), (3, 0)], ids=str)
def test_leading_axes(backend, shape):
    backend.check(fb.embedding_layer_norm, *operands([70_000, 2], shape, 8, F16))


def test_ids_broadcast(backend):
    tables, (words, *_), *norm = operands([50, 7, 2], (3, 7), 64, BF16)
    ids = [words, int32(range(7)), int32([[0], [1], [0]])]
    backend.check(fb.embedding_layer_norm, tables, ids, *norm)


@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [(F16, F32), (BF16, F16), (F32, F16), (F32, BF16)], ids=str
)
def test_mixed_dtypes(backend, dtype, out_dtype):
    *args, beta = operands([23, 9], (11,), 384, dtype, F32)
    backend.check(fb.embedding_layer_norm, *args, beta.astype(BF16), out_dtype=out_dtype)


def test_epsilon(backend):
    backend.check(fb.embedding_layer_norm, *operands([23], (5,), 64, F16), epsilon=0.5)


@pytest.mark.parametrize("width", [7, 100, 768])
def test_operands_sliced_from_stacks(backend, width):
    args = operands([5, 3], (9,), width, F16)
    backend.check_call(harness.SlicedCall(fb.embedding_layer_norm, *args))


@harness.cases(
    "rows",
    {
        "a large mean": [alternating(10000, 10001, 768, F32)],
        "squares beyond float16": [np.eye(1, 768, dtype=F16) * 30000],
        "a sum beyond float16": [alternating(40000, -40000, 768, F16)] * 2,
        "zeros": [np.zeros((1, 768), F16)],
    },
)
def test_rows_that_need_wide_statistics(backend, rows):
    ids = [int32([0])] * len(rows)
    backend.check(fb.embedding_layer_norm, rows, ids, *harness.norm_parameters(768))


def test_traced_ids_outside_a_table_give_nan_on_every_kernel(backend):
    ids = [int32([3, 10, -1, INT32_MAX, 9, 0, -INT32_MAX - 1]), int32([0, 0, 0, 0, 1, 2, 0])]
    ran = set()
    for width, dtype in [(7, F16), (264, F16), (264, F32), (769, BF16), (3592, F16)]:
        tables, _, *norm = operands([10, 2], (), width, dtype)
        ran |= backend.check(fb.embedding_layer_norm, tables, ids, *norm)
    backend.assert_all_ran("embedding", ran)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "int64", "uint64"])
def test_ids_of_any_integer_dtype(backend, dtype):
    tables, _, *norm = operands([10], (), 64, F16)
    # In 64 bits the last id is 2**32 + 3, which a plain cast would take for 3.
    ids = np.array([3, 9, min(np.iinfo(dtype).max, 2**32 + 3)], dtype)
    with jax.enable_x64(True):
        backend.check(fb.embedding_layer_norm, tables, [ids], *norm)


@harness.quick_property
@given(
    heights=st.lists(st.integers(4, 40), min_size=1, max_size=6),
    tokens=st.integers(4, 70),
    width=st.integers(8, 300) | st.integers(1, 600).map(lambda n: 8 * n),
    dtype=st.sampled_from(DTYPES),
    parameters=st.sampled_from(DTYPES),
)
def test_any_call(backend, heights, tokens, width, dtype, parameters):
    backend.check(fb.embedding_layer_norm, *operands(heights, (tokens,), width, dtype, parameters))


def test_gradients():
    harness.check_gradients(fb.embedding_layer_norm, *operands([5, 2], (2, 6), 20, F32))


@pytest.mark.parametrize("combine", ["add_gelu", "multiply"])
def test_other_ways_to_combine(backend, combine):
    for width, dtype in [(20, F32), (768, F16)]:
        arguments = operands([5, 2, 7], (2, 6), width, dtype)
        backend.check(fb.embedding_layer_norm, *arguments, combine=combine)


@pytest.mark.parametrize("combine", ["add_gelu", "multiply"])
def test_gradients_of_other_ways_to_combine(combine):
    arguments = operands([5, 2, 7], (2, 6), 20, F32)
    harness.check_gradients(fb.embedding_layer_norm, *arguments, combine=combine)


def test_repeated_ids_do_not_stall_a_bfloat16_gradient():
    tables, _, *norm = operands([3], (), 64, BF16)

    def table_gradient(tokens):
        call = Call(fb.embedding_layer_norm, tables, [np.ones(tokens, np.int32)], *norm)
        return call.gradients(normal(5, 64, BF16))[0]

    one = table_gradient(1)
    assert one[1].any()
    harness.assert_close(table_gradient(4096), 4096 * one.astype(F32))


TABLE, IDS = np.ones((10, 8), F16), int32([3, 4])
GOOD = {"tables": [TABLE], "ids": [IDS], "gamma": np.ones(8, F32), "beta": np.ones(8, F32)}


@harness.rejected(
    *[
        ({"ids": [np.array([3, bad])]}, ValueError, f"ids[0] must be between 0 and 9, got {bad}.")
        for bad in (10, -1, INT32_MAX, 2**32 + 3)
    ],
    ({"ids": [np.ones(2, F32)]}, TypeError, "ids[0] must be integers, got float32"),
    ({"ids": IDS}, TypeError, "ids must be a list or tuple of arrays, got ndarray"),
    ({"tables": TABLE}, TypeError, "tables must be a list or tuple of arrays, got ndarray"),
    ({"tables": [], "ids": []}, ValueError, "the same length, at least 1, got 0 and 0"),
    ({"ids": [IDS, IDS]}, ValueError, "the same length, at least 1, got 1 and 2"),
    ({"tables": [TABLE[0]]}, ValueError, "tables[0] must have shape [rows, width]"),
    ({"tables": [TABLE[:0]]}, ValueError, "with at least one row, got (0, 8)"),
    (
        {"tables": [TABLE, TABLE.astype(F32)], "ids": [IDS, IDS]},
        TypeError,
        "tables[1] must have the dtype of tables[0], float16, got float32",
    ),
    ({"tables": [TABLE, TABLE[:, :4]], "ids": [IDS, IDS]}, ValueError, "width=8], got (10, 4)"),
    (
        {"tables": [TABLE, TABLE], "ids": [IDS, int32([1, 2, 3])]},
        ValueError,
        "ids[1] must have shape [...] with leading axes that broadcast with (2,), got (3,)",
    ),
    ({"gamma": np.ones(7, F32)}, ValueError, "gamma must have shape [width=8], got (7,)"),
    ({"combine": "max"}, ValueError, "combine must be one of ['add', 'add_gelu', 'multiply']"),
)
def test_bad_input(arguments, error, message):
    harness.assert_rejects(fb.embedding_layer_norm, GOOD | arguments, error, message)
