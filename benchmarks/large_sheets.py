"""The CPU time of ``dfdl audit`` and ``dfdl rules check`` as a sheet grows, each in a process of its own."""

import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.tasks import recipe

COLUMNS, LABELS = [f"x{number}" for number in range(20)], ["approve", "review", "decline"]
MODEL = """import numpy as np

def make():
    def model(records):
        risk = np.array([float(row["x0"]) + float(row["x1"]) - float(row["x2"]) for row in records]) / 30
        return np.column_stack([-risk, 0 * risk, risk])

    return model
"""


def sheet(count: int) -> pd.DataFrame:
    """Return shoulds of every usual kind, and some musts that never contradict each other."""
    draw, rows = random.Random(0), []
    for number in range(count):
        first, second = draw.sample(COLUMNS, 2)
        when = f"{first} > {draw.randint(60, 95)} and " + draw.choice(
            [f"{second} < {draw.randint(20, 60)}", f"kind = k{draw.randrange(5)}"]
        )
        bounds = [f"decline at least {draw.randint(5, 40)}%", f"approve at most {draw.randint(30, 90)}%"]
        then = draw.choice(["never approve", "review or decline", f"review at least {draw.randint(5, 30)}%", *bounds])
        row = (when, then, "must" * (number % 5 == 1)) if number % 10 else ("", f"decline increases with {first}", "")
        rows.append((f"rule {number}", *row))
    return pd.DataFrame(rows, columns=["name", "when", "then", "level"])


def seconds(python: str, folder: str, *words: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([python, "-m", "lightning_dfdl.cli", *words], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main(rows: int = 20_000, turns: int = 3, python: str = sys.executable) -> None:
    """``--python`` names another environment to measure."""
    rng, found = np.random.default_rng(0), []
    table = pd.DataFrame(rng.uniform(0, 100, (rows, len(COLUMNS))).round(1), columns=COLUMNS)
    table = table.assign(kind=rng.choice([f"k{number}" for number in range(5)], rows), label=rng.choice(LABELS, rows))
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(Path(folder, "data.csv"), index=False)
        Path(folder, "model.py").write_text(MODEL)
        shared = "rules.csv", "--data", "data.csv", "--labels", ",".join(LABELS)
        for count in (30, 300) * turns:
            sheet(count).to_csv(Path(folder, "rules.csv"), index=False)
            audit = seconds(python, folder, "audit", *shared, "--model", "model.py:make")
            found.append(
                {"rules": count, "audit": audit, "rules check": seconds(python, folder, "rules", "check", *shared)}
            )
            print(found[-1], flush=True)
    summary = pd.DataFrame(found).groupby("rules").agg(["median", "min", "max"])
    print_table(summary.set_axis(list(map(" ".join, summary.columns)), axis=1).reset_index(), "CPU seconds")


if __name__ == "__main__":
    recipe.run(main)
