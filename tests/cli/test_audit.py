"""``dfdl audit`` and ``dfdl report`` on a sheet of format 2."""

from pathlib import Path

import pytest

from lightning_dfdl.auditing import Audit
from tests.rules.test_files import text

SHEET = """name,when,then,level,target,counterfactual
minors,age < 18,never approve,must,,
floor,duration >= 36,decline at least 30%,,,
long loans,,decline increases with duration,,99%,
fairness,,unchanged within 1%,must,,"set sex: F, M"
"""
MODEL = "def make():\n    return lambda rows: [min(r['duration'] / 100, 0.8) + 0.1 * (r['sex'] == 'F') for r in rows]"


@pytest.fixture
def audit(dfdl):
    text(SHEET, "sheet.csv"), text(MODEL, "scorecard.py")
    rows = [f"{15 + n},{6 + n},{'FM'[n % 2]},{'decline' if n < 3 or n > 44 else 'approve'},0.2" for n in range(60)]
    text("\n".join(["age,duration,sex,label,prediction", *rows]), "data.csv")
    words = "audit", "sheet.csv", "--data", "data.csv", "--labels", "approve,decline"
    return lambda *more, **options: dfdl(*words, *more, **options)


def test_a_model_is_hunted_guarded_and_reported(audit, dfdl):
    more = "--outputs", "probabilities", "--hardest", "8", "--examples", "1", "--guard", "--save", "audit.json"
    printed = audit("--model", "scorecard:make", *more)
    assert "fairness: fails" in printed and "must 0.995" in printed and "and the decision of 5%" in printed
    result = Audit.read("audit.json")
    assert result.table.counterfactual_adherence.tolist()[1:] == [1, 1, 0] and result.hardest == 8
    assert result.guarded["accuracy"] == pytest.approx(result.metrics["accuracy"] + 3 / 60)
    assert result.examples.query("rule == 'fairness'").edit.item() in ("sex: F → M", "sex: M → F")
    dfdl("report", "audit.json")
    assert "2 of 4 rules fail" in Path("report.html").read_text()


def test_the_gate_asks_what_the_outputs_are(audit):
    printed = audit("--model", "scorecard:make", "--min-adherence", "0", status=1)
    assert "FAIL floor: Every output lies in [0, 1]" in printed and "--outputs probabilities" in printed
    assert "'logits'" in audit("--outputs", "scores", status=2)
    assert "Give --model" in audit("--hardest", "2", status=2)


def test_a_column_of_probabilities_answers_a_floor_and_no_direction(audit):
    printed = audit("--min-adherence", "0.5", status=1)
    assert "FAIL floor: lower bound 0.000" in printed and "FAIL long loans: no data: it compares a row" in printed
