"""Training any LightningModule to follow rules."""

from lightning_dfdl.training.callback import DomainFaithfulCallback
from lightning_dfdl.training.datamodule import RuleAugmentDataModule
from lightning_dfdl.training.metrics import RuleAdherence

__all__ = ["DomainFaithfulCallback", "RuleAdherence", "RuleAugmentDataModule"]
