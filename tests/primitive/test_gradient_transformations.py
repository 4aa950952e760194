"""The backward kernels under JAX's transformations, and the derivatives that have no kernel."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_fused_bert as fb
from jax_fused_bert._primitive import lowering
from support import gradients, harness
from support.gradients import DROPOUT, Backward, check
from support.harness import F16, F32, Call, int32, normal
from support.meshes import AUTO, EXPLICIT, mesh_of, run_sharded

BATCH, TOKENS, WIDTH = 4, 21, 128


def arguments(op, dtype, seed=0):
    """A typical call, with dropout if the op has it, and the names of what has a batch axis."""
    seeds = iter(range(10 * seed, 10 * seed + 10))

    def draw(*shape, dtype=dtype, scale=1.0):
        return normal(next(seeds), shape, dtype, scale)

    def rows(*shape):
        return draw(BATCH, TOKENS, *shape)

    norm = 1 + draw(WIDTH, dtype=F32, scale=0.25), draw(WIDTH, dtype=F32)
    counts = np.roll(int32([21, 9, 17, 20]), seed)
    dropout = DROPOUT | {"dropout_key": gradients.KEY + seed}
    match op:
        case fb.layer_norm:
            extras = {"bias": draw(WIDTH, dtype=F32), "residual": rows(WIDTH), "return_sum": True}
            return (rows(WIDTH), *norm), extras | dropout, ["x", "residual"]
        case fb.embedding_layer_norm:
            rng = np.random.default_rng(seed)
            ids = [rng.integers(height, size=(BATCH, TOKENS), dtype=np.int32) for height in (90, 2)]
            return ([draw(90, WIDTH), draw(2, WIDTH)], ids, *norm), dropout, ["ids"]
        case fb.linear:
            args = rows(64), draw(64, WIDTH, scale=1 / 8), draw(WIDTH, dtype=F32)
            extras = {"activation": "gelu", "residual": rows(WIDTH), "norm": norm}
            return args, extras, ["x", "residual"]
        case fb.packed_attention:
            args = rows(3, 2, 64), np.stack([0 * counts, counts // 3, counts], -1)
            return args, {"relative_bias": draw(2, 17, dtype=F32)} | dropout, ["qkv", "cu_seqlens"]
        case fb.dot_product_attention:
            args = rows(2, 64), rows(2, 64), rows(2, 64), draw(2, TOKENS, TOKENS, dtype=F32)
            batched = ["query", "key", "value", "key_value_seq_lengths"]
            return args, {"key_value_seq_lengths": counts} | dropout, batched


def typical(op, dtype=F16, seed=0):
    args, options, _ = arguments(op, dtype, seed)
    return Backward(op, *args, **options)


OPS = (
    fb.layer_norm,
    fb.embedding_layer_norm,
    fb.linear,
    fb.packed_attention,
    fb.dot_product_attention,
)
every_op = harness.cases("op", {op.__name__: op for op in OPS})


@pytest.fixture(params=["reference", "stand_in", pytest.param("kernels", marks=pytest.mark.gpu)])
def place(request):
    """The back ends, and the CPU once more with its ops going through their custom calls."""
    if request.param == "stand_in":
        request.getfixturevalue("calls")
    return harness.Backend(is_gpu=request.param == "kernels")


def run(place, function, *args):
    call = Call(function, *args)
    return call.on_gpu() if place.is_gpu else call.on_cpu()


@pytest.mark.parametrize("mapped", ["everything", "batch", "cotangents"])
@every_op
def test_vmap_of_grad_gives_each_example_its_own(place, op, mapped):
    call, other = typical(op), typical(op, seed=1)
    batched = arguments(op, F16)[2]
    chosen = {
        "everything": list(call.arrays),
        "batch": [i for i, name in enumerate(call.names) if name.split("[")[0] in batched],
        "cotangents": call.cotangents,  # As jacrev does.
    }[mapped]
    changes = {i: -x if i in call.cotangents else x for i, x in other.arrays.items() if i in chosen}
    stacked = {i: np.stack([call.arrays[i], x]) for i, x in changes.items()}

    def each_example(arrays, stacked):
        return jax.vmap(lambda own: call(arrays | own))(stacked)

    found, failures = run(place, each_example, call.arrays, stacked), []
    for index, example in enumerate([call, call.with_arrays(changes)]):
        own = {name: x[index] for name, x in found.items()}
        failures += call.complaints(f"example {index}", own, example.targets())
    harness.fail_on(failures, call)


@every_op
def test_grad_of_vmap_under_remat_sums_over_examples(place, op):
    args, options, batched = arguments(op, F16)
    # Under vmap, examples with one key have one mask. In a batch they do not.
    options = {name: x for name, x in options.items() if name not in DROPOUT}

    def through(op):
        def mapped(**given):
            own = {name: given[name] for name in batched}
            return jax.checkpoint(jax.vmap(lambda own: op(**given | own)))(own)

        return mapped

    check(place, op, *args, through=through, tables=(), **options)


@every_op
def test_the_pieces_of_a_partitioned_call_on_one_device(place, op):
    args, options, _ = arguments(op, F16)
    with mock.patch.object(lowering, "automatic_devices", return_value=4):
        check(place, op, *args, **options)


@harness.cases("axis_types", {"auto": [AUTO], "explicit": [EXPLICIT], "half": [AUTO, AUTO]})
@every_op
def test_shards_have_one_device_s_masks_and_only_sum(calls, op, axis_types):
    call, batched, mesh = typical(op), arguments(op, F16)[2], mesh_of(*axis_types)
    rows = [i for i, name in enumerate(call.names) if name.split("[")[0] in batched]
    arrays = {
        i: jax.device_put(x, NamedSharding(mesh, P("a") if i in [*rows, *call.cotangents] else P()))
        for i, x in call.arrays.items()
    }
    found, collectives = run_sharded(mesh, call, arrays)
    harness.fail_on(call.complaints("sharded", jax.device_get(found), call.targets()), call)
    assert collectives == {"all-reduce"}
    assert sum("d_out" in buffers for buffers in calls) == 4


@harness.cases(
    "call",
    {
        "shared rows": lambda x, norm: (fb.layer_norm, (x[:, 0], *norm), {"residual": x[0, 0]}),
        "few shared rows": lambda x, norm: (
            fb.layer_norm,
            (x[:, 0, :5], *norm),
            {"residual": x[0, 0, :5]},
        ),
        "shared keys": lambda x, _: (
            fb.dot_product_attention,
            (x, x[0], x[:1], x[:, :1, :1, :3]),
            {},
        ),
        "shared qkv": lambda x, _: (
            fb.packed_attention,
            ((x[0],) * 3, int32([[0, 1, 3], [0, 2, 2], [0, 0, 3], [0, 3, 3]])),
            {},
        ),
        "sequence major": lambda x, _: (
            fb.padded_attention,
            (x.reshape(2, 8, 4, 3, 4, 8),),
            {"layout": "SB3NH"},
        ),
    },
)
@pytest.mark.parametrize("devices", [1, 2])
def test_operands_that_groups_share_get_their_sum(calls, call, devices):
    op, args, options = call(normal(0, (4, 3, 64, 8), F32), harness.norm_parameters(8))
    with mock.patch.object(lowering, "automatic_devices", return_value=devices):
        check(harness.REFERENCE, op, *args, **options, **DROPOUT)
    assert "d_out" in calls[-1]


def test_jacrev_and_vmap_of_grad_for_beta(place):
    def sums(beta, x):
        return fb.layer_norm(x, jnp.ones_like(beta), beta).sum((-2, -1))

    def both(beta, x):
        return jax.jacrev(sums)(beta, x), jax.vmap(jax.grad(sums), (None, 0))(beta, x)

    for found in run(place, both, np.zeros(64, F32), normal(0, (3, 5, 64), F32)):
        np.testing.assert_array_equal(found, np.full((3, 64), 5, F32), strict=True)


@every_op
def test_forward_mode_and_second_derivatives(place, op):
    call, step = typical(op, F32), 1e-6
    direction = {i: normal(50 + i, call.arrays[i].shape, F32, 0.1) for i in call.wrt}

    def derivatives(arrays, direction):
        def first(varied):
            return call(arrays | varied)

        def along(varied):
            found = first(varied)
            return sum((found[f"d {call.names[i]}"] * x).sum() for i, x in direction.items())

        varied = {i: arrays[i] for i in direction}
        forward = jax.jvp(first, (varied,), (direction,))[1]
        # Second derivatives commute, so reverse mode gives what forward mode does.
        reverse = {} if op is fb.packed_attention else jax.grad(along)(varied)
        return forward, {f"d {call.names[i]}": x for i, x in reverse.items()}

    ahead, behind = (
        call.with_arrays({i: call.arrays[i] + np.float64(h) * x for i, x in direction.items()})
        for h in (step, -step)
    )
    ahead, behind, failures = ahead.oracle(), behind.oracle(), []
    with jax.default_matmul_precision("highest"):
        modes = run(place, derivatives, call.arrays, direction)
    for mode, found in zip(["forward", "reverse"], modes, strict=True):
        for name, actual in found.items():
            expected = (ahead[name] - behind[name]) / (2 * step)
            bound = 2 * harness.random_walk(expected, BATCH * TOKENS + WIDTH)
            failures += harness.complaints(f"{mode} mode, {name}", actual, expected, bound)
    harness.fail_on(failures, call)
