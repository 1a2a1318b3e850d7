"""One certification run, as each rank carries it out."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_dfdl.errors import SetupError
from lightning_dfdl.smoothing import fingerprints
from lightning_dfdl.smoothing.certificates import Certificates
from lightning_dfdl.smoothing.examples import load_example
from lightning_dfdl.smoothing.ledger import Ledger
from lightning_dfdl.smoothing.noise import BLOCK, NoisyCopies, Phase
from lightning_dfdl.smoothing.procedure import Row, certify_example
from lightning_dfdl.smoothing.ranks import Ranks
from lightning_dfdl.smoothing.settings import Settings
from lightning_dfdl.smoothing.voting import Output, Voter, Votes, evaluating


@dataclass(frozen=True)
class Job:
    """What to certify, and where the rows go."""

    dataset: Any = field(repr=False)
    settings: Settings
    batch_size: int
    out: Path | None
    progress: bool

    def __call__(
        self, model: nn.Module, device: torch.device, world_size: int, precision: str
    ) -> dict[Output, Certificates]:
        """Certify this rank's part, and return the whole result."""
        ranks, voter = Ranks(world_size), Voter(model, device)
        header = {
            **self.settings.to_header(),
            "examples": str(len(self.dataset)),
            "block": str(BLOCK),
            "device": device.type,
            "precision": precision,
        }
        with evaluating(model), Ledger(len(self.dataset)) as ledger:
            if world_size > 1:
                self._check_agreement(ranks, model, header)
            if self.out is not None:
                share = range(ranks.rank, len(self.dataset), world_size)
                digests = ranks.together(lambda: fingerprints.examples_digest(self.dataset, share))
                header["data"] = fingerprints.combine(digests)
            pending = ranks.together(lambda: self._open(ledger, voter, header) if ranks.rank == 0 else [])[0]

            def collect() -> None:
                for result in ranks.receive():
                    ledger.record(result)

            def work() -> None:
                for idx in ranks.claim(pending):
                    ranks.send(self._certify(voter, idx))
                    collect()

            try:
                ranks.together(work)
            except Exception:
                with suppress(Exception):  # keep what the other ranks finished, and report the first failure
                    collect()
                raise
            ranks.together(collect)
            rows = ranks.gather(ledger.rows)[0]
        return {name: Certificates(by_idx.values(), header) for name, by_idx in rows.items()}

    def _check_agreement(self, ranks: Ranks, model: nn.Module, header: dict[str, str]) -> None:
        """Ranks that each shuffled the data in their own way would certify some examples twice, and some never."""
        size = len(self.dataset)
        views = ranks.together(
            lambda: {
                "settings": (header, self.out is None),
                "data set": fingerprints.examples_digest(self.dataset, range(0, size, -(-size // 16))),
                "model": fingerprints.weights_digest(model),
            }
        )
        for what, first in views[0].items():
            if any(view[what] != first for view in views):
                raise SetupError(
                    f"The ranks disagree on the {what}. Call certify with the same arguments on each, "
                    "seed any random split, and leave random transforms out."
                )

    def _open(self, ledger: Ledger, voter: Voter, header: dict[str, str]) -> list[int]:
        if self.out is not None:
            weights = fingerprints.combine([fingerprints.weights_digest(voter.model)])
            probes = fingerprints.probe(voter, load_example(self.dataset, 0)[0], self.settings.sigma, self.batch_size)
            headers = {
                name: {**header, "weights": weights, "probe": "/".join(f"{value:.7g}" for value in values)}
                for name, values in probes.items()
            }
            coarse = "16" in header["precision"] or (voter.dtype is not None and voter.dtype.itemsize < 4)
            ledger.attach(self.out, headers, tolerance=5e-2 if coarse else 2e-3)
        return ledger.start(progress=self.progress)

    def _certify(self, voter: Voter, idx: int) -> dict[Output, Row]:
        x, label = load_example(self.dataset, idx)
        copies = NoisyCopies(voter.place(x), self.settings.sigma, self.settings.seed, idx)

        def count(phase: Phase, start: int, stop: int) -> Votes:
            return voter.count(copies.batches(phase, start, stop, self.batch_size), f"example {idx}")

        return certify_example(idx, label, count, self.settings)
