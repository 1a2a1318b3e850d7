"""Certified adherence under deletions: a flagged text stays flagged under any one edit."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_dfdl import Rule, RuleSet, audit
from lightning_dfdl.auditing import Audit, certify_adherence
from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules import Contains
from lightning_dfdl.smoothing import Deletion

RULES = RuleSet([Rule("prizes", Contains("prize"), "spam")], labels=["ham", "spam"])
# A copy is flagged if it keeps "prize", so k of them give the probability 1 - 0.6^k. One edit needs 0.9.
TEXTS = ["see you", "a prize", "prize prize prize", "prize " * 8]
OPTIONS = {"n": 2000, "progress": False}


class Flagger(nn.Module):
    def __init__(self, ending=lambda scores: scores):
        super().__init__()
        self.ending = ending

    def forward(self, batch):
        found = (batch == 1).any(dim=1) if torch.is_tensor(batch) else torch.tensor(["prize" in x for x in batch])
        return self.ending(4.0 * found - 2.0)


@pytest.mark.parametrize("form", ["texts", "ids"])
@pytest.mark.parametrize("model", [Flagger(), Flagger(torch.sigmoid)])
def test_the_radius_counts_the_edits_that_a_rule_survives(model, form):
    ids = [torch.tensor([1 if word == "prize" else 2 for word in text.split()]) for text in TEXTS]
    data, records = (TEXTS, None) if form == "texts" else (ids, TEXTS)
    found = certify_adherence(model, [(x, 0) for x in data], RULES, noise=Deletion(0.6), records=records, **OPTIONS)
    assert found[["idx", "predict", "obeys"]].to_numpy().tolist() == [[1, 0, False], [2, 1, True], [3, 1, True]]
    assert found["radius"].fillna(-1).tolist() == [-1, 0, 1]


def test_an_audit_reports_and_stores_it():
    loader = DataLoader([(text, 1) for text in TEXTS], batch_size=2)
    result = audit(Flagger(), loader, RULES, noise=Deletion(0.6), certify_kwargs=OPTIONS)
    result.save("audit.json")
    shares = Audit.read("audit.json").certified.iloc[0]
    assert shares[["deletion", "edits = 0", "edits = 1", "edits = 2"]].tolist() == pytest.approx([0.6, 2 / 3, 1 / 3, 0])
    result.to_html("report.html")
    assert "edits = 1" in Path("report.html").read_text()


def test_one_noise_must_be_named():
    for noise in ({}, {"sigma": 0.5, "noise": Deletion(0.6)}):
        with pytest.raises(SetupError, match="noise"):
            certify_adherence(Flagger(), [(text, 0) for text in TEXTS], RULES, **noise)
