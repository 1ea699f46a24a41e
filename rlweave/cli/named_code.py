"""Lists what a config names that could be imported, called or loaded. It imports none of it."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from rlweave.recipes import RecipeConfig, SafeSACConfig


class Name(NamedTuple):
    kind: str
    target: str  # module, module:name or module.name; for an argument, its text
    text: str  # as the config has it


def named_code(config: RecipeConfig) -> list[Name]:
    names = []
    if ":" in config.env:
        names.append(Name("environment", config.env.rpartition(":")[0], config.env))
    for key, value in config.env_kwargs.items():
        names += [Name("argument", text, f"{key}={text}") for text in _texts(value)]
    for wrapper in config.wrappers:
        target, _, rest = (part.strip() for part in wrapper.partition("("))
        if not target.isidentifier():  # else it is one of Gymnasium's own
            names.append(Name("wrapper", target, wrapper))
        with suppress(SyntaxError, ValueError):  # then the wrapper cannot be built either
            nodes = ast.walk(ast.parse(f"f({rest}"))
            values = [node.value for node in nodes if isinstance(node, ast.Constant)]
            names += [Name("argument", text, wrapper) for text in _texts(values)]
    if isinstance(config, SafeSACConfig) and ":" in config.failure:
        names.append(Name("failure rule", config.failure, config.failure))
    return names


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _texts(item)
