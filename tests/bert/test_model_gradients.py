"""The model's gradients, against its reference in float64 on the CPU with the same dropout key."""

import contextlib
import functools

import jax
import numpy as np
import pytest

import jax_fused_bert as fb
from support import gradients, harness, stand_in
from support.cases.training import (
    CASES,
    HALF,
    MINI,
    MIXED,
    ODD,
    RAGGED,
    SINGLE,
    SMALL,
    Case,
    complaints,
    oracle,
    packed,
)
from support.harness import F16, F32, Call


@functools.cache
def for_the_cpu(name):
    """A case and its answer. Each layer is compiled anew, so only three cases keep a second."""
    is_deep = name in ("packed", "padded with a head", "modernbert")
    case = CASES[name] if is_deep else CASES[name].with_one_layer()
    return case, oracle(case)


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_float64(backend, name):
    case, expected = (CASES[name], oracle(CASES[name])) if backend.is_gpu else for_the_cpu(name)
    failures = []
    assert all(np.isfinite(x).all() for x in expected.values())
    for dtype, param_dtype in case.dtypes[: None if backend.is_gpu else 1]:
        call = case.call(dtype, param_dtype)
        with jax.default_matmul_precision("highest"):
            if backend.is_gpu:
                ((label, _, found),) = gradients.on_each_kernel(call, (), call.on_gpu)
            else:
                label, found = "reference", call.on_cpu()
        assert {x.dtype for name, x in found.items() if name != "states"} <= {param_dtype}
        failures += complaints(f"{dtype}, {label}", found, expected, dtype)
    harness.fail_on(failures, "The model's gradients:")


@pytest.mark.gpu
@pytest.mark.parametrize("varied", [(), ("layers",)], ids=["inference", "training"])
def test_heads_that_are_padded_for_hopper(varied):
    if not (rows := {"attention_sm90_padded"} & set(harness.kernel_names("attention"))):
        pytest.skip("needs Hopper")
    batch = packed([[40, 0, 90], [0, 0, 0], [1, 139, 0]], 140)
    case = Case(ODD, batch, [], dropout=bool(varied), varied=varied)
    with fb.force_kernel(*rows, "attention_backward_sm90_padded"):
        found = case.call(*HALF).on_gpu()
    harness.fail_on(complaints("padded", found, oracle(case), F16), "The model:")


@pytest.mark.parametrize("name", ["padded with a head", "mpnet", "groups", "frozen layers"])
def test_the_custom_calls_have_the_reference_s_gradients(name):
    case, expected = for_the_cpu(name)
    call = case.call(*SINGLE)
    with stand_in.enabled(forced=True) as calls:
        found = call.on_cpu()
    harness.fail_on(complaints("stand-in", found, expected, F32), "The model's gradients:")
    assert any("d_x_factor" in buffers for buffers in calls)


def test_vmap_over_keys_gives_each_its_own_gradient(backend):
    case = Case(SMALL, packed([17, 0, 70], 100), [HALF], {"num_hidden_layers": 1})
    keys = np.stack([gradients.KEY, gradients.KEY + 1])

    def mapped(call):
        (index,) = (i for i, x in call.arrays.items() if x is gradients.KEY)
        return Call(
            jax.vmap(lambda arrays, key: call(arrays | {index: key}), (None, 0)), call.arrays, keys
        )

    with jax.enable_x64():
        expected = mapped(case.call(np.dtype(np.float64), np.float64)).on_cpu()
    assert np.abs(np.subtract(*expected["states"])).max() > 1
    call, failures = mapped(case.call(*HALF)), []
    with contextlib.nullcontext() if backend.is_gpu else stand_in.enabled():
        found = call.on_gpu() if backend.is_gpu else call.on_cpu()
    for index in range(len(keys)):
        own = jax.tree.map(lambda x, index=index: x[index], (found, expected))
        failures += complaints(f"key {index}", *own, F16)
    harness.fail_on(failures, "The model's gradients:")


@pytest.mark.gpu
def test_every_kernel_stops_at_the_token_count():
    case = Case((256, 4, 768), packed([17, 0, 1, 115], 300), [HALF], varied=("layers",))
    expected, call, failures = oracle(case), case.call(*HALF), []
    tables = "attention_backward", "layer_norm_backward", "weight_gradient", "gemm"
    for label, _, found in gradients.on_each_kernel(call, tables, call.on_gpu):
        failures += complaints(label, found, expected, F16)
    assert "linear_backward" in fb.kernels_used(call, call.arrays)
    harness.fail_on(failures, "The model's gradients:")


@pytest.mark.gpu
def test_a_step_gives_the_same_bits_after_a_step_on_other_tokens():
    call = Case(MINI, RAGGED, [MIXED]).call(*MIXED)
    other = Case(MINI, packed([250, 250, 200, 0, 0, 0], 700), [MIXED]).call(*MIXED)
    program, runs = jax.jit(call), []
    for arrays in [jax.device_put(call.arrays), jax.device_put(other.arrays)] * 4:
        runs.append(jax.device_get(program(arrays)))
    for own in (runs[::2], runs[1::2]):
        steady = (name for name in own[0] if "table" not in name)
        assert [n for n in steady if len({run[n].tobytes() for run in own}) > 1] == []
