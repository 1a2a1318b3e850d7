"""Objects as release 0.2.0 pickled them. The expected values are what that release made of them."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_dfdl import RuleAugmentDataModule
from lightning_dfdl.auditing import audit_predictions
from tests.training.world import Plain, Validated, assert_same, loader, plugin, rows, trainer

STORED = Path(__file__).with_name("stored") / "objects-2.pickle"
TRAINED = STORED.with_name("training-objects-2.pickle")  # after two epochs on the task of tests/training/world.py


@pytest.fixture
def old():
    return pickle.loads(STORED.read_bytes())


@pytest.mark.parametrize("path", [STORED, TRAINED], ids=lambda path: path.stem)
def test_they_open_before_anything_is_imported(path):
    subprocess.run([sys.executable, "-c", f"import pickle; pickle.load(open({str(path)!r}, 'rb'))"], check=True)


def test_rule_sets(old):
    found = [old[name].fingerprint for name in ("sheet", "odd", "price")]
    assert found == ["90a8700463e1c29b", "f1cf212682135015", "a3379c951cd5be7e"]
    assert [old["sheet"].match(record) for record in old["records"]] == old["matches"]
    assert old["odd"].match({"text": "a prize", "code": "x", "on": "2024-05-01", "age": 3}) == [True] * 4
    assert (old["odd"][1].source, old["odd"][1].notes, old["sheet"].threshold) == ("Act 2", {"owner": "ward 3"}, 0.4)
    assert audit_predictions([1.0, 3.0], [[2], [2]], old["price"]).adherence == 0.5


def test_a_guard_and_a_wrapped_model(old):
    assert old["guard"].apply(np.tile([2.0, 0.0], (12, 1)), old["records"]).predictions.tolist() == old["decisions"]
    assert old["guard"].apply([[2.0, 0.0]] * 2, [{"age": 16}, {"age": None}]).predictions.tolist() == [1, -1]
    torch.testing.assert_close(old["served"](torch.tensor([[16.0, 0], [90, 1]])), torch.tensor(old["served_scores"]))


def test_a_metric_and_an_audit(old):
    assert old["metric"].per_rule()["tenants"] == pytest.approx(0.3)
    old["metric"].update(torch.tensor([[0.0, 2.0]]), torch.tensor([[True] + [False] * 5]))
    assert old["metric"].per_rule()["minors"] == 1
    assert old["audit"].adherence == pytest.approx(0.15)
    old["audit"].to_html("report.html")


@pytest.mark.filterwarnings("ignore::lightning_dfdl.DFDLWarning")
def test_a_callback_and_a_data_module_train_on_with_their_settings():
    old, module, new = pickle.loads(TRAINED.read_bytes()), Validated(), Validated()
    now, then = old["callback"].state_dict()["head"], dict(old["state"]["head"])
    assert now.pop("concepts") == then.pop("concepts")
    torch.testing.assert_close(now, then, rtol=0, atol=0)
    trainer(old["callback"]).fit(module, old["data"])
    callback = plugin(old["rules"], balanced=True)
    callback.load_state_dict(old["state"])
    pool = rows(6, 2)[0].numpy()
    trainer(callback).fit(
        new, RuleAugmentDataModule(loader(), old["rules"], val=loader(seed=1), seed=3, unlabelled=pool)
    )
    assert_same(module, new, 0)


def test_a_data_module_keeps_its_records():
    old, module, new = pickle.loads(TRAINED.read_bytes()), Plain(), Plain()
    trainer(plugin(old["named"])).fit(module, old["tabled"])
    records = {"train": pd.DataFrame(rows()[0].tolist(), columns=list("pqrs"))}
    data = RuleAugmentDataModule(loader(), old["named"], records=records, encode_batch=np.asarray)
    trainer(plugin(old["named"])).fit(new, data)
    assert_same(module, new, 0)
