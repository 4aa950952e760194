"""Input past the size limits is refused before anything large is made, or else runs out of memory.

The huge arrays here are views of one element, and a copy of any would take terabytes.
"""

import dataclasses

import jax
import numpy as np
import pytest

import jax_fused_bert as fb
from support import harness, models
from support.harness import F16, INT8, KERNELS, int32, normal
from support.models import TINY

MODEL = models.random_model(TINY)
NORM = harness.norm_parameters(64)
LONG, WIDE = 2**40, 2**20


def view(dtype, *shape):
    return np.broadcast_to(np.ones((), dtype), shape)


AXIS = f"must be at most 2\\*\\*30, got {LONG}"


@harness.cases(
    ("call", "subject"),
    {
        "layer_norm": (lambda: fb.layer_norm(view(F16, LONG, 64), *NORM), "axis of x"),
        "linear": (lambda: fb.linear(view(F16, 1, 8), view(F16, 8, LONG)), "axis of weight"),
        "8-bit linear": (
            lambda: fb.linear(fb.Quantized(view(INT8, LONG, 8), 1.0), view(F16, 8, 8)),
            "axis of x.values",
        ),
        "gemm": (lambda: fb.gemm(view(F16, LONG, 8), view(F16, 8, 8)), "axis of a"),
        "quantize": (lambda: fb.quantize(view(F16, LONG, 8), INT8), "axis of x"),
        "table": (
            lambda: fb.embedding_layer_norm([view(F16, LONG, 64)], [int32([0])], *NORM),
            r"axis of tables\[0\]",
        ),
        "ids": (
            lambda: fb.embedding_layer_norm([view(F16, 9, 64)], [view(np.int64, LONG)], *NORM),
            r"axis of ids\[0\]",
        ),
        "packed_attention": (
            lambda: fb.packed_attention(view(F16, LONG, 3, 1, 8), [0, 1]),
            "axis of qkv",
        ),
        "offsets": (
            lambda: fb.packed_attention(view(F16, 8, 3, 1, 8), view(np.int32, LONG)),
            "axis of cu_seqlens",
        ),
        "padded_attention": (
            lambda: fb.padded_attention(view(F16, 1, LONG, 3, 1, 8)),
            "axis of qkv",
        ),
        "dot_product_attention": (
            lambda: fb.dot_product_attention(view(F16, 1, 1, 8), *[view(F16, LONG, 1, 8)] * 2),
            "axis of key",
        ),
        "key mask": (lambda: fb.key_mask_from_cu_seqlens([0, 1], LONG), "length"),
        "pack": (lambda: fb.pack(*[view(bool, WIDE, WIDE)] * 2), "length of mask"),
        "pack's size": (lambda: fb.pack(*[view(bool, 1, 1)] * 2, size=LONG), "size"),
        "unpack": (lambda: fb.unpack(view(F16, 1), view(bool, WIDE, WIDE)), "length of mask"),
        "padded model": (lambda: MODEL(view(np.int64, LONG // 16, 16)), "length of input_ids"),
        "packed model": (lambda: MODEL.packed(view(np.int64, LONG), [0, 1]), "axis of input_ids"),
    },
)
def test_an_input_that_is_too_long(call, subject):
    with pytest.raises(ValueError, match=f"{subject} {AXIS}"):
        call()


def test_the_limit_itself_passes_and_holds_for_traced_input_too():
    def normalize(rows):
        return jax.eval_shape(fb.layer_norm, jax.ShapeDtypeStruct((rows, 64), F16), *NORM)

    assert normalize(2**30).shape == (2**30, 64)
    with pytest.raises(ValueError, match=f"axis of x must be at most .* got {2**30 + 1}"):
        normalize(2**30 + 1)


LIMITS = {
    "vocab_size": 2**24,
    "hidden_size": 65_536,
    "num_hidden_layers": 1024,
    "num_attention_heads": 65_536,
    "intermediate_size": 262_144,
    "max_position_embeddings": 2**24,
    "type_vocab_size": 2**24,
    "num_labels": 2**24,
}


@pytest.mark.parametrize("name", LIMITS)
def test_an_absurd_size_in_a_config_or_a_checkpoint(tmp_path, name):
    most = LIMITS[name]
    assert getattr(fb.BertConfig(**LIMITS), name) == most
    messages = dict.fromkeys([most + 1, 10**9, 10**30], f"be at most {most}")
    for size, message in (messages | {0: "be at least 1", -1: "not be negative"}).items():
        message = f"{name} must {message}, got {size}"
        with pytest.raises(ValueError, match=message):
            fb.BertConfig(**{name: size})
        with pytest.raises(ValueError, match=message):
            fb.Bert.from_pretrained(models.write_checkpoint(tmp_path, MODEL, **{name: size}))


def test_an_absurd_padding_token():
    with pytest.raises(ValueError, match=f"pad_token_id {AXIS}"):
        fb.BertConfig(pad_token_id=LONG)


def test_sizes_that_are_absurd_only_together(tmp_path):
    sizes = {"hidden_size": 2**16, "num_hidden_layers": 1000}
    message = r"at most 2\*\*35 parameters, .* qkv_weight, of \(1000, 65536, 196608\)"
    with pytest.raises(ValueError, match=message):
        fb.Bert.init(dataclasses.replace(TINY, **sizes), jax.random.key(0))
    with pytest.raises(ValueError, match=message):
        fb.Bert.from_pretrained(models.write_checkpoint(tmp_path, MODEL, **sizes))


def test_the_largest_published_encoder_is_not_absurd():
    sizes = {"hidden_size": 4096, "num_hidden_layers": 48, "intermediate_size": 16384}
    config = fb.BertConfig(vocab_size=250_880, num_attention_heads=32, **sizes)
    model = jax.eval_shape(lambda: fb.Bert.init(config, jax.random.key(0)))
    assert sum(x.size for x in jax.tree.leaves(model)) > 10**10


@pytest.mark.parametrize("mode", [None, "int8"])
def test_a_checkpoint_that_claims_more_than_it_holds(tmp_path, mode):
    (MODEL.quantize(mode) if mode else MODEL).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"the config gives the tensor .* but it has"):
        fb.Bert.from_pretrained(tmp_path, hidden_size=2**16, num_hidden_layers=1)


@harness.cases(
    ("name", "contents", "message"),
    {
        "nesting": ("config.json", b"[" * 200_000, "config.json is not valid JSON"),
        "header": ("model.safetensors", LONG.to_bytes(8, "little") + b"{}", "cut off or damaged"),
    },
)
def test_an_absurd_file(tmp_path, name, contents, message):
    (models.write_checkpoint(tmp_path, MODEL) / name).write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        fb.Bert.from_pretrained(tmp_path)


@pytest.mark.gpu
def test_running_out_of_memory_is_jax_s_error_and_later_calls_work():
    program = jax.jit(lambda x, weight: fb.linear(x, weight, activation="gelu"))
    small = normal(0, (70, 8), F16), normal(1, (8, 64), F16)
    before = np.asarray(program(*small))
    # The result would take 2 TB, so asking for it takes nothing from the GPU's other users.
    # JAX raises either class, depending on the way that it dispatched the call.
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="RESOURCE_EXHAUSTED"):
        program(np.ones((WIDE, 8), F16), np.ones((8, WIDE), F16)).block_until_ready()
    np.testing.assert_array_equal(program(*small), before)
    KERNELS.check(fb.layer_norm, small[1], *NORM)
