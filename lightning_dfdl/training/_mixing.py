"""Labels for the counterfactuals that ``mix`` puts into the user's own batch."""

from typing import Any

import numpy as np

from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules._outputs import Floats, OutputSpace
from lightning_dfdl.rules.consequences import Distribution, Never, Unchanged
from lightning_dfdl.rules.generators import DrawFrom, pick
from lightning_dfdl.rules.rule import Rule, only_unchanged, parts
from lightning_dfdl.rules.ruleset import RuleSet


def check_mix(mix: float, rules: RuleSet) -> None:
    """Refuse a share outside [0, 1], and rules from which no label can be drawn."""
    if not 0 <= mix <= 1:
        raise SetupError(f"mix is {mix}. Give a share of the batch, from 0 to 1.")
    for rule in rules if mix else ():
        if any(isinstance(part, Never) for part in parts(rule)):
            raise SetupError(
                f"mix labels each counterfactual from its rule, and the Never of rule {rule.name!r} names no label. "
                "Use mix=0 with DomainFaithfulCallback, or state the rule with AnyOf."
            )


def drawn_target(rule: Rule, space: OutputSpace, old: Any, rng: np.random.Generator) -> Any:
    """Draw a label from the rule, in the form of the sample's ``old`` one."""
    if only_unchanged(rule):
        return old
    atoms = []
    for part in parts(rule):
        if not isinstance(part, Unchanged):
            chances = part.probabilities if isinstance(part, Distribution) else None
            concept = part.concepts[rng.choice(len(part.concepts), p=chances)]
            atoms.append(int(pick(np.flatnonzero(space.atoms_of([concept])), rng)))
    if space.regression:
        finite = [edge for edge in space.edges[pick(atoms, rng)] if np.isfinite(edge)] or [0.0]
        return _shaped(old, rng.uniform(finite[0], finite[-1]))
    row = np.zeros(len(space.atoms))
    if space.multilabel and rule.counterfactual is not None and not isinstance(rule.counterfactual, DrawFrom):
        row = np.nan_to_num(space.read_targets([old])[0])  # an edited row still has its own labels
    row[atoms if space.multilabel else pick(atoms, rng)] = 1.0
    return _written_like(old, row, space)


def _written_like(old: Any, row: Floats, space: OutputSpace) -> Any:
    if isinstance(old, str):
        return space.atoms[int(row.argmax())]
    if isinstance(old, list | tuple | set) and all(isinstance(name, str) for name in old):
        return type(old)(space.atoms[atom] for atom in np.flatnonzero(row))
    return _shaped(old, row if np.prod(np.shape(old)) == len(row) else row.argmax())


def _shaped(old: Any, value: Any) -> Any:
    plain = np.asarray(old.tolist() if hasattr(old, "tolist") else old)
    return np.reshape(value, plain.shape).astype(plain.dtype).tolist()
