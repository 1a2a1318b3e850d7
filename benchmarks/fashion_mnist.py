"""Training for certificates on Fashion-MNIST, beside the published logs: ``python -m benchmarks.fashion_mnist``.

The last 1,000 training images are held out, and settings are compared on those with ``--validate``. Networks and
certificates are kept under ``--out``, so a run that is stopped goes on.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import lightning as L
import numpy as np
import pandas as pd
import typer
from scipy import special
from torch.utils.data import Subset, TensorDataset

from benchmarks.data import data_folder
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.smoothing import (
    Certificates,
    ConsistencyCallback,
    DenoisedClassifier,
    GaussianNoiseCallback,
    SmoothAdvCallback,
    certify,
)
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.certified_runs import fit
from lightning_dfdl.tasks.words.predictors import batches
from recipes.fashion_mnist import LeNet, load

SIGMA, FAILURE_PROB, PUBLISHED_N = 0.5, 0.001, 100_000
HELD_OUT, BATCH, RESAMPLES = 1000, 100, 200
# Each method's start, its epochs, and its callbacks.
TRAINING: dict[str, tuple[str | None, int, Callable[[], list[Any]]]] = {
    "plain": (None, 3, list),
    "gaussian": (None, 12, lambda: [GaussianNoiseCallback(SIGMA)]),
    "consistency": (None, 8, lambda: [ConsistencyCallback(SIGMA, weight=5)]),
    "consistency after gaussian": ("gaussian", 8, lambda: [ConsistencyCallback(SIGMA, weight=5, warmup=0)]),
    "smoothadv": (None, 8, lambda: [SmoothAdvCallback(SIGMA)]),
    "denoiser": ("plain", 3, list),
}


def trained(method: str, data: TensorDataset, seed: int, out: Path) -> L.LightningModule:
    """Return one method's model."""
    start, epochs, callbacks = TRAINING[method]
    earlier = trained(start, data, seed, out) if start else None
    L.seed_everything(seed + (start == "gaussian"), verbose=False)  # going on, it needs other noise
    model = earlier or LeNet()
    model = DenoisedClassifier(model, SIGMA, denoiser=(1, 28, 28)) if method == "denoiser" else model
    options: dict[str, Any] = recipe.trainer_options("cpu", 1) | {"enable_progress_bar": False, "max_epochs": epochs}
    fit(model, batches(*data[:-HELD_OUT], BATCH), out / f"{method}.pt", callbacks=callbacks(), **options)  # type: ignore[call-arg]
    return model


def published(method: str, images: int, n: int) -> dict[str, float]:
    """Return what a published model would score on the first images, had it been counted on ``n`` copies."""
    path = data_folder("smoothing_logs") / "smoothing_logs" / f"fashion_mnist_lenet_sigma_0.50_{method}.tsv.gz"
    log = pd.read_csv(path, sep="\t", nrows=images)
    # Undo the bound: each row's rate is the count whose lower bound is nearest to the logged radius.
    hits = np.arange(PUBLISHED_N // 2, PUBLISHED_N + 1)
    radii = _radii(hits, PUBLISHED_N)
    ceiling = log.radius >= float(f"{radii[-1]:.3}")  # the logs have three digits
    rates = np.where(ceiling, 1.0, np.interp(log.radius, radii, hits / PUBLISHED_N))
    drawn = _radii(np.random.default_rng(0).binomial(n, rates, (RESAMPLES, len(log))), n) * log.correct.to_numpy()
    return {"r = 0": (drawn > 0).mean(), "r = 1": (drawn >= 1).mean(), "average radius": drawn.clip(min=0).mean()}


def _radii(hits: Any, n: int) -> Any:
    return SIGMA * special.ndtri(special.betaincinv(hits, n - hits + 1, FAILURE_PROB))


def _figures(result: Certificates) -> dict[str, float]:
    frame = result.to_frame()
    return {
        "r = 0": result.certified_accuracy(0),
        "r = 1": result.certified_accuracy(1),
        "average radius": result.acr,
        "standard error": (frame.radius * frame.correct).sem(),
    }


def main(
    methods: str = "gaussian,consistency,smoothadv,denoiser",
    n: Annotated[int, typer.Option("--n")] = 10_000,
    images: int = 500,
    validate: Annotated[bool, typer.Option("--validate", help="Certify held-out training images.")] = False,
    seed: int = 0,
    data: Path | None = None,
    out: Path = Path("runs/fashion_benchmark"),
) -> None:
    """Train each method, and certify the first test images at sigma 0.5."""
    out = out / f"seed-{seed}"
    train, test = load(data, out.parent)
    examples = (
        Subset(train, range(len(train) - HELD_OUT, len(train))[:images]) if validate else Subset(test, range(images))
    )
    rows = []
    for method in recipe.choose("--methods", methods, TRAINING):
        path = out / f"{method}-{'validation' if validate else 'test'}-{images}-{n}.tsv"
        result = certify(
            trained(method, train, seed, out), examples, SIGMA, n, batch_size=200, out=path, progress=False
        )
        rows.append({"model": method, **_figures(result)})
        if not validate and method in ("gaussian", "consistency", "smoothadv"):
            rows.append({"model": f"{method}, published", **published(method, images, n)})
    print_table(pd.DataFrame(rows), f"Fashion-MNIST, sigma {SIGMA}, {images} images, n = {n}, seed {seed}")


if __name__ == "__main__":
    recipe.run(main)
