"""The result of a certification, and the figures read from it."""

import math
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from lightning_dfdl._files import StrPath
from lightning_dfdl.errors import DataError, DFDLWarning, SetupError
from lightning_dfdl.smoothing import file_format
from lightning_dfdl.smoothing.procedure import ABSTAINED, SKIPPED, Row
from lightning_dfdl.smoothing.settings import Settings, as_number

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Certificates:
    """One row per example, from ``certify`` or :meth:`read`.

    Attributes:
        settings: The run's ``sigma``, ``n``, ``n0``, ``failure_prob``, ``radii`` and ``seed``. None for a log that
            does not record them.
    """

    def __init__(self, rows: Iterable[Row], header: Mapping[str, str]) -> None:
        self._frame = pd.DataFrame(sorted(rows), columns=Row._fields)
        self.settings = Settings.from_header(header) if header else None

    @classmethod
    def read(cls, path: StrPath) -> "Certificates":
        """Read a file that ``certify`` wrote, or a log in Cohen's columns, whose ``samples`` read as -1."""
        contents = file_format.read_file(Path(path))
        if not contents.rows:
            raise DataError(f"{path} holds no finished row. Run the certification first.")
        try:
            certificates = cls(contents.rows, contents.header)
            expected = int(contents.header["examples"]) if contents.header else len(certificates)
        except (KeyError, ValueError) as error:
            raise DataError(f"The settings at the top of {path} are damaged ({error}). Restore the file.") from error
        if contents.cut_short or len(certificates) < expected:
            state = f"{len(certificates)} of {expected} examples" if contents.header else "a broken last row"
            warnings.warn(
                f"{path} holds {state}, so its figures cover only part of the data. Resume the run for the rest.",
                DFDLWarning,
                stacklevel=2,
            )
        return certificates

    def __len__(self) -> int:
        return len(self._frame)

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self._frame["status"].value_counts().items())
        return f"Certificates({counts})"

    def to_frame(self) -> pd.DataFrame:
        """Return the columns idx, label, predict, radius, correct, time, samples and status, in the order of idx."""
        return self._frame.copy()

    @property
    def stopped_early(self) -> bool:
        """Whether the run had ``radii``, so that its radii are valid but not the largest that ``n`` gives."""
        if self.settings is not None:
            return self.settings.radii is not None
        return bool(self._frame["samples"].nunique() > 1 or (self._frame["status"] == SKIPPED).any())

    def certified_accuracy(self, radius: float) -> float:
        """Return the share of examples that are predicted correctly, and certified to ``radius`` or beyond."""
        if not as_number(radius) >= 0:
            raise SetupError(f"radius must be a number of at least 0, got {radius!r}.")
        radii = self.settings.radii if self.settings else None
        if self.stopped_early and not any(math.isclose(radius, asked) for asked in radii or ()):
            warnings.warn(
                f"This run stopped early without deciding the radius {radius:g}, so the accuracy there is only a "
                "lower bound. Add that radius to radii.",
                DFDLWarning,
                stacklevel=2,
            )
        return self._accuracy(float(radius))

    def _accuracy(self, radius: float) -> float:
        return float(((self._frame["correct"] == 1) & (self._frame["radius"] >= radius)).mean())

    @property
    def acr(self) -> float:
        """The average certified radius, with 0 for each wrong or abstained example."""
        if self.stopped_early:
            raise SetupError(
                "This run stopped each example early, so its average radius would be too low. "
                "Use certified_accuracy, or certify without radii."
            )
        return float((self._frame["radius"] * self._frame["correct"]).mean())

    @property
    def abstention_rate(self) -> float:
        """The share of examples whose count certified no radius. Skipped examples are not among them."""
        return float((self._frame["status"] == ABSTAINED).mean())

    def curve(self) -> pd.DataFrame:
        """Return ``certified accuracy`` by ``radius``: at the run's own radii, or else on a grid past the largest."""
        asked = self.settings.radii if self.settings else None
        radii = list(asked or np.linspace(0, 1.05 * self._frame["radius"].max() or 1.0, 201))
        return pd.DataFrame({"radius": radii, "certified accuracy": [self._accuracy(radius) for radius in radii]})

    def plot(self, path: StrPath | None = None) -> "Figure":
        """Draw certified accuracy against radius, and save it if a path is given."""
        return plot_certificates({"": self}, path)


def summarize(runs: Mapping[str, Certificates], radii: Iterable[float] | None = None) -> pd.DataFrame:
    """Return a row for each run: certified accuracy by radius, the average radius where it has one, and abstentions.

    The radii default to those at which the first run stopped, or else to multiples of its sigma.
    """
    if radii is None:
        settings = next((run.settings for run in runs.values()), None) or Settings(sigma=0.5)
        radii = settings.radii or [share * settings.sigma for share in (0, 0.5, 1, 1.5, 2)]
    radii = list(radii)
    return pd.DataFrame(
        {
            "model": name,
            **{f"r = {radius:g}": run.certified_accuracy(radius) for radius in radii},
            **({} if run.stopped_early else {"average radius": run.acr}),
            "abstained": run.abstention_rate,
        }
        for name, run in runs.items()
    )


def plot_certificates(runs: Mapping[str, Certificates], path: StrPath | None = None) -> "Figure":
    """Draw the curves of several runs in one figure, and save it if a path is given."""
    from lightning_dfdl.reporting import plots  # matplotlib takes a while to load

    figure, axes = plots.new_axes("L2 radius", "certified accuracy")
    for name, run in runs.items():
        curve = run.curve()
        # Between two radii only the accuracy at the larger one is known to hold.
        style = {"drawstyle": "steps-pre", "marker": "o" if run.stopped_early else ""}
        axes.plot(curve["radius"], curve["certified accuracy"], label=plots.literal(name), **style)  # type: ignore[arg-type]
    axes.set(xlim=(0, None), ylim=(0, 1.02))
    if any(runs):
        axes.legend(axes.lines, [plots.literal(name) for name in runs], frameon=False)
    if path is not None:
        plots.save(figure, path)
    return figure
