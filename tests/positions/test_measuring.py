"""Validation and the audit, against counts made by hand."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_dfdl import DFDLError, Rule, RuleAugmentDataModule, RuleSet, audit
from lightning_dfdl.auditing import Audit, audit_predictions, coverage
from lightning_dfdl.auditing.bounds import _clopper_pearson
from lightning_dfdl.rules import Always, Unchanged
from lightning_dfdl.smoothing import Deletion
from tests.positions import world as w
from tests.positions.test_outputs import RISING, Demand, prices, shifted
from tests.training.world import plugin, trainer


def validated(kind, loader, rules, *net):
    class Validated(kind):
        def validation_step(self, batch, batch_idx):
            self(batch[0])

    data = RuleAugmentDataModule(loader, rules, val=loader)
    (logged,) = trainer(plugin(rules)).validate(Validated(*net), datamodule=data, verbose=False)
    return logged["dfdl/val_adherence"], logged["dfdl/val_counterfactual_adherence"]


def shares_of_road(shift):
    pixels, masks = next(iter(w.images(batch_size=8)))
    obeys, covered = w.UNet()(pixels + shift).argmax(dim=1) != 1, w.upper_half(pixels[0]).expand_as(masks)
    return np.array([own[mask].float().mean() for own, mask in zip(obeys, covered, strict=True)])


def test_validation_and_the_audit_count_a_row_by_its_share_of_pixels():
    expected = [shares_of_road(shift).mean() for shift in (0, -0.5)]
    assert 0 < expected[0] < 1 and expected[0] != expected[1]
    result = audit(w.UNet(), w.images(), w.HORIZON, by=[0] * 3 + [1] * 5)
    assert [result.adherence, result.counterfactual_adherence] == pytest.approx(expected)
    assert result.by_group["adherence"].tolist() == pytest.approx([s.mean() for s in np.split(shares_of_road(0), [3])])
    assert validated(w.Segmenting, w.images(), w.HORIZON) == pytest.approx(expected)
    pixels, masks = next(iter(w.images(batch_size=8)))
    assert result.metrics["accuracy"] == pytest.approx(
        float((w.UNet()(pixels).argmax(dim=1) == masks)[masks != 255].float().mean())
    )


def test_bounds_count_rows_and_not_pixels():
    (rule,) = audit(lambda x: torch.zeros(len(x), 8, 6).long(), w.images(), w.HORIZON).table.to_dict("records")
    assert (rule["support"], rule["counterfactuals"], rule["adherence"]) == (8, 8, 1)
    assert rule["lower"] == rule["counterfactual_lower"] == pytest.approx(stats.beta.ppf(0.025, 8, 1))


@pytest.mark.parametrize("rows", [3, 20, 300])
@pytest.mark.parametrize(("worse", "better"), [(0, 1), (0, 0.9), (0.02, 1), (0.5, 1), (0.3, 0.6)])
def test_bounds_hold_for_rows_that_obey_in_part(rows, worse, better):
    good = np.arange(rows + 1)
    low, high = np.array([_clopper_pearson(k * better + (rows - k) * worse, rows, 0.05) for k in good]).T
    for share in np.linspace(0.005, 0.995, 100):
        truth, chance = share * better + (1 - share) * worse, stats.binom.pmf(good, rows, share)
        assert chance[low > truth].sum() <= 0.025
        assert chance[high < truth].sum() <= 0.025


def test_examples_mark_the_positions_that_break_the_rule(tmp_path):
    rows = [
        (torch.tensor([9, 9, 3, 9, 9]), torch.tensor([1, 1, 0, 1, 1])),
        (torch.tensor([9, 2]), torch.tensor([1, 0])),
    ]
    loader = DataLoader(rows, batch_size=2, collate_fn=lambda rows: w.padded(rows, "left"))

    def model(tokens):  # right only at the last two positions
        return 2.0 * F.one_hot((torch.arange(tokens.shape[1]) >= tokens.shape[1] - 2).long(), 3).expand(
            len(tokens), -1, -1
        )

    audit(model, loader, w.PLACES, examples=5).save(tmp_path / "audit.json")
    result = Audit.read(tmp_path / "audit.json")
    assert result.examples[["row", "positions"]].values.tolist() == [
        [0, "3 of 5: 0-2"],
        [1, "1 of 2: 0"],
        [0, "2 of 4: 0-1"],
    ]
    assert result.table["label_agreement"].tolist() == [1]
    result.to_html(tmp_path / "report.html")
    assert "2 of 4: 0-1" in (tmp_path / "report.html").read_text()


def test_unchanged_is_judged_through_the_moved_positions():
    rules = RuleSet([Rule("greeting", Always(), Unchanged(), shifted)], w.TAGS)
    assert audit(lambda x: 2.0 * F.one_hot(x % 3, 3), w.tagged(), rules).counterfactual_adherence == 1
    net, shares = w.Tagger(), []
    net.context.weight.data[..., 0] *= 20  # the word before decides
    for tokens, tags in w.sentences():
        same = net(shifted(tokens, None).record[None])[0, 1:].argmax(dim=1) == net(tokens[None])[0].argmax(dim=1)
        shares.append(float(same[tags != -100].float().mean()))
    assert np.mean(shares) < 1
    assert audit(net, w.tagged(), rules).counterfactual_adherence == pytest.approx(np.mean(shares))
    assert validated(w.Tagging, w.tagged(), rules, net)[1] == pytest.approx(np.mean(shares))


def test_a_direction_holds_at_the_time_steps_whose_slope_is_right():
    rows = prices().dataset
    span = np.ptp([float(row["price"]) for row, _ in rows])
    expected = np.mean([float((row["days"] * span >= -0.01).float().mean()) for row, _ in rows])
    assert audit(Demand(), prices(), RISING, forward=lambda m, b: m(b[0])).counterfactual_adherence == pytest.approx(
        expected
    )
    assert validated(Demand, prices(), RISING)[1] == pytest.approx(expected)


def test_a_soft_rule_compares_the_frequencies_of_the_tags():
    rules = RuleSet([Rule("mostly", Always(), {"O": 0.9, "place": 0.1})], w.TAGS)
    loader = DataLoader([(torch.tensor([0, 0, 0, 1]), torch.zeros(4).long())])
    result = audit(lambda x: 2.0 * F.one_hot(x, 3), loader, rules)
    assert (result.adherence, result.table["observed"][0]) == (pytest.approx(0.85), "O 75%, place 25%")


def test_data_without_labels_needs_only_where():
    pixels = next(iter(w.images(batch_size=8)))[0]
    expected = (w.UNet()(pixels).argmax(dim=1)[:, :4] != 1).float().mean()
    assert audit(w.UNet(), DataLoader(pixels, batch_size=4), w.HORIZON).adherence == pytest.approx(float(expected))


@pytest.mark.parametrize(
    "call",
    [
        lambda: audit_predictions(["sky"], [torch.zeros(2, 8, 6)], w.HORIZON),
        lambda: coverage(w.HORIZON, [torch.zeros(2, 8, 6)]),
        lambda: audit(w.UNet(), w.images(), w.HORIZON, sigma=0.5),
    ],
)
def test_what_reads_one_answer_a_row_refuses_by_name(call):
    with pytest.raises(DFDLError, match="'horizon' picks positions"):
        call()


def test_deletions_are_refused_for_a_tagger_without_where():
    rules = RuleSet([Rule("all", Always(), w.TAGS[0])], w.TAGS)
    with pytest.raises(DFDLError, match="noise= needs one answer a row"):
        audit(w.Tagger(), w.tagged(), rules, noise=Deletion(0.5, padding=0))
