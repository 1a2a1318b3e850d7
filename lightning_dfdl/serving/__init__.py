"""The guard, which enforces musts in service. Nothing here imports Lightning, and only ``Guard.wrap`` imports torch."""

from lightning_dfdl.serving.decided import Decided
from lightning_dfdl.serving.guard import Guard

__all__ = ["Decided", "Guard"]
