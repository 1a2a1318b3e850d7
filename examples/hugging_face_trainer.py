"""Rules in Hugging Face's ``Trainer``. In its place, use ``RuleTrainer(..., rule_loss=RuleLoss(rules))``."""

from typing import Any

from transformers import Trainer, TrainerCallback

from lightning_dfdl import RuleLoader, RuleLoss


class WithCounterfactuals(RuleLoader):
    """The Trainer wants each batch as one dict."""

    def __iter__(self) -> Any:
        return ({**batch, "counterfactuals": made} for batch, made in super().__iter__())


class UpdateRules(TrainerCallback):  # type: ignore[misc]
    """Steps the concept head and the rules' weights with the optimizer."""

    def __init__(self, rule_loss: RuleLoss) -> None:
        self.rule_loss = rule_loss

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.rule_loss.steps = state.max_steps

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.rule_loss.update(clip=args.max_grad_norm)


class RuleTrainer(Trainer):  # type: ignore[misc]
    """Rules read each row of a collated batch, as a dict of tensors. Each needs a generator."""

    def __init__(self, *args: Any, rule_loss: RuleLoss, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rule_loss = rule_loss
        self.add_callback(UpdateRules(rule_loss))

    def get_train_dataloader(self) -> Any:
        return WithCounterfactuals(super().get_train_dataloader(), self.rule_loss, target="labels")

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if (made := inputs.pop("counterfactuals", None)) is None:  # an evaluation
            return super().compute_loss(model, inputs, *args, **kwargs)
        with self.rule_loss.watch(model, inputs) as step:
            loss: Any = super().compute_loss(model, inputs, *args, **kwargs)
        return step.total(loss, made, lambda batch: model(**batch))
