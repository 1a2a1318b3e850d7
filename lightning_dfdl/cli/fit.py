"""``dfdl fit``."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lightning_dfdl._files import named_with_digest, replacing
from lightning_dfdl.cli import options
from lightning_dfdl.cli.audit import print_result, print_verdicts
from lightning_dfdl.errors import DataError, require
from lightning_dfdl.reporting.terminal import print_table

if TYPE_CHECKING:
    from lightning_dfdl.cli.workspace import Sheet
    from lightning_dfdl.frames import Frame
    from lightning_dfdl.rules import RuleSet

_TRAINING = "Training"
_HELD_OUT, _VALIDATED, _LEAST_ROWS = 0.2, 0.1, 20
_FILES = ("model.ckpt", "model.onnx", "report.html", "audit.json", "effects.png")


def fit(
    file: options.RuleFile,
    data: Annotated[Path, typer.Option(help="The table to learn from: CSV, TSV, XLSX or Parquet.")],
    target: Annotated[str, typer.Option(help="Its column of true labels or values.")],
    out: Annotated[Path, typer.Option(help="The folder for the checkpoint, the ONNX file and the report.")],
    labels: options.Labels = None,
    drop: Annotated[
        list[str] | None, typer.Option(help="A column not to learn from, such as an ID. Repeatable.")
    ] = None,
    onnx: Annotated[bool, typer.Option(help="Write the ONNX file, which needs the onnx extra.")] = True,
    epochs: Annotated[int, options.grouped(_TRAINING, "The most passes over the rows.", min=1)] = 30,
    seed: Annotated[int, options.grouped(_TRAINING, "Seed of the split and of training.", min=0, max=2**32 - 1)] = 0,
    concept: options.Concepts = None,
    regression: options.Regression = False,
    threshold: options.Threshold = 0.5,
    tab: options.Tab = None,
    missing: options.Missing = None,
    encoding: options.Encoding = None,
) -> None:
    """Train a model whose directions hold for every input, audit it on held-out rows, and export it."""
    import lightning as L
    import numpy as np

    from lightning_dfdl.auditing import audit
    from lightning_dfdl.cli.workspace import Sheet
    from lightning_dfdl.reporting.plots import save
    from lightning_dfdl.tabular import TableModel
    from lightning_dfdl.tabular.stopping import fit_until_best

    checkpoint, exported, report, saved, figure = paths = [out / name for name in _FILES]
    options.refuse_overwriting([file, data], [*paths])
    if onnx:
        require("onnxscript", "onnx")
    sheet = Sheet(file, labels, concept, encoding, tab, False, regression, threshold, None, missing)
    rules, table, target, numbers = _opened(sheet, data, target, drop or [])
    ends = (len(table) * np.cumsum([_HELD_OUT, _VALIDATED])).astype(int)
    rows = list(map(np.sort, np.split(np.random.default_rng(seed).permutation(len(table)), ends)))
    held_out, validated, train = map(table.take, rows)
    with options.warnings_as_notes():
        warnings.filterwarnings("ignore", module="lightning|torch")  # their advice is for a Trainer's owner
        L.seed_everything(seed, verbose=False)
        model = TableModel(rules, train, target)
        print_table(model.plan, f"{len(train):,} rows to train on, and {len(validated):,} to decide when to stop")
        if problems := model.served.abstaining().decide(table).problems:
            raise DataError(f"{data}, row {numbers[min(problems)]}: {problems[min(problems)]}")
        trainer = fit_until_best(model, train, validated, epochs)
        with replacing(checkpoint) as scratch:
            trainer.save_checkpoint(scratch, weights_only=True)
        exported.unlink(missing_ok=True)  # an earlier run's would not be this model
        result = audit(model, held_out, rules, target=target, seed=seed)
        result = replace(result, record={**result.record, **named_with_digest("data", data)})
        result.save(saved)
        result.to_html(report)
        save(model.plot_effects(held_out), figure)
        print_result(result)
        print_verdicts(result)
        if onnx:
            options.note("Exporting, and checking the file against the model.")
            model.to_onnx(exported, table)
    print(f"Wrote {', '.join(path.name for path in paths if path.exists())} in {out}")


def _opened(sheet: "Sheet", data: Path, target: str, drop: list[str]) -> "tuple[RuleSet, Frame, str, list[int]]":
    """Return the rules, the rows that have a label, the target's name among them, and their numbers in the file."""
    import numpy as np

    from lightning_dfdl.cli.workspace import Columns, open_workspace
    from lightning_dfdl.frames import frame_of
    from lightning_dfdl.frames.column import objects

    rules, opened = open_workspace(sheet, data, Columns(label=target, by=drop), bare=False)
    assert opened is not None
    table, frame, outcomes = opened
    table.check_points(set(range(len(table.columns))) - set(outcomes.by))
    answers, target = objects(outcomes.read(rules.compiled.space)["targets"]), table.columns[table.place(target)]
    dropped = {table.columns[place] for place in outcomes.by}
    columns = {name: frame.cells(name) for name in frame.names if name not in dropped}
    known = np.flatnonzero([answer is not None for answer in answers])
    if len(known) < _LEAST_ROWS:
        raise DataError(f"{data} has {len(known)} rows with a {target!r}. Give at least {_LEAST_ROWS}.")
    if len(known) < len(answers):
        options.note(f"{len(answers) - len(known):,} rows have no {target!r}, and are left out.")
    return rules, frame_of(columns | {target: answers}).take(known), target, [table.numbers[row] for row in known]
