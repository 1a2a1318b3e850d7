"""The guard's guarantee at scale, and its speed beside PiShield's: ``python -m benchmarks.guard``.

The comparison needs ``pip install --no-deps pishield``.
"""

import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import special

from benchmarks import funcat
from benchmarks.data import data_folder
from lightning_dfdl import Guard
from lightning_dfdl._files import write_text
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.rules import Always, AnyOf, AtLeast, Between, Implies, NotTogether, Rule, RuleSet
from lightning_dfdl.rules.terms import obeyed
from lightning_dfdl.tasks import recipe

ROAD_LABELS, LARGE, TURNS = 41, 1024, 3
CREDIT = RuleSet(
    [
        Rule("minors", Between(high=18, field="AGE", include_high=False), "default", level="must"),
        Rule("late", Between(low=3, field="PAY_0"), AtLeast("default", 0.5), level="must"),
    ],
    ["repay", "default"],
    outputs="logits",
)


def road_rules() -> RuleSet:
    """Read ROAD-R's clauses, which look like ``y_0 or not y_28``."""
    rules: list[Rule] = []
    for line in (data_folder("road_r") / "road_r" / "requirements.txt").read_text().splitlines():
        on = [word for word in line.split(" or ") if not word.startswith("not ")]
        off = [word.removeprefix("not ") for word in line.split(" or ") if word.startswith("not ")]
        then = Implies(off, on) if on and off else AnyOf(on) if on else NotTogether(off)
        rules.append(Rule(f"clause {len(rules) + 1}", Always(), then, level="must"))
    return RuleSet(rules, [f"y_{n}" for n in range(ROAD_LABELS)], multilabel=True, outputs="probabilities")


def credit_rows(rows: int) -> tuple[Any, pd.DataFrame]:
    """Return random logits and records, of which a third match each rule."""
    rng = np.random.default_rng(0)
    records = pd.DataFrame({"AGE": rng.uniform(0, 54, rows), "PAY_0": rng.integers(-2, 6, rows)})
    return rng.normal(0, 3, (rows, 2)).astype(np.float32), records


def violations(rules: RuleSet, scores: Any, matches: Any) -> int:
    """Count the rows that break a rule, as the audit judges them."""
    predicted = rules.compiled.space.predictions(np.asarray(scores, np.float64), logits=rules.outputs == "logits")
    breaks = np.stack([~obeyed(terms, predicted) for terms in rules.compiled.terms], axis=1)
    return int((breaks & matches).any(axis=1).sum())


def guarantee(credit: int, road: int) -> pd.DataFrame:
    """Guard random rows, and count the violations before, after, and after rounding to float16."""
    logits, records = credit_rows(credit)
    uniform = np.random.default_rng(0).random((road, ROAD_LABELS), dtype=np.float32)
    matched, found = np.stack([records["AGE"] < 18, records["PAY_0"] >= 3], axis=1), []
    for name, rules, scores, given, matches in (
        ("credit", CREDIT, logits, records, matched),
        ("road_r", road_rules(), uniform, None, True),
    ):
        decided = Guard(rules).apply(scores, given)
        rounded = np.where(decided.changed[:, None], decided.scores.astype(np.float16), decided.scores)
        found.append(
            (name, len(scores), *(violations(rules, own, matches) for own in (scores, decided.scores, rounded)))
        )
    return pd.DataFrame(found, columns=["rules", "rows", "violations before", "after", "changed rows in float16"])


def shield(labels: int, lines: str) -> Callable[[Any], Any]:
    """Return PiShield's layer for some clauses."""
    from pishield.propositional_requirements.profiler import Profiler
    from pishield.shield_layer import build_shield_layer

    Profiler.disable()  # it is on by default, and would be most of PiShield's time
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        (path := Path(folder, "requirements.txt")).write_text(lines)
        ordering = ",".join(map(str, range(labels)))
        layer = build_shield_layer(labels, str(path), "custom", ordering, requirements_type="propositional")
    return torch.no_grad()(layer)  # type: ignore[no-any-return]


def seconds(way: Callable[[Any], Any], scores: Any, batch: int) -> float:
    """Return the mean processor time of a batch."""
    batches, began = scores[: 32 if batch == 1 else LARGE].split(batch), time.process_time()
    for own in batches:
        way(own)
    return (time.process_time() - began) / len(batches)


def speed() -> pd.DataFrame:
    """Time both in turns, on a trained network's or nearly consistent scores, and on uniform ones."""
    (labels, train), (_, test) = funcat.read("eisen", "train"), funcat.read("eisen", "test")
    tree, road, rng = funcat.hierarchy(labels, outputs="probabilities"), road_rules(), np.random.default_rng(0)
    trained = funcat.logits_of(train, np.resize(test[0], (LARGE, test[0].shape[1])), 1, 20, 0).sigmoid()
    consistent = Guard(road).apply(rng.random((LARGE, ROAD_LABELS))).predictions
    near = special.expit(rng.normal(np.where(consistent, 3, -3), 1.5))
    tree_shield = shield(len(labels), "\n".join(f"y_{p} or not y_{c}" for c, p in funcat.edges(labels)))
    road_shield = shield(ROAD_LABELS, (data_folder("road_r") / "road_r" / "requirements.txt").read_text())
    found = []
    for name, rules, theirs, given in (
        ("hierarchy, trained", tree, tree_shield, trained),
        ("hierarchy, uniform", tree, tree_shield, rng.random(trained.shape)),
        ("road_r, near", road, road_shield, near),
        ("road_r, uniform", road, road_shield, rng.random(near.shape)),
    ):
        guard, scores = Guard(rules), torch.as_tensor(given).float()
        results = guard.apply(scores).scores, theirs(scores)
        flips = [float(((own > 0.5) != (scores > 0.5)).sum() / LARGE) for own in results]
        counts = [violations(rules, own, True) for own in (scores, *results)]
        for batch in (1, LARGE):
            times = np.array([[seconds(way, scores, batch) for way in (guard.apply, theirs)] for _ in range(TURNS)])
            ratios = np.sort(times[:, 1] / times[:, 0])[[TURNS // 2, 0, -1]]
            found.append((name, batch, *1000 * np.median(times, axis=0), *ratios, *flips, *counts))
    columns = ["scores", "batch", "guard ms", "PiShield ms", "times as fast", "least", "most"]
    columns += ["guard flips", "PiShield flips", "broken rows", "after guard", "after PiShield"]
    return pd.DataFrame(found, columns=columns)


def conditions() -> pd.DataFrame:
    """Time the credit rules' two numeric conditions, and all of ``apply``, for each kind of records."""
    (logits, frame), guard, found = credit_rows(LARGE), Guard(CREDIT), []
    for name, records in (("DataFrame", frame), ("list of dicts", frame.to_dict("records"))):
        marks = [time.process_time()]
        for work in (guard.conditions.match, lambda given: guard.apply(logits, given)):
            for _ in range(100):
                work(records)
            marks.append(time.process_time())
        found.append((name, *np.diff(marks) / 100 / LARGE * 1e6))
    return pd.DataFrame(found, columns=["records", "conditions, microseconds a row", "apply, microseconds a row"])


def main(parts: str = "guarantee,conditions,speed", out: Path = Path("runs/guard")) -> None:
    """Run the parts, and save a table for each."""
    ways = {"guarantee": lambda: guarantee(1_000_000, 10_000), "conditions": conditions, "speed": speed}
    for part in recipe.choose("--parts", parts, ways):
        table = ways[part]()
        write_text(out / f"{part}.csv", table.to_csv(index=False))
        print_table(table, part)


if __name__ == "__main__":
    recipe.run(main)
