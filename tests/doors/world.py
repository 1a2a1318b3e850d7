"""Random sheets and tables, and a plain reference for what they mean. It uses nothing of the package."""

import operator
import re
from collections.abc import Callable
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pandas as pd

ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
DAY = date(2024, 2, 27)
PLACES = ["own", "rent", "free", "two words"]
VALUES = {
    "age": [Fraction(n) for n in (0, 17, 18, 24, 25, 65, 66)],
    "amount": [Fraction(n) for n in ("0", "0.3", "2.8", "28", "7", "10000", "10000.01", "-1.5")],
    "income": [Fraction(n) for n in ("0", "0.05", "0.1", "10", "25", "100")],
    "housing": PLACES,
    "billing": PLACES,
    "vip": [True, False],
    "due": [DAY + timedelta(n) for n in range(4)],
    "paid": [datetime(2024, 2, 28) + timedelta(hours=n) for n in (-1, 0, 23, 24, 50, 73, 400)],
    "wait": [timedelta(days=n) for n in (0, 13.5, 14, 15)],
    "code": ["E09.9", "E10", "E11.9", "E14.9", "E15", "V58", "390", "428.0", "459.9", "460"],
    "note": ["a prize", "Prizes", "no gift", "PRIZE!"],
}


class Test(NamedTuple):
    """A condition's text, its truth in a row (``None`` if it divides by zero), and the columns that it needs."""

    text: str
    truth: Callable
    reads: frozenset
    provides: frozenset = frozenset()  # the columns of which it says what holds without a value


def plain(text, function, *columns):
    def truth(row, zero):
        try:
            return all(row[name] is not None for name in columns) and function(*(row[name] for name in columns))
        except ZeroDivisionError:
            return zero

    return Test(text, truth, frozenset(columns))


def negated(test, text=None):
    def truth(row, zero):
        return None if (found := test.truth(row, zero)) is None else not found

    return test._replace(text=text or f"not ({test.text})", truth=truth)


def joined(first, word, second):
    def truth(row, zero):
        sides = first.truth(row, zero), second.truth(row, zero)
        return word == "or" if (word == "or") in sides else None if None in sides else word != "or"

    text = f"({first.text}) {word} ({second.text})"
    return Test(text, truth, first.reads | second.reads, first.provides | second.provides)


def family(code):
    return code[0] * code[0].isalpha(), int(re.search(r"\d+", code)[0])


def leaf(draw, exportable):
    holds, place, other = ORDERS[op := draw.choice(list(ORDERS))], *draw.sample(PLACES, 2)
    day, days, flag = draw.choice(VALUES["due"]), draw.choice([0, 1, 2]), draw.random() < 0.5
    yes = draw.choice(["yes", "true", "1"] if flag else ["no", "false", "0"])
    empty = draw.choice([name for name in VALUES if not exportable or name not in ("note", "wait")])
    tests = [
        plain(f"age {op} 18", lambda age: holds(age, 18), "age"),
        plain("age in [18, 25)", lambda age: 18 <= age < 25, "age"),
        plain("age in (18, 25]", lambda age: 18 < age <= 25, "age"),
        plain(f"age in {draw.choice(['[18..25]', '18-25'])}", lambda age: 18 <= age <= 25, "age"),
        plain("age = 65+", lambda age: age >= 65, "age"),
        plain("age in 17, 24", lambda age: age in (17, 24), "age"),
        plain(f"amount {op} $10,000", lambda amount: holds(amount, 10000), "amount"),
        plain("amount = 0.3", lambda amount: amount == Fraction("0.3"), "amount"),
        plain(f"income {op} 5%", lambda income: holds(income, Fraction("0.05")), "income"),
        plain(f"amount {op} 0.28 * income", lambda a, i: holds(a, Fraction("0.28") * i), "amount", "income"),
        plain(f"amount / income {op} 3", lambda a, i: holds(a / i, 3), "amount", "income"),
        plain(f"amount + age {op} 2.8 * income", lambda a, g, i: holds(a + g, i * 28 / 10), "amount", "age", "income"),
        plain(f'housing = "{place.title()}"', lambda own: own == place, "housing"),
        negated(
            plain("", lambda own: own in (place, other), "housing"),
            f'housing not in "{place.title()}", "{other.title()}"',
        ),
        plain("billing = housing", operator.eq, "billing", "housing"),
        negated(plain("", operator.eq, "billing", "housing"), "billing != housing"),
        plain(f"vip = {yes}", lambda vip: vip == flag, "vip"),
        plain(f"due {op} {day}", lambda due: holds(due, day), "due"),
        plain(f"paid {op} {day}", lambda paid: holds(paid.date(), day), "paid"),
        plain(f"paid {op} due + {days} days", lambda p, d: holds(p.date(), d + timedelta(days)), "paid", "due"),
        plain("code starts with E1, V", lambda code: code.startswith(("E1", "V")), "code"),
        Test(f"{empty} is empty", lambda row, _: row[empty] is None, frozenset([empty]), frozenset([empty])),
        plain("code in E10-E14", lambda code: ("E", 10) <= family(code) <= ("E", 14), "code"),
        plain("code between 390 and 459", lambda code: ("", 390) <= family(code) <= ("", 459), "code"),
    ]
    searching = [
        plain(f"wait {op} 2 weeks", lambda wait: holds(wait, timedelta(14)), "wait"),
        plain("note contains prize", lambda note: "prize" in re.findall(r"\w+", note.lower()), "note"),
    ]
    return draw.choice(tests if exportable else tests + searching)


def condition(draw, exportable, depth=2):
    kind = draw.choice(["leaf", "leaf", "and", "or", "not"]) if depth else "leaf"
    if kind == "leaf":
        return leaf(draw, exportable)
    first = condition(draw, exportable, depth - 1)
    return negated(first) if kind == "not" else joined(first, kind, condition(draw, exportable, depth - 1))


def has_no_answer(must, row):
    return any(row[name] is None for name in must.reads - must.provides) or must.truth(row, None) is None


def rows_of(draw, count):
    """Every column keeps a value in the first row, and the codes keep a letter there."""
    gaps = {name: draw.choice([0, 0, 0.15]) for name in VALUES}
    rows = [
        {name: None if row and draw.random() < gaps[name] else draw.choice(values) for name, values in VALUES.items()}
        for row in range(count)
    ]
    rows[0]["code"] = "V58"
    return rows


def decimal(value):
    return Decimal(value.numerator) / value.denominator


def stored(draw, name, values, exportable):
    """Return a column in one of the types in which people keep such values."""
    if name in ("age", "amount", "income"):
        whole = [(int, "Int64" if None in values else "int64")] * (name == "age")
        forms = [(float, "float64"), (float, "float32"), *whole]
        forms += [(lambda value: str(decimal(value)), object), (decimal, object)] * (not exportable)
    elif name in ("housing", "billing"):
        forms = [
            (lambda text: draw.choice([text, text.title(), f" {text.upper()} "]), kind)
            for kind in (object, "string", "category")
        ]
    elif name == "vip":
        forms = [
            (bool, "boolean" if None in values else bool),
            (float, "float64"),
            (lambda flag: "yes" if flag else "No", object),
        ]
    elif name in ("due", "paid"):
        forms = [(str, object), (lambda own: own, object)] + [(pd.Timestamp, "datetime64[us]")] * (name == "paid")
    else:
        forms = [(lambda own: own, "timedelta64[us]" if name == "wait" else object)]
    convert, kind = draw.choice(forms)
    gap = (
        draw.choice([None, "NA", ""])
        if kind is object and name == "age" and isinstance(convert(values[0]), str)
        else None
    )
    return pd.Series([gap if value is None else convert(value) for value in values], dtype=kind)


def table_of(draw, rows, exportable):
    columns = {name: stored(draw, name, [row[name] for row in rows], exportable) for name in VALUES}
    return pd.DataFrame({"x": np.arange(len(rows), dtype=float), **columns})


def meant(name, cell):
    """Return the value that a stored cell stands for."""
    if cell is None or pd.isna(cell) or cell in ("", "NA"):
        return None
    if name in ("age", "amount", "income"):
        return Fraction(str(cell))
    if name == "vip":
        return str(cell).lower() in ("true", "yes", "1", "1.0")
    if name in ("due", "paid"):
        return pd.Timestamp(cell).date() if name == "due" else pd.Timestamp(cell).to_pydatetime()
    return pd.Timedelta(cell) if name == "wait" else cell.strip().lower() if name in ("housing", "billing") else cell


def rounded(row):
    """Yield a made-up row, and the rows that it may stand for. A row of short decimals stands only for itself.

    An amount at an edge may be 2.8000000000000003 for a typed 2.8, and single precision cannot hold most edges at all.
    """

    def typed(value):
        return {value, *(value and Fraction(f"{float(value):.{digits}g}") for digits in (14, 6))}

    amounts, incomes = typed(row["amount"]), typed(row["income"])
    if row["amount"] and len(amounts) + len(incomes) > 2:
        amounts |= {row["amount"] * (1 + Fraction(sign, 2**23)) for sign in (-1, 1)}
    return ({**row, "amount": amount, "income": own} for amount in amounts for own in incomes)
