"""Mutate the cells of format 2 at random. Each sheet must give our own error, or a rule that survives being written."""

import json
import math
import random
import re
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from lightning_dfdl import DFDLError, RuleSet
from lightning_dfdl.cli.starter import HELP
from lightning_dfdl.rules import Satisfy
from lightning_dfdl.rules.files import counterfactuals_in_words, sentence
from lightning_dfdl.rules.matchers import fields_of
from lightning_dfdl.tasks import recipe

LABELS = ["approve", "decline", "review", "kinase", "enzyme", "warfarin", "aspirin", "dose"]
ODD = [
    *"\"'()[]{},;:|*<>=!%-+.\\\n\t\0\u201c\u201d\u2018\uff0c\u00b2\u0663\u200b\ud800\u0130",
    *("1e999", "-inf", "inf", "nan", "1,000", "0", "-1", "9" * 400, "1e-400", "9999-12-31", "0001-01-01", "2024-02-30"),
    *("2024-03-31T10:00Z", '""', "it", "always", "not", "satisfy", "within", "(" * 49, "not " * 49, "true"),
]
VALUES = [None, math.nan, 0, 17.5, -1e308, math.inf, True, "", "own", "40", "2024-03-31", [1, 2], np.float32(3)]


def mutated(column: str, draw: random.Random) -> str:
    def example(kind: str | None = None) -> str:
        return draw.choice([text for name, text, _ in HELP[1:] if kind in (None, name.replace("unless", "when"))])

    kind = column.replace("unless", "when")
    text = draw.choice([" and ", " or ", "; "]).join(example(kind) for _ in range(draw.choice([1, 1, 1, 2])))
    pieces = re.findall(r"\w+|\W", text)
    for _ in range(draw.choice([0, 0, 1, 1, 2, 5])):
        start = draw.randint(0, len(pieces))
        new = [draw.choice(ODD), draw.choice(example().split() or [""]), chr(draw.randrange(0x3000)), ""]
        pieces[start : start + draw.randint(0, 2)] = [draw.choice(new)]
    return "".join(pieces)


def trial(cells: dict[str, str], folder: Path, draw: random.Random) -> str:
    (path := folder / "rules.json").write_text(json.dumps({"version": 2, "rules": [cells]}))
    space: Any = draw.choice([{}, {"multilabel": True}, {"regression": True}])
    try:
        (rule,) = rules = RuleSet.from_file(path, LABELS, **space)
        sentence(rule), counterfactuals_in_words(rule)
        rules.to_file(path)
    except DFDLError:
        return "refused"
    if RuleSet.from_file(path, LABELS, **space).fingerprint != rules.fingerprint:
        raise AssertionError(f"It changed on being written as {path.read_text()}")
    record = {field: draw.choice(VALUES) for field in fields_of(rules.compiled.rules[0].when) or ()}
    try:
        rules.match(record)
        if isinstance(rule.counterfactual, Satisfy):
            rule.counterfactual(record, np.random.default_rng(0))
    except DFDLError:
        return "read, and refused a record"
    return "read"


def main(seconds: float = 600, seed: int = 0) -> None:
    draw, outcomes, start = random.Random(seed), Counter[str](), time.process_time()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        while time.process_time() - start < seconds:
            columns = draw.sample(["when", "when", "unless", "then", "level", "target", "counterfactual"], 2)
            cells = {"then": "decline"} | {column: mutated(column, draw) for column in columns}
            try:
                outcomes[trial(cells, Path(folder), draw)] += 1
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                outcomes[fault := f"FAULT {type(error).__name__} in {place.name}"] += 1
                if outcomes[fault] <= 3:
                    print(ascii((fault, str(error)[:300], cells))[:900], flush=True)
    print(dict(outcomes))
    if any(outcome.startswith("FAULT") for outcome in outcomes):
        raise SystemExit(1)


if __name__ == "__main__":
    recipe.run(main)
