"""Hints in training. Field n of a row turns hint n on, and the last field tells the rows apart."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_dfdl import DFDLError, DFDLWarning, Never, Rule, RuleAugmentDataModule, RuleLoader, RuleLoss, RuleSet
from lightning_dfdl.core.batch import RuleBatch
from lightning_dfdl.rules import Equals, Implies, SetField
from lightning_dfdl.rules.hints import verdicts
from tests.training.world import Plain, assert_same, fit, plain_loop, plugin, shuffled, trainer, weights

pytestmark = pytest.mark.filterwarnings("ignore:The training labels silence")
LABELS = list("abc")


def hint(field, then, *generator, **options):
    return Rule(f"{field} means {then}", Equals(1, field), then, *generator, level="hint", **options)


def table(*groups):
    """Each group is the fields that are on, and a number of rows."""
    x = torch.tensor([[float(n in on) for n in range(3)] for on, count in groups for _ in range(count)])
    return torch.cat([x, torch.arange(len(x))[:, None] / 100], dim=1)


def labelled(*groups, batch_size=8, **options):
    """Each group ends in its rows' label."""
    y = torch.tensor([label for _, count, label in groups for _ in range(count)])
    return DataLoader(TensorDataset(table(*(group[:2] for group in groups)), y), batch_size, **options)


def draws(loader, rules, epochs=20, **options):
    """Return the summed weight of each (rule, fields that are on), per row of an epoch."""
    found, made_by = Counter(), RuleLoader(loader, rules, **options)
    for _ in range(epochs):
        for _, made in made_by:
            for row, rule, weight in zip(made.rows, made.rules, made.weights, strict=True):
                on = tuple(made.batch[0][row, :3].nonzero().flatten().tolist())
                found[int(rule), on] += weight / epochs / len(loader.dataset)
    return dict(found)


POOL = table(((0,), 10), ((1,), 30), ((2,), 5), ((), 20))
GROUPS = ((0,), 6, 0), ((1,), 6, 2), ((), 12, 2)  # they support the first hint, refute the second, and miss the third
HINTS = RuleSet([hint(0, "a"), hint(1, "b"), hint(2, "b")], LABELS)


def test_every_row_draws_a_heard_hint_from_the_pool_and_each_label_gets_an_equal_share():
    with pytest.warns(DFDLWarning, match=r"silence 1 of 3 hints.*\n'1 means b': 0 of 6 labels agree"):
        found = draws(labelled(*GROUPS), HINTS, unlabelled=POOL)
    assert found == pytest.approx({(0, (0,)): 0.5, (2, (2,)): 0.5}, abs=0.06)
    assert sum(found.values()) == pytest.approx(1)


def test_training_and_the_check_give_the_same_verdicts():
    loader = labelled(*GROUPS)
    data = RuleAugmentDataModule(loader, HINTS, unlabelled=POOL)
    trainer(plugin(HINTS), max_epochs=1).fit(Plain(), datamodule=data)
    checked = verdicts(HINTS, *loader.dataset.tensors).drop(columns="level").assign(silenced=[False, True, False])
    assert checked.equals(data.hint_verdicts)
    assert checked.equals(RuleLoader(loader, HINTS, unlabelled=POOL).hint_verdicts)


@pytest.mark.parametrize(
    ("thens", "groups", "winners"),
    [
        ("abb", [], {1, 2}),
        ("abc", [], {0, 1, 2}),
        ("abc", [((0,), 8, 0)], {0}),
        (["a", Never("a"), "b"], [], {1, 2}),
    ],
)
def test_hints_that_conflict_vote(thens, groups, winners):
    rules = RuleSet([hint(field, then) for field, then in enumerate(thens)], LABELS)
    found = draws(labelled(*groups, ((), 16, 2)), rules, 4, unlabelled=table(((0, 1, 2), 3)))
    assert {rule for rule, _ in found} == winners


def test_labelled_rows_are_a_last_resort_and_never_against_their_label():
    loader, rules = labelled(((0,), 6, 0), ((0, 1), 1, 1)), RuleSet([hint(0, "a")], LABELS)
    assert draws(loader, rules).keys() == {(0, (0,))}
    assert draws(loader, rules, unlabelled=table(((0, 2), 1))).keys() == {(0, (0, 2))}
    assert draws(labelled(((0,), 6, 0), ((0, 2), 1, -1)), rules).keys() == {(0, (0, 2))}


def test_hints_do_not_weaken_a_must_and_yield_to_it():
    must = Rule("law", Equals(1, 2), "c", SetField(2, 1.0), level="must")
    rules = RuleSet([must, hint(0, "a"), hint(1, "b")], LABELS)
    found = draws(labelled(((), 40, 2)), rules, unlabelled=table(((0,), 2), ((1,), 2), ((0, 2), 9)))
    assert found == pytest.approx({(0, (2,)): 1, (1, (0,)): 0.5, (2, (1,)): 0.5}, abs=0.1)


def test_a_hint_with_a_generator_is_silenced_and_outvoted_too():
    rules = RuleSet([hint(n, then, SetField(n, 1.0)) for n, then in enumerate("abb")], LABELS)
    assert draws(labelled(*GROUPS), rules).keys() == {(0, (0,)), (0, (0, 1)), (2, (2,)), (2, (1, 2))}


def test_multilabel_and_regression_hints():
    x = table(((0,), 6), ((1,), 6))
    implies = Rule("a implies b", Equals(1, 0) | Equals(1, 1), Implies("a", "b"), level="hint")
    rules = RuleSet([hint(0, "a"), hint(1, "b"), hint(2, "b"), implies], LABELS, multilabel=True)
    loader = DataLoader(TensorDataset(x, torch.tensor([[1.0, 0, 0]] * 12)), 4)
    assert draws(loader, rules, 3, unlabelled=table(((0, 1, 2), 2))).keys() == {(0, (0, 1, 2)), (2, (0, 1, 2))}
    rules = RuleSet([hint(0, "low"), hint(1, "high"), hint(2, "high")], ["y"], {"low": (0, 1), "high": (1, 2)})
    loader = DataLoader(TensorDataset(x, torch.full((12, 1), 0.5)), 4)
    assert draws(loader, rules, 3, unlabelled=table(((0, 2), 2), ((1, 2), 2))).keys() == {(0, (0, 2)), (2, (1, 2))}


def test_a_stream_trains_its_hints_unweighed_and_says_so():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(labelled(*GROUPS).dataset)

        def __len__(self):
            return 24

    with pytest.warns(DFDLWarning, match="every hint is trained on, wrong or not"):
        assert {rule for rule, _ in draws(DataLoader(Stream(), 8), HINTS, 3, unlabelled=POOL)} == {0, 1, 2}


def test_when_every_hint_is_silenced_training_is_the_plain_one():
    rules, plain, guided = RuleSet([hint(0, "b"), hint(1, "a"), hint(2, "b")], LABELS), Plain(), Plain()
    trainer().fit(plain, labelled(*GROUPS, ((2,), 3, 0)))
    fit(guided, labelled(*GROUPS, ((2,), 3, 0)), rules=rules, wrap={"unlabelled": POOL})
    assert_same(guided, plain, 0)


def test_a_hint_that_no_label_meets_is_learnt_and_a_refuted_one_is_not():
    module = Plain(optimizers=lambda net: torch.optim.Adam(net.parameters(), 0.05))
    fit(module, labelled(*GROUPS), rules=HINTS, wrap={"unlabelled": POOL}, max_epochs=15)
    assert module(POOL[:45]).argmax(dim=1).tolist() == [0] * 10 + [2] * 30 + [1] * 5


def test_a_hard_hints_cost_is_bounded_but_for_a_tenth_and_a_soft_one_keeps_its_shares():
    rules = RuleSet([hint(0, "a"), hint(1, {"a": 0.7, "b": 0.3}), Rule("should", Equals(1, 2), "a")], LABELS)
    p, each = torch.tensor([0.2, 0.3, 0.5]), np.arange(3)
    costs = 3 * RuleLoss(rules)(p.log().expand(3, 3), RuleBatch(None, 3, each, each, np.ones(3)))
    assert_close(costs, torch.stack([0.8 - 0.1 * p[0].log(), -0.7 * p[0].log() - 0.3 * p[1].log(), -p[0].log()]))


def guided(loader, **options):
    module = Plain()
    fit(module, loader, rules=HINTS, wrap={"unlabelled": POOL}, **options)
    return weights(module)


def test_workers_resuming_and_a_plain_loop_train_alike():
    wanted = guided(labelled(*GROUPS))
    assert_same(guided(labelled(*GROUPS, num_workers=2)), wanted, 0)

    def run(epochs, **resume):
        module, fitting = Plain(), trainer(plugin(HINTS), max_epochs=epochs)
        fitting.fit(module, datamodule=RuleAugmentDataModule(labelled(*GROUPS), HINTS, unlabelled=POOL), **resume)
        fitting.save_checkpoint("last.ckpt")
        return module

    run(1)
    assert_same(run(2, ckpt_path="last.ckpt"), wanted, 0)
    module, rule_loss = Plain(), RuleLoss(HINTS)
    plain_loop(module, RuleLoader(labelled(*GROUPS), rule_loss, unlabelled=POOL), rule_loss)
    assert_same(module, wanted)


def on_two_ranks():
    return guided(labelled(*GROUPS, batch_size=4), devices=2, strategy="ddp")


def test_two_ranks_equal_one_process(two_ranks):
    wanted = guided(labelled(*GROUPS, sampler=shuffled().sampler))
    for found in two_ranks(on_two_ranks):
        assert_same(found, wanted)


@pytest.mark.parametrize(("matching", "drawn"), [(0, 24), (2, 24), (20, 20)])
def test_with_few_labels_every_row_draws_from_the_pool(matching, drawn):
    rules, rows = RuleSet([Rule("r", Equals(1, 0), "a")], LABELS), labelled(((0,), matching, 0), ((), 24 - matching, 2))
    batches = RuleLoader(rows, rules, unlabelled=table(((0,), 90)))
    assert sum(int(made.batch[0][made.rows, 0].sum()) for _, made in batches) == drawn


@pytest.mark.filterwarnings("error::lightning_dfdl.DFDLWarning")
def test_a_rule_that_is_left_out_is_neither_trained_nor_overrules_a_hint():
    kept, wrong = hint(2, "b"), Rule("wrong", Equals(1, 2), "a", SetField(2, 1.0))
    found = []
    for rules, left_out in (([kept, wrong], ["wrong"]), ([kept], [])):
        found.append(module := Plain())
        options = {"alpha": 1e-9, "beta": 0.0, "without": left_out}
        fit(module, labelled(*GROUPS), rules=RuleSet(rules, LABELS), wrap={"unlabelled": POOL}, callback=options)
    assert_same(*found)
    with pytest.raises(DFDLError, match=r"'wrng', which is not a rule\. Did you mean 'wrong'"):
        plugin(RuleSet([wrong], LABELS), without="wrng")
    with pytest.raises(DFDLError, match="is a must"):
        plugin(RuleSet([Rule("law", Equals(1, 2), "a", level="must")], LABELS), without=["law"])
