"""Weighing rules against labels: which hints are heard, and how much each one's vote counts.

A rule that meets n labels, of which k agree, is either sound or wrong. With c its chance level, its precision has a
Beta prior, worth five labels, around c + 0.6 (1 - c) if it is sound and around 0.4 c if not. The evidence is the log
of the ratio of the two likelihoods of k.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import betaln, expit, logit

from lightning_dfdl.errors import DataError, RuleError
from lightning_dfdl.frames.frame import as_rows
from lightning_dfdl.rules.binding import named_rows
from lightning_dfdl.rules.claims import Claim, bearing, claim_of
from lightning_dfdl.rules.compiled import MUST, distinct_rows
from lightning_dfdl.rules.positions import check_whole_rows
from lightning_dfdl.rules.predictions import Bools, Floats, Ints
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.rules.space import OutputSpace
from lightning_dfdl.rules.targets import Targets, as_predictions, read_targets

if TYPE_CHECKING:
    import pandas as pd

LabelReader = Callable[[Ints, Ints], tuple[Targets, Ints]]  # from matches to labels, and each one's place among them
_LABELS_AT_ONCE, _LEAST_MATCHES = 2**18, 2_048
PRIOR_LABELS = 5.0
SOUND_RULE, SOUND_SET = 0.75, 0.9  # before any label is seen
FEWEST_LABELS = 5  # to refute a must or a should
SUPPORTED, REFUTED, REFUTED_WITH_SET, UNDECIDED, NOT_JUDGED = (
    "supported",
    "refuted",
    "refuted with the other hints",
    "too few labels",
    "labels cannot judge it",
)
_OUTCOMES = {
    "must": "Labels never silence a must, so training will overrule them.",
    "should": "Training still follows it. If it may be wrong, make it a hint.",
    "hint": "Training on these labels silences it.",
}


def _sound_mean(chance: Floats) -> Floats:
    return chance + 0.6 * (1 - chance)


def evidence(agreeing: Ints, labelled: Ints, chance: Floats) -> Floats:
    """Return the log of how much likelier the counts are for a sound rule than for a wrong one.

    >>> evidence(np.array([1, 0]), np.array([1, 1]), np.array([0.5, 0.5])).round(3)  # ln(0.8 / 0.2) for each label
    array([ 1.386, -1.386])
    """

    def likelihood(mean: Floats) -> Floats:
        right, wrong = PRIOR_LABELS * mean, PRIOR_LABELS * (1 - mean)
        return np.asarray(betaln(agreeing + right, labelled - agreeing + wrong) - betaln(right, wrong))

    return likelihood(_sound_mean(chance)) - likelihood(0.4 * chance)


def soundness_of_set(evidences: Floats) -> float:
    """Return the probability that a set's rules are mostly sound, and not all wrong, as with its labels swapped."""
    return float(expit(np.logaddexp(evidences + np.log(SOUND_RULE), np.log(1 - SOUND_RULE)).sum() + logit(SOUND_SET)))


@dataclass(frozen=True)
class Weighing:
    """What some labels say of each rule. All arrays but the last two are (rules,).

    Attributes:
        rules: The rules.
        labelled: How many labels bear on each.
        agreeing: How many of those agree with it.
        chance: Its chance level, or 0.5 where labels cannot judge it.
        precision: The agreement to expect on new rows, if it is sound.
        sound: The probability that it is.
        verdicts: Each rule's, in words.
        bears: For each match that was weighed, whether a label bears on it.
        agrees: Whether that label agrees.
    """

    rules: RuleSet
    labelled: Ints
    agreeing: Ints
    chance: Floats
    precision: Floats
    sound: Floats
    verdicts: list[str]
    bears: Bools
    agrees: Bools

    @property
    def refuted(self) -> list[int]:
        """The rules that the labels speak against. The hints among them are silenced."""
        return [number for number, verdict in enumerate(self.verdicts) if verdict in (REFUTED, REFUTED_WITH_SET)]

    @property
    def votes(self) -> Floats:
        """Each rule's say in a conflict: the log-odds by which it beats chance."""
        return np.asarray(logit(self.precision) - logit(self.chance))

    def reason(self, number: int) -> str:
        """Return the evidence on one rule in words."""
        labelled, agreeing = self.labelled[number], self.agreeing[number]
        own = f"{agreeing:,} of {labelled:,} labels agree" if labelled else "no label meets it"
        return f"{own}, and the labels refute the hints as a set" if self.verdicts[number] == REFUTED_WITH_SET else own

    def objections(self) -> Iterator[str]:
        """Yield a sentence on each refuted rule, the least sound first, with what training does about it."""
        for number in sorted(self.refuted, key=lambda number: self.sound[number]):
            rule = self.rules[number]
            yield f"the labels refute rule {rule.name!r}: {self.reason(number)}. {_OUTCOMES[rule.level]}"

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each rule, as ``verdicts`` describes."""
        import pandas as pd

        judged = np.array(self.verdicts) != NOT_JUDGED
        return pd.DataFrame(
            {
                "rule": [rule.name for rule in self.rules],
                "level": [rule.level for rule in self.rules],
                "labelled": self.labelled,
                "agreeing": self.agreeing,
                "chance": np.where(judged, self.chance, np.nan),
                "sound": np.where(judged, self.sound, np.nan),
                "verdict": self.verdicts,
            }
        )


def _bearings(
    space: OutputSpace, claims: list[Claim | None], labels_of: LabelReader, rows: Ints, numbers: Ints
) -> Bools:
    """Return (2, matches): where a label bears on the match's rule, and where it agrees."""
    found = np.zeros((2, len(rows)), dtype=bool)
    for start in range(0, len(rows), size := max(_LABELS_AT_ONCE // space.width, _LEAST_MATCHES)):
        part = slice(start, start + size)
        targets, places = labels_of(rows[part], numbers[part])
        labels, order = as_predictions(space, targets), np.argsort(numbers[part], kind="stable")
        present, firsts = np.unique(numbers[part][order], return_index=True)
        for number, own in zip(present, np.split(order, firsts[1:]), strict=True):
            if claim := claims[number]:
                unknown = np.isnan(targets[places[own]]) if space.multilabel else None
                found[:, start + own] = bearing(claim, labels.take(places[own]), unknown)
    return found


def weigh(rules: RuleSet, labels_of: LabelReader, rows: Ints, numbers: Ints) -> Weighing:
    """Weigh each rule, where rule ``numbers[i]`` matches row ``rows[i]``. Labels are read some rows at a time."""
    space, count = rules.compiled.space, len(rules)
    claims = [claim_of(space, terms) for terms in rules.compiled.terms]
    bears, agrees = _bearings(space, claims, labels_of, rows, numbers)
    labelled, agreeing = (np.bincount(numbers[which], minlength=count) for which in (bears, agrees))
    chance = np.array([0.5 if claim is None else claim.chance for claim in claims])
    precision = (agreeing + PRIOR_LABELS * _sound_mean(chance)) / (labelled + PRIOR_LABELS)
    judged = np.array([claim is not None for claim in claims])
    hints = judged & rules.compiled.hints
    found = evidence(agreeing, labelled, chance)
    alone = expit(found + logit(SOUND_RULE))
    sound = np.where(hints, alone * soundness_of_set(found[hints]), alone)
    enough = labelled >= FEWEST_LABELS
    cases = {
        NOT_JUDGED: ~judged,
        REFUTED: ((alone <= 0.5) | (precision <= chance)) & (hints | enough),
        REFUTED_WITH_SET: hints & (sound <= 0.5),
        SUPPORTED: enough,
    }
    told = np.select(list(cases.values()), list(cases), UNDECIDED).tolist()
    return Weighing(rules, labelled, agreeing, chance, precision, sound, told, bears, agrees)


def looked_up_in(targets: Targets) -> LabelReader:
    """Return the reader of labels that are at hand, one for each row."""
    return lambda rows, numbers: (targets[rows], np.arange(len(rows)))


def weigh_records(rules: RuleSet, records: Any, targets: Any, row_numbers: Sequence[int] | None = None) -> Weighing:
    """Match some records, and weigh each rule on those where it does not yield to a higher level."""
    check_whole_rows(rules, "verdicts", "Read hint_verdicts of the data module or of RuleLoader.")
    compiled = rules.compiled
    frame, targets = compiled.conditions.frame(records), as_rows(targets)
    if len(frame) != len(targets):
        raise DataError(f"There are {len(targets):,} targets for {len(frame):,} rows. Give one for each.")
    matches = compiled.conditions.matches(frame, named_rows("data", row_numbers))
    try:
        standing = compiled.standing_in_rows(matches, str)
    except RuleError:  # musts that conflict are still judged, and there nothing yields
        musts = np.array(compiled.ranks) == MUST
        firsts, kinds = distinct_rows(matches & musts)
        fine = np.array([compiled.agree(np.flatnonzero(own).tolist()) for own in matches[firsts] & musts])[kinds]
        standing = np.where(fine[:, None], compiled.standing_in_rows(matches & fine[:, None], str), matches)
    return weigh(rules, looked_up_in(read_targets(compiled.space, targets)), *np.nonzero(standing))


def verdicts(rules: RuleSet, records: Any, targets: Any) -> "pd.DataFrame":
    """Return what labels say of each rule, with no training. On the training rows, the refuted hints are the silenced.

    Args:
        rules: Rules of any level.
        records: The rows that rules read: a list, an array or a DataFrame.
        targets: A label for each, in any form that a sample may hold it.

    Returns:
        A row for each rule: how many labels it meets (``labelled``), how many agree (``agreeing``), the share that
        would by ``chance``, the probability that it is ``sound``, and the ``verdict``.

    >>> from lightning_dfdl.rules import Contains, Rule
    >>> rules = RuleSet([Rule("song", Contains("song"), "spam", level="hint")], labels=["ham", "spam"])
    >>> verdicts(rules, ["nice song", "my song"], ["ham", "ham"])[["rule", "labelled", "agreeing", "verdict"]]
       rule  labelled  agreeing  verdict
    0  song         2         0  refuted
    """
    return weigh_records(rules, records, targets).to_frame()
