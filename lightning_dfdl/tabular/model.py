"""``TableModel``: the LightningModule that wires the network, the guard and the training of the other rules."""

import math
from collections.abc import Mapping
from functools import cached_property
from os import PathLike
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from lightning_dfdl._files import StrPath
from lightning_dfdl._namespaces import EitherModule
from lightning_dfdl.data.from_table import split_table
from lightning_dfdl.data.supply import check_count
from lightning_dfdl.errors import DataError, RuleError, SetupError
from lightning_dfdl.frames import Frame, frame_of
from lightning_dfdl.frames.column import Cells, Floats
from lightning_dfdl.predicting.columns import as_model_cells
from lightning_dfdl.predicting.predictors import Outputs
from lightning_dfdl.rules import RuleSet
from lightning_dfdl.rules.binding import named_rows
from lightning_dfdl.rules.data_files import DataFile
from lightning_dfdl.rules.positions import check_whole_rows
from lightning_dfdl.rules.ruleset import check_rules
from lightning_dfdl.serving.decided import Decided
from lightning_dfdl.serving.module import GuardedModel
from lightning_dfdl.tabular import effects
from lightning_dfdl.tabular.columns import readings_of
from lightning_dfdl.tabular.network import Encoder, MonotoneNetwork, Scorer
from lightning_dfdl.tabular.plan import Plan, left_out_by, may_be_trained
from lightning_dfdl.tabular.stored import Layout
from lightning_dfdl.training import DomainFaithfulCallback, RuleAugmentDataModule
from lightning_dfdl.training.patching.internals import attach_data_module, fitted_loaders

_STEPS_AN_EPOCH, _BATCH_SIZES = 10, (16, 4096)
_LEAST_LOSS = 0.003  # as the penalty sees it, so that a table which can be learned by heart keeps some
_DROPOUT = 0.1


class TableModel(EitherModule):
    """A network for a table, in which the sheet's directions and ``unchanged`` rules hold for every input.

    Its other musts go through a guard inside it, and the remaining rules are trained. ``plan`` says which is which.

    Args:
        rules: The rules, about one label of two or more, or about a regression's value.
        train: A pandas, polars or Arrow table, or the path of a file. It shows each column's kind and range.
        target: Its column of labels or values. The network reads all the others.
        penalty: The weight of the penalty on the network's weights. More gives a smoother model.
        width: The units in each of the two hidden layers.
        members: The number of networks whose outputs are averaged.
        lr: Adam's highest learning rate.
        on_failure: As for ``Guard``.
        stored: What a checkpoint holds in place of ``rules`` and ``train``. ``load_from_checkpoint`` passes it.

    >>> import lightning as L, pandas as pd
    >>> from lightning_dfdl.rules import Always, Increasing, Rule
    >>> rules = RuleSet([Rule("debt", Always(), Increasing("default", "debt"))], labels=["repays", "default"])
    >>> train = pd.DataFrame({"debt": [0, 1, 2, 3], "default": [0, 1, 0, 1]})
    >>> model = TableModel(rules, train, target="default")
    >>> L.Trainer(max_epochs=2, barebones=True).fit(model, model.loader(train))
    >>> risks = model.predict_proba(pd.DataFrame({"debt": [1, 2, 1e9]}))[:, 1]
    >>> bool(risks[0] <= risks[1] <= risks[2]), model.plan["how"].tolist()
    (True, ['built in'])
    """

    def __init__(
        self,
        rules: RuleSet | None = None,
        train: Any = None,
        target: str | None = None,
        *,
        penalty: float = 1.0,
        width: int = 16,
        members: int = 4,
        lr: float = 0.02,
        on_failure: Literal["raise", "abstain"] = "raise",
        stored: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(target, str) or (train is None and stored is None):
            raise SetupError("Give the rules, a table and its column of labels: TableModel(rules, train, target=...).")
        if not (penalty >= 0 and lr > 0):
            raise SetupError(f"penalty is {penalty} and lr is {lr}. Give a penalty of 0 or more, and a rate above 0.")
        if stored is None:
            self._layout, self._plan = _built(rules, train, target)
        else:
            self._layout = Layout.restored(stored, rules)
            self._plan = Plan(self._layout.rules, self._layout.readings)
        self.rules, self.target, self._space = self._layout.rules, target, self._layout.rules.compiled.space
        width, members = check_count("width", width, 2), check_count("members", members, 1)
        penalty, lr = float(penalty), float(lr)
        self.save_hyperparameters(ignore=["rules", "train", "stored"])
        self._encoder = Encoder(self._layout.readings, self.rules.missing)
        (may_rise, may_fall), start, unit = self._plan.freedom(), self._layout.start, self._layout.unit
        self.network = MonotoneNetwork(
            may_rise, may_fall, self._encoder.owners, start, unit, width=width, members=members, dropout=_DROPOUT
        )
        _ = self.served  # which refuses what cannot work

    @cached_property
    def served(self) -> GuardedModel:
        """The network behind its guard. It is no submodule, so the weights are stored once."""
        scorer = Scorer(self._encoder, self.network, self._space, self._plan.bands())
        return _Served(self._plan, scorer, self.hparams["on_failure"])

    @property
    def plan(self) -> pd.DataFrame:
        """For each ``rule``, ``how`` it is kept (``built in``, ``guarded`` or ``trained``), and a ``remark``."""
        return pd.DataFrame([(name, *own) for name, own in self._plan.how.items()], columns=["rule", "how", "remark"])

    def guaranteed(self, rules: RuleSet) -> Mapping[str, str]:
        """Return those of some rules that hold for all inputs, each with the reason."""
        return self._plan.guaranteed(rules)

    def loader(self, table: Any, batch_size: int | None = None, *, shuffle: bool = True) -> DataLoader[Any]:
        """Return a table's batches, for ``Trainer.fit``, ``validate`` or ``test``.

        Args:
            table: Rows with the target.
            batch_size: By default a tenth of the training rows, from 16 to 4,096.
            shuffle: Whether each pass takes another order.
        """
        frame, labels = split_table(table, self.rules, self.target, "given")
        usual = int(np.clip(math.ceil(self._layout.rows / _STEPS_AN_EPOCH), *_BATCH_SIZES))
        rows = _Rows(self._encoder(frame), labels)
        rows.records, size = frame, usual if batch_size is None else check_count("batch_size", batch_size, 1)
        return DataLoader(rows, size, shuffle, collate_fn=list)

    def _frame(self, table: Any) -> Frame:
        if isinstance(table, str | PathLike):
            table = DataFile(table, self.rules).frame(self.rules.missing)
        frame = self.rules.compiled.conditions.frame(table)
        if not (len(frame) and frame.names):
            raise SetupError("A TableModel reads a table with named columns and at least one row. Give it one.")
        return frame

    def decide(self, table: Any) -> Decided:
        """Return what ``Guard.apply`` does: a table's probabilities or values, decisions, and each row's reasons."""
        return self.served.decide(self._frame(table))

    def guarded_outputs(self, frame: Frame) -> Outputs:
        """Return a table's scores with their kind, as an audit reads them."""
        return self.served.guarded_outputs(self._frame(frame))

    def forward(self, table: Any) -> Tensor:
        """Return a table's guarded probabilities, or values."""
        return torch.as_tensor(self.decide(table).scores)

    def predict_proba(self, table: Any) -> Floats:
        """Return each label's probability, as (rows, labels)."""
        if self._space.regression:
            raise SetupError("A regression has no probabilities. Call predict.")
        return self._space.predictions(self.guarded_outputs(table).values, logits=False).scores

    def predict(self, table: Any) -> Cells:
        """Return each row's label by name, or its value. Where the guard abstains, that is ``None`` or NaN."""
        found = np.asarray(self.decide(table).predictions)
        return found if self._space.regression else np.array([*self._space.atoms, None])[found]

    def effects(self, table: Any) -> pd.DataFrame:
        """Return each ``label``'s mean ``score`` over up to 200 rows, when one ``column`` has one ``value`` in all."""
        served, space = self.served.abstaining(), self._space
        read = {*self._encoder.columns, *map(self._frame(table).name_of, served.guard.conditions.conditions.fields)}
        return effects.effects_of(
            self._frame(table),
            [reading for reading in self._layout.readings if reading.name in read],
            lambda frame: served.guarded_outputs(frame).values,
            space.labels[-1:] if space.binary else space.labels,
        )

    def plot_effects(self, table: Any) -> Figure:
        """Draw ``effects``, with a panel for each column and the strongest first."""
        ylabel = "mean value" if self._space.regression else "mean probability"
        return effects.drawn(self.effects(table), self._layout.readings, ylabel)

    def to_onnx(self, path: StrPath, table: Any) -> None:  # type: ignore[override]
        """Write network and guard as one ONNX file, with an input for each column that they read.

        Args:
            path: The file. Its ``scores`` are probabilities, or values.
            table: Rows with the types that it will get. It is kept only if it answers them as Python does.
                Numbers that they hold as text become inputs of doubles.
        """
        frame = self._frame(table)
        numeric = (own.name for own in self._layout.readings if own.ramps and own.kind == "number")
        texts = [name for name in numeric if frame.type_of(name).text]  # no graph can parse them
        numbers = as_model_cells(frame, dict.fromkeys(texts), frame.door.otherwise.markers)
        self.served.to_onnx(path, frame_of({name: frame.cells(name) for name in frame.names} | numbers))

    def _loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss of (members, rows, outputs). A regression's is in units of the target's variance."""
        outputs, labels = outputs.float(), labels.expand(outputs.shape[:2])
        if self._space.regression:
            return F.mse_loss(outputs[..., 0], labels.float()) / self._layout.unit**2
        if self._space.binary:
            return F.binary_cross_entropy_with_logits(outputs[..., 0], labels.float())
        return F.cross_entropy(outputs.transpose(1, 2), labels)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = self._loss(self.network.by_member(batch[0].to(self.dtype)), batch[1])
        self.log("train_loss", loss, prog_bar=True)
        # The penalty shrinks with the loss, as a prior counts for less where the data has little noise.
        weight: Tensor = self.hparams["penalty"] / self._layout.rows * (loss.detach() + _LEAST_LOSS)
        return loss + weight * self.network.size()

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        loss = self._loss(_outputs(self, batch)[None], batch[1])
        name = "test_loss" if self.trainer.testing else "val_loss"
        self.log(name, loss, prog_bar=True, sync_dist=True, batch_size=len(batch[1]))

    test_step = validation_step

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), self.hparams["lr"], betas=(0.9, 0.99), foreach=True)
        if not 10 <= (steps := self.trainer.estimated_stepping_batches) < math.inf:
            return optimizer
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams["lr"], int(steps), cycle_momentum=False)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_callbacks(self) -> Any:
        """Give the fit the callback and the data module that train the remaining rules."""
        if self.trainer.state.fn != "fit" or (rules := self._plan.trained()) is None:
            return []
        given = zip(("train", "val"), fitted_loaders(self.trainer), strict=True)
        ours = {split: own for split, own in given if own is not None}
        if "train" not in ours or not all(isinstance(getattr(own, "dataset", 0), _Rows) for own in ours.values()):
            raise SetupError(
                f"The rule {rules[0].name!r} is trained, which takes the table's own rows. "
                "Call trainer.fit(model, model.loader(train)), with model.loader(val) after it if you have one."
            )
        plain = {
            split: DataLoader(TensorDataset(*own.dataset.tensors), own.batch_size, sampler=own.sampler)
            for split, own in ours.items()
        }
        records = {split: own.dataset.records for split, own in ours.items()}
        data = RuleAugmentDataModule(
            plain["train"], rules, val=plain.get("val"), records=records, encode_batch=self._encoder
        )
        attach_data_module(self.trainer, data)
        return [DomainFaithfulCallback(rules, beta=0.0, on="output", layer="network.output", forward=_outputs)]

    def teardown(self, stage: str) -> None:
        if stage == "fit" and self._plan.trained() is not None:
            self.trainer.datamodule = None  # type: ignore[attr-defined]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = {**self.hparams, "stored": self._layout.stored()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {}).get("stored")
        if stored is None or Layout.restored(stored, self.rules) != self._layout:
            raise SetupError(
                "The checkpoint's model was built from another table. Use TableModel.load_from_checkpoint."
            )


class _Rows(TensorDataset):
    """Encoded rows with their labels, fetched a batch at a time, and the raw ``records`` that rules read."""

    records: Frame

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, ...]:
        index = torch.tensor(rows)
        return tuple(tensor.index_select(0, index) for tensor in self.tensors)


class _Served(GuardedModel):
    """It answers for the user's rules, of which its guard has a rewritten part."""

    def __init__(self, plan: Plan, scorer: Scorer, on_failure: Literal["raise", "abstain"]) -> None:
        super().__init__(plan.guard(on_failure), scorer, None, None, None, False)
        self._plan = plan

    @property
    def rules(self) -> RuleSet:
        return self._plan.rules

    def guaranteed(self, rules: RuleSet) -> Mapping[str, str]:
        return self._plan.guaranteed(rules)


def _outputs(model: TableModel, batch: Any) -> Tensor:
    outputs: Tensor = model.network(batch[0].to(model.dtype))
    return outputs


def _built(rules: Any, train: Any, target: str) -> tuple[Layout, Plan]:
    check_rules(rules)
    check_whole_rows(rules, "a TableModel", "Leave that rule out.")
    space = rules.compiled.space
    if not space.single and (space.multilabel or len(space.labels) > 1):
        raise SetupError(
            "A TableModel predicts one label or one value a row, and these rules are about several. "
            "Build one for each, or train a module of your own with DomainFaithfulCallback."
        )
    frame, labels = split_table(train, rules, target, "training")
    left_out = [name for rule in rules if (name := left_out_by(rule, rules, frame)) is not None]
    readings = readings_of(frame, rules, list(filter(may_be_trained, rules)), left_out)
    if not any(reading.ramps for reading in readings):
        raise DataError(f"No column but {target!r} is left to learn from. Add one that has several values.")
    if space.regression:
        if not labels.isfinite().all():
            raise DataError(f"The column {target!r} holds an infinite number. Leave that row out.")
        start, unit = [float(labels.double().mean())], float(labels.double().std(correction=0)) or 1.0
    else:
        logits = (labels.bincount(minlength=len(space.atoms)) + 0.5).log()
        start, unit = (logits.diff() if space.binary else logits - logits.mean()).tolist(), 1.0
    plan = Plan(rules, readings)
    served, where = plan.served.compiled, named_rows("training")
    musts = np.array([rule.level == "must" for rule in plan.served])
    try:
        served.standing_in_rows(served.conditions.matches(served.conditions.frame(frame), where, musts), where)
    except RuleError as error:
        if not plan.slopes:
            raise
        names = [slope.rule.name for slope in plan.slopes]
        raise RuleError(f"{error} The musts are read so that they keep the directions {names[:5]}.") from None
    return Layout(rules, readings, start, unit, len(frame)), plan
