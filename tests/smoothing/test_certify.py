import lightning as L
import numpy as np
import pytest
import pytorch_lightning
import torch
from scipy import stats
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from lightning_dfdl.errors import DataError, DFDLWarning, SetupError
from lightning_dfdl.smoothing import SmoothedClassifier, certify, ledger
from tests.smoothing.models import Function, HalfPlane, Recorder, at_margins, rows, seven_examples, small_mlp

BARE = {"accelerator": "cpu", "devices": 1, "logger": False, "enable_checkpointing": False}


def test_a_linear_classifier_is_certified_to_just_under_its_margin():
    margins = [0.2, -0.5, 1.0]
    frame = certify(HalfPlane(), at_margins(margins), sigma=0.5).to_frame()
    assert list(frame.columns) == ["idx", "label", "predict", "radius", "correct", "time", "samples", "status"]
    assert frame["predict"].tolist() == [1, 0, 1]
    for radius, margin in zip(frame["radius"], np.abs(margins), strict=True):
        assert margin - 0.03 < radius < margin


def test_the_radius_is_cohens_on_the_copies_that_the_model_saw():
    model = Recorder()
    (row,) = rows(certify(model, at_margins([0.3]), sigma=0.5, n=750, n0=30, failure_prob=0.01))
    hits = int((model.seen()[30:] @ model.inner.w > 0).sum())
    assert len(model.seen()) == 780
    assert row["radius"] == pytest.approx(0.5 * stats.norm.ppf(stats.beta.ppf(0.01, hits, 751 - hits)), rel=1e-10)
    assert (row["samples"], row["status"]) == (750, "certified")


def test_a_point_on_the_boundary_abstains():
    certificates = certify(HalfPlane(), at_margins([0.0]), sigma=1.0, n=1000)
    assert list(rows(certificates)[0].values()) == [0, 0, -1, 0.0, 0, 1000, "abstained"]
    assert (certificates.abstention_rate, certificates.certified_accuracy(0), certificates.acr) == (1, 0, 0)


@pytest.mark.parametrize("radii", [None, [0.5]])
@pytest.mark.parametrize("batch_size", [7, 100, 256, 5000])
def test_noise_does_not_depend_on_the_batch_size(batch_size, radii):
    models = Recorder(), Recorder()
    for model, size in zip(models, (1000, batch_size), strict=True):
        certify(model, at_margins([0.55, -0.2]), sigma=0.5, n=1234, n0=33, radii=radii, batch_size=size)
    assert torch.equal(models[0].seen(), models[1].seen())
    assert max(map(len, models[1].batches)) <= batch_size


def test_the_seed_decides_the_noise_and_torchs_own_stream_is_left_alone():
    state = torch.get_rng_state()
    first, again, other = (
        rows(certify(HalfPlane(), at_margins([0.3]), 1.0, n=5000, seed=s)) for s in (1, 1, 2**32 + 1)
    )
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())


def test_radii_stop_early_and_agree_with_fixed_n():
    data = [*at_margins([2.0, 0.7, 0.1, 0.0]), (torch.tensor([3.0, 4.0]), 0)]
    model = Recorder()
    early, fixed = certify(model, data, 1.0, n=20_000, radii=[0.5, 1]), certify(HalfPlane(), data, 1.0, n=20_000)
    frame = early.to_frame()
    assert (
        [early.certified_accuracy(r) for r in (0.5, 1)] == [fixed.certified_accuracy(r) for r in (0.5, 1)] == [0.4, 0.2]
    )
    assert frame["samples"].max() <= 1600
    assert len(model.seen()) == frame["samples"].sum() + 5 * 100
    assert frame.iloc[-1][["predict", "samples", "status"]].tolist() == [-1, 0, "skipped"]
    with pytest.raises(SetupError, match="stopped each example early"):
        _ = early.acr
    with pytest.warns(DFDLWarning, match="lower bound"):
        early.certified_accuracy(0.25)


@pytest.mark.parametrize("radii", [None, [0, 0.25]])
def test_a_dict_of_logits_is_certified_in_one_pass_as_each_would_be_alone(radii):
    heads = {"plain": HalfPlane(), "shifted": Function(lambda x: HalfPlane()(x - 0.3))}
    model, data = Recorder(Function(lambda x: {k: head(x) for k, head in heads.items()})), at_margins([0.6, 0.3, -1])
    together = certify(model, data, 0.5, n=2000, radii=radii)
    assert {k: rows(v) for k, v in together.items()} == {
        k: rows(certify(head, data, 0.5, n=2000, radii=radii)) for k, head in heads.items()
    }
    assert len(model.seen()) <= 3 * 2100


def test_each_output_can_have_its_own_label():
    model = Function(lambda x: {"side": HalfPlane()(x), "flipped": HalfPlane()(-x)})
    x = torch.tensor([3.0, 4.0], dtype=torch.float64)
    results = certify(model, [(x, {"side": 1, "flipped": 0})], 0.5, n=100)
    assert [run.certified_accuracy(0) for run in results.values()] == [1, 1]
    with pytest.raises(DataError, match="none for the model's output 'flipped'"):
        certify(model, [(x, {"side": 1})], 0.5, n=100)


@pytest.mark.parametrize("package", [L, pytorch_lightning])
def test_a_trainer_of_either_package_does_the_work_and_is_handed_back(package):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = small_mlp()

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return self(batch[0]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.0)

    class Data(package.LightningDataModule):
        def setup(self, stage):
            assert stage == "fit"

        def train_dataloader(self):
            return DataLoader(seven_examples())

    model, trainer = Model(), package.Trainer(max_steps=1, enable_progress_bar=False, **BARE)
    trainer.fit(model, Data())
    callbacks = list(trainer.callbacks)
    found = certify(model, seven_examples(), 0.5, n=500, trainer=trainer)
    assert rows(found) == rows(certify(small_mlp(), seven_examples(), 0.5, n=500))
    assert (trainer.lightning_module, trainer.callbacks, type(trainer.datamodule)) == (model, callbacks, Data)
    certify(model, seven_examples(), 0.5, n=100)
    assert model.trainer is trainer
    trainer.save_checkpoint("after.ckpt")
    model.load_state_dict(torch.load("after.ckpt", weights_only=True)["state_dict"])


class Waits(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        waiting = (
            "item",
            "tolist",
            "cpu",
            "numpy",
            "__bool__",
            "__int__",
            "__float__",
            "nonzero",
            "bincount",
            "unique",
        )
        self.count += getattr(function, "__name__", "") in waiting
        return function(*args, **(kwargs or {}))


def waits_for(model, data, n):
    with Waits() as waits:
        certify(model, data, 0.5, n=n, batch_size=100, progress=False)
    return waits.count


def test_the_host_does_not_wait_for_each_batch():
    model, data = HalfPlane(), at_margins([0.3])
    assert 0 < waits_for(model, data, 100) == waits_for(model, data, 5000)


def test_memory_does_not_grow_with_n():
    def largest_storage(n):
        sizes = []
        certify(Function(lambda x: sizes.append(x.untyped_storage().nbytes()) or x), at_margins([1]), 1.0, n=n)
        return max(sizes)

    assert largest_storage(1000) == largest_storage(100_000) == 1000 * 2 * 8


def test_a_log_shows_progress_and_time_left(capsys, monkeypatch):
    monkeypatch.setattr(ledger, "LOG_SECONDS", 0.0)
    certify(HalfPlane(), at_margins([1, 2]), 1.0, n=100)
    assert "Certifying: 1/2, 0:00:00 left" in capsys.readouterr().err
    certify(HalfPlane(), at_margins([1, 2]), 1.0, n=100, progress=False)
    assert capsys.readouterr().err.strip() == ""


def test_numpy_examples_and_numbers_are_welcome():
    data = [(np.array([0.6, 0.8], dtype=np.float32), np.int64(1))]
    found = certify(HalfPlane(), data, np.float32(0.5), n=1e3, radii=np.array([0.25]))
    assert (found.certified_accuracy(0.25), found.settings.n) == (1.0, 1000)


POINT = torch.tensor([1.0, 1.0], dtype=torch.float64)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"sigma": 0}, SetupError, "sigma must be above 0"),
        ({"sigma": -1}, SetupError, "sigma must be above 0"),
        ({"sigma": float("nan")}, SetupError, "sigma must be above 0"),
        ({"n": 0}, SetupError, "n must be a whole number"),
        ({"n": 5}, SetupError, "certifies nothing.*n=10 or more"),
        ({"n0": 2.5}, SetupError, "n0 must be a whole number"),
        ({"batch_size": 0}, SetupError, "batch_size must be"),
        ({"seed": -1}, SetupError, "seed must be"),
        ({"failure_prob": 0.999}, SetupError, "give 0.001"),
        ({"radii": []}, SetupError, "radii must hold"),
        ({"radii": [-0.5]}, SetupError, "radii must hold"),
        ({"radii": [3.0]}, SetupError, "radius 3 is out of reach.*n=5627 or more"),
        ({"radii": [50.0]}, SetupError, "No feasible n"),
        ({"dataset": []}, DataError, "empty"),
        ({"dataset": DataLoader([(POINT, 1)])}, DataError, "loader.dataset"),
        ({"dataset": iter([(POINT, 1)])}, DataError, "length and indices"),
        ({"dataset": [(POINT, 1, 2)]}, DataError, r"return pairs \(x, y\)"),
        ({"dataset": [(POINT.long(), 1)]}, DataError, "floating point"),
        ({"dataset": [(POINT / 0, 1)]}, DataError, "NaN or infinity"),
        ({"dataset": [("text", 1)]}, DataError, "is a str"),
        ({"dataset": [(POINT, 2)]}, DataError, "label 2.*2 classes"),
        ({"dataset": [(POINT, -1)]}, DataError, "label -1"),
        ({"dataset": [(POINT, torch.tensor([0, 1]))]}, DataError, "one class index"),
        ({"model": lambda x: x}, SetupError, "must be a torch.nn.Module"),
        ({"model": Function(lambda x: x.argmax(dim=1))}, SetupError, "int64 of shape"),
        ({"model": Function(lambda x: x[:1])}, SetupError, r"shape \(1, 2\)"),
        ({"model": Function(lambda x: (x, x))}, SetupError, "is a tuple"),
        ({"model": Function(lambda x: {})}, SetupError, "needs names"),
        ({"trainer": "ddp"}, SetupError, "must be a Lightning Trainer"),
        ({"out": "."}, DataError, "is a folder"),
    ],
)
def test_bad_input_gets_a_clear_error(change, error, message):
    with pytest.raises(error, match=message):
        certify(**{"model": HalfPlane(), "dataset": [(POINT, 1)], "sigma": 1.0, "n": 1000, **change})


def test_a_trainer_that_would_predict_nothing_is_refused():
    with pytest.raises(SetupError, match="limit_predict_batches"):
        certify(HalfPlane(), [(POINT, 1)], 1.0, trainer=L.Trainer(limit_predict_batches=0, **BARE))


def test_predict_gives_the_smoothed_class_where_the_base_model_differs():
    island = Function(lambda x: torch.stack([x.norm(dim=1) - 0.1, torch.zeros(len(x))], dim=1))
    assert island(torch.zeros(1, 2)).argmax() == 1
    assert SmoothedClassifier(island, 1.0).predict(torch.zeros(2), n=200, seed=0) == 0


def test_predict_abstains_on_the_boundary_and_draws_fresh_noise():
    model = Recorder()
    smoothed = SmoothedClassifier(model, 1.0)
    assert [smoothed.predict(torch.zeros(2), n=200, seed=seed) for seed in range(5)] == [-1] * 5
    assert [smoothed.predict(5 * POINT, n=100) for _ in range(2)] == [1, 1]
    assert not torch.equal(*model.batches[-2:])
    assert SmoothedClassifier(Function(lambda x: {"a": HalfPlane()(x)}), 0.1).predict(-POINT) == {"a": 0}
