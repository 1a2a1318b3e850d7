"""Train a LeNet for certificates in four ways, and certify each on Fashion-MNIST.

The network knows nothing of noise. Gaussian, Consistency and SmoothAdv training are each one callback. The fourth way
leaves a plainly trained network as it is, and fits a denoiser in front of it.

--data takes a folder with the data set's four files, or torchvision's root. Without it, the recipe reads Debian's
dataset-fashion-mnist, or else downloads the files with torchvision.
"""

from pathlib import Path
from typing import Annotated, Any

import lightning as L
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from typer import Option

from lightning_dfdl import cluster_trainer
from lightning_dfdl.errors import DataError, require
from lightning_dfdl.smoothing import (
    ConsistencyCallback,
    DenoisedClassifier,
    GaussianNoiseCallback,
    SmoothAdvCallback,
    certify,
    summarize,
)
from lightning_dfdl.tasks import certified_runs as runs
from lightning_dfdl.tasks import recipe

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
METHODS = ("plain", "gaussian", "consistency", "smoothadv", "denoiser")


def load(folder: Path | None, downloads: Path) -> tuple[TensorDataset, TensorDataset]:
    """Return the training and test sets, as (1, 28, 28) in [0, 1]. With no folder: Debian's copy, or a download."""
    if folder is None and not DEBIAN.is_dir():
        try:
            require("torchvision.datasets", "vision").FashionMNIST(downloads, download=True)
        except (RuntimeError, OSError) as error:
            raise DataError("Cannot download Fashion-MNIST. Pass --data, the folder of its four files.") from error
    folder = folder or (DEBIAN if DEBIAN.is_dir() else downloads)
    return read_split(folder, "train"), read_split(folder, "t10k")


def read_split(folder: Path, name: str) -> TensorDataset:
    images, labels = (
        read_array(folder, f"{name}-images-idx3-ubyte", 28, 28),
        read_array(folder, f"{name}-labels-idx1-ubyte"),
    )
    if len(images) != len(labels):
        raise DataError(f"{folder} has {len(images)} {name} images and {len(labels)} labels. Fetch them again.")
    return TensorDataset(images[:, None] / 255, labels.long())


def read_array(folder: Path, name: str, *shape: int) -> Tensor:
    places = [folder / inner / f"{name}{end}" for inner in ("", "FashionMNIST/raw") for end in ("", ".gz")]
    if (path := next((place for place in places if place.is_file()), None)) is None:
        raise DataError(f"{folder} has no {name} or {name}.gz. Pass --data, the folder of Fashion-MNIST's four files.")
    data, start = recipe.read_bytes(path), 8 + 4 * len(shape)
    rows = int.from_bytes(data[4:8], "big")
    if data[:4] != bytes([0, 0, 8, 1 + len(shape)]) or not 0 < rows * np.prod(shape) == len(data) - start:
        raise DataError(f"{path} is not a whole file of Fashion-MNIST. Fetch it again.")
    return torch.tensor(np.frombuffer(data, np.uint8, offset=start)).view(rows, *shape)


class LeNet(L.LightningModule):
    """The network of the published Fashion-MNIST certificates."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)),
        ).to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Any:
        return self.layers(x)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.05)
        steps = max(int(self.trainer.estimated_stepping_batches), 10)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.004, total_steps=steps, pct_start=0.15)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def main(
    data: Annotated[Path | None, Option(help="The folder of the four files, or torchvision's root.")] = None,
    methods: Annotated[str, Option(help="Comma-separated.")] = ",".join(METHODS),
    sigma: Annotated[float, Option(help="Noise level, for pixels from 0 to 1.")] = 0.5,
    epochs: Annotated[int, Option(help="Passes over the training images, for each method.", min=1)] = 5,
    images: Annotated[int, Option(help="Certify the first so many test images.", min=1)] = 500,
    n: Annotated[int, Option("--n", "--samples", help="Noisy copies an image. Published tables take 100000.")] = 1000,
    out: recipe.Out = Path("runs/fashion_mnist"),
    seed: recipe.Seed = 0,
    accelerator: recipe.Accelerator = "auto",
    devices: recipe.Devices = 1,
    quick: recipe.Quick = False,
) -> None:
    """Train in each way, certify, and draw the curves."""
    options = recipe.trainer_options(accelerator, devices)
    chosen = recipe.choose("--methods", methods, METHODS)

    # 1. The data.
    train, test = load(data, out)
    if quick:
        train, epochs, images, n = TensorDataset(*train[:1000]), 1, min(images, 10), min(n, 200)
    runs.checked_radii("", sigma, n)
    test, loader = TensorDataset(*test[:images]), DataLoader(train, batch_size=100, shuffle=True)
    settings = {"data": runs.digest(*train.tensors), "sigma": sigma, "epochs": epochs, "seed": seed}
    folder = out / f"models-{runs.run_name(settings)}"

    # 2. Training: the same module each time, and one callback for the noise.
    callbacks = {
        "plain": [],
        "gaussian": [GaussianNoiseCallback(sigma)],
        "consistency": [ConsistencyCallback(sigma, weight=5)],
        "smoothadv": [SmoothAdvCallback(sigma)],
        "denoiser": [],
    }

    def trained(method: str) -> L.LightningModule:
        """``runs.fit`` is ``Trainer(callbacks=...).fit(model, loader)``, and keeps the weights for the next run."""
        plain = trained("plain") if method == "denoiser" else None
        L.seed_everything(seed, verbose=False)
        model = LeNet() if plain is None else DenoisedClassifier(plain, sigma, denoiser=(1, 28, 28))
        runs.fit(model, loader, folder / f"{method}.pt", callbacks=callbacks[method], max_epochs=epochs, **options)
        return model

    # 3. The certificates. A run that was stopped goes on from the rows that it wrote.
    results, settings = {}, settings | {"images": len(test), "n": n}
    for method in chosen:
        recipe.say(f"{method}:")
        model = trained(method)
        rows, trainer = runs.rows_path(out, model, settings), cluster_trainer(**options)
        results[method] = certify(model, test, sigma, n, seed=seed, out=rows, trainer=trainer)

    title = f"Certified accuracy on {len(test)} test images of Fashion-MNIST, sigma {sigma:g}"
    runs.report(out, title, summarize(results), results, {}, settings)


if __name__ == "__main__":
    recipe.run(main)
