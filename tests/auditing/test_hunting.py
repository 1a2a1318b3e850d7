"""Rules on scores, sweeps, ``hardest``, examples and precedence, each against a closed form."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats
from torch.utils.data import DataLoader, SubsetRandomSampler

from lightning_dfdl import DFDLError, Never, Rule, RuleSet, Unchanged, audit
from lightning_dfdl.auditing import Audit, audit_predictions
from lightning_dfdl.rules import (
    Always,
    AtLeast,
    AtMost,
    Between,
    Decreasing,
    DrawFrom,
    Implies,
    Increasing,
    NotTogether,
    Perturb,
    SetField,
)

X = torch.rand(200, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
A, B = X.numpy().T
LABELS = ["no", "yes"]


def audited(model, *rules, rows=X, labels=LABELS, space=None, **options):
    space = {"outputs": "probabilities"} if space is None else space
    return audit(model, DataLoader(rows, 64), RuleSet(rules, labels, **space), **options)


def product(x):
    """Rises with field 0 where field 1 is over a half, and falls with it elsewhere."""
    return 0.5 + x[:, 0] * (x[:, 1] - 0.5)


P = product(X).numpy()
KINDS = {
    "one logit": (lambda x: product(x).logit(), LABELS, {"outputs": "logits"}),
    "three classes": (
        lambda x: torch.stack([(1 - product(x)) / 3, product(x), 2 * (1 - product(x)) / 3], 1),
        ["no", "yes", "maybe"],
        {"outputs": "probabilities"},
    ),
    "multi-label": (
        lambda x: torch.stack([x[:, 0] * 0, product(x).logit()], 1),
        LABELS,
        {"multilabel": True, "outputs": "logits"},
    ),
    "regression": (product, ["yes"], {"regression": True}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_rule_on_scores(kind):
    model, labels, space = KINDS[kind]
    whole, real, made = {"over": (0, 1), "within": 0.1}, "adherence", "counterfactual_adherence"
    cases = [
        (AtLeast("yes", 0.4), None, real, P >= 0.4),
        (AtMost("yes", 0.6), None, real, P <= 0.6),
        (AtLeast("yes", 0.4), SetField(0, 1.0), made, B >= 0.4),
        (Increasing("yes", 0, **whole), None, made, B >= 0.4),
        (Decreasing("yes", 0, **whole), None, made, B <= 0.6),
        (Increasing("yes", 0, within=0.1), None, made, (0.5 - B) * np.ptp(A) <= 0.1),
        (Increasing("yes", within=0.1), SetField(0, 1.0), made, P - B <= 0.1),
        (Decreasing("yes", within=0.1), SetField(0, 1.0), made, B - P <= 0.1),
        (Unchanged(within=0.1), SetField(0, 1.0), made, np.abs(B - P) <= 0.1),
    ]
    rules = [Rule(str(n), Always(), then, edit) for n, (then, edit, _, _) in enumerate(cases)]
    table = audited(model, *rules, labels=labels, space=space).table
    assert all(0.05 < obeys.mean() < 0.95 for *_, obeys in cases)
    assert [table[column][n] for n, (_, _, column, _) in enumerate(cases)] == [obeys.mean() for *_, obeys in cases]


def test_rules_that_relate_labels():
    rules = Rule("i", Always(), Implies("no", "yes")), Rule("n", Always(), NotTogether("no", "yes"))
    result = audited(lambda x: x, *rules, space={"multilabel": True, "outputs": "probabilities"}, examples=1)
    assert result.table.adherence.tolist() == [((A <= 0.5) | (B > 0.5)).mean(), ((A <= 0.5) | (B <= 0.5)).mean()]
    assert result.examples.row.tolist() == [(A - B).argmax(), np.minimum(A, B).argmax()]


def test_hardest_finds_a_narrow_dip_wherever_it_lies():
    def dipping(x):  # each row's dip has its own place, and is a thirtieth of the range wide
        return 0.4 + 0.1 * x[:, 0] - 0.2 * ((x[:, 0] - 0.1 - 0.8 * x[:, 1]).abs() < 1 / 60)

    rule = Rule("up", Always(), Increasing("yes", 0, over=(0, 1)))
    by_default, hunted = (audited(dipping, rule, hardest=k, examples=1) for k in (1, 32))
    assert by_default.counterfactual_adherence > 0.1 and hunted.counterfactual_adherence == 0
    (worst,) = hunted.examples.to_dict("records")
    start, end = (float(value) for value in worst["edit"].removeprefix("0: ").split(" → "))
    assert abs(end - 0.1 - 0.8 * B[worst["row"]]) < 1 / 60
    assert (worst["score"], worst["edited_score"]) == pytest.approx((0.4 + 0.1 * start, 0.2 + 0.1 * end))


def test_a_slow_fall_adds_up_and_junk_breaks_a_sweep():
    rule = Rule("up", Always(), Increasing("yes", 0, over=(0, 1)))
    assert audited(lambda x: 0.5 - 0.02 * x[:, 0], rule).counterfactual_adherence == 0
    for junk in (math.nan, math.inf):
        holes = audited(lambda x, junk=junk: x[:, 0].masked_fill((x[:, 0] == 0.5) & (x[:, 1] < 0.3), junk), rule)
        assert holes.counterfactual_adherence == (B >= 0.3).mean()


@pytest.mark.parametrize("hardest", [1, 4])
def test_a_row_obeys_only_if_all_its_tries_do(hardest):
    rule = Rule("r", Always(), "yes", lambda x, rng: torch.tensor([rng.random(), x[1]]))
    result = audited(lambda x: (x[:, 0] > 0.2).double(), rule, rows=X.repeat(5, 1), hardest=hardest)
    assert stats.binomtest(round(1000 * result.counterfactual_adherence), 1000, 0.8**hardest).pvalue > 0.001


def test_hardest_leaves_a_soft_rules_shares_alone():
    rule = Rule("r", Always(), {"yes": 0.8, "no": 0.2}, Perturb(0.3, field=0))
    assert len({audited(lambda x: x[:, 0].clamp(0, 1), rule, hardest=k).counterfactual_adherence for k in (1, 8)}) == 1


def test_examples_are_the_worst_pairs_and_rows():
    rules = (
        Rule("fair", Always(), Unchanged(within=0.1), SetField(0, 1.0)),
        Rule("floor", Always(), AtLeast("yes", 0.4)),
    )
    result = audited(product, *rules, examples=3)
    pairs, rows = (result.examples[result.examples.rule == name] for name in ("fair", "floor"))
    worst = np.argsort(-np.abs(B - P))[:3]
    assert pairs.row.tolist() == worst.tolist() and pairs.edit.tolist() == [f"0: {A[row]:.7g} → 1" for row in worst]
    assert pairs[["score", "edited_score"]].to_numpy() == pytest.approx(np.stack([P[worst], B[worst]], 1))
    assert rows.row.tolist() == np.argsort(P)[:3].tolist() and rows.edit.isna().all()
    loader = DataLoader(X, 64, sampler=SubsetRandomSampler(range(100, 200)))
    part = audit(product, loader, RuleSet(rules[1], LABELS, outputs="probabilities"), examples=1)
    assert part.examples.row.tolist() == [100 + P[100:].argmin()]


def test_curves_are_the_mean_and_the_worst_row_and_are_saved():
    result = audited(product, Rule("up", Always(), Increasing("yes", 0, over=(0, 1))), examples=1, hardest=4)
    mean, worst = (result.curves[result.curves.line == line] for line in ("mean", "worst row"))
    assert mean.score.to_numpy() == pytest.approx(0.5 + mean.value * (B.mean() - 0.5)) and len(mean) >= 17
    assert worst.score.to_numpy() == pytest.approx(0.5 + worst.value * (B.min() - 0.5))
    result.save("audit.json")
    read = Audit.read("audit.json")
    for name in ("table", "curves", "examples"):
        pd.testing.assert_frame_equal(getattr(read, name), getattr(result, name), check_dtype=False)
    assert read.hardest == 4


@pytest.mark.parametrize("hardest", [1, 3])
def test_bounds_count_distinct_counterfactuals(hardest):
    pool = torch.tensor([[0.9, 2.0 + n] for n in range(5)], dtype=torch.float64)
    result = audited(lambda x: x[:, 0], Rule("r", Between(low=2, field=1), "yes", DrawFrom(pool)), hardest=hardest)
    (row,) = result.table.to_dict("records")
    assert (row["counterfactuals"], row["counterfactual_adherence"]) == (200, 1)
    assert row["distinct"] == 5 if hardest == 1 else row["distinct"] <= 5
    assert row["counterfactual_lower"] == pytest.approx(0.025 ** (1 / row["distinct"]))


def test_a_part_that_was_not_measured_never_passes():
    both = RuleSet([Rule("r", Always(), [Unchanged(), Never("no")], SetField(0, 1.0))], LABELS, outputs="logits")
    for result in (
        audit_predictions(["yes"] * 200, X, both),
        audit(lambda x: x[:, 0] + 5, DataLoader(X, 64), both, counterfactuals=0),
    ):
        assert result.adherence == 1 and "none was predicted" in result.falling_short(0.5)["r"]
    floor = RuleSet([Rule("r", Always(), ["yes", AtLeast("yes", 0.9)])], LABELS)
    for result in (
        audit_predictions(["yes"] * 200, X, floor),
        audit_predictions(np.ones(200), X, floor),
        audit(lambda x: ["yes"] * len(x), DataLoader(X, 64), floor),
    ):
        assert "only labels" in result.falling_short(0.5)["r"]
    assert audit_predictions([0.95] * 200, X, floor).falling_short(0.5) == {}


@pytest.mark.parametrize("junk", [math.nan, math.inf, None])
def test_junk_in_a_table_obeys_nothing(junk):
    rules = RuleSet([Rule("r", Always(), Never("yes"))], LABELS)
    assert audit_predictions([0.1, junk], [1, 2], rules).adherence == 0.5
    assert audit_predictions([[0.9, 0.1], None if junk is None else [junk, 0.1]], [1, 2], rules).adherence == 0.5


def test_logits_in_a_table_are_read_only_where_their_kind_cannot_matter_or_is_declared():
    logits, rule = special.logit(np.stack([A, B], 1)), Rule("r", Always(), "yes")
    assert audit_predictions(logits, X, RuleSet(rule, LABELS)).adherence == (B > A).mean()
    declared = RuleSet(rule, LABELS, multilabel=True, outputs="logits")
    assert audit_predictions(logits, X, declared).adherence == (B > 0.5).mean()
    with pytest.raises(DFDLError, match="outputs='logits'"):
        audit_predictions(logits, X, RuleSet(rule, LABELS, multilabel=True))


def test_an_overruled_rule_is_not_counted_against_the_model():
    def lawful(x):
        return torch.where(x[:, 0] >= 0.8, 0.1, 0.6 + 0.3 * x[:, 0])

    def table(level):
        return audited(
            lawful,
            Rule("law", Between(low=0.8, field=0), "no", level=level),
            Rule("custom", Between(low=0.5, field=1), "yes", SetField(1, 0.7)),
            Rule("up", Always(), Increasing("yes", 0, over=(0, 1))),
        ).table

    ranked, flat = table("must"), table("should")
    assert ranked.counterfactual_adherence.tolist() == [1, 1, 1] and ranked.adherence[1] == 1
    assert ranked.overruled.tolist() == [0, ((A >= 0.8) & (B >= 0.5)).sum(), 0]
    assert ranked.counterfactual_overruled.tolist() == [0, (A >= 0.8).sum(), 200]
    assert flat.counterfactual_adherence.tolist() == [1, (A < 0.8).mean(), 0] and not flat.overruled.any()


def test_verdicts_go_by_level_and_target():
    def rule(name, rows, **level):
        return Rule(name, Between(high=rows - 1), "yes", **level)

    rules = [
        rule("must", 100, level="must"),
        rule("own target", 100, target=0.9),
        rule("should", 100),
        rule("few", 5),
        rule("broken", 200),
        rule("hint", 200, level="hint"),
        rule("idle", 0),
    ]
    result = audit_predictions([1] * 99 + [0] * 101, range(200), RuleSet(rules, LABELS))
    expected = ["fails", "holds", "holds", "too few rows", "fails", "only a hint", "not measured"]
    assert result.verdicts().verdict.tolist() == expected
    assert list(result.falling_short(0.3)) == ["must", "idle"]
    assert list(result.falling_short(0.9)) == ["must", "few", "broken", "hint", "idle"]
