"""Matrix products with fused epilogues: `linear` and `mlp` for layers, and the general `gemm`."""
