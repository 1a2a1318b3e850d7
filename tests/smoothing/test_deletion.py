import copy
import itertools
from collections import Counter
from functools import cache

import lightning as L
import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_dfdl.errors import DataError, SetupError
from lightning_dfdl.smoothing import Certificates, Deletion, DeletionCallback, SmoothedClassifier, certify, summarize
from tests.smoothing.models import Function, rows
from tests.training.world import trainer

ALPHABET = "abc"
SEQUENCES = [word for length in range(5) for word in itertools.product(ALPHABET, repeat=length)]


def edits(word):
    splits = [(word[:place], word[place:]) for place in range(len(word) + 1)]
    yield from (left + right[1:] for left, right in splits)
    yield from ((*left, new, *right[skip:]) for left, right in splits for new in ALPHABET for skip in (0, 1))


def within(word, distance):
    found = {word}
    for _ in range(distance):
        found |= {edited for one in found for edited in edits(one)}
    return found


def smoothed_exactly(rule, p):
    """Return the probability of class 1, summed over every subsequence."""

    @cache
    def probability(rest, kept=()):
        if not rest:
            return float(rule(kept))
        return p * probability(rest[1:], kept) + (1 - p) * probability(rest[1:], (*kept, rest[0]))

    return probability


def voting_by(rule):
    return Function(lambda batch: F.one_hot(torch.tensor([int(rule(tuple(x))) for x in batch]), 2).float())


RULES = {
    "any a": lambda kept: "a" in kept,
    "a before b": lambda kept: "ab" in "".join(kept),
    "more a than b": lambda kept: kept.count("a") > kept.count("b"),
    "scrambled": lambda kept: sum(ord(token) * (place + 2) for place, token in enumerate(kept)) % 5 == 1,
}


@pytest.mark.parametrize(("p", "most"), [(0.55, 1), (0.75, 2)])
@pytest.mark.parametrize("name", RULES)
def test_no_edit_within_the_radius_changes_the_smoothed_class(name, p, most):
    words, probability = SEQUENCES[::4], smoothed_exactly(RULES[name], p)
    found = rows(certify(voting_by(RULES[name]), [(list(word), None) for word in words], noise=Deletion(p), n=600))
    for word, row in zip(words, found, strict=True):
        if row["predict"] >= 0:
            assert {int(probability(edited) > 0.5) for edited in within(word, int(row["radius"]))} == {row["predict"]}
    assert max(row["radius"] for row in found) == most


@pytest.mark.parametrize(("p", "radius"), [(0.5, 0), (0.55, 1), (0.7, 1), (0.75, 2), (0.82, 3)])
def test_the_radius_is_tight_for_the_worst_classifier(p, radius):
    """Where one "a" is enough for class 1, a word without any is certified for as many as may be inserted."""
    (row,) = rows(certify(voting_by(RULES["any a"]), [(list("bcb"), 0)], noise=Deletion(p), n=1000))
    probability = smoothed_exactly(RULES["any a"], p)
    assert (row["status"], row["radius"]) == ("certified", radius)
    assert probability(("a",) * radius) < 0.5 <= probability(("a",) * (radius + 1))


def test_each_subsequence_comes_with_its_probability_whatever_the_batch_size():
    def seen(batch_size):
        copies = Deletion(0.7).copies("x y z", seed=0, example=0)
        return [text for batch in copies.batches(1, 30, 20_030, batch_size) for text in batch]

    counts = Counter(seen(1000))
    expected = [20_000 * 0.3 ** len(text.split()) * 0.7 ** (3 - len(text.split())) for text in counts]
    assert set(counts) == {"", "x", "y", "z", "x y", "x z", "y z", "x y z"}
    assert stats.chisquare(list(counts.values()), expected).pvalue > 0.01
    assert seen(64) == seen(1000)


def test_ids_close_their_gaps_and_keep_what_they_should():
    ids = torch.tensor([[101, 5, 6, 7, 102, 1, 1], [1, 1, 101, 8, 1, 9, 102]]).repeat(200, 1)
    noisy = Deletion(0.5, padding=1, keep=[101, 102]).apply(ids, seed=0)
    expected = {
        (101, *some, 102, *[1] * (5 - size))
        for tokens in ((5, 6, 7), (8, 9))
        for size in range(4)
        for some in itertools.combinations(tokens, size)
    }
    assert set(map(tuple, noisy.tolist())) == expected


def ones_against_twos(tokens):
    return tokens.count(1) - 1.5 * tokens.count(2) + 0.25


CODES = [([1, 1, 3, 1, 1, 1], 1), ([2, 2, 2, 2, 2, 2, 3], 0), ([3, 3], 1)]


def test_strings_lists_and_ids_give_the_same_rows_and_resume():
    forms = {
        "lists": (list, lambda batch: batch),
        "strings": (lambda x: "  ".join(map(str, x)), lambda batch: [list(map(int, x.split())) for x in batch]),
        "ids": (torch.tensor, torch.Tensor.tolist),
        "arrays": (np.array, torch.Tensor.tolist),
    }
    found = []
    for name, (form, read) in forms.items():
        model = Function(lambda batch, read=read: torch.tensor([ones_against_twos(x) for x in read(batch)]))
        data = [(form(x), y) for x, y in CODES]
        for _ in range(2):
            found.append(rows(certify(model, data, noise=Deletion(0.6), n=500, out=f"{name}.tsv")))
        unlabelled = certify(model, [x for x, _ in data], noise=Deletion(0.6), n=500).to_frame()
        assert unlabelled["radius"].tolist() == [row["radius"] for row in found[0]] == [1, 1, 1]
        smoothed = SmoothedClassifier.from_certificates(model, Certificates.read(f"{name}.tsv"))
        assert smoothed([x for x, _ in data], seed=0).tolist() == [1, 0, 1]
    assert all(one == found[0] for one in found)
    stored = Certificates.read("ids.tsv")
    assert stored.curve().to_dict("list") == {"radius": [0, 1, 2], "certified accuracy": [1, 1, 0]}
    assert (summarize({"a": stored})["r = 1"][0], stored.plot().axes[0].get_xlabel()) == (1, "edits")
    with pytest.raises(SetupError, match=r"deletion=0.6 \(now 0.7\)"):
        certify(model, data, noise=Deletion(0.7), n=500, out="arrays.tsv")


def test_radii_in_edits_stop_early():
    model = Function(lambda batch: torch.tensor([ones_against_twos(x) for x in batch]))
    found = certify(model, CODES, noise=Deletion(0.6), radii=[0, 1])
    assert (found.certified_accuracy(1), found.to_frame()["samples"].max() < 3000) == (1, True)


def test_a_model_that_could_see_the_original_length_is_refused():
    """Averaging over the padding too, it would tell "x" out of "x y" from "x" out of "x y z"."""
    torch.manual_seed(0)
    model, noise = nn.Sequential(nn.Embedding(4, 2), Function(lambda x: x.mean(dim=1))), Deletion(0.6)
    ragged = [(torch.tensor(x), y) for x, y in CODES]
    with pytest.raises(SetupError, match=r"amount of padding.*widths 2 and 7"):
        certify(model, ragged, noise=noise, n=100)
    with pytest.raises(SetupError, match="amount of padding"):
        SmoothedClassifier(model, noise=noise)([x for x, _ in ragged])
    assert len(certify(model, [(F.pad(x, (0, 8 - len(x))), y) for x, y in ragged], noise=noise, n=100)) == 3
    by_longest = Function(lambda batch: model(nn.utils.rnn.pad_sequence([torch.tensor([0, *x]) for x in batch], True)))
    with pytest.raises(SetupError, match="padding without a mask"):
        certify(by_longest, CODES, noise=noise, n=100)


@pytest.mark.parametrize("p", [0, 1, 70, -0.1, float("nan"), "0.5"])
def test_a_probability_outside_0_and_1_is_refused(p):
    with pytest.raises(SetupError, match="between 0 and 1"):
        Deletion(p)


@pytest.mark.parametrize("x", [torch.ones(3), torch.ones(2, 3, dtype=torch.int64), {"input_ids": [1]}])
def test_what_holds_no_tokens_is_refused(x):
    with pytest.raises(DataError, match="a string, a list of tokens, or one row of integer ids"):
        certify(nn.Identity(), [(x, 0)], noise=Deletion(0.5))


class Watching(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.w, self.steps = nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.steps.append(copy.deepcopy(batch))
        return self.w * 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def batches_seen(loader, **options):
    callback = DeletionCallback(Deletion(0.7), seed=0, **options)
    trainer(callback).fit(module := Watching(), loader)
    return module.steps


WORDS = " ".join(map(str, range(1, 401)))


@pytest.mark.parametrize(
    ("sample", "collate", "inputs", "tokens"),
    [
        ((WORDS, 1), None, 0, lambda batch: [text.split() for text in batch[0]]),
        (WORDS, None, 0, lambda batch: [text.split() for text in batch]),
        ({"text": WORDS, "y": 1}, None, "text", lambda batch: [text.split() for text in batch["text"]]),
        (WORDS.split(), lambda codes: (codes, None), 0, lambda batch: batch[0]),
        ((torch.arange(1, 401), 1), None, 0, lambda batch: [row[row > 0].tolist() for row in batch[0]]),
    ],
)
def test_training_sees_fresh_subsequences_and_the_data_stay_whole(sample, collate, inputs, tokens):
    data = [copy.deepcopy(sample) for _ in range(2)]
    seen = [
        row for batch in batches_seen(DataLoader(data, 2, collate_fn=collate), inputs=inputs) for row in tokens(batch)
    ]
    assert len(set(map(tuple, seen))) == 4
    assert all(80 < len(row) < 160 and list(row) == sorted(row, key=int) for row in seen)
    assert repr(data) == repr([sample] * 2)


def test_an_attention_mask_follows_the_ids():
    batch = {"input_ids": torch.arange(1, 51)[None], "attention_mask": torch.ones(1, 50, dtype=torch.int64)}
    first, _ = batches_seen(DataLoader([batch], batch_size=None), inputs="input_ids")
    assert torch.equal(first["attention_mask"], (first["input_ids"] > 0).long())
    assert first["attention_mask"].sum() < 30
    assert (batch["attention_mask"].sum(), batch["input_ids"].count_nonzero()) == (50, 50)


def test_inputs_that_the_step_would_not_see_are_refused():
    with pytest.raises(SetupError, match="never see the deletions"):
        batches_seen(DataLoader([(WORDS, 1)]), inputs=lambda batch: list(batch[0]))
