from pathlib import Path

import numpy as np
import pytest

from lightning_dfdl import DFDLError
from recipes.credit import made_up, read_customers
from tests.tasks.recipes import run_recipe

pytestmark = pytest.mark.filterwarnings("ignore:Some rules did not reach")


def test_a_quick_run_ends_with_a_report_and_a_file_that_keeps_the_musts():
    runtime = pytest.importorskip("onnxruntime")
    metrics, shown = run_recipe("credit", "--quick")
    results = {row["rule"]: row for row in metrics["results"]}
    assert len(results) == 12 and "a made-up sample" in shown
    assert results["minors"]["after"] > results["minors"]["before"]
    assert Path("out/report.html").stat().st_size and Path("out/adherence.png").stat().st_size

    session, customers = runtime.InferenceSession("out/credit.onnx"), made_up(200, seed=1)[0]

    def logits(**changes):
        rows = customers.assign(**changes)[metrics["settings"]["columns"]]
        kinds = {"tensor(string)": object, "tensor(int64)": np.int64, "tensor(double)": np.float64}
        return session.run(None, {own.name: rows[own.name].to_numpy(kinds[own.type]) for own in session.get_inputs()})[
            0
        ]

    assert (logits(AGE=17) > 0).all() and (logits() < 0).any()
    np.testing.assert_allclose(logits(SEX=1), logits(SEX=2), atol=1e-6)
    assert (logits(HOUSING="own") != logits(HOUSING="rent")).any()


def own_table(**changes):
    customers, defaulted = made_up(300, seed=0)
    customers.assign(**{"Id": range(300), "Bad": defaulted.astype(int), **changes}).to_csv(
        "own.csv", sep=";", index=False
    )
    return Path("own.csv")


def test_a_table_and_a_sheet_of_ones_own():
    Path("own-rules.csv").write_text("when,then,level\nAGE > 75,default,must\n")
    table = own_table(town=["Hull", "York", None] * 100, PAY_0=[1, None] * 150)
    options = ["--data", table.name, "--label", "bad", "--rules", "own-rules.csv", "--no-onnx"]
    metrics, _ = run_recipe("credit", *options)
    (result,) = metrics["results"]
    assert result["before"] < 0.6 and result["after"] > 0.9 and "Id" not in metrics["settings"]["columns"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Bad": "yes"}, "'bad' holds 'yes'"),
        ({"AGE": [30] * 299 + ["3O"]}, "'AGE' holds '3O' for customer 300"),
        ({"name": [f"n{n}" for n in range(300)]}, "no categories"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(changes, message):
    with pytest.raises(DFDLError, match=message):
        read_customers(own_table(**changes), "bad")
