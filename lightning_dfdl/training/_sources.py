"""One split of the user's data as rules see it: its records, which rules they match, and what can be resampled."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from lightning_dfdl.errors import DFDLWarning, SetupError
from lightning_dfdl.reporting.terminal import progress_bar
from lightning_dfdl.rules._counterfactuals import Counterfactual, Counterfactuals, Pool
from lightning_dfdl.rules._index import RowIndex
from lightning_dfdl.rules._records import copied, same
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.training._isolation import own_randomness
from lightning_dfdl.training._samples import SampleFormat

_ROWS_WORTH_A_BAR = 5_000


def _rows(count: int, split: str, progress: bool) -> Iterator[int]:
    if not progress or count < _ROWS_WORTH_A_BAR:
        yield from range(count)
        return
    with progress_bar() as bar:
        yield from bar.track(range(count), description=f"Matching rules to {split} rows")


def index_rows(rules: RuleSet, read: Callable[[int], Any], count: int, split: str, progress: bool) -> RowIndex:
    """Match every row once. Reading a row may draw random numbers, which must not move the user's streams."""
    with own_randomness():
        return RowIndex(rules, read, _rows(count, split, progress), split)


class Unlabelled:
    """A pool of records without labels."""

    def __init__(self, rules: RuleSet, records: Any, progress: bool) -> None:
        self._records = records
        self.pool = Pool(index_rows(rules, records.__getitem__, len(records), "unlabelled", progress), self._read)

    def _read(self, row: int) -> tuple[Any, None]:
        return self._records[row], None


class Source:
    """A data set with its index. A stream has none, and is matched as it passes."""

    def __init__(
        self,
        rules: RuleSet,
        dataset: Any,
        split: str,
        samples: SampleFormat,
        records: Any = None,
        unlabelled: Unlabelled | None = None,
        *,
        progress: bool = True,
    ) -> None:
        self.rules, self.dataset, self.split, self.samples, self.records = rules, dataset, split, samples, records
        self.index: RowIndex | None = None
        self._check_records()
        pools = [unlabelled.pool] if unlabelled else []
        if not isinstance(dataset, IterableDataset):
            self.index = index_rows(rules, self.record, len(dataset), split, progress)
            self._question_records()
            pools.insert(0, Pool(self.index, self._resampled))
        self.counterfactuals = Counterfactuals(rules, pools, measuring=split != "training")

    def _check_records(self) -> None:
        if self.records is None:
            return
        if isinstance(self.dataset, IterableDataset):
            raise SetupError(
                "records= goes by row number, and an IterableDataset has none. "
                "Keep the raw record in each sample, and pick it with inputs=(getter, setter)."
            )
        if len(self.records) != len(self.dataset):
            raise SetupError(
                f"There are {len(self.records):,} {self.split} records for {len(self.dataset):,} samples. "
                "Give one record per sample, in the data set's order, after any split or filter."
            )

    def _question_records(self) -> None:
        """Warn if ``encode`` shows that the records are other rows than the samples, as after a new random split."""
        if self.records is None or self.samples.encode is None:
            return
        compared = []
        with own_randomness():
            for row in range(0, len(self.dataset), max(len(self.dataset) // 8, 1)):
                sample = self.dataset[row]
                encoded = self.samples.with_counterfactual(sample, Counterfactual(copied(self.records[row])))
                compared.append(same(self.samples.inputs(encoded), self.samples.inputs(sample)))
        if sum(compared) < len(compared) / 2:
            warnings.warn(
                f"encode(record) differs from the {self.split} sample of the same row, so rules may be applied to the "
                "wrong rows, or counterfactuals be unlike real ones. Unless the data set transforms at random, make "
                "encode scale and shape a record as it does, give records= in its order, and seed any split.",
                DFDLWarning,
                stacklevel=2,
            )

    def serves(self, dataset: Any) -> bool:
        """Return whether the index still holds. With ``records=`` it outlives a data set that is built anew."""
        if self.index is None or isinstance(dataset, IterableDataset):
            return dataset is self.dataset
        return len(dataset) == len(self.index) and (dataset is self.dataset or self.records is not None)

    def record(self, row: int, sample: Any = None) -> Any:
        """Return what rules see of a row."""
        if self.records is not None:
            return self.records[row]
        return self.samples.inputs(self.dataset[row] if sample is None else sample)

    def matches(self, row: int, record: Any) -> list[int]:
        """Return the rules that a row matches."""
        if self.index is None:
            return self.rules._lookup.matches(record, f"{self.split} row {row}")
        return self.index.rules_of(row)

    def _resampled(self, row: int) -> tuple[Any, Any]:
        sample = self.dataset[row]
        return self.record(row, sample), self.samples.inputs(sample)

    def check_reach(self) -> None:
        """Refuse a rule that a stream can never serve, and warn of those that no training row draws."""
        drawing, idle = self.counterfactuals, []
        for number, rule in enumerate(self.rules):
            if self.index is None and not drawing.possible[number]:
                raise SetupError(
                    f"Rule {rule.name!r} resamples, and an IterableDataset cannot be resampled. "
                    "Give the rule a counterfactual generator, or pass matching records as unlabelled=."
                )
            unmatched = self.index is not None and drawing.needs_match[number] and not self.index.support[number]
            if unmatched or not drawing.possible[number]:
                idle.append(rule.name)
        if idle:
            warnings.warn(
                f"No training row reaches {named(idle)}, so the model will learn nothing from that. Check `when`, or "
                "give a counterfactual generator, or pass unlabelled= and applies_to='all'.",
                DFDLWarning,
                stacklevel=2,
            )


def all_dropped(rules: list[str], consequence: str) -> str:
    """Say that some rules made no counterfactual."""
    return (
        f"Every counterfactual of {named(rules)} was declined or failed its own `when`, so {consequence}. "
        "Make the generator return a record that matches `when`."
    )


def named(rules: list[str]) -> str:
    """Name some rules in a message."""
    more = f" and {len(rules) - 5:,} more" if len(rules) > 5 else ""
    return f"rule{'s' * (len(rules) > 1)} {', '.join(map(repr, rules[:5]))}{more}"
