"""Reads the words of a command line as values: by their plain meaning, or not at all."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from rlweave.framework.errors import ConfigError
from rlweave.recipes.config.toml import require_plain_count

_CONSTANTS = {"true": True, "false": False, "null": None}


def number(word: str, kind: type) -> Any:
    """1e6 is a whole number too."""
    with suppress(ValueError):
        return kind(word)
    require_plain_count(word)
    with suppress(ValueError):
        if float(word).is_integer():
            return int(float(word))
    wanted = "a whole number, such as 64 or 1e6" if kind is int else "a number, such as 3e-4"
    raise ConfigError(f"{word!r} is not {wanted}")


def row(word: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, word.strip("[]()").split(",")))
    except ValueError:
        raise ConfigError(f"cannot read {word!r}; write each row as 0,1 or [-1,0]") from None


def keywords(words: list[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if equals and key.isidentifier():
            try:
                found[key] = literal(text)
            except ConfigError as error:
                raise ConfigError(f"{key}: {error}") from None
        elif isinstance(whole := literal(word), dict):
            found |= whole
        else:
            raise ConfigError(f"cannot read {word!r}; write key=value, or one JSON object")
    return found


def literal(text: str) -> Any:
    """JSON (false, null) or Python (False, None); anything else is text."""
    word = text.strip()
    if word.lower() in _CONSTANTS:
        return _CONSTANTS[word.lower()]
    if re.fullmatch(r"[-+]?\d+(,\d+|(,\d{3})+(\.\d+)?)", word):
        raise ConfigError(
            f"{word} could be one number or a list; write a number like 10000 or 9.81, and a list "
            "in brackets"
        )
    # `a=false, b=1` would otherwise give the text "false,", and `a=1, b=2` the tuple (1,).
    if re.fullmatch(r"[\w.+-]+[,;](\s*\w+=.*)?", word):
        raise ConfigError(f"cannot read {word!r}; put only a space between two keywords")
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            value = read(word)
            json.dumps(value)  # a config file could not hold a set or bytes
            return value
    if word.startswith(("[", "{", "(")):
        raise ConfigError(
            f"cannot read {word!r}; write it as JSON, with its text in double quotes, and put "
            "single quotes around the whole for the shell"
        )
    return text
