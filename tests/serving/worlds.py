"""Random rule sets, and the audit's own verdict on a guard's result. Rule n matches where column n of a record is 1."""

import numpy as np

from lightning_dfdl.rules import (
    Always,
    AnyOf,
    AtLeast,
    AtMost,
    Between,
    Implies,
    Never,
    NotTogether,
    Rule,
    RuleSet,
)
from lightning_dfdl.rules.terms import obeyed

BINS = {"low": (-5.0, 0.0), "mid": (0.0, 0.7), "high": (0.7, 3.3), "wide": (0.3, 12.1)}


def must(name, then, when=None, **options):
    return Rule(name, Always() if when is None else when, then, level="must", **options)


def rule_set(thens, labels, rng, concepts=None, **options):
    whens = [Always() if rng.random() < 0.25 else Between(low=1, field=n) for n in range(len(thens))]
    rules = [must(f"r{n}", then, when) for n, (then, when) in enumerate(zip(thens, whens, strict=True))]
    return RuleSet(rules, labels, concepts, **options)


def some(rng, names, most):
    return [str(name) for name in rng.choice(names, rng.integers(1, most + 1), replace=False)]


def bound(rng, names):
    if rng.random() < 0.5:
        return AtLeast(str(rng.choice(names)), rng.choice([0.1, 0.3, 0.42, 0.63]))
    return AtMost(str(rng.choice(names)), rng.choice([0.05, 0.22, 0.45, 0.8]))


def single(rng, *, bounds=True, groups=False, outputs="logits"):
    labels = list("abcde")[: rng.integers(4 if groups else 2, 6)]
    concepts = {"ab": ["a", "b"], "bc": ["b", "c"]} if groups else {}
    decisions = [lambda: AnyOf(some(rng, labels, len(labels) - 1)), lambda: Never(some(rng, labels, len(labels) - 1))]
    kinds = decisions + [lambda: bound(rng, [*labels, *concepts, *concepts])] * 3 * bounds
    thens = [kinds[rng.integers(len(kinds))]() for _ in range(4)]
    threshold = rng.choice([0.5, 0.15, 0.9]) if len(labels) == 2 else 0.5
    return rule_set(thens, labels, rng, concepts, threshold=float(threshold), outputs=outputs)


def multi(rng, *, bounds=False, groups=False, hierarchy=False, outputs="logits"):
    labels = list("abcdef")
    concepts = {"abc": ["a", "b", "c"], "cd": ["c", "d"]} if groups else {}
    kinds = [
        lambda: AnyOf(some(rng, labels, 1 if hierarchy else 3)),
        lambda: Never(some(rng, labels, 2)),
        *[lambda: Implies(*(some(rng, labels, 1 if hierarchy else 2) for _ in "ab"))] * (6 if hierarchy else 2),
        *[lambda: NotTogether(rng.choice(labels, rng.integers(2, 4), replace=False))] * 2 * (not hierarchy),
        *[lambda: bound(rng, [*labels, *concepts, *concepts])] * 4 * bounds,
    ]
    thens = [kinds[rng.integers(len(kinds))]() for _ in range(6)]
    threshold = float(rng.choice([0.5, 0.15, 0.9]))
    return rule_set(thens, labels, rng, concepts, multilabel=True, threshold=threshold, outputs=outputs)


def regression(rng, outputs=None):
    kinds = [
        lambda: AnyOf(some(rng, list(BINS), 2)),
        lambda: Never(some(rng, list(BINS), 2)),
        lambda: AtLeast("y", rng.choice([-1.1, 0.3, 2.9])),
        lambda: AtMost("y", rng.choice([0.1, 0.9, 7.7])),
    ]
    return rule_set([kinds[rng.integers(4)]() for _ in range(4)], ["y"], rng, BINS)


def batch(rules, rng, rows=24, dtype=np.float32):
    """Return scores, of which a third are whole logits and so full of ties, and records."""
    space = rules.compiled.space
    width = 1 if space.binary and rng.random() < 0.5 else len(rules.labels)
    scores = rng.normal(size=(rows, width)) * 2
    scores[::3] = np.round(scores[::3] / 2)
    if rules.outputs == "probabilities":
        scores = np.exp(scores) / (
            np.exp(scores).sum(1, keepdims=True) if space.single and width > 1 else 1 + np.exp(scores)
        )
    return scores.astype(dtype), (rng.random((rows, len(rules))) < 0.5).astype(np.float32)


def predicted(rules, scores):
    scores = np.asarray(scores, dtype=np.float64).reshape(len(scores), -1)
    return rules.compiled.space.predictions(scores, logits=rules.outputs == "logits")


def terms_on(rules, record):
    return tuple(term for n in rules.compiled.matches(record) for term in rules.compiled.terms[n])


def obeys(rules, scores, records):
    found = predicted(rules, scores)
    return np.array([obeyed(terms_on(rules, record), found.take([row]))[0] for row, record in enumerate(records)])
