"""``certify``."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from lightning_dfdl._files import StrPath
from lightning_dfdl.errors import DataError
from lightning_dfdl.smoothing import advice, precision
from lightning_dfdl.smoothing.arguments import whole_number
from lightning_dfdl.smoothing.deletion import Deletion
from lightning_dfdl.smoothing.examples import Examples, Selector
from lightning_dfdl.smoothing.job import Job
from lightning_dfdl.smoothing.launching import launch
from lightning_dfdl.smoothing.modules import check_model
from lightning_dfdl.smoothing.scores import checked_kind
from lightning_dfdl.smoothing.settings import Settings


def certify(
    model: nn.Module,
    dataset: Any,
    sigma: float | None = None,
    n: int = 100_000,
    n0: int = 100,
    failure_prob: float = 0.001,
    radii: Iterable[float] | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    out: StrPath | None = None,
    trainer: Any = None,
    *,
    noise: Deletion | None = None,
    bound: str = "top",
    tolerance: float | None = None,
    inputs: Selector = None,
    target: Selector = None,
    outputs: str | None = None,
    progress: bool = True,
) -> Any:
    """Certify each example of a data set by randomized smoothing.

    A certified row says: ``SmoothedClassifier(model, sigma)`` has the class ``predict`` at every input closer to the
    example than ``radius`` in the L2 norm; under a ``Deletion``, at every input within ``radius`` edits. Each row is
    wrong about that with probability at most ``failure_prob``. The model is left as it was. While it runs, TF32 and
    torch's other global switches that round more coarsely than the precision says are off.

    Args:
        model: From a batch of inputs to logits of shape (batch, classes), one binary logit a row, a Hugging Face
            output, or a dict of logits. Any normalisation belongs inside it.
        dataset: By index: pairs ``(x, y)``, dicts, or inputs with no label. With a dict of logits, ``y`` may be a dict
            with the same keys.
        sigma: The standard deviation of Gaussian noise, in the units of ``x``.
        n: The noisy copies on which the selected class is counted.
        n0: The noisy copies on which it is selected.
        failure_prob: The chance that one row's certificate is false.
        radii: Stop each example once these radii are certified or hopeless. Its radius is valid, but not the largest.
        batch_size: The most copies in one forward pass. By default a short trial chooses it. It halves when memory
            runs out, and does not change the noise.
        seed: Decides the noise.
        out: A file that gets each row as it finishes, and from which the same call resumes.
            A dict of logits gets a file per key: ``run.tsv`` becomes ``run.KEY.tsv``.
        trainer: A Trainer of ``lightning.pytorch`` or ``pytorch_lightning``, whose devices, nodes and precision do
            the work. By default, the processes of torchrun or SLURM, or else the model's device. Every rank must call.
        noise: A ``Deletion``, in place of ``sigma``, for text and codes.
        bound: ``"top"`` bounds the selected class alone, as published tables do. ``"runner-up"`` also bounds its
            strongest rival, which gives larger radii where the other votes scatter. Choose before you see any row.
        tolerance: Count fewer than ``n`` copies where that is projected to cost at most this much radius.
        inputs: The index or key of the input in a sample, or a function that returns it.
        target: The same for the label.
        outputs: ``"logits"`` or ``"probabilities"``, for a model with one column that does not show which it gives.
        progress: Show progress and the time left on standard error.

    Returns:
        ``Certificates``, or a dict of them for a dict of logits. Every rank gets the whole result.

    >>> import torch
    >>> data = [(torch.tensor([2.0, 0.0]), 0), (torch.tensor([0.0, 0.3]), 1)]
    >>> certify(nn.Identity(), data, sigma=0.5, n=1000, progress=False).certified_accuracy(0.5)
    0.5
    """
    settings = Settings.checked(sigma, n, n0, failure_prob, radii, seed, bound=bound, tolerance=tolerance, noise=noise)
    check_model(model)
    examples = Examples(dataset, settings.noise, inputs, target)
    path = None if out is None else Path(out).expanduser()
    if path is not None and path.is_dir():
        raise DataError(f"{path} is a folder. Give out the name of a file, such as {path / 'run.tsv'}.")
    size = None if batch_size is None else whole_number("batch_size", batch_size)
    results, symptom = launch(Job(examples, settings, size, checked_kind(outputs), path, progress), model, trainer)
    precision.remember(model, str(next(iter(results.values())).precision))
    if symptom is not None:
        advice.warn(symptom, settings)
    return results.get(None, results)
