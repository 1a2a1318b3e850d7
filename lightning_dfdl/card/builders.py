"""Clause sets from the forms that knowledge usually comes in. Join them with ``+``."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lightning_dfdl.card.attributes import truth_value
from lightning_dfdl.card.clause_set import ClauseSet, checked_names
from lightning_dfdl.card.statement import Direction, Literal, Statement
from lightning_dfdl.errors import ClauseError


def main_clauses(classes: Iterable[str]) -> ClauseSet:
    """Return ``cat <=> main.cat`` for each class: the main predictor's part.

    Args:
        classes: Their names, in the order of the labels.

    Example:
        >>> main_clauses(["cat", "whale"]).predicates
        ('main.cat', 'main.whale')
    """
    names = checked_names("classes", classes)
    statements = tuple(Statement(name, Direction.BOTH, (Literal(f"main.{name}"),)) for name in names)
    return ClauseSet(statements, names, tuple(f"main.{name}" for name in names))


def attribute_clauses(
    classes: Iterable[str], attributes: Iterable[str], matrix: Any, *, negative: bool = False
) -> ClauseSet:
    """Return ``cat => furry`` for each 1 of a classes x attributes matrix.

    Args:
        classes: The rows' names.
        attributes: The columns' names.
        matrix: (classes, attributes) of 1 and 0. A value that is not known (None, NaN or ``?``) gives no clause.
        negative: Each 0 gives ``cat => not flippers``.

    Example:
        >>> clauses = attribute_clauses(["cat", "whale"], ["furry", "loud"], [[1, None], [0, 1]], negative=True)
        >>> [str(one) for one in clauses.statements]
        ['cat => furry', 'whale => not furry', 'whale => loud']
    """
    names, predicates = checked_names("classes", classes), checked_names("attributes", attributes)
    if hasattr(matrix, "loc") and set(names) <= set(matrix.index) and set(predicates) <= set(matrix.columns):
        matrix = matrix.loc[list(names), list(predicates)]  # a labelled DataFrame may be in another order
    table = np.asarray(matrix.cpu() if hasattr(matrix, "cpu") else matrix, dtype=object)
    if table.shape != (len(names), len(predicates)):
        raise ClauseError(
            f"The matrix has shape {table.shape}. Give it a row for each of {len(names)} classes "
            f"and a column for each of {len(predicates)} attributes."
        )
    statements = []
    for (row, column), value in np.ndenumerate(table):
        truth = truth_value(value, names[row], predicates[column])
        if truth == 1 or (truth == 0 and negative):
            statements.append(Statement(names[row], Direction.NECESSARY, (Literal(predicates[column], not truth),)))
    return ClauseSet(tuple(statements), names, predicates)


def hierarchy_clauses(children: Mapping[str, Iterable[str]], *, negative: bool = False) -> ClauseSet:
    """Return ``leaf.persian => cat`` for each class and each of its leaves.

    Args:
        children: Each class's leaves.
        negative: Every other class's leaf gives ``cat => not leaf.orca``.

    Example:
        >>> [str(one) for one in hierarchy_clauses({"cat": ["persian"], "whale": ["orca"]}).statements]
        ['leaf.persian => cat', 'leaf.orca => whale']
    """
    own = {name: checked_names(f"The leaves of {name!r}", leaves) for name, leaves in children.items()}
    leaves = checked_names("The hierarchy", itertools.chain.from_iterable(own.values()))
    statements = tuple(
        Statement(name, Direction.SUFFICIENT, (Literal(f"leaf.{leaf}"),))
        if leaf in own[name]
        else Statement(name, Direction.NECESSARY, (Literal(f"leaf.{leaf}", negated=True),))
        for name in own
        for leaf in leaves
        if negative or leaf in own[name]
    )
    return ClauseSet(statements, tuple(own), tuple(f"leaf.{leaf}" for leaf in leaves))


def word_clauses(
    words: Iterable[str],
    *,
    implied: Iterable[int] = (1, 2),
    implying: Iterable[int] = (3, 4),
    alphabet: str = "abcdefghijklmnopqrstuvwxyz",
) -> ClauseSet:
    """Tie words of one length to their letters, with a predicate such as ``letter1.s`` for each position and letter.

    Args:
        words: The classes.
        implied: For each size, a word implies every set of that many of its letters: ``snack => letter1.s``.
        implying: For each size, every set of that many of its letters implies the word.
        alphabet: The letters that each position may hold.

    Example:
        >>> str(word_clauses(["no", "on"], implied=[2], implying=[]).statements[0])
        'no => letter1.n and letter2.o'
    """
    names, letters = checked_names("words", words), checked_names("alphabet", list(alphabet))
    length = len(names[0]) if names else 0
    sizes = [(size, Direction.NECESSARY) for size in implied] + [(size, Direction.SUFFICIENT) for size in implying]
    statements = []
    for word in names:
        if len(word) != length:
            raise ClauseError(
                f"{word!r} has {len(word)} letters and {names[0]!r} has {length}. Pad them to one length."
            )
        if strays := sorted(set(word) - set(letters)):
            raise ClauseError(f"{word!r} holds {strays[0]!r}, which the alphabet lacks. Pass alphabet=.")
        literals = [Literal(f"letter{place}.{letter}") for place, letter in enumerate(word, 1)]
        for size, direction in sizes:
            if size not in range(1, length + 1):
                raise ClauseError(f"A word of {length} letters has no set of {size!r}. Change implied or implying.")
            statements += [Statement(word, direction, body) for body in itertools.combinations(literals, size)]
    predicates = tuple(f"letter{place}.{letter}" for place in range(1, length + 1) for letter in letters)
    return ClauseSet(tuple(statements), names, predicates)
