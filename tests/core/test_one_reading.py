"""The loss, validation, the metric, the audit and certified adherence read every kind of output alike.

Every model here gives the last label the probability sigmoid(x), so that each figure has a closed form.
"""

import math
from types import SimpleNamespace

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl import DFDLError, DFDLWarning, Rule, RuleAugmentDataModule, RuleLoss, RuleSet, audit
from lightning_dfdl.auditing import Audit, audit_predictions, certify_adherence
from lightning_dfdl.core.batch import RuleBatch
from lightning_dfdl.rules import AtLeast, Between
from lightning_dfdl.training import RuleAdherence
from tests.training import world

X = torch.tensor([-3.0, -2, -0.5, 0.4, 0.8, 1.1, 2, 3])[:, None]
P = X[:, 0].sigmoid()
ROWS = TensorDataset(X, torch.zeros(len(X), dtype=torch.long))


def two(z):
    return F.pad(z, (1, 0))


# name: (from the logit to the outputs, RuleSet's arguments, pooling)
KINDS = {
    "two logits": (two, {}, None),
    "one logit": (lambda z: z, {}, None),
    "one logit, squeezed": (lambda z: z[:, 0], {}, None),
    "log-probabilities": (lambda z: two(z).log_softmax(1), {}, None),
    "softmax": (lambda z: two(z).softmax(1), {}, None),
    "sigmoid": (torch.sigmoid, {}, None),
    "a column of a softmax": (lambda z: two(z).softmax(1)[:, 1], {}, None),
    "declared probabilities": (lambda z: 1 / (1 + (-z).exp()), {"outputs": "probabilities"}, None),
    "a dict": (lambda z: {"logits": two(z)}, {}, None),
    "an object with logits": (lambda z: SimpleNamespace(logits=two(z)), {}, None),
    "per token": (lambda z: torch.stack([two(z - 1), two(z + 1), two(z)], 1), {}, "mean"),
    "multi-label logits": (lambda z: z, {"multilabel": True}, None),
    "multi-label sigmoid": (torch.sigmoid, {"multilabel": True}, None),
}


class Model(L.LightningModule):
    def __init__(self, ending, multilabel=False, **others):
        super().__init__()
        self.linear, self.ending = nn.Linear(1, 1 + multilabel, bias=False), ending
        self.linear.weight.data = torch.tensor([[-1.0], [1.0]] if multilabel else [[1.0]])

    def forward(self, x):
        return self.ending(self.linear(x))

    def validation_step(self, batch, batch_idx):
        self(batch[0])


def rules_for(then, **space):
    return RuleSet([Rule("r", Between(low=-9, field=0), then)], ["no", "yes"], **space)


def figures(model, rules, pooling, declared):
    """The metric and the loss get only the outputs, and cannot watch the model, so they are told their kind."""
    loader = DataLoader(ROWS, 4)
    data = RuleAugmentDataModule(loader, rules, val=loader)
    callback = world.plugin(rules, on="output", pooling=pooling)
    (logged,) = world.trainer(callback).validate(model, datamodule=data, verbose=False)
    return {
        "validation": logged["dfdl/val_adherence"],
        "metric": float(RuleAdherence(declared, pooling=pooling)(model(X), torch.ones(len(X), 1))),
        "audit": audit(model, loader, rules, pooling=pooling).adherence,
    }


@pytest.mark.parametrize("threshold", [0.5, 0.8])
@pytest.mark.parametrize("kind", KINDS)
def test_every_reader_agrees(kind, threshold):
    ending, space, pooling = KINDS[kind]
    model, space = Model(ending, **space), {**space, "threshold": threshold}
    squashed = any(word in kind for word in ("softmax", "sigmoid", "declared"))
    told = space | {"outputs": "probabilities" if squashed else "logits"}
    rules, declared, obeys = rules_for("yes", **space), rules_for("yes", **told), (threshold < P).numpy()
    found = figures(model, rules, pooling, declared)
    table = torch.stack([1 - P, P], 1)
    found["a table"] = audit_predictions(table, X, rules).adherence
    assert found == pytest.approx(dict.fromkeys(found, obeys.mean()))

    if not rules.multilabel:
        certified = certify_adherence(model, ROWS, rules, sigma=0.02, n=100, pooling=pooling, progress=False)
        assert certified.obeys.tolist() == obeys.tolist()

    musts = RuleSet([Rule("r", Between(low=-9, field=0), "yes", level="must")], ["no", "yes"], **told)
    each = [RuleBatch(x[None], 1, np.array([0]), np.array([0]), np.ones(1)) for x in X]
    hinges = [float(RuleLoss(musts, pooling=pooling)(model(made.batch), made).detach()) for made in each]
    assert min(np.array(hinges)[~obeys]) > max(np.array(hinges)[obeys]), "a must pulls on the rows that break it"
    if threshold == 0.5 and not rules.multilabel:
        costs = [float(RuleLoss(declared, pooling=pooling)(model(made.batch), made).detach()) for made in each]
        assert costs == pytest.approx((-P.log()).tolist(), abs=1e-5)


@pytest.mark.parametrize("kind", ["two logits", "one logit", "softmax", "sigmoid", "multi-label sigmoid"])
def test_a_floor_reads_the_same_probability_everywhere(kind):
    ending, space, pooling = KINDS[kind]
    told = space | {"outputs": "logits" if "logit" in kind else "probabilities"}
    floor = AtLeast("yes", 0.65)
    found = figures(Model(ending, **space), rules_for(floor, **space), pooling, rules_for(floor, **told))
    assert found == pytest.approx(dict.fromkeys(found, (P >= 0.65).float().mean().item()))


def test_a_regression_is_read_as_it_is():
    rules = RuleSet([Rule("r", Between(low=-9, field=0), "high")], ["y"], {"low": (0, 0.7), "high": (0.7, math.inf)})
    found = figures(Model(torch.sigmoid), rules, None, rules) | {"a table": audit_predictions(P, X, rules).adherence}
    assert found == pytest.approx(dict.fromkeys(found, 3 / 8))


def test_outputs_of_an_unknown_kind_pass_no_gate_and_get_no_certificate():
    model, rules = Model(lambda z: 0.5 + 0.5 * (z - 1).tanh()), rules_for("yes")
    with pytest.warns(DFDLWarning, match="may be probabilities or logits"):
        result = audit(model, DataLoader(ROWS, 4), rules)
    result.save("audit.json")
    for found in (result, Audit.read("audit.json")):
        assert "may be probabilities or logits" in found.falling_short(0.0)["r"]
    with pytest.raises(DFDLError, match="may be probabilities or logits"):
        certify_adherence(model, ROWS, rules, sigma=0.1, n=100, progress=False)
    for outputs, expected in (("probabilities", 3 / 8), ("logits", 1)):
        result = audit(model, DataLoader(ROWS, 4), rules_for("yes", outputs=outputs))
        assert (result.adherence, result.falling_short(0.0)) == (expected, {})
