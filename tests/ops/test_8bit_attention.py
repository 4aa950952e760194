"""Attention with int8 operands or an 8-bit result."""

import dataclasses

import jax
import numpy as np
import pytest

import jax_fused_bert as fb
from support import harness, oracles
from support.cases.attention_8bit import TO_INT8, batch, draw
from support.eight_bits import assert_hopper_ran, check, quantized
from support.harness import BF16, F16, F32, FP8, INT8, INT32_MAX, KERNELS, Call, int32, normal

RAGGED = [5, 0, 130, 1, 64, 33]
TILE_EDGES = [1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 160, 192, 383, 384, 385, 511, 512, 513]


def ramp(tokens, query=0, key=0):
    """All scores are equal and value `t` is `t`, so a result is its sequence's mean position."""
    qkv = np.empty((tokens, 3, 1, 64), INT8)
    qkv[:, 0], qkv[:, 1], qkv[:, 2] = query, key, by_token(range(tokens))
    return fb.Quantized(qkv, np.array(1, F32), F16)


def by_token(values):
    return np.array(values).reshape(-1, 1, 1)


def check_answer(backend, expected, op, *args, view=lambda out: out, **options):
    call, failures = Call(op, *args, **options), []
    for name, result in backend.results(call):
        result = view(result)
        answer = np.broadcast_to(oracles.wide(expected), result.shape)
        bound = np.where(answer == 0, 0, harness.reference_bound(result, answer))
        failures += harness.complaints(name, result, answer, bound)
    harness.fail_on(failures, call)


@pytest.mark.parametrize("layout", ["T3NH", "interleaved"])
@pytest.mark.parametrize("head_size", [32, 64])
def test_lengths_at_tile_edges(backend, layout, head_size):
    args = batch(TILE_EDGES, head_size=head_size, layout=layout)
    ran = check(backend, fb.packed_attention, *args, layout=layout, **TO_INT8)
    if head_size == 64:
        assert_hopper_ran(backend, "attention", INT8, ran)


@pytest.mark.parametrize(
    ("head_size", "layout"),
    [
        *[(size, "T3NH") for size in (1, 26, 80, 128)],
        *[(64, layout) for layout in ("TN3H", "3NTH")],
        *[(size, "interleaved") for size in (96, 128)],
    ],
)
def test_head_sizes_and_layouts(backend, head_size, layout):
    args = batch(RAGGED, heads=3, head_size=head_size, layout=layout)
    check(backend, fb.packed_attention, *args, layout=layout, **TO_INT8)


@harness.cases(
    ("floats", "options"),
    {
        "float16": (F16, {}),
        "bfloat16": (BF16, {}),
        "float32": (F16, {"out_dtype": F32}),
        "int8 in the scale of the values": (F32, {"out_dtype": INT8}),
        "fp8": (BF16, {"out_dtype": FP8}),
        "scaled fp8": (F16, {"out_dtype": FP8, "out_scale": 0.004}),
        "interleaved float16": (F16, {"layout": "interleaved"}),
        "scale": (F16, {"scale": 0.6}),
        "negative scale": (F16, {"scale": -0.2}),
        "zero scale": (F16, {"scale": 0}),
        "causal": (F16, {"is_causal": True} | TO_INT8),
        "window": (F16, {"local_window_size": (140, 3)}),
        "relative bias": (F16, {"relative_bias": normal(1, (2, 17), F32)}),
        "a wrong hint": (F16, {"max_seqlen": 64}),
    },
)
def test_results_and_options(backend, floats, options):
    args = batch([300, *RAGGED], floats=floats, layout=options.get("layout", "T3NH"))
    check(backend, fb.packed_attention, *args, **options)


def test_default_scales_of_the_result():
    qkv, cu_seqlens = batch([3])
    with harness.on_cpu():
        outs = [fb.packed_attention(qkv, cu_seqlens, out_dtype=x) for x in ("int8", "fp8")]
    assert [float(out.scale) for out in outs] == [qkv.scale, 1]


@pytest.mark.parametrize("key_heads", [6, 2])
def test_three_arrays_with_their_own_scales(backend, key_heads):
    shapes = [(240, 6, 64), (240, key_heads, 64), (240, key_heads, 64)]
    arrays = tuple(draw(i, shape, scale=[2, 0.5, 3][i]) for i, shape in enumerate(shapes))
    check(backend, fb.packed_attention, arrays, int32([0, 5, 5, 170, 233]), out_dtype=INT8)


def test_groups_with_their_own_scales_and_offsets(backend):
    qkv = draw(0, (3, 150, 3, 2, 64))
    qkv = dataclasses.replace(qkv, scale=qkv.scale * np.array([1, 2, 0.5], F32))
    cu_seqlens = int32([[0, 3, 140, 140], [0, 0, 0, 150], [0, 70, 71, 150]])
    check(backend, fb.packed_attention, qkv, cu_seqlens, **TO_INT8)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["T3NH", "interleaved"])
def test_more_sequences_than_the_gpu_has_blocks(layout):
    rng = np.random.default_rng(1)
    lengths = rng.integers(1, rng.choice([2, 20, 70, 300], 600, p=[0.1, 0.7, 0.15, 0.05]))
    lengths[::7] = lengths[100:140] = lengths[-3:] = 0
    args = batch(lengths, heads=4, spare=700, layout=layout)
    check(KERNELS, fb.packed_attention, *args, layout=layout, **TO_INT8)


@pytest.mark.gpu
def test_a_long_sequence():
    check(KERNELS, fb.packed_attention, *batch([2100], heads=1))


def test_it_is_near_float_attention(backend):
    # Each weight is off by up to half a part in 255, at random: 6 deviations of their walk.
    def walk(weights, value, scores):
        mean = oracles.weighted_mean(weights, value, scores)
        squares = ((value[..., None, :, :] - mean[..., None, :]) ** 2).sum(-2)
        return 6 * np.sqrt(squares / 12) / (255 * weights.sum(-1, keepdims=True))

    args = batch([200, *RAGGED], heads=1, floats=F32)
    call, expected = Call(fb.packed_attention, *args), oracles.packed_attention(*args)
    bound = oracles.packed_attention(*args, mean=walk) + 1e-5
    assert np.median(bound) < 0.02
    for name, result in backend.results(call):
        harness.fail_on(harness.complaints(name, result, expected, bound), call)


@harness.cases(
    ("cu_seqlens", "expected"),
    {
        "spare rows": ([0, 3, 5], [1, 1, 1, 3.5, 3.5, 0, 0, 0]),
        "empty sequences": ([0, 0, 3, 3, 4, 4], [1, 1, 1, 3]),
        "only empty sequences": ([0, 0, 0], [0, 0, 0, 0]),
        "no rows": ([0, 0], []),
    },
)
def test_rows_and_sequences_that_are_not_there(backend, cu_seqlens, expected):
    qkv = ramp(len(expected))
    check_answer(backend, by_token(expected), fb.packed_attention, qkv, int32(cu_seqlens))


def test_the_most_negative_scores(backend):
    check_answer(backend, 1.5, fb.packed_attention, ramp(4, query=127, key=-128), int32([0, 4]))


def test_weights_sum_to_one_when_they_are_small_or_many(backend):
    # In the first sequence one score is 0 and the rest are -8. In the second all are equal.
    qkv = np.zeros((1024, 3, 1, 64), INT8)
    qkv[:, 0], qkv[1:, 1], qkv[:, 2] = 1, -1, 1
    check_answer(
        backend, 1, fb.packed_attention, fb.Quantized(qkv, 1.0, F16), int32([0, 512, 1024])
    )


def test_sums_over_very_many_keys_do_not_overflow(backend):
    query, key, value = (
        fb.Quantized(np.full((tokens, 1, 64), x, INT8), 1.0, F16)
        for tokens, x in [(2, 0), (70_000, 0), (70_000, -127)]
    )
    check_answer(backend, -127, fb.dot_product_attention, query, key, value)


def key_mask(length):
    """Right padding, no key at all, holes, and a first tile that is hidden."""
    position = np.arange(length)
    return np.stack([position < 70, position < 0, position % 3 == 1, position >= length - 9])


@pytest.mark.parametrize("layout", ["BS3NH", "SBN3H", "interleaved"])
@pytest.mark.parametrize("masked", [False, True])
def test_padded(backend, layout, masked):
    sizes = {"B": 4, "S": 150, "3": 3, "N": 2, "H": 64, "C": 2, "c": 32}
    qkv = draw(0, [sizes[axis] for axis in ("B3NCSc" if layout == "interleaved" else layout)])
    mask = oracles.pack_key_mask(key_mask(150)) if masked else None
    check(backend, fb.padded_attention, qkv, mask, layout=layout, **TO_INT8)


@harness.cases(
    "options",
    {
        "plain": TO_INT8,
        "key mask": {"mask": key_mask(200)[:, None, None]},
        "lengths": {
            "query_seq_lengths": int32([70, 0, 33, 1]),
            "key_value_seq_lengths": int32([200, 9, 0, 129]),
        },
        "mask and bias": {
            "mask": normal(3, (4, 1, 70, 200), F32) > np.linspace(-1, 4, 70)[:, None],
            "bias": normal(4, (4, 70, 200), F16),
        },
        "causal window": {"is_causal": True, "local_window_size": 20, "out_dtype": FP8},
        "traced scale and residual": {"scale": np.array(0.2, F32), "return_residual": True},
    },
)
def test_dot_product_attention_with_grouped_heads(backend, options):
    query = draw(0, (4, 70, 4, 64), scale=2)
    key, value = draw(1, (4, 200, 2, 64), scale=0.5), draw(2, (4, 200, 2, 64))
    check(backend, fb.dot_product_attention, query, key, value, **options)


@harness.cases(
    ("head_size", "floats", "form"),
    {
        "32 to fp8": (32, F16, {"out_dtype": FP8}),
        "64 to fp8": (64, BF16, {"out_dtype": FP8}),
        "128 to scaled fp8": (128, F16, {"out_dtype": FP8, "out_scale": 0.004}),
        "26 to fp8": (26, F16, {"out_dtype": FP8}),
        "64 to int8": (64, F16, {"out_dtype": INT8} | TO_INT8),
        "float32 to int8": (32, F32, {"out_dtype": INT8} | TO_INT8),
    },
)
def test_float_operands(backend, head_size, floats, form):
    cu_seqlens = int32(np.cumsum([0, 300, *RAGGED]))
    qkv = normal(0, (cu_seqlens[-1] + 5, 3, 3, head_size), floats)
    qkv[-5:] = np.nan
    ran = check(backend, fb.packed_attention, qkv, cu_seqlens, **form)
    if form["out_dtype"] == FP8 and head_size in (32, 64):
        assert_hopper_ran(backend, "attention", floats, ran)


def test_padded_float_operands(backend):
    qkv, mask = normal(0, (4, 150, 3, 2, 64), F16), oracles.pack_key_mask(key_mask(150))
    check(backend, fb.padded_attention, qkv, mask, out_dtype=FP8)


@pytest.mark.gpu
def test_runs_give_the_same_bits():
    args = jax.device_put(batch([513, *RAGGED]))

    def distinct_results():
        attend = jax.jit(fb.packed_attention)
        return len({out.tobytes() for out in jax.device_get([attend(*args) for _ in range(30)])})

    counts = dict(harness.on_each_kernel("attention", INT8, distinct_results))
    assert set(counts.values()) == {1}, counts


def test_ragged_edges_on_every_kernel(backend):
    ran, lengths = set(), [1, 0, 131, 17]
    for size, layout in [(32, "T3NH"), (64, "T3NH"), (64, "interleaved"), (128, "T3NH")]:
        args = batch(lengths, head_size=size, spare=3 * (layout == "T3NH"), layout=layout)
        ran |= check(backend, fb.packed_attention, *args, layout=layout, **TO_INT8)
    qkv = normal(0, (152, 3, 2, 64), F16)
    check(backend, fb.packed_attention, qkv, args[1], out_dtype=FP8)
    backend.assert_all_ran("attention", ran, INT8)


def test_malformed_traced_offsets_harm_no_other_example(backend):
    good = [0, 3, 7]
    cu_seqlens = int32([[0, -1, 4], good, [7, 2, 0], good, [0, 3, INT32_MAX]])
    qkv = fb.Quantized(np.stack([ramp(8).values] * 5), 1.0, F16)
    expected = by_token([1, 1, 1, 4.5, 4.5, 4.5, 4.5, 0])
    check_answer(backend, expected, fb.packed_attention, qkv, cu_seqlens, view=lambda x: x[1::2])


QKV = np.ones((6, 3, 4, 8), F16)
Q = quantized(QKV[:, 0], axis=None)


@harness.rejected(
    ({"qkv": quantized(QKV, FP8, None)}, TypeError, "qkv must be int8 if it is Quantized"),
    ({"qkv": quantized(QKV)}, ValueError, "must have one scale, got (6, 3, 4). Quantize it with"),
    ({"qkv": quantized(QKV, axis=None, rotate=True)}, ValueError, "qkv must not be rotated"),
    ({"qkv": (Q, Q, QKV[:, 0])}, TypeError, "both be Quantized or neither, but value is not"),
    ({"qkv": QKV, "out_dtype": INT8}, ValueError, "an int8 result needs out_scale"),
    ({"qkv": QKV, "layout": "interleaved"}, ValueError, "needs qkv as one Quantized array"),
    (
        {"layout": "interleaved"},
        ValueError,
        "qkv must have shape [..., 3, heads, slabs, tokens, 32]",
    ),
    ({"out_scale": -1.0}, ValueError, "out_scale must be positive and finite, got -1"),
)
def test_bad_input(arguments, error, message):
    good = {"qkv": quantized(QKV, axis=None), "cu_seqlens": [0, 2, 6]}
    harness.assert_rejects(fb.packed_attention, good | arguments, error, message)
