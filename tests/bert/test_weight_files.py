"""Which tensors a load takes, and which of them outlive a save in the same folder."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import jax_fused_bert as fb
from support import families, models
from support.families import shard, tensors_in, variant

load = fb.Bert.from_pretrained
WORDS, DECODER = "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"
BIAS, DECODER_BIAS = "cls.predictions.bias", "cls.predictions.decoder.bias"
FILES = {"config.json", "model.safetensors"}


def trained(model):
    return jax.tree.map(lambda x: x + 1, model)


def assert_saves(model, folder):
    model.save_pretrained(folder)
    jax.tree.map(assert_array_equal, load(folder), model)


def raw_tensors(folder, name="model.safetensors"):
    return dict(safetensors.deserialize((folder / name).read_bytes()))


def test_a_decoder_that_differs_from_the_word_table_is_untied(tmp_path):
    def add(x):
        return x | {DECODER: -x[WORDS], DECODER_BIAS: -x[BIAS]}

    stored = tensors_in(variant(tmp_path, "bert", "masked_lm", add))
    with pytest.raises(ValueError, match=r"tie_word_embeddings cannot be set, as cls\."):
        load(tmp_path, tie_word_embeddings=True)
    model = load(tmp_path)
    assert_array_equal(model.head.logits_weight, stored[DECODER].T)
    assert_array_equal(model.head.logits_bias, stored[DECODER_BIAS])
    assert_saves(model, tmp_path)


@pytest.mark.parametrize("options", [{}, {"head": None}])
@pytest.mark.parametrize("dropped", [(), (WORDS, BIAS)], ids=["both", "decoder"])
def test_a_tied_tensor_is_read_by_either_name_and_saved_once(tmp_path, dropped, options):
    def copy(x):
        x = x | {DECODER: x[WORDS], DECODER_BIAS: x[BIAS]}
        return {name: x[name] for name in x.keys() - dropped}

    expected = load(variant(tmp_path, "bert", "masked_lm"), **options)
    model = load(variant(tmp_path, "bert", "masked_lm", copy), **options)
    jax.tree.map(assert_array_equal, model, expected)
    assert_saves(trained(model), tmp_path)
    assert DECODER not in tensors_in(tmp_path)


def test_two_spellings_of_a_tensor_must_agree(tmp_path):
    name = "embeddings.LayerNorm"
    load(variant(tmp_path, "bert", "none", lambda x: x | {f"{name}.beta": x[f"{name}.bias"]}))
    variant(tmp_path, "bert", "none", lambda x: x | {f"{name}.beta": -x[f"{name}.bias"]})
    with pytest.raises(ValueError, match="name the same tensor, but have different values"):
        load(tmp_path)


@pytest.mark.parametrize(
    "name", ["adapter_config.json", "shard-00001-model-00001-of-00001.safetensors"]
)
def test_a_file_that_transformers_would_prefer_stops_a_load_and_a_save(tmp_path, name):
    model, before = load(variant(tmp_path, "bert")), raw_tensors(tmp_path)
    (tmp_path / name).write_text("{}")
    with pytest.raises(ValueError, match=name):
        load(tmp_path)
    with pytest.raises(FileExistsError, match=name):
        trained(model).save_pretrained(tmp_path)
    assert raw_tensors(tmp_path) == before


@pytest.mark.parametrize("name", ["other.safetensors", "other.safetensors.index.json"])
def test_transformers_weights_names_the_file(tmp_path, name):
    expected = load(variant(tmp_path, "bert"))
    variant(tmp_path, "bert", transformers_weights=name)
    decoy = {name: -x for name, x in tensors_in(tmp_path).items()}
    if name.endswith("json"):
        shard(tmp_path, name, "part{}.safetensors")
    else:
        (tmp_path / "model.safetensors").rename(tmp_path / name)
    safetensors.numpy.save_file(decoy, tmp_path / "model.safetensors")
    jax.tree.map(assert_array_equal, load(tmp_path), expected)
    assert_saves(trained(expected), tmp_path)
    assert set(os.listdir(tmp_path)) == FILES
    assert_array_equal(tensors_in(tmp_path)["pooler.dense.bias"], -decoy["pooler.dense.bias"])


def test_files_outside_the_folder_are_neither_read_nor_removed(tmp_path):
    model = load(folder := variant(tmp_path / "model", "bert"))
    shard(folder, name="../part{}.safetensors")
    with pytest.raises(ValueError, match="must name a file inside its folder"):
        load(folder)
    assert_saves(model, folder)
    assert len(list(tmp_path.glob("part*"))) == 2


@pytest.mark.parametrize("model_type", families.MODEL_TYPES)
@pytest.mark.parametrize("head", ["none", "sequence_classification", "untied_masked_lm"])
def test_a_save_in_place_keeps_every_tensor(tmp_path, model_type, head):
    before = raw_tensors(variant(tmp_path, model_type, head))
    assert_saves(load(tmp_path, head=None, num_hidden_layers=1), tmp_path)
    assert raw_tensors(tmp_path) == before


@pytest.mark.parametrize("sharded", [False, True])
def test_unloaded_tensors_keep_their_bytes_and_loaded_ones_leave_no_copy(tmp_path, sharded):
    def old_spelling(tensors):
        return {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
            for name, x in tensors.items()
        }

    extra = {"cls.seq_relationship.bias": np.ones(2, jnp.bfloat16), "step": np.array(3)}
    extra["bert.embeddings.position_ids"] = np.arange(9)[None]
    before = raw_tensors(variant(tmp_path, "bert", "masked_lm", lambda x: old_spelling(x) | extra))
    model = trained(load(shard(tmp_path) if sharded else tmp_path, head=None))
    assert_saves(model, tmp_path)
    after = raw_tensors(tmp_path)
    assert set(os.listdir(tmp_path)) == FILES and len(after) == len(before)
    assert all(after[name] == x for name, x in before.items() if name in extra or "cls." in name)


def test_a_tensor_in_float8_is_kept(tmp_path):
    extra = {"scales": np.arange(6).reshape(2, 3).astype(jnp.float8_e4m3fn)}
    before = raw_tensors(variant(tmp_path, "bert", "none", lambda x: x | extra))
    load(tmp_path).save_pretrained(tmp_path)
    assert raw_tensors(tmp_path)["scales"] == before["scales"]


def test_a_kept_pooler_gets_the_prefix_of_a_new_head(tmp_path):
    before = tensors_in(variant(tmp_path, "bert"))
    assert_saves(load(tmp_path, head="token_classification", key=jax.random.key(0)), tmp_path)
    names = {f"bert.{name}" for name in before} | {"classifier.weight", "classifier.bias"}
    assert tensors_in(tmp_path).keys() == names


def test_an_8_bit_checkpoint_keeps_its_head_too(tmp_path):
    model = load(variant(tmp_path / "floats", "bert", "token_classification"))
    model.quantize("fp8").save_pretrained(tmp_path)
    load(tmp_path, head=None).save_pretrained(tmp_path)
    head = load(tmp_path, head="token_classification").head
    assert_array_equal(head.logits_weight, model.head.logits_weight)
    model.save_pretrained(tmp_path)
    assert tensors_in(tmp_path).keys() == tensors_in(tmp_path / "floats").keys()


@pytest.mark.parametrize("earlier", ["bert", "roberta", "mpnet", "damaged"])
def test_another_model_is_replaced_whole(tmp_path, earlier):
    if earlier == "bert":
        model = models.random_model(models.TINY)
    else:
        model = load(variant(tmp_path / "source", "bert"))
    model.save_pretrained(tmp_path / "clean")
    folder = shard(variant(tmp_path / "used", earlier.replace("damaged", "bert"), "masked_lm"))
    for path in [*folder.glob("*.safetensors"), folder / "config.json"] * (earlier == "damaged"):
        path.write_bytes(b"cut off")
    model.save_pretrained(folder)
    assert set(os.listdir(folder)) == FILES
    assert raw_tensors(folder) == raw_tensors(tmp_path / "clean")


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model-00001-of-00002.safetensors"])
def test_8_bits_are_not_saved_beside_floats_of_any_kind(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(FileExistsError, match="not quantised"):
        models.random_model(models.TINY).quantize("fp8").save_pretrained(tmp_path)
