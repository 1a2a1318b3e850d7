"""Measuring adherence beside the user's validation or test step."""

import warnings
from typing import Any

import numpy as np
import torch

from lightning_dfdl.core.batch import RuleBatch
from lightning_dfdl.core.containers import shallow
from lightning_dfdl.core.hardest import choose, gathered
from lightning_dfdl.core.isolation import isolated
from lightning_dfdl.core.loss import RuleLoss
from lightning_dfdl.core.outputs import OutputReader, Scores
from lightning_dfdl.core.position_counts import counted_by_position, counted_on_tries
from lightning_dfdl.core.positions import Shape, on_real_rows
from lightning_dfdl.core.tracing import Tracer
from lightning_dfdl.errors import DFDLWarning, described
from lightning_dfdl.rules.adherence import PARTS, ROWS, Tally
from lightning_dfdl.rules.predictions import Floats
from lightning_dfdl.training.patching.loaders import Outbox
from lightning_dfdl.training.patching.steps import Access, Step, WrappedStep


class MeasuringStep(WrappedStep):
    """Counts the model's own predictions on real rows and on their counterfactuals.

    Where it is ``lenient``, a problem ends the measuring with a warning, and not the run.

    Attributes:
        rows: After ``figures``, on how many rows each rule was measured.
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

    def run(self, step: Step, batch: Any) -> Any:
        given = shallow(batch)
        with self._tracer.listening() as calls:
            result = step(batch)
        try:
            self._count(calls, given, self.predictor(step))
        except Exception as error:
            if not self._lenient:
                raise
            self._give_up(described(error))
        return result

    def _count(self, calls: Any, batch: Any, predict: Step) -> None:
        assert self.prepared is not None
        _, made, notes = self.prepared
        assert made is not None and notes.drawn is not None and notes.drawn.matches is not None

        made = self._loss.as_read(made)

        def aside(other: Any, shape: Shape) -> Scores:
            with isolated(list(self.module.modules()), self.module.device):
                return self._tracer.of_run(other, shape, predict).scores

        if self._tracer.replays and made.real is None:
            real = self._tracer.of_step(calls, batch, made.real_shape, predict).scores
        else:
            real = aside(batch if made.real is None else made.real, made.real_shape)
        rows, numbers = notes.drawn.matches
        if made.positions is not None:
            kept = rows < notes.real_rows
            self._counts[0] += counted_by_position(self._tally, on_real_rows(made, rows[kept], numbers[kept]), real)
            if (kept := made.rows < notes.real_rows).any() or self.trainer.world_size > 1:
                tries = [aside(other, made.shape(n)) for n, other in enumerate((made.batch, *made.more))]
                self._counts[1] += counted_on_tries(self._tally, made, tries, real, self._loss.sweeps, kept)
            return
        predictions, counted = real.predictions(), rows < notes.real_rows
        self._counts[0] += self._tally.count(predictions, rows[counted], numbers[counted])
        counted = made.rows < notes.real_rows
        if counted.any() or self.trainer.world_size > 1:  # a sharded model runs on all ranks or on none
            after, before = self._worst(made, [aside(other, made.size) for other in (made.batch, *made.more)], real)
            earlier = predictions if before is real else before.predictions()
            self._counts[1] += self._tally.count(after.predictions(), made.rows[counted], made.rules[counted], earlier)

    def _worst(self, made: RuleBatch, tries: list[Scores], real: Scores) -> tuple[Scores, Scores]:
        """A sweep obeys if its worst pair does."""
        if not made.more:
            return tries[0], real
        logits = [scores.logits() for scores in tries]
        with torch.autocast(real.values.device.type, enabled=False):
            sides = choose(self._loss.output_costs, made, logits, real.logits(), self._loss.sweeps)
        after, before = (real._replace(values=gathered([s.values for s in (*tries, real)], side)) for side in sides)
        return after, before

    def reset(self) -> None:
        """Start an epoch."""
        self._counts = np.stack([self._tally.zeros()] * 2).astype(np.float64)

    def figures(self) -> tuple[Floats, Floats]:
        """Return each rule's adherence on real rows and on counterfactuals, over all ranks. NaN means no data."""
        doubt = self._reader.doubt(term for terms in self._tally.terms for term in terms)
        if doubt and not self.trainer.sanity_checking:
            warnings.warn(f"{doubt} They were read as logits.", DFDLWarning, stacklevel=2)
        counts = np.append(self._counts, self._failed)
        if self.trainer.world_size > 1:
            whole = torch.from_numpy(np.rint(counts * PARTS).astype(np.int64))
            counts = self.trainer.strategy.reduce(whole.to(self.module.device), reduce_op="sum").cpu().numpy() / PARTS
        real, made = counts[:-1].reshape(2, -1) * (counts[-1] == 0)
        self.rows = np.maximum(real, made)[self._tally.starts[:-1] + ROWS].round().astype(np.int64)
        return self._tally.scores(real), self._tally.scores(made)
