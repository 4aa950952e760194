"""A long text gives the tokens of the whole text truncated, from little of it at a time."""

import random

import pytest
import tokenizers

from jax_fused_bert.bert.files import ModelFiles
from jax_fused_bert.text.tokenizer.backend import Backend
from jax_fused_bert.text.tokenizer.cuts import Cutter
from jax_fused_bert.text.tokenizer.spec import read_spec
from support.tokenizer_files import GENERIC, UNIGRAM, added, load, long_text, rows, write

ADDED = {
    "added_tokens_decoder": {
        900: added("<q>", rstrip=True),
        901: added("<r>", single_word=True),
        902: added("a a", normalized=True),
        903: added("abq", normalized=True, single_word=True),
        904: added("<mask>", lstrip=True, special=True),
        905: added(" b c"),
    }
}


def normalizing(*steps):
    return {"tokenizer.json": UNIGRAM | {"normalizer": {"type": "Sequence", "normalizers": steps}}}


def replace(pattern, content):
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


STRIP = {"type": "Strip", "strip_left": True, "strip_right": True}
KINDS = {
    "bert": ("bert", {}),
    "bert with added tokens": ("bert", ADDED | {"do_lower_case": False}),
    "roberta": ("roberta", {}),
    "roberta with added tokens": ("roberta", ADDED | {"add_prefix_space": True}),
    "qwen2": ("qwen2", {}),
    "qwen2 with added tokens": ("qwen2", ADDED),
    "xlm-roberta": ("xlm-roberta", {}),
    "xlm-roberta with added tokens": ("xlm-roberta", ADDED),
    "metaspace": ("bert", GENERIC, normalizing({"type": "NFKC"}, STRIP, replace(" {2,}", " "))),
    "a pattern that looks far": ("bert", GENERIC, normalizing(replace("<[^中]*>", ""))),
}


def backend_of(folder):
    spec = read_spec(ModelFiles(folder), lower_case=False)
    return spec, Backend(spec.pipeline)


@pytest.fixture
def lengths(monkeypatch):
    """The characters in each text or pair that reaches `tokenizers`."""
    seen, encoder = [], Backend._encoder

    def spy(self, tokenizer):
        def encode(texts, **options):
            seen.extend(len("".join(text)) for text in texts)
            return encoder(self, tokenizer)(texts, **options)

        return encode

    monkeypatch.setattr(Backend, "_encoder", spy)
    return seen


@pytest.mark.parametrize("kind", KINDS)
def test_the_pieces_give_the_tokens_of_the_whole(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("jax_fused_bert.text.tokenizer.cuts._LONGEST_PIECE", 16)
    spec, backend = backend_of(write(tmp_path, *KINDS[kind]))
    cutter, rng = Cutter(spec.pipeline, backend, splits_special=False), random.Random(0)
    for from_end in (False, True) * 4:
        text, joined = long_text(rng, 1200), []
        for piece in cutter.pieces(text, 5, from_end):
            whole, context = backend.ids(*piece)
            new = whole[len(context) :]
            joined = new + joined if from_end else joined + new
        assert [joined] == backend.ids(text), text


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("limit", [63, 64])
@pytest.mark.parametrize("model_type", ["bert", "roberta", "qwen2", "xlm-roberta"])
def test_long_texts_and_pairs_are_truncated_as_by_the_library(tmp_path, model_type, limit, side):
    folder = write(tmp_path, model_type, ADDED | {"truncation_side": side})
    rng = random.Random(limit)
    texts = ["a", *(long_text(rng, 5000) for _ in range(3)), "b", " " * 5000]
    texts += [("b c " * 300, "c b " * 300), ("b c " * 300,) * 2, ("a", "b")]
    texts += [("b c " * 300 + "c", "c b " * 300), ("b c " * 300, "c b " * 300 + "c")]
    texts += [(long_text(rng, a), long_text(rng, b)) for a, b in [(9, 5000), (5000, 0), (90, 900)]]
    if tokenizers.__version__ in ("0.23.1", "0.23.2"):
        # These cut each text of a pair first, and so lose track of which is the longer.
        texts = [x for x in texts if isinstance(x, str) or min(map(len, x)) < limit // 2]
    spec, backend = backend_of(folder)
    whole = backend.truncating(limit, side == "left")(texts)
    expected = [(x.ids, [spec.gives_types * t for t in x.type_ids]) for x in whole]
    assert rows(load(folder, limit), texts) == expected


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("model_type", "unit"),
    [(name, unit) for name in ("bert", "roberta", "xlm-roberta") for unit in ("a b ", "中", "a,")]
    + [("roberta", "abcq"), ("xlm-roberta", "abcq"), ("roberta", "<mask>"), ("qwen2", "ab\n")],
)
def test_little_of_a_huge_text_is_read(tmp_path, lengths, model_type, unit, side):
    tokenizer = load(write(tmp_path, model_type, {"truncation_side": side}))
    huge = rows(tokenizer, [unit * 1_000_000, ("b", unit * 1_000_000)])
    assert sum(lengths) < 30_000
    assert huge == rows(tokenizer, [unit * 200, ("b", unit * 200)])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("model_type", "unit"),
    [("xlm-roberta", "\n"), *(("bert", x) for x in (" ", "a", "\0", "\u0301", "a\0\0\0 "))],
)
def test_a_run_that_gives_few_tokens_is_read_in_pieces(tmp_path, lengths, model_type, unit, side):
    tokenizer = load(write(tmp_path, model_type, {"truncation_side": side}))
    huge = rows(tokenizer, [f"c a{unit * 150_000}b c"])
    assert max(lengths) < 70_000
    assert huge == rows(tokenizer, [f"c a{unit * 200}b c"])


def test_the_longer_of_two_huge_texts_gets_the_odd_token(tmp_path, lengths):
    tokenizer = load(write(tmp_path, "bert"), 8)
    shorter, longer = "a " * 20_000, "b " * 20_001
    (first, _), (second, _) = rows(tokenizer, [(shorter, longer), (longer, shorter)])
    assert first == [2, 5, 5, 3, 6, 6, 6, 3]
    assert second == [2, 6, 6, 6, 3, 5, 5, 3]
    assert max(lengths) < 35_000
