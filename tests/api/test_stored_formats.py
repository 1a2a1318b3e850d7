"""``stored/`` holds files as a release wrote them. Never rewrite one: add a new version's beside them."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_dfdl import (
    CARDReasoner,
    Certificates,
    ClauseSet,
    DFDLError,
    DFDLWarning,
    RuleAugmentDataModule,
    RuleLoss,
    RuleSet,
)
from lightning_dfdl.auditing import Audit
from lightning_dfdl.smoothing import Deletion
from lightning_dfdl.tuning import read_trials
from tests.rules.test_files import EXPECTED, LABELS, SUFFIXES
from tests.training.test_plain_loop import LEVELS
from tests.training.test_targets import VALUED, Regressor
from tests.training.world import RULES, Plain, assert_same, by_hand, loader, plugin, trainer
from tests.tuning.test_levels import SOUND, searched, wrong
from tests.tuning.test_search import run

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_rule_files(suffix):
    rules = RuleSet.from_file(STORED / f"rules-1{suffix}", LABELS)
    assert (rules.fingerprint, rules[0].notes) == (EXPECTED.fingerprint, {"owner": "ward 3"})


def test_a_checkpoint_resumes_under_the_same_rules():
    module = Plain()
    with warnings.catch_warnings():
        warnings.simplefilter("error", DFDLWarning)
        data = RuleAugmentDataModule(loader(), RULES)
        trainer(plugin(), max_epochs=4).fit(module, datamodule=data, ckpt_path=STORED / "training-1.ckpt")
    assert_same(module.net, by_hand(epochs=4)[0])


def test_an_audit():
    result = Audit.read(STORED / "audit-1.json")
    assert (result.adherence, result.table.support.tolist(), len(result.by_group)) == (0.75, [4, 4, 4, 0], 8)
    result.to_html("report.html")


@pytest.mark.filterwarnings("ignore:The rules did not help")
def test_a_study_resumes():
    shutil.copy(STORED / "study-1.db", "study.db")
    trials = run(n_trials=3, storage="study.db").to_frame()
    assert trials.role.tolist() == ["baseline", "guess", "sampled"]
    assert trials.metric[:2].tolist() == pytest.approx([-0.36, -0.16])


@pytest.mark.filterwarnings("ignore:The rules did not help")
def test_a_study_keeps_the_loss_that_it_began_with():
    shutil.copy(STORED / "study-1.db", "old.db")
    assert [run(n_trials=2, storage=name).callback._loss.balanced for name in ("old.db", "new.db")] == [False, True]
    with pytest.raises(DFDLError, match="balanced=True, not False"):
        run(n_trials=2, storage="new.db", callback_kwargs={"balanced": False})


def test_clauses_and_a_reasoner():
    s = torch.tensor([[0.9, 0.25]])
    for reasoner in (
        CARDReasoner(ClauseSet.from_file(STORED / "clauses-1.txt")),
        CARDReasoner.load_from_checkpoint(STORED / "reasoner-1.ckpt"),
    ):
        assert reasoner.penalties(s)[0].tolist() == pytest.approx([2 * 0.1, 0.75])


def test_certificates():
    certificates = Certificates.read(STORED / "certificates-1.tsv")
    assert (len(certificates), certificates.certified_accuracy(0.25)) == (6, pytest.approx(5 / 6))


def test_certificates_of_format_2():
    gaussian, edits = (Certificates.read(STORED / f"certificates-2{kind}.tsv") for kind in ("", "-deletion"))
    assert gaussian.to_frame().samples.tolist() == [1600, 700, 900, 1500, 3000, 1200, 1100]
    assert (gaussian.certified_accuracy(0.5), gaussian.acr) == pytest.approx((4 / 7, 4.51980573064 / 7))
    assert (edits.settings.deletion, edits.settings.radii) == (Deletion(0.6, keep=[3]), (0, 1))
    assert (edits.certified_accuracy(1), edits.to_frame().samples.tolist()) == (1, [100, 197, 100])


def test_an_audit_of_format_2():
    table = Audit.read(STORED / "audit-2.json").table
    assert table[["rule", "level", "support", "counterfactual_adherence"]].to_numpy().tolist() == [
        ["minors", "must", 2, 0.5],
        ["older", "should", 6, 1],
        ["fair", "should", 6, 0],
        ["adults", "should", 4, 1],
    ]


@pytest.mark.filterwarnings("error::lightning_dfdl.DFDLWarning")
def test_a_regressions_checkpoint_restores_its_scale():
    callback, data = plugin(VALUED), RuleAugmentDataModule(loader(), VALUED)
    trainer(callback).fit(Regressor(), datamodule=data, ckpt_path=STORED / "training-2-regression.ckpt")
    scale = callback.state_dict()["scale"]
    assert scale["steps"] == 6
    assert np.ravel(scale["state"]) == pytest.approx([1.083333, 1.150751, 0.672743, 0.522545, 0.981249, 1.196033])


def test_the_state_of_a_rule_loss():
    rule_loss, state = RuleLoss(LEVELS), torch.load(STORED / "rule-loss-1.pt", weights_only=True)
    rule_loss.load_state_dict(state)
    assert (rule_loss.updates, rule_loss.weights) == (6, pytest.approx({"must": 0.941765, "up": 1.171644}))
    assert rule_loss.head.bias.tolist() == pytest.approx([-0.005, 0.0034, -0.0011], abs=1e-4)
    state["_extra_state"]["version"] = 2
    with pytest.raises(DFDLError, match="Upgrade"):
        rule_loss.load_state_dict(state)


@pytest.mark.filterwarnings("ignore:The winner was trained without")
def test_a_study_that_dropped_a_rule():
    shutil.copy(STORED / "study-1-dropped.db", "study.db")
    assert read_trials("study.db")[["role", "metric", "dropped rules"]].to_numpy().tolist() == [
        ["baseline", 0.765625, 0],
        ["guess", 0.984375, 0],
        ["trimmed", 1, 1],
    ]
    resumed = searched(SOUND, wrong(), storage="study.db", guess={"alpha": 0.8}, n_trials=3)[0]
    assert resumed.dropped == {"<b>wrong</b>": "0 of 21 labels agree"}
