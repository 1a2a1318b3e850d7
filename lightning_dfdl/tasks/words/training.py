"""Training the predictors under noise, and fitting each method's weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import lightning as L
import torch
from torch import Tensor

from lightning_dfdl.card import SWEEN, CARDPipeline, CARDReasoner, ConfidenceModel, Predictor, PseudoDataModule
from lightning_dfdl.smoothing import GaussianNoiseCallback
from lightning_dfdl.tasks.certified_runs import fit
from lightning_dfdl.tasks.words.contest import Contest
from lightning_dfdl.tasks.words.data import LENGTH, WordData
from lightning_dfdl.tasks.words.methods import Method
from lightning_dfdl.tasks.words.predictors import MLP, AtPosition, batches

UNRELIABLE_POSITIONS = (1, 3)
_WORDS_PER_BATCH = 500


@dataclass(frozen=True)
class Workshop:
    """The data, the noise level and the effort that every model of one comparison shares.

    Attributes:
        epochs: Passes over the training words, the same for word and letter networks.
        copies: Noisy copies of each validation word, on which confidences, ensembles and real fits are made.
        options: Arguments of each ``Trainer``.
    """

    data: WordData
    sigma: float
    width: int = 256
    epochs: int = 180
    rows_per_class: int = 10_000
    reasoner_epochs: int = 10
    copies: int = 20
    seed: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)

    def _fit(self, build: Callable[[], Any], data: Any, epochs: int, *, noise: bool = False, stream: int = 0) -> Any:
        L.seed_everything((self.seed * 100 + stream) % 2**32, verbose=False)
        model, callbacks = build(), [GaussianNoiseCallback(self.sigma)] * noise
        fit(model, data, max_epochs=epochs, callbacks=callbacks, **self.options)
        return model

    def word_network(self, member: int = 0) -> MLP:
        """Train a main predictor. Each ``member`` has its own start, order and noise."""
        images, labels = self.data.train
        loader = batches(images, labels, _WORDS_PER_BATCH)
        network: MLP = self._fit(
            lambda: MLP(images, len(self.data.words), self.width, weight_decay=0.3),
            loader,
            self.epochs,
            noise=True,
            stream=member,
        )
        return network

    def letter_network(self, *, reliable: bool = True) -> MLP:
        """Train one network on the training words' letters. An unreliable one trains briefly, and without noise."""
        images, labels = self.data.train.images.flatten(0, 1), self.data.spelling[self.data.train.labels].flatten()
        network: MLP = self._fit(
            lambda: MLP(images, 26, self.width, weight_decay=0.1),
            batches(images, labels, LENGTH * _WORDS_PER_BATCH),
            self.epochs if reliable else max(self.epochs // 10, 1),
            noise=reliable,
            stream=99,
        )
        return network

    def ensemble(self, members: Sequence[MLP]) -> SWEEN:
        """Fit SWEEN's weights on noisy validation words."""
        loader = batches(*self.data.val, _WORDS_PER_BATCH)
        ensemble: SWEEN = self._fit(lambda: SWEEN(members), loader, self.copies, noise=True)
        return ensemble

    def predictors(self, word: MLP, letters: MLP) -> list[Predictor]:
        """Name the main predictor's outputs, and the letter network's at each position."""
        names, words = Method().clauses(self.data.words).predicates, len(self.data.words)
        by_position = [
            Predictor(AtPosition(letters, position), names[words + 26 * position :][:26], "softmax")
            for position in range(LENGTH)
        ]
        return [Predictor(word, names[:words], "softmax"), *by_position]

    def pipeline(self, predictors: Sequence[Predictor], methods: Mapping[str, Method]) -> CARDPipeline:
        """Give each method its weights. Only validation words are looked at."""
        everything = Method().clauses(self.data.words)
        probe = CARDPipeline(predictors, CARDReasoner(everything))
        s, words = probe.noisy_confidences(
            [self.data.val], self.sigma, everything.predicates, copies=self.copies, seed=self.seed
        ).tensors
        confidences = ConfidenceModel.fit(everything.predicates, s, self.data.truth[words], groups=probe.groups)
        reasoners = {name: self._reasoner(method, confidences, (s, words)) for name, method in methods.items()}
        return CARDPipeline(predictors, reasoners)

    def _reasoner(self, method: Method, confidences: ConfidenceModel, real: tuple[Tensor, Tensor]) -> CARDReasoner:
        clauses = method.clauses(self.data.words)
        if method.fit == "none":
            return CARDReasoner(clauses)
        kinds = (self.data.truth, torch.arange(len(self.data.words)))
        data = (
            PseudoDataModule(clauses, confidences, truth=kinds, rows_per_class=self.rows_per_class, seed=self.seed)
            if method.fit == "pseudo"
            else batches(*real, 2048)
        )
        reasoner: CARDReasoner = self._fit(
            lambda: CARDReasoner(clauses, relax=method.relax), data, self.reasoner_epochs
        )
        return reasoner

    def contest(self, methods: Mapping[str, Method], ensembles: Sequence[int], by_letter: Sequence[str]) -> Contest:
        """Train everything that these methods, and SWEENs of these sizes, need."""
        members = [self.word_network(member) for member in range(max(ensembles, default=1))]
        predictors = self.predictors(members[0], self.letter_network())
        pipelines = [self.pipeline(predictors, {name: one for name, one in methods.items() if not one.unreliable})]
        if unreliable := {name: one for name, one in methods.items() if one.unreliable}:
            mixed, spoilt = list(predictors), self.predictors(members[0], self.letter_network(reliable=False))
            for position in UNRELIABLE_POSITIONS:
                mixed[1 + position] = spoilt[1 + position]
            pipelines.append(self.pipeline(mixed, unreliable))
        sweens = {f"SWEEN of {size}": self.ensemble(members[:size]) for size in ensembles}
        return Contest(pipelines, sweens, self.data.spelling, by_letter)
