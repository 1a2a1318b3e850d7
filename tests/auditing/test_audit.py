import json
import math
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from lightning_dfdl import (
    AnyOf,
    DFDLError,
    DFDLWarning,
    Never,
    Rule,
    RuleAugmentDataModule,
    RuleSet,
    Unchanged,
    audit,
    certify,
)
from lightning_dfdl.auditing import Audit, audit_predictions, certify_adherence, coverage
from lightning_dfdl.rules import Between, Contains, InsertWord, SetField
from tests.training import world


class Sign(nn.Module):
    """Predicts "b" where the sum of the two inputs is positive."""

    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.9)

    def forward(self, x):
        total = self.dropout(x).sum(dim=1)
        return torch.stack([-total, total], dim=1)


X = torch.tensor([[1.0, 1], [1, 1], [1, 1], [1, -2], [-1, 0], [-1, 3]])
Y = torch.tensor([1, 1, 0, 0, 0, 1])
POSITIVE = Between(low=0, field=0)
RULES = RuleSet(
    [
        Rule("exact", POSITIVE, "b", SetField(0, 1.0), source="a book"),
        Rule("soft", POSITIVE, {"b": 0.5, "a": 0.5}),
        Rule("fair", POSITIVE, Unchanged(), SetField(1, 0.0)),
        Rule("idle", Between(low=9, field=0), Never("a")),
    ],
    labels=["a", "b"],
)


def sign_audit(rules=RULES, **kwargs):
    return audit(Sign(), DataLoader(TensorDataset(X, Y), batch_size=4), rules, **kwargs)


def test_every_figure_against_a_count_by_hand():
    result, nan = sign_audit(), math.nan
    frame = result.to_frame()
    expected = {
        "support": [4, 4, 4, 0],
        "label_agreement": [2 / 4, 1, nan, nan],
        "adherence": [3 / 4, 3 / 4, nan, nan],
        "counterfactuals": [6, 4, 4, 0],
        "distinct": [4, 4, 2, 0],
        "counterfactual_adherence": [5 / 6, 3 / 4, 3 / 4, nan],
    }
    for name, values in expected.items():
        assert frame[name].tolist() == pytest.approx(values, nan_ok=True), name
    assert (frame.lower[0], frame.upper[0]) == pytest.approx(stats.binomtest(3, 4).proportion_ci(0.95))
    assert (frame.then[1], frame.observed[1], frame.source[0]) == ("b 50%, a 50%", "b 75%, a 25%", "a book")
    assert (result.adherence, result.counterfactual_adherence) == pytest.approx((3 / 4, (5 / 6 + 1.5) / 3))
    assert result.metrics == pytest.approx({"accuracy": 5 / 6})
    assert set(result.falling_short(0.25)) == {"exact", "soft", "fair", "idle"}
    assert result.falling_short(0.03) == {"idle": "no data"}


def test_the_audit_agrees_with_what_validation_logs():
    module, rules = world.Validated(), RuleSet([world.RULES[1]], world.RULES.labels)
    data = RuleAugmentDataModule(world.loader(), rules, val=world.loader(60, seed=1))
    (logged,) = world.trainer(world.plugin(rules)).validate(module, datamodule=data, verbose=False)
    result = audit(module, world.loader(60, seed=1), rules)
    assert 0 < result.adherence < 1
    assert (result.adherence, result.counterfactual_adherence) == pytest.approx(
        (logged["dfdl/val_adherence"], logged["dfdl/val_counterfactual_adherence"])
    )


def test_the_model_and_the_random_streams_are_left_as_they_were():
    model = world.Net(noisy=True)
    model.trunk[2].eval()
    before, state, python = world.weights(model), torch.get_rng_state(), random.getstate()
    audit(model, world.loader(shuffle=True), world.RULES)
    world.assert_same(model, before, 0)
    assert model.training and not model.trunk[2].training
    assert torch.equal(torch.get_rng_state(), state) and random.getstate() == python


def test_each_of_the_loaders_rows_counts_once():
    def support(**kwargs):
        return audit(Sign(), DataLoader(TensorDataset(X, Y), batch_size=4, **kwargs), RULES).table.support[0]

    assert support(shuffle=True, drop_last=True) == 4
    assert support(sampler=SubsetRandomSampler([0, 0, 3, 4])) == 2


def test_a_modules_batch_transfer_hooks_run():
    class Flipped(Sign, world.L.LightningModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch if self.trainer.training else [-batch[0], batch[1]]

    assert audit(Flipped(), DataLoader(TensorDataset(X, Y)), RULES).table.adherence[0] == 1 / 4


def test_records_dict_batches_and_a_function_that_returns_labels():
    texts = ["a prize", "hello", "hello prize"]
    rules = RuleSet([Rule("prize", Contains("prize"), "spam", InsertWord("prize"))], ["ham", "spam"])
    loader = DataLoader([{"length": len(text), "y": 1} for text in texts], batch_size=2)
    result = audit(
        lambda lengths: ["spam" if n > 10 else "ham" for n in lengths],
        loader,
        rules,
        inputs="length",
        target="y",
        records=texts,
        encode=len,
        examples=5,
    )
    assert (result.adherence, result.counterfactual_adherence) == (0.5, 1)
    assert result.examples.to_dict("records") == [{"rule": "prize", "row": 0, "record": "a prize", "predicted": "ham"}]


def test_subgroups():
    for by in (lambda x: bool(x[1] > 0), [True, True, True, False, False, True]):
        groups = sign_audit(by=by).by_group.query("rule == 'exact'")
        assert groups[["group", "support", "adherence", "counterfactuals"]].to_numpy().tolist() == [
            ["False", 1, 0, 2],
            ["True", 3, 1, 4],
        ]


def test_multi_label_shows_labels_per_row_and_questions_probabilities():
    rules = RuleSet([Rule("r", POSITIVE, "a")], ["a", "b"], multilabel=True)
    loader = DataLoader(TensorDataset(X, torch.ones(6, 2)), batch_size=4)
    with pytest.warns(DFDLWarning, match="outputs='probabilities'"):
        result = audit(lambda x: 1 / (1 + (-x).exp()), loader, rules)
    assert (result.adherence, result.table.labels_per_row[0], result.metrics) == (1, 2, {"micro F1": 1})


@pytest.mark.parametrize("truth", [[0.8, 0.2, 0.0], [0.6, 0.3, 0.1], [0.95, 0.05, 0.0]])
def test_a_soft_rules_bounds_cover_the_truth(truth):
    rules, rng = RuleSet([Rule("r", bool, {"a": 0.8, "b": 0.2})], list("abc")), np.random.default_rng(0)
    true_adherence = 1 - np.abs(np.subtract(truth, [0.8, 0.2, 0])).sum() / 2
    tables = pd.concat(
        audit_predictions(rng.choice(3, 60, p=truth), [1] * 60, rules, confidence=0.8).table for _ in range(150)
    )
    assert ((tables.lower <= true_adherence + 1e-9) & (true_adherence - 1e-9 <= tables.upper)).mean() >= 0.8
    assert (tables.upper - tables.lower).mean() < 0.35


def test_coverage_overlaps_and_conflicts():
    rules = RuleSet(
        [
            Rule("x", Contains("x"), "a"),
            Rule("y", Contains("y"), AnyOf("a", "b")),
            Rule("z", Contains("z"), Never("a")),
        ],
        list("abc"),
    )
    frame = coverage(rules, ["x", "x y", "x z", "y z", "w"], ["a", "b", "a", None, "a"])
    assert frame.drop(columns="rule").to_numpy() == pytest.approx(
        np.array([[3, 0.6, 0.4, 0.2, 2 / 3], [2, 0.4, 0.4, 0, 1], [2, 0.4, 0.4, 0.2, 0]])
    )


def test_a_saved_audit_reads_back_and_a_newer_one_is_refused():
    result = sign_audit(by=0, examples=1)
    result.save("audit.json")
    read = Audit.read("audit.json")
    for name in ("table", "by_group", "examples"):
        pd.testing.assert_frame_equal(getattr(read, name), getattr(result, name), check_dtype=False)
    assert repr(read) == repr(result)
    Path("new.json").write_text(json.dumps(json.loads(Path("audit.json").read_text()) | {"version": 4}))
    Path("other.json").write_text("[]")
    for path, message in (("new.json", "Upgrade"), ("other.json", "not a saved audit")):
        with pytest.raises(DFDLError, match=message):
            Audit.read(path)


HARD = RuleSet([Rule("exact", POSITIVE, "b"), Rule("never", Between(high=0, field=0), Never("b"))], ["a", "b"])


def test_certified_adherence_is_certifys_own_radius_where_the_class_obeys():
    options = {"n": 2000, "progress": False}
    rows = certify_adherence(Sign(), TensorDataset(X, Y), HARD, sigma=1.0, **options)
    own = certify(Sign(), TensorDataset(X, Y), 1.0, **options).to_frame()
    assert rows.obeys.tolist() == [True, True, True, False, True, False]
    assert rows.radius.tolist() == pytest.approx(own.radius.where(rows.obeys).tolist(), nan_ok=True)
    margins = X.sum(dim=1).abs().numpy() / math.sqrt(2)
    assert ((rows.radius < margins) & (rows.radius > margins - 0.3))[rows.obeys].all()
    summary = sign_audit(HARD, sigma=1.0, certify_kwargs=options).certified
    assert summary[["rows", "r = 0", "r = 1", "r = 2"]].to_numpy().tolist() == [[4, 0.75, 0.75, 0], [2, 0.5, 0, 0]]


def test_a_majority_of_allowed_votes_is_no_certificate():
    class Split(nn.Module):
        def forward(self, x):  # "c" wins with 40%, though the allowed "a" and "b" have 60% together
            return nn.functional.one_hot(
                torch.bucketize(x[:, 0].contiguous(), torch.tensor(stats.norm.ppf([0.3, 0.6])).float()), 3
            ).float()

    rules = RuleSet([Rule("r", lambda x: True, Never("c"))], list("abc"))
    assert (
        certify_adherence(Split(), [(torch.zeros(1), 0)], rules, sigma=1.0, n=5000, progress=False).radius.isna().all()
    )


def test_one_logit_is_certified_at_its_threshold():
    rules = RuleSet([Rule("r", lambda x: True, "spam")], ["ham", "spam"], threshold=torch.tensor(1.0).sigmoid().item())
    rows = certify_adherence(
        nn.Flatten(0), [(torch.tensor([x]), 0) for x in (0.5, 2.0)], rules, sigma=0.5, n=5000, progress=False
    )
    assert math.isnan(rows.radius[0]) and 0.85 < rows.radius[1] < 1


@pytest.mark.parametrize(
    ("rules", "message"),
    [(RULES, "soft or Unchanged rules 'soft', 'fair'"), (RuleSet(HARD, ["a", "b"], multilabel=True), "single-label")],
)
def test_other_rules_are_not_certified(rules, message):
    with pytest.raises(DFDLError, match=message):
        sign_audit(rules, sigma=1.0)


def test_a_sigmoid_is_not_taken_for_a_logit():
    rules, model = (
        RuleSet([Rule("r", lambda x: True, "spam")], ["ham", "spam"]),
        nn.Sequential(nn.Flatten(0), nn.Sigmoid()),
    )
    rows = [(torch.tensor([x]), 0) for x in (-5.0, 5.0)]
    assert audit(model, DataLoader(rows, 2), rules).adherence == 0.5
    assert certify_adherence(model, rows, rules, sigma=0.5, n=200, progress=False).obeys.tolist() == [False, True]


@pytest.mark.parametrize(("choices", "expected"), [([1.0, -1.0], 0), ([1.0], math.nan)])
@pytest.mark.filterwarnings("ignore:Every counterfactual")
def test_a_counterfactual_that_changes_nothing_is_no_evidence(choices, expected):
    rules = RuleSet([Rule("fair", POSITIVE, Unchanged(), SetField(0, choices=choices))], ["a", "b"])
    result = audit(Sign(), DataLoader([(torch.tensor([1.0, 0.0]), 0)] * 20, 8), rules)
    assert result.counterfactual_adherence == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("rows", [TensorDataset(X), X], ids=["(x,)", "x"])
def test_rows_need_no_labels(rows):
    result = audit(Sign(), DataLoader(rows, 4), RULES)
    assert (result.adherence, result.table.counterfactual_adherence[0], result.metrics) == (3 / 4, 5 / 6, {})


def test_predicted_labels_that_are_numbers_go_by_name():
    rules = RuleSet([Rule("down", lambda x: x < 0, -1), Rule("up", lambda x: x > 0, 1)], labels=[-1, 0, 1])
    result = audit_predictions([-1, 1, 0], [-5, 5, 0], rules, targets=[-1, 1, 1])
    assert (result.adherence, result.metrics["accuracy"]) == (1, 2 / 3)


def test_a_collate_that_sorts_is_refused():
    loader = DataLoader(TensorDataset(X, Y), 6, collate_fn=lambda rows: torch.utils.data.default_collate(rows[::-1]))
    with pytest.raises(DFDLError, match="reorders the rows"):
        audit(Sign(), loader, RULES)


def test_a_generator_that_returns_nothing_is_named_and_fails_the_gate():
    rules = RuleSet([Rule("forgetful", POSITIVE, "b", lambda x, rng: None)], ["a", "b"])
    with pytest.warns(DFDLWarning, match="Every counterfactual of rule 'forgetful'"):
        assert sign_audit(rules).falling_short(0.0) == {"forgetful": "every counterfactual was dropped"}


def test_records_come_from_the_data_module_and_are_never_guessed_for_a_loader():
    rules = RuleSet([Rule("raw", Between(low=5, field="tens"), "b", SetField("tens", 30))], ["a", "b"])
    rows = [{"tens": 10 * first, "second": second} for first, second in X.tolist()]
    loader = DataLoader([{"x": x, "y": y} for x, y in zip(X, Y, strict=True)], batch_size=4)
    options = {"inputs": "x", "target": "y", "records": {"train": rows[::-1], "val": rows}}
    options["encode"] = lambda row: torch.tensor([row["tens"] / 10, row["second"]])
    result = audit(Sign(), RuleAugmentDataModule(loader, rules, val=loader, **options), rules)
    assert (result.adherence, result.counterfactual_adherence) == (3 / 4, 1)
    with pytest.raises(DFDLError, match="only the rows of the loader"):
        audit(Sign(), loader, rules, **options)
    with pytest.raises(DFDLError, match="encode= just what inputs= picks"):
        audit(Sign(), loader, rules, **options | {"records": rows, "encode": lambda row: {"x": row}})
