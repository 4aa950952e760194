"""The BERT encoder: an embedding and one fused call a layer, always on packed tokens."""

import dataclasses
import functools
import math
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_fused_bert import packing, quantization
from jax_fused_bert.bert import checkpoint, inputs, parameters
from jax_fused_bert.bert.config import BertConfig
from jax_fused_bert.bert.files import ModelFiles
from jax_fused_bert.bert.inputs import Ids
from jax_fused_bert.bert.parameters import Embeddings
from jax_fused_bert.ops import checks
from jax_fused_bert.ops.embedding import embed
from jax_fused_bert.ops.encoder_layer import WEIGHTS, Layers, Stream, encoder_layer, stream_form
from jax_fused_bert.quantization import Quantized


class BertOutput(NamedTuple):
    """What a `Bert` returns.

    Attributes:
      last_hidden_state: The shape of `input_ids` and then `hidden_size`, in the model's dtype.
        Padding and spare rows are zero.
      logits: None for a model without a head.
    """

    last_hidden_state: jax.Array
    logits: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Bert:
    """A BERT encoder. It is a pytree of its parameters: pass it through `jit` and `grad`.

    Attributes:
      embeddings: The embedding tables and their norm.
      layers: The parameters of all layers, stacked.
      config: The architecture.
      dtype: What the model computes in, whatever the dtype of its parameters.

    Example:
      >>> model = fb.Bert.from_pretrained("google-bert/bert-base-uncased", dtype=jnp.bfloat16)
      >>> states = model(input_ids, attention_mask).last_hidden_state
    """

    embeddings: Embeddings = dataclasses.field(repr=False)
    layers: Layers = dataclasses.field(repr=False)
    config: BertConfig = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})

    @classmethod
    def init(
        cls,
        config: BertConfig,
        key: jax.Array,
        dtype: DTypeLike = jnp.float32,
        *,
        param_dtype: DTypeLike | None = None,
    ) -> "Bert":
        """A model with random weights.

        Args:
          config: The architecture.
          key: A PRNG key.
          dtype: What the model computes in.
          param_dtype: What its parameters are stored in; `dtype` by default.
        """
        if not isinstance(config, BertConfig):
            raise TypeError(f"Bert.init: config must be a BertConfig, got {type(config).__name__}.")
        dtype, param_dtype = _dtypes("Bert.init", dtype, param_dtype)
        return cls(*parameters.initialize(config, key, param_dtype), config, dtype)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        dtype: DTypeLike = jnp.float32,
        *,
        param_dtype: DTypeLike | None = None,
    ) -> "Bert":
        """The encoder of a Hugging Face checkpoint in safetensors format.

        Args:
          name_or_folder: A folder, or else the name of a model on the Hugging Face Hub.
          dtype: What the model computes in.
          param_dtype: What its parameters are stored in; `dtype` by default.
        """
        dtype, param_dtype = _dtypes("Bert.from_pretrained", dtype, param_dtype)
        files = ModelFiles(name_or_folder)
        config = checkpoint.read_config(files)
        return cls(*checkpoint.read_parameters(files, config, param_dtype), config, dtype)

    def quantize(self, mode: DTypeLike) -> "Bert":
        """A model whose layers multiply in 8 bits, for inference. It needs no calibration data.

        The residual stream and attention stay in `dtype`, which should have 16 bits for speed.

        Args:
          mode: "int8", which is the accurate one, or "fp8".

        Example:
          >>> fast = fb.Bert.from_pretrained(name, dtype=jnp.float16).quantize("int8")
        """
        op = "Bert.quantize"
        if (dtype := quantization.as_eight_bits(mode)) is None:
            raise ValueError(f"{op}: mode must be 'int8' or 'fp8', got {mode!r}.")
        if isinstance(weight := self.layers.qkv_weight, Quantized):
            if weight.dtype == dtype:
                return self
            raise ValueError(
                f"{op}: the model is already in {weight.dtype}. Quantize the original instead."
            )
        return dataclasses.replace(self, layers=self.layers.quantize(dtype))

    def __call__(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        *,
        position_ids: ArrayLike | None = None,
    ) -> BertOutput:
        """Encodes a padded batch. It is packed on the device, so one compilation serves any mask.

        A real token's id outside its table is a ValueError if it and the mask are concrete, and
        otherwise makes its sequence NaN. The ids of padding may be anything.

        Args:
          input_ids: Integers, `[batch, length]`. The other ids broadcast to this shape.
          attention_mask: `[batch, length]`, 1 on real tokens and 0 on padding, which may lie
            anywhere. By default every token is real.
          token_type_ids: Each token's segment; 0 by default.
          position_ids: Each token's position; its column by default.

        Returns:
          A `BertOutput` with states of `[batch, length, hidden_size]`.
        """
        given: tuple[Any, ...] = input_ids, position_ids, token_type_ids
        ids, mask = inputs.padded("Bert", self.config, Ids(*given), attention_mask)
        return BertOutput(_encode_padded(self, ids, mask))

    def packed(
        self,
        input_ids: ArrayLike,
        cu_seqlens: ArrayLike,
        token_type_ids: ArrayLike | None = None,
        *,
        position_ids: ArrayLike | None = None,
        max_seqlen: int | None = None,
    ) -> BertOutput:
        """Encodes sequences that lie end to end. One compilation serves any lengths that fit.

        A real token's id outside its table, or a sequence with more tokens than the model has
        positions, is a ValueError if concrete, and otherwise makes that sequence NaN.

        Args:
          input_ids: Integers, `[..., tokens]`. The other ids broadcast to this shape. Spare rows,
            after the last sequence, may hold anything.
          cu_seqlens: Integers, `[..., sequences + 1]`, as in `packed_attention`.
          token_type_ids: Each token's segment; 0 by default.
          position_ids: Each token's position; by default from 0 in each sequence.
          max_seqlen: The longest length expected. It helps choose a kernel, and never the answer.

        Returns:
          A `BertOutput` with states of `[..., tokens, hidden_size]`.

        Example:
          >>> model.packed(jnp.array([101, 7592, 102, 101, 102]), jnp.array([0, 3, 5]))
        """
        op = "Bert.packed"
        given: tuple[Any, ...] = input_ids, position_ids, token_type_ids
        ids, offsets = inputs.packed(op, self.config, Ids(*given), cu_seqlens)
        if max_seqlen is not None:
            max_seqlen = checks.count(op, "max_seqlen", max_seqlen)
        return BertOutput(_encode_packed(self, ids, offsets, max_seqlen))


def _dtypes(op: str, dtype: DTypeLike, param_dtype: DTypeLike | None) -> tuple[np.dtype, np.dtype]:
    dtype = checks.float_dtype(op, "dtype", dtype)
    if param_dtype is None:
        return dtype, dtype
    return dtype, checks.float_dtype(op, "param_dtype", param_dtype)


def _encode(
    model: Bert, ids: Ids, cu_seqlens: jax.Array, max_seqlen: int | None, zero_spare_rows: bool
) -> jax.Array:
    """The encoder on packed ids that have positions, and are in range on spare rows too."""
    config = model.config
    words, positions, types = ids
    assert positions is not None
    if types is None:
        # Zeros that come from the positions share their fusion. A constant needs its own kernel.
        types = jnp.minimum(positions, 0)
    *tables, gamma, beta = model.embeddings
    stream = Stream.of(
        embed(
            tables,
            [words, positions, types],
            gamma,
            beta,
            config.layer_norm_eps,
            stream_form(model.layers.qkv_weight, model.dtype),
            token_count=cu_seqlens[..., -1],
        )
    )
    layers = model.layers
    if stream.operand is None:
        layers = layers._replace(**{x: getattr(layers, x).astype(model.dtype) for x in WEIGHTS})
    for index in range(config.num_hidden_layers):
        stream = encoder_layer(
            stream,
            cu_seqlens,
            layers,
            index,
            heads=config.num_attention_heads,
            activation=config.activation,
            epsilon=config.layer_norm_eps,
            max_seqlen=max_seqlen,
            zero_spare_rows=zero_spare_rows and index == config.num_hidden_layers - 1,
        )
    return stream.x


@functools.partial(jax.jit, static_argnames="max_seqlen")
def _encode_packed(
    model: Bert, ids: Ids, cu_seqlens: jax.Array, max_seqlen: int | None
) -> jax.Array:
    tokens = ids.input_ids.shape[-1]
    if ids.position_ids is None:
        ids = ids._replace(position_ids=packing.positions(cu_seqlens, tokens))
    # No layer reads a spare row, but its NaN would reach the gradient of the embeddings' norm.
    real = packing.is_real(cu_seqlens, tokens)
    ids = jax.tree.map(lambda x: jnp.where(real, x, 0), ids)
    return _encode(model, ids, cu_seqlens, max_seqlen, zero_spare_rows=True)


@jax.jit
def _encode_padded(model: Bert, ids: Ids, mask: jax.Array | None) -> jax.Array:
    like = ids.input_ids
    batch, length = like.shape
    if ids.position_ids is None:
        ids = ids._replace(position_ids=jnp.arange(length, dtype=jnp.int32))
    pieces = _pieces(like)
    rows, width = batch // pieces, model.config.hidden_size

    def cut(x: jax.Array) -> jax.Array:
        x = packing.shard_like(jnp.broadcast_to(x, like.shape), like, axes=1)
        return x.reshape(pieces, rows, length)

    def one_piece(ids: Ids, mask: jax.Array | None) -> jax.Array:
        if mask is None:
            cu_seqlens = jnp.asarray(np.arange(rows + 1, dtype=np.int32) * length)
            ids = jax.tree.map(jnp.ravel, ids)
            states = _encode(model, ids, cu_seqlens, length, zero_spare_rows=False)
            return states.reshape(rows, length, width)
        plan = packing.Packing(mask.astype(bool), rows * length)
        ids = jax.tree.map(plan.pack, ids)
        # No hint: a length that fills the buffer would tell the kernels that the batch is full.
        states = _encode(model, ids, plan.cu_seqlens, None, zero_spare_rows=False)
        return plan.unpack_states(states)

    return jax.vmap(one_piece)(*jax.tree.map(cut, (ids, mask))).reshape(batch, length, width)


def _pieces(input_ids: jax.Array) -> int:
    """Into how many parts to cut a batch, so that each device packs only its own rows."""
    sharding = jax.typeof(input_ids).sharding
    mesh = jax.sharding.get_abstract_mesh() if sharding.mesh.empty else sharding.mesh
    stated = math.prod(mesh.shape[name] for name in jax.tree.leaves(sharding.spec[0]))
    # A type does not tell which automatic axes shard the batch, so allow for all of them.
    automatic = math.prod(mesh.shape[name] for name in mesh.auto_axes)
    return stated * math.gcd(input_ids.shape[0] // stated, automatic) if automatic > 1 else stated
