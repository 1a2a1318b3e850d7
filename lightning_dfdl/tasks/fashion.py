"""Reading Fashion-MNIST."""

from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

from lightning_dfdl._files import read_bytes
from lightning_dfdl.errors import DataError, require

DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def load(folder: Path | None, downloads: Path) -> tuple[TensorDataset, TensorDataset]:
    """Return the training and test sets, as (1, 28, 28) in [0, 1]. With no folder: Debian's copy, or a download."""
    if folder is None and not DEBIAN.is_dir():
        try:
            require("torchvision.datasets", "vision").FashionMNIST(downloads, download=True)
        except (RuntimeError, OSError) as error:
            raise DataError("Cannot download Fashion-MNIST. Pass --data, the folder of its four files.") from error
    folder = folder or (DEBIAN if DEBIAN.is_dir() else downloads)
    return _split(folder, "train"), _split(folder, "t10k")


def _split(folder: Path, name: str) -> TensorDataset:
    images, labels = _array(folder, f"{name}-images-idx3-ubyte", 28, 28), _array(folder, f"{name}-labels-idx1-ubyte")
    if len(images) != len(labels):
        raise DataError(f"{folder} has {len(images)} {name} images and {len(labels)} labels. Fetch them again.")
    return TensorDataset(images[:, None] / 255, labels.long())


def _array(folder: Path, name: str, *shape: int) -> torch.Tensor:
    places = [folder / inner / f"{name}{end}" for inner in ("", "FashionMNIST/raw") for end in ("", ".gz")]
    if (path := next((place for place in places if place.is_file()), None)) is None:
        raise DataError(f"{folder} has no {name} or {name}.gz. Pass --data, the folder of Fashion-MNIST's four files.")
    data, start = read_bytes(path), 8 + 4 * len(shape)
    rows = int.from_bytes(data[4:8], "big")
    if data[:4] != bytes([0, 0, 8, 1 + len(shape)]) or not 0 < rows * np.prod(shape) == len(data) - start:
        raise DataError(f"{path} is not a whole file of Fashion-MNIST. Fetch it again.")
    return torch.tensor(np.frombuffer(data, np.uint8, offset=start)).view(rows, *shape)
