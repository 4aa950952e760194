"""Reads and writes Hugging Face checkpoints."""

from jax_fused_bert.bert.checkpoint.reading import read
from jax_fused_bert.bert.checkpoint.writing import write

__all__ = ["read", "write"]
