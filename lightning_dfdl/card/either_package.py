"""A LightningModule that the Trainers of ``lightning.pytorch`` and ``pytorch_lightning`` both accept.

Inheriting from both classes is not enough. A Trainer takes a hook as overridden unless it is its own package's
default, so each default here comes from the package of the Trainer that is attached.
"""

import inspect
from typing import TYPE_CHECKING, Any

import lightning.pytorch
from lightning.pytorch.core import hooks

from lightning_dfdl._namespaces import MODULES, namespace_of


class _Default:
    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        package = namespace_of(getattr(module, "_trainer", None))
        return getattr(package.LightningModule, self.name).__get__(module, owner)


if TYPE_CHECKING:
    EitherModule = lightning.pytorch.LightningModule
else:

    class EitherModule(*MODULES):
        """A module for a Trainer of either package."""

    for _home in (hooks.ModelHooks, hooks.DataHooks, hooks.CheckpointHooks, lightning.pytorch.LightningModule):
        for _name, _value in vars(_home).items():
            if inspect.isfunction(_value) and not _name.startswith("_"):
                setattr(EitherModule, _name, _Default(_name))
