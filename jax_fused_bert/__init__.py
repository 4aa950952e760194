"""Fused CUDA kernels for BERT-style encoders, as JAX primitives."""

from jax_fused_bert import _export
from jax_fused_bert._extension import FallbackWarning
from jax_fused_bert._fusion import fuse
from jax_fused_bert.bert import Bert, BertConfig, BertOutput
from jax_fused_bert.flax_adapter import flax_attention
from jax_fused_bert.ops.attention.key_mask import key_mask_from_cu_seqlens, pack_key_mask
from jax_fused_bert.ops.attention.packed import packed_attention
from jax_fused_bert.ops.attention.padded import dot_product_attention, padded_attention
from jax_fused_bert.ops.embedding import embedding_layer_norm
from jax_fused_bert.ops.interleaving import deinterleave, interleave
from jax_fused_bert.ops.layer_norm import layer_norm, rms_norm
from jax_fused_bert.ops.packing import pack, packed_positions, unpack
from jax_fused_bert.ops.products.gemm import gemm
from jax_fused_bert.ops.products.linear import linear
from jax_fused_bert.ops.products.mlp import mlp
from jax_fused_bert.ops.quantization import Quantized, dequantize
from jax_fused_bert.ops.quantize import quantize
from jax_fused_bert.ops.rope import rope
from jax_fused_bert.registry import Kernel, force_gpu, force_kernel, kernels_used, list_kernels
from jax_fused_bert.text import TextEncoder

_export.register()

__all__ = [
    "Bert",
    "BertConfig",
    "BertOutput",
    "FallbackWarning",
    "Kernel",
    "Quantized",
    "TextEncoder",
    "deinterleave",
    "dequantize",
    "dot_product_attention",
    "embedding_layer_norm",
    "flax_attention",
    "force_gpu",
    "force_kernel",
    "fuse",
    "gemm",
    "interleave",
    "kernels_used",
    "key_mask_from_cu_seqlens",
    "layer_norm",
    "linear",
    "list_kernels",
    "mlp",
    "pack",
    "pack_key_mask",
    "packed_attention",
    "packed_positions",
    "padded_attention",
    "quantize",
    "rms_norm",
    "rope",
    "unpack",
]
