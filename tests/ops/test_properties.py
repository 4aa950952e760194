"""Drawn calls of the gradients and of the 8-bit ops, and drawn offsets and ids that are hostile.

The forward calls in floats are drawn in each op's own file. Sizes start well above 1, since a
largest error over a few elements is mostly luck.
"""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_fused_bert as fb
from support import eight_bits, gradients, harness, models, oracles
from support.cases import (
    attention_8bit,
    attention_gradients,
    bert,
    embedding,
    gemm,
    gemm_8bit,
    linear_gradients,
    norm_gradients,
    norms_8bit,
)
from support.cases import packed_attention as packed
from support.cases import padded_attention as padded
from support.eight_bits import FORMS
from support.gradients import DROPOUT
from support.harness import (
    BF16,
    DTYPES,
    F16,
    F32,
    FP8,
    INT8,
    INT32_MAX,
    brief_property,
    int32,
    normal,
)

dtypes, halves, narrow_dtypes = map(st.sampled_from, (DTYPES, [F16, BF16], [INT8, FP8]))
dropouts = st.sampled_from([{}, DROPOUT, DROPOUT | {"dropout_rate": 0.1}])
forms = st.sampled_from(list(FORMS.values()))
# With a static scale, int8 has nowhere to keep a NaN.
forms_with_nan = forms.filter(lambda x: x and not ("out_scale" in x and x["out_dtype"] == INT8))
rows = st.integers(16, 200)
widths = st.integers(32, 300) | st.integers(4, 200).map(lambda n: 8 * n)
head_sizes = st.sampled_from([64, 32, 128]) | st.integers(8, 128)
lengths = st.lists(st.integers(0, 40) | st.sampled_from(packed.TILE_EDGES[:13]), max_size=5).map(
    lambda drawn: [*drawn, 37]
)
packed_options = st.fixed_dictionaries(
    {},
    optional={
        "is_causal": st.just(True),
        "local_window_size": st.tuples(st.integers(4, 200), st.integers(0, 200)),
        "max_seqlen": st.integers(1, 300),
        "scale": st.sampled_from([0.05, -0.1]),
    },
)
hostile = (
    st.integers(-3, 300)
    | st.integers(-INT32_MAX - 1, INT32_MAX)
    | st.sampled_from([-INT32_MAX - 1, -(2**30), 2**30, INT32_MAX - 63, INT32_MAX])
)


def subsets(*names):
    return st.sets(st.sampled_from(names)).map(sorted)


# Gradients


@brief_property
@given(rows, widths, dtypes, dtypes, subsets("bias", "residual"), st.booleans(), dropouts)
def test_layer_norm_s_gradient(backend, rows, width, dtype, parameters, names, with_sum, dropout):
    options = {"return_sum": with_sum, **dropout}
    norm_gradients.check_norm(backend, (rows, width), dtype, parameters, names, **options)


@brief_property
@given(
    st.tuples(rows, widths, widths),
    dtypes,
    subsets("bias", "residual", "norm"),
    # A rounding can take relu's argument across zero, where its slope jumps.
    st.sampled_from([name for name in oracles.ACTIVATIONS if name != "relu"]),
)
def test_linear_s_gradient(backend, sizes, dtype, names, activation):
    linear_gradients.check_linear(backend, *sizes, dtype, names, activation=activation)


@brief_property
@given(
    st.tuples(rows, rows, rows),
    dtypes,
    st.sampled_from(gemm.TRANSPOSES),
    st.tuples(*[st.sampled_from([(), (1,), (3,)])] * 2),
)
def test_gemm_s_gradient(backend, sizes, dtype, transposes, batches):
    args, options = gemm.product(*sizes, dtype, transposes, batches)
    c = normal(2, sizes[::2], dtype)
    gradients.check(backend, fb.gemm, *args, c, alpha=0.7, beta=-1.5, tables=(), **options)


@brief_property
@given(lengths, dtypes, st.integers(1, 3), head_sizes, st.integers(0, 70), packed_options, dropouts)
def test_packed_attention_s_gradient(backend, lengths, dtype, heads, size, spare, options, dropout):
    args = packed.batch(lengths, dtype, heads, size, spare)
    attention_gradients.check_packed(backend, *args, **options, **dropout)


@brief_property
@given(padded.calls().filter(lambda call: min(call.args[1].shape[-3::2]) >= 8), dropouts)
def test_dot_product_attention_s_gradient(backend, call, dropout):
    gradients.check(backend, call.function, *call.args, **call.kwargs, **dropout)


@brief_property
@given(
    st.sampled_from(["BS3NH", "SBN3H", "BSN3H", "SB3NH"]),
    st.integers(41, 200),
    head_sizes,
    dtypes,
    st.booleans(),
    dropouts,
)
def test_padded_attention_and_its_gradient(backend, layout, length, size, dtype, masked, dropout):
    sizes = {"B": 5, "S": length, "3": 3, "N": 2, "H": size}
    qkv = normal(0, [sizes[axis] for axis in layout], dtype)
    mask = oracles.pack_key_mask(padded.key_masks(length)) if masked else None
    gradients.check(backend, fb.padded_attention, qkv, mask, layout=layout, **dropout)


# 8 bits


@brief_property
@given(rows, widths, narrow_dtypes, dtypes, forms)
def test_8_bit_layer_norm(backend, rows, width, dtype, floats, form):
    norms_8bit.check_norm(backend, norms_8bit.skip_norm([rows], width, dtype, floats), **form)


@brief_property
@given(rows, *[gemm.sizes(400) | st.integers(1, 25).map(lambda n: 16 * n)] * 2, st.data())
def test_8_bit_linear(backend, m, k, n, data):
    dtype, floats = data.draw(narrow_dtypes), data.draw(halves)
    options = gemm_8bit.post_norm(m, n, floats) if data.draw(st.booleans()) else {}
    args = gemm_8bit.layer(m, k, n, dtype, floats)
    eight_bits.check(backend, fb.linear, *args, **options, **data.draw(forms))


@brief_property
@given(lengths, st.integers(1, 3), head_sizes, st.integers(0, 70), packed_options, st.booleans())
def test_8_bit_attention(backend, lengths, heads, size, spare, options, to_int8):
    args = attention_8bit.batch(lengths, heads, size, spare)
    options = options | (attention_8bit.TO_INT8 if to_int8 else {})
    eight_bits.check(backend, fb.packed_attention, *args, **options)


# Hostile ids and offsets


@st.composite
def hostile_embeddings(draw):
    """Any ids in a few places of each table's."""
    heights = draw(st.lists(st.integers(4, 40), min_size=1, max_size=4))
    tables, ids, *norm = embedding.operands(heights, (37,), draw(widths), draw(dtypes), F32)
    for own in ids:
        for place, value in draw(st.dictionaries(st.integers(0, 36), hostile, max_size=4)).items():
            own[place] = value
    return tables, ids, *norm


@brief_property
@given(hostile_embeddings(), forms_with_nan, dropouts)
def test_hostile_ids_touch_only_their_own_rows(backend, args, form, dropout):
    backend.check(fb.embedding_layer_norm, *args)
    eight_bits.check(backend, fb.embedding_layer_norm, *args, **form)
    gradients.check(backend, fb.embedding_layer_norm, *args, has_nan=True, **dropout)


TOKENS = 150
GOOD = [0, 3, 3, 140]
hostile_offsets = st.lists(st.lists(hostile, min_size=4, max_size=4), min_size=5, max_size=5).map(
    lambda malformed: packed.between_good_offsets(malformed, GOOD)
)


@brief_property
@given(hostile_offsets, dtypes, head_sizes, packed_options)
def test_hostile_offsets_harm_no_other_example(backend, cu_seqlens, dtype, size, options):
    qkv = normal(0, (len(cu_seqlens), TOKENS, 3, 1, size), dtype)
    backend.check(fb.packed_attention, qkv, cu_seqlens, view=lambda out: out[1::2], **options)


@brief_property
@given(hostile_offsets, dtypes, head_sizes, packed_options)
def test_hostile_offsets_harm_no_other_gradient(backend, cu_seqlens, dtype, size, options):
    qkv = normal(0, (len(cu_seqlens), TOKENS, 3, 1, size), dtype)
    attention_gradients.check_between_malformed(backend, qkv, cu_seqlens, **options)


@brief_property
@given(st.lists(hostile, min_size=6, max_size=6), dtypes, head_sizes)
def test_hostile_lengths_count_as_none_or_all(backend, drawn, dtype, size):
    # The last example is whole, so that the bound rests on more than a few elements.
    options = padded.lengths([*drawn[:3], 70], [*drawn[3:], 141])
    args = padded.qkv(dtype, (4,), heads=2, head_size=size)
    gradients.check(backend, fb.dot_product_attention, *args, **options)


MODEL = models.random_model(dataclasses.replace(models.TINY, max_position_embeddings=TOKENS), F16)


@pytest.mark.any_device
@settings(harness.quick_property, max_examples=40)  # They share one compilation.
@given(hostile_offsets, st.lists(hostile, min_size=1, max_size=9))
def test_hostile_offsets_and_ids_harm_no_other_group_of_a_model(cu_seqlens, drawn):
    ids = np.resize(int32(drawn), (len(cu_seqlens), TOKENS))
    ids[1::2, : GOOD[-1]] = np.arange(GOOD[-1]) % MODEL.config.vocab_size
    real = np.arange(137) < np.diff(GOOD)[:, None]
    batch = np.zeros(real.shape, np.int32)
    batch[real] = ids[1, : GOOD[-1]]
    expected = bert.oracle(MODEL, batch, real, 0 * batch, np.indices(real.shape)[1])
    for states in np.asarray(bert.packed(MODEL, ids, cu_seqlens))[1::2]:
        bert.assert_states(states, np.arange(TOKENS) < GOOD[-1], expected)
