"""An encoder block in Equinox, written for one sequence. Under vmap each op is still one call."""

import equinox as eqx
import jax
import jax.numpy as jnp

import jax_fused_bert as fb


class Block(eqx.Module):
    qkv: jax.Array
    out: jax.Array
    up: jax.Array
    down: jax.Array
    first_norm: tuple[jax.Array, jax.Array]
    second_norm: tuple[jax.Array, jax.Array]
    heads: int = eqx.field(static=True)

    def __init__(self, width: int, heads: int, *, key: jax.Array):
        # Weights are [in, out], the transpose of those in eqx.nn.Linear.
        shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
        draw = jax.nn.initializers.lecun_normal()
        self.qkv, self.out, self.up, self.down = map(draw, jax.random.split(key, 4), shapes)
        self.first_norm, self.second_norm = ((jnp.ones(width), jnp.zeros(width)) for _ in range(2))
        self.heads = heads

    def __call__(self, x: jax.Array, length: jax.Array) -> jax.Array:
        """`x` is `[tokens, width]`, of which the first `length` are real."""
        qkv = fb.linear(x, self.qkv).reshape(len(x), 3, self.heads, -1)
        attended = fb.dot_product_attention(*jnp.unstack(qkv, axis=1), key_value_seq_lengths=length)
        x = fb.linear(attended.reshape(x.shape), self.out, residual=x, norm=self.first_norm)
        inner = fb.linear(x, self.up, activation="gelu")
        return fb.linear(inner, self.down, residual=x, norm=self.second_norm)


if __name__ == "__main__":
    x, lengths = jax.random.normal(jax.random.key(0), (8, 32, 128)), jnp.arange(25, 33)
    print(eqx.filter_jit(jax.vmap(Block(128, 2, key=jax.random.key(1))))(x, lengths).shape)
