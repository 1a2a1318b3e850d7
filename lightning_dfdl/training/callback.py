"""The callback that adds the rule loss to an unedited LightningModule."""

import inspect
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Literal

from torch import nn

from lightning_dfdl._files import check_version
from lightning_dfdl._namespaces import Callback
from lightning_dfdl.core.hooks import patched
from lightning_dfdl.core.layers import Layer
from lightning_dfdl.core.loss import RuleLoss
from lightning_dfdl.core.pooling import Pooler, Pooling
from lightning_dfdl.data.loading import spawn_with_lambdas
from lightning_dfdl.data.sources import PLAIN_LOOP
from lightning_dfdl.data.supply import check_count
from lightning_dfdl.data.units import check_outputs
from lightning_dfdl.drawing.probing import all_dropped, named
from lightning_dfdl.errors import DFDLWarning, SetupError, suggest
from lightning_dfdl.migrations import training as old_pickles
from lightning_dfdl.migrations.callback_state import callback_state
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.training import reports
from lightning_dfdl.training.datamodule import Augmenter, Request, augmenter_of, augmenters_of
from lightning_dfdl.training.patching.automatic import AutomaticStep, TrainingStep
from lightning_dfdl.training.patching.internals import log_now, logs_hyperparameters, reaches_logger
from lightning_dfdl.training.patching.manual import ManualStep
from lightning_dfdl.training.patching.measuring import MeasuringStep
from lightning_dfdl.training.patching.shadows import shadowed
from lightning_dfdl.training.patching.steps import Access, WrappedStep

STATE_VERSION = 3
_DRAWS_TO_JUDGE = 10
_MEASURED = {"fit": "val", "validate": "val", "test": "test"}
_STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step"}

spawn_with_lambdas(Access, RuleLoss, Pooler)


class DomainFaithfulCallback(Callback):
    """Trains the module on ``(1 - alpha) task + alpha [beta concept + (1 - beta) counterfactual]``.

    It needs ``RuleAugmentDataModule``. It logs the terms under ``dfdl/``, and in validation ``dfdl/val_adherence`` and
    ``dfdl/val_counterfactual_adherence``. The module gains no parameter, so its checkpoint loads into the plain class.
    A model with several heads takes one callback for each, with its own rules and ``layer``.

    Args:
        rules: The same rules as the data module's.
        alpha: The weight of the rules, or a function from ``trainer.global_step`` to it. At 0 training is untouched.
        beta: The share of that weight for the concept head's loss on real rows.
        on: Where the counterfactual term applies: the concept ``"head"`` (the paper's Eq. 1), the model's own
            ``"output"``, or ``"both"``.
        layer: The last layer, or its name. Its input is what the head reads. Defaults to the final ``nn.Linear``.
        pooling: For per-token values: ``"mean"``, ``"max"``, ``"first"``, ``"last"``, ``fn(values)`` or
            ``fn(values, batch)``. The named ones respect the batch's ``attention_mask``.
        forward: ``fn(module, batch)`` that returns the model's outputs. With it, the user's step is never replayed.
        call: Without ``forward``, which run of the last layer saw the batch, if it runs several times in a step.
        backward: Under manual optimization, which ``manual_backward`` of a step gets the rule loss, counted from 0.
        head_lr: The learning rate of the head's own Adam.
        hardest: How many counterfactuals to make for each row. It trains on the one that costs most, the paper's
            Eq. 5. A direction always trains on the worst pair of a sweep, of at least 9 points.
        without: The names of rules to leave out of training, such as those that ``search`` dropped. Their adherence
            is still measured.
        fused: Run the real batch and its counterfactuals through the network in one pass, where the first step shows
            that this computes the same, dropout masks aside. It saves time on small batches.
        balanced: Keep the rules' effect to the rows that they speak of, whatever the size of your loss. ``False`` is
            the DFDL paper's plain formula, as is ``on="head"``.

    >>> import lightning as L
    >>> from lightning_dfdl.rules import Between, Rule, SetField
    >>> rules = RuleSet([Rule("risky", Between(low=2, field=1), "wait", SetField(1, 3.0))], labels=["wait", "treat"])
    >>> trainer = L.Trainer(callbacks=[DomainFaithfulCallback(rules, alpha=0.2)])
    >>> trainer.fit(model, datamodule=RuleAugmentDataModule(loader, rules))  # doctest: +SKIP
    """

    def __init__(
        self,
        rules: RuleSet,
        alpha: float | Callable[[int], float] = 0.2,
        beta: float = 0.5,
        *,
        on: Literal["head", "output", "both"] = "both",
        layer: Layer | None = None,
        pooling: Pooling | None = None,
        forward: Callable[[Any, Any], Any] | None = None,
        call: int | None = None,
        backward: int | None = None,
        head_lr: float = 1e-3,
        hardest: int = 1,
        without: Iterable[str] = (),
        fused: bool = False,
        balanced: bool = True,
    ) -> None:
        self._loss = RuleLoss(
            rules, alpha, beta, on=on, layer=layer, pooling=pooling, head_lr=head_lr, balanced=balanced
        )
        if forward is not None and not callable(forward):
            raise SetupError(f"forward is {forward!r}. Give a function: lambda module, batch: module(batch[0]).")
        if forward is not None and call is not None:
            raise SetupError("call= picks a run of the user's step, which forward= replaces. Pass only one of them.")
        if forward is not None and fused:
            raise SetupError("fused= joins the user's step, which forward= replaces. Pass only one of them.")
        if backward is not None and backward < 0:
            raise SetupError(f"backward is {backward}. Count the step's manual_backward calls from 0.")
        self.rules, self._hardest = rules, check_count("hardest", hardest, 1)
        self.without = _left_out(rules, without)
        self._access = Access(forward, call, backward, fused)
        self._trained: weakref.ref[Any] | None = None
        self._patches: ExitStack | None = None
        self._training: TrainingStep | None = None
        self._measuring: MeasuringStep | None = None
        self._validated: reports.Validated | None = None
        self._warned_of: set[int] = set()

    _place: int | None = None  # among the trainer's callbacks of this kind, from the first setup on

    @property
    def state_key(self) -> str:
        """Its name in a checkpoint. Those of a model's further heads are numbered from 2."""
        number = id(self) if self._place is None else self._place + 1
        return type(self).__qualname__ + f"[{number}]" * (number > 1)

    @property
    def alpha(self) -> float | Callable[[int], float]:
        """The weight of the rules, or its schedule."""
        return self._loss.alpha

    @property
    def beta(self) -> float:
        """The concept term's share of that weight."""
        return self._loss.beta

    @property
    def head(self) -> nn.Linear | None:
        """The concept head, once the first step has built it."""
        return self._loss.head

    @property
    def weights(self) -> dict[str, float]:
        """The current weight of each rule that has a target."""
        return self._loss.weights

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), **dict.fromkeys(("_trained", "_patches", "_training", "_measuring"))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_loss" not in state:  # as release 0.1.0 pickled it
            new = DomainFaithfulCallback(**old_pickles.callback_arguments(state))
            new._loss.restore({"head": old_pickles.head_state(state)})
            state = state | vars(new)  # a subclass keeps its own attributes
        vars(self).update(state)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._restore()
        team = [callback for callback in trainer.callbacks if isinstance(callback, DomainFaithfulCallback)]
        self._place = team.index(self) if self in team else 0
        self._access = replace(self._access, prefix=f"dfdl{self._place + 1}" if self._place else "dfdl")
        data, split = self._data(trainer), _MEASURED.get(stage)
        if split is None or (stage != "fit" and augmenter_of(trainer.datamodule) is None):
            return
        # Measuring alone never stops a run that would work without it.
        lenient, trains = self.alpha == 0 or split == "test", stage == "fit" and self.alpha != 0
        if problem := self._problem(trainer, pl_module, team, [*["train"] * trains, split]):
            if not lenient:
                raise SetupError(problem)
            warnings.warn(f"Adherence is not measured. {problem}", DFDLWarning, stacklevel=1)
            return
        assert data is not None
        self._measuring = MeasuringStep(
            _STEPS[split], trainer, pl_module, data.outboxes[split], self._loss, self._access, lenient=lenient
        )
        steps: dict[str, WrappedStep] = {split: self._measuring}
        if trains:
            steps["train"] = self._training = self._training_step(trainer, pl_module, data)

        plugin = trainer.precision_plugin
        convert = plugin.convert_input

        def convert_input(batch: Any) -> Any:
            """The first call to see a batch, and the last to see the very object that the loader gave."""
            if step := steps.get("train" if trainer.training else split):
                step.claim(batch)
            return convert(batch)

        earlier = team[: self._place]  # they share one stack, so that patches come off in the reverse order
        self._patches = next((other._patches for other in earlier if other._patches), ExitStack())
        for name, step in steps.items():
            alike = (other._training if name == "train" else other._measuring for other in earlier)
            step.install(self._patches, next(filter(None, alike), None))
        request = Request(frozenset(steps), frozenset([split] * lenient), self._hardest, self._loss, self.without)
        self._patches.enter_context(shadowed(plugin, "convert_input", convert_input))
        self._patches.enter_context(patched(data, "request", request))

    def _training_step(self, trainer: Any, module: Any, data: Augmenter) -> TrainingStep:
        if self._trained is not None and self._trained() is not module:
            self._loss.restore({})
        self._trained, self._validated = weakref.ref(module), None
        if module.automatic_optimization and self._access.backward:
            raise SetupError("backward= is for manual optimization, and this module's is automatic. Leave it out.")
        if self._access.fused and not module.automatic_optimization:
            raise SetupError("fused= is for automatic optimization, and this module's is manual. Leave it out.")
        kind = AutomaticStep if module.automatic_optimization else ManualStep
        return kind(trainer, module, data.outboxes["train"], self._loss, self._access)

    def _data(self, trainer: Any) -> Augmenter | None:
        """Return the wrapper that holds this callback's rules."""
        same = (data for data in augmenters_of(trainer.datamodule) if _alike(data.rules, self.rules))
        return next(same, None)

    def _problem(
        self, trainer: Any, module: Any, team: list["DomainFaithfulCallback"], splits: list[str]
    ) -> str | None:
        if augmenter_of(trainer.datamodule) is None:
            return (
                "DomainFaithfulCallback gets its counterfactuals from RuleAugmentDataModule, and the trainer has none. "
                "Call trainer.fit(model, datamodule=RuleAugmentDataModule(data, rules))."
            )
        if self._data(trainer) is None:
            return (
                "The callback and the data module hold different rules. Give both the same RuleSet. "
                "For a model with several heads, wrap the data once for each callback's rules."
            )
        if any(other is not self and _alike(other.rules, self.rules) for other in team):
            return "The trainer has two DomainFaithfulCallbacks with the same rules. Keep one for each head."
        if "train" in splits and len(team) > 1 and not module.automatic_optimization:
            return f"Several DomainFaithfulCallbacks need automatic optimization. {PLAIN_LOOP}"
        for name in (_STEPS[split] for split in splits):
            if "dataloader_iter" in inspect.signature(getattr(module, name)).parameters:
                return (
                    f"{name}(dataloader_iter) fetches its own batches, so rules cannot tell which one it is on. "
                    f"Write it as {name}(batch, batch_idx). {PLAIN_LOOP}"
                )
        if "train" in splits and "deepspeed" in type(trainer.strategy).__name__.lower():
            return f"DeepSpeed scales and steps out of the concept head's sight. Use DDP or FSDP2. {PLAIN_LOOP}"
        return None

    def _restore(self) -> None:
        if self._patches is not None:
            self._patches.close()
        self._patches = self._training = self._measuring = None

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._restore()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._restore()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """TensorBoard keeps only a run's first hyperparameters, so ours join the module's in one call."""
        ours = reports.hyperparameters(self._access.prefix, self._loss)
        for logger in trainer.loggers if self._patches is not None else ():
            if self._patches is not None and logs_hyperparameters(trainer):
                self._patches.enter_context(shadowed(logger, "log_hyperparams", _joining(logger, ours)))
            else:
                logger.log_hyperparams(ours)

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._measuring is not None:
            self._measuring.reset()

    on_test_epoch_start = on_validation_epoch_start

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        data, split = self._data(trainer), "test" if trainer.testing else "val"
        if self._measuring is not None and data is not None and split in data.sources:
            real, made, found = self._measuring.figures()
            self._validated = None if trainer.sanity_checking else found
            for name, value in reports.adherence_figures(
                f"{self._access.prefix}/{split}", self.rules, real, made
            ).items():
                pl_module.log(name, value, sync_dist=True, add_dataloader_idx=False)

    on_test_epoch_end = on_validation_epoch_end

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._training is not None and reaches_logger(trainer):
            log_now(trainer, self._training.unlogged())

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if (data := self._data(trainer)) is None:
            return
        if self._training is not None:
            weights = reports.by_rule(f"{self._access.prefix}/weight", self.weights)
            log_now(trainer, {**self._training.unlogged(), **weights})
        counts = data.outboxes["train"].counts
        lost = {rule for rule, count in counts.dropped.items() if _DRAWS_TO_JUDGE <= count == counts.drawn[rule]}
        if new := sorted(lost - self._warned_of):
            self._warned_of |= lost
            names = [self.rules[rule].name for rule in new]
            warnings.warn(all_dropped(names, "the model learns nothing from that"), DFDLWarning, stacklevel=1)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._training is not None and trainer.is_global_zero and not trainer.fast_dev_run:
            reports.report(self._loss, self._validated, self.without)
            if self._training.last_rows is not None:
                check_outputs(self._training.last_rows[0].cpu().numpy(), self._training.last_rows[1])

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "rules": self.rules.compiled.digests, **self._loss.learned()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict.get("version"), STATE_VERSION, "The checkpoint's DomainFaithfulCallback state")
        kept, concepts = self._loss.restore(callback_state(state_dict)), self._loss.concept_head.space.concepts
        changes = _changes(state_dict["rules"], self.rules.compiled.digests)
        if state_dict["head"] is not None and (changes or kept < len(concepts)):
            changes.append(f"the concept head keeps its weights for {kept} of {len(concepts)} concepts")
        if changes:
            warnings.warn(f"The rules differ from the checkpoint's: {'; '.join(changes)}.", DFDLWarning, stacklevel=1)


def _alike(first: RuleSet, second: RuleSet) -> bool:
    return first is second or first.fingerprint == second.fingerprint


def _left_out(rules: RuleSet, names: Iterable[str]) -> frozenset[str]:
    chosen, known = frozenset([names] if isinstance(names, str) else names), {rule.name: rule for rule in rules}
    for name in sorted(chosen):
        if name not in known:
            raise SetupError(f"without= names {name!r}, which is not a rule. {suggest(name, known)}")
        if known[name].target is not None:
            raise SetupError(f"without= names {name!r}, which is a must or has a target. Remove it from the RuleSet.")
    return chosen


def _joining(logger: Any, ours: dict[str, Any]) -> Callable[..., Any]:
    log = logger.log_hyperparams

    def log_hyperparams(params: Any, *args: Any, **kwargs: Any) -> Any:
        vars(logger).pop("log_hyperparams", None)  # once, so that the logger can be pickled again
        return log({**params, **ours} if isinstance(params, Mapping) else params, *args, **kwargs)

    return log_hyperparams


def _changes(old: dict[str, dict[str, str]], new: dict[str, dict[str, str]]) -> list[str]:
    groups = {"added": [name for name in new if name not in old], "removed": [name for name in old if name not in new]}
    for piece in ("when", "then", "counterfactual", "level", "where"):
        groups[f"changed the `{piece}` of"] = [n for n in new if n in old and new[n].get(piece) != old[n].get(piece)]
    return [f"{what} {named(names)}" for what, names in groups.items() if names]
