"""What the protocol adds to ALE's games: quick resets, and FIRE where a game may wait for it."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs, seeding
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

_FIRE_FRAMES = 8  # sticky actions drop them all once in 65,000 times
_STICKY = "repeat_action_probability"


def fire_steps(frames_in_a_step: int) -> int:
    return math.ceil(_FIRE_FRAMES / frames_in_a_step)


class _StickyEmulator:
    """ALE's sticky actions (Machado et al. 2018), drawn from a generator that can be seeded."""

    def __init__(self, ale: Any, chance: float) -> None:
        self._ale, self._chance = ale, chance
        self.begin(np.random.default_rng())

    def begin(self, rng: np.random.Generator) -> None:
        self._rng, self._held = rng, (0, 1.0)  # NOOP

    def act(self, action: Any, strength: float = 1.0) -> Any:
        if not self._chance or self._rng.random() >= self._chance:
            self._held = action, strength
        return self._ale.act(*self._held)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_ale"), name)


class QuickReset(gym.Wrapper, RecordConstructorArgs):
    """Starts each game from a copy of the emulator as it was loaded.

    ALE takes a seed only by loading the ROM again, which takes as long as a short episode. All
    that it draws is whether an action sticks, so that is drawn here. Give the chance of it if the
    game was made without; otherwise it is taken from the game.
    """

    def __init__(self, env: gym.Env, repeat_action_probability: float | None = None) -> None:
        RecordConstructorArgs.__init__(self, repeat_action_probability=repeat_action_probability)
        gym.Wrapper.__init__(self, env)
        game: Any = env.unwrapped
        if own := game.ale.getFloat(_STICKY):
            game.ale.setFloat(_STICKY, 0.0)
        if own or game.ale.getFrameNumber():
            game.load_game()
        self._loaded, self._is_continuous = game.ale.cloneState(include_rng=True), game.continuous
        game.ale = self._emulator = _StickyEmulator(game.ale, repeat_action_probability or own)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self.unwrapped.np_random, _ = seeding.np_random(seed)
        self._emulator.restoreState(self._loaded)
        self._emulator.begin(self.np_random)
        return self.env.reset(options=options)

    def step(self, action: Any) -> Any:
        # `AtariPreprocessing` plays its no-ops as the number 0, even on a continuous joystick.
        is_noop = self._is_continuous and type(action) is int and action == 0
        return self.env.step(np.zeros(3, np.float32) if is_noop else action)


class AutoFire(gym.Wrapper, RecordConstructorArgs):
    """Plays `action`, which is FIRE, for the first `steps` of each life."""

    def __init__(self, env: gym.Env, action: Any, steps: int) -> None:
        RecordConstructorArgs.__init__(self, action=action, steps=steps)
        gym.Wrapper.__init__(self, env)
        self._fire = np.array(action, env.action_space.dtype)[()]
        self._steps, self._left, self._lives = steps, 0, 0

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        self._left, self._lives = self._steps, info["lives"]
        return obs, info

    def step(self, action: Any) -> Any:
        outcome = self.env.step(self._fire if self._left > 0 else action)
        lives = outcome[4]["lives"]
        self._left, self._lives = self._steps if lives < self._lives else self._left - 1, lives
        return outcome


class VectorLives(VectorWrapper):
    """`AutoFire` for a vector of games. With `ends_lives`, `lost_life` says which just lost one."""

    def __init__(self, env: VectorEnv, action: Any, steps: int, *, ends_lives: bool) -> None:
        super().__init__(env)
        self._fire, self._steps, self._ends_lives = action, steps, ends_lives
        # In next-step mode, the step after an episode's end takes no action.
        self._first_steps = steps + (env.metadata["autoreset_mode"] == AutoresetMode.NEXT_STEP)
        self.lost_life: np.ndarray | None = None

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        obs, info = self.env.reset(seed=seed, options=options)
        self._left, self._lives = np.full(self.num_envs, self._steps), info["lives"].copy()
        self._ended = np.zeros(self.num_envs, bool)
        return obs, info

    def step(self, actions: Any) -> Any:
        if self._fire is not None:
            actions = np.array(actions)
            actions[self._left > 0] = self._fire
        outcome = _, _, terminated, truncated, info = self.env.step(actions)
        lives, ended = info["lives"].copy(), terminated | truncated
        lost = (lives < self._lives) & ~ended & ~self._ended  # a new game may have fewer
        self._left = np.where(ended, self._first_steps, np.where(lost, self._steps, self._left - 1))
        self._lives, self._ended = lives, ended
        self.lost_life = lost & (lives > 0) if self._ends_lives else None
        return outcome
