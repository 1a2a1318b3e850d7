"""What the guard has to say about a batch: why it changed a row, why it gave no answer, and what else is broken."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lightning_dfdl.errors import RuleError, SetupError
from lightning_dfdl.frames import Field
from lightning_dfdl.rules import RuleSet
from lightning_dfdl.rules.positions import Grid
from lightning_dfdl.rules.predictions import Bools, Floats, Ints
from lightning_dfdl.rules.terms import Term, obeyed
from lightning_dfdl.serving.arrays import NUMPY, Array, Form
from lightning_dfdl.serving.enforcer import CONFLICT, JUNK, Enforcer

Cells = Mapping[Field, Floats]
IN_DOUBT = (
    "Every score lies in [0, 1], so they may be probabilities or logits, and the answer depends on which. "
    "Pass outputs='probabilities' or outputs='logits' to RuleSet."
)


def listing(names: Sequence[str]) -> str:
    """Name some musts in a sentence."""
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return f"the must{'s' * (len(names) > 1)} {', '.join(map(repr, names[:10]))}{more}"


class Case(NamedTuple):
    """One batch, with a line in each array for each row, or for each position of each row.

    Attributes:
        rules: The rules.
        musts: The numbers of those that are enforced.
        grid: The shape of a row's positions, which is empty for one answer a row.
        forms: How the scores are written. There are two while their kind is in doubt.
        before: The scores that came in.
        after: The guarded scores.
        matches: (lines, musts) which musts apply.
    """

    rules: RuleSet
    musts: list[int]
    grid: Grid
    forms: list[Form]
    before: Floats
    after: Floats
    matches: Bools

    @property
    def size(self) -> int:
        """The lines in a row."""
        return int(np.prod(self.grid))

    def problems(self, failures: Ints, time_limit: float) -> dict[int, str]:
        """Return why each row that failed has no answer."""
        found, conflicts, deadline = dict[int, str](), dict[bytes, str](), time.monotonic() + time_limit
        lines = np.flatnonzero(failures)
        for line in lines[np.unique(lines // self.size, return_index=True)[1]].tolist():
            if failures[line] == JUNK:
                said = f"Its scores hold NaN or {'infinity' if self.forms[0].logits else 'a number outside [0, 1]'}."
            elif failures[line] == CONFLICT:
                if (pattern := self.matches[line].tobytes()) not in conflicts:
                    conflicts[pattern] = self._conflict(self._matched(line), deadline)
                said = conflicts[pattern]
            else:
                said = (
                    f"The search for labels that obey the musts met its time limit of {time_limit:g} s. "
                    "Raise the limit, or simplify the rules."
                )
            found[line // self.size] = said + (f" This is at position {line % self.size}." if self.grid else "")
        return found

    def _matched(self, line: int) -> list[int]:
        return [self.musts[place] for place in np.flatnonzero(self.matches[line])]

    def _conflict(self, numbers: list[int], deadline: float) -> str:
        """Name the musts that a conflict needs, as far as there is time to find them."""
        for number in list(numbers):
            others = [other for other in numbers if other != number]
            if time.monotonic() < deadline and not self.rules.compiled.agree(others):
                numbers = others
        names = listing([self.rules[number].name for number in numbers])
        return f"No prediction obeys {names}. Narrow a `when` so that they never meet, or lower one to a should."

    def blame(self, enforcer: Enforcer, changed: Bools, demands: Array) -> Bools:
        """Return a (rows, rules) table of which rules changed each row."""
        table, lines = np.zeros((len(changed) // self.size, len(self.rules)), dtype=bool), np.flatnonzero(changed)
        with np.errstate(all="ignore"):
            blamed = enforcer.blamed(NUMPY, self.before[lines], self.after[lines], demands[lines], self.forms[0])
        places, checks = np.nonzero(blamed)
        table[lines[places] // self.size, np.array(self.musts, dtype=np.int64)[enforcer.owners[checks]]] = True
        return table

    def review(self, reported: Mapping[int, tuple[Term, ...]], read: tuple[Bools, Cells] | Exception) -> Bools:
        """Return a (rows, rules) table of which ``reported`` rules each answer breaks, given what they read."""
        if isinstance(read, Exception):
            raise RuleError(f"The shoulds cannot be checked. {read}") from read
        (matched, cells), space, readings = read, self.rules.compiled.space, []
        for form in self.forms:
            predicted = space.predictions(self.after, logits=form.logits)._replace(cells=cells)
            readings.append(np.zeros((len(self.after), len(self.rules)), dtype=bool))
            for place, (number, terms) in enumerate(reported.items()):
                readings[-1][:, number] = matched[:, place] & ~obeyed(terms, predicted)
        table, agree = readings[0], dict[tuple[int, bytes], bool]()
        if (table != readings[-1]).any():
            raise SetupError(IN_DOUBT)
        for line, number in np.argwhere(table & self.matches.any(axis=1, keepdims=True)).tolist():
            if self.rules[number].level == "should":
                if (key := (number, self.matches[line].tobytes())) not in agree:
                    agree[key] = self.rules.compiled.agree([number, *self._matched(line)])
                table[line, number] = agree[key]
        return np.asarray(table.reshape(-1, self.size, len(self.rules)).any(axis=1))
