"""Every use of a private part of Lightning. ``tests/training/test_internals.py`` fails when one moves."""

import copy
from collections.abc import Callable
from typing import Any

import torch


def upcoming_epoch(trainer: Any) -> int:
    """Return the epoch that an iterator made now will serve. On resuming, Lightning makes it before it moves on."""
    loop = trainer.fit_loop
    epochs = loop.epoch_progress.current
    saved_at_its_end = loop.restarting and loop.epoch_loop.batch_progress.is_last_batch
    return int(epochs.processed + (saved_at_its_end and epochs.ready > epochs.processed))


def opens_accumulation(trainer: Any) -> bool:
    """Return whether Lightning zeroes the gradients in this step."""
    return bool(trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches == 0)


def is_logged_step(trainer: Any) -> bool:
    """Return whether anything would keep a value logged now: the logger, or the end of an epoch."""
    return bool(trainer._logger_connector.should_update_logs or trainer.is_last_batch)


def reaches_logger(trainer: Any) -> bool:
    """Return whether Lightning sends this step's values to the logger."""
    return bool(trainer._logger_connector.should_update_logs) and not trainer.fit_loop._should_accumulate()


def log_now(trainer: Any, figures: dict[str, Any]) -> None:
    """Send values to the loggers at once, and to ``callback_metrics``."""
    trainer._logger_connector.log_metrics(figures)
    trainer.callback_metrics.update({name: torch.as_tensor(value) for name, value in figures.items()})


def logs_hyperparameters(trainer: Any) -> bool:
    """Return whether Lightning is about to give the loggers the module's or the data module's hyperparameters."""
    owners = trainer.lightning_module, trainer.datamodule
    return getattr(trainer, "enable_autolog_hparams", True) and any(owner._log_hyperparams for owner in owners)


def take_own_hyperparameters(data: Any) -> None:
    """LightningCLI gives a nested data module the hyperparameters of its wrapper. Its own are among them."""
    given = own = data.hparams
    while "_instantiator" in given and "rules" in own and isinstance(inner := own.get("data"), dict):
        own = {"_class_path": inner.get("class_path"), **inner.get("init_args", {}), **inner.get("dict_kwargs", {})}
    if own is not given and str(own["_class_path"]).rpartition(".")[2] == type(data).__name__:
        own["_instantiator"] = given["_instantiator"]
        data._hparams, data._hparams_initial = type(given)(own), type(given)(copy.deepcopy(own))


def fitted_loaders(trainer: Any) -> tuple[Any, Any]:
    """Return the training and the validation loader that ``fit`` was given, with ``None`` for one that it was not."""
    loops = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
    train, val = (None if loop._data_source.is_module() else loop._data_source.instance for loop in loops)
    return train, val


def attach_data_module(trainer: Any, datamodule: Any) -> None:
    """Let a fit that is starting go on as if it had been given this data module."""
    trainer._data_connector.attach_datamodule(trainer.lightning_module, datamodule)


def automatic_loop(trainer: Any) -> Any:
    """Return the object whose ``run`` result goes to ``on_train_batch_end``."""
    return trainer.fit_loop.epoch_loop.automatic_optimization


def steppers(trainer: Any) -> list[Any]:
    """Return all that a manual step can call ``step`` on."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return [*trainer.optimizers, *trainer.strategy._lightning_optimizers, *schedulers]


def transfer(module: Any, batch: Any, dataloader_idx: int) -> Any:
    """Take a batch through the user's three batch-transfer hooks, as Lightning's loops do."""
    batch = module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)
    return module.trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)


def combined_parts(loader: Any) -> tuple[Any, Callable[[Any], Any]] | None:
    """Return a CombinedLoader's loaders and a way to combine others alike, or ``None`` for anything else."""
    if not hasattr(loader, "iterables"):
        return None
    return loader.iterables, lambda iterables: type(loader)(iterables, loader._mode)
