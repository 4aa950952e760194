"""The BERT encoder, its configuration and its checkpoints."""

from jax_fused_bert.bert.config import BertConfig
from jax_fused_bert.bert.model import Bert, BertOutput

__all__ = ["Bert", "BertConfig", "BertOutput"]
