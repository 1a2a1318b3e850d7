"""Random conditions, each as a sheet writes it and as Python does, and records to try them on."""

import math
from typing import NamedTuple

from hypothesis import strategies as st


class Condition(NamedTuple):
    cell: str
    python: str


numbers = st.sampled_from([-2, 0, 0.5, 1, 3, 18])
amounts = st.sampled_from(["a", "b"])
orders = st.sampled_from(["<", "<=", ">", ">="])
kinds = st.lists(st.sampled_from(["own", "rent", "OR", "in", "two words"]), min_size=1, max_size=3, unique=True)


def listed(values):
    return ", ".join(f'"{value}"' if " " in value else value for value in values)


def same(text):
    return Condition(text, text)


on_fields = st.one_of(
    st.builds(lambda a, op, n: same(f"{a} {op} {n}"), amounts, orders | st.sampled_from(["==", "!="]), numbers),
    st.builds(lambda a, op, n: same(f"{n}{op}{a}"), amounts, orders, numbers),
    st.builds(lambda op, n: same(f"a {op} {n} * b"), orders | st.just("=="), numbers),
    st.builds(lambda op: same(f"b {op} a"), orders),
    st.builds(
        lambda a, n, x, y: same(f"{n} {x} {a} {y} {n + 2}"), amounts, numbers, *[st.sampled_from(["<", "<="])] * 2
    ),
    st.builds(lambda a, n: Condition(f"{a} BETWEEN {n} AND {n + 2}", f"{n} <= {a} <= {n + 2}"), amounts, numbers),
    st.builds(lambda a: Condition(f"{a} is empty", f"{a} != {a}"), amounts),
    st.builds(lambda a: Condition(f"{a} is not empty", f"{a} == {a}"), amounts),
    st.builds(
        lambda v, no: Condition(f'"the kind" {no} in {listed(v)}', f"kind {no} in {v}"),
        kinds,
        st.sampled_from(["", "not"]),
    ),
    st.builds(lambda v: Condition(f'"the kind" = {listed(v[:1])}', f"kind == {v[0]!r}"), kinds),
)
on_text = st.sampled_from(
    [
        Condition("text contains prize, gift", "bool({'prize', 'gift'} & set(text.split()))"),
        Condition("text does not contain a", "'a' not in text.split()"),
        Condition("text starts with a, pr", "text.startswith(('a', 'pr'))"),
        Condition('text matches "t$"', "text.endswith('t')"),
    ]
)


def combined(plain):
    """Both spellings are joined as text, so each language applies its own precedence."""
    return st.recursive(
        plain,
        lambda inner: st.one_of(
            st.builds(
                lambda a, op, b: Condition(*(f"{x} {op} {y}" for x, y in zip(a, b, strict=True))),
                inner,
                st.sampled_from(["and", "or"]),
                inner,
            ),
            inner.map(lambda a: Condition(*(f"not {x}" for x in a))),
            inner.map(lambda a: Condition(*(f"({x})" for x in a))),
        ),
        max_leaves=6,
    )


conditions = combined(on_fields | on_text)
values = st.sampled_from([-3, -2, 0, 0.5, 1, 2.5, 3, 18, 20.0, math.nan])
records = st.fixed_dictionaries(
    {
        "a": values,
        "b": values,
        "the kind": st.sampled_from(["own", "rent", "OR", "two words", None]),
        "text": st.sampled_from(["", "a gift", "prizes", "no prize"]),
    }
)


def in_python(condition, record):
    return eval(condition.python, {**record, "kind": record["the kind"]})
