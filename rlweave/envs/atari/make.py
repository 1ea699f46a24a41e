"""Builds a game under the protocol: separate, in ALE's own vector, or in EnvPool."""

from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from rlweave.envs.atari.settings import RAW_KEYS, Preprocessing, Rules, read_settings
from rlweave.envs.atari.wrappers import AutoFire, QuickReset, VectorLives, fire_steps
from rlweave.envs.layers import ENDLESS, is_from, layers
from rlweave.envs.pool import Pool, make_pool
from rlweave.framework.errors import ConfigError, import_extra

_FRAMES_A_SECOND = 60
_THREAD_KEYS = ("num_threads", "thread_affinity_offset", "autoreset_mode")  # they change no game


def separate_game(spec: EnvSpec, /, **kwargs: Any) -> gym.Env:
    rules, screens, rest = read_settings(spec, kwargs)
    rest = {name: value for name, value in rest.items() if name not in _THREAD_KEYS}
    rest |= {"max_num_frames_per_episode": rules.max_num_frames_per_episode}
    rest |= {"repeat_action_probability": 0.0} | ({"frameskip": 1} if screens else {})
    env: Any = QuickReset(gym.make(spec, **rest), rules.repeat_action_probability)
    if screens:
        size = screens.img_width, screens.img_height  # in a stored spec, only one number survives
        env = gym.wrappers.AtariPreprocessing(
            env,
            noop_max=screens.noop_max,
            frame_skip=screens.frame_skip,
            screen_size=size[0] if size[0] == size[1] else size,
            terminal_on_life_loss=screens.episodic_life,
            grayscale_obs=screens.grayscale,
        )
        env = gym.wrappers.FrameStackObservation(env, screens.stack_num)
    skip = screens.frame_skip if screens else env.unwrapped._frameskip
    skip = skip if isinstance(skip, int) else skip[0]
    if rules.auto_fire and (fire := _fire_action(env.unwrapped)) is not None:
        env = AutoFire(env, fire, fire_steps(skip))
    if rules.max_episode_steps:
        env = gym.wrappers.TimeLimit(env, rules.max_episode_steps)
    env = gym.wrappers.ClipReward(env, -1, 1) if rules.reward_clipping else env
    env.metadata = env.metadata | {"render_fps": _FRAMES_A_SECOND / skip}
    return env


def game_as_is(spec: EnvSpec, /, **kwargs: Any) -> gym.Env:
    """Gymnasium's own preprocessing, and nothing else."""
    if kwargs.keys() & {*RAW_KEYS}:
        return gym.make(spec, **kwargs)
    screens = gym.wrappers.AtariPreprocessing(gym.make(spec, frameskip=1, **kwargs))
    return gym.wrappers.FrameStackObservation(screens, 4)


def vector_game(spec: EnvSpec, vector: str, count: int, /, **kwargs: Any) -> VectorEnv:
    rules, screens, rest = read_settings(spec, kwargs)
    if screens is None:
        raise ConfigError(
            "obs_type and frameskip ask for Atari without preprocessing, which needs "
            "vector='separate'; the preprocessing's own settings are grayscale and frame_skip"
        )
    frames = rules.max_num_frames_per_episode or ENDLESS
    frames = min(frames, (rules.max_episode_steps or ENDLESS) * screens.frame_skip)
    of_id = {k: spec.kwargs.get(k) for k in ("full_action_space", "mode", "difficulty")}
    rest = {name: value for name, value in (of_id | rest).items() if value is not None}
    build = _pooled if vector == "envpool" else _native
    env = build(spec.kwargs["game"], count, frames, screens, _shared(rules, screens) | rest)
    fire = None
    if rules.auto_fire:
        controls = {k: rest[k] for k in ("full_action_space", "continuous") if k in rest}
        with gym.make(spec, **controls) as single:
            fire = _fire_action(single.unwrapped)
    env = VectorLives(env, fire, fire_steps(screens.frame_skip), ends_lives=screens.episodic_life)
    return gym.wrappers.vector.ClipReward(env, -1, 1) if rules.reward_clipping else env


def _shared(rules: Rules, screens: Preprocessing) -> dict[str, Any]:
    names = "noop_max", "img_height", "img_width", "stack_num"
    ours = {"use_fire_reset": False, "episodic_life": False}  # `VectorLives` does both
    sticky = {"repeat_action_probability": rules.repeat_action_probability}
    return {name: getattr(screens, name) for name in names} | ours | sticky


def _native(game: str, count: int, frames: int, screens: Preprocessing, kwargs: Any) -> VectorEnv:
    from ale_py.vector_env import AtariVectorEnv

    if odd := kwargs.keys() & {"mode", "difficulty"}:
        raise ConfigError(f"ALE's vector has no {' or '.join(odd)}; use another `vector`")
    # It writes its mode into the dict that all vector environments inherit.
    kind: Any = type(AtariVectorEnv.__name__, (AtariVectorEnv,), {"metadata": {}})
    own = {"frameskip": screens.frame_skip, "grayscale": screens.grayscale}
    own |= {"max_num_frames_per_episode": frames, "reward_clipping": False}
    env = kind(game, count, maxpool=screens.frame_skip > 1, **own, **kwargs)
    env.max_episode_steps = -(-frames // screens.frame_skip) if frames < ENDLESS else None
    return env


def _pooled(game: str, count: int, frames: int, screens: Preprocessing, kwargs: Any) -> VectorEnv:
    if not screens.grayscale:
        raise ConfigError("EnvPool lays colour frames out in its own way; use another `vector`")
    steps = -(-frames // screens.frame_skip) if frames < ENDLESS else ENDLESS
    own = {"frame_skip": screens.frame_skip, "max_episode_steps": steps}
    kwargs |= {"noop_max": max(screens.noop_max, 1)}  # it plays from 1 to this many
    name = "".join(word.capitalize() for word in game.split("_"))
    return make_pool(f"{name}-v5", count, **own, **kwargs)


def _fire_action(game: Any) -> Any:
    if game.continuous:
        return [0.0, 0.0, 1.0]
    meanings = game.get_action_meanings()
    return meanings.index("FIRE") if "FIRE" in meanings else None


def require_whole_scores(env: VectorEnv) -> None:
    """For a vector of games that the user built: it may clip rewards, or end at a lost life."""
    *wrappers, base = layers(env)
    if any(isinstance(layer, VectorLives) for layer in wrappers):
        return
    if is_from(base, "envpool.atari") and any(isinstance(layer, Pool) for layer in wrappers):
        import_extra("ale_py", "atari", "the Atari protocol")  # without it, the id was not known
    if is_from(base, "ale_py"):
        settings = {"reward_clipping": True} | (base.spec.kwargs if base.spec else {})
    elif is_from(base, "envpool.atari"):
        settings = base.config
    else:
        return
    names = "reward_clipping", "reward_clip", "episodic_life", "life_loss_info"
    if found := [name for name in names if settings.get(name)]:
        raise ConfigError(
            f"with {' and '.join(found)}, this vector's scores are not those of whole, unclipped "
            "games; give make_env the id, with vector='native' or 'envpool' and that setting in "
            "env_kwargs"
        )
