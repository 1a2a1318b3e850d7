"""Certificate files of formats 1 and 2, and pickled certificates and smoothed classifiers."""

from typing import Any


def upgraded_header(header: dict[str, str], version: int) -> dict[str, str]:
    """Return a file's first line with today's keys. Before format 3 it has no ``switches``: they are not known."""
    return {"bound": "top", "tolerance": "none"} | header if version == 1 else header


def deployed_precision(header: dict[str, str]) -> str | None:
    """Return the precision to run in. Format 1 wrote ``32-true`` for weights of any dtype, which ran as they were."""
    return None if (header.get("format"), header.get("precision")) == ("1", "32-true") else header.get("precision")


def certificates_state(state: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 pickled no header."""
    return {"header": {}, "precision": None} | state


def classifier_state(kind: type, state: dict[str, Any]) -> dict[str, Any]:
    """In release 0.1.0 a smoothed classifier was no ``nn.Module``."""
    return state if "_modules" in state else vars(kind(state["model"], state["sigma"]))


def former_names(certificates: type) -> dict[str, type]:
    """Return the other names under which pickles look for that class in its module."""
    return {"LogitsCertificates": certificates}
