import os
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_dfdl.errors import DFDLError, SetupError
from lightning_dfdl.smoothing import Certificates, certify
from tests.ranks import free_port
from tests.smoothing.models import Function, HalfPlane, Recorder, at_margins, rows, seven_examples, small_mlp

ROOT = Path(__file__).parents[2]


def run(**change):
    return certify(**{"model": small_mlp(), "dataset": seven_examples(), "sigma": 0.5, "n": 2000, **change})


def slowly(x):
    time.sleep(0.02)  # so that no rank finishes everything before the other begins
    return x


def on_this_rank(package, options):
    model = Recorder(nn.Sequential(Function(slowly), small_mlp()))
    trainer = package and sys.modules[package].Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False)
    found = run(model=model, trainer=trainer, batch_size=300 + 700 * dist.get_rank(), **options)
    return rows(found), model.seen()


@pytest.mark.parametrize(
    ("package", "options"),
    [
        (None, {}),
        (L.__name__, {"radii": [0, 0.5], "bound": "runner-up"}),
        (pytorch_lightning.__name__, {"tolerance": 0.05, "bound": "runner-up"}),
    ],
)
def test_two_ranks_share_the_work_and_each_gets_the_rows_of_one(two_ranks, package, options):
    alone = Recorder(small_mlp())
    expected = rows(run(model=alone, **options))
    (first, seen_first), (second, seen_second) = two_ranks(on_this_rank, package, options)
    assert first == second == expected
    together = torch.cat([seen_first, seen_second])
    assert len(together) == len(alone.seen())  # no example is padded in, or drawn twice
    assert torch.equal(together.unique(dim=0), alone.seen().unique(dim=0))


def with_own_file():
    return rows(run(out=f"rank{dist.get_rank()}.tsv"))


def test_one_ranks_file_resumes_on_two_and_only_rank_zero_touches_it(two_ranks):
    expected, path = rows(run(out="rank0.tsv")), Path("rank0.tsv")
    path.write_bytes(path.read_bytes()[:-200])
    assert two_ranks(with_own_file) == [expected, expected]
    assert rows(Certificates.read(path)) == expected
    assert list(Path().iterdir()) == [path]


def failure_of(case):
    rank = dist.get_rank()
    arguments = {
        "nan": {"model": Function(lambda x: HalfPlane()(slowly(x)) / (1 - rank) * 0), "dataset": at_margins([1] * 9)},
        "crash": {"model": Function(lambda x: slowly(x) * (1 // (1 - rank))), "dataset": at_margins([1] * 9)},
        "shuffled": {"dataset": list(seven_examples())[:: 1 - 2 * rank]},
        "seed": {"seed": rank},
        "code": {"model": small_mlp((nn.Tanh, nn.ReLU)[rank])},
        "file": {"out": "notes.txt"},
    }[case]
    try:
        run(**arguments)
    except (DFDLError, RuntimeError, ZeroDivisionError) as error:
        return str(error)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("nan", "NaN logits"),
        ("crash", "by zero"),
        ("shuffled", "disagree on the data set"),
        ("seed", "disagree on the settings"),
        ("code", "disagree on the model"),
        ("file", "not a file as certify writes"),
    ],
)
def test_a_failure_on_one_rank_is_raised_on_both(two_ranks, case, message):
    Path("notes.txt").write_text("mine\n")
    assert [message in (text or "") for text in two_ranks(failure_of, case)] == [True, True]


def with_other_state(part):
    model = nn.Sequential(nn.BatchNorm1d(6).double(), small_mlp())
    getattr(model[0], part).data += dist.get_rank()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = rows(run(model=model))
    return found, getattr(model[0], part)[0].item(), any("rank 0's" in str(one.message) for one in caught)


@pytest.mark.parametrize(("part", "told"), [("running_mean", False), ("bias", True)])
def test_all_ranks_certify_rank_zeros_weights_and_keep_their_own(two_ranks, part, told):
    expected = rows(run(model=nn.Sequential(nn.BatchNorm1d(6).double(), small_mlp())))
    assert two_ranks(with_other_state, part) == [(expected, 0, told), (expected, 1, told)]


def with_a_slow_rank():
    """Return the longest that this rank spent in a collective, and the most lines that it saw in the file."""
    spent, lines, gather = [], [0], dist.all_gather_object

    def timed(*arguments):
        began = time.monotonic()
        gather(*arguments)
        spent.append(time.monotonic() - began)

    def stall(x):
        if len(x) == 100:
            time.sleep(0.05 if dist.get_rank() == 0 else 2.0)
            lines.append(Path("run.tsv").read_text().count("\n"))
        return x

    dist.all_gather_object = timed
    try:
        run(model=nn.Sequential(Function(stall), small_mlp()), n=200, batch_size=200, out="run.tsv")
    finally:
        dist.all_gather_object = gather
    return max(spent[1:]), max(lines)  # the first is the ranks' arrival


def test_a_rank_that_is_done_waits_outside_any_collective(two_ranks):
    (waited, _), (_, lines) = two_ranks(with_a_slow_rank)
    assert (waited < 1.0, lines) == (True, 2 + 6)


def fit_and_certify_in_the_middle(certifies):
    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = small_mlp().float()

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return self(torch.full((1, 6), 1.0 + self.global_rank) + torch.rand(6)).square().sum()

        def on_before_optimizer_step(self, optimizer):
            for trainer in (None, self.trainer, coarse) if certifies else ():
                certify(self, [(torch.ones(6), 0)] * 2, 0.5, n=100, trainer=trainer, progress=False)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    L.seed_everything(0, verbose=False)
    options = {"accelerator": "cpu", "devices": 2, "logger": False, "enable_checkpointing": False}
    coarse, model = L.Trainer(precision="bf16-true", strategy=DDPStrategy(), **options), Model()
    L.Trainer(max_steps=3, strategy="ddp", enable_progress_bar=False, **options).fit(model, DataLoader(range(6)))
    return model.net[0].weight.tolist()


def test_certifying_in_the_middle_of_a_ddp_fit_changes_nothing_of_it(two_ranks):
    first, second = two_ranks(fit_and_certify_in_the_middle, True)
    assert first == second == two_ranks(fit_and_certify_in_the_middle, False)[0]


def test_spawned_ranks_hand_the_result_to_the_caller():
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp_spawn", logger=False)
    assert rows(run(trainer=trainer)) == rows(run())


def test_a_strategy_that_shards_the_model_is_refused():
    from lightning.pytorch.strategies import ModelParallelStrategy

    with pytest.raises(SetupError, match="whole copy"):
        run(trainer=L.Trainer(accelerator="cpu", strategy=ModelParallelStrategy(), logger=False))


def node_main():
    """Run as a process of its own. With STALL set, it hangs once the file has that many lines."""

    def stall(x):
        while Path("run.tsv").exists() and Path("run.tsv").read_text().count("\n") >= int(os.environ["STALL"]):
            time.sleep(0.1)
        return slowly(x)

    found = run(model=nn.Sequential(Function(stall), small_mlp()), out="run.tsv")
    found.to_frame().drop(columns="time").to_pickle(f"node{os.environ['SLURM_PROCID']}.pickle")


def start_two_nodes(stall, *, one_node=False):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "STALL": str(stall), "PYTHONPATH": str(ROOT)}
    shared |= {"SLURM_NTASKS": "2", "SLURM_NNODES": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_LOCALID": "0"}
    shared |= {"SLURM_JOB_NAME": "test", "SLURM_NODELIST": "127.0.0.1", "CUDA_VISIBLE_DEVICES": ""}
    tasks = [{"SLURM_PROCID": node, "SLURM_NODEID": node} for node in "01"]
    if one_node:  # srun -n 2
        del shared["SLURM_NTASKS_PER_NODE"]
        shared |= {"SLURM_NNODES": "1", "SLURM_NODEID": "0", "SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0"}
        tasks = [{"SLURM_PROCID": task, "SLURM_LOCALID": task} for task in "01"]
    command = [sys.executable, "-c", f"from {__name__} import node_main; node_main()"]
    return [subprocess.Popen(command, env={**os.environ, **shared, **task}) for task in tasks]


@pytest.mark.parametrize("one_node", [False, True])
def test_two_of_sruns_tasks_give_the_rows_of_one_rank(one_node):
    import pandas as pd

    nodes = start_two_nodes(stall=99, one_node=one_node)
    try:
        assert [node.wait(timeout=200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    expected = rows(run(trainer=L.Trainer(accelerator="cpu", logger=False)))
    assert [pd.read_pickle(f"node{node}.pickle").to_dict("records") for node in "01"] == [expected, expected]
    assert rows(Certificates.read("run.tsv")) == expected


def test_two_killed_nodes_resume_on_one_rank():
    nodes, path = start_two_nodes(stall=4), Path("run.tsv")
    try:
        while not (path.exists() and path.read_text().count("\n") >= 4):
            assert [node.poll() for node in nodes] == [None, None]
            time.sleep(0.1)
        nodes[0].terminate()  # Lightning alone would ignore this signal while it predicts
        assert nodes[0].wait(timeout=60) == -signal.SIGTERM
    finally:
        for node in nodes:
            node.kill()
            node.wait()
    before, cpu = path.read_text(), {"accelerator": "cpu", "logger": False}
    assert 4 <= before.count("\n") < 9
    assert rows(run(out=path, trainer=L.Trainer(**cpu))) == rows(run(trainer=L.Trainer(**cpu)))
    assert path.read_text().startswith(before)
