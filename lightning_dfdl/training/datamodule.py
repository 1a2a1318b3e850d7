"""The data module that adds counterfactuals to the user's data."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import pandas as pd
from torch.utils.data import DataLoader

from lightning_dfdl._namespaces import OwnsLoaders
from lightning_dfdl.core.loss import RuleLoss
from lightning_dfdl.data.batches import BatchMaker, Settings
from lightning_dfdl.data.from_table import holds_only_numbers, numbers_in, split_table, table_loader
from lightning_dfdl.data.loading import check_loader, portable
from lightning_dfdl.data.mixing import check_mix
from lightning_dfdl.data.samples import SampleFormat, Selector
from lightning_dfdl.data.sources import PLAIN_LOOP, Source, Unlabelled
from lightning_dfdl.data.supply import check_count, check_encoding
from lightning_dfdl.errors import DFDLWarning, SetupError, described
from lightning_dfdl.migrations.training import augmenter_arguments
from lightning_dfdl.rules.predictions import Floats
from lightning_dfdl.rules.ruleset import RuleSet, check_rules, without
from lightning_dfdl.training.patching.forwarding import Forwarding
from lightning_dfdl.training.patching.internals import upcoming_epoch
from lightning_dfdl.training.patching.loaders import CarryingLoader, Link, Outbox, replace_one

_SPLITS = {"train": "training", "val": "validation", "test": "test"}


class RuleAugmentDataModule(Forwarding):
    """Wraps the user's data, and builds a counterfactual for each row that a rule reaches.

    The user's steps and callbacks see their batches as they were, unless ``mix`` is set. Attributes, hooks,
    hyperparameters and checkpoint state are the wrapped data module's own.

    Args:
        data: A LightningDataModule, a training DataLoader (or several), or a LightningModule that has its own.
            ``None`` stands for whichever module is being trained. For each further head of a model, wrap it again.
        rules: The same rules as the callback's.
        inputs: Picks a sample's model inputs: an index, a key, a list of keys, or ``(getter, setter)``. Defaults to 0
            for ``(x, y)`` samples, and for mappings to every key but the target's.
        target: Picks its label in the same way. Defaults to 1 for ``(x, y)`` samples.
        records: For data that is already tokenised or scaled, ``{"train": rows, "val": rows}``: the raw rows that
            rules read, in the data sets' order, as lists, DataFrames or Hugging Face data sets. ``"test"`` is optional.
        encode: Turns a new record into a sample's inputs.
        encode_batch: The same for many records at once, and far quicker: a fitted scikit-learn transformer, or a
            function. Tables and dicts reach it as a DataFrame, and it returns (rows, ...) inputs.
        unlabelled: Further records that rules without a generator may resample.
        mix: The share of the user's training rows that is replaced by counterfactuals, labelled by their rule.
        seed: With the epoch and the row, fixes every draw.
        val: The validation loader, when ``data`` is a DataLoader.
        loader: Among several loaders, the key or position of the one that rules speak of. Defaults to the first.

    >>> import torch
    >>> from lightning_dfdl.rules import Between, Rule, SetField
    >>> rules = RuleSet([Rule("risky", Between(low=2, field=1), "wait", SetField(1, 3.0))], labels=["wait", "treat"])
    >>> data = RuleAugmentDataModule(DataLoader([(torch.zeros(2), 1)]), rules, mix=1.0)
    >>> next(iter(data.train_dataloader()))
    [tensor([[0., 3.]]), tensor([0])]
    """

    def __init__(
        self,
        data: OwnsLoaders | Iterable[Any] | None,
        rules: RuleSet,
        *,
        inputs: Selector | None = None,
        target: Selector | None = None,
        records: Mapping[str, Any] | None = None,
        encode: Callable[[Any], Any] | None = None,
        encode_batch: Any = None,
        unlabelled: Any = None,
        mix: float = 0.0,
        seed: int = 0,
        val: Any = None,
        loader: int | str | None = None,
    ) -> None:
        check_rules(rules)
        check_mix(mix, rules)
        _check_data(data, rules, mix)
        super().__init__(data, val)
        arguments = {"inputs": inputs, "target": target, "encode": encode, "encode_batch": encode_batch}
        self._dfdl = Augmenter(rules, arguments, records, unlabelled, mix, check_count("seed", seed, 0), loader)

    @classmethod
    def from_table(
        cls,
        train: Any,
        rules: RuleSet,
        *,
        target: str | Sequence[str],
        encode_batch: Any = None,
        val: Any = None,
        batch_size: int = 64,
        num_workers: int = 0,
        unlabelled: Any = None,
        mix: float = 0.0,
        seed: int = 0,
    ) -> "RuleAugmentDataModule":
        """Serve a table as shuffled batches of ``(inputs, labels)``. Rules read its raw columns.

        Outside a Trainer, ``train_dataloader()`` and ``val_dataloader()`` are plain loaders, for a model without rules.

        Args:
            train: A pandas, polars or Arrow table, or the path of a file.
            rules: The same rules as the callback's.
            target: The column of labels, which the encoder and the model do not get. It holds the labels' names or
                their positions, and a batch has positions. A regression's column becomes (rows,) floats. A list
                names a column for each of several labels or outputs, and becomes (rows, columns) floats.
            encode_batch: A fitted transformer, or a function, from a table to an array of inputs. Without one, a table
                of numbers is the inputs as it is, and any other reaches the model as a table.
            val: The validation table.
            batch_size: The rows of a batch.
            num_workers: As for a DataLoader.
            unlabelled: A table of further rows, which rules without a generator may resample.
            mix: As for the class.
            seed: As for the class.

        >>> import pandas as pd
        >>> from lightning_dfdl.rules import Between, Rule, SetField
        >>> rules = RuleSet([Rule("minors", Between(high=17, field="age"), "no", SetField("age", 17))], ["yes", "no"])
        >>> table = pd.DataFrame({"age": [30], "income": [2.5], "granted": ["no"]})
        >>> next(iter(RuleAugmentDataModule.from_table(table, rules, target="granted").train_dataloader()))
        [tensor([[30.0000,  2.5000]]), tensor([1])]
        """
        check_rules(rules)
        tables = {"train": train} if val is None else {"train": train, "val": val}
        parts = {split: split_table(table, rules, target, _SPLITS[split]) for split, table in tables.items()}
        records = {split: frame for split, (frame, _) in parts.items()}
        if encode_batch is None and holds_only_numbers(records["train"]):
            encode_batch = partial(numbers_in, list(records["train"].names))
        options = {"batch_size": check_count("batch_size", batch_size, 1), "num_workers": num_workers}
        loaders = {
            split: table_loader(frame, labels, encode_batch, _SPLITS[split], shuffle=split == "train", **options)
            for split, (frame, labels) in parts.items()
        }
        return cls(
            loaders["train"],
            rules,
            val=loaders.get("val"),
            records=records,
            encode=dict if encode_batch is None else None,
            encode_batch=encode_batch,
            unlabelled=unlabelled,
            mix=mix,
            seed=seed,
        )

    @property
    def dropped_counterfactuals(self) -> dict[str, int]:
        """Per rule, how many training counterfactuals were declined or failed their own ``when``."""
        dropped = self._dfdl.outboxes["train"].counts.dropped
        return {rule.name: dropped[number] for number, rule in enumerate(self._dfdl.rules)}

    @property
    def hint_verdicts(self) -> pd.DataFrame | None:
        """Once training has started: what its labels say of each hint, and whether it is ``silenced``."""
        source = self._dfdl.sources.get("train")
        return None if source is None else source.hint_verdicts()

    def _hook(self, name: str) -> Callable[..., Any] | None:
        hook, split = super()._hook(name), name.removesuffix("_dataloader")
        if hook is None or split not in _SPLITS:
            return hook
        return lambda: self._dfdl.wrap(hook(), split, self.trainer)


def augmenter_of(datamodule: Any) -> "Augmenter | None":
    """Return the state of a ``RuleAugmentDataModule``, which forwards its attributes and so has no public ones."""
    return datamodule._dfdl if isinstance(datamodule, RuleAugmentDataModule) else None


def augmenters_of(datamodule: Any) -> Iterator["Augmenter"]:
    """Yield that of each wrapper around the user's data, from the outside in."""
    while isinstance(datamodule, RuleAugmentDataModule):
        yield datamodule._dfdl
        datamodule = datamodule._dfdl_inner


@dataclass(frozen=True)
class Request:
    """What a callback asks of the data module while it runs."""

    splits: frozenset[str] = frozenset()  # those whose counterfactuals it will claim
    lenient: frozenset[str] = frozenset()  # those in which a problem may not stop the run
    hardest: int = 1
    loss: RuleLoss | None = None
    without: frozenset[str] = frozenset()  # the rules that it does not train on


class Augmenter:
    """The wrapper's own state, kept apart from the attributes that it forwards.

    Attributes:
        arguments: Those that ``audit`` shares, as the user gave them.
    """

    def __init__(
        self,
        rules: RuleSet,
        arguments: dict[str, Any],
        records: Mapping[str, Any] | None,
        unlabelled: Any,
        mix: float,
        seed: int,
        loader: int | str | None,
    ) -> None:
        self.samples = SampleFormat(**arguments)
        if records is not None:
            records = _by_split(records)
            check_encoding(rules, self.samples, has_pool=unlabelled is not None)
        self.rules, self.mix, self.seed, self.loader, self.unlabelled = rules, mix, seed, loader, unlabelled
        self.records = records
        self.arguments = {**arguments, "records": records}
        self.request = Request()
        self.outboxes = {split: Outbox() for split in _SPLITS}
        self.sources: dict[str, Source] = {}
        self._pool: Unlabelled | None = None
        self._without, self._trained_rules = frozenset[str](), rules
        self._passes, self.version = 0, 3  # earlier releases pickled no version

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state if "version" in state else vars(Augmenter(**augmenter_arguments(state))))

    def wrap(self, loaders: Any, split: str, trainer: Any) -> Any:
        """Return the loaders of a split. They are the user's very own where there is nothing to add."""
        training = split == "train"
        if training and trainer is not None and not self.request.splits and not self.mix:
            _warn(
                "RuleAugmentDataModule has neither mix nor a callback, so the rules change nothing. "
                "Add DomainFaithfulCallback(rules) to the Trainer, or set mix."
            )
        if split not in self.request.splits and not (training and self.mix):
            return loaders
        if self.records is not None and split not in self.records:
            _warn(
                f"records= has no {split!r} rows, so adherence is not measured in {_SPLITS[split]}. Add them to log it."
            )
            return loaders
        try:
            return replace_one(
                loaders, self.loader, partial(self._wrap_one, split=split, trainer=trainer), strict=training
            )
        except Exception as error:
            if split not in self.request.lenient:
                raise
            _warn(f"Adherence is not measured in {_SPLITS[split]}. {described(error)}")
            self.sources.pop(split, None)
            return loaders

    def _wrap_one(self, loader: DataLoader[Any], split: str, trainer: Any) -> DataLoader[Any]:
        check_loader(loader, PLAIN_LOOP)
        rank, training, request = trainer.global_rank if trainer else 0, split == "train", self.request
        settings = Settings(self.seed, carry=split in request.splits, lenient=split in request.lenient)
        if training:
            settings = replace(settings, mix=self.mix, hardest=request.hardest if settings.carry else 1)
        maker = BatchMaker(self._source(loader.dataset, split, progress=rank == 0), loader.collate_fn, settings)
        clock = partial(self._clock, trainer) if training else _stopped_clock
        return CarryingLoader.like(loader, Link(maker, self.outboxes[split], clock, rank))

    def _clock(self, trainer: Any) -> tuple[int, Floats | None]:
        self._passes += 1
        epoch, loss = self._passes - 1 if trainer is None else upcoming_epoch(trainer), self.request.loss
        return epoch, loss.adapting.odds(epoch) if loss is not None and loss.adapting.adapts.any() else None

    def _source(self, dataset: Any, split: str, *, progress: bool) -> Source:
        training = split == "train"
        if training and self.request.without != self._without:
            self._without, self._pool = self.request.without, None
            self._trained_rules = without(self.rules, self._without)
            self.sources.pop(split, None)
        if split in self.sources and self.sources[split].serves(dataset):
            self.sources[split].dataset = dataset
            return self.sources[split]
        rules = self._trained_rules if training else self.rules
        if training and self.unlabelled is not None and self._pool is None:
            self._pool = Unlabelled(rules, self.unlabelled, progress)
        records, pool = None if self.records is None else self.records[split], self._pool if training else None
        source = Source(rules, dataset, _SPLITS[split], self.samples, records, pool, progress=progress)
        if training:
            source.check_for_training()
        self.sources[split] = source
        return source


def _for_spawning(augmenter: Augmenter) -> tuple[Any, ...]:
    arguments = {name: portable(value) for name, value in augmenter.arguments.items()}
    return object.__new__, (Augmenter,), {**vars(augmenter), "arguments": arguments}


ForkingPickler.register(Augmenter, _for_spawning)
_Augmenter = Augmenter  # its name in pickles of release 0.1.0


def _stopped_clock() -> tuple[int, None]:
    """Every validation is measured on the same counterfactuals."""
    return 0, None


def _warn(message: str) -> None:
    warnings.warn(message, DFDLWarning, stacklevel=3)


def _check_data(data: Any, rules: RuleSet, mix: float) -> None:
    for inner in augmenters_of(data):
        if inner.rules.fingerprint == rules.fingerprint:
            raise SetupError("`data` is already a RuleAugmentDataModule with these rules. Wrap it once for each head.")
        if mix or inner.mix:
            raise SetupError("mix rewrites rows for one head, and would leave the others' labels wrong. Use mix=0.")
    several = isinstance(data, Mapping | list | tuple) or hasattr(data, "iterables")
    if not (several or isinstance(data, DataLoader | None) or hasattr(data, "train_dataloader")):
        raise SetupError(f"`data` is a {type(data).__name__}. Give a LightningDataModule or a DataLoader.")


def _by_split(records: Any) -> dict[str, Any]:
    """Hugging Face calls the second split ``validation``."""
    splits = (
        {"val" if key == "validation" else key: rows for key, rows in records.items()}
        if isinstance(records, Mapping)
        else {}
    )
    if "train" not in splits or not splits.keys() <= _SPLITS.keys():
        raise SetupError("records= must be a mapping: {'train': rows, 'val': rows}, where 'val' may be left out.")
    return splits
