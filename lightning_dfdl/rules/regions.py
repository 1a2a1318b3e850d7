"""Drawing values from where a condition holds: at its edge, across the data's range, and well past it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

import numpy as np

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames import Domain, Door, Field, Frame
from lightning_dfdl.frames.cells import DAY, FLAGS
from lightning_dfdl.frames.column import Bools, Cells, Floats, Ints, objects
from lightning_dfdl.frames.frame import Records
from lightning_dfdl.rules.draws import Draws
from lightning_dfdl.rules.generators import Domains, Edit, other_than
from lightning_dfdl.rules.matchers import And, Between, Condition, Missing, Not, OneOf, Region
from lightning_dfdl.rules.matchers.base import Branch

ZONES = 3  # the edge, the data's range, and past it
_NEAR, _FAR = 0.2, 2.0  # how far from a lone bound a value may land, as a share of the bound or of the data's range
_TRIES = 8
_MOST_CATEGORIES = 1000


def _passing(cells: Cells, field: Field, leaves: Sequence[Condition], frame: Frame) -> Cells:
    """Return the cells that meet every condition which reads only their field."""
    own = And(tuple(leaf for leaf in leaves if leaf.fields == (field,)))
    door = Door(frame.door.uses, frame.door.otherwise, {field: "cell"})
    try:
        return cells[own.truth(Records([{"cell": cell} for cell in cells], door))] if len(cells) else cells
    except RuleError:  # a word among the numbers of a range
        return (
            np.concatenate([_passing(one, field, leaves, frame) for one in cells[:, None]])
            if len(cells) > 1
            else cells[:0]
        )


def is_empty(branch: Branch, frame: Frame) -> bool:
    """Return whether no row could meet a branch. True is always proved, from the conditions alone."""
    by_field = defaultdict(list)
    for leaf in branch:
        if len(leaf.fields) == 1 and not frame.type_of(leaf.fields[0]).listed:
            by_field[leaf.fields[0]].append(leaf)
    for field, leaves in by_field.items():
        listed = [leaf.region(frame).values for leaf in leaves if isinstance(leaf, OneOf | Missing)]
        if listed and not len(_passing(objects(listed[0] or ()), field, leaves, frame)):
            return True
        ranges = [leaf.region(frame) for leaf in leaves if isinstance(leaf, Between)]
        for first, second in ((first, second) for first in ranges for second in ranges):
            if first.low > second.high or (first.low == second.high and (first.open_ends[0] or second.open_ends[1])):
                return True
    return any(Not(leaf) in branch for leaf in branch)


def branches_of(when: Condition, frame: Frame) -> list[Branch]:
    """Return the ways in which a bound condition can hold, without those that contradict themselves."""
    found = when.branches()
    return found if len(found) < 2 else [branch for branch in found if not is_empty(branch, frame)] or found[:1]


def closed(regions: Sequence[Region], step: float) -> tuple[Floats, Floats]:
    """Return the least and the greatest value, on a grid of ``step``, that lie in all the regions."""

    def inward(end: Floats, is_open: Bools | bool) -> Floats:
        if not step:
            return np.asarray(end + is_open * np.clip(np.abs(end), 1e-3, 1e300) * 2.0**-20)  # single precision shows it
        steps = end / step
        steps = np.where(np.abs(steps - np.round(steps)) < 1e-9, np.round(steps), steps)
        return np.asarray(np.where(is_open, np.floor(steps) + 1, np.ceil(steps)) * step)

    with np.errstate(invalid="ignore"):
        low = reduce(np.maximum, (inward(np.atleast_1d(own.low), own.open_ends[0]) for own in regions))
        high = reduce(np.minimum, (-inward(-1.0 * np.atleast_1d(own.high), own.open_ends[1]) for own in regions))
    return np.broadcast_arrays(low, high + 0.0)  # type: ignore[return-value]


class _Interval:
    """The three zones of an interval, for all rows or for each."""

    def __init__(self, regions: Sequence[Region], domain: Domain) -> None:
        self._domain, self._kind, points = domain, regions[0].kind, domain.points
        step = domain.step if len(points) else DAY if self._kind != "number" else 1.0
        low, high = closed(regions, step)
        if (low > high).all() and step:  # no whole number, or whole day, lies in it
            low, high = closed(regions, step := 0.0)
        self._step, rising, bounded = step, np.isinf(high), np.isfinite(low) & np.isfinite(high)
        edge = np.nan_to_num(np.where(np.isfinite(low), low, high), posinf=0.0, neginf=0.0)
        least, most = (points[0], points[-1]) if len(points) else (edge, edge)
        size = 365 * DAY if self._kind == "time" else np.abs(edge)
        reach = np.maximum(most - least, size)
        reach = _FAR * np.where(reach > 0, reach, max(step, 1.0))
        top = np.where(rising, np.maximum(edge, most) + reach, high)
        bottom = np.where(np.isinf(low), np.minimum(edge, least) - reach, low)
        if self._kind != "time":  # amounts that are never negative stay so, and shares stay under 1
            bottom = np.where(np.isinf(low) & (least >= 0) & (high >= 0), 0.0, bottom)
            top = np.where(rising & (least >= 0) & (most <= 1) & (low < 1) & (len(points) > 1) & (not step), 1.0, top)
        first, last = (
            np.where(np.isinf(low), np.maximum(bottom, least), low),
            np.where(rising, np.minimum(top, most), high),
        )
        overlap, near = first < last, edge + np.where(rising, 1, -1) * _NEAR * np.where(size > 0, size, reach)
        inside = np.where(
            overlap, [first, last], np.where(bounded, [low, high], np.sort([edge, near.clip(bottom, top)], 0))
        )
        past = np.where(
            rising, [np.minimum(first.clip(min=most), top), top], [bottom, np.maximum(last.clip(max=least), bottom)]
        )
        past = np.where(bounded | (past[0] >= past[1]), [bottom, top], past)
        other_edge = np.where(bounded, high, edge)
        # For each zone, two stretches. Half of the draws across the data's range are values of its own rows.
        self._ends = np.nan_to_num(np.array([[edge, edge], [other_edge, other_edge], inside, inside, past, past]))
        self._rows = np.searchsorted(points, low), np.searchsorted(points, high, side="right")

    def drawn(self, zones: Ints, draws: Draws) -> Cells:
        """Return one cell a row."""
        share, stretches, step = draws.uniform(), 2 * zones + (draws.uniform() < 0.5), self._step
        rows = np.arange(len(zones)) if self._ends.shape[2] > 1 else 0
        start, end = self._ends[stretches, 0, rows], self._ends[stretches, 1, rows]
        values = start + share * (end - start + step)
        values = (
            np.minimum(np.floor((np.ceil(start / step) * step + values - start) / step) * step, end // step * step)
            if step
            else values
        )
        if len(points := self._domain.points):
            first, stop = self._rows
            own = points[np.minimum(first + (share * (stop - first)).astype(np.intp), len(points) - 1)]
            values = np.where((stretches == 3) & (stop > first), own, values)
        return self._domain.cells_at(values, self._kind)


def _made_up(domain: Domain, named: Sequence[object]) -> tuple[object, ...]:
    """Return values for a column of which the data shows none that will do."""
    kind = domain.column.type.kind
    if kind in ("time", "duration"):
        return tuple(domain.cells_at(domain.points[-1] + np.array([DAY])))
    numbers = [float(n) for leaf in named if isinstance(leaf, OneOf) for n in leaf.numbers if math.isfinite(n)]
    if kind == "flag" and domain.column.type.text:
        example = str(domain.values[0]).strip()
        words = list(FLAGS)[1::2] if len(example) < 4 else list(FLAGS)[::2]
        return tuple(
            word.upper() if example.isupper() else word.title() if example.istitle() else word for word in words
        )
    if kind == "number" or (kind == "empty" and (numbers or domain.column.numeric)):
        largest = max([*numbers, *domain.points[-1:].tolist()], default=0)
        return tuple(domain.cells_at(np.array([0.0 if largest == 1 and 0 not in numbers else largest + 1.0])))
    taken = {text.strip().casefold() for leaf in named if isinstance(leaf, OneOf) for text in leaf.texts}
    return ("something else" if "other" in taken else "other",)


class _Setting:
    """How one field of a branch is set."""

    def __init__(self, field: Field, leaves: Sequence[Condition], frame: Frame, domain: Domain) -> None:
        self.field, self.holds, self._domain = field, And(tuple(leaves)), domain
        self._leaves, self.invented = leaves, False
        regions = [leaf.region(frame) for leaf in leaves]
        self.reads_others = any(len(leaf.fields) > 1 for leaf in leaves)
        self.choices: Cells | None = None
        self._interval: _Interval | None = None
        listed = [own.values for own in regions if own.values is not None and not own.from_data]
        if listed:
            self._choose([value for values in listed for value in values], frame)
            cells = domain.column.cells
            self.invented = not len(
                _passing(cells[np.unique(domain.column.categories[1], return_index=True)[1]], field, leaves, frame)
            )
        elif all(own.from_data for own in regions) or any(own.values for own in regions) or _is_flag(domain):
            values = _some(domain.values)
            if not self._choose(values, frame, least=1 + self.reads_others):
                named = [leaf.part for leaf in leaves if isinstance(leaf, Not)]
                spare = [value for own in regions for value in own.values or ()] or _made_up(domain, named)
                self.invented = self._choose([*values, *spare], frame)
        elif not self.reads_others:
            self._interval = _Interval([own for own in regions if own.values is None], domain)

    def _choose(self, values: Sequence[object], frame: Frame, least: int = 1) -> bool:
        cells = self._domain.cells_for(tuple(dict.fromkeys(values)))
        listed = frame.type_of(self.field).listed
        self.choices = _passing(cells, self.field, self._leaves[:1] if listed else self._leaves, frame)
        return len(self.choices) >= least

    def drawn(self, frame: Frame, zones: Ints, draws: Draws) -> Cells:
        """Return a new cell for each row."""
        if self.choices is not None:
            cells = other_than(frame, self.field, self.choices, draws)
            return objects(map(_added, frame.cells(self.field), cells)) if frame.type_of(self.field).listed else cells
        if self._interval is not None:
            return self._interval.drawn(zones, draws)
        regions = [leaf.region(frame) for leaf in self._leaves]
        copied = next((own.copied for own in regions if own.copied is not None), None)
        if copied is not None:
            return copied
        return _Interval([own for own in regions if own.values is None], self._domain).drawn(zones, draws)


def _some(values: Sequence[object]) -> tuple[object, ...]:
    return tuple(values[:: len(values) // _MOST_CATEGORIES + 1])


def _is_flag(domain: Domain) -> bool:
    return domain.column.type.kind == "flag"


def _added(old: object, new: object) -> object:
    """A list of codes gains one. A series of numbers is filled, as a frame does with any single value."""
    codes = isinstance(old, list | tuple | set) and not any(isinstance(item, int | float) for item in old)
    return new if new is None or not codes else old if new in old else type(old)([*old, new])  # type: ignore[call-arg, operator, misc]


def merged(chosen: Bools, new: Cells, old: Cells) -> Cells:
    """Return the new cells in the chosen rows, and the old ones elsewhere."""
    if chosen.all():
        return new
    alike = old.ndim == 1 and (new.dtype.kind == old.dtype.kind or {new.dtype.kind, old.dtype.kind} <= set("iuf"))
    return np.where(chosen, new, old) if alike else np.where(chosen, objects(new), objects(old))


class Plan:
    """How to make any row meet one branch of a condition.

    Attributes:
        possible: Whether there are values to draw from at all.
        fields: Those that it sets.
        invented: Those that get a value which no row of the data has, so that a model may refuse it.
    """

    def __init__(self, branch: Branch, frame: Frame, domains: Domains) -> None:
        by_field, example = defaultdict(list), frame.take(np.arange(min(len(frame), 1)))
        for leaf in branch:
            by_field[leaf.region(example).field].append(leaf)
        self.holds, self.fields = And(branch), tuple(by_field)
        settings = [_Setting(field, leaves, example, domains(field)) for field, leaves in by_field.items()]
        self._settings = sorted(settings, key=lambda setting: setting.reads_others)
        only_read = {field: domains(field) for leaf in branch for field in leaf.fields if field not in by_field}
        self._only_read = {field: own.cells_for(_some(own.values)) for field, own in only_read.items() if own.values}
        self.possible = all(setting.choices is None or len(setting.choices) for setting in settings)
        self.invented = [setting.field for setting in settings if setting.invented]

    def __call__(self, frame: Frame, draws: Draws, zones: Ints | None = None) -> Edit:
        """Set the fields that fail. All are set in a row that meets the branch already, or that is given a zone."""
        if not self.possible:
            return Edit(frame, np.zeros(len(frame), dtype=bool))
        pending = np.ones(len(frame), dtype=bool)
        everything = pending if zones is not None or len(self._settings) == 1 else self.holds.truth(frame)
        for attempt in range(_TRIES):
            zones = (draws.uniform() * ZONES).astype(np.int64) if zones is None or attempt > 1 else zones
            for field, cells in self._only_read.items() if attempt else ():  # one may be empty, or leave no room
                frame = frame.edited(
                    {field: merged(pending, other_than(frame, field, cells, draws), frame.cells(field))}
                )
            for setting in self._settings:
                chosen = pending if attempt or everything.all() else everything | ~setting.holds.truth(frame)
                new = setting.drawn(frame, zones, draws)
                frame = frame.edited({setting.field: merged(chosen, new, frame.cells(setting.field))})
            if not (pending := ~self.holds.truth(frame)).any():
                break
        return Edit(frame, ~pending)
