"""Studies of releases 0.1.0 and 0.2.0."""

from collections.abc import Mapping
from typing import Any


def logged_values(notes: Mapping[str, Any], monitor: str) -> tuple[dict[str, float | None], bool]:
    """Return what a trial logged, and whether that is all of it. Release 0.1.0 kept only three of the values."""
    if "logged" in notes:
        return notes["logged"], True
    figures = notes["figures"]
    adherence = {f"dfdl/val_{name}": figures[name] for name in ("adherence", "counterfactual_adherence")}
    return adherence | {monitor: figures["metric"]}, False


def was_balanced(identity: Mapping[str, Any]) -> bool:
    """Return which loss a study's trials train with. One that does not say began with the plain one, and keeps it."""
    return bool(identity.get("balanced", False))
