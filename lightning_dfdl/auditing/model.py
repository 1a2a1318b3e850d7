"""Auditing a model: its predictions on real rows, and on each rule's counterfactuals."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, Subset

from lightning_dfdl._namespaces import DATA_MODULES
from lightning_dfdl.auditing._bounds import check_confidence
from lightning_dfdl.auditing._calling import Caller, evaluating
from lightning_dfdl.auditing._evidence import Evidence, Made, joined
from lightning_dfdl.auditing.certified import certify_adherence, check_certifiable, summarize_adherence
from lightning_dfdl.auditing.coverage import aligned
from lightning_dfdl.auditing.result import Audit
from lightning_dfdl.core.containers import shallow
from lightning_dfdl.core.isolation import own_randomness
from lightning_dfdl.data.loading import check_loader
from lightning_dfdl.data.samples import SampleFormat, Selector, check_order
from lightning_dfdl.data.sources import Source, all_dropped
from lightning_dfdl.errors import DataError, DFDLWarning, SetupError
from lightning_dfdl.reporting.terminal import progress_bar
from lightning_dfdl.rules.consequences import Unchanged
from lightning_dfdl.rules.counterfactuals import RowRandom
from lightning_dfdl.rules.generators import as_rows
from lightning_dfdl.rules.predictions import Predictions
from lightning_dfdl.rules.records import read_field
from lightning_dfdl.rules.rule import parts
from lightning_dfdl.rules.ruleset import RuleSet, check_rules
from lightning_dfdl.rules.targets import by_name, dense, read_targets
from lightning_dfdl.training.datamodule import RuleAugmentDataModule
from lightning_dfdl.training.patching.forwarding import own_hook

_DRAW_FROM_ALL_ROWS = (torch_data.RandomSampler, torch_data.WeightedRandomSampler, torch_data.DistributedSampler)
_ROWS_WORTH_A_BAR = 2_000


def audit(
    model: Any,
    loader: Any,
    rules: RuleSet,
    *,
    forward: Callable[[Any, Any], Any] | None = None,
    inputs: Selector | None = None,
    target: Selector | None = None,
    records: Any = None,
    encode: Callable[[Any], Any] | None = None,
    seed: int = 0,
    by: Any = None,
    confidence: float = 0.95,
    counterfactuals: int = 1000,
    examples: int = 0,
    sigma: float | None = None,
    certify_kwargs: Mapping[str, Any] | None = None,
) -> Audit:
    """Measure how well a model's own predictions follow each rule. The model is left as it was.

    Args:
        model: An ``nn.Module``, which runs on its own device, or a function from a batch's inputs to scores or labels.
        loader: A DataLoader, or a LightningDataModule that is set up, whose validation loader and hooks are used.
            A ``RuleAugmentDataModule`` also supplies its ``inputs``, ``target``, ``records`` and ``encode``.
        rules: The rules.
        forward: ``fn(model, batch)`` that returns the outputs. By default the model is called on the inputs.
        inputs: As for ``RuleAugmentDataModule``.
        target: As for ``RuleAugmentDataModule``. A sample's target may be -1 where it has no label.
        records: The raw rows that rules read, in the data set's order. For a data module, also ``{"val": rows}``.
        encode: Turns a new record into a sample's inputs.
        seed: Fixes the counterfactuals.
        by: Subgroups: a field of the records, a function of a record, or one value per row.
        confidence: The level of each rule's two-sided bounds.
        counterfactuals: The most rows from which each rule makes one counterfactual each.
        examples: How many raw rows that break it to keep for each rule. Reports show those that were kept.
        sigma: Also certify adherence under this much noise, as ``certify_adherence`` does.
        certify_kwargs: Further arguments of ``certify``, such as ``n``.
    """
    check_rules(rules)
    check_confidence(confidence)
    if counterfactuals < 0 or examples < 0 or seed < 0:
        raise SetupError("counterfactuals, examples and seed must be 0 or more. Correct the negative one.")
    owner = loader if isinstance(loader, DATA_MODULES) else None
    if isinstance(owner, RuleAugmentDataModule):
        given = {"inputs": inputs, "target": target, "records": records, "encode": encode}
        inputs, target, records, encode = (owner._dfdl.arguments[n] if v is None else v for n, v in given.items())
    samples = SampleFormat(inputs, target, encode, needs_target=False)
    if sigma is not None:
        _check_smoothable(rules, model, owner, forward)
    with own_randomness(), evaluating(model):
        loader = _validation_loader(owner) if owner is not None else loader
        dataset, records, by = _rows_of(loader, _one_split(records, of_module=owner is not None), by)
        if records is not None and encode is None and counterfactuals and any(rule.counterfactual for rule in rules):
            raise SetupError("With records=, counterfactuals need encode=. Pass it, or counterfactuals=0.")
        source = Source(rules, dataset, "audited", samples, records)
        run = _Run(source, loader, Caller(model, owner, forward, samples, rules.compiled.space))
        evidence = run.on_real_rows()
        evidence.made = run.on_counterfactuals(evidence, counterfactuals, seed)
        if callable(by) or isinstance(by, str | int):
            group_of = by if callable(by) else lambda record: read_field(record, by)
            by = [group_of(source.record(row)) for row in range(len(dataset))]
        evidence.groups = by
        result = evidence.audit(confidence, examples, source.record)
        if sigma is not None:
            options = {"seed": seed, **(certify_kwargs or {})}
            rows = certify_adherence(
                model, dataset, rules, sigma=sigma, inputs=inputs, target=target, records=records, **options
            )
            result = dataclasses.replace(result, certified=summarize_adherence(rows, rules, sigma))
    return result


def _check_smoothable(rules: RuleSet, model: Any, owner: Any, forward: Any) -> None:
    check_certifiable(rules)
    if forward is not None or any(
        own_hook(o, name) for o in (model, owner) for name in ("on_before_batch_transfer", "on_after_batch_transfer")
    ):
        raise SetupError(
            "A certificate speaks of one nn.Module from inputs to logits, without forward= or batch-transfer hooks. "
            "Wrap those steps and the model in one module, and audit that."
        )


def _validation_loader(datamodule: Any) -> Any:
    hook = own_hook(datamodule, "val_dataloader")
    if hook is None:
        raise SetupError("The data module has no val_dataloader. Pass one of its loaders instead.")
    return hook()


def _one_split(records: Any, *, of_module: bool) -> Any:
    if not isinstance(records, Mapping):
        return None if records is None else as_rows(records)
    if not ("val" in records if of_module else len(records) == 1):  # a bare loader does not say which split it is
        raise SetupError(f"records= has the splits {list(records)}. Pass only the rows of the loader that is audited.")
    return as_rows(records["val"] if "val" in records else next(iter(records.values())))


def _rows_of(loader: Any, records: Any, by: Any) -> tuple[Any, Any, Any]:
    """Return each of the loader's rows once, however it shuffles, repeats or drops them."""
    check_loader(loader)
    dataset = list(loader.dataset) if isinstance(loader.dataset, IterableDataset) else loader.dataset
    if len(dataset) == 0:
        raise DataError("The loader has no rows. Give it at least one.")
    records = None if records is None else aligned("records", records, len(dataset))
    listed = by is not None and not (callable(by) or isinstance(by, str | int))
    by = aligned("values of by=", by, len(dataset)) if listed else by
    if dataset is not loader.dataset or isinstance(loader.sampler, _DRAW_FROM_ALL_ROWS):
        return dataset, records, by
    drawn = loader.sampler if loader.batch_size else (row for batch in loader.batch_sampler for row in batch)
    rows = sorted(set(map(int, drawn)))
    return (
        Subset(dataset, rows),
        None if records is None else [records[row] for row in rows],
        [by[row] for row in rows] if listed else by,
    )


def _batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    items = iter(items)
    while batch := list(islice(items, size)):
        yield batch


class _Run:
    def __init__(self, source: Source, loader: DataLoader[Any], caller: Caller) -> None:
        self._source, self._loader, self._caller = source, loader, caller
        self._size = loader.batch_size or len(next(iter(loader.batch_sampler or [[0]])))

    def _predict(self, samples: list[Any]) -> Predictions:
        batch = self._loader.collate_fn([shallow(sample) for sample in samples])
        check_order(batch, [self._source.samples.target(sample) for sample in samples])
        return self._caller(batch, len(samples))

    def on_real_rows(self) -> Evidence:
        source, predictions, targets = self._source, [], []
        batches = DataLoader(
            source.dataset,
            self._size,
            collate_fn=list,
            num_workers=self._loader.num_workers,
            worker_init_fn=self._loader.worker_init_fn,
        )
        with progress_bar(enabled=len(source.dataset) >= _ROWS_WORTH_A_BAR) as bar:
            for samples in bar.track(batches, description="Predicting real rows"):
                read = [source.samples.target(sample) for sample in samples]
                predictions.append(self._predict(samples))
                space = source.rules.compiled.space
                targets.append(
                    dense(
                        space,
                        read_targets(space, by_name(space, read))
                        if self._caller.predicts_labels
                        else source.read_targets(read),
                    )
                )
        if doubt := self._caller.reader.doubt(term for terms in source.rules.compiled.terms for term in terms):
            warnings.warn(doubt, DFDLWarning, stacklevel=3)
        assert source.index is not None
        return Evidence(source.rules, joined(predictions), *source.index.pairs(), np.concatenate(targets))

    def on_counterfactuals(self, evidence: Evidence, limit: int, seed: int) -> Made:
        source, drawing, random = self._source, self._source.counterfactuals, RowRandom(seed)
        assert source.index is not None
        wanted, resampled, dropped = [], [], np.zeros(len(source.rules), dtype=np.int64)
        for number, rule in enumerate(source.rules if limit else ()):
            matching = source.index.rows_by_rule[number]
            if rule.counterfactual is None and Unchanged() not in parts(rule):
                # Resampling would only repeat the real rows, and make their bounds look tighter than they are.
                resampled += [(int(row), number) for row in matching]
            elif drawing.possible[number]:
                rows = matching if drawing.needs_match[number] else np.arange(len(source.index))
                chosen = np.random.default_rng([seed, number]).choice(rows, min(limit, len(rows)), replace=False)
                wanted += [(int(row), number) for row in np.sort(chosen)]

        pairs = list(resampled)

        def made(todo: Iterable[tuple[int, int]]) -> Iterator[Any]:
            for row, number in todo:
                sample = source.dataset[row]
                new = drawing.make(number, source.record(row, sample), random.at(0, row, number), f"audited row {row}")
                dropped[number] += new is None
                if new is not None and not new.overruled:
                    pairs.append((row, number))
                    yield source.samples.with_counterfactual(sample, new)

        again = np.array([row for row, _ in resampled], dtype=np.int64)
        predictions = [evidence.real.take(again)]
        with progress_bar(enabled=len(wanted) >= _ROWS_WORTH_A_BAR) as bar:
            predictions += map(
                self._predict, _batches(made(bar.track(wanted, description="Predicting counterfactuals")), self._size)
            )
        origins, numbers = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
        if lost := [
            source.rules[n].name for n in sorted(set(np.flatnonzero(dropped).tolist()) - set(numbers.tolist()))
        ]:
            warnings.warn(all_dropped(lost, "it is not measured"), DFDLWarning, stacklevel=3)
        return Made(joined(predictions), origins, numbers, dropped)
