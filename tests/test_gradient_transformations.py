"""The backward kernels under JAX's transformations, and the derivatives that have no kernel."""

from unittest import mock

import gradients
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from gradients import DROPOUT, Backward, check
from support import F16, F32, Call, int32, normal

import jax_fused_bert as fb
from jax_fused_bert._primitive import lowering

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
every_op = support.cases("op", {op.__name__: op for op in OPS})


def run(backend, function, *args):
    call = Call(function, *args)
    return call.on_gpu() if backend.is_gpu else call.on_cpu()


@pytest.mark.parametrize("mapped", ["everything", "batch", "cotangents"])
@every_op
def test_vmap_of_grad_gives_each_example_its_own(backend, op, mapped):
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

    found, failures = run(backend, each_example, call.arrays, stacked), []
    for index, example in enumerate([call, call.with_arrays(changes)]):
        own = {name: x[index] for name, x in found.items()}
        failures += call.complaints(f"example {index}", own, example.targets())
    support.fail_on(failures, call)


@every_op
def test_grad_of_vmap_under_remat_sums_over_examples(backend, op):
    args, options, batched = arguments(op, F16)
    # Under vmap, examples with one key have one mask. In a batch they do not.
    options = {name: x for name, x in options.items() if name not in DROPOUT}

    def through(op):
        def mapped(**given):
            own = {name: given[name] for name in batched}
            return jax.checkpoint(jax.vmap(lambda own: op(**given | own)))(own)

        return mapped

    check(backend, op, *args, through=through, tables=(), **options)


@every_op
def test_the_pieces_of_a_partitioned_call_on_one_device(backend, op):
    args, options, _ = arguments(op, F16)
    with mock.patch.object(lowering, "_automatic_devices", return_value=4):
        check(backend, op, *args, **options)


def test_jacrev_and_vmap_of_grad_for_beta(backend):
    def sums(beta, x):
        return fb.layer_norm(x, jnp.ones_like(beta), beta).sum((-2, -1))

    def both(beta, x):
        return jax.jacrev(sums)(beta, x), jax.vmap(jax.grad(sums), (None, 0))(beta, x)

    for found in run(backend, both, np.zeros(64, F32), normal(0, (3, 5, 64), F32)):
        np.testing.assert_array_equal(found, np.full((3, 64), 5, F32), strict=True)


@every_op
def test_forward_mode_and_second_derivatives(backend, op):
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
        modes = run(backend, derivatives, call.arrays, direction)
    for mode, found in zip(["forward", "reverse"], modes, strict=True):
        for name, actual in found.items():
            expected = (ahead[name] - behind[name]) / (2 * step)
            bound = 2 * support.random_walk(expected, BATCH * TOKENS + WIDTH)
            failures += support.complaints(f"{mode} mode, {name}", actual, expected, bound)
    support.fail_on(failures, call)
