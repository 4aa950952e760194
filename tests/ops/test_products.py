"""Large products that go to XLA, or that are padded to whole units first."""

import contextlib
import functools

import jax
import pytest

import jax_fused_bert as fb
from jax_fused_bert.ops import products
from support import eight_bits, gradients, harness, stand_in
from support.cases import gemm_8bit, training
from support.cases.gemm import TRANSPOSES, layer, post_norm, product
from support.harness import BF16, F16, F32, INT8

pytestmark = harness.needs_extension


@pytest.fixture
def all_are_large(monkeypatch):
    """Spares the oracles the real sizes. What was traced under it must not outlive it."""
    monkeypatch.setattr(products.routes, "_SIZEABLE", 1)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def routed(backend):
    """Takes the CPU by the GPU's routes too, unless it is there to give the yardstick."""
    with contextlib.nullcontext() if backend.is_gpu else stand_in.enabled():
        yield


def routes(function, *args):
    """Each op's kernels on an H100, with the tile shapes left out."""
    return [
        (op, *("_".join(name.split("_")[:2]) for name in route.kernels or [route.kind]))
        for op, route in harness.routes(function, *args)
    ]


def by_one_kernel(op):
    """The routes of an op that one GEMM kernel takes, on each generation of GPU."""
    return [[(op, f"gemm_sm{sm}")] for sm in (75, 80, 90)]


def has_a_weight_gradient_kernel(route):
    return route[0] == "linear_backward" and "weight_gradient" in route[1:]


def shaped(dtype, *shapes):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def test_large_float32_products_go_to_xla_unless_a_kernel_is_forced():
    large = shaped(F32, (4096, 768), (768, 768))
    assert routes(fb.linear, *large) == [("linear", "xla")]
    assert routes(fb.gemm, *large) == [("gemm", "xla")]
    text = jax.jit(fb.linear).trace(*large).lower(lowering_platforms=("cuda",)).as_text()
    assert "dot_general" in text and "custom_call" not in text
    assert routes(fb.linear, *shaped(F32, (4, 64), (64, 64))) in by_one_kernel("linear")
    with fb.force_kernel("gemm_sm75_64x64"):
        assert routes(fb.linear, *large) == [("linear", "gemm_sm75")]


def test_rows_that_vmap_adds_count_towards_the_size():
    by_row = jax.vmap(fb.linear, (0, None))
    assert routes(by_row, *shaped(F32, (65536, 128), (128, 128))) == [("linear", "xla")]


def test_only_what_has_something_to_fuse_stays_with_the_kernels_at_odd_or_great_sizes():
    fused = functools.partial(fb.linear, activation="gelu")
    sizes = 769, 776, 784, 2048
    odd, within_sector, even, deep = (shaped(F16, (32768, size), (size, size)) for size in sizes)
    few_results = shaped(F16, (4096, 784), (784, 784))
    for plain in (odd, within_sector, deep, few_results):
        assert routes(fb.linear, *plain) == [("linear", "xla")]
    assert routes(fused, *odd) == routes(fused, *even) == routes(fb.linear, *even)
    assert routes(fused, *even) in by_one_kernel("linear")
    assert routes(fused, *deep) == routes(fused, *within_sector) in by_one_kernel("linear")
    assert routes(fused, *few_results) == routes(fused, *even)


def test_a_batch_of_plain_products_stays_with_the_kernels_only_if_it_shares_an_operand():
    a, b = shaped(F16, (400, 128, 64), (400, 64, 128))
    assert routes(fb.gemm, a, b) == routes(jax.vmap(fb.gemm), a, b) == [("gemm", "xla")]
    assert routes(fb.gemm, a, *shaped(F16, (64, 128))) in by_one_kernel("gemm")
    assert routes(functools.partial(fb.gemm, alpha=0.5), a, b) in by_one_kernel("gemm")


def test_the_forward_pass_of_one_row_stays_with_the_kernels():
    assert routes(fb.linear, *shaped(F16, (1, 768), (768, 768))) in by_one_kernel("linear")


@pytest.mark.parametrize(
    ("rows", "size", "activation", "wanted"),
    [
        (1, 768, None, True),
        (1024, 768, None, True),
        (1025, 2048, None, False),
        (1, 768, "gelu", False),
        (512, 2048, "gelu", True),
        (513, 2048, "gelu", False),
    ],
)
def test_gradients_of_few_rows_go_to_xla(rows, size, activation, wanted):
    def pull(x, weight):
        return jax.vjp(functools.partial(fb.linear, activation=activation), x, weight)[1](x)

    backward = routes(pull, *shaped(F16, (rows, size), (size, size)))[-1]
    assert (backward == ("linear_backward", "xla")) == wanted
    assert has_a_weight_gradient_kernel(backward) != wanted


@pytest.mark.usefixtures("all_are_large")
class TestWithTheSameResults:
    @harness.cases(
        ("dtype", "options"),
        {
            "padded": (F16, {"activation": "gelu"}),
            "plain": (BF16, {}),
            "the sum": (F16, post_norm(70, 77, F16) | {"norm_type": "rms", "return_sum": True}),
            "with a norm": (BF16, post_norm(70, 77, BF16)),
            "to float32": (F16, {"out_dtype": F32}),
            "float32": (F32, post_norm(70, 77, F32) | {"activation": "tanh"}),
        },
    )
    @pytest.mark.usefixtures("routed")
    def test_linear(self, backend, dtype, options):
        gradients.check(backend, fb.linear, *layer(70, 37, 77, dtype), tables=(), **options)

    @harness.cases(
        "options", {"activation": {"activation": "gelu"}, "norm": post_norm(70, 72, F16)}
    )
    def test_a_kernel_s_gradient_of_what_xla_saved(self, backend, options):
        args, options = layer(70, 40, 72, F16), options | {"out_dtype": F32}
        gradients.check(backend, fb.linear, *args, tables=(), **options)
        call = gradients.Backward(fb.linear, *args, **options)
        forward, backward = routes(call, call.arrays)
        assert forward == ("linear", "xla") and "xla" not in backward
        assert has_a_weight_gradient_kernel(backward)

    @pytest.mark.parametrize("transposes", TRANSPOSES, ids=str)
    @pytest.mark.usefixtures("routed")
    def test_gemm(self, backend, transposes):
        args, options = product(21, 37, 13, F16, transposes, [(2,), ()])
        gradients.check(backend, fb.gemm, *args, tables=(), **options)
        backend.check(fb.gemm, *args, harness.normal(2, (21, 13), F16), beta=0.5, **options)

    @pytest.mark.usefixtures("routed")
    def test_rows_that_are_padded_to_whole_lines(self, backend):
        gradients.check(backend, fb.linear, *layer(9, 257, 261, F16), tables=(), activation="gelu")

    @harness.cases(
        ("dtype", "n", "options"),
        {
            "padded": (F16, 77, {}),
            "float32": (F32, 77, {}),
            "to float32": (F16, 72, {"out_dtype": F32}),
        },
    )
    def test_a_gate(self, backend, dtype, n, options):
        args = layer(70, 40, 2 * n, dtype)
        gradients.check(
            backend, fb.linear, *args, tables=(), activation="silu", gated=True, **options
        )

    def test_8_bits(self, backend):
        eight_bits.check(backend, fb.linear, *gemm_8bit.layer(9, 37, 26, INT8), gated=True)
        eight_bits.check(backend, fb.linear, *gemm_8bit.layer(9, 37, 13, INT8))

    def test_sizes_that_differ_are_refused_though_they_would_pad_alike(self):
        x, weight, _ = layer(4, 37, 8, F16)
        with pytest.raises(ValueError, match=r"weight must have shape \[in=36, out\]"):
            fb.linear(x[:, :36], weight, activation="relu")

    @harness.cases(
        ("case", "op"),
        {
            "training": (training.CASES["padded with a head"], "linear_backward"),
            "training with remat": (training.CASES["groups"], "linear_backward"),
            "inference": (
                training.Case(training.SMALL, training.RAGGED, [], dropout=False, varied=()),
                "linear",
            ),
        },
    )
    def test_a_float32_model(self, backend, case, op):
        case = case if backend.is_gpu else case.with_one_layer()
        call = case.call(F32, F32)
        with jax.default_matmul_precision("highest"):
            found = call.on_gpu() if backend.is_gpu else call.on_cpu()
        harness.fail_on(training.complaints(op, found, training.oracle(case), F32), op)
        assert (op, "xla") in routes(call, call.arrays)
