"""Where rules conflict the higher level stands, whether a batch is made row by row or as a whole."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl import DFDLError, Rule, RuleAugmentDataModule, RuleLoader, RuleLoss, RuleSet
from lightning_dfdl.rules import (
    Always,
    AtLeast,
    AtMost,
    Between,
    Decreasing,
    Implies,
    Increasing,
    Never,
    SetField,
    Unchanged,
)
from tests.training.world import Validated, plugin, trainer

AGE, INCOME = 0, 1
MINORS = Rule("minors", Between(high=17, field=AGE), Never("approve"), SetField(AGE, 17), level="must")
RICH = Rule("rich", Between(low=5, field=INCOME), "approve", SetField(INCOME, 6))
PEOPLE = torch.tensor([[16.0, 1], [16, 8], [40, 1], [40, 8]]).repeat(16, 1)


@pytest.fixture(params=["whole batch", "row by row"])
def ruleset(request):
    """Build rule sets whose first condition is read on whole columns, or is a function that runs row by row."""

    def build(*rules, labels=("deny", "approve"), **options):
        plain = [replace(rules[0], when=lambda record: rules[0].when(record)), *rules[1:]]
        return RuleSet(rules if request.param == "whole batch" else plain, labels, **options)

    return build


def data(x=PEOPLE, y=None):
    return DataLoader(TensorDataset(x, torch.zeros(len(x), dtype=torch.long) if y is None else y), batch_size=len(x))


def drawn(ruleset, *rules, epochs=6, x=PEOPLE, **options):
    """Yield the rule, the real row, its (tries, fields) counterfactuals and their stretches, for each entry."""
    loader = RuleLoader(data(x), ruleset(*rules), **options)
    for _ in range(epochs):
        ((_, made),) = loader
        tries = torch.stack([batch[0] for batch in (made.batch, *made.more)], dim=1)
        for row, rule in zip(made.rows, made.rules, strict=True):
            yield rules[rule].name, x[row], tries[row], made.stretches[row]


def test_a_should_is_not_trained_where_a_must_stands_against_it(ruleset):
    found = {(name, *row.tolist(), *tries[0].tolist()) for name, row, tries, _ in drawn(ruleset, MINORS, RICH)}
    minors = {("minors", age, income, 17, income) for age in (16, 40) for income in (1, 8)}
    assert found == minors | {("rich", 40, income, 40, 6) for income in (1, 8)}


def test_rules_of_one_level_are_all_trained_as_released(ruleset):
    found = drawn(ruleset, replace(MINORS, level="should", target=None), RICH)
    assert {row[AGE].item() for name, row, _, _ in found if name == "rich"} == {16, 40}


def test_the_hardest_is_chosen_among_the_tries_that_stand(ruleset):
    owners = Rule("owners", Between(low=5, field=INCOME), "approve", SetField(AGE, choices=[15, 17, 30, 50]))
    found = [entry for entry in drawn(ruleset, MINORS, owners, hardest=3) if entry[0] == "owners"]
    assert all((tries[stretches >= 0, AGE] > 17).all() and row[INCOME] == 8 for _, row, tries, stretches in found)
    assert {int((stretches >= 0).sum()) for *_, stretches in found} == {1, 2, 3}


@pytest.mark.parametrize(("level", "crosses"), [("should", False), ("must", True)])
def test_an_invariance_yields_across_the_edge_of_a_must(ruleset, level, crosses):
    blind = Rule("blind", Always(), Unchanged(within=0.01), SetField(AGE, choices=[17, 30]), level=level)
    found = {
        (row[AGE].item(), t[0, AGE].item()) for name, row, t, _ in drawn(ruleset, MINORS, blind) if name == "blind"
    }
    assert found == {(16, 17), (40, 30)} | ({(16, 30), (40, 17)} if crosses else set())


@pytest.mark.parametrize(("direction", "cut"), [(Increasing, False), (Decreasing, True)])
def test_a_sweep_is_cut_where_a_must_pushes_against_it(ruleset, direction, cut):
    ages = Rule("ages", Always(), direction("approve", AGE, over=(10, 26)))
    found = [entry for entry in drawn(ruleset, MINORS, ages, epochs=2) if entry[0] == "ages"]
    for _, row, tries, stretches in found:
        kept = stretches >= 0  # a point that is alone on its side has nothing to be compared with
        assert stretches[kept].tolist() == ((tries[kept, AGE] > 17) * cut).tolist() and kept.sum() >= 9 - cut
        assert tries[0, AGE] == 10 and (tries[-1, AGE] == 26 or not kept[-1])
        assert (tries[:, INCOME] == row[INCOME]).all() and (tries[:, AGE] % 1 == 0).all()
        assert (tries[kept, AGE].diff() >= 0).all()
    assert len(found) > 30


def test_a_sweep_stays_inside_its_own_condition(ruleset):
    adults = Rule("adults", Between(low=20, field=AGE), Increasing("approve", AGE, over=(10, 50)))
    found = list(drawn(ruleset, adults, epochs=1))
    assert len(found) == 32
    for _, row, tries, stretches in found:
        assert row[AGE] == 40 and (tries[stretches >= 0, AGE] >= 20).all()
        assert stretches[0] == -1 and stretches[-1] == 0 and tries[-1, AGE] == 50


def test_both_paths_draw_in_proportion_to_the_odds(ruleset):
    rules = ruleset(MINORS, Rule("poor", Between(high=1, field=INCOME), Never("approve"), SetField(INCOME, 0)))
    loss = RuleLoss(rules)
    loss.adapting.observe(torch.tensor([[50.0, 0], [50, 0]]))  # the must is broken on every row
    loss.update()
    ((_, made),) = RuleLoader(data(PEOPLE.repeat(30, 1)), loss)
    assert np.mean(made.rules == 0) == pytest.approx(4 / 5, abs=0.03)


def test_musts_that_conflict_on_a_real_row(ruleset):
    with pytest.raises(DFDLError, match=r"musts 'minors' and 'rich' on training row 1\. Narrow"):
        RuleLoader(data(), ruleset(MINORS, replace(RICH, level="must")))


def test_musts_that_conflict_only_on_a_counterfactual(ruleset):
    x = torch.tensor([[40.0, 1], [40, 1], [40, 8]])
    with pytest.raises(
        DFDLError, match=r"'minors' and 'rich' on the counterfactual .* 'minors' made of training row 2"
    ):
        list(drawn(ruleset, MINORS, replace(RICH, level="must"), x=x, epochs=30))


@pytest.mark.parametrize(
    "pair",
    [
        Rule("pair", Always(), Unchanged(within=0.1), SetField(AGE, 17), level="must"),
        Rule("pair", Always(), Decreasing("approve", AGE, over=(10, 50)), level="must"),
    ],
    ids=["invariance", "direction"],
)
def test_musts_that_conflict_on_a_pair(ruleset, pair):
    young = replace(MINORS, then=AtMost("approve", 0.1))
    old = Rule("old", Between(low=18, field=AGE), AtLeast("approve", 0.6), SetField(AGE, 30), level="must")
    with pytest.raises(DFDLError, match=r"musts 'minors', 'old' and 'pair' on .* training row 0"):
        list(drawn(ruleset, young, old, pair, x=PEOPLE[2:3], epochs=30))


def test_a_relation_of_labels_is_not_trained_where_musts_break_it():
    must = Rule("must", Between(high=17, field=AGE), ["a", Never("b")], SetField(INCOME, 0), level="must")
    rules = RuleSet([must, Rule("implies", Always(), Implies("a", "b"))], ["a", "b"], multilabel=True)
    ((_, made),) = RuleLoader(data(PEOPLE[:4], torch.zeros(4, 2)), rules)
    assert made.rows[made.rules == 1].tolist() == [2, 3]


def test_a_relation_of_labels_sees_real_rows_beside_a_rule_that_edits_every_row(ruleset):
    edits = Rule("edits", Always(), "a", SetField(INCOME, 0))
    rules = ruleset(edits, Rule("implies", Always(), Implies("a", "b")), labels=["a", "b"], multilabel=True)
    ((_, made),) = RuleLoader(data(PEOPLE.repeat(8, 1), torch.zeros(512, 2)), rules)
    assert (made.rules == 1).sum() == 512 and (made.batch[0][:, INCOME] > 0).float().mean() == pytest.approx(
        0.5, abs=0.1
    )


class ByAge(nn.Module):
    """Approves exactly the adults."""

    def __init__(self):
        super().__init__()
        self.out = nn.Linear(2, 1)
        self.out.weight.data, self.out.bias.data = torch.tensor([[1.0, 0]]), torch.tensor([-17.5])

    def forward(self, x):
        return self.out(x)


class Lender(Validated):
    def validation_step(self, batch, batch_idx):
        self(batch[0])


@pytest.mark.parametrize("level", ["must", "should"])
def test_a_rule_that_yields_is_not_counted_against_the_model(ruleset, level):
    rules = ruleset(replace(MINORS, level=level), RICH)
    wrapped = RuleAugmentDataModule(data(), rules, val=data())
    (logged,) = trainer(plugin(rules)).validate(Lender(ByAge()), datamodule=wrapped, verbose=False)
    assert logged["dfdl/val_adherence/rich"] == (1.0 if level == "must" else 0.5)
    assert (logged["dfdl/val_counterfactual_adherence/rich"] == 1) == (level == "must")
    assert logged["dfdl/val_adherence/minors"] == logged["dfdl/val_counterfactual_adherence/minors"] == 1
