"""Every op under JAX's transformations, against loops and finite differences of the oracles."""

import collections
import functools
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_fused_bert as fb
from jax_fused_bert import _extension
from jax_fused_bert._primitive import lowering
from jax_fused_bert.ops.products.routes import Product
from support import harness
from support.harness import BF16, F16, F32, assert_close, custom_calls, int32
from support.meshes import AUTO, EXPLICIT, mesh_of, run_sharded
from support.subjects import ALIGNED, SUBJECTS, TINY, Sizes

every_op = harness.cases("subject", SUBJECTS)


class Path(NamedTuple):
    """One of the ways that an op runs, and the operands that suit it."""

    name: str
    sizes: Sizes = TINY
    dtype: np.dtype = F32

    def operands(self, subject, **options):
        return subject.operands(sizes=self.sizes, dtype=self.dtype, **options)

    def check(self, subject, actual, by_hand):
        """Holds `actual` to the tolerance rule. `by_hand(op)` gives it with no transformation."""
        actual, expected = np.asarray(actual), by_hand(subject.oracle)
        assert (actual.shape, actual.dtype) == (expected.shape, self.dtype)
        if self.name != "kernels":
            return assert_close(actual, expected)
        with harness.on_cpu():
            reference = np.asarray(by_hand(jax.jit(subject)))
        bound = harness.kernel_bound(reference, expected, sum_length=3 * self.sizes.width)
        assert not list(harness.complaints("kernels", actual, expected, bound))


KERNELS = Path("kernels", ALIGNED, BF16)
CPU_PATHS = [Path("reference"), Path("stand_in")]


def on_paths(*paths):
    params = [
        pytest.param(path, id=f"{path.name}-{path.dtype}", marks=marks)
        for path in paths
        for marks in [[pytest.mark.gpu] * (path.name == "kernels")]
    ]
    return pytest.mark.parametrize("path", params, indirect=True)


every_path = on_paths(*CPU_PATHS, KERNELS)


@pytest.fixture
def path(request):
    path = request.param
    if path.name == "stand_in":
        request.getfixturevalue("calls")
    elif path.name == "kernels" and path.dtype == BF16 and not harness.kernel_names("gemm", BF16):
        path = path._replace(dtype=F16)  # Turing has no bfloat16.
    with jax.default_matmul_precision("highest"):
        yield path


def stack(examples, axis=0):
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *examples)


def pick(operands, names):
    return {name: operands[name] for name in names}


def mapped_over(subject, names):
    """`subject` under vmap, as a function of operands of which only those named are stacked."""
    return jax.vmap(subject, ({name: 0 if name in names else None for name in subject.operands()},))


# Forward transformations


@every_path
@every_op
def test_eager_and_jit(path, subject):
    operands = path.operands(subject)
    for function in (subject, jax.jit(subject)):
        path.check(subject, function(operands), lambda op: op(operands))


@every_path
@every_op
def test_vmap_over_any_operands(path, subject):
    examples = [path.operands(subject, seed=seed) for seed in range(3)]
    subsets = subject.subsets
    if path.name != "stand_in" and subject is SUBJECTS["fused_layer"]:
        # Its reference is slow to compile, so one operand of each kind must do.
        subsets = [("cu_seqlens",), ("up_weight",), ("output_gamma",), subsets[-1]]

    @jax.jit
    def each_subset(first, stacked):
        return [mapped_over(subject, names)(first | pick(stacked, names)) for names in subsets]

    for names, actual in zip(subsets, each_subset(examples[0], stack(examples)), strict=True):
        mixed = [examples[0] | pick(example, names) for example in examples]
        path.check(subject, actual, lambda op, mixed=mixed: stack(map(op, mixed)))


@on_paths(Path("stand_in"), KERNELS)
@every_op
def test_vmap_over_axis_1(path, subject):
    examples = [path.operands(subject, seed=seed) for seed in range(3)]
    axes = {name: min(array.ndim, 1) for name, array in examples[0].items()}
    stacked = {name: np.stack([x[name] for x in examples], axis) for name, axis in axes.items()}
    actual = jax.jit(jax.vmap(subject, (axes,), out_axes=1))(stacked)
    path.check(subject, actual, lambda op: stack(map(op, examples), axis=1))


@every_path
@every_op
def test_nested_vmap_over_different_operands(path, subject):
    examples = [path.operands(subject, seed=seed) for seed in range(3)]
    first, *_, last = examples[0]
    inner, outer = [pick(x, [first]) for x in examples], [pick(x, [last]) for x in examples[1:]]

    @jax.jit
    def nested(operands, inner, outer):
        return jax.vmap(lambda b: jax.vmap(lambda a: subject(operands | a | b))(inner))(outer)

    path.check(
        subject,
        nested(examples[0], stack(inner), stack(outer)),
        lambda op: stack([stack([op(examples[0] | a | b) for a in inner]) for b in outer]),
    )


@on_paths(Path("stand_in"), KERNELS)
@every_op
def test_scan(path, subject):
    examples = [path.operands(subject, seed=seed) for seed in range(3)]
    _, actual = jax.lax.scan(lambda _, operands: (None, subject(operands)), None, stack(examples))
    path.check(subject, actual, lambda op: stack(map(op, examples)))


@on_paths(Path("stand_in"), KERNELS, KERNELS._replace(dtype=F32))
@every_op
def test_the_pieces_of_a_partitioned_call_on_one_device(path, subject):
    operands = path.operands(subject, batch=8)
    examples = [path.operands(subject, seed=seed) for seed in range(2)]
    program = jax.jit(lambda operands, stacked: (subject(operands), jax.vmap(subject)(stacked)))
    with (
        mock.patch.object(lowering, "automatic_devices", return_value=4),
        mock.patch.object(Product, "why_xla", return_value=""),
    ):
        lowered = program.lower(operands, stack(examples))
    assert lowered.as_text().count("num_batch_dims") == 2 * len(subject.handlers)
    shared, separate = lowered.compile()(operands, stack(examples))
    path.check(subject, shared, lambda op: op(operands))
    path.check(subject, separate, lambda op: stack(map(op, examples)))


@every_op
def test_vmap_copies_no_shared_operand(calls, subject):
    operands = subject.operands()
    stacked = pick(stack([operands] * 3), subject.batched)
    jax.block_until_ready(jax.jit(mapped_over(subject, stacked))(operands | stacked))
    jax.block_until_ready(jax.jit(subject)(operands))
    steps = len(subject.handlers)
    growth = collections.Counter(
        np.prod(mapped[name]) // np.prod(alone[name])
        for mapped, alone in zip(calls[:steps], calls[steps:], strict=True)
        for name in alone
    )
    assert growth.keys() <= {1, 3}
    assert growth[1] == len(operands) - len(stacked)


# Derivatives. They run in float64, where finite differences are good to six digits and more.


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


class Loss:
    """A scalar function of a call's floating-point operands, and its derivatives by the oracle."""

    def __init__(self, subject, **options):
        self.subject = subject
        self.operands = subject.operands(dtype=np.float64, **options)
        self.floats = {name: x for name, x in self.operands.items() if x.dtype == np.float64}
        self.integers = pick(self.operands, self.operands.keys() - self.floats.keys())

    def __call__(self, floats, integers, op=None):
        # The sine gives each element a cotangent of its own, and linear ops a second derivative.
        return jnp.sin((op or self.subject)(floats | integers)).sum()

    def direction(self, seed):
        rng = np.random.default_rng(seed)
        return {name: rng.standard_normal(x.shape) for name, x in self.floats.items()}

    def derivative(self, *directions, at=None):
        """The derivative along each direction in turn, by central differences."""
        at = self.operands if at is None else at
        if not directions:
            return np.sin(self.subject.oracle(at)).sum()
        step, (direction, *rest) = 2e-5, directions
        ahead, behind = (
            self.derivative(*rest, at=at | {n: at[n] + by * x for n, x in direction.items()})
            for by in (step, -step)
        )
        return (ahead - behind) / (2 * step)

    def check_gradient(self, gradient):
        assert gradient.keys() == self.floats.keys()
        for name, direction in self.direction(1).items():
            assert gradient[name].shape == direction.shape
            expected = pytest.approx(self.derivative({name: direction}), rel=1e-6, abs=1e-7)
            assert np.vdot(gradient[name], direction) == expected, name


def along(function, direction):
    """Forward mode."""
    return lambda floats: jax.jvp(function, (floats,), (direction,))[1]


def against(function, direction):
    """The same derivative in reverse mode."""

    def derivative(floats):
        gradient = jax.grad(function)(floats)
        return sum((gradient[name] * x).sum() for name, x in direction.items())

    return derivative


@pytest.mark.usefixtures("x64")
@on_paths(Path("reference"))
@every_op
def test_grad(path, subject):
    loss = Loss(subject)
    loss.check_gradient(jax.jit(jax.grad(loss))(loss.floats, loss.integers))


@pytest.mark.usefixtures("x64", "calls")
@every_op
def test_jvp_of_some_operands(subject):
    loss = Loss(subject)
    direction = pick(loss.direction(1), list(loss.floats)[::2])
    function = along(lambda some: loss(loss.floats | some, loss.integers), direction)
    actual = jax.jit(function)(pick(loss.floats, direction))
    assert actual == pytest.approx(loss.derivative(direction), rel=1e-6)


@pytest.mark.usefixtures("x64", "calls")
@pytest.mark.parametrize(
    ("name", "inner", "outer"),
    [(name, against, against) for name in SUBJECTS]
    # The rules are the same for every op, except that one has a backward of its own.
    + [
        (name, *modes)
        for name in ("linear", "packed_attention")
        for modes in [(along, along), (along, against), (against, along)]
    ],
)
def test_second_derivative(name, inner, outer):
    loss = Loss(SUBJECTS[name])
    first, second = loss.direction(1), loss.direction(2)
    function = outer(inner(functools.partial(loss, integers=loss.integers), first), second)
    expected = pytest.approx(loss.derivative(first, second), rel=1e-5)
    assert jax.jit(function)(loss.floats) == expected


@pytest.mark.usefixtures("x64", "calls")
@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_jacobian_maps_only_tangents_or_cotangents(jacobian):
    loss = Loss(SUBJECTS["embedding_layer_norm"])

    def by_example(floats):
        return jnp.sin(loss.subject(floats | loss.integers)).sum((1, 2))

    rows = jax.device_get(jax.jit(jacobian(by_example))(loss.floats))
    loss.check_gradient({name: x.sum(0) for name, x in rows.items()})


@pytest.mark.usefixtures("x64", "calls")
def test_jvp_takes_the_empty_tangents_of_integers():
    loss = Loss(SUBJECTS["embedding_layer_norm"])
    direction = loss.direction(1)
    empty = {name: np.zeros(x.shape, jax.dtypes.float0) for name, x in loss.integers.items()}
    _, actual = jax.jvp(jax.jit(loss), (loss.floats, loss.integers), (direction, empty))
    assert actual == pytest.approx(loss.derivative(direction), rel=1e-6)


@pytest.mark.usefixtures("x64", "calls")
@every_op
def test_vmap_of_grad_gives_each_example_its_own(subject):
    losses = [Loss(subject, seed=seed) for seed in range(2)]
    shared = {name: x for name, x in losses[0].floats.items() if name not in subject.batched}
    for loss in losses:
        loss.operands |= shared
    examples = stack([pick(loss.operands, subject.batched) for loss in losses])

    def gradient(example):
        operands, loss = shared | example, losses[0]
        return jax.grad(loss)(pick(operands, loss.floats), pick(operands, loss.integers))

    gradients = jax.device_get(jax.jit(jax.vmap(gradient))(examples))
    for index, loss in enumerate(losses):
        loss.check_gradient({name: x[index] for name, x in gradients.items()})


@pytest.mark.usefixtures("x64", "calls")
@every_op
def test_grad_through_scan_and_remat(subject):
    loss = Loss(subject)

    def over_the_batch(operands):
        step = jax.checkpoint(lambda _, example: (None, subject(operands | example)))
        examples = {name: operands[name][:, None] for name in subject.batched}
        return jax.lax.scan(step, None, examples)[1]

    gradient = jax.grad(functools.partial(loss, op=over_the_batch))
    loss.check_gradient(jax.jit(gradient)(loss.floats, loss.integers))


# Sharding, on four CPU devices


def specs(subject, spec):
    return {name: spec if name in subject.batched else P() for name in subject.operands()}


def place(subject, operands, mesh, spec):
    """Shards the operands that have a batch axis by `spec`, and replicates the parameters."""
    by_name = specs(subject, spec)
    return {n: jax.device_put(x, NamedSharding(mesh, by_name[n])) for n, x in operands.items()}


class Layout(NamedTuple):
    """A mesh, how the batch lies on it, and the axes of a shard_map around the op."""

    axis_types: tuple
    spec: P
    manual: str = ""

    def wrap(self, subject):
        if not self.manual:
            return subject
        spec = P(tuple(self.manual))
        options = {"in_specs": (specs(subject, spec),), "out_specs": spec}
        return jax.shard_map(subject, axis_names=set(self.manual), **options)


BASIC_LAYOUTS = {
    "auto": Layout((AUTO,), P("a")),
    "explicit": Layout((EXPLICIT,), P("a")),
    "shard_map": Layout((AUTO,), P("a"), manual="a"),
}
LAYOUTS = BASIC_LAYOUTS | {
    "auto_2d": Layout((AUTO, AUTO), P(("a", "b"))),
    "explicit_2d": Layout((EXPLICIT, EXPLICIT), P(("a", "b"))),
    "explicit_shard_map": Layout((EXPLICIT,), P("a"), manual="a"),
    "partial_shard_map": Layout((AUTO, AUTO), P(("a", "b")), manual="a"),
}


@harness.cases("layout", LAYOUTS)
@every_op
def test_each_device_runs_only_its_own_batch(calls, subject, layout):
    operands, mesh = subject.operands(batch=8), mesh_of(*layout.axis_types)
    sharded = place(subject, operands, mesh, layout.spec)
    actual, collectives = run_sharded(mesh, layout.wrap(subject), sharded)
    assert_close(actual, subject.oracle(operands))
    assert not collectives
    assert actual.sharding.is_equivalent_to(NamedSharding(mesh, layout.spec), actual.ndim)
    # Each device has a quarter of the rows and one copy of the weights, as if it were alone.
    jax.block_until_ready(jax.jit(subject)(subject.operands(batch=2)))
    steps = len(subject.handlers)
    assert sorted(calls[:-steps], key=str) == sorted(calls[-steps:] * 4, key=str)


@pytest.mark.usefixtures("x64", "calls")
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(name, layout, id=f"{name}-{kind}")
        for name in SUBJECTS
        for kind, layout in BASIC_LAYOUTS.items()
        # A second call of a handler adds nothing here, and gradients are slow to compile.
        if name not in ("batched_gemm", "padded_attention") or kind == "explicit"
    ],
)
def test_sharded_grad_only_sums_over_devices(name, layout):
    subject = SUBJECTS[name]
    loss, mesh = Loss(subject, batch=4), mesh_of(*layout.axis_types)
    args = (place(subject, part, mesh, layout.spec) for part in (loss.floats, loss.integers))
    function = jax.grad(functools.partial(loss, op=layout.wrap(subject)))
    gradient, collectives = run_sharded(mesh, function, *args)
    loss.check_gradient(gradient)
    assert collectives <= {"all-reduce"}


@on_paths(Path("reference"))
@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=str)
@every_op
def test_eager_call_on_sharded_operands(path, subject, axis_type):
    operands, mesh = subject.operands(batch=4), mesh_of(axis_type)
    actual = subject(place(subject, operands, mesh, P("a")))
    assert_close(actual, subject.oracle(operands))
    assert actual.sharding.is_equivalent_to(NamedSharding(mesh, P("a")), actual.ndim)


@pytest.mark.parametrize(
    "axis_types",
    [(AUTO, AUTO), (EXPLICIT, EXPLICIT), (EXPLICIT, AUTO)],
    ids=["auto", "explicit", "mixed"],
)
@every_op
def test_batch_on_half_of_a_mesh_gathers_nothing(calls, subject, axis_types):
    operands, mesh = subject.operands(batch=8), mesh_of(*axis_types)
    actual, collectives = run_sharded(mesh, subject, place(subject, operands, mesh, P("a")))
    assert_close(actual, subject.oracle(operands))
    assert not collectives


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=str)
@every_op
def test_vmap_over_a_sharded_axis_gathers_nothing(calls, subject, axis_type):
    examples, mesh = [subject.operands(seed=seed) for seed in range(4)], mesh_of(axis_type)
    examples = [examples[0] | pick(example, subject.batched) for example in examples]
    operands = examples[0] | pick(stack(examples), subject.batched)
    function = mapped_over(subject, subject.batched)
    actual, collectives = run_sharded(mesh, function, place(subject, operands, mesh, P("a")))
    assert_close(actual, stack(map(subject.oracle, examples)))
    assert not collectives


@pytest.mark.parametrize("batch", [3, 6])
@every_op
def test_batch_that_the_devices_do_not_divide(calls, subject, batch):
    operands, mesh = subject.operands(batch=batch), mesh_of(AUTO)

    def uneven(operands):
        return subject(jax.lax.with_sharding_constraint(operands, specs(subject, P("a"))))

    assert_close(run_sharded(mesh, uneven, operands)[0], subject.oracle(operands))


@pytest.mark.parametrize(
    ("axis_types", "batch", "spec"),
    [
        ((EXPLICIT, EXPLICIT), 4, P("a", "b")),
        ((EXPLICIT,), 3, P(None, "a")),
        ((AUTO, AUTO), 2, P("a", "b")),
        ((AUTO,), 1, P(None, "a")),
    ],
)
@pytest.mark.parametrize("name", ["layer_norm", "embedding_layer_norm", "linear", "gemm"])
def test_rows_may_be_sharded_along_the_sequence(calls, name, axis_types, batch, spec):
    subject, mesh = SUBJECTS[name], mesh_of(*axis_types)
    operands = subject.operands(batch=batch, sizes=TINY._replace(tokens=8))
    actual, collectives = run_sharded(mesh, subject, place(subject, operands, mesh, spec))
    assert_close(actual, subject.oracle(operands))
    assert not collectives
    assert [call["out"] for call in calls] == [(1, 1, 2 * batch, TINY.width)] * 4


def with_hidden_axis_sharded(operands, mesh):
    """Shards the last axis of each floating-point operand that the devices divide."""

    def spec(x):
        shardable = x.dtype == F32 and x.ndim and x.shape[-1] % mesh.size == 0
        return P(*[None] * (x.ndim - 1), "a") if shardable else P()

    return {name: jax.device_put(x, NamedSharding(mesh, spec(x))) for name, x in operands.items()}


@every_op
def test_automatic_sharding_of_the_hidden_axis_is_right(calls, subject):
    operands, mesh = subject.operands(batch=4), mesh_of(AUTO)
    actual, _ = run_sharded(mesh, subject, with_hidden_axis_sharded(operands, mesh))
    assert_close(actual, subject.oracle(operands))


@every_op
def test_explicit_sharding_of_the_hidden_axis_is_refused(subject):
    operands = with_hidden_axis_sharded(subject.operands(), mesh_of(EXPLICIT))
    with pytest.raises(ValueError, match=r"axis of \S+ must not be sharded"):
        jax.eval_shape(subject, operands)


def test_explicit_shardings_that_disagree_are_refused():
    subject, mesh = SUBJECTS["layer_norm"], mesh_of(EXPLICIT, EXPLICIT)
    operands = place(subject, subject.operands(), mesh, P("a"))
    operands["residual"] = jax.device_put(operands["residual"], NamedSharding(mesh, P("b")))
    with pytest.raises(ValueError, match="axis 0 of residual must be sharded over 'a'"):
        jax.eval_shape(subject, operands)


@pytest.mark.usefixtures("x64", "calls")
@harness.cases("spec", {"batch": P("a"), "sequence": P(None, "b")})
def test_explicitly_sharded_operand_meets_replicated_ones(spec):
    loss, mesh = Loss(SUBJECTS["linear"]), mesh_of(EXPLICIT, EXPLICIT)
    floats = loss.floats | {"x": jax.device_put(loss.floats["x"], NamedSharding(mesh, spec))}
    loss.check_gradient(run_sharded(mesh, jax.grad(loss), floats, {})[0])


def test_ids_that_the_batch_shares_are_not_gathered(calls):
    subject, mesh = SUBJECTS["embedding_layer_norm"], mesh_of(AUTO)
    operands = subject.operands(batch=8)
    shared = {"type_ids": operands["type_ids"][0]}
    sharded = place(subject, operands, mesh, P("a"))
    actual, collectives = run_sharded(mesh, subject, sharded | shared)
    assert_close(actual, subject.oracle(operands | shared))
    assert not collectives


def test_sharded_export_gathers_nothing(calls):
    subject, mesh = SUBJECTS["linear"], mesh_of(AUTO)
    operands = subject.operands(batch=8)
    sharded = place(subject, operands, mesh, P("a"))
    allowed = [jax.export.DisabledSafetyCheck.custom_call(_extension.target("linear"))]
    export = jax.export.export(jax.jit(subject), platforms=["cpu"], disabled_checks=allowed)
    loaded = jax.export.deserialize(export(sharded).serialize())
    actual, collectives = run_sharded(mesh, loaded.call, sharded)
    assert_close(actual, subject.oracle(operands))
    assert not collectives
    assert len(calls) == 4


# The CUDA lowering, which needs no GPU


@harness.needs_extension
@every_op
def test_cuda_lowering_is_our_custom_call(subject, monkeypatch):
    monkeypatch.setattr(Product, "why_xla", lambda *_, **__: "")
    operands = subject.operands(sizes=ALIGNED, dtype=np.float16)
    for function, argument in [(subject, operands), (jax.vmap(subject), stack([operands] * 2))]:
        handlers, text = custom_calls(function, argument)
        assert handlers == subject.handlers
        assert not re.search(r"stablehlo\.(dot_general|reduce|gather)", text)

    first = next(name for name, x in operands.items() if x.dtype == np.float16)
    gradient = jax.grad(lambda x, rest: jnp.sin(subject(rest | {first: x})).sum())
    handlers = custom_calls(gradient, operands[first], operands)[0]
    backward = [name + "_backward" * (name != "unpack") for name in reversed(subject.handlers)]
    assert handlers == subject.handlers + backward * (subject.steps != "gemm")


@every_op
def test_other_accelerators_get_the_reference(subject):
    assert custom_calls(subject, subject.operands(), platform="tpu")[0] == []


@on_paths(Path("reference"))
@every_op
def test_export_with_a_symbolic_batch(path, subject):
    operands, (batch,) = subject.operands(batch=3), jax.export.symbolic_shape("batch")
    types = operands | {
        name: jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype)
        for name, x in pick(operands, subject.batched).items()
    }
    exported = jax.export.export(jax.jit(subject), platforms=["cpu"])(types)
    assert_close(exported.call(operands), subject.oracle(operands))


# Faults that users of such libraries have met


def ramp(tokens, dtype):
    """Packed qkv whose attention gives each token the mean index of its sequence."""
    qkv = np.zeros((tokens, 3, 1, 64), dtype)
    qkv[:, 2] = np.arange(tokens)[:, None, None]
    return qkv


def assert_rows(actual, expected):
    assert_close(actual, np.array(expected)[..., None, None])


@every_path
def test_vmap_over_offsets_alone(path):
    attend = jax.jit(jax.vmap(fb.packed_attention, (None, 0)))
    actual = attend(ramp(4, path.dtype), int32([[0, 2, 3], [0, 1, 4]]))
    assert_rows(actual, [[0.5, 0.5, 2, 0], [0, 2, 2, 2]])


def beta_gradient(x, beta):
    return jax.grad(lambda beta: fb.layer_norm(x, jnp.ones_like(beta), beta).sum())(beta)


def test_vmap_of_grad_does_not_sum_over_examples(calls):
    x, beta = harness.normal(0, (3, 5, 64), F32), np.zeros(64, F32)
    actual = jax.jit(jax.vmap(beta_gradient, (0, None)))(x, beta)
    np.testing.assert_array_equal(actual, np.full((3, 64), 5, F32), strict=True)


@harness.cases("layout", BASIC_LAYOUTS)
def test_parameter_gradients_are_summed_over_shards(calls, layout):
    mesh, function = mesh_of(*layout.axis_types), beta_gradient
    if layout.manual:
        function = jax.shard_map(function, in_specs=(layout.spec, P()), out_specs=P())
    x = jax.device_put(harness.normal(0, (8, 64), F32), NamedSharding(mesh, layout.spec))
    actual, _ = run_sharded(mesh, function, x, np.zeros(64, F32))
    np.testing.assert_array_equal(actual, np.full(64, 8, F32), strict=True)


@on_paths(*CPU_PATHS)
def test_sequence_that_straddles_two_shards(path):
    mesh = mesh_of(AUTO, AUTO)
    qkv = jax.device_put(ramp(8, F32), NamedSharding(mesh, P("a")))
    actual, _ = run_sharded(mesh, fb.packed_attention, qkv, int32([0, 6, 8]))
    assert_rows(actual, [2.5] * 6 + [6.5] * 2)


@every_path
def test_compiled_program_reads_new_offsets(path):
    # XLA makes a CUDA graph only of several calls, and replays it only after a first run.
    copies = [ramp(4, path.dtype)] * 8
    program = jax.jit(lambda copies, cu: [fb.packed_attention(qkv, cu) for qkv in copies])
    copies = jax.device_put(copies)
    for offsets, expected in [([0, 2, 4], [0.5, 0.5, 2.5, 2.5]), ([0, 1, 4], [0, 2, 2, 2])] * 3:
        assert_rows(np.stack(program(copies, int32(offsets))), expected)


@on_paths(Path("reference"), KERNELS)
def test_threads_and_devices_do_not_interfere(path):
    devices = jax.devices() if path.name == "kernels" else jax.devices("cpu")[:2]
    subject = SUBJECTS["fused_layer" if path.name == "kernels" else "linear"]
    jobs = [
        jax.device_put(path.operands(subject, seed=seed), devices[seed % len(devices)])
        for seed in range(4)
    ]
    program = jax.jit(subject)
    with ThreadPoolExecutor(len(jobs)) as pool:
        together = list(pool.map(lambda operands: np.asarray(program(operands)), jobs * 4))
    for operands, actual in zip(jobs * 4, together, strict=True):
        np.testing.assert_array_equal(actual, program(operands))
