"""Rules from a table that says which drug classes are indicated for which diagnoses."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_dfdl._files import StrPath
from lightning_dfdl.errors import DataError
from lightning_dfdl.rules import Between, Equals, Prefix, Rule, RuleSet, SwapWithin, Unchanged
from lightning_dfdl.tasks.medication import codes
from lightning_dfdl.tasks.medication.visits import Omissions, Record, sex_of
from lightning_dfdl.tasks.tables import Table

THRESHOLD = 0.3
_DIAGNOSIS, _DRUG, _WEIGHT = ("icd9", "icd9_3"), ("atc", "atc3"), ("p", "weight")


class Group(NamedTuple):
    """The patients that a rule speaks of. Both ages are included."""

    diagnosis: str
    sex: str = ""
    youngest: float = -math.inf
    oldest: float = math.inf

    def __str__(self) -> str:
        ages = f"aged {max(self.youngest, 0):g} to {self.oldest:g}" if self[2:] != (-math.inf, math.inf) else ""
        return " ".join(filter(None, (self.diagnosis, self.sex, ages)))

    def matcher(self) -> Any:
        """Return the rule's ``when``."""
        when: Any = Prefix(self.diagnosis, "diagnoses")
        if self.sex:
            when &= Equals(self.sex, "sex")
        return when & Between(self.youngest, self.oldest, "age") if self[2:] != (-math.inf, math.inf) else when


Indications = Mapping[Group, Mapping[str, float]]


def _diagnosis(text: str) -> str:
    if (code := codes.icd9(text.zfill(3) if text.isdigit() else text)) is None or code != codes.category(code):
        raise DataError(f"{text!r} is not an ICD-9 category. Write the part before the dot, such as 250 or V58.")
    return code


def _drug(text: str) -> str:
    if (name := codes.drug_class(text)) is None:
        raise DataError(f"{text!r} is not an ATC code. Write at least its first four characters, such as A10B.")
    return name


def read_indications(path: StrPath) -> Indications:
    """Read ``icd9`` and ``atc``, and where they are given ``p`` or ``weight``, ``sex``, ``min_age`` and ``max_age``."""
    table = Table(path, [_DIAGNOSIS, _DRUG])

    def weight(text: str) -> float:
        if not 0 < (value := table.number(text) if table.name(_WEIGHT) else 1.0) < math.inf:
            raise DataError(f"The weight is {text}. Give a positive number, or remove the row.")
        return value

    columns = (
        table.column(_DRUG, _drug),
        table.column(_WEIGHT, weight),
        table.column(_DIAGNOSIS, _diagnosis),
        table.column(("sex", "gender"), sex_of),
        table.column("min_age", lambda text: table.number(text) if text else -math.inf),
        table.column("max_age", lambda text: table.number(text) if text else math.inf),
    )
    table.check()
    found: dict[Group, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for drug, value, *group in zip(*columns, strict=True):
        found[Group(*group)][drug] += value
    return found


def within_category(known: Iterable[str]) -> SwapWithin:
    """Return the generator that swaps one of a visit's diagnoses for another with the same first three digits."""
    by_code = {code: codes.category(code) for code in sorted(set(known))}
    if max(Counter(by_code.values()).values()) < 2:
        raise DataError("No two diagnoses share a category, so none can be swapped. Give whole codes, such as 25001.")
    return SwapWithin(by_code, "diagnoses")


def _itself_if_declined(swap: SwapWithin) -> Any:
    def generator(record: Record, rng: np.random.Generator) -> Record:
        return swap(record, rng) or record

    return generator


def rules_of(
    indications: Indications, labels: Sequence[str], swap: SwapWithin, omitted: Omissions, *, exact: bool = False
) -> RuleSet:
    """Return a rule for each group, and one that says that a swap within a category changes no drug.

    A soft rule wants some indicated class. An exact one wants the class with the largest weight, as in the paper.
    """
    rules, generator = [], _itself_if_declined(swap)
    for group, weights in indications.items():
        for drug in weights.keys() - set(labels):
            omitted.add("indications name a class that no visit has, and were left out", drug)
        if usable := {drug: weight for drug, weight in weights.items() if drug in labels}:
            soft = {drug: weight / sum(usable.values()) for drug, weight in usable.items()}
            then = max(soft, key=soft.__getitem__) if exact else soft
            rules.append(Rule(str(group), group.matcher(), then, generator, applies_to="matching"))
    if not rules:
        raise DataError("No indication names a drug class that the visits have. Check that both use ATC codes.")
    alike = Rule("same category, same drugs", lambda visit: True, Unchanged(), swap)
    return RuleSet([*rules, alike], labels, multilabel=True, threshold=THRESHOLD)
