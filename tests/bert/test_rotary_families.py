"""The families with rotary positions: their masks, both spellings of configs, and their kernels."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import jax_fused_bert as fb
from support import families, harness, meshes, models, places
from support.cases.model_8bit import in_8_bits
from support.cases.training import ROTARY, model_of, packed
from support.eight_bits import both_dtypes
from support.families import checkpoint, fields_in, tensors_in, variant
from support.harness import Call
from support.layers import STEPS
from support.models import relative_errors

SEQUENCES = "sequence_classification"
IDS = np.random.default_rng(0).integers(2, 20, (4, 12), np.int32)


def states_of(model, *args, **kwargs):
    return np.asarray(model(*args, **kwargs).last_hidden_state)


@pytest.mark.parametrize("model_type", families.ROTARY)
def test_left_padding_and_holes_match_transformers(tmp_path, model_type):
    batch = families.scattered(model_type)
    states = states_of(fb.Bert.from_pretrained(checkpoint(tmp_path, model_type)), **batch)
    expected = families.stored_scattered(model_type)
    assert relative_errors(states[batch["attention_mask"] == 1], expected).max() < 1e-5


# Configs


def respelt(folder, kind, head="none", tensors=lambda stored: stored, without=(), **fields):
    variant(folder, kind, head, tensors)
    kept = {name: x for name, x in fields_in(folder).items() if name not in without}
    (folder / "config.json").write_text(json.dumps(kept | fields))
    return folder


NOMIC = {
    "n_embd": 16,
    "n_head": 2,
    "n_layer": 2,
    "n_inner": 24,
    "n_positions": 160,
    "layer_norm_epsilon": 1e-2,
    "rotary_emb_base": 30,
    "rotary_emb_fraction": 1.0,
    "activation_function": "swiglu",
    "prenorm": False,
    "auto_map": {"AutoModel": "nomic-ai/nomic-bert-2048--modeling_hf_nomic_bert.NomicBertModel"},
}
SIZES = ["hidden_size", "num_attention_heads", "num_hidden_layers", "intermediate_size", "head_dim"]
GTE = {
    "model_type": "new",
    "architectures": ["NewModel"],
    "auto_map": {"AutoConfig": "configuration.NewConfig", "AutoModel": "modeling.NewModel"},
    "position_embedding_type": "rope",
    "rope_theta": 10,
    "rope_scaling": {"type": "ntk", "factor": 16.0},
}
MODERNBERT = {"global_rope_theta": 30, "position_embedding_type": "sans_pos"}
LINEAR = {"rope_theta": 30, "rope_scaling": {"type": "linear", "factor": 2}}


@pytest.mark.parametrize(
    ("kind", "fields", "without", "expected"),
    [
        (
            "modernbert",
            MODERNBERT | {"local_rope_theta": 5, "global_attn_every_n_layers": 2},
            ["layer_types"],
            {"rope_theta": 30, "local_rope_theta": 5, "global_attn_every_n_layers": 2},
        ),
        (
            "modernbert",
            MODERNBERT | {"local_rope_theta": None},
            [],
            {"rope_theta": 30, "local_rope_theta": 30},
        ),
        ("modernbert", {"sliding_window": 2}, [], {"local_attention": 4}),
        ("nomic_bert", NOMIC, [*SIZES, "layer_norm_eps"], {"rope_theta": 30}),
        ("gte", GTE, [], {"rope_theta": 160, "rope_factor": 2}),
        ("eurobert", LINEAR, [], {"rope_theta": 30, "rope_factor": 2}),
        ("qwen3", {"rope_theta": 30, "rope_scaling": None}, ["layer_types"], {"rope_theta": 30}),
    ],
)
def test_the_older_spelling_loads_and_survives_a_save(tmp_path, kind, fields, without, expected):
    wanted = fb.Bert.from_pretrained(variant(tmp_path / "new", kind), **expected).config
    folder = respelt(tmp_path / "old", kind, without=["rope_parameters", *without], **fields)
    model = fb.Bert.from_pretrained(folder)
    assert (model.config.model_type, model.config.layer_specs) == (kind, wanted.layer_specs)
    model.save_pretrained(folder)
    assert fb.Bert.from_pretrained(folder).config.layer_specs == wanted.layer_specs


def test_a_classifier_of_the_type_new_is_saved_as_gte(tmp_path):
    def renamed(stored):
        return {name.replace("gte.", "new."): x for name, x in stored.items()}

    fields = GTE | {"architectures": ["NewForSequenceClassification"]}
    before = tensors_in(respelt(tmp_path, "gte", SEQUENCES, renamed, **fields))
    fb.Bert.from_pretrained(tmp_path).save_pretrained(tmp_path)
    saved = fields_in(tmp_path)
    assert saved["model_type"] == "gte" and "auto_map" not in saved
    jax.tree.map(assert_array_equal, renamed(tensors_in(tmp_path)), before)


@pytest.mark.parametrize(("scaling", "is_kept"), [(None, True), (GTE["rope_scaling"], False)])
def test_gte_s_own_code_is_named_until_its_scaling_is_respelt(tmp_path, scaling, is_kept):
    fields = {"auto_map": {"AutoModel": "modeling.GteModel"}, "rope_scaling": scaling}
    fb.Bert.from_pretrained(variant(tmp_path, "gte", **fields)).save_pretrained(tmp_path)
    assert ("auto_map" in fields_in(tmp_path)) == is_kept


def test_a_changed_window_leaves_no_stale_spelling(tmp_path):
    variant(tmp_path, "modernbert", sliding_window=2)
    fb.Bert.from_pretrained(tmp_path, local_attention=16).save_pretrained(tmp_path)
    assert fb.Bert.from_pretrained(tmp_path).config.local_attention == 16


def test_eurobert_s_pooling_has_an_older_name(tmp_path):
    respelt(tmp_path, "eurobert", SEQUENCES, without=["classifier_pooling"], clf_pooling="mean")
    assert fb.Bert.from_pretrained(tmp_path).config.classifier_pooling == "mean"


@pytest.mark.parametrize("value", [None, False])
def test_qwen3_s_tagger_must_have_its_bias(tmp_path, value):
    variant(tmp_path, "qwen3", "token_classification", token_classification_bias=value)
    with pytest.raises(ValueError, match="token_classification_bias must be True"):
        fb.Bert.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("kind", "pad"), [("bert", None), ("modernbert", None), ("qwen3", None), ("qwen3", -1)]
)
def test_a_file_keeps_its_spelling_of_no_padding_token(tmp_path, kind, pad):
    model = fb.Bert.from_pretrained(variant(tmp_path, kind, pad_token_id=pad))
    model.save_pretrained(tmp_path)
    assert fields_in(tmp_path)["pad_token_id"] == pad
    config = dataclasses.replace(model.config, pad_token_id=3)
    dataclasses.replace(model, config=config).save_pretrained(tmp_path)
    assert fields_in(tmp_path)["pad_token_id"] == 3


def test_nomic_takes_its_longer_limit(tmp_path):
    model = fb.Bert.from_pretrained(variant(tmp_path, "nomic_bert", n_positions=640))
    assert model.config.max_length == 640


YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("kind", "name", "value", "message"),
    [
        ("modernbert", "rope_scaling", YARN, "rope_type .* got 'yarn'"),
        ("modernbert", "rope_parameters", {"full_attention": YARN}, "got 'yarn'"),
        ("modernbert", "rope_parameters", {"full_attention": YARN | {"rope_type": "linear"}}, ""),
        ("modernbert", "rope_parameters", YARN, "must be by 'full_attention' and"),
        ("modernbert", "rope_scaling", {"type": "linear", "factor": 2}, "Write rope_type"),
        ("modernbert", "layer_types", ["chunked_attention"] * 3, ""),
        ("nomic_bert", "rope_parameters", {"rope_type": "dynamic", "factor": 2}, "got 'dynamic'"),
        ("nomic_bert", "rotary_scaling_factor", 2, ""),
        ("nomic_bert", "rotary_emb_interleaved", True, ""),
        ("nomic_bert", "activation_function", "gelu", ""),
        ("nomic_bert", "moe_every_n_layers", 2, ""),
        ("gte", "logn_attention_scale", True, ""),
        ("gte", "position_embedding_type", "absolute", ""),
        ("gte", "auto_map", {"AutoModel": "modeling.Other"}, ""),
        ("eurobert", "rope_scaling", {"type": "ntk", "factor": 2}, "got 'ntk'"),
        ("eurobert", "partial_rotary_factor", 0.5, ""),
        ("eurobert", "rope_parameters", "default", ""),
        ("eurobert", "is_causal", True, ""),
        ("qwen3", "is_causal", None, ""),
        ("qwen3", "use_sliding_window", True, ""),
        ("qwen3", "layer_types", ["sliding_attention"] * 2, ""),
        ("qwen3", "use_bidirectional_attention", True, ""),
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(tmp_path, kind, name, value, message):
    with pytest.raises(ValueError, match=message or name):
        fb.Bert.from_pretrained(variant(tmp_path, kind, **{name: value}))


def test_an_embedding_model_that_names_a_causal_lm_is_an_encoder(tmp_path):
    fields = {"architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": True}
    assert fb.Bert.from_pretrained(variant(tmp_path, "qwen3", **fields)).config.head is None


@pytest.mark.parametrize("kind", ["modernbert", "qwen3"])
def test_fewer_layers_still_end_in_the_final_norm(tmp_path, kind):
    whole = fb.Bert.from_pretrained(checkpoint(tmp_path, kind))
    short = fb.Bert.from_pretrained(tmp_path, num_hidden_layers=1)
    assert_array_equal(short.layers.output_gamma[0], whole.layers.output_gamma[-1])
    short.save_pretrained(tmp_path)
    depth = whole.config.num_hidden_layers
    again = fb.Bert.from_pretrained(tmp_path, num_hidden_layers=depth, layer_types=None)
    jax.tree.map(assert_array_equal, jax.tree.leaves(again), jax.tree.leaves(whole))


@pytest.mark.parametrize("kind", ["electra", "qwen3"])
def test_the_further_arrays_pass_through_orbax_and_an_export(tmp_path, kind):
    model = fb.Bert.from_pretrained(checkpoint(tmp_path, kind))
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", model)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", jax.tree.map(jnp.zeros_like, model))
    data = jax.export.export(jax.jit(lambda model: model))(model).serialize()
    jax.tree.map(assert_array_equal, jax.export.deserialize(data).call(restored), model)


# Training


@pytest.mark.parametrize(
    ("model_type", "rate"),
    [
        ("modernbert", None),
        ("modernbert", "embedding_dropout"),
        ("modernbert", "mlp_dropout"),
        ("qwen3", "attention_probs_dropout_prob"),
    ],
)
def test_each_rate_of_dropout_acts_alone(tmp_path, model_type, rate):
    model = fb.Bert.from_pretrained(checkpoint(tmp_path, model_type), **{rate: 0.5} if rate else {})
    dropped = states_of(model, IDS, dropout_key=jax.random.key(0))
    error = relative_errors(dropped.ravel(), states_of(model, IDS).ravel())
    assert error > 0.05 if rate else error < 1e-5


@pytest.mark.parametrize("kind", ["eurobert", "qwen3"])
def test_a_sharded_batch_trains_without_gathering(tmp_path, kind):
    def summed(model, ids, cu_seqlens):
        padded = model(ids, jnp.cumsum(ids < 4, -1) == 0, remat=True).logits
        return jnp.sin(padded).sum() + jnp.sin(model.packed(ids, cu_seqlens).logits).sum()

    model = fb.Bert.from_pretrained(checkpoint(tmp_path, kind, SEQUENCES), num_hidden_layers=1)
    model, offsets = jax.device_get(model), np.int32([0, 5, 5, 11])
    expected = jax.jit(jax.grad(summed))(model, IDS, offsets)
    for mesh in map(meshes.mesh_of, (meshes.AUTO, meshes.EXPLICIT)):
        ids = jax.device_put(IDS, NamedSharding(mesh, P("a")))
        found, collectives = meshes.run_sharded(mesh, jax.grad(summed), model, ids, offsets)
        assert collectives == {"all-reduce"}
        places.assert_agree(jax.device_get(found), expected)


# Kernels

BATCH, REAL = packed([70, 0, 1, 150], 260)


def run_packed(model, batch):
    return model.packed(**batch).last_hidden_state


def small(name):
    sizes, fields = ROTARY[name]
    return model_of(sizes, **fields)


@pytest.mark.parametrize("mode", [None, "int8"])
@pytest.mark.parametrize("name", ROTARY)
def test_a_layer_is_five_steps_that_one_call_can_take(name, mode):
    model = jax.tree.map(lambda x: x.astype(jnp.bfloat16), small(name))
    model = dataclasses.replace(model, dtype=np.dtype(jnp.bfloat16))
    model = jax.eval_shape(lambda x: x.quantize(mode), model) if mode else model
    (call,) = places.programs(places.lowered(run_packed, model, BATCH))
    assert [step.handler for step in call] == ["embedding_layer_norm", *STEPS.split() * 2]


@pytest.mark.parametrize("name", ROTARY)
def test_inference_in_16_bits(backend, name):
    model = small(name)
    half = dataclasses.replace(places.cast(model, harness.F16), dtype=harness.F16)
    call = Call(run_packed, half, BATCH)
    found = call.on_gpu() if backend.is_gpu else call.on_cpu()
    places.assert_agree(found, Call(run_packed, model, BATCH).on_cpu(), harness.F16)


@pytest.mark.gpu
@both_dtypes
@pytest.mark.parametrize("name", ROTARY)
def test_inference_in_8_bits(name, dtype):
    """The kernels err at most twice as much as the reference."""
    exact = Call(run_packed, model := small(name), BATCH).on_cpu()[REAL]
    call = Call(run_packed, in_8_bits(model, dtype), BATCH)
    noise, found = relative_errors(call.on_cpu()[REAL], exact).max(), call.on_gpu()
    assert relative_errors(found[REAL], exact).max() < 2 * noise
    assert_array_equal(found[~REAL], 0)


@pytest.mark.gpu
def test_granite_in_float16_keeps_its_embeddings():
    source = models.real_checkpoint(models.GRANITE)
    texts = models.stored(models.MINILM, "embeddings")["texts"].tolist()
    half = fb.TextEncoder(source, jnp.float16).encode(texts, normalize_embeddings=True)
    with jax.default_matmul_precision("highest"):
        exact = fb.TextEncoder(source, jnp.float32).encode(texts, normalize_embeddings=True)
    assert (half * exact).sum(1).min() >= 0.9999
