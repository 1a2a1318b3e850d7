"""YouTube, SMS and TREC with 40 labels, a pool, and regular expressions as rules, some of which may be turned round."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from benchmarks.youtube import LABELLED, LABELS, VALIDATION, comments, words_of
from lightning_dfdl.rules.predictions import Bools, Ints

CORPORA, CONDITIONS = ("youtube", "sms", "trec"), ("sound", "two flipped", "all flipped")
WIDE = 7  # the two flipped rules are among this many that match most rows
Scored = tuple[Tensor, Tensor]


@dataclass(frozen=True, eq=False)
class Corpus:
    """A data set as bags of words, with its (rows, rules) matches and the label that each rule states."""

    name: str
    labels: list[str]
    texts: list[str]
    train: Scored
    validation: Scored | None
    test: Scored
    matches: Bools
    stated: Ints


def _tables(folder: Path, name: str) -> tuple[dict[str, pd.DataFrame], pd.DataFrame]:
    if name != "youtube":
        splits = ("train", "valid", "test")
        frames = {split: pd.read_csv(folder / name / f"{split}.csv", keep_default_na=False) for split in splits}
        return frames, pd.read_csv(folder / name / "rules.csv").rename(columns={"value": "regex", "then": "label"})
    rows = {split: [(text, LABELS[label]) for text, label in comments(folder, split)] for split in ("train", "test")}
    frames = {split: pd.DataFrame(own, columns=["text", "label"]) for split, own in rows.items()}
    return frames, pd.read_csv(folder / name / "rules.tsv", sep="\t", quoting=csv.QUOTE_NONE)


@cache
def corpus(folder: Path, name: str) -> Corpus:
    """Read a data set. The vocabulary is the words of three or more training texts."""
    frames, rules = _tables(folder, name)
    texts, labels = frames["train"]["text"].tolist(), sorted(set(frames["train"]["label"]))
    counts = Counter(word for text in texts for word in words_of(text))
    vocabulary = {word: place for place, word in enumerate(sorted(word for word in counts if counts[word] >= 3))}

    def scored(frame: pd.DataFrame) -> Scored:
        bags = np.zeros((len(frame), len(vocabulary)), dtype=np.float32)
        for bag, text in zip(bags, frame["text"], strict=True):
            bag[[vocabulary[word] for word in words_of(text) if word in vocabulary]] = 1
        return torch.from_numpy(bags), torch.tensor([labels.index(label) for label in frame["label"]])

    splits, patterns = {split: scored(frame) for split, frame in frames.items()}, list(map(re.compile, rules["regex"]))
    matches = np.array([[bool(pattern.search(text)) for pattern in patterns] for text in map(str.lower, texts)])
    stated = np.array([labels.index(label) for label in rules["label"]])
    return Corpus(name, labels, texts, splits["train"], splits.get("valid"), splits["test"], matches, stated)


@dataclass(frozen=True, eq=False)
class Task:
    """One seed's labelled rows and pool, and each rule's label after flipping."""

    corpus: Corpus
    seed: int
    labelled: Ints
    pool: Ints
    validation: Scored
    stated: Ints

    @classmethod
    def of(cls, corpus: Corpus, condition: str, seed: int) -> "Task":
        rng, classes, stated = np.random.default_rng(seed), len(corpus.labels), corpus.stated.copy()
        labelled, pool = np.split(rng.permutation(len(corpus.texts)), [LABELLED])
        if (validation := corpus.validation) is None:
            held, pool = np.split(pool, [VALIDATION])
            validation = corpus.train[0][held], corpus.train[1][held]
        two = rng.permutation(np.argsort(-corpus.matches.sum(axis=0), kind="stable")[:WIDE])[:2]
        flipped = dict(zip(CONDITIONS, (two[:0], two, np.arange(len(stated))), strict=True))[condition]
        stated[flipped] = (stated[flipped] + rng.integers(1, classes, len(flipped))) % classes
        return cls(corpus, seed, labelled, pool, validation, stated)

    def scores(self, net: nn.Module, rows: Scored) -> dict[str, float]:
        """Return the accuracy and the score, which for SMS is the F1 of spam, in points."""
        predicted, labels = net(rows[0]).argmax(dim=1), rows[1]
        accuracy = float((predicted == labels).float().mean())
        f1 = float(2 * (predicted * labels).sum() / (predicted.sum() + labels.sum()))
        return {"accuracy": 100 * accuracy, "score": 100 * (f1 if self.corpus.name == "sms" else accuracy)}
