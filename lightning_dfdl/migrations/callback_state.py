"""The rule loss and the callback's state as earlier releases stored them."""

from typing import Any


def callback_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's state with every part of today's. Version 1 has only the head, and 2 lacks the balance."""
    return dict.fromkeys(("weights", "scale", "balance")) | state


def rule_loss_attributes(attributes: dict[str, Any], scale: object, balance: object) -> dict[str, Any]:
    """Return a pickled ``RuleLoss``'s attributes, with these new parts where release 0.2.0 had none."""
    added = {"balanced": attributes["on"] != "head", "steps": float("inf"), "balance": balance}
    return added | attributes | {"scale": attributes["scale"] or scale}
