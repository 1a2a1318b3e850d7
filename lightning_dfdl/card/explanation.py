"""Why a reasoner chose one class over another."""

from dataclasses import dataclass

import pandas as pd

from lightning_dfdl.reporting.terminal import printable

_SHOWN = 5


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """One prediction, set against its rival.

    Attributes:
        prediction: The class with the lowest penalty.
        main_prediction: The class that the ``<=>`` clauses on single predicates give alone, with equal weights.
            None if there are no such clauses.
        rival: The main predictor's class if it was overturned, and otherwise the runner-up.
        clauses: The clauses of those two classes, strongest support first. Their ``contribution`` to the prediction's
            lead sums to ``margin``.
    """

    prediction: str
    main_prediction: str | None
    rival: str
    clauses: pd.DataFrame

    @property
    def overturned(self) -> bool:
        """Whether the other clauses outweighed the main predictor."""
        return self.main_prediction not in (None, self.prediction)

    @property
    def margin(self) -> float:
        """The rival's penalty less the prediction's."""
        return float(self.clauses["contribution"].sum())

    def __repr__(self) -> str:
        role = "overturns the main predictor's" if self.overturned else "leads"
        ranked = self.clauses[self.clauses["contribution"] != 0]
        strongest = ranked.loc[ranked["contribution"].abs().nlargest(_SHOWN).index].sort_index()
        lines = [f"{row.contribution:+8.3f}  {row.clause}" for row in strongest.itertuples()]
        if len(ranked) > _SHOWN:
            lines.append(f"{self.margin - strongest['contribution'].sum():+8.3f}  {len(ranked) - _SHOWN} more")
        return printable("\n".join([f"{self.prediction} {role} {self.rival} by {self.margin:.3f}", *lines]))
