"""Per-rule measurements of data and models. Only ``audit`` and ``certify_adherence`` need torch, and load it on use."""

import importlib
from typing import TYPE_CHECKING, Any

from lightning_dfdl.auditing.coverage import coverage
from lightning_dfdl.auditing.predictions import audit_predictions
from lightning_dfdl.auditing.result import Audit

if TYPE_CHECKING:
    from lightning_dfdl.auditing.certified import certify_adherence
    from lightning_dfdl.auditing.model import audit
else:

    def __getattr__(name: str) -> Any:
        homes = {"audit": "model", "certify_adherence": "certified"}
        if name not in homes:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{homes[name]}"), name)


__all__ = ["Audit", "audit", "audit_predictions", "certify_adherence", "coverage"]
