"""Real checkpoints beside transformers and sentence-transformers themselves: `make parity`."""

import dataclasses
import importlib

import jax
import numpy as np
import pytest
import safetensors.numpy

import jax_fused_bert as fb
from support import families, models, text_model
from support.models import relative_errors

pytestmark = pytest.mark.parity

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ENCODERS = [
    models.MINILM,
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/all-mpnet-base-v2",
    models.GRANITE,
]
HEADS = dict.fromkeys(ENCODERS) | {
    models.BERT_BASE: "masked_lm",
    models.MODERNBERT: "masked_lm",
    "FacebookAI/roberta-base": "masked_lm",
    "FacebookAI/xlm-roberta-base": "masked_lm",
    RERANKER: "sequence_classification",
    SENTIMENT: "sequence_classification",
    "dslim/bert-base-NER": "token_classification",
    "distilbert/distilbert-base-cased-distilled-squad": "question_answering",
}


@pytest.fixture(autouse=True)
def _full_precision():
    with jax.default_matmul_precision("highest"):
        yield


# Imported by the tests that run, since `make test` collects this file without them.


@pytest.fixture
def torch():
    return importlib.import_module("torch")


@pytest.fixture
def transformers():
    return importlib.import_module("transformers")


@pytest.fixture
def sentence_transformers():
    return importlib.import_module("sentence_transformers")


@pytest.fixture(scope="module")
def texts():
    return [*models.stored(models.MINILM, "embeddings")["texts"].tolist(), "A literal <pad> too."]


def theirs(transformers, source, head, **options):
    auto = getattr(transformers, "AutoModel" + families.CLASSES[head or "none"])
    return auto.from_pretrained(source, dtype="float32", **options)


def their_results(torch, model, batch):
    """The states and the logits."""
    if type(model).__name__.endswith("ForMultipleChoice"):
        batch = {name: x[:, None] for name, x in batch.items()}
    with torch.no_grad():
        out = model(
            **{n: torch.tensor(x).long() for n, x in batch.items()}, output_hidden_states=True
        )
    logits = out.get("logits")
    if "start_logits" in out:
        logits = torch.stack([out.start_logits, out.end_logits], -1)
    if type(model).__name__ == "ElectraForPreTraining":
        logits = logits[..., None]
    return out.hidden_states[-1].numpy(), None if logits is None else logits.numpy()


def assert_results(ours, expected, real, bound=1e-4):
    for got, wanted in zip(jax.device_get(ours), expected, strict=True):
        assert (got is None) == (wanted is None)
        if got is not None:
            got, wanted = (x[real] if x.ndim == 3 else x for x in (got, wanted))
            assert relative_errors(got.ravel(), wanted.ravel()) < bound


@pytest.mark.parametrize(("name", "head"), HEADS.items())
def test_tokens_states_and_logits(torch, transformers, texts, name, head):
    encoder = fb.TextEncoder(name, np.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = {"padding": True, "truncation": True, "max_length": encoder.max_seq_length}
    pairs = [(texts[2], texts[1]), (texts[-1], texts[9]), (texts[5], texts[10]), ("", "")]
    for inputs in (texts, pairs):
        ours, batch = encoder.tokenize(inputs), tokenizer(inputs, **options, return_tensors="np")
        for field, values in batch.items():
            if field in ours or encoder.model.config.type_vocab_size > 1:
                mask = batch["attention_mask"]
                np.testing.assert_array_equal(ours[field] * mask, values * mask, field)
    # One pair that fills every position, or 512 of more, and one that holds the padding token.
    longest = min(encoder.model.config.max_length, 512)
    batch = dict(tokenizer(pairs[:2], **options | {"max_length": longest}, return_tensors="np"))
    assert batch["input_ids"].shape[1] == longest
    expected = their_results(torch, theirs(transformers, name, head), batch)
    assert_results(fb.Bert.from_pretrained(name)(**batch), expected, batch["attention_mask"] == 1)


@pytest.mark.parametrize("name", [*ENCODERS, "FacebookAI/roberta-base"])
def test_embeddings(sentence_transformers, texts, name):
    expected = sentence_transformers.SentenceTransformer(
        name, device="cpu", model_kwargs={"dtype": "float32"}
    ).encode(texts)
    assert relative_errors(fb.TextEncoder(name, np.float32).encode(texts), expected).max() < 1e-4


def test_saved_modules_and_prompts(sentence_transformers, texts, tmp_path):
    modules = importlib.import_module("sentence_transformers.sentence_transformer.modules")
    modes = "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"
    stack = [
        modules.Transformer(models.MINILM),
        modules.Pooling(384, modes, include_prompt=False),
        modules.Dense(6 * 384, 32),
        modules.Normalize(),
    ]
    options = {"prompts": {"query": "Find this: "}, "default_prompt_name": "query"}
    model = sentence_transformers.SentenceTransformer(modules=stack, truncate_dim=20, **options)
    model.cpu().save(str(tmp_path))
    encoder, expected = fb.TextEncoder(tmp_path, np.float32), model.encode(texts)
    assert relative_errors(encoder.encode(texts), expected).max() < 1e-4
    for folder in (tmp_path, tmp_path / "new"):
        encoder.save_pretrained(folder)
        peer = sentence_transformers.SentenceTransformer(str(folder), device="cpu")
        assert relative_errors(peer.encode(texts), expected).max() < 1e-6


@pytest.mark.parametrize("name", [models.MINILM, "dslim/bert-base-NER"])
def test_sentence_transformers_reloads_a_saved_encoder(
    sentence_transformers, texts, tmp_path, name
):
    encoder = fb.TextEncoder(name, np.float32, max_seq_length=40, truncate_dim=100)
    expected = encoder.encode(texts)
    encoder.save_pretrained(tmp_path)
    peer = sentence_transformers.SentenceTransformer(str(tmp_path), device="cpu")
    for loaded in (peer, fb.TextEncoder(tmp_path, np.float32)):
        assert relative_errors(loaded.encode(texts), expected).max() < 1e-4


@pytest.mark.parametrize("name", [RERANKER, SENTIMENT])
def test_a_reranker_that_we_save_keeps_its_scores(sentence_transformers, texts, tmp_path, name):
    """They pass through the activation that its config names."""
    pairs = list(zip(texts, texts[::-1], strict=True))
    expected = sentence_transformers.CrossEncoder(name, device="cpu", max_length=40).predict(pairs)
    fb.TextEncoder(name, np.float16, max_seq_length=40).save_pretrained(tmp_path)
    fb.TextEncoder(tmp_path, jax.numpy.bfloat16).save_pretrained(tmp_path)
    actual = sentence_transformers.CrossEncoder(str(tmp_path), device="cpu").predict(pairs)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("name", [RERANKER, SENTIMENT])
def test_logits_of_pairs(torch, sentence_transformers, texts, tmp_path, name):
    model = sentence_transformers.CrossEncoder(name, device="cpu")
    pairs = list(zip(texts, texts[::-1], strict=True))
    expected = model.predict(pairs, activation_fn=torch.nn.Identity())
    model.save_pretrained(str(tmp_path))
    for source in (name, tmp_path):
        np.testing.assert_allclose(
            fb.TextEncoder(source, np.float32).predict(pairs), expected, atol=2e-4, strict=True
        )


@pytest.mark.parametrize(("model_type", "head"), families.CASES)
def test_transformers_loads_what_we_save(torch, transformers, tmp_path, model_type, head):
    stored = fb.Bert.from_pretrained(families.checkpoint(tmp_path, model_type, head)).config
    labels = {"id2label": [f"é{i}" for i in range(stored.num_labels)]}
    model = models.random_model(dataclasses.replace(stored, **labels))
    model.save_pretrained(tmp_path)
    loaded, report = theirs(transformers, tmp_path, head, output_loading_info=True)
    assert all("pooler" in name for name in report.pop("missing_keys"))
    assert not any(report.values())
    assert loaded.config.id2label[1] == "é1"
    batch = families.batch(model_type)
    assert_results(model(**batch), their_results(torch, loaded, batch), families.REAL)


@pytest.mark.parametrize("model_type", families.ROTARY)
def test_transformers_loads_a_new_model(torch, transformers, tmp_path, model_type):
    """It is of a config that no file gave, and whose vocabulary lacks the usual padding token."""
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 16}
    config = fb.BertConfig(
        model_type=model_type, vocab_size=20, num_hidden_layers=2, rope_factor=2, **sizes
    )
    (model := models.random_model(config)).save_pretrained(tmp_path)
    batch = {"input_ids": families.batch(model_type)["input_ids"]}
    expected = their_results(torch, theirs(transformers, tmp_path, None), batch)
    assert_results(model(**batch), expected, np.ones_like(families.REAL))


@pytest.mark.parametrize("head", [None, "causal_lm"])
def test_a_plain_qwen3_is_pooled_as_in_sentence_transformers(sentence_transformers, tmp_path, head):
    fields = {"model_type": "qwen3", "head": head, "head_dim": 16}
    model = models.random_model(dataclasses.replace(text_model.MODEL.config, **fields))
    text_model.write(tmp_path, {"tokenizer_config.json": {"pad_token": "[PAD]"}}, model)
    peer = sentence_transformers.SentenceTransformer(str(tmp_path), device="cpu")
    found = fb.TextEncoder(tmp_path, np.float32).encode(text_model.TEXTS)
    assert relative_errors(found, peer.encode(text_model.TEXTS)).max() < 1e-4


@pytest.mark.parametrize("name", [models.MODERNBERT, models.GRANITE])
def test_int8_keeps_the_embeddings_of_a_modernbert(texts, name):
    def pooled(encoder):
        states = encoder.encode(texts, output_value="token_embeddings")
        rows = np.array([[x.mean(0), x[0]] for x in states])
        return rows / np.linalg.norm(rows, axis=-1, keepdims=True)

    encoder = fb.TextEncoder(name, np.float32, max_seq_length=96)
    exact, encoder.model = pooled(encoder), encoder.model.quantize("int8")
    assert (pooled(encoder) * exact).sum(-1).mean(0).min() >= 0.999


def test_modernbert_base_refuses_fp8():
    with pytest.raises(ValueError, match="fp8 would wreck this model"):
        fb.Bert.from_pretrained(models.MODERNBERT).quantize("fp8")


def test_transformers_refuses_a_quantised_model(transformers, tmp_path):
    models.random_model(models.TINY).quantize("int8").save_pretrained(tmp_path)
    with pytest.raises(OSError, match=r"model\.safetensors"):
        theirs(transformers, tmp_path, None)


@pytest.mark.parametrize("name", [RERANKER, SENTIMENT, *ENCODERS[-2:]])
def test_gradients(torch, transformers, texts, tmp_path, name):
    head = "sequence_classification"
    model = fb.Bert.from_pretrained(name, head=head, num_labels=3, key=jax.random.key(0))
    model.save_pretrained(tmp_path)
    batch = fb.TextEncoder(name).tokenize([(texts[0], texts[2]), (texts[6], texts[12])])
    peer = theirs(transformers, tmp_path, head)
    inputs = {field: torch.tensor(x).long() for field, x in batch.items()}
    peer(**inputs, labels=torch.tensor([0, 2])).loss.backward()
    expected = {name: x.grad.numpy() for name, x in peer.named_parameters()}

    def loss(model):
        return -jax.nn.log_softmax(model(**batch).logits)[[0, 1], [0, 2]].mean()

    # Saving the gradient gives its arrays the names and layout of PyTorch's.
    jax.jit(jax.grad(loss))(model).save_pretrained(tmp_path / "gradient")
    actual = safetensors.numpy.load_file(tmp_path / "gradient" / "model.safetensors")
    assert actual.keys() == expected.keys()
    # The keys' biases have no gradient but rounding, so small ones are held to the largest.
    least = 1e-3 * max(map(np.linalg.norm, expected.values()))
    for name, wanted in expected.items():
        assert np.linalg.norm(actual[name] - wanted) < 1e-4 * max(np.linalg.norm(wanted), least), (
            name
        )
