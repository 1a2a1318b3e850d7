"""The branches of each rule's ``or``, which an audit counts beside the rules themselves."""

from collections.abc import Iterator

from lightning_dfdl.frames import Frame
from lightning_dfdl.rules.files import condition_in_words
from lightning_dfdl.rules.matchers import And, Condition, Contains, Or, Prefix
from lightning_dfdl.rules.predictions import Bools
from lightning_dfdl.rules.regions import branches_of
from lightning_dfdl.rules.ruleset import RuleSet


def _one_by_one(leaf: Condition, positive: bool) -> Condition:
    """Return a list of words or prefixes as an ``or``. Where nothing inserts them, the rows may lack some."""
    if not (positive and isinstance(leaf, Contains | Prefix)):
        return leaf
    listed = leaf.words if isinstance(leaf, Contains) else leaf.prefixes
    return Or(tuple(type(leaf)(text, leaf.field) for text in dict.fromkeys(listed)))


class Branches:
    """Numbers the *entries* of an audit's table: first the rules, and then the branches of those that have several.

    Attributes:
        rules: The rule of each entry.
        words: The condition of each entry, for people.
    """

    def __init__(self, rules: RuleSet, frame: Frame) -> None:
        self._conditions = rules.compiled.conditions
        self.rules, self.words = list(range(len(rules))), [condition_in_words(rule.when) for rule in rules]
        self._entries: dict[int, dict[int, Condition]] = {}
        for rule_index, when in enumerate(self._conditions.binding(frame).whens):
            resampled = rules[rule_index].level == "must" and rules[rule_index].counterfactual is None
            if len(found := branches_of(when.mapped(_one_by_one) if resampled else when, frame)) > 1:
                self._entries[rule_index] = dict(enumerate(map(And, found), len(self.rules)))
                self.rules += [rule_index] * len(found)
                self.words += map(condition_in_words, self._entries[rule_index].values())

    def __iter__(self) -> Iterator[int]:
        """Yield the rules that have several."""
        return iter(self._entries)

    def of_rule(self, rule_index: int) -> list[int]:
        """Return the entries of a rule's branches, if it has several."""
        return list(self._entries.get(rule_index, ()))

    def met(self, rule_index: int, frame: Frame) -> Iterator[tuple[int, Bools]]:
        """Yield each of those entries, with the rows that meet it. A row that it cannot read does not."""
        for entry, branch in self._entries.get(rule_index, {}).items():
            yield entry, self._conditions.readable_truth(rule_index, branch, frame)[0]
