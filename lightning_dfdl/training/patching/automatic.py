"""Putting the composed loss in place of the one that ``training_step`` returns."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dfdl.core.containers import cloned, shallow
from lightning_dfdl.core.fusing import obstacle, state_of
from lightning_dfdl.core.hooks import patched
from lightning_dfdl.core.loss import RuleLoss, sum_over_ranks
from lightning_dfdl.core.step import RuleStep
from lightning_dfdl.errors import SetupError, log
from lightning_dfdl.training.patching.internals import (
    automatic_loop,
    is_logged_step,
    opens_accumulation,
)
from lightning_dfdl.training.patching.loaders import Outbox, members_of
from lightning_dfdl.training.patching.moved_pixels import watching_pixels
from lightning_dfdl.training.patching.probes import check_rows_stay, refusing_side_effects, without_dropout
from lightning_dfdl.training.patching.shadows import shadowed
from lightning_dfdl.training.patching.steps import Access, Step, WrappedStep


class TrainingStep(WrappedStep):
    """What both kinds of optimization share: the whole loss, and stepping the head with the user's optimizers.

    Attributes:
        last_rows: In regression, the outputs that rules read of a recent real batch, and its targets.
    """

    name = "training_step"

    def __init__(self, trainer: Any, module: Any, outbox: Outbox, loss: RuleLoss, access: Access) -> None:
        super().__init__(trainer, module, outbox, access)
        self.loss, self.watcher = loss, loss.watcher(module, replays=access.replays, call=access.call)
        self.watcher.alone = loss.balance.alone = trainer.world_size == 1
        self.watcher.placed = True
        self._alpha, self._first = 0.0, True
        self._loss_scale: Tensor | None = None
        self._hooked: set[Any] = set()
        self._hooks = ExitStack()
        self._untouched: Any = None
        self.rows_are_independent = False  # until the first step shows it
        self._terms: dict[str, Tensor] = {}
        self.last_rows: tuple[Tensor, Any] | None = None

    def install(self, stack: ExitStack, first: WrappedStep | None) -> None:
        super().install(stack, first)
        stack.enter_context(self._hooks)
        if isinstance(first, TrainingStep):
            self.watcher.statistics = first.watcher.statistics

    def claim(self, batch: Any) -> None:
        super().claim(batch)
        if self._first and self.claimed is not None and self.claimed.made is not None:
            self._untouched = cloned(self.claimed.made.batch)  # a hook or a step may write into its batch
        # In its max_size mode, a CombinedLoader gives None for a loader that has run out.
        if self.claimed is None and not any(member is None for member in members_of(batch)):
            raise SetupError(
                "This training batch did not come from RuleAugmentDataModule's loader, so it has no counterfactuals. "
                "Wrap the data module last, after anything else that replaces its loader."
            )

    def hook(self, optimizer: Any) -> list[Any]:
        """Register hooks on one of the user's optimizers, and return their handles."""
        return [optimizer.register_step_post_hook(self._update)]

    def _update(self, optimizer: Any, *_: Any) -> None:
        trainer = self.trainer
        add_up = None if trainer.world_size == 1 else self._add_up
        self.loss.concept_head.step(
            add_up,
            trainer.world_size,
            self._loss_scale,
            trainer.gradient_clip_val,
            by_value=trainer.gradient_clip_algorithm == "value",
            found_inf=getattr(optimizer, "found_inf", 0),
        )
        self.loss.adapting.update(add_up)

    def _add_up(self, values: Tensor) -> Tensor:
        """Lightning's own ``reduce`` would add a barrier to every step."""
        if torch.distributed.is_initialized():
            return sum_over_ranks(values)
        return self.trainer.strategy.reduce(values, reduce_op="sum")  # type: ignore[no-any-return]

    def begin(self) -> bool:
        trainer = self.trainer
        for optimizer in trainer.optimizers:  # they exist only now, and the Tuner makes new ones
            if optimizer not in self._hooked:
                self._hooked.add(optimizer)
                for handle in self.hook(optimizer):
                    self._hooks.callback(handle.remove)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._loss_scale = None if scaler is None else scaler.scale(torch.ones((), device=self.module.device))
        if self._first:
            steps = trainer.estimated_stepping_batches  # -1 for a stream of unknown length
            self.loss.steps = steps if steps > 0 else math.inf
        self.loss.updates = trainer.global_step
        self._alpha, self.watcher.wrapper = self.loss.alpha_at(trainer.global_step), trainer.strategy.model
        return self.claimed is not None and self.claimed.made is not None and self._alpha > 0

    def total(self, watched: RuleStep, loss: Tensor, replay: Step) -> Tensor:
        """Return the whole loss for the current batch, and keep its terms."""
        assert self.prepared is not None and self.prepared.made is not None
        made, predict = self.prepared.made, self.predictor(replay)
        noticing = self._first and self.access.replays
        with refusing_side_effects(self.module, type(self.module).training_step) if noticing else nullcontext():
            probes = self._first and made.size > 1 and (self.access.replays or self._has_transfer_hooks)
            with patched(watched, "probe", partial(self._probe, watched, made.size)) if probes else nullcontext():
                total = watched.total(loss, made, predict, alpha=self._alpha)
        if watched.real is not None and watched.real.scores.space.regression and made.size > 1 and not made.positions:
            self.last_rows = (
                watched.real.scores.values.detach(),
                made.real_labels,
            )
        self._keep(watched.terms)
        return total

    def _probe(self, watched: RuleStep, rows: int) -> None:
        def scores_of(batch: Any) -> Tensor:
            return watched.aside(self.transferred(batch, noisy=False), watched.shape).scores.values.detach()

        batch, self._untouched = self._untouched, None
        run = watching_pixels(scores_of, self.module) if isinstance(watched.shape, tuple) else scores_of
        with without_dropout(self.module):
            self.rows_are_independent = check_rows_stay(run, batch, rows, self.module, replays=self.access.replays)

    def _keep(self, terms: dict[str, Tensor]) -> None:
        self._terms = {name: value.detach() for name, value in terms.items()}
        if self._first or is_logged_step(self.trainer):
            self._first = False
            self.trainer.callback_metrics.update(self._named_terms())

    def _named_terms(self) -> dict[str, Tensor]:
        loss, unreached = self.loss, self._terms["task_loss"].new_zeros(())
        used = {"head_loss": loss.has_head and loss.on != "output", "output_loss": loss.on != "head"}
        shown = {name: unreached for name in used if used[name] and loss.trains_on_counterfactuals} | self._terms
        return {f"{self.access.prefix}/{name}": value for name, value in shown.items()}

    def unlogged(self) -> dict[str, Tensor]:
        """Hand over the latest step's terms, once. ``module.log`` would slow every later step of a small model."""
        terms, self._terms = self._named_terms() if self._terms else {}, {}
        return terms


class AutomaticStep(TrainingStep):
    """Automatic optimization."""

    _users_loss: Tensor | None = None
    _fuses = False
    team: list["AutomaticStep"]  # type: ignore[assignment]

    def patch(self, stack: ExitStack) -> None:
        super().patch(stack)
        loop = automatic_loop(self.trainer)
        optimize = loop.run

        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                outputs = optimize(*args, **kwargs)
                if self._users_loss is not None:  # on_train_batch_end sees the loss that it would have seen
                    outputs["loss"] = self._users_loss / self.trainer.accumulate_grad_batches
                return outputs
            finally:
                self._users_loss = None
                for member in self.team:
                    member.watcher.finish()

        stack.enter_context(shadowed(loop, "run", run))

    def begin(self) -> bool:
        if opens_accumulation(self.trainer):
            self.loss.concept_head.zero_grad()
        return super().begin()

    @contextmanager
    def watching(self, step: Step, batch: Any) -> Iterator[Step]:
        assert self.prepared is not None and self.prepared.made is not None
        made, first = self.prepared.made, self.team[0]
        state, first._users_loss = state_of(self.module) if self.access.fused and self._first else None, None

        def with_rules(result: Any) -> Any:
            loss = result.get("loss") if isinstance(result, Mapping) else result
            if not isinstance(loss, Tensor):
                return result
            if first._users_loss is None:
                first._users_loss = loss.detach()
            else:  # it holds another head's rules already, which must not count towards its size
                loss = loss - loss.detach() + first._users_loss
            total = self.total(watched, loss, step)
            if state is not None:
                self._decide_on_fusing(obstacle(self.watcher.tracer, watched.calls, made.size, state, self.module))
            return {**result, "loss": total} if isinstance(result, Mapping) else total

        with (
            self.watcher.step(shallow(batch)) as watched,
            watched.taking_along(made, step, self.module.device) if self._fuses else nullcontext(),
        ):
            yield with_rules

    def _decide_on_fusing(self, reason: str | None) -> None:
        if not self.watcher.alone and not isinstance(self.watcher.wrapper, nn.parallel.DistributedDataParallel):
            reason = "a sharded model has to run equally often on every rank"
        if len(self.team) > 1:
            reason = "each callback has counterfactuals of its own"
        self._fuses = reason is None and self.rows_are_independent and self.loss.trains_on_counterfactuals
        if not self._fuses:
            log.info("fused=True is not used, since %s.", reason or "its rows were not seen to be independent")
