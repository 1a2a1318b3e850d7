"""A short exact search for the cheapest labels to flip. Most rows need few, and a solver takes far longer to start."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from lightning_dfdl.rules.predictions import Bools, Floats

MAX_STEPS = 200


def _as_bits(flags: Bools) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def _members(bits: int) -> Iterator[int]:
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1


class FlipSearch:
    """Branch and bound over clauses, each given as the labels that satisfy it when off, and those that do when on."""

    def __init__(self, clauses: Sequence[tuple[Sequence[int], Sequence[int]]], count: int) -> None:
        self._labels = [(*off, *on) for off, on in clauses]
        self._satisfies = [[0, 0] for _ in range(count)]  # a bit for each clause, when the label is off and when on
        for number, sides in enumerate(clauses):
            for state, side in enumerate(sides):
                for label in side:
                    self._satisfies[label][state] |= 1 << number

    def cheapest(self, costs: Floats, live: Bools) -> Bools | None:
        """Return which labels to have on, given what each costs when on. ``None`` unless the optimum is proven."""
        prices, clauses, least, best = np.abs(costs).tolist(), _as_bits(live), math.inf, None
        waiting = [(_as_bits(costs < 0), 0, 0.0)]  # the labels that are on, those that are settled, and the price
        for _ in range(MAX_STEPS):
            if not waiting:
                return None if best is None else np.isin(np.arange(len(costs)), list(_members(best)))
            on, settled, paid = waiting.pop()
            broken = clauses
            for label, satisfied in enumerate(self._satisfies):
                broken &= ~satisfied[on >> label & 1]
            if not broken and paid < least:
                least, best = paid, on
            branches = []
            for label in self._options(broken, settled, prices, least - paid):
                settled |= 1 << label
                branches.append((on ^ 1 << label, settled, paid + prices[label]))
            waiting += reversed(branches)
        return None

    def _options(self, broken: int, settled: int, prices: list[float], budget: float) -> list[int]:
        """Return the ways to mend the clause that has the fewest, or none if mending all would exceed the budget.

        Each broken clause takes its share of the price of one of its labels, which bounds the total from below.
        """
        left, fewest = prices.copy(), list[int]()
        for clause in _members(broken):
            free = [label for label in self._labels[clause] if not settled >> label & 1]
            share = min([left[label] for label in free], default=math.inf)
            if share >= budget:
                return []
            budget -= share
            for label in free:
                left[label] -= share
            if not fewest or len(free) < len(fewest):
                fewest = free
        return sorted(fewest, key=prices.__getitem__)
