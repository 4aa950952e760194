"""A fused function gives what the plain one does, however it is transformed."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_fused_bert as fb
from jax_fused_bert import _extension
from support import harness, places
from support.harness import F32, int32, normal
from support.meshes import AUTO, EXPLICIT, mesh_of, run_sharded
from support.places import REFERENCE, TOKENS, WIDTH, assert_agree, rows, weight, with_gradients

X, WEIGHTS, NORM = rows(0, 4), weight(1, 2), harness.norm_parameters(WIDTH)


def block(x, weights, norm):
    """Has views, a residual, and an equation of XLA's between two steps."""
    inner = fb.linear(x, weights[0], norm[1], activation="gelu")
    return fb.layer_norm(jnp.sin(fb.linear(inner, weights[1], residual=x, norm=norm)), *norm)


def jvp(function):
    return lambda *args: jax.jvp(function, args, jax.tree.map(jnp.cos, args))


def scanned(function):
    def over_scales(x, weights, norm):
        def step(x, scale):
            return function(x, scale * weights, norm), None

        return jax.lax.scan(step, x, jnp.array([1, 0.5], x.dtype))[0]

    return over_scales


def over_rows(function):
    return jax.vmap(function, (1, None, None), 1)


def over_weights(function):
    def mapped(x, weights, norm):
        return jax.vmap(function, (None, 0, None))(x, jnp.stack([weights, -weights]), norm)

    return mapped


# From the outside in. None is where `fuse` goes.
FIRST_ORDER = {
    "jit": [None],
    "vmap": [over_rows, None],
    "grad": [with_gradients, None],
    "grad inside": [None, with_gradients],
    "vmap of grad": [lambda f: jax.vmap(f, (0, None, None)), with_gradients, None],
    "grad of vmap over weights": [with_gradients, over_weights, None],
    "checkpoint outside": [with_gradients, jax.checkpoint, None],
    "checkpoint inside": [with_gradients, None, jax.checkpoint],
    "scan outside": [with_gradients, scanned, None],
    "scan inside": [with_gradients, None, scanned],
    "fuse inside": [with_gradients, None, jax.jit, None],
}
# Their derivatives have no kernels.
OTHERS = {
    "jvp": [jvp, None],
    "jvp of grad": [jvp, with_gradients, None],
    "grad of grad": [with_gradients, with_gradients, None],
}


def fused_and_plain(transformations):
    fused = plain = block
    for transform in reversed(transformations):
        fused, plain = (
            (transform(fused), transform(plain)) if transform else (fb.fuse(fused), plain)
        )
    return fused, plain


@places.in_custom_calls
@harness.cases("transformations", FIRST_ORDER)
def test_transformations(place, transformations):
    place.check(*fused_and_plain(transformations), X, WEIGHTS, NORM)


@harness.cases("transformations", OTHERS)
def test_forward_mode_and_second_order(transformations):
    places.STAND_IN.check(*fused_and_plain(transformations), X[0], WEIGHTS, NORM)


@places.on_the_cpu
def test_with_and_without_jit(place):
    fused, plain = fused_and_plain(FIRST_ORDER["grad"])
    expected = REFERENCE.run(plain, X[0], WEIGHTS, NORM)
    with place.entered():
        assert_agree(fused(X[0], WEIGHTS, NORM), expected)
    assert_agree(place.run(fused, X[0], WEIGHTS, NORM), expected)


@harness.cases(
    ("axis_type", "is_manual"),
    {
        "auto": (AUTO, False),
        "explicit": (EXPLICIT, False),
        "shard_map": (AUTO, True),
        "explicit shard_map": (EXPLICIT, True),
    },
)
def test_a_sharded_gradient_only_sums_over_devices(axis_type, is_manual):
    def gradient(function):
        return jax.grad(lambda *args: jnp.sin(function(*args)).sum(), (0, 1, 2))

    mesh, function = mesh_of(axis_type), fb.fuse(block)
    if is_manual:
        function = jax.shard_map(function, in_specs=(P("a"), P(), P()), out_specs=P("a"))
    x = jax.device_put(X, NamedSharding(mesh, P("a")))
    with places.STAND_IN.entered() as calls:
        actual, collectives = run_sharded(mesh, gradient(function), x, WEIGHTS, NORM)
    assert_agree(actual, REFERENCE.run(gradient(block), X, WEIGHTS, NORM))
    assert collectives == {"all-reduce"}
    assert {step["x"] for step in calls} == {(1, 1, TOKENS, WIDTH)}
    assert any("d_x_addend" in step for step in calls) == is_manual


@harness.cases(
    "mapped",
    {
        "vmap": lambda f: jax.vmap(f, (0, None), axis_name="a"),
        "shard_map": lambda f: jax.shard_map(
            f, mesh=mesh_of(AUTO), in_specs=(P("a"), P()), out_specs=P("a")
        ),
    },
)
def test_a_collective_between_steps(mapped):
    def centred(x, weights):
        y = fb.linear(x, weights[0])
        return fb.linear(y - jax.lax.pmean(y, "a") * jax.lax.axis_index("a"), weights[1])

    pair = (with_gradients(mapped(function)) for function in (fb.fuse(centred), centred))
    places.STAND_IN.check(*pair, X, WEIGHTS)


@places.on_the_cpu
def test_export(place):
    fused, plain = fused_and_plain(FIRST_ORDER["grad"])
    ops = "linear", "layer_norm", "linear_backward", "layer_norm_backward"
    targets = map(_extension.target, ops)
    allowed = list(map(jax.export.DisabledSafetyCheck.custom_call, targets))
    with place.entered() as calls:
        export = jax.export.export(jax.jit(fused), platforms=["cpu"], disabled_checks=allowed)
        loaded = jax.export.deserialize(export(X, WEIGHTS, NORM).serialize())
        actual = jax.device_get(loaded.call(X, WEIGHTS, NORM))
    assert calls is None or len(calls) == 6
    assert_agree(actual, REFERENCE.run(plain, X, WEIGHTS, NORM))


def test_custom_derivatives_and_stopped_gradients():
    @jax.custom_vjp
    def reversed_gradient(x):
        return x

    reversed_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))

    def function(x, weights):
        y = jax.nn.relu(reversed_gradient(fb.linear(x, weights[0])))
        return fb.linear(y, jax.lax.stop_gradient(weights[1])), jax.lax.stop_gradient(y)

    places.STAND_IN.check(*map(with_gradients, (fb.fuse(function), function)), X[0], WEIGHTS)


def test_a_side_effect_happens_once(calls):
    seen = []

    @fb.fuse
    def function(x):
        jax.debug.callback(seen.append, y := fb.linear(x, WEIGHTS[0]))
        return fb.linear(y, WEIGHTS[1])

    jax.block_until_ready(jax.jit(function)(X[0]))
    jax.effects_barrier()
    assert_agree(seen, [X[0] @ WEIGHTS[0]])


@places.in_custom_calls
def test_results_that_are_inputs_constants_unused_or_returned_twice(place):
    def function(x, weights, unused):
        y, _ = fb.layer_norm(x, *NORM, return_sum=True)
        fb.linear(y, weights[0])
        z = fb.linear(y, weights[1])
        return {"x": x, "constants": (jnp.ones(3), jnp.float32(2)), "z": [z, z, z[1:3]], "y": y}

    arguments = X[0], WEIGHTS, X[1]
    place.check(fb.fuse(function), function, *arguments)
    place.check(*map(with_gradients, (fb.fuse(function), function)), *arguments)
    (steps,) = places.programs(places.lowered(fb.fuse(function), *arguments))
    assert [step.handler for step in steps] == ["layer_norm", "linear"]


def test_any_arguments_and_no_ops():
    @fb.fuse
    def scaled(x, how, *, by):
        """Its own text."""
        return (x * by if how == "times" else x / by), None

    assert (scaled.__name__, scaled.__doc__) == ("scaled", "Its own text.")
    assert jax.jit(lambda x: scaled(x, "times", by=x))(3.0) == (9, None)
    assert jax.grad(lambda x: scaled(x, "over", by=2)[0])(3.0) == 0.5
    assert fb.fuse(lambda: None)() is None
    with pytest.raises(TypeError, match="fuse: function must be callable, got int"):
        fb.fuse(3)


# Functions of an input and of a step's result, and the number of custom calls that they make.
USES = {
    "input": (lambda x, y: fb.linear(y, x[:8].T), 1),
    "residual": (lambda x, y: fb.layer_norm(x[:8], x[0], x[1], residual=y[8:16]), 1),
    "input that XLA copies": (lambda x, y: fb.linear(y[::2], x[:8].T), 2),
    "weight": (lambda x, y: fb.linear(x[:, :TOKENS], y), 2),
    "bias": (lambda x, y: fb.layer_norm(x, x[0], x[1], bias=y[2]), 2),
    "gamma": (lambda x, y: fb.layer_norm(x, y[2], x[1]), 2),
    "table": (lambda x, y: fb.embedding_layer_norm([y], [int32([3, 0])], x[0], x[1]), 2),
    "count": (
        lambda x, y: fb.layer_norm(x, x[0], x[1], token_count=9 + (y[0, 0] > 0))[:9],
        2,
    ),
}


def after_a_norm(use):
    return lambda x: use(x, fb.layer_norm(x, *NORM))


@places.in_custom_calls
@harness.cases(("use", "count"), USES)
def test_only_activations_pass_within_a_custom_call(place, use, count):
    """A kernel may read its other operands before the one in front of it has ended."""
    function = after_a_norm(use)
    assert len(places.programs(places.lowered(fb.fuse(function), X[0]))) == count
    place.check(fb.fuse(function), function, X[0])


@harness.cases(
    ("use", "count"),
    {
        "of the result": (lambda x, y, q: fb.layer_norm(q, *NORM, out_scale=y[0, 0]), 2),
        "of the input": (lambda x, y, q: fb.layer_norm(fb.Quantized(q.values, y[0, 0]), *NORM), 2),
        "of each row": (lambda x, y, q: fb.layer_norm(q, *NORM), 1),
    },
)
def test_only_the_scales_of_rows_pass_within_a_custom_call(use, count):
    def function(x):
        q, y = fb.layer_norm(x, *NORM, out_dtype=jnp.int8, return_unquantized=True)
        return use(x, y, q)

    assert len(places.programs(places.lowered(fb.fuse(function), X[0]))) == count


def test_an_op_with_no_kernel_runs_between_custom_calls(backend):
    def function(x):
        qkv = fb.layer_norm(x, x[0], x[1]).reshape(4, 3, 1, 136)
        return fb.layer_norm(fb.packed_attention(qkv, int32([0, 4]))[:, 0], x[2, :136], x[3, :136])

    x = normal(0, (4, 408), F32)
    with pytest.warns(fb.FallbackWarning) as caught:
        handlers, _ = harness.custom_calls(fb.fuse(function), x)
        (places.KERNELS if backend.is_gpu else REFERENCE).check(fb.fuse(function), function, x)
    assert any("packed_attention" in str(warning.message) for warning in caught)
    assert handlers == ["layer_norm"] * 2 * bool(fb.list_kernels())
