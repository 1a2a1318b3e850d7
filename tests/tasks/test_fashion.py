import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_dfdl.errors import DataError
from recipes import fashion_mnist as fashion
from tests.tasks.recipes import run_recipe

pytestmark = pytest.mark.filterwarnings("ignore::lightning_dfdl.DFDLWarning")


def write_files(folder, rows=200, end=".gz"):
    """An image of class c is bright in its rows 2c to 2c + 2."""
    labels = np.arange(rows, dtype=np.uint8) % 10
    images = 255 * (np.arange(28)[None, :, None] // 2 == labels[:, None, None]).repeat(28, axis=2).astype(np.uint8)
    folder.mkdir(parents=True)
    for split in ("train", "t10k"):
        for name, data in [
            ("images-idx3", struct.pack(">4i", 2051, rows, 28, 28) + images.tobytes()),
            ("labels-idx1", struct.pack(">2i", 2049, rows) + labels.tobytes()),
        ]:
            (folder / f"{split}-{name}-ubyte{end}").write_bytes(gzip.compress(data) if end else data)
    return folder


def test_debians_files_and_torchvisions_read_as_torchvision_reads_them():
    from torchvision.datasets import FashionMNIST

    write_files(Path("root/FashionMNIST/raw"), end="")
    theirs = FashionMNIST("root", train=False)
    for folder in (Path("root"), write_files(Path("debian"))):
        images, labels = fashion.load(folder, Path())[1].tensors
        assert torch.equal(images[:, 0], theirs.data / 255) and torch.equal(labels, theirs.targets)


def test_missing_and_damaged_files_are_named():
    path = write_files(Path("data"), end="") / "t10k-images-idx3-ubyte"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(DataError, match="t10k-images-idx3-ubyte is not a whole file"):
        fashion.load(path.parent, Path())
    with pytest.raises(DataError, match="has no train-images"):
        fashion.load(Path(), Path())


def test_the_recipe_trains_each_way_and_a_second_run_trains_nothing(monkeypatch):
    command = ("fashion_mnist", "--quick", "--data", str(write_files(Path("data"))), "--images", "2", "--n", "20")
    metrics, _ = run_recipe(*command)
    assert [row["model"] for row in metrics["results"]] == ["plain", "gaussian", "consistency", "smoothadv", "denoiser"]
    assert Path("out/certified_accuracy.png").exists()
    last = {path.stem: list(torch.load(path).values())[-1].tolist() for path in Path("out").glob("models-*/*.pt")}
    assert last.pop("denoiser") == last["plain"] and len({tuple(bias) for bias in last.values()}) == 4
    monkeypatch.delattr("lightning.Trainer.fit")
    assert run_recipe(*command, "--methods", "gaussian")[0]["results"] == metrics["results"][1:2]
