"""Which tokens, time steps or pixels of one sample each rule speaks of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

import numpy as np

from lightning_dfdl.errors import RuleError, SetupError
from lightning_dfdl.frames.records import as_array
from lightning_dfdl.rules.compiled import CompiledRules, distinct_rows
from lightning_dfdl.rules.predictions import Bools
from lightning_dfdl.rules.rule import Rule, failure


class Rules(Protocol):
    """A ``RuleSet``, which is built on this module."""

    compiled: CompiledRules

    def __len__(self) -> int: ...
    def __getitem__(self, position: int) -> Rule: ...


Grid = tuple[int, ...]
Standing = Callable[[Sequence[int], str], list[int]]


@dataclass(frozen=True, eq=False)
class Edited:
    """What a generator returns when its edit changes the target, or moves tokens or pixels.

    A generator that needs the row's own target takes it as a third argument: ``fn(record, rng, target)``.

    Args:
        record: The new record.
        target: Its target, in the form of a sample's. By default the row's own, moved as ``positions`` says.
        positions: For each position of the new record, the position of the old one that it came from, or -1 for a
            new one. Pixels are numbered row by row. ``Unchanged`` compares the positions that this pairs up.

    >>> def with_a_greeting(tokens, rng):
    ...     return Edited(["hi", *tokens], positions=[-1, *range(len(tokens))])
    >>> with_a_greeting(["New", "York"], None).positions
    [-1, 0, 1]
    """

    record: Any
    target: Any = None
    _: KW_ONLY
    positions: Any = None


def squeezed(shape: Sequence[int]) -> list[int]:
    """Return a shape without its axes of length 1."""
    return [size for size in shape if size != 1]


def picked_by(rule: Rule, inputs: Any, grid: Grid | None, place: object) -> Bools:
    """Return a rule's mask for one sample's inputs, in the shape of its positions if that is known."""
    if rule.where is None:
        return np.ones(grid or (), dtype=bool)
    try:
        mask: Bools = as_array(rule.where(inputs))
    except Exception as error:
        raise failure(rule, "`where`", place, error) from error
    if mask.dtype != bool and not (mask.dtype.kind in "iuf" and np.isin(mask, (0, 1)).all()):
        raise RuleError(
            f"The `where` of rule {rule.name!r} returned {mask.dtype} values on {place}. "
            "Return True or False for each position."
        )
    if grid is None:
        return mask.astype(bool)
    if squeezed(mask.shape) == squeezed(grid):
        return mask.reshape(grid).astype(bool)
    if mask.ndim == len(grid) > 1 and all(size in (1, whole) for size, whole in zip(mask.shape, grid, strict=True)):
        return np.broadcast_to(mask, grid).astype(bool)
    raise RuleError(
        f"The `where` of rule {rule.name!r} returned shape {mask.shape} on {place}, whose positions have shape {grid}. "
        "Return True or False for each position."
    )


def attention_mask(*holders: Any) -> Bools | None:
    """Return which tokens are no padding, from the first of some samples or inputs that says so."""
    found = (own["attention_mask"] for own in holders if isinstance(own, Mapping) and "attention_mask" in own)
    return next((as_array(mask) != 0 for mask in found), None)


def matches_by_position(rules: Rules, records: Sequence[Any], inputs: Sequence[Any], grid: Grid) -> Bools:
    """Return (rows, *grid, rules): which rules cover each position and stand there. Padding has none.

    ``when`` reads the ``records``, and ``where`` each row's ``inputs``, which are padded as the outputs are.

    Args:
        rules: The rules.
        records: One for each row.
        inputs: One for each row. Often they are the records.
        grid: The shape of a row's positions, such as ``(tokens,)`` or ``(height, width)``.

    >>> from lightning_dfdl.rules import Always, RuleSet
    >>> rules = RuleSet([Rule("seven", Always(), "name", where=lambda x: x == 7)], labels=["O", "name"])
    >>> tokens = np.array([[3, 7, 5]])
    >>> matches_by_position(rules, tokens, tokens, (3,))[..., 0]
    array([[False,  True, False]])
    """
    found = np.zeros((len(records), *grid, len(rules)), dtype=bool)
    for row, (record, own) in enumerate(zip(records, inputs, strict=True)):
        place, attended = f"row {row}", attention_mask(own)
        live = attended if attended is not None and attended.shape == grid else True
        matched = rules.compiled.standing(rules.compiled.matches(record, place), place)
        masks = {number: picked_by(rules[number], own, grid, place) & live for number in matched}
        for number, mask in standing_by_position(rules.compiled, masks, place).items():
            found[row, ..., number] = mask
    return found


def check_whole_rows(rules: Rules, user: str, remedy: str) -> None:
    """Refuse a rule that picks positions, for a ``user`` that reads one answer a row."""
    if rules.compiled.placed:
        name = rules[min(rules.compiled.placed)].name
        raise SetupError(f"Rule {name!r} picks positions with `where`, and {user} reads one answer a row. {remedy}")


def standing_by_position(
    compiled: CompiledRules, masks: Mapping[int, Bools], place: str, standing_at: Standing | None = None
) -> dict[int, Bools]:
    """Return the masks of the rules that one row matches, without the positions at which each yields."""
    if not (compiled.ranked or standing_at) or len(masks) < 2 or compiled.placed.isdisjoint(masks):
        return dict(masks)
    numbers = np.array(sorted(masks))
    grid, table = masks[numbers[0]].shape, np.stack([masks[number].ravel() for number in numbers], axis=1)
    firsts, kinds = distinct_rows(table)
    stands = np.zeros((len(firsts), len(numbers)), dtype=bool)
    for own, first in zip(stands, firsts.tolist(), strict=True):
        own[:] = np.isin(
            numbers,
            (standing_at or compiled.standing_at)(numbers[table[first]].tolist(), f"position {first} of {place}"),
        )
    return {int(number): stands[kinds, column].reshape(grid) for column, number in enumerate(numbers)}


def pair_stands_by_position(
    compiled: CompiledRules,
    number: int,
    covered: Bools,
    before: Mapping[int, Bools],
    after: Mapping[int, Bools],
    place: str,
) -> Bools:
    """Return at which ``covered`` positions a paired rule stands, given the masks that stand on its two inputs."""
    if not (compiled.ranked and covered.any()) or compiled.placed.isdisjoint([number, *before, *after]):
        return covered
    numbers = np.array([number, *before, *after])
    table = np.stack([mask[covered] for mask in (covered, *before.values(), *after.values())], axis=1)
    earlier, (firsts, kinds) = np.arange(len(numbers)) <= len(before), distinct_rows(table)
    sides = [(numbers[on & earlier][1:].tolist(), numbers[on & ~earlier].tolist()) for on in table[firsts]]
    stands = np.zeros_like(covered)
    stands[covered] = np.array([compiled.pair_stands_at(number, *pair, place) for pair in sides])[kinds]
    return stands
