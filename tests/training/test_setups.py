"""Every set-up that users have, against the hand-written loop of ``world.py``."""

import copy
import pickle
from dataclasses import dataclass, field

import lightning.pytorch as L
import pytest
import pytorch_lightning as PL
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    SequentialSampler,
    TensorDataset,
    default_collate,
)

from lightning_dfdl import RuleAugmentDataModule
from tests.training.world import (
    RULES,
    HandWritten,
    Net,
    Plain,
    Steps,
    assert_same,
    by_hand,
    fit,
    loader,
    plugin,
    rows,
    sgd,
    trainer,
    weights,
)


def groups(schedule, interval="step"):
    def make(net):
        optimizer = torch.optim.SGD(
            [{"params": net.trunk.parameters(), "lr": 0.2}, {"params": net.out.parameters()}], lr=0.1
        )
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": schedule(optimizer), "interval": interval, "monitor": "flat"},
        }

    return make


def two_optimizers(net):
    return [torch.optim.Adam(net.trunk.parameters(), lr=0.01), sgd(net.out)]


def lbfgs(net):
    return torch.optim.LBFGS(net.parameters(), max_iter=3, line_search_fn="strong_wolfe")


class LogsFlat(Steps):
    def on_train_epoch_end(self):
        self.log("flat", 1.0)


class Manual(Steps):
    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizers = self.optimizers() if len(self.trainer.optimizers) > 1 else [self.optimizers()]
        for optimizer in optimizers:
            optimizer.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        for optimizer in optimizers:
            optimizer.step()


class ManualAccumulating(Manual):
    def training_step(self, batch, batch_idx):
        if batch_idx == 0:
            self.optimizers().zero_grad()
        self.manual_backward(Steps.training_step(self, batch, batch_idx) / 3)
        if batch_idx == 2:
            self.optimizers().step()


class ManualClosure(Manual):
    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            loss = Steps.training_step(self, batch, batch_idx)
            self.manual_backward(loss)
            return loss

        self.optimizers().step(closure=closure)


class ReturnsDict(Steps):
    def training_step(self, batch, batch_idx):
        return {"loss": super().training_step(batch, batch_idx), "rows": len(batch[0])}


class SkipsSecond(Steps):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else super().training_step(batch, batch_idx)


class NoForward(Steps):
    forward = None

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net.out(self.net.trunk(batch[0])), batch[1])


class BuiltLate(Steps):
    def __init__(self, *args):
        super().__init__(*args)
        self.later, self.net = [self.net], None

    def configure_model(self):
        self.net = self.later[0]


class Checkpointed(Steps):
    reentrant = False

    def forward(self, x):
        return self.net.out(checkpoint(self.net.trunk, x.clone().requires_grad_(), use_reentrant=self.reentrant))


class Reentrant(Checkpointed):
    reentrant = True


class CheckpointedWhole(Steps):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(checkpoint(self.net, batch[0], use_reentrant=False), batch[1])


class Softmaxed(Steps):
    def forward(self, x):
        return self.net(x).softmax(dim=1)

    def training_step(self, batch, batch_idx):
        return F.nll_loss(self(batch[0]).log(), batch[1])


class RunsTwice(Steps):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + 0 * self(-batch[0]).sum()


class PeeksFirst(Steps):
    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            self(-batch[0])
        return super().training_step(batch, batch_idx)


class AuxiliaryLast(Steps):
    def __init__(self, *args):
        super().__init__(*args)
        self.aux = nn.Linear(8, 5)

    def forward(self, x):
        z = self.net.trunk(x)
        return self.net.out(z) + 0 * self.aux(z).sum()


class Normalises(Steps):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] * 2, batch[1]]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] - 1, batch[1]]


class PopsKeys(Steps):
    def training_step(self, batch, batch_idx):
        y = batch.pop("y")
        return F.cross_entropy(self(batch.pop("x")), y)


class Combined(Steps):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch["main"], batch_idx) + 0 * batch["other"].pop(0).sum()


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*rows(), strict=True)


class Dicts(TensorDataset):
    def __getitem__(self, row):
        return dict(zip("xy", super().__getitem__(row), strict=True))


def popping_collate(samples):
    labels = torch.stack([sample.pop("y") for sample in samples])
    return {**default_collate(samples), "y": labels}


def dicts(**kwargs):
    return lambda namespace: DataLoader(Dicts(*rows()), batch_size=8, **kwargs)


def combined(namespace):
    return namespace.utilities.CombinedLoader({"other": loader(8, 4), "main": loader()}, "max_size_cycle")


def frozen_trunk():
    net = Net()
    net.trunk.requires_grad_(False)
    return net


def scaled(init_scale):
    return torch.amp.GradScaler("cpu", init_scale=init_scale, growth_interval=2)


def first_output(module, batch):
    return module(batch[0])


@dataclass
class Case:
    steps: type = Steps
    net: object = Net
    optimizers: object = sgd
    data: object = lambda namespace: loader()
    callback: dict = field(default_factory=dict)
    wrap: dict = field(default_factory=dict)
    trainer: object = lambda namespace: {}
    hand: object = dict
    tolerance: float = 2e-6


def with_scaler(init_scale):
    return Case(
        trainer=lambda ns: {
            "plugins": [ns.plugins.MixedPrecision("16-mixed", "cpu", scaled(init_scale))],
            "gradient_clip_val": 0.5,
        },
        hand=lambda: {"autocast": torch.half, "scaler": scaled(init_scale), "clip": 0.5},
        tolerance=3e-4,
    )


def noisy():
    return Net(noisy=True)


CASES = {
    "Eq. 1": Case(callback={"on": "head"}, hand=lambda: {"on": "head"}),
    "on both": Case(),
    "on output": Case(callback={"on": "output"}, hand=lambda: {"on": "output"}),
    "beta 0": Case(callback={"beta": 0}, hand=lambda: {"beta": 0}),
    "beta 1": Case(callback={"beta": 1}, hand=lambda: {"beta": 1}),
    "Adam on a submodule": Case(optimizers=lambda net: torch.optim.Adam(net.trunk.parameters(), lr=0.01)),
    "groups, OneCycle": Case(optimizers=groups(lambda o: lr_scheduler.OneCycleLR(o, [0.2, 0.1], total_steps=7))),
    "groups, Lambda": Case(optimizers=groups(lambda o: lr_scheduler.LambdaLR(o, [lambda n: 0.9**n, lambda n: 1]))),
    "groups, Plateau": Case(
        LogsFlat,
        optimizers=groups(lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0), "epoch"),
        trainer=lambda ns: {"max_epochs": 3},
        hand=lambda: {"epochs": 3},
    ),
    "LBFGS": Case(
        net=lambda: Net().double(), optimizers=lbfgs, trainer=lambda ns: {"precision": "64-true"}, tolerance=1e-9
    ),
    "manual": Case(Manual),
    "manual, two optimizers": Case(Manual, optimizers=two_optimizers),
    "manual, closure": Case(ManualClosure),
    "manual, forward=": Case(Manual, callback={"forward": first_output}),
    "accumulation with clipping": Case(
        trainer=lambda ns: {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05},
        hand=lambda: {"accumulate": 2, "clip": 0.05},
    ),
    "bf16-mixed": Case(
        trainer=lambda ns: {"precision": "bf16-mixed"}, hand=lambda: {"autocast": torch.bfloat16}, tolerance=1e-3
    ),
    "16-mixed": with_scaler(2.0**8),
    "16-mixed, overflowing": with_scaler(2.0**21),
    "64-true": Case(net=lambda: Net().double(), trainer=lambda ns: {"precision": "64-true"}, tolerance=1e-12),
    "dict return": Case(ReturnsDict),
    "None return": Case(SkipsSecond, hand=lambda: {"data": list(loader())[::2]}),
    "no forward": Case(NoForward),
    "configure_model": Case(BuiltLate),
    "BatchNorm with dropout": Case(net=noisy),
    "BatchNorm with dropout, forward=": Case(net=noisy, callback={"forward": first_output}),
    "gradient checkpointing": Case(Checkpointed),
    "gradient checkpointing, reentrant": Case(Reentrant),
    "gradient checkpointing around the last layer": Case(CheckpointedWhole),
    "softmax in the model": Case(Softmaxed),
    "a layer run twice, forward=": Case(RunsTwice, callback={"forward": first_output}),
    "a layer run twice, call=": Case(RunsTwice, callback={"call": 0}),
    "a run without gradients first": Case(PeeksFirst),
    "an auxiliary head runs last": Case(AuxiliaryLast),
    "layer=": Case(callback={"layer": "net.out"}),
    "frozen trunk": Case(net=frozen_trunk),
    "batch-transfer hooks": Case(Normalises, hand=lambda: {"prepare": lambda x: 2 * x - 1}),
    "dict samples": Case(PopsKeys, data=dicts(), wrap={"inputs": "x", "target": "y"}),
    "a collate that pops keys": Case(
        PopsKeys, data=dicts(collate_fn=popping_collate), wrap={"inputs": "x", "target": "y"}
    ),
    "getters and setters": Case(
        PopsKeys,
        data=dicts(),
        wrap={"inputs": (lambda s: s["x"], lambda s, x: {**s, "x": x}), "target": lambda s: s["y"]},
    ),
    "2 workers": Case(data=lambda ns: loader(num_workers=2)),
    "persistent workers": Case(data=lambda ns: loader(num_workers=2, persistent_workers=True)),
    "IterableDataset": Case(data=lambda ns: DataLoader(Stream(), batch_size=8)),
    "CombinedLoader": Case(Combined, data=combined, wrap={"loader": "main"}),
    "a dict of loaders": Case(Combined, data=lambda ns: {"main": loader(), "other": loader(8, 4)}),
    "batch_sampler": Case(
        data=lambda ns: DataLoader(
            TensorDataset(*rows()), batch_sampler=BatchSampler(SequentialSampler(range(24)), 8, False)
        )
    ),
    "uneven last batch": Case(data=lambda ns: loader(batch_size=10), hand=lambda: {"data": loader(batch_size=10)}),
}


@pytest.mark.filterwarnings("ignore:.*(training_step. returned .None|in `LightningModule` but have|lr_scheduler.step)")
@pytest.mark.parametrize("namespace", [L, PL], ids=["lightning", "pytorch_lightning"])
@pytest.mark.parametrize("name", CASES)
def test_weights_equal_the_hand_written_loop(name, namespace):
    case = CASES[name]
    module = type("Users", (case.steps, namespace.LightningModule), {})(case.net(), case.optimizers)
    callback = fit(module, case.data(namespace), callback=case.callback, wrap=case.wrap, **case.trainer(namespace))
    net, head = by_hand(case.net(), optimizers=case.optimizers, **case.hand())
    assert_same(module.net, net, case.tolerance)
    assert_same(callback.head, head, case.tolerance)


def test_the_reference_can_tell_the_terms_apart():
    for other in ({"on": "head"}, {"on": "output"}, {"alpha": 0.29}, {"beta": 0.39}):
        with pytest.raises(AssertionError):
            assert_same(by_hand()[0], by_hand(**other)[0], 1e-4)


def test_manual_accumulation_adds_whole_rule_terms_to_the_loss_it_is_given():
    module = type("Users", (ManualAccumulating, L.LightningModule), {})()
    fit(module)
    # The step divides its own loss by 3: (1 - a) L / 3 + a R = c ((1 - a') L + a' R), with c = 0.7 / 3 + 0.3.
    scale = 0.7 / 3 + 0.3
    net, _ = by_hand(
        optimizers=lambda net: torch.optim.SGD(net.parameters(), 0.1 * 3 * scale, 0.5), accumulate=3, alpha=0.3 / scale
    )
    assert_same(module.net, net)


def test_checkpointing_keeps_counterfactuals_out_of_batchnorm_statistics():
    def statistics(alpha):
        module = type("Users", (Checkpointed, L.LightningModule), {})(noisy())
        fit(module, callback={"alpha": alpha}, max_steps=1)
        return dict(module.named_buffers())

    assert_same(statistics(0.3), statistics(0), 0)


AVERAGERS = {
    "EMA": lambda: L.callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.6)),
    "SWA": lambda: L.callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=1, annealing_epochs=1, device="cpu"),
}


@pytest.mark.parametrize("order", [1, -1], ids=["before", "after"])
@pytest.mark.parametrize("name", AVERAGERS)
def test_weight_averaging(name, order):
    ours, theirs = Plain(noisy()), HandWritten(noisy())
    torch.manual_seed(5)
    trainer(*[AVERAGERS[name](), plugin()][::order], max_epochs=3).fit(
        ours, datamodule=RuleAugmentDataModule(loader(), RULES)
    )
    torch.manual_seed(5)
    trainer(AVERAGERS[name](), max_epochs=3).fit(theirs, loader())
    assert_same(ours, theirs)


class Data(L.LightningDataModule):
    def __init__(self, batch_size=8):
        super().__init__()
        self.save_hyperparameters()
        self.batch_size = batch_size

    def train_dataloader(self):
        return loader(batch_size=self.batch_size)


def test_lr_find_sees_the_rule_loss_and_leaves_no_trace():
    def search(module, datamodule, *callbacks):
        run = trainer(*callbacks)
        L.tuner.Tuner(run).lr_find(
            module, datamodule=datamodule, min_lr=0.05, max_lr=0.2, num_training=6, update_attr=False
        )
        return run

    module, data, terms = Plain(), RuleAugmentDataModule(Data(), RULES), []
    module.on_before_backward = lambda loss: terms.extend(module.trainer.callback_metrics)
    run = search(module, data, plugin())
    assert "dfdl/output_loss" in terms
    run.fit(module, datamodule=data)
    theirs = HandWritten()
    run = search(theirs, Data())
    theirs.outside = HandWritten().outside
    run.fit(theirs, datamodule=Data())
    assert_same(module, theirs)


def test_scale_batch_size_reaches_the_wrapped_data_module():
    module, inner = Plain(), Data(batch_size=2)
    run, data = trainer(plugin()), RuleAugmentDataModule(inner, RULES)
    found = L.tuner.Tuner(run).scale_batch_size(module, datamodule=data, max_trials=2, steps_per_trial=1)
    assert inner.batch_size == found > 2
    run.fit(module, datamodule=data)
    assert_same(module.net, by_hand(data=loader(batch_size=found))[0])


def test_fit_twice():
    def plain_sgd(net):
        return torch.optim.SGD(net.parameters(), lr=0.1)

    module, run, data = Plain(optimizers=plain_sgd), trainer(plugin()), RuleAugmentDataModule(loader(), RULES)
    run.fit(module, datamodule=data)
    run.fit_loop.max_epochs = 4
    run.fit(module, datamodule=data)
    assert_same(module.net, by_hand(optimizers=plain_sgd, epochs=4)[0])


def test_the_module_pickles_and_copies_between_steps():
    class Copier(L.Callback):
        def on_train_batch_end(self, trainer, module, *args):
            self.copies = [pickle.loads(pickle.dumps(module)), copy.deepcopy(module)]

    module, copier = Plain(), Copier()
    trainer(plugin(), copier).fit(module, datamodule=RuleAugmentDataModule(loader(), RULES))
    for twin in copier.copies:
        assert_same(twin, module, 0)
        assert "training_step" not in vars(twin)


def test_alpha_may_be_a_schedule():
    module, steps = Plain(), []
    fit(module, callback={"alpha": lambda step: steps.append(step) or 0.3 * (step < 3)})
    assert steps == list(range(6))
    alphas = iter([0.3] * 3 + [0.0] * 3)
    from tests.training.world import hand_loss

    assert_same(module.net, by_hand(loss=lambda *args: hand_loss(*args, alpha=next(alphas)))[0])


@pytest.mark.parametrize("what", ["network", "network, fullgraph", "module", "in place"])
def test_torch_compile(what):
    runs, graphs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: runs.append(1) or graph(*args)

    torch.compiler.reset()
    net = Net()
    module = Plain(net)
    if what == "module":
        module = torch.compile(module, backend=backend)
    elif what == "in place":
        net.compile(backend=backend)
    else:
        module.net = torch.compile(net, backend=backend, fullgraph="fullgraph" in what)
    fit(module)
    assert_same(net, by_hand()[0])
    assert len(runs) >= 2 * 5, "both passes of every step after the first run compiled"
    assert len(graphs) <= 4, "steps do not recompile"
    before = weights(net)
    torch.testing.assert_close(module(rows()[0]), net.out(net.trunk(rows()[0])))
    assert_same(net, before, 0)


def test_a_network_that_was_compiled_and_run_before():
    torch.compiler.reset()
    net = Net()
    module = Plain(torch.compile(net, backend="eager"))
    module(rows(8)[0])
    fit(module)
    assert_same(net, by_hand()[0])


def test_lightning_cli_yaml(tmp_path, monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    config = tmp_path / "config.yaml"
    config.write_text(
        """
seed_everything: 0
model: {class_path: tests.training.test_setups.Configured}
data:
  class_path: lightning_dfdl.RuleAugmentDataModule
  init_args:
    data: {class_path: tests.training.test_setups.Data, init_args: {batch_size: 8}}
    rules: &rules
      class_path: tests.training.test_setups.the_rules
trainer:
  max_epochs: 2
  accelerator: cpu
  enable_progress_bar: false
  logger: {class_path: lightning.pytorch.loggers.CSVLogger, init_args: {save_dir: logs}}
  callbacks:
    - class_path: lightning_dfdl.DomainFaithfulCallback
      init_args: {rules: *rules, alpha: 0.3, beta: 0.4, balanced: false}
"""
    )
    monkeypatch.setattr("sys.argv", ["main.py", "fit", "--config", str(config)])
    assert_same(LightningCLI().model.net, by_hand()[0])


class Configured(Plain):
    def __init__(self):
        super().__init__()


def the_rules() -> type(RULES):
    return RULES


class Remembered(L.LightningDataModule):
    def __init__(self, batch_size: int = 32, seed: int = 42):
        super().__init__()
        self.save_hyperparameters()


def test_a_data_module_keeps_its_hyperparameters_under_the_cli(monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    monkeypatch.setattr("sys.argv", ["main.py"])
    data = {"class_path": f"{__name__}.Remembered", "init_args": {"seed": 7}}
    arguments = {"data": data, "rules": {"class_path": f"{__name__}.the_rules"}}
    wrapper = {"class_path": "lightning_dfdl.RuleAugmentDataModule", "init_args": arguments}
    bare, wrapped = (LightningCLI(Configured, args={"data": own}, run=False).datamodule for own in (data, wrapper))
    assert wrapped.hparams == wrapped.hparams_initial == bare.hparams and wrapped.hparams.seed == 7
