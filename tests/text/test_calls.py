"""The calls that sentence-transformers has too, and `embed`, on a tiny model."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jax_fused_bert as fb
from jax_fused_bert.bert.files import ModelFiles
from jax_fused_bert.text import origin
from support import models
from support.text_model import (
    MODEL,
    PROMPTS,
    SENTENCE_MODEL,
    TEXTS,
    assert_embeddings,
    classifier,
    modules,
    oracle,
    unit,
    with_dense,
)

SETTINGS = "config_sentence_transformers.json"


def test_queries_and_documents_get_their_prompts(load):
    encoder = load(SENTENCE_MODEL | {SETTINGS: PROMPTS})
    assert_embeddings(encoder.encode_query(TEXTS), oracle(["g h " + x for x in TEXTS]))
    assert_embeddings(encoder.encode_document("a", prompt=None), oracle(["f a"])[0])
    assert_embeddings(encoder.encode_query("a", prompt="b "), oracle(["b a"])[0])
    assert_embeddings(encoder.encode_query("a", prompt_name="document"), oracle(["f a"])[0])


def test_the_other_arguments_of_encode(load):
    encoder, expected = load({}), oracle(TEXTS)
    usual = {"batch_size": 2, "convert_to_numpy": True, "device": "cpu", "show_progress_bar": None}
    assert_embeddings(encoder.encode(TEXTS, **usual), expected)
    rows = encoder.encode(TEXTS, truncate_dim=5, normalize_embeddings=True, convert_to_tensor=True)
    assert isinstance(rows, jax.Array)
    assert_embeddings(np.asarray(rows), unit(expected[:, :5]))
    assert_array_equal(np.unpackbits(encoder.encode(TEXTS, precision="ubinary"), 1), expected > 0)
    levels = encoder.encode(TEXTS, precision="int8")
    assert levels.dtype == np.int8
    assert_allclose(
        levels + 128.5, 255 * (expected - expected.min(0)) / np.ptp(expected, 0), 0, 0.51
    )
    assert encoder.encode([], precision="uint8").shape == (0, 64)
    with pytest.raises(ValueError, match=r"precision='int8' .* needs more than one"):
        encoder.encode("a", precision="int8")
    with pytest.raises(TypeError, match="unexpected keyword argument 'normalise'"):
        encoder.encode_query(TEXTS, normalise=True)
    with pytest.raises(ValueError, match="output_value must be one of"):
        encoder.encode(TEXTS, output_value=None)


@pytest.mark.parametrize("hint", [0, 299, 301])
def test_an_iterable_that_misjudges_its_length(load, hint):
    class Texts:
        def __iter__(self):
            return iter(TEXTS * 60)

        def __length_hint__(self):
            return hint

    assert_embeddings(load({}).encode(Texts()), np.tile(oracle(TEXTS), (60, 1)))


def test_token_embeddings(load):
    encoder = load({}, classifier(2), truncate_dim=3)
    states = encoder.encode(TEXTS, output_value="token_embeddings")
    assert [len(x) for x in states] == [5, 2, 3, 24, 4]
    assert_embeddings(np.array([x.mean(0) for x in states]), oracle(TEXTS))
    expected = models.plain_bert(models.in_float64(MODEL), [2, 11, 3], np.arange(3), 0)
    assert_embeddings(encoder.encode("h", output_value="token_embeddings"), expected)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (None, [[0.6, 0.8, 0], [1, 0, 0]]),
        ("dot", [[3, 8, 0], [2, 0, 0]]),
        ("euclidean", [[-(20**0.5), -(13**0.5), -5], [-1, -(8**0.5), -2]]),
        ("manhattan", [[-6, -5, -7], [-1, -4, -2]]),
    ],
)
def test_similarity_is_the_checkpoint_s(load, name, expected):
    encoder = load(SENTENCE_MODEL | {SETTINGS: {"similarity_fn_name": name}})
    a, b, expected = [[3, 4], [2, 0]], jnp.array([[1, 0], [0, 2], [0, 0]]), np.float32(expected)
    assert_allclose(encoder.similarity(a, b), expected, 1e-6, strict=True)
    assert_allclose(encoder.similarity(b, a), expected.T, 1e-6)
    assert_allclose(encoder.similarity(a[0], b), expected[:1], 1e-6, strict=True)
    assert_allclose(encoder.similarity_pairwise(a, b[:2]), expected.diagonal(), 1e-6)


def test_similarity_s_name_is_saved_and_its_operands_are_checked(load, tmp_path):
    encoder = load({})
    encoder.similarity_fn_name = "dot"
    encoder.save_pretrained(tmp_path / "saved")
    assert fb.TextEncoder(tmp_path / "saved").similarity_fn_name == "dot"
    with pytest.raises(ValueError, match="similarity_fn_name must be one of"):
        encoder.similarity_fn_name = "maxsim"
    with pytest.raises(TypeError, match="takes embeddings, not texts"):
        encoder.similarity("a", TEXTS)
    with pytest.raises(ValueError, match=r"of one length.* \(2,\) and \(1, 3\)"):
        encoder.similarity([1, 2], [[1, 2, 3]])
    with pytest.raises(ValueError, match="as many embeddings on both sides"):
        encoder.similarity_pairwise(np.ones((2, 4)), np.ones((3, 4)))


def reranker(load, config=(), activation=None):
    model, files = classifier(1), {}
    config = dataclasses.replace(model.config, other_fields=dict(config))
    if activation:
        settings = {"model_type": "CrossEncoder", "activation_fn": activation}
        files = {"modules.json": modules("Transformer"), SETTINGS: settings}
    return load(files, dataclasses.replace(model, config=config))


IDENTITY, TANH = "torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Tanh"


@pytest.mark.parametrize(
    ("config", "activation", "function"),
    [
        ({}, None, lambda x: 1 / (1 + np.exp(-x))),
        ({"sbert_ce_default_activation_function": IDENTITY}, None, lambda x: x),
        ({"sentence_transformers": {"activation_fn": TANH}}, None, np.tanh),
        ({"sbert_ce_default_activation_function": IDENTITY}, TANH, np.tanh),
    ],
)
def test_rank_applies_the_checkpoint_s_activation(load, config, activation, function):
    encoder = reranker(load, config, activation)
    scores = function(encoder.predict([("a", text) for text in TEXTS], batch_size=8))
    order = np.argsort(-scores)
    assert encoder.rank("a", iter(TEXTS), 3, True) == [
        {"corpus_id": i, "score": pytest.approx(scores[i]), "text": TEXTS[i]} for i in order[:3]
    ]
    backwards = encoder.rank("a", TEXTS, activation_fn=np.negative)
    assert [x["corpus_id"] for x in backwards] == order[::-1].tolist()
    assert encoder.rank("a", []) == []


def test_what_rank_refuses(load):
    encoder = reranker(load, activation="my.Squash")
    with pytest.raises(ValueError, match=r"activation 'my\.Squash' is not supported"):
        encoder.rank("a", TEXTS)
    with pytest.raises(TypeError, match="one string and an iterable"):
        encoder.rank("a", "b c")
    with pytest.raises(ValueError, match="top_k must not be negative"):
        encoder.rank("a", TEXTS, -1)


def test_several_labels_have_a_softmax_but_no_rank(load):
    encoder = load({}, classifier(3))
    weights = np.exp(encoder.predict("a"))
    assert_embeddings(encoder.predict("a", apply_softmax=True), weights / weights.sum())
    with pytest.raises(ValueError, match="rank needs one label, got 3"):
        encoder.rank("a", TEXTS)


def test_a_short_name_is_tried_as_it_is_and_then_with_each_owner(monkeypatch):
    def path(self, filename):
        if self.name not in ("x", "cross-encoder/x", "cross-encoder/y", "sentence-transformers/z"):
            raise FileNotFoundError(f"{self.name} is missing.")

    monkeypatch.setattr(ModelFiles, "path", path)
    found = [origin.find_files(name).name for name in ("x", "y", "z", "my/y")]
    assert found == ["x", "cross-encoder/y", "sentence-transformers/z", "my/y"]
    with pytest.raises(FileNotFoundError, match=r"(?s)^w is missing.*under sentence-transformers"):
        fb.TextEncoder("w")


@pytest.fixture
def layered(load, tmp_path):
    """An encoder with a head, prompts that are not pooled, every pooling mode and two modules."""
    modes = ["mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"]
    pooling = {"pooling_mode": modes, "include_prompt": False}
    files = {"modules.json": modules("Transformer", "Pooling", "Normalize"), SETTINGS: PROMPTS}
    return load(files | {"1_Pooling/config.json": pooling}, classifier(2), truncate_dim=380)


@pytest.mark.any_device
@pytest.mark.parametrize("layout", [{}, {"packed": True, "length": 64}], ids=["padded", "packed"])
def test_embed_is_encode_and_has_its_gradient(layered, layout):
    batch, weights = layered.tokenize(TEXTS, prompt_name="query", **layout), np.cos(np.arange(380))

    @jax.jit
    def measure(model):
        rows = layered.embed(model, batch)
        return (rows @ weights).sum(), rows

    model = layered.model
    gradient, rows = jax.jit(jax.grad(measure, has_aux=True))(model)
    assert_embeddings(np.asarray(rows), layered.encode_query(TEXTS))
    squares = sum(np.sum(np.square(x)) for x in jax.tree.leaves(gradient))
    step, gradient = 1e-3 / squares**0.5, jax.device_get(gradient)
    ahead, behind = (
        measure(jax.tree.map(lambda x, d, h=h: np.float32(x + h * d), model, gradient))[0]
        for h in (step, -step)
    )
    assert_allclose((ahead - behind) / (2 * step), squares, 1e-2)


def test_embed_takes_any_padding_and_empty_sequences(load, tmp_path):
    encoder = load(with_dense(tmp_path)[0] | {"1_Pooling/config.json": {"pooling_mode": "cls"}})
    ids, mask = np.array([[0, 2, 4, 3], [0] * 4]), np.array([[0, 1, 1, 1], [0] * 4])
    batch = {"input_ids": ids, "attention_mask": mask, "position_ids": np.array([0, 0, 1, 2])}
    rows = jax.jit(encoder.embed)(encoder.model, batch)
    assert_embeddings(np.asarray(rows[0]), encoder.encode("a"))
    assert np.isfinite(rows).all()


def test_an_empty_sequence_has_a_finite_gradient_through_the_norm(layered):
    batch = {"input_ids": np.array([2, 4, 3, 0]), "cu_seqlens": np.array([0, 3, 3])}
    options = {"dropout_key": jax.random.key(0), "remat": True}
    loss = jax.jit(jax.grad(lambda model: layered.embed(model, batch, **options).sum()))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(loss(layered.model)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_embed_keeps_a_batch_sharded(load, kind):
    encoder, texts = load(SENTENCE_MODEL), TEXTS[:4]
    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        batch = jax.device_put(encoder.tokenize(texts), NamedSharding(mesh, P("data")))
        model = jax.device_put(encoder.model, NamedSharding(mesh, P()))
        embed = jax.jit(encoder.embed).lower(model, batch).compile()
    assert "all-gather" not in embed.as_text()
    assert_embeddings(np.asarray(embed(model, batch)), oracle(texts))


def test_tokenize_s_layouts_and_float32_parameters(load, tmp_path):
    encoder = load({})
    assert encoder.tokenize("a", length=7)["input_ids"].tolist() == [[2, 4, 3, 0, 0, 0, 0]]
    batch = encoder.tokenize(["a", ("b", "c")], packed=True, length=9)
    assert {name: x.tolist() for name, x in batch.items()} == {
        "input_ids": [2, 4, 3, 2, 5, 3, 6, 3, 0],
        "token_type_ids": [0, 0, 0, 0, 0, 0, 1, 1, 0],
        "cu_seqlens": [0, 3, 8],
    }
    with pytest.raises(ValueError, match="need a length of 3, got 2"):
        encoder.tokenize("a", length=2)
    with pytest.raises(TypeError, match="takes a batch from tokenize, got list"):
        encoder.embed(encoder.model, TEXTS)
    model = fb.TextEncoder(tmp_path, jnp.bfloat16, param_dtype=jnp.float32).model
    assert (model.dtype, model.layers.up_weight.dtype) == (jnp.bfloat16, jnp.float32)
