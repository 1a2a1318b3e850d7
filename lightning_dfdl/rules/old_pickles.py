"""Opening what release 0.1.0 pickled, as a checkpoint does where ``save_hyperparameters`` meets a ``RuleSet``.

Such a pickle names private classes that are gone. They open as bare holders of their state, and the object that held
them is built anew.
"""

import sys
from types import ModuleType
from typing import Any

import numpy as np

from lightning_dfdl.rules.consequences import AnyOf, Never, Unchanged
from lightning_dfdl.rules.matchers import Always
from lightning_dfdl.rules.rule import Rule


class _Gone:
    members: Any

    def __new__(cls, *members: Any) -> "_Gone":
        holder = super().__new__(cls)
        holder.members = members  # those of a NamedTuple
        return holder


def stand_in(name: str, *classes: str, **kept: Any) -> None:
    """Let pickles find a module that is gone, with holders for its classes, and what has only moved."""
    module = sys.modules[f"lightning_dfdl.{name}"] = ModuleType(f"lightning_dfdl.{name}")
    vars(module).update(dict.fromkeys(classes, _Gone), **kept)


stand_in("rules._adherence", "Tally", "Demands")
stand_in("rules._counterfactuals", "Counterfactual", "Counterfactuals", "Pool", "RowRandom")
stand_in("rules._index", "RowIndex")
stand_in("rules._lookup", "Lookup")
stand_in("rules._outputs", "OutputSpace")


def settings_of(old: Any) -> dict[str, Any]:
    """Return the keyword arguments of ``RuleSet``, from an old output space. ``"logits"`` was the default then."""
    outputs = None if old.outputs == "logits" else old.outputs
    return {"multilabel": old.multilabel, "threshold": old.threshold, "outputs": outputs}


def counted_by(state: dict[str, Any]) -> tuple[list[Rule], tuple[str, ...], dict[str, Any]]:
    """Return rules, labels and concepts that an old ``RuleAdherence`` counts alike. It kept only masks of labels."""
    space, rules = state["_space"], []
    concepts = dict(zip(space.atoms, space.edges.tolist(), strict=True)) if space.regression else {}

    def names(mask: Any) -> list[str]:
        return [space.atoms[atom] for atom in np.flatnonzero(mask)]

    for name, demands in zip(state["_names"], state["_tally"].demands, strict=True):
        some_of, none_of, unchanged, soft = demands.members
        then: list[Any] = [*(AnyOf(names(mask)) for mask in some_of), *[Unchanged()] * unchanged]
        then += [Never(names(none_of))] if none_of.any() else []
        for shares, masks in soft:
            then.append(shares)
            groups = zip(shares.concepts, map(names, masks), strict=True)
            concepts |= {group: members for group, members in groups if group not in space.atoms}
        rules.append(Rule(name, Always(), then))
    return rules, space.labels, concepts
