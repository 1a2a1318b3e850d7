"""A tiny made-up sample and a tiny untrained encoder, for smoke runs that need no download."""

from pathlib import Path

import numpy as np

from lightning_dfdl.errors import require
from lightning_dfdl.tasks.toxicity.comments import Comment
from lightning_dfdl.tasks.toxicity.lexicon import Lexicon

_PLAIN = ("the", "page", "needs", "another", "source", "thanks", "for", "your", "edit", "please", "see", "talk")
_RUDE = ("blorp", "snarf", "grok", "zib", "quonk", "frell", "smeg", "drokk", "glorb", "vrax")


def made_up(seed: int, count: int = 400) -> tuple[list[Comment], Lexicon]:
    """Return comments of which the toxic ones hold one of two nonsense words, and a lexicon that knows eight more."""
    rng, comments = np.random.default_rng(seed), []
    for _ in range(count):
        words, toxic = rng.choice(_PLAIN, rng.integers(3, 10)).tolist(), rng.random() < 0.3
        words += [_RUDE[rng.integers(2)]] * toxic
        comments.append((" ".join(rng.permutation(words)), [float(toxic), *(toxic * rng.integers(2, size=4)).tolist()]))
    return comments, Lexicon({word: frozenset({"mild" if place % 2 else "strong"}) for place, word in enumerate(_RUDE)})


def tiny_encoder(folder: Path) -> str:
    """Save a one-layer BERT and its tokenizer, and return the name to load them by."""
    transformers = require("transformers", "text")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_PLAIN, *_RUDE]
    size = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    transformers.set_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tokens), **size)).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(tokens), encoding="utf-8")
    return str(folder)
