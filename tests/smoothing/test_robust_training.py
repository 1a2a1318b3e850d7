import copy

import lightning.pytorch as L
import pytest
import pytorch_lightning as PL
import torch
from torch import nn
from torch.nn import functional as F

from lightning_dfdl import RuleAugmentDataModule, certify
from lightning_dfdl.errors import SetupError
from lightning_dfdl.smoothing import ConsistencyCallback, DenoisedClassifier, GaussianNoiseCallback, SmoothAdvCallback
from lightning_dfdl.smoothing.robust_losses import consistency_loss, smooth_attack
from tests.devices.stand_in import on_stand_in
from tests.training.world import RULES, Net, Plain, PlainStandalone, assert_same, loader, plugin, rows, sgd, trainer

SIGMA = 0.5


def consistency(**options):
    return ConsistencyCallback(SIGMA, **{"weight": 3, "warmup": 0, "seed": 0} | options)


def smoothadv(**options):
    return SmoothAdvCallback(SIGMA, **{"epsilon": 0.7, "steps": 2, "warmup": 0, "seed": 0} | options)


def trained(module, *callbacks, data=None, **options):
    package = PL if isinstance(module, PL.LightningModule) else L
    trainer(*callbacks, namespace=package, **options).fit(module, loader() if data is None else data)
    return module


def watched(module):
    seen = []
    module.net.register_forward_pre_hook(lambda net, args: seen.append((args[0].detach().clone(), net.training)))
    return seen


def test_the_consistency_loss_is_the_papers():
    logits = torch.randn(3, 5, 4, dtype=torch.float64)
    each = torch.distributions.Categorical(logits=logits)
    mean = torch.distributions.Categorical(each.probs.mean(dim=0))
    expected = 5 * torch.distributions.kl_divergence(mean, each).mean() + 0.5 * mean.entropy().mean()
    masked = torch.cat([logits, torch.full_like(logits[..., :1], -torch.inf)], dim=-1)
    assert [float(consistency_loss(z, 5, 0.5)) for z in (logits, masked)] == pytest.approx([float(expected)] * 2)


@pytest.mark.parametrize("steps", [1, 4])
def test_on_a_linear_model_the_attack_is_the_shortest_way_to_the_boundary(steps):
    layer, labels = nn.Linear(6, 2), torch.tensor([0, 1, 1])
    normal = F.normalize(layer.weight[1] - layer.weight[0], dim=0)
    shift = smooth_attack(layer, torch.randn(4, 3, 6), labels, 0.7, steps)
    torch.testing.assert_close(shift, 0.7 * (1 - 2 * labels)[:, None] * normal)
    assert layer.weight.grad is None


class Manual(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        loss = super().training_step(batch, batch_idx)
        self.manual_backward(loss / 2, retain_graph=True)
        self.manual_backward(loss / 2)
        self.optimizers().step()


class ReturnsDict(Plain):
    def training_step(self, batch, batch_idx):
        return {"loss": super().training_step(batch, batch_idx), "other": 1}


class NoForward(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.loss = Net(), nn.CrossEntropyLoss()

    def training_step(self, batch):
        return self.loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return sgd(self.net)


class Probabilities(Plain):
    def forward(self, x):
        return self.net(x).softmax(dim=1)

    def training_step(self, batch, batch_idx):
        return F.nll_loss(self(batch[0]).log(), batch[1])


class Wrapped(Plain):
    def forward(self, x):
        return {"logits": self.net(x), "features": x}

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(x=batch[0])["logits"], batch[1])


def test_consistency_equals_a_loop_written_by_hand():
    module, net = Plain(), Net()
    seen, optimizer = watched(module), sgd(net)
    trained(module, consistency(copies=3))
    for step, (x, y) in enumerate([*loader()] * 2):
        copies = torch.cat([seen[2 * step][0], seen[2 * step + 1][0]]).view(3, 8, 4)
        assert (copies - x).std() == pytest.approx(SIGMA, rel=0.3) and len(copies.flatten(1).unique(dim=0)) == 3
        p = net(copies).softmax(dim=-1)
        mean = p.mean(dim=0)
        term = 3 * (mean * (mean / p).log()).sum(-1).mean() - 0.5 * (mean * mean.log()).sum(-1).mean()
        optimizer.zero_grad()
        (F.nll_loss(p[0].log(), y) + term).backward()
        optimizer.step()
    assert_same(module.net, net)


def test_smoothadv_attacks_in_evaluation_mode_and_the_step_gets_a_shifted_copy():
    module, data = Plain(Net(noisy=True)), [rows(8)]
    seen, before = watched(module), copy.deepcopy(module.net).eval()
    trained(module, smoothadv(steps=1, copies=3), data=loader(8), max_epochs=1)
    (attacked, attack_mode), (stepped, step_mode) = seen[:2]
    noisy, shift = attacked.view(3, 8, 4), torch.zeros(8, 4, requires_grad=True)
    smoothed = before((noisy + shift).flatten(0, 1)).softmax(dim=1).view(3, 8, -1).mean(dim=0)
    (gradient,) = torch.autograd.grad(F.nll_loss(smoothed.log(), data[0][1]), shift)
    torch.testing.assert_close(stepped, noisy[0] + 0.7 * F.normalize(gradient, dim=1))
    assert (attack_mode, step_mode, int(module.net.trunk[1].num_batches_tracked)) == (False, True, 1)


@pytest.mark.parametrize("callback", [consistency, smoothadv])
@pytest.mark.parametrize("kind", [PlainStandalone, Manual, ReturnsDict, NoForward, Probabilities, Wrapped])
def test_every_way_to_write_the_module_trains_alike_and_it_is_left_unpatched(callback, kind):
    module, data = kind(), loader()
    trained(module, callback(), data=data)
    assert_same(module.net, trained(Plain(), callback()).net, 1e-5)
    assert torch.equal(data.dataset.tensors[0], rows()[0])
    assert "manual_backward" not in vars(module) and "training_step" not in vars(module.trainer.strategy)
    assert not any(part._forward_hooks for part in module.modules())


@pytest.mark.parametrize("callback", [consistency, smoothadv])
@pytest.mark.parametrize("squashed", [False, True])
def test_one_binary_output_is_two_classes(callback, squashed):
    class Binary(Plain):
        def forward(self, x):
            z = self.net(x)[:, 0]
            return z.sigmoid() if squashed else z

        def training_step(self, batch, batch_idx):
            return (F.binary_cross_entropy if squashed else F.binary_cross_entropy_with_logits)(
                self(batch[0]), batch[1]
            )

    class TwoColumns(Plain):
        def forward(self, x):
            return F.pad(self.net(x)[:, :1], (1, 0))

    x, y = rows()
    one, two = (torch.utils.data.DataLoader(list(zip(x, labels)), 8) for labels in ((y > 0).float(), (y > 0).long()))  # noqa: B905
    assert_same(trained(Binary(), callback(), data=one), trained(TwoColumns(), callback(), data=two), 1e-5)


def test_with_no_strength_both_are_gaussian_training_and_warmup_starts_there():
    gaussian = trained(Plain(), GaussianNoiseCallback(SIGMA, seed=0))
    for callback in (consistency(weight=0, entropy=0), smoothadv(epsilon=0)):
        assert_same(trained(Plain(), callback), gaussian)
    module = Plain()
    seen = watched(module)
    trained(module, smoothadv(steps=1, copies=1, warmup=0.5))
    shifts = [
        float((after[0] - before[0]).norm(dim=1).mean()) for before, after in zip(seen[1::2], seen[2::2], strict=True)
    ]
    assert shifts == pytest.approx([0.7 / 3, 1.4 / 3, 0.7, 0.7, 0.7], abs=1e-5)


def on_two_ranks():
    trained(DenoisedClassifier(Net(noisy=True), SIGMA, (4,)), devices=2)  # DDP waits for no gradient of the classifier
    return [
        trained(Plain(Net(noisy=True)), make(), devices=2).net.out.weight.tolist() for make in (consistency, smoothadv)
    ]


def test_ranks_stay_in_step(two_ranks):
    first, second = two_ranks(on_two_ranks)
    assert first == second and first[0] != first[1]


@pytest.mark.parametrize("callback", [consistency, smoothadv])
@pytest.mark.parametrize("first", [True, False])
def test_beside_rules(callback, first):
    def run(noise, **options):
        module = Plain()
        callbacks = [noise, plugin(**options)][:: 1 if first else -1]
        trainer(*callbacks).fit(module, datamodule=RuleAugmentDataModule(loader(), RULES))
        return module

    assert_same(run(callback(), alpha=0), trained(Plain(), callback()))
    off = {"weight": 0, "entropy": 0} if callback is consistency else {"epsilon": 1e-9}
    assert_same(run(callback(**off)), run(GaussianNoiseCallback(SIGMA, seed=0)), 1e-5)


@pytest.mark.parametrize("first", [True, False])
def test_an_error_leaves_no_wrapper(first):
    class Fails(Plain):
        def on_after_backward(self):
            raise ZeroDivisionError

    run = trainer(*[consistency(), plugin()][:: 1 if first else -1])
    with pytest.raises(ZeroDivisionError):
        run.fit(Fails(), datamodule=RuleAugmentDataModule(loader(), RULES))
    assert "training_step" not in vars(run.strategy)


@pytest.mark.parametrize("callback", [consistency, smoothadv])
def test_a_compiled_module_trains_alike(callback):
    module = torch.compile(Plain(), backend="eager")
    trainer(callback()).fit(module, loader())
    assert_same(module.net, trained(Plain(), callback()).net, 1e-5)


@on_stand_in
def test_on_a_device_in_mixed_precision(device):
    for callback in (consistency, smoothadv):
        exact = trained(Plain(), callback(), accelerator="gpu")
        assert_same(trained(Plain(), callback(), accelerator="gpu", precision="bf16-mixed"), exact, 0.05)
    trained(DenoisedClassifier(Net(), SIGMA, (4,)), accelerator="gpu")


class Rescales(Plain):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0] * 2), batch[1])


@pytest.mark.parametrize("callback", [consistency, smoothadv])
def test_a_step_that_rescales_its_inputs_is_refused_and_forward_is_the_way_out(callback):
    with pytest.raises(SetupError, match="changes the inputs before it calls the model"):
        trained(Rescales(), callback())
    trained(Rescales(), callback(forward=lambda module, x: module(x * 2)))


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda: consistency(copies=1), "at least 2"),
        (lambda: consistency(weight=-1), "weight must be"),
        (lambda: smoothadv(warmup=10), "share of the run"),
        (lambda: trained(Plain(), smoothadv(target="label")), "target='label' finds nothing"),
        (lambda: trained(Plain(), smoothadv(), GaussianNoiseCallback(1)), "adds the noise itself"),
        (lambda: trained(Plain(), GaussianNoiseCallback(1, inputs=lambda batch: batch[0][:, :4])), "a new tensor"),
        (lambda: DenoisedClassifier(Net(), SIGMA, 4), "an example's shape"),
    ],
)
def test_mistakes(work, message):
    with pytest.raises(SetupError, match=message):
        work()


class Brittle(nn.Module):
    """Right on clean inputs, which lie on the diagonal. It reads them off the diagonal too, where only noise goes."""

    def __init__(self):
        super().__init__()
        self.norm, self.w = nn.BatchNorm1d(4), nn.Parameter(torch.tensor([9.0, -8.0, 9.0, -8.0]))

    def forward(self, x):
        return F.pad((self.norm(x) @ self.w)[:, None], (1, 0))


@pytest.mark.filterwarnings("ignore::lightning_dfdl.DFDLWarning")
@pytest.mark.parametrize("agreement", [0, 1])
def test_a_denoiser_makes_a_brittle_classifier_certifiable_and_leaves_it_as_it_was(agreement):
    torch.manual_seed(0)
    classifier, data = Brittle(), [(torch.full((4,), 2.0 * y - 1), y) for y in (0, 1)]
    before = copy.deepcopy(classifier)
    model = DenoisedClassifier(classifier, SIGMA, (4,), agreement=agreement)
    trained(model, data=torch.utils.data.DataLoader(torch.stack([x for x, _ in data] * 320), 32))
    assert_same(classifier, before, 0)
    assert classifier.training and classifier.w.requires_grad and classifier.w.grad is None
    radii = [certify(one, data, SIGMA, n=1000, progress=False).acr for one in (classifier, model)]
    assert radii[0] < 0.15 and radii[1] > 0.8


def test_the_built_in_denoiser_takes_images_of_any_size():
    assert DenoisedClassifier(nn.Identity(), SIGMA, (3, 13, 5))(torch.rand(2, 3, 13, 5)).shape == (2, 3, 13, 5)
