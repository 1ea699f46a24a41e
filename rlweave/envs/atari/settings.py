"""The protocol's settings, under any backend's name for them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gymnasium.envs.registration import EnvSpec

from rlweave.envs.keywords import plain_keywords
from rlweave.framework.errors import ConfigError
from rlweave.framework.options import Count, Fraction, Natural, Options

_OTHER_NAMES = {
    "terminal_on_life_loss": "episodic_life",
    "life_loss_info": "episodic_life",
    "reward_clip": "reward_clipping",
    "use_fire_reset": "auto_fire",
    "gray_scale": "grayscale",
}
RAW_KEYS = ("obs_type", "frameskip")  # either asks for ALE's own observations


@dataclass(frozen=True, kw_only=True)
class Rules(Options):
    repeat_action_probability: Fraction = 0.25
    max_num_frames_per_episode: Natural | None = None
    max_episode_steps: Count | None = None
    auto_fire: bool = True
    reward_clipping: bool = False


@dataclass(frozen=True, kw_only=True)
class Preprocessing(Options):
    """Mnih et al. 2015: no-op starts, every 4th frame max-pooled, grey 84×84, stacks of 4."""

    noop_max: Natural = 30
    frame_skip: Count = 4
    img_height: Count = 84
    img_width: Count = 84
    grayscale: bool = True
    stack_num: Count = 4
    episodic_life: bool = False


def read_settings(
    spec: EnvSpec, kwargs: Mapping[str, Any]
) -> tuple[Rules, Preprocessing | None, dict[str, Any]]:
    """The rules, the preprocessing unless it is turned off, and the keywords that are left."""
    rest = {_OTHER_NAMES.get(name, name): value for name, value in kwargs.items()}
    if len(rest) < len(kwargs):
        raise ConfigError(f"two of {', '.join(kwargs)} name one Atari setting; keep one")
    rules, preprocessing = (_taken(rest, kind) for kind in (Rules, Preprocessing))
    chosen = Rules(**(_taken(dict(spec.kwargs), Rules) | rules))
    if not rest.keys() & {*RAW_KEYS} and spec.kwargs.get("obs_type") != "ram":
        return chosen, Preprocessing(**preprocessing), rest
    if preprocessing:
        raise ConfigError(
            f"obs_type and frameskip turn Atari's preprocessing off, so {', '.join(preprocessing)} "
            "would do nothing; the preprocessing's own settings are grayscale and frame_skip"
        )
    return chosen, None, rest


def with_episodic_life(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Adds that setting, unless the keywords decide it or turn the preprocessing off."""
    names = {_OTHER_NAMES.get(name, name) for name in kwargs}
    return {**kwargs} if names & {"episodic_life", *RAW_KEYS} else {**kwargs, "episodic_life": True}


def _taken(kwargs: dict[str, Any], kind: Any) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(kind)]
    return plain_keywords(kind, {name: kwargs.pop(name) for name in names if name in kwargs})
