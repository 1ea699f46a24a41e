"""Reads text that is given for a switch or a number, where Python would take any for true."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from inspect import Parameter
from typing import Any

from rlweave.framework.errors import ConfigError

_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def plain_keywords(
    function: Any, keywords: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """`keywords`, with text read as `function` expects. `defaults` override its own."""
    plain = dict(keywords)
    for name, value in keywords.items():
        if isinstance(value, str):
            parameter = _parameters(function).get(name) or Parameter(name, Parameter.KEYWORD_ONLY)
            default = (defaults or {}).get(name, parameter.default)
            plain[name] = _read(value, parameter, default)
    return plain


def plain_arguments(wrapper: Any, arguments: Sequence[Any]) -> list[Any]:
    """The same for a wrapper's positional arguments, which come after the environment."""
    if not any(isinstance(value, str) for value in arguments):
        return list(arguments)
    parameters = [x for x in _own_parameters(wrapper) if x.kind <= x.POSITIONAL_OR_KEYWORD][1:]
    pairs = zip(arguments, parameters, strict=False)
    read = [_read(x, each, each.default) if isinstance(x, str) else x for x, each in pairs]
    return [*read, *arguments[len(read) :]]


def _read(text: str, parameter: Parameter, default: Any) -> Any:
    annotation = inspect.formatannotation(parameter.annotation)
    if "str" in annotation or "Literal" in annotation:
        return text
    if isinstance(default, bool) or annotation.strip("'") in ("bool", "bool | None"):
        if text.lower() not in _TRUE + _FALSE:
            raise ConfigError(f"{parameter.name} must be true or false, not {text!r}")
        return text.lower() in _TRUE
    if type(default) in (int, float):
        for kind in (type(default), float):
            with suppress(ValueError):
                return kind(text)
    return text


def _parameters(function: Any) -> dict[str, Parameter]:
    """With those of a class's bases, to which it may pass `**kwargs`."""
    chain = reversed(function.__mro__) if isinstance(function, type) else [function]
    return {parameter.name: parameter for each in chain for parameter in _own_parameters(each)}


def _own_parameters(function: Any) -> list[Parameter]:
    try:
        return [*inspect.signature(function).parameters.values()]
    except (ValueError, TypeError):  # compiled code need not have a signature
        return []
