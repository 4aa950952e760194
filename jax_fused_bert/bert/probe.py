"""Checks what 8 bits do to a model, by running it on a few generated sequences.

Each layer runs in floats and in 8 bits on the same input, and the products that err too much stay
in floats. Some checkpoints also give a few tokens massive activations, on which later layers
depend. Which tokens get them is a close decision, and rounding any earlier product can tip it. So
every layer stays in floats up to the last one that makes them.
"""

import dataclasses
import functools
import json
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused_bert.bert import encoder
from jax_fused_bert.bert.config import BertConfig
from jax_fused_bert.bert.inputs import Ids
from jax_fused_bert.bert.layer import Stream, layer
from jax_fused_bert.bert.parameters import WEIGHTS, Layers, Model
from jax_fused_bert.bert.recipe import RECIPES, Format, Recipe, keep_floats
from jax_fused_bert.bert.spec import LayerSpec
from jax_fused_bert.ops.quantization import FP8, INT8
from jax_fused_bert.ops.quantize import quantize as quantize_rows

_SEQUENCES, _LENGTH = 4, 32
# On a layer's largest error in any token's result, as a share of the median token's norm. In
# int8, seven checkpoints without massive activations stay under 0.07, but for one layer at 0.12.
# ModernBERT-base has 0.11 to 2.6 in the four layers that make or cancel its massive ones.
_MOST_ERROR = {INT8: 0.1, FP8: 0.2}
# A residual is massive if its norm is so many times the median token's. Those seven checkpoints
# stay under 5, and ModernBERT-base reaches 190.
_MASSIVE = 50
# On the mean cosine of the last states to the float ones. Sound models keep 0.99 in either mode.
_LEAST_COSINE = 0.95


def quantize(op: str, model: Model, dtype: np.dtype) -> Layers:
    """The model's layers in 8 bits, as far as that is safe. It is a ValueError if it is not."""
    rounded = RECIPES[dtype].quantize(model.layers)
    arrays = jax.tree.leaves((rounded, model.embeddings))
    if not any(isinstance(x, jax.core.Tracer) for x in arrays):
        return keep_floats(rounded, model.layers, _Probe(model, rounded).float_layers(op))
    # A pytree's structure cannot depend on traced values, so nothing can stay in floats. Only gated
    # models are known to need that, and only they pay for a check in the traced program.
    if not model.config.layer_specs[0].gated:
        return rounded
    weight: Any = rounded.qkv_weight
    scale = jnp.where(_Probe(model, rounded).needs_no_floats(), weight.scale, jnp.nan)
    return rounded._replace(qkv_weight=dataclasses.replace(weight, scale=scale))


class _Probe:
    """A model's layers, in float32 so that the outcome does not depend on its dtype."""

    def __init__(self, model: Model, rounded: Layers):
        config = dataclasses.replace(model.config, head=None, other_fields={})
        model32 = dataclasses.replace(model, head=None, config=config, dtype=np.dtype(np.float32))
        self._model = jax.tree.map(jnp.asarray, model32)
        self._rounded, self._specs = rounded, model.config.layer_specs
        self._dtype = rounded.qkv_weight.dtype
        # A post-norm layer normalises an error with its token, where a pre-norm one carries it on.
        self._most_error = _MOST_ERROR[self._dtype] * (1 if self._specs[0].pre_norm else 2)
        # The input of each layer, and then the last one's result.
        self._exact = [_embed(self._model, _words(model.config))]
        for index in range(len(self._specs)):
            self._exact.append(self._run(self._exact[index], index, ()))

    def float_layers(self, op: str) -> dict[str, tuple[int, ...]]:
        """The layers in which each weight must stay in floats."""
        mode, other = ("fp8", "Use int8.") if self._dtype == FP8 else ("int8", "Use 16 bits.")
        start = f"{op}: {mode} would wreck this model"
        if not np.isfinite(self._exact[-1].x).all():
            raise ValueError(f"{op}: the model's own results are not finite, even in float32.")
        is_massive = (peak := float(self._peak())) > _MASSIVE
        if is_massive and self._dtype == FP8:
            raise ValueError(
                f"{start}, as a few tokens' activations are {peak:.0f} times as large as the "
                f"others'. {other}"
            )
        depth = len(self._specs)
        first = self._last_massive_layer() + 1 if is_massive else 0
        if first == depth:
            raise ValueError(f"{start}, as even its last layer makes massive activations. {other}")
        chosen = [self._safe(index) if index >= first else () for index in range(depth)]
        if 2 * sum(map(len, chosen)) < len(WEIGHTS) * (depth - first):
            raise ValueError(f"{start}, as most of its products lose too much in it. {other}")
        if not (cosine := float(self._cosine(chosen))) >= _LEAST_COSINE:
            raise ValueError(
                f"{start}: on generated text, its states have a mean cosine of {cosine:.3f} to the "
                f"original's. {other}"
            )
        return {x: tuple(i for i, own in enumerate(chosen) if x not in own) for x in WEIGHTS}

    def needs_no_floats(self) -> jax.Array:
        """Whether it is safe to round every product. Unlike `float_layers`, it can be traced."""
        depth = len(self._specs)
        error = jnp.stack([self._error(index, WEIGHTS) for index in range(depth)]).max()
        # The errors of four products, each within the limit, add up to twice that.
        is_close = (error <= 2 * self._most_error) & (self._peak() <= _MASSIVE)
        return is_close & (self._cosine([WEIGHTS] * depth) >= _LEAST_COSINE)

    def _last_massive_layer(self) -> int:
        """The last one that adds a massive norm to some token, or else the one that adds most."""
        norms = np.linalg.norm([stream.residual for stream in self._exact], axis=-1)
        growth = np.diff(norms, axis=0).max(-1) / np.maximum(np.median(norms[1:], axis=-1), 1e-30)
        return int(np.flatnonzero(growth >= min(_MASSIVE, growth.max()))[-1])

    def _safe(self, index: int) -> tuple[str, ...]:
        if self._error(index, WEIGHTS) <= self._most_error:
            return WEIGHTS
        return tuple(name for name in WEIGHTS if self._error(index, [name]) <= self._most_error)

    def _run(self, stream: Stream, index: int, names: Collection[str]) -> Stream:
        """One layer, with these weights in 8 bits."""
        layers = self._model.layers._replace(**{x: getattr(self._rounded, x) for x in names})
        model = dataclasses.replace(self._model, layers=layers)
        return _layer(model, stream, np.int32(index), self._specs[index])

    def _error(self, index: int, names: Collection[str]) -> jax.Array:
        found = self._run(self._exact[index], index, names)
        # The norm hides the errors of a massive token, and a large channel those of the residual.
        return jnp.maximum(*(x[0] for x in map(_largest, found, self._exact[index + 1])))

    def _peak(self) -> jax.Array:
        return jnp.stack([_largest(x.residual, x.residual)[1] for x in self._exact[1:]]).max()

    def _cosine(self, chosen: list[Any]) -> jax.Array:
        stream = self._exact[0]
        for index, names in enumerate(chosen):
            stream = self._run(stream, index, names)
        return _mean_cosine(stream.x, self._exact[-1].x)


def _words(config: BertConfig) -> np.ndarray:
    """Ids by Zipf's law, as vocabularies start with punctuation and frequent words.

    Massive activations favour those and the special tokens, so each sequence gets the latter too.
    """
    shape = _SEQUENCES, min(_LENGTH, config.max_length)
    words = (config.vocab_size ** np.random.RandomState(0).random_sample(shape)).astype(np.int32)
    fields = json.loads(config.other_fields)
    for column, role in [(0, "bos"), (0, "cls"), (-1, "eos"), (-1, "sep")]:
        if isinstance(word := fields.get(f"{role}_token_id"), int):
            words[:, column] = word if 0 <= word < config.vocab_size else words[:, column]
    return words % config.vocab_size


def _layout(config: BertConfig, tokens: int) -> tuple[jax.Array, jax.Array]:
    """The offsets of the sequences, and the positions of their tokens."""
    length, first = tokens // _SEQUENCES, config.max_position_embeddings - config.max_length
    offsets = np.arange(0, tokens + 1, length, dtype=np.int32)
    return jnp.asarray(offsets), jnp.asarray(np.arange(tokens, dtype=np.int32) % length + first)


@jax.jit
def _embed(model: Model, words: jax.Array) -> Stream:
    cu_seqlens, positions = _layout(model.config, words.size)
    ids = Ids(words.ravel(), positions, None)
    return Stream.of(encoder.embeddings(model, ids, None, cu_seqlens))


# The index is traced, so that one program serves all layers of a kind.
@functools.partial(jax.jit, static_argnames="spec")
def _layer(model: Model, stream: Stream, index: jax.Array, spec: LayerSpec) -> Stream:
    p = encoder.as_operands(model, jax.tree.map(lambda stack: stack[index], model.layers))
    if (to := Recipe.of(p).qkv).dtype is not None:
        x: Any = stream.x
        stream = stream._replace(x=quantize_rows(x, to.dtype, scale=to.scale, rotate=to.hadamard))
    cu_seqlens, positions = _layout(model.config, len(stream.residual))
    bias = encoder.relative_bias(model)
    return layer(stream, p, cu_seqlens, bias, positions=positions, spec=spec, result=Format())


@jax.jit
def _largest(found: jax.Array, exact: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The largest norm of a row's error and of a row, as multiples of the median row's norm."""
    errors, norms = (jnp.linalg.norm(x, axis=-1) for x in (found - exact, exact))
    median = jnp.maximum(jnp.median(norms), 1e-30)
    return errors.max() / median, norms.max() / median


@jax.jit
def _mean_cosine(found: jax.Array, exact: jax.Array) -> jax.Array:
    """Found by the distance between directions, so that two rows of zeros agree."""
    units = [
        x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-30) for x in (found, exact)
    ]
    return 1 - jnp.square(units[0] - units[1]).sum(-1).mean() / 2
