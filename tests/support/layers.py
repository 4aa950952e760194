"""An encoder layer as the package runs it, and as a plain formula."""

import jax.numpy as jnp
import numpy as np

import jax_fused_bert as fb
from jax_fused_bert.bert.layer import Stream, layer
from jax_fused_bert.bert.parameters import Layers
from jax_fused_bert.bert.recipe import Format
from jax_fused_bert.bert.spec import LayerSpec
from support import oracles

STEPS = "linear packed_attention linear linear linear"


def spec_of(heads, head_size, /, **fields):
    width = heads * head_size
    sizes = {"width": width, "heads": heads, "key_heads": heads, "head_size": head_size}
    return LayerSpec(
        **sizes | {"inner": 2 * width, "activation": "gelu", "epsilon": 1e-12} | fields
    )


def draw_stacks(draw, spec):
    """The parameters of two layers, by name."""
    return {
        name: draw.weight(2, *shape)
        if name.endswith("weight")
        else draw.vector(2, *shape, mean=name.endswith("gamma"))
        for name, shape in spec.shapes.items()
    }


def _second(stacks):
    return Layers(**dict.fromkeys(Layers._fields) | {name: x[1] for name, x in stacks.items()})


def _zero_spare_rows(xp, arrays, cu_seqlens):
    rows = xp.arange(arrays[0].shape[-2]).reshape(*[1] * (cu_seqlens.ndim - 1), -1)
    return [xp.where((rows < cu_seqlens[..., -1:])[..., None], x, 0) for x in arrays]


@fb.fuse
def second_layer(x, residual, cu_seqlens, stacks, spec):
    """The next input and residual, with zeros in their spare rows."""
    stream = layer(Stream(x, residual), _second(stacks), cu_seqlens, spec=spec, result=Format())
    return _zero_spare_rows(jnp, stream, cu_seqlens)


def formula(x, residual, cu_seqlens, stacks, spec):
    p = _second(stacks)

    def add_and_norm(branch, residual, gamma, beta):
        total = branch + oracles.wide(residual)
        y = oracles.layer_norm(total, gamma, beta, epsilon=spec.epsilon)
        return y, total if spec.pre_norm else y

    heads = oracles.linear(x, p.qkv_weight, p.qkv_bias).reshape(*x.shape[:-1], -1, spec.head_size)
    attended = oracles.packed_attention(
        np.split(heads, [spec.heads, spec.heads + spec.key_heads], -2),
        cu_seqlens,
        scale=spec.scale,
        is_causal=spec.is_causal,
        local_window_size=spec.window,
    )
    branch = oracles.linear(attended.reshape(*x.shape[:-1], -1), p.out_weight, p.out_bias)
    x, residual = add_and_norm(branch, residual, p.attention_gamma, p.attention_beta)
    inner = oracles.linear(x, p.up_weight, p.up_bias, activation=spec.activation)
    branch = oracles.linear(inner, p.down_weight, p.down_bias)
    stream = add_and_norm(branch, residual, p.output_gamma, p.output_beta)
    return _zero_spare_rows(np, stream, cu_seqlens)
