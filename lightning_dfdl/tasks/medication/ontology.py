"""G-BERT's embedding of a code from its place in a hierarchy."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

HEADS, DEPTH, ABSENT, ROOT = 4, 4, 0, 1


class Ontology:
    """Numbers the nodes above some codes, from 1. A code that is not among them still has its known ancestors."""

    def __init__(self, known: Iterable[str], path_of: Callable[[str], list[str]]) -> None:
        self.codes, self._path_of = sorted(set(known)), path_of
        paths = [path_of(code) for code in self.codes]
        self.nodes = {name: n for n, name in enumerate(dict.fromkeys(name for path in paths for name in path), 1)}
        links = sorted({(self.nodes[parent], self.nodes[child]) for path in paths for parent, child in pairwise(path)})
        self.links = torch.tensor([*links, *((node, node) for node in range(len(self.nodes) + 1))]).T
        self._paths: dict[str, list[int]] = {}

    def _path(self, code: str) -> list[int]:
        if code not in self._paths:
            self._paths[code] = [self.nodes[name] for name in reversed(self._path_of(code)) if name in self.nodes]
        return self._paths[code]

    def encode(self, visits: Sequence[Sequence[str]]) -> Tensor:
        """Return (visits, codes, 4) node numbers, from each code's deepest known node upwards, padded with 0."""
        paths = np.full((len(visits), max([1, *map(len, visits)]), DEPTH), ABSENT)
        for row, visit in enumerate(visits):
            for place, path in enumerate(map(self._path, visit)):
                paths[row, place, : len(path)] = path
        return torch.from_numpy(paths)


class OntologyEmbedding(nn.Module):
    """One graph-attention layer, applied twice: each node attends to its children, then each code to its ancestors."""

    links: Tensor

    def __init__(self, ontology: Ontology, width: int) -> None:
        super().__init__()
        self.register_buffer("links", ontology.links, persistent=False)
        # All but the root start at zero, so that a code that training hardly meets reads as its ancestors do.
        self.nodes = nn.Parameter(0.02 * torch.randn(width) * (torch.arange(len(ontology.nodes) + 1) == ROOT)[:, None])
        self.project = nn.Linear(width, width, bias=False)
        self.attention = nn.Parameter(0.1 * torch.randn(2, HEADS, width // HEADS))
        nn.init.orthogonal_(self.project.weight)

    def _messages(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        values = self.project(states).unflatten(1, (HEADS, -1))
        asking, answering = torch.einsum("nhd,khd->knh", values, self.attention)
        return values, asking, answering

    def enriched(self) -> Tensor:
        """Return every node, once it has attended to itself and its children."""
        (parents, children), (values, asking, answering) = self.links, self._messages(self.nodes)
        scores = F.leaky_relu(asking.index_select(0, parents) + answering.index_select(0, children), 0.2)
        weights = scores.float().clamp(-30, 30).exp()
        totals = torch.zeros_like(asking, dtype=weights.dtype).index_add(0, parents, weights)
        shares = (weights / totals.index_select(0, parents)).to(values.dtype)
        messages = shares[..., None] * values.index_select(0, children)
        return torch.zeros_like(values).index_add(0, parents, messages).flatten(1)

    def forward(self, paths: Tensor) -> Tensor:
        values, asking, answering = self._messages(self.enriched())
        scores = F.leaky_relu(F.embedding(paths[..., :1], asking) + F.embedding(paths, answering), 0.2)
        shares = scores.masked_fill((paths == ABSENT)[..., None], -1e4).softmax(dim=-2)
        ancestors = F.embedding(paths, values.flatten(1)).unflatten(-1, (HEADS, -1))
        embedded: Tensor = (shares[..., None] * ancestors).sum(dim=-3).flatten(-2)
        return embedded
