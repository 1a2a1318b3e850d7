"""A copy of the user's DataLoader that yields the same batches, and sets each one's counterfactuals aside."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from lightning_dfdl.core.containers import shallow
from lightning_dfdl.data.batches import BatchMaker, Prepared
from lightning_dfdl.data.loading import DrawCounts, Passes, settings_of
from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules.predictions import Floats
from lightning_dfdl.training.patching.internals import combined_parts


class Outbox:
    """Holds the counterfactuals of the latest batches until the callback claims them, by the batch's identity.

    Whoever else iterates the loader gets plain batches, and leaves the trainer's alone.
    """

    def __init__(self) -> None:
        self.counts = DrawCounts()
        self.iterators: weakref.WeakKeyDictionary[_Unpacking, int] = weakref.WeakKeyDictionary()
        self.loaders: weakref.WeakSet[CarryingLoader] = weakref.WeakSet()
        self._last_claimed: _Unpacking | None = None  # a cycling CombinedLoader may let go of it one batch early

    def __reduce__(self) -> tuple[Any, ...]:
        return Outbox, ()

    def claim(self, batch: Any) -> Prepared | None:
        """Return what was set aside for a batch, or for one part of a combined batch."""
        for iterator, place in self.iterators.items():
            for prepared in [each[place] for each in iterator.recent][::-1]:
                if prepared.batch is batch:
                    self._last_claimed = iterator
                    return prepared
                if any(prepared.batch is member for member in members_of(batch)):
                    self._last_claimed = iterator
                    return prepared._replace(
                        made=prepared.made and prepared.made.map(_in_place_of(prepared.batch, batch))
                    )
        return None

    def close(self) -> None:
        """Let go of the trainer's iterator, and with it of its workers, persistent ones too."""
        self._last_claimed = None
        for loader in self.loaders:
            if loader.passes is not None:
                loader.passes.close()
            loader.passes = None


def members_of(batch: Any) -> Iterable[Any]:
    """Return the parts of what may be a combined batch."""
    return batch.values() if isinstance(batch, dict) else batch if isinstance(batch, list | tuple) else ()


def _in_place_of(real: Any, combined: Any) -> Callable[[Any], Any]:
    others = [(member is real, shallow(member)) for member in members_of(combined)]

    def combine(made: Any) -> Any:
        members = [made if ours else shallow(member) for ours, member in others]
        return dict(zip(combined, members, strict=True)) if isinstance(combined, dict) else type(combined)(members)

    return combine


class _Unpacking:
    recent: deque[list[Prepared]]

    def __init__(self, batches: Iterator[list[Prepared]], outboxes: list[Outbox]) -> None:
        self._batches = batches
        self.recent = deque(maxlen=2)  # Lightning reads at most one batch ahead
        for place, outbox in enumerate(outboxes):
            outbox.iterators[self] = place

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # as Lightning pickles a DataLoader's own iterator

    def __iter__(self) -> "_Unpacking":
        return self

    def __next__(self) -> Any:
        self.recent.append(next(self._batches))
        return self.recent[-1][0].batch


@dataclass
class Link:
    """What ties a loader to the rules. ``clock`` returns the coming epoch, and the odds of drawing each rule in it."""

    maker: BatchMaker
    outbox: Outbox
    clock: Callable[[], tuple[int, Floats | None]]
    rank: int


class CarryingLoader(DataLoader[Any]):
    """Has the user's data set, collate function and settings, and yields their batches.

    Lightning copies a loader by its arguments, which is why the links, one for each wrapper, are one of them.
    """

    def __init__(self, *args: Any, dfdl: list[Link], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.dfdl = dfdl
        self.passes: Passes | None = None

    @classmethod
    def like(cls, loader: DataLoader[Any], link: Link) -> "CarryingLoader":
        """Copy a loader."""
        links = [*getattr(loader, "dfdl", ()), link]
        return cls(loader.dataset, collate_fn=loader.collate_fn, dfdl=links, **settings_of(loader))

    def __iter__(self) -> Any:
        links = self.dfdl
        for link in links:
            link.maker.collate = self.collate_fn  # a callback may have put in another
            link.maker.start(*link.clock())
            link.outbox.loaders.add(self)
        if self.passes is None:
            self.passes = Passes(self, [link.maker for link in links], links[0].rank)
        outboxes = [link.outbox for link in links]
        return _Unpacking(self.passes.start([outbox.counts for outbox in outboxes]), outboxes)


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
