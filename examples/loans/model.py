"""A small lender's model for the sheet in docs/rule-files.md. Its loans are drawn at random, and favour one sex."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning as L
import pandas as pd
import torch
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl import DomainFaithfulCallback, RuleAugmentDataModule, RuleSet

HERE, LABELS = Path(__file__).parent, ["approve", "decline"]
NUMBERS, CATEGORIES = ["age", "duration", "amount", "savings"], ["sex", "housing", "checking", "guarantor"]


class Lender(L.LightningModule):
    """It knows nothing of rules."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, len(LABELS)))

    def forward(self, inputs: Tensor) -> Any:
        return self.net(inputs)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def trained(alpha: float, epochs: int = 30) -> Callable[[list[Any]], Any]:
    """Return a function from loans to scores."""
    L.seed_everything(0, verbose=False)
    loans = pd.read_csv(HERE / "train.csv")
    labels = torch.tensor([LABELS.index(label) for label in loans.pop("label")])
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    encoder = make_column_transformer((numbers, NUMBERS), (OneHotEncoder(), CATEGORIES), sparse_threshold=0)
    inputs = torch.tensor(encoder.fit_transform(loans)).float()
    model, loader = Lender(inputs.shape[1]), DataLoader(TensorDataset(inputs, labels), 32, shuffle=True)
    quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet["enable_model_summary"] = False

    rules = RuleSet.from_file(HERE / "rules.csv", labels=LABELS)
    data = RuleAugmentDataModule(loader, rules, records={"train": loans}, encode_batch=encoder.transform)
    trainer = L.Trainer(max_epochs=epochs, devices=1, callbacks=[DomainFaithfulCallback(rules, alpha)], **quiet)
    trainer.fit(model, datamodule=data)
    return lambda rows: model(torch.tensor(encoder.transform(pd.DataFrame(rows))).float())


def without_rules() -> Callable[[list[Any]], Any]:
    return trained(alpha=0.0)


def with_rules() -> Callable[[list[Any]], Any]:
    return trained(alpha=0.2)
