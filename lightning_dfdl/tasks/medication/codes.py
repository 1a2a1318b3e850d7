"""ICD-9 and ATC codes, and their places in their hierarchies."""

import re
from bisect import bisect_right

_ICD9 = re.compile(r"(\d{3}|V\d{2})\d{0,2}|E\d{3}\d?", re.ASCII)
_ATC = re.compile(r"[A-Z]\d{2}[A-Z]([A-Z](\d{2})?)?", re.ASCII)

# The first category of each ICD-9-CM section, in an order in which text sorts.
_SECTIONS = """
    001 010 020 030 042 045 050 060 070 080 090 100 110 120 130 137 140 150 160 170 179 190 200 209 210 230 235 239
    240 249 260 270 280 290 295 300 317 320 330 338 339 340 350 360 380 390 393 401 410 415 420 430 440 451 460 470
    480 490 500 510 520 530 540 550 555 560 570 580 590 600 610 614 617 630 640 650 660 670 678 680 690 700 710 720
    725 730 740 760 764 780 790 797 800 805 810 820 830 840 850 860 870 880 890 900 905 910 920 925 930 940 950 958
    960 980 990 996 E000 E001 E800 E810 E820 E826 E830 E840 E846 E850 E860 E870 E878 E880 E890 E900 E910 E916 E929
    E930 E950 E960 E970 E980 E990 V01 V10 V20 V30 V40 V50 V60 V70 V83 V85 V86 V87 V88 V89 V90 V91
""".split()  # noqa: SIM905


def icd9(text: str) -> str | None:
    """Return a diagnosis code without its dot, or ``None`` if it is not one.

    >>> icd9("38.9"), icd9("v58.61"), icd9("I10")
    ('0389', 'V5861', None)
    """
    head, dot, tail = text.strip().upper().partition(".")
    code = (head.zfill(3) if dot and head.isdigit() else head) + tail
    return code if _ICD9.fullmatch(code) and (not dot or len(code) - len(tail) == len(category(code))) else None


def category(code: str) -> str:
    """Return the part of a diagnosis code before its dot."""
    return code[: 4 if code.startswith("E") else 3]


def section(code: str) -> str:
    """Return the first category of a diagnosis code's section."""
    return _SECTIONS[max(bisect_right(_SECTIONS, category(code)) - 1, 0)]


def icd9_path(code: str) -> list[str]:
    """Return the nodes from the root down to a diagnosis."""
    return ["root", f"section {section(code)}", f"category {category(code)}", code]


def drug_class(text: str) -> str | None:
    """Return the first four characters of an ATC code, which are the label, or ``None`` if it is not one."""
    code = text.strip().upper()
    return code[:4] if _ATC.fullmatch(code) else None


def atc_path(code: str) -> list[str]:
    """Return the nodes from the root down to a drug class."""
    return ["root", code[:1], code[:3], code]
