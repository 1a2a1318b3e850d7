"""``certify``."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from lightning_dfdl._files import StrPath
from lightning_dfdl.errors import DataError
from lightning_dfdl.smoothing.examples import check_dataset
from lightning_dfdl.smoothing.job import Job
from lightning_dfdl.smoothing.launching import default_trainer, launch
from lightning_dfdl.smoothing.settings import Settings, whole_number
from lightning_dfdl.smoothing.voting import check_model


def certify(
    model: nn.Module,
    dataset: Any,
    sigma: float,
    n: int = 100_000,
    n0: int = 100,
    failure_prob: float = 0.001,
    radii: Iterable[float] | None = None,
    batch_size: int = 1000,
    seed: int = 0,
    out: StrPath | None = None,
    trainer: Any = None,
    *,
    progress: bool = True,
) -> Any:
    """Certify each example of a data set by randomized smoothing.

    A certified row says: ``SmoothedClassifier(model, sigma)`` has the class ``predict`` at every input closer to the
    example than ``radius`` in the L2 norm. Each row is wrong about that with probability at most ``failure_prob``.

    Args:
        model: From a batch of inputs to logits, or to a dict of logits. Any normalisation belongs inside it.
        dataset: Pairs ``(x, y)`` by index. With a dict of logits, ``y`` may be a dict with the same keys.
        sigma: The standard deviation of the noise, in the units of ``x``.
        n: The noisy copies on which the selected class is counted.
        n0: The noisy copies on which it is selected.
        failure_prob: The chance that one row's certificate is false.
        radii: Stop each example once these radii are decided. Its radius is then valid, but not the largest.
        batch_size: The most copies in one forward pass. It does not change the noise.
        seed: Decides the noise.
        out: A file that gets each row as it finishes, and from which the same call resumes.
            A dict of logits gets a file per key: ``run.tsv`` becomes ``run.KEY.tsv``.
        trainer: A Trainer of ``lightning.pytorch`` or ``pytorch_lightning``, whose devices, nodes and precision do
            the work. By default, the processes of torchrun or SLURM, or else one device. Every rank must call.
        progress: Show progress and the time left on standard error.

    Returns:
        ``Certificates``, or a dict of them for a dict of logits. Every rank gets the whole result.
    """
    settings = Settings.checked(sigma, n, n0, failure_prob, radii, seed)
    check_model(model)
    check_dataset(dataset)
    path = None if out is None else Path(out).expanduser()
    if path is not None and path.is_dir():
        raise DataError(f"{path} is a folder. Give out the name of a file, such as {path / 'run.tsv'}.")
    job = Job(dataset, settings, whole_number("batch_size", batch_size), path, progress)
    results = launch(job, model, default_trainer(model) if trainer is None else trainer)
    return results.get(None, results)
