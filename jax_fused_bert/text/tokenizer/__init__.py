"""Turns texts into the token ids that transformers gives for the same checkpoint."""

from jax_fused_bert.text.tokenizer.long_texts import Encoding
from jax_fused_bert.text.tokenizer.offsets import Spans
from jax_fused_bert.text.tokenizer.spec import FILES
from jax_fused_bert.text.tokenizer.tokenizer import Text, Tokenizer, Tokens

__all__ = ["FILES", "Encoding", "Spans", "Text", "Tokenizer", "Tokens"]
