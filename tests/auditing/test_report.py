"""The report, in a real browser."""

import base64
import dataclasses
import os
import shutil
from pathlib import Path

import pytest
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl import Rule, RuleSet, audit, certify
from lightning_dfdl.auditing import audit_predictions
from lightning_dfdl.rules import Always, Between, Contains, Increasing
from tests.auditing.test_audit import Sign, X, Y

NAME, SOURCE, SECRET = (
    "<script>document.title='run'</script> $x^$",
    '"><img src=x onerror="document.title=1">',
    "<b>private</b> prize",
)
RULES = RuleSet(
    [Rule(NAME, Contains("prize"), "spam", source=SOURCE), Rule("idle", Contains("zzz"), "ham")], ["ham", "spam"]
)


def audited(predictions, **kwargs):
    return audit_predictions(predictions, [SECRET, "prize", "hello"], RULES, targets=[1, 1, 0], **kwargs)


@pytest.fixture(scope="module")
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("no Chromium on PATH")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags).new_page(
            viewport={"width": 420, "height": 800}
        )


def test_the_page_shows_before_and_after_as_text_and_loads_nothing(page):
    certificates = certify(Sign(), TensorDataset(X, Y), 0.5, n=200, progress=False)
    after = audited([0, 1, 0], groups=["<i>x</i>"] * 3, examples=1)
    after.to_html("report.html", before=audited([0, 0, 0]), certificates=certificates)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address := Path("report.html").resolve().as_uri())

    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert page.title() == "Rule audit"
    assert page.locator("script, b, i").count() == 0
    first, idle = (row.locator("th, td").all_inner_texts() for row in page.locator("#rules tbody tr").all())
    assert first[0] == f"{NAME}\nthe input contains prize\n{SOURCE}"
    assert [cell.split("\n")[0] for cell in first[2:5]] == ["100.0%", "0.0%", "50.0%"]
    assert idle[2:] == ["no data"] * 5
    assert page.locator("#overall tbody tr").first.inner_text().split() == ["accuracy", "33.3%", "66.7%"]
    assert RULES.fingerprint in page.inner_text("#overall")
    assert SECRET in page.inner_text("#examples")
    assert "0.833" in page.inner_text("#certificates")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), "it fits a phone"


def test_raw_rows_appear_only_on_request():
    result = audited([0, 1, 0])
    result.to_html("report.html")
    result.save("audit.json")
    assert "private" not in Path("report.html").read_text() + Path("audit.json").read_text()


def test_audits_under_different_rules_are_flagged():
    result = audited([0, 1, 0])
    result.to_html("report.html", before=dataclasses.replace(result, rules_hash="other", table=result.table[1:]))
    assert "used different rules" in Path("report.html").read_text()


def test_the_verdict_comes_first_and_directions_are_drawn_before_and_after(page):
    rules = RuleSet(
        [
            Rule(NAME, Always(), Increasing("b", 0), target=0.99),
            Rule("law", Between(high=0, field=0), "a", level="must"),
            Rule("guess", Always(), "a", level="hint"),
        ],
        ["a", "b"],
    )
    loader = DataLoader(TensorDataset(X, Y), 4)
    before, after = (audit(model, loader, rules, examples=1, guard=True) for model in (lambda x: -3 * x[:, 0], Sign()))
    after.to_html("report.html", before=before)
    page.goto(Path("report.html").resolve().as_uri())
    assert page.inner_text("h1 + p") == "1 of 2 rules fails. 1 has too few rows to tell. Before, 2 failed."
    assert page.locator("#failing th").all_inner_texts() == ["law\nmust, target 99.5%", f"{NAME}\nshould, target 99%"]
    drawn = base64.b64decode(page.get_attribute("#directions img", "src").split(",")[1]).decode()
    assert all(f"{model}: {line}" in drawn for model in ("before", "after") for line in ("mean", "worst row"))
    assert "AUC" in page.inner_text("#overall") and "the decision of 16.7%" in page.inner_text("#guard")
    assert page.locator("script").count() == 0
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), "it fits a phone"
