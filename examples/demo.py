"""Embeds a few sentences with a real model, and shows their similarities and what ran."""

import argparse

import jax
import numpy as np

import jax_fused_bert as fb

SENTENCES = [
    "A cat is asleep on the windowsill.",
    "The kitten naps in a patch of sun by the window.",
    "Shares fell after the central bank raised rates.",
    "Higher interest rates sent the stock market down.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model",
        nargs="?",
        default="sentence-transformers/all-MiniLM-L6-v2",
        help="a folder, or a name on the Hugging Face Hub (default: %(default)s)",
    )
    name = parser.parse_args().model

    encoder = fb.TextEncoder(name)
    print(f"{name} in {encoder.model.dtype} on {jax.devices()[0].device_kind}")

    embeddings = encoder.encode(SENTENCES, show_progress_bar=False)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    print("\nCosine similarities:")
    for similarities, sentence in zip(embeddings @ embeddings.T, SENTENCES, strict=True):
        print(" ", *(f"{value:5.2f}" for value in similarities), "", sentence)

    print("\nWhat each op runs:")
    for op, kernels in encoder.kernels_used(SENTENCES).items():
        print(f"  {op}: {', '.join(kernels)}")


if __name__ == "__main__":
    main()
