"""AwA2's images, in the official folder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from lightning_dfdl.errors import DataError, require

WHERE = (
    "Download AwA2-data.zip from https://cvml.ista.ac.at/AwA2/, unpack it, and pass --data Animals_with_Attributes2."
)
_SUFFIXES = (".jpg", ".jpeg", ".png")


def find_folder(data: Path | None) -> Path:
    """Return the folder that holds ``JPEGImages``, given that folder or the one above it."""
    if data is None:
        raise DataError(f"This recipe needs the images of Animals with Attributes 2. {WHERE}")
    for folder in (data, data / "Animals_with_Attributes2", data / "awa2"):
        if (folder / "JPEGImages").is_dir():
            return folder
    raise DataError(f"{data} holds no folder JPEGImages. {WHERE}")


@dataclass(frozen=True)
class AnimalImages(Dataset[tuple[Tensor, Tensor]]):
    """Square RGB images with pixels in [0, 1], each with its animal's row of ``targets``."""

    files: Sequence[Path]
    animals: Sequence[int]
    targets: Tensor
    size: int

    def labelled(self, targets: Tensor) -> "AnimalImages":
        """Return the same images with other targets."""
        return replace(self, targets=targets)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        transforms = require("torchvision.transforms.v2.functional", "vision")
        try:
            with Image.open(self.files[index]) as image:
                square = image.convert("RGB").resize((self.size, self.size), Image.Resampling.BILINEAR)
        except OSError as error:
            raise DataError(f"Cannot read the image {self.files[index]} ({error}). Restore or delete it.") from error
        return transforms.pil_to_tensor(square) / 255, self.targets[self.animals[index]]


def split(
    folder: Path, animals: Sequence[str], targets: Tensor, size: int, seed: int, *, most: int | None = None
) -> tuple[AnimalImages, AnimalImages, AnimalImages]:
    """Return training, validation and test images, from at most ``most`` of each animal.

    As in the paper, 80% of an animal's images train, and 10 of the rest are certified. The remainder validates.
    """
    rng = np.random.default_rng(seed)
    parts: list[list[tuple[Path, int]]] = [[], [], []]
    for animal, name in enumerate(animals):
        home = folder / "JPEGImages" / name
        # Unpacking on a Mac leaves a hidden ._name.jpg beside each image.
        files = sorted(f for f in home.glob("*") if f.suffix.lower() in _SUFFIXES and not f.name.startswith("."))
        if len(files) < 3:
            raise DataError(f"{home} holds {len(files)} images, and needs at least 3. Unpack the whole archive.")
        chosen = [(files[index], animal) for index in rng.permutation(len(files))[:most]]
        held_out = max(len(chosen) // 5, 2)
        certified = min(10, held_out // 2)
        parts[0] += chosen[held_out:]
        parts[1] += chosen[certified:held_out]
        parts[2] += chosen[:certified]
    train, val, test = (AnimalImages([f for f, _ in part], [a for _, a in part], targets, size) for part in parts)
    return train, val, test
