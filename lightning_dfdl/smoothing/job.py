"""One certification run, as each rank carries it out."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from lightning_dfdl.smoothing import advice, agreement, fingerprints, independence, preparing, speed
from lightning_dfdl.smoothing.attributes import packed_state
from lightning_dfdl.smoothing.certificates import Certificates
from lightning_dfdl.smoothing.examples import Examples
from lightning_dfdl.smoothing.journal import path_for
from lightning_dfdl.smoothing.ledger import Ledger
from lightning_dfdl.smoothing.modules import evaluating, placed
from lightning_dfdl.smoothing.noise import BLOCK, Copies
from lightning_dfdl.smoothing.precision import Precision
from lightning_dfdl.smoothing.procedure import Row, certify_example
from lightning_dfdl.smoothing.ranks import Ranks
from lightning_dfdl.smoothing.resuming import Resumption, probe_tolerance
from lightning_dfdl.smoothing.scores import LOGITS, PROBABILITIES, Output, ScoreReader
from lightning_dfdl.smoothing.settings import Settings
from lightning_dfdl.smoothing.voting import Voter

_EXAMINED = 3  # examples on which the model's rows must prove independent
_USUAL_STOP = 2000  # about how many copies an example takes under radii

Headers = dict[Output, dict[str, str]]


class Results(NamedTuple):
    """Each output's certificates, and any sign that the model is not used to the noise."""

    certificates: dict[Output, Certificates]
    symptom: str | None


@dataclass(frozen=True)
class Job:
    """What to certify, and where the rows go."""

    examples: Examples
    settings: Settings
    batch_size: int | None
    outputs: str | None
    out: Path | None
    progress: bool

    def __call__(self, model: nn.Module, device: torch.device, precision: Precision, *, several: bool) -> Results:
        """Certify this rank's part, and return the whole result."""
        with ExitStack() as stack:
            ranks, ledger = stack.enter_context(Ranks(several=several)), stack.enter_context(Ledger(len(self.examples)))
            ranks.together(lambda: stack.enter_context(placed(model, device)))
            ranks.together(lambda: stack.enter_context(evaluating(model)))
            stack.enter_context(agreement.first_ranks_weights(model, ranks))
            return _Run(self, Voter(model, device, precision, ScoreReader(self.outputs)), ranks, ledger).results()


class _Run:
    """A job's steps on one rank. Each that can fail runs under ``Ranks.together``, so that no rank is left waiting."""

    def __init__(self, job: Job, voter: Voter, ranks: Ranks, ledger: Ledger) -> None:
        self.job, self.voter, self.ranks, self.ledger = job, voter, ranks, ledger
        self.examples, self.settings = job.examples, job.settings
        self.own_precision: Voter | None = None
        self._failure: Exception | None = None

    def results(self) -> Results:
        ranks, size = self.ranks, len(self.examples)
        if ranks.size > 1:
            agreement.check_views(ranks.together(self._view))
        ranks.together(self._examine)
        if ranks.size > 1:
            self._check_same_scores()
        digests = {}
        if self.job.out is not None:
            share = range(ranks.rank, size, ranks.size)
            parts = ranks.together(lambda: fingerprints.examples_digest(self.examples, share))
            digests["data"] = fingerprints.combine(parts)
        opened = ranks.together(lambda: self._open(digests) if ranks.rank == 0 else None)[0]
        assert opened is not None
        headers, pending = opened
        try:
            ranks.together(lambda: self._work(pending), meanwhile=self._collect_quietly)
        except Exception:
            with suppress(Exception):  # keep what the other ranks finished, and report the first failure
                self._collect()
            raise
        ranks.together(self._collect)
        rows, symptom = ranks.together(self._conclude)[0]
        return Results({name: Certificates(some.values(), headers[name]) for name, some in rows.items()}, symptom)

    def _conclude(self) -> tuple[advice.Rows, str | None]:
        rows = self.ledger.rows  # which only rank 0 has
        return rows, advice.symptom(rows, self.settings, self.voter, self._copies) if rows else None

    def _copies(self, idx: int, seed: int = 0) -> Copies:
        return self.settings.noise.copies(self.voter.place(self.examples[idx][0]), seed, idx)

    def _passes(self, examples: int) -> int:
        return examples * (self.settings.n if self.settings.radii is None else min(self.settings.n, _USUAL_STOP))

    def _header(self) -> dict[str, str]:
        return {
            **self.settings.to_header(),
            "examples": str(len(self.examples)),
            "block": str(BLOCK),
            "device": self.voter.device.type,
            "precision": self.voter.precision,
            "switches": "off",
        }

    def _view(self) -> dict[str, object]:
        return {
            "settings": (self._header(), self.job.outputs, self.job.out is None),
            "data set": fingerprints.examples_digest(self.examples, self.examples.spread(16)),
            "model": fingerprints.digest(packed_state(self.voter.model)),
        }

    def _examine(self) -> None:
        some, voter = [self._copies(idx) for idx in self.examples.spread(_EXAMINED)], self.voter
        voter.batch_size = self.job.batch_size or speed.first_batch_size(some[0], voter.device)
        if preparing.examine(voter, some, self._passes(len(self.examples)) // self.ranks.size):
            widths = sorted({len(self.examples[idx][0]) for idx in range(len(self.examples))})
            if len(widths) > 1:
                raise independence.refuse_widths(widths[0], widths[-1])
        self.own_precision = preparing.in_own_precision(voter, some[0])

    def _probed(self) -> list[Copies]:
        return [self._copies(idx) for idx in self.examples.spread(fingerprints.PROBE_EXAMPLES)]

    def _check_same_scores(self) -> None:
        """Equal weights still leave room for other code."""
        first, *others = self.ranks.together(lambda: fingerprints.probe(self.voter, self._probed()))
        tolerance = max(probe_tolerance(self.voter.precision), independence.tolerances(self.voter)[0])
        for other in others:
            if first.keys() != other.keys() or not all(
                fingerprints.same_probe(first[name], other[name], tolerance) for name in first
            ):
                raise agreement.disagreement("model")

    def _open(self, digests: dict[str, str]) -> tuple[Headers, list[int]]:
        """On rank 0: take up any files, and return each output's header and the examples left."""
        voter, out = self.voter, self.job.out
        if out is None:
            names = voter.seeded_logits(self._copies(0).sample(min(2, voter.batch_size)))
            return {name: self._header() | self._kind(name) for name in names}, self.ledger.start(
                progress=self.job.progress
            )
        with voter.running():
            digests["weights"] = fingerprints.combine([fingerprints.weights_digest(voter.model)])
        probes, attributes = fingerprints.probe_and_attributes(voter, self._probed())
        digests["attributes"] = fingerprints.combine([attributes])
        journals = self.ledger.open({name: path_for(out, name) for name in probes})
        headers = {
            name: self._header() | self._kind(name) | digests | {"probe": "/".join(f"{one:.5g}" for one in values)}
            for name, values in probes.items()
        }
        Resumption(voter, self.settings, self._copies).check(journals, headers)
        for name, journal in journals.items():  # only now, so that a refusal leaves every file as it was
            journal.begin(headers[name])
        return headers, self.ledger.start(progress=self.job.progress)

    def _kind(self, name: Output) -> dict[str, str]:
        return {"outputs": PROBABILITIES if self.voter.reader.gives_probability(name) else LOGITS}

    def _work(self, pending: list[int]) -> None:
        if pending:
            passes, free = self._passes(len(pending)) // self.ranks.size, self.job.batch_size is None
            speed.tune(self.voter, self._copies(0), passes, n=self.settings.n, choose_batch_size=free)
        for idx in self.ranks.claim(pending):
            self.ranks.send(self._certify(idx))
            self._collect()

    def _certify(self, idx: int) -> dict[Output, Row]:
        x, label = self.examples[idx]
        copies = self.settings.noise.copies(self.voter.place(x), self.settings.seed, idx)
        what = f"example {idx}"
        own = None if self.own_precision is None else partial(self.own_precision.votes, copies, what=what)
        return certify_example(idx, label, partial(self.voter.votes, copies, what=what), self.settings, own)

    def _collect(self) -> None:
        if self._failure is not None:
            raise self._failure
        for result in self.ranks.receive():
            self.ledger.record(result)

    def _collect_quietly(self) -> None:
        """While rank 0 waits, the others' rows still reach the file. A failure is raised once all ranks can hear it."""
        try:
            self._collect()
        except Exception as error:
            self._failure = error
