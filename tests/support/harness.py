"""Runs a call on a back end and holds it to the tolerance rule, and builds inputs for it.

Inputs are built and results compared in NumPy, since each jax.numpy op would be a compilation.

The rule, on the largest error against the float64 oracle:

- The reference stays within a fixed bound for the result's dtype.
- A kernel stays within twice the reference's error, plus one rounding step at the result's
  largest magnitude.

A float32 result has no final rounding to hide the order of its sums, and the CPU's blocked sums
are luckier than most orders. So its yardstick is the larger of the reference's error and what
any order may be expected to reach: `n` roundings add up like a random walk, to `sqrt(n)` steps.
`n` is the length of the op's sums, plus 16 for the arithmetic around them.
"""

import contextlib
import functools
import math
import re
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fused_bert as fb
from jax_fused_bert import _extension, _fusion
from support import oracles

F16, BF16, F32 = map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32))
DTYPES = [F16, BF16, F32]
INT8, FP8 = map(np.dtype, (jnp.int8, jnp.float8_e4m3fn))
INT32_MAX = 2**31 - 1

# Relative to the result's largest magnitude, or to the inputs' scale of 1 if that is more.
_REFERENCE_BOUNDS = {F16: 2**-10, BF16: 2**-7, F32: 4e-6, np.dtype(np.float64): 1e-13}

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
needs_extension = pytest.mark.skipif(not fb.list_kernels(), reason="installed without nvcc")
# Each example is a compilation for each kernel, which leaves no time to shrink a failure.
quick_property = hypothesis.settings(max_examples=12, phases=[hypothesis.Phase.generate])

brief_property = hypothesis.settings(quick_property, max_examples=6)


def cases(names, values):
    """Parametrises a test over a dictionary's values, with its keys as their ids."""
    return pytest.mark.parametrize(names, list(values.values()), ids=list(values))


def rejected(*rows):
    """Parametrises a test over rows of `(arguments, error, message)`."""
    return cases(("arguments", "error", "message"), {row[-1]: row for row in rows})


def normal(seed, shape, dtype, scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape, np.float32)).astype(dtype)


def norm_parameters(width, dtype=F32):
    """A gamma and a beta."""
    return (1 + normal(101, width, F32, 0.25)).astype(dtype), normal(102, width, dtype, 0.25)


def identity_norm(width):
    return np.ones(width, F32), np.zeros(width, F32)


def alternating(first, second, width, dtype):
    return np.resize(np.array([first, second], dtype), (1, width))


def int32(values):
    return np.array(values, np.int32)


def on_cpu():
    return jax.default_device(jax.devices("cpu")[0])


def poisoned(shape, dtype):
    """An array that no op returns by chance. int8 results stop at -127."""
    return np.full(shape, -128 if dtype == INT8 else np.nan, dtype)


class Call:
    """One call of a function, whose NumPy arrays are traced and other arguments static."""

    cpu_options: ClassVar = {}

    def __init__(self, function, *args, **kwargs):
        self.function, self.args, self.kwargs = function, args, kwargs
        self._leaves, self._tree = jax.tree.flatten((args, kwargs))
        self.arrays = {i: x for i, x in enumerate(self._leaves) if isinstance(x, np.ndarray)}
        self.floating = [i for i, x in self.arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)]
        self.dtype = self._leaves[0].dtype

    def _arguments(self, arrays):
        return self._tree.unflatten(arrays.get(i, x) for i, x in enumerate(self._leaves))

    def __call__(self, arrays):
        args, kwargs = self._arguments(arrays)
        return self.function(*args, **kwargs)

    def __repr__(self):
        types = {i: f"{x.dtype}{list(x.shape)}" for i, x in self.arrays.items()}
        args, kwargs = self._arguments(types)
        return f"{self.function.__name__}(*{args}, **{kwargs})"

    def oracle(self, arrays=None):
        args, kwargs = self._arguments(arrays or {})
        return getattr(oracles, self.function.__name__)(*args, **kwargs)

    def on_cpu(self, arrays=None):
        # At these sizes, optimising takes longer than it saves. Without it, though, tanh stops a
        # step short of -1.
        level = 2 if self.kwargs.get("activation") == "gelu_tanh" else 0
        quick = {"xla_backend_optimization_level": level} | self.cpu_options
        with on_cpu():
            return jax.device_get(jax.jit(self, compiler_options=quick)(arrays or self.arrays))

    def gradients(self, cotangent=1):
        """The reference's gradient for each floating-point array, in the arguments' order."""

        def pull(arrays, cotangent):
            out, vjp = jax.vjp(self, arrays)
            (found,) = vjp(jnp.broadcast_to(cotangent, out.shape).astype(out.dtype))
            return [found[i] for i in self.floating]

        with on_cpu():
            return jax.device_get(jax.jit(pull)(self.arrays, cotangent))

    @functools.cached_property
    def _result_types(self):
        return jax.eval_shape(self, self.arrays)

    def on_gpu(self):
        """Runs with NaN in the results' buffers and in freed memory, where scratch is found.

        Otherwise a kernel that wrote nothing would pass on the results of the one before it.
        """
        poison = jax.tree.map(lambda x: poisoned(x.shape, x.dtype), self._result_types)
        into = jax.jit(lambda _, arrays: self(arrays), donate_argnums=0, keep_unused=True)
        program = into.lower(poison, self.arrays).compile()
        operands = jax.device_put((poison, self.arrays))
        # Bytes of 255 are NaN in every floating-point dtype.
        for size in (1 << 20, program.memory_analysis().temp_size_in_bytes):
            jax.device_put(np.full(size, 255, np.uint8)).block_until_ready().delete()
        return jax.device_get(program(*operands))

    def lower_for_cuda(self):
        return jax.jit(self).trace(self.arrays).lower(lowering_platforms=("cuda",))


class SlicedCall(Call):
    """A call whose arrays are slices of stacks, as a model's layers are, at odd addresses."""

    def __init__(self, function, *args, **kwargs):
        super().__init__(function, *args, **kwargs)
        for i in self.floating:
            poison = np.full_like(self.arrays[i], np.nan)
            self.arrays[i] = np.stack([poison, self.arrays[i], poison])

    def __call__(self, arrays):
        return super().__call__(arrays | {i: arrays[i][1] for i in self.floating})


class DefaultEmittersCall(Call):
    """A call that XLA emits as it does for users, where conftest.py chose the older emitters."""

    if jax.__version_info__ < (0, 11):
        cpu_options: ClassVar = {"xla_cpu_use_fusion_emitters": True}


class _Op(NamedTuple):
    table: str
    sum_length: Callable[..., int]


def _gemm_depth(a, *_, transpose_a=False, **__):
    return a.shape[-2 if transpose_a else -1]


def _packed_length(qkv, cu_seqlens, **_):
    qkv = jax.tree.leaves(qkv)[0]
    return qkv.shape[-1] + min(int(np.diff(cu_seqlens).max(initial=0)), max(qkv.shape))


OPS = {
    fb.layer_norm: _Op("layer_norm", lambda x, *_, **__: x.shape[-1]),
    fb.rms_norm: _Op("layer_norm", lambda x, *_, **__: x.shape[-1]),
    fb.rope: _Op("rope", lambda x, *_, **__: x.shape[-1]),
    fb.embedding_layer_norm: _Op("embedding", lambda tables, *_, **__: tables[0].shape[-1]),
    fb.linear: _Op("gemm", lambda x, w, *_, norm=None, **__: sum(w.shape[: 2 if norm else 1])),
    fb.gemm: _Op("gemm", _gemm_depth),
    fb.packed_attention: _Op("attention", _packed_length),
    fb.padded_attention: _Op("attention", lambda qkv, *_, **__: qkv.shape[-1] + max(qkv.shape)),
    fb.dot_product_attention: _Op("attention", lambda q, k, *_, **__: k.shape[-1] + k.shape[-3]),
}


def kernel_names(table, dtype=None):
    """The rows of a table that this GPU runs, or else an H100; or those that take a dtype."""
    sm, _ = _extension.gpu()
    return [
        kernel.name
        for kernel in fb.list_kernels()
        if kernel.op == table
        and (dtype is None or dtype.name in kernel.dtypes)
        and kernel.min_sm <= sm <= (kernel.max_sm or sm)
    ]


def other_gpus(dtype=F16):
    """The compute capabilities with this dtype that this GPU can stand in for."""
    can_imitate = {90: [75, 80, 86, 89, 100, 120], 75: []}.get(_extension.gpu().sm, [75])
    return [sm for sm in can_imitate if sm >= 80 or dtype != BF16]


def routes(function, *args):
    """Each call of an op, and how it runs on this GPU, or else on an H100."""
    return list(_fusion.routes(jax.make_jaxpr(function)(*args).jaxpr, "cuda"))


def planned_rows(jaxpr):
    """The kernels that a traced program launches, in order."""
    return [row for _, route in _fusion.routes(jaxpr, "cuda") for row in route.kernels]


def custom_calls(function, *args, platform="cuda"):
    """The handler of each step of each custom call, and the lowered program."""
    text = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    return re.findall(r"\\0Astep (\w+)", text), text


def skip_without_kernels(dtype):
    if not kernel_names("gemm", dtype):
        pytest.skip(f"this GPU has no {dtype} kernels")


def on_each_kernel(table, dtype, run):
    """Yields `(name, run())` for the registry's choice, then for each row that takes the call."""
    names = kernel_names(table, dtype)
    if fb.list_kernels() and not names:
        pytest.skip(f"this GPU has no {dtype} {table} kernel")
    for name in ["default", *names]:
        try:
            with contextlib.nullcontext() if name == "default" else fb.force_kernel(name):
                result = run()
        except Exception as error:
            if name != "default" and isinstance(error, ValueError) and "cannot run" in str(error):
                continue
            error.add_note(f"The kernel was {name}.")
            raise
        yield name, result


def errors(actual, expected):
    """Each element's error. One that should be NaN or infinite is either right or endlessly off."""
    actual = oracles.wide(actual)
    with np.errstate(invalid="ignore"):
        error = np.abs(actual - expected)
    unordered = np.isnan(error)
    got, wanted = actual[unordered], expected[unordered]
    error[unordered] = np.where((got == wanted) | (np.isnan(got) & np.isnan(wanted)), 0, np.inf)
    return error


def _magnitude(expected):
    return float(np.abs(expected).max(initial=0, where=np.isfinite(expected)))


def reference_bound(reference, expected):
    return _REFERENCE_BOUNDS[reference.dtype] * max(_magnitude(expected), 1)


def rounding_step(dtype, expected):
    limits = jnp.finfo(dtype)
    magnitude = max(_magnitude(expected), float(limits.tiny))
    return float(limits.eps) * 2.0 ** math.floor(math.log2(magnitude))


def random_walk(expected, sum_length):
    return math.sqrt(sum_length + 16) * float(np.finfo(F32).eps) * max(_magnitude(expected), 1)


def kernel_bound(reference, expected, sum_length=0):
    yardstick = errors(reference, expected).max(initial=0)
    if reference.dtype == F32:
        yardstick = max(yardstick, random_walk(expected, sum_length))
    return 2 * yardstick + rounding_step(reference.dtype, expected)


def complaints(name, actual, expected, bound):
    """Yields a sentence that locates the fault, if any element is out of its bound."""
    error = errors(actual, expected)
    wrong = ~(error <= bound)
    if wrong.any():
        worst = np.unravel_index(np.where(wrong, error, -1).argmax(), error.shape)
        places = np.argwhere(wrong)
        yield (
            f"{name}: error {error[worst]:.3g} > {np.broadcast_to(bound, error.shape)[worst]:.3g} "
            f"at {list(map(int, worst))} of {list(error.shape)}, got {float(actual[worst]):.7g} "
            f"for {expected[worst]:.7g}; {len(places)} wrong ({np.isinf(error).sum()} not finite), "
            f"within {places.min(0).tolist()}..{places.max(0).tolist()}"
        )


def fail_on(failures, subject):
    if failures := list(failures):
        pytest.fail("\n".join([str(subject), *failures]), pytrace=False)


def judge_all(results, judge, subject):
    """Fails on what `judge(name, result)` yields, and returns the names. Equal bits pass once."""
    failures, ran, passed = [], set(), set()
    for name, result in results:
        ran.add(name)
        bits = tuple(np.asarray(x).tobytes() for x in jax.tree.leaves(result))
        if bits not in passed:
            failures += (found := list(judge(name, result)))
            if not found:
                passed.add(bits)
    fail_on(failures, subject)
    return ran


def assert_close(actual, expected, name="reference"):
    """Holds a result to the fixed bound of its dtype."""
    actual = np.asarray(actual)
    expected = np.broadcast_to(oracles.wide(expected), actual.shape)
    for complaint in complaints(name, actual, expected, reference_bound(actual, expected)):
        pytest.fail(complaint)


def check_gradients(op, *args, **kwargs):
    """Compares the reference's float32 gradients with central differences of the oracle."""
    call, step = Call(op, *args, **kwargs), 1e-6
    cotangent = normal(103, call.oracle().shape, F32)
    for i, gradient in zip(call.floating, call.gradients(cotangent), strict=True):
        direction = normal(104, gradient.shape, np.float64)
        ahead, behind = (call.oracle({i: call.arrays[i] + h * direction}) for h in (step, -step))
        expected = ((ahead - behind) * cotangent).sum() / (2 * step)
        terms = gradient * direction
        assert abs(terms.sum() - expected) <= 1e-5 * np.linalg.norm(terms), (
            f"{call}: the gradient of leaf {i} gives {terms.sum()} for {expected}"
        )


def check_tf32(op, *args, **kwargs):
    """At JAX's default precision, float32 may be as coarse as TF32: float16's mantissa."""
    call = Call(op, *args, **kwargs)
    expected = call.oracle()
    coarse = call.on_cpu(call.arrays | {i: call.arrays[i].astype(F16) for i in call.floating})
    bound, failures = kernel_bound(coarse, expected), []
    for name, result in KERNELS.results(call):
        failures += complaints(name, result, expected, bound)
    fail_on(failures, call)


def assert_rejects(op, arguments, error, message):
    """The call raises `error`, whose text names the op and then holds `message` word for word."""
    with on_cpu(), pytest.raises(error, match=f"^{op.__name__}: .*{re.escape(message)}"):
        op(**arguments)


def _whole(result):
    return result


class Backend(NamedTuple):
    """The reference on the CPU, or else each kernel on the GPU."""

    is_gpu: bool

    def results(self, call):
        """Yields each implementation's name and result."""
        if self.is_gpu:
            yield from on_each_kernel(OPS[call.function].table, call.dtype, call.on_gpu)
        else:
            yield "reference", call.on_cpu()

    def check(self, op, *args, expected=None, view=_whole, **kwargs):
        return self.check_call(Call(op, *args, **kwargs), expected, view)

    def check_call(self, call, expected=None, view=_whole):
        """Holds a call to the rule, and returns the names of what ran.

        Args:
          call: A call of one of the public ops.
          expected: The answer, if not the oracle's. It broadcasts to the result.
          view: Picks out the part of a result that is specified.
        """
        with jax.default_matmul_precision("highest"):
            reference = call.on_cpu()
            targets = list(_targets(call, reference, expected, view, self.is_gpu))

            def judge(name, result):
                parts = zip(jax.tree.leaves(result), targets, strict=True)
                for index, (part, target) in enumerate(parts):
                    yield from complaints(f"{name}, result {index}", view(part), *target)

            results = self.results(call) if self.is_gpu else [("reference", reference)]
            return judge_all(results, judge, call)

    def assert_all_ran(self, table, ran, dtype=F16):
        missing = set(kernel_names(table, dtype) if self.is_gpu else ["reference"]) - ran
        assert not missing, f"none of these calls ran on {sorted(missing)}"


class Repeating(Backend):
    """The kernels, on many copies of a call's `ROWS` rows. The oracle need do only one of them."""

    # A prime, so that every copy lies differently in its tiles.
    ROWS, COPIES = 1009, 20

    def results(self, call):
        def repeated(x):
            shape = x.shape if isinstance(x, np.ndarray) else ()
            return np.tile(x, [self.COPIES if n == self.ROWS else 1 for n in shape]) if shape else x

        def part(index, x):
            own = slice(index * self.ROWS, (index + 1) * self.ROWS)
            return x[tuple(own if n == self.COPIES * self.ROWS else slice(n) for n in x.shape)]

        args, kwargs = jax.tree.map(repeated, (call.args, call.kwargs))
        for name, result in super().results(Call(call.function, *args, **kwargs)):
            for index in range(self.COPIES):
                yield name, jax.tree.map(functools.partial(part, index), result)


def _targets(call, reference, expected, view, for_kernels):
    """Yields the answer and the bound for each of a call's results, whose types it checks."""
    op = OPS[call.function]
    answers = call.oracle() if expected is None else expected
    if not isinstance(reference, tuple):
        reference, answers = (reference,), (answers,)
    dtypes = call.kwargs.get("out_dtype") or call.dtype, call.dtype
    for part, answer, dtype in zip(reference, answers, dtypes[: len(reference)], strict=True):
        assert part.dtype == dtype, f"{call} gave {part.dtype}"
        assert expected is not None or part.shape == answer.shape, f"{call} gave {part.shape}"
        part, answer = view(part), view(np.broadcast_to(oracles.wide(answer), part.shape))
        bound = reference_bound(part, answer)
        if for_kernels:
            # A reference that is wrong would make any kernel right.
            assert_close(part, answer)
            bound = kernel_bound(part, answer, op.sum_length(*call.args, **call.kwargs))
        if op.table == "attention" and part.shape == reference[0].shape:
            # Spare rows, and queries that see no key, are exactly zero.
            bound = np.where(answer.any(-1, keepdims=True), bound, 0)
        yield answer, bound


REFERENCE, KERNELS = Backend(is_gpu=False), Backend(is_gpu=True)
REPEATING = Repeating(is_gpu=True)
