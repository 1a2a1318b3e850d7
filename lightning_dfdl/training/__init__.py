"""Training any LightningModule to follow rules."""

from lightning_dfdl.core.metric import RuleAdherence
from lightning_dfdl.training.callback import DomainFaithfulCallback
from lightning_dfdl.training.datamodule import RuleAugmentDataModule
from lightning_dfdl.training.guarding import GuardCallback

__all__ = ["DomainFaithfulCallback", "GuardCallback", "RuleAdherence", "RuleAugmentDataModule"]
