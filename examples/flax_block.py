"""An encoder block in Flax NNX: Flax's own attention layer on our kernel, then our fused ops."""

import jax
import jax.numpy as jnp
from flax import nnx

import jax_fused_bert as fb


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, *, rngs: nnx.Rngs):
        self.attention = nnx.MultiHeadAttention(
            heads, width, attention_fn=fb.flax_attention, decode=False, rngs=rngs
        )
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)
        self.first_norm = nnx.LayerNorm(width, rngs=rngs)
        self.second_norm = nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        """`x` is `[batch, length, width]`, and `mask` is true on its real tokens."""
        first, second = ((n.scale[...], n.bias[...]) for n in (self.first_norm, self.second_norm))
        attended = self.attention(x, mask=mask[:, None, None, :])
        x = fb.layer_norm(attended, *first, residual=x, epsilon=1e-6)
        inner = fb.linear(x, self.up.kernel[...], self.up.bias[...], activation="gelu")
        weight, bias = self.down.kernel[...], self.down.bias[...]
        return fb.linear(inner, weight, bias, residual=x, norm=second, epsilon=1e-6)


if __name__ == "__main__":
    x, mask = jax.random.normal(jax.random.key(0), (8, 32, 128)), jnp.ones((8, 32), bool)
    print(nnx.jit(Block.__call__)(Block(128, 2, rngs=nnx.Rngs(0)), x, mask).shape)
