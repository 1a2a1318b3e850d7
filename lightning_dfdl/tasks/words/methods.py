"""The reasoners to compare on words, and how each gets its weights."""

from dataclasses import dataclass

from lightning_dfdl.card import ClauseSet, main_clauses, word_clauses

MAIN, LETTER_NETWORK = "main predictor", "letter network"


@dataclass(frozen=True)
class Method:
    """One reasoner.

    Attributes:
        fit: ``"pseudo"`` for pseudo-data, ``"real"`` for noisy validation outputs, ``"none"`` to leave weights at 1.
        unreliable: Two of the five positions are read by a network that never saw noise.
    """

    implied: tuple[int, ...] = (1, 2)
    implying: tuple[int, ...] = (3, 4)
    cost: str = "linear"
    fit: str = "pseudo"
    relax: str | None = None
    unreliable: bool = False

    def clauses(self, words: tuple[str, ...]) -> ClauseSet:
        """Return the main predictor's clauses and this method's knowledge."""
        knowledge = word_clauses(words, implied=self.implied, implying=self.implying)
        return (main_clauses(words) + knowledge).replace(cost=self.cost)


METHODS = {
    "all weights 1": Method(fit="none"),
    "pseudo-trained": Method(),
    "fitted on noisy outputs": Method(fit="real"),
    "attr1": Method((1,), ()),
    "attr2": Method((2,), ()),
    "attr12": Method((1, 2), ()),
    "hier3": Method((), (3,)),
    "hier4": Method((), (4,)),
    "hier34": Method((), (3, 4)),
    "relaxed from logic": Method(relax="logic"),
    "relaxed from random": Method(relax="random"),
    "log costs with all weights 1": Method(cost="log", fit="none"),
    "log costs pseudo-trained": Method(cost="log"),
    "log costs fitted on noisy outputs": Method(cost="log", fit="real"),
    "unreliable with all weights 1": Method(fit="none", unreliable=True),
    "unreliable pseudo-trained": Method(unreliable=True),
}
