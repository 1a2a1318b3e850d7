"""The word-list rule on samples of Jigsaw: every variant on a small encoder, and baseline and DFDL on MiniLM."""

import math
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
from benchmarks.variants import TUNING_SEED, test_once, trained, tuned_once
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.rules import Contains
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.toxicity.comments import LABELS, Comment, held_out
from lightning_dfdl.tasks.toxicity.encoder import load_tokenizer
from lightning_dfdl.tasks.toxicity.lexicon import Lexicon
from lightning_dfdl.tasks.variants import NAMES, Problem, summarize
from lightning_dfdl.tasks.variants.training import BASELINE, Baselines
from recipes.toxicity import KINDS, comments_of, exam_of, problem_of, rules_of, seeming_harmless

MINILM, SMALL = "sentence-transformers/all-MiniLM-L6-v2", Path("runs/benchmarks/small_encoder")
WIDTH, MAX_LENGTH, SHORT, SHORT_ROWS, BATCH_SIZE = 64, 64, 32, 2000, 32
PARTS = {  # the variants, tuning runs and seeds
    "small": (NAMES, 4, 3),
    "untuned": (["baseline", "dfdl"], 0, 3),
    "pieces": (["dfdl"], 0, 3),
    "minilm": (["baseline", "dfdl"], 0, 2),
}
TABLES = (
    ["AUC", *LABELS, "adherence"],
    [*(f"{figure}: {kind}" for kind in KINDS[:2] for figure in ("flagged", "AUC"))],
    [
        f"flagged: {kind}"
        for kind in ("clean", "clean, under no rule", "clean, if guarded", KINDS[2], "harmless profanity")
    ],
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


def short(comments: list[Comment]) -> list[Comment]:
    tokenizer = load_tokenizer(MINILM)
    return [comment for comment in comments if len(tokenizer(comment[0], truncation=True)["input_ids"]) <= SHORT]


def main(
    part: Annotated[
        str, typer.Argument(help="small, untuned, pieces (small without whole words) or minilm.")
    ] = "small",
    variants: Annotated[str, typer.Option(help="Only these of the part's variants.")] = "",
) -> None:
    part = recipe.choose("PART", part, PARTS)[0]
    (names, trials, seeds), folder = PARTS[part], data_folder("jigsaw", "lexicons", "hatecheck")
    names = recipe.choose("--variants", variants or ",".join(names), names)
    train, validation = held_out(comments_of(folder / "jigsaw" / "train_enriched.csv"), 0.15, seed=0)
    if part == "minilm":
        train, validation, model, epochs, lr = short(train)[:SHORT_ROWS], short(validation), MINILM, 2, 2e-4
    else:
        model, epochs, lr = small_encoder(), 3, 0.001
    terms = Lexicon.read(folder / "lexicons" / "ldnoobw_en.txt").terms
    lexicon = Lexicon({term: terms[term] for term in terms if term.isalpha()})  # its phrases are mostly of plain words
    listed, unlisted = lexicon.split(0.2, seed=0)
    tokenizer = load_tokenizer(model, whole_words=[] if part == "pieces" else list(listed.terms))

    tested = comments_of(folder / "jigsaw" / "test_natural.csv")
    cases = pd.read_csv(folder / "hatecheck" / "test_suite_cases.csv")
    profanity = cases["test_case"][cases["functionality"] == "profanity_nh"].str.strip().tolist()
    exam = exam_of(tested, lexicon, unlisted, tokenizer, MAX_LENGTH, **{"harmless profanity": profanity})
    is_listed = Contains(listed.terms)
    labels = pd.DataFrame([labels for text, labels in tested if is_listed(text)], columns=LABELS)
    print(f"Of {len(labels)} test comments with a listed word:", labels.mean().round(2).to_dict())
    print(f"{sum(map(is_listed, profanity))} of {len(profanity)} harmless profanities hold a listed word.")
    print(f"{len(train):,} training rows, {len(listed.terms)} listed words, {len(unlisted)} held out.")

    baselines: Baselines = {}

    @cache
    def problem() -> Problem:
        """The tuning seed's baseline says which comments seem harmless, for every run."""
        rules = partial(rules_of, listed.by_labels([]), tokenizer, MAX_LENGTH)
        training = {"steps": epochs * math.ceil(len(train) / BATCH_SIZE), "batch_size": BATCH_SIZE, "lr": lr}
        first = problem_of(train, validation, rules(), model, tokenizer, MAX_LENGTH, **training)
        plain = trained(first, BASELINE, TUNING_SEED, baselines)
        return replace(first, rules=rules(seeming_harmless(plain, [*train, *validation])))

    tuning, ledger = Ledger(f"toxicity_{part}_tuning"), Ledger(f"toxicity_{part}")
    chosen = tuned_once(tuning, lambda _: problem(), names, trials, baselines)
    for seed in range(seeds):
        test_once(ledger, lambda _: problem(), exam, chosen, seed)
    print(*chosen, sep="\n")
    for columns in TABLES:
        print_table(summarize(ledger.frame(), columns))


if __name__ == "__main__":
    recipe.run(main)
