"""The encoders that are timed: their sizes, and how their layers differ from BERT's."""

from typing import Any, Literal, NamedTuple

VOCABULARY, POSITIONS, TOKEN_TYPES = 30522, 512, 2
EPSILON = 1e-12


class Rotary(NamedTuple):
    """A pre-norm family with rotary positions, a gated MLP and no biases.

    The attributes restate the defaults of its config, for the peers that are written out by hand.

    Attributes:
      attention: The rotary base and the window on each side, which the layers take in turn.
      head_norm: Whether each head of the queries and keys has an RMS norm.
    """

    model_type: str
    vocabulary: int
    norm: Literal["layer", "rms"]
    epsilon: float
    activation: Literal["gelu", "silu"]
    attention: tuple[tuple[float, int | None], ...]
    is_causal: bool = False
    head_norm: bool = False
    norms_embedding: bool = False


MODERNBERT = Rotary(
    "modernbert",
    vocabulary=50368,
    norm="layer",
    epsilon=1e-5,
    activation="gelu",
    attention=((160_000.0, None), (10_000.0, 64), (10_000.0, 64)),
    norms_embedding=True,
)
QWEN3 = Rotary(
    "qwen3",
    vocabulary=151936,
    norm="rms",
    epsilon=1e-6,
    activation="silu",
    attention=((10_000.0, None),),
    is_causal=True,
    head_norm=True,
)


class Size(NamedTuple):
    """The dimensions of a model, which is a BERT unless it has a `family`."""

    width: int
    heads: int
    inner: int
    layers: int
    family: Rotary | None = None
    key_heads: int | None = None
    head_size: int | None = None

    @property
    def vocabulary(self) -> int:
        return self.family.vocabulary if self.family else VOCABULARY

    @property
    def qkv_heads(self) -> tuple[int, int, int]:
        return self.heads, self.key_heads or self.heads, self.key_heads or self.heads

    @property
    def head_width(self) -> int:
        return self.head_size or self.width // self.heads

    def config(self) -> dict[str, Any]:
        """The fields of its config, for transformers and for `BertConfig`."""
        fields = {
            "model_type": self.family.model_type if self.family else "bert",
            "vocab_size": self.vocabulary,
            "hidden_size": self.width,
            "num_attention_heads": self.heads,
            "intermediate_size": self.inner,
            "num_hidden_layers": self.layers,
            "num_key_value_heads": self.key_heads,
            "head_dim": self.head_size,
        }
        return {name: value for name, value in fields.items() if value is not None}


SIZES = {
    "minilm": Size(width=384, heads=12, inner=1536, layers=6),
    "base": Size(width=768, heads=12, inner=3072, layers=12),
    "large": Size(width=1024, heads=16, inner=4096, layers=24),
}
ROTARY_SIZES = {
    "modernbert": Size(width=768, heads=12, inner=1152, layers=22, family=MODERNBERT),
    "qwen3": Size(1024, heads=16, inner=3072, layers=28, family=QWEN3, key_heads=8, head_size=128),
}
