"""Auditing a model: its predictions on real rows, and on each rule's counterfactuals."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from lightning_dfdl._namespaces import DATA_MODULES
from lightning_dfdl.auditing.bounds import check_confidence
from lightning_dfdl.auditing.calling import Caller, evaluating
from lightning_dfdl.auditing.certified import certify_adherence, check_certifiable, summarize_adherence
from lightning_dfdl.auditing.coverage import aligned
from lightning_dfdl.auditing.evidence import Evidence, rows_at_once
from lightning_dfdl.auditing.hunting import ROWS_WORTH_A_BAR, Hunt, batches
from lightning_dfdl.auditing.positions import PositionEvidence, PositionHunt, PositionRun
from lightning_dfdl.auditing.result import Audit
from lightning_dfdl.core.containers import leaves, shallow
from lightning_dfdl.core.isolation import own_randomness
from lightning_dfdl.core.outputs import OutputReader
from lightning_dfdl.core.pooling import Pooling, check_pooling
from lightning_dfdl.data.loading import check_loader, listed_samples
from lightning_dfdl.data.records import Records
from lightning_dfdl.data.samples import SampleFormat, Selector, check_order
from lightning_dfdl.data.sources import Source
from lightning_dfdl.data.supply import check_count
from lightning_dfdl.errors import DataError, DFDLWarning, SetupError
from lightning_dfdl.reporting.terminal import progress_bar
from lightning_dfdl.rules.predictions import Bools, Predictions
from lightning_dfdl.rules.records import read_field
from lightning_dfdl.rules.rule import swept
from lightning_dfdl.rules.ruleset import RuleSet, check_rules
from lightning_dfdl.rules.targets import by_name, read_targets
from lightning_dfdl.smoothing import Deletion
from lightning_dfdl.smoothing.settings import checked_noise
from lightning_dfdl.training.datamodule import augmenter_of
from lightning_dfdl.training.patching.forwarding import own_hook

_BYTES_AT_ONCE = 2**26  # of the records that wait to be counted, which may be images
_DRAW_FROM_ALL_ROWS = (torch_data.RandomSampler, torch_data.WeightedRandomSampler, torch_data.DistributedSampler)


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
    encode_batch: Any = None,
    pooling: Pooling | None = None,
    seed: int = 0,
    by: Any = None,
    confidence: float = 0.95,
    counterfactuals: int = 1000,
    hardest: int = 1,
    examples: int = 0,
    guard: bool = False,
    sigma: float | None = None,
    noise: Deletion | None = None,
    certify_kwargs: Mapping[str, Any] | None = None,
) -> Audit:
    """Measure how well a model's own predictions follow each rule. The model is left as it was.

    Args:
        model: An ``nn.Module``, which runs on its own device, or a function. From a batch's inputs it returns
            (rows, labels) scores, one column for two labels or a regression, or (rows,) labels. A tagger or a
            segmenter returns them for each position, and a row then counts by the share of its positions that obey.
        loader: A DataLoader, or a LightningDataModule that is set up, whose validation loader and hooks are used.
            A ``RuleAugmentDataModule`` also supplies its ``inputs``, ``target``, ``records`` and encoder.
        rules: The rules.
        forward: ``fn(model, batch)`` that returns the outputs. By default the model is called on the inputs.
        inputs: As for ``RuleAugmentDataModule``.
        target: As for ``RuleAugmentDataModule``. A sample's target may be -1 where it has no label.
        records: The raw rows that rules read, in the data set's order: a list, a DataFrame or a Hugging Face data
            set. For a data module, also ``{"val": rows}``.
        encode: Turns a new record into a sample's inputs.
        encode_batch: The same for many records at once: a fitted scikit-learn transformer, or a function.
        pooling: For per-token outputs, as in ``DomainFaithfulCallback``.
        seed: Fixes the counterfactuals.
        by: Subgroups: a field of the records, a function of a record, or one value per row.
        confidence: The level of each rule's two-sided bounds.
        counterfactuals: The most rows from which each rule makes counterfactuals.
        hardest: How many counterfactuals to try for each of those rows, which obeys only if all do. A direction's
            sweep gains this many points.
        examples: How many of the worst raw rows, and of the worst pairs of a row and its edit, to keep for each rule.
        guard: Also measure how often ``Guard(rules)`` would step in on the real rows, and the task's figures then.
        sigma: Also certify adherence under this much noise, as ``certify_adherence`` does.
        noise: The same under a ``Deletion``, for text and codes.
        certify_kwargs: Further arguments of ``certify``, such as ``n``.

    >>> import torch
    >>> from lightning_dfdl.rules import Always, Increasing, Rule
    >>> rules = RuleSet([Rule("up", Always(), Increasing("risk", field=0))], labels=["safe", "risk"])
    >>> loader = DataLoader(torch.tensor([[0.0, 1.0], [1.0, 2.0], [2.0, -1.0], [3.0, 1.5]]), batch_size=2)
    >>> audit(lambda x: x[:, 0] * x[:, 1], loader, rules).counterfactual_adherence
    0.75
    """
    check_rules(rules)
    check_pooling(rules, pooling)
    check_confidence(confidence)
    if counterfactuals < 0 or examples < 0 or seed < 0:
        raise SetupError("counterfactuals, examples and seed must be 0 or more. Correct the negative one.")
    check_count("hardest", hardest, 1)
    owner = loader if isinstance(loader, DATA_MODULES) else None
    if augmenter := augmenter_of(owner):
        own, given = augmenter.arguments, {"inputs": inputs, "target": target, "records": records}
        inputs, target, records = (own[name] if value is None else value for name, value in given.items())
        if encode is None and encode_batch is None:
            encode, encode_batch = own["encode"], own["encode_batch"]
    samples = SampleFormat(inputs, target, encode, encode_batch, needs_target=False)
    edits = counterfactuals and any(rule.counterfactual or swept(rule) for rule in rules)
    if records is not None and edits and not samples.encodes:
        raise SetupError(
            "With records=, counterfactuals need encode= or encode_batch=. Pass one, or counterfactuals=0."
        )
    if certifies := sigma is not None or noise is not None:
        checked_noise(sigma, noise)
        _check_smoothable(rules, model, owner, forward)
    reader = OutputReader(rules.compiled.space, pooling, measuring=True)
    caller = Caller(model, owner, forward, samples, reader)
    with own_randomness(caller.device), evaluating(model):
        loader = _validation_loader(owner) if owner is not None else loader
        dataset, records, by = _rows_of(loader, _one_split(records, of_module=owner is not None), by)
        source = Source(rules, dataset, "audited", samples, records)
        assert source.index is not None
        run, evidence = _Run(source, loader, caller), Evidence(rules, len(dataset), examples, guard)
        if source.by_position and pooling is None:
            if certifies or guard:
                asked = "guard" if guard else "sigma" if sigma is not None else "noise"
                raise SetupError(f"{asked}= needs one answer a row, and not one a position. Leave it out.")
            evidence = PositionEvidence(rules, len(dataset), examples, guard)
            each = PositionRun(source, loader.collate_fn, run.size, caller)
            present = each.on_real_rows(evidence, run.samples(), by)
            hunt: Hunt = PositionHunt(source, each, run.size, evidence, hardest, seed)
        else:
            present = run.on_real_rows(evidence, by)
            size = run.size if encode_batch is None else max(run.size, rows_at_once(reader.space))
            hunt = Hunt(source, run.predict, size, evidence, hardest, seed)
        curves = hunt.run(present, counterfactuals)
        if doubt := reader.doubt(term for terms in rules.compiled.terms for term in terms):
            warnings.warn(doubt, DFDLWarning, stacklevel=2)
        result = evidence.audit(confidence, source.index.overruled, reader.doubt)
        if result.examples is not None and isinstance(dataset, Subset) and dataset is not loader.dataset:
            result.examples["row"] = result.examples["row"].map(dataset.indices.__getitem__)
        certified = None
        if certifies:
            options = {"inputs": inputs, "target": target, "records": records, "pooling": pooling, "seed": seed}
            rows = certify_adherence(
                model, dataset, rules, sigma=sigma, noise=noise, **{**options, **(certify_kwargs or {})}
            )
            certified = summarize_adherence(rows, rules, sigma, noise)
    return dataclasses.replace(result, certified=certified, curves=curves, hardest=hardest)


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
        return records
    if not ("val" in records if of_module else len(records) == 1):  # a bare loader does not say which split it is
        raise SetupError(f"records= has the splits {list(records)}. Pass only the rows of the loader that is audited.")
    return records["val"] if "val" in records else next(iter(records.values()))


def _rows_of(loader: Any, given: Any, by: Any) -> tuple[Any, Records | None, Callable[[int, Any], Any] | None]:
    """Return each of the loader's rows once, however it shuffles, repeats or drops them, with its record and group."""
    check_loader(loader)
    dataset: Any = list(loader.dataset) if isinstance(loader.dataset, IterableDataset) else loader.dataset
    if len(dataset) == 0:
        raise DataError("The loader has no rows. Give it at least one.")
    records = None if given is None else aligned("records", Records.of(given), len(dataset))
    listed = by is not None and not (callable(by) or isinstance(by, str | int))
    by = aligned("values of by=", by, len(dataset)) if listed else by
    rows: Sequence[int] = range(len(dataset))
    if dataset is loader.dataset and not isinstance(loader.sampler, _DRAW_FROM_ALL_ROWS):
        drawn = loader.sampler if loader.batch_size else (row for batch in loader.batch_sampler for row in batch)
        rows = sorted(set(map(int, drawn)))
    if len(rows) < len(dataset):
        dataset = Subset(dataset, rows)
        if records is not None:
            records = Records(given.iloc[rows] if isinstance(given, pd.DataFrame) else [records[row] for row in rows])

    def group_of(row: int, record: Any) -> Any:
        return by[rows[row]] if listed else by(record) if callable(by) else read_field(record, by)

    return dataset, records, None if by is None else group_of


def _joined(parts: Sequence[Predictions]) -> Predictions:
    on, scores, valid = (np.concatenate([part[field] for part in parts]) for field in range(3))
    return Predictions(on, scores, valid, parts[0].kind)


class _Run:
    """Predicts samples in batches as the user's loader would build them."""

    def __init__(self, source: Source, loader: DataLoader[Any], caller: Caller) -> None:
        self._source, self._loader, self._caller = source, loader, caller
        self.size = loader.batch_size or len(next(iter(loader.batch_sampler or [[0]])))

    def predict(self, samples: list[Any]) -> Predictions:
        found, form = [], self._source.samples
        for some in batches(samples, self.size):
            batch = self._loader.collate_fn([shallow(sample) for sample in some])
            if self._loader.collate_fn is not default_collate:
                check_order(batch, [form.target(sample) for sample in some])
            found.append(self._caller(batch, len(some)))
        return _joined(found)

    def samples(self) -> Iterator[dict[int, Any]]:
        """Yield the samples that the data set has, by their numbers, a batch at a time."""
        dataset = self._source.dataset
        listed, count = listed_samples(dataset, self.size, like=self._loader), math.ceil(len(dataset) / self.size)
        with progress_bar(enabled=len(dataset) >= ROWS_WORTH_A_BAR) as bar:
            for number, batch in enumerate(bar.track(listed, count, description="Predicting real rows")):
                if found := {row: sample for row, sample in enumerate(batch, number * self.size) if sample is not None}:
                    yield found

    def _predicted(self, group_of: Any, keep: bool) -> Iterator[tuple[Predictions, list[tuple[Any, ...]]]]:
        """Yield each batch's predictions, and each row with its rules, label, group and, to ``keep``, its record."""
        source = self._source
        if source.by_position:
            self._caller.reader.pool.warn()
        for samples in self.samples():
            rows = []
            for row, sample in samples.items():
                record, label = (
                    source.record(row, sample),
                    None if source.by_position else source.samples.target(sample),
                )
                group = group_of and group_of(row, record)
                rows.append((row, source.matches(row, record), label, group, record if keep else None))
            yield self.predict(list(samples.values())), rows

    def on_real_rows(self, evidence: Evidence, group_of: Any) -> Bools:
        """Count the real rows, and return which of them the data set has."""
        space, present = self._source.rules.compiled.space, np.zeros(len(self._source.dataset), dtype=bool)
        at_once = rows_at_once(space)
        if evidence.reads_records and self._source.records is None and (sample := self._source.dataset[0]) is not None:
            held = sum(getattr(leaf, "nbytes", 0) for leaf in leaves(self._source.record(0, sample)))
            at_once = min(at_once, _BYTES_AT_ONCE // max(held, 1))
        for some in batches(self._predicted(group_of, evidence.reads_records), at_once // self.size):
            rows, matched, labels, groups, records = map(
                list, zip(*(row for _, own in some for row in own), strict=True)
            )
            if self._caller.predicts_labels:
                targets = read_targets(space, by_name(space, labels))
            else:
                targets = self._source.read_targets(labels)
            evidence.add_real(rows, matched, _joined([said for said, _ in some]), targets, group_of and groups, records)
            present[rows] = True
        if not present.any():
            raise DataError("Every sample of the loader is None. Give it at least one row.")
        return present
