"""Biases and masks that Hopper's kernels read in strips or in pairs, and their gradients there."""

import numpy as np
import pytest

import jax_fused_bert as fb
from support import gradients, harness
from support.cases.attention_gradients import BOTH
from support.cases.padded_attention import B, N, coin_flips, key_masks, lengths, lowest_bias, qkv
from support.gradients import DROPOUT
from support.harness import BF16, F16, F32, KERNELS, normal

# Pairs need an even count of keys. Neither length is whole tiles.
T, S = 131, 198

CASES = {
    "bias": (F16, 64, {"bias": normal(4, (B, N, T, S), F16)}),
    "bias in another dtype": (F16, 32, {"bias": normal(4, (N, T, S), BF16), **DROPOUT}),
    "bias by key": (BF16, 64, {"bias": normal(4, (B, 1, 1, S), BF16), "is_causal": True}),
    "float32 bias": (BF16, 64, {"bias": normal(4, (T, S), F32), "mask": coin_flips(T, S)}),
    "mask": (BF16, 64, {"mask": coin_flips(B, 1, T, S) & coin_flips(T, 1)}),
    "mask by query": (F16, 64, {"mask": coin_flips(B, 1, T, 1)}),
    "both": (F16, 128, {"bias": normal(4, (N, T, S), F16), "mask": coin_flips(B, 1, T, S)}),
    "bias and key mask": (
        F16,
        64,
        {"bias": normal(4, (T, S), F16), "mask": key_masks(S)[-B:, None, None]},
    ),
    "bias and lengths": (
        BF16,
        128,
        {"bias": normal(4, (T, S), BF16), **lengths([T - 1, 0, 17], [15, 65, 130]), **DROPOUT},
    ),
    "lowest bias on whole rows": (
        BF16,
        64,
        {"bias": lowest_bias(BF16, key_masks(S)[-B:, None, None])},
    ),
    "minus infinity": (
        F16,
        64,
        {"bias": np.where(coin_flips(T, S) & coin_flips(T, 1), 0, -np.inf).astype(F16)},
    ),
    "traced scale": (F16, 64, {"scale": np.array(0.2, F32), "mask": coin_flips(N, T, S)}),
}


@harness.cases(("dtype", "head_size", "options"), CASES)
def test_results_and_gradients(backend, dtype, head_size, options):
    args = qkv(dtype, tokens=T, key_tokens=S, key_heads=2, head_size=head_size)
    wanted = ["query", "key", "value"]
    ran = gradients.check(
        backend, fb.dot_product_attention, *args, wrt=wanted, tables=BOTH, **options
    )
    if backend.is_gpu:
        rows = set(harness.kernel_names("attention_backward", dtype))
        assert rows & {"attention_backward_sm90_wide_general"} <= ran


@harness.cases(
    ("head_size", "keys", "bias", "masked"),
    {
        "bias": (64, 208, BF16, False),
        "float32 bias": (64, 208, F32, False),
        "float32 bias at odd keys": (128, 197, F32, False),
        "mask": (64, 208, None, True),
        "both": (128, 208, F16, True),
        "both in units of four bytes": (32, 196, F16, True),
        "both at odd keys": (64, 197, BF16, True),
    },
)
def test_strips_at_any_alignment(backend, head_size, keys, bias, masked):
    options = {"mask": coin_flips(B, 1, T, keys)} if masked else {}
    options |= {"bias": normal(4, (N, T, keys), bias)} if bias else {}
    args = qkv(F16, tokens=T, key_tokens=keys, head_size=head_size)
    ran = backend.check(fb.dot_product_attention, *args, **options)
    if backend.is_gpu:
        assert set(harness.kernel_names("attention")) & {"attention_sm90_wide_biased"} <= ran


@pytest.mark.gpu
def test_a_block_takes_strips_of_several_items_between_hidden_tiles():
    args = (normal(seed, (150, 160, 2, 64), F16) for seed in range(3))
    visible = np.arange(160) // 32 != np.arange(150)[:, None] % 6
    visible[::7, 64:] = False
    options = {"bias": normal(4, (2, 160, 160), F16), "mask": visible[:, None, None]}
    KERNELS.check(fb.dot_product_attention, *args, **options)


@harness.cases(
    ("shape", "head_size", "options"),
    {
        "for each head": ((1, N, T, S), 64, DROPOUT),
        "for all": ((T, S), 64, lengths([T - 1, 0, 17], [15, 65, 131])),
        "for each score": ((B, N, T, S), 128, {"is_causal": True}),
        "odd keys": ((B, 1, T, S - 1), 32, {"mask": key_masks(S - 1)[:B, None, None]}),
    },
)
def test_a_learned_bias(backend, shape, head_size, options):
    args = qkv(F16, tokens=T, key_tokens=shape[-1], head_size=head_size)
    options = options | {"bias": normal(4, shape, F16)}
    gradients.check(backend, fb.dot_product_attention, *args, **options)


@pytest.mark.gpu
def test_a_bias_that_many_sequences_share_gets_the_same_bits():
    args = (normal(seed, (50, 130, 2, 64), F16) for seed in range(3))
    call = gradients.Backward(fb.dot_product_attention, *args, bias=normal(4, (2, 130, 130), F32))
    gradients.check(KERNELS, call.function, *call.args, **call.kwargs)
    gradients.assert_repeatable(KERNELS, call, runs=10)
