"""The callback that adds the rule loss to an unedited LightningModule."""

import inspect
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal

from torch import nn

from lightning_dfdl._files import check_version
from lightning_dfdl._namespaces import Callback
from lightning_dfdl.errors import DFDLWarning, SetupError, suggest
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.training._head import ConceptHead
from lightning_dfdl.training._internals import patched
from lightning_dfdl.training._layers import Layer
from lightning_dfdl.training._manual import ManualStep
from lightning_dfdl.training._objective import Objective, Weights, check_weight
from lightning_dfdl.training._pooling import Pooler, Pooling
from lightning_dfdl.training._reader import Access
from lightning_dfdl.training._sources import all_dropped, named
from lightning_dfdl.training._steps import WrappedStep
from lightning_dfdl.training._training import AutomaticStep
from lightning_dfdl.training._validation import ValidationStep
from lightning_dfdl.training.datamodule import RuleAugmentDataModule, check_rules

STATE_VERSION = 1
_PLACES = ("head", "output", "both")
_DRAWS_TO_JUDGE = 10


class DomainFaithfulCallback(Callback):
    """Trains the module on ``(1 - alpha) task + alpha [beta concept + (1 - beta) counterfactual]``.

    It needs ``RuleAugmentDataModule``. It logs the terms under ``dfdl/``, and in validation ``dfdl/val_adherence`` and
    ``dfdl/val_counterfactual_adherence``. The module gains no parameter, so its checkpoint loads into the plain class.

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
    ) -> None:
        check_rules(rules)
        if on not in _PLACES:
            raise SetupError(f"on={on!r} is not known. {suggest(on, _PLACES)}")
        if forward is not None and not callable(forward):
            raise SetupError(f"forward is {forward!r}. Give a function: lambda module, batch: module(batch[0]).")
        if forward is not None and call is not None:
            raise SetupError("call= picks a run of the user's step, which forward= replaces. Pass only one of them.")
        if backward is not None and backward < 0:
            raise SetupError(f"backward is {backward}. Count the step's manual_backward calls from 0.")
        if not head_lr > 0:
            raise SetupError(f"head_lr is {head_lr}. Give a positive learning rate.")
        self.rules = rules
        self._weights = Weights(
            alpha if callable(alpha) else check_weight("alpha", alpha), check_weight("beta", beta), on
        )
        self._access = Access(layer, Pooler(pooling), forward, call)
        self._backward = backward
        self._head = ConceptHead(rules._space, head_lr)
        self._head_is_for: weakref.ref[Any] | None = None
        self._patches: ExitStack | None = None
        self._validation: ValidationStep | None = None
        self._warned_of: set[int] = set()

    @property
    def alpha(self) -> float | Callable[[int], float]:
        """The weight of the rules, or its schedule."""
        return self._weights.alpha

    @property
    def beta(self) -> float:
        """The concept term's share of that weight."""
        return self._weights.beta

    @property
    def head(self) -> nn.Linear | None:
        """The concept head, once the first step has built it."""
        return self._head.linear

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_head_is_for": None, "_patches": None, "_validation": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._restore()
        wrapped = isinstance(trainer.datamodule, RuleAugmentDataModule)
        if stage != "fit" and not (stage == "validate" and wrapped):
            return
        self._check_setup(trainer, pl_module)
        data = trainer.datamodule._dfdl
        self._validation = ValidationStep(trainer, pl_module, data.outboxes["val"], self.rules, self._access)
        steps: dict[str, WrappedStep] = {"val": self._validation}
        if stage == "fit" and self.alpha != 0:
            steps["train"] = self._training_step(trainer, pl_module, data.outboxes["train"])

        plugin = trainer.precision_plugin
        convert = plugin.convert_input

        def convert_input(batch: Any) -> Any:
            """The first call to see a batch, and the last to see the very object that the loader gave."""
            if step := steps.get("train" if trainer.training else "val"):
                step.claim(batch)
            return convert(batch)

        self._patches = ExitStack()
        for step in steps.values():
            step.install(self._patches)
        self._patches.enter_context(patched(plugin, "convert_input", convert_input))
        self._patches.enter_context(patched(data, "carried", set(steps)))

    def _training_step(self, trainer: Any, module: Any, outbox: Any) -> WrappedStep:
        if self._head_is_for is not None and self._head_is_for() is not module:
            self._head.load_state_dict(None)
        self._head_is_for = weakref.ref(module)
        objective = Objective(module, self.rules, self._weights, self._access, self._head)
        if module.automatic_optimization:
            if self._backward:
                raise SetupError("backward= is for manual optimization, and this module's is automatic. Leave it out.")
            return AutomaticStep(trainer, module, outbox, objective)
        return ManualStep(trainer, module, outbox, objective, self._backward)

    def _check_setup(self, trainer: Any, module: Any) -> None:
        if not isinstance(trainer.datamodule, RuleAugmentDataModule):
            raise SetupError(
                "DomainFaithfulCallback gets its counterfactuals from RuleAugmentDataModule, and the trainer has none. "
                "Call trainer.fit(model, datamodule=RuleAugmentDataModule(data, rules))."
            )
        theirs = trainer.datamodule._dfdl.rules
        if theirs is not self.rules and theirs.fingerprint != self.rules.fingerprint:
            raise SetupError("The callback and the data module hold different rules. Give both the same RuleSet.")
        if sum(isinstance(callback, DomainFaithfulCallback) for callback in trainer.callbacks) > 1:
            raise SetupError("The trainer has two DomainFaithfulCallbacks. Put all the rules in one RuleSet.")
        for name in ("training_step", "validation_step"):
            if "dataloader_iter" in inspect.signature(getattr(module, name)).parameters:
                raise SetupError(
                    f"{name}(dataloader_iter) fetches its own batches, so rules cannot tell which one it is on. "
                    f"Write it as {name}(batch, batch_idx)."
                )
        if "deepspeed" in type(trainer.strategy).__name__.lower():
            raise SetupError("DeepSpeed scales and steps out of the concept head's sight. Use DDP or FSDP2.")

    def _restore(self) -> None:
        if self._patches is not None:
            self._patches.close()
        self._patches = self._validation = None

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._restore()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._restore()

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._validation is not None:
            self._validation.reset()

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._validation is not None and "val" in trainer.datamodule._dfdl.sources:
            self._validation.log()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        outbox = trainer.datamodule._dfdl.outboxes["train"]
        lost = {rule for rule, count in outbox.dropped.items() if _DRAWS_TO_JUDGE <= count == outbox.drawn[rule]}
        if new := sorted(lost - self._warned_of):
            self._warned_of |= lost
            names = [self.rules[rule].name for rule in new]
            warnings.warn(all_dropped(names, "the model learns nothing from that"), DFDLWarning, stacklevel=1)

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "rules": self.rules._digests, "head": self._head.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict.get("version"), STATE_VERSION, "The checkpoint's DomainFaithfulCallback state")
        kept, concepts = self._head.load_state_dict(state_dict["head"]), len(self.rules._space.concepts)
        changes = _changes(state_dict["rules"], self.rules._digests)
        if state_dict["head"] is not None and (changes or kept < concepts):
            changes.append(f"the concept head keeps its weights for {kept} of {concepts} concepts")
        if changes:
            warnings.warn(f"The rules differ from the checkpoint's: {'; '.join(changes)}.", DFDLWarning, stacklevel=1)


def _changes(old: dict[str, dict[str, str]], new: dict[str, dict[str, str]]) -> list[str]:
    groups = {"added": [name for name in new if name not in old], "removed": [name for name in old if name not in new]}
    for piece in ("when", "then", "counterfactual"):
        groups[f"changed the `{piece}` of"] = [n for n in new if n in old and new[n][piece] != old[n][piece]]
    return [f"{what} {named(names)}" for what, names in groups.items() if names]
