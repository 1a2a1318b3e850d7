"""The verbs of the ``counterfactual`` cell."""

from collections.abc import Sequence
from typing import Any

from lightning_dfdl.errors import RuleError
from lightning_dfdl.frames.records import Field
from lightning_dfdl.rules.files import words
from lightning_dfdl.rules.generators import InsertWord, Perturb, SetField, SwapWithin
from lightning_dfdl.tables.numbers import parse_number

VERBS = ("resample", "insert", "set", "swap", "perturb")


def listed_values(matcher: Any) -> tuple[Any, ...]:
    """Return the words or codes that a matcher lists."""
    return next((getattr(matcher, name) for name in ("words", "values", "prefixes") if hasattr(matcher, name)), ())


def make_generator(verb: str, field: Field, given: str, own: Sequence[Any], *, decimal_comma: bool) -> Any:
    """Return a verb's generator, with the values that its cell gives, or else the rule's ``own``."""
    if verb == "perturb":
        if not given:
            raise RuleError("It needs the size of the noise, as in 'perturb: 0.5'.")
        return Perturb(parse_number(given, decimal_comma=decimal_comma), field)
    if not given and not own:
        raise RuleError(f"The rule lists no values to {verb}. Add some, as in '{verb}: a, b'.")
    if verb == "swap":
        groups = [words.values(group, decimal_comma=decimal_comma) for group in words.split(given, "/")]
        return SwapWithin(groups if given else [own], field)
    values = words.values(given, decimal_comma=decimal_comma) if given else own
    return InsertWord(values, field) if verb == "insert" else SetField(field, choices=values)
