"""Domain rules, logic reasoning and certified robustness for PyTorch Lightning.

Names load on first use, so that the command line starts without importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from lightning_dfdl._version import __version__ as __version__

if TYPE_CHECKING:
    from lightning_dfdl._launching import cluster_trainer
    from lightning_dfdl.auditing import audit
    from lightning_dfdl.card import CARDReasoner, ClauseSet
    from lightning_dfdl.core.batch import RuleBatch
    from lightning_dfdl.core.loss import RuleLoss
    from lightning_dfdl.core.metric import RuleAdherence
    from lightning_dfdl.data.supply import RuleLoader
    from lightning_dfdl.errors import DFDLError, DFDLWarning
    from lightning_dfdl.rules import AnyOf, Never, Rule, RuleSet, Unchanged
    from lightning_dfdl.serving import Guard
    from lightning_dfdl.smoothing import Certificates, SmoothedClassifier, certify
    from lightning_dfdl.tabular import TableModel
    from lightning_dfdl.training import DomainFaithfulCallback, GuardCallback, RuleAugmentDataModule
    from lightning_dfdl.tuning import search

__all__ = [
    "AnyOf",
    "CARDReasoner",
    "Certificates",
    "ClauseSet",
    "DFDLError",
    "DFDLWarning",
    "DomainFaithfulCallback",
    "Guard",
    "GuardCallback",
    "Never",
    "Rule",
    "RuleAdherence",
    "RuleAugmentDataModule",
    "RuleBatch",
    "RuleLoader",
    "RuleLoss",
    "RuleSet",
    "SmoothedClassifier",
    "TableModel",
    "Unchanged",
    "audit",
    "certify",
    "cluster_trainer",
    "search",
]

_EXPORTS = {
    "_launching": ["cluster_trainer"],
    "auditing": ["audit"],
    "card": ["CARDReasoner", "ClauseSet"],
    "core.batch": ["RuleBatch"],
    "core.loss": ["RuleLoss"],
    "core.metric": ["RuleAdherence"],
    "data.supply": ["RuleLoader"],
    "errors": ["DFDLError", "DFDLWarning"],
    "rules": ["AnyOf", "Never", "Rule", "RuleSet", "Unchanged"],
    "serving": ["Guard"],
    "smoothing": ["Certificates", "SmoothedClassifier", "certify"],
    "tabular": ["TableModel"],
    "training": ["DomainFaithfulCallback", "GuardCallback", "RuleAugmentDataModule"],
    "tuning": ["search"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
