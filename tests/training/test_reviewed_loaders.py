"""Ordinary data sets and loaders that could be taken for ones that change or blend their rows."""

import multiprocessing

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl import Rule, RuleAugmentDataModule, RuleLoader, RuleSet
from lightning_dfdl.rules import Between
from tests.training.world import RULES, Plain, loader, plugin, rows, trainer

pytestmark = pytest.mark.filterwarnings("error::lightning_dfdl.DFDLWarning")


class Flips(TensorDataset):
    reads = 0

    def __getitem__(self, row):
        self.reads += 1
        x, y = super().__getitem__(row)
        return x.flip(0) if torch.rand(()) < self.chance else x, y


@pytest.mark.parametrize("chance", [0.1, 0.5])
@pytest.mark.parametrize("with_records", [False, True])
def test_a_random_flip_is_no_change_of_the_data_set(chance, with_records):
    torch.manual_seed(0)
    dataset = Flips(*rows(1000))
    dataset.chance, rules = chance, RuleSet([Rule("r", Between(low=0, field=0), "a")], RULES.labels)
    batches = RuleLoader(DataLoader(dataset), rules, records=dataset.tensors[0].numpy() if with_records else None)
    dataset.reads = 0
    for _ in range(6):
        torch.rand(100)
        iter(batches)
    assert dataset.reads < len(dataset)


def test_weights_that_balance_a_batchs_labels_are_no_blend():
    def collate(samples):
        y = torch.tensor([label for _, label in samples])
        return pad_sequence([x for x, _ in samples], batch_first=True), y, 1 / y.bincount()[y]

    samples = [(torch.ones(1 + n), n % 3) for n in range(8)]
    rules = RuleSet([Rule("r", lambda x: x[0] == 2, "a", lambda x, _: 2 * x)], RULES.labels)
    ((batch, made),) = RuleLoader(DataLoader(samples, 8, collate_fn=collate), rules)
    assert made.real is None
    torch.testing.assert_close(made.batch, (2 * batch[0], *batch[1:]))


def test_persistent_workers_end_with_the_fit():
    others, run = set(multiprocessing.active_children()), trainer(plugin())
    run.fit(Plain(), datamodule=RuleAugmentDataModule(loader(num_workers=1, persistent_workers=True), RULES))
    assert set(multiprocessing.active_children()) <= others
