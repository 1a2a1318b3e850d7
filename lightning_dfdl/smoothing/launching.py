"""Running a job on the devices of a Lightning Trainer, and handing the Trainer and the model back as they were."""

import logging
import os
import pickle
import signal
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import lightning.pytorch as L
import pytorch_lightning
import torch.distributed as dist
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from torch import nn

from lightning_dfdl._namespaces import namespace_of
from lightning_dfdl.errors import DFDLError, SetupError
from lightning_dfdl.smoothing.job import Job
from lightning_dfdl.smoothing.ranks import Ranks
from lightning_dfdl.smoothing.voting import first_weight


def launched_processes() -> dict[str, int] | None:
    """Return ``devices`` and ``num_nodes`` for the processes that a launcher started, if there are several."""
    env = os.environ
    if "LOCAL_WORLD_SIZE" in env and "WORLD_SIZE" in env:
        world = int(env["WORLD_SIZE"])
        nodes = world // int(env["LOCAL_WORLD_SIZE"])
    elif SLURMEnvironment.detect():
        world, nodes = int(env["SLURM_NTASKS"]), int(env.get("SLURM_NNODES", 1))
    elif "LOCAL_RANK" in env and dist.is_available() and dist.is_initialized():
        # An earlier Trainer started these processes, and removed WORLD_SIZE when it finished.
        world = dist.get_world_size()
        nodes = Ranks(world).gather(int(env["LOCAL_RANK"])).count(0)
    elif "LOCAL_RANK" in env:
        world, nodes = int(env.get("WORLD_SIZE", 1)), 1
    else:
        return None
    return {"devices": world // nodes, "num_nodes": nodes} if world > 1 else None


def plain_trainer(**options: Any) -> L.Trainer:
    """Return a Trainer that prints and writes nothing."""
    # Both packages print through the logger of whichever was imported last.
    loggers = [logging.getLogger(f"{name}.utilities.rank_zero") for name in ("lightning.pytorch", "pytorch_lightning")]
    levels = {logger: logger.level for logger in loggers}
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        several = options.get("num_nodes", 1) > 1 and "strategy" not in options
        return L.Trainer(
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **({**options, "strategy": "ddp"} if several else options),
        )
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def default_trainer(model: nn.Module) -> L.Trainer:
    """Use the launcher's processes where there are any, and otherwise one device: the model's, if that is a GPU."""
    weight = first_weight(model)
    if processes := launched_processes():
        return plain_trainer(**processes)
    return plain_trainer(devices=[weight.device.index] if weight is not None and weight.is_cuda else 1)


class _OneStep:
    """A loader that Lightning neither shards nor pads."""

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[int]:
        yield 0


class _Carrier(nn.Module):
    """The whole job as one prediction step, inside the Trainer's process group and precision context."""

    trainer: Any

    def __init__(self, model: nn.Module, job: Job, handover: Path | None) -> None:
        super().__init__()
        self.models = nn.ModuleList([model])  # as a direct child, a LightningModule would be bound to this Trainer
        self.job, self.handover = job, handover
        self.dies_on_sigterm = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        self.outcome: Any = None

    def predict_step(self, batch: Any, batch_idx: int) -> bool:
        # Lightning defers SIGTERM to the end of a training step, which never comes here. Rows are already on disk.
        if self.dies_on_sigterm and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        trainer = self.trainer
        try:
            self.outcome = self.job(self.models[0], trainer.strategy.root_device, trainer.world_size, trainer.precision)
        except DFDLError as error:
            self.outcome = error  # raised after the Trainer has shut down in good order
        except KeyboardInterrupt as interrupt:
            if trainer.world_size > 1:
                raise
            self.outcome = interrupt  # Lightning would end the process, and with it a notebook's session
        if self.handover is not None and trainer.local_rank == 0:
            self.handover.write_bytes(pickle.dumps(self.outcome))
        if trainer.world_size > 1:
            trainer.strategy.barrier()
        return True


class _UnifiedCarrier(_Carrier, L.LightningModule):
    pass


class _StandaloneCarrier(_Carrier, pytorch_lightning.LightningModule):
    pass


@contextmanager
def _borrowed(trainer: Any, model: nn.Module) -> Iterator[None]:
    """Keep the user's callbacks and data module out of the job, and reconnect their own module afterwards."""
    callbacks, datamodule, module = trainer.callbacks, getattr(trainer, "datamodule", None), trainer.lightning_module
    weight = first_weight(model)
    home = None if weight is None else weight.device
    trainer.callbacks, trainer.datamodule = [], None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*LeafSpec")
            yield
    finally:
        trainer.callbacks, trainer.datamodule = callbacks, datamodule
        if module is not None:
            trainer.strategy.connect(module)
        if home is not None:
            model.to(home)


def launch(job: Job, model: nn.Module, trainer: Any) -> Any:
    """Run ``job`` on every rank of ``trainer``, and return its result."""
    if not isinstance(trainer, L.Trainer | pytorch_lightning.Trainer):
        raise SetupError(f"trainer must be a Lightning Trainer, got {type(trainer).__name__}. Or leave it out.")
    namespace, strategy = namespace_of(trainer), trainer.strategy
    kinds = namespace.strategies
    if isinstance(strategy, kinds.DeepSpeedStrategy) or not isinstance(
        strategy, kinds.SingleDeviceStrategy | kinds.DDPStrategy
    ):
        raise SetupError(
            f"certify needs a whole copy of the model on each device, which {type(strategy).__name__} does not give. "
            'Use a Trainer with strategy="ddp".'
        )
    spawns = getattr(strategy.launcher, "_start_method", None) is not None
    with tempfile.TemporaryDirectory(prefix="dfdl-") if spawns else nullcontext() as folder, _borrowed(trainer, model):
        handover = Path(folder) / "outcome.pickle" if folder else None
        carrier: Any = (_UnifiedCarrier if namespace is L else _StandaloneCarrier)(model, job, handover)
        trainer.predict(carrier, dataloaders=_OneStep(), return_predictions=False)
        outcome = pickle.loads(handover.read_bytes()) if handover and handover.exists() else carrier.outcome
    if outcome is None:
        raise SetupError("The Trainer ran no prediction step. Leave its limit_predict_batches at the default.")
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome
