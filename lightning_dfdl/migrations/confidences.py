"""Pickled models of confidences."""

from typing import Any


def confidence_model_state(state: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 kept no real rows."""
    return {"real_rows": {}} | state
