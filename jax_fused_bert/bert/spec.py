"""The description of a layer, from which its computation and its parameters' shapes follow."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """One layer: attention and then an MLP, each of which ends in a residual and a norm.

    Attributes:
      pre_norm: Whether the residual is the sum before the last norm, and not that norm's result.
        Each norm is then the one in front of the next branch, or the model's final one.
      biases: The products that have one.
      norm_bias: Whether a layer norm has a beta. An RMS norm never has.
      scale: That of attention's scores; `1 / sqrt(head_size)` if None.
      window: How many tokens each one sees to its left and to its right; all if None.
      head_norm: Whether each head of the queries and keys has an RMS norm.
      rope_theta: The base of rotary positions, if there are any.
      rope_factor: What those positions are divided by.
      gated: Whether the MLP multiplies the activation of half its columns by the other half.
      dropout_rates: Of the probabilities, of attention's result and of the MLP's.
      inner_dropout_rate: Of the MLP's activations.
    """

    width: int
    heads: int
    key_heads: int
    head_size: int
    inner: int
    activation: str
    epsilon: float
    norm: Literal["layer", "rms"] = "layer"
    pre_norm: bool = False
    biases: tuple[str, ...] = ("qkv", "out", "up", "down")
    norm_bias: bool = True
    scale: float | None = None
    is_causal: bool = False
    window: tuple[int, int] | None = None
    head_norm: bool = False
    rope_theta: float | None = None
    rope_factor: float = 1.0
    gated: bool = False
    dropout_rates: tuple[float, float, float] = (0.0, 0.0, 0.0)
    inner_dropout_rate: float = 0.0

    @property
    def norm_parameters(self) -> tuple[str, ...]:
        return ("gamma", "beta") if self.norm == "layer" and self.norm_bias else ("gamma",)

    @property
    def qkv_columns(self) -> tuple[slice, slice, slice]:
        """Those of the queries, the keys and the values in their common product."""
        keys, size = self.heads * self.head_size, self.key_heads * self.head_size
        return slice(0, keys), slice(keys, keys + size), slice(keys + size, keys + 2 * size)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each of its parameters. Weights are `[in, out]`."""
        queries, _, values = self.qkv_columns
        products = {
            "qkv": (self.width, values.stop),
            "out": (queries.stop, self.width),
            "up": (self.width, self.inner * (2 if self.gated else 1)),
            "down": (self.inner, self.width),
        }
        found: dict[str, tuple[int, ...]] = {f"{x}_weight": own for x, own in products.items()}
        found |= {f"{name}_bias": products[name][1:] for name in self.biases}
        norms = (f"{norm}_{x}" for norm in ("attention", "output") for x in self.norm_parameters)
        found |= dict.fromkeys(norms, (self.width,))
        return found | ({"head_gamma": (2, self.head_size)} if self.head_norm else {})
