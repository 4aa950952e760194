"""The command `jax-fused-bert`."""

from jax_fused_bert.cli.command import main

__all__ = ["main"]
