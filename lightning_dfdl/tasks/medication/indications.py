"""Rules from a table that says which drug classes are indicated for which diagnoses."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_dfdl._files import StrPath
from lightning_dfdl.errors import DataError
from lightning_dfdl.rules import Between, Equals, InsertWord, Prefix, Rule, RuleSet, SwapWithin, Unchanged
from lightning_dfdl.tables import Table
from lightning_dfdl.tasks.medication import codes
from lightning_dfdl.tasks.medication.visits import Omissions, Record, sex_of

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

    @property
    def personal(self) -> bool:
        """Whether the rule depends on age or sex."""
        return self != Group(self.diagnosis)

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


class SwapAndAdd:
    """Swaps one diagnosis within its category, and adds one of the rule's own if the visit has none.

    Swapping alone would never teach a rule whose diagnosis no training visit has.
    """

    def __init__(self, group: Group, swap: SwapWithin, members: Sequence[str]) -> None:
        self._swap, self._has, self._add = swap, Prefix(group.diagnosis, "diagnoses"), InsertWord(members, "diagnoses")

    def __call__(self, visit: Record, rng: np.random.Generator) -> Any:
        visit = self._swap(visit, rng) or visit
        return visit if self._has(visit) else self._add(visit, rng)


def rules_of(
    indications: Indications, labels: Sequence[str], known: Iterable[str], omitted: Omissions, *, exact: bool = False
) -> RuleSet:
    """Return a rule for each group: it gets an indicated class, and its other drugs stay as they are.

    A soft rule wants any class of the table's. An exact one wants the class with the largest weight, as in the paper.
    ``known`` holds the codes that counterfactuals may use, with at least one of each rule's category.
    """
    rules, members = [], defaultdict(list)
    for code in sorted(known := set(known)):
        members[codes.category(code)].append(code)
    swap = within_category(known)
    for group, weights in indications.items():
        for drug in sorted(weights.keys() - set(labels)):
            omitted.add("indications name a class that no visit has, and were left out", drug)
        if usable := {drug: weight for drug, weight in weights.items() if drug in labels}:
            soft = {drug: weight / sum(usable.values()) for drug, weight in usable.items()}
            then = max(soft, key=soft.__getitem__) if exact else soft
            generator = SwapAndAdd(group, swap, members[group.diagnosis])
            rules.append(Rule(str(group), group.matcher(), [then, Unchanged()], generator))
    if not rules:
        raise DataError("No indication names a drug class that the visits have. Check that both use ATC codes.")
    return RuleSet(rules, labels, multilabel=True, threshold=THRESHOLD)
