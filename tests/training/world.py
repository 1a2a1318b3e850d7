"""A small task, a user's module for it, and the same training written by hand in plain PyTorch.

The two rules match disjoint rows and their generators draw nothing, so the reference needs none of the package.
"""

import copy
from contextlib import nullcontext

import lightning.pytorch as L
import pytorch_lightning as PL
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from lightning_dfdl import DomainFaithfulCallback, Never, Rule, RuleAugmentDataModule, RuleSet
from lightning_dfdl.rules import Between, SetField

ALPHA, BETA = 0.3, 0.4
RULES = RuleSet(
    [
        Rule("high", Between(low=0.5, field=0), {"a": 0.8, "b": 0.2}, SetField(1, 2.0), applies_to="matching"),
        Rule("low", Between(high=-0.5, field=0), Never("c"), SetField(2, -2.0), applies_to="matching"),
    ],
    labels=["a", "b", "c"],
)
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
FORWARD = {"forward": lambda module, batch: module(batch[0])}


def rows(count=24, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 4, generator=generator), torch.randint(3, (count,), generator=generator)


def loader(count=24, batch_size=8, seed=0, **kwargs):
    return DataLoader(TensorDataset(*rows(count, seed)), batch_size=batch_size, **kwargs)


class _EachEpoch(DistributedSampler):
    def __iter__(self):
        yield from super().__iter__()
        self.epoch += 1


def shuffled():
    """Return, for one process, the batches that two ranks see between them."""
    return loader(sampler=_EachEpoch(range(24), num_replicas=1, rank=0))


class Net(nn.Module):
    def __init__(self, noisy=False):
        super().__init__()
        torch.manual_seed(1)
        extra = [nn.BatchNorm1d(8), nn.Dropout(0.3)] if noisy else []
        self.trunk, self.out = nn.Sequential(nn.Linear(4, 8), *extra, nn.Tanh()), nn.Linear(8, 3)

    def forward(self, x):
        return self.out(self.trunk(x))


def sgd(net):
    return torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)


class Steps:
    def __init__(self, net=None, optimizers=sgd):
        super().__init__()
        self.net, self.make_optimizers = Net() if net is None else net, optimizers

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.make_optimizers(self.net)


class Plain(Steps, L.LightningModule):
    pass


class PlainStandalone(Steps, PL.LightningModule):
    pass


class Validated(Plain):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)


def trainer(*callbacks, namespace=L, **kwargs):
    return namespace.Trainer(callbacks=list(callbacks), **{"max_epochs": 2, "accelerator": "cpu", **QUIET, **kwargs})


def plugin(rules=RULES, **kwargs):
    return DomainFaithfulCallback(rules, **{"alpha": ALPHA, "beta": BETA, "balanced": False, **kwargs})


def fit(module, data=None, *, rules=RULES, callback=None, wrap=None, **kwargs):
    """Train with the plugin, and return the callback."""
    callback = plugin(rules, **callback or {})
    namespace = PL if isinstance(module, PL.LightningModule) else L
    datamodule = RuleAugmentDataModule(loader() if data is None else data, rules, **wrap or {})
    trainer(callback, namespace=namespace, **kwargs).fit(module, datamodule=datamodule)
    return callback


def plain_loop(
    net, batches, rule_loss, epochs=2, optimizer=None, *, task=F.cross_entropy, backward=torch.Tensor.backward
):
    """Train with ``RuleLoss`` as a user without Lightning would, and return the network."""
    optimizer = optimizer or sgd(net)
    for _ in range(epochs):
        for batch, made in batches:
            with rule_loss.watch(net, batch) as step:
                loss = task(net(batch[0]), batch[1])
            optimizer.zero_grad()
            backward(step.total(loss, made, lambda batch: net(batch[0])))
            optimizer.step()
            rule_loss.update()
    return net


def new_head(width=8, concepts=3, dtype=torch.float32):
    with torch.random.fork_rng():
        head = nn.Linear(width, concepts)
    uniform = torch.rand(concepts, width, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    head.weight.data, head.bias.data = (2 * uniform - 1) / width**0.5, torch.zeros(concepts)
    return head.to(dtype)


def edited(x):
    high, low, made = x[:, 0] >= 0.5, x[:, 0] <= -0.5, x.clone()
    made[high, 1], made[low, 2] = 2.0, -2.0
    return made, high, low


def rule_cost(logits, high, low):
    p = logits.to(torch.promote_types(logits.dtype, torch.float32)).softmax(dim=1)
    soft = -(0.8 * p[:, 0].log() + 0.2 * p[:, 1].log())
    return (soft * high - (1 - p[:, 2]).log() * low).sum() / len(p)


def with_real_statistics(trunk, real, made):
    if not any(isinstance(layer, nn.BatchNorm1d) for layer in trunk.modules()):
        return trunk(made)
    first, norm, *rest = trunk
    real, made = first(real).to(norm.weight.dtype), first(made)
    return nn.Sequential(*rest)(
        (made - real.mean(0)) / (real.var(0, correction=0) + norm.eps).sqrt() * norm.weight + norm.bias
    )


def hand_loss(net, head, x, y, on="both", alpha=ALPHA, beta=BETA, prepare=lambda x: x):
    made, high, low = edited(x)
    z = net.trunk(prepare(x))
    task = F.cross_entropy(net.out(z), y)
    with torch.random.fork_rng():
        z_made = with_real_statistics(net.trunk, prepare(x), prepare(made))
    out_made = net.out(z_made)
    with torch.autocast(x.device.type, enabled=False):
        dtype = head.weight.dtype
        concept = F.cross_entropy(head(z.to(dtype)), y)
        on_head = rule_cost(head(z_made.to(dtype)), high, low) if on != "output" else 0
        on_output = rule_cost(out_made, high, low) if on != "head" else 0
    return (1 - alpha) * task + alpha * (beta * concept + (1 - beta) * (on_head + on_output))


def by_hand(
    net=None,
    data=None,
    *,
    optimizers=sgd,
    epochs=2,
    accumulate=1,
    clip=None,
    autocast=None,
    scaler=None,
    loss=hand_loss,
    head=None,
    **terms,
):
    """Return the network and the head after a plain loop."""
    net, data = net or Net(), loader() if data is None else data
    first = next(net.parameters())
    head = (head or new_head(dtype=first.dtype)).to(first.device)
    made = optimizers(net)
    ours, schedule = (made["optimizer"], made["lr_scheduler"]) if isinstance(made, dict) else (made, None)
    ours = ours if isinstance(ours, list) else [ours]
    heads = torch.optim.Adam(head.parameters(), lr=1e-3)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)

    def backward(batch, zero):
        if zero:
            net.zero_grad()
            head.zero_grad()
        with torch.autocast(first.device.type, autocast) if autocast else nullcontext():
            if isinstance(batch, list):
                batch = [part.to(first.device, first.dtype if part.is_floating_point() else None) for part in batch]
            value = loss(net, head, *(batch if isinstance(batch, list) else [batch]), **terms) / accumulate
        scaler.scale(value).backward()
        return value

    for _ in range(epochs):
        batches = list(data)
        for number, batch in enumerate(batches):
            if isinstance(ours[0], torch.optim.LBFGS):
                ours[0].step(lambda batch=batch: backward(batch, zero=True))
                heads.step()
                continue
            backward(batch, zero=number % accumulate == 0)
            if (number + 1) % accumulate and number + 1 < len(batches):
                continue
            for optimizer in [*ours, heads]:
                scaler.unscale_(optimizer)
                if clip:
                    nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], clip)
            overflow = any(not p.grad.isfinite().all() for p in net.parameters() if p.grad is not None)
            for optimizer in ours if overflow else [*ours, heads]:
                scaler.step(optimizer)
            scaler.update()
            if schedule and schedule["interval"] == "step":
                schedule["scheduler"].step()
        if schedule and schedule["interval"] == "epoch":
            schedule["scheduler"].step(1.0)
    return net, head


class HandWritten(Plain):
    """The loss by hand inside Lightning, as the reference where Lightning's own callbacks take part."""

    def __init__(self, net=None):
        super().__init__(net)
        head = new_head()
        self.outside = head, torch.optim.Adam(head.parameters(), lr=1e-3)

    def training_step(self, batch, batch_idx):
        self.outside[1].zero_grad()
        return hand_loss(self.net, self.outside[0], *batch)

    def on_train_batch_end(self, *args):
        self.outside[1].step()


def weights(module):
    return copy.deepcopy(module.state_dict())


def assert_same(ours, theirs, tolerance=2e-6):
    ours, theirs = (part if isinstance(part, dict) else part.state_dict() for part in (ours, theirs))
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=tolerance, check_device=False)
