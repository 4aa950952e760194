"""Stores what transformers and sentence-transformers compute, so that the tests need neither.

Install `torch`, `transformers` and `sentence-transformers`, then run this file.
"""

from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoTokenizer

FOLDER = Path(__file__).parent
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BERT_BASE = "google-bert/bert-base-uncased"

PARAGRAPHS = [
    "The ferry left the harbour an hour late, because fog had settled over the strait during the "
    "night. Passengers stood along the rail with paper cups of coffee and watched the lighthouse "
    "fade behind them. A deckhand coiled ropes and told anyone who asked that the crossing would "
    "be calm. By noon the sun had burned through, and the islands lay ahead in a low green line, "
    "with gulls wheeling over the fishing boats that were already on their way home.",
    "To make a good loaf, mix flour, water and salt with a spoonful of starter and leave the dough "
    "alone for half an hour. Fold it four times over the afternoon, then shape it and let it rest "
    "in the refrigerator until morning. Bake it in a covered iron pot, as hot as the oven allows, "
    "and take the lid off for the last twenty minutes so that the crust darkens. The hardest part "
    "is waiting for the bread to cool before cutting the first slice.",
    "The central bank held interest rates steady on Thursday, but its governor warned that wages "
    "were still rising faster than productivity. Bond yields climbed after the announcement, and "
    "shares of house builders fell by almost four percent. Economists remain divided: some expect "
    "a cut before the end of the year, while others point to energy prices and a weak currency as "
    "reasons why inflation may stay above its target for much longer.",
    "When a massive star runs out of fuel, its iron core collapses in less than a second. The "
    "outer layers fall inward, rebound, and are thrown into space in an explosion that can "
    "outshine a whole galaxy for weeks. What remains is a neutron star or a black hole, surrounded "
    "by an expanding shell of gas. Much of the oxygen that we breathe and the calcium in our bones "
    "was scattered in this way, long before the sun was formed.",
    "With ten minutes left the visitors were two goals down and had lost their captain to an ankle "
    "injury. A corner kick brought one goal back, and the home crowd grew quiet. In the final "
    "seconds a substitute, playing her first match for the club, ran past three defenders and "
    "chipped the goalkeeper from the edge of the box. The coach said afterwards that she had not "
    "seen it, because she had been too nervous to look.",
    "A compiler reads source code, checks its types and turns it into an intermediate form that is "
    "easier to analyse. Later passes remove dead code, move constant work out of loops and decide "
    "which values live in registers. Each pass is simple, but their order matters, and a change "
    "that speeds up one program often slows another. That is why compiler engineers keep large "
    "suites of benchmarks and distrust any single measurement.",
]

TEXTS = [
    "A cat is asleep on the windowsill.",
    " ".join(PARAGRAPHS),  # Over 512 tokens.
    "How do I reset my password?",
    "",
    "Hi",
    " ".join(PARAGRAPHS[2:4]),  # Between the 128 in tokenizer.json and the true limit of 256.
    "The train to Zürich was cancelled, so we waited in a café.",
    "東京は日本の首都です。",
    "  Spaces,\ttabs and\nline breaks   are not words. ",
    "A literal [PAD] or [SEP] in a text is a token like any other.",
    " ".join(PARAGRAPHS[:1:-1]),  # Between 256 and 512.
    "WHY IS EVERYONE SHOUTING?! 🙂",
    "Revenue rose 12.5% to $3,400,000 in Q3.",
    *PARAGRAPHS[:2],
]


def store_hidden_states(name):
    """A padded batch with a pair of sentences and a text that uses every position."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    rows = [tokenizer(*texts, truncation=True) for texts in [TEXTS[:1], TEXTS[1:2], TEXTS[2:7:4]]]
    batch = tokenizer.pad(rows, return_tensors="pt")
    with torch.no_grad():
        states = model(**batch).last_hidden_state.numpy()
    inputs = {key: value.numpy().astype(np.int32) for key, value in batch.items()}
    # Only a sample of the long text's states is kept, to keep the file small.
    kept = inputs["attention_mask"] == 1
    assert kept[1].sum() == model.config.max_position_embeddings
    kept[1] &= np.arange(kept.shape[1]) % 16 == 15
    path = FOLDER / f"{name.split('/')[-1]}-states.npz"
    np.savez_compressed(path, **inputs, kept=kept, states=states[kept])


def store_embeddings(name):
    embeddings = SentenceTransformer(name, device="cpu").encode(TEXTS)
    path = FOLDER / f"{name.split('/')[-1]}-embeddings.npz"
    np.savez_compressed(path, texts=np.array(TEXTS), embeddings=embeddings)


if __name__ == "__main__":
    store_hidden_states(MINILM)
    store_hidden_states(BERT_BASE)
    store_embeddings(MINILM)
