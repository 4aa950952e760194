"""Calls of layer_norm's backward."""

import jax_fused_bert as fb
from support.cases import layer_norm
from support.gradients import check
from support.harness import F32


def check_norm(backend, shape, dtype, parameters=F32, given=("bias", "residual"), **options):
    args, extras = layer_norm.operands(shape, dtype, parameters)
    return check(backend, fb.layer_norm, *args, **{name: extras[name] for name in given} | options)
