"""Regular expressions from users' files, which may take neither unbounded time nor unbounded memory."""

from typing import Any

import regex

from lightning_dfdl.errors import RuleError

SECONDS_PER_SEARCH = 1.0
MAX_UNROLLED = 100_000
# An escape, a character class, a counted repeat, or any one character.
_TOKEN = regex.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|\{\s*(\d{1,20})[\d,\s]*\}|.", regex.DOTALL)


def _unrolled_size(pattern: str) -> int:
    """Estimate the compiled size: the engine writes out the required copies of a counted repeat."""
    groups, last = [0], 0
    for token in _TOKEN.finditer(pattern):
        if token.group() == "(":
            groups.append(0)
            continue
        if token.group(1):
            added = last * max(int(token.group(1)) - 1, 0)
            last += added
        elif token.group().isspace():
            added = 0
        else:
            added = last = groups.pop() if token.group() == ")" and len(groups) > 1 else 1
        groups[-1] += added
        if groups[-1] > MAX_UNROLLED:
            break
    return sum(groups)


def compile_pattern(pattern: str) -> Any:
    """Compile a pattern, or say what is wrong with it."""
    if not isinstance(pattern, str) or not pattern:
        raise RuleError(f"A regex must be text, and not empty; got {pattern!r}.")
    if _unrolled_size(pattern) > MAX_UNROLLED:
        raise RuleError(f"The regex stands for over {MAX_UNROLLED:,} characters. Use smaller repeat counts.")
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError, ValueError, KeyError, OverflowError) as error:
        raise RuleError(
            f"The regex {pattern!r} is not valid: {error}. Put a backslash before a sign that is meant literally."
        ) from None


def search_in_time(compiled: Any, text: str) -> bool:
    """Search, and give up with an error when the pattern backtracks for too long."""
    try:
        return compiled.search(text, timeout=SECONDS_PER_SEARCH) is not None
    except (TimeoutError, MemoryError):
        raise RuleError(
            f"The regex {compiled.pattern!r} took over {SECONDS_PER_SEARCH:g} s on one text. "
            "Rewrite repeats that can match the same text in many ways, such as (a|aa)+."
        ) from None
