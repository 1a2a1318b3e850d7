"""trainer.predict behind the guard."""

import lightning as L
import pandas as pd
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

from lightning_dfdl import GuardCallback
from lightning_dfdl.errors import DataError
from lightning_dfdl.rules import Always, Between, Rule, RuleSet
from tests.serving.worlds import must
from tests.training.world import trainer

AGES = torch.tensor([[16.0], [40], [17], [18], [3]])


class Approving(L.LightningModule):
    def predict_step(self, batch):
        return (batch[0].div_(100)[:, 0] + 1).sigmoid()


def predict(field, records=None, ages=AGES, module=None, **loading):
    rules = RuleSet([must("minors", "no", Between(high=17, field=field))], ["no", "yes"])
    loader = DataLoader(TensorDataset(ages), batch_size=2, **loading)
    return trainer(GuardCallback(rules, records)).predict(module or Approving(), loader)


@pytest.mark.parametrize(
    ("field", "records"),
    [
        (0, None),
        ("age", pd.DataFrame({"age": AGES[:, 0]})),
        ("age", lambda batch: {"age": batch[0][:, 0]}),
        (0, lambda batch: batch[0].numpy()),
    ],
)
def test_each_batch_comes_back_decided(field, records):
    batches = predict(field, records, sampler=[4, 3, 2, 1, 0])
    assert torch.cat([batch.predictions for batch in batches]).tolist() == [0, 1, 0, 1, 0]
    assert batches[0].scores.tolist() == [0, pytest.approx(torch.tensor(1.18).sigmoid())]
    assert batches[0].reasons == [["minors"], []]


def test_a_step_that_scales_in_place_does_not_change_what_a_where_reads():
    class Tagging(L.LightningModule):
        def predict_step(self, batch):
            return batch.div_(100)[..., None] + torch.tensor([0.0, 2.0])

    rules = RuleSet([Rule("high", Always(), "no", where=lambda x: x > 17, level="must")], ["no", "yes"])
    (decided,) = trainer(GuardCallback(rules)).predict(Tagging(), DataLoader(AGES.T.clone()))
    assert decided.predictions.tolist() == [[1, 0, 1, 0, 1]]


def test_an_error_counts_rows_across_batches_and_leaves_the_module_as_it_was():
    module, ages = Approving(), AGES.clone()
    ages[3] = torch.nan
    with pytest.raises(DataError, match="row 3"):
        predict(0, ages=ages, module=module)
    assert "predict_step" not in vars(module)


def test_an_error_names_the_data_sets_row_in_any_order():
    with pytest.raises(DataError, match="row 0"):
        predict(0, ages=AGES.index_fill(0, torch.tensor(0), torch.nan), sampler=[4, 3, 2, 1, 0])


PEOPLE = pd.DataFrame({"age": [16, 40, 40, 17, 3, 40, 12]})
LOADING = {
    "in order": lambda: {"batch_size": 2},
    "a sampler of its own": lambda: {"batch_size": 2, "sampler": [6, 2, 4, 0, 1, 5, 3]},
    "shuffled and padded": lambda: {"batch_size": 3, "sampler": DistributedSampler(PEOPLE, seed=1)},
    "a batch sampler": lambda: {"batch_sampler": BatchSampler(range(7), 2, drop_last=False)},
    "workers": lambda: {"batch_size": 1, "num_workers": 1, "multiprocessing_context": "fork"},
}


class Numbering(L.LightningModule):
    """Approves every row, and notes which it has seen."""

    def __init__(self):
        super().__init__()
        self.rows = []

    def predict_step(self, batch):
        self.rows += batch.tolist()
        return torch.full((len(batch),), 2.0)


def on_this_rank(loading, records):
    rules, module = RuleSet([must("minors", "no", Between(high=17, field="age"))], ["no", "yes"]), Numbering()
    predicting = trainer(GuardCallback(rules, records), devices=2, strategy="ddp")
    try:
        batches = predicting.predict(module, DataLoader(range(7), **LOADING[loading]()))
    except DataError as error:
        return str(error)
    return list(zip(module.rows, torch.cat([batch.predictions for batch in batches]).tolist(), strict=True))


@pytest.mark.parametrize("loading", LOADING)
def test_on_two_ranks_each_row_meets_its_own_record(two_ranks, loading):
    first, second = two_ranks(on_this_rank, loading, PEOPLE)
    assert sorted({*first, *second}) == list(enumerate([0, 1, 1, 0, 0, 1, 0]))
    assert max(len(first), len(second)) == 4


def test_on_two_ranks_an_error_names_the_data_sets_row(two_ranks):
    first, second = two_ranks(on_this_rank, "in order", PEOPLE.drop([4, 5]).reindex(range(7)))
    assert "no answer for row 4." in first and "no answer for row 5." in second
