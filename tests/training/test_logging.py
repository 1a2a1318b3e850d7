"""What reaches the logger."""

import lightning.pytorch as L
import pandas as pd
import pytest
import yaml
from lightning.pytorch.loggers import CSVLogger

from lightning_dfdl import Rule, RuleAugmentDataModule, RuleSet, audit
from lightning_dfdl.rules import Between
from tests.training.world import RULES, Validated, loader, plugin, trainer


def logged(tmp_path, module, rules=RULES):
    logger = CSVLogger(tmp_path)
    trainer(plugin(rules), logger=logger).fit(
        module, datamodule=RuleAugmentDataModule(loader(), rules, val=loader(seed=1))
    )
    folder = tmp_path / "lightning_logs" / "version_0"
    return pd.read_csv(folder / "metrics.csv"), yaml.safe_load((folder / "hparams.yaml").read_text())


def test_a_short_run_logs_the_terms_and_each_rules_adherence(tmp_path):
    metrics, _ = logged(tmp_path, module := Validated())
    assert metrics[[f"dfdl/{name}_loss" for name in ("task", "concept", "head", "output")]].count().tolist() == [2] * 4
    for rule in audit(module, loader(seed=1), RULES).table.itertuples():
        assert metrics[f"dfdl/val_adherence/{rule.rule}"].dropna().iloc[-1] == pytest.approx(rule.adherence)


def test_many_rules_get_a_summary(tmp_path):
    rules = RuleSet([Rule(f"r{n}", Between(low=n / 60, field=0), "a") for n in range(51)], RULES.labels)
    metrics, _ = logged(tmp_path, module := Validated(), rules)
    assert not [name for name in metrics if name.startswith("dfdl/val_adherence/")]
    least = audit(module, loader(seed=1), rules).table.adherence.min()
    assert metrics["dfdl/val_adherence_min"].dropna().iloc[-1] == pytest.approx(least)


def test_names_that_differ_only_in_a_sign_keep_their_own_figures(tmp_path):
    rules = RuleSet(
        [Rule("x > 0", Between(low=0, field=0), "a"), Rule("x < 0", Between(high=-0.1, field=0), "b")], RULES.labels
    )
    metrics, _ = logged(tmp_path, module := Validated(), rules)
    found = [metrics[f"dfdl/val_adherence/x _ 0{end}"].dropna().iloc[-1] for end in ("-1", "-2")]
    assert found == pytest.approx(
        audit(module, loader(seed=1), rules).table.set_index("rule").adherence[["x > 0", "x < 0"]].tolist()
    )


class Configured(Validated):
    def __init__(self, width=8):
        super().__init__()
        L.LightningModule.save_hyperparameters(self, {"width": width})


@pytest.mark.parametrize(("module", "own"), [(Validated, {}), (Configured, {"width": 8})])
def test_the_settings_join_the_modules_hyperparameters(tmp_path, module, own):
    _, stored = logged(tmp_path, model := module())
    assert stored == {**own, "dfdl/alpha": 0.3, "dfdl/beta": 0.4, "dfdl/rules_hash": RULES.fingerprint}
    assert dict(model.hparams) == own
