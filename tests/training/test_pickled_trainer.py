"""A data module knows its trainer, so whatever pickles the one in the middle of a run pickles the other."""

import pickle
from multiprocessing.reduction import ForkingPickler

import lightning.pytorch as L
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import default_collate

from lightning_dfdl import GuardCallback, Never, Rule, RuleAugmentDataModule, RuleSet, search
from lightning_dfdl.rules import Between
from lightning_dfdl.smoothing import ConsistencyCallback, SmoothAdvCallback
from tests.training.world import (
    FORWARD,
    QUIET,
    RULES,
    Plain,
    Validated,
    assert_same,
    by_hand,
    fit,
    loader,
    plugin,
    trainer,
)


class Data(L.LightningDataModule):
    def __init__(self, **workers):
        super().__init__()
        self.workers = workers

    def collate(self, rows):
        return default_collate(rows)

    def train_dataloader(self):
        return loader(collate_fn=self.collate, **self.workers)

    def val_dataloader(self):
        return loader()


class Spawns(L.Callback):
    """Pickles the trainer as a spawned worker gets it, wherever Lightning may start one."""

    times = 0

    def send(self, trainer, *_):
        assert isinstance(pickle.loads(ForkingPickler.dumps(trainer)), L.Trainer)
        self.times += 1

    on_fit_start = on_train_batch_end = on_validation_end = on_predict_batch_end = send


class Predicts(Plain):
    def predict_step(self, batch, batch_idx):
        return self(batch[0])


class KnowsItsData(Validated):
    def __init__(self, data):
        super().__init__()
        self.save_hyperparameters(logger=False)


def test_a_method_of_the_data_module_collates_in_a_spawned_worker():
    module = Validated()
    fit(module, Data(num_workers=1, multiprocessing_context="spawn"), max_epochs=1, limit_val_batches=0)
    assert_same(module.net, by_hand(epochs=1)[0])


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_data_module_among_the_hyperparameters(tmp_path, weights_only):
    data, saver = Data(), ModelCheckpoint(tmp_path, save_weights_only=weights_only)
    trainer(plugin(), saver, enable_checkpointing=True).fit(KnowsItsData(data), RuleAugmentDataModule(data, RULES))
    loaded = KnowsItsData.load_from_checkpoint(saver.best_model_path, weights_only=False)
    assert_same(loaded.net, by_hand()[0])


def test_lambdas_of_the_callback_go_along_and_training_is_the_same(tmp_path):
    module, spawns = Validated(), Spawns()
    callback = plugin(alpha=lambda step: 0.3, pooling=lambda values: values, **FORWARD)
    trainer(callback, spawns, logger=CSVLogger(tmp_path), max_epochs=1).fit(
        module, RuleAugmentDataModule(Data(), RULES)
    )
    assert spawns.times == 6
    assert_same(module.net, by_hand(epochs=1)[0])


@pytest.mark.parametrize("noise", [ConsistencyCallback(0.25), SmoothAdvCallback(0.25)], ids=type)
def test_under_robust_training(noise):
    spawns = Spawns()
    trainer(noise, spawns, max_epochs=1).fit(Validated(), Data())
    assert spawns.times == 6


@pytest.mark.filterwarnings("ignore:The rules did not help")
def test_in_a_search():
    options = {**QUIET, "accelerator": "cpu", "max_epochs": 1, "callbacks": [Spawns()]}
    best = search(Validated, RuleAugmentDataModule(Data(), RULES), RULES, "val_loss", "min", 2, options)
    assert best.to_frame()["metric"].notna().tolist() == [True, True]


def test_under_the_guard():
    rules = RuleSet([Rule("r", Between(high=9, field=0), Never(["a", "b"]), level="must")], RULES.labels)
    spawns = Spawns()
    batches = trainer(GuardCallback(rules), spawns).predict(Predicts(), loader())
    assert spawns.times == 3
    assert {int(label) for batch in batches for label in batch.predictions} == {2}
