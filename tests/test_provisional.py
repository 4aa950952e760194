"""Provisional kernels run only when asked for. The other tests ask."""

import jax
import numpy as np
import pytest
import support
from support import F16, int32

import jax_fused_bert as fb
from jax_fused_bert._provisional import SWITCH

X, VECTOR, QKV = np.ones((64, 64), F16), np.ones(64, F16), np.ones((8, 3, 1, 64), F16)
IDS = int32([[1, 2]])
CONFIG = fb.BertConfig(
    vocab_size=4, hidden_size=64, num_hidden_layers=1, num_attention_heads=1, intermediate_size=64
)

pytestmark = support.needs_extension


def states(weight, **options):
    model = fb.Bert.init(CONFIG, jax.random.key(0), F16)
    model = jax.tree.map(lambda x: x * weight[0, 0], model)
    return model(IDS, **options).last_hidden_state


def gradient(function):
    return jax.value_and_grad(lambda x: function(x).sum())


def lowered(function):
    jax.clear_caches()
    return jax.jit(function).trace(X).lower(lowering_platforms=("cuda",)).as_text()


@support.cases(
    ("function", "handler"),
    {
        "a norm's gradient": (
            gradient(lambda x: fb.layer_norm(x, VECTOR, VECTOR)),
            "layer_norm_backward",
        ),
        "saved slopes": (gradient(lambda x: fb.linear(x, X, activation="gelu")), "linear"),
        "saved statistics": (
            gradient(lambda x: fb.packed_attention(x[0, 0] * QKV, int32([0, 8]))),
            "packed_attention",
        ),
        "dropout": (
            lambda x: fb.layer_norm(x, VECTOR, VECTOR, dropout_rate=0.5, dropout_mask=X > 0),
            "layer_norm",
        ),
        "combine": (
            lambda x: fb.embedding_layer_norm([x], [IDS], VECTOR, VECTOR, combine="multiply"),
            "embedding_layer_norm",
        ),
        "transposed b": (lambda x: fb.gemm(x, X, transpose_b=True), "gemm"),
        "the model's gradient": (gradient(states), "encoder"),
    },
)
def test_by_default_the_reference_runs_with_a_warning(monkeypatch, function, handler):
    target = f"@jax_fused_bert_{handler}("
    assert target in lowered(function)
    monkeypatch.delenv(SWITCH)
    with pytest.warns(fb.FallbackWarning, match=f"provisional, and need {SWITCH}=1"):
        text = lowered(function)
    assert target not in text
    assert "_backward(" not in text


def test_inference_has_its_kernels_by_default(monkeypatch):
    monkeypatch.delenv(SWITCH)
    assert "@jax_fused_bert_encoder_layer(" in lowered(states)
