"""From lists of names to rules for a Hugging Face token classifier."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from lightning_dfdl.errors import RuleError, suggest
from lightning_dfdl.rules.gazetteer import AtListedNames, Gazetteer, HasListedName, WordList, words_of
from lightning_dfdl.rules.generators import InsertWord
from lightning_dfdl.rules.matchers import Contains
from lightning_dfdl.rules.name_swapping import SwapNames, Tags
from lightning_dfdl.rules.rule import LEVELS, Rule
from lightning_dfdl.rules.satisfying import Satisfy


def word_list_rules(
    lists: Mapping[str, Iterable[str]],
    tokenizer: Any,
    labels: Sequence[str] | Mapping[int, str],
    *,
    level: Literal["must", "should", "hint"] = "should",
    target: float | None = None,
    source: str = "",
) -> list[Rule]:
    """Return rules that give listed names their tags, for samples that a Hugging Face tokenizer has cut.

    Each list gives a rule for its names' first words, named after the ``B-`` tag, and one for their later words. They
    speak of a word's first piece. All share one generator, which puts listed names in place of a sentence's own.

    Args:
        lists: The names of each kind, such as ``{"location": ["Paris", "New York"]}`` for ``B-location``.
        tokenizer: The fast tokenizer that cut the samples, with ``is_split_into_words=True``.
        labels: The model's tags in order, or its ``config.id2label``. ``"O"`` is no name.
        level: As in ``Rule``.
        target: As in ``Rule``.
        source: As in ``Rule``.

    >>> import pathlib, tempfile, transformers
    >>> words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "in", "new", "york", "##shire", "a"]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = (path := pathlib.Path(folder, "vocab.txt")).write_text("\\n".join(words))
    ...     tokenizer = transformers.BertTokenizerFast(str(path))
    >>> begins, continues = word_list_rules({"place": ["New York"]}, tokenizer, ["O", "B-place", "I-place"])
    >>> continues.where(tokenizer("in New York")).tolist(), begins.when(tokenizer("in New Yorkshire"))
    ([False, False, False, True, False], False)
    """
    arguments = {"level": level, "target": target, "source": source}
    if level not in LEVELS:
        raise RuleError(f"`level` is {level!r}. {suggest(level, LEVELS)}")
    given = [WordList(kind, _texts(kind, names), None, arguments) for kind, names in lists.items()]
    return _rules_of(given, tokenizer, [labels[n] for n in sorted(labels)] if isinstance(labels, Mapping) else labels)


def _rules_of(lists: Sequence[WordList], tokenizer: Any, labels: Sequence[str]) -> list[Rule]:
    tags, gazetteer = Tags(labels), Gazetteer(lists, tokenizer)
    generator, rules = SwapNames(gazetteer, tags, int(min(tokenizer.model_max_length, 1 << 30))), []
    for owner, (kind, _, title, arguments) in enumerate(lists):
        first, later = tags.of_kind(kind)
        for part, tag in ({"all": first} if first == later else {"first": first, "later": later}).items():
            if any(any(words_of(name, part)) for name in gazetteer.names if name.owner == owner):
                when, where = HasListedName(gazetteer, owner, part), AtListedNames(gazetteer, owner, part)
                name = tag if title is None else title + " (later words)" * (part == "later")
                rules.append(Rule(name, when, tag, generator, where=where, **arguments))
    return rules


def kinds_of_tags(labels: Sequence[str]) -> dict[str, list[str]]:
    """Return each kind's tags as a concept, so that a sheet can say ``location`` for ``B-location``."""
    tags = Tags(labels)
    return {kind: list(tags.of_kind(kind)) for kind in tags.kinds if kind not in labels}


def as_word_lists(rules: Sequence[Rule], tokenizer: Any, labels: Sequence[str]) -> list[Rule]:
    """Turn a sheet's rows, each of them ``text contains ...`` and a kind of name, into rules per token."""
    lists, kinds = [], Tags(labels).kinds
    for rule in rules:
        usual = rule.counterfactual is None or type(rule.counterfactual) in (Satisfy, InsertWord)
        if not (type(rule.when) is Contains and isinstance(rule.then, str) and rule.then in kinds and usual):
            raise RuleError(
                f'Rule {rule.name!r} is no word list. With tokenizer=, write `text contains Paris, "New York"` under '
                f"when, a kind such as {kinds[-1]!r} under then, and no counterfactual."
            )
        arguments = {"level": rule.level, "target": rule.target, "source": rule.source, "notes": rule.notes}
        lists.append(WordList(rule.then, rule.when.words, rule.name, arguments))
    return _rules_of(lists, tokenizer, labels)


def _texts(kind: str, names: Iterable[str]) -> list[str]:
    texts = (
        [names]
        if isinstance(names, str)
        else sorted(names, key=str)
        if isinstance(names, set | frozenset)
        else list(names)
    )
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise RuleError(
            f"The list of {kind!r} is empty, or holds a blank or something that is no text. List its names."
        )
    return texts
