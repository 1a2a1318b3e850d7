"""Loaders and data sets as people write them either get the right loss, or are caught with the way out."""

import lightning.pytorch as L
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import ColumnTransformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, default_collate, get_worker_info
from torchvision.transforms import v2

from lightning_dfdl import DFDLError, DFDLWarning, Rule, RuleAugmentDataModule, RuleLoader, RuleSet, audit
from lightning_dfdl.data.samples import SampleFormat
from lightning_dfdl.data.sources import Source
from lightning_dfdl.rules import Always, Between, Equals, SetField
from tests.training.world import (
    RULES,
    Plain,
    Validated,
    assert_same,
    by_hand,
    edited,
    fit,
    hand_loss,
    loader,
    plugin,
    rows,
    trainer,
)

pytestmark = pytest.mark.filterwarnings("error::lightning_dfdl.DFDLWarning")


def soft_mixup(samples):
    x, y = default_collate(samples)
    y = F.one_hot(y, 3).float()
    return [0.7 * x + 0.3 * x.roll(1, 0), 0.7 * y + 0.3 * y.roll(1, 0)]


def test_mixup_in_the_collate_function_reaches_only_the_task():
    def loss(net, head, x, y):
        blended, soft = soft_mixup(list(zip(x, y, strict=True)))
        return hand_loss(net, head, x, y) + 0.7 * (F.cross_entropy(net(blended), soft) - F.cross_entropy(net(x), y))

    module = Plain()
    fit(module, loader(collate_fn=soft_mixup))
    assert_same(module.net, by_hand(loss=loss)[0])


def two_labels_now_and_then(samples):
    (x, y), order = default_collate(samples), torch.randperm(len(samples))
    return (0.6 * x + 0.4 * x[order], y, y[order], 0.6) if torch.rand(()) < 0.5 else (x, y, y, 1.0)


def cutmix(samples):
    x, y = default_collate(samples)
    x, y = v2.CutMix(num_classes=3)(x[:, :, None, None].repeat(1, 1, 16, 16), y)
    return x.mean(dim=(2, 3)), y


def jitter_now_and_then(samples):
    x, y = default_collate(samples)
    return x + (torch.rand(()) < 0.2) * torch.randn_like(x), y


@pytest.mark.parametrize("collate", [two_labels_now_and_then, cutmix, jitter_now_and_then])
def test_counterfactuals_are_unblended_just_where_rows_are_blended(collate):
    torch.manual_seed(0)
    for (x, _), (_, made) in zip(loader(), RuleLoader(loader(collate_fn=collate), RULES), strict=True):
        assert (made.real is None) == (collate is jitter_now_and_then)
        if made.real is not None:
            torch.testing.assert_close((made.batch[0], made.real[0]), (edited(x)[0], x))


def test_lambdas_under_spawned_workers():
    rules = RuleSet(
        [Rule("r", Between(low=0, field=0) & (lambda row: row[1] > 0), "a", lambda row, _: row.abs())], RULES.labels
    )
    selectors, modules = {"inputs": (lambda s: s[0], lambda s, x: (x, s[1])), "encode": lambda x: x}, (Plain(), Plain())
    fit(modules[0], loader(num_workers=1, multiprocessing_context="spawn"), rules=rules, wrap=selectors, max_epochs=1)
    fit(modules[1], rules=rules, wrap=selectors, max_epochs=1)
    assert_same(*modules, 0)


def test_a_callback_finds_the_users_own_data_set_and_collate_function():
    data, seen = loader(), []

    class Peeks(L.Callback):
        def on_train_start(self, run, module):
            seen.append((run.train_dataloader.dataset, run.train_dataloader.collate_fn, len(run.train_dataloader)))

    trainer(plugin(), Peeks()).fit(Plain(), datamodule=RuleAugmentDataModule(data, RULES))
    assert seen == [(data.dataset, default_collate, 3)]


class Changing(TensorDataset):
    def become(self, count, seed):
        self.tensors = rows(count, seed)


def by_function(rules):
    """The same rules with no whole-batch form."""
    return RuleSet(
        [Rule(r.name, lambda x, r=r: r.when(x), r.then, r.counterfactual, applies_to=r.applies_to) for r in rules],
        rules.labels,
    )


@pytest.mark.parametrize("rules", [RULES, by_function(RULES)], ids=["whole batches", "row by row"])
@pytest.mark.parametrize("count", [24, 32], ids=["replaced", "grown"])
def test_a_data_set_whose_rows_change(rules, count):
    dataset = Changing(*rows())
    batches = RuleLoader(DataLoader(dataset, 8), rules)
    list(batches)
    dataset.become(count, seed=5)
    torch.testing.assert_close(torch.cat([made.batch[0] for _, made in batches]), edited(dataset.tensors[0])[0])


def test_a_single_changed_row_and_a_random_transform_are_matched_as_they_are():
    class Flips(TensorDataset):
        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return x * (1 if torch.rand(()) < 0.5 else -1), y

    for (x, _), made in RuleLoader(DataLoader(Flips(*rows()), 8), by_function(RULES)):
        torch.testing.assert_close(made.batch[0], edited(x)[0])


def test_validation_follows_rows_that_are_replaced():
    val = Changing(*rows())

    class Replaces(L.Callback):
        def on_train_epoch_start(self, run, module):
            val.become(24, 10 + run.current_epoch)

    rules, module = by_function(RULES), Validated()
    run = trainer(plugin(rules), Replaces())
    run.fit(module, datamodule=RuleAugmentDataModule(loader(), rules, val=DataLoader(val, 8)))
    assert run.callback_metrics["dfdl/val_adherence"] == pytest.approx(
        audit(module, DataLoader(val, 8), rules).adherence
    )


def test_records_of_another_fold():
    class Folds(L.LightningDataModule):
        def train_dataloader(self):
            return loader(seed=self.fold)

    rules = RuleSet([Rule("r", Between(low=0, field=0), "a")], RULES.labels)
    data = RuleAugmentDataModule(Folds(), rules, records={"train": rows()[0].numpy()})
    data.fold = 0
    trainer(plugin(rules)).fit(Plain(), datamodule=data)
    data.fold = 1
    with pytest.warns(DFDLWarning, match="another fold"):
        trainer(plugin(rules)).fit(Plain(), datamodule=data)


def test_none_samples_that_the_collate_function_drops():
    class Holes(TensorDataset):
        def __getitem__(self, row):
            return None if row % 5 == 0 else super().__getitem__(row)

    data = DataLoader(Holes(*rows()), 8, collate_fn=lambda found: default_collate([s for s in found if s is not None]))
    module = Plain()
    fit(module, data)
    assert_same(module.net, by_hand(data=data)[0])


def test_a_collate_function_that_drops_other_rows():
    with pytest.raises(DFDLError, match="collate_fn drops rows"):
        fit(Plain(), loader(collate_fn=lambda samples: default_collate(samples[1:])))


@pytest.mark.parametrize("takes_numbers_too", [False, True])
def test_a_sampler_of_tuples(takes_numbers_too):
    class ByPair(TensorDataset):
        def __getitem__(self, key):
            return super().__getitem__(key if takes_numbers_too and isinstance(key, int) else key[0])

    with pytest.raises(DFDLError, match=r"sampler.*RuleLoader"):
        fit(Plain(), DataLoader(ByPair(*rows()), 8, sampler=[(row, 1.0) for row in range(24)]))


def test_minus_one_can_be_a_label():
    rules = RuleSet([Rule("r", Between(low=0, field=0), "-1", SetField(0, 1.0))], ["-1", "0", "1"])
    x = rows(6)[0]
    for given, indices in ([0, 0, 1, -1, 0, 1], [1, 1, 2, 0, 1, 2]), ([0, 0, 1, -1, 2, 1],) * 2:
        batches = RuleLoader(DataLoader(TensorDataset(x, torch.tensor(given)), 2), rules)
        assert np.concatenate([made.targets for _, made in batches]).tolist() == indices


def test_workers_do_not_read_every_target_again_to_learn_that():
    reads = torch.zeros(1).share_memory_()

    class Counted(TensorDataset):
        def __getitem__(self, row):
            reads.add_(get_worker_info() is not None)
            return super().__getitem__(row)

    rules = RuleSet([Rule("r", Between(low=0, field=0), "-1", SetField(0, 1.0))], ["-1", "1"])
    data = Counted(rows(6)[0], torch.tensor([1, 1, 1, -1, 1, 1]))
    batches = RuleLoader(DataLoader(data, 2, num_workers=1, multiprocessing_context="fork"), rules)
    for _ in range(2):
        assert np.concatenate([made.targets for _, made in batches]).tolist() == [1, 1, 1, 0, 1, 1]
    assert reads == 2 * 6


TABLE = pd.DataFrame({"age": np.arange(20, 44), "home": ["own", "rent", "other"] * 8})
TABLE_RULES = RuleSet(
    [
        Rule("minors", Between(high=17.5, field="age"), "a", SetField("age", 17), applies_to="all"),
        Rule("tenants", Equals("rent", "home"), "b", SetField("home", "rent")),
    ],
    RULES.labels,
)


def as_hugging_face(table):
    import datasets

    return datasets.Dataset.from_pandas(table).with_format("torch")


@pytest.mark.parametrize("collate", [default_collate, lambda samples: default_collate(samples)], ids=["usual", "own"])
@pytest.mark.parametrize(
    "form",
    [lambda t: t, lambda t: t.astype({"home": "category"}), lambda t: t.to_dict("records"), as_hugging_face],
    ids=["DataFrame", "categories", "dicts", "datasets"],
)
def test_a_fitted_transformer_encodes_each_batch_at_once(form, collate):
    steps = [("n", StandardScaler(), ["age"]), ("c", OneHotEncoder(), ["home"])]
    transformer, calls = ColumnTransformer(steps, sparse_threshold=1).fit(TABLE), []
    x = torch.tensor(transformer.transform(TABLE).toarray(), dtype=torch.float32)

    def encode(frame):
        calls.append(len(frame))
        return transformer.transform(frame)

    data, drawn = DataLoader(TensorDataset(x, rows()[1]), 24, collate_fn=collate), set()
    for encode_batch in (encode, transformer):
        [(batch, made)] = RuleLoader(data, TABLE_RULES, records=form(TABLE), encode_batch=encode_batch)
        minors, drawn = made.rules == 0, drawn | set(made.rules.tolist())
        expected = TABLE.assign(age=TABLE.age.mask(minors, 17), home=TABLE.home.where(minors, "rent"))
        torch.testing.assert_close(made.batch[0], torch.tensor(transformer.transform(expected).toarray()).float())
        assert torch.equal(batch[0], x)
    assert calls[-1] == 24 and calls.count(24) <= 2 and drawn == {0, 1}


def test_a_dataset_dict_is_records_for_both_splits():
    import datasets

    table = pd.DataFrame(rows()[0].numpy(), columns=list("wxyz"))
    records = datasets.DatasetDict(train=as_hugging_face(table), validation=as_hugging_face(table))
    rules = RuleSet([Rule("r", Between(low=0.5, field="w"), "a", SetField("w", 1.0))], RULES.labels)
    plain = RuleSet([Rule("r", Between(low=0.5, field=0), "a", SetField(0, 1.0))], RULES.labels)
    modules = Validated(), Validated()
    fit(modules[0], rules=rules, wrap={"records": records, "encode_batch": lambda frame: frame, "val": loader()})
    fit(modules[1], rules=plain, wrap={"val": loader()})
    assert_same(*modules)


def test_minus_one_is_judged_again_when_the_rows_change():
    rules = RuleSet([Rule("all", Always(), "1")], ["-1", "1"])
    rows = [(torch.zeros(1), 1)] * 4
    source = Source(rules, rows, "training", SampleFormat(None, None, None, None))
    assert not source.labels_are_names
    rows.append((torch.ones(1), -1))
    assert source.refresh() and source.labels_are_names
