"""Fails when a private part of Lightning or torch that the package leans on moves or changes its meaning."""

import lightning.pytorch as L
import pytest
import pytorch_lightning as PL
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_dfdl.core import hooks
from lightning_dfdl.training.patching import internals
from tests.training.world import Plain, PlainStandalone, loader, trainer


@pytest.mark.parametrize(("namespace", "module"), [(L, Plain), (PL, PlainStandalone)])
def test_the_loops_report_what_we_read(namespace, module):
    seen = []

    class Reader(namespace.Callback):
        def on_train_batch_start(self, run, *args):
            seen.append(
                (internals.upcoming_epoch(run), internals.opens_accumulation(run), internals.is_logged_step(run))
            )
            assert len(internals.steppers(run)) == 2 and callable(internals.automatic_loop(run).run)

    trainer(Reader(), namespace=namespace, accumulate_grad_batches=2).fit(module(), loader())
    assert seen == [
        (epoch, opens, last) for epoch in (0, 1) for opens, last in ((True, False), (False, False), (True, True))
    ]


def test_combined_loaders_keep_their_mode():
    parts, combine = internals.combined_parts(L.utilities.CombinedLoader([[1], [1, 2]], "max_size"))
    assert [batch for batch, *_ in combine(parts)] == [[1, 1], [None, 2]]


def test_hooks_run_and_leave():
    layer, calls = nn.Linear(1, 1), []
    with hooks.hooked([layer], lambda *args: calls.append(1)):
        layer(torch.ones(1))
    layer(torch.ones(1))
    assert calls == [1]


@pytest.mark.parametrize("reentrant", [True, False])
def test_the_graph_shows_checkpointing_and_parameters(reentrant):
    layer, x = nn.Linear(1, 1), torch.ones(1, requires_grad=True)
    assert hooks.uses_reentrant_checkpointing(checkpoint(layer, x, use_reentrant=reentrant)) == reentrant
    assert hooks.trained_by(layer(x.detach())) == set(layer.parameters())
