"""A small scam filter for the walk-through in docs/auditing.md. Its messages are made up, and model-labelled."""

import re
import zlib
from pathlib import Path
from typing import Any

import lightning as L
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_dfdl import DomainFaithfulCallback, RuleAugmentDataModule, RuleSet

HERE, LABELS, BUCKETS = Path(__file__).parent, ["ordinary", "scam"], 4096


def bags(texts: list[str]) -> Tensor:
    counts = torch.zeros(len(texts), BUCKETS)
    for row, text in enumerate(texts):
        counts[row, [zlib.crc32(word.encode()) % BUCKETS for word in re.findall(r"\w+", text.lower())]] = 1
    return counts


class Filter(L.LightningModule):
    """It knows nothing of rules."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(BUCKETS, 16), nn.ReLU(), nn.Linear(16, len(LABELS)))

    def forward(self, texts: list[str]) -> Any:
        return self.net(bags(texts).to(self.device))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def trained(alpha: float) -> Filter:
    L.seed_everything(0, verbose=False)
    table = pd.read_csv(HERE / "train.csv")
    rows: Any = [(text, LABELS.index(label)) for text, label in table.itertuples(index=False)]
    model, loader = Filter(), DataLoader(rows, batch_size=8, shuffle=True)

    rules = RuleSet.from_file(HERE / "rules.csv", labels=LABELS)
    quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet["enable_model_summary"] = False
    trainer = L.Trainer(max_epochs=30, devices=1, callbacks=[DomainFaithfulCallback(rules, alpha)], **quiet)
    trainer.fit(model, datamodule=RuleAugmentDataModule(loader, rules))
    return model


def without_rules() -> Filter:
    return trained(alpha=0.0)


def with_rules() -> Filter:
    return trained(alpha=0.2)
