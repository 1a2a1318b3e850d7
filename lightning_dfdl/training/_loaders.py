"""A copy of the user's DataLoader that yields the same batches, and sets each one's counterfactuals aside."""

import inspect
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info

from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules._counterfactuals import NO_RULE
from lightning_dfdl.training._batches import BatchMaker, Packed, Row
from lightning_dfdl.training._internals import combined_parts
from lightning_dfdl.training._samples import shallow

_SAMPLING = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "collate_fn")


class _Proxy:
    """Shows the user's data set's attributes to their callbacks and to their ``worker_init_fn``."""

    _dfdl_dataset: Any
    _dfdl_rank: int

    def __init__(self, dataset: Any, rank: int) -> None:
        vars(self).update(_dfdl_dataset=dataset, _dfdl_rank=rank)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_dfdl")):
            raise AttributeError(name)
        return getattr(self._dfdl_dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dfdl_dataset, name, value)


class _Numbered(_Proxy, Dataset[Any]):
    def __len__(self) -> int:
        return len(self._dfdl_dataset)

    def __getitem__(self, row: int) -> Any:
        return self._dfdl_dataset[row]

    def __getitems__(self, rows: list[int]) -> list[Row]:
        """Only the loader's fetcher calls this, so only it sees row numbers."""
        fetch = getattr(self._dfdl_dataset, "__getitems__", None)
        samples = fetch(rows) if fetch else [self._dfdl_dataset[row] for row in rows]
        if not isinstance(samples, list):
            raise SetupError("The data set's __getitems__ returns a ready batch. Make it return a list of samples.")
        return [Row(int(row), sample) for row, sample in zip(rows, samples, strict=True)]


class _Counted(_Proxy, IterableDataset[Any]):
    def __iter__(self) -> Iterator[Row]:
        worker = get_worker_info()
        origin = self._dfdl_rank << 32 | (worker.id if worker else 0)
        return (Row(count, sample, origin) for count, sample in enumerate(self._dfdl_dataset))


class _CountedWithLength(_Counted):
    def __len__(self) -> int:
        return len(self._dfdl_dataset)


class Outbox:
    """Holds the counterfactuals of the latest batches until the callback claims them, by the batch's identity.

    Whoever else iterates the loader gets plain batches, and leaves the trainer's alone.
    """

    def __init__(self) -> None:
        self.drawn: Counter[int] = Counter()
        self.dropped: Counter[int] = Counter()
        self._iterators: weakref.WeakSet[_Unpacking] = weakref.WeakSet()
        self._last_claimed: _Unpacking | None = None  # a cycling CombinedLoader may let go of it one batch early

    def __reduce__(self) -> tuple[Any, ...]:
        return Outbox, ()

    def claim(self, batch: Any) -> Packed | None:
        """Return what was set aside for a batch, or for one part of a combined batch."""
        for iterator in self._iterators:
            for packed in reversed(iterator.recent):
                whole = packed.batch is batch
                if whole or any(packed.batch is member for member in members_of(batch)):
                    self._last_claimed = iterator
                    counterfactual = packed.counterfactual if whole else _swapped(batch, packed)
                    return Packed(packed.batch, counterfactual, packed.facts)
        return None

    def close(self) -> None:
        """Let go of the trainer's iterator, and with it of its workers."""
        self._last_claimed = None


def members_of(batch: Any) -> Iterable[Any]:
    """Return the parts of what may be a combined batch."""
    return batch.values() if isinstance(batch, dict) else batch if isinstance(batch, list | tuple) else ()


def _swapped(combined: Any, packed: Packed) -> Any:
    def part(member: Any) -> Any:
        return packed.counterfactual if member is packed.batch else shallow(member)

    if isinstance(combined, dict):
        return {key: part(member) for key, member in combined.items()}
    return type(combined)(map(part, combined))


class _Unpacking:
    recent: deque[Packed]

    def __init__(self, batches: Iterator[Packed], sampler: Any, outbox: Outbox) -> None:
        self._batches, self._outbox = batches, outbox
        self.recent = deque(maxlen=2)  # Lightning reads at most one batch ahead
        self._real_rows_left = sys.maxsize
        if isinstance(sampler, DistributedSampler):  # it repeats some rows, so that all ranks finish together
            rows: Any = sampler.dataset
            self._real_rows_left = len(range(sampler.rank, len(rows), sampler.num_replicas))
        outbox._iterators.add(self)

    def __iter__(self) -> "_Unpacking":
        return self

    def __next__(self) -> Any:
        packed = next(self._batches)
        facts = packed.facts
        facts.real_rows = min(len(facts.drawn), self._real_rows_left)
        self._real_rows_left -= facts.real_rows
        self._outbox.drawn.update(facts.drawn[facts.drawn != NO_RULE].tolist())
        self._outbox.dropped.update(facts.drawn[facts.drawn != facts.rules].tolist())
        self.recent.append(packed)
        return packed.batch


class Collate:
    """The batch maker with what its loader needs in the main process. It survives Lightning's copying of loaders."""

    def __init__(self, maker: BatchMaker, outbox: Outbox, clock: Callable[[], int]) -> None:
        self.maker, self.outbox, self.clock = maker, outbox, clock

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "clock": int}  # the clock reads the trainer, which must not travel to workers

    def __call__(self, rows: list[Row]) -> Packed:
        return self.maker(rows)


class RuleLoader(DataLoader[Any]):
    """Yields the user's batches."""

    def __iter__(self) -> Any:
        collate: Any = self.collate_fn
        if self.num_workers:
            collate.maker.epoch.share_memory_()
        collate.maker.epoch.fill_(collate.clock())
        sampler = getattr(self.batch_sampler, "sampler", None)
        return _Unpacking(super().__iter__(), sampler, collate.outbox)


def check_loader(loader: Any) -> None:
    """Refuse a loader whose samples never reach a collate function, or whose own ways a copy would lose."""
    if not isinstance(loader, DataLoader):
        raise SetupError(
            f"Rules need single samples, and the loader is a {type(loader).__name__}. "
            "Use a torch DataLoader, over an IterableDataset if need be."
        )
    if type(loader).__iter__ is not DataLoader.__iter__ or hasattr(loader, "state_dict"):
        raise SetupError(
            f"{type(loader).__name__} iterates in its own way, which rules cannot follow. "
            "Use a plain DataLoader, and move the extra work into its collate_fn."
        )
    if loader.batch_sampler is None:
        raise SetupError(
            "Rules need single samples, and a DataLoader with batch_size=None gets ready batches. "
            "Let the data set return one sample at a time, and give the loader a batch_size or a batch_sampler."
        )


def rule_loader(loader: DataLoader[Any], collate: Collate, rank: int) -> RuleLoader:
    """Copy a loader with all its settings, around a data set that numbers its rows."""
    names = inspect.signature(DataLoader.__init__).parameters
    settings = {name: getattr(loader, name) for name in names if name not in _SAMPLING and hasattr(loader, name)}
    dataset: Dataset[Any]
    if isinstance(loader.dataset, IterableDataset):
        dataset = (_CountedWithLength if hasattr(loader.dataset, "__len__") else _Counted)(loader.dataset, rank)
    else:
        dataset = _Numbered(loader.dataset, rank)
        settings["sampler" if loader.batch_size else "batch_sampler"] = (
            loader.sampler if loader.batch_size else loader.batch_sampler
        )
    return RuleLoader(
        dataset, batch_size=loader.batch_size or 1, drop_last=loader.drop_last, collate_fn=collate, **settings
    )


def replace_one(loaders: Any, key: int | str | None, replace: Callable[[Any], Any], *, strict: bool) -> Any:
    """Replace a loader, or the one that ``key`` names among several. The default is the first."""
    if combined := combined_parts(loaders):
        return combined[1](replace_one(combined[0], key, replace, strict=strict))
    if not isinstance(loaders, Mapping | list | tuple) or not loaders:
        return replace(loaders)
    members = dict(loaders) if isinstance(loaders, Mapping) else dict(enumerate(loaders))
    if strict and key is not None and key not in members:
        raise SetupError(f"loader={key!r} names no training loader. Choose from: {list(members)}.")
    chosen = key if key in members else next(iter(members))
    members[chosen] = replace(members[chosen])
    return members if isinstance(loaders, Mapping) else list(members.values())
