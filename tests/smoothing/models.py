"""Small classifiers whose smoothed behaviour is known in closed form."""

from traceback import walk_stack

import torch
from torch import nn


class HalfPlane(nn.Module):
    """Class 1 where w.x > 0 for a unit vector w, so the true certified radius is |w.x|."""

    def __init__(self, dtype=torch.float64):
        super().__init__()
        self.w = nn.Parameter(torch.tensor([0.6, 0.8], dtype=dtype))

    def forward(self, x):
        margin = x @ self.w
        return torch.stack([-margin, margin], dim=1)


def at_margins(margins, dtype=torch.float64):
    return [(margin * torch.tensor([0.6, 0.8], dtype=dtype), int(margin > 0)) for margin in margins]


class Recorder(nn.Module):
    """Keeps every batch that it is shown. ``seen`` leaves out those of certify's checks and trials."""

    def __init__(self, inner=None):
        super().__init__()
        self.inner, self.batches, self.counted = inner or HalfPlane(), [], []

    def forward(self, x):
        self.batches.append(x.clone())
        if not {"seeded_logits", "settle", "tune", "_recount"} & {f.f_code.co_name for f, _ in walk_stack(None)}:
            self.counted.append(self.batches[-1])
        return self.inner(x)

    def seen(self):
        return torch.cat(self.counted)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def small_mlp(activation=nn.Tanh):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 16), activation(), nn.Linear(16, 3)).double()


def seven_examples():
    """An odd number, so that two ranks cannot split it evenly. The last label is wrong."""
    x = 2 * torch.randn(7, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    labels = small_mlp()(x).argmax(dim=1)
    labels[-1] = (labels[-1] + 1) % 3
    return torch.utils.data.TensorDataset(x, labels)


def rows(certificates):
    return certificates.to_frame().drop(columns="time").to_dict("records")
