"""From what a model returns to a score for each class, for each of its outputs."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_dfdl.core.outputs import EndingWatch, scores_in
from lightning_dfdl.errors import SetupError, suggest
from lightning_dfdl.smoothing.noise import Batch

Output = str | None  # a key of the model's dict of logits; None where it has one output
Votes = dict[Output, list[int]]

LOGITS, PROBABILITIES = KINDS = ("logits", "probabilities")


def describe(name: Output) -> str:
    """Name one of the model's outputs in a message."""
    return "the model's output" if name is None else f"the model's output {name!r}"


def magnitude(scores: np.ndarray[Any, Any]) -> float:
    """Return the size of the scores that decide a vote, of shape (rows, classes). Masked classes play no part."""
    second, top = np.sort(np.nan_to_num(scores, posinf=0, neginf=-1e30), axis=1)[:, -2:].T
    return float(np.median(np.maximum(abs(top), np.where(top - second < 5e3, abs(second), 0))))


def checked_kind(outputs: Any) -> str | None:
    """Check the argument ``outputs``."""
    if outputs is not None and outputs not in KINDS:
        raise SetupError(f"outputs cannot be {outputs!r}. {suggest(outputs, KINDS)}")
    return None if outputs is None else str(outputs)


class ScoreReader:
    """Reads one model. An output of one column becomes two: class 1 wins above a logit of 0, or a probability of 0.5.

    Attributes:
        under_logits: Whether the model's one output came under the key ``logits``, as Hugging Face's do.
        recorded: The kind that a certificate file gives. It holds for a model with one output.
    """

    def __init__(self, outputs: str | None = None) -> None:
        self.declared, self.under_logits = checked_kind(outputs), False
        self.recorded: str | None = None
        self._kinds: dict[Output, str] = {}

    def gives_probability(self, name: Output) -> bool:
        """Tell whether an output is one column with the probability of class 1."""
        return self._kinds.get(name) == PROBABILITIES

    def settle(self, forward: Callable[[Batch], Any], batch: Batch, further: Iterable[Batch]) -> None:
        """Find out what each output of one column is. Read as a logit, a probability would always give class 1."""
        tables = self._tables(forward(batch), batch)
        single = [name for name, scores in tables.items() if scores.shape[1] == 1]
        known = self.declared or (self.recorded if len(tables) == 1 else None)
        self._kinds = dict.fromkeys(single, known) if known else {}
        if known or not single:
            return
        with EndingWatch() as ending:
            returned = forward(batch)
        tables = self._tables(returned, batch)
        for name in single:
            seen = False if _leaves_unit_range(tables[name]) else ending.gave_probabilities(tables[name])
            if seen is not None:
                self._kinds[name] = PROBABILITIES if seen else LOGITS
        for far in further if set(single) - set(self._kinds) else ():
            tables = self._tables(forward(far), far)
            self._kinds |= {name: LOGITS for name in set(single) - set(self._kinds) if _leaves_unit_range(tables[name])}
        if unknown := [name for name in single if name not in self._kinds]:
            raise SetupError(
                f"Cannot tell whether {describe(unknown[0])}, one column within [0, 1], is a logit or a probability. "
                "Pass outputs='logits' or outputs='probabilities'."
            )

    def read(self, returned: Any, batch: Batch) -> dict[Output, Tensor]:
        """Return scores of shape (batch, classes), with at least two classes."""
        tables = self._tables(returned, batch)
        for name, scores in tables.items():
            if scores.shape[1] == 1:
                cut = 0.5 if self.gives_probability(name) else 0.0
                scores = scores.masked_fill((scores < 0) | (scores > 1), torch.nan) if cut else scores
                tables[name] = torch.cat([torch.full_like(scores, cut), scores], dim=1)
        return tables

    def _tables(self, returned: Any, batch: Batch) -> dict[Output, Tensor]:
        if isinstance(returned, Tensor):
            return {None: _table(None, returned, batch)}
        if isinstance(returned, Mapping) and _several_heads(returned):
            if not (returned and all(isinstance(name, str) for name in returned)):
                raise SetupError(f"The model's dict of logits needs names as keys, got {list(returned)}.")
            return {name: _table(name, scores, batch) for name, scores in returned.items()}
        self.under_logits = isinstance(returned, Mapping)
        only = returned[0] if type(returned) in (tuple, list) and len(returned) == 1 else returned
        return {None: _table(None, scores_in(only), batch)}


def _several_heads(returned: Mapping[Any, Any]) -> bool:
    """A plain dict of nothing but tables holds several outputs, also if one is called ``logits``."""
    if LOGITS not in returned:
        return True
    tables = all(isinstance(value, Tensor) and value.ndim == 2 for value in returned.values())
    return tables and len(returned) > 1 and not hasattr(returned, LOGITS)


def _leaves_unit_range(values: Tensor) -> bool:
    return bool(((values < 0) | (values > 1)).any())


def _table(name: Output, scores: Any, batch: Batch) -> Tensor:
    rows = len(batch)
    if isinstance(scores, Tensor):
        table = scores.reshape(rows, -1) if scores.ndim < 2 and rows in (1, scores.numel()) else scores  # squeezed
        if table.ndim == 2 and len(table) == rows and table.shape[1] > (not table.is_floating_point()):
            return table
    found = (
        f"{scores.dtype} of shape {tuple(scores.shape)}" if torch.is_tensor(scores) else f"a {type(scores).__name__}"
    )
    given = f"inputs of shape {tuple(batch.shape)}" if isinstance(batch, Tensor) else f"{rows} inputs"
    raise SetupError(
        f"For {given}, {describe(name)} is {found}. Return logits of shape ({rows}, classes), "
        "one binary logit a row, or a dict of these."
    )
