import math
import multiprocessing
import os
import signal
from pathlib import Path

import lightning.pytorch as L
import optuna
import pytest
import pytorch_lightning as PL
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl import DFDLError, DFDLWarning, Rule, RuleAugmentDataModule, RuleSet, audit, search
from lightning_dfdl.rules import Equals, SetField
from lightning_dfdl.training import DomainFaithfulCallback
from lightning_dfdl.tuning import read_trials
from tests.training.world import RULES, Steps, Validated, assert_same, loader, rows, trainer

pytestmark = pytest.mark.filterwarnings("ignore:The rules did not help")
CPU = {"max_epochs": 2, "accelerator": "cpu", "num_sanity_val_steps": 0}


def data(rules=RULES, **kwargs):
    return RuleAugmentDataModule(loader(8), rules, val=loader(8, seed=1), **kwargs)


class Scored(Validated):
    """Its score is a known function of the trial's values."""

    def __init__(self, score=lambda alpha: -((alpha - 0.6) ** 2), bonus=0.0):
        super().__init__()
        self.score, self.bonus = score, bonus

    def on_validation_epoch_end(self):
        (ours,) = (callback for callback in self.trainer.callbacks if isinstance(callback, DomainFaithfulCallback))
        self.log("score", self.score(ours.alpha) + self.bonus, sync_dist=True)


def run(make=Scored, n_trials=4, rules=RULES, **kwargs):
    return search(
        make, data(rules), rules, **{"monitor": "score", "n_trials": n_trials, "trainer_kwargs": CPU, **kwargs}
    )


def test_the_baseline_then_the_guess_and_then_the_default_sampler_finds_the_best():
    result = run(n_trials=11, callback_kwargs={"alpha": 0.1, "beta": 0.3, "on": "head"})
    assert [trial.params for trial in result.study.trials[:2]] == [
        {"alpha": 0, "beta": 0.3},
        {"alpha": 0.1, "beta": 0.3},
    ]
    assert result.alpha == pytest.approx(0.6, abs=0.05)
    assert result.baseline.metric == pytest.approx(-0.36)
    assert (result.callback.alpha, result.callback.beta, result.callback._loss.on) == (
        result.alpha,
        result.beta,
        "head",
    )
    assert sorted(Path().rglob("*.ckpt")) == sorted(
        t.checkpoint.relative_to(Path.cwd()) for t in (result.baseline, result.winner)
    )


def flagged(count, seed, share):
    """The label is the sign of the first input, but always 1 where the flag is set."""
    x = rows(count, seed)[0]
    x[:, 3] = torch.arange(count) < share * count
    return DataLoader(TensorDataset(x, ((x[:, 0] > 0) | (x[:, 3] == 1)).long()), batch_size=32)


class Learner(Validated):
    def __init__(self):
        super().__init__(optimizers=lambda net: torch.optim.Adam(net.parameters(), lr=0.1))

    def validation_step(self, batch, batch_idx):
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())


def learn(then, **kwargs):
    rules = RuleSet([Rule("flag", Equals(1, 3), then, SetField(3, 1.0))], list("abc"))
    module = RuleAugmentDataModule(flagged(64, 0, 0), rules, val=flagged(128, 1, 0.5), mix=0.1)
    options = CPU | {"max_epochs": 12, "check_val_every_n_epoch": 12}
    return search(Learner, module, rules, monitor="accuracy", n_trials=3, trainer_kwargs=options, **kwargs), rules


def test_sound_rules_win_and_the_checkpoint_is_the_winner():
    result, rules = learn("b")
    assert result.helped and result.winner.metric > result.baseline.metric + 0.1
    found = audit(Learner.load_from_checkpoint(result.checkpoint), flagged(128, 1, 0.5), rules)
    assert (found.metrics["accuracy"], found.adherence) == pytest.approx(
        (result.winner.metric, result.winner.adherence)
    )
    result.plot("search.png")
    found.to_html("report.html", search=result)
    assert 'id="search"' in Path("report.html").read_text() and Path("search.png").stat().st_size > 5000


def test_wrong_rules_give_alpha_zero_and_are_named():
    with pytest.warns(DFDLWarning, match=r"did not help.*contradict most: 'flag' \(0% agreement\)"):
        result, _ = learn("a")
    assert (result.alpha, result.winner) == (0, result.baseline)
    plain = Learner()
    trainer(max_epochs=12).fit(plain, flagged(64, 0, 0))
    assert_same(Learner.load_from_checkpoint(result.checkpoint), plain, 0)  # so the baseline has no mix either


def test_goal_adherence_spends_the_tolerance_and_no_more():
    assert learn("a", goal="adherence", tolerance=1.0)[0].winner.adherence > 0.9
    assert learn("a", goal="adherence", tolerance=0.01)[0].alpha == 0


def test_adherence_breaks_ties_and_a_full_tie_goes_to_the_baseline():
    class Tied(Learner):
        def on_validation_epoch_end(self):
            self.log("score", 1.0)

    result = run(Tied, 3, trainer_kwargs=CPU | {"max_epochs": 10})
    frame = result.to_frame()
    assert frame.adherence[frame.winner].item() == frame.adherence.max() > frame.adherence[0]
    assert (
        run(lambda: Scored(lambda alpha: 1.0), trainer_kwargs=CPU | {"max_steps": 1, "gradient_clip_val": 1e-9}).alpha
        == 0
    )


def test_mode_min_and_the_users_objective():
    assert run(mode="min").alpha == 0
    assert run(objective=lambda logged: -abs(logged["score"] + 0.16)).alpha == 0.2


def test_the_users_parameters_do_not_lend_the_rules_their_credit():
    result = run(
        lambda bonus: Scored(lambda alpha: -alpha / 100, bonus), 6, params={"bonus": (0.0, 1.0)}, guess={"bonus": 0.0}
    )
    assert result.to_frame().role.tolist() == ["baseline", "guess", "sampled", "sampled", "sampled", "control"]
    assert result.alpha == 0 and result.params["bonus"] > 0


def test_seeds_are_averaged_callbacks_are_fresh_and_the_callers_streams_stay():
    class Once(L.Callback):
        used = False

        def on_fit_start(self, *args):
            assert not self.used
            self.used = True

    state = torch.get_rng_state()
    result = run(
        lambda: Scored(lambda alpha: 0, torch.initial_seed()),
        2,
        seeds=[3, 5],
        trainer_kwargs=CPU | {"callbacks": [Once()]},
    )
    assert result.baseline.metric == 4
    assert torch.equal(torch.get_rng_state(), state) and "PL_GLOBAL_SEED" not in os.environ


def test_pytorch_lightning_and_a_plain_data_module():
    class Module(Steps, PL.LightningModule):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    class Data(PL.LightningDataModule):
        def train_dataloader(self):
            return loader(8)

        def val_dataloader(self):
            return loader(8, seed=1)

    options = {"monitor": "val_loss", "mode": "min", "n_trials": 2}
    theirs = search(
        Module, Data(), RULES, trainer_kwargs=CPU | {"callbacks": [PL.callbacks.EarlyStopping("val_loss")]}, **options
    )
    assert theirs.to_frame().equals(run(Validated, **options).to_frame())


def test_a_diverged_trial_is_recorded_and_the_search_goes_on():
    class Explodes(Scored):
        def on_train_batch_end(self, *args):
            if any(getattr(callback, "alpha", None) == 0.2 for callback in self.trainer.callbacks):
                self.net.out.bias.data.fill_(math.nan)

    assert run(Explodes).to_frame().state.tolist() == ["complete", "diverged", "complete", "complete"]
    with pytest.raises(DFDLError, match="Every trial diverged"):
        run(lambda: Scored(lambda alpha: math.nan), 2)


def test_a_mistake_in_the_users_code_stops_the_search_and_costs_no_trial():
    with pytest.raises(ZeroDivisionError):
        run(lambda: Scored(lambda alpha: 1 / (alpha - 0.2)), storage="study.db")
    frame = run(storage="study.db").to_frame()
    assert list(zip(frame.role, frame.state, strict=True))[:3] == [
        ("baseline", "complete"),
        ("guess", "interrupted"),
        ("guess", "complete"),
    ]


def test_a_monitor_that_is_never_logged():
    with pytest.raises(
        DFDLError, match=r"'val_los' is never logged.*dfdl/val_adherence.*score, val_loss.*Did you mean 'val_loss'"
    ):
        run(monitor="val_los")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rules": RuleSet([RULES[0]], RULES.labels)}, "other rules"),
        ({"monitor": "val_loss"}, "monitor='score'"),
        ({"mode": "min"}, "mode='max'"),
        ({"trainer_kwargs": CPU | {"max_epochs": 3}}, "max_epochs=2"),
    ],
)
def test_a_stored_study_with_another_aim_is_refused(change, message):
    run(n_trials=1, storage="study.db")
    with pytest.raises(DFDLError, match=f"was made with {message}"):
        run(storage="study.db", **change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"goal": "adherence"}, "tolerance"),
        ({"mode": "up"}, "'max' or 'min'"),
        ({"params": {"lr": 3}}, "Optuna distribution"),
        ({"trainer_kwargs": CPU | {"devices": 2, "strategy": "ddp_spawn"}}, "strategy='ddp'"),
    ],
)
def test_mistakes(change, message):
    with pytest.raises(DFDLError, match=message):
        run(**change)


def logged_search(n_trials, dies_at=None):
    def make():
        with Path("started").open("a") as file:
            file.write("x")
        if len(Path("started").read_text()) == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return Scored()

    return run(make, n_trials, storage="study.db").to_frame()


def test_a_killed_search_resumes_with_no_trial_lost_or_repeated():
    victim = multiprocessing.get_context("spawn").Process(target=logged_search, args=(5, 4))
    victim.start()
    victim.join()
    assert victim.exitcode == -signal.SIGKILL
    before = read_trials("study.db")
    assert before.state.tolist() == ["complete"] * 3 + ["running"]
    after = logged_search(5)
    assert after.state.tolist() == ["complete"] * 3 + ["interrupted", "complete", "complete"]
    assert after.alpha[:4].tolist() == before.alpha.tolist()
    assert after.query("state == 'complete'").alpha.tolist() == run(n_trials=5).to_frame().alpha.tolist()
    assert logged_search(5).equals(after) and len(Path("started").read_text()) == 6


def test_two_workers_share_one_study(two_ranks):
    first, second = two_ranks(independent_worker)
    assert first.equals(second)
    assert first.state.tolist() == ["complete"] * 5 and first.alpha.nunique() == 5
    assert first.role.tolist() == ["baseline", "guess", *["sampled"] * 3]
    assert len(Path("started").read_text()) == 5


def independent_worker():
    from unittest import mock

    from lightning.fabric.utilities import rank_zero_only

    with mock.patch.object(rank_zero_only, "rank", 0):
        return logged_search(5)


class AfterTwo(optuna.pruners.BasePruner):
    def prune(self, study, trial):
        return trial.last_step == 1


def search_on_ranks():
    seen = []

    class Notes(Scored):
        def on_train_end(self):
            seen.append((self.trainer.callbacks[0].alpha, self.trainer.current_epoch, self.net.out.weight.tolist()))

    sampler = optuna.samplers.RandomSampler()  # unseeded, so the ranks would differ if each asked for itself
    result = run(
        Notes,
        storage="study.db",
        sampler=sampler,
        pruner=AfterTwo(),
        trainer_kwargs=CPU | {"max_epochs": 4, "devices": 2, "strategy": "ddp"},
    )
    return seen, result.to_frame().state.tolist(), result.alpha, result.checkpoint


def test_two_ranks_train_with_the_same_values_and_are_pruned_together(two_ranks):
    first, second = two_ranks(search_on_ranks)
    assert first == second
    seen, states, _, checkpoint = first
    assert [epochs for _, epochs, _ in seen] == [4, 4, 2, 2]
    assert states == ["complete", "complete", "pruned", "pruned"] and checkpoint.is_file()


def test_studies_that_share_a_directory_keep_their_own_checkpoints():
    first, second = (run(n_trials=1, storage=name, directory="shared") for name in ("a.db", "b.db"))
    assert first.checkpoint != second.checkpoint and first.checkpoint.is_file()


@pytest.mark.parametrize("storage", ["sqlite:///:memory:", "sqlite://", "sqlite:///file:a?mode=memory&uri=true"])
def test_a_study_in_memory_makes_no_file_and_is_not_resumed(storage):
    assert len(run(n_trials=2, storage=storage).study.trials) == 2
    assert len(run(n_trials=1, storage=storage).study.trials) == 1
    assert [path.name for path in Path().iterdir()] == ["dfdl_search"]
