import numpy as np
import pytest
import torch
from scipy import stats

from lightning_dfdl.card import ClauseSet, ConfidenceModel, PseudoDataModule, hierarchy_clauses, word_clauses
from lightning_dfdl.card.pseudo_data import implied_truth
from lightning_dfdl.errors import SetupError
from tests.card.strategies import EXAMPLE

ROWS = 30_000


def sample(model, truth):
    return model.sample(torch.tensor([truth]), torch.zeros(ROWS, dtype=torch.long), np.random.default_rng(0))


def test_a_stated_accuracy_is_met_by_sigmoids_and_softmax_groups():
    accuracy = {"p": 0.9, "q": 0.6, "a": 0.7, "b": 0.7, "c": 0.7}
    s = sample(ConfidenceModel.from_accuracy(list("apbqc"), accuracy, groups=[list("abc")]), [0, 1, 1, 0, 0])
    right = [s[:, 1] > 0.5, s[:, 3] < 0.5, s[:, ::2].argmax(dim=1) == 1]
    assert [float(one.float().mean()) for one in right] == pytest.approx([0.9, 0.6, 0.7], abs=0.01)
    torch.testing.assert_close(s[:, ::2].sum(dim=1), torch.ones(ROWS))


def test_a_fitted_beta_draws_what_it_was_fitted_to():
    rng, truth = np.random.default_rng(1), np.arange(ROWS)[:, None] % 2
    s = np.where(truth, rng.beta(3, 0.7, truth.shape), rng.beta(0.5, 2, truth.shape))
    model = ConfidenceModel.fit(["p"], s, truth, replay=False)
    assert stats.kstest(sample(model, [1])[:, 0], stats.beta(3, 0.7).cdf).statistic < 0.015
    assert stats.kstest(sample(model, [0])[:, 0], stats.beta(0.5, 2).cdf).statistic < 0.015


def test_a_fitted_dirichlet_keeps_each_members_confusions():
    alphas, rng = np.array([[3, 1.5, 0.5], [0.2, 3, 1.8], [1, 1, 3]]), np.random.default_rng(1)
    s, truth = np.concatenate([rng.dirichlet(row, 10_000) for row in alphas]), np.eye(3).repeat(10_000, axis=0)
    drawn = sample(ConfidenceModel.fit(list("abc"), s, truth, groups=[list("abc")], replay=False), [0, 1, 0])
    for column, alpha in enumerate(alphas[1]):
        assert stats.kstest(drawn[:, column], stats.beta(alpha, 5 - alpha).cdf).statistic < 0.03


@pytest.mark.parametrize(("rows", "replayed"), [(5, 0.2), (180, 0.9)])
def test_predictors_that_err_together_do_so_in_pseudo_data_as_far_as_there_are_rows(rows, replayed):
    s = torch.rand(rows, 1, generator=torch.Generator().manual_seed(0)).expand(-1, 2)
    drawn = sample(ConfidenceModel.fit(["p", "q"], s, torch.ones(rows, 2)), [1, 1])
    assert float((drawn[:, 0] == drawn[:, 1]).float().mean()) == pytest.approx(replayed, abs=0.01)


def test_a_perfect_predictor_and_an_unseen_truth_value_still_give_confidences():
    model = ConfidenceModel.fit(list("pab"), [[1, 1, 0]] * 5, [[1, 1, 0]] * 5, groups=[["a", "b"]])
    assert sample(model, [0, 0, 1]).mean(dim=0).tolist() == pytest.approx([0, 0, 1], abs=0.01)


def test_truth_is_read_from_the_clauses():
    values, labels = implied_truth(EXAMPLE)
    assert values.int().tolist() == [[1, 0, 1, 0, 1, 0], [1, 0, 1, 0, 0, 1], [0, 1, 0, 0, 0, 0]]
    assert labels.tolist() == [0, 0, 1]
    assert torch.equal(
        implied_truth(hierarchy_clauses({"a": ["x", "y"], "b": ["z"]}, negative=True))[0], torch.eye(3) > 0
    )
    spelt = implied_truth(word_clauses(["ab", "bb"], implied=[], implying=[2], alphabet="ab"))[0]
    assert spelt.int().tolist() == [[1, 0, 0, 1], [0, 1, 0, 1]]
    assert implied_truth(ClauseSet.parse("not legs => whale", ["cat", "whale"], ["legs"]))[0].tolist() == [
        [True],
        [False],
    ]


def test_classes_are_equally_likely_and_a_leaf_keeps_its_own_attributes():
    clauses = ClauseSet.parse("a => p", ["a", "b"], ["p"])
    data = PseudoDataModule(clauses, 0.999, truth=([[1], [1], [0], [0]], [0, 0, 0, 1]), batch_size=3000)
    batches = list(data.train_dataloader())
    s, labels = (torch.cat(part) for part in zip(*batches, strict=True))
    assert (len(s), len(batches), len(data.train_dataloader())) == (20_000, 7, 7)
    assert labels.float().mean() == pytest.approx(0.5, abs=0.015)
    assert (s[labels == 0] > 0.5).float().mean() == pytest.approx(2 / 3, abs=0.015)
    assert not torch.equal(next(iter(data.val_dataloader()))[1], labels[:1000])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: PseudoDataModule(EXAMPLE, 90), "between 0 and 1"),
        (lambda: PseudoDataModule(EXAMPLE, ConfidenceModel.from_accuracy(["furry"], 0.9)), "other predicates"),
        (lambda: PseudoDataModule(EXAMPLE, truth=([[1]], [0])), r"shape \(1, 6\)"),
        (lambda: PseudoDataModule(EXAMPLE, truth=([[1] * 6], [0])), "each class index"),
        (
            lambda: PseudoDataModule(
                EXAMPLE, ConfidenceModel.from_accuracy(EXAMPLE.predicates, 0.9, groups=[["persian", "siamese"]])
            ),
            "fails for the class 'whale'",
        ),
        (lambda: ConfidenceModel.from_accuracy(["p", "q"], {"p": 0.9}), "accuracy of 'q' is None"),
        (lambda: ConfidenceModel.from_accuracy(["p", "q"], 0.9, groups=[["p", "r"]]), "unknown predicate 'r'"),
        (lambda: ConfidenceModel.fit(["p"], [[2.0], [0.1]], [[1], [0]]), r"in \[0, 1\]"),
        (lambda: ConfidenceModel.fit(["p"], [[0.9], [0.1]], [1, 0]), "truth must hold"),
    ],
)
def test_unfit_input_is_named(build, message):
    with pytest.raises(SetupError, match=message):
        build()
