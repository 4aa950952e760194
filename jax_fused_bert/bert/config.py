"""The sizes and options of a BERT encoder."""

import dataclasses

from jax_fused_bert.ops import checks

# The values of hidden_act, and what `linear` calls them.
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class BertConfig:
    """The architecture of a `Bert`, in Hugging Face's field names. The defaults are BERT-base.

    Example:
      >>> config = fb.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    """

    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12

    def __post_init__(self) -> None:
        op = type(self).__name__
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is int:
                value = checks.count(op, name, value)
                if value == 0:
                    raise ValueError(f"{op}: {name} must be at least 1, got 0.")
            elif field.type is float:
                value = checks.number(op, name, value, minimum=0)
            # Python's own numbers keep the config hashable, whatever kind of scalar came.
            object.__setattr__(self, name, value)
        checks.choice(op, "hidden_act", self.hidden_act, _ACTIVATIONS)
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"{op}: hidden_size must be a multiple of num_attention_heads, "
                f"{self.num_attention_heads}, got {self.hidden_size}."
            )

    @property
    def activation(self) -> str:
        """`hidden_act` as `linear` spells it."""
        return _ACTIVATIONS[self.hidden_act]
