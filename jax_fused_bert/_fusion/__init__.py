"""Runs neighbouring ops as the steps of one custom call."""

from jax_fused_bert._fusion.inspection import routes
from jax_fused_bert._fusion.primitive import fuse

__all__ = ["fuse", "routes"]
