"""Tiny checkpoints of every family as transformers writes them, and what it computes for them."""

import json
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy

PATH = Path(__file__).parents[1] / "expected" / "families.npz"
VOCABULARY = 20
MODEL_TYPES = ["bert", "roberta", "xlm-roberta", "distilbert", "mpnet"]
CLASSES = {
    "none": "",
    "sequence_classification": "ForSequenceClassification",
    "token_classification": "ForTokenClassification",
    "question_answering": "ForQuestionAnswering",
    "masked_lm": "ForMaskedLM",
    "untied_masked_lm": "ForMaskedLM",
    "causal_lm": "ForCausalLM",
    "untied_causal_lm": "ForCausalLM",
    "replaced_token_detection": "ForPreTraining",
    "multiple_choice": "ForMultipleChoice",
}
_NONE, _SEQUENCES, _TOKENS, _ANSWERS, *_MASKED = list(CLASSES)[:6]
CHOICES = "multiple_choice"
_USUAL = [_NONE, _SEQUENCES, _TOKENS, _ANSWERS, *_MASKED, CHOICES]
_LINEAR = {"rope_type": "linear", "rope_theta": 50.0, "factor": 1.5}
_GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 6}
_BIASES = {"attention_bias": True, "mlp_bias": True}

# For each kind of model: the fields of its config, and its heads. Its name starts with its type.
KINDS = {
    **dict.fromkeys(MODEL_TYPES, ({}, _USUAL)),
    "camembert": ({}, [_NONE, _SEQUENCES, "masked_lm", CHOICES]),
    "electra": ({"embedding_size": 8}, [*_USUAL, "replaced_token_detection"]),
    "electra, wide": ({"embedding_size": 16}, [_NONE]),
    "modernbert": ({"num_hidden_layers": 3, "local_attention": 8}, _USUAL),
    "modernbert, with options": (
        _BIASES
        | {
            "norm_bias": True,
            "classifier_bias": True,
            "decoder_bias": False,
            "classifier_pooling": "mean",
            "classifier_activation": "silu",
            "local_attention": 5,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "full_attention": _LINEAR,
                "sliding_attention": _LINEAR | {"rope_theta": 7.0},
            },
        },
        [_SEQUENCES, "masked_lm", CHOICES],
    ),
    "nomic_bert": ({}, [_NONE, _SEQUENCES, _TOKENS, *_MASKED]),
    "gte": ({"type_vocab_size": 2}, [_NONE, _SEQUENCES, _TOKENS, *_MASKED]),
    "gte, scaled": ({"type_vocab_size": 0, "rope_parameters": _LINEAR}, [_NONE]),
    "eurobert": ({}, [_NONE, _SEQUENCES, _TOKENS, *_MASKED]),
    "eurobert, with options": (
        _BIASES | _GROUPED | {"classifier_pooling": "mean"},
        [_SEQUENCES, "masked_lm"],
    ),
    "qwen3": (_GROUPED, [_NONE, _SEQUENCES, _TOKENS, _ANSWERS, "causal_lm", "untied_causal_lm"]),
    "qwen3, bidirectional": (_GROUPED | {"is_causal": False, "attention_bias": True}, [_NONE]),
}
CASES = [(kind, head) for kind, (_, heads) in KINDS.items() for head in heads]
ROTARY = ["modernbert", "nomic_bert", "gte", "eurobert", "qwen3"]

# The first sequence reaches every bucket of MPNet's distances.
REAL = np.arange(140) < np.array([[140], [9], [1]])


def batch(model_type):
    """Its real tokens include the padding token, which RoBERTa's positions skip."""
    random = np.random.RandomState(0)
    ids = np.where(REAL, random.randint(VOCABULARY, size=REAL.shape), 1)
    arrays = {"input_ids": ids, "attention_mask": REAL}
    if model_type.split(",")[0] in ("modernbert", "eurobert", "qwen3"):
        ids[1, 7:9] = 1  # Qwen3's classifier reads the last token that is not this one.
    elif model_type not in ("distilbert", "mpnet"):
        arrays["token_type_ids"] = random.randint(2, size=REAL.shape)
    return {name: x.astype(np.int32) for name, x in arrays.items()}


def scattered(model_type):
    """A batch with padding on the left, and between real tokens too unless there are windows."""
    mask = np.ones((2, 30), np.int32)
    mask[0, :11] = 0
    mask[1, 4:9] = model_type == "modernbert"
    return {
        "input_ids": batch(model_type)["input_ids"][0, :60].reshape(2, 30),
        "attention_mask": mask,
    }


def sample(result, head):
    """The part of a padded result that is stored."""
    return result if head in (_SEQUENCES, CHOICES) else result[REAL][::-7]


def weight(name, shape):
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    is_gamma = len(shape) == 1 and name.endswith("weight")
    return (0.3 * noise + is_gamma).astype(np.float32)


def write(folder, recipe):
    (folder / "config.json").write_text(json.dumps(recipe["config"]))
    tensors = {name: weight(name, shape) for name, shape in recipe["shapes"].items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def stored(model_type, head):
    """The recipe of a checkpoint for `write`, and a sample of its result on `batch`."""
    with np.load(PATH) as file:
        name = f"{model_type} {head}"
        return json.loads(str(file[f"{name} recipe"])), file[name]


def stored_scattered(model_type):
    """The states of the real tokens of `scattered`, without a head."""
    with np.load(PATH) as file:
        return file[f"{model_type} scattered"]


def checkpoint(folder, model_type, head="none"):
    return write(folder, stored(model_type, head)[0])


def variant(folder, model_type, head="none", tensors=lambda stored: stored, **fields):
    """A checkpoint with these fields of config.json changed, and its tensors mapped."""
    recipe, _ = stored(model_type, head)
    folder.mkdir(exist_ok=True)
    write(folder, recipe | {"config": recipe["config"] | fields})
    safetensors.numpy.save_file(
        tensors(tensors_in(folder)), folder / "model.safetensors", {"format": "pt"}
    )
    return folder


def tensors_in(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def fields_in(folder):
    return json.loads((folder / "config.json").read_text())


def shard(folder, index="model.safetensors.index.json", name="model-0000{}-of-00002.safetensors"):
    """Splits a checkpoint's weights into two files."""
    tensors = tensors_in(folder)
    (folder / "model.safetensors").unlink()
    places = {tensor: name.format(i % 2 + 1) for i, tensor in enumerate(tensors)}
    for file in set(places.values()):
        part = {tensor: x for tensor, x in tensors.items() if places[tensor] == file}
        safetensors.numpy.save_file(part, folder / file, {"format": "pt"})
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder
