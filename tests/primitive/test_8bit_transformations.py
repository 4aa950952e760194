"""The 8-bit ops under vmap, sharding and differentiation."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_fused_bert as fb
from support import harness, oracles, stand_in
from support.eight_bits import float32_slack, quantized, rounding_complaints, uneven
from support.harness import F16, F32, FP8, INT8, Call, int32, normal

WIDTH = 64
NORM = harness.norm_parameters(WIDTH)
WEIGHT = quantized(uneven(1, (WIDTH, WIDTH), F16, 0, 1 / 8), axis=0)
ROWS = quantized(uneven(0, (4, 6, WIDTH), F16))
# Equal scores leave no weight in doubt.
QKV = quantized(normal(0, (4, 6, 3, 1, WIDTH), F16) * np.array([0, 1, 1], F16)[:, None, None])
QKV = dataclasses.replace(QKV, scale=np.array([0.01, 0.02, 0.03, 0.015], F32))
ROTATED = {"out_dtype": INT8, "rotate": True}

# A function, its operand with a batch axis, and its answer before rounding.
BATCHED = {
    "quantize": (
        lambda x: fb.quantize(x, INT8, rotate=True),
        oracles.wide(ROWS).astype(F32),
        oracles.wide(ROWS),
    ),
    "linear": (
        lambda x: fb.linear(x, WEIGHT, norm=NORM, **ROTATED),
        ROWS,
        oracles.linear(ROWS, WEIGHT, norm=NORM),
    ),
    "layer_norm": (
        lambda x: fb.layer_norm(x, *NORM, residual=x, out_dtype=FP8),
        ROWS,
        oracles.layer_norm(ROWS, *NORM, residual=ROWS),
    ),
    "packed_attention": (
        lambda qkv: fb.packed_attention(qkv, int32([0, 2, 5]), out_scale=0.02),
        QKV,
        oracles.packed_attention(QKV, [0, 2, 5]),
    ),
}
every_op = harness.cases(("function", "x", "answer"), BATCHED)
every_axis_type = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)


def assert_rounds(actual, answer, on_kernels=False):
    actual = jax.device_get(actual)
    assert actual.shape == answer.shape
    if actual.scale.ndim == 1:  # vmap gives each example a copy of a static scale.
        (scale,) = set(actual.scale)
        actual = dataclasses.replace(actual, scale=scale)
    slack = float32_slack(answer, 2 * WIDTH if on_kernels else None)
    harness.fail_on(rounding_complaints("result", actual, answer, slack, on_kernels), actual.shape)


@every_op
@pytest.mark.any_device
def test_vmap(function, x, answer):
    assert_rounds(jax.jit(jax.vmap(function))(x), answer, jax.default_backend() == "gpu")


@pytest.mark.any_device
def test_vmap_over_weights_and_static_scales():
    weights = quantized(uneven(1, (3, WIDTH, WIDTH), F16, 1, 1 / 8), axis=1)
    scales = np.array([0.01, 0.02, 0.04], F32)
    mapped = jax.vmap(lambda weight, scale: fb.linear(ROWS, weight, out_scale=scale))
    actual = jax.device_get(jax.jit(mapped)(weights, scales))
    np.testing.assert_array_equal(actual.scale, scales)
    for i, weight in enumerate(oracles.wide(weights)):
        example = dataclasses.replace(actual, values=actual.values[i], scale=scales[i])
        assert_rounds(example, oracles.linear(ROWS, weight), jax.default_backend() == "gpu")


def run_sharded(function, x, axis_type):
    """Runs with the batch on four CPU devices, which must not send each other any of it."""
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    sharding = NamedSharding(mesh, PartitionSpec("data"))
    with jax.set_mesh(mesh):
        x = jax.device_put(x, sharding)
        program = jax.jit(function).lower(x).compile()
        actual = jax.block_until_ready(program(x))
    assert not any(x in program.as_text() for x in ("all-gather", "all-to-all", "-permute"))
    assert actual.values.sharding.is_equivalent_to(sharding, actual.ndim)
    return actual


@every_axis_type
@every_op
def test_a_sharded_batch(function, x, answer, axis_type):
    assert_rounds(run_sharded(function, x, axis_type), answer)


@every_axis_type
def test_each_device_s_custom_call_gets_only_its_own_rows_and_scales(axis_type):
    function, x, answer = BATCHED["linear"]
    with stand_in.enabled() as calls:
        assert_rounds(run_sharded(function, x, axis_type), answer)
    shapes = [(call["x"], call["x_scale"], call["row_scales"]) for call in calls]
    assert shapes == [((1, 1, 6, WIDTH), (1, 1, 6), (1, 1, 6))] * 4


FLOATS, ONE = normal(0, (6, WIDTH), F32), np.array(1, F32)
WHOLE = quantized(normal(0, (1, 6, 3, 1, WIDTH), F32), axis=None)
PART = quantized(normal(0, (6, 1, WIDTH), F32), axis=None)


@harness.cases(
    "call",
    {
        "quantize": Call(fb.quantize, FLOATS, FP8),
        "quantize wide rows": Call(fb.quantize, np.tile(FLOATS, 8), INT8),
        "linear": Call(fb.linear, ROWS, WEIGHT, NORM[1]),
        "linear to 8 bits": Call(fb.linear, FLOATS, FLOATS.T, out_dtype=INT8),
        "gemm": Call(fb.gemm, ROWS, WEIGHT, alpha=ONE),
        "layer_norm": Call(fb.layer_norm, ROWS, *NORM),
        "layer_norm to 8 bits": Call(fb.layer_norm, FLOATS, *NORM, out_dtype=FP8, out_scale=1),
        "embedding": Call(fb.embedding_layer_norm, [FLOATS], [int32([1])], *NORM, out_dtype=INT8),
        "packed_attention": Call(fb.packed_attention, WHOLE, int32([0, 6])),
        "padded_attention": Call(fb.padded_attention, WHOLE),
        "dot_product_attention": Call(fb.dot_product_attention, PART, PART, PART),
        "attention to 8 bits": Call(fb.dot_product_attention, *[FLOATS[None]] * 3, out_dtype=FP8),
    },
)
def test_a_gradient_is_refused(call):
    floats = {i: call.arrays[i] for i in call.floating}

    def loss(floats):
        return fb.dequantize(call(call.arrays | floats), F32).sum()

    message = r"(quantize|linear|gemm|layer_norm|attention) has no gradient in 8 bits"
    for derivative in (jax.grad(loss), lambda x: jax.jvp(jax.jit(loss), (x,), (x,))):
        with pytest.raises(TypeError, match=message):
            jax.eval_shape(derivative, floats)


@pytest.mark.any_device
def test_a_gradient_may_pass_beside_an_8_bit_op():
    def loss(x):
        frozen = fb.quantize(jax.lax.stop_gradient(x), INT8)
        return (x * fb.dequantize(frozen)).sum() + jnp.sum(fb.linear(frozen, WEIGHT))

    harness.assert_close(jax.jit(jax.grad(loss))(FLOATS), oracles.wide(quantized(FLOATS)))
