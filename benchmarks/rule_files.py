"""Time to load 100,000 different rules of format 2 from each kind of file, and to refuse a cell past the limits."""

import csv
import random
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd

from lightning_dfdl import DFDLError, RuleSet
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.tasks import recipe

SUFFIXES = (".csv", ".json", ".yaml", ".xlsx")
LABELS = [f"label_{number}" for number in range(100)]


def row(number: int, draw: random.Random) -> list[str]:
    """Return a rule with one to three conditions, and in one case of four an exception."""

    def condition() -> str:
        field, value = f"column_{draw.randrange(50)}", draw.randrange(100_000)
        tests = [f"< {value}", f"= v{value}", f"in a{value}, b{value}", f"> {value} * other", f"contains word{value}"]
        return f"{field} {draw.choice([*tests, f'between {value} and {value + 9}', 'is empty'])}"

    when = draw.choice([" and ", " or "]).join(condition() for _ in range(draw.randint(1, 3)))
    then = draw.choice(["{}", "never {}", f"{{}} at least {draw.randint(1, 99)}%"]).format(draw.choice(LABELS))
    return [f"rule {number}", when, condition() * (number % 4 == 0), then, draw.choice(["", "must", "hint"])]


def saved(path: Path, rows: list[list[str]]) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["name", "when", "unless", "then", "level"], *rows])
    return path


def seconds(path: Path, *refusals: type[Exception]) -> float:
    start = time.process_time()
    with suppress(*refusals):
        RuleSet.from_file(path, LABELS)
    return time.process_time() - start


def main() -> None:
    draw, times = random.Random(0), dict[str, float]()
    with tempfile.TemporaryDirectory() as name:
        typed = saved(Path(name, "typed.csv"), [row(number, draw) for number in range(100_000)])
        rules, paths = RuleSet.from_file(typed, LABELS), [typed.with_name(f"rules{suffix}") for suffix in SUFFIXES]
        for path in paths:
            rules.to_file(path)
        del rules
        times |= {f"100,000 rules, {path.suffix}": seconds(path) for path in paths}
        for case, cell in (("a cell of 10 MB", "a = 1 or " * 1_111_111), ("4,000 brackets", "(" * 4000)):
            times[f"refusing {case}"] = seconds(saved(typed, [["r", cell, "", LABELS[0], ""]]), DFDLError)
    print_table(pd.DataFrame(times.items(), columns=["case", "processor seconds"]))


if __name__ == "__main__":
    recipe.run(main)
