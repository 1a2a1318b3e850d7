"""Training a ``TableModel`` until more would not help, for those who set up no Trainer."""

import copy
import logging
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import EarlyStopping

from lightning_dfdl._launching import plain_trainer
from lightning_dfdl.frames import Frame
from lightning_dfdl.reporting.terminal import progress_bar
from lightning_dfdl.tabular.model import TableModel


class _KeepingBest(EarlyStopping):
    """Ends with the best epoch's weights. A breach of the trained rules in 1% of tries counts as 1% more loss."""

    def on_validation_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        figures = trainer.callback_metrics
        breached = 1 - figures.get("dfdl/val_counterfactual_adherence", figures["val_loss"].new_ones(()))
        figures[self.monitor] = figures["val_loss"] * (1 + breached.nan_to_num())
        super().on_validation_end(trainer, pl_module)
        if self.wait_count == 0:
            self._best = copy.deepcopy(pl_module.state_dict())

    def on_train_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        pl_module.load_state_dict(self._best)


def fit_until_best(model: TableModel, train: Frame, val: Frame, epochs: int) -> L.Trainer:
    """Train under a progress bar, and stop once half of ``epochs`` have passed without a gain on ``val``."""
    stopping = _KeepingBest("val_cost", patience=(epochs + 1) // 2, check_on_train_epoch_end=False)
    loaders = model.loader(train), model.loader(val, shuffle=False)
    with progress_bar() as bar:
        task = bar.add_task("Training", total=epochs * len(loaders[0]))
        advancing = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda *_: bar.advance(task))
        trainer = plain_trainer(
            max_epochs=epochs, accelerator="cpu", devices=1, num_sanity_val_steps=0, callbacks=[stopping, advancing]
        )
        disabled = logging.root.manager.disable
        logging.disable(max(disabled, logging.INFO))  # those lines are for a Trainer's owner, and of the last epoch
        try:
            trainer.fit(model, *loaders)
        finally:
            logging.disable(disabled)
    return trainer
