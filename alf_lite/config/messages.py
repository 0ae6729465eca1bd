"""Turns gin's errors into short messages."""

import contextlib
import difflib
import io
import re
import tokenize
import unicodedata
from collections.abc import Iterable

_BRACKETS = {"(": ")", "[": "]", "{": "}"}


def suggestion(name: str, choices: Iterable[str]) -> str:
    """The end of a message that offers the nearest of ``choices``, if any is near."""
    by_lower_case = {choice.lower(): choice for choice in sorted(choices) if choice != name}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f"; did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def plain_message(error: BaseException) -> str:
    """The message of an error, without what gin has appended to it."""
    text = str(error.args[0]) if type(error) is KeyError and error.args else str(error)
    return re.split(r"\n  (?:In |No values supplied)", text)[0].strip() or type(error).__name__


def syntax_problem(text: str, error: SyntaxError | tokenize.TokenError) -> tuple[int, str]:
    """The line to blame for a ``SyntaxError`` or ``TokenError`` in ``text``, and what is wrong there."""
    lines = text.rstrip("\n").split("\n")
    if isinstance(error, SyntaxError):
        message, line, column = error.msg, error.lineno or 1, error.offset or 0
    else:
        message, (line, column) = error.args
    content = lines[min(line, len(lines)) - 1]
    # Characters from word processors and web pages look like the ones that they replace.
    odd = re.search(r"[^\t -~]", re.sub(r"""'[^']*'|"[^"]*"|#.*""", "", content))
    bracket = _unclosed_bracket(text)
    if odd:
        message = f"{unicodedata.name(odd[0], ascii(odd[0])).lower()} can only be in a string or a comment"
    elif bracket and bracket.start <= (line, column):
        return bracket.start[0], f"this {bracket.string!r} is never closed"
    elif word := re.search(r"Failed to parse token '([^\W\d]\w*)'", message):
        message = f"{word[1]} is not a value: write 'text' in quotes, @configurable, %macro, True, False or None"
    return min(line, len(lines)), f"{message.splitlines()[0].rstrip('.')}, in {content.strip()[:120]!r}"


def _unclosed_bracket(text: str) -> tokenize.TokenInfo | None:
    opened: list[tokenize.TokenInfo] = []
    with contextlib.suppress(SyntaxError, tokenize.TokenError):
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.string in _BRACKETS:
                opened.append(token)
            elif opened and token.string == _BRACKETS[opened[-1].string]:
                opened.pop()
            elif opened and token.string in ("=", *_BRACKETS.values()):  # no value holds a "=", so a binding began
                break
    return opened[-1] if opened else None
