"""The released home of ``RuleAdherence``."""

from lightning_dfdl.core.metric import RuleAdherence

__all__ = ["RuleAdherence"]
