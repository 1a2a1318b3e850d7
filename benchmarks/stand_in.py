"""How hard the rendered stand-in's letters are to read under noise: ``python -m benchmarks.stand_in``."""

from dataclasses import replace

import pandas as pd
import torch

from benchmarks.words import workshop
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.words.data import Sizes
from lightning_dfdl.tasks.words.stand_in import render_stand_in


def main(seed: int = 0) -> None:
    """Train the recipe's letter network at three noise levels, and read the noisy validation letters."""
    words, rows = render_stand_in(Sizes(), seed), []
    images, letters = words.val.images.flatten(0, 1), words.spelling[words.val.labels].flatten()
    for sigma in (0.12, 0.25, 0.5):
        network = replace(workshop(words, sigma, seed), epochs=40).letter_network()
        read = network(images + sigma * torch.randn_like(images)).argmax(dim=1)
        rows.append({"sigma": sigma, "accuracy": float((read == letters).float().mean())})
    print_table(pd.DataFrame(rows))


if __name__ == "__main__":
    recipe.run(main)
