"""Labels for the counterfactuals that ``mix`` puts into the user's own batch."""

from typing import Any

import numpy as np

from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules.consequences import Consequence
from lightning_dfdl.rules.generators import DrawFrom, pick
from lightning_dfdl.rules.predictions import Floats
from lightning_dfdl.rules.rule import only_paired, parts
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.targets import dense, read_targets
from lightning_dfdl.rules.terms import SameDecision, Shares, Wanted


def check_mix(mix: float, rules: RuleSet) -> None:
    """Refuse a share outside [0, 1], and rules from which no label can be drawn."""
    if not 0 <= mix <= 1:
        raise SetupError(f"mix is {mix}. Give a share of the batch, from 0 to 1.")
    for rule in rules if mix else ():
        for part in (part for part in parts(rule) if not _names_a_label(part, rules.compiled.space)):
            raise SetupError(
                f"mix labels each counterfactual from its rule, and the {type(part).__name__} of rule {rule.name!r} "
                "names no label. Use mix=0 with DomainFaithfulCallback, or state the rule with AnyOf."
            )


def _names_a_label(part: Consequence, space: OutputSpace) -> bool:
    terms = part.for_head(space)
    return bool(terms) and all(isinstance(term, Wanted | Shares | SameDecision) for term in terms)


def drawn_target(rules: RuleSet, number: int, old: Any, rng: np.random.Generator, *, named: bool) -> Any:
    """Draw a concept from the rule and a label from that, in the form of the sample's ``old`` one."""
    rule, space, atoms = rules[number], rules.compiled.space, []
    if only_paired(rule):
        return old
    for term in (term for part in parts(rule) for term in part.for_head(space)):
        if isinstance(term, Shares):
            atoms.append(pick(space.members[term.sets[rng.choice(len(term.sets), p=term.probabilities)][0]], rng))
        elif isinstance(term, Wanted):
            atoms.append(pick(space.members[term.atoms[rng.choice(len(term.atoms))]], rng))
    if space.regression:
        finite = [edge for edge in space.edges[pick(atoms, rng)] if np.isfinite(edge)] or [0.0]
        return _shaped(old, rng.uniform(finite[0], finite[-1]))
    row = np.zeros(len(space.atoms))
    if space.multilabel and rule.counterfactual is not None and not isinstance(rule.counterfactual, DrawFrom):
        row = np.nan_to_num(dense(space, read_targets(space, [old]))[0])  # an edited row still has its own labels
    row[atoms if space.multilabel else pick(atoms, rng)] = 1.0
    return _shaped(old, int(space.atoms[int(row.argmax())])) if named else _written_like(old, row, space)


def _written_like(old: Any, row: Floats, space: OutputSpace) -> Any:
    if isinstance(old, str):
        return space.atoms[int(row.argmax())]
    if isinstance(old, list | tuple | set) and all(isinstance(name, str) for name in old):
        return type(old)(space.atoms[atom] for atom in np.flatnonzero(row))
    return _shaped(old, row if np.prod(np.shape(old)) == len(row) else row.argmax())


def _shaped(old: Any, value: Any) -> Any:
    plain = np.asarray(old.tolist() if hasattr(old, "tolist") else old)
    return np.reshape(value, plain.shape).astype(plain.dtype).tolist()
