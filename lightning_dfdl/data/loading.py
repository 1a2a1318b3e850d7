"""Running a user's DataLoader with a ``BatchMaker`` in place of its collate function."""

import inspect
import io
import pickle
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from multiprocessing.reduction import ForkingPickler
from numbers import Integral
from typing import Any

import cloudpickle
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, TensorDataset, get_worker_info

from lightning_dfdl.core.containers import shallow
from lightning_dfdl.core.hooks import end_workers
from lightning_dfdl.data.ahead import Announcing, can_be_read_ahead
from lightning_dfdl.data.batches import BatchMaker, Prepared
from lightning_dfdl.data.drawing import Drawn, Row, Unfetched
from lightning_dfdl.data.samples import Picker, SampleFormat
from lightning_dfdl.data.sources import NOT_BY_NUMBER, PLAIN_LOOP
from lightning_dfdl.drawing.choosing import NO_RULE
from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules.rule import Rule

_SAMPLING = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "collate_fn")


class _Proxy:
    """Shows the user's data set's attributes to their ``worker_init_fn``."""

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

    def __len__(self) -> int:
        return len(self._dfdl_dataset)


class _Numbered(_Proxy, Dataset[Any]):
    def __getitem__(self, row: int) -> Any:
        return self._dfdl_dataset[row]

    def __getitems__(self, rows: list[Any]) -> Sequence[Row]:
        """Only the loader's fetcher calls this, so only it sees row numbers."""
        if rows and not isinstance(rows[0], Integral | torch.Tensor):
            raise SetupError(f"The loader's sampler yields {rows[0]!r}. {NOT_BY_NUMBER}")
        dataset = self._dfdl_dataset
        if type(dataset) is TensorDataset and not any(tensor.is_sparse for tensor in dataset.tensors):
            return Unfetched(dataset, list(map(int, rows)))
        fetch = getattr(dataset, "__getitems__", None)
        samples = fetch(rows) if fetch else [dataset[row] for row in rows]
        if not isinstance(samples, list):
            raise SetupError(f"The data set's __getitems__ returns a ready batch, and no list of samples. {PLAIN_LOOP}")
        return [Row(int(row), sample) for row, sample in zip(rows, samples, strict=True)]


class _Counted(_Proxy, IterableDataset[Any]):
    def __iter__(self) -> Iterator[Row]:
        worker = get_worker_info()
        origin = self._dfdl_rank << 32 | (worker.id if worker else 0)
        return (Row(count, sample, origin) for count, sample in enumerate(self._dfdl_dataset))


def loader_problem(loader: Any) -> str | None:
    """Say so if a loader's samples never reach a collate function, or if a copy would lose its own ways."""
    if not isinstance(loader, DataLoader):
        return (
            f"Rules need single samples, and the loader is a {type(loader).__name__}. "
            "Use a torch DataLoader, over an IterableDataset if need be."
        )
    own_ways = type(loader).__iter__ is not DataLoader.__iter__ and not hasattr(loader, "dfdl")
    if own_ways or hasattr(loader, "state_dict"):
        return (
            f"{type(loader).__name__} iterates in its own way, which rules cannot follow. "
            "Use a plain DataLoader, and move the extra work into its collate_fn."
        )
    if loader.batch_sampler is None:
        return (
            "Rules need single samples, and a DataLoader with batch_size=None gets ready batches. "
            "Let the data set return one sample at a time, and give the loader a batch_size or a batch_sampler."
        )
    return None


def check_loader(loader: Any, way_out: str = "") -> None:
    """Refuse a loader that has a ``loader_problem``."""
    if problem := loader_problem(loader):
        raise SetupError(f"{problem} {way_out}".strip())


def settings_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """Return the arguments that make a loader like this one, but for its data set and its collate function."""
    names = inspect.signature(DataLoader.__init__).parameters
    settings = {name: getattr(loader, name) for name in names if name not in _SAMPLING and hasattr(loader, name)}
    settings.update(batch_size=loader.batch_size or 1, drop_last=loader.drop_last)
    if isinstance(loader.dataset, IterableDataset):
        return settings
    return settings | ({"sampler": loader.sampler} if loader.batch_size else {"batch_sampler": loader.batch_sampler})


class _OwnValues(pickle.Pickler):
    """Pickles a tensor without the data set of which it is a view."""

    def reducer_override(self, value: Any) -> Any:
        return value.clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL) if torch.is_tensor(value) else NotImplemented


def _packed(samples: list[Any]) -> bytes:
    _OwnValues(packed := io.BytesIO()).dump(samples)
    return packed.getvalue()


def listed_samples(dataset: Any, size: int, *, like: DataLoader[Any]) -> Iterator[list[Any]]:
    """Yield a data set's samples in order, ``size`` at a time, read by the workers of a loader ``like`` the user's.

    They leave a worker as bytes, since each tensor in shared memory would keep a file open.
    """
    if not like.num_workers:
        return iter(DataLoader(dataset, size, collate_fn=list))
    workers = {name: getattr(like, name) for name in ("num_workers", "worker_init_fn", "multiprocessing_context")}
    return map(pickle.loads, DataLoader(dataset, size, collate_fn=_packed, **workers))


class DrawCounts:
    """Per rule, how many counterfactuals were asked for, and how many were declined or failed their ``when``."""

    def __init__(self) -> None:
        self.drawn: Counter[int] = Counter()
        self.dropped: Counter[int] = Counter()

    def add(self, drawn: Drawn) -> None:
        """Count one batch."""
        self.drawn.update(drawn.rules[drawn.rules != NO_RULE].tolist())
        self.dropped.update(drawn.rules[drawn.dropped].tolist())


class Passes:
    """Passes over one loader. Its copy lasts from one to the next, and so do persistent workers."""

    def __init__(self, loader: DataLoader[Any], makers: list[BatchMaker], rank: int) -> None:
        dataset = (_Counted if isinstance(loader.dataset, IterableDataset) else _Numbered)(loader.dataset, rank)
        self._copy = DataLoader(dataset, collate_fn=partial(_by_each, makers), **settings_of(loader))
        self._loader, self._makers = loader, makers

    def start(self, counts: list[DrawCounts]) -> Iterator[list[Prepared]]:
        """Start a pass. Workers start, and the user's random numbers are drawn, just as for their own loader."""
        loader = self._loader
        for maker in self._makers if loader.num_workers else ():
            maker.prepare_for_workers()
        sampler: Any = loader.batch_sampler
        listeners = [maker.ahead for maker in self._makers if maker.works_ahead]
        if listeners and not loader.num_workers and can_be_read_ahead(sampler):
            sampler = Announcing(sampler, listeners)
        # Lightning and users' callbacks set these on the loader that they know.
        vars(self._copy).update(batch_sampler=sampler, worker_init_fn=loader.worker_init_fn)
        return self._finished(iter(self._copy), counts)

    def close(self) -> None:
        """End persistent workers now, and not whenever the garbage is collected."""
        end_workers(self._copy)

    def _finished(self, batches: Iterator[list[Prepared]], counts: list[DrawCounts]) -> Iterator[list[Prepared]]:
        sampler, left = getattr(self._loader.batch_sampler, "sampler", None), sys.maxsize
        if isinstance(sampler, DistributedSampler):  # it repeats some rows, so that all ranks finish together
            left = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
        for each in batches:
            for (_, made, notes), maker, own in zip(each, self._makers, counts, strict=True):
                if notes.drawn is not None:
                    notes.real_rows = min(len(notes.drawn.rules), left)
                    own.add(notes.drawn)
                if made is not None:
                    made.recollate = maker.recollating(notes)
            left -= max(prepared.notes.real_rows for prepared in each)
            yield [each[0], *(prepared._replace(batch=each[0].batch) for prepared in each[1:])]


def _by_each(makers: list[BatchMaker], rows: Sequence[Row]) -> list[Prepared]:
    """A collate function may pop a sample's keys, so further makers get copies."""
    copies = [
        rows if isinstance(rows, Unfetched) else [row._replace(sample=shallow(row.sample)) for row in rows]
        for _ in makers[1:]
    ]
    return [maker(own) for maker, own in zip(makers, [rows, *copies], strict=True)]


class _ByValue:
    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (cloudpickle.dumps(self._value),)


def portable(value: Any) -> Any:
    """Return a stand-in that pickles a lambda or a local function by value, and anything else as it is."""
    if callable(value) or isinstance(value, list | tuple):
        try:
            pickle.dumps(value)
        except (pickle.PicklingError, AttributeError, TypeError):
            return _ByValue(value)
    return value


def _with_lambdas(instance: Any) -> tuple[Any, ...]:
    state = instance.__getstate__() if hasattr(instance, "__getstate__") else vars(instance)
    return object.__new__, (type(instance),), {name: portable(value) for name, value in state.items()}


def spawn_with_lambdas(*kinds: type) -> None:
    """Let these classes take lambdas to spawned processes, which macOS and Windows always use."""
    for kind in kinds:
        ForkingPickler.register(kind, _with_lambdas)


spawn_with_lambdas(Rule, Picker, SampleFormat)
