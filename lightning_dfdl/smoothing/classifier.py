"""The classifier that a certificate speaks of."""

from typing import Any

import torch
from torch import nn

from lightning_dfdl.smoothing import statistics
from lightning_dfdl.smoothing.noise import NoisyCopies, Phase
from lightning_dfdl.smoothing.settings import checked_failure_prob, checked_sigma, whole_number
from lightning_dfdl.smoothing.voting import Voter, as_input, check_model, evaluating, first_weight


class SmoothedClassifier:
    """``g(x)``: the class that ``model`` returns most often on ``x + sigma * N(0, I)``.

    Deploy this, not ``model``: a certificate says nothing about one forward pass.
    """

    def __init__(self, model: nn.Module, sigma: float) -> None:
        check_model(model)
        self.model, self.sigma = model, checked_sigma(sigma)

    def predict(
        self, x: Any, n: int = 1000, *, failure_prob: float = 0.001, batch_size: int = 1000, seed: int | None = None
    ) -> Any:
        """Return ``g(x)`` for one example without a batch dimension, or -1 to abstain.

        The chance of returning a class other than ``g(x)`` is at most ``failure_prob``. A model that returns a dict
        of logits gets a dict of classes. The noise is fresh on each call unless ``seed`` is given: an attacker who
        knows the noise is outside the guarantee.
        """
        n, batch_size = whole_number("n", n), whole_number("batch_size", batch_size)
        failure_prob = checked_failure_prob(failure_prob)
        seed = None if seed is None else whole_number("seed", seed, least=0)
        clean, weight = as_input(x, "x"), first_weight(self.model)
        voter = Voter(self.model, (clean if weight is None else weight).device)
        with evaluating(self.model), torch.no_grad():
            copies = NoisyCopies(voter.place(clean), self.sigma, seed, example=0)
            votes = voter.count(copies.batches(Phase.PREDICT, 0, n, batch_size), "x")
        classes = {name: statistics.winner(counts, failure_prob) for name, counts in votes.items()}
        return classes.get(None, classes)
