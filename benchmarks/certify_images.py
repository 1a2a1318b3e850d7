"""``certify``'s default settings on convolutional networks, and what its checks cost.

``python -m benchmarks.certify_images --release FOLDER`` also times the checkout of an earlier version in that folder.
The weights are random, which changes no timing. Run it with OMP_NUM_THREADS=1 on an idle machine. The comparison with
ART needs ``pip install adversarial-robustness-toolbox statsmodels``.
"""

import importlib
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import torch
import typer
from torch import Tensor, nn

from benchmarks.certify_speed import N0, SIGMA, Examples, N, art, plain_loop
from benchmarks.side_by_side import compare
from lightning_dfdl.smoothing import certify
from lightning_dfdl.tasks import recipe


class LeNet(nn.Module):
    """As it is usually written, with ``view``."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 20, 5), nn.Conv2d(20, 50, 5)
        self.head = nn.Sequential(nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10))

    def forward(self, x: Tensor) -> Any:
        for convolution in (self.first, self.second):
            x = nn.functional.max_pool2d(convolution(x).relu(), 2)
        return self.head(x.view(-1, 800))


def certify_of(checkout: Path) -> Callable[..., Any]:
    """Import another version's ``certify`` beside this one."""
    ours = {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "lightning_dfdl"}
    try:
        with mock.patch.object(sys, "path", [str(checkout), *sys.path]):
            function: Callable[..., Any] = importlib.import_module("lightning_dfdl.smoothing").certify
    finally:
        sys.modules.update(ours)
    return function


def defaults(function: Callable[..., Any], model: nn.Module, examples: Examples, n: int) -> None:
    function(model, examples, SIGMA, n, N0, progress=False)


def lenet(versions: dict[str, Callable[..., Any]], repeats: int, out: Path) -> None:
    model, examples = LeNet().eval(), [(image, 0) for image in torch.rand(3, 1, 28, 28)]
    ways: dict[str, Callable[..., Any]] = {name: partial(defaults, function) for name, function in versions.items()}
    ways |= {"a plain loop": plain_loop, "ART": partial(art, classes=10)}
    for way in ways.values():
        way(model, examples[:1], 1000)  # imports and first calls
    timed = {name: partial(way, model, examples, N) for name, way in ways.items()}
    compare(timed, repeats, out / "lenet.csv", f"LeNet, {len(examples)} images, n = {N:,}, checks and trial included")


def checks(versions: dict[str, Callable[..., Any]], repeats: int, out: Path) -> None:
    """Certify almost nothing, into a file, so that the time is that of the checks."""
    from torchvision.models import resnet18

    def shortest(function: Callable[..., Any], model: nn.Module, examples: Examples) -> None:
        with tempfile.TemporaryDirectory() as folder:
            function(model, examples, SIGMA, 10, 1, out=Path(folder) / "run.tsv", progress=False)

    for name, model, shape in (("LeNet", LeNet(), (1, 28, 28)), ("ResNet-18", resnet18(), (3, 32, 32))):
        examples = [(image, 0) for image in torch.rand(4, *shape)]
        ways = {version: partial(shortest, function, model, examples) for version, function in versions.items()}
        compare(ways, repeats, out / f"checks-{name}.csv", f"{name}, 4 images, n = 10")


PARTS = {part.__name__: part for part in (lenet, checks)}


def main(
    parts: Annotated[str, typer.Option(help="Comma-separated.")] = ",".join(PARTS),
    release: Annotated[Path | None, typer.Option(help="A checkout of an earlier version.")] = None,
    repeats: int = 3,
    out: Path = Path("runs/certify_images"),
) -> None:
    """Time each way in turns."""
    versions = {"certify": certify} | ({} if release is None else {"the earlier certify": certify_of(release)})
    for part in recipe.choose("--parts", parts, PARTS):
        PARTS[part](versions, repeats, out)


if __name__ == "__main__":
    recipe.run(main)
