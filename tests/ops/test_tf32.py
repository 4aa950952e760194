"""The products' TF32 kernels, which float32 takes at JAX's default precision."""

import jax
import pytest

import jax_fused_bert as fb
from support import harness
from support.cases import gemm
from support.harness import F16, F32, normal

pytestmark = pytest.mark.gpu


@harness.cases(
    ("sizes", "options"),
    {
        "partial tiles": ((300, 100, 200), {"activation": "gelu"}),
        "a residual": ((131, 72, 136), {"residual": normal(3, (131, 136), F32)}),
        "a norm": ((131, 72, 384), gemm.post_norm(131, 384, F32)),
        "a gate": ((131, 72, 272), {"activation": "silu", "gated": True}),
        "more tiles than blocks": ((9000, 40, 640), gemm.post_norm(9000, 640, F32)),
    },
)
def test_linear(sizes, options):
    harness.check_tf32(fb.linear, *gemm.layer(*sizes, F32), **options)


@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize("batches", [((3,), (3,)), ((), (3,)), ((3,), ())], ids=str)
def test_gemm(transpose_b, batches):
    args, options = gemm.product(70, 72, 136, F32, (False, transpose_b), batches)
    harness.check_tf32(fb.gemm, *args, normal(2, (70, 136), F32), alpha=-0.7, beta=1.3, **options)


@pytest.mark.parametrize("table", ["gemm", "weight_gradient"])
def test_the_gradient_of_an_mlp(table):
    """It saves derivatives, multiplies by them and adds a residual's gradient, all in epilogues."""

    def step(x, up, bias, down, cotangent):
        def block(x, up, bias, down):
            return fb.mlp(x, up, down, bias, residual=x)

        out, pull = jax.vjp(block, x, up, bias, down)
        return out, *pull(cotangent)

    arrays = *gemm.layer(300, 136, 264, F32), gemm.layer(1, 264, 136, F32)[1]
    call = harness.Call(step, *arrays, normal(3, (300, 136), F32))
    coarse = call.on_cpu({i: x.astype(F16) for i, x in call.arrays.items()})
    targets = [(x, harness.kernel_bound(y, x)) for x, y in zip(call.on_cpu(), coarse, strict=True)]

    def judge(name, results):
        for result, target in zip(results, targets, strict=True):
            yield from harness.complaints(name, result, *target)

    harness.judge_all(harness.on_each_kernel(table, F32, call.on_gpu), judge, call)
