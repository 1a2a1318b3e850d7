"""Opening what earlier releases pickled, as a checkpoint does where ``save_hyperparameters`` meets a ``RuleSet``.

Such a pickle names private classes that are gone. They open as bare holders of their state, and the object that held
them is built anew.
"""

import sys
from types import ModuleType
from typing import Any

import numpy as np

from lightning_dfdl.rules.consequences import AnyOf, Never, Unchanged
from lightning_dfdl.rules.matchers import Always, base
from lightning_dfdl.rules.rule import Rule


class Gone:
    """An object of a class that no longer exists."""

    members: Any

    def __new__(cls, *members: Any) -> "Gone":
        holder = super().__new__(cls)
        holder.members = members  # those of a NamedTuple
        return holder


def stand_in(name: str, *classes: str, **kept: Any) -> None:
    """Let pickles find classes that are gone, and what has only moved, in a module that is gone or loaded already."""
    name = f"lightning_dfdl.{name}"
    vars(sys.modules.setdefault(name, ModuleType(name))).update(dict.fromkeys(classes, Gone), **kept)


# Release 0.1.0
stand_in("rules._adherence", "Tally", "Demands")
stand_in("rules._counterfactuals", "Counterfactual", "Counterfactuals", "Pool", "RowRandom")
stand_in("rules._index", "RowIndex")
stand_in("rules._lookup", "Lookup")
stand_in("rules._outputs", "OutputSpace")
vars(sys.modules[base.__package__ or ""]).update(_And=base.And, _Or=base.Or, _Not=base.Not)
# Release 0.2.0
stand_in("rules.counterfactuals", "Counterfactual", "Counterfactuals", "Pool", "RowRandom")
stand_in("rules.index", "RowIndex")
stand_in("rules.lookup", "Lookup")
stand_in("rules.sweeps", "Sweep")
stand_in("data.hints", "Vote", "WithHints")
stand_in("data.records", "Records")
stand_in("data.whole", "ColumnDrawer")
stand_in("serving.conditions", "Conditions", "Unknown")


def rule_set_arguments(state: dict[str, Any]) -> dict[str, Any]:
    """Return what a ``RuleSet`` was built with. Before 0.3.0 its pickle held all that it had worked out."""
    if "rules" in state:
        return state
    given = {"rules": state["_rules"], "labels": state["labels"], "concepts": state["concepts"]}
    if "_space" in state:
        return given | settings_of(state["_space"])
    space = state["compiled"].space
    return (
        given
        | settings_of(space)
        | {"outputs": space.outputs if space.declared else None, "regression": space.regression}
    )


def settings_of(old: Any) -> dict[str, Any]:
    """Return the keyword arguments of ``RuleSet``, from an output space of 0.1.0. ``"logits"`` was the default then."""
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
