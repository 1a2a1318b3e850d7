"""A million credit rows through one ONNX file, with the guard inside and without it, on one thread.

The file without the guard is the same graph, cut off where the model's scores reach the guard.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import torch
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

from benchmarks.data import data_folder
from benchmarks.guard import CREDIT
from lightning_dfdl import Guard
from lightning_dfdl.reporting.terminal import print_table
from lightning_dfdl.serving.exporting.builder import Builder
from lightning_dfdl.serving.exporting.columns import Inputs
from lightning_dfdl.serving.exporting.models import model_part
from lightning_dfdl.tasks import recipe

AT_ONCE, CATEGORIES = 10_000, ["SEX", "EDUCATION", "MARRIAGE"]


def unguarded(served: Any, table: pd.DataFrame) -> bytes:
    builder, frame = Builder(), CREDIT.compiled.conditions.frame(table[:2])
    inputs = Inputs(builder, frame)
    scores = builder.cast(model_part(served, frame, inputs)(inputs), np.float32)
    builder._types[scores] = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
    return bytes(builder.model({"scores": scores}).SerializeToString())


def timed(session: Any, feeds: list[dict[str, Any]]) -> tuple[float, list[Any]]:
    began = time.process_time()
    answers = [session.run(None, feed) for feed in feeds]
    return time.process_time() - began, answers


def main(rows: int = 1_000_000, turns: int = 3) -> None:
    table = pd.read_csv(data_folder("credit") / "credit" / "UCI_Credit_Card.csv.gz").drop(columns="ID")
    defaulted, table = table.pop(table.columns[-1]), table.astype(dict.fromkeys(CATEGORIES, str))
    encoder = make_column_transformer((OneHotEncoder(sparse_output=False), CATEGORIES), remainder=StandardScaler()).fit(
        table
    )
    torch.manual_seed(0)
    layers = [
        torch.nn.Linear(33, 64),
        torch.nn.ReLU(),
        torch.nn.Linear(64, 64),
        torch.nn.ReLU(),
        torch.nn.Linear(64, 2),
    ]
    fitted = {"logistic regression": LogisticRegression(max_iter=500), "XGBoost, 100 trees": XGBClassifier(n_jobs=1)}
    models = {
        name: Guard(CREDIT).wrap(make_pipeline(encoder, own).fit(table, defaulted)).served
        for name, own in fitted.items()
    }
    models["network, 2 x 64"] = Guard(CREDIT).wrap(torch.nn.Sequential(*layers), scaler=encoder)
    many = table.sample(rows, replace=True, random_state=0)
    many["AGE"] -= np.random.default_rng(0).integers(0, 12, rows)  # so that some are minors
    feeds = [{name: many[name][at : at + AT_ONCE].to_numpy() for name in many} for at in range(0, rows, AT_ONCE)]
    single = [{name: values[row : row + 1] for name, values in feeds[0].items()} for row in range(2_000)]
    options, found = onnxruntime.SessionOptions(), []
    options.intra_op_num_threads = 1
    for name, served in models.items():
        with tempfile.TemporaryDirectory() as folder:
            served.to_onnx(path := Path(folder, "credit.onnx"), table)
            pair = [onnxruntime.InferenceSession(own, options) for own in (unguarded(served, table), path.read_bytes())]
        times = np.array(
            [[timed(session, own)[0] for own in (feeds, single) for session in pair] for _ in range(turns)]
        )
        scores, predictions, reasons = map(np.concatenate, zip(*timed(pair[1], feeds)[1], strict=True))
        risk = torch.tensor(scores).softmax(dim=1)[:, 1].numpy() if served.kind == "logits" else scores[:, 1]
        broken = ((many["AGE"] < 18) & (predictions != 1)) | ((many["PAY_0"] >= 3) & (risk < 0.5))
        ratios, (plain, _, alone, guarded) = times[:, 1] / times[:, 0], np.median(times, axis=0)
        spread = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        found.append(
            (name, int(reasons.any(axis=1).sum()), int(broken.sum()), plain, spread, alone * 500, guarded * 500)
        )
    columns = ["model", "changed", "broken", "seconds unguarded", "guarded over that", "one row, us", "guarded, us"]
    print_table(pd.DataFrame(found, columns=columns))


if __name__ == "__main__":
    recipe.run(main)
