"""Fine-tune a Hugging Face encoder to flag toxic comments, and every comment with a listed curse word."""

import math
import tempfile
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from lightning_dfdl import Rule, RuleSet
from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules import Contains
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.toxicity import scoring
from lightning_dfdl.tasks.toxicity.comments import LABELS, Comment, held_out, read_comments
from lightning_dfdl.tasks.toxicity.encoder import Classifier, load_tokenizer
from lightning_dfdl.tasks.toxicity.insertion import Insertion
from lightning_dfdl.tasks.toxicity.lexicon import Lexicon
from lightning_dfdl.tasks.toxicity.made_up import made_up, tiny_encoder
from lightning_dfdl.tasks.variants import NAMES, Problem, Variant, compare, conclude, fit

WHERE = """This recipe needs --data and --lexicon. --quick runs on a made-up sample instead.
  --data     train.csv, or its folder, from https://www.kaggle.com/c/jigsaw-toxic-comment-classification-challenge
             or any table with its columns comment_text, toxic, obscene, threat, insult and identity_hate
  --lexicon  a .txt file with one curse word a line, or a table with the columns text and category"""
SHOWN = (
    "AUC",
    "flagged: listed word",
    "flagged: held-out word",
    "flagged: harmless word",
    "flagged: clean",
    "adherence",
)


@dataclass
class Task:
    """A fifth of the lexicon stays out of the rules, to show what the model makes of words that nobody listed."""

    train: list[Comment]
    validation: list[Comment]
    lexicon: Lexicon
    model: str
    max_length: int
    epochs: int
    batch_size: int
    lr: float
    ties: Sequence[tuple[str, str]] = ()
    hold_out: float = 0.2
    whole_words: bool = True

    def __post_init__(self) -> None:
        self.listed, self.unlisted = self.lexicon.split(self.hold_out, seed=0)
        self.tokenizer = load_tokenizer(self.model, whole_words=list(self.listed.terms) if self.whole_words else [])

    def encode(self, texts: list[str]) -> Any:
        return self.tokenizer(texts, padding=True, truncation=True, max_length=self.max_length, return_tensors="pt")

    def rules(self, harmless: Container[str] | None = None) -> RuleSet:
        """A comment with a listed word is toxic. Counterfactuals put one into a comment that seemed harmless."""
        rules = [
            Rule(
                " and ".join(labels),
                Contains(words),
                labels,
                Insertion(words, self.tokenizer, self.max_length, harmless),
            )
            for labels, words in self.listed.by_labels(self.ties).items()
        ]
        return RuleSet(rules, LABELS, multilabel=True)

    def problem(self, seed: int, **options: Any) -> Problem:
        """A model without rules is trained first, to say which comments seem harmless."""
        plain = Problem(
            rules=self.rules(),
            train=self.train,
            validation=self.validation,
            encode=self.encode,
            network=partial(Classifier, self.model, len(self.tokenizer)),
            score=scoring.validation_score,
            steps=self.epochs * math.ceil(len(self.train) / (self.batch_size * options.get("devices", 1))),
            batch_size=self.batch_size,
            lr=self.lr,
            alpha=0.2,
            beta=0.0,
            tolerance=0.005,
        )
        texts = [text for text, _ in (*self.train, *self.validation)]
        harmless = scoring.harmless(fit(plain, Variant("baseline"), seed, **options), texts)
        takers = "Only they" if harmless else "So all"
        recipe.say(f"{len(harmless):,} of {len(texts):,} comments surely seem harmless. {takers} get a word inserted.")
        return replace(plain, rules=self.rules(harmless or None))

    def exam(self, comments: list[Comment], **probes: Sequence[str]) -> scoring.Exam:
        plain = self.lexicon.other_words(comments)
        kinds = {"listed word": list(self.listed.terms), "held-out word": self.unlisted, "harmless word": plain}
        insertions = {kind: Insertion(words, self.tokenizer, self.max_length) for kind, words in kinds.items() if words}
        return scoring.Exam(comments, Contains(self.lexicon.terms), insertions, probes)


def comments_of(path: Path, *, test: bool = False) -> list[Comment]:
    comments, left_out = read_comments(path, test=test)
    recipe.say(
        f"{path}: {len(comments):,} comments. Left out: {left_out['empty']:,} empty, {left_out['unscored']:,} unscored."
    )
    return comments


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
    if data is not None and lexicon is not None:
        recipe.prepare(out)
        comments, words = comments_of(data), Lexicon.read(lexicon)
    elif quick and data is None and lexicon is None:
        comments, words = made_up(seed)
    else:
        raise SetupError(WHERE)
    ties = words.read_ties(tie or [])
    comments, tested = (comments, comments_of(test, test=True)) if test else held_out(comments, 0.1, seed)
    with tempfile.TemporaryDirectory() as scratch:
        if quick:
            comments, tested, model, epochs, lr = comments[:400], tested[:400], tiny_encoder(Path(scratch)), 16, 0.004
        task = Task(
            *held_out(comments, 0.1, seed),
            words,
            model,
            max_length,
            epochs,
            batch_size,
            lr,
            ties,
            hold_out,
            whole_words,
        )
        problem, exam = task.problem(seed, **options), task.exam(tested)
        rows = compare(lambda _: problem, exam, names, range(seed, seed + seeds), search, **options)
    model = "a tiny encoder, quick run" if quick else model
    settings = {"model": model, "seed": seed, "epochs": epochs, "lr": lr, "max_length": max_length, "ties": ties}
    title = f"{len(tested):,} test comments of {data or 'a made-up sample'}, {model}"
    conclude(out, title, rows, [name for name in SHOWN if name in rows[0]], settings)


if __name__ == "__main__":
    recipe.run(main)
