"""Training the predictors under noise."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import lightning as L

from lightning_dfdl.card import SWEEN, Predictor, main_clauses, word_clauses
from lightning_dfdl.smoothing import GaussianNoiseCallback
from lightning_dfdl.tasks.certified_runs import digest, fit, run_name
from lightning_dfdl.tasks.words.data import LENGTH, WordData
from lightning_dfdl.tasks.words.predictors import MLP, AtPosition, batches

_WORDS_PER_BATCH = 500
M = TypeVar("M", bound=L.LightningModule)


@dataclass(frozen=True)
class Workshop:
    """The data, the noise level and the effort that every model of one comparison shares.

    Attributes:
        epochs: Passes over the training words, the same for word and letter networks.
        copies: Noisy copies of each validation word, on which ensembles are fitted.
        options: Arguments of each ``Trainer``.
        out: Where trained models are kept, to be loaded by the next run with the same data and settings.
    """

    data: WordData
    sigma: float
    width: int = 256
    epochs: int = 180
    copies: int = 20
    seed: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)
    out: Path | None = None

    @cached_property
    def _run_name(self) -> str:
        data = digest(*self.data.train, *self.data.val)
        effort = [self.sigma, self.width, self.epochs, self.copies, self.seed]
        return run_name({"words": self.data.words, "data": data, "effort": effort})

    def kept(self, name: str) -> Path | None:
        """Return the file for one model's weights."""
        return self.out and self.out / f"models-{self._run_name}" / f"{name.replace(' ', '-')}.pt"

    def _fit(self, name: str, build: Callable[[], M], data: Any, epochs: int, noise: bool = True, stream: int = 0) -> M:
        L.seed_everything((self.seed * 100 + stream) % 2**32, verbose=False)
        model, callbacks = build(), [GaussianNoiseCallback(self.sigma)] * noise
        fit(model, data, self.kept(name), max_epochs=epochs, callbacks=callbacks, **self.options)
        return model

    def word_network(self, member: int = 0) -> MLP:
        """Train a main predictor. Each ``member`` has its own start, order and noise."""
        images, labels = self.data.train
        build = partial(MLP, images, len(self.data.words), self.width, weight_decay=0.3)
        return self._fit(f"word {member}", build, batches(images, labels, _WORDS_PER_BATCH), self.epochs, stream=member)

    def letter_network(self, name: str = "letters", *, noise: bool = True) -> MLP:
        """Train one network on the training words' letters."""
        images, labels = self.data.train.images.flatten(0, 1), self.data.spelling[self.data.train.labels].flatten()
        build = partial(MLP, images, 26, self.width, weight_decay=0.1)
        return self._fit(name, build, batches(images, labels, LENGTH * _WORDS_PER_BATCH), self.epochs, noise, stream=99)

    def ensemble(self, members: Sequence[MLP]) -> SWEEN:
        """Fit SWEEN's weights on noisy validation words."""
        loader = batches(*self.data.val, _WORDS_PER_BATCH)
        return self._fit(f"SWEEN of {len(members)}", partial(SWEEN, members), loader, self.copies)

    def predictors(self, word: MLP, letters: MLP) -> list[Predictor]:
        """Name the main predictor's outputs, and the letter network's at each position."""
        names = (main_clauses(self.data.words) + word_clauses(self.data.words, implied=[1], implying=[])).predicates
        words = len(self.data.words)
        by_position = [
            Predictor(AtPosition(letters, position), names[words + 26 * position :][:26], "softmax")
            for position in range(LENGTH)
        ]
        return [Predictor(word, names[:words], "softmax"), *by_position]
