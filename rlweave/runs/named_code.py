"""Lists what a config names that could be imported, called or loaded. It imports none of it."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from typing import Any, NamedTuple

from rlweave.envs.agents.make import world_module
from rlweave.framework.given import Given, is_only_a_name
from rlweave.framework.user_code import is_target
from rlweave.recipes import RecipeConfig, SafeSACConfig


class Name(NamedTuple):
    kind: str
    target: str  # module, module:name or module.name; for an argument, its text
    text: str  # as the config has it


def named_code(config: RecipeConfig) -> list[Name]:
    names = []
    for kind, text in (("edit", config.edit), ("opponent", config.opponent)):
        if text is not None and not isinstance(text, Given) and is_target(text):
            names.append(Name(kind, text, text))
    if isinstance(config.env, Given) or is_only_a_name(config.env):
        pass  # nothing is imported for it
    elif ":" in config.env and config.vector == "tensor":
        names.append(Name("simulator", config.env, config.env))
    elif module := world_module(config.env):
        names.append(Name("environment", module, config.env))
    elif ":" in config.env:
        names.append(Name("environment", config.env.rpartition(":")[0], config.env))
        names += [Name("environment's class", config.env, config.env)] * is_target(config.env)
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
    # A user's recipe or policy may import what any of its own settings names.
    common = {field.name for field in fields(RecipeConfig)} - {"policy"} | {"teacher"}
    targets = {name.target for name in names}
    for key, value in config.to_dict().items():
        texts = [] if key in common else [x for x in _texts(value, keys=False) if x not in targets]
        names += [Name("setting", text, f"{key}={text}") for text in texts]
    return names


def _texts(value: Any, *, keys: bool = True) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts([*value.items()] if keys else [*value.values()], keys=keys)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item, keys=keys)
