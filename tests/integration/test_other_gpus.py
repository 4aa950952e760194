"""What other GPUs would run, under `force_gpu`."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fused_bert as fb
from jax_fused_bert import _extension
from jax_fused_bert.bert.recipe import without_fp8
from support import harness, models, places
from support.cases import training
from support.harness import BF16, F16, F32, Call, normal

each_gpu = pytest.mark.parametrize("sm", [75, 80, 86, 89, 100, 120])


@pytest.fixture
def on_an_h100(monkeypatch):
    if "gemm_sm90_64x64" not in [kernel.name for kernel in fb.list_kernels()]:
        pytest.skip("needs a build for Hopper")
    monkeypatch.setattr(_extension, "gpu", lambda: _extension.Gpu(90, 132))


def bert_base(mode=None):
    def make():
        model = fb.Bert.init(fb.BertConfig(num_hidden_layers=2), jax.random.key(0), jnp.float16)
        return model.quantize(mode) if mode else model

    return jax.eval_shape(make)


def encode(model, tokens=16384):
    ids, cu_seqlens = jnp.zeros(tokens, int), jnp.arange(0, tokens + 1, 128)
    return model.packed(ids, cu_seqlens).last_hidden_state


def rows(function, *args):
    """The kernels of attention and of the products."""
    routes = [route for _, route in harness.routes(function, *args)]
    assert {route.kind for route in routes} == {"kernel"}
    return {name for route in routes for name in route.kernels if "_sm" in name}


@each_gpu
def test_a_training_step_takes_the_aligned_kernels(on_an_h100, sm):
    with fb.force_gpu(sm):
        found = rows(jax.grad(lambda model: encode(model).sum()), bert_base())
    generation = f"sm{min(sm, 80)}"
    tables = "attention", "attention_backward", "gemm", "weight_gradient"
    assert {name.partition("_aligned")[0] for name in found} == {
        f"{table}_{generation}" for table in tables
    }
    assert all("_aligned" in name for name in found)


def test_one_sequence_splits_the_depth(on_an_h100):
    with fb.force_gpu(80):
        assert "gemm_sm80_aligned_32x32" in rows(functools.partial(encode, tokens=128), bert_base())


@each_gpu
def test_an_int8_model_emulates_no_fp8(on_an_h100, sm):
    model = bert_base("int8")
    with fb.force_gpu(sm):
        found, text = rows(encode, model), places.lowered(encode, model)
    assert all("_aligned" in name for name in found)
    assert any("sm89" in name for name in found) == (sm >= 89)
    assert ("float8_e4m3fn" in text) == (sm >= 89)


@pytest.mark.parametrize("width", [64, 576], ids=["two terms", "one term"])
def test_the_output_projection_in_floats_is_the_quantised_one(width):
    config = dataclasses.replace(models.TINY, hidden_size=width)
    model = models.random_model(config)
    weight = without_fp8(model.quantize("int8").layers, F32).out_weight
    errors = models.relative_errors(np.asarray(weight), model.layers.out_weight)
    assert errors.max() < (0.005 if width == 64 else 0.05)


def test_quantize_says_where_fp8_is_slow():
    model = models.random_model(models.TINY)
    with fb.force_gpu(86), pytest.warns(UserWarning, match="fp8 is slower than 16 bits"):
        model.quantize("fp8")
    for sm, mode in [(86, "int8"), (89, "fp8")]:
        with fb.force_gpu(sm), warnings.catch_warnings(action="error"):
            model.quantize(mode)


def linear(dtype=F16):
    return Call(
        fb.linear, normal(0, (200, 256), dtype), normal(1, (256, 64), dtype), activation="relu"
    )


def test_forcing_holds_inside_the_block_only(on_an_h100):
    call = linear()
    assert "gpu 86" not in call.lower_for_cuda().as_text()
    with fb.force_gpu(86):
        assert "gpu 86" in call.lower_for_cuda().as_text()
    assert all("sm90" in name for name in rows(call, call.arrays))


def test_turing_has_no_bfloat16(on_an_h100):
    with fb.force_gpu(75), pytest.warns(fb.FallbackWarning, match="bfloat16 on sm_75"):
        linear(BF16).lower_for_cuda()


@pytest.mark.parametrize(("real", "forced"), [(75, 80), (86, 80), (80, 89), (100, 90)])
def test_a_gpu_cannot_stand_in_for_one_that_has_more(on_an_h100, monkeypatch, real, forced):
    monkeypatch.setattr(_extension, "gpu", lambda: _extension.Gpu(real, 40))
    try:
        linear().lower_for_cuda()
    except fb.FallbackWarning:
        pytest.skip(f"this build has no code for sm_{real}")
    message = f"sm_{real} cannot run the kernels of sm_{forced}"
    with fb.force_gpu(forced), pytest.raises(ValueError, match=message):
        linear().lower_for_cuda()


@pytest.mark.parametrize("sm", [70, 8.6, "80", None])
def test_a_compute_capability_is_an_integer_from_75(sm):
    with pytest.raises(ValueError, match="from 75 up"), fb.force_gpu(sm):
        pass


@pytest.mark.gpu
@pytest.mark.parametrize("sm", [75, 80, 86])
@pytest.mark.parametrize("name", ["packed with dropout", "groups"])
def test_the_model_s_gradients(name, sm):
    if sm not in harness.other_gpus():
        pytest.skip(f"this GPU cannot stand in for sm_{sm}")
    case = training.CASES[name]
    with fb.force_gpu(sm):
        found = case.call(*training.HALF).on_gpu()
    harness.fail_on(training.complaints(f"sm_{sm}", found, training.oracle(case), F16), name)
