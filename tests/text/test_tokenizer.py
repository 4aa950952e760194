"""The rules that transformers applies over tokenizer.json. The parity test checks them there."""

import pytest

from jax_fused_bert.text.tokenizer import FILES
from support.tokenizer_files import (
    BPE,
    BY_MODEL_TYPE,
    GENERIC,
    UNIGRAM,
    WORD_PIECE,
    added,
    load,
    rows,
    vocabulary_files,
    write,
)

NEW = len(WORD_PIECE["model"]["vocab"])
LEFT = {"max_length": 3, "direction": "Left", "strategy": "LongestFirst", "stride": 0}


def spelled(folder, model_type, text, **settings):
    """The tokens of a text. One that the vocabulary lacks is +0, +1 and so on."""
    names = [x if isinstance(x, str) else x[0] for x in BY_MODEL_TYPE[model_type]["model"]["vocab"]]
    ((ids, _),) = rows(load(folder, **settings), [text])
    return " ".join(names[x] if x < len(names) else f"+{x - len(names)}" for x in ids)


@pytest.mark.parametrize(
    ("model_type", "fields", "text", "expected"),
    [
        ("bert", None, "A b", "[CLS] a b [SEP]"),
        ("bert", {"do_lower_case": False}, "A é", "[CLS] A é [SEP]"),
        ("bert", {"strip_accents": False}, "A é", "[CLS] a é [SEP]"),
        ("bert", {"tokenize_chinese_chars": False}, "中中", "[CLS] [UNK] [SEP]"),
        ("bert", {"cls_token": "[MASK]"}, "a", "[MASK] a [SEP]"),
        ("bert", {"split_special_tokens": True}, "[MASK]", "[CLS] [ [UNK] ] [SEP]"),
        ("bert", {"added_tokens_decoder": {90: added("<q>")}}, "<q>", "[CLS] +0 [SEP]"),
        ("bert", {"additional_special_tokens": ["<q>", "<r>"]}, "<r><q>", "[CLS] +1 +0 [SEP]"),
        ("bert", {"extra_special_tokens": {"x_token": "<q>"}}, "<q>", "[CLS] +0 [SEP]"),
        ("bert", {"image_token": "<q>"}, "<q>", "[CLS] +0 [SEP]"),
        ("bert", {"model_max_length": 3, "truncation_side": "left"}, "a b", "[CLS] b [SEP]"),
        ("bert", {"model_max_length": 10**30}, "a b", "[CLS] a b [SEP]"),
        ("bert", {"max_len": 3}, "a b", "[CLS] a [SEP]"),
        ("bert", GENERIC | {"do_lower_case": True}, "A b", "A b"),
        ("bert", GENERIC | {"added_tokens_decoder": {90: added("<q>")}}, "<q>", "+0"),
        ("electra", {"tokenizer_class": "ElectraTokenizerFast"}, "A", "[CLS] a [SEP]"),
        ("mpnet", None, ("A", "x"), "<s> a </s> </s> [UNK] </s>"),
        ("roberta", None, ("a", "b"), "<s> a </s> </s> b </s>"),
        ("roberta", {"add_prefix_space": True}, "a", "<s> Ġa </s>"),
        ("xlm-roberta", None, "a b ", "<s> ▁a ▁b </s>"),
        ("xlm-roberta", {"add_prefix_space": False}, "a b", "<s> a b </s>"),
        ("xlm-roberta", GENERIC, "a b ", "▁a ▁b ▁"),
        ("camembert", None, "a </s>NOTUSED", "<s> ▁a +1 </s>"),
        ("qwen2", GENERIC, "11e\u0301<|endoftext|>", "1 1 Ã© +0"),
        ("modernbert", {"tokenizer_class": "RobertaTokenizer"}, "11", "11"),
    ],
)
def test_classes_and_fields(tmp_path, model_type, fields, text, expected):
    assert spelled(write(tmp_path, model_type, fields), model_type, text) == expected


@pytest.mark.parametrize(
    ("fields", "files", "expected"),
    [
        (None, {"added_tokens.json": {"<q>": NEW}}, "[CLS] a +0 [SEP]"),
        (None, {"special_tokens_map.json": {"sep_token": {"content": "<Q>"}}}, "[CLS] a +0 +0"),
        ({"sep_token": "b"}, {"special_tokens_map.json": {"sep_token": "c"}}, "[CLS] a < q > c"),
        # The newer field makes transformers ignore the older files.
        ({"added_tokens_decoder": {}}, {"added_tokens.json": {"<q>": NEW}}, "[CLS] a < q > [SEP]"),
        (None, {"config.json": {"model_type": "bert", **GENERIC}}, "A < [UNK] >"),
        (None, {"config.json": None}, "A < [UNK] >"),
        ({"max_len": 3}, {"tokenizer.json": WORD_PIECE | {"truncation": LEFT}}, "[CLS] > [SEP]"),
    ],
)
def test_the_other_files(tmp_path, fields, files, expected):
    assert spelled(write(tmp_path, "bert", fields, files), "bert", "A <Q>") == expected


@pytest.mark.parametrize("model_type", ["bert", "mpnet", "roberta", "qwen2"])
def test_vocabulary_files_give_the_same_as_tokenizer_json(tmp_path, model_type):
    files = vocabulary_files(BY_MODEL_TYPE[model_type])
    for name in {"vocab.txt", "merges.txt"} & files.keys():
        files[name] = "\ufeff" + files[name].replace("\n", "\r\n")
    texts = ["A aab é", ("a", "b c")]
    expected = rows(load(write(tmp_path, model_type)), texts)
    assert rows(load(write(tmp_path, model_type, None, files)), texts) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (None, [0, 0, 0, 1, 1]),
        (GENERIC, [0, 1]),
        ({"tokenizer_class": "DistilBertTokenizer"}, [0] * 5),
        ({"model_input_names": ["input_ids"]}, [0] * 5),
    ],
)
def test_token_types(tmp_path, fields, expected):
    ((_, types),) = rows(load(write(tmp_path, "bert", fields)), [("a", "b")])
    assert types == expected


def test_the_lower_case_of_sentence_transformers_comes_first(tmp_path):
    folder = write(tmp_path, "bert", {"do_lower_case": False})
    assert spelled(folder, "bert", "A é [MASK]", lower_case=True) == "[CLS] a é [MASK] [SEP]"


@pytest.mark.parametrize(
    ("fields", "files", "message"),
    [
        ({"tokenizer_class": "BertJapaneseTokenizer"}, {}, "class BertJapaneseTokenizer are not"),
        (None, {"config.json": {"tokenizer_class": "PhobertTokenizer"}}, "PhobertTokenizer"),
        (None, {"config.json": {"model_type": "albert"}}, "albert"),
        ({"auto_map": {"AutoTokenizer": ["own.Own", None]}}, {}, r"auto_map .*own\.Own"),
        ({"fast_tokenizer_files": ["tokenizer.4.0.json"]}, {}, "fast_tokenizer_files"),
        ({"fix_mistral_regex": True}, {}, "fix_mistral_regex"),
        ({"do_lower_case": "false"}, {}, "do_lower_case .* must be a boolean"),
        ({"truncation_side": "both"}, {}, "truncation_side"),
        ({"unk_token": "<unk>"}, {}, "lacks the unk_token <unk>"),
        ({"cls_token": None}, {}, "needs a cls_token"),
        ({"model_max_length": "512"}, {}, "limit must be a number"),
        ({"model_max_length": 1}, {}, "a text needs a length limit of at least 2"),
        ({"added_tokens_decoder": {1: {}}}, {}, "malformed.*content"),
        (GENERIC, {"tokenizer.json": BPE | {"normalizer": {"type": "?"}}}, "cannot load"),
        (None, {"tokenizer.json": UNIGRAM}, "BertTokenizer has a WordPiece .* holds a Unigram"),
        (
            {"tokenizer_class": "Qwen2Tokenizer", "add_eos_token": True},
            vocabulary_files(BPE),
            "add_eos_token",
        ),
    ],
)
def test_what_is_not_followed_is_refused_by_name(tmp_path, fields, files, message):
    with pytest.raises(ValueError, match=message):
        load(write(tmp_path, "bert", fields, files))


def test_the_limit_can_be_changed(tmp_path):
    tokenizer = load(write(tmp_path, "bert"))
    tokenizer.max_length = 2
    assert [ids for ids, _ in rows(tokenizer, ["a b", "a " * 5000])] == [[2, 3]] * 2
    with pytest.raises(ValueError, match="a pair needs a length limit of at least 3"):
        tokenizer([("a", "b")])


def test_its_files_give_the_same_tokenizer_beside_another_model(tmp_path):
    others = {"added_tokens.json": {"<q>": 90}, "sentencepiece.bpe.model": "unread"}
    tokenizer = load(write(tmp_path / "first", "xlm-roberta", None, others))
    assert {"tokenizer.json", *others} <= tokenizer.files.keys() <= set(FILES)
    folder = write(tmp_path / "second", "bert")
    for name, contents in tokenizer.files.items():
        (folder / name).write_bytes(contents)
    assert rows(load(folder), ["a <q> b "]) == rows(tokenizer, ["a <q> b "])


@pytest.mark.parametrize(
    ("model_type", "prompt", "length"),
    [("bert", "a b", 3), ("bert", "a[SEP]", 3), ("qwen2", "c", 1), ("qwen2", "c<|endoftext|>", 1)],
)
def test_a_prompt_s_length_lacks_one_special_token_at_its_end(tmp_path, model_type, prompt, length):
    assert load(write(tmp_path, model_type)).prompt_length(prompt) == length
