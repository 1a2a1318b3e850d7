"""Deciding whether the rows in a file belong to this run."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from scipy import special

from lightning_dfdl.errors import DataError, SetupError
from lightning_dfdl.smoothing import fingerprints, statistics
from lightning_dfdl.smoothing.journal import REMEDY, Journal
from lightning_dfdl.smoothing.noise import Copies, Phase
from lightning_dfdl.smoothing.precision import is_coarse
from lightning_dfdl.smoothing.procedure import CERTIFIED, Row
from lightning_dfdl.smoothing.scores import Output
from lightning_dfdl.smoothing.settings import TOP, Settings
from lightning_dfdl.smoothing.voting import Voter

_DIFFERENCES = {
    "weights": "another model (its weights differ)",
    "attributes": "another model (its packed weights, or the attributes that its forward reads, differ)",
    "probe": "another model (its logits differ)",
    "data": "another data set (its examples differ, as they do under random transforms)",
}
_RECOUNT_COPIES, _RECOUNT_SHARE, _RECOUNT_LEAST_ROWS = 50, 0.02, 4


def probe_tolerance(precision: str) -> float:
    """Return the relative change in a score that another kind of processor may make."""
    return 5e-2 if is_coarse(precision) else 2e-3


@dataclass
class Resumption:
    """The run that wants to take files up.

    Attributes:
        copies: Gives the noisy copies of an example, under a seed.
    """

    voter: Voter
    settings: Settings
    copies: Callable[[int, int], Copies]

    def check(self, journals: Mapping[Output, Journal], headers: Mapping[Output, Mapping[str, str]]) -> None:
        """Refuse, and say why, unless each file that holds rows was made by the same run."""
        for name, journal in journals.items():
            if journal.header and (differences := self._differences(journal, headers[name])):
                raise SetupError(f"Cannot resume {journal.path}: it was made with {'; '.join(differences)}. {REMEDY}")
            if strays := [row.idx for row in journal.rows if not 0 <= row.idx < int(headers[name]["examples"])]:
                raise DataError(f"Cannot resume {journal.path}: the data set has no example {strays[0]}. {REMEDY}")
        self._recount(journals)

    def _differences(self, journal: Journal, header: Mapping[str, str]) -> list[str]:
        stored, now = journal.header, dict(header)
        probes = _floats(stored.get("probe", "")), _floats(now.pop("probe"))
        if journal.outdated:  # no row of it is kept, so this only spares a file that was named by mistake
            now = {key: value for key, value in now.items() if key in stored and key != "precision"}
        same_scores = journal.outdated or fingerprints.same_probe(*probes, probe_tolerance(self.voter.precision))
        return [
            _DIFFERENCES.get(key, f"{key}={stored.get(key, 'none')} (now {value})")
            for key, value in now.items()
            if stored.get(key) != value
        ] + ([] if same_scores else [_DIFFERENCES["probe"]])

    def _recount(self, journals: Mapping[Output, Journal]) -> None:
        """Put some finished rows to the vote again, since a change of code may show on only some examples."""
        claims: dict[int, dict[Output, Row]] = {}
        for name, journal in journals.items():
            for row in journal.rows:
                if row.status == CERTIFIED:
                    claims.setdefault(row.idx, {})[name] = row
        saved = sum(max(row.samples for row in rows.values()) for rows in claims.values())
        most = max(_RECOUNT_LEAST_ROWS, _RECOUNT_SHARE * saved / _RECOUNT_COPIES)
        for idx in sorted(claims)[:: max(math.ceil(len(claims) / most), 1)]:
            copies = self.copies(idx, self.settings.seed)
            votes = self.voter.votes(copies, Phase.PROBE, 0, _RECOUNT_COPIES, f"example {idx}")
            for name, row in claims[idx].items():
                if self._refutes(votes[name], row):
                    raise SetupError(
                        f"Cannot resume {journals[name].path}: it was made with another model (this one does not "
                        f"bear out the row of example {idx}). {REMEDY}"
                    )

    def _refutes(self, votes: list[int], row: Row) -> bool:
        if not 0 <= row.predict < len(votes) or statistics.winner(votes, 1e-7) not in (row.predict, statistics.ABSTAIN):
            return True
        if self.settings.bound != TOP:  # its radius implies no least share of the votes
            return False
        least = min(1.0, math.exp(self.settings.noise.log_probability(row.radius)))
        return bool(special.bdtr(votes[row.predict], sum(votes), least) < 1e-12)


def _floats(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split("/")]
    except ValueError:
        return []
