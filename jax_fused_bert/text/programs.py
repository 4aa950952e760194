"""What the device computes from tokens: embeddings, states or logits."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_fused_bert._fusion import fuse
from jax_fused_bert.bert import Bert
from jax_fused_bert.ops.packing import pack
from jax_fused_bert.text import batching
from jax_fused_bert.text.pooling import Pooler

PROMPT_LENGTH = "prompt_length"


def embed(model: Bert, pooler: Pooler, batch: Mapping[str, Any], **options: Any) -> jax.Array:
    """The embeddings of a padded or a packed batch. `options` go to the model."""
    inputs = dict(batch)
    skipped = inputs.pop(PROMPT_LENGTH, 0)
    encode: Any = _headless(model).packed if "cu_seqlens" in inputs else _headless(model)
    states, _ = encode(**inputs, **options, first_token_only=pooler.reads_first_token_only)
    if pooler.reads_first_token_only:
        return pooler.finish(states)
    if "cu_seqlens" in inputs:
        return _pool(pooler, states, jnp.asarray(inputs["cu_seqlens"]), skipped)
    if (mask := inputs.get("attention_mask")) is None:
        mask = jnp.ones_like(inputs["input_ids"], bool)
    # Each row is pooled as a buffer of its own, so that a sharded batch stays sharded.
    states, cu_seqlens = pack(states[:, None], jnp.asarray(mask)[:, None])
    return _pool(pooler, states, cu_seqlens, jnp.expand_dims(skipped, -1))[:, 0]


def _pool(pooler: Pooler, states: jax.Array, cu_seqlens: jax.Array, skipped: Any) -> jax.Array:
    """`pooler` over any leading axes."""
    pool: Callable[..., jax.Array] = pooler
    for _ in (groups := states.shape[:-2]):
        pool = jax.vmap(pool)
    if cu_seqlens.shape[:-1] != groups:
        cu_seqlens = jnp.broadcast_to(cu_seqlens, (*groups, cu_seqlens.shape[-1]))
    # The sum gives the prompts' lengths the shape and the sharding of the texts.
    zeros = jnp.zeros_like(cu_seqlens[..., 1:])
    return pool(states, cu_seqlens, zeros + jax.lax.broadcast_to_rank(skipped, zeros.ndim))


def _states(model: Bert, _: Pooler, batch: Mapping[str, Any], **options: Any) -> jax.Array:
    return _headless(model).packed(*_ids(batch), **options).last_hidden_state


def _logits(model: Bert, _: Pooler, batch: Mapping[str, Any], **options: Any) -> Any:
    return model.packed(*_ids(batch), **options).logits


def _ids(batch: Mapping[str, Any]) -> tuple[Any, ...]:
    return batch["input_ids"], batch["cu_seqlens"], batch["token_type_ids"]


def _headless(model: Bert) -> Bert:
    config = dataclasses.replace(model.config, head=None)
    return dataclasses.replace(model, head=None, config=config)


class Task(NamedTuple):
    """A function of a packed batch, whether it has a row for each token, and if pairs may come."""

    function: Callable[..., jax.Array]
    per_token: bool
    pairs: bool


EMBEDDINGS = Task(embed, per_token=False, pairs=False)
STATES = Task(_states, per_token=True, pairs=False)
SEQUENCE_LOGITS = Task(
    functools.partial(_logits, first_token_only=True), per_token=False, pairs=True
)
TOKEN_LOGITS = Task(_logits, per_token=True, pairs=True)


# The cache lets a model with new weights use the programs that were compiled for the old ones.
@functools.lru_cache(maxsize=256)
def program(
    task: Task, tree: Any, capacity: batching.Capacity, max_length: int
) -> Callable[..., jax.Array]:
    """A function of a batch's buffer and the leaves of `(model, pooler)`.

    With bare arrays as its only arguments, a call has nothing to flatten, hash or compare.
    """

    # Fused, so that the kernels read the buffer's fields in place. Each copy would be a launch.
    @jax.jit
    @fuse
    def text_encoder(buffer: jax.Array, *leaves: jax.Array) -> jax.Array:
        tokens, prompt_length = batching.fields(buffer, capacity)
        batch = tokens._asdict() | {PROMPT_LENGTH: prompt_length}
        model, pooler = jax.tree.unflatten(tree, leaves)
        return task.function(model, pooler, batch, max_seqlen=max_length)

    return text_encoder
