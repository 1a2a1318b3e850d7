"""One progress bar for a whole fit, where Lightning's own starts again in every epoch."""

from typing import Any

import lightning as L

from lightning_dfdl.reporting.terminal import progress_bar


class StepBar(L.Callback):
    """Counts up to the Trainer's ``max_steps``."""

    def __init__(self, title: str) -> None:
        self._title = title

    def on_train_start(self, trainer: L.Trainer, pl_module: Any) -> None:
        self._bar = progress_bar(enabled=trainer.is_global_zero)
        self._task = self._bar.add_task(self._title, total=trainer.max_steps)
        self._bar.start()

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: Any, *_: Any) -> None:
        self._bar.update(self._task, completed=trainer.global_step)

    def on_train_end(self, *_: Any) -> None:
        if hasattr(self, "_bar"):  # an exception can come before the start
            self._bar.stop()

    on_exception: Any = on_train_end
