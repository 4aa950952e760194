"""Tokenizers whose files are varied, beside transformers itself: `make parity`."""

import importlib
import random

import pytest

from jax_fused_bert.bert.files import ModelFiles
from support import tokenizer_files
from support.models import write_json
from support.tokenizer_files import BY_MODEL_TYPE, GENERIC, added, load, rows

pytestmark = pytest.mark.parity

TEXTS = [
    "",
    "a b ",
    "  Ab\tÉé e\u0301 中中,a\n\nb\u200b\0c ",
    "a <q> b<q>c <Q> <r> a<r> <x> <X> <y> <z> <Z>b <img> <IMG> abq ABQ",
    "a [MASK] b [mask] [CLS][SEP] <mask> a <MASK> <s></s> <pad> [PAD] <s>NOTUSED <|endoftext|> b",
    "a b c " * 40,
    "a" * 101 + " b",
]
PAIRS = [("a b", "c"), ("a " * 90, "b c " * 40), ("a " * 70, "b c " * 40), ("", "a")]
CLASSES = {
    "WordPiece": ["BertTokenizer", "BertTokenizerFast", "DistilBertTokenizer", "MPNetTokenizer"],
    "BPE": ["RobertaTokenizer", "RobertaTokenizerFast", "Qwen2TokenizerFast"],
    "Unigram": ["XLMRobertaTokenizer", "XLMRobertaTokenizerFast", "CamembertTokenizer"],
}
CLASSES["WordPiece"] += ["ElectraTokenizer", "ElectraTokenizerFast"]
SWITCHES = "do_lower_case", "tokenize_chinese_chars", "strip_accents", "add_prefix_space"
IGNORED = "add_bos_token", "do_basic_tokenize", "trim_offsets", "clean_up_tokenization_spaces"
POST_PROCESSORS = [
    {"type": "BertProcessing", "cls": ["x", 1], "sep": ["y", 2]},
    {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False},
]
REAL = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "dslim/bert-base-NER",
]


def varied(rng, model_type):
    """The fields of a tokenizer_config.json, and the other files."""

    def some(options, chance=0.3):
        return {name: value for name, value in options.items() if rng.random() < chance}

    def flagged(text, *more):
        flags = "single_word", "lstrip", "rstrip", "normalized", *more
        return {"content": text} | {name: rng.random() < 0.4 for name in flags}

    def token(text, **marks):
        return rng.choice([text, flagged(text) | marks])

    saved = dict(BY_MODEL_TYPE[model_type])
    kind, size = saved["model"]["type"], len(saved["model"]["vocab"])
    mask = "[MASK]" if saved["added_tokens"][4]["content"] == "[MASK]" else "<mask>"
    listed = [added(**flagged("<r>", "special")) | {"id": size}]
    padding = {"strategy": "BatchLongest", "direction": "Right", "pad_to_multiple_of": None}
    saved |= some(
        {
            "added_tokens": rng.choice([[], saved["added_tokens"] + listed]),
            "normalizer": {"type": "Sequence", "normalizers": [{"type": "Lowercase"}]},
            "pre_tokenizer": {"type": "Whitespace"},
            "post_processor": rng.choice(POST_PROCESSORS),
            "truncation": {
                "max_length": 9,
                "direction": "Left",
                "strategy": "OnlyFirst",
                "stride": 1,
            },
            "padding": padding | {"pad_id": 0, "pad_type_id": 0, "pad_token": "<y>"},
        }
    )
    decoder = {size + 3: "<q>", size + 1: "abq", size: "<r>", 4: mask}
    names = [*CLASSES[kind], GENERIC["tokenizer_class"], "TokenizersBackend"]
    fields = some(
        {name: rng.random() < 0.5 for name in (*SWITCHES, "split_special_tokens")}
        | {
            "tokenizer_class": rng.choice(names),
            "truncation_side": rng.choice(["left", "right"]),
            "model_input_names": ["input_ids", rng.choice(["token_type_ids", "attention_mask"])],
            "added_tokens_decoder": {
                i: flagged(x, "special") for i, x in some(decoder, 0.7).items()
            },
            "mask_token": token(rng.choice([mask, "<z>"]), __type="AddedToken"),
            "cls_token": token("<x>", __type="AddedToken"),
            "eos_token": token("<y>", __type="AddedToken"),
            "image_token": token("<img>", __type="AddedToken"),
            "additional_special_tokens": [token("<z>", __type="AddedToken"), "<q>"],
            "extra_special_tokens": rng.choice([{}, [], ["<y>"], {"video_token": "<z>"}]),
        }
    )
    special = {
        "mask_token": token(mask),
        "sep_token": token("<q>"),
        "audio_token": token("<r>"),
        "additional_special_tokens": ["<x>", "<img>"],
        "extra_special_tokens": [token("<z>")],
    }
    config = {"model_type": model_type} | some({"tokenizer_class": rng.choice(names)}, 0.15)
    files = {
        "config.json": config,
        "tokenizer.json": saved,
        "special_tokens_map.json": some(special) or None,
        "added_tokens.json": some({"<z>": size + 1, "<q>": size, "<x>": size + 2}) or None,
    }
    stated = fields.get("tokenizer_class", config.get("tokenizer_class"))
    is_generic = stated in names[-2:] or model_type == "modernbert"
    if kind != "Unigram" and not is_generic and rng.random() < 0.3:
        return fields, files | tokenizer_files.vocabulary_files(saved)
    return fields | some(dict.fromkeys(IGNORED, rng.random() < 0.5)), files


def expected_rows(source, texts, limit):
    theirs = importlib.import_module("transformers").AutoTokenizer.from_pretrained(source)
    stated = ModelFiles(source).json("tokenizer_config.json", required=False)
    # We differ on purpose in sending the token types of the generic class.
    is_generic = type(theirs).__name__ == "TokenizersBackend" and "model_input_names" not in stated
    batch = theirs(
        texts, truncation=True, max_length=limit, return_token_type_ids=is_generic or None
    )
    types = batch.get("token_type_ids") or [[0] * len(ids) for ids in batch["input_ids"]]
    return list(zip(batch["input_ids"], types, strict=True))


@pytest.mark.parametrize("model_type", BY_MODEL_TYPE)
def test_varied_files(tmp_path, model_type):
    for seed in range(100):
        fields, files = varied(random.Random(f"{model_type} {seed}"), model_type)
        folder = tokenizer_files.write(tmp_path / str(seed), model_type, fields, files)
        ours = load(folder)
        for texts in (TEXTS, PAIRS):
            assert rows(ours, texts) == expected_rows(folder, texts, 64), folder


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", REAL)
def test_real_tokenizers_on_short_and_long_texts(tmp_path, name, side):
    files = ModelFiles(name)
    for filename, contents in load(name).files.items():
        (tmp_path / filename).write_bytes(contents)
    fields = ModelFiles(tmp_path).json("tokenizer_config.json") | {"truncation_side": side}
    kept = {"config.json": files.json("config.json"), "tokenizer_config.json": fields}
    for filename, contents in kept.items():
        write_json(tmp_path / filename, contents)
    rng = random.Random(0)
    texts = TEXTS + [tokenizer_files.long_text(rng, 20_000) for _ in range(40)]
    pairs = PAIRS + [tuple(tokenizer_files.long_text(rng, 3000) for _ in "ab") for _ in range(10)]
    ours = load(tmp_path, 128)
    for inputs in (texts, pairs):
        assert rows(ours, inputs) == expected_rows(tmp_path, inputs, 128)
