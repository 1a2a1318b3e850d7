"""Array operations and number formats, so that the guard's mathematics is written once for NumPy and for a graph."""

import math
from typing import Any, NamedTuple

import numpy as np

from lightning_dfdl.rules.predictions import Floats

Array = Any  # a NumPy array, or a tensor while a graph is traced
CERTAIN = 1000.0  # a logit whose probability is exactly 0 or 1, and which every format can hold
ROUNDING = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-24, "float64": 2.0**-53}


class Ops:
    """What NumPy and torch spell differently. All that they spell alike is called on ``xp``.

    The NumPy forms are quickest on arrays that are stored column by column.
    """

    xp: Any = np

    def constant(self, values: Any) -> Array:
        """Return fixed numbers as an array. A graph would hold a bare Python number in single precision."""
        return values

    def floats(self, values: Array) -> Array:
        """Return values in double precision."""
        return values.astype(np.float64)

    def take(self, values: Array, columns: Any) -> Array:
        """Return ``values[:, columns]``."""
        return values.T[columns.T].T

    def lift(self, values: Array, columns: Any, floors: Array) -> Array:
        """Return a copy in which column ``columns[i]`` is at least ``floors[:, i]``. A column may be named twice."""
        lifted = values.T.copy()
        if len(values) < 64:
            np.maximum.at(lifted, columns, floors.T)
        else:
            for column, floor in zip(columns.tolist(), floors.T, strict=True):
                np.maximum(lifted[column], floor, out=lifted[column])
        return lifted.T

    def possible(self, flags: Array) -> Any:
        """Return which columns may be true in some row. A graph cannot look, so there they all may."""
        return flags.any(axis=0)


NUMPY = Ops()


def rounded(values: Floats, dtype: str) -> Floats:
    """Return the nearest numbers that a format holds, in double precision."""
    with np.errstate(over="ignore"):
        if dtype != "bfloat16":
            return values.astype(dtype).astype(np.float64)
        fraction, exponent = np.frexp(values.astype(np.float32).astype(np.float64))
        return np.asarray(np.ldexp(np.round(fraction * 256) / 256, exponent))


class Form(NamedTuple):
    """How a batch of scores is written.

    Attributes:
        logits: Whether they are logits, and not probabilities. A regression's values count as logits.
        dtype: The format that they came in, and go back in.
        precision: The coarsest format in which a changed row still has to obey.
    """

    logits: bool
    dtype: str
    precision: str

    @property
    def rounding(self) -> float:
        """The largest relative error that rounding may bring."""
        return max(ROUNDING[self.dtype], ROUNDING[self.precision], ROUNDING["float32"])

    def score(self, probability: float) -> float:
        """Return a probability as one score of this form."""
        if not self.logits or math.isinf(probability):
            return probability
        if not 0 < probability < 1:
            return CERTAIN if probability >= 1 else -CERTAIN
        return math.log(probability / (1 - probability))

    def inside(self, low: float, high: float, labels: int) -> tuple[float, float]:
        """Narrow a range for the probability of some ``labels`` by as much as rounding their scores can move it."""

        def margin(p: float) -> float:
            if not 0 < p < 1:
                return 0.0
            if not self.logits:  # one score may stand for both of two labels
                return 1.1 * self.rounding * (max(p, 1 - p) if labels == 2 else p + labels * 2.0**-14)
            return 1.1 * self.rounding * p * (1 - p) * (1 + 2 * math.log(labels) - math.log(p * (1 - p)))

        return min(low + margin(low), 1.0), max(high - margin(high), 0.0)
