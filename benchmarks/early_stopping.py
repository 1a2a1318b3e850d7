"""What ``radii`` and ``tolerance`` save on Cohen's sigma 0.5 log, replayed: ``python -m benchmarks.early_stopping``."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch import Tensor, nn

from benchmarks.data import DATA
from lightning_dfdl._files import write_text
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.smoothing import Certificates, certify
from lightning_dfdl.tasks import recipe

SIGMA, N = 0.5, 100_000
TOLERANCE, FOUR = 0.03 * SIGMA, "0, 1, 2, 3 sigma"
RADII = {"sigma": [SIGMA], FOUR: [0, SIGMA, 2 * SIGMA, 3 * SIGMA]}


class Replay(nn.Module):
    """Class 0 where the first coordinate is positive; two rivals share the rest. It counts its forward passes."""

    passes = 0

    def forward(self, x: Tensor) -> Tensor:
        self.passes += len(x)
        return torch.stack([torch.where(x[:, 0] > 0, torch.inf, -torch.inf), x[:, 1], -x[:, 1]], dim=1)


def replayed(data: Path, abstained: float = 0.42) -> list[tuple[Tensor, int]]:
    """Return examples on which ``Replay`` gives class 0 the probability that the log suggests for its top class.

    That is Phi(radius / sigma) plus 3 standard errors, 1 at the largest radius, and ``abstained`` for abstentions.
    """
    log = Certificates.read(data / "smoothing_logs" / "cifar10_resnet110_sigma_0.50.tsv").to_frame()
    p = stats.norm.cdf(log["radius"] / SIGMA)
    p = np.where(log["radius"] == log["radius"].max(), 1.0, np.minimum(p + 3 * np.sqrt(p * (1 - p) / N), 1.0))
    undecided = (log["predict"] == -1).to_numpy()
    margins = SIGMA * np.minimum(stats.norm.ppf(np.where(undecided, abstained, p)), 100)
    labels = np.where(undecided | (log["correct"] == 1), 0, 1)  # abstentions are not skipped: the costly case
    return [(torch.tensor([float(margin), 0.0]), int(label)) for margin, label in zip(margins, labels, strict=True)]


def savings(examples: list[tuple[Tensor, int]], seed: int) -> list[dict[str, object]]:
    """Certify at fixed n, with each set of radii, and with a tolerance."""
    fixed = certify(Replay(), examples, SIGMA, N, seed=seed, batch_size=10_000, progress=False)
    full = len(examples) * (N + 100)  # the other ways' passes include selection, pilots and the checks on the model
    rows: list[dict[str, object]] = []
    for name, radii in RADII.items():
        model = Replay()
        early = certify(model, examples, SIGMA, N, radii=radii, seed=seed, batch_size=10_000, progress=False)
        lost = max(fixed.certified_accuracy(radius) - early.certified_accuracy(radius) for radius in radii)
        rows.append({"way": f"radii {name}", "times fewer passes": full / model.passes, "accuracy lost": lost})
    model = Replay()
    curve = certify(model, examples, SIGMA, N, tolerance=TOLERANCE, seed=seed, batch_size=10_000, progress=False)
    rows.append(
        {
            "way": f"tolerance {TOLERANCE:g}",
            "times fewer passes": full / model.passes,
            "accuracy lost": max(fixed.certified_accuracy(r) - curve.certified_accuracy(r) for r in RADII[FOUR]),
            "share of the average radius lost": 1 - curve.acr / fixed.acr,
        }
    )
    return [{"seed": seed, **row} for row in rows]


def main(
    data: Path = DATA, seeds: int = 5, abstained: float = 0.42, out: Path = Path("runs/early_stopping.csv")
) -> None:
    """Count forward passes, and the certified accuracy that is lost."""
    table = pd.DataFrame([row for seed in range(seeds) for row in savings(replayed(data, abstained), seed)])
    write_text(out, table.to_csv(index=False))
    print_table(table.sort_values(["way", "seed"]))


if __name__ == "__main__":
    recipe.run(main)
