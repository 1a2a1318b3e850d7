"""A list of curse words, and the labels that its categories are tied to."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lightning_dfdl._files import read_text
from lightning_dfdl.errors import DataError, SetupError, suggest
from lightning_dfdl.tables import Table
from lightning_dfdl.tasks.toxicity.comments import LABELS, Comment

_TERM = ("text", "term", "word")
_WORD = re.compile(r"\b[^\W\d_]{1,15}\b")
_STEM = 4  # letters


@dataclass(frozen=True)
class Lexicon:
    """Each term with its categories, in lower case."""

    terms: Mapping[str, frozenset[str]]

    @classmethod
    def read(cls, path: Path) -> "Lexicon":
        """Read a .txt file with a term on each line, or a table with ``text`` and any columns named ``category...``."""
        terms: dict[str, frozenset[str]] = defaultdict(frozenset)
        if path.suffix.lower() == ".txt":
            rows: Iterable[tuple[str, ...]] = ((line.strip(),) for line in read_text(path).splitlines())
        else:
            table = Table(path, [_TERM])
            names = [name for name in table.columns if name.casefold().startswith("category")]
            rows = zip(table.column(_TERM, str), *(table.column(name, str.casefold) for name in names), strict=True)
            table.check()
        for term, *categories in rows:
            if term:
                terms[term.lower()] |= frozenset(filter(None, categories))
        if not terms:
            raise DataError(f"{path} has no terms. List one on each line.")
        return cls(dict(terms))

    def split(self, share: float, seed: int) -> tuple["Lexicon", list[str]]:
        """Hold out a share of the stems, so that no held-out term begins as a kept one does."""
        stems = sorted({term[:_STEM] for term in self.terms})
        held = set(np.random.default_rng(seed).permutation(stems)[: int(share * len(stems))].tolist())
        kept = {term: categories for term, categories in self.terms.items() if term[:_STEM] not in held}
        return Lexicon(kept), [term for term in self.terms if term not in kept]

    def read_ties(self, ties: Iterable[str]) -> list[tuple[str, str]]:
        """Return each ``CATEGORY=LABEL`` as a pair."""
        known, pairs = sorted(set().union(*self.terms.values())), []
        for tie in ties:
            category, sign, label = (part.strip() for part in tie.casefold().rpartition("="))
            if not sign:
                raise SetupError(f"--tie is {tie!r}. Write CATEGORY=LABEL.")
            for name, kind, choices in ((category, "category of the lexicon", known), (label, "label", LABELS)):
                if name not in choices:
                    raise SetupError(f"--tie names {name!r}, which is no {kind}. {suggest(name, choices)}")
            pairs.append((category, label))
        return pairs

    def by_labels(self, ties: Iterable[tuple[str, str]]) -> dict[tuple[str, ...], list[str]]:
        """Group the terms by the labels that follow from them. ``toxic`` follows from each."""
        groups, ties = defaultdict(list), list(ties)
        for term, categories in self.terms.items():
            tied = {"toxic", *(label for category, label in ties if category in categories)}
            groups[tuple(label for label in LABELS if label in tied)].append(term)
        return dict(groups)

    def other_words(self, comments: Iterable[Comment]) -> list[str]:
        """Return the words of the comments without a label, commonest first, that are not terms."""
        counts = Counter(word for text, labels in comments if not any(labels) for word in _WORD.findall(text.lower()))
        return [word for word, _ in counts.most_common() if word not in self.terms]
