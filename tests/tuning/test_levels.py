"""The search drops what the validation labels refute, and puts the rules' targets before the metric."""

import pytest

from lightning_dfdl import DFDLError, DFDLWarning, Rule, RuleAugmentDataModule, RuleSet, audit, search
from lightning_dfdl.rules import Between, Equals, SetField
from lightning_dfdl.tuning import read_trials
from tests.training.world import assert_same, trainer
from tests.tuning.test_search import CPU, Learner, flagged

pytestmark = pytest.mark.filterwarnings("ignore::lightning_dfdl.DFDLWarning")
SOUND = Rule("flag", Equals(1, 3), "b", SetField(3, 1.0))
OPTIONS = CPU | {"max_epochs": 12, "check_val_every_n_epoch": 12}


def wrong(**options):
    return Rule("<b>wrong</b>", Between(low=0.5, field=0) & Equals(0, 3), "c", **options)


def searched(*members, n_trials=4, model=Learner, monitor="accuracy", options=OPTIONS, **more):
    rules = RuleSet(members, list("abc"))
    data = RuleAugmentDataModule(flagged(64, 0, 0), rules, val=flagged(128, 1, 0.5))
    return search(model, data, rules, monitor, n_trials=n_trials, trainer_kwargs=options, **more), rules, data


def test_a_refuted_rule_is_dropped_and_the_result_repeats_the_winner():
    with pytest.warns(DFDLWarning, match=r"without the rules .*'<b>wrong</b>' \(0 of \d+ labels agree\)"):
        result, _, data = searched(SOUND, wrong(), storage="study.db", guess={"alpha": 0.8})
    frame = read_trials("study.db")
    assert frame.role.tolist() == ["baseline", "guess", "trimmed", "sampled"]
    assert frame["dropped rules"].tolist() == [0, 0, 1, 1]
    assert list(result.dropped) == ["<b>wrong</b>"] and result.winner.metric > frame.metric[:2].max()
    trainer(result.callback, max_epochs=12).fit(again := Learner(), datamodule=data)
    assert_same(Learner.load_from_checkpoint(result.checkpoint), again)

    page = result._repr_html_()
    assert page.count("<table") == 2 and f"{result.winner.metric:.3f}" in page
    assert "&lt;b&gt;wrong" in page and "<b>" not in page

    resumed = searched(SOUND, wrong(), storage="study.db", guess={"alpha": 0.8}, n_trials=5)[0]
    assert resumed.to_frame()["dropped rules"].tolist() == [0, 0, 1, 1, 1]
    with pytest.raises(DFDLError, match="made with drop_rules=True"):
        searched(SOUND, wrong(), storage="study.db", drop_rules=False)


def test_refuted_rules_stay_where_the_guess_did_better_with_them():
    result = searched(SOUND, wrong(), goal="adherence", tolerance=1.0, guess={"alpha": 0.9})[0]
    assert result.to_frame()["dropped rules"].tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize(
    ("rule", "options"), [({"level": "must"}, {}), ({"target": 0.9}, {}), ({}, {"drop_rules": False})]
)
def test_some_rules_are_never_dropped(rule, options):
    result = searched(SOUND, wrong(**rule), n_trials=3, options=CPU | {"max_epochs": 1}, **options)[0]
    assert result.to_frame().role.tolist() == ["baseline", "guess", "sampled"] and not result.dropped


LAW = Rule("law", Equals(1, 3), "a", SetField(3, 1.0), level="must")


def test_a_must_that_costs_accuracy_wins_with_weights_that_meet_it():
    result, rules, _ = searched(LAW, n_trials=2, options=CPU | {"max_epochs": 25}, callback_kwargs={"balanced": False})
    assert result.helped and result.winner.metric < result.baseline.metric
    assert result.winner.target_shortfall == 0 < result.baseline.target_shortfall
    assert audit(Learner.load_from_checkpoint(result.checkpoint), flagged(128, 1, 0.5), rules).adherence == 1


def test_a_tolerance_still_holds_and_a_missed_target_is_told():
    with pytest.warns(DFDLWarning, match="The winner misses the rules' targets by"):
        result = searched(LAW, n_trials=2, goal="adherence", tolerance=0.0)[0]
    assert result.alpha == 0
