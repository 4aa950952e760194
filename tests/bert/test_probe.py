"""`quantize` finds the products that must stay in floats, and refuses a mode that cannot work."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jax_fused_bert as fb
from jax_fused_bert.bert.parameters import WEIGHTS, PartlyQuantized
from support import models
from support.families import fields_in
from support.harness import F16, FP8, INT8, Call
from support.models import relative_errors

CONFIG = dataclasses.replace(models.TINY, model_type="modernbert", num_hidden_layers=3)
IDS = np.random.default_rng(0).integers(0, 50, (4, 20), np.int32)


def states_of(model, ids=IDS):
    return model(ids).last_hidden_state


def saturating(config=CONFIG):
    """The same function as a random model, in which the first down projection's input is huge."""
    model = models.random_model(config)
    model.layers.up_weight[0, :, config.intermediate_size :] *= 4096
    model.layers.down_weight[0] /= 4096
    return model


def massive(gains=(0, 40, 0)):
    """A model in which each layer with a gain gives a word of its own a huge residual."""
    model = models.random_model(dataclasses.replace(CONFIG, num_hidden_layers=len(gains)))
    p, inner = model.layers, CONFIG.intermediate_size
    for channel, index in enumerate(np.flatnonzero(gains)):
        # Only that word has this channel, which no branch writes to.
        model.embeddings.word_table[:, channel] = np.where(np.arange(50) == 3 - channel, 100, 0)
        model.embeddings.gamma[channel] = p.attention_gamma[index, channel] = 4
        p.out_weight[..., channel] = p.down_weight[..., channel] = p.up_weight[
            index, :, ::inner
        ] = 0
        p.up_weight[index, channel], p.up_weight[index, channel, ::inner] = 0, 1
        p.down_weight[index, 0] *= gains[index]
    return model


def float_layers(model):
    found = {}
    for name in WEIGHTS:
        if isinstance(weight := getattr(model.layers, name), PartlyQuantized):
            found[name] = weight.float_layers
        elif not isinstance(weight, fb.Quantized):
            found[name] = tuple(range(len(weight)))
    return found


@pytest.mark.parametrize("model_type", ["qwen3", "electra"])
def test_a_sound_model_is_rounded_whole_and_saved_in_version_1(tmp_path, model_type):
    config = dataclasses.replace(models.TINY, model_type=model_type)
    model = fb.Bert.init(config, jax.random.key(0))
    for mode in ("int8", "fp8"):
        rounded = model.quantize(mode)
        assert not float_layers(rounded)
    assert relative_errors(states_of(rounded), states_of(model)).max() < 0.1
    rounded.save_pretrained(tmp_path)
    assert fields_in(tmp_path)["jax_fused_bert"] == {"format_version": 1, "quantization": "fp8"}


def test_a_product_that_would_saturate_stays_in_floats(backend):
    model = saturating()
    rounded = jax.device_get(model.quantize("fp8"))
    assert float_layers(rounded) == {"down_weight": (0,)}
    assert len(jax.tree.leaves(rounded.layers)) == len(jax.tree.leaves(model.layers)) + 5
    call = Call(states_of, rounded, IDS)
    found = call.on_gpu() if backend.is_gpu else call.on_cpu()
    assert relative_errors(found, states_of(model)).mean() < 0.15


def test_the_first_layer_may_take_floats():
    model = models.random_model(dataclasses.replace(models.TINY, model_type="eurobert"))
    model.embeddings.gamma[:] *= 4096
    model.layers.qkv_weight[0] /= 4096
    rounded = model.quantize("fp8")
    assert float_layers(rounded) == {"qkv_weight": (0,)} and rounded.layers.eight_bits == FP8
    assert relative_errors(states_of(rounded), states_of(model)).mean() < 0.1


def test_massive_activations_rule_out_fp8(backend):
    model = massive()
    with pytest.raises(ValueError, match=r"fp8 would wreck .* \d+ times as large .* Use int8"):
        model.quantize("fp8")
    rounded = jax.device_get(dataclasses.replace(model, dtype=F16).quantize("int8"))
    assert float_layers(rounded) == dict.fromkeys(WEIGHTS, (0, 1))
    assert rounded.layers.eight_bits == INT8 and rounded.quantize("int8") is rounded
    call = Call(states_of, rounded, IDS)
    found = call.on_gpu() if backend.is_gpu else call.on_cpu()
    assert relative_errors(found, states_of(model)).mean() < 0.04


@pytest.mark.parametrize(("gains", "count"), [((40, 0, 0, 0), 1), ((400, 0, 40, 0), 3)])
def test_layers_stay_in_floats_up_to_the_last_that_makes_massive_activations(gains, count):
    rounded = massive(gains).quantize("int8")
    assert float_layers(rounded) == dict.fromkeys(WEIGHTS, tuple(range(count)))


def test_massive_activations_from_the_last_layer_rule_out_int8():
    with pytest.raises(ValueError, match=r"int8 would wreck .* last layer .* Use 16 bits"):
        massive((0, 0, 40)).quantize("int8")


def test_a_model_that_8_bits_wreck_is_refused():
    config = dataclasses.replace(models.TINY, model_type="nomic_bert", num_hidden_layers=16)
    model = models.random_model(config)
    # With such sharp attention, each layer multiplies the errors of the one before.
    model.layers.qkv_weight[..., :128] *= 3
    with pytest.raises(ValueError, match=r"fp8 would wreck this model: .* mean cosine of 0\."):
        model.quantize("fp8")
    model.layers.qkv_weight[0, 0, 0] = np.nan
    with pytest.raises(ValueError, match="own results are not finite"):
        model.quantize("int8")


def test_under_jit_a_model_that_needs_floats_gives_nan():
    quantize = jax.jit(lambda model: model.quantize("fp8"))
    assert np.isnan(states_of(quantize(saturating()))).all()
    sound = models.random_model(CONFIG)
    assert relative_errors(states_of(quantize(sound)), states_of(sound)).mean() < 0.15


def test_float_layers_are_saved_in_version_2_and_exported(tmp_path):
    model = massive().quantize("int8")
    model.save_pretrained(tmp_path)
    stated = fields_in(tmp_path)["jax_fused_bert"]
    assert stated["format_version"] == 2 and stated["float_layers"]["down_weight"] == [0, 1]
    data = jax.export.export(jax.jit(lambda model: model))(model).serialize()
    for found in (fb.Bert.from_pretrained(tmp_path), jax.export.deserialize(data).call(model)):
        jax.tree.map(assert_array_equal, found.layers, model.layers)
    stated["float_layers"]["down_weight"] = [3]
    fields = fields_in(tmp_path) | {"jax_fused_bert": stated}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match=r"float_layers must give.* below 3"):
        fb.Bert.from_pretrained(tmp_path)
