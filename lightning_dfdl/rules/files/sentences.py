"""A rule read back in plain words, so that its author can tell whether it was understood."""

from typing import Any

from lightning_dfdl.rules.files.counterfactual import generator_in_words
from lightning_dfdl.rules.files.syntax import number_text
from lightning_dfdl.rules.files.then import then_text
from lightning_dfdl.rules.files.when_text import WhenWriter, exception_of
from lightning_dfdl.rules.matchers import Always
from lightning_dfdl.rules.rule import MUST_TARGET, Rule, swept


def sentence(rule: Rule, *, regression: bool = False) -> str:
    """Return what a rule of built-ins says.

    >>> from lightning_dfdl.rules import Between, Never
    >>> sentence(Rule("minors", Between(high=18, field="age", include_high=False), Never("approve"), level="must"))
    'If age is under 18, the answer must never be approve.'
    """
    (when, unless), writer = exception_of(rule.when), WhenWriter(in_words=True)
    opening = "on every row" if type(when) is Always else f"if {writer.text(when)}"
    opening += "" if unless is None else f", unless {writer.text(unless)}"
    opening = f"As a rule of thumb, {opening}" if rule.level == "hint" else opening[0].upper() + opening[1:]
    demand = then_text(rule.then, regression=regression, must="must" if rule.level == "must" else "should")
    usual = rule.target is None or (rule.level, rule.target) == ("must", MUST_TARGET)
    aim = "" if usual else f" Training aims at {number_text(rule.target or 0, percent=True)} of the rows."
    return f"{opening}, {demand}.{aim}"


def condition_in_words(when: Any) -> str:
    """Return a condition as a person reads it. A function stands there by its name."""
    return WhenWriter(in_words=True).text(when)


def counterfactuals_in_words(rule: Rule) -> str:
    """Return how a rule of built-ins gets its counterfactuals."""
    direction = swept(rule)
    return (
        f"{direction.field} moved over its range" if direction else generator_in_words(rule.counterfactual, rule.when)
    )
