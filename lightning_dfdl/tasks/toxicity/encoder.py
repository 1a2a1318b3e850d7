"""A Hugging Face encoder with five outputs."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lightning_dfdl.errors import SetupError, require
from lightning_dfdl.tasks.toxicity.comments import LABELS
from lightning_dfdl.tasks.variants import Batch


def _loaded(kind: str, name: str, **options: Any) -> Any:
    transformers = require("transformers", "text")
    transformers.logging.set_verbosity_error()  # that the new classifier has no weights yet is no news
    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, kind).from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise SetupError(
            f"Cannot load the model {name!r}: {str(error).splitlines()[0]} Give a Hugging Face name, or a folder."
        ) from error


def load_tokenizer(name: str, whole_words: Sequence[str] = ()) -> Any:
    """Return a model's tokenizer, with a new token for each of these words that it would cut into pieces.

    A model that is taught a word in pieces takes the pieces for curses too, and harmless words share them.
    """
    tokenizer, token = _loaded("AutoTokenizer", name), require("transformers", "text").AddedToken
    cut = [word for word in whole_words if len(tokenizer.tokenize(f" {word}")) > 1]
    tokenizer.add_tokens([token(word, single_word=True, lstrip=True, normalized=True) for word in cut])
    return tokenizer


class Classifier(nn.Module):
    """``AutoModelForSequenceClassification``. The variants that have hints add them to every token's embedding."""

    def __init__(self, name: str, tokens: int, hints: int) -> None:
        super().__init__()
        options = {"id2label": dict(enumerate(LABELS)), "problem_type": "multi_label_classification"}
        self.model = _loaded(
            "AutoModelForSequenceClassification", name, ignore_mismatched_sizes=True, **options
        ).float()  # whatever it was stored in
        if tokens > self.model.get_input_embeddings().num_embeddings:
            self.model.resize_token_embeddings(tokens)
        self.hints = nn.Linear(hints, self.model.get_input_embeddings().embedding_dim, bias=False) if hints else None
        if self.hints is not None:
            nn.init.normal_(self.hints.weight, std=0.02)

    def forward(self, batch: Batch) -> Tensor:
        inputs = {key: value for key, value in batch.items() if key not in ("labels", "hints", "wanted")}
        if self.hints is not None:
            embedded = self.model.get_input_embeddings()(inputs.pop("input_ids"))
            inputs["inputs_embeds"] = embedded + self.hints(batch["hints"])[:, None]
        logits: Tensor = self.model(**inputs).logits
        return logits
