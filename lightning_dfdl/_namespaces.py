"""Base classes that ``lightning.pytorch`` and ``pytorch_lightning`` both accept.

The two packages hold separate copies of every class, and each Trainer checks ``isinstance`` against its own.
Type checkers see the ``lightning.pytorch`` classes alone.
"""

import inspect
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core import rank_zero

# Both packages send their messages through one logger, which the last to be imported sets. Importing the one that the
# user does not use must not undo their logging settings.
_users_logger = rank_zero.log
import pytorch_lightning  # noqa: E402, I001
import lightning.pytorch  # noqa: E402
import lightning_fabric  # noqa: E402

if _users_logger.name != rank_zero.__name__:
    rank_zero.log = _users_logger

if TYPE_CHECKING:
    Callback = lightning.pytorch.Callback
    Checkpoint = lightning.pytorch.callbacks.Checkpoint
    DataModule = lightning.pytorch.LightningDataModule
    SLURMEnvironment = lightning.fabric.plugins.environments.slurm.SLURMEnvironment
else:

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """A callback for a Trainer of either package."""

    class Checkpoint(lightning.pytorch.callbacks.Checkpoint, pytorch_lightning.callbacks.Checkpoint):
        """A callback that a Trainer of either package calls last."""

    class DataModule(lightning.pytorch.LightningDataModule, pytorch_lightning.LightningDataModule):
        """A data module for a Trainer of either package."""

    class SLURMEnvironment(
        lightning.fabric.plugins.environments.SLURMEnvironment, lightning_fabric.plugins.environments.SLURMEnvironment
    ):
        """SLURM's tasks for a Trainer of either package."""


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


class Container(torch.nn.Module):
    """Keeps ``self.device`` and ``self.dtype`` true in the LightningModules inside it, wherever it is moved.

    Lightning does so only when the outermost module is a LightningModule of the same package.
    """

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        for part in self.modules() if recurse else [self]:
            if isinstance(part, MODULES):
                state = vars(part)
                moved = fn(torch.empty(0, device=state["_device"], dtype=state["_dtype"]))
                state.update(_device=moved.device, _dtype=moved.dtype)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]


class _Default:
    """A hook of the package whose Trainer is attached: a Trainer takes any other as overridden."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        package = namespace_of(getattr(module, "_trainer", None))
        return getattr(package.LightningModule, self.name).__get__(module, owner)


if TYPE_CHECKING:
    EitherModule = lightning.pytorch.LightningModule
else:

    class EitherModule(*MODULES, Container):
        """A LightningModule for a Trainer of either package."""

    _hooks = lightning.pytorch.core.hooks
    for _home in (_hooks.ModelHooks, _hooks.DataHooks, _hooks.CheckpointHooks, lightning.pytorch.LightningModule):
        for _name, _value in vars(_home).items():
            if inspect.isfunction(_value) and not _name.startswith("_"):
                setattr(EitherModule, _name, _Default(_name))
