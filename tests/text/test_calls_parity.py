"""The calls of TextEncoder beside sentence-transformers and transformers: `make parity`."""

import json
import random
import runpy
import sys
from importlib import import_module
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jax_fused_bert as fb
from support import models, text_model, tokenizer_files
from support.models import relative_errors, write_json

pytestmark = pytest.mark.parity

TEXTS = [
    "Wolfgang Grzybowski left Siemens AG for São Paulo, and met Zoë O'Neill at the United Nations.",
    "Cats sleep for most of the day.",
    "",
    "The Eiffel Tower in Paris was finished in 1889 by the firm of Gustave Eiffel.",
]
FILLER = "The weather was mild that week, and nothing of note took place in the town. " * 45


@pytest.fixture(autouse=True)
def _full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def load(name):
    return fb.TextEncoder(name, np.float32, devices=jax.devices()[:1])


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """MiniLM with prompts that are not pooled, and without its norm, in both libraries."""
    library, folder = import_module("sentence_transformers"), tmp_path_factory.mktemp("x")
    prompts = {"query": "Find this: ", "document": "A text: ", "other": "Unused: "}
    options = {"prompts": prompts, "default_prompt_name": "other", "device": "cpu"}
    modules = list(library.SentenceTransformer("all-MiniLM-L6-v2", device="cpu"))[:2]
    peer = library.SentenceTransformer(modules=modules, similarity_fn_name="manhattan", **options)
    peer.set_pooling_include_prompt(False)
    peer.save(str(folder))
    return load(folder), peer


@pytest.mark.parametrize("method", ["encode", "encode_query", "encode_document"])
def test_prompts_and_arguments(both, method):
    ours, theirs = (getattr(x, method) for x in both)
    for options in [
        {"batch_size": 2},
        {"prompt": "Mine: ", "truncate_dim": 20, "normalize_embeddings": True},
        {"prompt_name": "other", "convert_to_tensor": True},
    ]:
        assert relative_errors(ours(TEXTS, **options), theirs(TEXTS, **options)).max() < 1e-4
    options = {"output_value": "token_embeddings", "truncate_dim": 5, "normalize_embeddings": True}
    for found, wanted in zip(ours(TEXTS, **options), theirs(TEXTS, **options), strict=True):
        assert relative_errors(found, wanted).max() < 1e-4


@pytest.mark.parametrize("precision", ["int8", "uint8", "binary", "ubinary"])
def test_precisions(both, precision):
    expected = import_module("sentence_transformers").quantize_embeddings(
        both[0].encode(TEXTS), precision
    )
    assert_array_equal(both[0].encode(TEXTS, precision=precision), expected, strict=True)


def test_similarities(both):
    encoder, peer = both
    assert encoder.similarity_fn_name == "manhattan"
    a, b = peer.encode_query(TEXTS), peer.encode_document(TEXTS)
    for name in ("cosine", "dot", "euclidean", "manhattan"):
        encoder.similarity_fn_name = peer.similarity_fn_name = name
        for method in ("similarity", "similarity_pairwise"):
            for operands in ((a, b), (a[0], b), (a[0], b[1])):
                found, wanted = (getattr(x, method)(*operands) for x in both)
                assert_allclose(found, wanted.numpy(), 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("packed", [False, True])
def test_embed(both, packed):
    encoder, peer = both
    batch = encoder.tokenize(TEXTS, prompt_name="query", packed=packed)
    rows = jax.jit(encoder.embed)(encoder.model, batch)
    assert relative_errors(rows, peer.encode_query(TEXTS)).max() < 1e-4


def test_the_fine_tuned_example_opens_in_both(tmp_path, monkeypatch):
    example = runpy.run_path(f"{Path(__file__).parents[2]}/examples/finetune_embeddings.py")
    start, output = text_model.untrained(tmp_path / "start", TEXTS), tmp_path / "output"
    monkeypatch.setattr(sys, "argv", ["", str(start), "--steps=3", f"--output={output}"])
    example["main"]()
    expected = (
        import_module("sentence_transformers")
        .SentenceTransformer(str(output), device="cpu")
        .encode(TEXTS)
    )
    assert relative_errors(load(output).encode(TEXTS), expected).max() < 1e-5
    assert relative_errors(load(start).encode(TEXTS), expected).min() > 1e-4


def test_rank(tmp_path):
    """With the activation that the config names, and with the default one."""
    encoder = load(name := "ms-marco-MiniLM-L6-v2")
    encoder.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_bytes())
    write_json(tmp_path / "config.json", {k: x for k, x in config.items() if "sbert" not in k})
    for source, ours in ((name, encoder), (str(tmp_path), load(tmp_path))):
        peer = import_module("sentence_transformers").CrossEncoder(source, device="cpu")
        arguments = "How long do cats sleep?", TEXTS, 3, True
        wanted = [x | {"score": pytest.approx(x["score"], 1e-3)} for x in peer.rank(*arguments)]
        assert ours.rank(*arguments) == wanted
    assert 0 < wanted[0]["score"].expected < 1


def test_answers_in_and_past_the_first_window():
    squad = import_module("benchmarks.squad")
    name = "distilbert/distilbert-base-cased-distilled-squad"
    pairs = [("Whom did Wolfgang meet?", TEXTS[0]), ("When was the tower done?", FILLER + TEXTS[3])]
    found = load(name).answer(*zip(*pairs, strict=True))
    assert [x["answer"] for x in found] == squad.peer_answers(name, pairs, may_be_empty=False)
    assert found[1]["answer"] == pairs[1][1][found[1]["start"] : found[1]["end"]] == "1889"


def test_entities():
    encoder = load(name := "dslim/bert-base-NER")
    pipeline = import_module("transformers").pipeline("ner", name, device="cpu")

    def compare(text, strategy, tolerance, **options):
        wanted = pipeline(text, aggregation_strategy=strategy, **options)
        assert len(wanted) > 2
        assert encoder.entities(text, aggregation_strategy=strategy) == [
            x | {"word": text[x["start"] : x["end"]], "score": pytest.approx(x["score"], tolerance)}
            for x in wanted
        ]

    for strategy in ("first", "simple", "average", "max"):
        compare(f"{TEXTS[0]} {TEXTS[3]}", strategy, 1e-4)
    compare(
        f"Maria Lopez lives in Spain. {FILLER} John Smith is in Paris.", "first", 1e-4, stride=128
    )


@pytest.mark.parametrize(
    "name",
    [
        models.MINILM,
        "dslim/bert-base-NER",
        "sentence-transformers/all-mpnet-base-v2",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_offsets(name):
    """Ours leave outer whitespace out, and keep a character together with its marks."""
    ours, theirs = (
        tokenizer_files.load(name),
        import_module("transformers").AutoTokenizer.from_pretrained(name),
    )
    rng = random.Random(0)
    plain = [*TEXTS, "ΟΔΟΣ  İstanbul ﬁn… 5½ ™\t中文，한국어 😀x ab𓀀𓀀c [SEP] <s> ¿Qué?"]  # noqa: RUF001
    # After a character that XLM-R's normalizer removes, the offsets of transformers are off by one.
    hard = [tokenizer_files.long_text(rng, 80).replace("\x1c", "") for _ in range(300)]
    for text in plain + hard:
        encoding = theirs(text, add_special_tokens=False, return_offsets_mapping=True)
        assert ours.whole(text) == encoding.input_ids
        starts, ends, _ = ours.aligner(text, encoding.input_ids)
        for start, end, (first, stop) in zip(starts, ends, encoding.offset_mapping, strict=True):
            found, wanted = text[start:end], text[first:stop].strip()
            if start < end and text in plain:
                assert (found, end) == (wanted, stop)
            elif start < end and wanted:
                assert start < stop and first < end, text


def test_a_chat_template_counts_only_where_we_refuse_it(tmp_path):
    library = import_module("sentence_transformers")
    text_model.write(tmp_path, {}, text_model.classifier(1))
    (tmp_path / "chat_template.jinja").write_text("h {{ messages[0].content }}")

    def applies():
        peers = library.SentenceTransformer, library.CrossEncoder
        return ["message" in peer(str(tmp_path))[0].modality_config for peer in peers]

    assert applies() == [True, True]
    fb.TextEncoder(tmp_path, ignore_chat_template=True).save_pretrained(tmp_path)
    assert applies() == [True, False]
