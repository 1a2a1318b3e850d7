"""WNUT 2017: teach MiniLM the names of the development file, which it never trains on, and score the test file."""

import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import lightning as L
import numpy as np
import torch
import typer
from torch.utils.data import DataLoader
from transformers import AutoModelForTokenClassification, AutoTokenizer, DataCollatorForTokenClassification

from benchmarks.data import data_folder
from benchmarks.ledger import Ledger
from lightning_dfdl import DomainFaithfulCallback, RuleAugmentDataModule, RuleSet
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.rules import word_list_rules
from lightning_dfdl.tasks import recipe

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
KINDS = ["corporation", "creative-work", "group", "location", "person", "product"]
TAGS = ["O", *(f"{part}-{kind}" for kind in KINDS for part in "BI")]
EPOCHS, BATCH = 4, 16
ORDINARY = 10  # uses outside a name
Words = tuple[str, ...]
Sentence = tuple[list[str], list[str]]
Span = tuple[int, int, str]


def sentences(path: Path) -> list[Sentence]:
    """Read a token and its tag a line. A link becomes one word, and not a dozen pieces."""
    found: list[Sentence] = [([], [])]
    for line in path.read_text(encoding="utf-8").split("\n"):
        word, _, tag = line.rpartition("\t")
        if word:
            found[-1][0].append("http" if word.startswith("http") else word)
            found[-1][1].append(tag.strip())
        elif found[-1][0]:
            found.append(([], []))
    return [sentence for sentence in found if sentence[0]]


def spans(tags: list[str]) -> set[Span]:
    """Return each name's (start, stop, kind), as conlleval reads tags."""
    found: list[Span] = []
    for place, tag in enumerate(tags):
        if tag.startswith("I-") and found and found[-1][1:] == (place, tag[2:]):
            found[-1] = found[-1][0], place + 1, tag[2:]
        elif tag != "O":
            found.append((place, place + 1, tag[2:]))
    return set(found)


def folded(words: list[str]) -> Words:
    """The model is uncased, so the lists are too."""
    return tuple(word.lower() for word in words)


def listed_names(development: list[Sentence], training: list[Sentence]) -> dict[Words, str]:
    """Return the kind of each name, without those that have two, or are ordinary words in training, like "the"."""
    kinds = defaultdict(set)
    for words, tags in development:
        for start, stop, kind in sorted(spans(tags)):
            kinds[folded(words[start:stop])].add(kind)
    ordinary: Counter[Words] = Counter(
        (word.lower(),) for sentence in training for word, tag in zip(*sentence, strict=True) if tag == "O"
    )
    return {name: own.pop() for name, own in kinds.items() if len(own) == 1 and ordinary[name] < ORDINARY}


def thinned(training: list[Sentence]) -> list[Sentence]:
    """Keep every sentence that has a name, and one in five of the others, to halve the time."""
    return [sentence for row, sentence in enumerate(training) if spans(sentence[1]) or row % 5 == 0]


def looked_up(words: list[str], names: dict[Words, str]) -> set[Span]:
    """Return the listed names among some words, the first and longest of any that overlap."""
    found, start, lower = set(), 0, folded(words)
    while start < len(words):
        stop = next((stop for stop in range(len(words), start, -1) if lower[start:stop] in names), None)
        found |= {(start, stop, names[lower[start:stop]])} if stop else set()
        start = stop or start + 1
    return found


def with_listed_names(test: list[Sentence], names: dict[Words, str]) -> Iterator[tuple[list[str], Span]]:
    """Put each listed name in place of a random name of the test file, of any kind."""
    rng = np.random.default_rng(0)
    slots = [(words, span) for words, tags in test for span in sorted(spans(tags))]
    for name, kind in names.items():
        words, (start, stop, _) = slots[rng.integers(len(slots))]
        yield [*words[:start], *name, *words[stop:]], (start, start + len(name), kind)


class Tagger(L.LightningModule):
    """MiniLM with a linear layer a token. Rare words' embeddings need a higher rate than the encoder."""

    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForTokenClassification.from_pretrained(MODEL, num_labels=len(TAGS)).train()

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        return self.model(**batch).loss

    def configure_optimizers(self) -> Any:
        quick = [self.model.get_input_embeddings().weight, *self.model.classifier.parameters()]
        others = [p for p in self.parameters() if all(p is not q for q in quick)]
        groups: list[dict[str, Any]] = [{"params": quick, "lr": 3e-3}, {"params": others}]
        optimizer = torch.optim.AdamW(groups, lr=2e-4, fused=True)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda n: min(10 * (n + 1) / steps, (1 - n / steps) / 0.9)
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def tokenised(tokenizer: Any, words: list[str], tags: list[str]) -> dict[str, Any]:
    """Return a sample, in which only a word's first piece has a tag."""
    encoded = tokenizer(words, is_split_into_words=True)
    owners = encoded.word_ids()
    labels = [-100 if own in (None, owners[n - 1]) else TAGS.index(tags[own]) for n, own in enumerate(owners)]
    return {**encoded, "labels": labels}


class ByLength:
    """Batches of sentences of about one length, in a new order each epoch."""

    def __init__(self, samples: list[dict[str, Any]], seed: int) -> None:
        self._lengths, self._rng = np.array([len(s["labels"]) for s in samples]), np.random.default_rng(seed)

    def __len__(self) -> int:
        return -(-len(self._lengths) // BATCH)

    def __iter__(self) -> Iterator[list[int]]:
        order = np.argsort(self._lengths + 3 * self._rng.random(len(self._lengths)))
        return (order[n * BATCH : (n + 1) * BATCH].tolist() for n in self._rng.permutation(len(self)))


@torch.inference_mode()
def predicted(model: Any, tokenizer: Any, texts: list[list[str]]) -> list[set[Span]]:
    """Return the names that the model finds in each text."""
    found: list[set[Span]] = [set()] * len(texts)
    order = np.argsort([len(ids) for ids in tokenizer(texts, is_split_into_words=True)["input_ids"]])
    for rows in np.array_split(order, -(-len(texts) // 32)):
        encoded = tokenizer([texts[row] for row in rows], is_split_into_words=True, padding=True, return_tensors="pt")
        for place, (row, best) in enumerate(zip(rows, model(**encoded).logits.argmax(dim=2).tolist(), strict=True)):
            firsts = dict(reversed(list(zip(encoded.word_ids(place), best, strict=True))))
            found[row] = spans([TAGS[firsts.get(word, 0)] for word in range(len(texts[row]))])
    return found


def scores(test: list[Sentence], names: dict[Words, str], found: list[set[Span]], hits: list[bool]) -> dict[str, float]:
    """Return, in percent, exact-match figures on the test file, and the share of inserted names that were found."""
    true = [
        (folded(words[span[0] : span[1]]) in names, span in own)
        for (words, tags), own in zip(test, found, strict=True)
        for span in spans(tags)
    ]
    listed, right = np.array(true).T
    return {
        "inserted names": 100 * float(np.mean(hits)),
        "test F1": 200 * float(right.sum()) / (len(right) + sum(map(len, found))),
        "precision": 100 * float(right.sum()) / max(sum(map(len, found)), 1),
        "listed recall": 100 * float(right[listed].mean()),
        "unlisted recall": 100 * float(right[~listed].mean()),
    }


def train(train_set: list[Sentence], names: dict[Words, str], tokenizer: Any, method: str, seed: int) -> Any:
    """Return the trained model."""
    L.seed_everything(seed, verbose=False)
    samples: Any = [tokenised(tokenizer, *sentence) for sentence in train_set]
    module = Tagger()
    data: Any = DataLoader(
        samples, batch_sampler=ByLength(samples, seed), collate_fn=DataCollatorForTokenClassification(tokenizer)
    )
    callbacks = []
    if method != "baseline":
        lists = {kind: [" ".join(name) for name, own in names.items() if own == kind] for kind in KINDS}
        rules = RuleSet(word_list_rules(lists, tokenizer, TAGS), TAGS)
        data = RuleAugmentDataModule(data, rules, target="labels", seed=seed, mix=0.5 * (method == "mix"))
        callbacks = [DomainFaithfulCallback(rules)] if method == "rules" else []
    quiet: dict[str, Any] = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    options = {"use_distributed_sampler": False, "precision": "bf16-mixed", **quiet}
    L.Trainer(max_epochs=EPOCHS, callbacks=list(callbacks), **options).fit(module, data)
    return module.model.eval()


def run(
    train_set: list[Sentence], test: list[Sentence], names: dict[Words, str], method: str, seed: int
) -> list[dict[str, Any]]:
    """Return one model's figures, alone and with the look-up's names in place of any that they overlap."""
    start, tokenizer = time.process_time(), AutoTokenizer.from_pretrained(MODEL)
    inserted = list(with_listed_names(test, names))
    texts = [words for words, _ in (*test, *inserted)]
    found = predicted(train(train_set, names, tokenizer, method, seed), tokenizer, texts)
    lookups = [looked_up(words, names) for words in texts]
    both = [
        listed | {span for span in own if all(span[1] <= start or stop <= span[0] for start, stop, _ in listed)}
        for own, listed in zip(found, lookups, strict=True)
    ]
    versions = {method: found} | ({"look-up": lookups, "baseline + look-up": both} if method == "baseline" else {})
    return [
        {"version": version, "seconds": time.process_time() - start}
        | scores(
            test,
            names,
            own[: len(test)],
            [span in seen for (_, span), seen in zip(inserted, own[len(test) :], strict=True)],
        )
        for version, own in versions.items()
    ]


def main(
    methods: str = "baseline,rules,mix",
    seeds: int = 3,
    tuning: Annotated[
        bool, typer.Option(help="List half the development file's names, and score its other half.")
    ] = False,
) -> None:
    """Run every seed that has not finished, and print the table."""
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*num_workers")
    folder, ledger = data_folder("wnut17") / "wnut17", Ledger("wnut" + "_tuning" * tuning)
    train_set, development, test = (sentences(folder / f"{split}.conll") for split in ("train", "dev", "test"))
    development, test = (development[::2], development[1::2]) if tuning else (development, test)
    names, train_set = listed_names(development, train_set), thinned(train_set)
    for seed in range(100 * tuning, 100 * tuning + seeds):
        for method in methods.split(","):
            ledger.once(partial(run, train_set, test, names, method, seed), method=method, seed=seed)
    columns = ["inserted names", "test F1", "precision", "listed recall", "unlisted recall"]
    table = ledger.frame().groupby("version")[columns].agg(partial(recipe.spread, digits=1))
    print_table(table.reset_index(), f"WNUT 2017, {len(names)} listed names")


if __name__ == "__main__":
    recipe.run(main)
