"""``dfdl rules init``, ``check`` and ``preview``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from lightning_dfdl.cli import _options as options
from lightning_dfdl.errors import DataError
from lightning_dfdl.reporting.terminal import print_table, printable

app = typer.Typer(help="Start, check and preview a rule file.", no_args_is_help=True, rich_markup_mode=None)

_GUIDE = [
    ["column", "what to write"],
    ["name", "Any name. Rows that share one make one rule, and share out its probability."],
    ["field", "The column of the data that the rule reads. Empty means the input itself, such as the text."],
    ["match", "contains (whole words, any letter case), regex, equals, prefix, in or between."],
    ["value", "What to look for. Put commas between several words or codes. Write a range as 18 to 65."],
    ["then", "A label; or X or Y; or never X; or unchanged, if the counterfactual must not change the answer."],
    ["probability", "How often, such as 0.9 or 90%. Empty means always."],
    ["counterfactual", "How to make new examples: empty (reuse matching rows), insert, set, swap, or perturb: 0.5."],
    ["source", "Where the rule comes from. Every report shows it."],
    ["any other", "Kept as a note."],
]


@app.command()
def init(
    file: Annotated[Path, typer.Argument(help="Where to write. The suffix sets the format.")] = Path("rules.xlsx"),
) -> None:
    """Write a starter workbook, with example rules to replace and a sheet of help."""
    from lightning_dfdl.rules import Contains, InsertWord, Never, Regex, Rule, SwapWithin, Unchanged
    from lightning_dfdl.rules._file.writing import write_rules

    if file.exists():
        raise DataError(f"{file} exists already. Name another file, so that none of your rules are lost.")
    prizes, pronouns = ["prize", "free gift"], ["he", "she"]
    examples = [
        Rule("prize", Contains(prizes), "spam", InsertWord(prizes), source="example: an exact rule"),
        Rule("link", Regex("https?://"), {"spam": 0.9, "ham": 0.1}, source="example: a soft rule"),
        Rule("thanks", Contains("thanks"), Never("spam"), source="example: a forbidden label"),
        Rule("pronoun", Contains(pronouns), Unchanged(), SwapWithin([pronouns]), source="example: a fairness rule"),
    ]
    write_rules(file, examples, {"help": _GUIDE})
    print(printable(f"Wrote {file}. Replace its rules with yours, then check it with `dfdl rules check`."))


@app.command()
def check(
    file: options.RuleFile,
    data: options.Data = None,
    labels: options.Labels = None,
    concept: options.Concepts = None,
    multilabel: options.Multilabel = False,
    text: options.Input = None,
    label: options.Label = None,
    lists: options.Lists = None,
    encoding: options.Encoding = None,
) -> None:
    """List every problem of a rule file by cell. With --data, show each rule's coverage, conflicts and agreement."""
    import pandas as pd

    from lightning_dfdl.auditing import coverage
    from lightning_dfdl.cli._workspace import open_workspace
    from lightning_dfdl.rules._file.counterfactual import generator_text
    from lightning_dfdl.rules._file.when import matcher_cells
    from lightning_dfdl.rules.consequences import describe_all
    from lightning_dfdl.rules.rule import parts

    columns = {"text": text, "label": label, "lists": lists or ()}
    rules, table = open_workspace(
        file, labels, concept, data, columns=columns, encoding=encoding, multilabel=multilabel
    )
    if table is None:
        understood = pd.DataFrame(
            {
                "rule": rule.name,
                "when": " ".join(matcher_cells(rule.when).values()).strip(),
                "then": describe_all(parts(rule)),
                "counterfactual": generator_text(rule.counterfactual, rule.when) or "resample",
                "source": rule.source,
            }
            for rule in rules
        )
        print_table(understood)
    else:
        summary = coverage(
            rules, table.records, table.outcomes(rules.compiled.space)["targets"], row_numbers=table.numbers
        )
        print_table(summary, f"Shares of {len(table.records):,} rows", missing="no data")
        for name in summary["rule"][summary["support"] == 0][:20]:
            options.note(f"Warning: rule {name!r} matches no row.")
    print(f"{len(rules):,} rule{'s' * (len(rules) > 1)}, no problems.")


def _shown(record: Any, other: Any) -> str:
    """Return a record, or of a row of several fields those that differ from the other."""
    if not isinstance(record, dict):
        return str(record)
    differing = {name: value for name, value in record.items() if value != other[name]} or record
    return "; ".join(f"{name}: {value}" for name, value in differing.items())


@app.command()
def preview(
    file: options.RuleFile,
    data: Annotated[Path, typer.Option(help="A table of rows: CSV, TSV, XLSX or Parquet.")],
    count: Annotated[int, typer.Option(help="Examples per rule.", min=1)] = 3,
    labels: options.Labels = None,
    concept: options.Concepts = None,
    multilabel: options.Multilabel = False,
    text: options.Input = None,
    label: options.Label = None,
    lists: options.Lists = None,
    encoding: options.Encoding = None,
    seed: options.Seed = 0,
) -> None:
    """Show counterfactuals beside the rows that they were made from."""
    import pandas as pd

    from lightning_dfdl.auditing.preview import sample_counterfactuals
    from lightning_dfdl.cli._workspace import open_workspace
    from lightning_dfdl.rules.consequences import describe_all
    from lightning_dfdl.rules.rule import parts

    columns = {"text": text, "label": label, "lists": lists or ()}
    rules, table = open_workspace(
        file, labels, concept, data, columns=columns, encoding=encoding, multilabel=multilabel
    )
    assert table is not None
    shown = []
    for rule, pairs, reason in sample_counterfactuals(rules, table.records, table.numbers, count, seed):
        cells = [(_shown(old, new), _shown(new, old)) for old, new in pairs] or [("", f"(none: {reason})")]
        shown += [(rule.name, old, new, describe_all(parts(rule))) for old, new in cells]
    print_table(pd.DataFrame(shown, columns=["rule", "original", "counterfactual", "should be"]))
