"""One random sheet and table through every door. Rule n turns label n on, and the model turns nothing on."""

import contextlib
import io
import random
import warnings
from unittest import mock

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import torch
import typer
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl import Guard, RuleLoader, RuleSet
from lightning_dfdl.auditing import audit_predictions
from lightning_dfdl.cli.main import app
from tests.doors import world

COMMAND = typer.main.get_command(app)
ROWS, RULES, MUSTS = 12, 5, 2
LABELS = [f"l{number}" for number in range(RULES)]
CONTAINERS = {
    "pandas": lambda table: table,
    "polars": pl.from_pandas,
    "Arrow": pa.Table.from_pandas,
    "records": lambda table: [
        dict(zip(table, row, strict=True)) for row in zip(*(table[name].array for name in table), strict=True)
    ],
}


class Case:
    """``expected`` has a line for each row: the rules that it matches, or for a guard ``None`` if it has no answer."""

    def __init__(self, seed, exportable=False):
        self.draw = draw = random.Random(seed)
        self.tests = [world.condition(draw, exportable) for _ in range(RULES)]
        self.rows = world.rows_of(draw, ROWS)
        self.table = world.table_of(draw, self.rows, exportable)
        self.given = CONTAINERS[draw.choice(list(CONTAINERS))](self.table)
        self.musts = RULES if exportable else MUSTS
        self._write_sheet()
        self.rules = RuleSet.from_file(self.sheet, LABELS, multilabel=True, outputs="probabilities")
        self.matches = [[LABELS[n] for n, test in enumerate(self.tests) if test.truth(row, False)] for row in self.rows]
        lost = [any(world.has_no_answer(test, row) for test in self.tests[: self.musts]) for row in self.rows]
        self.guarded = [None if own else names for own, names in zip(lost, self.matches, strict=True)]
        self.scores = np.full((ROWS, RULES), 0.25)

    def _write_sheet(self):
        """A condition that starts with its one column may go into a decision table's column."""
        as_table, lines = self.draw.random() < 0.5, []
        for number, test in enumerate(self.tests):
            column, _, rest = test.text.partition(" ")
            when = {f"when {column}": rest} if as_table and {column} == test.reads else {"when": test.text}
            level = "must" if number < self.musts else "should"
            lines.append({"name": LABELS[number], **when, "then": LABELS[number], "level": level, "enabled": "yes"})
        lines.append({"name": "off", "when": "age >= 0", "then": "l0", "level": "must", "enabled": "no"})
        sheet = pd.DataFrame(lines)
        self.sheet = "rules.csv"
        sheet.fillna({name: "-" for name in sheet if name.startswith("when ")}).to_csv(self.sheet, index=False)

    def __str__(self):
        return (
            f"{[test.text for test in self.tests]}\n{type(self.given)}\n{self.table.to_string()}\n{self.table.dtypes}"
        )


def training(case):
    """The real rows' matches. A counterfactual that does not meet its rule is listed after them."""
    made_up = list(case.rows)

    def encode(table):
        table = (
            pd.DataFrame(table) if isinstance(table, list) else table if hasattr(table, "iloc") else table.to_pandas()
        )
        columns = {name: table[name].array for name in world.VALUES}
        made_up.extend(
            {name: world.meant(name, own[row]) for name, own in columns.items()} for row in range(len(table))
        )
        return np.arange(len(made_up) - len(table), len(made_up), dtype=np.float32)[:, None]

    rows = TensorDataset(torch.arange(ROWS).float()[:, None], torch.zeros(ROWS, RULES))
    with (
        warnings.catch_warnings(),
        mock.patch("lightning_dfdl.data.sources.check_edits", return_value=()),
    ):  # it is slow
        warnings.filterwarnings("ignore", "(?s).*(matches no|was dropped|were dropped)")
        ((_, made),) = RuleLoader(DataLoader(rows, ROWS), case.rules, records=case.given, encode_batch=encode)
    found = [
        [LABELS[rule] for own, rule in sorted(zip(*made.matches, strict=True)) if own == row] for row in range(ROWS)
    ]
    drawn = [
        (made_up[int(made.batch[0][row])], case.tests[rule]) for row, rule in zip(made.rows, made.rules, strict=True)
    ]
    return found + [
        (test.text, row) for row, test in drawn if not any(test.truth(own, False) for own in world.rounded(row))
    ], case.matches


def auditing(case):
    broken = audit_predictions(case.scores, case.given, case.rules, examples=ROWS).examples
    return [sorted(broken["rule"][broken["row"] == row]) for row in range(ROWS)], case.matches


def _of(decided):
    return [None if decided.abstained[row] else decided.reasons[row] + decided.broken[row] for row in range(ROWS)]


def applying(case):
    return _of(Guard(case.rules, on_failure="abstain").apply(case.scores, case.given)), case.guarded


def wrapping(case):
    return _of(Guard(case.rules, on_failure="abstain").wrap(Flat(), ["x"]).decide(case.given)), case.guarded


def exporting(case):
    served = Guard(case.rules, on_failure="abstain").wrap(Flat(), ["x"])
    served.to_onnx("served.onnx", case.table)
    session = onnxruntime.InferenceSession("served.onnx")
    kinds = {
        "tensor(string)": object,
        "tensor(double)": float,
        "tensor(float)": np.float32,
        "tensor(bool)": bool,
        "tensor(int64)": int,
    }
    feed = {}
    for own in session.get_inputs():
        column, kind = case.table[own.name], kinds[own.type]
        feed[own.name] = (
            np.array(["" if pd.isna(cell) else str(cell) for cell in column], object)
            if kind is object
            else column.astype(kind).to_numpy()
        )
    _, predictions, reasons = session.run(None, feed)
    found = [
        None if on[0] < 0 else np.array(LABELS)[own].tolist() for on, own in zip(predictions, reasons, strict=True)
    ]
    return found, case.guarded


def command_line(case):
    table = case.table.assign(**{f"p_{label}": 0.25 for label in LABELS})
    if (data := case.draw.choice(["data.csv", "data.parquet"])) == "data.csv":
        table.to_csv(data, index=False)
    else:
        table.to_parquet(data)
    words = [
        "guard",
        case.sheet,
        "--data",
        data,
        "--out",
        "out.csv",
        "--abstain",
        "--multilabel",
        "--labels",
        ",".join(LABELS),
    ]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        COMMAND([*words, *(f"--prediction=p_{label}" for label in LABELS)], standalone_mode=False)
    out = pd.read_csv("out.csv", dtype=str, keep_default_na=False)
    said = zip(out["reason"], out["still breaks"], strict=True)
    return [
        None if why.startswith("No decision") else [name for name in LABELS if name in why + more] for why, more in said
    ], case.guarded


class Flat(torch.nn.Module):
    def forward(self, x):
        return x.expand(-1, RULES) * 0 + 0.25


DOORS = [training, auditing, applying, wrapping, command_line]


def disagreements(seed, exported=False):
    """Return what went wrong at each door."""
    case, found = Case(seed, exported), {}
    for door in DOORS + [exporting] * exported:
        try:
            answers, expected = door(case)
        except Exception as error:
            answers, expected = f"{type(error).__name__}: {error}", None
        if answers != expected:
            found[door.__name__] = f"seed {seed}\n{case}\nfound    {answers}\nexpected {expected}"
    return found
