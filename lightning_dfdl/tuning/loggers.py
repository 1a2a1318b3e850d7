"""Giving each trial its own run in the user's loggers."""

import copy
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning_dfdl.errors import DFDLWarning


@contextmanager
def own_runs(given: Any, name: str) -> Iterator[Any]:
    """Yield the Trainer's ``logger`` for one run, from what the user passed for all, and end that run afterwards."""
    if given is None or isinstance(given, bool):  # Lightning makes a new version for each Trainer
        yield given
        return
    made = given(name) if callable(given) else given
    loggers = list(made) if isinstance(made, Iterable) else [made]
    loggers = loggers if callable(given) else [_renamed(logger, name) for logger in loggers]
    try:
        yield loggers
    finally:
        for logger in loggers:
            if "WandbLogger" in _kinds(logger) and logger._experiment is not None:
                logger._experiment.finish()  # or the next logger would join this run


def _kinds(logger: Any) -> set[str]:
    return {kind.__name__ for kind in type(logger).__mro__}  # by name, since each is in both Lightning packages


def _renamed(logger: Any, name: str) -> Any:
    """Return a logger with the same settings and a new run. Lightning has no public way to ask for one."""
    kinds, fresh = _kinds(logger), object.__new__(type(logger))
    vars(fresh).update(vars(logger))  # copy.copy would start a run of Weights & Biases
    if kinds & {"CSVLogger", "TensorBoardLogger"}:
        version = f"version_{logger._version}" if isinstance(logger._version, int) else logger._version
        vars(fresh).update(_version=f"{version}/{name}" if version else name, _experiment=None, hparams={})
    elif "WandbLogger" in kinds:
        name = f"{logger._name}-{name}" if logger._name else name
        start = logger._wandb_init | {"name": name, "id": None, "reinit": "create_new"}
        vars(fresh).update(_wandb_init=start, _name=name, _id=None, _experiment=None)
    elif "MLFlowLogger" in kinds:
        name = f"{logger._run_name}-{name}" if logger._run_name else name
        vars(fresh).update(_run_name=name, _run_id=None, _initialized=False, tags=copy.copy(logger.tags))
    else:
        warnings.warn(
            f"All trials write to the one run of this {type(logger).__name__}. For a run each, pass a function "
            f"that makes one: trainer_kwargs={{'logger': lambda name: {type(logger).__name__}(...)}}.",
            DFDLWarning,
            stacklevel=2,
        )
        return logger
    return fresh
