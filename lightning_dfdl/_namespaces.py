"""Base classes that ``lightning.pytorch`` and ``pytorch_lightning`` both accept.

The two packages hold separate copies of every class, and each Trainer checks ``isinstance`` against its own.
Type checkers see the ``lightning.pytorch`` classes alone.
"""

from types import ModuleType
from typing import TYPE_CHECKING

from lightning_utilities.core import rank_zero

# Both packages send their messages through one logger, which the last to be imported sets. Importing the one that the
# user does not use must not undo their logging settings.
_users_logger = rank_zero.log
import pytorch_lightning  # noqa: E402, I001
import lightning.pytorch  # noqa: E402

if _users_logger.name != rank_zero.__name__:
    rank_zero.log = _users_logger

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
OwnsLoaders = (
    lightning.pytorch.LightningDataModule
    | pytorch_lightning.LightningDataModule
    | lightning.pytorch.LightningModule
    | pytorch_lightning.LightningModule
)


def namespace_of(trainer_or_module: object) -> ModuleType:
    """Return the package that a Trainer or a LightningModule comes from."""
    standalone = isinstance(trainer_or_module, pytorch_lightning.Trainer | pytorch_lightning.LightningModule)
    return pytorch_lightning if standalone else lightning.pytorch
