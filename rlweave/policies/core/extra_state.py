"""Saves and resets what a learner holds beside modules: optimisers, schedulers, generators."""

import copy
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from rlweave.framework.errors import CheckpointError, StateError
from rlweave.framework.state import stateful_among
from rlweave.policies.core.optimizer import Optimizer
from rlweave.policies.core.torch_optimizers import kind_of, settings_of
from rlweave.policies.nn.moments import Normalizer
from rlweave.policies.watch import MODULE_TABLES

OUTLINE = "outline"  # the key of the JSON that says where a state's tensors go, and has the rest
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, Random)


def find_held(modules: Mapping[str, nn.Module], ignored: Any) -> dict[str, Any]:
    """By name, each once: our optimisers, and attributes with state, in lists and dicts too."""
    found: dict[int, tuple[str, Any]] = {id(ignored): ("", None)}
    for path, module in modules.items():
        if isinstance(module, Optimizer):
            found.setdefault(id(module), (path, module))
        elif not isinstance(module, Normalizer):  # whose moments are among the weights
            attributes = {k: v for k, v in vars(module).items() if k not in MODULE_TABLES}
            for name, value in _with_state(attributes, f"{path}." if path else "", depth=3):
                found.setdefault(id(value), (name, value))
    return {name: value for name, value in found.values() if value is not None}


def _with_state(values: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        kind = type(value)
        if isinstance(value, dict | list | tuple):
            inner = value if isinstance(value, dict) else dict(enumerate(value))
            yield from _with_state(inner, f"{prefix}{key}.", depth - 1) if depth else ()
        elif isinstance(value, _GENERATORS) or (
            hasattr(kind, "load_state_dict") and not issubclass(kind, nn.Module)
        ):
            yield f"{prefix}{key}", value


def _kind(held: Any) -> str:
    return (kind_of(held._inner) if isinstance(held, Optimizer) else type(held)).__name__


def saved_state(name: str, held: Any) -> dict[str, Tensor]:
    """As a flat dict of tensors, whose keys begin with `name`."""
    is_ours = isinstance(held, Optimizer)
    state = held.saved() if is_ours else stateful_among({name: held})[name].state_dict()
    if is_ours and not (state["state"] or any(state["changes"]) or "pending" in state):
        return {}  # it is as it was built
    return flattened(name, {"kind": _kind(held), "state": state})


def load_state(name: str, held: Any, flat: Mapping[str, Tensor]) -> None:
    """The inverse of `saved_state`."""
    saved = unflattened(name, flat) if flat else {"kind": None, "state": {"state": {}}}
    if saved["kind"] not in (None, _kind(held)):
        raise StateError(
            f"{name} was {saved['kind']}, and is {_kind(held)} here; build it with the same "
            "optimizer, or take only the weights with load_weights"
        )
    try:
        load = (
            held.load
            if isinstance(held, Optimizer)
            else stateful_among({name: held})[name].load_state_dict
        )
        load(saved["state"])
    except (ValueError, KeyError) as error:
        raise StateError(f"the state of {name} does not fit: {error}; build it alike") from error


def flattened(name: str, state: Any) -> dict[str, Tensor]:
    flat: dict[str, Tensor] = {}

    def outline(value: Any, key: str) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            flat[key] = torch.as_tensor(value).detach()
            return {"tensor" if isinstance(value, Tensor) else "array": key.removeprefix(name)}
        if isinstance(value, dict):
            # Sorted, because the order in which a state was filled may differ after a resume.
            items = sorted(value.items(), key=lambda item: str(item[0]))
            pairs = [[outline(k, key), outline(x, f"{key}.{k}")] for k, x in items]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        if isinstance(value, list | tuple):
            parts = [outline(x, f"{key}.{k}") for k, x in enumerate(value)]
            return {"tuple": parts} if isinstance(value, tuple) else parts
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, int | float | str):
            return value
        raise CheckpointError(
            f"cannot save {key}, a {type(value).__name__}; state may hold only tensors, arrays, "
            "numbers, text, None, and lists, tuples and dicts of them"
        )

    # Wider than bytes, and read relative to the first, so that states can be added and scaled.
    text = bytearray(json.dumps(outline(state, name)).encode())
    return flat | {f"{name}.{OUTLINE}": torch.frombuffer(text, dtype=torch.uint8).int()}


def unflattened(name: str, flat: Mapping[str, Tensor]) -> Any:
    def build(node: dict[str, Any]) -> Any:
        ((tag, data),) = node.items()
        if tag in ("tensor", "array"):
            tensor = flat[name + data].clone()
            return tensor if tag == "tensor" else tensor.numpy(force=True)
        return tuple(data) if tag == "tuple" else (dict if tag == "dict" else Counter)(dict(data))

    codes = flat[f"{name}.{OUTLINE}"].cpu().double()
    text = (codes * ord("{") / codes[0]).round().byte().numpy().tobytes()
    try:
        return json.loads(text, object_hook=build)
    except ValueError as error:
        raise StateError(f"{name}.{OUTLINE} is no weight, but was changed; keep it") from error


def beginning_of(held: Any) -> Any:
    """What `reset` takes to put an optimiser or a scheduler back to this moment."""
    if isinstance(held, torch.optim.Optimizer):
        return {p: copy.deepcopy(x) for p, x in held.state.items()}, settings_of(held)
    if isinstance(held, LRScheduler):  # it has set the first rates itself
        return copy.deepcopy(held.state_dict()), settings_of(held.optimizer)
    return None


def reset(held: Iterable[Any], beginnings: Mapping[Any, Any]) -> None:
    for each in sorted(held, key=lambda x: isinstance(x, LRScheduler)):
        if isinstance(each, Optimizer):
            each.reset()
        elif isinstance(each, torch.optim.Optimizer | LRScheduler):
            state, settings = beginnings[each]
            if isinstance(each, LRScheduler):
                each.load_state_dict(copy.deepcopy(state))
            else:
                each.state.clear()
                each.state.update({p: copy.deepcopy(x) for p, x in state.items()})
            groups = (each.optimizer if isinstance(each, LRScheduler) else each).param_groups
            for group, first in zip(groups, settings, strict=False):
                group.update(first)
