"""The callback that puts ``trainer.predict`` behind the guard."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_dfdl._namespaces import Callback
from lightning_dfdl.errors import SetupError
from lightning_dfdl.frames.records import copied
from lightning_dfdl.rules import RuleSet
from lightning_dfdl.rules.predictions import shows_logits
from lightning_dfdl.serving import Decided, Guard
from lightning_dfdl.serving.ending import scores_of, watched
from lightning_dfdl.training.patching.shadows import shadowed

_NO_BATCH = None, None, None


class GuardCallback(Callback):
    """Makes ``trainer.predict`` return a ``Decided`` for each batch, in place of the scores of ``predict_step``.

    Training, validation and testing are untouched.

    Args:
        guard: A ``Guard``, or rules from which to make one.
        records: What the conditions read: a list, an array or a DataFrame with a row for each row of the data set, or
            ``fn(batch)``. By default they read the batch, or its first member if it is a list or a tuple.

    >>> import lightning as L
    >>> from lightning_dfdl.rules import Between, Never, Rule
    >>> rules = RuleSet([Rule("minors", Between(high=17, field=0), Never("yes"), level="must")], labels=["yes", "no"])
    >>> callback = GuardCallback(rules)
    >>> batches = L.Trainer(callbacks=[callback]).predict(model, loader)  # doctest: +SKIP
    >>> batches[0].predictions, batches[0].reasons  # doctest: +SKIP
    """

    def __init__(self, guard: Guard | RuleSet, records: Any = None) -> None:
        self.guard = guard if isinstance(guard, Guard) else Guard(guard)
        self.guard.check_scores_suffice()
        self._records = records
        self._patch: ExitStack | None = None
        self._outputs: Any = None
        self._seen = 0
        self._batch: tuple[Any, Any, list[Any] | None] = _NO_BATCH

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_patch": None, "_batch": _NO_BATCH}

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._restore()
        self._patch, self._seen = ExitStack(), 0
        step = pl_module.predict_step

        def guarded(*arguments: Any, **named: Any) -> Decided:
            return self._decide(functools.partial(step, *arguments, **named))

        self._patch.enter_context(shadowed(pl_module, "predict_step", guarded))

    def on_predict_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        first = batch[0] if isinstance(batch, list | tuple) and not isinstance(batch[0], str) else batch
        reads_inputs = self._records is None or self.guard.rules.compiled.placed
        inputs = records = copied(first) if reads_inputs else first  # a step may scale its batch in place
        loaders = trainer.predict_dataloaders
        loader = loaders[0] if isinstance(loaders, list | tuple) and len(loaders) == 1 else loaders
        rows = _rows_drawn(loader, batch_idx)
        if callable(self._records):
            records = copied(self._records(batch))
        elif self._records is not None:
            records = _records_of(self._records, loader, rows)
        self._batch = records, inputs, rows

    def _decide(self, step: Callable[[], Any]) -> Decided:
        if self._seen:
            scores = scores_of(step())
        else:
            scores, self._outputs = watched(step, self.guard.space)
        if self._outputs is None and shows_logits(scores.detach()):
            self._outputs = "logits"
        (records, inputs, rows), scores = self._batch, scores if scores.ndim else scores[None]
        numbers = rows if rows and len(rows) == len(scores) else range(self._seen, self._seen + len(scores))
        decided = self.guard.apply(scores, records, inputs=inputs, outputs=self._outputs, row_numbers=numbers)
        self._seen += len(decided)
        return decided

    def on_predict_end(self, trainer: Any, pl_module: Any) -> None:
        self._restore()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._restore()

    def _restore(self) -> None:
        if self._patch is not None:
            self._patch.close()
        self._patch, self._batch = None, _NO_BATCH


def _rows_drawn(loader: Any, batch_idx: int) -> list[Any] | None:
    """Return a batch's rows in the data set, which Lightning notes as its sampler draws them, on any rank."""
    drawn = getattr(getattr(loader, "batch_sampler", None), "seen_batch_indices", None)
    return list(drawn[batch_idx]) if drawn and getattr(loader, "in_order", True) else None


def _records_of(records: Any, loader: Any, drawn: list[Any] | None) -> Any:
    if drawn is None:
        raise SetupError(
            "records= as a table needs one DataLoader that reads a data set by index, and in order. "
            "Pass a function instead: records=lambda batch: ..."
        )
    if len(records) != len(loader.dataset):
        raise SetupError(f"There are {len(records)} records for {len(loader.dataset)} rows. Give one for each row.")
    rows = [int(row) for row in drawn]
    if hasattr(records, "iloc"):
        return records.iloc[rows]
    return records[rows] if hasattr(records, "ndim") else [records[row] for row in rows]
