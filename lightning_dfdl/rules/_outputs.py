"""The model's output space: its labels, the concepts over them, and how outputs and targets map to both.

The three kinds of task share one picture. An *atom* is a label, or a bin in regression. A concept is a set of atoms,
and a prediction is a row of booleans that says which atoms are on.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_dfdl.errors import DataError, RuleError, SetupError, suggest
from lightning_dfdl.rules.consequences import Distribution, Never, Part, Unchanged

Bools = NDArray[np.bool_]
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
UNLABELLED = (-1, -100)


def _is_bin(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(isinstance(edge, Real) for edge in value)


class OutputSpace:
    """Labels and concepts. ``named`` lists what rules mention, since a rule may name one label of a group."""

    def __init__(
        self,
        labels: Sequence[str],
        concepts: Mapping[str, Any],
        named: Iterable[str],
        *,
        multilabel: bool,
        threshold: float,
        outputs: str,
    ) -> None:
        repeated = [label for label, count in Counter(labels).items() if count > 1]
        if repeated or not labels:
            found = f"repeats {repeated[0]!r}" if repeated else "is empty"
            raise RuleError(f"`labels` {found}. Name each of the model's outputs once, in order.")
        if not 0 < threshold < 1:
            raise RuleError(f"threshold is {threshold}. Give a probability between 0 and 1.")
        if outputs not in ("logits", "probabilities"):
            raise RuleError(f"outputs is {outputs!r}. Give 'logits' (log-probabilities count too) or 'probabilities'.")
        self.labels, self.threshold, self.outputs = tuple(labels), threshold, outputs
        self.multilabel = multilabel
        self.regression = len(labels) == 1 and not multilabel and any(map(_is_bin, concepts.values()))
        self.single = not (self.multilabel or self.regression)
        if self.regression:
            self.atoms = tuple(concepts)
            self.edges = self._bins(concepts)
            groups = {name: [name] for name in concepts}
        else:
            self.atoms = (f"not {labels[0]}", labels[0]) if self.single and len(labels) == 1 else self.labels
            groups = self._groups(concepts, set(named))
        self._atom_ids = {atom: place for place, atom in enumerate(self.atoms)}
        self.concepts = {name: place for place, name in enumerate(groups)}
        self.members: Bools = np.zeros((len(groups), len(self.atoms)), dtype=bool)
        for row, members in zip(self.members, groups.values(), strict=True):
            row[[self._atom_ids[member] for member in members]] = True
        self._shares = (self.members / self.members.sum(axis=0)).T  # a label's weight is split among its concepts

    @staticmethod
    def _bins(concepts: Mapping[str, Any]) -> Floats:
        for name, edges in concepts.items():
            if not _is_bin(edges) or not edges[0] < edges[1]:
                raise RuleError(f"The bin {name!r} is {edges!r}. Give (low, high) with low < high.")
        return np.array(list(concepts.values()), dtype=np.float64)

    def _groups(self, concepts: Mapping[str, Any], named: set[str]) -> dict[str, list[str]]:
        groups, atoms = {}, set(self.atoms)
        for name, members in concepts.items():
            groups[name] = [members] if isinstance(members, str) else [str(member) for member in members]
            for member in groups[name]:
                if member not in atoms:
                    hint = "Bins need exactly one label." if _is_bin(members) else suggest(member, self.atoms)
                    raise RuleError(f"The concept {name!r} lists {member!r}, which is not a label. {hint}")
            if not groups[name]:
                raise RuleError(f"The concept {name!r} has no labels. List some, or remove it.")
            if name in atoms and groups[name] != [name]:
                raise RuleError(f"{name!r} is both a label and a group of labels. Rename the group.")
        hidden = {member for members in groups.values() for member in members} - named
        return groups | {atom: [atom] for atom in self.atoms if atom not in hidden}

    def atoms_of(self, concepts: Iterable[str]) -> Bools:
        """Return the union of some concepts, as a mask over the atoms."""
        return np.asarray(self.members[[self.concepts[name] for name in concepts]].any(axis=0))

    def problems_of(self, part: Part) -> list[str]:
        """Return what keeps a consequence from making sense in an output self."""
        if isinstance(part, Unchanged):
            return []
        if unknown := [name for name in part.concepts if name not in self.concepts]:
            known = dict.fromkeys([*self.concepts, *self.atoms])
            return [f"{name!r} is not a label or concept. {suggest(name, known)}" for name in unknown]
        if self.multilabel:
            return []
        if isinstance(part, Never) and self.atoms_of(part.concepts).all():
            return ["It forbids every output. Leave at least one label or bin allowed."]
        if isinstance(part, Distribution):
            separately = sum(self.atoms_of([name]).sum() for name in part.concepts)
            if separately > self.atoms_of(part.concepts).sum():
                return ["Its concepts share a label, so their probabilities cannot add up. Use concepts that do not."]
        return []

    def fits(self, width: int) -> bool:
        """Return whether a model may have this many outputs. A binary model may have one logit or two."""
        return width in (1, 2) if self.single and len(self.atoms) == 2 else width == len(self.labels)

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
                f"The model's outputs have shape {tuple(shape)} for a batch of {rows} rows. "
                "Pass a forward= that returns one row of outputs per row of the batch."
            )

    def predict(self, outputs: Floats, *, are_logits: bool = False) -> Bools:
        """Turn (rows, width) outputs into predictions. A row that holds NaN predicts nothing."""
        valid = ~np.isnan(outputs).any(axis=1, keepdims=True)
        if self.regression:
            return np.asarray((self.edges[:, 0] <= outputs) & (outputs < self.edges[:, 1]))
        if self.single and outputs.shape[1] > 1:
            return np.asarray((np.arange(outputs.shape[1]) == outputs.argmax(axis=1)[:, None]) & valid)
        cut = (
            np.log(self.threshold / (1 - self.threshold)) if are_logits or self.outputs == "logits" else self.threshold
        )
        on = outputs > cut
        return np.asarray((np.hstack([~on, on]) if self.single else on) & valid)

    def by_name(self, labels: Sequence[Any]) -> list[Any]:
        """Return predicted labels with numbers as text, where the labels are named by numbers such as -1, 0, 1."""
        if not (self.single and all(name.lstrip("-").isdecimal() for name in self.atoms)):
            return list(labels)
        plain = map(_plain, labels)
        return [f"{label:.0f}" if isinstance(label, int | float) and label % 1 == 0 else label for label in plain]

    def read_targets(self, targets: Sequence[Any]) -> Floats:
        """Return labels as rows of weights over the atoms, or of values in regression. NaN means no label."""
        plains, width = [_plain(target) for target in targets], 1 if self.regression else len(self.atoms)
        if self.single and all(type(plain) is int and 0 <= plain < width for plain in plains):  # the usual case
            return np.asarray(np.array(plains)[:, None] == np.arange(width), dtype=np.float64)
        rows = np.full((len(targets), width), np.nan)
        for row, plain in zip(rows, plains, strict=True):
            try:
                self._read_target(row, plain)
            except (ValueError, TypeError, LookupError):
                expected = "one number" if self.regression else "a label's name or index, or one value per label"
                raise DataError(
                    f"A sample's target is {str(plain)[:80]}, which does not fit the {len(self.labels)} `labels`. "
                    f"Expected {expected}. Correct `labels`, or pass a target= that picks the label."
                ) from None
        return rows

    def _read_target(self, row: Floats, target: Any) -> None:
        if isinstance(target, list) and len(target) == 1 and not self.multilabel:
            target = target[0]
        if target is None or target != target:
            return
        if isinstance(target, list) and not all(isinstance(value, str) for value in target):
            row[:] = np.reshape(target, row.shape)
            row[np.isin(row, UNLABELLED)] = np.nan
        elif self.regression:
            row[0] = float(target)
        elif isinstance(target, str | list):
            row[:] = 0.0
            row[[self._atom_ids[name] for name in ([target] if isinstance(target, str) else target)]] = 1.0
        elif target not in UNLABELLED:
            self._read_number(row, target)

    def _read_number(self, row: Floats, target: float) -> None:
        if len(row) <= (2 if self.single else 1) and 0 <= target <= 1:
            row[0], row[-1] = 1 - target, target
        elif target == int(target) >= 0:
            row[:] = 0.0
            row[int(target)] = 1.0
        else:
            raise ValueError(target)

    def labelled_as(self, targets: Floats) -> Bools:
        """Return targets in the form of predictions, so that labels can be judged as a model is."""
        return targets >= 0.5 if self.multilabel else self.predict(targets)

    def concept_targets(self, targets: Floats) -> Floats:
        """Return each row's distribution over the concepts of its label. It is all zeros where there is none."""
        weights = self.predict(targets).astype(np.float64) if self.regression else np.fmax(targets, 0)
        mass = weights @ self._shares
        return np.asarray(mass / np.maximum(mass.sum(axis=1, keepdims=True), 1e-12))


def _plain(target: Any) -> Any:
    if hasattr(target, "tolist"):
        return target.tolist()
    return [_plain(value) for value in target] if isinstance(target, list | tuple | set | frozenset) else target
