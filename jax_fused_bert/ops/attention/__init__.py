"""Attention on packed sequences and on padded batches."""

from jax_fused_bert.ops.attention.key_mask import key_mask_from_cu_seqlens, pack_key_mask
from jax_fused_bert.ops.attention.packed import packed_attention
from jax_fused_bert.ops.attention.padded import dot_product_attention, padded_attention

__all__ = [
    "dot_product_attention",
    "key_mask_from_cu_seqlens",
    "pack_key_mask",
    "packed_attention",
    "padded_attention",
]
