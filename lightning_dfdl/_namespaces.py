"""Base classes that ``lightning.pytorch`` and ``pytorch_lightning`` both accept.

The two packages hold separate copies of every class, and each Trainer checks ``isinstance`` against its own.
Type checkers see the ``lightning.pytorch`` classes alone.
"""

from types import ModuleType
from typing import TYPE_CHECKING

import lightning.pytorch
import pytorch_lightning

if TYPE_CHECKING:
    Callback = lightning.pytorch.Callback
    DataModule = lightning.pytorch.LightningDataModule
else:

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """A callback for a Trainer of either package."""

    class DataModule(lightning.pytorch.LightningDataModule, pytorch_lightning.LightningDataModule):
        """A data module for a Trainer of either package."""


MODULES = (lightning.pytorch.LightningModule, pytorch_lightning.LightningModule)
DATA_MODULES = (lightning.pytorch.LightningDataModule, pytorch_lightning.LightningDataModule)


def namespace_of(trainer_or_module: object) -> ModuleType:
    """Return the package that a Trainer or a LightningModule comes from."""
    standalone = isinstance(trainer_or_module, pytorch_lightning.Trainer | pytorch_lightning.LightningModule)
    return pytorch_lightning if standalone else lightning.pytorch
