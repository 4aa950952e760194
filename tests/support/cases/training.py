"""Training steps of the model, and the rule for their gradients.

The rule: in each layer, a parameter's largest error is at most a fixed share of its gradient's
largest magnitude. In 16 bits, the way through two layers and back has about 64 roundings of at most
half a step each, which add up like a random walk to 4 steps. In float32, the order of long sums
dominates. Rows of a table that no real token names are exactly zero.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused_bert as fb
from jax_fused_bert.bert.parameters import HeadNormLayers
from support import gradients, harness, models
from support.harness import BF16, F16, F32, Call, int32, normal

SHARES = {F16: 4 * 2**-10, BF16: 4 * 2**-7, F32: 2e-5}

# The width, the heads and the inner width.
MINI, SMALL, BASE, ODD = (384, 12, 1536), (128, 2, 256), (768, 12, 3072), (78, 3, 100)

_GROUPED = {"num_key_value_heads": 1, "attention_probs_dropout_prob": 0.1}
# A small model of each kind of layer with rotary positions. Their heads are 32, 64 and 128 wide.
ROTARY = {
    "modernbert": (
        (128, 4, 192),
        {"model_type": "modernbert", "local_attention": 32, "mlp_dropout": 0.1},
    ),
    "gte": (SMALL, {"model_type": "gte", "rope_factor": 2}),
    "eurobert": (SMALL, {"model_type": "eurobert", **_GROUPED}),
    "qwen3": (SMALL, {"model_type": "qwen3", "head_dim": 128, **_GROUPED}),
}


def model_of(sizes, **fields):
    names = "hidden_size", "num_attention_heads", "intermediate_size"
    fields = {"vocab_size": 300, "num_hidden_layers": 2, "max_position_embeddings": 260} | fields
    return models.random_model(fb.BertConfig(**dict(zip(names, sizes, strict=True)), **fields))


def ids_of(real):
    """Ids that are out of range wherever there is no token."""
    return np.where(real, np.random.default_rng(1).integers(2, 300, real.shape), 10**6).astype(
        np.int32
    )


def packed(lengths, tokens):
    cu_seqlens = int32(np.cumsum(np.insert(lengths, 0, 0, -1), -1))
    real = np.arange(tokens) < cu_seqlens[..., -1:]
    return {"input_ids": ids_of(real), "cu_seqlens": cu_seqlens}, real


def padded(lengths, length, hole=True):
    real = np.arange(length) < np.array(lengths)[:, None]
    real[-1] = real[-1, ::-1]
    real[0, 3] = not hole
    return {"input_ids": ids_of(real), "attention_mask": real}, real


def full(*shape):
    real = np.ones(shape, bool)
    return {"input_ids": ids_of(real)}, real


def training_step(model, inputs, cotangent, remat, varied):
    """The results, and the gradient of each parameter, by name."""

    def run(varied):
        own = dataclasses.replace(model, **varied)
        out = (own.packed if "cu_seqlens" in inputs else own)(**inputs, remat=remat)
        return out.last_hidden_state, 0.0 if out.logits is None else jnp.sin(out.logits).sum()

    (states, loss), pull = jax.vjp(run, {name: getattr(model, name) for name in varied})
    (found,) = pull((cotangent.astype(states.dtype), jnp.ones_like(loss)))
    named = {path[-1].name: x for path, x in jax.tree.leaves_with_path(found)}
    return {"states": states} | named


class Case(NamedTuple):
    """A model, a batch, and pairs of the dtypes of the model and of its parameters."""

    sizes: tuple
    batch: tuple
    dtypes: list
    fields: dict | None = None
    dropout: bool = True
    remat: bool = False
    varied: tuple = ("embeddings", "layers", "head")

    def with_one_layer(self):
        return self._replace(fields=(self.fields or {}) | {"num_hidden_layers": 1})

    def call(self, dtype, param_dtype):
        model, (inputs, real) = model_of(self.sizes, **self.fields or {}), self.batch
        model = dataclasses.replace(
            jax.tree.map(lambda x: x.astype(param_dtype), model), dtype=dtype
        )
        cotangent = normal(2, (*real.shape, self.sizes[0]), BF16).astype(F32)
        cotangent[~real] = np.nan
        inputs = inputs | ({"dropout_key": gradients.KEY} if self.dropout else {})
        return Call(training_step, model, inputs, cotangent, self.remat, self.varied)


MIXED, HALF, SINGLE = (BF16, F32), (F16, F16), (F32, F32)
RAGGED = packed([17, 0, 1, 130, 65, 30], 700)

CASES = {
    "packed": Case(MINI, RAGGED, [HALF, SINGLE], dropout=False),
    "packed with dropout": Case(
        BASE, packed([200, 0, 1, 70], 400), [MIXED, (F16, F32), HALF], {"vocab_size": 1100}
    ),
    "padded with a head": Case(
        SMALL, padded([70, 0, 9, 33], 70), [MIXED, SINGLE], {"head": "sequence_classification"}
    ),
    "full with remat": Case(SMALL, full(3, 128), [(F16, F32), (BF16, BF16)], remat=True),
    "mpnet": Case(
        SMALL, padded([150, 9, 33], 150, hole=False), [HALF, MIXED], {"model_type": "mpnet"}
    ),
    "groups": Case(
        SMALL, packed([[40, 0, 90], [0, 0, 0], [1, 139, 0]], 140), [(F16, F32)], remat=True
    ),
    "odd sizes and frozen tables": Case(
        ODD,
        RAGGED,
        [HALF],
        {"num_hidden_layers": 3, "hidden_act": "silu", "attention_probs_dropout_prob": 0},
        varied=("layers",),
    ),
    **{
        name: Case(sizes, packed([70, 0, 1, 150], 260), [HALF, MIXED], fields)
        for name, (sizes, fields) in ROTARY.items()
    },
    "dropout with no gradient": Case(MINI, RAGGED, [MIXED, SINGLE], varied=()),
    "frozen layers": Case(
        SMALL, RAGGED, [HALF], {"num_hidden_layers": 1}, dropout=False, varied=("embeddings",)
    ),
}


def oracle(case):
    with jax.enable_x64():
        call = case.call(np.dtype(np.float64), np.float64)
        return call.on_cpu()


def complaints(label, found, expected, dtype):
    for name, answer in expected.items():
        is_stacked = name in HeadNormLayers._fields
        axes = tuple(range(is_stacked, answer.ndim))
        bound = SHARES[dtype] * np.abs(answer).max(axes, keepdims=True)
        bound = np.where(answer.any(-1, keepdims=True), bound, 0)
        yield from harness.complaints(f"{label}, {name}", found[name], answer, bound)
