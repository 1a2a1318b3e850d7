"""The word-list rule on samples of Jigsaw: every variant on a small encoder, and baseline and DFDL on MiniLM."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated

import pandas as pd
import torch
import typer
from transformers import AutoModel, BertConfig, BertModel

from benchmarks.data import data_folder
from benchmarks.ledger import Ledger
from benchmarks.variants import TUNING_SEED, test_once, tuned_once
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.rules import Contains
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.toxicity.comments import LABELS, Comment, held_out
from lightning_dfdl.tasks.toxicity.encoder import load_tokenizer
from lightning_dfdl.tasks.toxicity.lexicon import Lexicon
from lightning_dfdl.tasks.variants import NAMES, summarize
from recipes.toxicity import Task, comments_of

MINILM, SMALL = "sentence-transformers/all-MiniLM-L6-v2", Path("runs/benchmarks/small_encoder")
WIDTH, MAX_LENGTH, SHORT, SHORT_ROWS = 64, 64, 32, 2000
PARTS = {"small": (NAMES, 4, 3), "pieces": (["dfdl"], 0, 3), "minilm": (["baseline", "dfdl"], 0, 2)}  # trials, seeds
KINDS = ("listed word", "held-out word", "harmless word")
TABLES = (
    ["AUC", *LABELS, "adherence"],
    [*(f"{figure}: {kind}" for kind in KINDS[:2] for figure in ("flagged", "AUC"))],
    [f"flagged: {kind}" for kind in ("clean", KINDS[2], "harmless profanity")],
)


def small_encoder() -> str:
    """A one-layer BERT of width 64, whose word vectors start as the first principal components of MiniLM's."""
    if not (SMALL / "tokenizer_config.json").exists():
        torch.manual_seed(0)
        vectors = AutoModel.from_pretrained(MINILM).get_input_embeddings().weight.detach()
        components = torch.pca_lowrank(vectors, WIDTH, niter=8)[0]
        size = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 2 * WIDTH}
        model = BertModel(BertConfig(vocab_size=len(vectors), attention_probs_dropout_prob=0.0, **size))
        model.get_input_embeddings().weight.data.copy_(0.05 * components / components.std())
        model.save_pretrained(SMALL)
        load_tokenizer(MINILM).save_pretrained(SMALL)
    return str(SMALL)


def jigsaw(folder: Path, *, small: bool) -> Task:
    train, validation = held_out(comments_of(folder / "jigsaw" / "train_enriched.csv"), 0.15, seed=0)
    terms = Lexicon.read(folder / "lexicons" / "ldnoobw_en.txt").terms
    lexicon = Lexicon({term: terms[term] for term in terms if term.isalpha()})  # its phrases are mostly of plain words
    if small:
        return Task(train, validation, lexicon, small_encoder(), MAX_LENGTH, epochs=3, batch_size=32, lr=0.001)
    tokenizer = load_tokenizer(MINILM)

    def short(comments: list[Comment]) -> list[Comment]:
        return [comment for comment in comments if len(tokenizer(comment[0], truncation=True)["input_ids"]) <= SHORT]

    return Task(
        short(train)[:SHORT_ROWS], short(validation), lexicon, MINILM, MAX_LENGTH, epochs=2, batch_size=32, lr=2e-4
    )


def main(
    part: Annotated[str, typer.Argument(help="small, pieces (small without whole words) or minilm.")] = "small",
) -> None:
    part = recipe.choose("PART", part, PARTS)[0]
    (names, trials, seeds), folder = PARTS[part], data_folder("jigsaw", "lexicons", "hatecheck")
    task = replace(jigsaw(folder, small=part != "minilm"), whole_words=part != "pieces")
    tested = comments_of(folder / "jigsaw" / "test_natural.csv")
    cases = pd.read_csv(folder / "hatecheck" / "test_suite_cases.csv")
    profanity = cases["test_case"][cases["functionality"] == "profanity_nh"].str.strip().tolist()
    exam, is_listed = task.exam(tested, **{"harmless profanity": profanity}), Contains(task.listed.terms)
    labels = pd.DataFrame([labels for text, labels in tested if is_listed(text)], columns=LABELS)
    print(f"Of {len(labels)} test comments with a listed word:", labels.mean().round(2).to_dict())
    print(f"{sum(map(is_listed, profanity))} of {len(profanity)} harmless profanities hold a listed word.")
    print(f"{len(task.train):,} training rows, {len(task.listed.terms)} listed words, {len(task.unlisted)} held out.")

    problem = cache(partial(task.problem, TUNING_SEED, **recipe.trainer_options("cpu", 1)))
    tuning, ledger = Ledger(f"toxicity_{part}_tuning"), Ledger(f"toxicity_{part}")
    variants = [tuned_once(tuning, lambda _: problem(), name, trials) for name in names]
    for seed in range(seeds):
        test_once(ledger, lambda _: problem(), exam, variants, seed)
    print(*variants, sep="\n")
    for columns in TABLES:
        print_table(summarize(ledger.frame(), columns))


if __name__ == "__main__":
    recipe.run(main)
