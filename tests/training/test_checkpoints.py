import pickle
import pickletools
import zipfile

import lightning.pytorch as L
import pytest
import torch

from lightning_dfdl import DFDLError, DFDLWarning, Rule, RuleAugmentDataModule, RuleSet
from lightning_dfdl.rules import Between
from tests.training.test_two_ranks import RANDOM
from tests.training.world import RULES, Plain, Validated, assert_same, by_hand, loader, plugin, sgd, trainer


class Stateful(L.LightningDataModule):
    def __init__(self, workers=0):
        super().__init__()
        self.save_hyperparameters()
        self.marker = "new"

    def train_dataloader(self):
        return loader(num_workers=self.hparams.workers, persistent_workers=bool(self.hparams.workers))

    def val_dataloader(self):
        return loader(seed=1)

    def state_dict(self):
        return {"marker": "restored"}

    def load_state_dict(self, state):
        self.marker = state["marker"]


def run(epochs, rules=RULES, resume=None, *, workers=0, at_epoch_end=True, **callback):
    module, data = Validated(), Stateful(workers)
    saver = L.callbacks.ModelCheckpoint(f"after{epochs}", save_on_train_epoch_end=at_epoch_end)
    ours = [] if rules is None else [plugin(rules, **callback)]
    trainer(saver, *ours, max_epochs=epochs, enable_checkpointing=True).fit(
        module, datamodule=RuleAugmentDataModule(data, rules) if ours else data, ckpt_path=resume
    )
    module.data, module.path, module.callback = data, saver.best_model_path, ours and ours[0]
    return module


pytestmark = pytest.mark.filterwarnings("ignore:.*(The dirpath has changed|Be aware that when using|exists and is not)")


def test_the_checkpoint_loads_strictly_into_the_plain_class_without_this_package():
    trained = run(2)
    assert_same(Plain.load_from_checkpoint(trained.path, strict=True, weights_only=True), trained, 0)
    with zipfile.ZipFile(trained.path) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("data.pkl"))
        assert not any("lightning_dfdl" in str(arg) for _, arg, _ in pickletools.genops(archive.read(name)))
    assert torch.load(trained.path, weights_only=True)["datamodule_hyper_parameters"] == {"workers": 0}


@pytest.mark.parametrize(("workers", "at_epoch_end"), [(0, True), (0, False), (1, True), (1, False)])
def test_two_and_two_epochs_equal_four(workers, at_epoch_end):
    options = {"workers": workers, "at_epoch_end": at_epoch_end}
    resumed, whole = run(4, RANDOM, run(2, RANDOM, **options).path, **options), run(4, RANDOM)
    assert_same(resumed, whole, 0)
    assert_same(resumed.callback.head, whole.callback.head, 0)


def continued(net, first, then):
    optimizer = sgd(net)
    for alpha in (first, then):
        by_hand(net, optimizers=lambda net: optimizer, alpha=alpha)
    return net


@pytest.mark.parametrize(("first", "then"), [(None, RULES), (RULES, None)], ids=["plain to plugin", "plugin to plain"])
def test_resuming_with_and_without_the_plugin(first, then):
    resumed = run(4, then, run(2, first).path)
    assert_same(resumed.net, continued(Plain().net, *(0.0 if rules is None else 0.3 for rules in (first, then))))
    assert resumed.data.marker == "restored"


def test_resuming_with_edited_rules_says_what_changed_and_keeps_the_rows_that_fit():
    first = run(2)
    high = RULES[0]
    edited = RuleSet(
        [
            Rule("high", high.when, "a", high.counterfactual, applies_to="matching"),
            Rule("new", Between(low=0, field=3), "rest"),
        ],
        labels=["a", "b", "c"],
        concepts={"rest": ["b", "c"]},
    )
    with pytest.warns(
        DFDLWarning, match="added rule 'new'; removed rule 'low'; changed the `then` of rule 'high'.*1 of 2"
    ):
        resumed = run(2, edited, first.path)
    assert torch.equal(resumed.callback.head.weight[1], first.callback.head.weight[0])
    with pytest.warns(DFDLWarning):
        assert not torch.equal(run(3, edited, first.path).callback.head.weight[1], first.callback.head.weight[0])


def test_a_state_from_a_newer_version_is_refused():
    with pytest.raises(DFDLError, match=r"format version 4.*Upgrade"):
        plugin().load_state_dict({"version": 4})


def test_a_wrapped_stateful_data_module_pickles():
    twin = pickle.loads(pickle.dumps(RuleAugmentDataModule(Stateful(), RULES)))
    assert isinstance(twin, RuleAugmentDataModule)
    assert (twin.marker, twin.state_dict(), type(twin).__qualname__) == ("new", {"marker": "restored"}, "Stateful")
