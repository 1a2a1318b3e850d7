import pandas as pd
import pytest
import torch

from lightning_dfdl.card import attribute_clauses, hierarchy_clauses, main_clauses, word_clauses
from lightning_dfdl.errors import ClauseError
from lightning_dfdl.tasks.animals.knowledge import Knowledge
from lightning_dfdl.tasks.words.data import OWN_WORDS, read_words


def lines(clauses):
    return list(map(str, clauses.statements))


@pytest.mark.realdata
def test_the_papers_five_clause_counts(real_data):
    counts = {name: len(clauses) for name, clauses in Knowledge.read(real_data / "awa2").clause_sets().items()}
    assert counts == {"main+attrP": 1074, "main+hierP": 106, "main+attrP+hierP": 1124, "main+attrPN+hierPN": 3836}
    words = read_words(real_data / "letters" / "word50_words.txt")
    assert len(main_clauses(words) + word_clauses(words)) == 1600


def test_any_fifty_words_give_1600_clauses_over_180_predicates():
    clauses = main_clauses(OWN_WORDS) + word_clauses(OWN_WORDS)
    assert (len(clauses), len(clauses.predicates), len(clauses.weights)) == (1600, 180, 1550)


@pytest.mark.parametrize("form", [list, torch.tensor, lambda rows: pd.DataFrame(rows[::-1], ["b", "a"], ["p", "q"])])
def test_attributes(form):
    matrix = form([[1, 0], [1, 1]])
    assert lines(attribute_clauses(["a", "b"], ["p", "q"], matrix)) == ["a => p", "b => p", "b => q"]
    assert lines(attribute_clauses(["a", "b"], ["p", "q"], matrix, negative=True))[:2] == ["a => p", "a => not q"]


def test_hierarchy_and_main():
    tree = {"cat": ["manx"], "whale": ["orca"]}
    assert lines(hierarchy_clauses(tree)) == ["leaf.manx => cat", "leaf.orca => whale"]
    assert lines(hierarchy_clauses(tree, negative=True))[1:3] == ["cat => not leaf.orca", "whale => not leaf.manx"]
    assert lines(main_clauses(tree)) == ["cat <=> main.cat", "whale <=> main.whale"]


def test_words():
    clauses = word_clauses(["ab", "bb"], implied=[1], implying=[2], alphabet="ab")
    assert lines(clauses)[:3] == ["ab => letter1.a", "ab => letter2.b", "letter1.a and letter2.b => ab"]
    assert clauses.predicates == ("letter1.a", "letter1.b", "letter2.a", "letter2.b")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: attribute_clauses(["a", "b"], ["p"], [[1, 0]]), r"shape \(1, 2\)"),
        (lambda: attribute_clauses(["a", "b"], ["p"], [[1], [37.5]]), "37.5 for 'b' and 'p'"),
        (lambda: hierarchy_clauses({"a": ["x"], "b": ["x"]}), "'x' 2 times"),
        (lambda: hierarchy_clauses({"a": "manx", "b": ["x"]}), "list of names"),
        (lambda: word_clauses(["apple", "fig"]), "one length"),
        (lambda: word_clauses(["apple", "Lemon"]), "holds 'L'"),
        (lambda: word_clauses(["fig", "nut"]), "no set of 4"),
    ],
)
def test_unfit_knowledge_is_named(build, message):
    with pytest.raises(ClauseError, match=message):
        build()
