"""``stored/`` holds files as a release wrote them. Never rewrite one: add a new version's beside them."""

import shutil
import warnings
from pathlib import Path

import pytest
import torch

from lightning_dfdl import CARDReasoner, Certificates, ClauseSet, DFDLWarning, RuleAugmentDataModule, RuleSet
from lightning_dfdl.auditing import Audit
from tests.rules.test_files import EXPECTED, LABELS, SUFFIXES
from tests.training.world import RULES, Plain, assert_same, by_hand, loader, plugin, trainer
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
