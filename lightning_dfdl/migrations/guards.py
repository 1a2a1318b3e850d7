"""Opening a ``Guard`` that release 0.2.0 pickled with all that it had worked out."""

from typing import Any

from lightning_dfdl.migrations.pickles import Gone
from lightning_dfdl.serving import clauses

vars(clauses).update(Listed=Gone)


def guard_arguments(state: dict[str, Any]) -> dict[str, Any]:
    """Return what a guard was built with. Without a hierarchy to lift, either way of treating one is the same."""
    if "enforcer" not in state:
        return state
    kept = {name: state[name] for name in ("rules", "leave_out", "on_failure", "time_limit", "precision")}
    lifts = not state["space"].multilabel or len(state["enforcer"]._layers)
    return kept | {"hierarchy": "lift" if lifts else "nearest", "label_axis": state["_axis"]}


def wrapped_attributes(state: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes of a pickled ``GuardedModel`` under today's names."""
    renamed = {"_layout": "layout", "_decisions": "decisions", "_outputs": "kind"}
    return {renamed.get(name, name): value for name, value in state.items()}
