"""What certification, the search and the recipes need on a cluster: the launcher's processes, and SLURM's habits."""

import importlib
import logging
import os
import signal
import subprocess
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as L
import torch.distributed as dist

from lightning_dfdl._namespaces import SLURMEnvironment, namespace_of
from lightning_dfdl.errors import SetupError

_SPECIAL_STEPS = 0xFFFFFFF0  # SLURM numbers the batch script and an interactive shell above this, or below 0


def in_batch_script() -> bool:
    """Tell whether SLURM has allotted tasks that no ``srun`` started, so that this process is the only one."""
    step = os.environ.get("SLURM_STEP_ID", os.environ.get("SLURM_STEPID", ""))
    return "SLURM_JOB_ID" in os.environ and not (step.isdecimal() and int(step) < _SPECIAL_STEPS)


def _under_slurm() -> bool:
    return "SLURM_NTASKS" in os.environ and os.environ.get("SLURM_JOB_NAME") not in ("bash", "interactive")


def _environments(package: Any) -> Any:
    return importlib.import_module(f"{package.__name__}.plugins.environments")


class _AnySrun(SLURMEnvironment):
    """Lightning refuses ``srun -n``, and takes a task's number on its node for the number of its GPU."""

    devices = 1  # how many the Trainer sees

    @staticmethod
    def _validate_srun_variables() -> None:
        pass

    def local_rank(self) -> int:
        return int(os.environ["SLURM_LOCALID"]) % self.devices

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        if num_devices * num_nodes != (tasks := int(os.environ["SLURM_NTASKS"])):
            raise SetupError(
                f"srun started {tasks} tasks, and {num_devices} devices on each of {num_nodes} nodes need "
                f"{num_devices * num_nodes}. Start one task for each device."
            )


def group_exists() -> bool:
    """Tell whether the ranks have met already, in an earlier fit or in the user's own code."""
    return dist.is_available() and dist.is_initialized()


def launched_processes(accelerator: str = "auto") -> dict[str, Any] | None:
    """Return a Trainer's arguments for the processes that a launcher started, if there are several."""
    env = os.environ
    if "LOCAL_WORLD_SIZE" in env and "WORLD_SIZE" in env:
        world = int(env["WORLD_SIZE"])
        nodes = world // int(env["LOCAL_WORLD_SIZE"])
    elif _under_slurm() and not in_batch_script():
        world, nodes = int(env["SLURM_NTASKS"]), int(env.get("SLURM_NNODES", 1))
        gpus = 0 if accelerator == "cpu" else L.accelerators.CUDAAccelerator.auto_device_count()
        if world % nodes or "," in env.get("SLURM_STEP_TASKS_PER_NODE", "") or 0 < gpus < world // nodes:
            # Nodes differ, or a task sees fewer GPUs than its node has tasks. Each task then counts as a node, and
            # they meet over gloo, since NCCL fails where ranks share a GPU.
            devices = [int(env["SLURM_LOCALID"]) % gpus] if gpus else 1
            strategy = L.strategies.DDPStrategy(process_group_backend="gloo")
            return {"devices": devices, "num_nodes": world, "strategy": strategy}
    elif "LOCAL_RANK" in env and group_exists():
        # An earlier Trainer started these processes, and removed WORLD_SIZE when it finished.
        local_ranks: list[Any] = [None] * (world := dist.get_world_size())
        dist.all_gather_object(local_ranks, int(env["LOCAL_RANK"]))
        nodes = local_ranks.count(0)
    elif "LOCAL_RANK" in env:
        world, nodes = int(env.get("WORLD_SIZE", 1)), 1
    else:
        return None
    return {"devices": world // nodes, "num_nodes": nodes} if world > 1 else None


def cluster_trainer(package: Any = L, /, **options: Any) -> Any:
    """Return ``package.Trainer(**options)``, made safe for a script that runs several fits in one SLURM job.

    Under SLURM a plain Trainer loads any ``hpc_ckpt_N.ckpt`` of its folder, whoever wrote it, and writes one when the
    job is preempted. This one does neither. In ``sbatch`` without ``srun`` it does not wait for the other tasks, and
    ``srun`` may count its tasks with ``-n``.

    Args:
        package: ``lightning.pytorch``, or ``pytorch_lightning``.
        options: The Trainer's arguments.

    >>> cluster_trainer(max_epochs=3, devices=1, logger=False).max_epochs
    3
    """
    plugins = options.get("plugins") or []
    plugins = list(plugins) if isinstance(plugins, list | tuple) else [plugins]
    environments = _environments(package)
    chosen = getattr(options.get("strategy"), "cluster_environment", None) or any(
        isinstance(plugin, environments.ClusterEnvironment) for plugin in plugins
    )
    if _under_slurm() and not chosen and not environments.TorchElasticEnvironment.detect():
        options["plugins"] = [*plugins, environments.LightningEnvironment() if in_batch_script() else _AnySrun()]
    trainer = package.Trainer(**options)
    trainer._checkpoint_connector._user_managed = True  # only a ckpt_path that is passed is loaded
    environment = trainer._accelerator_connector.cluster_environment
    if isinstance(environment, environments.SLURMEnvironment):
        environment.auto_requeue = False
    if isinstance(environment, _AnySrun):
        environment.devices = trainer.num_devices
    return trainer


def plain_trainer(**options: Any) -> L.Trainer:
    """Return a :func:`cluster_trainer` that prints and writes nothing."""
    # Both packages print through the logger of whichever was imported last.
    loggers = [logging.getLogger(f"{name}.utilities.rank_zero") for name in ("lightning.pytorch", "pytorch_lightning")]
    levels = {logger: logger.level for logger in loggers}
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        several = options.get("num_nodes", 1) > 1 and "strategy" not in options
        trainer: L.Trainer = cluster_trainer(
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **({**options, "strategy": "ddp"} if several else options),
        )
        return trainer
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def fit_alike(model: L.LightningModule, data: Any, **options: Any) -> Any:
    """Fit with no validation, and return the Trainer. All ranks end with rank 0's state, BatchNorm's statistics too."""
    trainer = cluster_trainer(**{"limit_val_batches": 0} | options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*but have no `val_dataloader`")
        trainer.fit(model, data)
    model.load_state_dict(trainer.strategy.broadcast(model.state_dict()))
    return trainer


@contextmanager
def requeuing(trainer: Any = None) -> Iterator[None]:
    """Requeue a SLURM job on its warning signal, as Lightning does, but write no checkpoint.

    It is for work that resumes from a file of its own. A handler that is in place already stays, and a ``trainer``
    with a ``SLURMEnvironment`` among its plugins chooses the signal, or turns requeuing off.
    """
    number = getattr(signal, "SIGUSR1", None)
    if trainer is not None:
        chosen = trainer._accelerator_connector._cluster_environment_flag
        if isinstance(chosen, _environments(namespace_of(trainer)).SLURMEnvironment) and not isinstance(
            chosen, _AnySrun
        ):
            number = chosen.requeue_signal if chosen.auto_requeue else None
    in_job = _under_slurm() and "SLURM_JOB_ID" in os.environ and threading.current_thread() is threading.main_thread()
    if number is None or not in_job or signal.getsignal(number) != signal.SIG_DFL:
        yield
        return
    signal.signal(number, _requeue)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL)


def _requeue(*_: Any) -> None:
    env = os.environ
    if (dist.get_rank() if group_exists() else int(env.get("SLURM_PROCID", 0))) == 0:
        array = env.get("SLURM_ARRAY_JOB_ID")
        job = env["SLURM_JOB_ID"] if array is None else f"{array}_{env['SLURM_ARRAY_TASK_ID']}"
        subprocess.call(["scontrol", "requeue", job])
