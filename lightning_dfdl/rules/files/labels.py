"""The labels and concepts that a file's rules may name."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lightning_dfdl.errors import RuleError, suggester
from lightning_dfdl.rules.consequences import Consequence
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.tables.sheet import composed


class Labels:
    """Finds names in any letter case. Without ``labels``, every name is taken as it stands."""

    def __init__(
        self, labels: Sequence[str] | None, concepts: Mapping[str, Any], *, multilabel: bool, regression: bool
    ) -> None:
        self._space, self._folded = None, dict[str, list[str]]()
        known: Iterable[str] = ()
        if labels is not None:
            space = OutputSpace(
                labels, concepts, labels, multilabel=multilabel, threshold=0.5, outputs="logits", regression=regression
            )
            known = dict.fromkeys([*space.concepts, *labels])
            # Whether a lone label is a regression's depends on all the rules, and is for the RuleSet to judge.
            self._space = space if len(labels) > 1 or concepts or multilabel else None
        for name in known:
            self._folded.setdefault(composed(name).casefold(), []).append(name)
        self._nearest = suggester(known)

    def find(self, text: str) -> str | None:
        """Return the known name that a text spells, if there is one."""
        alike = self._folded.get(text.casefold(), [])
        return text if text in alike else alike[0] if len(alike) == 1 else None

    def name(self, text: str) -> str:
        """Return the name that a text spells, or suggest the nearest."""
        if not text:
            raise RuleError("A label is missing. Write a label, or X or Y, or never X, or unchanged.")
        name = self.find(text) if self._folded else text
        if name is None:
            raise RuleError(f"{text[:200]!r} is not a label or concept. {self._nearest(text[:200])}")
        return name

    def problems_of(self, parts: Iterable[Consequence]) -> list[str]:
        """Return what keeps some consequences from making sense for this model."""
        return [] if self._space is None else [problem for part in parts for problem in self._space.problems_of(part)]
