"""trainer.predict behind the guard."""

import lightning as L
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl import GuardCallback
from lightning_dfdl.errors import DataError
from lightning_dfdl.rules import Between, RuleSet
from tests.serving.worlds import must

AGES = torch.tensor([[16.0], [40], [17], [18], [3]])


class Approving(L.LightningModule):
    def predict_step(self, batch):
        return (batch[0].div_(100)[:, 0] + 1).sigmoid()


def predict(field, records=None, ages=AGES, module=None, **loading):
    rules = RuleSet([must("minors", "no", Between(high=17, field=field))], ["no", "yes"])
    trainer = L.Trainer(
        callbacks=[GuardCallback(rules, records)], logger=False, enable_progress_bar=False, accelerator="cpu"
    )
    return trainer.predict(module or Approving(), DataLoader(TensorDataset(ages), batch_size=2, **loading))


@pytest.mark.parametrize(
    ("field", "records"),
    [(0, None), ("age", pd.DataFrame({"age": AGES[:, 0]})), ("age", lambda batch: {"age": batch[0][:, 0]})],
)
def test_each_batch_comes_back_decided(field, records):
    batches = predict(field, records, sampler=[4, 3, 2, 1, 0])
    assert torch.cat([batch.predictions for batch in batches]).tolist() == [0, 1, 0, 1, 0]
    assert batches[0].scores.tolist() == [0, pytest.approx(torch.tensor(1.18).sigmoid())]
    assert batches[0].reasons == [["minors"], []]


def test_an_error_counts_rows_across_batches_and_leaves_the_module_as_it_was():
    module, ages = Approving(), AGES.clone()
    ages[3] = torch.nan
    with pytest.raises(DataError, match="row 3"):
        predict(0, ages=ages, module=module)
    assert "predict_step" not in vars(module)
