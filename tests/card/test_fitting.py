import io

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl import DFDLError, DFDLWarning, certify
from lightning_dfdl.card import CARDReasoner, ClauseSet, diagnose, fit_pipeline
from lightning_dfdl.card.attributes import AttributeTable
from tests.card.strategies import EXAMPLE
from tests.devices.stand_in import on_stand_in
from tests.training.world import assert_same

BRIEF = {"trainer_kwargs": {"enable_progress_bar": False}, "epochs": 3, "lr": 0.1, "copies": 10}
TRUE = pd.DataFrame({"furry": [1, 1, 0, 0], "swims": [1, 0, 1, 0], "loud": [1, 0, 0, 1]}, list("abcd"))


def examples(count, strength=1.0):
    """Four features that hint at the class, and one each that shows ``furry`` and ``swims``. None shows ``loud``."""
    y = torch.arange(count) % 4
    shown = 2 * torch.tensor(TRUE.to_numpy()[:, :2].tolist()) - 1
    return TensorDataset(torch.cat([0.5 * torch.eye(4)[y], strength * shown[y]], dim=1), y)


def main_predictor(scale=2.0):
    torch.manual_seed(0)
    layer = nn.Linear(6, 4, bias=False)
    layer.weight.data = scale * torch.eye(4, 6)
    return layer


def test_the_pipeline_beats_its_main_predictor_and_guesses_what_is_unknown():
    main, table = main_predictor(), TRUE.astype(float)
    table.loc["b", "furry"] = table.loc["d", "swims"] = np.nan
    pipeline = fit_pipeline(main, table, examples(1024), examples(60), 0.5, **BRIEF)
    assert_same(main, main_predictor(), 0)
    guessed = {one.label: one.body[0] for one in pipeline.reasoner.fitted_clauses().statements if one.tie}
    said = pipeline.confidences(examples(4).tensors[0], ["furry", "swims"]) < 0.5
    assert guessed == {"b": ("furry", said[1, 0]), "d": ("swims", said[3, 1])}
    found = pipeline.diagnosis
    assert found.helped and found.main_accuracy == pytest.approx(0.55, abs=0.1) and found.accuracy > 0.75
    assert found.predicates.index[-1] == "loud" and found.predicates.accuracy["furry"] > 0.9
    alone, together = (certify(model, examples(4), 0.5, n=1000, progress=False) for model in (main, pipeline))
    assert together.acr > alone.acr + 0.3


@pytest.mark.parametrize(("sigma", "reason"), [(0.02, "almost nothing to mend"), (0.3, "fooled together")])
def test_no_gain_is_explained(sigma, reason):
    with pytest.warns(DFDLWarning, match=reason):
        fit_pipeline(main_predictor(), TRUE, examples(1024, 0), examples(240, 0), sigma, **BRIEF)


@on_stand_in
def test_on_a_device_with_a_network_for_each_attribute(device, monkeypatch):
    monkeypatch.setattr("lightning_dfdl.card.fitting._STEPS", 10)
    for home in (device, torch.device("cpu")):
        main = main_predictor().to(home)
        options = BRIEF | {"epochs": 1, "separate": True, "network": lambda outputs: nn.Linear(6, outputs)}
        pipeline = fit_pipeline(main, TRUE[["furry", "swims"]], examples(512), examples(24), 0.5, **options)
        assert len(pipeline.predictors) == 3 and {weight.device for weight in pipeline.parameters()} == {home}
        assert pipeline.diagnosis.helped


def fitted_on_this_rank():
    val = DataLoader(
        examples(24), 8, shuffle=True, generator=torch.Generator().manual_seed(torch.distributed.get_rank())
    )
    options = BRIEF | {"trainer_kwargs": {"accelerator": "cpu", "devices": 2, "enable_progress_bar": False}}
    pipeline = fit_pipeline(main_predictor(), TRUE, examples(512), val, 0.5, **options)
    return [weight.tolist() for weight in pipeline.parameters()]


def test_two_ranks_end_with_the_same_pipeline(two_ranks):
    first, second = two_ranks(fitted_on_this_rank)
    assert first == second


def test_the_cost_of_dropping_is_that_of_a_reasoner_without_those_clauses():
    torch.manual_seed(0)
    clauses = EXAMPLE.replace(cost="log", weights=torch.rand(len(EXAMPLE.weights)) + 0.5)
    s, y = torch.rand(300, 6), torch.randint(2, (300,))

    def accuracy(statements):
        fewer = ClauseSet(tuple(statements), clauses.classes, clauses.predicates, cost="log")
        return float((CARDReasoner(fewer)(s).argmax(dim=1) == y).float().mean())

    found = diagnose(CARDReasoner(clauses), s, y)
    assert sorted(found.predicates.index) == sorted(clauses.predicates[2:])
    assert found.main_accuracy == pytest.approx(float((s[:, :2].argmax(dim=1) == y).float().mean()))
    for name, cost in found.predicates["cost of dropping"].items():
        kept = [one for one in clauses.statements if name not in [literal.predicate for literal in one.body]]
        assert cost == pytest.approx(accuracy(clauses.statements) - accuracy(kept), abs=1e-6)
    flippers = s[:, clauses.predicates.index("flippers")] > 0.5
    lacks, has = float((~flippers[y == 0]).float().mean()), float(flippers[y == 1].float().mean())
    assert found.predicates.accuracy["flippers"] == pytest.approx(lacks)  # the clauses are silent on whales
    told = diagnose(CARDReasoner(clauses), s, y, truth=y[:, None].expand(-1, 6))
    assert told.predicates.accuracy["flippers"] == pytest.approx((lacks + has) / 2)
    assert "flippers" in repr(found)


def test_a_table_reads_as_people_type_it():
    text = "animal,furry,swims\ncat, Yes,0\nwhale,no,1\nseal,?,\n"
    table = AttributeTable.of(pd.read_csv(io.StringIO(text), index_col=0))
    assert table.values.nan_to_num(-1).tolist() == [[1, 0], [0, 1], [-1, -1]]
    with pytest.raises(DFDLError, match="make it the index"):
        AttributeTable.of(pd.read_csv(io.StringIO(text)))


def reordered():
    data = examples(8)
    data.classes = list("dcba")
    return data


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attributes": TRUE.to_numpy()}, "must be a DataFrame"),
        ({"attributes": TRUE.assign(furry=0.7)}, "holds 0.7 for 'a' and 'furry'"),
        ({"attributes": TRUE.assign(furry=[1, 1, None, None])}, "'furry' cannot be learned"),
        ({"main": nn.Linear(6, 5)}, "returns shape"),
        ({"main": nn.Sequential(nn.Linear(6, 4), nn.Softmax(1))}, "returns probabilities"),
        ({"val": examples(7)}, "fewer than two examples of 'd'"),
        ({"train": [(torch.zeros(6), -1)] * 2}, "from 0 to 3"),
        ({"train": reordered()}, "another order"),
        ({"network": lambda outputs: nn.Linear(6, 7)}, "for 3 attributes"),
    ],
)
def test_mistakes(change, message):
    arguments = {"main": main_predictor(), "attributes": TRUE, "train": examples(8), "val": examples(8), "sigma": 0.5}
    with pytest.raises(DFDLError, match=message):
        fit_pipeline(**arguments | BRIEF | change)


def test_one_callback_needs_no_list():
    epochs = []
    counting = LambdaCallback(on_train_epoch_end=lambda trainer, module: epochs.append(trainer.current_epoch))
    options = BRIEF | {"trainer_kwargs": {"enable_progress_bar": False, "callbacks": counting}}
    fit_pipeline(main_predictor(), TRUE, examples(1024), examples(60), 0.5, **options)
    assert epochs == [0, 1, 2]
