"""Reads TOML as people write and save it."""

import ast
import dataclasses
import io
import json
import re
import tomllib
from pathlib import Path
from typing import Any

from rlweave.framework import ConfigError, Options

_MOST_BYTES = 1 << 20
_LITERAL = "python_literal"


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ConfigError("it is over 1 MB, which no config is; give a config.toml")
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        return _decoded(with_plain_keys(tomllib.loads(text, parse_float=_WrittenFloat)))
    except OSError as error:
        raise ConfigError(f"{error.strerror}; give the path of a config.toml") from error
    except UnicodeDecodeError as error:
        raise ConfigError("it is not Unicode text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1 if place else -1]
        # Escapes show up what cannot be seen, such as a no-break space.
        shown = f" in {line[:80]!r}" if line else ""
        raise ConfigError(f"{error}{shown}; {_toml_advice(line)}") from error


def _toml_advice(line: str) -> str:
    if "\\" in line:
        return "put text with backslashes in single quotes"
    return (
        "it must be TOML: key = value, each key once, with plain spaces, text in straight quotes, "
        "true and false in lower case, and numbers like 100_000, 0.5 or 3e-4"
    )


def _decoded(table: dict[str, Any]) -> dict[str, Any]:
    # TOML has no null, so a keyword that is None may be spelt "None".
    if isinstance(table.get("env_kwargs"), dict):
        table["env_kwargs"] = replaced(table["env_kwargs"], "None", None)
    return _with_literals(table)


def with_plain_keys(table: dict[str, Any], options: Options | None = None) -> dict[str, Any]:
    """Accept settings spelt as their flags are. Keys in a user's own tables stay as they are."""
    plain = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) in plain:
            raise ConfigError(f"{name} is given twice; keep one")
        inner = getattr(options, name, None)
        is_nested = isinstance(value, dict) and isinstance(inner, Options)
        plain[name] = with_plain_keys(value, inner) if is_nested else value
    return plain


def as_toml(options: Options) -> dict[str, Any]:
    """Its values. In a table, one that TOML would change is written as a Python literal."""
    values = {}
    for name, value in ((x.name, getattr(options, x.name)) for x in dataclasses.fields(options)):
        if isinstance(value, dict):
            own = {k: "None" for k, x in value.items() if x is None and name == "env_kwargs"}
            values[name] = {
                k: x if _is_kept(x) else {_LITERAL: repr(x)} for k, x in value.items()
            } | own
        else:
            is_nested = isinstance(value, Options)
            values[name] = as_toml(value) if is_nested else replaced(value, None, "None")
    return values


def _is_kept(value: Any) -> bool:
    if isinstance(value, dict):
        has_plain_keys = [*value] != [_LITERAL] and all(type(key) is str for key in value)
        return has_plain_keys and all(map(_is_kept, value.values()))
    if isinstance(value, list):
        return all(map(_is_kept, value))
    return not isinstance(value, tuple) and value not in (None, "None")


def _with_literals(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if [*value] != [_LITERAL]:
        return {key: _with_literals(item) for key, item in value.items()}
    try:
        return ast.literal_eval(
            re.sub(r"(?<=[ (\[-])inf(?=[,)\]}])", "1e999", str(value[_LITERAL]))
        )
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        raise ConfigError(f"{value[_LITERAL]!r:.80} is no Python literal; correct it") from None


def replaced(value: Any, old: Any, new: Any) -> Any:
    if isinstance(value, dict):
        return {key: replaced(item, old, new) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replaced(item, old, new) for item in value]
    return new if value == old else value


def require_plain_count(text: str) -> None:
    """In much of the world 100.000 is a hundred thousand."""
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text.strip()):
        small, large = text.strip().rstrip("0").rstrip("."), text.strip().replace(".", "")
        raise ConfigError(f"{text} could be {small} or {large}; write the one that you mean")


class _WrittenFloat(float):
    """Remembers how the file spelt it."""

    def __init__(self, text: str) -> None:
        self.text = text


def check_counts(typed: Any, written: Any, name: str = "") -> None:
    """Check the spelling of each float in `written` that is a whole number in `typed`."""
    if isinstance(written, dict):
        for key, item in written.items():
            check_counts(typed[key], item, f"{name}.{key}".lstrip("."))
    elif isinstance(written, list):
        for pair in zip(typed, written, strict=True):
            check_counts(*pair, name)
    elif type(typed) is int and isinstance(written, _WrittenFloat):
        try:
            require_plain_count(written.text)
        except ConfigError as error:
            raise ConfigError(f"{name}: {error}") from None


def plain_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: plain_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain_floats(item) for item in value]
    return float(value) if isinstance(value, float) else value
