"""A run folder is data: what its config may import and call without --trust-code."""

import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import all_suffixes
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, get_type_hints

import gymnasium as gym

from rlweave.framework import ConfigError
from rlweave.framework.origins import (
    came_with_a_run,
    doubt_of_module,
    places,
    received_with,
    use_working_directory,
)
from rlweave.recipes import RecipeConfig
from rlweave.runs.named_code import Name, named_code

_LIBRARIES = sys.stdlib_module_names | {"numpy", "torch", "gymnasium", "rlweave"}


def _is_wrapper(value: Any) -> bool:
    if not inspect.isclass(value):
        return False
    is_pettingzoos = any(
        base.__module__.startswith("pettingzoo.utils.wrappers") for base in value.__mro__
    )
    return is_pettingzoos or issubclass(value, gym.Wrapper | gym.vector.VectorWrapper)


def _is_failure_rule(value: Any) -> bool:
    if not inspect.isfunction(value):
        return False
    package = value.__module__.partition(".")[0]
    if package in _LIBRARIES:
        return value.__module__ == "rlweave.envs.failures"
    parameters = inspect.signature(value).parameters.values()
    return sum(each.default is each.empty for each in parameters) == 1


def _is_simulator(value: Any) -> bool:
    """Its keywords come with the run too, so it must be plain what it is for."""
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    if package in _LIBRARIES:
        return False
    if inspect.isclass(value):
        starts = hasattr(value, "reset") or hasattr(value, "get_observations")
        return starts and hasattr(value, "step")
    return inspect.isfunction(value) and "num_envs" in inspect.signature(value).parameters


def _is_environment(value: Any) -> bool:
    if inspect.isfunction(value):  # which the run's keywords could make do anything
        with suppress(NameError, TypeError):
            value = get_type_hints(value).get("return")
    return inspect.isclass(value) and hasattr(value, "step") and hasattr(value, "reset")


def _is_edit(value: Any) -> bool:
    return _is_failure_rule(value) and next(iter(inspect.signature(value).parameters)) == "task"


def _is_opponent(value: Any) -> bool:
    if not inspect.isfunction(value) or value.__module__.partition(".")[0] in _LIBRARIES:
        return False
    return next(iter(inspect.signature(value).parameters), "") in ("obs", "observation")


class _Kind(NamedTuple):
    wanted: str
    fits: Callable[[Any], bool] | None = None  # asked of the named object; None for a module


# What a config may name, from the user's own installation or working directory.
_KINDS = MappingProxyType(
    {
        "environment": _Kind("a module of environments"),
        "environment's class": _Kind(
            "an environment's class, or a function annotated to return one", _is_environment
        ),
        "edit": _Kind("a function of `task`", _is_edit),
        "opponent": _Kind("a function whose first argument is `obs`", _is_opponent),
        "simulator": _Kind("a simulator's class, or a function of num_envs", _is_simulator),
        "wrapper": _Kind("a Gymnasium wrapper class", _is_wrapper),
        "failure rule": _Kind("a failure rule", _is_failure_rule),
    }
)


def require_trust(
    config: RecipeConfig,
    stored: RecipeConfig,
    folder: Path | None,
    *,
    is_trusted: bool,
    uses_ray: bool = False,
) -> None:
    """Refuse the code that `config` has from `stored`, which came with the files in `folder`.

    What the user has changed by a flag is the user's own.
    """
    received = received_with(folder)
    is_inside = received is not None and Path.cwd().is_relative_to(received)
    names, theirs = named_code(config), named_code(stored)
    # Inside the folder, any import that a library merely tries could find one of its files.
    if is_trusted or not is_inside or any(n.kind in _KINDS and n not in theirs for n in names):
        use_working_directory()
    if is_trusted:
        return
    doubts = {name: doubt(name, received) for name in names if name in theirs}
    reasons = {f"{name.text!r}: {why}": name.kind for name, why in [*doubts.items()][::-1] if why}
    lines = [f"{kind} {reason}" for reason, kind in [*reasons.items()][::-1]]
    if uses_ray and config.ray_address == stored.ray_address and _is_remote(config.ray_address):
        lines.append(f"ray_address {config.ray_address!r}: a cluster can run code here")
    if uses_ray and is_inside and any(any(Path().rglob(f"*{end}")) for end in all_suffixes()):
        lines.append("the modules in the working directory, which Ray's workers may import")
    if lines:
        raise ConfigError(
            "\n  ".join(["this run's config would run code that needs your trust:", *lines])
            + "\nIf you wrote it, or have read it, add --trust-code (in Python, trust_code=True)"
        )


def doubt(name: Name, received: Path | None) -> str | None:
    """Why a name needs trust, if it does. No module is imported before its place is known."""
    if name.kind not in _KINDS:
        return _doubt_of_argument(name.target, received)
    kind = _KINDS[name.kind]
    if why := doubt_of_module(name.target.partition(":")[0], received, kind.wanted):
        return why
    if kind.fits is None:
        return None
    try:
        value = pkgutil.resolve_name(name.target)
    except (ImportError, AttributeError, ValueError):
        return None  # nothing is there to run, and building it says so
    return None if kind.fits(value) else f"it is not {kind.wanted}"


def _doubt_of_argument(text: str, received: Path | None) -> str | None:
    """An environment or a wrapper may import what its argument names, or unpickle it."""
    path = os.path.abspath(os.path.expanduser(text))
    if os.path.isfile(path) and came_with_a_run(Path(path), received):
        return "that file came with a run"
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)*(:[\w./-]+)?", text):
        return None
    module, colon, _ = text.partition(":")
    found = list(places(module))
    if any(place.is_file() and came_with_a_run(place, received) for place in found):
        return "it names a module that came with a run"
    home, _, attribute = module.rpartition(".")
    is_builtin = module in sys.builtin_module_names
    is_known = home in sys.modules and callable(vars(sys.modules[home]).get(attribute))
    return "it names code" if is_known or (colon and (found or is_builtin)) else None


def _is_remote(address: str | None) -> bool:
    own = r"(auto|local|(ray://)?(localhost|127\.0\.0\.1):\d+)?"
    return not re.fullmatch(own, (address or "").strip())
