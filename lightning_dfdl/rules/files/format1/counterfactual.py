"""The ``counterfactual`` cell, read and written: ``verb``, or ``verb: values``, or ``verb field: values``."""

import re
from typing import Any

from lightning_dfdl.errors import RuleError, suggest
from lightning_dfdl.rules.files import words
from lightning_dfdl.rules.files.format1.when import field_text, parse_field
from lightning_dfdl.rules.files.generators import VERBS, listed_values, make_generator
from lightning_dfdl.rules.generators import InsertWord, Perturb, SetField, SwapWithin


def parse_generator(text: str, matcher: Any, *, decimal_comma: bool) -> Any:
    """Return a generator. The field and the values default to those of the rule's matcher."""
    found = re.fullmatch(r"([^\s:=]*)\s*(.*)", text, re.DOTALL)
    assert found is not None
    verb, rest = found[1].casefold(), found[2]
    if not text or (verb == "resample" and not rest):
        return None
    if verb not in VERBS[1:]:
        raise RuleError(f"{text!r} is no way to make a counterfactual. {suggest(verb, VERBS)}")
    named, *pieces = words.split(rest, "[:=]")
    if named and not pieces:
        raise RuleError(f"Put a colon before the values, as in '{verb}: {named}', or '{verb} FIELD: VALUES'.")
    given = rest[len(named) :].strip()[1:].strip()
    if matcher is None:  # the row has that problem already, and the rest cannot be judged without it
        return None
    field = parse_field(named) if named else matcher.field
    own = listed_values(matcher) if field == matcher.field else ()
    return make_generator(verb, field, given, own, decimal_comma=decimal_comma)


def generator_text(generator: Any, matcher: Any) -> str:
    """Return the cell for a generator."""
    if generator is None:
        return ""
    kind = type(generator)
    if kind is Perturb:
        verb, values = "perturb", repr(float(generator.scale))
    elif kind is SwapWithin:
        verb, values = "swap", " / ".join(map(words.joined, generator.groups))
    elif kind is SetField and all(isinstance(value, str | int | float) for value in generator.choices):
        verb, values = "set", words.joined(generator.choices)
    elif kind is InsertWord and generator.within is None:
        verb, values = "insert", words.joined(generator.words)
    else:
        raise RuleError("its counterfactual generator needs code, or a setting that a file has no words for")
    if generator.field != matcher.field:
        if generator.field is None:
            raise RuleError("its counterfactual replaces the whole input, while its matcher reads one field")
        named = (
            words.quoted(generator.field, r"\A\d+\Z|[:=]")
            if isinstance(generator.field, str)
            else field_text(generator.field)
        )
        return f"{verb} {named}: {values}"
    return verb if values == words.joined(listed_values(matcher)) else f"{verb}: {values}"
