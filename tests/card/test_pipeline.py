import lightning as L
import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl.card import SWEEN, BalancedSampler, CARDPipeline, CARDReasoner, Predictor, main_clauses
from lightning_dfdl.errors import DataError, SetupError
from lightning_dfdl.smoothing import GaussianNoiseCallback, certify
from tests.card.strategies import EXAMPLE
from tests.card.test_reasoner import BARE
from tests.smoothing.models import Function, Recorder, rows
from tests.smoothing.test_certify import waits_for

DATA = [(torch.tensor([1.0, -1.0, 0.5]), 0), (torch.tensor([-2.0, 0.0, 1.0]), 1)]
pytestmark = pytest.mark.filterwarnings("ignore:.*no `val_dataloader`")


def predictors():
    """In another order than the clauses name them."""
    torch.manual_seed(0)
    return [
        Predictor(Recorder(nn.Linear(3, 3)), ["siamese", "persian", "flippers"], "sigmoid"),
        Predictor(Recorder(nn.Linear(3, 2)), ["looks_like_cat", "looks_like_whale"], "softmax"),
        Predictor(Recorder(nn.Sequential(nn.Linear(3, 1), nn.Flatten(0))), ["furry"], "sigmoid"),
    ]


def test_predicates_are_matched_by_name_on_a_shared_backbone():
    heads, backbone, x = predictors(), Recorder(nn.Linear(5, 3)), torch.randn(4, 5)
    found = CARDPipeline(heads, CARDReasoner(EXAMPLE), backbone=backbone)(x)
    assert len(backbone.batches) == 1
    rest, main, furry = (head.network(backbone(x)) for head in heads)
    s = torch.cat([main.softmax(dim=1), furry[:, None].sigmoid(), rest.sigmoid().flip(1)], dim=1)
    torch.testing.assert_close(found, CARDReasoner(EXAMPLE)(s))


def test_every_predictor_sees_the_same_noisy_copy_and_several_reasoners_cost_one_pass():
    reasoners = {"linear": CARDReasoner(EXAMPLE), "log.costs": CARDReasoner(EXAMPLE.replace(cost="log"))}
    heads = predictors()
    together = certify(CARDPipeline(heads, reasoners).double(), DATA, 0.5, n=500)
    assert len(heads[0].network.seen().unique(dim=0)) == len(heads[0].network.seen()) == 1200
    assert all(torch.equal(head.network.seen(), heads[0].network.seen()) for head in heads)
    for name, reasoner in reasoners.items():
        assert rows(together[name]) == rows(certify(CARDPipeline(predictors(), reasoner).double(), DATA, 0.5, n=500))


@pytest.mark.parametrize("relax", [None, "logic"])
def test_the_pipeline_never_waits_for_the_device(relax):
    pipeline = CARDPipeline(predictors(), CARDReasoner(EXAMPLE, relax=relax))
    assert waits_for(pipeline, DATA, 100) == waits_for(pipeline, DATA, 2000)


@pytest.mark.parametrize("options", [{}, {"cost": "log"}, {"conjunction": "lukasiewicz"}])
@pytest.mark.parametrize("broken", [0, 1, 2])
def test_a_predictors_nan_reaches_certify(options, broken):
    heads = predictors()
    heads[broken].network = nn.Sequential(heads[broken].network, Function(lambda logits: logits * torch.nan))
    with pytest.raises(SetupError, match="NaN logits"):
        certify(CARDPipeline(heads, CARDReasoner(EXAMPLE.replace(**options))), DATA, 0.5, n=100)


def test_noisy_confidences_come_from_fresh_copies_in_the_order_asked_for():
    heads = predictors()
    pipeline, batch = CARDPipeline(heads, CARDReasoner(EXAMPLE)), (torch.zeros(500, 3), torch.arange(500))
    s, y = pipeline.noisy_confidences([batch], 0.5, ["furry", "siamese"], copies=4).tensors
    seen = heads[0].network.seen()
    assert (len(seen.unique(dim=0)), y.tolist()) == (2000, list(range(500)) * 4)
    assert seen.std() == pytest.approx(0.5, abs=0.02)
    torch.testing.assert_close(s, torch.cat([heads[2](seen), heads[0](seen)[:, :1]], dim=1))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: CARDPipeline(predictors()[:2], CARDReasoner(EXAMPLE)), "No predictor gives the predicate 'furry'"),
        (lambda: CARDPipeline([nn.Linear(2, 2)], CARDReasoner(EXAMPLE)), "Wrap each network"),
        (lambda: CARDPipeline(predictors(), EXAMPLE), "must be a CARDReasoner"),
        (lambda: Predictor(nn.Identity(), ["p"], "softmax"), "softmax needs two"),
        (lambda: Predictor(nn.Identity(), ["p"], "tanh"), "activation cannot be"),
        (lambda: Predictor(nn.Identity(), ["p"], "sigmoid")(torch.zeros(4, 2)), "one for each logit"),
    ],
)
def test_unfit_parts_are_named(build, message):
    with pytest.raises(SetupError, match=message):
        build()


def test_main_clauses_alone_predict_as_the_main_predictor():
    clauses, logits = main_clauses(list("abcd")), torch.randn(200, 4)
    pipeline = CARDPipeline([Predictor(nn.Identity(), clauses.predicates, "softmax")], CARDReasoner(clauses))
    assert torch.equal(pipeline(logits).argmax(dim=1), logits.argmax(dim=1))


@pytest.mark.parametrize("package", [L, pytorch_lightning])
def test_sween_learns_whom_to_trust_and_leaves_its_members_alone(package):
    x = torch.randn(400, 2, generator=torch.Generator().manual_seed(0))
    good, bad = nn.Sequential(nn.BatchNorm1d(2), Function(lambda x: 5 * x)), Function(lambda x: -5 * x)
    sween, loader = SWEEN([good, bad], lr=0.2), DataLoader(TensorDataset(x, x.argmax(dim=1)), batch_size=100)
    package.Trainer(max_epochs=10, callbacks=[GaussianNoiseCallback(0.1)], **BARE).fit(sween, loader)
    assert sween.weights[0] > 0.9
    assert (good[0].num_batches_tracked, good[0].weight.tolist()) == (0, [1, 1])
    average = sween.weights[0] * good.eval()(x).softmax(dim=1) + sween.weights[1] * bad(x).softmax(dim=1)
    torch.testing.assert_close(sween(x).exp(), average)


POSITIVE = torch.arange(100) < 10


def test_each_epoch_is_half_positive_with_fresh_negatives():
    sampler = BalancedSampler(POSITIVE)
    first, second = list(sampler), list(sampler)
    assert sorted(first)[:10] == sorted(second)[:10] == list(range(10))
    assert len(first) == len(set(first)) == len(sampler) == 20
    assert set(first) != set(second)
    with pytest.raises(DataError, match="with and without"):
        BalancedSampler([1, 1])


def balanced_epochs_of_this_rank():
    seen = []

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            seen.append(batch.tolist())
            return self.w * 0

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    loader = DataLoader(range(100), batch_size=100, sampler=BalancedSampler(POSITIVE))
    L.Trainer(max_epochs=2, devices=2, strategy="ddp", **BARE).fit(Model(), loader)
    return seen


def test_two_ranks_split_each_balanced_epoch(two_ranks):
    epochs = [sorted(a + b) for a, b in zip(*two_ranks(balanced_epochs_of_this_rank), strict=True)]
    assert [(epoch[:10], len(set(epoch))) for epoch in epochs] == [(list(range(10)), 20)] * 2
    assert epochs[0] != epochs[1]


def test_networks_may_return_hugging_face_outputs():
    from transformers.modeling_outputs import ImageClassifierOutput

    x, names = torch.randn(3, 2), ["a", "b"]
    for wrap in (lambda z: ImageClassifierOutput(logits=z, hidden_states=(z,)), lambda z: {"logits": z}):
        assert torch.equal(Predictor(Function(wrap), names, "softmax")(x), x.softmax(dim=1))
        torch.testing.assert_close(SWEEN([Function(wrap)])(x), x.log_softmax(dim=1))
    with pytest.raises(SetupError, match="returns a dict"):
        Predictor(Function(lambda z: {"scores": z}), names, "softmax")(x)


@pytest.mark.parametrize(("options", "relax"), [({"cost": "log", "conjunction": "lukasiewicz"}, None), ({}, "logic")])
def test_a_bare_reasoner_exports_for_any_batch_size(options, relax):
    reasoner, s = CARDReasoner(EXAMPLE.replace(**options), relax=relax).eval(), torch.rand(7, 6)
    exported = torch.export.export(reasoner, (s[:3],), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.testing.assert_close(exported.module()(s), reasoner(s))


def test_a_pipeline_exports():
    heads = [Predictor(nn.Linear(3, 6), EXAMPLE.predicates[::-1], "sigmoid")]
    pipeline, x = CARDPipeline(heads, CARDReasoner(EXAMPLE)).eval(), torch.randn(4, 3)
    torch.testing.assert_close(torch.export.export(pipeline, (x,)).module()(x), pipeline(x))
