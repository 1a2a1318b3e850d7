"""YouTube spam, certified against edits of a word: ``python -m benchmarks.youtube_edits``.

With ``--validate`` it trains on three videos and scores the fourth. The plain model's epochs were chosen so.
"""

import re
from collections import Counter
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import lightning as L
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.data import data_folder
from lightning_dfdl._files import write_text
from lightning_dfdl._launching import plain_trainer
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.smoothing import Deletion, DeletionCallback, SmoothedClassifier, certify
from lightning_dfdl.tasks import recipe

Comments = list[tuple[str, int]]


def videos(numbers: str) -> Comments:
    """Return (text, label) of some of the five videos."""
    files = sorted((data_folder("youtube") / "youtube").glob(f"Youtube0[{numbers}]*.csv"))
    frame = pd.concat(pd.read_csv(file, keep_default_na=False) for file in files)
    return list(zip(frame["text"], frame["label"].tolist(), strict=True))


def parts(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


class Spam(L.LightningModule):
    """From a list of strings to logits, through the sum of their words' embeddings."""

    def __init__(self, train: Comments) -> None:
        super().__init__()
        counts = Counter(part for text, _ in train for part in set(parts(text)))
        vocabulary = {part: place for place, part in enumerate(sorted(one for one in counts if counts[one] >= 3))}
        self.ids = lru_cache(None)(lambda word: [vocabulary[part] for part in parts(word) if part in vocabulary])
        self.bag, self.head = nn.EmbeddingBag(len(vocabulary), 32, mode="sum"), nn.Linear(32, 2)
        nn.init.normal_(self.bag.weight, std=0.03)

    def forward(self, texts: list[str]) -> Any:
        bags = [{one for word in text.split() for one in self.ids(word)} for text in texts]
        ids = torch.tensor([one for bag in bags for one in bag], dtype=torch.int64, device=self.device)
        offsets = torch.tensor([0, *accumulate(map(len, bags[:-1]))], device=self.device)
        return self.head(self.bag(ids, offsets).relu())

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.003, weight_decay=0.05)


def trained(train: Comments, seed: int, epochs: int, noise: Deletion | None = None) -> Spam:
    L.seed_everything(seed, verbose=False)
    model, callbacks = Spam(train), [] if noise is None else [DeletionCallback(noise)]
    loader: DataLoader[Any] = DataLoader(train, 64, shuffle=True)  # type: ignore[arg-type]
    plain_trainer(max_epochs=epochs, callbacks=callbacks, accelerator="cpu", devices=1).fit(model, loader)
    return model.eval()


def main(
    deletion: str = "0.7,0.8",
    plain_epochs: str = "30",
    epochs: int = 30,
    seeds: int = 5,
    validate: bool = False,
    out: Path = Path("runs/youtube_edits.csv"),
) -> None:
    """Train with and without deletions, and certify at n = 10,000. Lists of settings take commas."""
    recipe.quiet_lightning()
    train, test = (videos("123"), videos("4")) if validate else (videos("1234"), videos("5"))
    texts, labels = [text for text, _ in test], torch.tensor([label for _, label in test])
    rows: list[dict[str, Any]] = []
    for seed in range(seeds):
        for plain in map(int, plain_epochs.split(",")):
            accuracy = (trained(train, seed, plain)(texts).argmax(dim=1) == labels).float().mean().item()
            rows.append({"model": f"plain, {plain} epochs", "accuracy": accuracy})
        for noise in (Deletion(float(p)) for p in deletion.split(",")):
            model = trained(train, seed, epochs, noise)
            accuracy = (SmoothedClassifier(model, noise=noise)(texts, seed=seed) == labels).float().mean().item()
            found = certify(model, test, noise=noise, n=10_000, radii=[1], seed=seed, progress=False)
            rows.append({"model": str(noise), "accuracy": accuracy, "one edit": found.certified_accuracy(1)})
    table = pd.DataFrame(rows)
    write_text(out, table.to_csv(index=False))
    summary = table.groupby("model", sort=False).agg(["mean", "min", "max"])
    print_table(summary.set_axis([" ".join(column) for column in summary.columns], axis=1).reset_index())


if __name__ == "__main__":
    recipe.run(main)
