"""What a search reports belongs to the weights, the aim and the run that it names."""

import os
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import lightning.pytorch as L
import optuna
import pandas as pd
import pytest
import torch
import torch.distributed as dist

from lightning_dfdl import DFDLError, DFDLWarning, RuleAugmentDataModule, search
from lightning_dfdl.tuning import read_trials
from lightning_dfdl.tuning.study import SharedStudy
from tests.test_launching import enter_slurm
from tests.training.world import RULES, Validated, loader
from tests.tuning.test_search import CPU, Scored, run

pytestmark = pytest.mark.filterwarnings("ignore:The rules did not help")


class Counting(Validated):
    """Its weights hold the number of steps taken, and its score is best after three."""

    def __init__(self, hook="", every=1):
        super().__init__()
        self.hook, self.every = hook, every
        self.register_buffer("steps", torch.zeros(()))

    def score(self, hook):
        if hook == self.hook and self.steps % self.every == 0:
            self.log("score", -((self.steps - 3.2) ** 2))
            self.log("steps", self.steps.clone())

    def on_train_batch_end(self, *args):
        self.steps += 1
        self.score("batch")

    def on_validation_epoch_end(self):
        self.score("validation")

    def on_train_epoch_end(self):
        self.score("epoch")
        self.log("late", self.steps.clone())


@pytest.mark.parametrize(
    ("hook", "every", "options", "steps"),
    [
        ("validation", 1, {}, 3),
        ("epoch", 1, {}, 3),
        ("epoch", 2, {"limit_val_batches": 0}, 4),
        ("epoch", 1, {"check_val_every_n_epoch": 2}, 4),
        ("batch", 1, {}, 3),
    ],
)
def test_the_checkpoint_and_all_figures_are_of_the_weights_that_scored(hook, every, options, steps):
    seen = []
    result = run(
        lambda: Counting(hook, every),
        1,
        trainer_kwargs=CPU | {"max_epochs": 5} | options,
        objective=lambda logged: seen.append(logged) or 0.0,
    )
    assert Counting.load_from_checkpoint(result.checkpoint).steps == steps == seen[0]["steps"] == seen[0]["late"]
    assert result.winner.metric == pytest.approx(-((steps - 3.2) ** 2))


def test_a_monitor_that_is_logged_within_an_epoch_counts_at_once():
    class Long(Counting):
        def train_dataloader(self):
            return loader(40)

    data = RuleAugmentDataModule(None, RULES)
    options = CPU | {"limit_val_batches": 0}
    result = search(lambda: Long("batch", 3), data, RULES, "score", n_trials=1, trainer_kwargs=options)
    assert Counting.load_from_checkpoint(result.checkpoint).steps == 3
    with pytest.raises(DFDLError, match="reads 'late', which was not logged for the same weights"):
        search(lambda: Long("batch", 3), data, RULES, "score", trainer_kwargs=options, objective=lambda x: x["late"])


def with_bonus(bonus):
    return Scored(bonus=bonus)


AIM = {"objective": lambda logged: logged["score"] - logged["val_loss"], "params": {"bonus": (0.0, 1.0)}}


def test_a_study_goes_on_only_with_an_equal_objective_and_equal_ranges():
    run(with_bonus, 1, storage="study.db", **AIM)
    for change, message in [
        ({"objective": lambda logged: logged["score"]}, "another objective: trial 0 scored"),
        ({"objective": lambda logged: logged["other"]}, "another objective: its trials did not log 'other'"),
        ({"params": {"bonus": (0.0, 2.0)}}, "bonus in .*high=1.0.*, not .*high=2.0"),
        ({"params": {"bonus": [0.0, 1.0]}}, "bonus in Float"),
        ({"max_alpha": 0.5}, "alpha in"),
    ]:
        with pytest.raises(DFDLError, match=f"was made with {message}"):
            run(with_bonus, 2, storage="study.db", **AIM | change)
    respelt = AIM | {"objective": lambda x: -(x["val_loss"] - x["score"])}
    assert len(run(with_bonus, 2, storage="study.db", **respelt).to_frame()) == 2


def test_a_released_study_with_an_objective_resumes_and_is_checked_where_it_can_be():
    def resume(objective, n_trials):
        shutil.copy(Path(__file__).parents[1] / "api" / "stored" / "study-1-objective.db", name := f"{n_trials}.db")
        return run(n_trials=n_trials, storage=name, objective=objective)

    assert len(resume(lambda logged: 2 * logged["score"], 3).to_frame()) == 3
    with pytest.raises(DFDLError, match="another objective"):
        resume(lambda logged: -logged["score"], 4)
    with pytest.warns(DFDLWarning, match="too old to tell"):
        resume(lambda logged: logged["val_loss"], 2)


def test_a_grid_is_run_once_and_ends_the_search_after_the_control():
    def grid():
        return optuna.samplers.GridSampler({"alpha": [0.3, 0.6], "beta": [0.5], "bonus": [1.0]})

    for _ in range(2):
        frame = run(with_bonus, 20, storage="study.db", sampler=grid(), params=AIM["params"]).to_frame()
        assert frame.role.tolist() == ["baseline", "guess", "sampled", "sampled", "control"]
        assert sorted(frame.alpha[2:4]) == [0.3, 0.6] and frame.alpha[frame.winner].item() == 0.6
    with pytest.raises(DFDLError, match=r"must give each of \['alpha', 'beta'\]"):
        run(sampler=optuna.samplers.GridSampler({"alpha": [0.3]}))


def test_any_sampler_may_stop_the_search():
    class Three(optuna.samplers.RandomSampler):
        def after_trial(self, study, trial, state, values):
            if trial.number == 2:
                study.stop()

    assert len(run(n_trials=20, sampler=Three()).to_frame()) == 3


def test_any_file_name_is_a_storage():
    name = "what? {alpha} 50%20 #1 é.db"
    run(n_trials=1, storage=name)
    assert sorted(path.name for path in Path().iterdir()) == [name, f"{name}.trials"]
    assert len(read_trials(name)) == 1


@pytest.mark.parametrize("logger", [lambda name: L.loggers.CSVLogger("logs", version=name), "fixed version"])
def test_each_trial_and_seed_is_its_own_run_of_the_logger(logger):
    logger = logger if callable(logger) else L.loggers.CSVLogger("logs", version=7)
    run(n_trials=2, seeds=[0, 1], trainer_kwargs=CPU | {"logger": logger})
    runs = sorted(Path("logs").rglob("metrics.csv"))
    assert [round(pd.read_csv(path).score.sum(), 2) for path in runs] == [-0.72, -0.72, -0.32, -0.32]
    assert "search/alpha: 0.2" in runs[-1].with_name("hparams.yaml").read_text()


def test_a_logger_of_an_unknown_kind_is_shared_with_a_warning():
    with pytest.warns(DFDLWarning, match="pass a function"):
        run(n_trials=1, trainer_kwargs=CPU | {"logger": L.loggers.logger.DummyLogger()})


@pytest.mark.parametrize("variables", [{}, {"SLURM_NTASKS": "4", "SLURM_STEP_ID": None}], ids=["srun", "sbatch"])
def test_under_slurm_no_checkpoint_is_read_or_left_and_a_preempted_job_is_requeued(monkeypatch, variables):
    class Preempted(Scored):
        def on_train_start(self):
            os.kill(os.getpid(), signal.SIGUSR1)

    enter_slurm(monkeypatch, **variables)
    Path("hpc_ckpt_1.ckpt").write_text("another job's, which no Trainer may open")
    assert run(Preempted, 1, storage="study.db").winner.metric == pytest.approx(-0.36)
    assert [path.name for path in Path().glob("*.ckpt")] == ["hpc_ckpt_1.ckpt"]
    assert Path("requeued").read_text() == "requeue 1234\n"


def collectives_in_turn():
    """Rank 0 is slow to get its trial, as it is while another worker runs the baseline."""
    take, broadcast, events = SharedStudy.next, dist.broadcast_object_list, []

    def noted(*args, **kwargs):
        start = time.time()
        broadcast(*args, **kwargs)
        events.append((start, time.time()))

    def slow(study, n_trials):
        time.sleep(0.3)
        middle.append(time.time())
        time.sleep(0.1)
        return take(study, n_trials)

    middle = []
    with mock.patch.object(SharedStudy, "next", slow), mock.patch.object(dist, "broadcast_object_list", noted):
        run(n_trials=1, trainer_kwargs=CPU | {"devices": 2, "strategy": "ddp"})
    return middle, events


def test_no_rank_sits_in_a_collective_while_rank_zero_decides(two_ranks):
    (deciding, _), (_, collectives) = two_ranks(collectives_in_turn)
    assert deciding and collectives
    assert not any(start < moment < end for moment in deciding for start, end in collectives)
