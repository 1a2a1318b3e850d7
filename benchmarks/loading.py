"""Time to load copies of the MIMIC-III demo and of NAMCS: ten times the rows should take ten times as long."""

import tempfile
import time
from pathlib import Path

import pandas as pd

from benchmarks.data import data_folder
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.tasks import recipe
from lightning_dfdl.tasks.medication.mimic import TABLES
from lightning_dfdl.tasks.medication.visits import Omissions
from recipes.medication import load


def copied(table: Path, copies: int) -> pd.DataFrame:
    """Repeat a table, with patients and admissions of their own in each copy."""
    rows = pd.read_csv(table, dtype=str, keep_default_na=False)
    ids = [name for name in ("subject_id", "hadm_id") if name in rows]
    return pd.concat(rows.assign(**{name: rows[name] + f"{copy:03}" for name in ids}) for copy in range(copies))


def seconds(data: Path, drug_map: Path) -> float:
    times = []
    for _ in range(3):
        start = time.process_time()
        load(data, drug_map, Omissions())
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    folder, rows = data_folder("mimic3_demo", "namcs", "atc"), []
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            for table in TABLES:
                copied(folder / "mimic3_demo" / f"{table}.csv", 10 * scale).to_csv(
                    scratch / f"{table}.csv", index=False
                )
            copied(folder / "namcs" / "visits.csv.gz", 1)[: 12_000 * scale].to_csv(scratch / "visits.csv", index=False)
            mimic = seconds(scratch, folder / "atc" / "mimic3_demo_drug_to_atc.csv")
            plain = seconds(scratch / "visits.csv", folder / "atc" / "namcs_drug_to_atc.csv")
        rows.append({"demo copies": 10 * scale, "MIMIC, s": mimic, "visits": 12_000 * scale, "plain table, s": plain})
    print_table(pd.DataFrame(rows), "The best of three")


if __name__ == "__main__":
    recipe.run(main)
