"""BERT as a user would write it in Equinox, from the public ops alone."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

import jax_fused_bert as fb
from benchmarks import cases


class Block(eqx.Module):
    arrays: dict[str, jax.Array]
    heads: int = eqx.field(static=True)

    def __call__(self, x: jax.Array, cu_seqlens: jax.Array, longest: int, drop: Any) -> jax.Array:
        p, count = self.arrays, cu_seqlens[-1]

        def ending(norm: str) -> dict[str, Any]:
            own = p[f"{norm}_gamma"], p[f"{norm}_beta"]
            return {"residual": x, "norm": own, "token_count": count, **next(drop)}

        qkv = fb.linear(x, p["qkv_weight"], p["qkv_bias"], token_count=count)
        qkv = qkv.reshape(len(x), 3, self.heads, -1)
        attended = fb.packed_attention(qkv, cu_seqlens, max_seqlen=longest).reshape(x.shape)
        x = fb.linear(attended, p["out_weight"], p["out_bias"], **ending("attention"))
        weights = p["up_weight"], p["down_weight"], p["up_bias"], p["down_bias"]
        return fb.mlp(x, *weights, **ending("output"))


class Encoder(eqx.Module):
    embedding: dict[str, jax.Array]
    blocks: Block  # Stacked, as by `eqx.filter_vmap`: each argument of a jitted call costs 1 us.
    longest: int = eqx.field(static=True)
    dtype: Any = eqx.field(static=True)

    @classmethod
    def of(cls, case: cases.Encoder) -> "Encoder":
        blocks = Block(case.layers(), case.size.heads)
        return cls(case.embedding(), blocks, case.batch.longest, case.dtype)

    @fb.fuse
    def __call__(
        self, ids: jax.Array, cu_seqlens: jax.Array, key: Any = None, rate: float = 0.0
    ) -> jax.Array:
        stacks, tree = jax.tree.flatten(self.blocks)
        rounded = (x.astype(self.dtype) if x.ndim == 3 else x for x in stacks)
        blocks = [
            jax.tree.unflatten(tree, own) for own in zip(*map(jnp.unstack, rounded), strict=True)
        ]
        sites = 1 + 2 * len(blocks)
        keys = [None] * sites if key is None else jax.random.split(key, sites)
        drop = ({"dropout_rate": rate, "dropout_key": own} for own in keys)
        rows = jnp.arange(len(ids))
        begins = cu_seqlens[None, :-1]
        positions = rows - jnp.where(begins <= rows[:, None], begins, 0).max(1)
        p = self.embedding
        x = fb.embedding_layer_norm(
            [p["word_table"], p["position_table"], p["type_table"]],
            [ids, positions, jnp.minimum(positions, 0)],
            p["gamma"],
            p["beta"],
            out_dtype=self.dtype,
            token_count=cu_seqlens[-1],
            **next(drop),
        )
        for block in blocks:
            x = block(x, cu_seqlens, self.longest, drop)
        return x
