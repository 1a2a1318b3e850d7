"""Auditing a model: its predictions on real rows, and on each rule's counterfactuals."""

import hashlib
import pickle
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
from torch import nn
from torch.utils import data as torch_data
from torch.utils.data import IterableDataset, Subset

from lightning_dfdl._files import named_with_digest
from lightning_dfdl._namespaces import DATA_MODULES
from lightning_dfdl.auditing.certified import certify_adherence, check_certifiable, summarize_adherence
from lightning_dfdl.auditing.coverage import aligned
from lightning_dfdl.auditing.loaders import Caller, LoaderSubject
from lightning_dfdl.auditing.result import Audit
from lightning_dfdl.auditing.running import Options, grouping, names_fields, run
from lightning_dfdl.auditing.subjects import TableSubject
from lightning_dfdl.core.isolation import own_randomness
from lightning_dfdl.core.outputs import OutputReader
from lightning_dfdl.core.pooling import Pooling, check_pooling
from lightning_dfdl.data.loading import check_loader
from lightning_dfdl.data.samples import SampleFormat, Selector
from lightning_dfdl.data.sources import Source
from lightning_dfdl.data.supply import check_count
from lightning_dfdl.errors import DataError, DFDLWarning, SetupError
from lightning_dfdl.frames import Frame, frame_of
from lightning_dfdl.frames.frame import as_rows, is_table, split_off
from lightning_dfdl.predicting.names import in_order
from lightning_dfdl.predicting.predictors import evaluating, guaranteed_by, is_estimator, predictor_of
from lightning_dfdl.rules.data_files import DataFile
from lightning_dfdl.rules.positions import check_whole_rows
from lightning_dfdl.rules.rule import swept
from lightning_dfdl.rules.ruleset import RuleSet, check_rules
from lightning_dfdl.smoothing import Deletion
from lightning_dfdl.smoothing.fingerprints import combine, weights_digest
from lightning_dfdl.smoothing.settings import checked_noise
from lightning_dfdl.training.datamodule import augmenter_of
from lightning_dfdl.training.patching.forwarding import own_hook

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
            With a table, also a fitted estimator or Pipeline, XGBoost, LightGBM, or the path of an ONNX file. An
            estimator also takes an array, or a list of texts.
        loader: A table (pandas, polars, Arrow, or the path of a file), a DataLoader, or a LightningDataModule that is
            set up, whose validation loader and hooks are used. A ``RuleAugmentDataModule`` also supplies its
            ``inputs``, ``target``, ``records`` and encoder.
        rules: The rules.
        forward: ``fn(model, batch)`` that returns the outputs. By default the model is called on the inputs.
        inputs: As for ``RuleAugmentDataModule``.
        target: A table's column of true labels, or one for each output, which the model does not get. Or an
            array or a series of them. For a loader, as for ``RuleAugmentDataModule``. A target may be -1 where
            there is no label.
        records: The raw rows that rules read, in the data set's order: a list, a DataFrame or a Hugging Face data
            set. For a data module, also ``{"val": rows}``.
        encode: Turns a new record into a sample's inputs.
        encode_batch: The same for many records at once: a fitted scikit-learn transformer, or a function.
        pooling: For per-token outputs, as in ``DomainFaithfulCallback``.
        seed: Fixes the counterfactuals.
        by: Subgroups: a field of the records, a list of fields, a function of a record, or one value per row.
        confidence: The level of each rule's two-sided bounds.
        counterfactuals: The most rows from which each rule makes counterfactuals.
        hardest: How many counterfactuals to try for each of those rows, which obeys only if all do. A direction's
            sweep gains this many points, and a range is tried at least at its edge, in the data and past it.
        examples: How many of the worst raw rows, and of the worst pairs of a row and its edit, to keep for each rule.
        guard: Also measure how often ``Guard(rules)`` would step in on the real rows, and the task's figures then.
        sigma: Also certify adherence under this much noise, as ``certify_adherence`` does.
        noise: The same under a ``Deletion``, for text and codes.
        certify_kwargs: Further arguments of ``certify``, such as ``n``.

    >>> import torch
    >>> from torch.utils.data import DataLoader
    >>> from lightning_dfdl.rules import Always, Increasing, Rule
    >>> rules = RuleSet([Rule("up", Always(), Increasing("risk", field=0))], labels=["safe", "risk"])
    >>> loader = DataLoader(torch.tensor([[0.0, 1.0], [1.0, 2.0], [2.0, -1.0], [3.0, 1.5]]), batch_size=2)
    >>> audit(lambda x: x[:, 0] * x[:, 1], loader, rules).counterfactual_adherence
    0.75
    """
    check_rules(rules)
    check_pooling(rules, pooling)
    options = Options(confidence, examples, guard, counterfactuals, check_count("hardest", hardest, 1), seed)
    loads = isinstance(loader, (torch_data.DataLoader, *DATA_MODULES))
    if isinstance(loader, str | PathLike) or is_table(loader) or (is_estimator(model) and not loads):
        unused = {
            "forward": forward,
            "inputs": inputs,
            "records": records,
            "pooling": pooling,
            "sigma": sigma,
            "noise": noise,
        }
        if given := [name for name, value in unused.items() if value is not None]:
            raise SetupError(f"{given[0]}= is for a DataLoader, and this is a table. Leave it out, or pass a loader.")
        form = SampleFormat(None, None, encode, encode_batch)
        encoder = form.encode_batch if encode is None else partial(_one_by_one, encode)
        return _of_table(model, loader, rules, target, encoder, by, options)
    owner = loader if isinstance(loader, DATA_MODULES) else None
    if augmenter := augmenter_of(owner):
        own, passed = augmenter.arguments, {"inputs": inputs, "target": target, "records": records}
        inputs, target, records = (own[name] if value is None else value for name, value in passed.items())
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
        if (by_position := source.by_position and pooling is None) and (certifies or guard):
            asked = "guard" if guard else "sigma" if sigma is not None else "noise"
            raise SetupError(f"{asked}= needs one answer a row, and not one a position. Leave it out.")
        subject = LoaderSubject(source, loader, caller, by_position=by_position)
        options = replace(options, guaranteed=guaranteed_by(model, rules) if forward is None else {})
        result = run(subject, options, grouping(by, len(dataset), ()), reader.doubt)
        if result.examples is not None and isinstance(dataset, Subset) and dataset is not loader.dataset:
            result.examples["row"] = result.examples["row"].map(dataset.indices.__getitem__)
        if certifies:
            shared = {"inputs": inputs, "target": target, "records": records, "pooling": pooling, "seed": seed}
            rows = certify_adherence(
                model, dataset, rules, sigma=sigma, noise=noise, **{**shared, **(certify_kwargs or {})}
            )
            result = replace(result, certified=summarize_adherence(rows, rules, sigma, noise))
    return _finished(result, model, {"data": type(loader.dataset).__name__}, rules, reader)


def _one_by_one(encode: Callable[[Any], Any], table: Any) -> list[Any]:
    return list(map(encode, frame_of(table).records()))


def _of_table(model: Any, table: Any, rules: RuleSet, target: Any, encoder: Any, by: Any, options: Options) -> Audit:
    check_whole_rows(rules, "an audit of a table", "Pass a DataLoader.")
    data, numbers, labels = {"data": type(table).__name__}, None, None
    if getattr(target, "shape", ()):  # the labels themselves
        names, space = getattr(target, "columns", None), rules.compiled.space
        labels, target = as_rows(target) if names is None else split_off(target, in_order(names, space))[1], None
    targets = target if isinstance(target, list) else [] if target is None else [target]
    if isinstance(table, str | PathLike):
        data, file = named_with_digest("data", table), DataFile(table, rules, targets)
        aside = list(map(file.table.place, targets))
        table, numbers = file.frame(rules.missing, aside=aside), file.table.numbers
    if any(own in (by if isinstance(by, list | tuple) else [by] * isinstance(by, str)) for own in targets):
        raise SetupError(f"by= names the target, {target!r}, which is taken off the table. Pass its values instead.")
    if target is not None:
        table, labels = split_off(table, in_order(target, rules.compiled.space) if isinstance(target, list) else target)
    frame = rules.compiled.conditions.frame(table)
    labels = None if labels is None else aligned("labels", labels, len(frame))
    return audit_table(model, frame, rules, labels, numbers, encoder, by, options, data)


def audit_table(
    model: Any,
    frame: Frame,
    rules: RuleSet,
    labels: Any,
    numbers: Sequence[int] | None,
    encoder: Any,
    by: Any,
    options: Options,
    data: Mapping[str, str],
) -> Audit:
    """Audit a model on a frame, given its labels, its rows' numbers in a file, and what to record of the data."""
    predictor = predictor_of(model, rules.compiled.space, encoder)
    with own_randomness(), evaluating(predictor.model):
        subject = TableSubject(rules, frame, predictor, labels, numbers)
        options = replace(options, guaranteed=predictor.guaranteed(rules))
        result = run(subject, options, grouping(by, len(frame), frame.names), predictor.reader.doubt)
    return _finished(result, model.model if model is predictor else model, data, rules, predictor.reader)


def _finished(result: Audit, model: Any, data: Mapping[str, str], rules: RuleSet, reader: OutputReader) -> Audit:
    if doubt := reader.doubt(term for terms in rules.compiled.terms for term in terms):
        warnings.warn(doubt, DFDLWarning, stacklevel=3)
    return replace(result, record={**_named(model), "data": "", **result.record, **data})


def _named(model: Any) -> dict[str, str]:
    """Return a model's name and, unless it is a function or cannot be pickled, a digest of what it has learned."""
    if isinstance(model, str | PathLike):
        return named_with_digest("model", model)
    found = {"model": getattr(model, "__qualname__", type(model).__name__)}
    with suppress(Exception):
        if isinstance(model, nn.Module):
            found["model digest"] = combine([weights_digest(model)])[:16]
        elif not hasattr(model, "__qualname__"):
            found["model digest"] = hashlib.sha256(pickle.dumps(model)).hexdigest()[:16]
    return found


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


def _rows_of(loader: Any, records: Any, by: Any) -> tuple[Any, Frame | None, Any]:
    """Return each of the loader's rows once, however it shuffles, repeats or drops them, with its record and group."""
    check_loader(loader)
    dataset: Any = list(loader.dataset) if isinstance(loader.dataset, IterableDataset) else loader.dataset
    if len(dataset) == 0:
        raise DataError("The loader has no rows. Give it at least one.")
    frame = None if records is None else aligned("records", frame_of(records), len(dataset), listed=False)
    rows = np.arange(len(dataset))
    if dataset is loader.dataset and not isinstance(loader.sampler, _DRAW_FROM_ALL_ROWS):
        drawn = loader.sampler if loader.batch_size else (row for batch in loader.batch_sampler for row in batch)
        rows = np.unique(list(map(int, drawn)))
    if len(rows) == len(dataset):
        return dataset, frame, by
    if not (by is None or callable(by) or isinstance(by, str | int) or names_fields(by, len(dataset), ())):
        values = aligned("values of by=", by, len(dataset))
        by = [values[row] for row in rows.tolist()]
    return Subset(dataset, rows.tolist()), None if frame is None else frame.take(rows), by
