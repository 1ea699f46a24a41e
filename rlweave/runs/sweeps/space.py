"""The search space of a sweep: read from `--search`, and tried out before anything trains."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from rlweave.framework import ConfigError
from rlweave.framework.tree import leaf_at, unflatten
from rlweave.recipes import RecipeConfig
from rlweave.recipes.config.toml import require_plain_count
from rlweave.recipes.config.values import literal
from rlweave.runs import building

_FORMS = "write KEY=A,B,C or KEY=LOW..HIGH or KEY=LOW..HIGH:log, without spaces"
_RANGE = re.compile(r"([-+.\d][^,]*?)\s*\.\.\s*([^,:]*?)\s*(?::\s*(.*))?")
_TOKEN = re.compile(r"""  "[^"]*"  |  '[^']*'  |  .  """, re.VERBOSE | re.DOTALL)
_MOST_CHOICES = 100
_FIXED = {
    "seed": "every setting trains with the same seeds; use --seeds N",
    "env": "returns of different environments share no scale; list them after --env",
    **dict.fromkeys(
        ("max_env_steps", "max_train_iters", "eval_episodes", "eval_envs"),
        "every setting gets the same budget and the same test; give it as a flag",
    ),
    **dict.fromkeys(
        ("threads", "env_workers", "workers", "remote_eval", "ray_address", "device"),
        "every run gets the same share of the cluster; give it as a flag",
    ),
}


class Choices(NamedTuple):
    values: tuple[Any, ...]


class Span(NamedTuple):
    """The numbers from `low` to `high`, both included. They are whole if the ends are `int`s."""

    low: float
    high: float
    log: bool


Space = Mapping[str, Choices | Span]  # by the config's key, such as "policy.learning_rate"


def with_values(config: RecipeConfig, values: Mapping[str, Any]) -> RecipeConfig:
    """The config with other values, given by dotted key."""
    return config.merged(unflatten((_path(key), value) for key, value in values.items()))


def _path(key: str) -> tuple[str, ...]:
    return tuple(key.split(".", 1 if key.startswith("env_kwargs.") else -1))


def shown(value: Any) -> str:
    """A value as `--search` takes it. Only the config keeps a drawn number's further digits."""
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def read_space(words: Sequence[str], config: RecipeConfig) -> Space:
    space: dict[str, Choices | Span] = {}
    for word in words:
        name, equals, text = (part.strip() for part in word.partition("="))
        key = name.removeprefix("--").replace("-", "_")
        try:
            if not (key and equals and text):
                raise ConfigError(_FORMS)
            if key in space:
                raise ConfigError(f"{key} is searched twice; keep one")
            if key in _FIXED:
                raise ConfigError(_FIXED[key])
            if key in ("policy", "env_kwargs"):
                raise ConfigError(f"name one of its entries, as {key}.NAME")
            match = _RANGE.fullmatch(text)
            space[key] = _span(key, match, config) if match else _choices(key, text, config)
        except ConfigError as error:
            raise ConfigError(f"--search {word}: {error}") from error
    return space


def _as_stored(key: str, text: str, config: RecipeConfig) -> Any:
    """Checked, and of the config's own type: 1e3 steps are an int, and a rate of 1 a float."""
    if re.fullmatch(r"0\d+", text):
        raise ConfigError(f"a comma ends a value, which leaves {text}; write 10000 and 0.05")
    value = None if text.lower() == "none" else literal(text)
    stored = leaf_at(with_values(config, {key: value}).to_dict(), _path(key))
    if type(stored) is int:
        require_plain_count(text)
    return stored


def _span(key: str, match: re.Match[str], config: RecipeConfig) -> Span:
    *ends, scale = match.groups()
    if scale not in (None, "log"):
        raise ConfigError(f"only :log may follow a range, not :{scale}")
    # 0...1 could end at 1 or at 0.1.
    if "..." in match[0] or any(type(literal(end)) not in (int, float) for end in ends):
        raise ConfigError("a range is two numbers with two dots between them, such as 0.9..0.99")
    low, high = (_as_stored(key, end, config) for end in ends)
    if type(low) is not type(high):
        low, high = float(low), float(high)
    if not -math.inf < low < high < math.inf:
        raise ConfigError("a range goes from a lower number to a higher one, both finite")
    if scale and low <= 0:
        raise ConfigError("a :log range must start above 0; raise its start, or drop :log")
    return Span(low, high, log=bool(scale))


def _choices(key: str, text: str, config: RecipeConfig) -> Choices:
    items, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in "[({") - (token in "])}")
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    items = [item.strip() for item in items]
    if depth or not all(items):
        raise ConfigError(f"{'a bracket is unmatched' if depth else 'a value is empty'}; {_FORMS}")
    if len(items) == 1:
        raise ConfigError(f"that is one value, which a flag can set; to search, {_FORMS}")
    if len(items) > _MOST_CHOICES:
        raise ConfigError(f"that is over {_MOST_CHOICES} values; give a range, as LOW..HIGH")
    values = tuple(_as_stored(key, item, config) for item in items)
    for place, value in enumerate(values):
        if value in values[:place]:
            raise ConfigError(f"{items[place]} is listed twice; keep one")
    return Choices(values)


def size(space: Space) -> float:
    """How many different settings there are; infinite with a range of real numbers."""
    return math.prod(_count(part) for part in space.values())


def _count(part: Choices | Span) -> float:
    if isinstance(part, Choices):
        return len(part.values)
    return part.high - part.low + 1 if isinstance(part.low, int) else math.inf


def _landmarks(part: Choices | Span) -> tuple[Any, ...]:
    return part.values if isinstance(part, Choices) else (part.low, part.high)


def grid(space: Space) -> Iterator[dict[str, Any]]:
    """Every setting of a finite space."""
    axes = [
        part.values if isinstance(part, Choices) else range(int(part.low), int(part.high) + 1)
        for part in space.values()
    ]
    return (dict(zip(space, values, strict=True)) for values in itertools.product(*axes))


def try_out(space: Space, config: RecipeConfig) -> None:
    """Build the pipeline with each listed value and each end of a range, or say which fails.

    A value may suit only some of the others, so it is tried in several kinds of company.
    """
    firsts, lasts = ({key: _landmarks(part)[k] for key, part in space.items()} for k in (0, -1))

    here = config.merged({"device": "cpu", "compile": False})  # the cluster may have more

    @cache
    def fault(encoded: str) -> ConfigError | None:
        try:
            building.build_task(
                with_values(here, json.loads(encoded)), Path("runs", "sweep")
            ).close()
        except ConfigError as error:
            return error
        return None

    unusable = {
        f"{key}={shown(value)}": error
        for key, part in space.items()
        for value in _landmarks(part)
        if all(fault(json.dumps(others | {key: value})) for others in (firsts, lasts))
        and (error := fault(json.dumps({key: value})))
    }
    if (unusable or not space) and (error := fault("{}")):
        raise error  # the search is not to blame
    for name, error in unusable.items():
        raise ConfigError(f"--search {name}: {error}") from error
