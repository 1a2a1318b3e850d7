"""Measuring adherence beside the user's validation or test step."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from lightning_dfdl.core.containers import shallow
from lightning_dfdl.core.counting import counts_of, counts_of_tries, other_rows
from lightning_dfdl.core.flat import on_real_rows
from lightning_dfdl.core.isolation import isolated
from lightning_dfdl.core.layers import LayerNotFound
from lightning_dfdl.core.loss import RuleLoss
from lightning_dfdl.core.outputs import OutputReader
from lightning_dfdl.core.positions import Shape
from lightning_dfdl.core.tracing import Tracer
from lightning_dfdl.errors import DFDLWarning, described
from lightning_dfdl.rules.adherence import PARTS, ROWS, Tally
from lightning_dfdl.rules.predictions import Floats, Predictions
from lightning_dfdl.training.patching.loaders import Outbox
from lightning_dfdl.training.patching.steps import Access, Step, WrappedStep
from lightning_dfdl.training.reports import Validated


class MeasuringStep(WrappedStep):
    """Counts the model's own predictions on real rows and on their counterfactuals.

    Where it is ``lenient``, a problem ends the measuring with a warning, and not the run.
    """

    def __init__(
        self, name: str, trainer: Any, module: Any, outbox: Outbox, loss: RuleLoss, access: Access, *, lenient: bool
    ) -> None:
        super().__init__(trainer, module, outbox, access)
        self.name, self._loss, self._lenient, self._failed = name, loss, lenient, False
        self._reader = OutputReader(loss.rules.compiled.space, loss.pooling, measuring=True)
        self._tracer = Tracer(
            module, self._reader, loss.layer, access.call, replays=access.replays, training=False, features=False
        )
        self._tally = Tally(loss.rules)
        self.reset()

    def begin(self) -> bool:
        if self.claimed is not None and self.claimed.notes.problem is not None:
            self._give_up(self.claimed.notes.problem)
        return self.claimed is not None and self.claimed.made is not None and not self._failed

    def _give_up(self, problem: str) -> None:
        if not self._failed:
            warnings.warn(f"Adherence is not measured in {self.name}. {problem}", DFDLWarning, stacklevel=2)
        self._failed = True

    @contextmanager
    def watching(self, step: Step, batch: Any) -> Iterator[Step]:
        given = shallow(batch)

        def counting(result: Any) -> Any:
            try:
                self._count(calls, given, self.predictor(step))
            except LayerNotFound as error:  # a step may skip the model, on some batches or on all
                self._skipped = str(error)
            except Exception as error:
                if not self._lenient:
                    raise
                self._give_up(described(error))
            return result

        with self._tracer.listening() as calls:
            yield counting

    def _count(self, calls: Any, batch: Any, predict: Step) -> None:
        assert self.prepared is not None
        _, made, notes = self.prepared
        assert made is not None and made.matches is not None
        matches, made = made.matches, self._loss.as_read(made)

        def aside(other: Any, shape: Shape) -> Predictions:
            with isolated(list(self.module.modules()), self.module.device):
                return self._tracer.of_run(other, shape, predict).scores.predictions()

        if self._tracer.replays and made.real is None:
            real = self._tracer.of_step(calls, batch, made.real_shape, predict).scores.predictions()
        else:
            real = aside(batch if made.real is None else made.real, made.real_shape)
        self._ran = True
        rows, rules = (column[matches[0] < notes.real_rows] for column in matches)
        self._counts[0] += counts_of(self._tally, on_real_rows(made, rows, rules), real)
        self._others += other_rows(made, real, self._reader.space, self._loss.one_way, notes.real_rows)
        kept = made.rows < notes.real_rows
        if kept.any() or self.trainer.world_size > 1:  # a sharded model runs on all ranks or on none
            tries = [aside(other, made.shape(n)) for n, other in enumerate((made.batch, *made.more))]
            self._counts[1] += counts_of_tries(self._tally, made, tries, real, self._loss.sweeps, kept)

    def reset(self) -> None:
        """Start an epoch."""
        self._counts = np.stack([self._tally.zeros()] * 2).astype(np.float64)
        space, self._ran, self._skipped = self._reader.space, False, ""
        self._others = np.zeros((3, space.width))

    def figures(self) -> tuple[Floats, Floats, Validated]:
        """Return, over all ranks, each rule's adherence on real rows and on counterfactuals, and their summary."""
        if self._skipped and not self._ran and not self.trainer.sanity_checking:
            self._give_up(f"It does not seem to run the model. {self._skipped}")
        doubt = self._reader.doubt(term for terms in self._tally.terms for term in terms)
        if doubt and not self.trainer.sanity_checking:
            warnings.warn(f"{doubt} They were read as logits.", DFDLWarning, stacklevel=2)
        counts = np.concatenate([self._counts.ravel(), self._others.ravel(), [self._failed]])
        if self.trainer.world_size > 1:
            whole = torch.from_numpy(np.rint(counts * PARTS).astype(np.int64))
            counts = self.trainer.strategy.reduce(whole.to(self.module.device), reduce_op="sum").cpu().numpy() / PARTS
        tallies, others = np.split(counts[:-1] * (counts[-1] == 0), [self._counts.size])
        real, made = tallies.reshape(2, -1)
        rows = np.maximum(real, made)[self._tally.starts[:-1] + ROWS].round().astype(np.int64)
        real, made = self._tally.scores(real), self._tally.scores(made)
        return real, made, Validated(np.fmin(real, made), rows, others.reshape(3, -1))
