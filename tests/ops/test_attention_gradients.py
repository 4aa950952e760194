"""The backward of the three attentions, with and without dropout."""

import numpy as np
import pytest

import jax_fused_bert as fb
from support import gradients, harness, oracles
from support.cases.attention_gradients import BOTH, check_between_malformed, check_packed
from support.cases.packed_attention import (
    MALFORMED,
    RAGGED,
    TILE_EDGES,
    batch,
    by_token,
    ramp,
    very_negative_scores,
)
from support.cases.padded_attention import (
    B,
    N,
    S,
    T,
    coin_flips,
    key_masks,
    lengths,
    lowest_bias,
    qkv,
)
from support.gradients import DROPOUT, Backward, check
from support.harness import BF16, F16, F32, INT32_MAX, KERNELS, int32, normal

with_and_without_dropout = harness.cases("dropout", {"plain": {}, "dropout": DROPOUT})


# Packed sequences


@harness.cases(
    ("dtype", "options"),
    {
        "float16": (F16, {}),
        "float16 causal dropout": (F16, {"is_causal": True, **DROPOUT}),
        "bfloat16 dropout": (BF16, DROPOUT),
        "float32": (F32, {}),
    },
)
@pytest.mark.reference_cases("float16 causal dropout", "float32")
def test_lengths_at_tile_edges(backend, dtype, options):
    check_packed(backend, *batch(TILE_EDGES, dtype, heads=1), tables=BOTH, **options)


@with_and_without_dropout
@pytest.mark.reference_cases("dropout")
def test_long_sequences_with_no_short_one_to_widen_the_bound(backend, dropout):
    check_packed(backend, *batch([513, 700], BF16, heads=1), max_seqlen=700, **dropout)


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "dtype"), [(64, F16), (128, BF16), (384, F16)], ids=str)
@with_and_without_dropout
def test_a_full_batch_with_a_true_hint(length, dtype, dropout):
    args = batch([length] * 3, dtype, spare=0)
    check_packed(KERNELS, *args, max_seqlen=length, tables=BOTH, **dropout)


@pytest.mark.parametrize(
    ("head_size", "dtype", "dropout"),
    [
        (26, F16, DROPOUT),
        (26, F32, {}),
        (32, F16, {}),
        (32, BF16, DROPOUT),
        (80, BF16, {}),
        (128, F16, DROPOUT),
        (128, BF16, {}),
        (128, F32, DROPOUT),
    ],
    ids=lambda x: ("dropout" if x else "plain") if isinstance(x, dict) else str(x),
)
@pytest.mark.reference_cases("26-float16-dropout", "80-bfloat16-plain", "128-float32-dropout")
def test_head_sizes(backend, head_size, dtype, dropout):
    check_packed(backend, *batch([*RAGGED, 200], dtype, 3, head_size), tables=BOTH, **dropout)


@pytest.mark.gpu
@harness.cases(
    ("head_size", "dtype", "dropout"),
    {"32": (32, BF16, {}), "64": (64, F16, {}), "64 dropout": (64, F16, DROPOUT)},
)
def test_more_sequences_than_the_gpu_has_blocks(head_size, dtype, dropout):
    rng = np.random.default_rng(1)
    lengths = rng.integers(1, rng.choice([2, 20, 70, 300], 500, p=[0.1, 0.75, 0.1, 0.05]))
    lengths[::7] = lengths[100:140] = lengths[-3:] = 0
    check_packed(KERNELS, *batch(lengths, dtype, 2, head_size, spare=700), **dropout)


def test_a_very_long_sequence(backend):
    # The oracle would hold all its scores at once. Equal ones give each value a gradient of 1.
    array = ramp(8192, F16) / 8192
    call, failures = Backward(fb.packed_attention, array, int32([0, 8192]), cotangent=1), []
    expected = np.broadcast_to(oracles.wide(by_token([0, 0, 1])), array.shape)
    bound = harness.reference_bound(array, expected)
    for label, _, found in gradients.results(backend, call):
        failures += harness.complaints(label, found["d qkv"], expected, bound)
    harness.fail_on(failures, call)


def test_sequences_beyond_the_grid_limit(backend):
    # Each token sees only itself, so its value's gradient is its cotangent.
    call = Backward(fb.packed_attention, *batch([1] * 70_000, F16, 1, 8, spare=0))
    for label, _, found in gradients.results(backend, call):
        harness.assert_close(found["d qkv"][:, :2], 0, label)
        harness.assert_close(found["d qkv"][:, 2], call.arrays[call.cotangents[0]], label)


@pytest.mark.parametrize("layout", ["TN3H", "3NTH"])
def test_packed_layouts(backend, layout):
    array, cu_seqlens = batch(RAGGED, F16, heads=3)
    array = array.transpose(["T3NH".index(axis) for axis in layout])
    check_packed(backend, array, cu_seqlens, layout=layout)


@harness.cases(
    ("key_heads", "options"),
    {"4": (4, {}), "2 with dropout": (2, DROPOUT), "1, keys only": (1, {"wrt": ["qkv[1]"]})},
)
def test_three_arrays_with_grouped_heads(backend, key_heads, options):
    array, cu_seqlens = batch(RAGGED, F16, heads=4)
    arrays = array[:, 0], array[:, 1, :key_heads], array[:, 2, :key_heads]
    check_packed(backend, arrays, cu_seqlens, **options)


@harness.cases(
    ("dtype", "options"),
    {
        "negative scale": (F16, {"scale": -0.2}),
        "causal": (BF16, {"is_causal": True}),
        "window": (F16, {"local_window_size": (3, 140)}),
        "causal window": (F16, {"local_window_size": (130, 9), "is_causal": True, **DROPOUT}),
        "a hint that is too small": (F16, {"max_seqlen": 128}),
        "a hint that is too small, with dropout": (BF16, {"max_seqlen": 64, **DROPOUT}),
        "short relative bias": (BF16, {"relative_bias": normal(1, (2, 17), F32), **DROPOUT}),
        "long relative bias": (F16, {"relative_bias": normal(1, (2, 1025), F16)}),
        "fixed relative bias": (F16, {"relative_bias": normal(1, (2, 9), F32), "wrt": ["qkv"]}),
        "float32 result": (F16, {"out_dtype": F32}),
        "everything": (
            F32,
            {"relative_bias": normal(1, (2, 65), F32), "local_window_size": (70, 5), "scale": 0.2}
            | DROPOUT,
        ),
    },
)
def test_packed_options(backend, dtype, options):
    check_packed(backend, *batch([300, *RAGGED], dtype), **options)


@pytest.mark.parametrize("shared", [False, True])
def test_packed_groups(backend, shared):
    array = normal(0, (3, 150, 3, 2, 64), F16)
    cu_seqlens = int32([[0, 3, 140, 140], [0, 0, 0, 0], [0, 70, 71, 150]])
    options = {"relative_bias": normal(1, (2, 9), F32)} if shared else {}
    array = array[0] if shared else array
    check(backend, fb.packed_attention, array, cu_seqlens, **options, **DROPOUT)


@harness.cases(
    ("tokens", "cu_seqlens"),
    {
        "spare rows": (8, [0, 3, 5]),
        "empty sequences": (4, [0, 0, 3, 3, 4, 4]),
        "only empty sequences": (300, [0, 0, 0]),
        "no rows": (0, [0, 0]),
    },
)
def test_a_ramp_has_a_gradient_of_one_in_its_real_values(backend, tokens, cu_seqlens):
    real = (np.arange(tokens) < cu_seqlens[-1]).reshape(-1, 1, 1, 1)
    expected = {"d qkv": real * by_token([0, 0, 1])}
    check_packed(backend, ramp(tokens, F16), int32(cu_seqlens), cotangent=1, expected=expected)


@pytest.mark.parametrize(
    ("dtype", "dropout"),
    [(F16, {}), (BF16, DROPOUT), (F32, {})],
    ids=["float16", "bfloat16", "float32"],
)
def test_neighbours_full_of_nan_or_infinity(backend, dtype, dropout):
    clean, cu_seqlens = batch([3, 2, 70, 9, 130, 5], dtype)
    faulty = np.r_[3:5, 75:84, 214:224]
    array, cotangent = np.stack([clean, clean]), normal(1, (2, 224, 2, 64), dtype)
    for example, poison in enumerate((np.nan, np.inf)):
        array[example, faulty] = cotangent[example, faulty] = poison
    options = {"cotangent": cotangent, "has_nan": True, **dropout}
    check(backend, fb.packed_attention, array, cu_seqlens, **options)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_scores_that_are_all_very_negative(backend, dtype):
    expected = {"the result": 1, "d qkv": by_token([0, 0, 1])}
    check_packed(backend, *very_negative_scores(dtype), cotangent=1, expected=expected)


def test_a_sequence_is_as_right_last_of_many_as_alone(backend):
    array, cu_seqlens = batch([*range(63), 513], F16, heads=1, spare=0)
    last = Backward(fb.packed_attention, array, cu_seqlens)
    cotangent = last.arrays[last.cotangents[0]][-513:]
    alone = Backward(fb.packed_attention, array[-513:], int32([0, 513]), cotangent=cotangent)
    targets, failures = alone.targets(), []
    for call in (alone, last):
        for label, _, found in gradients.results(backend, call):
            failures += alone.complaints(label, {n: x[-513:] for n, x in found.items()}, targets)
    harness.fail_on(failures, last)


@harness.cases(
    "options",
    {"plain": {}, "relative bias": {"relative_bias": normal(1, (2, 9), F32), **DROPOUT}},
)
@pytest.mark.reference_cases("relative bias")
def test_packed_runs_give_the_same_bits(backend, options):
    call = Backward(fb.packed_attention, *batch([513, *RAGGED], F16), **options)
    gradients.assert_repeatable(backend, call)


@pytest.mark.reference_cases()
def test_ragged_edges_on_every_kernel(backend):
    ran = set()
    for head_size, spare, dropout in [
        (26, 3, DROPOUT),
        (32, 0, DROPOUT),
        (64, 3, {}),
        (64, 0, DROPOUT),
        (128, 0, {}),
    ]:
        args = batch([1, 0, 131, 17], F16, 2, head_size, spare)
        ran |= check_packed(backend, *args, tables=BOTH, **dropout)
    backend.assert_all_ran("attention_backward", ran)


def test_malformed_traced_offsets_harm_no_other_example(backend):
    check_between_malformed(backend, normal(0, (len(MALFORMED), 8, 3, 1, 64), F16), MALFORMED)


# Padded batches

# The dtype, the shapes of the arrays, and the options.
OPTIONS = {
    "plain": (F16, {}, {}),
    "dropout": (BF16, {}, DROPOUT),
    "more queries than keys": (F16, {"tokens": 200, "key_tokens": 9}, DROPOUT),
    "one query": (F16, {"tokens": 1}, {}),
    "no keys": (F16, {"key_tokens": 0}, {}),
    "grouped heads": (F16, {"key_heads": 2}, {"bias": normal(4, (N, 1, S), F32), **DROPOUT}),
    "unbatched": (BF16, {"batch": (), "key_heads": 1}, {"mask": coin_flips(T, S)}),
    "two batch axes": (F16, {"batch": (2, 3), "tokens": 9, "head_size": 32}, DROPOUT),
    "zero scale": (F16, {}, {"scale": 0.0, "is_causal": True}),
    "traced scale": (F16, {"heads": 1}, {"scale": np.array(0.3, F32)}),
    "negative traced scale": (F32, {"heads": 1}, {"scale": np.array(-0.2, F32), **DROPOUT}),
    "causal with more queries": (F16, {"tokens": 200, "key_tokens": 65}, {"is_causal": True}),
    "window past the keys": (F16, {"tokens": 400, "heads": 1}, {"local_window_size": (5, 130)}),
    "lengths of zero": (BF16, {}, lengths([0, T, 0], [S, 0, 0])),
    "lengths outside the buffer": (
        F16,
        {},
        lengths([T + 1, INT32_MAX, -1], [INT32_MAX, S + 1, -1]),
    ),
    "full bias": (F16, {}, {"bias": normal(4, (B, N, T, S), F32)}),
    "bias by head": (F16, {}, {"bias": normal(4, (1, N, T, S), F16), **DROPOUT}),
    "bias by example": (F32, {}, {"bias": normal(4, (B, 1, T, S), F32), "is_causal": True}),
    "bias by key": (BF16, {}, {"bias": normal(4, (B, 1, 1, S), BF16)}),
    "bias by query": (F16, {}, {"bias": normal(4, (T, 1), F32)}),
    "only the bias": (F16, {}, {"bias": normal(4, (T, S), F32), "wrt": ["bias"]}),
    "only the values": (F16, {}, {"bias": normal(4, (T, S), F32), "wrt": ["value"]}),
    "bias of minus infinity": (
        F16,
        {},
        {"bias": np.where(coin_flips(T, S) & coin_flips(T, 1), 0, -np.inf).astype(F32)},
    ),
    "lowest bias": (BF16, {}, {"bias": lowest_bias(BF16, key_masks(S)[:B, None, None])}),
    "lowest bias on whole rows": (
        F16,
        {},
        {"bias": lowest_bias(F32, key_masks(S)[-B:, None, None])},
    ),
    "full mask": (F16, {}, {"mask": coin_flips(B, N, T, S), "return_residual": True}),
    "queries that see no key": (
        F16,
        {},
        {"mask": coin_flips(B, 1, T, 1), "bias": normal(4, (N, T, S), F32)},
    ),
    **{
        f"everything in {dtype}": (
            dtype,
            {"key_heads": 2, "head_size": 40},
            {"bias": normal(4, (N, T, S), F32), "mask": coin_flips(B, 1, T, S), "scale": 0.2}
            | {"local_window_size": (30, 80), **lengths([T, 17, 65], [128, S, 40]), **DROPOUT},
        )
        for dtype in (BF16, F32)
    },
}


@harness.cases(("dtype", "shapes", "options"), OPTIONS)
def test_padded_options(backend, dtype, shapes, options):
    check(backend, fb.dot_product_attention, *qkv(dtype, **shapes), **options)


@harness.cases(
    ("dtype", "head_size", "options"),
    {
        "float16": (F16, 64, {}),
        "bfloat16 dropout": (BF16, 64, DROPOUT),
        "float16 bias": (F16, 128, {"bias": normal(4, (B, 1, T, S), F32)}),
        "float32": (F32, 32, {}),
    },
)
def test_rows_beyond_the_lengths_may_hold_nan(backend, dtype, head_size, options):
    query, key, value = qkv(dtype, head_size=head_size)
    counts = lengths([T - 1, 0, 17], [15, 65, 130])
    queries, keys = (
        np.arange(n) >= x[:, None] for n, x in zip((T, S), counts.values(), strict=True)
    )
    query[queries] = key[keys] = value[keys] = np.nan
    options = options | counts | {"poison": queries, "tables": BOTH}
    check(backend, fb.dot_product_attention, query, key, value, **options)


@harness.cases(
    ("dtype", "dropout"),
    {"float16": (F16, {}), "bfloat16 dropout": (BF16, DROPOUT), "float32": (F32, {})},
)
def test_keys_that_a_key_mask_hides_may_hold_nan(backend, dtype, dropout):
    query, key, value = qkv(dtype, batch=(5,), key_tokens=400, heads=2)
    mask = key_masks(400)
    key[~mask] = value[~mask] = np.nan
    options = {"mask": mask[:, None, None], "tables": BOTH, **dropout}
    check(backend, fb.dot_product_attention, query, key, value, **options)


@harness.cases(
    ("dtype", "length", "options"),
    {
        "one tile": (BF16, 50, {"local_window_size": (20, 3)}),
        "two tiles": (F16, 100, {}),
        "two tiles, causal, dropout": (BF16, 128, {"is_causal": True, **DROPOUT}),
        "lengths": (F16, 100, lengths([100, 17, 65, 0, 64], [40, 100, 100, 70, 9])),
    },
)
@pytest.mark.reference_cases("two tiles, causal, dropout", "lengths")
def test_short_self_attention_with_a_key_mask(backend, dtype, length, options):
    query, key, value = qkv(dtype, (5,), length, length, heads=2)
    mask = key_masks(length)
    key[~mask] = value[~mask] = np.nan
    check(backend, fb.dot_product_attention, query, key, value, mask=mask[:, None, None], **options)


def test_one_long_sequence_after_many_short_ones(backend):
    check_packed(backend, *batch([5] * 99 + [200], F16))


def test_keys_shared_by_the_batch(backend):
    query, key, value = qkv(F16)
    check(backend, fb.dot_product_attention, query, key[0], value[:1])


@harness.cases(
    ("layout", "masked", "options"),
    {
        "BS3NH": ("BS3NH", False, {}),
        "BSN3H causal": ("BSN3H", True, {"is_causal": True}),
        "SBN3H dropout": ("SBN3H", True, DROPOUT),
    },
)
def test_padded_layouts(backend, layout, masked, options):
    array = normal(0, (5, S, 3, 3, 64), F16).transpose(["BS3NH".index(axis) for axis in layout])
    key_mask = oracles.pack_key_mask(key_masks(S)) if masked else None
    check(backend, fb.padded_attention, array, key_mask, layout=layout, tables=BOTH, **options)


@pytest.mark.gpu
def test_more_examples_than_the_gpu_has_blocks():
    counts = np.random.default_rng(5).choice([0, 1, 9, 40, 64, 65, 70], 300)
    args = qkv(F16, batch=(300,), tokens=70, key_tokens=70, heads=2, head_size=32)
    check(KERNELS, fb.dot_product_attention, *args, **lengths(counts, counts))


def test_padded_runs_give_the_same_bits(backend):
    args = qkv(F16, tokens=200, key_tokens=513, key_heads=2)
    call = Backward(fb.dot_product_attention, *args, normal(4, 513, F32), scale=np.array(0.1, F32))
    gradients.assert_repeatable(backend, call)


def test_ragged_edges_with_every_option(backend):
    args = qkv(F16, batch=(2,), tokens=17, key_tokens=67, heads=2, key_heads=1, head_size=26)
    options = {"bias": normal(4, (2, 17, 67), F32), "mask": coin_flips(2, 1, 17, 67), **DROPOUT}
    check(backend, fb.dot_product_attention, *args, **options, **lengths([3, 17], [65, 67]))


@pytest.mark.gpu
def test_float32_may_be_as_coarse_as_float16_at_the_default_precision():
    array, cu_seqlens = batch(RAGGED, F16)
    coarse = Backward(fb.packed_attention, array, cu_seqlens)
    cotangent, targets = coarse.arrays[coarse.cotangents[0]], coarse.targets()
    call, failures = (
        Backward(fb.packed_attention, array.astype(F32), cu_seqlens, cotangent=cotangent),
        [],
    )
    for label, _, found in gradients.results(KERNELS, call):
        failures += call.complaints(label, found, targets)
    harness.fail_on(failures, call)
