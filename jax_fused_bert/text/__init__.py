"""Text in, embeddings out."""

from jax_fused_bert.text.encoder import TextEncoder

__all__ = ["TextEncoder"]
