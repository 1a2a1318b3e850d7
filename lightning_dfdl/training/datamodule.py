"""The data module that adds counterfactuals to the user's data."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from lightning_dfdl._namespaces import OwnsLoaders
from lightning_dfdl.errors import DFDLWarning, SetupError
from lightning_dfdl.rules.generators import as_rows
from lightning_dfdl.rules.ruleset import RuleSet
from lightning_dfdl.training._batches import BatchMaker
from lightning_dfdl.training._forwarding import Forwarding
from lightning_dfdl.training._internals import upcoming_epoch
from lightning_dfdl.training._loaders import Collate, Outbox, check_loader, replace_one, rule_loader
from lightning_dfdl.training._mixing import check_mix
from lightning_dfdl.training._samples import SampleFormat, Selector
from lightning_dfdl.training._sources import Source, Unlabelled

_SPLITS = {"train": "training", "val": "validation"}


class RuleAugmentDataModule(Forwarding):
    """Wraps the user's data, and builds a counterfactual for each row that a rule reaches.

    The user's steps and callbacks see their batches as they were, unless ``mix`` is set. Attributes, hooks,
    hyperparameters and checkpoint state are the wrapped data module's own.

    Args:
        data: A LightningDataModule, a training DataLoader (or several), or a LightningModule that has its own.
            ``None`` stands for whichever module is being trained.
        rules: The same rules as the callback's.
        inputs: Picks a sample's model inputs: an index, a key, a list of keys, or ``(getter, setter)``. Defaults to 0
            for ``(x, y)`` samples, and for mappings to every key but the target's.
        target: Picks its label in the same way. Defaults to 1 for ``(x, y)`` samples.
        records: For data that is already tokenised or scaled, ``{"train": rows, "val": rows}``: the raw rows that
            rules read, in the data sets' order.
        encode: Turns a new record into a sample's inputs.
        unlabelled: Further records that rules without a generator may resample.
        mix: The share of the user's training rows that is replaced by counterfactuals, labelled by their rule.
        seed: With the epoch and the row, fixes every draw.
        val: The validation loader, when ``data`` is a DataLoader.
        loader: Among several loaders, the key or position of the one that rules speak of. Defaults to the first.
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
        unlabelled: Any = None,
        mix: float = 0.0,
        seed: int = 0,
        val: Any = None,
        loader: int | str | None = None,
    ) -> None:
        check_rules(rules)
        check_mix(mix, rules)
        _check_data(data, seed)
        super().__init__(data, val)
        self._dfdl = _Augmenter(rules, SampleFormat(inputs, target, encode), records, unlabelled, mix, seed, loader)
        self._dfdl.arguments = {"inputs": inputs, "target": target, "records": records, "encode": encode}

    @property
    def dropped_counterfactuals(self) -> dict[str, int]:
        """Per rule, how many training counterfactuals were declined or failed their own ``when``."""
        return {rule.name: self._dfdl.outboxes["train"].dropped[n] for n, rule in enumerate(self._dfdl.rules)}

    def _hook(self, name: str) -> Callable[..., Any] | None:
        hook, split = super()._hook(name), name.removesuffix("_dataloader")
        if hook is None or split not in _SPLITS:
            return hook
        return lambda: self._dfdl.wrap(hook(), split, self.trainer)


class _Augmenter:
    """The wrapper's own state, kept apart from the attributes that it forwards."""

    def __init__(
        self,
        rules: RuleSet,
        samples: SampleFormat,
        records: Mapping[str, Any] | None,
        unlabelled: Any,
        mix: float,
        seed: int,
        loader: int | str | None,
    ) -> None:
        if records is not None:
            _check_records(records, rules, samples, unlabelled)
        self.rules, self.samples, self.mix, self.seed, self.loader = rules, samples, mix, seed, loader
        self.records = None if records is None else {split: as_rows(rows) for split, rows in records.items()}
        self.unlabelled = None if unlabelled is None else as_rows(unlabelled)
        self.arguments: dict[str, Any] = {}  # those that audit shares
        self.carried: set[str] = set()  # the splits whose counterfactuals a callback will claim
        self.outboxes = {split: Outbox() for split in _SPLITS}
        self.sources: dict[str, Source] = {}
        self._pool: Unlabelled | None = None
        self._passes = 0

    def wrap(self, loaders: Any, split: str, trainer: Any) -> Any:
        """Return the loaders of a split. They are the user's very own where there is nothing to add."""
        training = split == "train"
        if training and trainer is not None and not self.carried and not self.mix:
            _warn(
                "RuleAugmentDataModule has neither mix nor a callback, so the rules change nothing. "
                "Add DomainFaithfulCallback(rules) to the Trainer, or set mix."
            )
        if split not in self.carried and not (training and self.mix):
            return loaders
        if self.records is not None and split not in self.records:
            _warn("records= has no 'val' rows, so adherence is not measured in validation. Add them to log it.")
            return loaders
        return replace_one(loaders, self.loader, partial(self._wrap_one, split=split, trainer=trainer), strict=training)

    def _wrap_one(self, loader: DataLoader[Any], split: str, trainer: Any) -> DataLoader[Any]:
        check_loader(loader)
        rank, training = trainer.global_rank if trainer else 0, split == "train"
        source = self._source(loader.dataset, split, progress=rank == 0)
        mix = self.mix if training else 0.0
        maker = BatchMaker(source, loader.collate_fn, self.seed, mix=mix, carry=split in self.carried)
        # Validation stays at epoch 0, so that every epoch is measured on the same counterfactuals.
        clock = partial(self._epoch, trainer) if training else int
        return rule_loader(loader, Collate(maker, self.outboxes[split], clock), rank)

    def _epoch(self, trainer: Any) -> int:
        self._passes += 1
        return self._passes - 1 if trainer is None else upcoming_epoch(trainer)

    def _source(self, dataset: Any, split: str, *, progress: bool) -> Source:
        if split in self.sources and self.sources[split].serves(dataset):
            self.sources[split].dataset = dataset
            return self.sources[split]
        training = split == "train"
        if training and self.unlabelled is not None and self._pool is None:
            self._pool = Unlabelled(self.rules, self.unlabelled, progress)
        records, pool = self.records and self.records[split], self._pool if training else None
        source = Source(self.rules, dataset, _SPLITS[split], self.samples, records, pool, progress=progress)
        if training:
            source.check_reach()
        self.sources[split] = source
        return source


def _warn(message: str) -> None:
    warnings.warn(message, DFDLWarning, stacklevel=3)


def check_rules(rules: Any) -> None:
    """Refuse anything but a RuleSet."""
    if not isinstance(rules, RuleSet):
        raise SetupError(f"`rules` is a {type(rules).__name__}. Give RuleSet([...], labels=[...]).")


def _check_data(data: Any, seed: int) -> None:
    if isinstance(data, RuleAugmentDataModule):
        raise SetupError("`data` is already a RuleAugmentDataModule. Put all the rules in one RuleSet, and wrap once.")
    several = isinstance(data, Mapping | list | tuple) or hasattr(data, "iterables")
    if not (several or isinstance(data, DataLoader | None) or hasattr(data, "train_dataloader")):
        raise SetupError(f"`data` is a {type(data).__name__}. Give a LightningDataModule or a DataLoader.")
    if not isinstance(seed, int) or seed < 0:
        raise SetupError(f"seed is {seed!r}. Give a whole number, 0 or more.")


def _check_records(records: Any, rules: RuleSet, samples: SampleFormat, unlabelled: Any) -> None:
    if not isinstance(records, Mapping) or "train" not in records or not records.keys() <= {*_SPLITS, "test"}:
        raise SetupError("records= must be a mapping: {'train': rows, 'val': rows}, where 'val' may be left out.")
    if samples.encode is None and (unlabelled is not None or any(rule.counterfactual for rule in rules)):
        raise SetupError(
            "With records=, new records must be turned into model inputs. "
            "Pass encode=, a function from one record to a sample's inputs."
        )
