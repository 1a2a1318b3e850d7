"""The speed and memory of ``certify`` on the word MLP: ``python -m benchmarks.certify_speed``.

Run it with OMP_NUM_THREADS=1 on an idle machine. The comparison with ART needs
``pip install adversarial-robustness-toolbox statsmodels``, which this project does not depend on.
"""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import torch
import typer
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from scipy import stats
from torch import Tensor, nn
from torch.multiprocessing.spawn import spawn

from benchmarks.data import DATA
from benchmarks.side_by_side import compare
from benchmarks.words import workshop
from lightning_dfdl._files import write_text
from lightning_dfdl._launching import plain_trainer
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.smoothing import certify
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.words.data import Sizes, load
from lightning_dfdl.tasks.words.predictors import MLP

SIGMA, N, N0, BATCH = 1.0, 10_000, 100, 1000
Examples = list[tuple[Tensor, int]]


def ours(model: nn.Module, examples: Examples, n: int, **options: Any) -> Any:
    return certify(model, examples, SIGMA, n, N0, batch_size=BATCH, progress=False, **options)


@torch.inference_mode()
def forward_passes(model: nn.Module, examples: Examples, n: int) -> None:
    batch = examples[0][0] + SIGMA * torch.randn(BATCH, *examples[0][0].shape)
    for _ in examples:
        for size in (N0, *[BATCH] * (n // BATCH)):
            model(batch[:size])


@torch.inference_mode()
def plain_loop(model: nn.Module, examples: Examples, n: int) -> list[float]:
    """What a practised user would write: one random stream, no checks and no file."""

    def counts(x: Tensor, size: int) -> Tensor:
        logits = model(x + SIGMA * torch.randn(size, *x.shape))
        return torch.bincount(logits.argmax(dim=1), minlength=logits.shape[1])

    radii = []
    for x, _ in examples:
        top = counts(x, N0).argmax()
        hits = int(sum(counts(x, BATCH)[top] for _ in range(n // BATCH)))
        radii.append(SIGMA * stats.norm.ppf(stats.beta.ppf(0.001, hits, n - hits + 1)))
    return radii


def art(model: nn.Module, examples: Examples, n: int, classes: int = 50) -> Any:
    from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing

    x = torch.stack([image for image, _ in examples]).numpy()
    smoothed = PyTorchRandomizedSmoothing(
        model, nn.CrossEntropyLoss(), x.shape[1:], classes, sample_size=N0, scale=SIGMA
    )
    return smoothed.certify(x, n=n, batch_size=BATCH)


def peak_megabytes(way: Callable[..., Any], model: nn.Module, examples: Examples, n: int) -> float:
    """Return this process's peak of resident memory after one run, imports included (Linux)."""
    way(model, examples, n)
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def fixed_n(model: nn.Module, examples: Examples, repeats: int, out: Path) -> None:
    wide = torch.rand(4, 5, 28, 28)
    for name, network, some in (
        ("640-256-256-50", model, examples[:20]),
        ("3920-512-512-50", MLP(wide, 50, 512, weight_decay=0).eval(), [(image, 0) for image in wide]),
    ):
        ways = {way.__name__: partial(way, network, some) for way in (ours, forward_passes, plain_loop, art)}
        for way in ways.values():
            way(BATCH)  # imports and first calls
        timed = {key: partial(way, N) for key, way in ways.items()}
        compare(timed, repeats, out / f"fixed-{name}.csv", f"MLP {name}, {len(some)} words, n = {N:,}")


def memory(model: nn.Module, examples: Examples, repeats: int, out: Path) -> None:
    rows = []
    for way in (ours, art):
        for n in (N, 10 * N):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                peak = pool.submit(peak_megabytes, way, model, examples[:1], n).result()
            rows.append({"way": way.__name__, "n": n, "MB": peak})
    write_text(out / "memory.csv", pd.DataFrame(rows).to_csv(index=False))
    print_table(pd.DataFrame(rows), "Peak memory")


def radii(model: nn.Module, examples: Examples, repeats: int, out: Path) -> None:
    asked = {"r = sigma": [SIGMA], "r = 0, 1, 2, 3 sigma": [0, SIGMA, 2 * SIGMA, 3 * SIGMA], "fixed n": None}
    ways = {name: partial(ours, model, examples[:50], 10 * N, radii=values) for name, values in asked.items()}
    compare(ways, 1, out / "radii.csv", f"50 words, n = {10 * N:,}")


def _serve(rank: int, devices: int, port: int, model: nn.Module, examples: Examples, results: Any) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank), NODE_RANK="0")
    recipe.quiet_lightning()
    torch.set_num_threads(1)
    trainer = plain_trainer(accelerator="cpu", devices=devices)
    ours(model, examples[:2], BATCH, trainer=trainer)  # start-up: the ranks meet
    began = time.perf_counter()
    ours(model, examples, N, trainer=trainer)
    results.put(time.perf_counter() - began)


def ranks(model: nn.Module, examples: Examples, repeats: int, out: Path) -> None:
    def on(devices: int) -> float:
        results = multiprocessing.get_context("spawn").SimpleQueue()
        spawn(_serve, (devices, find_free_network_port(), model, examples[:100], results), nprocs=devices)
        return float(max(results.get() for _ in range(devices)))

    ways = {"2 ranks": partial(on, 2), "1 rank": partial(on, 1)}
    compare(ways, min(repeats, 3), out / "ranks.csv", f"100 words, n = {N:,}, one thread a rank")


PARTS = {part.__name__: part for part in (fixed_n, memory, radii, ranks)}


def main(
    parts: Annotated[str, typer.Option(help="Comma-separated.")] = ",".join(PARTS),
    repeats: int = 5,
    data: Path = DATA,
    out: Path = Path("runs/certify_speed"),
) -> None:
    """Train the word MLP once, and time its certification."""
    chosen, words, kept = recipe.choose("--parts", parts, PARTS), load(data / "letters", Sizes(), 0), out / "mlp.pt"
    model = MLP(words.train.images, len(words.words), 256, weight_decay=0).eval()
    if not kept.exists():
        out.mkdir(parents=True, exist_ok=True)
        torch.save(workshop(words, SIGMA, 0).word_network().state_dict(), kept)
    model.load_state_dict(torch.load(kept))
    examples = [
        (image.clone(), label) for image, label in zip(words.test.images, words.test.labels.tolist(), strict=True)
    ]
    for part in chosen:
        PARTS[part](model, examples, repeats, out)


if __name__ == "__main__":
    recipe.run(main)
