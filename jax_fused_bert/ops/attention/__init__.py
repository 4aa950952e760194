"""Attention on packed sequences and on padded batches."""
