"""Fine-tune a Hugging Face encoder to flag toxic comments, and every comment with a listed curse word."""

import atexit
import math
import tempfile
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import lightning as L
import typer

from lightning_dfdl import DomainFaithfulCallback, Rule, RuleAugmentDataModule, RuleSet, audit, cluster_trainer
from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules import Contains
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.progress import StepBar
from lightning_dfdl.tasks.toxicity import scoring
from lightning_dfdl.tasks.toxicity.comments import LABELS, Comment, held_out, read_comments
from lightning_dfdl.tasks.toxicity.encoder import Classifier, load_tokenizer
from lightning_dfdl.tasks.toxicity.insertion import Insertion
from lightning_dfdl.tasks.toxicity.lexicon import Lexicon
from lightning_dfdl.tasks.toxicity.made_up import made_up, tiny_encoder
from lightning_dfdl.tasks.variants import NAMES, Learner, Problem, Variant, compare, conclude, result_of
from lightning_dfdl.tasks.variants.learner import loader

WHERE = """This recipe needs --data and --lexicon. --quick runs on a made-up sample instead.
  --data     train.csv, or its folder, from https://www.kaggle.com/c/jigsaw-toxic-comment-classification-challenge
             or any table with its columns comment_text, toxic, obscene, threat, insult and identity_hate
  --lexicon  a .txt file with one curse word a line, or a table with the columns text and category"""
KINDS = ("listed word", "held-out word", "harmless word")  # of word, which the test inserts into clean comments
SHOWN = ("AUC", *(f"flagged: {kind}" for kind in (*KINDS, "clean")), "adherence")
ALPHA, BETA = 0.2, 0.0


def comments_of(path: Path, *, test: bool = False) -> list[Comment]:
    comments, left_out = read_comments(path, test=test)
    recipe.say(
        f"{path}: {len(comments):,} comments. Left out: {left_out['empty']:,} empty, {left_out['unscored']:,} unscored."
    )
    return comments


def rules_of(
    words_by_labels: dict[tuple[str, ...], list[str]],
    tokenizer: Any,
    max_length: int,
    into: Container[str] | None = None,
) -> RuleSet:
    """A comment with a listed word is toxic. A counterfactual puts one into a comment: any, or one of ``into``."""
    rules = [
        Rule(" and ".join(labels), Contains(words), labels, Insertion(words, tokenizer, max_length, into))
        for labels, words in words_by_labels.items()
    ]
    return RuleSet(rules, LABELS, multilabel=True)


def problem_of(
    train: list[Comment],
    validation: list[Comment],
    rules: RuleSet,
    model: str,
    tokenizer: Any,
    max_length: int,
    **training: Any,
) -> Problem:
    """Return what ``Learner``, an ordinary LightningModule, needs to fine-tune the encoder."""
    return Problem(
        rules=rules,
        train=train,
        validation=validation,
        encode=partial(tokenizer, padding=True, truncation=True, max_length=max_length, return_tensors="pt"),
        network=partial(Classifier, model, len(tokenizer)),
        score=scoring.validation_score,
        alpha=ALPHA,
        beta=BETA,
        tolerance=0.005,
        **training,
    )


def seeming_harmless(plain: Learner, comments: list[Comment]) -> set[str] | None:
    """Return the texts that a model without rules is sure are harmless, if there are any."""
    harmless = scoring.harmless(plain, [text for text, _ in comments])
    takers = "Only they" if harmless else "So all"
    recipe.say(f"{len(harmless):,} of {len(comments):,} comments surely seem harmless. {takers} get a word inserted.")
    return harmless or None


def exam_of(
    test: list[Comment], lexicon: Lexicon, unlisted: list[str], tokenizer: Any, max_length: int, **probes: Sequence[str]
) -> scoring.Exam:
    """Return the test: the comments as they are, and the clean ones again with each kind of word inserted."""
    listed = [term for term in lexicon.terms if term not in unlisted]
    kinds = zip(KINDS, (listed, unlisted, lexicon.other_words(test)), strict=True)
    insertions = {kind: Insertion(words, tokenizer, max_length) for kind, words in kinds if words}
    return scoring.Exam(test, Contains(lexicon.terms), insertions, probes)


def main(
    data: Annotated[Path | None, typer.Option(help="Jigsaw's train.csv, or a table with its columns.")] = None,
    lexicon: Annotated[Path | None, typer.Option(help="The curse words.")] = None,
    test: Annotated[Path | None, typer.Option(help="Test comments. By default, a tenth of --data.")] = None,
    tie: Annotated[list[str] | None, typer.Option(help="CATEGORY=LABEL: a further label for its words.")] = None,
    hold_out: Annotated[float, typer.Option(help="Share of the lexicon kept out of the rules.", min=0, max=0.9)] = 0.2,
    whole_words: Annotated[bool, typer.Option(help="Give each listed word a token of its own.")] = True,
    model: Annotated[str, typer.Option(help="A Hugging Face name, or a folder.")] = "FacebookAI/roberta-base",
    variants: Annotated[str, typer.Option(help=f"Any of {', '.join(NAMES)}.")] = "baseline,dfdl",
    max_length: Annotated[int, typer.Option(help="Tokens of a comment that the model reads.", min=8)] = 256,
    epochs: Annotated[int, typer.Option(min=1)] = 2,
    batch_size: Annotated[int, typer.Option(help="Comments a device.", min=1)] = 32,
    lr: Annotated[float, typer.Option(help="The peak learning rate.", min=0)] = 2e-5,
    search: recipe.Search = 0,
    seeds: recipe.Seeds = 1,
    out: recipe.Out = Path("runs/toxicity"),
    seed: recipe.Seed = 0,
    accelerator: recipe.Accelerator = "auto",
    devices: recipe.Devices = 1,
    quick: recipe.Quick = False,
) -> None:
    """Fine-tune with and without the rule, and show what it gains and what it costs."""
    names, options = recipe.choose("--variants", variants, NAMES), recipe.trainer_options(accelerator, devices)

    # 1. The data. Some of the lexicon stays out of the rules, to show what a model makes of words that nobody listed.
    if data is not None and lexicon is not None:
        recipe.prepare(out)
        comments, words = comments_of(data), Lexicon.read(lexicon)
    elif quick and data is None and lexicon is None:
        comments, words = made_up(seed)
    else:
        raise SetupError(WHERE)
    ties, model_name = words.read_ties(tie or []), "a tiny encoder, quick run" if quick else model
    comments, tested = (comments, comments_of(test, test=True)) if test else held_out(comments, 0.1, seed)
    if quick:
        atexit.register((scratch := tempfile.TemporaryDirectory()).cleanup)
        comments, tested, model, epochs, lr = comments[:400], tested[:400], tiny_encoder(Path(scratch.name)), 16, 0.004
    train, validation = held_out(comments, 0.1, seed)
    listed, unlisted = words.split(hold_out, seed=0)
    tokenizer = load_tokenizer(model, whole_words=list(listed.terms) if whole_words else [])

    # 2. The rules, and the module's network.
    rules = rules_of(listed.by_labels(ties), tokenizer, max_length)
    steps = epochs * math.ceil(len(train) / (batch_size * devices))
    problem = problem_of(
        train, validation, rules, model, tokenizer, max_length, steps=steps, batch_size=batch_size, lr=lr
    )

    # 3. An ordinary model. cluster_trainer is L.Trainer, safe for several fits in a SLURM job.
    L.seed_everything(seed, verbose=False)
    plain = Learner(problem)
    trainer = cluster_trainer(callbacks=[StepBar("without rules")], **options, **problem.schedule())
    trainer.fit(plain)

    # 4. Counterfactuals teach most where that model sees no harm, so training inserts words only there.
    harmless = seeming_harmless(plain.to(trainer.strategy.root_device), [*train, *validation])
    focused = rules_of(listed.by_labels(ties), tokenizer, max_length, into=harmless)
    exam = exam_of(tested, words, unlisted, tokenizer, max_length)
    title = f"{len(tested):,} test comments of {data or 'a made-up sample'}, {model_name}"
    settings = {"model": model_name, "seed": seed, "epochs": epochs, "lr": lr, "max_length": max_length, "ties": ties}
    if names != ["baseline", "dfdl"] or search or seeds > 1:  # a comparison, in place of the steps below
        problem = replace(problem, rules=focused)
        rows = compare(lambda _: problem, exam, names, range(seed, seed + seeds), search, plain, **options)
        conclude(out, title, rows, [name for name in SHOWN if name in rows[0]], settings)
        return

    # 5. The same module with the plugin. The data module wraps the module's own loaders.
    L.seed_everything(seed, verbose=False)
    guided, callback = Learner(problem), DomainFaithfulCallback(focused, alpha=ALPHA, beta=BETA)
    trainer = cluster_trainer(callbacks=[callback, StepBar("with rules")], **options, **problem.schedule())
    trainer.fit(guided, datamodule=RuleAugmentDataModule(guided, focused, seed=seed))
    if not trainer.is_global_zero:
        return

    # 6. The audit of both, rule by rule, and what the rules gain and cost.
    test_loader = loader(tested, batch_size, plain.collate)
    before = audit(plain, test_loader, rules, forward=Learner.__call__)
    after = audit(guided.to(trainer.strategy.root_device), test_loader, rules, forward=Learner.__call__)
    after.to_html(out / "report.html", before=before, title=title)
    runs = {Variant("baseline"): plain, Variant("dfdl", ALPHA, BETA): guided}
    rows = [result_of(variant, seed, exam(one)) for variant, one in runs.items()]
    conclude(out, title, rows, [name for name in SHOWN if name in rows[0]], settings)


if __name__ == "__main__":
    recipe.run(main)
