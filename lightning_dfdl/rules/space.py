"""The model's output space: its labels, the concepts over them, and what outputs mean.

The three kinds of task share one picture. An *atom* is a label, or a bin in regression. A concept is a set of atoms,
and a decision is a row of booleans that says which atoms are on.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import Any, Protocol

import numpy as np
from scipy import sparse, special

from lightning_dfdl.errors import RuleError, SetupError, suggest
from lightning_dfdl.rules.predictions import Bools, Floats, Kind, Predictions, is_probability
from lightning_dfdl.rules.terms import Atoms, Term


class Part(Protocol):
    """What an output space needs of a rule's consequence."""

    @property
    def on_scores(self) -> bool: ...
    @property
    def names(self) -> tuple[str, ...]: ...
    def lower(self, space: "OutputSpace") -> tuple[Term, ...]: ...


def is_bin(value: Any) -> bool:
    """Return whether a concept's definition is a regression's ``(low, high)``."""
    return isinstance(value, tuple | list) and len(value) == 2 and all(isinstance(edge, Real) for edge in value)


class OutputSpace:
    """Labels and concepts. ``named`` lists what rules mention, since a rule may name one label of a group.

    Attributes:
        atoms: The names of the labels, or of the bins. A regression may have none.
        width: How many numbers a row's target has: one for each atom, or for each of a regression's outputs.
        concepts: Each concept's place among the concept head's outputs.
        members: Each concept's atoms.
        declared: Whether the user said what kind the outputs are, or left that to be found out.
    """

    def __init__(
        self,
        labels: Sequence[str],
        concepts: Mapping[str, Any],
        named: Iterable[str],
        *,
        multilabel: bool,
        threshold: float,
        outputs: str | None,
        regression: bool = False,
    ) -> None:
        repeated = [label for label, count in Counter(labels).items() if count > 1]
        if repeated or not labels:
            found = f"repeats {repeated[0]!r}" if repeated else "is empty"
            raise RuleError(f"`labels` {found}. Name each of the model's outputs once, in order.")
        if not 0 < threshold < 1:
            raise RuleError(f"threshold is {threshold}. Give a probability between 0 and 1.")
        if outputs not in (None, "logits", "probabilities"):
            raise RuleError(f"outputs is {outputs!r}. Give 'logits' (log-probabilities count too) or 'probabilities'.")
        if regression and multilabel:
            raise RuleError("A regression is not multi-label. For several numbers, pass regression=True alone.")
        if regression and len(labels) > 1 and concepts:
            raise RuleError("Bins need a regression with one output. Use AtLeast and AtMost, and leave `concepts` out.")
        self.labels, self.threshold, self.multilabel = tuple(labels), threshold, multilabel
        self.outputs, self.declared = outputs or "logits", outputs is not None
        self.regression = regression or (len(labels) == 1 and not multilabel and any(map(is_bin, concepts.values())))
        self.single = not (self.multilabel or self.regression)
        self.kind: Kind = "single" if self.single else "multilabel" if multilabel else "regression"
        if self.regression:
            self.atoms = tuple(concepts)
            self.edges = self._bins(concepts)
            groups = {name: [name] for name in concepts}
        else:
            self.atoms = (f"not {labels[0]}", labels[0]) if self.single and len(labels) == 1 else self.labels
            groups = self._groups(concepts, set(named))
        self.width = len(self.labels if self.regression else self.atoms)
        self.binary = self.single and len(self.atoms) == 2
        self.atom_ids = {atom: place for place, atom in enumerate(self.atoms)}
        self.concepts = {name: place for place, name in enumerate(groups)}
        self.members: list[Atoms] = [tuple(sorted({self.atom_ids[m] for m in members})) for members in groups.values()]
        self._lowered: dict[Any, tuple[Term, ...]] = {}

    @staticmethod
    def _bins(concepts: Mapping[str, Any]) -> Floats:
        for name, edges in concepts.items():
            if not is_bin(edges) or not edges[0] < edges[1]:
                raise RuleError(f"The bin {name!r} is {edges!r}. Give (low, high) with low < high.")
        return np.array(list(concepts.values()), dtype=np.float64).reshape(-1, 2)

    def _groups(self, concepts: Mapping[str, Any], named: set[str]) -> dict[str, list[str]]:
        groups, atoms = {}, set(self.atoms)
        for name, members in concepts.items():
            groups[name] = [members] if isinstance(members, str) else [str(member) for member in members]
            for member in groups[name]:
                if member not in atoms:
                    hint = "Bins need exactly one label." if is_bin(members) else suggest(member, self.atoms)
                    raise RuleError(f"The concept {name!r} lists {member!r}, which is not a label. {hint}")
            if not groups[name]:
                raise RuleError(f"The concept {name!r} has no labels. List some, or remove it.")
            if name in atoms and groups[name] != [name]:
                raise RuleError(f"{name!r} is both a label and a group of labels. Rename the group.")
        hidden = {member for members in groups.values() for member in members} - named
        return groups | {atom: [atom] for atom in self.atoms if atom not in hidden}

    def atoms_of(self, concepts: Iterable[str]) -> Atoms:
        """Return the union of some concepts."""
        return tuple(sorted({atom for name in concepts for atom in self.members[self.concepts[name]]}))

    def concepts_within(self, atoms: Atoms) -> Atoms:
        """Return the concepts that have no atom but these."""
        starts, concepts, given = self.shares.indptr, self.shares.indices, set(atoms)
        touched = {int(concept) for atom in atoms for concept in concepts[starts[atom] : starts[atom + 1]]}
        return tuple(sorted(concept for concept in touched if given.issuperset(self.members[concept])))

    def scored_atoms(self, concept: str) -> Atoms:
        """Return the atoms whose probability a rule on scores reads. In regression: its output, if one of several."""
        if not self.regression:
            return self.atoms_of([concept])
        if concept not in self.labels:
            raise RuleError(
                f"A bin has no probability. Name the regression's label, {self.labels[0]!r}, for its value."
            )
        return (self.labels.index(concept),) if len(self.labels) > 1 else ()

    @cached_property
    def shares(self) -> Any:
        """A sparse (atoms, concepts) matrix that splits each atom's weight evenly among its concepts."""
        atoms = np.array([atom for members in self.members for atom in members], dtype=np.int64)
        concepts = np.repeat(np.arange(len(self.members)), [len(members) for members in self.members])
        shape = len(self.atoms), len(self.members)
        return sparse.csr_array((1 / np.bincount(atoms)[atoms], (atoms, concepts)), shape=shape)

    def terms_of(self, part: Part) -> tuple[Term, ...]:
        """Return a consequence's terms. Equal consequences are lowered once."""
        key = part, *vars(part).values()
        if key not in self._lowered:
            self._lowered[key] = part.lower(self)
        return self._lowered[key]

    def problems_of(self, part: Part) -> list[str]:
        """Return what keeps a consequence from making sense here."""
        scored = self.labels if self.regression and part.on_scores else ()
        if unknown := [name for name in part.names if name not in self.concepts and name not in scored]:
            if self.regression and not scored and unknown[0] in self.labels:
                return [f"{unknown[0]!r} is a number, and no decision. Name a bin, or use AtLeast or AtMost."]
            known = dict.fromkeys(scored or [*self.concepts, *self.atoms])
            return [f"{name!r} is not a label or concept. {suggest(name, known)}" for name in unknown]
        try:
            self.terms_of(part)
        except RuleError as error:
            return [str(error)]
        return []

    def fits(self, width: int) -> bool:
        """Return whether a model may have this many outputs. A binary model may have one logit or two."""
        return width in (1, 2) if self.binary else width == len(self.labels)

    def check_shape(self, shape: Sequence[int], rows: int) -> None:
        """Refuse outputs that are not one row of scores per example."""
        if len(shape) > 2:
            raise SetupError(
                f"The model's outputs have shape {tuple(shape)}, and rules need one prediction per row. "
                "Pass pooling= for per-token outputs, or a forward= that returns (rows, labels)."
            )
        width = shape[1] if len(shape) == 2 else 1
        if not self.fits(width):
            raise SetupError(
                f"The model has {width} outputs, but `labels` names {len(self.labels)}. "
                "List one label per output, in the model's order."
            )
        if not shape or shape[0] != rows:
            raise SetupError(
                f"The model's outputs have shape {tuple(shape)} for a batch of {rows} rows. Pass a forward= that "
                "returns one row of outputs per row of the batch. If the loader's collate_fn drops rows, let the data "
                "set return None for them, or filter it first."
            )

    def bins_of(self, values: Floats) -> Bools:
        """Return which bins each of a regression's (rows, 1) values lies in."""
        return np.asarray((self.edges[:, 0] <= values[:, :1]) & (values[:, :1] < self.edges[:, 1]))

    def predictions(self, outputs: Floats, *, logits: bool) -> Predictions:
        """Read (rows, width) logits, probabilities or values. With two labels, the second is on above ``threshold``.

        NaN and infinity are junk, and so is a probability outside [0, 1]. A logit of minus infinity beside finite
        ones is a masked label.
        """
        finite = np.isfinite(outputs)
        if self.regression:
            valid = np.asarray(finite.all(axis=1))
            return Predictions(self.bins_of(outputs) & valid[:, None], outputs, valid, self.kind, self.edges)
        if logits:
            valid = finite.any(axis=1) & (finite | (outputs == -np.inf)).all(axis=1)
        else:
            valid = is_probability(outputs).all(axis=1)
        outputs = outputs if valid.all() else np.where(valid[:, None], outputs, 0.0)
        cut = special.logit(self.threshold) if logits else self.threshold
        if not self.single or outputs.shape[1] == 1:
            on, scores = outputs > cut, special.expit(outputs) if logits else outputs
            if self.single:
                on, scores = np.hstack([~on, on]), np.hstack([1 - scores, scores])
        else:
            scores = special.softmax(outputs, axis=1) if logits else outputs
            top = outputs.argmax(axis=1)
            if self.binary and self.threshold != 0.5:
                top = (outputs[:, 1] - outputs[:, 0] if logits else outputs[:, 1]) > cut
            on = np.arange(outputs.shape[1]) == top[:, None]
        if not valid.all():
            on, scores = on & valid[:, None], np.where(valid[:, None], scores, np.nan)
        return Predictions(on, scores, valid, self.kind)

    def decisions(self, on: Bools, valid: Bools | None = None) -> Predictions:
        """Return predictions of which only the (rows, atoms) decisions are known."""
        scores = np.broadcast_to(np.nan, (len(on), self.width))
        return Predictions(on, scores, np.ones(len(on), dtype=bool) if valid is None else valid, self.kind)
