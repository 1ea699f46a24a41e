"""What gives weights their meaning, beyond their shapes. It is stored with them, and checked."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from torch import Tensor, nn

from rlweave.envs.spaces import Codec, Leaf
from rlweave.framework.errors import StateError
from rlweave.policies.core.extra_state import OUTLINE, flattened, unflattened
from rlweave.policies.core.structure import is_extra
from rlweave.policies.core.target import Target
from rlweave.policies.nn.moments import Normalizer
from rlweave.policies.nn.readings import Reading, leaf_name, named_reading

_MEANING = "meaning"
_EPSILON, _EPSILON_OF_FORMAT_2 = "epsilon of the normalisers", 1e-8
_CLIP = "clip of the normalisers"
_NEUTRAL = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_LAYER_SETTINGS = ("stride", "padding", "dilation", "negative_slope", "alpha")


def facts_of(learner: Any) -> dict[str, str]:
    options = {name: getattr(learner.options, name) for name in learner.options.meaningful}
    facts = basic_facts(options, learner.observation_space, getattr(learner, "action_space", None))
    facts |= reading_facts(learner.prepare.leaves, learner.prepare.readings)
    if normalizers := _normalizers(learner):
        facts[_EPSILON] = str(normalizers[0].epsilon)
    if own := learner.prepare.normalizers():
        facts[_CLIP] = str(own[0][1].clip)
    for name, child in learner.named_children():
        is_own = not (name in learner._structure.learners or is_extra(name))
        if is_own and not isinstance(child, Target) and (layers := _layers(child)):
            facts[f"layers of {name}"] = layers
    return facts


def _normalizers(learner: Any) -> list[Normalizer]:
    return [module for module in learner.modules() if isinstance(module, Normalizer)]


def basic_facts(
    options: Mapping[str, Any], observation_space: Space, action_space: Space | None
) -> dict[str, str]:
    """An observation's bounds are left out, as they matter only where a reading divides by them."""
    facts = {name: str(value) for name, value in options.items()}
    facts["observation_space"] = _leaves(Codec(observation_space).leaves, "obs")
    if action_space is not None:
        facts["action_space"] = _leaves(Codec(action_space, is_action=True).leaves, "action")
    return facts


def reading_facts(leaves: Sequence[Leaf], readings: Sequence[Reading]) -> dict[str, str]:
    return {
        f"read_as of {leaf_name(leaf)}": str(reading)
        + ("" if reading.kind == "values" else f" up to {reading.top(leaf):g}")
        for leaf, reading in zip(leaves, readings, strict=True)
        if leaf.is_box and len(leaf.shape) > 1
    }


def _leaves(leaves: Sequence[Leaf], root: str) -> str:
    """In order, because Dict spaces are equal in any order, and a network's inputs are not."""
    parts = []
    for leaf in leaves:
        if not leaf.is_box:
            starts, sizes = leaf.choices()
            kind = f"{type(leaf.space).__name__} of {_numbers(sizes)} from {_numbers(starts)}"
        elif root == "action":
            low, high = (x.astype(np.float32) for x in leaf.bounds())
            kind = f"Box {list(leaf.shape)} from {_numbers(low)} to {_numbers(high)}"
        else:
            kind = f"Box {list(leaf.shape)}"
        parts.append(f"{'.'.join((root, *leaf.path))}: {kind}")
    return "; ".join(parts)


def _numbers(array: np.ndarray) -> str:
    words = [f"{x + 0:.7g}" for x in array.tolist()]
    if len(set(words)) == 1:
        return words[0]
    digest = hashlib.sha256(" ".join(words).encode()).hexdigest()[:8]
    return f"[{' '.join(words[:8])}{f' … #{digest}' * (len(words) > 8)}]"


def _layers(network: nn.Module) -> str:
    """torch's own layers in it. Your classes may be renamed, and dropout may come and go."""
    names = []
    for module in network.modules():
        kind = next(k for k in type(module).__mro__ if k.__module__.startswith("torch.nn.modules."))
        if not (kind in (nn.Module, nn.Identity, *_NEUTRAL) or "Dropout" in kind.__name__):
            settings = [f"{k}={vars(module)[k]}" for k in _LAYER_SETTINGS if k in vars(module)]
            names.append(kind.__name__ + (f"({' '.join(settings)})" if settings else ""))
    return " ".join(names)


def as_entries(facts: Mapping[str, str], prefix: str = "") -> dict[str, Tensor]:
    return flattened(prefix + _MEANING, dict(facts))


def is_fact(key: str) -> bool:
    return f".{key}".endswith(f".{_MEANING}.{OUTLINE}")


def stored_facts(state: Mapping[str, Tensor], prefix: str = "") -> dict[str, str]:
    name = prefix + _MEANING
    return unflattened(name, state) if f"{name}.{OUTLINE}" in state else {}


def match(learner: Any, stored: Mapping[str, str], keys: Collection[str] | None) -> None:
    """Read and scale as the weights expect, and refuse any other difference by name.

    `keys` are those of the weights, or `None` if only a part of them is being loaded.
    """
    prepare, own = learner.prepare, facts_of(learner)
    own = {name: fact for name, fact in own.items() if name not in (_EPSILON, _CLIP)}
    readings = {name: fact for name, fact in stored.items() if name.startswith("read_as of ")}
    _require_same({name: stored[name] for name in stored if name not in readings}, own, learner)
    words = [readings.get(f"read_as of {leaf_name(leaf)}") for leaf in prepare.leaves]
    before = list(prepare.readings)
    wanted = [
        named_reading(leaf, word.split()[0]) if word else reading
        for leaf, word, reading in zip(prepare.leaves, words, before, strict=True)
    ]
    _require_same(readings, reading_facts(prepare.leaves, prepare.adoptable(wanted)), learner)
    normalized = [
        isinstance(step, Normalizer) if keys is None else f"prepare.steps.{k}.mean" in keys
        for k, step in enumerate(prepare.steps)
    ]
    prepare.adopt(wanted, normalized, learner.device)
    if keys is not None:
        learner.value_scale.switch(learner.value_scale.is_wanted and "value_scale.unit" in keys)
        for normalizer in _normalizers(learner):
            normalizer.epsilon = float(stored.get(_EPSILON, _EPSILON_OF_FORMAT_2))
        for _, normalizer in prepare.normalizers():
            normalizer.clip = float(stored.get(_CLIP, normalizer.clip))


def undoer(learner: Any) -> Callable[[], None]:
    """The result takes back what `match` does from now on."""
    steps, readings = list(learner.prepare.steps), list(learner.prepare.readings)
    is_on = learner.value_scale.is_on
    settings = {x: (x.epsilon, x.clip) for x in _normalizers(learner)}

    def undo() -> None:
        learner.prepare.restore(steps, readings)
        learner.value_scale.switch(is_on)
        for normalizer, own in settings.items():
            normalizer.epsilon, normalizer.clip = own

    return undo


def _require_same(stored: Mapping[str, str], own: Mapping[str, str], learner: Any) -> None:
    for name, fact in stored.items():
        if own.get(name, fact) != fact:
            raise StateError(
                f"the weights were trained with the {name} {fact!r}, and this "
                f"{type(learner).__name__} has {own[name]!r}; build it as they were trained"
            )
