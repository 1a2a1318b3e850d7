"""Numbers as people write them. One that could be read in two ways is refused."""

import re

from lightning_dfdl.errors import DataError

_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?inf(inity)?", re.IGNORECASE)
_SIMPLE = re.compile(r"-?\d+(?:\.\d{1,2}|\.\d{4,})?", re.ASCII)
_MONEY = re.compile(r"(?=.*[$€£])(?P<sign>[+-]?)[$€£]? ?(?P<amount>[\d.,]+) ?[$€£]?")
_GROUPED = {
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}


def is_padded(text: str) -> bool:
    """Return whether a text starts with a zero that no number needs, as the code 003.0 does."""
    return re.match(r"0\d", text) is not None


def with_point(text: str, *, decimal_comma: bool) -> str:
    """Return a code or a number with its decimal comma as a point, in a file whose locale writes one."""
    return text.replace(",", ".") if decimal_comma and re.fullmatch(r"[+-]?\d+,\d+", text) else text


def parse_number(text: str, *, decimal_comma: bool = False) -> float:
    """Read ``0.8``, ``0,8``, ``80%``, ``$10,000`` or ``1,234.5``. With ``decimal_comma``, the file writes 0,8."""
    if _SIMPLE.fullmatch(text):
        return float(text)
    plain = re.sub(r"(?<=\d)[\s'](?=\d{3}(?!\d))|\s+(?=%)", "", text.strip()).replace("\N{MINUS SIGN}", "-")
    percent, plain = plain.endswith("%"), plain.removesuffix("%")
    if money := _MONEY.fullmatch(plain):
        plain = money["sign"] + money["amount"]
        if "€" not in text:  # dollars and pounds have a decimal point in any file
            plain, decimal_comma = plain.replace(",", "") if _GROUPED[","].fullmatch(plain) else plain, False
        elif _GROUPED[mark := "." if decimal_comma else ","].fullmatch(plain):
            plain = plain.replace(mark, "")
        elif _GROUPED["."].fullmatch(plain):
            decimal_comma = True  # which refuses €1.000
    for mark, pattern in _GROUPED.items():
        if not pattern.fullmatch(plain):
            continue
        if sum(map(plain.count, ",.")) > 1:
            plain = plain.replace(mark, "")
        elif (mark == ".") == decimal_comma:
            raise DataError(
                f"{text!r} could be {plain.replace(mark, '')} or {plain.replace(mark, '.')}. "
                "Write it without a thousands separator, or with another number of decimals."
            )
    plain = plain.replace(",", ".")
    if not _PLAIN.fullmatch(plain):
        raise DataError(f"{text!r} is not a number. Write one such as 0.8 or 80%.")
    return float(plain) / 100 if percent else float(plain)
