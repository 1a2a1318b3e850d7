"""The result of a certification, and the figures read from it."""

import math
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lightning_dfdl._files import StrPath, read_text
from lightning_dfdl.errors import DataError, DFDLWarning, SetupError
from lightning_dfdl.migrations import certificates as migration
from lightning_dfdl.reporting.tables import notebook_html
from lightning_dfdl.smoothing import file_format
from lightning_dfdl.smoothing.arguments import as_number
from lightning_dfdl.smoothing.procedure import ABSTAINED, CERTIFIED, SKIPPED, UNLABELLED, Row
from lightning_dfdl.smoothing.settings import Settings

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Certificates:
    """One row per example, from ``certify`` or :meth:`read`.

    Attributes:
        settings: The run's ``sigma`` or ``deletion``, ``n``, ``n0``, ``failure_prob``, ``radii``, ``seed``, ``bound``
            and ``tolerance``. None for a log that does not record them.
        precision: The precision that was certified, by Lightning's name, such as ``"bf16-mixed"``. None for such a log.
        header: All that the first line of the run's file says.

    >>> import torch
    >>> from lightning_dfdl import certify
    >>> data = [(torch.tensor([2.0, 0.0]), 0), (torch.tensor([2.0, 0.0]), 1)]
    >>> certificates = certify(torch.nn.Identity(), data, sigma=0.5, n=1000, progress=False)
    >>> certificates.certified_accuracy(0.5), certificates.certified_share(0.5)
    (0.5, 1.0)
    """

    def __init__(self, rows: Iterable[Row], header: Mapping[str, str]) -> None:
        self._frame = pd.DataFrame(sorted(rows), columns=Row._fields)
        self.settings = Settings.from_header(header) if header else None
        self.header, self.precision = dict(header), header.get("precision")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migration.certificates_state(state))

    @classmethod
    def read(cls, path: StrPath) -> "Certificates":
        """Read a file that ``certify`` wrote, or a log in Cohen's columns, whose ``samples`` read as -1."""
        try:
            text = read_text(path)
        except DataError:  # all that counts is ASCII, so it does not matter in which code page a spreadsheet saved it
            text = read_text(path, encoding="latin-1")
        contents = file_format.parse(text, str(path))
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
        return f"Certificates({counts}{'' if self.labelled else '; no labels'})"

    def _repr_html_(self) -> str:
        return notebook_html(repr(self), self._frame)

    def to_frame(self) -> pd.DataFrame:
        """Return the columns idx, label, predict, radius, correct, time, samples and status, in the order of idx.

        ``label`` is -1 where an example has none, and ``predict`` is -1 where nothing is certified.
        """
        return self._frame.copy()

    @property
    def stopped_early(self) -> bool:
        """Whether the run had ``radii``, so that its radii are valid but not the largest that ``n`` gives."""
        if self.settings is not None:
            return self.settings.radii is not None
        return bool(self._frame["samples"].nunique() > 1 or (self._frame["status"] == SKIPPED).any())

    @property
    def labelled(self) -> bool:
        """Whether any example has a label. Without labels, the curve and ``acr`` count every certified prediction."""
        return bool((self._frame["label"] != UNLABELLED).any())

    def certified_accuracy(self, radius: float) -> float:
        """Return the share of labelled examples that are predicted correctly, and certified to ``radius`` or beyond."""
        if not self.labelled:
            raise SetupError("These examples have no labels, and so no accuracy. Use certified_share, or give target=.")
        return self._accuracy(self._decided(radius))

    def certified_share(self, radius: float) -> float:
        """Return the share of examples that are certified to ``radius`` or beyond, whether right or wrong."""
        if (self._frame["status"] == SKIPPED).any():
            raise SetupError("This run skipped its wrong predictions. Certify without radii, or without labels.")
        return float(((self._frame["status"] == CERTIFIED) & (self._frame["radius"] >= self._decided(radius))).mean())

    def _decided(self, radius: float) -> float:
        if not as_number(radius) >= 0:
            raise SetupError(f"radius must be a number of at least 0, got {radius!r}.")
        radii = self.settings.radii if self.settings else None
        if self.stopped_early and not any(math.isclose(radius, asked) for asked in radii or ()):
            warnings.warn(
                f"This run stopped early without deciding the radius {radius:g}, so the accuracy there is only a "
                "lower bound. Add that radius to radii.",
                DFDLWarning,
                stacklevel=3,
            )
        return float(radius)

    def _judged(self) -> tuple["pd.Series[bool]", "pd.Series[float]"]:
        """Return whether each example counts as right, and its radius."""
        if not self.labelled:
            return self._frame["status"] == CERTIFIED, self._frame["radius"]
        known = self._frame[self._frame["label"] != UNLABELLED]
        return known["correct"] == 1, known["radius"]

    def _accuracy(self, radius: float) -> float:
        right, radii = self._judged()
        return float((right & (radii >= radius)).mean())

    @property
    def acr(self) -> float:
        """The average certified radius, with 0 for each wrong or abstained example."""
        if self.stopped_early:
            raise SetupError(
                "This run stopped each example early, so its average radius would be too low. "
                "Use certified_accuracy, or certify with tolerance in place of radii."
            )
        right, radii = self._judged()
        return float((radii * right).mean())

    @property
    def _in_edits(self) -> bool:
        return self.settings is not None and self.settings.deletion is not None

    @property
    def abstention_rate(self) -> float:
        """The share of examples whose count certified no radius. Skipped examples are not among them."""
        return float((self._frame["status"] == ABSTAINED).mean())

    def curve(self) -> pd.DataFrame:
        """Return ``certified accuracy`` by ``radius``: at the run's own radii, or else on a grid past the largest."""
        asked = self.settings.radii if self.settings else None
        largest = self._frame["radius"].max()
        radii = list(
            asked or (np.arange(largest + 2) if self._in_edits else np.linspace(0, 1.05 * largest or 1.0, 201))
        )
        return pd.DataFrame({"radius": radii, "certified accuracy": [self._accuracy(radius) for radius in radii]})

    def plot(self, path: StrPath | None = None) -> "Figure":
        """Draw certified accuracy against radius, and save it if a path is given."""
        return plot_certificates({"": self}, path)


globals().update(migration.former_names(Certificates))


def summarize(runs: Mapping[str, Certificates], radii: Iterable[float] | None = None) -> pd.DataFrame:
    """Return a row for each run: certified accuracy by radius, the average radius where it has one, and abstentions.

    Args:
        runs: Certificates by name. A run without labels shows its certified share.
        radii: By default those at which the first run stopped, or else multiples of its sigma, or 0 to 3 edits.

    >>> import torch
    >>> from lightning_dfdl import certify
    >>> run = certify(torch.nn.Identity(), [(torch.tensor([9.0, 0.0]), 0)], sigma=0.5, n=1000, progress=False)
    >>> summarize({"plain": run}, radii=[1]).round(2)
       model  r = 1  average radius  abstained
    0  plain    1.0            1.23        0.0
    """
    if radii is None:
        settings = next((run.settings for run in runs.values()), None) or Settings(sigma=0.5)
        radii = settings.radii or ([k * settings.sigma / 2 for k in range(5)] if settings.sigma else range(4))
    radii = list(radii)
    return pd.DataFrame(
        {
            "model": name,
            **{f"r = {radius:g}": run._accuracy(run._decided(radius)) for radius in radii},
            **({} if run.stopped_early else {"average radius": run.acr}),
            "abstained": run.abstention_rate,
            **({} if all(one.labelled for one in runs.values()) else {"labelled": run.labelled}),
        }
        for name, run in runs.items()
    )


def plot_certificates(runs: Mapping[str, Certificates], path: StrPath | None = None) -> "Figure":
    """Draw the curves of several runs in one figure.

    Args:
        runs: Certificates by name.
        path: Where to save the figure, in the format of its suffix.

    >>> import torch
    >>> from lightning_dfdl import certify
    >>> run = certify(torch.nn.Identity(), [(torch.tensor([9.0, 0.0]), 0)], sigma=0.5, n=100, progress=False)
    >>> plot_certificates({"plain": run}).axes[0].get_xlabel()
    'L2 radius'
    """
    from lightning_dfdl.reporting import plots  # matplotlib takes a while to load

    units = " or ".join(sorted({"edits" if run._in_edits else "L2 radius" for run in runs.values()}))
    measure = "certified accuracy" if all(run.labelled for run in runs.values()) else "certified share"
    figure, axes = plots.new_axes(units, measure)
    for name, run in runs.items():
        curve = run.curve()
        # Between two radii only the accuracy at the larger one is known to hold.
        style = {"drawstyle": "steps-pre", "marker": "o" if run.stopped_early or run._in_edits else ""}
        axes.plot(curve["radius"], curve["certified accuracy"], label=plots.literal(name), **style)  # type: ignore[arg-type]
    axes.set(xlim=(0, None), ylim=(0, 1.02))
    if any(runs):
        axes.legend(axes.lines, [plots.literal(name) for name in runs], frameon=False)
    if path is not None:
        plots.save(figure, path)
    return figure
