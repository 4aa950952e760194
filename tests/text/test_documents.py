"""Answers and entities, with their offsets, in documents that are longer than the model."""

import random

import numpy as np
import pytest

from jax_fused_bert.text import answers, entities
from jax_fused_bert.text.tokenizer import Spans
from jax_fused_bert.text.windows import Document, Window
from support import models, tokenizer_files
from support.text_model import VOCABULARY, with_head
from support.tokenizer_files import added, long_text

WORDS = random.Random(0).choices("abcdefgh", k=70)
TEXT = "  ".join(WORDS)


def logits(model, words, types):
    model, ids = models.in_float64(model), [VOCABULARY[word] for word in words]
    states = models.plain_bert(model, ids, np.arange(len(ids)), types)
    return states @ model.head.logits_weight + model.head.logits_bias


@pytest.mark.any_device
def test_the_answer_is_the_best_span_of_all_windows(load):
    encoder = load({}, model := with_head("question_answering", ["start", "end"]))

    def expected(question):
        spans = []
        for first in range(0, 70 - 4, 19 - 4):
            own = WORDS[first : first + 19]
            types = [0] * 4 + [1] * (len(own) + 1)
            rows = logits(model, ["[CLS]", *question.split(), "[SEP]", *own, "[SEP]"], types)
            weights = np.exp(rows[4:-1]) / np.exp([rows[0], *rows[4:-1]]).sum(0)
            spans += [
                (
                    rows[4 + a, 0] + rows[4 + b, 1],
                    first + a,
                    first + b,
                    weights[a, 0] * weights[b, 1],
                )
                for a in range(len(own))
                for b in range(a, min(a + 3, len(own)))
            ]
        _, first, last, score = max(spans)
        start, end, score = 3 * first, 3 * last + 1, pytest.approx(score, 1e-4)
        return {"answer": TEXT[start:end], "start": start, "end": end, "score": score}

    questions, options = ["a b", "h c", "d d"], {"max_answer_len": 3, "overlap": 4}
    assert encoder.answer(questions, TEXT, **options) == list(map(expected, questions))
    assert encoder.answer("a b", TEXT, **options) == expected("a b")
    assert expected("a b")["start"] > 3 * 19
    empty = {"answer": "", "start": 0, "end": 0, "score": 0}
    assert encoder.answer(["a", "a b"], [" ", TEXT], **options) == [empty, expected("a b")]


@pytest.mark.any_device
def test_each_token_is_labelled_in_the_window_where_it_is_most_central(load):
    encoder = load({}, model := with_head("token_classification", ["O", "B-X", "B-Y", "B-Z"]))
    expected = []
    for index, word in enumerate(WORDS):
        first = 16 * min(max(index - 3, 0) // 16, 3)  # Windows of 22 tokens, 6 of them shared.
        row = logits(model, ["[CLS]", *WORDS[first : first + 22], "[SEP]"], 0)[1 + index - first]
        if label := row.argmax():
            score = pytest.approx(1 / np.exp(row - row.max()).sum(), 1e-4)
            place = {"word": word, "start": 3 * index, "end": 3 * index + 1}
            expected.append({"entity_group": "OXYZ"[label], **place, "score": score})
    assert len(expected) > 10
    assert encoder.entities(TEXT, overlap=6) == expected
    assert encoder.entities(["", TEXT, " "], overlap=6) == [[], expected, []]


def test_what_is_refused(load):
    encoder = load({}, with_head("question_answering", ["start", "end"]))
    for arguments, options, message in [
        (("a " * 10**5, "b"), {}, "room for 0 of the document after the question"),
        (("a", "b"), {"overlap": 20}, "room for 20 .* the overlap, 20"),
        (("a", "b"), {"window": 25}, "at most max_seq_length, 24"),
        (("a", "b"), {"max_answer_len": 0}, "max_answer_len must be at least 1"),
        ((["a", "b"], ["c"]), {}, "as many questions as contexts, got 2 and 1"),
        (("a", "\ud83d"), {}, "not valid Unicode"),
    ]:
        with pytest.raises(ValueError, match=message):
            encoder.answer(*arguments, **options)
    with pytest.raises(ValueError, match="entities needs a model with a token_classification head"):
        encoder.entities("a")


def of_letters(text, continues=()):
    """A document with a token for each letter."""
    starts = np.flatnonzero(np.array(list(text)) != " ")
    return Document(text, Spans(starts, starts + 1, np.isin(starts, continues)))


def test_no_answer_must_win_in_every_window():
    def answer(*openings):
        rows = np.array([[1.0, 0], [0, 1]])
        windows = [Window(2 * i, rows, np.full((1, 2), x)) for i, x in enumerate(openings)]
        return answers.best(of_letters("abcd"), windows, 5, may_be_empty=True)["answer"]

    assert (answer(2, 2), answer(2, 0)) == ("", "ab")


def grouped(text, labels, rows, strategy="first", continues=()):
    window = Window(0, np.log(rows), None)
    found = entities.grouped(of_letters(text, continues), [window], labels, strategy)
    return [(x["entity_group"], x["word"]) for x in found]


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-X I-X B-X O I-Y", [("X", "a b"), ("X", "c"), ("Y", "e")]),
        ("B-X I-Y I-Y X X", [("X", "a"), ("Y", "b c"), ("X", "d e")]),
        ("B-X E-X I-X S-X I-X", [("X", "a b"), ("X", "c"), ("X", "d"), ("X", "e")]),
        ("U-E-MAIL B-X L-X O O", [("E-MAIL", "a"), ("X", "b c")]),
    ],
)
def test_tagging_schemes(tags, expected):
    assert grouped("a b c d e", tags.split(), np.eye(5) + 0.01) == expected


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("first", [("X", "abcd")]),
        ("max", [("Y", "abcd")]),
        ("average", [("Z", "abcd")]),
        ("simple", [("X", "a"), ("Y", "b"), ("Z", "cd")]),
    ],
)
def test_how_a_word_s_tokens_agree(strategy, expected):
    rows = [[0.5, 0.1, 0.4], [0.1, 0.8, 0.1], [0.2, 0.1, 0.7], [0.2, 0.1, 0.7]]
    assert grouped("abcd", "XYZ", rows, strategy, continues=[1, 2, 3]) == expected


def located(tokenizer, text):
    """Each token's characters, after a plus sign if it continues a word."""
    spans = tokenizer.aligner(text, tokenizer.whole(text))
    return ["+" * int(more) + text[a:b] for a, b, more in zip(*spans, strict=True)]


@pytest.mark.parametrize(
    ("model_type", "text", "expected"),
    [
        ("bert", " Ab\0c,  E\u0301a", ["Ab", "+c", ",", "E\u0301", "+a"]),
        (
            "bert",
            "ab😀c c文文?! [UNK][SEP]",
            ["ab😀c", "c", "文", "文", "?", "!", "[UNK]", "[SEP]"],
        ),
        (
            "roberta",
            "é中  ab, a\n<s>",
            ["é", "中", "+中", "+中", "", "", "+ab", ",", "a", "", "<s>"],
        ),
        ("bert", "zz\u1400z", ["zz", "\u1400", "z"]),  # Punctuation since Unicode 5.2.
        ("qwen2", "e\u0301c", ["e\u0301", "+c"]),
        ("xlm-roberta", "a😀😀b zz\u3000ab", ["a", "😀😀", "b", "", "+zz", "ab"]),
        ("xlm-roberta", "a😀<unk> ab", ["a", "😀", "<unk>", "ab"]),
    ],
)
def test_offsets(tmp_path, model_type, text, expected):
    tokenizer = tokenizer_files.load(tokenizer_files.write(tmp_path, model_type))
    assert located(tokenizer, text) == expected


@pytest.mark.parametrize("model_type", ["bert", "roberta", "qwen2", "xlm-roberta"])
def test_the_tokens_of_any_text_cover_it_in_order(tmp_path, model_type):
    tokens = added("<q>", rstrip=True), added(" b c"), added("<mask>", lstrip=True)
    fields = {"added_tokens_decoder": dict(enumerate(tokens, 900))}
    tokenizer = tokenizer_files.load(tokenizer_files.write(tmp_path, model_type, fields))
    rng = random.Random(0)
    for text in (long_text(rng, length) for length in [*[60] * 300, 70_000]):
        ids = tokenizer.whole(text)
        assert [ids] == tokenizer._backend.ids(text)
        starts, ends, _ = tokenizer.aligner(text, ids)
        assert (np.diff(starts) >= 0).all()
        covered = np.zeros(len(text), bool)
        for start, end in zip(starts, ends, strict=True):
            covered[start:end] = True
        assert not any(text[index].isalnum() for index in np.flatnonzero(~covered))


def test_a_normalizer_that_cannot_be_followed_is_an_error(tmp_path):
    normalizer = {"type": "Replace", "pattern": {"String": "ab"}, "content": "c"}
    files = {"tokenizer.json": tokenizer_files.WORD_PIECE | {"normalizer": normalizer}}
    folder = tokenizer_files.write(tmp_path, "bert", tokenizer_files.GENERIC, files)
    with pytest.raises(ValueError, match="cannot tell which characters"):
        located(tokenizer_files.load(folder), "ab")
