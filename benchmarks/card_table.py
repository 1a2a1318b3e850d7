"""``fit_pipeline`` on handwritten words, from a table of their letters: ``python -m benchmarks.card_table``."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import lightning as L
import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks.data import data_folder
from benchmarks.ledger import Ledger
from benchmarks.words import workshop
from lightning_dfdl import DFDLWarning, certify
from lightning_dfdl.card import fit_pipeline
from lightning_dfdl.card.knowledge import with_new_last_layer
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.words.data import Sizes, Split, WordData, load
from lightning_dfdl.tasks.words.predictors import MLP

SIGMA, N = 1.0, 1000
WAYS = (
    *("main predictor", "the default", "a copy of it", "a letter network"),
    *("the default, 30% unknown", "a letter network, 30% unknown", "the default, rotated", "a copy of it, rotated"),
)


class LetterReader(nn.Module):
    """One letter network for all five positions. ``columns`` are the (position, letter) pairs that some word has."""

    def __init__(self, words: WordData, columns: list[int], outputs: int) -> None:
        super().__init__()
        self.letters, self.columns = MLP(words.train.images.flatten(0, 1), 26, 256, weight_decay=0), columns

    def forward(self, x: Tensor) -> Any:
        return self.letters(x.flatten(0, 1)).view(len(x), -1)[:, self.columns]


class Rotation(nn.Module):
    """A fixed change of axes."""

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.matrix = matrix

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.matrix


def measured(way: str, seed: int, out: Path) -> list[dict[str, Any]]:
    """Return one way's figures on held-out validation words and on the test words."""
    words = load(data_folder("letters") / "letters", Sizes(), seed)
    training = replace(workshop(words, SIGMA, seed), epochs=40, out=out)
    model: Any = training.word_network()
    row = {}
    if "rotated" in way:  # the same task under the same noise, with no parts to find
        turn = torch.linalg.qr(torch.randn(640, 640, generator=torch.Generator().manual_seed(seed))).Q
        train, val, test = (Split(x.flatten(1) @ turn, y) for x, y in (words.train, words.val, words.test))
        words, model = replace(words, train=train, val=val, test=test), nn.Sequential(Rotation(turn.T), model)
    if way != "main predictor":
        letters = words.truth[:, len(words.words) :]
        columns = letters.any(dim=0).nonzero()[:, 0].tolist()
        names = [f"{ascii_lowercase[column % 26]} at {column // 26 + 1}" for column in columns]
        table = pd.DataFrame(letters[:, columns].numpy(), words.words, names)
        if "unknown" in way:
            hidden = np.random.default_rng(seed).random(table.shape) < 0.3
            hidden[table.to_numpy().argmax(axis=0), range(len(names))] = False  # each attribute keeps one example
            table = table.mask(hidden)
        network: Callable[[int], nn.Module] | None = None
        if way.startswith("a copy"):
            network = partial(with_new_last_layer, model, len(words.words))
        elif way.startswith("a letter network"):
            network = partial(LetterReader, words, columns)
        L.seed_everything(seed, verbose=False)
        data = TensorDataset(*words.train), TensorDataset(*words.val)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DFDLWarning)
            model = fit_pipeline(model, table, *data, SIGMA, network=network, trainer_kwargs=training.options)
        recipe.say(f"{way}, seed {seed}: {model.diagnosis.verdict}")
        row = {"helped": float(model.diagnosis.helped)}
    result = certify(model, TensorDataset(*words.test), SIGMA, N, progress=False)
    return [{"r = 0": result.certified_accuracy(0), "radius": result.acr, **row}]


def main(seeds: recipe.Seeds = 3, out: Path = Path("runs/card_gain")) -> None:
    """Compare knowledge networks, with ``fit_pipeline``'s other arguments at their defaults."""
    ledger = Ledger("card_table")
    for seed in range(seeds):
        for way in WAYS:
            ledger.once(partial(measured, way, seed, out), way=way, seed=seed)
    table = ledger.frame().drop(columns="seed").groupby("way", sort=False).agg(recipe.spread).reset_index()
    print_table(table, f"Handwritten words, sigma {SIGMA:g}, n = {N}")


if __name__ == "__main__":
    recipe.run(main)
