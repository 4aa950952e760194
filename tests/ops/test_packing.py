"""pack and unpack."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_array_equal

import jax_fused_bert as fb

# Right padding, left padding, holes, no token at all, and no padding.
MASK = np.array([[1, 1, 0, 0], [0, 0, 0, 1], [1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1]], np.int32)
REAL = MASK == 1
X = np.arange(1, 61, dtype=np.float32).reshape(5, 4, 3)
jitted_pack = jax.jit(fb.pack, static_argnames="size")


@pytest.mark.parametrize("pack", [fb.pack, jitted_pack], ids=["eager", "jit"])
@pytest.mark.parametrize("size", [None, 9, 11, 32])
@pytest.mark.any_device
def test_pack_keeps_the_order_and_zeroes_spare_rows(pack, size):
    packed, cu_seqlens = pack(np.where(REAL[..., None], X, np.nan), MASK, size=size)
    assert packed.shape == (size or 20, 3)
    assert_array_equal(packed[:9], X[REAL])
    assert_array_equal(packed[9:], 0)
    assert_array_equal(cu_seqlens, np.array([0, 2, 3, 5, 5, 9], np.int32), strict=True)


@pytest.mark.parametrize("size", [9, 20, 32])
@pytest.mark.any_device
def test_unpack_ignores_spare_rows(size):
    packed = np.full((size, 3), np.nan, np.float32)
    packed[:9] = X[REAL]
    assert_array_equal(jax.jit(fb.unpack)(packed, MASK), X * MASK[..., None])


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, jnp.bfloat16])
@pytest.mark.any_device
def test_round_trip_keeps_the_dtype(dtype):
    x = (X[..., 0] * MASK).astype(dtype)
    assert_array_equal(fb.unpack(fb.pack(x, REAL)[0], REAL), x, strict=True)


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (2, 3), (1, 1)])
@pytest.mark.parametrize("size", [None, 0, 2])
@pytest.mark.any_device
def test_no_tokens(shape, size):
    mask = np.zeros(shape, bool)
    packed, cu_seqlens = fb.pack(np.ones((*shape, 2), np.float32), mask, size=size)
    assert_array_equal(packed, np.zeros((mask.size if size is None else size, 2)))
    assert_array_equal(cu_seqlens, np.zeros(shape[0] + 1))
    assert_array_equal(fb.unpack(packed, mask), np.zeros((*shape, 2)))


@pytest.mark.any_device
def test_a_large_random_mask():
    mask = np.random.default_rng(0).random((300, 257)) < 0.3
    x = np.arange(mask.size, dtype=np.int32).reshape(mask.shape)
    packed, cu_seqlens = fb.pack(x, mask)
    assert_array_equal(np.asarray(packed)[: mask.sum()], x[mask])
    assert_array_equal(np.diff(cu_seqlens), mask.sum(1))
    assert_array_equal(fb.unpack(packed, mask), x * mask)


def test_overflow_is_an_error_when_the_mask_is_concrete():
    with pytest.raises(ValueError, match="size must hold the 9 tokens of mask, got 8"):
        fb.pack(X, MASK, size=8)
    with pytest.raises(ValueError, match="packed must hold the 9 tokens of mask, got 8"):
        fb.unpack(np.ones(8), MASK)


@pytest.mark.any_device
def test_overflow_shows_when_the_mask_is_traced():
    packed, cu_seqlens = jitted_pack(X, MASK, size=8)
    assert np.isnan(packed).all()
    assert cu_seqlens[-1] == 9
    assert_array_equal(jitted_pack(MASK, MASK, size=8)[0], np.iinfo(np.int32).min)
    for size in (0, 8):
        unpacked = np.asarray(jax.jit(fb.unpack)(np.ones(size), MASK))
        assert_array_equal(unpacked[REAL], [1] * size + [np.nan] * (9 - size))
        assert_array_equal(unpacked[~REAL], 0)


@pytest.mark.any_device
def test_gradients_move_the_other_way():
    cotangent = np.full((20, 3), np.nan, np.float32)
    cotangent[:9] = X[REAL]
    (d_x,) = jax.vjp(lambda x: fb.pack(x, MASK)[0], X)[1](cotangent)
    assert_array_equal(d_x, X * MASK[..., None])
    padded = np.where(REAL[..., None], X, np.nan)
    (d_packed,) = jax.vjp(lambda packed: fb.unpack(packed, MASK), cotangent)[1](padded)
    assert_array_equal(d_packed, np.nan_to_num(cotangent))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.any_device
def test_wide_rows_of_floats_move_in_the_kernel_both_ways(dtype):
    x = np.random.default_rng(0).standard_normal((5, 4, 3, 23)).astype(dtype)
    real = REAL[..., None, None]

    def round_trip(x):
        packed, _ = fb.pack(x, MASK, size=11)
        return packed, fb.unpack(packed, MASK)

    (packed, back), pull = jax.vjp(round_trip, np.where(real, x, np.nan))
    assert list(fb.kernels_used(round_trip, x)) == ["unpack"]
    assert_array_equal(packed, np.concatenate([x[REAL], np.zeros((2, 3, 23))]))
    assert_array_equal(back, x * real)
    assert_array_equal(pull((packed, np.where(real, x, np.nan)))[0], 2 * x * real)
    assert np.isnan(jitted_pack(x, MASK, size=8)[0]).all()
    for size in (0, 8):
        missing = np.isnan(jax.jit(fb.unpack)(packed[:size], MASK))
        assert_array_equal(missing.all((2, 3)), REAL & (REAL.cumsum().reshape(5, 4) > size))


def test_sharded_features_stay_sharded():
    mesh = jax.make_mesh((4,), ("model",), (AxisType.Explicit,), devices=jax.devices("cpu")[:4])
    x = np.tile(X, 64)
    sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec(None, None, "model")))
    with jax.set_mesh(mesh):
        back = fb.unpack(fb.pack(sharded, MASK)[0], MASK)
    assert back.sharding == sharded.sharding
    assert_array_equal(back, x * MASK[..., None])


@pytest.mark.parametrize("width", [3, 96])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_groups_are_packed_apart_and_on_their_own_devices(axis_type, width):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu")[:4])
    x, mask = np.stack([X + i for i in range(4)]), np.stack([MASK, 1 - MASK, MASK[::-1], 0 * MASK])
    x = np.tile(x, width // 3)
    sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec("data")))

    def round_trip(x, mask):
        packed, cu_seqlens = fb.pack(x, mask)
        return cu_seqlens, fb.unpack(packed, mask)

    program = jax.jit(round_trip).lower(sharded, mask).compile()
    cu_seqlens, unpacked = program(sharded, mask)
    assert_array_equal(np.diff(np.asarray(cu_seqlens)), mask.sum(-1))
    assert_array_equal(unpacked, x * mask[..., None])
    assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", program.as_text())


def test_explicitly_sharded_tokens_are_refused():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu")[:4])
    x = jax.device_put(X[:4], NamedSharding(mesh, PartitionSpec("data")))
    with pytest.raises(ValueError, match="tokens of x must not be sharded"):
        fb.pack(x, MASK[:4])


def test_the_gpu_program_neither_sorts_nor_loops():
    traced = jax.jit(lambda x, mask: fb.unpack(fb.pack(x, mask)[0], mask)).trace(X, MASK)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.gather" in text
    assert not re.search(r"stablehlo\.(sort|while)", text)


@pytest.mark.parametrize("sequences", [1, 2, 3, 4, 5, 8, 9, 100])
@pytest.mark.any_device
def test_positions_restart_in_each_sequence(sequences):
    lengths = np.random.default_rng(sequences).integers(0, 4, (6, sequences))
    cu_seqlens = np.pad(lengths.cumsum(1), [(0, 0), (1, 0)])
    positions = jax.jit(fb.packed_positions, static_argnums=1)(cu_seqlens, 3 * sequences)
    for row, group in zip(np.asarray(positions), lengths, strict=True):
        assert_array_equal(row[: group.sum()], np.concatenate([np.arange(n) for n in group]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fb.pack(X, MASK[0]), ValueError, r"mask must have shape \[..., batch, length\]"),
        (lambda: fb.pack(X, MASK.T), ValueError, r"x must start with .* \(4, 5\), got \(5, 4, 3\)"),
        (lambda: fb.pack(X, (1 - MASK) * -1e4), ValueError, "mask must be 1 .* got -10000"),
        (lambda: fb.pack(X, MASK, size=-1), ValueError, "size must not be negative"),
        (lambda: fb.pack(X, MASK, size=9.0), TypeError, "size must be an int"),
        (lambda: fb.pack("text", MASK), TypeError, "x must be an array"),
        (lambda: fb.packed_positions([0, 5], 4), ValueError, "must end within the 4 tokens"),
        (lambda: fb.packed_positions([0, 2], 4.0), TypeError, "tokens must be an int"),
        (lambda: fb.unpack(1.0, MASK), ValueError, "packed must have shape"),
        (lambda: fb.unpack(X, MASK[None]), ValueError, r"leading axes of mask, \(1,\)"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
