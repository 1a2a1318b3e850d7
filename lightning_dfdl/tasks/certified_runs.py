"""What the two CARD recipes share: fitting, where certificates go, and the ending."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import lightning as L
import pandas as pd
import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import nn

from lightning_dfdl._files import replacing
from lightning_dfdl._launching import fit_alike, requeuing
from lightning_dfdl.card import CARDReasoner
from lightning_dfdl.errors import DataError
from lightning_dfdl.smoothing import Certificates, plot_certificates
from lightning_dfdl.smoothing.fingerprints import weights_digest
from lightning_dfdl.smoothing.settings import Settings, parse_radii
from lightning_dfdl.tasks import recipe


def checked_radii(radii: str, sigma: float, n: int) -> tuple[float, ...] | None:
    """Read ``--radii``, and refuse now what ``certify`` would refuse after the training."""
    return Settings.checked(sigma, n, Settings.n0, Settings.failure_prob, parse_radii(radii), Settings.seed).radii


def fit(
    model: L.LightningModule, data: Any, kept: Path | None = None, part: nn.Module | None = None, **options: Any
) -> None:
    """Train for a fixed number of epochs, with no validation loop, unless the file ``kept`` has the weights already.

    The file holds the weights of ``part``, if that is given. A GPU does not repeat a fit to the bit, so only kept
    weights let a certification resume.
    """
    part = model if part is None else part
    if kept is not None and kept.exists():
        try:
            part.load_state_dict(torch.load(kept, map_location="cpu", weights_only=True))
        except Exception as error:  # a damaged file raises many kinds
            raise DataError(f"Cannot load the weights in {kept}. Delete it, and they are trained again.") from error
        return
    with nullcontext() if kept is None else requeuing():
        trainer = fit_alike(model, data, **options)
    if kept is not None and trainer.is_global_zero:
        with replacing(kept) as scratch:
            torch.save(part.state_dict(), scratch)


def run_name(settings: Mapping[str, Any]) -> str:
    """Return a short name that only equal settings share."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]


def digest(*tensors: torch.Tensor) -> list[str]:
    """Return what stands for data among a run's settings."""
    return [hashlib.sha256(one.contiguous().numpy().data).hexdigest() for one in tensors]


def rows_path(out: Path, model: nn.Module, settings: Mapping[str, Any]) -> Path:
    """Give each model and setting its own files: the same run then resumes, and another overwrites nothing."""
    return out / f"certificates-{run_name({**settings, 'weights': weights_digest(model)})}" / "rows.tsv"


@rank_zero_only
def report(
    out: Path,
    title: str,
    table: pd.DataFrame,
    curves: Mapping[str, Certificates],
    reasoners: Mapping[str, CARDReasoner],
    settings: Mapping[str, Any],
) -> None:
    """Write the fitted clauses, the plot and the metrics, and print the table."""
    for name, reasoner in reasoners.items():
        reasoner.fitted_clauses().to_file(out / "clauses" / f"{name.replace(' ', '-')}.txt")
    plot_certificates(curves, out / "certified_accuracy.png")
    recipe.finish(out, title, table, settings)
