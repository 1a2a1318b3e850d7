"""One model that returns every method's logits, so that they are all certified on the same noisy copies."""

from collections.abc import Mapping, Sequence

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_dfdl.card import SWEEN, CARDPipeline
from lightning_dfdl.tasks.words.data import LENGTH, Split

MAIN, LETTER_NETWORK = "main predictor", "letter network"


def letter_output(method: str, position: int) -> str:
    """Name the output that gives one letter of a method's word."""
    return f"{method} letter {position + 1}"


class Contest(nn.Module):
    """The main predictor, its ensembles and the reasoners.

    Args:
        pipelines: Each has a dict of reasoners. Predictors that they share run once.
        ensembles: Their members are the first so many main predictors.
        by_letter: The methods to certify at character level too: their predicted word's letter at each position.
    """

    spelling: Tensor

    def __init__(
        self,
        pipelines: Sequence[CARDPipeline],
        ensembles: Mapping[str, SWEEN],
        spelling: Tensor,
        by_letter: Sequence[str],
    ) -> None:
        super().__init__()
        self.pipelines, self.ensembles = nn.ModuleList(pipelines), nn.ModuleDict(ensembles)
        self._pipelines, self._ensembles, self.by_letter = list(pipelines), dict(ensembles), list(by_letter)
        self.register_buffer("spelling", spelling)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        shared = dict.fromkeys(predictor for pipeline in self._pipelines for predictor in pipeline.predictors)
        confidences = {predictor: predictor(x) for predictor in shared}
        main, *letters = self._pipelines[0].predictors
        outputs, softmax = {MAIN: confidences[main]}, {main.network: confidences[main]}
        for name, ensemble in self._ensembles.items():
            softmax.update({member: member(x).softmax(dim=1) for member in ensemble.members if member not in softmax})
            outputs[name] = ensemble.combine([softmax[member] for member in ensemble.members])
        for pipeline in self._pipelines:
            outputs.update(pipeline.reason(torch.cat([confidences[one] for one in pipeline.predictors], dim=1)))
        for name in self.by_letter:
            spelt = F.one_hot(self.spelling.T, 26).to(x)[:, outputs[name].argmax(dim=1)]
            outputs.update({letter_output(name, position): spelt[position] for position in range(LENGTH)})
        for position, letter in enumerate(letters):
            outputs[letter_output(LETTER_NETWORK, position)] = confidences[letter]
        return outputs

    def examples(self, split: Split) -> list[tuple[Tensor, dict[str, int]]]:
        """Pair each image with a label for each output."""
        names = [MAIN, *self._ensembles, *(name for pipeline in self._pipelines for name in pipeline.names or ())]
        pairs = []
        for image, word in zip(split.images, split.labels.tolist(), strict=True):
            letters = {
                letter_output(name, position): letter
                for name in (*self.by_letter, LETTER_NETWORK)
                for position, letter in enumerate(self.spelling[word].tolist())
            }
            pairs.append((image, {**dict.fromkeys(names, word), **letters}))
        return pairs


def by_level(table: pd.DataFrame) -> pd.DataFrame:
    """Sort a table of outputs into word level and character level, the mean over the five positions."""
    method = table["model"].str.replace(r" letter \d$", "", regex=True)
    level = (method == table["model"]).map({True: "word", False: "character"})
    return table.drop(columns="model").groupby([level.rename("level"), method], sort=False).mean().reset_index()
