import copy
import pickle

import lightning as L
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl.card import CARDReasoner, ClauseSet, ConfidenceModel, PseudoDataModule
from lightning_dfdl.errors import ClauseError, DataError, SetupError
from tests.card.strategies import EXAMPLE, clause_sets, confidences, penalties_by_definition
from tests.training.world import QUIET

BARE = QUIET | {"accelerator": "cpu", "limit_val_batches": 0}


def test_the_worked_example_of_appendix_a2():
    clauses = ClauseSet.parse(
        "t1 <=> m1 [1]\nt2 <=> m2 [2]\nt1 => a1 [3]\nt2 => a2 [4]\nh1 => t1 [5]\nh2 => t2 [6]",
        classes=["t1", "t2"],
        predicates=["m1", "m2", "a1", "a2", "h1", "h2"],
    )
    w = torch.tensor([1, 1, 2, 2, 3, 4, 5, 6.0]).double()
    G = torch.tensor(
        [
            [-1, 0, 0, 0, 0, 0, 1, 0],
            [1, 0, 0, 0, 0, 0, -1, 0],
            [0, -1, 0, 0, 0, 0, 0, 1],
            [0, 1, 0, 0, 0, 0, 0, -1],
            [0, 0, -1, 0, 0, 0, 1, 0],
            [0, 0, 0, -1, 0, 0, 0, 1],
            [0, 0, 0, 0, 1, 0, -1, 0],
            [0, 0, 0, 0, 0, 1, 0, -1],
        ]
    ).double()
    W, A, B = clauses.to_matrices()
    assert len(clauses) == 8
    assert torch.equal(W, torch.block_diag(w, w))
    assert torch.equal(A, torch.cat([G[:, :6], G[:, :6]]))
    assert torch.equal(B, torch.cat([G[:, 6], G[:, 7]]))
    s = torch.tensor([[0.4, 0.6, 0.9, 0.2, 0.8, 0.1]])
    by_hand = [1 * 0.6 + 2 * 0.6 + 3 * 0.1 + 6 * 0.1, 1 * 0.4 + 2 * 0.4 + 4 * 0.8 + 5 * 0.8]
    assert CARDReasoner(clauses).penalties(s)[0].tolist() == pytest.approx(by_hand)


@settings(max_examples=150)
@given(clause_sets())
def test_folded_equals_the_definition_and_the_dense_form(clauses):
    s, reasoner = confidences(clauses), CARDReasoner(clauses)
    expected = penalties_by_definition(clauses, s)
    torch.testing.assert_close(reasoner.penalties(s), expected)
    torch.testing.assert_close(reasoner(s).log_softmax(dim=1), (-expected).log_softmax(dim=1))
    if clauses.cost == "linear":
        W, A, B = clauses.to_matrices()
        torch.testing.assert_close((W @ (A @ s.T + B[:, None]).clamp(min=0)).T, expected)
        torch.testing.assert_close(clauses.to_matrices().penalties(s), expected)
        relaxed = CARDReasoner(clauses, relax="logic").penalties(s)
        torch.testing.assert_close(relaxed, expected.float(), atol=1e-4, rtol=1e-5)


@settings(max_examples=25)
@given(clause_sets())
def test_gradients_are_the_definitions(clauses):
    """The score is linear in each weight, so doubling one gives its derivative exactly."""
    s, reasoner = confidences(clauses, rows=1), CARDReasoner(clauses).double()
    reasoner.penalties(s).sum().backward()
    base = penalties_by_definition(clauses, s).sum()
    for slot in range(len(clauses.weights)):
        doubled = clauses.replace(weights=[w * (2 if i == slot else 1) for i, w in enumerate(clauses.weights)])
        torch.testing.assert_close(reasoner.log_gain.grad[slot], penalties_by_definition(doubled, s).sum() - base)


@given(clause_sets())
def test_contributions_add_up_to_the_margin(clauses):
    s = confidences(clauses, rows=1)
    for told, row in zip(CARDReasoner(clauses).explain(s), penalties_by_definition(clauses, s), strict=True):
        penalty = dict(zip(clauses.classes, row.tolist(), strict=True))
        assert penalty[told.prediction] == pytest.approx(min(penalty.values()), abs=1e-9)
        assert told.margin == pytest.approx(penalty[told.rival] - penalty[told.prediction], abs=1e-9)


def test_explain_names_the_clause_that_overturned_the_main_predictor():
    told = CARDReasoner(EXAMPLE).explain(torch.tensor([0.4, 0.6, 0.9, 0.1, 0.9, 0.05]))
    assert (told.prediction, told.main_prediction, told.overturned) == ("cat", "whale", True)
    assert told.clauses.iloc[0].tolist() == ["persian or siamese => cat", 1.0, pytest.approx(0.95)]
    assert str(told).startswith(
        "cat overturns the main predictor's whale by 0.450\n  +0.950  persian or siamese => cat"
    )
    agreed = CARDReasoner(EXAMPLE).explain([0.9, 0.1, 0.9, 0.1, 0.9, 0.05])
    assert (agreed.overturned, agreed.rival) == (False, "whale")


@pytest.mark.parametrize("value", [1.2, -0.1, float("nan")])
def test_confidences_outside_the_unit_interval_are_named(value):
    s = torch.full((3, 6), 0.5)
    s[2, 3] = value
    reasoner = CARDReasoner(EXAMPLE)
    for use in (reasoner, reasoner.penalties, reasoner.explain):
        with pytest.raises(SetupError, match=r"\[0, 1\], but 'flippers' is .* in row 2"):
            use(s)


def test_other_bad_input():
    with pytest.raises(SetupError, match=r"shape \(batch, 6\)"):
        CARDReasoner(EXAMPLE)(torch.rand(2, 5))
    with pytest.raises(SetupError, match="Did you mean 'logic'"):
        CARDReasoner(EXAMPLE, relax="logical")
    with pytest.raises(SetupError, match="linear costs"):
        CARDReasoner(EXAMPLE.replace(cost="log"), relax="logic")
    with pytest.raises(ClauseError, match="linear costs only"):
        EXAMPLE.replace(cost="log").to_matrices()
    with pytest.raises(ClauseError, match="no longer logic"):
        CARDReasoner(EXAMPLE, relax="random").fitted_clauses()


def test_autocast_does_not_coarsen_the_score():
    s, reasoner = confidences(EXAMPLE).float(), CARDReasoner(EXAMPLE)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        inside = reasoner(s)
    assert torch.equal(inside, reasoner(s))


def noisy_main_predictor(rows_per_class=2000, seed=0):
    accuracy = dict.fromkeys(EXAMPLE.predicates, 0.9) | {"looks_like_cat": 0.5, "looks_like_whale": 0.5}
    model = ConfidenceModel.from_accuracy(EXAMPLE.predicates, accuracy)
    return PseudoDataModule(EXAMPLE, model, rows_per_class=rows_per_class, batch_size=200, seed=seed)


def accuracy_of(reasoner):
    s, labels = next(iter(PseudoDataModule(EXAMPLE, noisy_main_predictor().confidences, seed=9).train_dataloader()))
    return (reasoner(s).argmax(dim=1) == labels).float().mean()


@pytest.mark.parametrize("package", [L, pytorch_lightning])
def test_pseudo_training_beats_all_ones_when_a_predictor_is_unreliable(package):
    reasoner = CARDReasoner(EXAMPLE)
    trainer = package.Trainer(max_epochs=5, **BARE | {"limit_val_batches": 1.0})
    trainer.fit(reasoner, noisy_main_predictor())
    assert accuracy_of(reasoner) > accuracy_of(CARDReasoner(EXAMPLE)) + 0.05
    assert 0 < reasoner.weights[:2].max() < reasoner.weights[2:].min() / 3
    assert trainer.callback_metrics["val_acc"] > 0.85


@pytest.mark.parametrize("relax", ["logic", "random"])
def test_relaxations_train_the_bodies(relax):
    torch.manual_seed(0)
    reasoner = CARDReasoner(EXAMPLE, relax=relax, lr=0.2)
    before = copy.deepcopy(reasoner.score)
    L.Trainer(max_epochs=5, **BARE).fit(reasoner, noisy_main_predictor())
    assert (reasoner.score.A - before.A).abs().max() > 0.05
    assert (reasoner.score.B - before.B).abs().max() > 0.005
    assert accuracy_of(reasoner) > 0.9


@pytest.mark.filterwarnings("ignore:.*no `val_dataloader`")
def test_fitting_on_real_outputs_lowers_their_loss():
    s, labels = next(iter(noisy_main_predictor().train_dataloader()))
    reasoner = CARDReasoner(EXAMPLE.replace(cost="log"))
    before = F.cross_entropy(reasoner(s), labels)
    L.Trainer(max_epochs=20, **BARE).fit(reasoner, DataLoader(TensorDataset(s, labels), batch_size=50))
    assert F.cross_entropy(reasoner(s), labels) < 0.7 * before


@pytest.mark.parametrize(("package", "relax"), [(L, None), (pytorch_lightning, None), (L, "random")])
def test_it_reloads_from_its_checkpoint_alone(package, relax):
    reasoner = CARDReasoner(EXAMPLE.replace(weights=[1, 2, 3, 4], conjunction="lukasiewicz"), relax=relax)
    trainer = package.Trainer(max_epochs=1, **BARE)
    trainer.fit(reasoner, noisy_main_predictor(200))
    trainer.save_checkpoint("reasoner.ckpt")
    loaded, s = CARDReasoner.load_from_checkpoint("reasoner.ckpt", weights_only=True), confidences(EXAMPLE)
    assert torch.equal(loaded(s), reasoner(s))
    assert torch.equal(pickle.loads(pickle.dumps(reasoner))(s), reasoner(s))
    if relax is None:
        torch.testing.assert_close(CARDReasoner(reasoner.fitted_clauses().to_text())(s), reasoner(s))
    with pytest.raises(ClauseError, match="other clauses"):
        package.Trainer(**BARE).fit(
            CARDReasoner(EXAMPLE, relax=relax), noisy_main_predictor(), ckpt_path="reasoner.ckpt"
        )


def test_a_checkpoint_with_newer_clauses_is_refused():
    trainer = L.Trainer(max_steps=1, **BARE)
    trainer.fit(CARDReasoner(EXAMPLE), noisy_main_predictor())
    trainer.save_checkpoint("next.ckpt")
    checkpoint = torch.load("next.ckpt", weights_only=True)
    checkpoint["hyper_parameters"]["clauses"] = EXAMPLE.to_text().replace("format: 1", "format: 7")
    torch.save(checkpoint, "next.ckpt")
    with pytest.raises(DataError, match="format version 7"):
        CARDReasoner.load_from_checkpoint("next.ckpt")


def fit_on_this_rank():
    seen = []

    class Keep(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            seen.append(batch)

    reasoner = CARDReasoner(EXAMPLE)
    L.Trainer(max_epochs=2, devices=2, strategy="ddp", callbacks=[Keep()], **BARE).fit(
        reasoner, noisy_main_predictor(600)
    )
    return reasoner.weights.detach(), seen


@pytest.mark.filterwarnings("ignore:.*no `val_dataloader`")
def test_under_ddp_each_rank_draws_its_own_rows_and_the_fit_is_that_of_one_process(two_ranks):
    (weights, first), (same_weights, second) = two_ranks(fit_on_this_rank)
    joined = [[torch.cat(parts) for parts in zip(a, b, strict=True)] for a, b in zip(first, second, strict=True)]
    assert len(torch.cat([s for s, _ in joined]).unique(dim=0)) == 2 * 1200
    alone = CARDReasoner(EXAMPLE)
    L.Trainer(max_epochs=1, **BARE).fit(alone, DataLoader(joined, batch_size=None))
    assert torch.equal(weights, same_weights)
    torch.testing.assert_close(weights, alone.weights.detach())
