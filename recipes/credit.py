"""Predict credit default under a sheet of rules: audit, train, audit again, and export a guarded model.

The rules in credit_rules.csv are examples, and no lending advice.
"""

import math
from pathlib import Path
from typing import Annotated, Any

import lightning as L
import numpy as np
import pandas as pd
import torch
import typer
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_dfdl import DomainFaithfulCallback, Guard, RuleAugmentDataModule, RuleSet, audit, cluster_trainer
from lightning_dfdl.errors import DataError, require
from lightning_dfdl.reporting import plots
from lightning_dfdl.tables import read_frame
from lightning_dfdl.tasks import recipe

SHEET, LABELS = Path(__file__).with_name("credit_rules.csv"), ["repays", "default"]
UCI_LABEL = ("default", "default.payment.next.month", "default payment next month")
TARGET = "has defaulted"
LEAST_ROWS, MOST_CATEGORIES = 100, 100
LEAST_STEPS = 480  # in a shorter run, musts give way to the task


class Lender(L.LightningModule):
    """An ordinary module with one logit. It knows nothing of rules."""

    def __init__(self, width: int, lr: float = 0.01, weight_decay: float = 0.3) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
        self.lr, self.weight_decay = lr, weight_decay

    def forward(self, inputs: Tensor) -> Any:
        return self.net(inputs)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return F.binary_cross_entropy_with_logits(self(batch[0])[:, 0], batch[1].float())

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.log("val_loss", self.training_step(batch, batch_idx), sync_dist=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.lr, weight_decay=self.weight_decay)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, int(self.trainer.estimated_stepping_batches))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def read_customers(path: Path, label: str | None = None) -> tuple[pd.DataFrame, Any]:
    """Return a table's columns, but for an ID, and who defaulted."""
    table = read_frame(path, [label or UCI_LABEL])
    defaulted = table.pop(label or UCI_LABEL[0])
    if odd := [value for value in defaulted.unique().tolist() if value not in (0, 1)]:
        raise DataError(f"In {path}, {defaulted.name!r} holds {odd[0]!r}. Give only 0 (repaid) and 1 in that column.")
    if len(table) < LEAST_ROWS or defaulted.nunique() < 2:
        raise DataError(f"{path} needs {LEAST_ROWS} rows or more, some that repaid and some that defaulted.")
    table = table.drop(columns=[name for name in table if name.casefold() == "id" or table[name].isna().all()])
    for name, values in table.select_dtypes(exclude=["number", "bool"]).items():
        known = values.dropna()
        words = known[pd.to_numeric(known, errors="coerce").isna()]
        if len(words) < len(known) / 2:  # the reader also keeps a doubtful 1.234 as text
            odd_cells = words if len(words) else known
            raise DataError(
                f"In {path}, {name!r} holds {odd_cells.iloc[0]!r} for customer {odd_cells.index[0] + 1:,}. "
                "Give a plain number or nothing in each cell of a column of numbers."
            )
        if known.nunique() > MOST_CATEGORIES:
            raise DataError(
                f"In {path}, {name!r} holds {known.nunique():,} different texts, which are no categories. "
                "Leave that column out, or copy this recipe and encode it in `encoder_of`."
            )
    return table, defaulted.to_numpy(dtype=bool)


def made_up(rows: int, seed: int) -> tuple[pd.DataFrame, Any]:
    """Return random customers with the UCI table's main columns, and one of text.

    Nobody is a minor, and the labels favour one sex.
    """
    rng = np.random.default_rng(seed)
    strain = rng.normal(size=rows)
    table = pd.DataFrame({"SEX": rng.integers(1, 3, rows), "AGE": rng.integers(21, 70, rows)})
    for name in ("PAY_0", "PAY_2", "PAY_3", "PAY_4", "PAY_5", "PAY_6"):
        table[name] = (strain + rng.normal(size=rows)).round().clip(-2, 8).astype(int)
    for name, usual in (("LIMIT_BAL", 150_000), ("PAY_AMT1", 2_000), ("PAY_AMT2", 2_000)):
        table[name] = (usual * np.exp(0.7 * rng.normal(size=rows) - 0.3 * strain)).astype(int)
    table["HOUSING"] = rng.choice(["own", "rent", "family"], rows)
    risk = 0.7 * strain + 0.4 * table["PAY_0"] - 0.4 * table["SEX"] + 0.5 * (table["HOUSING"] == "rent") - 1
    return table, (risk + rng.logistic(size=rows) > 0).to_numpy()


def encoder_of(customers: pd.DataFrame) -> Any:
    """Return a fitted transformer: numbers are filled in and scaled, and each text gets an input of its own."""
    numbers = list(customers.select_dtypes(["number", "bool"]))
    return make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), numbers),
        (OneHotEncoder(handle_unknown="ignore"), [name for name in customers if name not in numbers]),
        sparse_threshold=0,
    ).fit(customers)


def main(
    data: Annotated[Path | None, typer.Option(help="UCI's credit default table, or your own. Else made up.")] = None,
    label: Annotated[str | None, typer.Option(help="In your own table, the column with 1 for a default.")] = None,
    sheet: Annotated[Path, typer.Option("--rules", help="The rule sheet. Its labels are repays and default.")] = SHEET,
    epochs: Annotated[int | None, typer.Option(help="By default 15, or more for few rows.", min=1)] = None,
    onnx: Annotated[bool, typer.Option(help="Export the guarded model. It needs the onnx extra.")] = True,
    out: recipe.Out = Path("runs/credit"),
    seed: recipe.Seed = 0,
    accelerator: recipe.Accelerator = "auto",
    devices: recipe.Devices = 1,
    quick: recipe.Quick = False,
) -> None:
    """Train one network without the rules and one with them, and compare the two."""
    options = recipe.trainer_options(accelerator, devices)
    recipe.prepare(out)
    if onnx:
        require("onnxscript", "onnx")
    if sheet == SHEET:
        recipe.say("The rules are examples, and no lending advice.")

    # 1. The data, as in any project: three tables, and a fitted transformer.
    customers, defaulted = made_up(6000, seed) if data is None else read_customers(data, label)
    order = np.random.default_rng(seed).permutation(len(customers))[: 800 if quick else None]
    parts = np.split(order, [len(order) * 70 // 100, len(order) * 85 // 100])
    train, val, test = (customers.assign(**{TARGET: defaulted}).iloc[rows] for rows in parts)
    encoder = encoder_of(train.drop(columns=TARGET))
    width = len(encoder.get_feature_names_out())
    batch_size, usual_epochs = (64, 30) if len(train) < 5000 else (512, 15)
    enough = math.ceil(LEAST_STEPS / math.ceil(len(train) / batch_size))
    epochs = epochs or (3 if quick else max(usual_epochs, enough))
    options |= {"max_epochs": epochs, "check_val_every_n_epoch": epochs, "num_sanity_val_steps": 0}

    # 2. What we know. Rules read the raw rows, and the transformer turns their counterfactuals into inputs.
    rules = RuleSet.from_file(sheet, labels=LABELS, outputs="logits")
    guard = Guard(rules) if onnx else None  # it refuses a must that it cannot enforce, so ask before training
    ruled = RuleAugmentDataModule.from_table(
        train, rules, target=TARGET, encode_batch=encoder, val=val, batch_size=batch_size, seed=seed
    )

    # 3. Where an ordinary model breaks the rules. cluster_trainer is L.Trainer, safe for several fits in a SLURM job.
    L.seed_everything(seed, verbose=False)
    plain = Lender(width)
    cluster_trainer(**options).fit(plain, ruled.train_dataloader(), ruled.val_dataloader())
    before = audit(plain, test, rules, target=TARGET, encode_batch=encoder, examples=3)

    # 4. The same module, trained until they hold.
    L.seed_everything(seed, verbose=False)
    model, callback = Lender(width), DomainFaithfulCallback(rules)
    trainer = cluster_trainer(callbacks=[callback], **options)
    trainer.fit(model, datamodule=ruled)
    if not trainer.is_global_zero:
        return
    after = audit(model, test, rules, target=TARGET, encode_batch=encoder, examples=3)
    after.to_html(out / "report.html", before=before, title="Credit default, without and with the rules")

    # 5. Training makes a must likely, and the guard makes it certain. The file has an input for each raw column.
    if guard is not None:
        guard.wrap(model.cpu().eval(), scaler=encoder).to_onnx(out / "credit.onnx", test.drop(columns=TARGET))

    table = after.verdicts()[["rule", "level", "target"]].assign(
        before=before.table["counterfactual_adherence"],
        after=after.table["counterfactual_adherence"],
        weight=[callback.weights.get(rule.name, np.nan) for rule in rules],
        verdict=after.verdicts()["verdict"],
    )
    shares = table.melt("rule", ["before", "after"], "model").eval("low = value\nhigh = value")
    plots.save(plots.intervals(shares, "rule", "model", "adherence on counterfactuals"), out / "adherence.png")
    auc = {"before": before.figures.get("AUC", np.nan), "after": after.figures.get("AUC", np.nan)}
    title = (
        f"Adherence on counterfactuals of {after.rows:,} test rows of {data or 'a made-up sample'}. "
        f"AUC {auc['before']:.3f} before, and {auc['after']:.3f} after"
    )
    settings = {"data": str(data or "made up"), "rules": str(sheet), "seed": seed, "epochs": epochs, "quick": quick}
    recipe.finish(out, title, table, settings | {"AUC": auc, "columns": list(customers)})


if __name__ == "__main__":
    recipe.run(main)
