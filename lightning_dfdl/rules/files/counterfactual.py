"""The ``counterfactual`` cell, read and written."""

import re
from collections.abc import Sequence
from datetime import date
from typing import Any

from lightning_dfdl.errors import RuleError, suggest
from lightning_dfdl.frames.records import TEXT, Field
from lightning_dfdl.rules.consequences import Consequence, Direction
from lightning_dfdl.rules.files import words
from lightning_dfdl.rules.files.generators import VERBS, listed_values, make_generator
from lightning_dfdl.rules.files.syntax import Word, number_text
from lightning_dfdl.rules.files.when import WhenReader
from lightning_dfdl.rules.files.when_text import WhenWriter, field_text
from lightning_dfdl.rules.generators import InsertWord, Perturb, SetField, SwapWithin
from lightning_dfdl.rules.matchers import And, Contains, Or, fields_of
from lightning_dfdl.rules.satisfying import Satisfy, can_satisfy

_WITHIN = re.compile(r"\bwithin\s+(\d{1,9})\Z", re.IGNORECASE)


def default_generator(when: Any, then: Sequence[Consequence], level: str) -> Satisfy | None:
    """Return what an empty cell means: ``satisfy`` for a must or should on fields, and otherwise ``resample``."""
    if level == "hint" or any(isinstance(part, Direction) for part in then) or not can_satisfy(when):
        return None
    return Satisfy(when)


def _demanded(when: Any) -> list[Any]:
    """Return the plain conditions that are not under a ``not``."""
    return [leaf for part in when.parts for leaf in _demanded(part)] if isinstance(when, And | Or) else [when]


def _own_field(verb: str, when: Any) -> Field:
    """Return the field that a cell means when it names none."""
    fields = fields_of(when) or (None,)
    if len(fields) > 1 and verb in ("insert", "swap"):
        fields = tuple({leaf.field for leaf in _demanded(when) if isinstance(leaf, Contains)}) or fields
    if len(fields) > 1:
        raise RuleError(f"The rule reads several columns. Name the one to change, as in '{verb} {fields[0]}: ...'.")
    return fields[0]


def _own_values(when: Any, field: Field) -> tuple[Any, ...]:
    return tuple(value for leaf in _demanded(when) for value in listed_values(leaf) if field in leaf.fields)


def read_generator(text: str, when: Any, reader: WhenReader, *, decimal_comma: bool) -> Any:
    """Return the generator of a cell that is not empty. The field and the values default to those of ``when``."""
    head = words.split(text, "[:=]")[0]
    given, within = text[len(head) :].strip()[1:].strip(), _WITHIN.search(head)
    verb, *rest = head[: within.start() if within else None].split(maxsplit=1) or [""]
    verb, named = verb.casefold(), "".join(rest).strip()
    if text.casefold() == "resample":
        return None
    if verb == "satisfy" and not named and not within:
        return Satisfy(reader.read(given) if given else when)
    if verb not in VERBS[1:] or (within and verb != "insert"):
        raise RuleError(f"{text[:60]!r} is no way to make a counterfactual. {suggest(verb[:60], [*VERBS, 'satisfy'])}")
    if verb == "set" and re.search(r"(\band\b|[,;])\s*[^\W\d]\w*\s*[:=]", re.sub(words.QUOTED, "", given)):
        raise RuleError("`set` changes one column. For several, write 'satisfy: age = 17 and sex = F'.")
    field = reader.field(Word(named, 0)) if named else _own_field(verb, when)
    if named and not given and field not in (fields_of(when) or ()):
        raise RuleError(
            f"Put a colon before the values, as in '{verb} {named[:60]}: VALUES', or '{verb}: {named[:60]}'."
        )
    made = make_generator(verb, field, given, _own_values(when, field), decimal_comma=decimal_comma)
    return InsertWord(made.words, field, within=int(within[1])) if within else made


def generator_text(generator: Any, when: Any) -> str:
    """Return the cell that states a generator."""
    kind = type(generator)
    if generator is None:
        return "resample"
    if kind is Satisfy:
        return "satisfy" if generator.when == when else f"satisfy: {WhenWriter().text(generator.when)}"
    if kind is Perturb:
        verb, values = "perturb", number_text(generator.scale)
    elif kind is SwapWithin:
        verb, values = "swap", " / ".join(map(words.joined, generator.groups))
    elif kind is SetField and all(isinstance(value, str | int | float | date) for value in generator.choices):
        verb, values = "set", words.joined(generator.choices)
    elif kind is InsertWord:
        verb, values = "insert", words.joined(generator.words)
    else:
        raise RuleError("its counterfactual generator needs code or data")
    field = field_text(generator.field)
    field = f'"{field}"' if field[0] != '"' and (":" in field or "within" in field.casefold()) else field
    within = "" if getattr(generator, "within", None) is None else f" within {generator.within}"
    return f"{verb} {field}{within}: {values}"


def generator_in_words(generator: Any, when: Any) -> str:
    """Return how a generator makes counterfactuals."""
    if generator is None:
        return "other rows that match"
    if isinstance(generator, Satisfy):
        fields = ", ".join(map(str, generator.fields))
        aim = "the rule applies" if generator.when == when else WhenWriter(in_words=True).text(generator.when)
        return f"{fields} set so that {aim}"
    field = (
        "the input" if generator.field is None else f"the {TEXT}" if generator.field == TEXT else str(generator.field)
    )
    if isinstance(generator, Perturb):
        return f"noise of about {generator.scale:g} added to {field}"
    if isinstance(generator, SwapWithin):
        return f"{'; '.join(map(words.joined, generator.groups))} swapped for each other in {field}"
    if isinstance(generator, SetField):
        return f"{field} set to {' or '.join(map(words.quoted, generator.choices))}"
    return f"{' or '.join(map(words.quoted, generator.words))} inserted in {field}"
