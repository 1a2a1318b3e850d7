"""The pickles in ``stored/`` hold objects of release 0.1.0. The expected values are what that release made of them.

Their arrays and DataFrames are stored as lists, so that they do not depend on the versions of NumPy and pandas.
"""

import math
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_dfdl import RuleAugmentDataModule, SmoothedClassifier
from lightning_dfdl.auditing import audit_predictions
from tests.training.world import RULES, Plain, assert_same, loader, plugin, trainer

STORED = Path(__file__).with_name("stored") / "objects-1.pickle"
TRAINED = STORED.with_name("training-objects-1.pickle")  # after two epochs on the task of tests/training/world.py
RECORD = {"text": "win a prize", "age": 3.0, "code": "250.1"}


@pytest.fixture
def old():
    return pickle.loads(STORED.read_bytes())


def test_a_rule_set(old):
    rules = old["rules"]
    assert (rules.match(RECORD), rules.fingerprint) == ([True, True, False, True], "3dd3e2880906d99e")
    assert audit_predictions(["b"], [RECORD], rules).adherence == pytest.approx(11 / 12)


@pytest.mark.parametrize("path", [STORED, TRAINED], ids=lambda path: path.stem)
def test_they_open_before_anything_is_imported(path):
    subprocess.run([sys.executable, "-c", f"import pickle; pickle.load(open({str(path)!r}, 'rb'))"], check=True)


def test_metrics_go_on_counting(old):
    old["metric"].update(torch.eye(3)[[2, 2]], torch.ones(2, 4).bool(), torch.eye(3)[[2, 0]])
    assert old["metric"].per_rule() == {"words": 0.25, "young": 1, "code": 0.75, "same": 0.5}
    old["binned"].update(torch.tensor([[-1.0], [1], [2], [3]]), torch.ones(4, 2).bool())
    assert old["binned"].per_rule() == {"r": 0.75, "n": 0.75}


def test_an_audit(old):
    assert old["audit"].figures["adherence"] == pytest.approx(11 / 12)
    old["audit"].to_html("report.html", certificates=old["certificates"])


def test_a_smoothed_classifier_and_its_certificates(old):
    assert (old["certificates"].acr, old["certificates"].precision) == (0.912840781191, None)
    for smoothed in (old["smoothed"], SmoothedClassifier.from_certificates(torch.nn.Identity(), old["certificates"])):
        assert (smoothed.sigma, smoothed.predict(torch.tensor([0, 3.0]), seed=0)) == (0.5, 1)


def test_a_pipeline_and_a_model_of_confidences(old):
    assert old["pipeline"](torch.tensor([[0, math.log(3)]]))[0].tolist() == pytest.approx([-0.5, -0.25])
    drawn = old["confidences"].sample(torch.tensor([[1, 0]]), torch.zeros(1).long(), np.random.default_rng(0))
    assert drawn[0].tolist() == pytest.approx([0.9526, 0.263], abs=1e-4)


def test_a_callback_keeps_its_head():
    old = pickle.loads(TRAINED.read_bytes())
    now, then = old["callback"].state_dict()["head"], old["state"]["head"]
    assert now.pop("concepts") == then.pop("concepts")
    torch.testing.assert_close(now, then, rtol=0, atol=0)


def test_a_callback_and_a_data_module_train_on_with_their_settings():
    old, module, new = pickle.loads(TRAINED.read_bytes()), Plain(), Plain()
    trainer(old["callback"]).fit(module, old["data"])
    callback = plugin(layer="net.out", pooling="mean", head_lr=0.01, on="head")
    callback.load_state_dict(old["state"])
    trainer(callback).fit(new, RuleAugmentDataModule(loader(), RULES, seed=3))
    assert_same(module, new, 0)
