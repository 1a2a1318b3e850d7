"""The reasoners to compare on words, and how each gets its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_dfdl.card import (
    CARDPipeline,
    CARDReasoner,
    ClauseSet,
    ConfidenceModel,
    Predictor,
    PseudoDataModule,
    main_clauses,
    word_clauses,
)
from lightning_dfdl.tasks.words.contest import Contest
from lightning_dfdl.tasks.words.predictors import batches
from lightning_dfdl.tasks.words.training import Workshop

UNRELIABLE_POSITIONS = (1, 3)


@dataclass(frozen=True)
class Method:
    """One reasoner.

    Attributes:
        fit: ``"independent"`` for pseudo-data whose predictors err independently, ``"pseudo"`` for pseudo-data with
            real rows replayed, ``"real"`` for noisy validation outputs, ``"none"`` to leave weights at 1.
        unreliable: Two of the five positions are read by a network that trained briefly, and never saw noise.
    """

    implied: tuple[int, ...] = (1, 2)
    implying: tuple[int, ...] = (3, 4)
    cost: str = "linear"
    fit: str = "independent"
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


@dataclass(frozen=True)
class Comparison(Workshop):
    """Trains all that a comparison of methods needs, with the same effort for each."""

    rows_per_class: int = 10_000
    reasoner_epochs: int = 10

    def pipeline(self, predictors: Sequence[Predictor], methods: Mapping[str, Method]) -> CARDPipeline:
        """Give each method its weights. Only validation words are looked at."""
        everything = Method().clauses(self.data.words)
        probe = CARDPipeline(predictors, CARDReasoner(everything))
        s, words = probe.noisy_confidences(
            [self.data.val], self.sigma, everything.predicates, copies=self.copies, seed=self.seed
        ).tensors
        confidences = ConfidenceModel.fit(everything.predicates, s, self.data.truth[words], groups=probe.groups)
        reasoners = {name: self._reasoner(name, method, confidences, (s, words)) for name, method in methods.items()}
        return CARDPipeline(predictors, reasoners)

    def _reasoner(
        self, name: str, method: Method, confidences: ConfidenceModel, real: tuple[Tensor, Tensor]
    ) -> CARDReasoner:
        clauses = method.clauses(self.data.words)
        if method.fit == "none":
            return CARDReasoner(clauses)
        if method.fit == "independent":
            confidences = replace(confidences, real_rows={})
        kinds = (self.data.truth, torch.arange(len(self.data.words)))
        data = (
            PseudoDataModule(clauses, confidences, truth=kinds, rows_per_class=self.rows_per_class, seed=self.seed)
            if method.fit != "real"
            else batches(*real, 2048)
        )
        reasoner: CARDReasoner = self._fit(
            f"{name} {method.fit}",
            lambda: CARDReasoner(clauses, relax=method.relax),
            data,
            self.reasoner_epochs,
            noise=False,
        )
        return reasoner

    def contest(self, methods: Mapping[str, Method], ensembles: Sequence[int], by_letter: Sequence[str]) -> Contest:
        """Train everything that these methods, and SWEENs of these sizes, need."""
        members = [self.word_network(member) for member in range(max(ensembles, default=1))]
        predictors = self.predictors(members[0], self.letter_network())
        pipelines = [self.pipeline(predictors, {name: one for name, one in methods.items() if not one.unreliable})]
        if unreliable := {name: one for name, one in methods.items() if one.unreliable}:
            hasty = replace(self, epochs=max(self.epochs // 10, 1)).letter_network("unreliable letters", noise=False)
            mixed, spoilt = list(predictors), self.predictors(members[0], hasty)
            for position in UNRELIABLE_POSITIONS:
                mixed[1 + position] = spoilt[1 + position]
            pipelines.append(self.pipeline(mixed, unreliable))
        sweens = {f"SWEEN of {size}": self.ensemble(members[:size]) for size in ensembles}
        return Contest(pipelines, sweens, self.data.spelling, by_letter)
