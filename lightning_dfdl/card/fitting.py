"""``fit_pipeline``: from a classifier and a class-attribute table to a CARD pipeline."""

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_dfdl._launching import fit_alike
from lightning_dfdl.card.attributes import AttributeTable
from lightning_dfdl.card.builders import attribute_clauses, main_clauses
from lightning_dfdl.card.clause_set import ClauseSet
from lightning_dfdl.card.diagnosis import diagnose
from lightning_dfdl.card.knowledge import AttributeLearner, check_classes, with_new_last_layer
from lightning_dfdl.card.parts import PartsNetwork, find_parts
from lightning_dfdl.card.pipeline import CARDPipeline, Predictor, logits_in
from lightning_dfdl.card.reasoner import CARDReasoner
from lightning_dfdl.card.statement import Direction, Literal, Statement
from lightning_dfdl.errors import DataError, DFDLWarning, SetupError
from lightning_dfdl.smoothing import GaussianNoiseCallback
from lightning_dfdl.smoothing.arguments import checked_sigma, whole_number
from lightning_dfdl.smoothing.augmentation import with_noise
from lightning_dfdl.smoothing.modules import evaluating, first_weight
from lightning_dfdl.smoothing.noise import as_input

_BATCH = 128
_STEPS, _ROWS_A_STEP = 300, 512
_PRIOR_SPREAD = 0.3  # of a clause's log weight around the shared one


def fit_pipeline(
    main: nn.Module,
    attributes: Any,
    train: Any,
    val: Any,
    sigma: float,
    *,
    network: Callable[[int], nn.Module] | None = None,
    separate: bool = False,
    epochs: int = 10,
    lr: float = 0.002,
    cost: str = "log",
    copies: int = 20,
    seed: int = 0,
    trainer_kwargs: Mapping[str, Any] | None = None,
) -> CARDPipeline:
    """Train knowledge predictors under noise, fit the reasoner, and return the pipeline to certify.

    The reasoner is fitted on two thirds of ``val``. The rest gives ``pipeline.diagnosis``: the gain over ``main``,
    and each attribute's accuracy and worth. If the gain is small, a warning says why.

    Args:
        main: A classifier that was trained under this noise, from inputs to logits. It is not changed.
        attributes: A DataFrame with a row for each class, in the order of the labels, and a column for each
            attribute. The index names the classes. A value is 1, 0, or missing where it is not known. Such a value
            is left out of training, and its clause is guessed from what the trained predictor says of that class.
        train: A DataLoader of batches ``(x, y)``, or a data set of such pairs. ``y`` is the class's row number.
        val: The same, of examples that ``main`` was not trained on and that you will not certify.
        sigma: The standard deviation of the noise, in the units of ``x``.
        network: From a number of outputs to a new network with that many logits. By default two are trained, and
            the one that errs less on ``val`` is kept: a copy of ``main`` with a new last layer, and a small
            network that reads each part of the input by itself.
        separate: Train a network for each attribute, as the paper does, and not one for all.
        epochs: Passes over ``train`` for each network.
        lr: Adam's learning rate for them.
        cost: The clauses' cost, ``"log"`` or ``"linear"``.
        copies: Noisy copies of each example of ``val``.
        seed: Decides the split of ``val``, and its noise.
        trainer_kwargs: Arguments of each network's Trainer. By default it takes one device.

    Example:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"furry": [1, 0, None], "swims": [0, 1, 1]}, index=["cat", "whale", "seal"])
        >>> data = [(torch.eye(3)[y], y) for y in [0, 1, 2] * 4]
        >>> quiet = {"enable_progress_bar": False}
        >>> pipeline = fit_pipeline(nn.Linear(3, 3), table, data, data, sigma=0.25, epochs=1, trainer_kwargs=quiet)
        >>> pipeline(torch.eye(3)).shape, sorted(pipeline.diagnosis.predicates.index)
        (torch.Size([3, 3]), ['furry', 'swims'])
    """
    table, sigma = AttributeTable.of(attributes), checked_sigma(sigma)
    epochs, copies = whole_number("epochs", epochs), whole_number("copies", copies)
    own = main_clauses(table.classes)
    clauses = (own + attribute_clauses(table.classes, table.attributes, table.values, negative=True)).replace(cost=cost)
    main_predictor, val = Predictor(main, own.predicates, "softmax"), _batches(val, shuffle=False)
    _check_before_training(main, table, train, val, sigma)

    options = {"devices": 1, "logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    options |= {"max_epochs": epochs, **(trainer_kwargs or {})}
    weight, everything = first_weight(main), list(range(len(table.attributes)))
    home = torch.device("cpu") if weight is None else weight.device

    def candidate(make: Callable[[int], nn.Module]) -> _Candidate:
        predictors = [main_predictor]
        for columns in [[one] for one in everything] if separate else [everything]:
            predictors.append(Predictor(new := make(len(columns)), [table.attributes[n] for n in columns], "sigmoid"))
            learner = AttributeLearner(new, table.values[:, columns], lr)
            strategy = fit_alike(learner, _batches(train, shuffle=True), **_under_noise(options, sigma)).strategy
            predictors[-1].eval().to(home)
        pipeline, device = CARDPipeline(predictors, CARDReasoner(clauses).to(home)), strategy.root_device
        there = pipeline if home == device else copy.deepcopy(pipeline).to(device)  # main stays where it is
        found = there.noisy_confidences(_numbered(val), sigma, clauses.predicates, copies=copies, seed=seed)
        s, marks = strategy.broadcast(found.tensors)  # every rank must end with the same pipeline
        (labels, example), generator = marks.T, torch.Generator().manual_seed(seed)
        held_out = _a_third_of_each_class(labels, example, generator)
        reasoner = CARDReasoner(_with_guesses(clauses, table, s[~held_out], labels[~held_out])).to(home)
        errors = _fit_weights(reasoner, s[~held_out], labels[~held_out], len(example[~held_out].unique()), generator)
        weights = {name: one.cpu() for name, one in reasoner.state_dict().items()}
        errors, weights = strategy.broadcast((errors, weights))
        reasoner.load_state_dict(weights)
        return _Candidate(errors, CARDPipeline(predictors, reasoner), s[held_out], labels[held_out], strategy)

    best = candidate(network or partial(with_new_last_layer, main, len(table.classes)))
    if network is None and (parts := best.strategy.broadcast(find_parts(_batches(train, shuffle=True), sigma))):
        dtype = next(best.pipeline.predictors[-1].parameters()).dtype
        best = min(best, candidate(lambda outputs: PartsNetwork(parts, outputs).to(dtype)), key=lambda one: one.errors)
    _, pipeline, s, labels, _ = best
    truth = torch.cat([torch.eye(len(table.classes)), table.values], dim=1)[labels]
    pipeline.diagnosis = diagnose(pipeline.reasoner, s, labels, truth)
    if not pipeline.diagnosis.helped:
        warnings.warn(f"CARD gains little here. {pipeline.diagnosis.verdict}", DFDLWarning, stacklevel=2)
    return pipeline


class _Candidate(NamedTuple):
    """A fitted pipeline, its share of errors on the rows that fitted its reasoner, and the other rows."""

    errors: float
    pipeline: CARDPipeline
    held_out: Tensor
    held_out_labels: Tensor
    strategy: Any


def _with_guesses(clauses: ClauseSet, table: AttributeTable, s: Tensor, labels: Tensor) -> ClauseSet:
    """Add a clause for each unknown value. Every clause costs something, so a class that lacked some would win."""
    guesses: list[Statement] = []
    for row, column in table.values.isnan().nonzero().tolist():
        label, name = table.classes[row], table.attributes[column]
        has = s[labels == row, clauses.predicates.index(name)].mean() > 0.5
        guesses.append(Statement(label, Direction.NECESSARY, (Literal(name, not has),), tie=f"guess{len(guesses) + 1}"))
    return replace(clauses, statements=(*clauses.statements, *guesses))


def _batches(data: Any, *, shuffle: bool) -> Any:
    if isinstance(data, DataLoader):
        return data
    if not hasattr(data, "__getitem__") or not len(data):
        raise DataError(f"train and val must be DataLoaders, or data sets with examples. Got a {type(data).__name__}.")
    # BatchNorm cannot train on a last batch of one.
    return DataLoader(data, _BATCH, shuffle=shuffle, drop_last=shuffle and len(data) % _BATCH == 1 < len(data))


def _numbered(batches: Iterable[Any]) -> Iterator[tuple[Any, Tensor]]:
    """Put each example's number beside its label, so that all its copies fall on one side of a split."""
    seen = 0
    for x, y, *_ in batches:
        yield x, torch.stack([y.cpu().long(), torch.arange(seen, seen + len(y))], dim=1)
        seen += len(y)


def _a_third_of_each_class(labels: Tensor, example: Tensor, generator: torch.Generator) -> Tensor:
    chosen = []
    for label in labels.unique():
        own = example[labels == label].unique()
        chosen.append(own[torch.randperm(len(own), generator=generator)][1::3])
    return torch.isin(example, torch.cat(chosen))


def _check_before_training(main: nn.Module, table: AttributeTable, train: Any, val: Any, sigma: float) -> None:
    named = getattr(getattr(train, "dataset", train), "classes", None)
    if isinstance(named, list) and set(named) == set(table.classes) and tuple(named) != table.classes:
        raise SetupError("The table's rows are in another order than the data set's classes. Pass table.loc[classes].")
    seen: Counter[int] = Counter()
    for batch in val:
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise DataError(f"A batch must be a pair (x, y), got a {type(batch).__name__}.")
        check_classes(batch[1], len(table.classes))
        if not seen:
            x = as_input(batch[0], "A batch of val").cpu()
            _check_logits(main, with_noise(x, sigma, torch.Generator()), len(table.classes))
        seen.update(batch[1].tolist())
    if missing := [name for index, name in enumerate(table.classes) if seen[index] < 2]:
        raise DataError(f"val has fewer than two examples of {missing[0]!r}, too few to weigh its clauses. Add some.")


@torch.no_grad()
def _check_logits(main: nn.Module, x: Tensor, classes: int) -> None:
    weight = first_weight(main)
    with evaluating(main):
        logits = logits_in(main(x if weight is None else x.to(weight.dtype).to(weight.device)))
    if logits.shape != (len(x), classes):
        raise SetupError(
            f"main returns shape {tuple(logits.shape)}. Return a logit for each of the table's {classes} rows."
        )
    if bool((logits >= 0).all() and ((logits.sum(dim=1) - 1).abs() < 1e-3).all()):
        raise SetupError("main returns probabilities. Pass it without its last softmax.")


def _under_noise(options: dict[str, Any], sigma: float) -> dict[str, Any]:
    theirs = copy.deepcopy(options.get("callbacks") or [])
    theirs = theirs if isinstance(theirs, list | tuple) else [theirs]
    noise = [] if any(isinstance(one, GaussianNoiseCallback) for one in theirs) else [GaussianNoiseCallback(sigma)]
    return options | {"callbacks": [*theirs, *noise]}


@torch.enable_grad()
def _fit_weights(reasoner: CARDReasoner, s: Tensor, labels: Tensor, examples: int, generator: torch.Generator) -> float:
    """Fit one weight for the main predictor and one for the knowledge, and each clause's deviation under a prior.

    Free weights, one for each class and attribute, would learn a small validation set by heart. Returns the share
    of wrong votes, which is what a certificate counts.
    """
    device = reasoner.start.device
    is_knowledge = (torch.arange(len(reasoner.start), device=device) >= len(reasoner.clauses.classes)).long()
    shared, own = (torch.zeros(size, device=device, requires_grad=True) for size in (2, len(is_knowledge)))
    optimizer = torch.optim.Adam([shared, own], lr=reasoner.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
    for _ in range(_STEPS):
        rows = torch.randint(len(s), (_ROWS_A_STEP,), generator=generator)
        logits = torch.func.functional_call(reasoner, {"log_gain": shared[is_knowledge] + own}, s[rows].to(device))
        prior = (own / _PRIOR_SPREAD).square().sum() / (2 * examples)
        optimizer.zero_grad()
        (nn.functional.cross_entropy(logits, labels[rows].to(device)) + prior).backward()
        optimizer.step()
        schedule.step()
    reasoner.log_gain.data.copy_((shared[is_knowledge] + own).detach())
    with torch.no_grad():
        logits = torch.cat([reasoner(rows.to(device)).cpu() for rows in s.split(_ROWS_A_STEP)])
    return float((logits.argmax(dim=1) != labels).float().mean())
