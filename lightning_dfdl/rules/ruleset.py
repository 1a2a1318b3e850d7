"""A set of rules, checked against the labels of one model."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from lightning_dfdl._files import StrPath, named_with_digest
from lightning_dfdl.errors import DFDLWarning, RuleError, SetupError
from lightning_dfdl.migrations.pickles import rule_set_arguments
from lightning_dfdl.rules.arguments import listed
from lightning_dfdl.rules.compiled import CompiledRules
from lightning_dfdl.rules.consequences import Bound, Consequence
from lightning_dfdl.rules.files import read_rules, write_rules
from lightning_dfdl.rules.fingerprint import digest
from lightning_dfdl.rules.matchers import Always
from lightning_dfdl.rules.rule import Rule, parts
from lightning_dfdl.rules.space import OutputSpace, is_bin
from lightning_dfdl.rules.word_lists import as_word_lists, kinds_of_tags

NOWHERE = ~Always()


class RuleSet:
    """Rules together with the output space that they speak of.

    Args:
        rules: The rules. Their names must differ.
        labels: The model's outputs, in order. A binary model with one logit lists the negative label first.
        concepts: Groups of labels, ``{"steer left": ["left 1", "left 2"]}``. A label in no group is its own concept.
            For regression, give one label and half-open bins, ``{"low": (0.0, 0.5)}``.
        multilabel: Whether each output is an independent yes or no.
        threshold: The probability over which a multi-label output, or the second of two labels, counts as on.
        outputs: Whether the model returns ``"logits"`` or ``"probabilities"``. By default they are logits, unless the
            model is seen to end in a sigmoid or a softmax.
        regression: Whether the labels are numbers. By default a lone one is if it has bins, or if rules read only
            its score.
        missing: Cells that stand for no value in any column, such as ``["?", -999]``, beside the usual ones.

    >>> from lightning_dfdl.rules import Contains
    >>> rules = RuleSet([Rule("prize", Contains("prize"), "spam")], labels=["ham", "spam"])
    >>> rules.match("You won a prize")
    [True]
    """

    def __init__(
        self,
        rules: Iterable[Rule],
        labels: Iterable[str | int],
        concepts: Mapping[str, Any] | None = None,
        *,
        multilabel: bool = False,
        threshold: float = 0.5,
        outputs: Literal["logits", "probabilities"] | None = None,
        regression: bool | None = None,
        missing: Iterable[object] = (),
    ) -> None:
        self._rules = (rules,) if isinstance(rules, Rule) else tuple(rules)
        _check_members(self._rules)
        self.labels = _label_names(labels)
        self.concepts = {str(name): members for name, members in (concepts or {}).items()}
        self.multilabel, self.threshold, self.outputs = multilabel, threshold, outputs or "logits"
        consequences = [part for rule in self._rules for part in parts(rule)]
        guessed = regression is None and not (multilabel or self.concepts) and self.outputs == "logits"
        if guessed and (regression := threshold == 0.5 and reads_a_number(self.labels, consequences)):
            _question_regression(self.labels[0], consequences)
        if (
            regression is False
            and any(map(is_bin, self.concepts.values()))
            and len(self.labels) == 1
            and not multilabel
        ):
            raise RuleError("`concepts` holds a regression's bins, and regression=False. Leave one of them out.")
        space = OutputSpace(
            self.labels,
            self.concepts,
            (name for part in consequences for name in part.names),
            multilabel=multilabel,
            threshold=threshold,
            outputs=outputs,
            regression=bool(regression),
        )
        self.missing = listed(missing, "missing") if isinstance(missing, str | int | float) else tuple(missing)
        self.compiled = CompiledRules(self._rules, space, self.missing)
        self.origin: Mapping[str, str] = {}  # the file that they were read from, for an audit's record

    @classmethod
    def from_file(
        cls,
        path: StrPath,
        labels: Iterable[str | int],
        concepts: Mapping[str, Any] | None = None,
        *,
        multilabel: bool = False,
        threshold: float = 0.5,
        outputs: Literal["logits", "probabilities"] | None = None,
        regression: bool | None = None,
        encoding: str | None = None,
        tokenizer: Any = None,
        missing: Iterable[object] = (),
        sheet: str | None = None,
    ) -> "RuleSet":
        """Read a CSV, TSV, XLSX, YAML or JSON rule file. It runs no code, and its error lists every problem by cell.

        Args:
            path: The file, in either format of docs/rule-files.md.
            labels: The model's outputs, in order. This and the next five arguments are those of ``RuleSet``.
            encoding: That of a text file, such as ``"cp1251"``. By default it has to be Unicode.
            tokenizer: For a Hugging Face token classifier. Each row is then a word list, as in ``word_list_rules``.
            missing: As in ``RuleSet``.
            sheet: The sheet of a workbook, where several hold rules.

        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = (path := pathlib.Path(folder, "rules.csv")).write_text("when,then\\nage < 18,never approve")
        ...     RuleSet.from_file(path, labels=["approve", "decline"]).match({"age": 17})
        [True]
        """
        labels = _label_names(labels)
        known = {**({} if tokenizer is None else kinds_of_tags(labels)), **(concepts or {})}
        found = read_rules(
            path, labels, known, multilabel=multilabel, regression=regression, encoding=encoding, tab=sheet
        )
        for doubt in found.checked():
            warnings.warn(f"{path}, {doubt}", DFDLWarning, stacklevel=2)
        rules = cls(
            found.rules if tokenizer is None else as_word_lists(found.rules, tokenizer, labels),
            labels,
            concepts,
            multilabel=multilabel,
            threshold=threshold,
            outputs=outputs,
            regression=regression,
            missing=missing,
        )
        rules.origin = named_with_digest("sheet", path)
        return rules

    def to_file(self, path: StrPath) -> None:
        """Write the rules. One that needs code is refused by name.

        Args:
            path: Where to write. Its suffix is ``.csv``, ``.tsv``, ``.xlsx``, ``.yaml`` or ``.json``.

        >>> import pathlib, tempfile
        >>> from lightning_dfdl.rules import Missing
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     RuleSet([Rule("r", Missing("age"), "no")], ["no", "yes"]).to_file(path := pathlib.Path(folder, "r.yml"))
        ...     "when: age is empty" in path.read_text()
        True
        """
        write_rules(path, self._rules, regression=self.compiled.space.regression)

    def __getstate__(self) -> dict[str, Any]:
        space = self.compiled.space
        settings = {name: getattr(self, name) for name in ("labels", "concepts", "multilabel", "threshold", "missing")}
        outputs = self.outputs if space.declared else None
        return {"rules": self._rules, **settings, "outputs": outputs, "regression": space.regression}

    def __setstate__(self, state: dict[str, Any]) -> None:
        RuleSet.__init__(self, **rule_set_arguments(state))

    def __len__(self) -> int:
        return len(self._rules)

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules)

    def __getitem__(self, position: int) -> Rule:
        return self._rules[position]

    def __repr__(self) -> str:
        return f"RuleSet({len(self)} rules, {len(self.labels)} labels)"

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that bears on training: the rules without their sources and notes, and the output space."""
        space = [self.labels, self.concepts, self.multilabel, self.threshold, self.outputs]
        return digest(
            [self.compiled.digests, *space, *([] if self.compiled.space.atoms else ["regression"]), *self.missing]
        )

    def match(self, record: Any) -> list[bool]:
        """Return, for each rule in order, whether the record belongs to its input concept."""
        found = set(self.compiled.matches(record))
        return [number in found for number in range(len(self))]


def without(rules: RuleSet, names: Iterable[str]) -> RuleSet:
    """Return the set with some rules matching no row. Every rule keeps its number, and the output space stays."""
    if not (gone := set(names)):
        return rules
    fewer = object.__new__(RuleSet)
    vars(fewer).update({name: value for name, value in vars(rules).items() if name != "fingerprint"})
    fewer._rules = tuple(replace(r, when=NOWHERE, applies_to="matching") if r.name in gone else r for r in rules)
    fewer.compiled = CompiledRules(fewer._rules, rules.compiled.space, rules.missing)
    return fewer


def same_rules(first: RuleSet, second: RuleSet, names: Iterable[str]) -> list[str]:
    """Return those of some names under which two sets hold the same rule, about the same outputs and cells."""
    settings = [(own.labels, own.concepts, own.multilabel, own.threshold, own.missing) for own in (first, second)]
    uses = [own.compiled.conditions.door.uses for own in (first, second)]
    alike = all(uses[0][field].spelt(" Ab") == uses[1][field].spelt(" Ab") for field in uses[0].keys() & uses[1].keys())
    if settings[0] != settings[1] or not alike:
        return []
    return [name for name in names if first.compiled.digests[name] == second.compiled.digests.get(name)]


def check_rules(rules: Any) -> None:
    """Refuse anything but a RuleSet."""
    if not isinstance(rules, RuleSet):
        raise SetupError(f"`rules` is a {type(rules).__name__}. Give RuleSet([...], labels=[...]).")


def reads_a_number(labels: Sequence[str], consequences: Iterable[Consequence]) -> bool:
    """Return whether a lone label without bins is a regression's: rules read its score, and name no decision."""
    given = list(consequences)
    return len(labels) == 1 and any(p.on_scores for p in given) and all(p.on_scores or p.paired for p in given)


def _question_regression(label: str, consequences: Iterable[Consequence]) -> None:
    if any(isinstance(part, Bound) and part.plain and 0 < part.p < 1 for part in consequences):
        warnings.warn(
            f"{label!r} is read as a regression's value, and its bounds look like probabilities. For a classifier, "
            "name both labels, the negative first. For a regression, pass regression=True.",
            DFDLWarning,
            stacklevel=3,
        )


def _label_names(labels: Iterable[str | int]) -> tuple[str, ...]:
    if isinstance(labels, str | set | frozenset):
        raise RuleError(f"`labels` is {labels!r}. Give a list, in the order of the model's outputs.")
    return tuple(map(str, listed(labels, "`labels`")))


def _check_members(rules: Sequence[Rule]) -> None:
    if not rules:
        raise RuleError("There are no rules. Give at least one Rule.")
    for rule in rules:
        if not isinstance(rule, Rule):
            raise RuleError(
                f"`rules` holds {rule!r}. Give Rule objects, unpack a RuleSet with *, or read a file with from_file."
            )
    for name, count in Counter(rule.name for rule in rules).items():
        if count > 1:
            raise RuleError(f"{count} rules are named {name!r}. Give each its own name.")
