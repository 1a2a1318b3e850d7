"""The arguments that say where counterfactuals come from, and ``RuleLoader``, which serves them to a plain loop."""

from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
import torch
from torch.utils.data import default_collate

from lightning_dfdl.core.batch import RuleBatch
from lightning_dfdl.core.containers import has_rows, leaves, zipped
from lightning_dfdl.core.loss import RuleLoss
from lightning_dfdl.data.batches import BatchMaker, Settings
from lightning_dfdl.data.drawing import Row
from lightning_dfdl.data.loading import DrawCounts, Passes, loader_problem
from lightning_dfdl.data.samples import SampleFormat, Selector
from lightning_dfdl.data.sources import Source, Unlabelled
from lightning_dfdl.errors import SetupError
from lightning_dfdl.rules.rule import swept
from lightning_dfdl.rules.ruleset import RuleSet, check_rules


def check_count(name: str, value: Any, least: int) -> int:
    """Return a whole number of at least ``least``, or refuse it."""
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise SetupError(f"{name} is {value!r}. Give a whole number, {least} or more.")
    return value


def check_encoding(rules: RuleSet, samples: SampleFormat, *, has_pool: bool) -> None:
    """With ``records=``, refuse rules whose new records nothing could turn into inputs."""
    if not samples.encodes and (has_pool or any(rule.counterfactual or swept(rule) for rule in rules)):
        raise SetupError(
            "With records=, new records must be turned into model inputs. Pass encode=, a function from one record to "
            "a sample's inputs, or encode_batch=, such as a fitted scikit-learn transformer."
        )


class RuleLoader:
    """Yields each batch of a loader, unchanged, with its counterfactuals as a ``RuleBatch``. See ``RuleLoss``.

    Args:
        loader: A DataLoader. Anything else that yields ready batches of tensors will do too, such as Fabric's loader
            or one with ``batch_size=None``. Its rows are then matched as they pass, and have no ``records``.
        rules: The ``RuleLoss``, so that rules behind their target are drawn more often, or just the ``RuleSet``.
        inputs: As for ``RuleAugmentDataModule``.
        target: As for ``RuleAugmentDataModule``.
        records: The raw rows that rules read, in the data set's order.
        encode: Turns a new record into a sample's inputs.
        encode_batch: The same for many records at once, such as a fitted scikit-learn transformer.
        unlabelled: Further records that rules without a generator may resample.
        hardest: How many counterfactuals to make for each row. It trains on the one that costs most.
        seed: With the epoch and the row, fixes every draw.

    Attributes:
        epoch: The number of the next pass. Set it when resuming.

    >>> from lightning_dfdl import Rule, RuleSet
    >>> from lightning_dfdl.rules import Between, SetField
    >>> rules = RuleSet([Rule("risky", Between(low=2, field=1), "wait", SetField(1, 3.0))], labels=["wait", "treat"])
    >>> [made.batch[0] for batch, made in RuleLoader([(torch.zeros(1, 2), torch.tensor([1]))], rules)]
    [tensor([[0., 3.]])]
    """

    def __init__(
        self,
        loader: Any,
        rules: RuleLoss | RuleSet,
        *,
        inputs: Selector | None = None,
        target: Selector | None = None,
        records: Any = None,
        encode: Callable[[Any], Any] | None = None,
        encode_batch: Any = None,
        unlabelled: Any = None,
        hardest: int = 1,
        seed: int = 0,
    ) -> None:
        self._loss = rules if isinstance(rules, RuleLoss) else None
        rules = rules.rules if isinstance(rules, RuleLoss) else rules
        check_rules(rules)
        samples, settings = (
            SampleFormat(inputs, target, encode, encode_batch),
            Settings(check_count("seed", seed, 0), hardest=check_count("hardest", hardest, 1)),
        )
        if records is not None:
            check_encoding(rules, samples, has_pool=unlabelled is not None)
        self._loader = loader
        self._rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        ready = loader_problem(loader) is not None
        pool = None if unlabelled is None else Unlabelled(rules, unlabelled, self._rank == 0)
        source = Source(
            rules,
            None if ready else self._loader.dataset,
            "training",
            samples,
            records,
            pool,
            progress=self._rank == 0,
        )
        source.check_for_training()
        self._maker = BatchMaker(source, default_collate if ready else self._loader.collate_fn, settings)
        self._passes = None if ready else Passes(self._loader, [self._maker], self._rank)
        self.epoch = 0

    @property
    def hint_verdicts(self) -> pd.DataFrame | None:
        """What the training labels say of each hint, and whether it is ``silenced``. ``None`` without hints."""
        return self._maker.source.hint_verdicts()

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[tuple[Any, RuleBatch]]:
        epoch, self.epoch = self.epoch, self.epoch + 1
        self._maker.start(epoch, None if self._loss is None else self._loss.adapting.odds(epoch))
        if self._passes is None:
            return self._of_ready_batches()
        return ((batch, made) for ((batch, made, _),) in self._passes.start([DrawCounts()]) if made is not None)

    def _of_ready_batches(self) -> Iterator[tuple[Any, RuleBatch]]:
        seen = 0
        for batch in self._loader:
            samples = _unbatched(batch)
            _, made, notes = self._maker([Row(seen + n, sample, self._rank << 32) for n, sample in enumerate(samples)])
            assert made is not None
            made.recollate, seen = self._maker.recollating(notes), seen + len(samples)
            yield batch, made


def _unbatched(batch: Any) -> list[Any]:
    tensors = [leaf for leaf in leaves(batch) if isinstance(leaf, torch.Tensor) and leaf.ndim]
    if not tensors:
        raise SetupError("The loader's batch holds no tensor with a row for each example. Use a plain DataLoader.")
    rows = len(tensors[0])

    def sample(row: int) -> Any:
        return zipped(lambda found: found[0][row] if has_rows(found[0], rows) else found[0], [batch])

    return [sample(row) for row in range(rows)]
