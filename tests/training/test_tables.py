"""``from_table`` trains as the loaders that a user would build by hand do, and a batch may be a DataFrame."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl import DFDLError, DomainFaithfulCallback, Rule, RuleAugmentDataModule, RuleLoader, RuleSet, audit
from lightning_dfdl.rules import Always, AtMost, Between, Equals, Increasing, Satisfy, SetField
from tests.training.world import Validated, assert_same, trainer

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "age": RNG.integers(20, 70, 64),
        "granted": RNG.choice(["yes", "no"], 64),
        "home": RNG.choice(["own", "rent"], 64),
        "debt": np.where(RNG.random(64) < 0.2, np.nan, RNG.integers(10, size=64)),
    }
)
NUMBERS = make_pipeline(SimpleImputer(), StandardScaler())
ENCODER = make_column_transformer((NUMBERS, ["age", "debt"]), (OneHotEncoder(), ["home"])).fit(TABLE)
MINORS = Rule("minors", Between(high=17, field="age"), "no", SetField("age", 17))
RULES = RuleSet(
    [
        MINORS,
        Rule("rent", Equals("rent", "home"), "no", SetField("home", "rent")),
        Rule("debt", Always(), Increasing("no", "debt")),
    ],
    ["yes", "no"],
)


def encoded(table):
    return torch.tensor(ENCODER.transform(table)).float()


class OfTables(Validated):
    def forward(self, table):
        return self.net(encoded(table if hasattr(table, "iloc") else table.to_pandas()))


def trained(data, kind=Validated):
    torch.manual_seed(0)
    module = kind(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)))
    fitted = trainer(DomainFaithfulCallback(RULES))
    fitted.fit(module, data)
    return module, fitted.callback_metrics["dfdl/val_counterfactual_adherence"]


@pytest.fixture(scope="module")
def by_hand():
    rows = TensorDataset(encoded(TABLE), torch.tensor((TABLE["granted"] == "no").to_numpy()).long())
    train, val, records = DataLoader(rows, 16, shuffle=True), DataLoader(rows, 16), {"train": TABLE, "val": TABLE}
    return trained(RuleAugmentDataModule(train, RULES, val=val, records=records, encode_batch=ENCODER))


def as_kind(kind):
    if kind == "path":
        TABLE.to_csv("loans.csv", index=False)
        return "loans.csv"
    if kind == "polars":
        return pytest.importorskip("polars").from_pandas(TABLE)
    return TABLE.assign(granted=(TABLE["granted"] == "no") * 1) if kind == "positions" else TABLE


@pytest.mark.parametrize("kind", ["pandas", "polars", "path", "positions"])
@pytest.mark.parametrize("encoder", [ENCODER, None], ids=["tensors", "tables"])
def test_a_table_trains_as_loaders_by_hand_do(by_hand, kind, encoder):
    table = as_kind(kind)
    data = RuleAugmentDataModule.from_table(
        table, RULES, target="granted", encode_batch=encoder, val=table, batch_size=16
    )
    module, adherence = trained(pickle.loads(pickle.dumps(data)), Validated if encoder else OfTables)
    assert_same(module, by_hand[0])
    assert adherence == by_hand[1]


def as_a_table(samples):
    return pd.DataFrame([record for record, _ in samples]), torch.tensor([label for _, label in samples])


def test_ones_own_collate_function_may_give_a_dataframe(by_hand):
    samples = [(row, int(row.pop("granted") == "no")) for row in TABLE.to_dict("records")]
    train, val = (DataLoader(samples, 16, shuffle=shuffle, collate_fn=as_a_table) for shuffle in (True, False))
    assert_same(trained(RuleAugmentDataModule(train, RULES, val=val), OfTables)[0], by_hand[0])


def test_the_audit_takes_the_data_module(by_hand):
    data = RuleAugmentDataModule.from_table(TABLE, RULES, target="granted", encode_batch=ENCODER, val=TABLE)
    of_table = audit(by_hand[0], TABLE, RULES, target="granted", encode_batch=ENCODER)
    pd.testing.assert_frame_equal(audit(by_hand[0], data, RULES).table, of_table.table)


def test_values_and_several_labels_come_in_the_labels_order():
    table = pd.DataFrame({"b": [0, 1], "age": [30, 40], "a": [True, True]})
    several = RuleSet([Rule("r", MINORS.when, "a", MINORS.counterfactual)], ["a", "b"], multilabel=True)
    value = RuleSet([Rule("r", MINORS.when, AtMost("b", 0), MINORS.counterfactual)], ["b"], regression=True)
    for rules, target, wanted in (
        (several, ["b", "a"], [[[30.0], [40.0]], [[1.0, 0.0], [1.0, 1.0]]]),
        (value, "b", [[[30.0, 1.0], [40.0, 1.0]], [0.0, 1.0]]),
    ):
        data = RuleAugmentDataModule.from_table(table, rules, target=target, val=table[["a", "age", "b"]])
        torch.testing.assert_close(next(iter(data.val_dataloader())), list(map(torch.tensor, wanted)))


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TABLE, {"target": "grnted"}, "Did you mean 'granted'"),
        (TABLE, {"target": ["granted", "home"]}, "the one column of labels"),
        (TABLE, {"target": "home"}, "'home' holds .* and the labels are"),
        (TABLE, {"target": "debt"}, "has no 'debt'"),
        (TABLE[:0], {}, "has no rows"),
        (TABLE.drop(columns="home"), {}, "has a gap .* SimpleImputer"),
        (TABLE, {"encode_batch": lambda table: table}, "Encode its text columns too"),
        (TABLE.to_numpy(), {}, "is a ndarray"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(table, options, message):
    with pytest.raises(DFDLError, match=message):
        RuleAugmentDataModule.from_table(table, RuleSet([MINORS], RULES.labels), **{"target": "granted", **options})


def test_many_batches_are_encoded_at_once_and_come_out_the_same():
    calls = []

    def counting(table):
        calls.append(len(table))
        return ENCODER.transform(table)

    def batches(rows):
        loader = RuleLoader(DataLoader(rows, 4), RULES, records=TABLE, encode_batch=counting)
        calls.clear()
        return [(batch, made.batch, made.more, made.before, made.rules, made.matches) for batch, made in loader]

    rows = TensorDataset(encoded(TABLE), torch.arange(64) % 2)
    one_by_one = batches(list(rows))
    assert len(calls) == 16
    torch.testing.assert_close(batches(rows), one_by_one)
    assert len(calls) == 2


def test_rows_that_are_written_to_during_a_pass_are_edited_as_they_are_then():
    rows = TensorDataset(torch.zeros(12, 2), torch.zeros(12).long())
    rules = RuleSet([Rule("high", Between(low=2, field=1), "no", SetField(1, 2.0))], RULES.labels)
    for number, (_, made) in enumerate(RuleLoader(DataLoader(rows, 4), rules)):
        assert made.batch[0].tolist() == [[number, 2]] * 4
        rows.tensors[0].add_(1)


@pytest.mark.parametrize(
    ("then", "generator"),
    [
        ("no", SetField("age", 17)),
        ("no", Satisfy(MINORS.when)),
        ("no", lambda row, rng: {**row, "age": 17}),
        (Increasing("no", "age"), None),
    ],
    ids=["SetField", "Satisfy", "function", "direction"],
)
def test_an_edit_that_the_encoder_drops_is_refused(then, generator):
    rules = RuleSet([Rule("young", MINORS.when if generator else Always(), then, generator)], RULES.labels)
    table = TABLE.assign(decade=TABLE["age"] // 10)
    data = RuleAugmentDataModule.from_table(table, rules, target="granted", encode_batch=lambda t: t[["decade"]] / 10)
    with pytest.raises(DFDLError, match=r"'young' cannot be trained: .* never changes the model's inputs"):
        trainer(DomainFaithfulCallback(rules)).fit(Validated(nn.Linear(1, 2)), data)
