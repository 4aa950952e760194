"""Tiny checkpoints of every family as transformers writes them, and what it computes for them."""

import itertools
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
}
CASES = list(itertools.product(MODEL_TYPES, CLASSES))

# The first sequence reaches every bucket of MPNet's distances.
REAL = np.arange(140) < np.array([[140], [9], [1]])


def batch(model_type):
    """Its real tokens include the padding token, which RoBERTa's positions skip."""
    random = np.random.RandomState(0)
    ids = np.where(REAL, random.randint(VOCABULARY, size=REAL.shape), 1)
    arrays = {"input_ids": ids, "attention_mask": REAL}
    if model_type not in ("distilbert", "mpnet"):
        arrays["token_type_ids"] = random.randint(2, size=REAL.shape)
    return {name: x.astype(np.int32) for name, x in arrays.items()}


def sample(result, head):
    """The part of a padded result that is stored."""
    return result if head == "sequence_classification" else result[REAL][::-7]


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
