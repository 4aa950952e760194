"""The model: its numbers, its two calls, its transformations and its checks."""

import dataclasses
import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_array_equal

import jax_fused_bert as fb
from support import harness, models
from support.cases.bert import (
    COLUMNS,
    IDS,
    MASK,
    POSITIONS,
    REAL,
    TOLERANCE,
    TYPES,
    assert_states,
    oracle,
    packed,
)
from support.harness import BF16, F16, F32
from support.models import TINY, relative_errors

MODEL = models.random_model(TINY)
ONE_LAYER = models.random_model(dataclasses.replace(TINY, num_hidden_layers=1))

GARBAGE_IDS = np.where(REAL, IDS, np.resize([-1, 50, 2**31 - 1, -(2**31)], MASK.shape))
GARBAGE_IDS = GARBAGE_IDS.astype(np.int32)


@pytest.fixture(autouse=True)
def _full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@jax.jit
def padded(model, *args, **kwargs):
    return model(*args, **kwargs).last_hidden_state


# Accuracy

SHAPES = {384: (12, 1536), 768: (12, 3072), 1024: (16, 4096), 312: (12, 1200)}
# The sequences' lengths, and the spare rows after them.
BATCHES = {
    "one_token": ([1], 0),
    "query": ([128], 0),
    "short": ([17, 0, 1, 65, 30, 0], 15),
    "mostly_spare": ([3, 130], 3000),
    "long": ([512, 129, 1, 385, 64, 0, 255, *range(2, 50)], 203),
}


@functools.lru_cache(maxsize=1)
def wide_model(width):
    heads, inner = SHAPES[width]
    sizes = {"hidden_size": width, "num_attention_heads": heads, "intermediate_size": inner}
    return models.random_model(fb.BertConfig(vocab_size=1000, num_hidden_layers=2, **sizes))


@functools.lru_cache(maxsize=1)
def wide_case(width, batch):
    lengths, spare = BATCHES[batch]
    cu_seqlens = np.cumsum([0, *lengths])
    rng = np.random.default_rng(1)
    ids, types = (rng.integers(0, limit, cu_seqlens[-1] + spare) for limit in (1000, 2))
    ids[cu_seqlens[-1] :] = types[cu_seqlens[-1] :] = 10**6
    model = models.in_float64(wide_model(width))
    expected = [
        models.plain_bert(model, ids[begin:end], np.arange(end - begin), types[begin:end])
        for begin, end in itertools.pairwise(cu_seqlens)
        if end > begin
    ]
    return (ids, cu_seqlens, types), np.concatenate(expected)


def wide_cases():
    """A GPU picks its kernels by size, so it gets every case. The reference needs only a few."""
    for width, batch, dtype in itertools.product(SHAPES, BATCHES, (F32, F16, BF16)):
        extreme = (width, dtype) == (384, F32) and batch in ("one_token", "mostly_spare")
        marks = () if batch == "short" or extreme else pytest.mark.gpu
        yield pytest.param(width, batch, dtype, marks=marks, id=f"{width}-{batch}-{dtype}")


@pytest.mark.parametrize(("width", "batch", "dtype"), list(wide_cases()))
@pytest.mark.any_device
def test_realistic_widths_match_float64(width, batch, dtype):
    (ids, cu_seqlens, types), expected = wide_case(width, batch)
    model = jax.tree.map(lambda x: x.astype(dtype), wide_model(width))
    states = packed(dataclasses.replace(model, dtype=dtype), ids, cu_seqlens, types)
    assert states.dtype == dtype
    assert_states(states, np.arange(len(ids)) < cu_seqlens[-1], expected)


@pytest.mark.parametrize("name", [models.MINILM, models.BERT_BASE])
@pytest.mark.any_device
def test_real_models_match_transformers(name):
    model = fb.Bert.from_pretrained(models.real_checkpoint(name, needs_float32=True), head=None)
    stored = models.stored(name, "states")
    real = stored["attention_mask"] == 1
    cu_seqlens = np.cumsum([0, *real.sum(1)])
    out = model.packed(stored["input_ids"][real], cu_seqlens, stored["token_type_ids"][real])
    states = np.asarray(out.last_hidden_state)[stored["kept"][real]]
    assert relative_errors(states, stored["states"]).max() < 1e-4


# The two calls


@pytest.mark.any_device
def test_a_padded_batch_may_have_any_mask_and_any_ids_on_padding():
    out = MODEL(GARBAGE_IDS, MASK, np.where(REAL, TYPES, 7))
    assert out.logits is None
    assert_states(out.last_hidden_state, REAL, oracle(MODEL, types=TYPES))


@pytest.mark.any_device
def test_padded_equals_packed():
    (ids, cu_seqlens), (positions, _) = fb.pack(IDS, MASK), fb.pack(POSITIONS, MASK)
    states = fb.unpack(MODEL.packed(ids, cu_seqlens, position_ids=positions)[0], MASK)
    assert_states(states, REAL, oracle(MODEL, positions=POSITIONS))
    assert_states(padded(MODEL, IDS, MASK, position_ids=POSITIONS), REAL, np.asarray(states)[REAL])


@pytest.mark.any_device
def test_without_a_mask_every_token_is_real_and_other_ids_broadcast():
    states = MODEL(IDS, token_type_ids=1, position_ids=COLUMNS[:1] + 2).last_hidden_state
    real = np.ones_like(REAL)
    assert_states(states, real, oracle(MODEL, real=real, types=1 * real, positions=COLUMNS + 2))


@pytest.mark.any_device
def test_one_compilation_serves_any_mask():
    program = padded.lower(MODEL, IDS, MASK).compile()
    for mask in (MASK, 1 - MASK, np.ones_like(MASK), MASK[::-1]):
        assert_states(program(MODEL, IDS, mask), mask == 1, oracle(MODEL, real=mask == 1))
    assert_array_equal(program(MODEL, IDS, 0 * MASK), 0)


@pytest.mark.any_device
def test_groups_of_packed_sequences_whatever_max_seqlen_says():
    lengths = np.array([[6, 0, 4], [1, 2, 3]])
    real = np.arange(6) < lengths[..., None]
    ids, cu_seqlens = fb.pack(IDS[:6].reshape(real.shape), real)
    states = fb.unpack(packed(ONE_LAYER, ids, cu_seqlens, max_seqlen=2), real)
    expected = oracle(ONE_LAYER, IDS[:6], real.reshape(6, 6), 0 * TYPES[:6], COLUMNS[:6])
    assert_states(states, real, expected)


@pytest.mark.parametrize("shape", [(0, 6), (3, 0)])
@pytest.mark.any_device
def test_an_empty_batch(shape):
    ids = np.zeros(shape, np.int32)
    assert ONE_LAYER(ids).last_hidden_state.shape == (*shape, 64)
    assert ONE_LAYER(ids, ids).last_hidden_state.shape == (*shape, 64)
    assert ONE_LAYER.packed(ids.ravel(), [0]).last_hidden_state.shape == (0, 64)


@pytest.mark.any_device
def test_traced_faults_make_only_their_own_sequence_nan():
    ids = np.ones(40, np.int32)
    ids[3] = TINY.vocab_size
    cu_seqlens = np.array([0, 2, 5, 9, 34, 37])  # The fourth has one token too many.
    states = np.asarray(packed(ONE_LAYER, ids, cu_seqlens))
    faulty = np.repeat([False, True, False, True, False, False], [2, 3, 4, 25, 3, 3])
    assert np.isnan(states[faulty]).all()
    assert np.isfinite(states[~faulty]).all()


# Parameters


@pytest.mark.any_device
def test_init():
    init = functools.partial(fb.Bert.init, TINY, dtype=jnp.bfloat16, param_dtype=jnp.float32)
    model = jax.jit(init)(jax.random.key(0, impl="rbg"))
    assert model.dtype == BF16
    assert {leaf.dtype for leaf in jax.tree.leaves(model)} == {F32}
    layers = jax.device_get(model.layers)
    assert layers.up_weight.std() == pytest.approx(TINY.initializer_range, rel=0.05)
    assert abs(np.corrcoef(layers.up_weight.ravel(), layers.down_weight.ravel())[0, 1]) < 0.05
    assert_array_equal(layers.output_gamma, 1)
    assert_array_equal(layers.qkv_bias, 0)


def test_depth_adds_no_arrays():
    config = fb.BertConfig(num_hidden_layers=24)
    deep = jax.eval_shape(lambda: fb.Bert.init(config, jax.random.key(0), jnp.float16))
    assert [leaf.dtype for leaf in jax.tree.leaves(deep)] == [F16] * len(jax.tree.leaves(MODEL))


@pytest.mark.any_device
def test_float32_parameters_compute_in_the_model_s_dtype():
    states = padded(dataclasses.replace(MODEL, dtype=BF16), IDS, MASK)
    assert states.dtype == BF16
    assert_states(states, REAL, oracle(MODEL))


def test_config_is_a_frozen_value():
    config = fb.BertConfig(hidden_size=np.int64(384), layer_norm_eps=np.array(1e-5))
    assert {config: 1}[fb.BertConfig(hidden_size=384, layer_norm_eps=1e-5)] == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.hidden_size = 768


# Transformations


# Left padding, holes, no token at all and no padding.
FEW_IDS, FEW_REAL = GARBAGE_IDS[1:5], REAL[1:5]
COTANGENT = np.random.default_rng(2).standard_normal((4, 6, 64), np.float32)
padded_gradient = jax.jit(jax.grad(lambda *args: (padded(*args) * COTANGENT).sum()))


@functools.cache
def plain_gradient(model):
    def loss(model):
        erf = jax.scipy.special.erf
        return sum(
            (models.plain_bert(model, ids[r], COLUMNS[0][r], 0, jnp, erf) * cotangent[r]).sum()
            for ids, r, cotangent in zip(FEW_IDS, FEW_REAL, COTANGENT, strict=True)
            if r.any()
        )

    return harness.Call(jax.grad(loss), model).on_cpu()


def assert_gradient(actual, model):
    leaves = map(jax.tree.leaves, (jax.device_get(actual), plain_gradient(model)))
    for got, wanted in zip(*leaves, strict=True):
        assert relative_errors(got.ravel(), wanted.ravel()) < TOLERANCE[F32]


@pytest.mark.any_device
def test_gradients_match_plain_jax_despite_garbage_on_padding():
    assert_gradient(padded_gradient(MODEL, FEW_IDS, FEW_REAL), MODEL)


@pytest.mark.any_device
def test_gradients_match_plain_jax_despite_garbage_in_spare_rows():
    ids, positions, cotangent = (
        np.concatenate([x[FEW_REAL], x[~FEW_REAL]]) for x in (FEW_IDS, COLUMNS[:4], COTANGENT)
    )

    def loss(model, ids, cu_seqlens):
        return (packed(model, ids, cu_seqlens, position_ids=positions) * cotangent).sum()

    cu_seqlens = np.cumsum([0, *FEW_REAL.sum(1)])
    assert_gradient(jax.jit(jax.grad(loss))(ONE_LAYER, ids, cu_seqlens), ONE_LAYER)


@pytest.mark.any_device
def test_vmap_over_masks():
    masks = np.stack([REAL, ~REAL])
    states = jax.vmap(padded, (None, None, 0))(ONE_LAYER, IDS, masks)
    assert_states(states, masks, np.concatenate([oracle(ONE_LAYER, real=mask) for mask in masks]))


def cpu_mesh(axis_type):
    return jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu")[:4])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("mask", [MASK, None], ids=["mask", "no_mask"])
def test_a_sharded_batch_is_never_gathered(axis_type, mask):
    sharding = NamedSharding(cpu_mesh(axis_type), PartitionSpec("data"))
    ids = jax.device_put(IDS, sharding)
    program = padded.lower(ONE_LAYER, ids, mask).compile()
    states = program(ONE_LAYER, ids, mask)
    real = np.ones_like(REAL) if mask is None else REAL
    assert_states(states, real, oracle(ONE_LAYER, real=real))
    assert states.sharding.is_equivalent_to(sharding, 3)
    # The attention reference's loops agree on when to stop, through one boolean.
    moved = re.findall(r"(\S+) (?:all-\w+|all-to-all|collective-permute)\S*\(", program.as_text())
    assert set(moved) <= {"pred[]"}


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_gradients_match_plain_jax(axis_type):
    mesh = cpu_mesh(axis_type)
    with jax.set_mesh(mesh):
        batch = jax.device_put((FEW_IDS, FEW_REAL), NamedSharding(mesh, PartitionSpec("data")))
        program = padded_gradient.lower(ONE_LAYER, *batch).compile()
        gradient = program(ONE_LAYER, *batch)
    assert "all-gather" not in program.as_text()
    assert_gradient(gradient, ONE_LAYER)


@pytest.mark.skipif(not fb.list_kernels(), reason="installed without nvcc")
@pytest.mark.parametrize("call", ["padded", "no_mask", "packed"])
def test_the_cuda_program_has_one_call_for_the_layers_and_reads_weights_in_place(call):
    config = fb.BertConfig(num_hidden_layers=3)
    model = jax.eval_shape(lambda: fb.Bert.init(config, jax.random.key(0), jnp.float16))
    traced = {
        "padded": lambda: padded.trace(model, IDS, MASK),
        "no_mask": lambda: padded.trace(model, IDS),
        "packed": lambda: packed.trace(model, IDS.ravel(), np.arange(9) * 5),
    }[call]()
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    targets = re.findall(r"stablehlo\.custom_call @(\S+?)\(", text)
    ops = ["graph", *["unpack"] * (call == "padded")]
    assert targets == [f"jax_fused_bert_{op}" for op in ops]
    assert not re.search(r"stablehlo\.(sort|while|dot_general)", text)
    # Anything but a change of rank would make XLA copy a table or a weight.
    on_parameters = r"stablehlo\.(\w+).*tensor<(?:1x)*(?:3x(?:1x)*(?:768|2304|3072)|30522|512)x"
    assert set(re.findall(on_parameters, text)) <= {"reshape", "custom_call"}


# Bad input


def with_first(array, value):
    array = array.astype(np.int64)
    array.flat[0] = value
    return array


FLAT = IDS.ravel()
BAD_CALLS = [
    (lambda: MODEL(with_first(IDS, 50), MASK), ValueError, "input_ids .* 0 and 49, got 50"),
    (lambda: MODEL(with_first(IDS, 2**32)), ValueError, "input_ids .* got 4294967296"),
    (lambda: MODEL(IDS, MASK, with_first(TYPES, 2)), ValueError, "token_type_ids .* got 2"),
    (lambda: MODEL(IDS, position_ids=COLUMNS - 1), ValueError, "position_ids .* got -1"),
    (lambda: MODEL(IDS.reshape(1, 48)), ValueError, "input_ids must have at most .* 24.* got 48"),
    (lambda: MODEL(FLAT), ValueError, r"input_ids must have shape \[batch, length\], got \(48,\)"),
    (lambda: MODEL(IDS * 1.0), TypeError, "input_ids must be integers"),
    (lambda: MODEL("some text"), TypeError, "input_ids must be integers"),
    (lambda: MODEL(IDS, MASK.T), ValueError, r"attention_mask .* \(8, 6\), got \(6, 8\)"),
    (lambda: MODEL(IDS, (1 - MASK) * -1e9), ValueError, "attention_mask must be 1 on real tokens"),
    (lambda: MODEL(IDS, MASK, TYPES.T), ValueError, "token_type_ids must broadcast"),
    (lambda: MODEL.packed(with_first(FLAT, -1), [0, 5]), ValueError, "input_ids .* got -1"),
    (lambda: MODEL.packed(FLAT, [0, 25]), ValueError, "cu_seqlens must have at most .* got 25"),
    (lambda: MODEL.packed(FLAT, [0, 5, 3]), ValueError, "cu_seqlens must start at 0 and never"),
    (lambda: MODEL.packed(FLAT[:4], [0, 5]), ValueError, "cu_seqlens must end within the 4"),
    (lambda: MODEL.packed(IDS, [[0, 1]] * 3), ValueError, "cu_seqlens .* leading axes"),
    (lambda: MODEL.packed(1, [0, 1]), ValueError, "input_ids must have shape"),
    (lambda: MODEL.packed(FLAT, [0, 5], max_seqlen=5.5), TypeError, "max_seqlen must be an int"),
    (lambda: fb.Bert.init({}, jax.random.key(0)), TypeError, "config must be a BertConfig"),
    (lambda: fb.Bert.init(TINY, jax.random.key(0), jnp.int8), TypeError, "dtype must be float"),
    (lambda: fb.BertConfig(hidden_size=100), ValueError, "multiple of num_attention_heads, 12"),
    (lambda: fb.BertConfig(num_hidden_layers=0), ValueError, "num_hidden_layers must be at least"),
    (lambda: fb.BertConfig(vocab_size="9"), TypeError, "vocab_size must be an int"),
    (lambda: fb.BertConfig(layer_norm_eps=-1), ValueError, "layer_norm_eps must be finite and"),
    (lambda: fb.BertConfig(hidden_act="mish"), ValueError, "hidden_act must be one of .* 'mish'"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
