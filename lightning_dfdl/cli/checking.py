"""What ``dfdl rules check`` prints of rules that could be read."""

import sys
from collections.abc import Iterable, Iterator
from itertools import islice, starmap
from typing import Any

from lightning_dfdl.auditing import coverage
from lightning_dfdl.auditing.contradictions import Contradiction, Contradictions, example_of
from lightning_dfdl.auditing.preview import Sampler
from lightning_dfdl.auditing.undoing import Undoing, undoing_foreseen, undoing_on
from lightning_dfdl.cli.options import warnings_as_notes
from lightning_dfdl.cli.workspace import Data
from lightning_dfdl.errors import RuleError, suggest
from lightning_dfdl.frames import Frame, stacked
from lightning_dfdl.frames.cells import kind_of
from lightning_dfdl.reporting.terminal import print_table, printable
from lightning_dfdl.rules import Between, OneOf, Rule, RuleSet, Satisfy
from lightning_dfdl.rules.files import counterfactuals_in_words, sentence
from lightning_dfdl.rules.hints import weigh_records
from lightning_dfdl.rules.matchers import And, leaves
from lightning_dfdl.rules.rule import LEVELS
from lightning_dfdl.rules.satisfying import can_satisfy

SHOWN = 20  # of each kind of warning
_EXAMINED = 2_000  # rules whose conditions are tried out


def read_back(rules: RuleSet) -> None:
    """Print each rule as a sentence."""
    for rule in rules:
        source = f" ({rule.source})" if rule.source else ""
        said = sentence(rule, regression=rules.compiled.space.regression)
        print(printable(f"{rule.name}: {said}{source}\n    Counterfactuals: {counterfactuals_in_words(rule)}."))


def _warn(messages: Iterable[str], heading: str = "Warning") -> int:
    shown = list(islice(messages, SHOWN + 1))
    for message in [*shown[:SHOWN], *["there are more like these."] * (len(shown) > SHOWN)]:
        print(printable(f"{heading}: {message}"), file=sys.stderr if heading == "Warning" else sys.stdout)
    return len(shown[:SHOWN])


def _outcome(first: Rule, second: Rule) -> str:
    if first.level != second.level:
        winner = min(first, second, key=lambda rule: LEVELS.index(rule.level))
        return f"There {winner.name!r} wins, as a {winner.level}."
    if first.level == "hint":
        return "There the hints vote."
    harm = "Such a row stops training" if first.level == "must" else "Neither wins"
    return f"{harm}: give one an exception under `unless`, or another level."


def _told(found: Contradiction) -> str:
    first, second, count, total, made = found
    among = f"the counterfactuals of {first.name!r} ({count:,} of {total:,})" if made else f"the rows ({count:,})"
    share = f"{count / total:.0%}" if 200 * count > total else "under 1%"
    return f"rules {first.name!r} and {second.name!r} disagree on {share} of {among}. {_outcome(first, second)}"


def _foretold(first: Rule, second: Rule, values: dict[Any, Any] | None) -> str:
    shown = (
        f"{name} is empty" if value is None or value != value else f"{name} = {_short(value)}"
        for name, value in (values or {}).items()
    )
    where = f", such as one with {', '.join(shown)}" if values else ""
    return f"rules {first.name!r} and {second.name!r} disagree on a row that meets both{where}. " + _outcome(
        first, second
    )


def _undone(found: Undoing) -> str:
    direction, bound, field, start, end = found
    return (
        f"rule {bound.name!r} works against the direction {direction.name!r}, as between {field} = {_short(start)} and "
        f"{_short(end)}. Its bound applies on one side only, so a guarded score can step the wrong way there. "
        "Extend it along the direction, or give the direction an exception under `unless`."
    )


def _short(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


@warnings_as_notes()
def check_alone(rules: RuleSet) -> int:
    """Warn of what the rules show without data, and return the number of warnings."""
    ranges = (
        rule
        for rule in islice(rules, _EXAMINED)
        if isinstance(rule.when, And)
        and can_satisfy(rule.when)
        and all(type(leaf) is Between for leaf in leaves(rule.when))
    )
    empty = (rule.name for rule in ranges if example_of(rule.when) is None)
    warnings = _warn(
        f"no values were found for which rule {name!r} applies. Is an `and` meant as `or`?" for name in empty
    )
    warnings += _warn(starmap(_foretold, Contradictions(rules).foreseeable()), "Conflict")
    return warnings + _warn(map(_undone, undoing_foreseen(rules)), "Conflict")


def refuse_the_impossible(rules: RuleSet) -> None:
    """Refuse rules whose own demands exclude each other."""
    if names := [repr(rule.name) for rule in Contradictions(rules).impossible()]:
        raise RuleError(
            f"No answer can meet all that the rule {', '.join(names[:SHOWN])} demands. Is an `and` meant as `or`?"
        )


@warnings_as_notes()
def check_against(rules: RuleSet, data: Data, seed: int) -> tuple[int, int]:
    """Print the rules' coverage of a table, and warn of what it shows. Count the warnings and the refuted rules."""
    frame, numbers = data.frame, data.table.numbers
    targets = data.outcomes.read(rules.compiled.space)["targets"]
    summary = coverage(rules, frame, targets, row_numbers=numbers)
    weighing = None if targets is None else weigh_records(rules, frame, targets, numbers)
    print_table(summary, f"\nShares of {len(frame):,} rows", missing="no data")
    if weighing is not None:
        print_table(weighing.to_frame(), "What the labels say of each rule")
    warnings = _warn(() if weighing is None else weighing.objections())
    warnings += _warn(
        f"rule {rule.name!r} matches no row."
        + " Only its counterfactuals teach it." * isinstance(rule.counterfactual, Satisfy)
        for rule, support in zip(rules, summary["support"], strict=True)
        if not support
    )
    warnings += _warn(_absent_values(rules, frame))
    search = Contradictions(rules)
    warnings += _warn(map(_told, search.on_rows(frame, numbers)), "Conflict")
    sampler = Sampler(rules, frame, numbers, seed)  # it refuses a row on which musts conflict
    found, made = search.on_counterfactuals(sampler)
    warnings += _warn(map(_told, found), "Conflict")
    warnings += _warn(map(_undone, undoing_on(rules, stacked([frame, made]), frame)), "Conflict")
    return warnings, 0 if weighing is None else len(weighing.refuted)


def _absent_values(rules: RuleSet, frame: Frame) -> Iterator[str]:
    """Name each word that a rule looks for in a column, and that no cell holds."""
    for rule, when in zip(rules, rules.compiled.conditions.binding(frame).whens, strict=True):
        for leaf in (leaf for leaf in leaves(when) if isinstance(leaf, OneOf)):
            for value in (text for text in leaf.texts if kind_of(text) == "category"):
                if not OneOf([value], leaf.field).truth(frame).any():
                    column, nearest = frame.name_of(leaf.field), suggest(value, frame.domain(leaf.field).values)
                    yield f"rule {rule.name!r} names {value!r}, which column {column!r} never holds. {nearest}"
