"""Splitting one line of a clause file into tokens that remember their columns."""

import json
import re
from typing import NamedTuple

from lightning_dfdl.card.statement import BARE_NAME, KEYWORDS

_TOKEN = re.compile(
    rf"""(?P<skip>[\s\ufeff]+|\#.*)
       | (?P<sign><=>|=>|[\[\],:=])
       | (?P<quoted>"(?:[^"\\]|\\.)*"|“[^”]*”)
       | (?P<bare>{BARE_NAME})""",
    re.VERBOSE | re.DOTALL,
)
_REMEDIES = {
    '"“': "This quotation mark is never closed.",
    "()": "A clause has no parentheses. Write one clause for each part, and put a name that has them in quotes.",
    "<>": "The arrows are => and <=>.",
    "&": "Write 'and'.",
    "|": "Write 'or'.",
    "!~": "Write 'not'.",
    ";": "Write one clause a line, and commas between declared names.",
}


class Mistake(Exception):
    """Something wrong at one column of the current line."""

    def __init__(self, column: int, message: str) -> None:
        super().__init__(message)
        self.column = column


class Token(NamedTuple):
    """``kind`` is "name", "end", a keyword or a sign."""

    kind: str
    text: str
    column: int

    def __str__(self) -> str:
        return "the end of the line" if self.kind == "end" else repr(self.text)


class Tokens:
    """A cursor over one line."""

    def __init__(self, line: str) -> None:
        self._tokens: list[Token] = []
        position = 0
        while position < len(line):
            found, column = _TOKEN.match(line, position), position + 1
            if found is None:
                remedy = next((text for signs, text in _REMEDIES.items() if line[position] in signs), "Remove it.")
                raise Mistake(column, f"unexpected {line[position]!r}. {remedy}")
            text, position = found.group(), found.end()
            if found.lastgroup == "quoted":
                self._tokens.append(Token("name", _unquote(text, column), column))
            elif found.lastgroup == "sign" or text.casefold() in KEYWORDS:
                self._tokens.append(Token(text.casefold(), text, column))
            elif found.lastgroup == "bare":
                self._tokens.append(Token("name", text, column))
        self._end = Token("end", "", len(line.rstrip()) + 1)

    def peek(self, ahead: int = 0) -> Token:
        """Return a coming token, and leave it in place."""
        return self._tokens[ahead] if ahead < len(self._tokens) else self._end

    def accept(self, *kinds: str) -> Token | None:
        """Take the next token if it is of one of these kinds."""
        token = self.peek()
        if token.kind not in kinds:
            return None
        del self._tokens[:1]
        return token

    def expect(self, wanted: str, *kinds: str) -> Token:
        """Take the next token, which has to be of one of these kinds."""
        token = self.accept(*kinds)
        if token is None:
            found = self.peek()
            hint = " Put a name with spaces in double quotes." if found.kind == "name" else ""
            raise Mistake(found.column, f"expected {wanted}, found {found}.{hint}")
        return token


def _unquote(text: str, column: int) -> str:
    if text[0] == "“":
        return text[1:-1]
    try:
        return str(json.loads(text, strict=False))
    except ValueError:
        raise Mistake(column, r"this name has an unknown escape. Write a backslash as \\.") from None
