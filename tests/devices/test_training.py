"""Training and the audit give on an accelerator what they give on the CPU, wherever the data set lives."""

import pytest
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl import Rule, RuleSet, audit
from lightning_dfdl.rules import Between, Perturb, SetField
from tests.devices.stand_in import on_stand_in
from tests.training.world import RULES, Plain, PlainStandalone, Validated, assert_same, fit, rows

EXACT = RuleSet([Rule("set", Between(low=0.5, field=1), "a", SetField(1, 3.0))], RULES.labels)
# Rows on a device are edited one by one, which draws other noise than a whole batch gets.
PERTURBED = RuleSet([Rule("near", Between(low=0.5, field=1), "a", Perturb(1e-6, field=0))], RULES.labels)


def data(device):
    return DataLoader(TensorDataset(*(part.to(device) for part in rows())), batch_size=8)


@pytest.mark.parametrize(
    ("kind", "rules", "wrap", "data_on_device"),
    [
        (Validated, RULES, {"val": data("cpu")}, False),
        (PlainStandalone, EXACT, {"mix": 0.5}, True),
        (Plain, PERTURBED, {}, True),
    ],
    ids=["with validation", "mix", "Perturb"],
)
@on_stand_in
def test_training(device, kind, rules, wrap, data_on_device):
    there, here = kind(), kind()
    fit(there, data(device if data_on_device else "cpu"), rules=rules, wrap=wrap, accelerator="gpu")
    fit(here, data("cpu"), rules=rules, wrap=wrap)
    assert there.trainer.strategy.root_device == device
    assert_same(there, here, 1e-5)
    for name, value in here.trainer.callback_metrics.items():
        assert float(there.trainer.callback_metrics[name]) == pytest.approx(float(value), abs=1e-5, nan_ok=True)


@on_stand_in
def test_the_audit(device):
    expected, model = audit(Plain(), data("cpu"), RULES), Plain().to(device)
    for place in ("cpu", device):
        found = audit(model, data(place), RULES)
        assert found.table.equals(expected.table) and found.metrics == pytest.approx(expected.metrics)
    audit(model, data(device), EXACT, sigma=0.25, certify_kwargs={"n": 200, "progress": False})
    assert model.device == next(model.parameters()).device == device
